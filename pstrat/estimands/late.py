"""The complier effect as a function of draws, for models that users write themselves."""

from typing import Any

import numpy as np


def late_draws(p_complier: Any, mean_treated: Any, mean_control: Any, weights: Any = None) -> Any:
    """Compute the complier effect in each draw, with rows on the last axis.

        LATE = sum_i v_i p_c(x_i) (m_1(x_i) - m_0(x_i)) / sum_i v_i p_c(x_i)

    The arguments broadcast. They may be arrays, or the tensors of a PyMC model.

    Parameters
    ----------
    p_complier : array-like or tensor of shape (..., n_rows)
        Each row's probability of being a complier, or of being in another stratum.
    mean_treated, mean_control : array-like or tensor of shape (..., n_rows)
        The compliers' mean outcomes with and without treatment, at each row's covariates.
    weights : array-like of shape (n_rows,), or sparse matrix of shape (n_groups, n_rows), optional
        The weights v, which are equal by default. A sparse matrix gives each group's effect.

    Returns
    -------
    ndarray or tensor of shape (...), or (n_draws, n_groups) for sparse `weights`

    Examples
    --------
    >>> import pstrat as ps
    >>> ps.late_draws([[0.2, 0.6], [0.5, 0.5]], [3, 5], 1).round(2)
    array([3.5, 3. ])
    """
    share, treated, control = map(_convert_to_numeric, (p_complier, mean_treated, mean_control))
    weighted_effect = share * (treated - control)
    share = share + 0 * weighted_effect  # Broadcasts arrays and tensors alike.
    if hasattr(weights, "tocsr"):
        row_ones = np.ones(weights.shape[1])
        return ((weights @ (row_ones * weighted_effect).T) / (weights @ (row_ones * share).T)).T
    weights = _convert_to_numeric(1.0 if weights is None else weights)
    return (weights * weighted_effect).sum(axis=-1) / (weights * share).sum(axis=-1)


def _convert_to_numeric(value: Any) -> Any:
    is_tensor = hasattr(value, "owner")
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value if is_tensor or is_float else np.asarray(value, np.float64)
