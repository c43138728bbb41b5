"""Effects as contrasts of strata between arms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.designs.strata import Strata

#: The argument `stratum`: one name, the strata of a union, or None for the primary effect.
type StratumNames = str | Sequence[str] | None


class Comparison(NamedTuple):
    """One stratum in two arms."""

    stratum: int
    treated_arm: int
    control_arm: int


@dataclass(frozen=True)
class Contrast:
    """The average difference between two arms' mean outcomes, among some strata.

        effect = sum_k E[p_k(X) {m_k,treated(X) - m_k,control(X)}] / sum_k E[p_k(X)]

    Attributes
    ----------
    name : str
        The value of `stratum=` that selects it.
    comparisons : tuple of Comparison
        The summands k.
    arm_pair_count : int
        The number of pairs of arms that the comparisons span. It divides the strata's share.
    is_union : bool
        Whether it pools strata that the user listed in `stratum=`.
    """

    name: str
    comparisons: tuple[Comparison, ...]
    arm_pair_count: int = 1
    is_union: bool = False

    def has_outcomes(self, strata: Strata) -> bool:
        """Return whether the outcome exists in both arms."""
        return all(
            strata.mean_labels[stratum][arm] for stratum, *arms in self.comparisons for arm in arms
        )

    def require_no_union(self, analysis_name: str) -> None:
        if self.is_union:
            raise UnsupportedEstimandError(
                f"{analysis_name} is for one stratum; got the union {self.name!r}. Pass one name "
                "as stratum=."
            )

    def is_zero_by_exclusion(self, strata: Strata) -> bool:
        return all(
            strata.mean_labels[stratum][treated_arm] == strata.mean_labels[stratum][control_arm]
            for stratum, treated_arm, control_arm in self.comparisons
        )


def build_stratum_contrast(strata: Strata, stratum: int, *, by_uptake: bool) -> Contrast:
    """Contrast a stratum's last arm with its first, or its highest uptake with its lowest."""
    uptake, control_arm, treated_arm = strata.uptake[stratum], 0, strata.arms[-1]
    if by_uptake and len(set(uptake)) > 1:
        treated_arm = uptake.index(max(uptake))
        control_arm = max(arm for arm in strata.arms if uptake[arm] == min(uptake))
    return Contrast(strata.names[stratum], (Comparison(stratum, treated_arm, control_arm),))


def build_union_contrast(strata: Strata, members: Sequence[int], *, by_uptake: bool) -> Contrast:
    """Pool the effects of the strata with indices `members`, each weighted by its share.

    If their own effects compare different uptakes, the union's is the effect of the assignment.
    """
    name = " or ".join(strata.names[stratum] for stratum in members)
    uptake_pairs = {(min(strata.uptake[s]), max(strata.uptake[s])) for s in members}
    if by_uptake and len(uptake_pairs) > 1 and len(strata.arms) > 2:
        raise UnsupportedEstimandError(
            f"The strata in stratum={[strata.names[s] for s in members]} compare different "
            "treatments, so their union has no single effect. Pass one at a time."
        )
    by_uptake = by_uptake and len(uptake_pairs) == 1
    contrasts = (build_stratum_contrast(strata, s, by_uptake=by_uptake) for s in members)
    return Contrast(name, tuple(contrast.comparisons[0] for contrast in contrasts), is_union=True)


def build_stratum_contrasts(
    strata: Strata, primary_name: str, *, by_uptake: bool
) -> tuple[Contrast, ...]:
    """Build the contrast of each stratum that has an effect to estimate, the primary one first."""
    order = sorted(range(len(strata)), key=lambda stratum: strata.names[stratum] != primary_name)
    contrasts = (build_stratum_contrast(strata, stratum, by_uptake=by_uptake) for stratum in order)
    return tuple(
        contrast
        for contrast in contrasts
        if contrast.has_outcomes(strata) and not contrast.is_zero_by_exclusion(strata)
    )


def build_complier_contrast(
    strata: Strata, name: str, arm_pairs: Iterable[tuple[int, int]]
) -> Contrast:
    """Contrast the strata whose uptake differs within each (treated, control) pair of arms."""
    arm_pairs = list(arm_pairs)
    comparisons = tuple(
        Comparison(stratum, treated_arm, control_arm)
        for treated_arm, control_arm in arm_pairs
        for stratum, uptake in enumerate(strata.uptake)
        if uptake[treated_arm] != uptake[control_arm]
    )
    return Contrast(name, comparisons, len(arm_pairs))
