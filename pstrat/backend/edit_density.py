"""The log density that a user's additions contribute, compiled apart from the likelihood."""

import math
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.model.core import ValueGradFunction
from pytensor.gradient import NullTypeGradError
from pytensor.graph import ancestors, graph_replace
from pytensor.tensor.random.type import RandomType

from pstrat.backend.forests import ResolveForestValues
from pstrat.backend.parameters import get_raw_value
from pstrat.kernels.likelihood_routines import DATA_COLUMNS
from pstrat.model.terms import FORESTS
from pstrat.sampling.chain import Chain
from pstrat.sampling.posterior import PreparedModel

type Point = dict[str, np.ndarray]

#: The finite-difference step for the derivative of a coefficient in its raw value.
_RAW_STEP = 1e-3


def build_added_logp(model: pm.Model, names: list[str]) -> Any:
    """Return the sum of the log densities of the variables `names`, in the value variables."""
    logps: Any = model.logp([model[name] for name in names], sum=False)
    random_names = [
        name
        for name, logp in zip(names, logps, strict=True)
        if any(isinstance(variable.type, RandomType) for variable in ancestors([logp]))
    ]
    if random_names:
        raise ValueError(
            f"The PyMC model was edited at {random_names}, whose log density draws random numbers, "
            "as a Simulator or a Minibatch does. With forests it must be deterministic."
        )
    total = pt.add(0.0, *(logp.sum() for logp in logps))
    # The sampler supplies the forests' values, never a draw's key.
    resolved_values = {
        variable: variable.owner.inputs[0]
        for variable in ancestors([total])
        if variable.owner and isinstance(variable.owner.op, ResolveForestValues)
    }
    return graph_replace(total, resolved_values) if resolved_values else total


def differentiate_logp(logp: Any, variable: Any) -> Any:
    """Return the gradient of `logp` in `variable`, or None if PyTensor has none."""
    try:
        return pytensor.grad(logp, variable, disconnected_inputs="ignore")
    except NotImplementedError, NullTypeGradError:
        return None


def _find_summary_variables(logp: Any, parameters: list[Any], state: list[Any]) -> list[Any]:
    """Return the maximal subgraphs of `logp` that depend on `state` and not on `parameters`."""
    summary, visited, pending = [], set(), [logp]
    while pending:
        if (variable := pending.pop()) in visited:
            continue
        visited.add(variable)
        inputs = set(ancestors([variable]))
        if inputs.isdisjoint(state):
            continue
        if inputs.isdisjoint(parameters) and isinstance(variable, pt.TensorVariable):
            summary.append(variable)
        else:
            pending += variable.owner.inputs
    return summary


