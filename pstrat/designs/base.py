"""`StudyDesign`: the interface through which all other code learns about a design."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from pstrat.data.events import describe_restricted_mean
from pstrat.data.frames import format_values
from pstrat.data.study import Study
from pstrat.designs.capabilities import Assumption, Capability, UnsupportedEstimandError
from pstrat.designs.contrasts import (
    Contrast,
    StratumNames,
    build_stratum_contrast,
    build_union_contrast,
)
from pstrat.designs.identification import is_moment_identified
from pstrat.designs.moments import OUTCOME, ContrastMoments, Moment, MomentTerm
from pstrat.designs.strata import UPTAKE, Strata

IGNORABILITY_NOTE = (
    "The point estimate assumes principal ignorability: among people with the same covariates, "
    "arm and event or uptake, the outcome does not depend on what that would have been in the "
    "other arm. Randomisation does not ensure it."
)


class ConditionalModel(Protocol):
    """A model evaluated at some covariate values, as arrays or tensors."""

    @property
    def stratum_probabilities(self) -> Sequence[Any]: ...

    @property
    def dose_effect(self) -> Any: ...

    def compute_response_mean(self, response: str, stratum: int, arm: int) -> Any: ...

    def get_response_unit(self, response: str) -> float: ...


class ConditionalContrast(NamedTuple):
    """A contrast at some covariate values. The two means are on the standardised scale.

    The effect is the average of `treated_mean - control_mean`, weighted by `first_stage`: the
    probability of the contrast's strata, or the instrument's effect on a dose.
    """

    first_stage: Any
    treated_mean: Any
    control_mean: Any

    @property
    def effect(self) -> Any:
        return self.treated_mean - self.control_mean


@dataclass(frozen=True)
class StudyDesign:
    """The strata of a study and its effects. The defaults suit an instrument and its uptake.

    Attributes
    ----------
    contrasts : tuple of Contrast
        The effects that the summary reports, the primary one first.
    has_default_assumptions : bool
        Whether the design's identifying assumptions are all made. If not, the effects depend on
        the model's distributional form or on the prior.
    """

    #: The design's name in a saved fit.
    schema_name: ClassVar[str]
    #: The responses whose means are modelled.
    responses: ClassVar[tuple[str, ...]] = (OUTCOME,)
    #: Whether a stratum's effect contrasts its uptakes, and not the arms in their order.
    contrasts_by_uptake: ClassVar[bool] = True
    #: Display names: of an effect's denominator, in a summary and in `Fit.importance`.
    first_stage_label: ClassVar[str] = "complier share"
    first_stage_column: ClassVar[str] = "complier_probability"
    profile_heading: ClassVar[str] = "Who complies"
    profile_notes: ClassVar[tuple[str, ...]] = ()
    ignorability_note: ClassVar[str] = IGNORABILITY_NOTE

    strata: Strata
    contrasts: tuple[Contrast, ...]
    has_default_assumptions: bool = True

    # Capabilities and assumptions

    @property
    def capabilities(self) -> frozenset[Capability]:
        raise NotImplementedError

    def supports(self, capability: Capability) -> bool:
        return capability in self.capabilities

    def require_capability(self, capability: Capability, analysis_name: str) -> None:
        if not self.supports(capability):
            raise UnsupportedEstimandError(f"{analysis_name} needs {capability.value}")

    @property
    def strata_without_exclusion(self) -> list[str]:
        rows = zip(self.strata.names, self.strata.uptake, self.strata.mean_labels, strict=True)
        return [name for name, uptake, labels in rows if len(set(labels)) > len(set(uptake))]

    @property
    def assumptions(self) -> frozenset[Assumption]:
        is_ignorable = self.strata.is_ignorable
        holds = {
            Assumption.PRINCIPAL_IGNORABILITY: is_ignorable,
            Assumption.MONOTONICITY: not {(0, 1), (1, 0)} <= set(self.strata.uptake),
            Assumption.EXCLUSION: self.supports(Capability.INSTRUMENT)
            and not (is_ignorable or self.strata_without_exclusion),
        }
        return frozenset(assumption for assumption, is_made in holds.items() if is_made)

    # Contrasts and their moments

    @property
    def primary_contrast(self) -> Contrast:
        return self.contrasts[0]

    def get_contrast(self, name: StratumNames) -> Contrast:
        """Return the effect of that name, or of a stratum, or of a union of listed strata.

        By default it is the primary effect.
        """
        if name is None:
            return self.primary_contrast
        contrasts = {contrast.name: contrast for contrast in self.contrasts}
        names: list[Any] = (
            list(name) if isinstance(name, list | tuple | set | frozenset) else [name]
        )
        choices = [*contrasts, *self.strata.names] if len(names) == 1 else self.strata.names
        if not names or not all(isinstance(item, str) and item in choices for item in names):
            raise ValueError(
                f"stratum must be one of {list(dict.fromkeys([*contrasts, *self.strata.names]))}, "
                f"or a list of strata for their union; got {name!r}."
            )
        if len(set(names)) == 1 and names[0] in contrasts:
            return contrasts[names[0]]
        members = sorted(set(map(self.strata.get_index, names)))
        for stratum in members:
            contrast = build_stratum_contrast(
                self.strata, stratum, by_uptake=self.contrasts_by_uptake
            )
            if not contrast.has_outcomes(self.strata):
                raise UnsupportedEstimandError(
                    f"The stratum {contrast.name!r} has no effect: its outcome does not exist in "
                    f"at least one arm. Use stratum={self.primary_contrast.name!r}."
                )
        if len(members) == 1:
            return contrast
        return build_union_contrast(self.strata, members, by_uptake=self.contrasts_by_uptake)

    def build_share_moment(self, stratum: int) -> Moment:
        return Moment.from_terms(self.strata, [MomentTerm(stratum, 0)])

    def build_contrast_moments(self, contrast: Contrast) -> ContrastMoments:
        treated = [MomentTerm(c.stratum, c.treated_arm) for c in contrast.comparisons]
        control = [MomentTerm(c.stratum, c.control_arm) for c in contrast.comparisons]
        return ContrastMoments(
            Moment.from_terms(self.strata, treated),
            Moment.from_terms(self.strata, treated, OUTCOME),
            Moment.from_terms(self.strata, control, OUTCOME),
        )

    def is_identified(self, contrast: Contrast) -> bool:
        """Return whether the cells determine the contrast, given complete outcomes."""
        moments = self.build_contrast_moments(contrast)
        return all(is_moment_identified(self.strata, moment) for moment in moments)

    @property
    def unidentified_shares(self) -> list[str]:
        """The strata whose shares are left out of the tables, because the data do not fix them."""
        return []

    @property
    def first_stage_contrasts(self) -> dict[str, Contrast]:
        """The contrasts whose first stage can be measured, by a suffix for their labels."""
        return {"": self.primary_contrast} if self.supports(Capability.INSTRUMENT) else {}

    def list_subpopulations(self) -> dict[str, Moment]:
        """Return the probability of each group of people that `Fit.profile` describes."""
        return {
            name: self.build_share_moment(stratum)
            for stratum, name in enumerate(self.strata.names)
            if name not in self.unidentified_shares
        }

    def evaluate_contrast(self, model: ConditionalModel, contrast: Contrast) -> ConditionalContrast:
        """Evaluate a contrast at the covariate values that `model` holds."""
        shares = [
            model.stratum_probabilities[comparison.stratum] for comparison in contrast.comparisons
        ]
        means = [
            [model.compute_response_mean(OUTCOME, stratum, arm) for arm in arms]
            for stratum, *arms in contrast.comparisons
        ]
        if len(shares) == 1:
            return ConditionalContrast(shares[0], *means[0])
        total_share = sum(shares)
        pooled_means = (
            sum(share * mean for share, mean in zip(shares, arm_means, strict=True)) / total_share
            for arm_means in zip(*means, strict=True)
        )
        return ConditionalContrast(total_share, *pooled_means)

    def select_two_arms(self, study: Study, contrast: Contrast) -> Study:
        """Return the study with a binary assignment in which comparators estimate the contrast."""
        return study

    def is_treatment_effect(self, contrast: Contrast) -> bool:
        """Return whether the contrast's two arms differ in treatment, not only in instrument."""
        uptake = self.strata.uptake
        return all(
            uptake[stratum][treated_arm] != uptake[stratum][control_arm]
            for stratum, treated_arm, control_arm in contrast.comparisons
        )

    # Display names

    def get_effect_label(self, contrast: Contrast) -> str:
        """Return the label of the contrast's row in the summary."""
        if contrast.name == "complier":
            return "LATE"
        return f"effect in {quote_stratum_name(contrast.name)}"

    def get_estimand_name(self, contrast: Contrast, study: Study, horizon: float | None) -> str:
        label = self.get_effect_label(contrast)
        name = label[:1].upper() + label[1:]
        if horizon is None:
            return name
        return f"{name} on {describe_restricted_mean(horizon, study.roles['cause'])}"

    def get_member_label(self, contrast: Contrast) -> str:
        """Return a plural noun for the people in the contrast."""
        if contrast.name in UPTAKE:
            return contrast.name.replace("_", "-") + "s"
        if contrast.name in self.strata.names:
            return f"{contrast.name!r} stratum"
        if contrast.is_union:
            return f"{contrast.name!r} strata"
        return f"compliers for {contrast.name!r}"

    def get_cause_label(self, contrast: Contrast) -> str:
        return f"the {'treatment' if self.is_treatment_effect(contrast) else 'instrument'}"

    def get_arm_labels(self, contrast: Contrast) -> tuple[str, str]:
        """Return the column names of the contrast's treated and control means."""
        if self.is_treatment_effect(contrast):
            return "treated", "control"
        return "instrument_1", "instrument_0"

    def format_title(self, study: Study, horizon: float | None) -> str:
        name = self.get_estimand_name(self.primary_contrast, study, horizon)
        return f"{name} of {study.roles['treatment']!r} on {study.roles['outcome']!r}"

    def describe_estimand(self, study: Study) -> str:
        """Define the primary effect, completing "the average effect of ..."."""
        raise NotImplementedError

    def describe_assumptions(self, study: Study) -> list[str]:
        """State the identifying assumptions beyond random assignment."""
        return [*self._describe_outcome_restriction(study), *self._describe_monotonicity(study)]

    def _describe_outcome_restriction(self, study: Study) -> list[str]:
        arm, uptake, outcome = get_quoted_columns(study)
        if self.strata.is_ignorable:
            return [
                f"Principal ignorability: given the covariates, {arm} and {uptake}, the mean of "
                f"{outcome} does not depend on what {uptake} would have been in the other arm. "
                "The bounds do without it."
            ]
        if not self.supports(Capability.INSTRUMENT):
            return []
        exempt_strata = " and ".join(self.strata_without_exclusion)
        exception = f", except for {exempt_strata}" if exempt_strata else ""
        return [f"Exclusion: {arm} changes {outcome} only through {uptake}{exception}."]

    def _describe_monotonicity(self, study: Study) -> list[str]:
        if Assumption.MONOTONICITY not in self.assumptions:
            return []
        arm, uptake, _ = get_quoted_columns(study)
        direction = "raises" if (1, 0) in self.strata.uptake else "lowers"
        return [f"Monotonicity: {arm} {direction} {uptake} for nobody."]

    def list_relaxed_assumptions(self) -> list[str]:
        """Name the default assumptions that the design does not make."""
        exempt_strata = [] if self.strata.is_ignorable else self.strata_without_exclusion
        has_defiers = Assumption.MONOTONICITY not in self.assumptions
        return [f"no exclusion for {name}" for name in exempt_strata] + ["defiers"] * has_defiers

    def describe_unidentified_effects(self) -> str | None:
        if not self.has_default_assumptions:
            return (
                f"With {' and '.join(self.list_relaxed_assumptions())}, the effects are identified "
                "only by the model's shape or the prior. More data will not remove that dependence."
            )
        names = [contrast.name for contrast in self.contrasts if not self.is_identified(contrast)]
        if not names:
            return None
        return (
            f"The data do not identify the effect for {format_values(names)}: the prior decides "
            "it, and more data will not change that."
        )


def quote_stratum_name(name: str) -> str:
    """Quote a name of several words, for use within a row label."""
    return repr(name) if " " in name else name


def format_restriction(study: Study, horizon: float | None) -> str:
    """Return the parenthesis that follows a censored outcome's name in a title."""
    if horizon is None:
        return ""
    return f" ({describe_restricted_mean(horizon, study.roles['cause']).removeprefix('the ')})"


def get_quoted_columns(study: Study) -> tuple[str, str, str]:
    """Return the quoted column names of the assignment, the uptake and the outcome."""
    roles = study.roles
    return repr(roles[study.arm_role]), repr(roles[study.uptake_role]), repr(roles["outcome"])
