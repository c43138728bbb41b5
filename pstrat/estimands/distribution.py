"""A contrast's two distribution functions and their quantiles, assuming no distributional form."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.optimize import elementwise

from pstrat.data.columns import format_label, get_labels
from pstrat.data.scales import compute_scores
from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Capability
from pstrat.designs.moments import Moment, OutcomeFunction
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.function_means import ARM_NAMES, FunctionMeans
from pstrat.inference.config import CONFIG
from pstrat.inference.context import InferenceContext
from pstrat.inference.estimates import MomentEstimates


class OutcomeGrid(NamedTuple):
    """The points at which a distribution function is estimated.

    Attributes
    ----------
    thresholds : ndarray
        Increasing outcome values. The last is the largest outcome.
    lower_ends : ndarray
        For each threshold, the smallest outcome above the previous one.
    category_labels : list of str or None
        The thresholds' labels, if the outcome has few enough values to show as categories.
    """

    thresholds: np.ndarray
    lower_ends: np.ndarray
    category_labels: list[str] | None = None


def build_outcome_grid(context: InferenceContext) -> OutcomeGrid:
    observation, study = context.observation, context.study
    column = study.table[study.roles["outcome"]]
    if isinstance(column.dtype, pd.CategoricalDtype):
        labels = list(get_labels(column.array))
        if len(labels) <= CONFIG.max_outcome_categories:
            scores = np.arange(2.0) if study.binary_outcome else compute_scores(labels)
            return OutcomeGrid(scores, scores, labels)
    outcomes = np.sort(observation.exact_outcomes[observation.exact_weights > 0])
    if len(values := np.unique(outcomes)) <= CONFIG.max_outcome_categories:
        return OutcomeGrid(values, values, [format_label(value) for value in values])
    return select_thresholds(outcomes, CONFIG.threshold_budget.compute_count(study.n_obs))


def select_thresholds(outcomes: np.ndarray, threshold_count: int) -> OutcomeGrid:
    """Select about `threshold_count` of the sorted `outcomes`, at quantiles.

    Their levels are closer in the tails, where linear interpolation is least accurate.
    """
    values, counts = np.unique(outcomes, return_counts=True)
    thresholds = values
    if len(values) > threshold_count:
        fractions = np.arange(1, threshold_count + 1) / threshold_count
        levels = (fractions + np.sin(np.pi / 2 * fractions) ** 2 * 3) / 4
        quantile_indices = np.round(levels * (len(outcomes) - 1)).astype(np.intp)
        # A value that many rows share, as zero often is, gets an interval to itself.
        atoms = np.flatnonzero(counts > len(outcomes) / threshold_count)
        atom_edges = values[np.append(atoms, (atoms - 1).clip(0))]
        thresholds = np.union1d(outcomes[quantile_indices], atom_edges)
    return OutcomeGrid(
        thresholds, values[np.append(0, np.searchsorted(values, thresholds[:-1]) + 1)]
    )


@dataclass(frozen=True, eq=False)
class OutcomeDistribution(FunctionMeans):
    """The quantities "treated" and "control": P(Y <= threshold), or each category's probability.

    Each draw is rearranged to be monotone (Chernozhukov, Fernandez-Val and Galichon 2010).
    """

    @property
    def grid(self) -> OutcomeGrid:
        return self.context.get_cached(build_outcome_grid)

    @cached_property
    def outcome_functions(self) -> list[OutcomeFunction]:
        def build_indicator(threshold: float) -> OutcomeFunction:
            return OutcomeFunction(lambda outcomes: outcomes <= threshold)

        return [build_indicator(threshold) for threshold in self.grid.thresholds[:-1]]

    @property
    def _is_determined_by_mean(self) -> bool:
        return self.context.study.binary_outcome

    @property
    def _determines_mean(self) -> bool:
        return self.grid.category_labels is not None

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        design.require_capability(Capability.DISCRETE_STRATA, "A distribution or a quantile")
        if self._is_determined_by_mean:
            return list(self.contrast_moments)
        mean_moments = self.contrast_moments if self._determines_mean else ()
        return [*super().build_moments(design), *mean_moments]

    def compute_cdfs(
        self, estimates: MomentEstimates, is_restricted: bool
    ) -> dict[str, np.ndarray]:
        """Return, by arm name, draws of shape (n_draws, n_thresholds)."""
        if self._is_determined_by_mean:
            means = MeanEffect(self.context, self.contrast).combine_moments(estimates)
            cdfs = {name: 1 - means[f"{name}_mean"] for name in ARM_NAMES}
        else:
            cdfs = self.compute_function_means(estimates)
            if is_restricted:
                cdfs = {name: estimates.restrict_draws(cdf, 0, 1) for name, cdf in cdfs.items()}
        padding = (0, 0), (0, 1)
        return {
            name: np.pad(np.sort(cdf), padding, constant_values=1) for name, cdf in cdfs.items()
        }

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        cdfs = self.compute_cdfs(estimates, is_restricted=True)
        if self.grid.category_labels is None:
            return cdfs
        if self._determines_mean and not self._is_determined_by_mean:
            means = MeanEffect(self.context, self.contrast).combine_moments(estimates)
            cdfs = {
                name: match_cdf_means(cdf, self.grid.thresholds, means[f"{name}_mean"][:, 0])
                for name, cdf in cdfs.items()
            }
        return {name: np.diff(cdf, prepend=0) for name, cdf in cdfs.items()}


def match_cdf_means(cdfs: np.ndarray, values: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Shift the log odds of each draw of a CDF on `values`, so that its mean is that of `means`.

    Restricting probabilities to [0, 1] moves the mean, which would then differ from the summary's.
    `cdfs` has shape (n_draws, n_values). A mean outside the range of `values` is not matched.
    """
    log_odds, gaps = special.logit(cdfs[:, :-1].clip(1e-12, 1 - 1e-12)), np.diff(values)

    def compute_mean_error(shifts: np.ndarray, draw_indices: np.ndarray) -> np.ndarray:
        shifted = special.expit(log_odds[draw_indices] + shifts[:, None])
        return values[-1] - shifted @ gaps - means[draw_indices]

    root = elementwise.find_root(
        compute_mean_error, (-60.0, 60.0), args=(np.arange(len(cdfs)),), tolerances={"xatol": 1e-6}
    )
    shifted = special.expit(log_odds + np.where(root.success, root.x, 0)[:, None])
    return np.pad(shifted, ((0, 0), (0, 1)), constant_values=1)


