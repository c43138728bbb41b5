"""Effect estimates from cross-fitted nuisance functions, and their result types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pstrat.comparators import diagnostics
from pstrat.comparators.crossfit import CrossFitter, HeldOutPredictions
from pstrat.comparators.folds import encode_units
from pstrat.comparators.guards import build_interval_notes
from pstrat.comparators.late import (
    RatioEstimate,
    RatioStatistics,
    build_late_notes,
    compute_late,
    get_estimand_name,
)
from pstrat.comparators.learners import Forest, Parametric, Stack
from pstrat.comparators.scores import compute_aipw_score, compute_inverse_probability_weights
from pstrat.comparators.truncation import get_propensity_limits, truncate_propensity
from pstrat.data.arguments import require_count
from pstrat.data.influence import Statistic, estimate_mean
from pstrat.data.linear import Array
from pstrat.data.study import Study
from pstrat.inference.robust_regression import StdErrors, validate_std_errors
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table

OUTCOME_REGRESSION, IPW, AIPW, DML = "outcome regression", "IPW", "AIPW", "DML"
# The nuisance functions that each estimator uses.
NUISANCE_ROLES = {
    OUTCOME_REGRESSION: ("outcome",),
    IPW: ("propensity",),
    AIPW: ("outcome", "propensity"),
    DML: ("outcome", "treatment", "propensity"),
}


@dataclass(frozen=True, eq=False)
class CrossFitSettings:
    """The validated estimator options documented in `ps.dml`."""

    outcome_learner: Any = None
    treatment_learner: Any = None
    propensity_learner: Any = None
    folds: Any = 5
    n_repeats: int = 1
    truncate: float | None = None
    n_boot: int = 200
    random_seed: Any = 0
    std_errors: StdErrors = "leverage"

    def __post_init__(self) -> None:
        validate_std_errors(self.std_errors)
        require_count("n_boot", self.n_boot, 2)
        is_valid = isinstance(self.truncate, int | float) and 0 <= self.truncate < 0.5
        if not (is_valid or self.truncate is None):
            raise ValueError(f"truncate must be at least 0 and below 0.5; got {self.truncate!r}.")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CrossFitEstimate(Estimate):
    """An `Estimate` with its held-out predictions and their diagnostics.

    `ps.aipw`, `ps.ipw`, `ps.outcome_regression` and `ps.dml` return it. All diagnostics but
    `stability` use the first repeat.

    Attributes
    ----------
    nuisances : tuple
        The held-out predictions of each repeat: `propensity` of shape (n_rows,), and `outcome`
        and `treatment` of shape (2, n_rows). `treatment` is None without an instrument.

    Examples
    --------
    >>> import pstrat as ps
    >>> study = ps.simulation.simulate("C", n=200, random_seed=1)
    >>> roles = dict(outcome=study.roles["outcome"], treatment=study.roles["instrument"])
    >>> covariates = study.roles["covariates"]
    >>> result = ps.ipw(study.data, **roles, covariates=covariates, folds=2, n_boot=2)
    >>> result.nuisances[0].outcome.shape, result.folds.shape
    ((2, 200), (1, 200))
    """

    nuisances: tuple[HeldOutPredictions, ...]
    fitter: CrossFitter
    settings: CrossFitSettings

    @property
    def folds(self) -> NDArray:
        """Each row's fold index, as an ndarray of shape (n_repeats, n_rows)."""
        return self.fitter.folds.copy()

    @property
    def truncated(self) -> pd.Index:
        """The index labels of the rows whose propensity score was truncated in any repeat."""
        study = self.fitter.study
        return study.index[_find_truncated_rows(study, self.method, self.nuisances, self.settings)]

    def overlap(self) -> Table:
        """Summarise the propensity score in each arm, before truncation.

        Returns
        -------
        Table
            One row per arm, with the columns `rows`, `min`, `5%`, `median`, `95%`, `max` and
            `extreme`, the proportion of rows outside [0.05, 0.95].

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", n=200, random_seed=1)
        >>> roles = dict(outcome=study.roles["outcome"], treatment=study.roles["instrument"])
        >>> covariates = study.roles["covariates"]
        >>> result = ps.ipw(study.data, **roles, covariates=covariates, folds=2, n_boot=2)
        >>> result.overlap().index.tolist()
        ['treatment = 0', 'treatment = 1']
        """
        return diagnostics.tabulate_overlap(self.fitter.study, self.nuisances[0].propensity)

    def weight_tails(self) -> Table:
        """Summarise the inverse probability weights, scaled to a mean of 1 in each arm.

        Returns
        -------
        Table
            One row per arm, with the columns `rows`, `effective_rows` (Kish's effective sample
            size), `median`, `99%`, `max` and `top_1%_share`, the share of the total weight in
            the largest 1% of weights.

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", n=200, random_seed=1)
        >>> roles = dict(outcome=study.roles["outcome"], treatment=study.roles["instrument"])
        >>> covariates = study.roles["covariates"]
        >>> result = ps.ipw(study.data, **roles, covariates=covariates, folds=2, n_boot=2)
        >>> table = result.weight_tails()
        >>> (table["effective_rows"] < table["rows"]).tolist()
        [True, True]
        """
        return diagnostics.tabulate_weight_tails(self.fitter.study, self._compute_weights())

    def balance(self) -> Table:
        """Compare covariate means between arms, before and after inverse probability weighting.

        Returns
        -------
        Table
            One row per covariate column, with its standardised mean difference in the columns
            `before` and `after`.

        Raises
        ------
        ValueError
            If there are no covariates.

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", n=200, random_seed=1)
        >>> roles = dict(outcome=study.roles["outcome"], treatment=study.roles["instrument"])
        >>> covariates = study.roles["covariates"]
        >>> result = ps.ipw(study.data, **roles, covariates=covariates, folds=2, n_boot=2)
        >>> result.balance().columns.tolist()
        ['before', 'after']
        """
        return diagnostics.tabulate_balance(self.fitter.study, self._compute_weights())

    def calibration(self) -> Table:
        """Measure the held-out loss and calibration of each nuisance function.

        Returns
        -------
        Table
            One row per nuisance function and arm, with the columns `rows`, `rmse`, `r_squared`,
            `bias` and `slope`. A calibrated learner has bias 0 and slope 1.

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", n=200, random_seed=1)
        >>> roles = dict(outcome=study.roles["outcome"], treatment=study.roles["instrument"])
        >>> covariates = study.roles["covariates"]
        >>> result = ps.ipw(study.data, **roles, covariates=covariates, folds=2, n_boot=2)
        >>> result.calibration().index[0]
        ('propensity', 'all rows')
        """
        return diagnostics.tabulate_calibration(self.fitter.study, self.nuisances[0])

    def stability(
        self,
        learners: Mapping[str, Any] | None = None,
        seeds: Sequence[int] = (1, 2, 3),
        truncations: Sequence[float] = (0.001, 0.01, 0.05, 0.1),
    ) -> Table:
        """Refit the estimator with one learner, seed or truncation level changed at a time.

        Parameters
        ----------
        learners : mapping, optional
            By label, one regressor for every nuisance function, or a dict such as
            `{"outcome_learner": ...}`. The default is `Parametric()` and `Stack()`.
        seeds : sequence of int, default (1, 2, 3)
            The seeds of new folds.
        truncations : sequence of float, default (0.001, 0.01, 0.05, 0.1)
            The values of `truncate`. They apply only if a fitted propensity score is used.

        Returns
        -------
        Table
            One row per change, after the original estimate. The columns are `estimate`,
            `std_error`, `lower`, `upper` and `shift`, the change in original standard errors.

        Raises
        ------
        ValueError
            If `learners` names a learner that the estimator does not use.

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", n=200, random_seed=1)
        >>> roles = dict(outcome=study.roles["outcome"], treatment=study.roles["instrument"])
        >>> covariates = study.roles["covariates"]
        >>> result = ps.ipw(study.data, **roles, covariates=covariates, folds=2, n_boot=2)
        >>> result.stability(learners={}, seeds=[1], truncations=[0.05]).index.tolist()
        [('as fitted', 'IPW'), ('fold seed', '1'), ('truncation', '0.05')]
        """
        study, method = self.fitter.study, self.method
        learner_options = [f"{role}_learner" for role in NUISANCE_ROLES[method]]
        # A standard error for comparison needs fewer refits than one for publication.
        settings = replace(self.settings, n_boot=min(self.settings.n_boot, 50))
        if learners is None:
            learners = {"parametric": Parametric(), "with boosted trees": Stack()}
        estimates: dict[tuple[str, str], Estimate] = {("as fitted", method): self}
        for label, learner in learners.items():
            overrides = (
                learner if isinstance(learner, Mapping) else dict.fromkeys(learner_options, learner)
            )
            if not set(overrides) <= set(learner_options):
                raise ValueError(
                    f"learners[{label!r}] has the keys {list(overrides)}; the learners of {method} "
                    f"are {', '.join(learner_options)}."
                )
            learner_settings = replace(settings, random_seed=self.fitter.seed, **overrides)
            estimates["learner", str(label)] = estimate_effect(study, method, learner_settings)
        n_repeats = len(self.nuisances)
        n_folds = int(self.fitter.folds.max()) + 1
        for seed in seeds:
            seed_settings = replace(settings, folds=n_folds, n_repeats=n_repeats, random_seed=seed)
            estimates["fold seed", str(seed)] = estimate_effect(study, method, seed_settings)
        for level in truncations if _uses_truncation(study, method) else ():
            truncation_settings = replace(settings, truncate=level)
            estimates["truncation", f"{level:g}"] = estimate_from_predictions(
                self.fitter, method, truncation_settings, self.nuisances
            )
        return diagnostics.tabulate_stability(estimates)

    def _compute_weights(self) -> Array:
        study = self.fitter.study
        propensity = _truncate_and_validate(
            study, self.nuisances[0].propensity, self.settings.truncate
        )
        return study.weights * compute_inverse_probability_weights(study.arm, propensity)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DMLEstimate(CrossFitEstimate, RatioEstimate):
    """The result of `ps.dml`, which is both a `CrossFitEstimate` and a `RatioEstimate`.

    Examples
    --------
    >>> import pstrat as ps
    >>> roles = dict(outcome="survived", treatment="received", instrument="assigned")
    >>> result = ps.dml(ps.datasets.vitamin_a(), **roles)
    >>> result.anderson_rubin().bounded, len(result.truncated)
    (True, 0)
    """


