"""Sensitivity to missingness at random: the effect by each arm's shift, and its tipping points."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pstrat.designs.contrasts import Contrast
from pstrat.diagnostics.sensitivity import (
    GRID_MARGIN_FACTOR,
    Violation,
    build_symmetric_grid,
    find_tipping_point,
    validate_sizes,
)
from pstrat.estimands.missing_shift import ARM_NAMES, MissingShiftSlopes
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import compute_estimand
from pstrat.results.estimate import compute_tail_probabilities

#: A tipping point is sought up to this many standard deviations of the outcome.
_MAX_SHIFT_SDS = 100
#: The most rows of the table. Each holds all the draws of the effect.
_MAX_GRID_SIZE = 2500


@dataclass(frozen=True, eq=False)
class MissingShiftSensitivity:
    """Draws of shape (n_draws, n_rows) of an effect, at each row of `index`.

    Attributes
    ----------
    shifts : dict of str to ndarray
        The shifts of each arm that the user named, in that order. `index` is their product.
    tipping_points : dict of str to float or None
        By arm, its smallest shift that changes whether the interval includes `margin`.
    fixed_shifts : dict of str to float
        By arm, its shift while the other arm's tipping point is sought.
    includes_margin : dict of str to bool
        By arm, whether the interval includes `margin` before that arm is shifted.
    missing_shares : dict of str to float
        By arm, the share of the outcomes that are missing.
    """

    shifts: dict[str, np.ndarray]
    index: pd.Index
    draws: np.ndarray
    margin: float
    tipping_points: dict[str, float | None]
    fixed_shifts: dict[str, float]
    includes_margin: dict[str, bool]
    missing_shares: dict[str, float]
    outcome_name: str
    is_binary: bool


def validate_shift_arguments(missing_shift: Any, margin: Any, violation: Violation) -> None:
    if missing_shift is None and margin is not None:
        raise ValueError(f"margin={margin!r} needs missing_shift, the shifts to try.")
    others = [name for name, value in vars(violation).items() if value is not None]
    if missing_shift is not None and others:
        raise ValueError(f"Vary one violation at a time; got missing_shift and {others[0]}.")
    if margin is not None and not (isinstance(margin, Real) and np.isfinite(float(margin))):
        raise ValueError(f"margin must be one finite number; got {margin!r}.")


def analyse_missing_shift(
    context: InferenceContext,
    contrast: Contrast,
    effect: Any,
    missing_shift: Any,
    margin: float | None,
    ci_prob: float,
) -> MissingShiftSensitivity:
    """Shift the missing outcomes. `effect` holds the reported draws, of shape (n_draws,)."""
    requests, margin = _read_requests(missing_shift), float(margin or 0)
    estimand, study = MissingShiftSlopes(context, contrast), context.study
    slopes = {arm: draws[:, 0] for arm, draws in compute_estimand(estimand, context).draws.items()}
    limits = {arm: _get_shift_limits(context, mask) for arm, mask in estimand.arm_masks.items()}
    fixed_shifts = dict.fromkeys(ARM_NAMES, 0.0) | {
        arm: values.item()
        for arm, values in requests.items()
        if values is not None and len(values) == 1
    }

    def compute_interval(arm: str, shift: float) -> np.ndarray:
        """Return the ends of the interval, less the margin."""
        shifts = fixed_shifts | {arm: shift}
        draws = effect + sum(slopes[name] * shifts[name] for name in ARM_NAMES)
        return np.quantile(draws, compute_tail_probabilities(ci_prob)) - margin

    tipping_points = {
        arm: find_tipping_point(partial(compute_interval, arm), filter(None, limits[arm]))
        for arm in ARM_NAMES
    }
    shifts = {
        arm: _build_default_grid(context, tipping_points[arm], limits[arm])
        if values is None
        else _require_possible_shifts(context, arm, values, limits[arm])
        for arm, values in requests.items()
    }
    grid = pd.MultiIndex.from_product(list(shifts.values()), names=[f"{a}_shift" for a in shifts])
    draws = effect[:, None] + sum(
        np.outer(slopes[arm], grid.get_level_values(level)) for level, arm in enumerate(shifts)
    )
    defined_weights = study.weights * context.observation.missingness.is_defined
    return MissingShiftSensitivity(
        shifts,
        grid if len(shifts) > 1 else grid.get_level_values(0).rename("missing_shift"),
        draws,
        margin,
        tipping_points,
        fixed_shifts,
        includes_margin={arm: bool(compute_interval(arm, 0.0).prod() < 0) for arm in ARM_NAMES},
        missing_shares={
            arm: float(np.average(study.missing, weights=defined_weights * mask))
            for arm, mask in estimand.arm_masks.items()
        },
        outcome_name=study.roles["outcome"],
        is_binary=study.binary_outcome,
    )


def _read_requests(missing_shift: Any) -> dict[str, np.ndarray | None]:
    """Return each named arm's shifts, or None for the default grid."""
    by_arm = missing_shift if isinstance(missing_shift, Mapping) else {"treated": missing_shift}
    if not by_arm or not set(by_arm) <= set(ARM_NAMES):
        raise ValueError(
            f"A dict for missing_shift takes the keys {list(ARM_NAMES)}; got {list(by_arm)}."
        )
    requests = {
        arm: None if values is True else validate_sizes("missing_shift", values)
        for arm, values in by_arm.items()
    }
    size = np.prod([len(values) for values in requests.values() if values is not None])
    if size > _MAX_GRID_SIZE:
        raise ValueError(
            f"missing_shift has {size:,} combinations; the limit is {_MAX_GRID_SIZE:,}. The effect "
            "is linear in the shifts, so use a coarser grid."
        )
    return requests


