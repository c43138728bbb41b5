"""Effects in the strata of an intermediate event, under principal ignorability."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Unpack

import numpy as np
from scipy.special import expit

from pstrat.comparators.cell_estimator import build_cell_estimator, weight_by_propensity
from pstrat.comparators.crossfit import CrossFitter
from pstrat.comparators.event_direction import fit_direction
from pstrat.comparators.guards import (
    build_interval_notes,
    compute_arm_weights,
    compute_level_propensities,
    require_two_arms,
)
from pstrat.comparators.learners import Forest
from pstrat.comparators.regression import compute_logit_loss, fit_binary_regression
from pstrat.comparators.truncation import truncate_propensity
from pstrat.data.arguments import require_choice
from pstrat.data.follow_up import choose_horizon
from pstrat.data.influence import Statistic, estimate_mean
from pstrat.data.linear import Array, build_orthonormal_basis, compute_gram_matrix
from pstrat.data.study import Study
from pstrat.data.validation import DesignOptions, prepare_study
from pstrat.designs.base import IGNORABILITY_NOTE
from pstrat.designs.intermediate import (
    AFFECTED_STRATA,
    build_event_strata,
    describe_direction_shares,
    describe_monotonicity,
    require_nonempty_stratum,
    require_possible_stratum,
    resolve_monotonicity,
    validate_monotonicity,
)
from pstrat.designs.strata import EVENTS, Cell
from pstrat.estimands.direction_check import check_direction
from pstrat.inference.direction import DirectionProbabilities
from pstrat.inference.observation import ObservationModel
from pstrat.inference.one_step import OneStepEstimator
from pstrat.results.estimate import Estimate

METHODS = {
    "multiply_robust": "multiply robust",
    "weighting": "principal-score weighting",
    "naive": "naive difference",
}


def principal_score(
    data: Any,
    *,
    outcome: str,
    treatment: str,
    intermediate: str,
    covariates: Sequence[str] | str = (),
    stratum: str = "always",
    method: str = "multiply_robust",
    monotonicity: str = "conditional",
    event: str | None = None,
    horizon: float | None = None,
    random_seed: int = 0,
    **design: Unpack[DesignOptions],
) -> Estimate:
    """Estimate a principal stratum's effect under monotonicity and principal ignorability.

        effect = E[p_s(X) {m_1(X) - m_0(X)}] / E[p_s(X)]

    Here p_s is the principal score, the probability of the stratum, and m_z is the mean outcome
    of the rows in arm z whose event equals the stratum's potential event.

    Parameters
    ----------
    data : DataFrame
        The study, with one row per unit.
    outcome : str
        The numeric or binary outcome column. It may be missing where `intermediate` is 0.
    treatment : str
        The binary assignment column.
    intermediate : str
        The binary column of the event after assignment, such as survival.
    covariates : sequence of str or str, default ()
        The covariate columns X, or one formula.
    stratum : {"always", "if_treated", "if_control", "never"}, default "always"
        The principal stratum.
    method : {"multiply_robust", "weighting", "naive"}, default "multiply_robust"
        "multiply_robust" (Jiang, Yang and Ding 2022) is cross-fitted with BART. "weighting"
        (Ding and Lu 2017) uses normalised logistic principal scores and assumes a randomised
        treatment. "naive" is the unadjusted difference between the observed groups.
    monotonicity : {"conditional", "increasing", "decreasing"}, default "conditional"
        The direction in which the treatment can move the event, as in `ps.Model`.
    event : str, optional
        For right-censored times, a binary column that is 1 where the event was observed.
    horizon : float, optional
        For right-censored times, the upper limit of the restricted mean.
    random_seed : int, default 0
        The seed of the folds and the learners.
    **design
        `weights`, `cluster`, `blocks`, `counts`, `assignment_probability`, `levels` and
        `missing`, as in `ps.Model`.

    Returns
    -------
    Estimate
        The average effect in the stratum.

    Raises
    ------
    ValueError
        If a column or an option is invalid, monotonicity excludes `stratum`, or its outcomes
        are not observed in both arms.

    Examples
    --------
    >>> import pandas as pd
    >>> import pstrat as ps
    >>> data = pd.DataFrame(
    ...     {"arm": [0, 0, 0, 0, 1, 1, 1, 1], "alive": [0, 0, 1, 1, 0, 1, 1, 1]}
    ... ).assign(score=[None, None, 1, 3, None, 4, 5, 6])
    >>> result = ps.principal_score(data, outcome="score", treatment="arm", intermediate="alive")
    >>> round(result.estimate, 3)
    3.0
    """
    roles: dict[str, Any] = {"outcome": outcome, "treatment": treatment, "event": event}
    study = prepare_study(data, **roles, intermediate=intermediate, covariates=covariates, **design)
    validate_monotonicity(monotonicity, intermediate)
    return PrincipalScoreEstimator.from_study(
        study, "ps.principal_score", horizon, random_seed, monotonicity
    ).estimate(stratum, method)


@dataclass(frozen=True, eq=False)
class PrincipalScoreEstimator:
    """Estimators of principal stratum effects that share cross-fitted nuisance functions.

    Attributes
    ----------
    requested_monotonicity : {"conditional", "increasing", "decreasing"}
    direction : DirectionProbabilities or None
        Each row's direction, if a fit has already estimated it.
    """

    fitter: CrossFitter
    horizon: float | None
    requested_monotonicity: str
    direction: DirectionProbabilities | None = None
    _cell_means: dict[Cell, Array] = field(default_factory=dict, init=False)

    @classmethod
    def from_study(
        cls,
        study: Study,
        method: str,
        horizon: float | None,
        seed: int = 0,
        monotonicity: str = "conditional",
        direction: DirectionProbabilities | None = None,
    ) -> PrincipalScoreEstimator:
        """Build the estimator for a two-arm `study`, with forests cross-fitted on 5 folds."""
        require_two_arms(study, method)
        learners = dict.fromkeys(("propensity", "outcome", "intermediate"), Forest())
        fitter = CrossFitter.from_study(study, learners, 5, 1, seed, reweight=False)
        return cls(fitter, choose_horizon(study, horizon), monotonicity, direction)

    @property
    def study(self) -> Study:
        """The validated data."""
        return self.fitter.study

    @cached_property
    def _monotonicity(self) -> str:
        return resolve_monotonicity(self.study, self.requested_monotonicity)

    @cached_property
    def increasing_probability(self) -> Array | float:
        """The probability that the treatment raises the event, by row if that varies."""
        if self._monotonicity != "conditional":
            return float(self._monotonicity == "increasing")
        if self.direction is not None and len(self.direction.in_sample) == self.study.n_obs:
            return self.direction.in_sample
        return fit_direction(self.study, self.horizon, self.fitter.seed).in_sample

    def _describe_monotonicity(self) -> str:
        is_inferred = self._monotonicity != self.requested_monotonicity
        return describe_monotonicity(self.study, self._monotonicity, is_inferred)

    def describe_direction(self) -> list[str]:
        """State the assumption, with the share of rows in each direction or any refutation."""
        study, remark = self.study, None
        if self._monotonicity == "conditional":
            share = np.average(self.increasing_probability, weights=study.weights)
            remark = describe_direction_shares(study, float(share))
        elif self._monotonicity == self.requested_monotonicity:
            estimator, _ = self._build_estimator({})
            sample = weight_by_propensity(self.fitter, self.propensity)
            remark = check_direction(estimator, sample, self._monotonicity)
        return [self._describe_monotonicity(), *filter(None, [remark])]

    @cached_property
    def _observation(self) -> ObservationModel:
        return ObservationModel(self.study, self.horizon)

    @cached_property
    def propensity(self) -> Array:
        """The truncated held-out propensity scores, of shape (n_rows,)."""
        propensity = self.fitter.fit_propensity(self.fitter.folds[0], self.fitter.order)
        return truncate_propensity(self.study, propensity)

    @cached_property
    def _event_probabilities(self) -> Array:
        """The probability of the event in each arm, of shape (2, n_rows)."""
        return self.fitter.fit_arm_means("intermediate", self.fitter.folds[0], self.fitter.order)

    def _select_cell_rows(self, arm: int, event: int) -> np.ndarray:
        study = self.study
        rows = (
            (study.arm == arm)
            & (study.uptake == event)
            & (self._observation.inverse_response_weights > 0)
        )
        if not rows.any():
            raise ValueError(
                f"No row with {study.roles['treatment']!r} = {arm} and "
                f"{study.roles['intermediate']!r} = {event} has an outcome, so the stratum has no "
                "effect to estimate. Where the outcome needs the event, only 'always' has one."
            )
        return rows

    def _predict_cell_mean(self, arm: int, event: int) -> Array:
        if (cell := Cell(arm, event)) not in self._cell_means:
            self._cell_means[cell] = self._fit_cell_mean(arm, event)
        return self._cell_means[cell]

    def _fit_cell_mean(self, arm: int, event: int) -> Array:
        fitter = self.fitter
        rows = fitter.order[self._select_cell_rows(arm, event)[fitter.order]]
        weights = self.study.weights
        undersmoothing_factor = fitter.compute_undersmoothing_factor(self.propensity)
        return fitter.predict_held_out(
            "outcome",
            self._observation.outcomes,
            fitter.folds[0],
            rows,
            weights,
            undersmoothing_factor,
        )

    def build_cell_estimator(self, stratum: str) -> tuple[OneStepEstimator, tuple[float, float]]:
        """Build the one-step estimator for the stratum's two cells, and its outcome's scale."""
        require_choice("stratum", stratum, EVENTS)
        return self._build_estimator(
            {Cell(*cell): self._predict_cell_mean(*cell) for cell in enumerate(EVENTS[stratum])}
        )

    def _build_estimator(
        self, cell_means: dict[Cell, Array]
    ) -> tuple[OneStepEstimator, tuple[float, float]]:
        strata = build_event_strata(list(EVENTS), self.study.truncated, is_ignorable=False)
        return build_cell_estimator(
            strata, self._observation, self._event_probabilities, cell_means
        )

    def estimate(self, stratum: str, method: str) -> Estimate:
        """Estimate the effect in `stratum` by `method`, a key of `METHODS`."""
        require_choice("stratum", stratum, EVENTS)
        require_possible_stratum(self.study, stratum, self._monotonicity)
        require_choice("method", method, METHODS)
        if self._monotonicity == "conditional" and stratum in AFFECTED_STRATA.values():
            require_nonempty_stratum(self.study, stratum, self.increasing_probability)
        study = self.study
        correction = self.fitter.build_correction(self._base_weights)
        effect = correction.correct_statistic(getattr(self, f"_estimate_{method}")(stratum))
        notes: tuple[str, ...] = (self._describe_monotonicity(), IGNORABILITY_NOTE)
        if method == "multiply_robust" and self._monotonicity != "conditional":
            notes = (*self.describe_direction(), IGNORABILITY_NOTE)
        if method == "naive":
            notes = ("It compares different kinds of people, and so is not a causal effect.",)
        elif method == "weighting" and study.assignment_probability is None:
            notes += ("It assumes a randomised treatment, and does not adjust for confounding.",)
        return Estimate(
            estimate=effect.value,
            std_error=effect.compute_std_error(self.fitter.units),
            n_obs=study.n_obs,
            estimand=f"Effect in {stratum}",
            method=METHODS[method],
            reference=correction.build_reference(effect),
            notes=notes + build_interval_notes(study, effect),
        )

    def _compute_cell_share(
        self, stratum: str, arm: int, probabilities: Array, increasing: Array | float
    ) -> Array:
        """Return the stratum's probability conditional on its observed cell in `arm`."""
        cell_probability = probabilities[arm] if EVENTS[stratum][arm] else 1 - probabilities[arm]
        score = _compute_principal_score(stratum, probabilities, increasing)
        return np.clip(score / np.maximum(cell_probability, 1e-9), 0, 1)

    def _estimate_multiply_robust(self, stratum: str) -> Statistic:
        study, probabilities = self.study, self._event_probabilities
        inverse_weights = [
            (study.arm == 0) / (1 - self.propensity),
            (study.arm == 1) / self.propensity,
        ]
        event_scores = [
            probabilities[arm_index]
            + inverse_weights[arm_index] * (study.uptake - probabilities[arm_index])
            for arm_index in (0, 1)
        ]
        stratum_scores, effect_scores = (
            _compute_principal_score(stratum, event_scores, self.increasing_probability),
            np.zeros(study.n_obs),
        )
        for arm, event in enumerate(EVENTS[stratum]):
            predictions = self._predict_cell_mean(arm, event)
            weight = self._compute_cell_share(
                stratum, arm, probabilities, self.increasing_probability
            )
            weight = (
                weight
                * inverse_weights[arm]
                * (study.uptake == event)
                * self._observation.inverse_response_weights
            )
            effect_scores += (2 * arm - 1) * (
                stratum_scores * predictions + weight * (self._observation.outcomes - predictions)
            )
        return estimate_mean(effect_scores, study.weights) / estimate_mean(
            stratum_scores, study.weights
        )

    def _compute_cell_mean(self, arm: int, event: int, weight: Array | float) -> Statistic:
        row_weights = (
            self._base_weights
            * self._observation.inverse_response_weights
            * self._select_cell_rows(arm, event)
            * weight
        )
        return estimate_mean(self._observation.outcomes, row_weights)

    @cached_property
    def _base_weights(self) -> Array:
        return compute_arm_weights(self.study)

    def _estimate_naive(self, stratum: str) -> Statistic:
        control_mean, treated_mean = (
            self._compute_cell_mean(arm, event, 1.0) for arm, event in enumerate(EVENTS[stratum])
        )
        return treated_mean - control_mean

    def _estimate_weighting(self, stratum: str) -> Statistic:
        """Weight by principal scores. The influence includes both logistic regressions."""
        study = self.study
        design = build_orthonormal_basis(
            np.hstack([study.covariates, compute_level_propensities(study)]), study.weights
        )
        fits = [
            _EventRegression.fit(design, study.uptake, study.weights * (study.arm == arm_index))
            for arm_index in (0, 1)
        ]
        probabilities, arm_means = np.array([fit.probability for fit in fits]), []
        increasing: Array | float = float(self._monotonicity == "increasing")
        if self._monotonicity == "conditional":
            increasing = 1.0 * (probabilities[1] >= probabilities[0])
        for arm, event in enumerate(EVENTS[stratum]):
            weight = self._compute_cell_share(stratum, arm, probabilities, increasing)
            if not weight[self._select_cell_rows(arm, event)].any():
                raise ValueError(
                    f"The logistic principal score of stratum={stratum!r} is 0 in every row of "
                    f"arm {arm}. Use method='multiply_robust'."
                )
            cell_mean = self._compute_cell_mean(arm, event, weight)
            influence = cell_mean.influence.copy()
            for fit, perturbation in zip(fits, 1e-6 * np.eye(2)[..., None], strict=True):
                derivative = (
                    self._compute_cell_share(stratum, arm, probabilities + perturbation, increasing)
                    - weight
                ) / 1e-6
                influence += fit.compute_influence(
                    cell_mean.influence * derivative / np.maximum(weight, 1e-12)
                )
            arm_means.append(Statistic(cell_mean.value, influence))
        return arm_means[1] - arm_means[0]