def estimate_effect(study: Study, method: str, settings: CrossFitSettings) -> CrossFitEstimate:
    """Cross-fit the nuisance functions and solve the estimating equation of `method`."""
    is_doubly_robust, n_columns = method in (AIPW, DML), study.covariates.shape[1]
    # Only a doubly robust score tolerates the slow convergence of a flexible learner.
    default_learner = Forest() if is_doubly_robust else Parametric()
    custom_learners = {role: getattr(settings, f"{role}_learner") for role in NUISANCE_ROLES[DML]}
    if not is_doubly_robust and all(learner is None for learner in custom_learners.values()):
        min_arm_size = np.bincount(study.treatment).min()
        if n_columns > min_arm_size / 2:
            raise ValueError(
                f"{n_columns:,} covariate columns are too many for a regression on the "
                f"{min_arm_size:,} rows of the smaller arm. Use fewer, or ps.aipw."
            )
    learners = {
        role: default_learner if learner is None else learner
        for role, learner in custom_learners.items()
    }
    seed = settings.random_seed
    if not isinstance(seed, int | np.integer):
        seed = np.random.default_rng(seed).integers(2**31)
    reweight = method == OUTCOME_REGRESSION or not _has_covariates(study)
    fitter = CrossFitter.from_study(
        study, learners, settings.folds, settings.n_repeats, int(seed), reweight
    )
    nuisances = tuple(fitter.fit_nuisances(repeat) for repeat in range(len(fitter.folds)))
    return estimate_from_predictions(fitter, method, settings, nuisances)


