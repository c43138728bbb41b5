"""One regressor's coefficient given the covariates, by the Frisch-Waugh-Lovell theorem."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pstrat.data.groupings import is_constant_within
from pstrat.data.influence import Statistic
from pstrat.data.linear import Array, Projection

#: Above this ratio of coefficients to rows, HC0 standard errors are at least 10% too small.
_MAX_RANK_RATIO = 0.2
#: The bias from fixed effects does not vanish with the sample size, so their threshold is lower.
_MAX_RANK_RATIO_WITH_LEVELS = 0.02


@dataclass(frozen=True, eq=False)
class Regressor:
    """A column with the covariates partialled out.

    Attributes
    ----------
    projection : Projection
    residual : ndarray of shape (n_rows,)
    inflation : float
        The leverage correction of standard errors: 1 unless there are many coefficients per row.
    """

    projection: Projection
    residual: Array
    inflation: float

    @classmethod
    def from_column(
        cls, column: NDArray, projection: Projection, role: str = "instrument"
    ) -> Regressor:
        """Partial out the covariates; raise ValueError if they determine the column."""
        weights, n_rows = projection.weights, len(column)
        if projection.rank + 2 > n_rows:
            raise ValueError(
                f"A linear regression on {projection.rank - 1:,} covariate columns fits the "
                f"{n_rows:,} rows exactly. Use fewer covariates, or ps.dml."
            )
        residual = projection.compute_residuals(column)
        squares = weights * residual**2
        if squares.sum() < 1e-12 * weights.sum() * np.ptp(column) ** 2:
            raise ValueError(
                f"The covariates or blocks determine the {role}, so none of its variation is "
                "left to use. Leave out those that copy it; if whole groups were assigned, pass "
                "their column as cluster=."
            )
        max_rank_ratio = (
            _MAX_RANK_RATIO_WITH_LEVELS if len(projection.absorbed) > 1 else _MAX_RANK_RATIO
        )
        inflation = 1.0
        if projection.rank > max(1, max_rank_ratio * n_rows):
            leverage = np.average(projection.leverage + squares / squares.sum(), weights=squares)
            inflation = max(1 - leverage, 1 / n_rows) ** -0.5
        return cls(projection, residual, float(inflation))

    def estimate_slope(self, response: NDArray, cluster: NDArray | None = None) -> Statistic:
        """Estimate the column's coefficient in the regression of `response`."""
        response_residual = self.projection.compute_residuals(response)
        linear_weights = self.projection.weights * self.residual
        linear_weights /= linear_weights @ self.residual
        value = float(linear_weights @ response_residual)
        return Statistic(
            value,
            self.get_inflation(cluster)
            * linear_weights
            * (response_residual - value * self.residual),
        )

    def get_inflation(self, cluster: NDArray | None) -> float:
        """Return `inflation`, or 1 if the absorbed levels are nested within the clusters."""
        grouping = self.projection.absorbed
        if cluster is None or len(grouping) == 1:
            return self.inflation
        return 1.0 if is_constant_within(cluster, grouping.codes) else self.inflation
