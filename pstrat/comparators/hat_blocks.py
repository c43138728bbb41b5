"""The eigendecomposition of each unit's diagonal block of a hat matrix."""

from collections.abc import Callable, Iterator

import numpy as np

from pstrat.data.linear import Array, Projection

#: A leverage within this distance of 1 means that the regression fits that direction exactly.
LEVERAGE_TOLERANCE = 1e-8
_MAX_CHUNK_CELLS = 2**22
#: About a minute of arithmetic.
_MAX_OPERATIONS = 5e11


class HatBlocks:
    """Functions of the hat matrix's blocks P_gg, applied to columns scaled by sqrt(weights).

    Parameters
    ----------
    projection : Projection
    unit_codes : ndarray of shape (n_rows,) or None
        Each row's cluster, from 0. With None, each row is a unit.

    Raises
    ------
    ValueError
        If the clusters are large and the regression has many columns.
    """

    def __init__(self, projection: Projection, unit_codes: np.ndarray | None) -> None:
        self._projection = projection
        crossed = projection.crossed
        self._crossed = crossed if crossed is not None and crossed.is_exact else None
        self._row_leverage = projection.leverage if unit_codes is None else None
        self._batches = [] if unit_codes is None else list(self._decompose_blocks(unit_codes))

    def apply_function(self, function: Callable[[Array], Array], values: Array) -> Array:
        """Return f(P_gg) @ values_g for every unit g. `function` maps eigenvalues to f of them."""
        if self._row_leverage is not None:
            return function(self._row_leverage) * values
        null_space_factor = function(np.zeros(1))[0]
        result = null_space_factor * values
        for rows, eigenvalues, eigenvectors in self._batches:
            coordinates = np.vecmat(values[rows], eigenvectors)
            factors = function(eigenvalues) - null_space_factor
            result[rows] += np.matvec(eigenvectors, factors * coordinates)
        return result

    def apply_hat(self, values: Array) -> Array:
        """Return P_gg @ values_g."""
        return self.apply_function(lambda leverage: leverage, values)

    def apply_residual_power(self, values: Array, exponent: float) -> Array:
        """Return (I - P_gg)^exponent @ values_g. Exactly fitted directions map to zero."""

        def compute_power(leverage: Array) -> Array:
            has_residual = leverage < 1 - LEVERAGE_TOLERANCE
            return has_residual * np.where(has_residual, 1 - leverage, 1) ** exponent

        return self.apply_function(compute_power, values)

    def project_on_exact_fit(self, values: Array) -> Array:
        """Return the part of `values` in the directions with leverage 1."""
        return values - self.apply_residual_power(values, 0)

    def _decompose_blocks(
        self, unit_codes: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Array, Array]]:
        """Yield the row indices, eigenvalues and eigenvectors of batches of equal-sized units."""
        absorbed = self._projection.absorbed
        cells, cell_index = np.unique(
            unit_codes * len(absorbed) + absorbed.codes, return_inverse=True
        )
        sizes, level_counts = np.bincount(unit_codes), np.bincount(cells // len(absorbed))
        local_levels = cell_index - (level_counts.cumsum() - level_counts)[unit_codes]
        shared_width = self._projection.columns.shape[1] + (
            self._crossed.rank if self._crossed else 0
        )
        widths = level_counts + shared_width
        if np.sum(1.0 * sizes * widths * np.minimum(sizes, widths)) > _MAX_OPERATIONS:
            raise ValueError(
                f"Clusters of up to {sizes.max():,} rows that span {widths.max():,} instrument, "
                "covariate and fixed-effect columns are too large to leave out one at a time. "
                "Pass the smaller groups in which the instrument was assigned as cluster=."
            )
        sorted_rows, starts = np.argsort(unit_codes, kind="stable"), sizes.cumsum() - sizes
        for size in np.unique(sizes[sizes > 0]):
            units = np.flatnonzero(sizes == size)
            batch_size = max(_MAX_CHUNK_CELLS // (size * widths[units].max()), 1)
            for start in range(0, len(units), batch_size):
                rows = sorted_rows[
                    starts[units[start : start + batch_size], None] + np.arange(size)
                ]
                yield rows, *_decompose_products(self._build_basis(rows, local_levels[rows]))

    def _build_basis(self, rows: np.ndarray, local_levels: np.ndarray) -> Array:
        """Return F, of shape (n_units, unit_size, width), for which P_gg = F_g F_g'."""
        projection, absorbed = self._projection, self._projection.absorbed
        level_weights = absorbed.sum_by_level(projection.weights)[absorbed.codes[rows]]
        indicators = local_levels[..., None] == np.arange(local_levels.max() + 1)
        parts = [indicators / np.sqrt(level_weights)[..., None], projection.columns[rows]]
        if self._crossed is not None:
            parts.append(self._crossed.build_basis(rows.ravel()).reshape(*rows.shape, -1))
        return np.concatenate(parts, axis=-1) * np.sqrt(projection.weights[rows])[..., None]


def _decompose_products(basis: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of F F', from the smaller of F F' and F' F."""
    if basis.shape[1] <= basis.shape[2]:
        return np.linalg.eigh(basis @ basis.mT)
    eigenvalues, eigenvectors = np.linalg.eigh(basis.mT @ basis)
    norms = np.sqrt(np.where(eigenvalues > 1e-13, eigenvalues, np.inf))
    return eigenvalues, basis @ (eigenvectors / norms[:, None])
