"""The linear component of a forest: one slope per column, with a spike-and-slab prior."""

import math

import numpy as np

from pstrat.kernels import row_loops
from pstrat.kernels.conditional_likelihood import (
    ALWAYS_INCLUDED,
    accept_or_reject_proposal,
    get_scan_index,
    propose_coefficient,
)
from pstrat.kernels.jit import compile_kernel
from pstrat.kernels.priors import draw_chi_square
from pstrat.kernels.state import ConditionalLikelihood, ForestState, ModelArrays

#: Degrees of freedom of the inverse-gamma prior on the slab's variance.
SLOPE_DF = 4.0
#: The maximum expected number of columns whose inclusion is resampled in one sweep.
_MAX_INCLUSION_UPDATES = 24


@compile_kernel
def draw_slope_precision(forests: ForestState, forest_index: int, rng: np.random.Generator) -> None:
    """Draw the slab's precision from its full conditional, given the slopes and `scale`.

    It is fixed in a forest without trees, which models log sigma through a bounded link. There a
    heavy-tailed slab lets the slopes grow into step functions, each of which is a separate mode.
    """
    forest = forests.settings[forest_index]
    scale = (
        forest.slope_scale_ratio * forest.scale if forest.slope_scale_ratio else forest.slope_scale
    )
    if not forest.n_trees:
        forest.slope_precision = 1 / (scale * scale)
        return
    degrees_of_freedom, sum_of_squares = SLOPE_DF, SLOPE_DF * scale * scale
    for slope in forests.slopes[forest_index]:
        degrees_of_freedom += slope != 0
        sum_of_squares += slope * slope
    forest.slope_precision = draw_chi_square(degrees_of_freedom, rng) / sum_of_squares


@compile_kernel
def update_slopes(
    model: ModelArrays,
    forests: ForestState,
    forest_index: int,
    likelihood: ConditionalLikelihood,
    rng: np.random.Generator,
) -> None:
    """Update the slopes of one forest, and add their contribution to the forest's `fit`."""
    forest = forests.settings[forest_index]
    fit, slopes = forests.fit[forest_index], forests.slopes[forest_index]
    context, n_columns = likelihood.context[0], forest.n_columns
    n_active, prior_precision = 0, forest.slope_precision
    for j in range(n_columns):
        n_active += slopes[j] != 0

    for iteration in range(n_columns):
        j = get_scan_index(context, iteration, n_columns)
        update_inclusion = (
            n_columns <= _MAX_INCLUSION_UPDATES or rng.random() * n_columns < _MAX_INCLUSION_UPDATES
        )
        if slopes[j] == 0 and not update_inclusion:
            continue
        n_active -= slopes[j] != 0
        log_odds = ALWAYS_INCLUDED
        if update_inclusion:
            log_odds = math.log((1 + n_active) / (forest.slope_sparsity + n_columns - 1 - n_active))
        values = model.features[model.forest_columns[forest_index, j]]
        slope, log_ratio = propose_coefficient(
            likelihood, values, slopes[j], prior_precision, log_odds, rng
        )
        if slope != slopes[j] and accept_or_reject_proposal(context, log_ratio, rng):
            slopes[j] = slope
        if slopes[j] != 0:
            n_active += 1
            row_loops.add_scaled(context.start, context.stop, fit, slopes[j], values, fit)
