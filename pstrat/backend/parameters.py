"""The model's named parameters as PyMC variables.

Each is in the data's units, with a transform to the standard normal ("raw") scale of pstrat's
sampler. The posterior geometry that NUTS samples is therefore independent of the units.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from pstrat.kernels.state import LinearState
from pstrat.model.arithmetic import LOG_ROOT_TWO_PI
from pstrat.model.specification import ModelSpecification
from pstrat.model.variables import Variable


class StandardNormalTransform(Transform):
    """Maps a parameter through its prior's CDF, or divides level effects by their scale."""

    name = "raw"
    ndim_supp = 0

    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    def forward(self, value: Any, *inputs: Any) -> Any:
        if self.variable.sd_name:
            return value / inputs[-1]
        return self.variable.transform_to_raw(self.variable.standardise_values(value, pt), pt)

    def backward(self, value: Any, *inputs: Any) -> Any:
        if self.variable.sd_name:
            return value * inputs[-1]
        return self.variable.unstandardise_values(self.variable.transform_from_raw(value, pt), pt)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        if self.variable.sd_name:
            return pt.log(inputs[-1]) + pt.zeros_like(value)
        standard_normal_logp = -value * value / 2 - LOG_ROOT_TWO_PI
        return standard_normal_logp - self.variable.compute_log_density(
            self.backward(value), None, pt
        )


def add_parameter(variable: Variable) -> Any:
    """Add `variable` to the active model, which must already contain `variable.sd_name`, if set."""
    model = pm.modelcontext(None)
    transform = StandardNormalTransform(variable)
    shape = variable.indices.shape
    model.add_coords(variable.coords)
    options = {"dims": tuple(variable.coords), "shape": shape, "default_transform": transform}
    if variable.sd_name:
        return pm.Normal(variable.name, 0, model[variable.sd_name][:, None], **options)
    median, upper_quantile = (
        variable.unstandardise_values(variable.transform_from_raw(np.full(shape, raw)))
        for raw in (0.0, 1.0)
    )
    if not variable.is_log_scale and all(prior.is_normal for prior in variable.priors):
        return pm.Normal(variable.name, median, upper_quantile - median, **options)
    return pm.CustomDist(
        variable.name,
        dist=lambda size: transform.backward(pm.Normal.dist(size=size)),
        logp=lambda value: variable.compute_log_density(value, None, pt),
        support_point=lambda rv, size: pt.as_tensor(median),
        class_name="Prior",
        **options,
    )


def _get_level_sd(
    effects: Variable, specification: ModelSpecification, linear: LinearState
) -> np.ndarray:
    sd_variable = next(each for each in specification.variables if each.name == effects.sd_name)
    return np.exp(linear.sets["log_sd"][sd_variable.indices])[:, None]


def get_raw_value(
    variable: Variable, specification: ModelSpecification, linear: LinearState
) -> np.ndarray:
    """Return the value of `variable` in a chain's state, on the scale of its PyMC transform."""
    if variable.source == "coefficients":
        return linear.raw[variable.indices]
    if variable.source == "log_sds":
        return variable.transform_to_raw(linear.sets["log_sd"][variable.indices])
    return linear.effects[variable.indices] / _get_level_sd(variable, specification, linear)


def set_raw_value(
    variable: Variable, specification: ModelSpecification, linear: LinearState, raw: np.ndarray
) -> None:
    """Invert `get_raw_value`. Set level effects after their standard deviation."""
    if variable.source == "coefficients":
        linear.raw[variable.indices] = raw
    elif variable.source == "log_sds":
        linear.sets["log_sd"][variable.indices] = variable.transform_from_raw(raw)
    else:
        linear.effects[variable.indices] = raw * _get_level_sd(variable, specification, linear)
