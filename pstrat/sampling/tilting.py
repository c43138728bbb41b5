"""Exponential tilting of the posterior, which centres proposals on an edited model's posterior.

The tilted posterior is the unedited one times exp(sum over terms and rows of tilt * term value).
The factor is compiled into the likelihood, so every update samples the tilted posterior exactly.
Any tilt is valid, because `edited_chain` divides it out of the acceptance ratio.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pstrat.designs.strata import Cell
from pstrat.kernels.codegen import compile_routines
from pstrat.kernels.expressions import make_symbol
from pstrat.kernels.likelihood_routines import DATA_COLUMNS, DataFlags, SymbolicLikelihood
from pstrat.sampling.packing import PackedModel, pack_terms

_MAX_DIRECTIONS = 4
#: A direction is dropped if its singular value is below this fraction of the largest.
_MIN_SINGULAR_RATIO = 0.1


class _TiltedLikelihood(SymbolicLikelihood):
    """Adds each term's value times a data column of its own, after `DATA_COLUMNS`."""

    def _build_log_likelihood(self, cell: Cell, term_values: list[Any]) -> Any:
        log_likelihood = super()._build_log_likelihood(cell, term_values)
        for column_index, value in enumerate(term_values, start=len(DATA_COLUMNS)):
            log_likelihood = log_likelihood + make_symbol("data", column_index) * value
        return log_likelihood


def add_tilt_columns(packed: PackedModel, flags: DataFlags) -> PackedModel:
    """Return a copy of `packed` with a zero tilt. Each of its terms is evaluated at every row."""
    layout = packed.layout
    likelihood = _TiltedLikelihood(layout, list(layout.strata.cells), flags)
    terms, n_cache_columns = pack_terms(layout, likelihood, packed.cell_bounds)
    (gradient_address,) = compile_routines([likelihood.build_gradient_routine()])
    return replace(
        packed,
        arrays=packed.arrays._replace(terms=terms, gradient_address=gradient_address),
        data=np.vstack([packed.data, np.zeros((len(terms), packed.n_rows), np.float32)]),
        n_cache_columns=n_cache_columns,
    )


def find_tilt_directions(gradients: np.ndarray, increments: np.ndarray) -> np.ndarray:
    """Return the combinations of an edit's gradients that a sweep changes most.

    Parameters
    ----------
    gradients : ndarray of shape (n_states, n_terms * n_rows)
        The gradient of the edit's log density in the terms' values.
    increments : ndarray of shape (n_sweeps, n_terms * n_rows)
        The change of those values in each sweep.

    Returns
    -------
    ndarray of shape (n_directions, n_terms * n_rows)
        Scaled so that the projected increments have a second moment of twice the identity. A unit
        of tilt in one direction then adds about 1 to the mean increment in that direction.
    """
    left_vectors, singular_values, _ = np.linalg.svd((gradients @ increments.T).astype(float))
    rank = np.sum(singular_values[:_MAX_DIRECTIONS] > _MIN_SINGULAR_RATIO * singular_values[0])
    combinations = left_vectors[:, :rank] / singular_values[:rank] * np.sqrt(2 * len(increments))
    return combinations.T @ gradients
