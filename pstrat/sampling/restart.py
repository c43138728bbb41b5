"""A smoother model of the outcome, for chains that stay in separate modes.

A pilot chain cannot see modes that it never visits. They arise where trees can fit single rows or
small groups in several ways. Doubling the assumed noise divides the log likelihood's barriers
between them by 4. The one-step correction removes the additional shrinkage from the estimates.
"""

from dataclasses import replace

from pstrat.designs.moments import OUTCOME
from pstrat.model.families import Mean
from pstrat.model.specification import ModelSpecification
from pstrat.model.terms import get_variance_submodel
from pstrat.sampling.pilot import has_default_outcome_forests, summarize_noise
from pstrat.sampling.posterior import Posterior, PreparedModel

_FLOOR_MULTIPLIER = 2.0
#: The residuals' standard deviation needs few draws.
_DRAW_COUNT = 8


def can_raise_noise_floor(specification: ModelSpecification) -> bool:
    return (
        isinstance(specification.layout.family, Mean)
        and has_default_outcome_forests(specification)
        and not specification.uncorrected_reason
    )


def raise_noise_floor(posterior: Posterior) -> PreparedModel:
    """Return the model with twice its noise, which no covariate affects, and with normal leaves."""
    prepared_model, layout = posterior.prepared_model, posterior.layout
    assert isinstance(layout.family, Mean)
    draws = posterior.thin_draws(_DRAW_COUNT).draws
    noise = summarize_noise(posterior.specification, draws, prepared_model.fitted_rows)
    noise_floor = _FLOOR_MULTIPLIER * max(layout.family.noise_floor, noise.residual_sd)
    terms = tuple(
        replace(term, forest=replace(term.forest, leaf_df=0.0)) if term.forest else term
        for term in layout.terms
        if term.submodel != get_variance_submodel(OUTCOME)
    )
    responses = layout.responses | {OUTCOME: replace(layout.family, noise_floor=noise_floor)}
    layout = replace(layout, terms=terms, responses=responses)
    return replace(prepared_model, specification=replace(posterior.specification, layout=layout))
