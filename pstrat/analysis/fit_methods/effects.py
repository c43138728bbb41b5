"""The methods of `Fit` for average effects and their bounds."""

from collections.abc import Mapping, Sequence
from typing import Any

from pstrat.analysis import decisions
from pstrat.analysis.fit_methods.base import FitState
from pstrat.data.arguments import require_choice
from pstrat.designs.contrasts import StratumNames
from pstrat.diagnostics.comparison import compare_estimators
from pstrat.diagnostics.target_coverage import measure_target_coverage
from pstrat.estimands.fit_bounds import estimate_fit_bounds
from pstrat.estimands.group_effects import EffectOptions
from pstrat.estimands.offer import select_mean_effect
from pstrat.estimands.subgroups import estimate_subgroup_effects
from pstrat.estimands.target_population import read_target_population
from pstrat.estimands.transport import TransportedEffect
from pstrat.inference.engine import compute_estimand
from pstrat.model.auxiliary import require_no_auxiliaries
from pstrat.report.comparison import format_comparison
from pstrat.report.effect_prior import (
    describe_effect_prior,
)
from pstrat.report.subgroups import format_subgroups
from pstrat.report.transport import Transported, format_transport
from pstrat.results.bounds import Bounds
from pstrat.results.table import Table

#: The values of `estimand` that average the model's own draws, without `effect_prior`.
_MODEL_ESTIMANDS = ("mixed", "sample")


