"""`ModelSpecification`: a study with its design, features and parameter layout."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pstrat.data.censoring import CensoringModel, compute_observed_outcomes
from pstrat.data.follow_up import choose_horizon
from pstrat.data.study import Study
from pstrat.designs.base import StudyDesign
from pstrat.designs.moments import DOSE, OUTCOME
from pstrat.model import assembly
from pstrat.model.arithmetic import NUMPY
from pstrat.model.columns import ComponentFeatures, GroupingFactorRef
from pstrat.model.components import BART, GLM, Component
from pstrat.model.families import LOG_ODDS, Family, Mean, select_family
from pstrat.model.families.base import round_to_grid
from pstrat.model.features import Feature, fit_feature
from pstrat.model.inputs import InputSelection, ModelInputs
from pstrat.model.layout import ParameterLayout
from pstrat.model.likelihood import RowData
from pstrat.model.priors import Prior
from pstrat.model.terms import MISSINGNESS
from pstrat.model.variables import Variable, build_variables

PROPENSITY = "instrument propensity"


@dataclass(frozen=True, eq=False)
class ModelSpecification:
    """Everything that defines a model's posterior. Constructing it samples nothing.

    Attributes
    ----------
    components : tuple of BART or GLM
        The component of the strata or the dose, and then that of the outcome.
    features : tuple of Feature
        The standardised columns of `inputs` that the terms use.
    n_propensity_features : int
        The number of further features: the log odds of each arm against the first.
    effect_prior : Prior or None
        The prior of the reported primary effect, in its units. The sampler does not use it.
    """

    study: Study
    design: StudyDesign
    components: tuple[Component, Component]
    inputs: ModelInputs
    features: tuple[Feature, ...]
    n_propensity_features: int
    layout: ParameterLayout
    effect_prior: Prior | None = None

    @property
    def uncorrected_reason(self) -> str | None:
        """The user's assumption that a one-step correction would override, or None."""
        if not self.design.has_default_assumptions:
            return "its strata are not identified by the design"
        if self.layout.family.is_parametric:
            return f"it has the {self.layout.family.name} family"
        if any(component.has_custom_priors for component in self.components):
            return "it has priors of your own"
        return None

    @cached_property
    def variables(self) -> list[Variable]:
        return build_variables(
            self.layout, [factor.grouping.labels for factor in self.inputs.grouping_factors]
        )

    @cached_property
    def censoring_model(self) -> CensoringModel:
        return CensoringModel(self.inputs.add_component_covariates(self.study))

    @cached_property
    def uncensored_outcome(self) -> np.ndarray:
        """The outcome; for censored times, pseudo-values of the time up to the horizon."""
        horizon = self.layout.family.horizon
        if horizon is None:
            return self.study.outcome
        return self.censoring_model.compute_restricted_outcomes(horizon)

    @property
    def modelled_outcome(self) -> np.ndarray:
        """The outcome in the likelihood. Only the "mean" family needs pseudo-values."""
        return self.study.outcome if self.layout.family.is_mixture else self.uncensored_outcome

    @cached_property
    def rows(self) -> RowData:
        """The study's rows, standardised for the likelihood."""
        study, layout, y = self.study, self.layout, self.modelled_outcome
        is_observed = ~np.isnan(y)
        filled_outcome = np.where(is_observed, y, np.nanmax(y))
        dose_family = layout.responses.get(DOSE)
        return RowData(
            arm=study.arm,
            uptake=0 if dose_family else study.uptake,
            outcome=round_to_grid(layout.family.standardise_values(filled_outcome, NUMPY)),
            is_observed=True if is_observed.all() else is_observed,
            is_uncensored=study.event == 1
            if study.event is not None and layout.family.is_mixture
            else True,
            dose=round_to_grid(dose_family.standardise_values(study.treatment, NUMPY))
            if dose_family
            else 0.0,
        )

    @cached_property
    def cell_indices(self) -> np.ndarray:
        """Each row's index in `layout.strata.cells`."""
        cells, rows = self.layout.strata.cells, self.rows
        index_table = np.full((self.study.n_arms, max(cell.uptake for cell in cells) + 1), -1)
        index_table[tuple(np.transpose(cells))] = range(len(cells))
        return index_table[rows.arm, rows.uptake]


def build_specification(
    study: Study,
    design: StudyDesign,
    components: tuple[Component, Component],
    *,
    family: str | None,
    link: str | None,
    horizon: float | None,
    models_missingness: bool,
    categories_as_groupings: bool | None = None,
) -> ModelSpecification:
    """Build the features, the response families and the terms of each submodel."""
    inputs, strata = ModelInputs(study, components, categories_as_groupings), design.strata
    features: list[Feature] = []
    features_by_key: dict[tuple[InputSelection, bool], ComponentFeatures] = {}
    keys = [(r, isinstance(c, BART)) for r, c in zip(inputs.selections, components, strict=True)]
    for key in dict.fromkeys(keys):
        features_by_key[key] = _add_features(features, inputs, *key)
    is_propensity_estimated = study.assignment_probability is None
    # A propensity score that is estimated from one covariate is redundant with that covariate.
    uses_propensity = [
        inputs.assignment_column is not None
        or (for_trees and is_propensity_estimated and len(selection.column_indices) > 1)
        for selection, for_trees in keys
    ]
    n_propensity_features = (study.n_arms - 1) * any(uses_propensity)
    builders = []
    for component, key, needs_propensity in zip(components, keys, uses_propensity, strict=True):
        component_features = _add_propensity_features(
            features_by_key[key], len(features) + 1, n_propensity_features * needs_propensity
        )
        builders.append(
            assembly.TermBuilder(
                component, _add_site_factors(component_features, inputs, component), study.n_obs
            )
        )

    responses: dict[str, Family] = {MISSINGNESS: LOG_ODDS} if models_missingness else {}
    responses[OUTCOME] = _select_outcome_family(
        study, family, link, horizon, DOSE in design.responses
    )
    outcome_family = responses[OUTCOME]
    if isinstance(outcome_family, Mean) and builders[1].has_forests and study.event is None:
        responses[OUTCOME] = outcome_family.fit_noise_floor(study.outcome[~np.isnan(study.outcome)])
    if DOSE in design.responses:
        if models_missingness:
            raise ValueError(
                "A dose has no strata, so missingness='latent_ignorable' cannot apply."
            )
        dose_family = Mean.from_values(study.treatment, "identity")
        responses = {
            DOSE: dose_family.fit_noise_floor(study.treatment)
            if builders[0].has_forests
            else dose_family
        } | responses
        layout = assembly.build_dose_layout(strata, responses, *builders)
    else:
        reference = design.primary_contrast.comparisons[0].stratum
        layout = assembly.build_stratified_layout(strata, reference, responses, *builders)
    specification = ModelSpecification(
        study, design, components, inputs, (*features,), n_propensity_features, layout
    )
    _require_outcomes(specification)
    return specification


