"""The tables of a fit: their headers, their independence of `idata`, and the report's failures."""

import inspect
from annotationlib import Format, get_annotations
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import pstrat as ps
from pstrat.designs.capabilities import UnsupportedEstimandError
from pstrat.results.headers import parse_column_name

#: Arguments that a method requires, or that change its columns.
ARGUMENTS = {
    "compare_subgroups": [{"factors": ["group"]}],
    "effect": [{}, {"by": "group", "contrasts": True, "threshold": 0}, {"scale": "ratio"}],
    "profile": [{}, {"intervals": True}],
    "restricted_mean": [{"horizon": 3}],
    "prior_sensitivity": [{"scales": [1]}],
    "sensitivity": [{}, {"defier_share": [0, 0.02]}],
}
TABLE_METHODS = [
    name
    for name, method in inspect.getmembers(ps.Fit)
    if callable(method)
    and not name.startswith("_")
    and get_annotations(method, format=Format.STRING).get("return") == "Table"
]
SETTINGS = {"draws": 30, "tune": 50, "chains": 2, "random_seed": 0, "progressbar": False}
#: Columns that are phrases of the user's labels, which an export prints unchanged.
LABELLED_COLUMNS = {
    "overlap": {"instrument 0", "instrument 1", "instrument 2", "treatment 0", "treatment 1"},
    "profile": {"phone against none (arm 1)", "visit against none (arm 2)"},
}
DESIGNS = {
    "compliance": {},
    "censored": {"event": "event"},
    "dose": {"treatment": "dose"},
    "three_arms": {"instrument": "offer", "treatment": "offer_uptake"},
    "intermediate": {"instrument": None, "treatment": "z", "intermediate": "w"},
}


@pytest.fixture(scope="module")
def fits():
    rng, row_count = np.random.default_rng(0), 400
    x, z, offer = rng.normal(size=row_count), *rng.integers([2, 3], size=(row_count, 2)).T
    stratum = rng.choice(3, row_count, p=[0.2, 0.6, 0.2])
    w = np.where(stratum == 1, z, stratum // 2)
    data = pd.DataFrame({"x": x, "z": z, "w": w, "offer": offer}).assign(
        y=np.exp(1 + 0.2 * (x + w + rng.normal(size=row_count))),
        event=1 * (rng.random(row_count) < 0.8),
        dose=w + rng.integers(3, size=row_count),
        offer_uptake=np.array(["none", "phone", "visit"])[offer * (stratum > 0)],
        group=rng.choice(["a", "b"], row_count),
    )
    options = {"outcome": "y", "treatment": "w", "instrument": "z", "covariates": ["x", "group"]}
    options |= {"strata_model": ps.GLM(), "outcome_model": ps.GLM()}
    return {
        name: ps.Model(data, **options | roles).fit(**SETTINGS) for name, roles in DESIGNS.items()
    }


def compute_tables(fit, method_name):
    """Return the method's tables, for each set of arguments that the fit supports."""
    tables = []
    for arguments in ARGUMENTS.get(method_name, [{}]):
        with suppress(UnsupportedEstimandError):
            tables.append(getattr(fit, method_name)(**arguments))
    return tables


def list_columns_without_header(tables):
    columns = {column for table in tables for column in table}
    return {column for column in columns if parse_column_name(column).statistic is None}


@pytest.mark.parametrize("method_name", TABLE_METHODS)
def test_every_column_has_a_header(fits, method_name):
    tables = [table for fit in fits.values() for table in compute_tables(fit, method_name)]
    assert tables
    assert list_columns_without_header(tables) == LABELLED_COLUMNS.get(method_name, set())


def test_every_column_of_a_transport_has_a_header(fits):
    fit = fits["compliance"]
    transported = fit.transport(fit.posterior.study.table.query("x > 0"))
    tables = [transported.coverage(), transported.sensitivity()]
    assert list_columns_without_header(tables) == set()


def test_changing_idata_changes_no_result(fits):
    fit = fits["compliance"]
    expected_tables = {name: compute_tables(fit, name) for name in TABLE_METHODS}
    expected_draws = np.array(fit.late.draws)
    # A second fit, and not a copy, keeps any arrays that `idata` shares with the posterior.
    changed_fit = fit.model.fit(**SETTINGS)
    changed_fit.idata.posterior.attrs.clear()
    for node in changed_fit.idata.subtree:
        for variable in node.data_vars.values():
            variable.values[:] = 7
    np.testing.assert_array_equal(changed_fit.late.draws, expected_draws)
    for name, tables in expected_tables.items():
        for table, expected in zip(compute_tables(changed_fit, name), tables, strict=True):
            pd.testing.assert_frame_equal(table, expected)


@pytest.mark.parametrize(
    ("owner", "method_name", "error_type"),
    [
        (ps.Fit, "summary", UnsupportedEstimandError),
        (ps.Fit, "compare", ValueError),
        (ps.Fit, "sensitivity", np.linalg.LinAlgError),
        (ps.Table, "plot", RuntimeError),
    ],
)
def test_failed_section_raises_and_leaves_no_report(
    fits, monkeypatch, tmp_path, owner, method_name, error_type
):
    def raise_error(*args, **kwargs):
        raise error_type("injected failure")

    monkeypatch.setattr(owner, method_name, raise_error)
    with pytest.raises(error_type, match="injected failure"):
        fits["compliance"].report(tmp_path / "report.html")
    assert list(tmp_path.iterdir()) == []