class EffectMethods(FitState):
    """A part of `Fit`."""

    def compare(self, ci_prob: float = 0.95, *, stratum: StratumNames = None) -> Table:
        """Tabulate the posterior beside the frequentist estimators of the same effect.

        Those are 2SLS, kappa weighting and DML; with an intermediate event, they are the naive,
        principal-score weighted and multiply robust estimators.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the intervals.
        stratum : str or list of str, optional
            A stratum, a union of strata or an effect of the summary. By default, the primary one.

        Returns
        -------
        Table
            For each estimator, `estimate`, `std_error`, `lower`, `upper`, `n_obs` and `estimand`.
            An estimator that refuses the data is left out, with its reason in the notes.

        Examples
        --------
        >>> fit.compare().index.tolist()
        ['Posterior', 'Doubly robust posterior', '2SLS', 'Kappa', 'DML']
        """
        contrast = self._design.get_contrast(stratum)
        comparison = compare_estimators(self._context, contrast, self._estimate_contrast(contrast))
        table = format_comparison(comparison, self.alerts, self.model.notes, ci_prob)
        return self._note_unused_prior(table, "the rows after 'Posterior'")

    def effect(
        self,
        by: str | list[str] | None = None,
        *,
        bins: int | Sequence[float] | None = None,
        contrasts: bool = False,
        of: str = "treatment",
        estimand: str = "population",
        scale: str = "difference",
        stratum: StratumNames = None,
        threshold: float | None = None,
        trim: float | None = None,
        ci_prob: float = 0.95,
    ) -> Table:
        """Estimate the effect in each group. With no arguments, it is `late`.

        Parameters
        ----------
        by : str or list of str, optional
            The covariates that define the groups. A numeric one with over 10 values is cut at
            its quintiles.
        bins : int or sequence of float, optional
            Another number of quantile intervals, or their edges.
        contrasts : bool, default False
            Whether to give the difference between each pair of groups instead.
        of : {"treatment", "offer"}, default "treatment"
            "offer" gives the effect of the assignment on everyone: the intention to treat.
        estimand : {"population", "mixed", "sample", "treated"}, default "population"
            "mixed" is the model's own average over the sample's covariates, "sample" is for the
            sample's own compliers, and "treated" is for the compliers who were treated.
        scale : {"difference", "ratio", "odds_ratio"}, default "difference"
            How the two mean outcomes are compared.
        stratum : str or list of str, optional
            A stratum, a union of strata or an effect of the summary. By default, the primary one.
            For never-takers and always-takers, the effect is the instrument's.
        threshold : float, optional
            Adds the probability that the effect exceeds this value.
        trim : float, optional
            Leaves out the rows whose propensity score is within this of 0 or 1.
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            For each group, `estimate`, `std_error`, `lower`, `upper`, `prob_above` if `threshold`
            is given, and `n_obs`. They are NaN for a group whose rows cannot show the effect.
            Weighted by `.attrs["share"]`, the groups' differences average to the overall one.

        Raises
        ------
        ValueError
            If `by` is not a covariate, or the design does not have that scale or estimand.

        Examples
        --------
        >>> fit.effect("x", bins=2)["n_obs"].tolist()
        [500, 500]
        """
        options = EffectOptions(estimand, scale, trim, contrasts)
        if estimand == "mixed":
            require_no_auxiliaries(self._context.study, "estimand='mixed'", "Use 'population'.")
        context = self._context if estimand not in _MODEL_ESTIMANDS else self._context.flat_context
        mean_effect = select_mean_effect(context, of, stratum, estimand)
        effects = self._estimate_groups(mean_effect, self._find_groups(by, bins), options)
        table = self._format_effects(effects, context.family.horizon, threshold, ci_prob)
        if estimand in _MODEL_ESTIMANDS:
            return self._note_unused_prior(table, f"Fit.effect(estimand={estimand!r})")
        return table

    def compare_subgroups(
        self,
        factors: Sequence[str] | str,
        *,
        bins: Mapping[str, int | Sequence[float]] | None = None,
        scale: str = "difference",
        stratum: str | None = None,
        ci_prob: float = 0.95,
    ) -> Table:
        """Estimate the effect overall and by each factor in turn. Its `.plot()` is a forest plot.

        Parameters
        ----------
        factors : str or sequence of str
            Covariates, each with at most 50 levels. A numeric one with over 10 values is cut at
            its quintiles.
        bins : dict, optional
            By numeric factor, another number of quantile intervals, or their edges.
        scale : {"difference", "ratio", "odds_ratio", "hazard_ratio"}, default "difference"
            How the two mean outcomes, or the hazards of a censored time, are compared. Ratios are
            tested and plotted as logarithms.
        stratum : str, optional
            A stratum, or one of the summary's effects. By default, the primary effect.
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            By factor and level, after the row ("overall", "all"): the columns of `effect`;
            `treated_rows` and `control_rows`; for a binary or censored outcome, `treated_events`
            and `control_events`; and in each factor's first row, `interaction_p_value`.
            `.attrs["interaction_tests"]` has each factor's `statistic`, `df` and `p_value`.

        Raises
        ------
        ValueError
            If a factor is not a covariate or has too many levels, or the design does not have
            that scale.

        Examples
        --------
        >>> fit.compare_subgroups(["x"], bins={"x": 2})["n_obs"].tolist()
        [1000, 500, 500]
        """
        context, contrast = self._context, self._design.get_contrast(stratum)
        effects = estimate_subgroup_effects(context, contrast, factors, bins, scale, self._summary)
        return self._note_used_prior(format_subgroups(effects, self.alerts, ci_prob))

    def effect_tree(
        self,
        depth: int = 2,
        min_share: float = 0.1,
        ci_prob: float = 0.95,
        *,
        covariates: Sequence[str] | str = (),
    ) -> Table:
        """Find groups whose effects differ, and estimate the effect in each.

        The model is refitted to each half of the rows. A shallow tree of the first half's
        conditional effects defines the groups, and only the second half estimates their effects.

        Parameters
        ----------
        depth : int, default 2
            The most conditions in a leaf's rule.
        min_share : float, default 0.1
            The least share of the compliers in a leaf.
        ci_prob : float, default 0.95
            The probability of the intervals.
        covariates : str or sequence of str, optional
            The covariates that it may split on. By default, all.

        Returns
        -------
        Table
            For each leaf's rule, `estimate`, `std_error`, `lower` and `upper`; `n_obs`, the rows
            that it selects; and `n_held_out`, those of them that the estimate uses.

        Raises
        ------
        ValueError
            If the model has no covariates, or an argument is out of range.

        Examples
        --------
        >>> len(fit.effect_tree(depth=1))
        2
        """
        return decisions.tabulate_effect_tree(
            self._context, self.alerts, depth, min_share, covariates, ci_prob
        )

    def transport(
        self,
        target: Any,
        *,
        weights: str | None = None,
        cluster: str | None = None,
        lacking: Sequence[str] = (),
        among: str = "everyone",
        trim: float = 0.0,
        stratum: StratumNames = None,
    ) -> Transported:
        """Estimate the effect in another population, if the covariates hold all of its modifiers.

        Parameters
        ----------
        target : DataFrame
            A sample of that population's covariates.
        weights : str, optional
            Its column of survey weights.
        cluster : str, optional
            Its column of sampling units.
        lacking : sequence of str, optional
            Covariates that it does not have, which are imputed from similar source rows.
        among : {"everyone", "compliers"}, default "everyone"
            Whom in the target to average over.
        trim : float, default 0.0
            Leaves out the target's rows whose selection score is within this of 1.
        stratum : str or list of str, optional
            A stratum, a union of strata or an effect of the summary. By default, the primary one.

        Returns
        -------
        Transported
            An `Estimate` that also has `.coverage()` and `.sensitivity()`.

        Raises
        ------
        ValueError
            If the target has no rows, or lacks a covariate that `lacking` does not name.

        Examples
        --------
        >>> fit.transport(data.head(200)).n_obs
        200
        """
        require_choice("among", among, ("everyone", "compliers"))
        context, contrast = self._context, self._design.get_contrast(stratum)
        rows = read_target_population(
            context.study, context.inputs, target, weights, cluster, lacking
        )
        estimand = TransportedEffect(context, contrast, rows, among == "compliers", trim)
        draws = compute_estimand(estimand, context, estimand.build_population())["effect"]
        notes = (*self.alerts, *describe_effect_prior(context.specification))
        return format_transport(estimand, draws, measure_target_coverage(estimand), notes)

    def bounds(
        self,
        *,
        stratum: str | None = None,
        monotonicity: bool | str = True,
        dominance: bool = False,
    ) -> Bounds:
        """Estimate the bounds that `ps.bounds` describes, with this fit's nuisance functions.

        With an intermediate event they are on a stratum's effect. With an instrument they are
        Balke and Pearl's, on everyone's effect, and take no arguments.

        Parameters
        ----------
        stratum : str, optional
            The stratum whose effect is bounded. By default, that of the primary effect.
        monotonicity : bool or {"conditional", "increasing", "decreasing"}, default True
            True is the model's own assumption, and False assumes none.
        dominance : bool, default False
            Whether, in each arm, the stratum's mean is at least that of the rest of its cell.

        Returns
        -------
        Bounds
            With an intermediate event, its `.draws` have shape (n_draws, 2).

        Raises
        ------
        ValueError
            With an instrument, if an argument is given or a variable is not binary.

        Examples
        --------
        >>> fit.bounds().method
        'Balke and Pearl'
        """
        self._design.get_contrast(stratum).require_no_union("Fit.bounds")
        bounds = estimate_fit_bounds(self._context, stratum, monotonicity, dominance)
        return self._note_unused_prior(bounds, "Fit.bounds")
