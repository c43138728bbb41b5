"""The methods of `Fit` for heterogeneity, policies and extrapolation."""

from collections.abc import Sequence
from typing import Any

from pstrat.analysis import decisions
from pstrat.analysis.fit_methods.base import FitState
from pstrat.analysis.policy import FitContents, Policy
from pstrat.designs.contrasts import StratumNames
from pstrat.estimands.policy import PolicyOptions
from pstrat.report.heterogeneity import HeterogeneityTest
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table


class DecisionMethods(FitState):
    """A part of `Fit`."""

    def test_heterogeneity(
        self, *, of: str = "treatment", stratum: StratumNames = None
    ) -> HeterogeneityTest:
        """Test whether the effect varies with the covariates.

        Each fifth of the rows is checked against the predictions of a refit to the others.

        Parameters
        ----------
        of : {"treatment", "offer"}, default "treatment"
            The compliers' effect of the treatment, or everyone's effect of the assignment.
        stratum : str or list of str, optional
            As in `effect`.

        Returns
        -------
        HeterogeneityTest
            An `Estimate` of the effect's spread, with `.p_value`, `.groups` and `.plot()`.

        Raises
        ------
        ValueError
            If the model has no covariates, or the design does not identify the effect.

        Examples
        --------
        >>> fit.test_heterogeneity().p_value < 0.05
        True
        """
        return decisions.run_heterogeneity_test(self._context, self.alerts, of, stratum)

    def project_effect(
        self,
        covariates: Sequence[str] | str = (),
        *,
        of: str = "treatment",
        stratum: StratumNames = None,
        ci_prob: float = 0.95,
    ) -> Table:
        """Estimate the best linear projection of the conditional effect on some covariates.

        Parameters
        ----------
        covariates : str or sequence of str, optional
            Covariates of the model, or terms of its formula. By default, all.
        of : {"treatment", "offer"}, default "treatment"
            The compliers' effect of the treatment, or everyone's effect of the assignment.
        stratum : str or list of str, optional
            As in `effect`.
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            For the intercept and each column, `estimate`, `std_error`, `lower` and `upper`.

        Raises
        ------
        ValueError
            If a name is not a covariate, or the compliers are too few to estimate every slope.

        Examples
        --------
        >>> fit.project_effect(["x"]).index.tolist()
        ['intercept', 'x']
        """
        return decisions.tabulate_projection(
            self._context, self.alerts, covariates, of, stratum, ci_prob
        )

    def estimate_qini_curve(
        self,
        *,
        of: str = "treatment",
        stratum: StratumNames = None,
        minimize: bool = False,
        ci_prob: float = 0.95,
    ) -> Table:
        """Estimate the gain from selecting each share of people, by their held-out prediction.

        Parameters
        ----------
        of : {"treatment", "offer"}, default "treatment"
            The compliers' effect of the treatment, or everyone's effect of the assignment.
        stratum : str or list of str, optional
            As in `effect`.
        minimize : bool, default False
            Whether a lower outcome is better.
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            For each `share`, the gain in the mean outcome over selecting nobody: `estimate`,
            `std_error`, `lower` and `upper`; and `at_random`, the gain with no ranking.
            `.attrs["area"]` is an `Estimate` of the area between the two.

        Raises
        ------
        ValueError
            If the model has no covariates, or the design does not identify the effect.

        Examples
        --------
        >>> fit.estimate_qini_curve(of="offer").attrs["area"].estimate > 0
        True
        """
        return decisions.tabulate_qini_curve(
            self._context, self.alerts, of, stratum, minimize, ci_prob
        )

    def learn_policy(
        self,
        cost: float = 0.0,
        *,
        uptake_cost: float = 0.0,
        budget: float | None = None,
        depth: int | None = None,
        covariates: Sequence[str] | str = (),
        minimize: bool = False,
    ) -> Policy:
        """Learn whom to make an offer to: those whose expected gain exceeds its cost.

        Parameters
        ----------
        cost : float, default 0.0
            The cost of each offer, in the outcome's units.
        uptake_cost : float, default 0.0
            The cost of each uptake, or unit of a dose, that an offer adds.
        budget : float, optional
            The largest share of the population to make an offer to.
        depth : int, optional
            Makes the rule a tree, with at most this many conditions in a leaf; from 1 to 4.
        covariates : str or sequence of str, optional
            The covariates that the tree may split on. By default, all.
        minimize : bool, default False
            Whether a lower outcome is better.

        Returns
        -------
        Policy
            It has `.predict()`, `.value`, `.rules`, `.plot()` and `.save()`.

        Raises
        ------
        ValueError
            If the model has no covariates, more than two arms, or a truncated outcome.

        Examples
        --------
        >>> policy = fit.learn_policy(cost=0.02)
        >>> policy.predict(data.head(2).assign(x=[0.1, 0.9])).tolist()
        [False, True]
        """
        options = PolicyOptions(cost, uptake_cost, budget, depth, minimize)
        contents = FitContents(
            self.model.model_arguments, self.posterior, self._summary, self._idata
        )
        return decisions.learn_policy(self._context, self.alerts, contents, options, covariates)

    def evaluate_policy(
        self, offers: Any, cost: float = 0.0, *, uptake_cost: float = 0.0, minimize: bool = False
    ) -> Estimate:
        """Estimate the net gain per person from a rule of your own, over offering to nobody.

        The rule must not have been chosen from these rows' outcomes, other than by this fit's
        `learn_policy`, whose offers are recognised and cross-fitted.

        Parameters
        ----------
        offers : Series, array-like of shape (n_rows,) or scalar
            Whether each fitted row gets an offer, or its probability. A Series is aligned by index.
        cost : float, default 0.0
            The cost of each offer, in the outcome's units.
        uptake_cost : float, default 0.0
            The cost of each uptake, or unit of a dose, that an offer adds.
        minimize : bool, default False
            Whether a lower outcome is better.

        Returns
        -------
        Estimate

        Raises
        ------
        ValueError
            If `offers` does not match the rows or depends on the assignment, or the model has more
            than two arms or a truncated outcome.

        Examples
        --------
        >>> fit.evaluate_policy(data["x"] > 0.7).estimate > fit.evaluate_policy(True).estimate
        True
        """
        options = PolicyOptions(cost, uptake_cost, minimize=minimize)
        return decisions.evaluate_policy(self._context, self.alerts, offers, options)

    def compare_strata(self, ci_prob: float = 0.95) -> Table:
        """Compare the mean outcomes of always-takers and never-takers with the compliers'.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            For each mean and each difference at one uptake, `estimate`, `std_error`, `lower` and
            `upper`. `.attrs` has the `statistic` and `p_value` of a test of no difference.

        Raises
        ------
        ValueError
            Without a binary instrument and treatment, exclusion and monotonicity.

        Examples
        --------
        >>> fit.compare_strata().index[0]
        'always-takers, treated'
        """
        return decisions.tabulate_strata_means(self._context, self.alerts, ci_prob)

    def extrapolate_effect(self, ci_prob: float = 0.95) -> Table:
        """Estimate the average effects beyond compliers, if the marginal effect is linear.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            For the rows "ATE", "ATT" and "ATU", `estimate`, `std_error`, `lower` and `upper`; then
            `lower_bound` and `upper_bound`, which do not assume linearity. With one-sided
            noncompliance only one row has an estimate. Otherwise `.attrs["slope"]` is an `Estimate`
            of the slope of the marginal treatment effect, which `.plot()` shows.

        Raises
        ------
        ValueError
            Without a binary instrument and treatment, exclusion and monotonicity.

        Examples
        --------
        >>> fit.extrapolate_effect().index.tolist()
        ['ATE', 'ATT', 'ATU']
        """
        return decisions.tabulate_extrapolation(self._context, self.alerts, ci_prob)
