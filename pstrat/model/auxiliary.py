"""Refusals of results that come from the model's posterior, which ignores auxiliary variables.

The likelihood sees the recorded outcomes alone. If missingness depends on an auxiliary variable,
its outcome means are biased, and only the one-step correction removes that bias.
"""

from pstrat.data.auxiliary import uses_auxiliaries
from pstrat.data.study import Study
from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.model.specification import ModelSpecification

_DEFAULT_REMEDY = "Use Fit.effect(by=) or Fit.transport, which allow for them."


def require_no_auxiliaries(study: Study, subject: str, remedy: str = _DEFAULT_REMEDY) -> None:
    """Raise UnsupportedEstimandError if `subject`, an uncorrected result, would be biased."""
    if uses_auxiliaries(study):
        raise UnsupportedEstimandError(
            f"{subject} uses the model's own posterior, which ignores "
            f"auxiliary={study.roles['auxiliary']} and is biased if missingness depends on those "
            f"columns. {remedy}"
        )


def validate_auxiliary_model(specification: ModelSpecification, missingness: str) -> None:
    """Raise ValueError if the fit's effects would not get the correction that uses `auxiliary`."""
    study, design = specification.study, specification.design
    if study.roles["auxiliary"] and missingness != "at_random":
        raise ValueError(
            f"auxiliary= needs missingness='at_random'; got missingness={missingness!r}. The two "
            "are different assumptions: fit each, and compare."
        )
    reason = specification.uncorrected_reason
    if not all(map(design.is_identified, design.contrasts)):
        reason = "the design does not identify all of its effects"
    if reason:
        require_no_auxiliaries(
            study,
            f"Because {reason}, this model",
            "Use the default family, priors and strata, or leave auxiliary= out.",
        )
