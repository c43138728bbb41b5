"""An additive correction of a conditional effect, from the one-step estimator's residuals.

The model shrinks an effect towards a simple function, and weights all rows' outcomes equally. So
along one covariate it can miss a step, or a difference that a group with little noise shows. Its
error along each covariate gets a Gaussian process prior, which the residuals' sums in intervals of
that covariate update, with their own sampling variances. The process's scale is a mixture: mostly a
fraction of the variation that the model found along that covariate, and rarely any size.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pstrat.data.influence import sum_by_unit

#: Finer intervals add noise: the data rarely resolve a step more closely.
_BIN_COUNT = 16
#: The process's correlation length, as a share of the population. It is exponential, and so rough.
_CORRELATION_LENGTH = 0.4
#: The typical scale, as a share of the modelled effect's standard deviation along the covariate,
#: and the standard deviation of its logarithm. A larger one trades squared error for coverage.
_RELATIVE_SCALE, _LOG_SCALE_SD = 0.45, 0.5
#: The probability of a scale of any size, which falls with more columns so that their sum is fixed.
_MAX_DIFFUSE_PROBABILITY = 0.1
#: The possible scales, in standard errors of the average effect.
_SCALE_GRID = np.append(0, np.geomspace(0.25, 40, 14))
#: Rows of average variance that are added to each interval, whose own rows may be few.
_PSEUDO_ROW_COUNT = 3
#: The draws times rows that are corrected at once, so that they fit in the CPU cache.
_BATCH_ENTRY_COUNT = 30_000


@dataclass(frozen=True, eq=False)
class EffectResiduals:
    """Arrays of shape (n_rows,). A residual's mean is its weight times the model's error there.

    Attributes
    ----------
    weights : ndarray
        Each row's summand of the effect's denominator, under the model.
    unit_codes : ndarray or None
        The independent units, or None if those are the rows.
    """

    effects: np.ndarray
    weights: np.ndarray
    residuals: np.ndarray
    unit_codes: np.ndarray | None

    def estimate_variances(self, bins: np.ndarray) -> np.ndarray:
        """Return the variance of the residuals' sum in each bin, if the model has no error."""
        sums, sum_bins = self.residuals, bins
        if self.unit_codes is not None:
            bin_count = bins.max() + 1
            pairs, codes = np.unique(self.unit_codes * bin_count + bins, return_inverse=True)
            sums, sum_bins = sum_by_unit(self.residuals, codes), pairs % bin_count
        counts = np.bincount(sum_bins)
        squares = np.bincount(sum_bins, sums**2) + _PSEUDO_ROW_COUNT * np.mean(sums**2)
        return squares * counts / (counts + _PSEUDO_ROW_COUNT - 1) + 1e-100

    @cached_property
    def std_error(self) -> float:
        variance = self.estimate_variances(np.zeros(len(self.weights), np.intp))[0]
        return float(np.sqrt(variance) / self.weights.sum())


class CorrectionTerm(NamedTuple):
    """Draws of a step function of one column. It is zero in the draws that are not listed.

    Attributes
    ----------
    column_index : int or None
        None for a constant.
    edges : ndarray of shape (n_bins - 1,)
    values : ndarray of shape (len(draw_indices), n_bins)
    """

    column_index: int | None
    edges: np.ndarray
    draw_indices: np.ndarray
    values: np.ndarray


