"""The table of OLS, the first stage, the reduced form, 2SLS and the posterior, by specification."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pstrat.comparators.late import MIN_EFFECTIVE_F
from pstrat.comparators.specification import SpecificationRegressions
from pstrat.data.roles import get_role_columns
from pstrat.report.comparison import attribute_remarks
from pstrat.results import plots
from pstrat.results.estimate import Estimate
from pstrat.results.regression_table import PrintedRow, RegressionTable

#: The notes of `ps.tsls` that repeat a row of the table.
_TABULATED_NOTES = ("Over-identification:", "The instrument is weak", "The instruments are weak")


@dataclass(frozen=True, eq=False)
class SpecificationResult:
    """One column of `ps.tabulate_iv`.

    Attributes
    ----------
    regressions : SpecificationRegressions
        Its `ols` and `tsls` are estimates, and its `first_stage` and `reduced_form` are dicts of
        them by instrument.
    fit : Fit or None
    refusal : str or None
        The reason why `ps.Model` does not accept the specification.
    """

    regressions: SpecificationRegressions
    fit: Any = None
    refusal: str | None = None


class _RowGroup(NamedTuple):
    """The rows of numbers for one statistic, by label, and the lines that print them."""

    values: dict[str, list[float]]
    lines: list[list[str]]
    hidden_suffix: str = ""


def format_specifications(
    results: Mapping[Any, SpecificationResult], labels: Mapping[Any, str], stars: Sequence[float]
) -> RegressionTable:
    """Tabulate the results, with a star for each level in `stars` that a p-value is below."""

    def get_label(name: Any) -> Any:
        return labels.get(name, name)

    columns = list(results.values())
    groups = [
        *(
            _build_estimate_rows(label, estimates, stars)
            for label, estimates in _list_estimates(columns, get_label)
            if any(estimates)
        ),
        *_list_statistic_rows([column.regressions for column in columns], get_label),
    ]
    index: list[str] = []
    printed_rows = []
    for group in groups:
        first_line, *other_lines = map(tuple, group.lines)
        printed_rows += [PrintedRow(len(index), first_line, group.hidden_suffix)]
        printed_rows += [PrintedRow(None, line) for line in other_lines]
        index += group.values
    values = [row for group in groups for row in group.values.values()]
    labelled = {get_label(name): result for name, result in results.items()}
    if len(labelled) < len(results):
        raise ValueError(f"labels gives two of the specifications {list(results)} the same name.")
    treatments, outcomes = (
        " or ".join(dict.fromkeys(_list_role_labels(columns, role, get_label)))
        for role in ("treatment", "outcome")
    )
    return RegressionTable(
        pd.DataFrame(values, index, pd.Index(labelled, tupleize_cols=False), np.float64),
        printed_rows=printed_rows,
        results=dict(results),
        title=f"Effect of {treatments} on {outcomes}",
        draw=partial(_plot_specifications, columns=columns),
        alerts=attribute_remarks({k: r.fit.alerts for k, r in labelled.items() if r.fit}),
        notes=_list_notes(labelled, get_label, stars),
    )


def _list_estimates(
    columns: Sequence[SpecificationResult], get_label: Callable[[str], str]
) -> Iterator[tuple[str, list[Estimate | None]]]:
    regressions = [column.regressions for column in columns]
    yield get_label("OLS"), [entry.ols for entry in regressions]
    names = list(dict.fromkeys(name for entry in regressions for name in entry.first_stage))
    for label, attribute in (("First stage", "first_stage"), ("Reduced form", "reduced_form")):
        for name in names:
            suffix = f": {get_label(name)}" if len(names) > 1 else ""
            yield get_label(label) + suffix, [getattr(e, attribute).get(name) for e in regressions]
    yield get_label("2SLS"), [entry.tsls for entry in regressions]
    yield get_label("Posterior"), [column.fit and column.fit.late for column in columns]


def _build_estimate_rows(
    label: str, estimates: Sequence[Estimate | None], stars: Sequence[float]
) -> _RowGroup:
    values = [(e.estimate, e.std_error) if e else (np.nan, np.nan) for e in estimates]
    lines = []
    for estimate in estimates:
        if estimate is None:
            lines.append(("", ""))
            continue
        format_value, p_value = _build_formatter(estimate), estimate.p_value
        star_count = 0 if p_value is None else sum(p_value < level for level in stars)
        lines.append(
            (
                format_value(estimate.estimate) + "*" * star_count,
                f"({format_value(estimate.std_error)})",
            )
        )
    points, std_errors = map(list, zip(*values, strict=True))
    return _RowGroup(
        {label: points, f"{label} std. error": std_errors},
        list(map(list, zip(*lines, strict=True))),
    )


def _build_formatter(estimate: Estimate) -> Callable[[float], str]:
    """Return a formatter that shows three decimals, or two or three digits of the error."""
    is_exact = not estimate.std_error > 1e-9 * abs(estimate.estimate)
    magnitude = math.floor(
        math.log10((abs(estimate.estimate) or 1) if is_exact else estimate.std_error)
    )
    if not -7 < magnitude < 12:
        return "{:z.3g}".format
    decimals = max(1 - magnitude, 3) if magnitude < 0 else max(2 - magnitude, 0)
    return f"{{:z,.{decimals}f}}".format


def _list_statistic_rows(
    regressions: Sequence[SpecificationRegressions], get_label: Callable[[str], str]
) -> Iterator[_RowGroup]:
    def build_row(label: str, values: list[Any], format_value: Callable[[Any], str]) -> _RowGroup:
        cells = ["" if np.isnan(value) else format_value(value) for value in values]
        return _RowGroup({label: values}, [cells])

    def format_flag(value: bool) -> str:
        return "Yes" if value else "No"

    estimates, studies = [e.tsls for e in regressions], [e.study for e in regressions]
    yield build_row(get_label("Effective F"), [e.effective_f for e in estimates], "{:,.1f}".format)
    sets, label = [e.anderson_rubin() for e in estimates], get_label("Anderson-Rubin")
    limits = [s.intervals or ((np.nan, np.nan),) for s in sets]
    yield _RowGroup(
        {f"{label} lower": [a[0][0] for a in limits], f"{label} upper": [a[-1][1] for a in limits]},
        [[s.format_limits(_build_formatter(e)) for s, e in zip(sets, estimates, strict=True)]],
        hidden_suffix=" lower",
    )
    if any(e.instrument_count > 1 for e in estimates):
        counts = [e.instrument_count for e in estimates]
        yield build_row(get_label("Instruments"), counts, "{:,}".format)
        p_values = [
            e.overidentification.p_value if e.overidentification else np.nan for e in estimates
        ]
        yield build_row(
            get_label("Hansen p"), p_values, lambda p: "<0.001" if p < 0.001 else f"{p:.3f}"
        )
    has_covariates = [study.covariates.shape[1] > 0 for study in studies]
    yield build_row(get_label("Covariates"), has_covariates, format_flag)
    factor_names = [[grouping.name for grouping in study.groupings] for study in studies]
    for name in dict.fromkeys(name for names in factor_names for name in names):
        flags = [name in names for names in factor_names]
        yield build_row(f"{get_label('Fixed effects')}: {get_label(name)}", flags, format_flag)
    cluster_names = [get_role_columns(study.roles, "cluster") for study in studies]
    for name in dict.fromkeys(name for names in cluster_names for name in names):
        cluster_counts = [
            study.table[name].nunique() if name in names else np.nan
            for study, names in zip(studies, cluster_names, strict=True)
        ]
        yield build_row(
            f"{get_label('Clusters')}: {get_label(name)}", cluster_counts, "{:,}".format
        )
    yield build_row(get_label("N"), [study.n_obs for study in studies], "{:,}".format)


def _list_role_labels(
    columns: Sequence[SpecificationResult], role: str, get_label: Callable[[str], str]
) -> list[str]:
    """Return, for each specification, the labels of the columns in `role`."""
    names = (get_role_columns(column.regressions.study.roles, role) for column in columns)
    return [
        ", ".join(map(get_label, entry if len(entry) < 7 else [*entry[:2], "...", entry[-1]]))
        for entry in names
    ]


def _list_notes(
    results: Mapping[Any, SpecificationResult],
    get_label: Callable[[str], str],
    stars: Sequence[float],
) -> list[str]:
    columns = list(results.values())
    references = (column.regressions.tsls.reference for column in columns)
    covariance_types = ", ".join(dict.fromkeys(r.covariance_type for r in references if r))
    notes = [f"Standard errors ({covariance_types}) are in parentheses."]
    if any(column.fit for column in columns):
        notes.append("The posterior's row has its mean and standard deviation.")
    notes.append("The Anderson-Rubin set is at 95%.")
    if stars:
        legend = (f"{'*' * count} p < {level:g}" for count, level in enumerate(stars, 1))
        notes.append(f"{', '.join(legend)}.")
    remarks: dict[Any, list[str]] = {name: [] for name in results}
    for role in ("outcome", "treatment", "instrument", "weights"):
        role_labels = _list_role_labels(columns, role, get_label)
        if role in ("instrument", "weights") or len(set(role_labels)) > 1:
            for name, text in zip(results, role_labels, strict=True):
                remarks[name] += [f"{role.capitalize()}: {text}."] if text else []
    for name, result in results.items():
        tsls = result.regressions.tsls
        if tsls.effective_f < MIN_EFFECTIVE_F:
            remarks[name].append(
                f"The effective F is below {MIN_EFFECTIVE_F}, so a t test of 2SLS is unreliable."
            )
        if stars and tsls.uses_anderson_rubin:
            remarks[name].append("The stars of 2SLS are from the Anderson-Rubin test.")
        remarks[name] += [note for note in tsls.notes if not note.startswith(_TABULATED_NOTES)]
        if result.refusal:
            remarks[name].append(f"There is no posterior. {result.refusal}")
    shared = [r for r in next(iter(remarks.values())) if all(r in e for e in remarks.values())]
    specific = {name: [r for r in entry if r not in shared] for name, entry in remarks.items()}
    return [" ".join(notes), *shared, *attribute_remarks(specific)]


def _plot_specifications(
    table: RegressionTable, ax: Any = None, *, columns: Sequence[SpecificationResult]
) -> Any:
    estimates: dict[str, list[Estimate | None]] = {
        "OLS": [column.regressions.ols for column in columns],
        "2SLS": [column.regressions.tsls for column in columns],
        "posterior": [column.fit and column.fit.late for column in columns],
    }
    series = {
        label: pd.DataFrame(
            [(e.estimate, *e.interval()) if e else (np.nan,) * 3 for e in entries],
            table.columns,
            ["estimate", "lower", "upper"],
        )
        for label, entries in estimates.items()
        if any(entries)
    }
    values = np.concatenate([frame.to_numpy().ravel() for frame in series.values()])
    finite = np.append(values[np.isfinite(values)], 0)
    limits = finite.min() - 0.1 * np.ptp(finite), finite.max() + 0.1 * np.ptp(finite)
    # An unbounded interval runs to the edge of the plot.
    clipped = {label: frame.clip(*limits) for label, frame in series.items()}
    ax = plots.plot_grouped_intervals(clipped, ax, label="effect, with 95% intervals")
    ax.set_xlim(limits)
    return ax