def _compute_outcome_sd(context: InferenceContext) -> float:
    return float(context.observation.exact_outcomes[context.observation.has_outcome].std())


def _get_shift_limits(context: InferenceContext, is_in_arm: np.ndarray) -> tuple[float, float]:
    """For a binary outcome, the shifts that make the arm's missing outcomes all 0 or all 1."""
    study, observation = context.study, context.observation
    if not study.binary_outcome:
        limit = _MAX_SHIFT_SDS * _compute_outcome_sd(context)
        return -limit, limit
    weights = study.weights * is_in_arm
    if not weights @ study.missing:
        return -1.0, 1.0
    imputed = observation.missingness.impute_values(observation.outcomes) - observation.outcomes
    risk = float(np.clip(weights @ imputed / (weights @ study.missing), 0, 1))
    return -risk, 1 - risk


def _require_possible_shifts(
    context: InferenceContext, arm: str, shifts: np.ndarray, limits: tuple[float, float]
) -> np.ndarray:
    lower, upper = limits
    if context.study.binary_outcome and (shifts.min() < lower or shifts.max() > upper):
        # Rounding inwards makes the values in the message valid.
        raise ValueError(
            f"missing_shift must lie between {np.ceil(1e3 * lower) / 1e3:g} and "
            f"{np.floor(1e3 * upper) / 1e3:g} in the {arm} arm; got {shifts.tolist()}. It is added "
            f"to the probability that a missing {context.study.roles['outcome']!r} is 1, which is "
            f"estimated at {abs(lower):.3f}. Pass True to try that whole range."
        )
    return shifts


def _build_default_grid(
    context: InferenceContext, tipping_point: float | None, limits: tuple[float, float]
) -> np.ndarray:
    """Return round shifts that span the tipping point, or a binary outcome's whole range."""
    if context.study.binary_outcome:
        steps = build_symmetric_grid(1.0, 10)
        return np.unique([*limits, *steps[(limits[0] < steps) & (steps < limits[1])]]) + 0.0
    outcome_sd = _compute_outcome_sd(context)
    reach = GRID_MARGIN_FACTOR * abs(tipping_point or np.inf)
    return build_symmetric_grid(float(np.clip(reach, outcome_sd, 4 * outcome_sd)), 8)
