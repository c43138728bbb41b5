"""Strata for several arms or treatments, from the user's list or inferred from the study."""

from itertools import product
from typing import Any

import numpy as np

from pstrat.data.arm_order import check_design_size
from pstrat.data.columns import format_label
from pstrat.data.roles import get_role_columns
from pstrat.data.study import Study
from pstrat.data.uptake import UptakeRates, estimate_uptake_rates
from pstrat.designs.contrasts import (
    Comparison,
    Contrast,
    build_complier_contrast,
    build_stratum_contrast,
)
from pstrat.designs.strata import UPTAKE, Strata, Stratum

MAX_STRATA = 40
type UptakeByStratum = dict[str, tuple[int, ...]]


def build_multi_arm_strata(
    study: Study, listed_strata: list[Stratum] | None
) -> tuple[Strata, tuple[Contrast, ...], list[str]]:
    """Return the strata, the contrasts to report, and notes on the inferred assumptions."""
    check_design_size(study)
    builder = _MultiArmStrataBuilder(study)
    if listed_strata is not None:
        return builder.build_listed_design(listed_strata)
    if isinstance(study.roles["treatment"], list):
        return builder.build_factorial_design()
    return (
        builder.build_ordered_design()
        if len(builder.uptakes) == 2
        else builder.build_offer_design()
    )


def format_uptake_value(value: Any) -> str:
    """Format a key or value of `Stratum.uptake` as the study formats its labels."""
    parts = value if isinstance(value, tuple | list) else [value]
    return ", ".join(format_label(int(p) if isinstance(p, bool | np.bool_) else p) for p in parts)