@dataclass(frozen=True, eq=False)
class OutcomeQuantiles(OutcomeDistribution):
    """The quantities "treated" and "control": the quantiles at `levels`."""

    levels: np.ndarray

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        cdfs = self.compute_cdfs(estimates, is_restricted=False)
        return {
            name: invert_cdfs(cdf.clip(0, 1), self.grid, self.levels) for name, cdf in cdfs.items()
        }


def invert_cdfs(cdfs: np.ndarray, grid: OutcomeGrid, levels: np.ndarray) -> np.ndarray:
    """Interpolate linearly within each interval of `grid`. An unreached level gives infinity."""
    thresholds, lower_ends, _ = grid
    below_counts = (cdfs[..., None] < levels).sum(axis=1)
    index, padded = below_counts.clip(max=len(thresholds) - 1), np.pad(cdfs, ((0, 0), (1, 0)))
    before, after = (np.take_along_axis(padded, index + offset, axis=1) for offset in (0, 1))
    fraction = (levels - before) / np.maximum(after - before, levels - before)
    quantiles = lower_ends[index] + fraction * (thresholds - lower_ends)[index]
    return np.where(below_counts < len(thresholds), quantiles, np.inf)


def validate_quantile_levels(levels: Any) -> np.ndarray:
    levels = np.atleast_1d(np.asarray(levels, np.float64))
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"levels must lie between 0 and 1, such as 0.5; got {levels.tolist()}.")
    return levels