class _BinnedProcess:
    """The model's error in the bins of one column. With a single bin it is a constant."""

    def __init__(self, data: EffectResiduals, values: np.ndarray, diffuse_probability: float):
        self.edges = _find_bin_edges(values, data.weights)
        self.bins = np.searchsorted(self.edges, values)
        self._masses = np.bincount(self.bins, data.weights)
        self._std_errors = np.sqrt(data.estimate_variances(self.bins)) / self._masses
        shares = self._masses / self._masses.sum()
        midpoints = np.cumsum(shares) - shares / 2
        kernel = np.exp(-np.abs(midpoints[:, None] - midpoints) / _CORRELATION_LENGTH)
        if len(shares) > 1:  # The constant term holds the average.
            centring = np.eye(len(shares)) - shares
            kernel = centring @ kernel @ centring.T
        relative_errors = self._std_errors / data.std_error
        eigenvalues, self._eigenvectors = np.linalg.eigh(
            kernel / relative_errors / relative_errors[:, None]
        )
        #: By scale, the variances of the whitened and rotated mean residuals.
        self._variances = 1 + _SCALE_GRID[:, None] ** 2 * eigenvalues.clip(0)

        effects = np.bincount(self.bins, data.weights * data.effects) / self._masses
        spread = float(np.sqrt(shares @ (effects - shares @ effects) ** 2))
        self._prior = _build_scale_prior(spread / data.std_error, diffuse_probability)

    def _rotate_residuals(self, residuals: np.ndarray) -> np.ndarray:
        z_scores = np.bincount(self.bins, residuals) / self._masses / self._std_errors
        return z_scores @ self._eigenvectors

    def compute_log_likelihoods(self, residuals: np.ndarray) -> np.ndarray:
        """Return the log likelihood of each scale, relative to that of no error."""
        rotated = self._rotate_residuals(residuals)
        values = -0.5 * np.sum(np.log(self._variances) + rotated**2 / self._variances, axis=1)
        return values - values[0]

    def draw_posterior(
        self, residuals: np.ndarray, draw_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the draws whose scale is not zero, and their values by bin."""
        log_likelihoods = self.compute_log_likelihoods(residuals)
        cumulative = np.cumsum(self._prior * np.exp(log_likelihoods - log_likelihoods.max()))
        levels = (rng.permutation(draw_count) + 0.5) / draw_count
        scale_indices = np.searchsorted(cumulative / cumulative[-1], levels)
        draw_indices = np.flatnonzero(scale_indices)
        gains = 1 - 1 / self._variances[scale_indices[draw_indices]]
        means = gains * self._rotate_residuals(residuals)
        # Rotating normals from the bins makes the draws independent of the eigenvectors' signs.
        errors = np.sqrt(gains) * (rng.standard_normal(gains.shape) @ self._eigenvectors)
        return draw_indices, (means + errors) @ self._eigenvectors.T * self._std_errors


def _find_bin_edges(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return edges between all distinct values if they are few, or else at weighted quantiles."""
    distinct, ranks = np.unique(values, return_inverse=True)
    indices = np.arange(len(distinct) - 1)
    if len(distinct) > _BIN_COUNT:
        cumulative = np.cumsum(np.bincount(ranks, weights)) / weights.sum()
        quantile_ranks = np.searchsorted(cumulative, np.arange(1, _BIN_COUNT) / _BIN_COUNT)
        indices = np.unique(quantile_ranks.clip(max=len(distinct) - 2))
    midpoints = (distinct[indices] + distinct[indices + 1]) / 2
    return np.where(midpoints < distinct[indices + 1], midpoints, distinct[indices])


def _build_scale_prior(relative_spread: float, diffuse_probability: float) -> np.ndarray:
    """Return the probability of each of `_SCALE_GRID`."""
    typical_scale = min(_RELATIVE_SCALE * relative_spread, _SCALE_GRID[-1]) + 1e-100
    densities = np.exp(-0.5 * (np.log(_SCALE_GRID[1:] / typical_scale) / _LOG_SCALE_SD) ** 2)
    typical = np.append(typical_scale < _SCALE_GRID[1], densities)
    diffuse = (_SCALE_GRID > 0) / (len(_SCALE_GRID) - 1)
    return (1 - diffuse_probability) * typical / typical.sum() + diffuse_probability * diffuse


def draw_correction_terms(
    data: EffectResiduals, columns: dict[int, np.ndarray], draw_count: int, rng: np.random.Generator
) -> list[CorrectionTerm]:
    """Fit a constant and a term for each of `columns`, each to the residuals of those before it.

    The columns go in order of their evidence, so that correlated ones do not repeat a correction.
    """
    diffuse_probability = min(_MAX_DIFFUSE_PROBABILITY, 1 / max(len(columns), 1))
    processes = {k: _BinnedProcess(data, v, diffuse_probability) for k, v in columns.items()}
    evidence = {k: p.compute_log_likelihoods(data.residuals).max() for k, p in processes.items()}
    ordered: list[tuple[int | None, _BinnedProcess]] = [
        (None, _BinnedProcess(data, np.zeros(len(data.weights)), _MAX_DIFFUSE_PROBABILITY)),
        *sorted(processes.items(), key=lambda item: -evidence[item[0]]),
    ]
    residuals, terms = data.residuals, []
    for column_index, process in ordered:
        draw_indices, values = process.draw_posterior(residuals, draw_count, rng)
        residuals = residuals - data.weights * (values.sum(axis=0) / draw_count)[process.bins]
        terms.append(CorrectionTerm(column_index, process.edges, draw_indices, values))
    return terms


def add_correction_terms(draws: np.ndarray, terms: list[CorrectionTerm], raw: np.ndarray) -> None:
    """Add `terms` at `raw` (n_columns, n_rows) to `draws` (n_draws, n_rows), in place."""
    batch_size = max(_BATCH_ENTRY_COUNT // max(raw.shape[1], 1), 1)
    for column_index, edges, draw_indices, values in terms:
        column = np.zeros(raw.shape[1]) if column_index is None else raw[column_index]
        bins = np.searchsorted(edges, column)
        for start in range(0, len(draw_indices), batch_size):
            batch = slice(start, start + batch_size)
            draws[draw_indices[batch]] += values[batch].take(bins, axis=1)