def estimate_arm_effect(
    method: str, response: NDArray, arm: NDArray, propensity: Array, means: Array, weights: Array
) -> Statistic:
    """Estimate the arm's average effect on `response`. `means` has shape (2, n_rows).

    The influence function is that of the AIPW score for every `method`.

    Returns
    -------
    Statistic
        The effect and its influence function.
    """
    if method == IPW:  # with each arm's weighted mean as its regression, AIPW is normalised IPW
        inverse_weights = weights * compute_inverse_probability_weights(arm, propensity)
        means = np.array(
            [estimate_mean(response, inverse_weights * (arm == value)).value for value in (0, 1)]
        )
    effect = estimate_mean(
        compute_aipw_score(response, arm, propensity, means[1], means[0]), weights
    )
    if method == OUTCOME_REGRESSION:
        return replace(effect, value=estimate_mean(means[1] - means[0], weights).value)
    return effect


def estimate_from_predictions(
    fitter: CrossFitter,
    method: str,
    settings: CrossFitSettings,
    nuisances: tuple[HeldOutPredictions, ...],
) -> CrossFitEstimate:
    """Solve the estimating equation of `method` with the given held-out predictions."""
    study = fitter.study
    arm, weights = study.arm, study.weights
    outcome_effects, uptake_effects = [], []
    for predictions in nuisances:
        propensity = _truncate_and_validate(study, predictions.propensity, settings.truncate)
        outcome_effects.append(
            estimate_arm_effect(
                method, study.outcome, arm, propensity, predictions.outcome, weights
            )
        )
        if predictions.treatment is not None:
            uptake_effects.append(
                estimate_arm_effect(
                    method, study.treatment, arm, propensity, predictions.treatment, weights
                )
            )
    arm_weights = weights * compute_inverse_probability_weights(arm, propensity)
    correction = fitter.build_correction(arm_weights, settings.std_errors)
    outcome_effects = list(map(correction.correct_statistic, outcome_effects))
    uptake_effects = list(map(correction.correct_statistic, uptake_effects))
    repeat_effects = (
        list(map(compute_late, outcome_effects, uptake_effects, strict=True))
        if uptake_effects
        else outcome_effects
    )
    point_estimates = np.array([repeat.value for repeat in repeat_effects])
    std_errors = np.array([repeat.compute_std_error(fitter.units) for repeat in repeat_effects])
    notes = _build_nuisance_notes(study, method, nuisances, settings)
    reference = correction.build_reference(repeat_effects[-1])

    # Without augmentation, the score's influence function omits the nuisance estimation error.
    if fitter.has_features and (
        method == OUTCOME_REGRESSION or (method == IPW and study.assignment_probability is None)
    ):
        std_errors[:] = _bootstrap_estimates(fitter, method, settings, nuisances[0]).std(ddof=1)
        notes += (f"The standard error is from {settings.n_boot:,} bootstrap refits.",)
        reference = replace(reference, covariance_type="bootstrap")

    # Over repeats, as in DoubleML: the median estimate, and the median upper 95% limit.
    estimate = float(np.median(point_estimates))
    fields: dict[str, Any] = {
        "estimate": estimate,
        "std_error": float(np.median(point_estimates - estimate + 1.96 * std_errors) / 1.96),
        "n_obs": study.n_obs,
        "method": method,
        "reference": reference,
        "nuisances": nuisances,
        "fitter": fitter,
        "settings": settings,
    }
    if method != DML:
        return CrossFitEstimate(
            estimand="ATE", notes=build_interval_notes(study, repeat_effects[0]) + notes, **fields
        )
    ratio = RatioStatistics.from_effects(
        _average_statistics(outcome_effects), _average_statistics(uptake_effects), fitter.units
    )
    notes = build_late_notes(study, repeat_effects[0], ratio.first_stage) + notes
    fields |= {"first_stage": ratio.first_stage, "ratio": ratio}
    return DMLEstimate(estimand=get_estimand_name(study), notes=notes, **fields)


