"""The report's provenance, estimand attributes, counts and page layout."""

import re
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import pstrat as ps
from pstrat.designs.estimand_attributes import describe_estimand_attributes
from pstrat.report.counts import count_by_arm
from pstrat.report.page_tables import split_columns
from pstrat.results.printing import FormattedTable, format_frame

SETTINGS = {"draws": 30, "tune": 30, "chains": 2, "progressbar": False}
ROLES = {"outcome": "y", "treatment": "w", "instrument": "z"}
LONG_NAME = "cd4_count_at_baseline_in_cells_per_cubic_millimetre_" * 2
EVENT_ROLES = {"instrument": None, "treatment": "z", "intermediate": "w"}


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(0), 300
    z, offer, status = rng.integers([2, 3, 3], size=(row_count, 3)).T
    complies, y = rng.random(row_count) < 0.7, rng.exponential(size=row_count)
    w = np.where(complies, z, rng.integers(2, size=row_count))
    return pd.DataFrame({"z": z, "w": w, "y": y, "status": status, "offer": offer}).assign(
        dose=w + rng.integers(3, size=row_count),
        taken=np.array(["none", "phone", "visit"])[offer * complies],
        survivor_y=np.where(w, y, np.nan),
        incomplete_y=np.where(rng.random(row_count) < 0.9, y, np.nan),
        cured=y > 1,
        **{LONG_NAME: rng.normal(size=row_count)},
    )


def read_report(fit, directory):
    fit.report(directory / "report.html")
    return unescape((directory / "report.html").read_text())


def test_stated_seed_reproduces_an_unseeded_fit(data, tmp_path):
    model = ps.Model(data, **ROLES)
    fit = model.fit(**SETTINGS)
    fit.save(tmp_path / "fit.nc")
    page = read_report(ps.load(tmp_path / "fit.nc"), tmp_path)
    version, seed = re.search(r"Fitted by pstrat (\S+), with random_seed=(\d+)", page).groups()
    assert version == ps.__version__
    refit = model.fit(**SETTINGS, random_seed=int(seed))
    np.testing.assert_array_equal(refit.late.draws, fit.late.draws)
    assert re.findall("<dt>(.*?)</dt>", page) == [
        *("Population", "Treatment conditions", "Variable"),
        *("Intercurrent events", "Population-level summary"),
    ]
    assert f"<th>With 'w' = 1</th><td>{data.query('z == 0')['w'].sum()}</td>" in page


def test_report_invents_no_seed(data, tmp_path):
    fit = ps.Model(data, **ROLES).fit(**SETTINGS, random_seed=np.random.default_rng(1))
    assert fit._summary.provenance.random_seed is None
    fit._summary = replace(fit._summary, provenance=None)
    assert "records neither its version nor its random_seed" in read_report(fit, tmp_path)


@pytest.mark.parametrize(
    ("changes", "attribute", "expected"),
    [
        ({}, "Population", "their 'w' would differ between the arms '1' and '0' of 'z'"),
        ({}, "Treatment conditions", "'w' as received: '1' against '0'."),
        ({}, "Intercurrent events", "'z': the principal stratum strategy. The row 'intention"),
        ({"outcome": "cured"}, "Population-level summary", "The difference in the risk."),
        ({"treatment": "z"}, "Intercurrent events", "^Any: the treatment policy strategy"),
        ({"treatment": "z"}, "Population", "represent.$"),
        ({"treatment": "dose"}, "Population-level summary", "mean, per unit of the dose"),
        ({"treatment": "taken", "instrument": "offer"}, "Treatment conditions", "against 'none'"),
        (EVENT_ROLES, "Population", "would have 'w' = 1 whether or not they were treated"),
        (EVENT_ROLES, "Treatment conditions", "'z' as assigned: '1' against '0'"),
        (EVENT_ROLES | {"outcome": "survivor_y"}, "Intercurrent events", "is 0. Any other"),
        ({"event": "status", "cause": 2}, "Intercurrent events", "while-alive.*cause 2"),
        ({"event": "cured", "horizon": 1}, "Population-level summary", "mean time up to 1"),
    ],
)
def test_estimand_attributes_follow_the_design(data, changes, attribute, expected):
    specification = ps.Model(data, **ROLES | changes).specification
    attributes = describe_estimand_attributes(
        specification.design, specification.study, specification.layout.family.horizon
    )
    assert re.search(expected, " ".join(attributes[attribute]))


def test_events_are_counted_by_arm_and_cause(data):
    roles = ROLES | {"outcome": "incomplete_y", "event": "status", "cause": 2, "horizon": 1}
    specification = ps.Model(data, **roles, missing="model").specification
    counts = count_by_arm(specification.design, specification.study, 1)
    queries = {
        "Rows": "y > 0",
        "Events of cause 1": "status == 1 and incomplete_y > 0",
        "Events of cause 2": "status == 2 and incomplete_y > 0",
        "Events of cause 2, up to 1": "status == 2 and incomplete_y <= 1",
        "Censored": "status == 0 and incomplete_y > 0",
        "Lacking 'incomplete_y'": "incomplete_y.isna()",
    }
    for label, query in queries.items():
        expected = data.query(query).groupby("z").size().tolist()
        assert counts.loc[label].tolist() == [*expected, sum(expected)]


@pytest.mark.parametrize(("column_count", "block_count"), [(7, 1), (8, 2), (40, 6)])
def test_wide_table_is_split_without_losing_a_cell(column_count, block_count):
    frame = pd.DataFrame([100_000 + np.arange(column_count)], [LONG_NAME])
    table = FormattedTable.from_frame(frame, "", (), (), "column")
    rows = [block.rows[0] for block in split_columns(table)]
    assert len(rows) == block_count
    assert all(row[0] == (LONG_NAME, "long") for row in rows)
    assert [cell.text for row in rows for cell in row[1:]] == table.rows[0][1:]


def test_rounding_error_is_printed_as_zero_but_small_units_are_kept():
    frame = pd.DataFrame({"estimate": [1.0, 3e-17], "std_error": [8.8e-17, 2e-17]})
    assert format_frame(frame)["std_error"].tolist() == ["0.00", "2e-17"]


def test_share_fixed_by_the_strata_raises_no_alert(data):
    for row_count in (297, 298, 299, 300):
        model = ps.Model(data[:row_count], outcome="y", treatment="taken", instrument="offer")
        checks = model.fit(**SETTINGS, random_seed=0).check_fit()
        row = checks.loc["share taking none, at instrument 0"]
        assert row[["observed", "std_error", "p_value"]].tolist() == [1, 0, 0.5]


def test_long_labels_stay_within_the_figure(data):
    ax = ps.balance(data, instrument="offer", covariates=[LONG_NAME, "y"]).plot()
    ax.figure.draw_without_rendering()
    assert all(ax.figure.bbox.contains(*corner) for corner in ax.get_tightbbox().corners())
    assert ax.bbox.width > 0.4 * ax.figure.bbox.width
    plt.close(ax.figure)
