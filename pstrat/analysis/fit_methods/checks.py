"""The methods of `Fit` that check the model and vary its assumptions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pstrat.analysis.fit_methods.base import FitState
from pstrat.comparators.balance import compute_balance
from pstrat.data.arguments import require_positive
from pstrat.diagnostics import replicates
from pstrat.diagnostics.instrument import estimate_instrument_strength, evaluate_inequalities
from pstrat.diagnostics.missing_shift import analyse_missing_shift, validate_shift_arguments
from pstrat.diagnostics.sensitivity import BoundsSensitivity, Violation, analyse_sensitivity
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.summary import replace_effect_prior
from pstrat.inference.engine import compute_estimand
from pstrat.model.auxiliary import require_no_auxiliaries
from pstrat.model.effect_prior import build_sceptical_prior
from pstrat.report import instrument
from pstrat.report.comparison import format_prior_sensitivity
from pstrat.report.effect_prior import (
    format_effect_priors,
)
from pstrat.report.missing_shift import format_missing_shift
from pstrat.report.predictive import format_predictive_checks
from pstrat.report.sensitivity import format_sensitivity
from pstrat.results.table import Table


class CheckMethods(FitState):
    """A part of `Fit`."""

    def check_fit(self, ci_prob: float = 0.95) -> Table:
        """Compare the uptake in each arm and the outcome in each cell with the model's replicates.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the predictive intervals.

        Returns
        -------
        Table
            For each statistic, its `observed` value; the replicates' `estimate`, `std_error`,
            `lower` and `upper`; and `p_value`, the share of replicates above the observed value.

        Examples
        --------
        >>> fit.check_fit().index[0]
        'mean of treatment, at instrument 0'
        """
        table = format_predictive_checks(
            replicates.compute_predictive_checks(self._context, ci_prob)
        )
        return self._note_unused_prior(table, "Fit.check_fit")

    def instrument_strength(self, ci_prob: float = 0.95) -> Table:
        """Tabulate the linear first stage beside the posterior share of compliers.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            The columns `estimate`, `std_error`, `lower`, `upper` and `f_statistic`. A note gives
            the Anderson-Rubin set.

        Raises
        ------
        ValueError
            If the model has no instrument.

        Examples
        --------
        >>> fit.instrument_strength().index.tolist()
        ['complier share (posterior)', 'first stage (linear)']
        """
        strength = estimate_instrument_strength(self._context)
        return instrument.format_instrument_strength(
            strength, self._design.first_stage_label, ci_prob
        )

    def inequalities(self, bins: int = 4, ci_prob: float = 0.95) -> Table:
        """Test the inequalities that a valid instrument implies.

        Parameters
        ----------
        bins : int, default 4
            The number of quantile intervals of the outcome.
        ci_prob : float, default 0.95
            The probability of the intervals, and one less the level of the joint test.

        Returns
        -------
        Table
            For each treatment and outcome interval, the implied share of compliers: `estimate`,
            `std_error`, `lower`, `upper`, and a `verdict` of "holds", "strained" or "violated".

        Raises
        ------
        ValueError
            If the instrument or the treatment is not binary.

        Examples
        --------
        >>> fit.inequalities().index[0]
        ('untreated', '0')
        """
        table = instrument.format_inequalities(evaluate_inequalities(self._context, bins, ci_prob))
        return self._note_unused_prior(table, "Fit.inequalities")

    def overlap(self) -> Table:
        """Count the rows in each arm by their propensity score.

        Returns
        -------
        Table
            For each interval of the score, a column of counts for each arm.

        Examples
        --------
        >>> int(fit.overlap().sum().sum())
        1000
        """
        return instrument.format_overlap(self._context.study, self._context.propensities)

    def balance(self) -> Table:
        """Compare the arms in the model's covariates, and in how often the outcome is missing.

        Returns
        -------
        Table
            The table of `ps.balance`.

        Examples
        --------
        >>> fit.balance().index.tolist()
        ['x']
        """
        study = self.posterior.study
        return compute_balance(
            study, {study.roles["outcome"]: study.missing} if study.missing.any() else {}
        )

    def sensitivity(
        self,
        direct_effect: Any = None,
        *,
        defier_share: Any = None,
        defier_effect: float | None = None,
        outcome_gap: Any = None,
        missing_shift: Any = None,
        margin: float | None = None,
        odds_ratio: Any = None,
        stratum: str | None = None,
        ci_prob: float = 0.95,
    ) -> Table:
        """Estimate the effect if one assumption fails by given amounts.

        By default it varies `outcome_gap` under principal ignorability, and otherwise
        `direct_effect`, over a range that spans the tipping point.

        Parameters
        ----------
        direct_effect : float or array-like of float, optional
            Effects of the instrument itself on everyone's outcome.
        defier_share : float or array-like of float, optional
            Shares of those whom the assignment moves the other way. With an intermediate event,
            the table is then of the bounds, and True tries every share that the data allow.
        defier_effect : float, default 0
            With an instrument, the treatment's effect on the defiers.
        outcome_gap : float or array-like of float, optional
            By how much the mean outcome of the other strata in a cell exceeds this stratum's, at
            the same covariates.
        missing_shift : float, array-like of float, True or dict, optional
            By how much the treated arm's missing outcomes exceed their mean under missingness at
            random; for a binary outcome, in probability. True selects a grid. A dict gives such
            values for "treated", "control" or both, and the table has each combination.
        margin : float, default 0
            With `missing_shift`, the value that the tipping point is measured against.
        odds_ratio : float or array-like of float, optional
            With an intermediate event, odds ratios between the two potential events, given the
            covariates. Monotonicity is `inf`, and independence is 1. True tries a default grid.
        stratum : str, optional
            A stratum, or one of the summary's effects. By default, the primary effect.
        ci_prob : float, default 0.95
            The probability of the intervals.

        Returns
        -------
        Table
            For each amount, `estimate`, `std_error`, `lower` and `upper`; or for bounds,
            `lower_bound`, `upper_bound`, `lower` and `upper`. `.attrs["tipping_point"]` is the
            smallest amount that changes whether the interval includes zero, or None. With
            `missing_shift`, `.attrs["tipping_points"]` has one for each arm.

        Raises
        ------
        ValueError
            If two violations are given, or the fit does not make the violated assumption.

        Examples
        --------
        >>> fit.sensitivity([0, 0.05]).index.name
        'direct_effect'
        """
        violation = Violation(direct_effect, defier_share, defier_effect, outcome_gap, odds_ratio)
        contrast = self._design.get_contrast(stratum)
        validate_shift_arguments(missing_shift, margin, violation)
        if missing_shift is not None:
            effect = self._estimate_contrast(contrast).draws
            shifts = analyse_missing_shift(
                self._context, contrast, effect, missing_shift, margin, ci_prob
            )
            return self._note_used_prior(format_missing_shift(shifts, self.alerts, ci_prob))
        contrast.require_no_union("Fit.sensitivity")
        analysis = analyse_sensitivity(self._context, self._summary, contrast, violation, ci_prob)
        table = format_sensitivity(analysis, ci_prob)
        if isinstance(analysis, BoundsSensitivity):
            return self._note_unused_prior(table, "the bounds of Fit.sensitivity")
        return self._note_used_prior(table)

    def prior_sensitivity(
        self, scales: Sequence[float] | None = None, ci_prob: float = 0.95, **options: Any
    ) -> Table:
        """Refit the model with all of its priors narrower and wider.

        If the model has an `effect_prior` and `scales` is not given, nothing is refitted. The
        effect is shown under a flat prior, a sceptical one and the supplied one. The sceptical
        prior is normal about 0, with a tenth of the outcome's standard deviation.

        Parameters
        ----------
        scales : sequence of float, optional
            The factors on the components' prior scales. By default (0.5, 1, 2).
        ci_prob : float, default 0.95
            The probability of the intervals.
        **options
            Passed to `Model.fit`.

        Returns
        -------
        Table
            For each scale, `estimate`, `std_error`, `lower`, `upper`, and `shift`, the change in
            the model's posterior mean, in this fit's standard errors. With the rows "flat",
            "sceptical" and "supplied", `shift` is from the first, in its standard errors.

        Raises
        ------
        ValueError
            If a scale is not positive, or `pymc_model` was edited.

        Examples
        --------
        >>> fit.prior_sensitivity([1, 2], draws=100).index.tolist()
        [1, 2]
        """
        if scales is None and self._context.specification.effect_prior is not None:
            return self._compare_effect_priors(ci_prob)
        scales = np.ravel((0.5, 1, 2) if scales is None else scales).tolist()
        for scale in scales or [None]:
            require_positive("Each of scales", scale)
        fits = {
            scale: self if scale == 1 else self._refit_with_prior_scale(scale, options)
            for scale in scales
        }
        model_means = np.array([fit._summary.model["late"].mean() for fit in fits.values()])
        shifts = (model_means - self._summary.model["late"].mean()) / self.late.std_error
        unconverged_scales = [scale for scale, fit in fits.items() if not fit._has_converged]
        estimates = {scale: fit.late for scale, fit in fits.items()}
        return format_prior_sensitivity(estimates, shifts, unconverged_scales, ci_prob)

    def _compare_effect_priors(self, ci_prob: float) -> Table:
        specification, contrast = self._context.specification, self._design.primary_contrast
        priors = {"flat": None, "sceptical": build_sceptical_prior(specification)}
        draws = {}
        for name, prior in priors.items():
            context = replace_effect_prior(self._context, prior)
            draws[name] = compute_estimand(MeanEffect(context, contrast), context)["effect"][:, 0]
        priors["supplied"], draws["supplied"] = (
            specification.effect_prior,
            self._summary.reported["late"],
        )
        return format_effect_priors(draws, priors, self.late.estimand, ci_prob)

    def _refit_with_prior_scale(self, scale: float, options: dict[str, Any]) -> FitState:
        if self.posterior.is_edited:
            raise ValueError(
                "A refit would lose your edits to pymc_model. Edit and fit a new Model."
            )
        remedy = "To vary the prior on the effect, fit with effect_prior=."
        require_no_auxiliaries(self._context.study, "A refit by Fit.prior_sensitivity", remedy)
        arguments = self.model.model_arguments.arguments
        components = {
            name: replace(arguments[name], prior_scale=scale * arguments[name].prior_scale)
            for name in ("strata_model", "outcome_model")
        }
        options = {"random_seed": self.posterior.seed, "progressbar": False} | options
        return self.model.variant(**components).fit(**options)
