"""A model in words: its equations, its priors and its assumptions."""

from collections.abc import Sequence
from itertools import groupby

from pstrat.designs.base import get_quoted_columns
from pstrat.designs.capabilities import Capability
from pstrat.designs.moments import DOSE, OUTCOME
from pstrat.model.layout import ParameterLayout
from pstrat.model.specification import ModelSpecification
from pstrat.model.terms import (
    MISSINGNESS,
    STRATA,
    Coefficient,
    Term,
    get_shape_submodel,
    get_variance_submodel,
)
from pstrat.report.effect_prior import describe_effect_prior

_UNITS_NOTE = (
    "Default priors are for standardised covariates and outcomes; yours are in their units."
)


def format_equations(specification: ModelSpecification) -> str:
    study, layout, inputs = specification.study, specification.layout, specification.inputs
    role_names = ("instrument", "treatment", "intermediate", "outcome")
    roles = ", ".join(f"{role} {study.roles[role]!r}" for role in role_names if study.roles[role])
    sites = {
        name
        for factor in inputs.grouping_factors
        if factor.role == "site"
        for name in factor.sources
    }
    covariates = [
        name for name in inputs.sources if name not in sites or name in inputs.column_sources
    ]
    lines = [
        f"Principal stratification of {study.n_obs:,} rows: {roles}",
        "Strata: " + ("; " if len(layout.strata.arms) > 2 else ", ").join(layout.strata.names),
    ]
    if specification.design.supports(Capability.FULL_COMPLIANCE):
        treatment, _, outcome = get_quoted_columns(study)
        lines = [
            f"Randomised trial of {study.n_obs:,} rows: treatment {treatment}, outcome {outcome}"
        ]
    lines.append(f"Covariates: {', '.join(covariates) or 'none'}")
    factor_names = [factor.grouping.name for factor in inputs.grouping_factors]
    for submodel, heading in _format_headings(layout).items():
        if terms := [layout.terms[index] for index in layout.get_term_indices(submodel)]:
            lines += ["", f"{submodel.capitalize()} ({terms[0].component}): {heading}"]
            lines += _format_submodel(layout, submodel, terms, factor_names)
    return "\n".join([*lines, "", _UNITS_NOTE])


def _format_headings(layout: ParameterLayout) -> dict[str, str]:
    """Return the distribution of each submodel."""
    family = layout.family
    sigma = "sigma_zw" + (
        " exp(spread(x))" if layout.get_term_indices(get_variance_submodel(OUTCOME)) else ""
    )
    if floor := getattr(family, "noise_floor", 0):
        sigma = f"hypot({floor * family.unit:.3g}, {sigma})"
    outcome = f"y | s, z, x ~ {family.name}, with the {family.link} link"
    if DOSE in layout.responses:
        dose = "(w - dose_0)" if layout.is_dose_centred else "w"
        mean = f"baseline + effect {dose} + selection (w - dose_z)"
        outcome = f"y | z, w, x ~ Normal({mean}, {sigma})"
    elif not family.is_mixture:
        outcome = f"y | z, w, x ~ Normal(sum_s P(s | z, w, x) mean_s(x), {sigma})"
    if family.horizon is not None and not family.is_mixture:
        outcome += f", for pseudo-values y of the time up to {family.horizon:.4g}"
    strata = f"P(s | x) = softmax of the log odds against {layout.strata.names[0]}"
    if layout.strata.has_varying_direction:
        strata = "P(always | x) = the lesser P(event | z, x), each with the logit link"
        if layout.strata.has_joint_uptake:
            strata += ", among compliers; the other strata have log odds against all compliers"
    return {
        STRATA: strata,
        DOSE: "w | z, x ~ Normal(dose_z(x), sigma_z)",
        MISSINGNESS: "P(y recorded | s, z, x), with the logit link",
        OUTCOME: outcome,
    }


