"""The propensity model, and the feature map that includes the propensity scores."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pstrat.model.families import LOG_ODDS
from pstrat.model.features import Feature, FeatureMatrix, apply_features, fit_feature
from pstrat.model.inputs import EncodedRows
from pstrat.model.specification import ModelSpecification
from pstrat.sampling.regression import BARTRegression, fit_bart_regression


@dataclass(frozen=True, eq=False)
class PropensityModel:
    """The probability of each arm given the covariates.

    Attributes
    ----------
    regressions : tuple of Regression
        With two arms, one regression, for arm 1. With more, one for each arm. It is empty if the
        assignment probability is known by row, in which case that is the last raw column.
    """

    regressions: tuple[BARTRegression, ...]

    def predict_log_odds(self, raw: np.ndarray) -> np.ndarray:
        """Return the log odds of each arm against arm 0, of shape (n_arms - 1, n_rows).

        `raw` has shape (n_columns, n_rows).
        """
        if not self.regressions:
            if not (is_valid := (raw[-1] > 0) & (raw[-1] < 1)).all():
                raise ValueError(
                    "The `assignment_probability` column must lie strictly between 0 and 1, but "
                    f"it contains {raw[-1][~is_valid][0]:g}."
                )
            return np.log(raw[-1:] / (1 - raw[-1:]))
        if len(self.regressions) == 1:
            return self.regressions[0].predict_link(raw)[None]
        log_probabilities = np.log(
            [regression.predict_mean(raw) for regression in self.regressions]
        )
        return log_probabilities[1:] - log_probabilities[0]


def fit_propensity(specification: ModelSpecification) -> PropensityModel:
    """Return the known assignment probability, or else a BART estimate with a fixed seed."""
    study, inputs = specification.study, specification.inputs
    if inputs.assignment_column is not None:
        return PropensityModel(())
    if (probability := study.assignment_probability) is not None:
        log_odds = np.log(probability[0] / (1 - probability[0]))
        return PropensityModel((BARTRegression.from_constant(log_odds, LOG_ODDS),))
    weights = study.weights / np.mean(study.weights**2)
    arm_share_columns = {j for reading in inputs.selections for j in reading.arm_share_indices}
    return PropensityModel(
        tuple(
            fit_bart_regression(
                inputs.patterns.raw,
                1.0 * (study.arm == arm),
                weights,
                inputs.pattern_indices,
                linear_columns=sorted(arm_share_columns),
                cluster=study.cluster,
            )
            for arm in (range(study.n_arms) if study.n_arms > 2 else [1])
        )
    )


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """The map from encoded rows to the features that the terms use, propensity scores included."""

    propensity: PropensityModel
    features: tuple[Feature, ...]

    @classmethod
    def from_specification(
        cls, specification: ModelSpecification, propensity: PropensityModel | None = None
    ) -> FeatureMap:
        """Append the log odds of `propensity`, by default fitted here, to the features."""
        propensity, inputs = propensity or fit_propensity(specification), specification.inputs
        raw = _append_log_odds(propensity, inputs.patterns.raw)
        columns = range(len(inputs.patterns.raw), len(raw))[: specification.n_propensity_features]
        scores = (
            fit_feature(raw, j, inputs.pattern_counts, for_trees=True, unit=1.0) for j in columns
        )
        return cls(propensity, (*specification.features, *scores))

    def compute_features(self, rows: EncodedRows) -> FeatureMatrix:
        """Return the features of `rows`."""
        uses_propensity = any(feature.source_index >= len(rows.raw) for feature in self.features)
        raw = _append_log_odds(self.propensity, rows.raw) if uses_propensity else rows.raw
        return apply_features(self.features, raw, rows.codes)

    def recompute_features(
        self, previous: FeatureMatrix, rows: EncodedRows, columns: np.ndarray
    ) -> tuple[FeatureMatrix, np.ndarray]:
        """Recompute only the features of `previous` that derive from the raw `columns` of `rows`.

        The propensity scores are held fixed, since they are not among the user's covariates.
        Returns the updated features, and the indices of those that were recomputed.
        """
        changed = np.flatnonzero(np.isin(self._source_columns, columns))
        updated = apply_features(tuple(self.features[j] for j in changed), rows.raw, rows.codes)
        values, bins = previous.values.copy(), previous.bins.copy()
        values[changed + 1], bins[changed + 1] = updated.values[1:], updated.bins[1:]
        return FeatureMatrix(values, bins, previous.n_cuts, updated.codes), changed + 1

    @cached_property
    def _source_columns(self) -> np.ndarray:
        return np.array([feature.source_index for feature in self.features])


def _append_log_odds(propensity: PropensityModel, raw: np.ndarray) -> np.ndarray:
    return np.vstack([raw, propensity.predict_log_odds(raw)])
