"""Sparse absorption of fixed effects that are crossed with an already absorbed factor."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, cg

from pstrat.data.groupings import GroupingFactor

#: The exact factorization holds a few dense matrices of this order, and takes cubic time.
MAX_FACTORIZED_LEVELS = 8000
_RANK_TOLERANCE = 1e-9
_SOLVER_TOLERANCE = 1e-13
_MAX_CHUNK_CELLS = 2**22
#: An approximate leverage near 1 would multiply its row's residual without limit.
_MAX_APPROXIMATE_LEVERAGE = 0.9


class CrossedEffects:
    """The projection onto the indicators B of some factors, demeaned within the levels of another.

    With A the indicators of `absorbed` and C the weighted means of B in its levels, the regressors
    are B - A C. Their Gram matrix S is the Schur complement of A' diag(weights) A.

    Parameters
    ----------
    absorbed : GroupingFactor
    groupings : sequence of GroupingFactor
    weights : ndarray of shape (n_rows,)
    is_exact : bool
        Whether to factorize S, which gives the exact rank and leverage. Otherwise the residuals
        come from conjugate gradients, and the rank and leverage are approximate.

    Raises
    ------
    ValueError
        If `is_exact` and `groupings` have more than `MAX_FACTORIZED_LEVELS` levels.
    """

    def __init__(
        self,
        absorbed: GroupingFactor,
        groupings: Sequence[GroupingFactor],
        weights: NDArray[np.float64],
        is_exact: bool,
    ) -> None:
        self.is_exact, self._absorbed, self._weights = is_exact, absorbed, weights
        self._names = [grouping.name for grouping in groupings]
        offsets = np.cumsum([0, *map(len, groupings)])
        if is_exact and offsets[-1] > MAX_FACTORIZED_LEVELS:
            raise ValueError(
                f"Besides {absorbed.name!r}, the columns {self._names} have {offsets[-1]:,} "
                f"levels; exact leverage is limited to {MAX_FACTORIZED_LEVELS:,}. Merge rare "
                "levels, or analyse groups of rows that share no level separately."
            )
        self._offsets = offsets
        #: Each row's column of B for each factor: shape (n_rows, n_factors).
        self._codes = np.column_stack([grouping.codes for grouping in groupings]) + offsets[:-1]
        row_count, factor_count = self._codes.shape
        self._indicators = sparse.csr_array(
            (
                np.ones(self._codes.size),
                self._codes.ravel(),
                np.arange(row_count + 1) * factor_count,
            ),
            (row_count, offsets[-1]),
        )
        self._level_weights = absorbed.sum_by_level(weights)
        shares = weights / self._level_weights[absorbed.codes]
        self._means = sparse.csr_array(
            (
                shares.repeat(factor_count),
                (absorbed.codes.repeat(factor_count), self._codes.ravel()),
            ),
            (len(absorbed), offsets[-1]),
        )
        totals = self._indicators.T @ weights
        self._gram = (
            sparse.diags_array(totals)
            if factor_count == 1
            else self._indicators.T @ (self._indicators * weights[:, None])
        ).tocsr()
        diagonal = totals - self._means.power(2).T @ self._level_weights
        # A level that is a union of absorbed levels has no variation left.
        has_variation = diagonal > _RANK_TOLERANCE * totals
        self._inverse_diagonal = has_variation / np.where(has_variation, diagonal, 1)

    @cached_property
    def _inverse_root(self) -> NDArray[np.float64]:
        """R, of shape (n_levels, rank), such that (B - A C) R is orthonormal."""
        scale = np.sqrt(self._inverse_diagonal)
        schur = (
            self._gram - self._means.T @ (self._means * self._level_weights[:, None])
        ).toarray()
        schur *= scale
        schur *= scale[:, None]
        factor, pivots, rank, _ = lapack.dpstrf(schur.T, tol=_RANK_TOLERANCE, overwrite_a=True)
        root = np.zeros((len(scale), rank))
        if rank:
            root[pivots[:rank] - 1] = np.triu(lapack.dtrtri(factor[:rank, :rank])[0])
        root *= scale[:, None]
        return root

    @cached_property
    def rank(self) -> int:
        """The rank of B - A C. Without `is_exact`, an upper bound that is exact for one factor."""
        if self.is_exact:
            return self._inverse_root.shape[1]
        rank = 0
        for start, stop in pairwise(self._offsets):
            links = self._means[:, start:stop].tocoo()
            node_count = sum(links.shape)
            edges = links.row, links.col + links.shape[0]
            graph = sparse.coo_array((links.data, edges), (node_count, node_count))
            rank += node_count - connected_components(graph, directed=False)[0]
            rank -= np.count_nonzero(self._level_weights)
        return int(rank)

    @cached_property
    def leverage(self) -> NDArray[np.float64]:
        """The diagonal of the hat matrix of B - A C: shape (n_rows,)."""
        if self.is_exact:
            chunk_count = 1 + len(self._weights) * self.rank // _MAX_CHUNK_CELLS
            chunks = np.array_split(np.argsort(self._absorbed.codes, kind="stable"), chunk_count)
            leverage = np.empty(len(self._weights))
            for rows in chunks:
                basis = self.build_basis(rows)
                leverage[rows] = np.einsum("ij,ij->i", basis, basis)
            return self._weights * leverage
        # This replaces the inverse of S by that of its diagonal, and rescales to the known trace.
        squares = (self._means.power(2) @ self._inverse_diagonal)[self._absorbed.codes]
        for codes in self._codes.T:
            squares += (1 - 2 * self._means[self._absorbed.codes, codes]) * (
                self._inverse_diagonal[codes]
            )
        leverage = self._weights * squares.clip(0)
        leverage *= self.rank / (leverage.sum() or 1)
        residual_share = 1 - self._weights / self._level_weights[self._absorbed.codes]
        return np.minimum(leverage, _MAX_APPROXIMATE_LEVERAGE * residual_share)

    def count_levels_across(self, unit_codes: NDArray[np.intp]) -> int:
        """Count the levels whose rows lie in more than one unit, up to the rank."""
        level_units = np.zeros(self._offsets[-1], np.intp)
        level_units[self._codes] = unit_codes[:, None]
        is_split = level_units[self._codes] != unit_codes[:, None]
        return min(int(np.count_nonzero(np.bincount(self._codes[is_split]))), self.rank)

    def build_basis(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return rows of the orthonormal basis, (len(rows), rank). It requires `is_exact`."""
        levels, level_index = np.unique(self._absorbed.codes[rows], return_inverse=True)
        basis = self._indicators[rows] @ self._inverse_root
        basis -= (self._means[levels] @ self._inverse_root)[level_index]
        return basis

    def compute_residuals(self, demeaned: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the residuals of a column that has mean 0 in each absorbed level."""
        moments = self._indicators.T @ (self._weights * demeaned)
        if self.is_exact:
            effects = self._inverse_root @ (moments @ self._inverse_root)
        else:
            effects = self._solve_iteratively(moments, float(self._weights @ demeaned**2) ** 0.5)
        fitted = self._indicators @ effects - (self._means @ effects)[self._absorbed.codes]
        return demeaned - fitted

    def _solve_iteratively(self, moments: NDArray[np.float64], norm: float) -> NDArray[np.float64]:
        """Solve S x = `moments` by conjugate gradients, with S scaled to a unit diagonal."""
        scale, transposed_means = np.sqrt(self._inverse_diagonal), self._means.T

        def multiply_schur(values: NDArray[np.float64]) -> NDArray[np.float64]:
            effects = scale * values
            absorbed_part = transposed_means @ (self._level_weights * (self._means @ effects))
            return scale * (self._gram @ effects - absorbed_part)

        operator = LinearOperator((len(scale), len(scale)), multiply_schur, dtype=np.float64)
        solution, status = cg(operator, scale * moments, rtol=0, atol=_SOLVER_TOLERANCE * norm)
        if status:
            raise ValueError(
                f"The fixed effects of {[self._absorbed.name, *self._names]} did not converge in "
                f"{status:,} iterations. Merge rare levels, or trim extreme weights."
            )
        return scale * solution
