"""The best linear projection of the conditional effect on some covariates.

With N(x) and D(x) the integrands of the effect's numerator and denominator, the coefficients b
solve E[X (N(X) - D(X) X'b)] = 0. So the compliers' effect is projected among the compliers.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pstrat.data.frames import format_values
from pstrat.designs.base import StudyDesign
from pstrat.designs.capabilities import Assumption, UnsupportedEstimandError
from pstrat.designs.moments import ContrastMoments, Moment, WeightFunction
from pstrat.estimands.effects import MeanEffect
from pstrat.estimands.heterogeneity import stack_effect_moments
from pstrat.estimands.offer import compute_row_contributions, predict_row_effects
from pstrat.estimands.prediction import require_covariates
from pstrat.estimands.tree_rules import select_split_columns
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import compute_estimand
from pstrat.inference.estimates import MomentEstimates

#: Each column costs three moments, and their joint covariance grows as the square.
MAX_COLUMNS = 100
#: If the data show less than this share of the model's compliers along some direction of the
#: covariates, the first stage is too weak there for a linearised interval.
_MIN_GRAM_EIGENVALUE = 0.05
#: A column whose residual on the others has less than this share of its norm is collinear.
_COLLINEARITY_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class _ProjectionStep:
    """The quantity "coefficients": one Newton step from `start`, on the estimating equation.

    Attributes
    ----------
    basis : ndarray of shape (n_columns, n_rows)
    gram : ndarray of shape (n_columns, n_columns)
        The estimate of E[D(X) X X'], for the columns X of `basis`.
    """

    effect: MeanEffect
    basis: np.ndarray
    gram: np.ndarray
    start: np.ndarray
    required_assumptions: frozenset[Assumption] = frozenset()

    @property
    def name(self) -> str:
        return self.effect.name

    @cached_property
    def _moments(self) -> list[ContrastMoments]:
        denominator, treated, control = self.effect.contrast_moments
        fitted_effects = self.start @ self.basis
        return [
            ContrastMoments(
                denominator.with_weight_function(WeightFunction(column.values * fitted_effects)),
                treated.with_weight_function(column),
                control.with_weight_function(column),
            )
            for column in map(WeightFunction, self.basis)
        ]

    def build_moments(self, design: StudyDesign) -> list[Moment]:
        return [moment for moments in self._moments for moment in moments]

    def combine_moments(self, estimates: MomentEstimates) -> dict[str, np.ndarray]:
        numerators, fitted = stack_effect_moments(self.effect, estimates, self._moments)
        steps = np.linalg.solve(self.gram, (numerators - fitted).draws.T).T
        return {"coefficients": self.start + steps}


class ProjectionDraws(NamedTuple):
    """The coefficients of the intercept and of the encoded columns `names`.

    Attributes
    ----------
    coefficients : ndarray of shape (n_draws, 1 + n_columns)
    scales : ndarray of shape (n_columns,)
        The columns' standard deviations.
    omitted_names : list of str
        The reference levels and collinear columns.
    """

    names: list[str]
    coefficients: np.ndarray
    scales: np.ndarray
    omitted_names: list[str]
    warnings: tuple[str, ...]


def estimate_projection(effect: MeanEffect, covariates: Any) -> ProjectionDraws:
    context, inputs = effect.context, effect.context.inputs
    require_covariates(context)
    kept_indices, omitted_names = _select_independent_columns(context, covariates)
    names = [inputs.names[index] for index in kept_indices]
    columns = inputs.patterns.raw[kept_indices][:, inputs.pattern_indices]
    centres, scales = columns.mean(axis=1), columns.std(axis=1)
    columns = np.vstack([np.ones(columns.shape[1]), (columns - centres[:, None]) / scales[:, None]])

    denominators, effects = predict_row_effects(effect, context)
    model_weights = denominators * context.study.weights / context.study.weights.sum()
    whitening = np.linalg.inv(np.linalg.cholesky((columns * model_weights) @ columns.T))
    basis = whitening @ columns
    row_numerators, row_denominators = model_weights * effects, model_weights
    if not context.uncorrected_reason and all(map(context.is_identified, effect.contrast_moments)):
        # One product gives the Gram matrix, where moments would need one for each entry.
        row_numerators, row_denominators = compute_row_contributions(effect)
    gram = (basis * row_denominators) @ basis.T
    if np.linalg.eigvalsh(gram)[0] < _MIN_GRAM_EIGENVALUE:
        raise UnsupportedEstimandError(
            f"The data show too few {effect.member_label} across {format_values(names)} to "
            "estimate every slope. Pass fewer covariates, or merge a category's rare levels."
        )
    step = _ProjectionStep(effect, basis, gram, np.linalg.solve(gram, basis @ row_numerators))
    result = compute_estimand(step, context)
    coefficients = result["coefficients"] @ whitening
    coefficients[:, 1:] /= scales
    coefficients[:, 0] -= coefficients[:, 1:] @ centres
    return ProjectionDraws(names, coefficients, scales, omitted_names, result.warnings)


def _select_independent_columns(
    context: InferenceContext, covariates: Any
) -> tuple[list[int], list[str]]:
    """Return the kept columns' indices and the others' names. A first level is the reference."""
    inputs = context.inputs
    indices = list({inputs.names[i]: i for i in select_split_columns(inputs, covariates)}.values())
    if len(indices) > MAX_COLUMNS:
        raise ValueError(
            f"covariates encodes {len(indices):,} columns, and the limit is {MAX_COLUMNS}. Pass "
            "fewer, such as the first of Fit.importance."
        )
    orthonormal = np.full((1, len(inputs.pattern_counts)), len(inputs.pattern_counts) ** -0.5)
    kept_indices: list[int] = []
    for index in reversed(indices):
        column = inputs.patterns.raw[index] - inputs.patterns.raw[index].mean()
        residual = column - (orthonormal @ column) @ orthonormal
        if np.linalg.norm(residual) > _COLLINEARITY_TOLERANCE * np.linalg.norm(column):
            orthonormal = np.vstack([orthonormal, residual / np.linalg.norm(residual)])
            kept_indices.insert(0, index)
    return kept_indices, [inputs.names[index] for index in indices if index not in kept_indices]
