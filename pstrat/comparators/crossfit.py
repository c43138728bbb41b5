"""Cross-fitting: each row's nuisance functions are predicted by learners fitted on other folds."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstrat.comparators.folds import compute_canonical_order, make_folds, read_folds
from pstrat.comparators.guards import (
    compute_design_weights,
    compute_level_propensities,
    drop_single_arm_levels,
)
from pstrat.comparators.learners import Forest, clone_with_seed, fit_predict, is_builtin_learner
from pstrat.comparators.small_sample import SmallSampleCorrection
from pstrat.comparators.truncation import truncate_propensity
from pstrat.data.assignment import find_sampling_units, rake_propensity_scores
from pstrat.data.assignment_weights import compute_assignment_weights
from pstrat.data.linear import Array
from pstrat.data.study import Study
from pstrat.inference.robust_regression import StdErrors
from pstrat.sampling.cores import count_available_cores, limit_blas_threads

_MAX_INDICATOR_LEVELS = 200


@dataclass(frozen=True, eq=False)
class HeldOutPredictions:
    """Held-out predictions for every row, from one split into folds.

    Attributes
    ----------
    propensity : ndarray of shape (n_rows,)
        The propensity score P(arm = 1 | X), before truncation.
    outcome : ndarray of shape (2, n_rows)
        E(Y | arm, X) for each arm.
    treatment : ndarray of shape (2, n_rows) or None
        E(W | arm, X) for each arm, or None without an instrument.
    """

    propensity: Array
    outcome: Array
    treatment: Array | None


@dataclass(frozen=True, eq=False)
class CrossFitter:
    """A study with its learners and folds.

    Attributes
    ----------
    learners : dict
        The learner of each role: "propensity", "outcome", and "treatment" or "intermediate".
    folds : ndarray of shape (n_repeats, n_rows)
        Each row's fold index.
    order : ndarray of shape (n_rows,)
        The row indices, in the order in which learners receive them.
    seed : int
        The seed of the folds and the learners.
    reweight : bool
        Whether arm means are fitted with the inverse of the known propensity score as weights.
    """

    study: Study
    learners: dict[str, Any]
    folds: NDArray
    order: NDArray
    seed: int
    reweight: bool

    @classmethod
    def from_study(
        cls,
        study: Study,
        learners: dict[str, Any],
        folds: Any,
        n_repeats: int,
        seed: int,
        reweight: bool,
    ) -> CrossFitter:
        """Create the folds if `folds` is a count; otherwise validate its labels."""
        if np.isscalar(folds):
            study = drop_single_arm_levels(_add_nested_groupings(study))
            order = compute_canonical_order(study)
            folds = make_folds(study, order, folds, n_repeats, seed)  # type: ignore[arg-type]
        else:
            order, folds = np.arange(study.n_obs), read_folds(study, folds)
            if n_repeats not in (1, len(folds)):
                raise ValueError(
                    f"n_repeats={n_repeats!r} does not match the {len(folds)} labelling(s) in "
                    "folds. Give one labelling per repeat."
                )
        learners = {role: clone_with_seed(learner, seed) for role, learner in learners.items()}
        return cls(study, learners, folds, order, seed, reweight)

    @property
    def has_features(self) -> bool:
        """Whether the learners have at least one feature column."""
        return self._features.shape[1] > 0

    @cached_property
    def units(self) -> NDArray | None:
        """Each row's sampling unit code, or None if the rows are independent."""
        return find_sampling_units(self.study.arm, self.study.cluster, self.study.groupings)

    @cached_property
    def _features(self) -> Array:
        """The covariates and the level propensities, which also exist for held-out levels."""
        propensities = compute_level_propensities(self.study)
        return np.hstack(
            [self.study.covariates, propensities[:, np.ptp(propensities, axis=0) > 1e-12]]
        )

    def build_features(self, learner: Any) -> Array:
        """Return the features. A custom learner also gets indicators of the smaller groupings."""
        indicators = [
            grouping.build_indicators()
            for grouping in self.study.groupings
            if len(grouping) <= _MAX_INDICATOR_LEVELS
        ]
        return (
            self._features
            if is_builtin_learner(learner)
            else np.hstack([self._features, *indicators])
        )

    def fit_nuisances(self, repeat: int) -> HeldOutPredictions:
        """Cross-fit every nuisance function on the folds of `repeat`."""
        study, fold, rows = self.study, self.folds[repeat], self.order
        if self.has_features and not self.can_train(fold, rows):
            raise ValueError(
                f"A fold holds every row with one value of the {study.arm_role}, which leaves "
                "its learner nothing to train on. Pass a larger folds=, or other fold labels."
            )
        propensity = self.fit_propensity(fold, rows)
        self._check_overlap(propensity)
        outcome = self.fit_arm_means(
            "outcome", fold, rows, self.compute_undersmoothing_factor(propensity)
        )
        treatment = (
            None if study.instrument is None else self.fit_arm_means("treatment", fold, rows)
        )
        return HeldOutPredictions(propensity, outcome, treatment)

    def build_correction(
        self, arm_weights: Array, std_errors: StdErrors = "leverage"
    ) -> SmallSampleCorrection:
        """Return the small-sample correction. Without features, means are fitted in sample."""
        covariates = None if self.has_features else self._features
        return SmallSampleCorrection(
            self.study.arm, arm_weights, self.units, std_errors, covariates
        )

    def compute_undersmoothing_factor(self, propensity: Array) -> float:
        """Return the factor, from 1 to 2, by which `Forest` reduces the outcome's shrinkage.

        The estimate's bias is the product of the shrinkage biases of the propensity score and
        the outcome regression. So stronger confounding permits less shrinkage of the outcome.
        """
        if self.study.assignment_probability is not None:
            return 1.0
        propensity_score = truncate_propensity(self.study, propensity)
        return round(1 + min(float(np.log(propensity_score / (1 - propensity_score)).std()), 1), 1)

    def can_train(self, fold: NDArray, rows: NDArray) -> bool:
        """Return whether, among `rows`, each arm has training rows outside every fold."""
        arm, fold = self.study.arm[rows], fold[rows]
        return all(np.count_nonzero(np.bincount(fold[arm == value])) > 1 for value in (0, 1))

    def fit_propensity(self, fold: NDArray, rows: NDArray) -> Array:
        """Return the known propensity score, or cross-fit it on `rows`."""
        study = self.study
        if study.assignment_probability is not None:
            return study.assignment_probability
        propensity = self.predict_held_out("propensity", study.arm, fold, rows, study.weights)
        if not study.groupings:
            return propensity
        propensity = propensity.clip(1e-6, 1 - 1e-6)
        weights = compute_assignment_weights(study.arm, study.weights, study.groupings)
        return rake_propensity_scores(
            np.array([1 - propensity, propensity]), study.arm, weights, study.groupings
        )[1]

    def fit_arm_means(
        self, role: str, fold: NDArray, rows: NDArray, undersmoothing_factor: float = 1.0
    ) -> Array:
        """Cross-fit the mean of the column `role` in each arm on `rows`; shape (2, n_rows)."""
        study = self.study
        arm, target = study.arm, getattr(study, role)
        weights = compute_design_weights(study) if self.reweight else study.weights
        rows_by_arm = [rows[arm[rows] == value] for value in (0, 1)]
        return np.array(
            [
                self.predict_held_out(role, target, fold, arm_rows, weights, undersmoothing_factor)
                for arm_rows in rows_by_arm
            ]
        )

    def predict_held_out(
        self,
        role: str,
        target: NDArray,
        fold: NDArray,
        rows: NDArray,
        weights: Array,
        undersmoothing_factor: float = 1.0,
    ) -> Array:
        """Predict `target` for every row, from a fit to those of `rows` in the other folds."""
        study, learner = self.study, self.learners[role]
        if not self.has_features:
            # A mean cannot overfit, and cross-fitting it would only add variance.
            origin = float(target[rows[0]])
            shift = np.average(target[rows] - origin, weights=weights[rows])
            return np.full(study.n_obs, origin + shift)
        features, is_weighted = self.build_features(learner), np.ptp(weights) > 0
        predictions, fold_indices = np.empty(study.n_obs), np.unique(fold)
        forest_options = {
            "n_score_columns": self._features.shape[1] - study.covariates.shape[1],
            "undersmoothing_factor": undersmoothing_factor,
        }

        def predict_fold(fold_index: int) -> None:
            train_rows, test_rows = rows[fold[rows] != fold_index], fold == fold_index
            train_rows = train_rows if len(train_rows) else rows
            predictions[test_rows] = fit_predict(
                learner,
                features[train_rows],
                target[train_rows],
                features[test_rows],
                weights[train_rows] if is_weighted else None,
                None if study.cluster is None else study.cluster[train_rows],
                forest_options,
            )

        if isinstance(learner, Forest):  # Its kernels release the GIL.
            # Use batches of equal size, so that the last batch leaves no core idle.
            batch_count = max(len(fold_indices) // count_available_cores(), 1)
            with (
                limit_blas_threads(),
                ThreadPoolExecutor(-(-len(fold_indices) // batch_count)) as pool,
            ):
                list(pool.map(predict_fold, fold_indices))
        else:
            list(map(predict_fold, fold_indices))
        return predictions

    def _check_overlap(self, propensity: Array) -> None:
        """Raise ValueError if the held-out propensity scores separate the arms."""
        is_treated = self.study.arm == 1
        control_scores = np.sort(propensity[~is_treated])
        left_ranks, right_ranks = (
            control_scores.searchsorted(propensity[is_treated], side) for side in ("left", "right")
        )
        auc = (left_ranks + right_ranks).mean() / 2 / len(control_scores)
        if auc > 0.99 and self.study.assignment_probability is None:
            raise ValueError(
                f"The covariates almost determine the {self.study.arm_role} (held-out AUC "
                f"{auc:.3f}), so its two groups do not overlap and cannot be compared. Leave out "
                "the covariates that copy it, or keep only rows where both values occur."
            )


def _add_nested_groupings(study: Study) -> Study:
    """Add as a grouping each category whose levels cluster folds would remove from training."""
    if study.cluster is None or not study.encoder.categorical_sources:
        return study
    encoder = study.build_encoder(study.roles["covariates"], wide=True)
    existing_names, nested_groupings = {grouping.name for grouping in study.groupings}, []
    for grouping in encoder.build_groupings(encoder.read_columns(study.table)):
        level_codes = np.unique(grouping.codes * study.n_obs + study.cluster) // study.n_obs
        is_nested = np.median(np.bincount(level_codes)) <= 2 and not study.assigned_by_cluster
        if is_nested and grouping.name not in existing_names:
            nested_groupings.append(grouping)
    return replace(study, groupings=(*nested_groupings, *study.groupings))
