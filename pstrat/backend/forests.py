"""Forests as variables of a PyMC graph.

The variable `forests` holds each forest's value at each covariate pattern, including its level
effects. Storing it for every draw of a large fit would exhaust memory, so `Fit.idata` stores a key
in `sampler_state`, and the graph evaluates the trees of the draw that the key identifies.
"""

import traceback
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point
from pymc.logprob.abstract import _logprob
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify
from pytensor.tensor.random.op import RandomVariable

from pstrat.model.terms import FORESTS, Term
from pstrat.sampling.draws import Draws
from pstrat.sampling.posterior import PreparedModel, find_draw


def evaluate_forests(prepared_model: PreparedModel, draw: Draws) -> np.ndarray:
    """Return the forests' values in one draw, with shape (n_forests, n_patterns)."""
    layout, patterns = prepared_model.specification.layout, prepared_model.fitted_rows
    forest_only_draw = replace(draw, coefficients=np.zeros_like(draw.coefficients), tabulated={})
    values = forest_only_draw.evaluate_terms(layout, patterns)
    return np.array(
        [
            np.broadcast_to(values[term_index][0], patterns.n_rows)
            for term_index in layout.nonparametric_term_indices
        ],
        float,
    )


class ForestsRV(RandomVariable):
    """The forests' prior. Its log density is 0 here, because the sampler accounts for it."""

    name = "forests"
    signature = "()->(forest,profile)"
    dtype = "float64"
    _print_name = ("Forests", r"\operatorname{Forests}")
    __props__: Any = (*RandomVariable.__props__, "prepared_model")

    def __init__(self, prepared_model: PreparedModel, **options: Any) -> None:
        super().__init__(**options)
        self.prepared_model = prepared_model

    def __str__(self) -> str:
        return "forests_rv"

    def _supp_shape_from_params(self, dist_params: Any, param_shapes: Any = None) -> tuple:
        return len(
            self.prepared_model.specification.layout.nonparametric_term_indices
        ), self.prepared_model.fitted_rows.n_rows

    def make_node(self, *inputs: Any) -> Apply:
        node = super().make_node(*inputs)
        # The static shape is unspecified, so that the value can also be a 1 x 1 key.
        return Apply(self, node.inputs, [node.outputs[0].type(), pt.matrix()])

    def rng_fn(self, rng: np.random.Generator, *_: Any) -> np.ndarray:
        # PyMC draws from the prior whatever a trace lacks. Only the caller identifies that case.
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        if "sample_posterior_predictive" in callers:
            raise ValueError(
                f"The trace has no {FORESTS!r}, so pm.sample_posterior_predictive would draw them "
                'from their prior. Pass fit.idata["sampler_state"].dataset, or call '
                "fit.posterior_predictive()."
            )
        return evaluate_forests(self.prepared_model, self.prepared_model.draw_prior(1, rng))


@_logprob.register(ForestsRV)
def _compute_forests_logp(op: ForestsRV, values: Any, *inputs: Any, **options: Any) -> Any:
    return pt.zeros(())


@_support_point.register(ForestsRV)
def _get_forests_support_point(op: ForestsRV, rv: Any, *inputs: Any) -> Any:
    return pt.zeros(op._supp_shape_from_params(None))


class ResolveForestValues(Op):
    """Evaluates the forests if its input is a draw's key, and otherwise copies its input."""

    __props__ = ()
    itypes, otypes = [pt.dmatrix], [pt.dmatrix]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        (values_or_key,) = inputs
        outputs[0][0] = (
            evaluate_forests(*find_draw(values_or_key.item()))
            if values_or_key.size == 1
            else values_or_key.copy()
        )


@numba_funcify.register(ResolveForestValues)
def _compile_resolve_op(op: Op, node: Apply, **options: Any) -> Any:
    """Use object mode without a warning, since the op already calls compiled code."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")
        return generate_fallback_impl(op, node, **options)


def add_forests(prepared_model: PreparedModel) -> dict[int, Any]:
    """Add `forests` to the active model. Return tensors of shape (n_patterns,) by term index."""
    layout, model = prepared_model.specification.layout, pm.modelcontext(None)
    if not layout.nonparametric_term_indices:
        return {}
    model.add_coord(
        "forest",
        [layout.terms[term_index].full_name for term_index in layout.nonparametric_term_indices],
    )
    _, variable = ForestsRV(prepared_model)(
        0.0, rng=pt.random.shared_rng(seed=None), return_next_rng=True
    )
    values: Any = ResolveForestValues()(
        model.register_rv(variable, FORESTS, dims=("forest", "profile"))
    )
    n_patterns = prepared_model.fitted_rows.n_rows
    return {
        term_index: pt.specify_shape(values[forest_index], n_patterns)
        for forest_index, term_index in enumerate(layout.nonparametric_term_indices)
    }


def add_pymc_bart_forest(prepared_model: PreparedModel, term: Term) -> Any:
    """Add a pymc-bart variable of shape (n_patterns,) for the forest of `term`."""
    from pstrat.backend.particles import create_bart_variable

    forest, patterns = term.forest, prepared_model.fitted_rows
    assert forest is not None
    covariates = patterns.padded.values[list(forest.feature_indices), : patterns.n_rows].T.astype(
        float
    )
    # pymc-bart derives its leaf prior from the mean and standard deviation of the response.
    response = np.linspace(-1, 1, patterns.n_rows)
    response *= forest.scale / response.std()
    options = {"m": forest.n_trees, "alpha": forest.alpha, "beta": forest.beta}
    return create_bart_variable(
        term.forest_name, covariates, response, **options, dims="profile", shape=patterns.n_rows
    )