def _format_submodel(
    layout: ParameterLayout, submodel: str, terms: list[Term], factor_names: list[str]
) -> list[str]:
    lines = []
    for predictor in dict.fromkeys(name for term in terms for name in term.predictors):
        summands = [f"{term.name}(x)" for term in terms if predictor in term.predictors]
        if summands != [f"{predictor}(x)"]:
            lines.append(f"  {predictor} = {' + '.join(summands)}")
    for term in (
        *terms,
        *(
            layout.terms[index]
            for index in layout.get_term_indices(get_variance_submodel(submodel))
        ),
    ):
        lines += _format_term(term, factor_names)
    shapes = [
        c
        for index in layout.get_term_indices(get_shape_submodel(submodel))
        for c in layout.terms[index].coefficients
    ]
    return lines + [
        f"  {layout.responses[submodel].shape} of {line}" for line in _format_priors(shapes)
    ]


def _format_term(term: Term, factor_names: list[str]) -> list[str]:
    lines = _format_priors(term.coefficients)
    for effects in term.level_effects:
        kind, name = (
            "slopes" if effects.feature_index else "intercepts",
            factor_names[effects.factor_index],
        )
        lines.append(f"{effects.n_levels} {name} {kind} ~ Normal(0, sd), sd ~ {effects.sd_prior}")
    if (forest := term.forest) is not None:
        scale = (
            f"scale ~ {forest.scale_prior}" if forest.scale_prior else f"scale {forest.scale:.3g}"
        )
        engine = "" if forest.engine == "numba" else ", by pymc-bart"
        if forest.n_trees:
            leaves = f" with StudentT({forest.leaf_df:g}) leaves" if forest.leaf_df else ""
            lines.append(f"{forest.n_trees} trees{leaves}, {scale}{engine}")
        if forest.slope_scale:
            slope_scale = (
                f"{forest.slope_scale_ratio:g} scale"
                if forest.slope_scale_ratio
                else f"{forest.slope_scale:.3g}"
            )
            slab = "StudentT(4" if forest.n_trees else "Normal(0"
            lines.append(f"slopes ~ zero, or {slab}, {slope_scale})")
        if forest.n_ridges:
            kinds = "hinge or sigmoid" if forest.sigmoid_probability > 0 else "hinge"
            lines.append(f"up to {forest.n_ridges} {kinds} basis functions")
    return [f"  {term.name}(x):", *(f"    {line}" for line in lines)]


def _format_priors(coefficients: Sequence[Coefficient]) -> list[str]:
    lines = []
    for prior, run in groupby(coefficients, lambda coefficient: coefficient.prior.label):
        labels = [coefficient.label for coefficient in run]
        names = ", ".join(labels) if len(labels) <= 4 else f"{labels[0]} and {len(labels) - 1} more"
        lines.append(f"{names} ~ {prior}")
    return lines


def list_assumptions(specification: ModelSpecification) -> list[str]:
    """State what must hold for the effects to be causal."""
    study, layout, covariates = (
        specification.study,
        specification.layout,
        specification.inputs.sources,
    )
    condition = ", given the covariates" if covariates else ""
    assumptions = [
        f"Randomness: {study.roles[study.arm_role]!r} is as good as random{condition}, and every "
        "arm is possible for everyone.",
        *specification.design.describe_assumptions(study),
    ]
    if study.event is not None:
        assumptions.append("Censoring is independent of the event time, given what is observed.")
    if study.missing.any() or study.table[list(covariates)].isna().any(axis=None):
        stratum = " and the stratum" if MISSINGNESS in layout.responses else ""
        names = " and ".join(map(repr, study.roles["auxiliary"]))
        suffix = f", including {names}" if names else stratum
        assumptions.append(f"Values are missing at random, given the observed data{suffix}.")
    if layout.family.is_parametric:
        assumptions.append(f"Within each stratum the outcome is {layout.family.name}.")
    return [*assumptions, *describe_effect_prior(specification)]