def _select_outcome_family(
    study: Study, name: str | None, link: str | None, horizon: float | None, has_dose: bool
) -> Family:
    if has_dose and name not in (None, "mean"):
        raise ValueError(
            f"With a dose only the outcome's mean is identified, so family={name!r} cannot "
            "apply. Leave family out."
        )
    horizon, values = choose_horizon(study, horizon), study.outcome
    if horizon is not None and name in (None, "mean"):
        values = compute_observed_outcomes(study, horizon)
    elif study.roles["cause"] is not None:
        raise ValueError(
            f"family={name!r} describes one kind of event, so it cannot take "
            f"cause={study.roles['cause']}. Leave family out."
        )
    return select_family(
        "mean" if has_dose else name, link, values, study.roles["outcome"], horizon
    )


def _require_outcomes(specification: ModelSpecification) -> None:
    """Raise ValueError if a cell with over 1% of the rows has no observed outcome."""
    study, strata = specification.study, specification.layout.strata
    for k, cell in enumerate(strata.cells if study.missing.any() else ()):
        is_in_cell = specification.cell_indices == k
        if is_in_cell.mean() > 0.01 and study.missing[is_in_cell].all():
            raise ValueError(
                f"The outcome {study.roles['outcome']!r} is missing in all "
                f"{is_in_cell.sum():,} rows with "
                f"{study.arm_role} {cell.arm} and {study.uptake_role} {cell.uptake}, so the data "
                "cannot identify the effect. It must be recorded for some of them. If it does not "
                "exist there, as after death, pass that event as intermediate=."
            )


def _add_features(
    features: list[Feature], inputs: ModelInputs, selection: InputSelection, for_trees: bool
) -> ComponentFeatures:
    """Append one component's features to `features`, and return their description."""
    first_index, raw = len(features) + 1, inputs.patterns.raw
    new_features = [
        fit_feature(raw, j, inputs.pattern_counts, for_trees=for_trees)
        for j in selection.column_indices
    ]
    features += new_features
    names, sources = inputs.names, inputs.column_sources
    cluster_indices = [
        k for k, factor in enumerate(inputs.grouping_factors) if factor.role == "cluster"
    ]
    return ComponentFeatures(
        indices=tuple(range(first_index, first_index + len(new_features))),
        names=tuple(names[j] for j in selection.column_indices),
        sources=tuple(sources[j] for j in selection.column_indices),
        units=tuple(feature.unit for feature in new_features),
        confounder_indices=tuple(map(selection.column_indices.index, selection.arm_share_indices)),
        n_nonbinary=sum(len(feature.cuts) > 1 for feature in new_features),
        groupings=tuple(
            _reference_factor(inputs, k) for k in (*selection.factor_indices, *cluster_indices)
        ),
    )


def _reference_factor(inputs: ModelInputs, factor_index: int) -> GroupingFactorRef:
    factor = inputs.grouping_factors[factor_index]
    return GroupingFactorRef(
        factor.grouping.name, factor_index, len(factor.grouping), factor.role == "cluster"
    )


def _add_propensity_features(
    features: ComponentFeatures, first_index: int, count: int
) -> ComponentFeatures:
    """Append `count` propensity features, whose indices start at `first_index`.

    Shrinkage of many weak confounders biases the effect, unless the baseline can depend on the
    propensity score.
    """
    names = (PROPENSITY,) if count == 1 else tuple(f"{PROPENSITY} {k + 1}" for k in range(count))
    new_indices = range(len(features.names), len(features.names) + count)
    return replace(
        features,
        indices=(*features.indices, *range(first_index, first_index + count)),
        names=features.names + names,
        sources=features.sources + names,
        units=features.units + (1.0,) * count,
        confounder_indices=(*features.confounder_indices, *new_indices),
    )


def _add_site_factors(
    features: ComponentFeatures, inputs: ModelInputs, component: Component
) -> ComponentFeatures:
    if not isinstance(component, GLM):
        return features
    site_indices = {
        factor.grouping.name: j
        for j, factor in enumerate(inputs.grouping_factors)
        if factor.role == "site"
    }
    sites = dict.fromkeys(site for site, _ in component.random_terms)
    return replace(
        features, sites=tuple(_reference_factor(inputs, site_indices[site]) for site in sites)
    )
