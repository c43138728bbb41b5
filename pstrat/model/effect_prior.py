"""The argument `effect_prior`, and the sceptical prior that is shown beside it."""

from typing import Any

import numpy as np

from pstrat.data.censoring import compute_observed_outcomes
from pstrat.model.priors import GRID, Prior, build_normal_prior, convert_to_prior
from pstrat.model.specification import ModelSpecification

#: A prior is refused if its central 99.9% interval, between these raw values, is impossible.
_CENTRAL_RAW_VALUES = (-3.29, 3.29)
#: The sceptical prior's standard deviation, over the outcome's. It gives 5% to an effect beyond
#: 0.2 standard deviations, which is conventionally a small one.
SCEPTICAL_SCALE = 0.1


def convert_effect_prior(distribution: Any) -> Prior | None:
    """Tabulate the argument `effect_prior`, or raise an error that names it."""
    if distribution is None:
        return None
    try:
        prior = convert_to_prior(distribution)
    except (TypeError, ValueError) as error:
        raise type(error)(f"effect_prior is invalid. {error}") from error
    if not isinstance(distribution, Prior):
        _require_fixed_parameters(distribution)
    if prior.quantiles[-1] <= prior.quantiles[0]:
        raise ValueError(f"effect_prior={prior} has no width. Give it a positive scale.")
    return prior


def _require_fixed_parameters(distribution: Any) -> None:
    from pymc.distributions.distribution import SymbolicRandomVariable
    from pytensor.graph.traversal import ancestors
    from pytensor.tensor.random.op import RandomVariable

    for variable in ancestors(distribution.owner.inputs):
        if variable.owner and isinstance(
            variable.owner.op, RandomVariable | SymbolicRandomVariable
        ):
            raise ValueError(
                f"effect_prior has the random parameter {variable}. Give it fixed parameters, as "
                "in pm.StudentT.dist(nu=3, mu=0, sigma=1)."
            )


def require_possible_effect(specification: ModelSpecification) -> None:
    """Raise ValueError if the effect's prior lies beyond the range of the outcome."""
    prior, study, family = (
        specification.effect_prior,
        specification.study,
        specification.layout.family,
    )
    if prior is None or study.has_dose:
        return
    limit = family.horizon or float(np.nanmax(study.outcome) - np.nanmin(study.outcome))
    lower, upper = np.interp(_CENTRAL_RAW_VALUES, GRID, prior.quantiles)
    if lower > limit or upper < -limit:
        raise ValueError(
            f"effect_prior={prior} lies outside [{-limit:.4g}, {limit:.4g}], the possible "
            f"differences between two means of {study.roles['outcome']!r}. Give the prior in the "
            "outcome's own units: for a binary outcome, as a difference of probabilities."
        )


def build_sceptical_prior(specification: ModelSpecification) -> Prior:
    """Return a normal prior about 0. For a dose, it is per standard deviation of the dose."""
    study, horizon = specification.study, specification.layout.family.horizon
    scale = np.nanstd(compute_observed_outcomes(study, horizon) if horizon else study.outcome)
    if study.has_dose:
        scale /= study.treatment.std()
    return build_normal_prior(0, SCEPTICAL_SCALE * float(scale))