class PymcEditDensity:
    """An `EditDensity` for the variables that were added to a PyMC model.

    Its summary holds the subgraphs that do not depend on the added parameters, such as
    `late_mixed`. NUTS then updates those parameters without evaluating any row.

    Parameters
    ----------
    model : pymc.Model
    prepared_model : PreparedModel
    logp : TensorVariable
        The result of `build_added_logp`.
    parameters : list of TensorVariable
        The value variables of the added parameters that this step method samples.
    point : dict of str to ndarray
        A value for each value variable.

    Attributes
    ----------
    point : dict of str to ndarray
        The source of the values that other step methods sample.
    conditional_function : ValueGradFunction or None
        The log density and its gradient in `parameters`, if any, given a summary.
    """

    def __init__(
        self,
        model: pm.Model,
        prepared_model: PreparedModel,
        logp: Any,
        parameters: list[Any],
        point: Point,
    ) -> None:
        self.point, self._prepared_model = point, prepared_model
        specification = prepared_model.specification
        graph_variables = set(ancestors([logp]))
        state = [v for v in model.value_vars if v in graph_variables and v not in parameters]
        self._state_names = [variable.name for variable in state]
        self._variables = {
            model.rvs_to_values[model[variable.name]].name: variable
            for variable in specification.variables
        }

        summary = _find_summary_variables(logp, parameters, state) if parameters else [logp]
        self._summary_names = [f"edit_summary_{index}__" for index in range(len(summary))]
        self._summary_function = pm.pytensorf.compile(state, summary, on_unused_input="ignore")
        self.conditional_function = None
        if parameters:
            inputs = [v.type(name) for v, name in zip(summary, self._summary_names, strict=True)]
            values = self._summary_function(*(point[name] for name in self._state_names))
            self.conditional_function = ValueGradFunction(
                [graph_replace(logp, dict(zip(summary, inputs, strict=True)), strict=False)],
                parameters,
                dict(zip(inputs, values, strict=True)),
                model=model,
                initial_point=point,
                ravel_inputs=True,
                trust_input=True,
            )

        gradients = {
            variable.name: differentiate_logp(logp, variable)
            for variable in state
            if variable.name == FORESTS or variable.name in self._variables
        }
        gradients = {name: value for name, value in gradients.items() if value is not None}
        self._gradient_names = list(gradients)
        self._parameter_shapes = [point[variable.name].shape for variable in parameters]
        # It is called a few times per chain, so machine code would not repay its compilation.
        self._gradient_function = pytensor.function(
            [*state, *parameters],
            list(gradients.values()),
            mode=pytensor.compile.Mode("py", "fast_compile"),
            on_unused_input="ignore",
        )

    def select_chain(self, chain: Chain) -> None:
        """Index the packed rows of `chain`, which the other methods then receive."""
        packed = chain.packed
        is_data = packed.data[DATA_COLUMNS.index("weight")] > 0
        _, self._pattern_rows = np.unique(packed.pattern_index, return_index=True)
        self._row_shares = (
            is_data / np.bincount(packed.pattern_index, is_data)[packed.pattern_index]
        )

    def split_parameters(self, parameters: np.ndarray) -> list[np.ndarray]:
        """Return the value of each added parameter, from their flattened values."""
        values, start = [], 0
        for shape in self._parameter_shapes:
            stop = start + math.prod(shape)
            values.append(parameters[start:stop].reshape(shape))
            start = stop
        return values

    def get_forest_values(self, chain: Chain) -> np.ndarray:
        """Return `forests`: each term's value less its coefficients' part, by covariate pattern."""
        layout, features = chain.packed.layout, chain.packed.arrays.features
        values = chain.likelihood.term_values[list(layout.nonparametric_term_indices)].astype(float)
        for term_values, term_index in zip(values, layout.nonparametric_term_indices, strict=True):
            coefficients = layout.coefficient_slices[term_index]
            columns = chain.packed.arrays.coefficients["column"][coefficients]
            term_values -= np.dot(chain.linear.coefficients[coefficients], features[columns])
        return values.take(self._pattern_rows, axis=1)

    def _get_state_values(self, chain: Chain) -> list[np.ndarray]:
        specification = self._prepared_model.specification
        return [
            self.get_forest_values(chain)
            if name == FORESTS
            else get_raw_value(self._variables[name], specification, chain.linear)
            if name in self._variables
            else self.point[name]
            for name in self._state_names
        ]

    def compute_summary(self, chain: Chain) -> Point:
        values = self._summary_function(*self._get_state_values(chain))
        return dict(zip(self._summary_names, values, strict=True))

    def compute_log_density(self, summary: Point, parameters: np.ndarray) -> float:
        if self.conditional_function is None:
            return float(summary[self._summary_names[0]])
        return float(self.conditional_function(parameters, extra_vars=summary)[0])

    def compute_term_gradient(self, chain: Chain, parameters: np.ndarray) -> np.ndarray:
        """Spread the gradient in `forests` over the rows, and likewise for a linear term.

        For a linear term, it is the row vector of least norm that has the coefficients' gradient.
        """
        packed, layout = chain.packed, chain.packed.layout
        with np.errstate(all="ignore"):
            gradients = self._gradient_function(
                *self._get_state_values(chain), *self.split_parameters(parameters)
            )
        term_gradient = np.zeros((len(layout.terms), packed.n_rows))
        coefficient_gradient = np.zeros(len(layout.coefficients))
        for name, gradient in zip(self._gradient_names, gradients, strict=True):
            if name == FORESTS:
                row_gradient = gradient[:, packed.pattern_index] * self._row_shares
                term_gradient[list(layout.nonparametric_term_indices)] = row_gradient
            elif (variable := self._variables[name]).source == "coefficients":
                raw = chain.linear.raw[variable.indices]
                step = variable.transform_from_raw(raw + _RAW_STEP) - variable.transform_from_raw(
                    raw
                )
                coefficient_gradient[variable.indices] = gradient * _RAW_STEP / step
        for term_index, coefficients in enumerate(layout.coefficient_slices):
            gradient = coefficient_gradient[coefficients]
            if term_index not in layout.nonparametric_term_indices and gradient.any():
                columns = packed.arrays.coefficients["column"][coefficients]
                features = packed.arrays.features[columns] * (self._row_shares > 0)
                term_gradient[term_index] = gradient @ np.linalg.pinv(features.T)
        return term_gradient
