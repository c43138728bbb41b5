"""The mapping from roles, such as outcome and instrument, to column names."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from pstrat.data.terms import normalize_covariates, normalize_name, normalize_names

#: A column in one of these roles can have no other, with the exceptions of `check_role_conflicts`.
EXCLUSIVE_ROLES = ("outcome", "treatment", "instrument", "intermediate", "event")
#: These may also be covariates.
DESIGN_ROLES = ("weights", "cluster", "blocks", "assignment_probability")
#: These take a list of columns too.
_MULTI_COLUMN_ROLES = ("treatment", "instrument", "cluster", "blocks")
_MISSING_POLICIES = ("raise", "drop", "model")


def read_roles(arguments: Mapping[str, Any], columns: list[str]) -> dict[str, Any]:
    """Normalize the arguments of `prepare_study` to built-in types, with names as strings."""
    roles = dict(arguments)
    for role in (*EXCLUSIVE_ROLES, *DESIGN_ROLES):
        value = roles[role]
        if role == "assignment_probability" and _is_number(value, columns):
            roles[role] = float(value)
        elif role in _MULTI_COLUMN_ROLES and _is_name_list(value):
            names = normalize_names(role, value)
            roles[role] = names if len(names) > 1 else names[0]
        elif value is not None:
            roles[role] = normalize_name(role, value)
    if not isinstance(roles["missing"], str) or roles["missing"] not in _MISSING_POLICIES:
        raise ValueError(f"missing must be one of {_MISSING_POLICIES}; got {roles['missing']!r}.")
    levels = {} if roles["levels"] is None else roles["levels"]
    if not isinstance(levels, Mapping):
        raise TypeError(
            f"levels must be a dict by column, such as levels={{'arm': 'active'}}; got {levels!r}."
        )
    extra = [roles["extra"]] if isinstance(roles["extra"], str) else roles["extra"]
    return roles | {
        "covariates": normalize_covariates(roles["covariates"], columns),
        "auxiliary": normalize_names("auxiliary", roles["auxiliary"]),
        "extra": [normalize_covariates(covariates, columns) for covariates in extra],
        "levels": {str(name): value for name, value in levels.items()},
    }


def _is_number(value: Any, columns: list[str]) -> bool:
    return isinstance(value, Real) and (isinstance(value, float) or str(value) not in columns)


def _is_name_list(value: Any) -> bool:
    """Whether it is a list of names, as opposed to a column's values."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def get_role_columns(roles: Mapping[str, Any], role: str) -> list[str]:
    """Return the names of the columns in `role`, which may be none."""
    value = roles[role]
    return value if isinstance(value, list) else [value] if isinstance(value, str) else []


def has_full_compliance(roles: Mapping[str, Any]) -> bool:
    """Return whether the treatment is declared to be randomised, by being its own instrument."""
    return roles["instrument"] is not None and roles["treatment"] == roles["instrument"]


def list_role_columns(roles: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return every (role, column name) pair, except for the covariates."""
    return [
        (role, name)
        for role in (*EXCLUSIVE_ROLES, *DESIGN_ROLES)
        for name in get_role_columns(roles, role)
    ]


def check_role_conflicts(
    roles: Mapping[str, Any], covariates: Iterable[str], allow_instrument_cluster: bool = False
) -> None:
    """Raise ValueError if a column has two incompatible roles."""
    compatible_roles = [{"cluster", "blocks"}]
    if has_full_compliance(roles):
        compatible_roles.append({"treatment", "instrument"})
    if allow_instrument_cluster:
        compatible_roles.append({"cluster", "instrument"})
    role_by_name: dict[str, str] = {}
    for role, name in [*list_role_columns(roles), *(("covariate", name) for name in covariates)]:
        first_role = role_by_name.setdefault(name, role)
        is_allowed = first_role == role or {first_role, role} in compatible_roles
        if not is_allowed and (first_role in EXCLUSIVE_ROLES or role in DESIGN_ROLES):
            raise ValueError(
                f"Column {name!r} is used twice, as {first_role} and as {role}. Give it one role."
            )
