"""Construction of a `ParameterLayout` from strata, families and components."""

from dataclasses import dataclass, replace
from typing import Any

from pstrat.designs.moments import DOSE, OUTCOME
from pstrat.designs.strata import EVENT_PREDICTORS, EVENTS, Strata
from pstrat.model import bart_terms
from pstrat.model.bart_terms import BARTTermBuilder, TermTemplate, list_shared_terms
from pstrat.model.columns import ComponentFeatures
from pstrat.model.components import BART, GLM, PRIOR_ARGUMENTS, Component
from pstrat.model.families import LOG_ODDS, Family
from pstrat.model.glm_terms import GLMTermBuilder, select_prior
from pstrat.model.layout import ParameterLayout
from pstrat.model.terms import (
    MISSINGNESS,
    STRATA,
    Coefficient,
    Term,
    get_shape_submodel,
    get_variance_submodel,
)


@dataclass(frozen=True, eq=False)
class TermBuilder:
    """Builds the terms of a BART or GLM component from the features that it may use."""

    component: Component
    features: ComponentFeatures
    n_rows: int

    @property
    def has_forests(self) -> bool:
        return isinstance(self.component, BART) and bool(self.features.indices)

    def build_terms(
        self,
        submodel: str,
        family: Family,
        separate: list[TermTemplate],
        shared: list[TermTemplate],
    ) -> list[Term]:
        """Build a term for each template in `separate`, or in `shared` for a shared BART."""
        component = self.component
        if isinstance(component, BART):
            bart = BARTTermBuilder(component, self.features, self.n_rows)
            return [
                bart.build_term(submodel, template, family)
                for template in (shared if component.shared else separate)
            ]
        if (
            submodel == MISSINGNESS
        ):  # The user's priors apply to the outcome, not to its missingness.
            default_priors: dict[str, Any] = dict.fromkeys(PRIOR_ARGUMENTS)
            component = replace(component, **default_priors)
        glm = GLMTermBuilder(component, self.features)
        glm.check_priors(submodel, tuple(template.name for template in separate), family)
        terms = [
            glm.build_term(submodel, template.name, template.predictors, family)
            for template in separate
        ]
        # Only the strata's means have a part in common, which `shared` then separates from them.
        return terms if shared is separate else glm.share_small_levels(terms, self.n_rows)

    def build_shape_terms(self, submodel: str, family: Family, strata: Strata) -> list[Term]:
        """Build a log shape for each mean or, in the "mean" family, a log sigma for each cell."""
        if family.shape is None:
            return []
        labels = strata.labels
        if not family.is_mixture:
            labels = tuple(cell.label for cell in strata.cells if strata.get_cell_labels(cell))
        terms, unit, default_prior = [], family.shape_unit, family.build_shape_prior()
        for label in labels:
            user_prior = select_prior(getattr(self.component, "dispersion", None), label)
            prior = (
                user_prior.apply_standardisation(unit=unit).apply_log()
                if user_prior
                else default_prior
            )
            terms.append(
                Term(
                    label,
                    get_shape_submodel(submodel),
                    (label,),
                    (Coefficient(label, prior, 0, unit),),
                )
            )
        if isinstance(self.component, BART) and not family.is_mixture and submodel == OUTCOME:
            builder = BARTTermBuilder(self.component, self.features, self.n_rows)
            terms += builder.build_variance_terms(get_variance_submodel(submodel))
        return terms


def _list_separate_terms(labels: tuple[str, ...], role: bart_terms.TermRole) -> list[TermTemplate]:
    """Return one template for each predictor in `labels`."""
    return [TermTemplate(label, role, (label,)) for label in labels]


def _build_event_terms(builder: TermBuilder, strata: Strata) -> list[Term]:
    """Build the event's log odds under control, and their shift, whose sign is the direction."""
    noncompliers = tuple(name for name in strata.names if name not in EVENTS)
    templates = [
        *_list_separate_terms(noncompliers, bart_terms.STRATUM),
        TermTemplate("event", bart_terms.STRATUM, EVENT_PREDICTORS),
        TermTemplate("event_shift", bart_terms.EVENT_SHIFT, EVENT_PREDICTORS[1:]),
    ]
    return builder.build_terms(STRATA, LOG_ODDS, templates, [*templates])


def build_stratified_layout(
    strata: Strata,
    reference: int,
    responses: dict[str, Family],
    strata_builder: TermBuilder,
    response_builder: TermBuilder,
) -> ParameterLayout:
    """Build the layout of a model with strata. Deviations are from the stratum `reference`."""
    if strata.has_varying_direction:
        terms = _build_event_terms(strata_builder, strata)
    else:
        log_odds = _list_separate_terms(strata.names[1:], bart_terms.STRATUM)
        terms = strata_builder.build_terms(STRATA, LOG_ODDS, log_odds, log_odds)
    for submodel, family in responses.items():
        separate = _list_separate_terms(strata.labels, bart_terms.BASELINE)
        terms += response_builder.build_terms(
            submodel, family, separate, list_shared_terms(strata, reference)
        )
        terms += response_builder.build_shape_terms(submodel, family, strata)
    return ParameterLayout(strata, responses, tuple(terms))


def build_dose_layout(
    strata: Strata,
    responses: dict[str, Family],
    dose_builder: TermBuilder,
    outcome_builder: TermBuilder,
) -> ParameterLayout:
    """Build the layout of a model with a continuous dose."""
    control_label, treated_label = strata.labels
    dose_templates = [
        TermTemplate("baseline", bart_terms.BASELINE, (control_label, treated_label)),
        TermTemplate("shift", bart_terms.EFFECT, (treated_label,)),
    ]
    roles = (
        ("baseline", bart_terms.BASELINE),
        ("effect", bart_terms.EFFECT),
        ("selection", bart_terms.DEVIATION),
    )
    outcome_templates = [TermTemplate(name, role, (name,)) for name, role in roles]
    terms = []
    for submodel, builder, templates in (
        (DOSE, dose_builder, dose_templates),
        (OUTCOME, outcome_builder, outcome_templates),
    ):
        terms += builder.build_terms(submodel, responses[submodel], templates, templates)
        terms += builder.build_shape_terms(submodel, responses[submodel], strata)
    if isinstance(outcome_builder.component, GLM) or isinstance(dose_builder.component, GLM):
        terms = [_convert_to_slope_units(term, responses[DOSE].unit) for term in terms]
    return ParameterLayout(
        strata, responses, tuple(terms), is_dose_centred=isinstance(outcome_builder.component, BART)
    )


def _convert_to_slope_units(term: Term, dose_unit: float) -> Term:
    """Remove the origin from a difference term, and express the outcome's per unit of dose."""
    if term.name not in ("shift", "effect", "selection"):
        return term
    divisor = dose_unit if term.submodel == OUTCOME else 1.0
    coefficients = tuple(replace(c, unit=c.unit / divisor, shift=0.0) for c in term.coefficients)
    return replace(term, coefficients=coefficients)


def build_regression_layout(family: Family, builder: TermBuilder) -> ParameterLayout:
    """Build the layout of one response with one mean, and neither arms nor strata."""
    strata = Strata.from_single_stratum("mean")
    templates = [TermTemplate("mean", bart_terms.BASELINE, strata.labels)]
    terms = builder.build_terms(OUTCOME, family, templates, templates)
    shapes = [
        term for term in builder.build_shape_terms(OUTCOME, family, strata) if term.forest is None
    ]
    return ParameterLayout(strata, {OUTCOME: family}, (*terms, *shapes))
