"""`ModelArguments`: the user's arguments, validated against the data and each other."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pstrat.data.arguments import require_choice
from pstrat.data.arm_order import order_arms
from pstrat.data.study import Study
from pstrat.data.validation import prepare_study
from pstrat.designs.intermediate import validate_monotonicity
from pstrat.designs.listed_strata import parse_listed_strata
from pstrat.designs.multi_arm_strata import format_uptake_value
from pstrat.designs.selection import select_design
from pstrat.designs.strata import Stratum
from pstrat.model.auxiliary import validate_auxiliary_model
from pstrat.model.components import BART, GLM, Component
from pstrat.model.effect_prior import convert_effect_prior, require_possible_effect
from pstrat.model.families import FAMILIES
from pstrat.model.inputs import list_extra_covariates
from pstrat.model.specification import ModelSpecification, build_specification

MISSINGNESS_MECHANISMS = ("at_random", "latent_ignorable")


@dataclass(frozen=True, eq=False)
class ModelArguments:
    """The validated arguments of a model, with the specification built from them.

    Attributes
    ----------
    arguments : dict
        The keywords of `from_data` that rebuild `specification` from its study's table.
    notes : tuple of str
        Messages for the user about the rows and the strata.
    """

    specification: ModelSpecification
    arguments: dict[str, Any]
    notes: tuple[str, ...]

    @classmethod
    def from_data(
        cls,
        data: Any,
        *,
        family: str | None = None,
        link: str | None = None,
        strata: Any = None,
        principal_ignorability: bool | None = None,
        monotonicity: str = "conditional",
        strata_model: Component,
        outcome_model: Component,
        horizon: float | None = None,
        missingness: str = "at_random",
        effect_prior: Any = None,
        wide: bool | None = None,
        **roles: Any,
    ) -> ModelArguments:
        """Validate the data and arguments, and build the specification.

        `roles` holds the keywords of data validation, such as the column names. Unless None, `wide`
        sets whether categorical covariates are grouping factors or indicator columns.
        """
        components = (strata_model, outcome_model)
        listed_strata = parse_listed_strata(strata)
        _validate_arguments(components, roles, missingness)
        validate_monotonicity(monotonicity, roles.get("intermediate"))
        effect_prior = convert_effect_prior(effect_prior)
        is_ignorable = _resolve_principal_ignorability(
            principal_ignorability, roles.get("intermediate"), family
        )
        custom_strata = [stratum for stratum in listed_strata or () if stratum.uptake]
        if custom_strata:
            roles["levels"] = dict(roles.get("levels") or {}) | _collect_stratum_levels(
                custom_strata, roles
            )
        is_monotone = not custom_strata and Stratum("defier") not in (listed_strata or ())
        study = prepare_study(
            data,
            **roles,
            extra=list_extra_covariates(components),
            monotone=is_monotone,
            categorical_treatment=bool(custom_strata),
        )
        if isinstance(study.roles["cluster"], list):
            raise ValueError(
                f"Model takes one cluster column; got cluster={study.roles['cluster']}. "
                "Only ps.tsls takes two."
            )
        if not custom_strata and not roles.get("trusted"):  # A validated table keeps its arm order.
            levels = roles.get("levels") or {}
            study = order_arms(study, [str(name) for name in levels if levels[name] is not float])
        design, notes = select_design(study, listed_strata, is_ignorable, monotonicity)
        specification = build_specification(
            study,
            design,
            components,
            family=family,
            link=link,
            horizon=horizon,
            models_missingness=missingness == "latent_ignorable" and bool(study.missing.any()),
            categories_as_groupings=wide,
        )
        specification = replace(specification, effect_prior=effect_prior)
        require_possible_effect(specification)
        validate_auxiliary_model(specification, missingness)
        arguments = {name: value for name, value in study.roles.items() if name != "extra"} | {
            "family": family,
            "link": link,
            "strata": listed_strata,
            "principal_ignorability": principal_ignorability,
            "monotonicity": monotonicity,
            "strata_model": strata_model,
            "outcome_model": outcome_model,
            "horizon": horizon,
            "missingness": missingness,
            "effect_prior": effect_prior,
            "wide": wide,
        }
        return cls(
            specification, arguments, (*study.notes, *notes, *_list_constant_outcome_notes(study))
        )

    def replace_arguments(self, **changes: Any) -> ModelArguments:
        """Rebuild the model on the same rows, with the arguments in `changes` replaced."""
        study = self.specification.study
        table = study.table.set_axis(study.index)
        return replace(
            self.from_data(table, **self.arguments | changes, trusted=True), notes=self.notes
        )


def _validate_arguments(
    components: tuple[Component, Component], roles: dict[str, Any], missingness: str
) -> None:
    for name, component in zip(("strata_model", "outcome_model"), components, strict=True):
        if not isinstance(component, BART | GLM):
            raise TypeError(f"{name} takes ps.BART() or ps.GLM(); got {component!r}.")
    if roles.get("instrument") is None and roles.get("intermediate") is None:
        raise TypeError(
            "Model needs an instrument column, or an intermediate event. If the treatment itself "
            f"was randomised, pass it as both: instrument={roles['treatment']!r}. If it was not, "
            "use ps.aipw."
        )
    for role in ("outcome", "treatment"):
        if roles[role] is None:
            raise TypeError(f"{role} takes the name of a column, not None.")
    require_choice("missingness", missingness, MISSINGNESS_MECHANISMS)
    if missingness != "at_random" and roles.get("instrument") and roles.get("intermediate"):
        raise ValueError(
            f"With both instrument= and intermediate=, missingness={missingness!r} is not "
            "supported. Use 'at_random', or code a missing outcome as the absence of the event."
        )
    if missingness != "at_random" and roles.get("missing") != "model":
        raise ValueError(f"missingness={missingness!r} needs missing='model'.")


def _resolve_principal_ignorability(
    requested: bool | None, intermediate: Any, family: str | None
) -> bool:
    """Return whether to assume principal ignorability; by default, only for an event."""
    if intermediate is None or requested is None:
        return bool(requested) or intermediate is not None
    is_parametric = (
        isinstance(family, str) and family in FAMILIES and FAMILIES[family].is_parametric
    )
    if not requested and not is_parametric:
        raise ValueError(
            "Without principal ignorability, only the outcome's shape could tell the strata apart. "
            "Name a family whose shape you trust, such as family='gaussian'; or use ps.bounds."
        )
    return bool(requested)


def _collect_stratum_levels(strata: list[Stratum], roles: dict[str, Any]) -> dict[str, list[str]]:
    """Return the instrument's and treatment's levels in the strata's order, unless 0 and 1."""
    uptakes = [stratum.uptake or {} for stratum in strata]
    arms = [arm for uptake in uptakes for arm in uptake]
    treatments = [uptake[arm] for arm in uptakes[0] for uptake in uptakes if arm in uptake]
    levels = {}
    for role, values in (("instrument", arms), ("treatment", treatments)):
        labels = list(dict.fromkeys(map(format_uptake_value, values)))
        if isinstance(roles[role], str) and not set(labels) <= {"0", "1"}:
            levels[roles[role]] = labels
    return levels


def _list_constant_outcome_notes(study: Study) -> list[str]:
    """Return a note if the outcome is constant in the rows without the intermediate event."""
    if study.intermediate is None or study.truncated:
        return []
    non_event_outcomes = study.outcome[(study.intermediate == 0) & ~study.missing]
    if len(non_event_outcomes) < 10 or np.ptp(non_event_outcomes):
        return []
    return [
        f"{study.roles['outcome']!r} is {non_event_outcomes[0]:g} wherever "
        f"{study.roles['intermediate']!r} is 0. "
        "If that stands for an outcome that does not exist, set it to NaN there: only the effect "
        "in 'always' then has a meaning."
    ]
