"""Auxiliary variables: measured after assignment, and used only to predict missing outcomes."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pstrat.data.linear import Array
from pstrat.data.roles import list_role_columns
from pstrat.data.study import Study


class AuxiliaryVariable(NamedTuple):
    """One encoded auxiliary variable.

    Attributes
    ----------
    columns : ndarray of shape (n_rows, n_columns)
        As for a covariate: a missing value is filled, and has an indicator.
    is_recorded : ndarray of shape (n_rows,)
    """

    columns: Array
    is_recorded: NDArray[np.bool_]


def check_auxiliary_roles(roles: Mapping[str, Any], covariates: Iterable[str]) -> None:
    """Raise ValueError if an auxiliary variable has another role, or `missing` excludes it."""
    if roles["auxiliary"] and roles["missing"] != "model":
        raise ValueError(
            f"auxiliary={roles['auxiliary']} needs missing='model'; got "
            f"missing={roles['missing']!r}."
        )
    for role, name in [*list_role_columns(roles), *(("covariate", name) for name in covariates)]:
        if name in roles["auxiliary"]:
            raise ValueError(
                f"Column {name!r} is used twice, as {role} and as auxiliary. Give it one role: "
                "that one predicts missing outcomes already, and auxiliary= is for other columns "
                "that were measured after assignment."
            )


def validate_auxiliaries(study: Study) -> list[str]:
    """Refuse a variable that cannot predict the outcome, and return a note on their use."""
    names, outcome = study.roles["auxiliary"], study.roles["outcome"]
    if not names or outcome is None:
        return []
    listed_names = " and ".join(map(repr, names))
    if not study.missing.any():
        censoring = "" if study.event is None else " It does not enter the model of censoring."
        return [f"No value of {outcome!r} is missing, so auxiliary= is not used.{censoring}"]
    for name in names:
        if study.table[name][~np.isnan(study.outcome)].nunique() < 2:
            raise ValueError(
                f"The auxiliary {name!r} is missing or constant wherever {outcome!r} is recorded, "
                "so it cannot predict the outcome. Leave it out."
            )
    return [f"Missing outcomes are predicted from {listed_names}, without adjusting for them."]


def uses_auxiliaries(study: Study) -> bool:
    return bool(study.roles["auxiliary"]) and bool(study.missing.any())


def encode_auxiliaries(study: Study) -> list[AuxiliaryVariable]:
    """Return them from the most often recorded to the least: after dropout, in order of time."""
    is_recorded = {name: study.table[name].notna().to_numpy() for name in study.roles["auxiliary"]}
    return [
        AuxiliaryVariable(
            study.build_encoder([name], wide=False).transform(study.table), is_recorded[name]
        )
        for name in sorted(is_recorded, key=lambda name: (-is_recorded[name].sum(), name))
    ]
