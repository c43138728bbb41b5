"""The printed headers of table columns. A name that pstrat does not define is never rewritten."""

from typing import Any, NamedTuple

_ABBREVIATED_HEADERS = {
    "adjusted_p_value": "Adjusted p",
    "control_complier_mean": "Control compliers' mean",
    "ess": "Effective draws",
    "f_statistic": "F",
    "interaction_p_value": "Interaction p",
    "itt": "Intention to treat",
    "mse": "MSE",
    "n_held_out": "N held out",
    "n_obs": "N",
    "p_value": "p",
    "prob_above": "Prob. above",
    "r_hat": "R-hat",
    "relative_mse": "Relative MSE",
    "rmse": "RMSE",
    "std_difference": "Std. difference",
    "std_error": "Std. error",
    "tsls": "2SLS",
}
#: Column names whose header is the same words, capitalised.
_PLAIN_NAMES = (
    *("estimate", "lower", "upper", "lower_bound", "upper_bound", "estimand", "posterior"),
    *("control", "treated", "instrument_0", "instrument_1", "mean", "difference", "effect"),
    *("control_mean", "treated_rows", "control_rows", "treated_events", "control_events"),
    *("all", "complier", "always_taker", "never_taker", "defier", "complier_probability"),
    *("first_stage", "stratum_probability", "compliers", "target"),
    *("always", "never", "if_treated", "if_control", "share", "share_moved", "shift", "max_bias"),
    *("observed", "verdict", "disagree", "before", "after", "rows", "effective_rows", "extreme"),
    *("at_random", "min", "median", "max", "top_1%_share", "slope", "r_squared"),
    *("bias", "coverage", "width", "repetitions", "failures", "seconds", "formula", "bound"),
)
_HEADERS = {name: name.replace("_", " ").capitalize() for name in _PLAIN_NAMES}
_HEADERS |= _ABBREVIATED_HEADERS
#: Statistics of another column, named `{column}_{statistic}`.
_SUFFIX_HEADERS = {
    "std_error": "std. error",
    "mcse": "MCSE",
    "lower": "lower",
    "upper": "upper",
    "at_risk": "at risk",
}
#: Statistics of one arm, named `{statistic}_{arm label}`.
_ARM_STATISTICS = ("mean", "difference", "std_difference", "p_value")
#: Index levels that list the user's columns. Any other level may be named after one of them.
_INDEX_HEADERS = {"outcome": "Outcome", "covariate": "Covariate"}


class ColumnName(NamedTuple):
    """A parsed column name. `statistic` is None if the whole name is a user's label."""

    statistic: str | None
    header: str


def parse_column_name(column: Any) -> ColumnName:
    """Return the statistic that a column holds, and its printed header."""
    name = str(column)
    if name in _HEADERS:
        return ColumnName(name, _HEADERS[name])
    for statistic in _ARM_STATISTICS:
        if name.startswith(f"{statistic}_"):
            arm_label = name.removeprefix(f"{statistic}_")
            return ColumnName(statistic, f"{_HEADERS[statistic]}, arm {arm_label}")
    for statistic, suffix_header in _SUFFIX_HEADERS.items():
        if (base_name := name.removesuffix(f"_{statistic}")) in _HEADERS:
            return ColumnName(statistic, f"{_HEADERS[base_name]} {suffix_header}")
    return ColumnName(None, name)


def format_index_header(level_name: Any) -> str:
    """Return the printed header of an index level."""
    return "" if level_name is None else _INDEX_HEADERS.get(level_name, str(level_name))
