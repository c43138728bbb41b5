"""Permutation importance of each covariate, for the effect and for the first stage."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pstrat.estimands.prediction import evaluate_contrast_draws, require_covariates
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.model.arithmetic import NUMPY
from pstrat.model.inputs import EncodedRows
from pstrat.sampling.draws import PaddedRows
from pstrat.sampling.posterior import PredictorDraws


class _IncrementalPredictor:
    """The posterior mean first stage and effect at some rows, as a few of their columns change.

    Only the trees, slopes and basis functions that read those columns are evaluated again.
    """

    def __init__(self, context: InferenceContext, rows: EncodedRows) -> None:
        self._context, self._columns = context, rows.raw
        self._posterior = context.posterior.thin_draws(CONFIG.importance_draw_count)
        self._rows = self._posterior.prepare_rows(rows)
        self._term_values = self._posterior.draws.evaluate_terms(self._posterior.layout, self._rows)
        self.baseline = self._compute_means(self._term_values)

    def _compute_means(self, term_values: list[np.ndarray]) -> np.ndarray:
        context, shape = self._context, (len(self._posterior.draws), self._rows.n_rows)
        predictors = PredictorDraws(self._posterior.layout, term_values, NUMPY, shape, ())
        draws = evaluate_contrast_draws(context, context.design.primary_contrast, predictors)
        return draws.mean(axis=0) * np.array([[1], [context.family.mean_units[1]]])

    def compute_change(self, rows: EncodedRows) -> np.ndarray:
        """Return the change from `baseline`, of shape (2, n_rows)."""
        posterior, original = self._posterior, self._rows.padded
        column_indices = np.flatnonzero((rows.raw != self._columns).any(axis=1))
        permuted, feature_indices = posterior.prepared_model.feature_map.recompute_features(
            original, rows, column_indices
        )
        draws = replace(
            posterior.draws, forests=posterior.draws.forests.filter_by_features(feature_indices)
        )
        new_values, old_values = (
            draws.evaluate_terms(posterior.layout, PaddedRows(features, self._rows.n_rows))
            for features in (permuted, original)
        )
        terms = zip(self._term_values, new_values, old_values, strict=True)
        return (
            self._compute_means([value + (new - old) for value, new, old in terms]) - self.baseline
        )


def compute_importance(context: InferenceContext) -> pd.DataFrame:
    """Return the root mean square change in the posterior mean when a covariate is permuted."""
    require_covariates(context)
    inputs, table = context.inputs, context.study.table
    weights = np.bincount(inputs.pattern_indices, context.study.weights)
    shape = 2, CONFIG.importance_row_count
    indices, donor_indices = np.random.default_rng(0).choice(
        len(weights), shape, p=weights / weights.sum()
    )
    frame, donor_frame = (
        table.iloc[inputs.representative_rows[pattern_indices]].reset_index(drop=True)
        for pattern_indices in (indices, donor_indices)
    )
    rows, donors = inputs.patterns.select_rows(indices), inputs.patterns.select_rows(donor_indices)
    predictor, changes = _IncrementalPredictor(context, rows), {}
    for covariate in inputs.sources:
        if (column_indices := inputs.get_untransformed_columns(covariate)) is None:
            permuted = inputs.encode_rows(frame.assign(**{covariate: donor_frame[covariate]}))
        else:
            permuted = EncodedRows(rows.raw.copy(), rows.codes)
            permuted.raw[column_indices] = donors.raw[column_indices]
        first_stage, effect = predictor.compute_change(permuted) ** 2
        mean_effect = np.average(effect, weights=np.abs(predictor.baseline[0]))
        changes[covariate] = np.sqrt([mean_effect, first_stage.mean()])
    importance = pd.DataFrame(changes, index=["effect", context.design.first_stage_column]).T
    return importance.rename_axis("covariate").sort_values("effect", ascending=False)
