"""The methods of `Fit` for distributions of outcomes, doses and times to an event."""

from collections.abc import Callable, Sequence
from typing import Any

from pstrat.analysis.fit_methods.base import FitState
from pstrat.designs.contrasts import StratumNames
from pstrat.diagnostics.alerts import (
    check_dose_monotonicity,
)
from pstrat.estimands.distribution import (
    OutcomeDistribution,
    OutcomeQuantiles,
    validate_quantile_levels,
)
from pstrat.estimands.dose_steps import estimate_dose_steps
from pstrat.estimands.group_curves import estimate_group_curves
from pstrat.estimands.group_effects import EffectOptions
from pstrat.estimands.groups import RowGroups
from pstrat.estimands.hazard_ratio import HazardRatio
from pstrat.estimands.survival import (
    EventQuantiles,
    build_restricted_mean_effect,
    find_contrast_limit,
    resolve_cause,
)
from pstrat.inference.engine import compute_estimand
from pstrat.report import distributions
from pstrat.report.effect_prior import (
    describe_effect_prior,
)
from pstrat.report.survival import format_curves, format_event_quantiles, format_hazard_ratio
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table


class DistributionMethods(FitState):
    """A part of `Fit`."""

    def quantiles(
        self,
        levels: Any = (0.1, 0.25, 0.5, 0.75, 0.9),
        *,
        stratum: StratumNames = None,
        ci_prob: float = 0.95,
    ) -> Table:
        """Estimate the difference between the quantiles of a stratum's two outcome distributions.

        Parameters
        ----------
        levels : float or array-like of float, default (0.1, 0.25, 0.5, 0.75, 0.9)
            The quantiles' probabilities.
        stratum : str or list of str, optional
            A stratum, a union of strata or an effect of the summary. By default, the primary one.
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            For each level, the difference's `estimate`, `std_error`, `lower` and `upper`; then
            `treated` and `control`, each with its `_lower` and `_upper`. With censored times, a
            quantile that the follow-up does not reach is NaN, and an open limit is infinite.

        Raises
        ------
        ValueError
            If the treatment is a dose, or the data do not identify the distributions.

        Examples
        --------
        >>> fit.quantiles([0.25, 0.75]).index.tolist()
        [0.25, 0.75]
        """
        contrast = self._design.get_contrast(stratum)
        estimand_class: Any = OutcomeQuantiles
        format_table: Callable[..., Table] = distributions.format_quantiles
        if self._context.study.event is not None:
            estimand_class, format_table = EventQuantiles, format_event_quantiles
        estimand = estimand_class(self._context, contrast, validate_quantile_levels(levels))
        result = compute_estimand(estimand, self._context)
        return self._note_used_prior(format_table(estimand, result, self.alerts, ci_prob))

    def distribution(self, *, stratum: StratumNames = None, ci_prob: float = 0.95) -> Table:
        """Estimate a stratum's two outcome distributions.

        Parameters
        ----------
        stratum : str or list of str, optional
            A stratum, a union of strata or an effect of the summary. By default, the primary one.
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            The columns of `quantiles`, for the share in each category. If the outcome has over 12
            values, they are for the share at or below each of up to 200 thresholds. With
            censored times it is `estimate_cumulative_incidence()`.

        Raises
        ------
        ValueError
            If the treatment is a dose, or the data do not identify the distributions.

        Examples
        --------
        >>> fit.distribution().index.tolist()
        ['0', '1']
        """
        if self._context.study.event is not None:
            return self.estimate_cumulative_incidence(stratum=stratum, ci_prob=ci_prob)
        estimand = OutcomeDistribution(self._context, self._design.get_contrast(stratum))
        result = compute_estimand(estimand, self._context)
        table = distributions.format_distribution(estimand, result, self.alerts, ci_prob)
        return self._note_used_prior(table)

    def dose_weights(self, ci_prob: float = 0.95) -> Table:
        """Estimate the weight of each step of a dose in the average causal response.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            For each step, the weight's `estimate`, `std_error`, `lower` and `upper`, and
            `share_moved`, the share of people whom the instrument carries over it.

        Raises
        ------
        ValueError
            If the treatment is not a dose.

        Examples
        --------
        >>> visits = data.assign(w=data["w"] * (1 + (data["x"] > 0.5)))
        >>> ps.Model(visits, **roles).fit(draws=100).dose_weights().index.tolist()
        ['0 to 1', '1 to 2']
        """
        estimand, result = self._context.get_cached(estimate_dose_steps)
        alert = check_dose_monotonicity(self._context)
        table = distributions.format_dose_steps(estimand, result, alert, ci_prob)
        return self._note_used_prior(table)

    def survival(
        self,
        times: Any = None,
        by: str | list[str] | None = None,
        scale: str = "difference",
        *,
        bins: int | Sequence[float] | None = None,
        stratum: StratumNames = None,
        ci_prob: float = 0.95,
    ) -> Table:
        """Estimate a stratum's two curves of the probability of no event, of any cause.

        Parameters
        ----------
        times : float or array-like of float, optional
            Up to 1,000 times within the follow-up. By default, up to 30 round ones.
        by : str or list of str, optional
            The covariates that define up to 50 groups, as in `effect`.
        scale : {"difference", "ratio"}, default "difference"
            The difference of the two curves, or the ratio of the two risks of an event.
        bins : int or sequence of float, optional
            For a numeric `by`, as in `effect`.
        stratum : str or list of str, optional
            A stratum, a union of strata or an effect of the summary. By default, the primary one.
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            For each group and time, the columns of `quantiles`, and then `treated_at_risk` and
            `control_at_risk`. Estimates are NaN beyond a group's own follow-up.

        Raises
        ------
        ValueError
            If the outcome is not a censored time, or a time is outside the follow-up.

        Examples
        --------
        >>> timed = data.assign(y=1 + data["x"] + data["w"], status=1 + data["y"])
        >>> timed_fit = ps.Model(timed, **roles, event="status", cause=1).fit(draws=100)
        >>> timed_fit.survival([1, 2]).index.tolist()
        [1.0, 2.0]
        """
        groups = self._find_groups(by, bins)
        return self._tabulate_curves(times, groups, scale, stratum, ci_prob, is_survival=True)

    def estimate_cumulative_incidence(
        self,
        times: Any = None,
        cause: int | None = None,
        *,
        by: str | list[str] | None = None,
        scale: str = "difference",
        bins: int | Sequence[float] | None = None,
        stratum: StratumNames = None,
        ci_prob: float = 0.95,
    ) -> Table:
        """Estimate a stratum's two curves of the probability of an event of one cause.

        Parameters
        ----------
        times : float or array-like of float, optional
            Up to 1,000 times within the follow-up. By default, up to 30 round ones.
        cause : int, optional
            A code of the event column. By default, the model's `cause`.
        by, scale, bins, stratum, ci_prob
            As in `survival`.

        Returns
        -------
        Table
            The columns of `survival`.

        Raises
        ------
        ValueError
            If the outcome is not a censored time, a time is outside the follow-up, or `cause`
            does not occur.

        Examples
        --------
        >>> timed = data.assign(y=1 + data["x"] + data["w"], status=1 + data["y"])
        >>> timed_fit = ps.Model(timed, **roles, event="status", cause=1).fit(draws=100)
        >>> timed_fit.estimate_cumulative_incidence(2, cause=2).title
        'Cumulative incidence of cause 2 among the compliers'
        """
        groups = self._find_groups(by, bins)
        return self._tabulate_curves(
            times, groups, scale, stratum, ci_prob, is_survival=False, cause=cause
        )

    def estimate_hazard_ratio(
        self,
        horizon: float | None = None,
        *,
        cause: int | None = None,
        stratum: StratumNames = None,
    ) -> Estimate:
        """Estimate a stratum's marginal hazard ratio, treated over control.

        It is what a Cox regression on the arm alone would converge to, in a 1:1 trial of the
        stratum. With competing risks it is cause-specific.

        Parameters
        ----------
        horizon : float, optional
            A time within the follow-up, up to which that trial has no censoring. By default it has
            this study's censoring. The two differ only if the hazards are not proportional.
        cause : int, optional
            A code of the event column. By default, the model's `cause`.
        stratum : str or list of str, optional
            A stratum, a union of strata or an effect of the summary. By default, the primary one.

        Returns
        -------
        Estimate
            Its `std_error` is half of the 68% interval of its `draws`.

        Raises
        ------
        ValueError
            If the outcome is not a censored time, `horizon` is outside the follow-up, or one arm
            has no event.

        Examples
        --------
        >>> timed = data.assign(y=1 + data["x"] + data["w"], status=1 + data["y"])
        >>> timed_fit = ps.Model(timed, **roles, event="status", cause=1).fit(draws=100)
        >>> timed_fit.estimate_hazard_ratio().estimand
        'Hazard ratio of cause 1 among the compliers'
        """
        context, contrast = self._context, self._design.get_contrast(stratum)
        estimand = HazardRatio.from_arguments(context, contrast, horizon, cause)
        notes = (*self.alerts, *describe_effect_prior(context.specification))
        return format_hazard_ratio(estimand, compute_estimand(estimand, context), notes)

    def restricted_mean(
        self,
        horizon: float,
        by: Any = None,
        ci_prob: float = 0.95,
        *,
        bins: int | Sequence[float] | None = None,
        scale: str = "difference",
        cause: int | None = None,
        stratum: StratumNames = None,
    ) -> Table:
        """Estimate the effect on the mean time without an event, up to any horizon.

        With a cause, it is the effect on the mean time lost to that cause.

        Parameters
        ----------
        horizon : float
            A time within the follow-up.
        by : str or list of str, optional
            The covariates that define the groups, as in `effect`.
        ci_prob : float, default 0.95
            The probability of the intervals.
        bins : int or sequence of float, optional
            For a numeric `by`, as in `effect`.
        scale : {"difference", "ratio"}, default "difference"
            How the two means are compared.
        cause : int, optional
            A code of the event column. By default, the model's `cause`.
        stratum : str or list of str, optional
            A stratum, a union of strata or an effect of the summary. By default, the primary one.

        Returns
        -------
        Table
            The columns of `effect`.

        Raises
        ------
        ValueError
            If the outcome is not a censored time, or `horizon` is outside the follow-up.

        Examples
        --------
        >>> timed = data.assign(y=1 + data["x"] + data["w"], status=1 + data["y"])
        >>> timed_fit = ps.Model(timed, **roles, event="status", cause=1).fit(draws=100)
        >>> timed_fit.restricted_mean(2, cause=2).notes[0]
        'The outcome is the restricted mean time lost to cause 2 up to 2.'
        """
        contrast = self._design.get_contrast(stratum)
        estimand = build_restricted_mean_effect(self._context, contrast, horizon, cause)
        groups = self._find_groups(by, bins)
        effects = self._estimate_groups(estimand, groups, EffectOptions(scale=scale))
        return self._format_effects(effects, horizon, None, ci_prob)

    def _tabulate_curves(
        self,
        times: Any,
        groups: RowGroups,
        scale: str,
        stratum: StratumNames,
        ci_prob: float,
        *,
        is_survival: bool,
        cause: int | None = None,
    ) -> Table:
        context, contrast = self._context, self._design.get_contrast(stratum)
        method_name = "survival" if is_survival else "estimate_cumulative_incidence"
        limit = find_contrast_limit(context, contrast, method_name)
        cause = None if is_survival else resolve_cause(context.study, cause)
        curves = estimate_group_curves(context, contrast, groups, limit, times, cause, scale)
        return self._note_used_prior(format_curves(curves, is_survival, self.alerts, ci_prob))