class _MultiArmStrataBuilder:
    """Builds strata and contrasts from the uptake that is observed in each arm.

    Attributes
    ----------
    cell_counts : ndarray of shape (n_arms, n_treatments)
        The number of rows in each cell.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        self.arms = study.get_labels("instrument")
        self.uptakes = list(study.get_labels("treatment"))
        cell = study.arm * len(self.uptakes) + study.uptake
        shape = (len(self.arms), -1)
        size = len(self.arms) * len(self.uptakes)
        self.cell_counts = np.bincount(cell, minlength=size).reshape(shape)

    @property
    def has_ordered_arms(self) -> bool:
        """Whether the arms' codes follow the design's order, as `order_arms` leaves them."""
        name = get_role_columns(self.study.roles, "instrument")[0]
        return getattr(self.study.table[name].dtype, "ordered", True)

    def drop_impossible_strata(self, uptake_by_stratum: UptakeByStratum) -> UptakeByStratum:
        """Drop each stratum whose uptake in some arm is never observed in that arm."""
        return {
            name: row
            for name, row in uptake_by_stratum.items()
            if all(self.cell_counts[arm, treatment] for arm, treatment in enumerate(row))
        }

    def build_strata(
        self, uptake_by_stratum: UptakeByStratum, without_exclusion: frozenset[str] = frozenset()
    ) -> Strata:
        """Give each stratum a mean per treatment, or per arm if it is in `without_exclusion`."""
        if len(uptake_by_stratum) > MAX_STRATA:
            raise ValueError(
                f"This design has {len(uptake_by_stratum)} possible strata, too many to tell "
                f"apart; the limit is {MAX_STRATA}. List those that can occur, with "
                "strata=[ps.Stratum(name, uptake={...}), ...]."
            )

        def format_mean_label(name: str, arm: int) -> str:
            if name in without_exclusion:
                return f"{name} in arm {self.arms[arm]}"
            treatment = self.uptakes[uptake_by_stratum[name][arm]]
            return f"{name} taking {treatment}" if len(set(uptake_by_stratum[name])) > 1 else name

        mean_labels = tuple(
            tuple(format_mean_label(name, arm) for arm in range(len(self.arms)))
            for name in uptake_by_stratum
        )
        return Strata(tuple(uptake_by_stratum), tuple(uptake_by_stratum.values()), mean_labels)

    def build_ordered_design(self) -> tuple[Strata, tuple[Contrast, ...], list[str]]:
        """Build the design for one binary treatment whose uptake is monotone in the arm."""
        name, order = self.study.roles["instrument"], list(range(len(self.arms)))
        if isinstance(name, list) or not self.has_ordered_arms:
            rates = estimate_uptake_rates(self.study)[:, 1]
            order = np.argsort(rates, kind="stable").tolist()
        rank = np.argsort(order)
        uptake_by_stratum = {"never_taker": (0,) * len(order)}
        for k in range(1, len(order)):
            stratum_name = f"complier from {self.arms[order[k - 1]]} to {self.arms[order[k]]}"
            uptake_by_stratum[stratum_name] = tuple((rank >= k).astype(int).tolist())
        uptake_by_stratum["always_taker"] = (1,) * len(order)
        strata = self.build_strata(self.drop_impossible_strata(uptake_by_stratum))
        step_contrasts = [
            Contrast(
                stratum_name, (Comparison(strata.get_index(stratum_name), order[k], order[k - 1]),)
            )
            for k, stratum_name in enumerate(uptake_by_stratum)
            if stratum_name in strata.names and stratum_name.startswith("complier")
        ]
        order_text = " < ".join(self.arms[arm] for arm in order)
        notes = [
            f"Each level of {name!r} is taken to move more people than the last: {order_text}."
        ]
        return (
            strata,
            (build_complier_contrast(strata, "complier", [(order[-1], order[0])]), *step_contrasts),
            notes,
        )

    def build_offer_design(self) -> tuple[Strata, tuple[Contrast, ...], list[str]]:
        """Build the design for several treatments, where each arm encourages one of them."""
        roles = self.study.roles
        uptake = UptakeRates.from_study(self.study)
        control = 0 if self.has_ordered_arms else uptake.estimate_control_arm()
        rate_differences = uptake.rates - uptake.rates[control]
        offered = rate_differences.argmax(axis=1).tolist()
        offers = [offer for arm, offer in enumerate(offered) if arm != control]
        uptake_rows = self._list_offer_strata(control, rate_differences, is_complete=True)
        is_complete = len(uptake_rows) <= MAX_STRATA
        if not is_complete:
            uptake_rows = self._list_offer_strata(control, rate_differences, is_complete=False)
        uptake_by_stratum = {}
        for row in uptake_rows:
            control_uptake = row[control]
            new_treatments = dict.fromkeys(self.uptakes[u] for u in row if u != control_uptake)
            affected_arms = [self.arms[arm] for arm, u in enumerate(row) if u != control_uptake]
            name = f"always {self.uptakes[control_uptake]}"
            if new_treatments:
                name = f"{self.uptakes[control_uptake]} to {' or '.join(new_treatments)}"
                if len(set(offers)) < len(offers):
                    name += f" in {' or '.join(affected_arms)}"
            uptake_by_stratum[name] = row
        strata = self.build_strata(uptake_by_stratum)
        offers_text = "; ".join(
            f"the arm {self.arms[arm]!r} to {self.uptakes[offered[arm]]!r}"
            for arm in range(len(self.arms))
            if arm != control
        )
        notes = [
            f"Against {self.arms[control]!r}, each arm of {roles['instrument']!r} is taken "
            f"to move people to one treatment only: {offers_text}. List strata= to say otherwise."
        ]
        if not is_complete:
            notes.append(
                f"The model uses {len(strata)} of the possible strata. They can reproduce every "
                "arm's uptake, and the reported effects do not assume that the others are empty."
            )
        return strata, self._build_control_contrasts(strata, control), notes

    def _list_offer_strata(
        self, control: int, gains: np.ndarray, *, is_complete: bool
    ) -> list[tuple[int, ...]]:
        """Each stratum's treatment in every arm, for the strata that no empty cell rules out.

        `gains` has shape (n_arms, n_treatments): each rate less that of the arm `control`. Any
        subset of the offers may be accepted. Unless `is_complete`, only the nested subsets and
        the single offers are listed. The former fit any rates of acceptance. The latter keep the
        cells linearly independent, so that effects are identified as in the complete list.
        """
        offered, arms = gains.argmax(axis=1).tolist(), range(len(self.arms))
        uptake_rows: list[tuple[int, ...]] = []
        for control_uptake in np.flatnonzero(self.cell_counts[control]).tolist():
            choices = [
                [
                    u
                    for u in dict.fromkeys((control_uptake, offered[arm]))
                    if self.cell_counts[arm, u]
                ]
                for arm in arms
            ]
            choices[control] = [control_uptake]
            if is_complete or not all(choices):
                uptake_rows += product(*choices)
                continue
            optional_arms = [arm for arm in arms if len(choices[arm]) == 2]
            optional_arms.sort(key=lambda arm: gains[arm, control_uptake])
            subsets = [optional_arms[:size] for size in range(len(optional_arms) + 1)]
            subsets += [[arm] for arm in optional_arms[1:]]
            uptake_rows += [
                tuple(choices[arm][arm in subset] for arm in arms) for subset in subsets
            ]
        return uptake_rows

    def _build_control_contrasts(self, strata: Strata, control: int) -> tuple[Contrast, ...]:
        """Build each arm's contrasts with `control`: for all compliers, and then by margin."""
        overall_contrasts: list[Contrast] = []
        margin_contrasts: list[Contrast] = []
        for arm in strata.arms:
            complier_comparisons = build_complier_contrast(strata, "", [(arm, control)]).comparisons
            by_margin: dict[tuple[str, str], list[Comparison]] = {}
            for c in complier_comparisons:
                uptake = strata.uptake[c.stratum]
                key = self.uptakes[uptake[arm]], self.uptakes[uptake[control]]
                by_margin.setdefault(key, []).append(c)
            omits_arm_name = len(self.arms) == 2 or {target for target, _ in by_margin} == {
                self.arms[arm]
            }
            arm_suffix = "" if omits_arm_name else f" (arm {self.arms[arm]})"
            arm_contrasts = [
                Contrast(f"{target} against {origin}{arm_suffix}", tuple(comparisons))
                for (target, origin), comparisons in by_margin.items()
            ]
            if len(arm_contrasts) > 1:
                targets = " or ".join(dict.fromkeys(target for target, _ in by_margin))
                overall_contrasts.append(
                    Contrast(f"{targets} against the next best{arm_suffix}", complier_comparisons)
                )
            (margin_contrasts if len(arm_contrasts) > 1 else overall_contrasts).extend(
                arm_contrasts
            )
        if not overall_contrasts:
            raise ValueError(
                "No stratum's treatment changes with the instrument. List one that does."
            )
        return (*overall_contrasts, *margin_contrasts)

    def build_factorial_design(self) -> tuple[Strata, tuple[Contrast, ...], list[str]]:
        """Build the design for several binary instruments that each affect one treatment."""
        instruments, treatments = (
            get_role_columns(self.study.roles, r) for r in ("instrument", "treatment")
        )
        factor_count = len(treatments)
        assignments = list(product((0, 1), repeat=factor_count))
        if self.arms != tuple(map(format_uptake_value, assignments)) or not set(
            self.uptakes
        ) <= set(self.arms):
            raise ValueError(
                f"The treatments {treatments} need a binary instrument each, in the same order, "
                "with every combination assigned. For another design, list strata=."
            )
        uptake_by_stratum = {}
        for compliance_types in product(
            ("never_taker", "complier", "always_taker"), repeat=factor_count
        ):
            treatment_labels = [
                format_uptake_value(
                    [UPTAKE[k][z] for k, z in zip(compliance_types, s, strict=True)]
                )
                for s in assignments
            ]
            if set(treatment_labels) <= set(self.uptakes):
                uptake_by_stratum[", ".join(compliance_types)] = tuple(
                    map(self.uptakes.index, treatment_labels)
                )
        strata = self.build_strata(self.drop_impossible_strata(uptake_by_stratum))
        effects = []
        for j, treatment in enumerate(treatments):
            pairs = [
                (k + 2 ** (factor_count - 1 - j), k) for k, s in enumerate(assignments) if not s[j]
            ]
            effects.append(build_complier_contrast(strata, treatment, pairs))
            if not effects[-1].comparisons:
                raise ValueError(f"{instruments[j]!r} moves nobody into {treatment!r}. Check both.")
        notes = [
            f"Each of {instruments} is taken to move only its own treatment, in {treatments}. "
            "An effect is averaged equally over the other instruments' arms."
        ]
        return strata, tuple(effects), notes

    def build_listed_design(
        self, listed_strata: list[Stratum]
    ) -> tuple[Strata, tuple[Contrast, ...], list[str]]:
        """Build the design for strata whose `uptake` the user has listed."""
        uptake_by_stratum, reference_arm = {}, ""
        for stratum in listed_strata:
            uptake_by_arm = {
                format_uptake_value(arm): format_uptake_value(treatment)
                for arm, treatment in (stratum.uptake or {}).items()
            }
            if uptake_by_arm.keys() != set(self.arms):
                raise ValueError(
                    f"The stratum {stratum.name!r} must give its uptake in each of the arms "
                    f"{list(self.arms)}; it has {list(uptake_by_arm)}."
                )
            if unknown := sorted(set(uptake_by_arm.values()) - set(self.uptakes)):
                raise ValueError(
                    f"The stratum {stratum.name!r} takes {unknown}, which no row does. The "
                    f"treatments are {self.uptakes}."
                )
            uptake_by_stratum[stratum.name] = tuple(
                self.uptakes.index(uptake_by_arm[arm]) for arm in self.arms
            )
            reference_arm = reference_arm or next(iter(uptake_by_arm))
        if len(set(uptake_by_stratum.values())) < len(uptake_by_stratum):
            raise ValueError(
                f"Two of the strata {list(uptake_by_stratum)} have the same uptake in every arm. "
                "Merge them."
            )
        strata = self.build_strata(
            uptake_by_stratum, frozenset(s.name for s in listed_strata if not s.exclusion)
        )
        control = self.arms.index(reference_arm)
        effects = {e.comparisons: e for e in self._build_control_contrasts(strata, control)}
        for s, row in enumerate(strata.uptake):
            affected_arms = [arm for arm in strata.arms if row[arm] != row[control]]
            if len({row[arm] for arm in affected_arms}) == 1:
                contrast = Contrast(strata.names[s], (Comparison(s, affected_arms[0], control),))
                effects[contrast.comparisons] = contrast
            elif not affected_arms and not (
                contrast := build_stratum_contrast(strata, s, by_uptake=False)
            ).is_zero_by_exclusion(strata):
                effects[contrast.comparisons] = contrast
        return strata, tuple(effects.values()), []