def _average_statistics(statistics: list[Statistic]) -> Statistic:
    return Statistic(
        float(np.mean([statistic.value for statistic in statistics])),
        np.mean([statistic.influence for statistic in statistics], axis=0),
    )


def _bootstrap_estimates(
    fitter: CrossFitter, method: str, settings: CrossFitSettings, predictions: HeldOutPredictions
) -> Array:
    """Return estimates on resampled units. A unit's copies share a fold, to prevent leakage."""
    study, order = fitter.study, fitter.order
    rng = np.random.default_rng(fitter.seed)
    units = encode_units(None if study.cluster is None else study.cluster[order], study.n_obs)
    n_units = units.max() + 1
    estimates: list[float] = []
    while len(estimates) < settings.n_boot:
        rows = np.repeat(order, rng.multinomial(n_units, np.full(n_units, 1 / n_units))[units])
        fold = fitter.folds[len(estimates) % len(fitter.folds)]
        if not fitter.can_train(fold, rows):
            continue
        weights = study.weights * np.bincount(rows, minlength=study.n_obs)
        propensity = fitter.fit_propensity(fold, rows) if method == IPW else predictions.propensity
        means = (
            predictions.outcome if method == IPW else fitter.fit_arm_means("outcome", fold, rows)
        )
        propensity = _truncate_and_validate(study, propensity, settings.truncate)
        estimates.append(
            estimate_arm_effect(
                method, study.outcome, study.treatment, propensity, means, weights
            ).value
        )
    return np.array(estimates)


