"""What a design assumes, and which analyses it supports."""

from enum import Enum, StrEnum


class UnsupportedEstimandError(ValueError):
    """The design or the fit's assumptions do not support the requested output."""


class Assumption(StrEnum):
    """An identifying assumption beyond random assignment."""

    EXCLUSION = "exclusion"
    MONOTONICITY = "monotonicity"
    PRINCIPAL_IGNORABILITY = "principal ignorability"


class Capability(Enum):
    """A structure that some analyses need. Its value completes "<analysis> needs ..."."""

    INSTRUMENT = "an instrument, and this model has none. See Fit.bounds and Fit.sensitivity."
    BINARY_COMPLIANCE = (
        "a binary instrument and a binary treatment. With a dose, Fit.dose_weights tests "
        "monotonicity; with several arms, fit two at a time."
    )
    INTERMEDIATE_EVENT = "a model with intermediate=, an event such as survival."
    FULL_COMPLIANCE = "a randomised treatment: one column as both treatment= and instrument=."
    DOSE = "a treatment that is a dose, and this one is not a dose: it has only one step."
    DISCRETE_STRATA = (
        "a stratum with a treated and a control outcome. A dose has no strata and no two means, "
        "only an effect per unit. See Fit.effect with scale='difference', and Fit.dose_weights."
    )
