"""Validating the `strata=` argument, by itself and against the observed cells."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pstrat.data.study import Study
from pstrat.designs.strata import EVENTS, UPTAKE, Cell, Strata, Stratum


def parse_listed_strata(strata: Any) -> list[Stratum] | None:
    if strata is None:
        return None
    if isinstance(strata, str | dict) or not isinstance(strata, Iterable):
        raise TypeError(
            "strata must be a list of names or of ps.Stratum, such as "
            f"['complier', ps.Stratum('never_taker', exclusion=False)]; got {strata!r}."
        )
    listed_strata = [item if isinstance(item, Stratum) else Stratum(item) for item in strata]
    names = [stratum.name for stratum in listed_strata]
    if len(set(names)) < len(names):
        raise ValueError(f"strata must name none twice; got {names}.")
    return listed_strata


def sort_listed_strata(
    listed_strata: Sequence[Stratum], standard_strata: Mapping[str, Any], required_name: str
) -> list[Stratum]:
    """Sort strata into the order of `standard_strata`, which must contain them all."""
    names, standard_names = [stratum.name for stratum in listed_strata], list(standard_strata)
    if required_name not in names or not set(names) <= set(standard_names):
        raise ValueError(
            f"strata must include {required_name}, and be among {standard_names}; got {names}."
        )
    return sorted(listed_strata, key=lambda stratum: standard_names.index(stratum.name))


def find_observed_cells(study: Study) -> set[Cell]:
    codes = np.unique(study.cell).tolist()
    return {Cell(code % study.n_arms, code // study.n_arms) for code in codes}


def check_cells_are_possible(study: Study, strata: Strata) -> None:
    """Raise if some rows have an arm and an uptake that no stratum allows."""
    if not (impossible_cells := sorted(find_observed_cells(study) - set(strata.cells))):
        return
    arm, uptake = impossible_cells[0]
    standard_strata = {"treatment": UPTAKE, "intermediate": EVENTS}[study.uptake_role]
    remedy = "a stratum that does"
    if set(strata.names) <= standard_strata.keys():
        remedy = " or ".join(name for name, row in standard_strata.items() if row[arm] == uptake)
    raise ValueError(
        f"Some rows have {study.arm_role} {study.get_labels(study.arm_role)[arm]} and "
        f"{study.uptake_role} {study.get_labels(study.uptake_role)[uptake]}, which none of the "
        f"strata {strata.names} allows. Add {remedy}."
    )