def _has_covariates(study: Study) -> bool:
    return bool(study.covariates.shape[1] or study.groupings)


def _truncate_and_validate(study: Study, propensity: Array, truncate: float | None) -> Array:
    if not _has_covariates(study):
        return propensity
    clipped = truncate_propensity(study, propensity, truncate)
    if clipped.min() <= 0 or clipped.max() >= 1:
        raise ValueError(
            f"Some fitted propensity scores are 0 or 1 with truncate={truncate!r}. Pass a "
            "positive truncate=."
        )
    return clipped


def _uses_truncation(study: Study, method: str) -> bool:
    is_fitted = study.assignment_probability is None and _has_covariates(study)
    return is_fitted and "propensity" in NUISANCE_ROLES[method]


def _find_extreme_rows(
    nuisances: Sequence[HeldOutPredictions], lower: float, upper: float
) -> NDArray[np.bool_]:
    return np.any(
        [(repeat.propensity < lower) | (repeat.propensity > upper) for repeat in nuisances], axis=0
    )


def _find_truncated_rows(
    study: Study, method: str, nuisances: Sequence[HeldOutPredictions], settings: CrossFitSettings
) -> NDArray[np.bool_]:
    return _find_extreme_rows(
        nuisances, *get_propensity_limits(study, settings.truncate)
    ) & _uses_truncation(study, method)


def _build_nuisance_notes(
    study: Study, method: str, nuisances: Sequence[HeldOutPredictions], settings: CrossFitSettings
) -> tuple[str, ...]:
    notes, n_columns = [], study.covariates.shape[1]
    if truncated_count := _find_truncated_rows(study, method, nuisances, settings).sum():
        lower, upper = get_propensity_limits(study, settings.truncate)
        notes.append(
            f"Propensities were truncated to [{lower:g}, {upper:g}] "
            f"in {truncated_count:,} of {study.n_obs:,} rows, listed in .truncated. "
            "Overlap is poor there."
        )
    elif (
        method == OUTCOME_REGRESSION
        and n_columns
        and (
            extrapolated_count := _find_extreme_rows(nuisances, *get_propensity_limits(study)).sum()
        )
    ):
        notes.append(
            f"The regressions extrapolate to {extrapolated_count:,} rows with poor overlap."
        )
    if n_columns > study.n_obs / 5:
        notes.append(
            f"With {n_columns:,} covariate columns for {study.n_obs:,} rows, the learners may "
            "miss confounding, which the interval does not allow for."
        )
    if not _has_covariates(study) and any(
        getattr(settings, f"{role}_learner") is not None for role in NUISANCE_ROLES[DML]
    ):
        notes.append("With no covariates the nuisances are plain means, and no learner is fitted.")
    return tuple(notes)