def _compute_principal_score(stratum: str, probabilities: Any, increasing: Array | float) -> Array:
    """Return the stratum's probability, from the event's in each arm and the direction's."""
    control, treated = probabilities
    always = increasing * control + (1 - increasing) * treated
    return {
        "always": always,
        "if_treated": treated - always,
        "if_control": control - always,
        "never": 1 - control - treated + always,
    }[stratum]


@dataclass(frozen=True, eq=False)
class _EventRegression:
    """A logistic regression of the event in one arm. Rows of the other arm have weight 0."""

    design: Array
    event: np.ndarray
    weights: Array
    probability: Array

    @classmethod
    def fit(cls, design: Array, event: np.ndarray, weights: Array) -> _EventRegression:
        in_arm = weights > 0
        if not np.ptp(event[in_arm]):
            return cls(design, event, weights, np.full(len(event), float(event[in_arm][0])))
        coefficients = fit_binary_regression(
            design[in_arm], event[in_arm], weights[in_arm], compute_logit_loss, 1e-10
        )
        return cls(design, event, weights, expit(design @ coefficients))

    def compute_influence(self, probability_gradient: Array) -> Array:
        """Return each row's influence on a statistic with this gradient in the probabilities."""
        variance = self.probability * (1 - self.probability)
        hessian = compute_gram_matrix(self.design, self.weights * variance) + 1e-8 * np.eye(
            self.design.shape[1]
        )
        direction = np.linalg.solve(hessian, self.design.T @ (probability_gradient * variance))
        return self.weights * (self.event - self.probability) * (self.design @ direction)
