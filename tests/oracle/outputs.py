"""Every registered output."""

from . import (
    bound_outputs,
    comparator_outputs,
    decision_outputs,
    distribution_outputs,
    effect_outputs,
    missing_outputs,
    prior_outputs,
    survival_outputs,
    trial_outputs,
)
from .registry import collect_outputs

OUTPUTS = collect_outputs(
    effect_outputs,
    decision_outputs,
    distribution_outputs,
    bound_outputs,
    comparator_outputs,
    missing_outputs,
    prior_outputs,
    survival_outputs,
    trial_outputs,
)
