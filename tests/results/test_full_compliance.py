"""One column as both treatment and instrument: its estimates, wording and refusals."""

import re

import numpy as np
import pandas as pd
import pytest

import pstrat as ps
from pstrat.designs.capabilities import UnsupportedEstimandError

SETTINGS = {"draws": 100, "tune": 50, "chains": 2, "random_seed": 0, "progressbar": False}
ROLES = {"outcome": "y", "treatment": "z", "instrument": "z"}
ARMS = ["placebo", "low", "high"]
NONCOMPLIANCE_WORDS = re.compile(r"complier|LATE|Exclusion|Monotonicity|2SLS|Who complies")


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(0), 300
    frame = pd.DataFrame({name: rng.integers(2, size=row_count) for name in ("z", "other")})
    frame["x"], frame["code"] = rng.normal(size=row_count), rng.integers(3, size=row_count)
    frame["y"] = frame["x"] + frame["z"] + frame["code"] ** 2 + rng.normal(size=row_count)
    return frame.assign(copy=frame["z"], arm=np.array(ARMS)[frame["code"]])


@pytest.fixture(scope="module")
def fit(data):
    return ps.Model(data, **ROLES, covariates=["x"]).fit(**SETTINGS)


@pytest.fixture(scope="module")
def copied_fit(data):
    return ps.Model(data, **ROLES | {"treatment": "copy"}, covariates=["x"]).fit(**SETTINGS)


def test_draws_equal_those_of_a_copied_column(fit, copied_fit):
    np.testing.assert_allclose(fit.late.draws, copied_fit.late.draws)
    assert fit.summary().index.tolist() == ["treatment effect", "mean, treated", "mean, control"]
    assert copied_fit.summary().index[0] == "LATE"


def test_outputs_do_not_mention_compliers(fit, data, tmp_path):
    fit.report(tmp_path / "report.html")
    page = re.sub(r'src="[^"]*"', "", (tmp_path / "report.html").read_text())
    outputs = [fit.model, fit.late, fit.effect("x"), fit.quantiles(), fit.importance()]
    outputs.append(fit.transport(data.assign(x=data["x"] + 2), trim=0.01))
    assert not NONCOMPLIANCE_WORDS.findall("\n".join([page, *map(repr, outputs)]))
    assert fit.compare().index[2:].tolist() == ["Least squares", "IPW", "AIPW"]


def test_copied_column_prints_no_rounding_error(copied_fit, tmp_path):
    copied_fit.report(tmp_path / "report.html")
    page = re.sub(r'src="[^"]*"', "", (tmp_path / "report.html").read_text())
    assert "Who complies" not in page
    assert not re.findall(r"\de-1\d", page + repr(copied_fit.instrument_strength()))
    assert not copied_fit.check_fit().index.str.contains("mean of treatment").any()


def test_saved_fit_keeps_the_design(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc")
    assert repr(loaded) == repr(fit)
    assert loaded.model.variant(outcome_model=ps.GLM()).strata == ("everyone",)


@pytest.mark.parametrize("method", ["profile", "instrument_strength", "inequalities"])
def test_noncompliance_outputs_are_refused(fit, method):
    with pytest.raises(UnsupportedEstimandError, match=f"Fit.{method} needs noncompliance"):
        getattr(fit, method)()


@pytest.mark.parametrize("name", ["wald", "tsls", "kappa", "dml", "estimate_iv"])
def test_comparators_give_the_difference_of_means(data, name):
    result = getattr(ps, name)(data, **ROLES)
    assert result.estimand == "Treatment effect"
    expected = data.groupby("z")["y"].mean().diff()[1]
    assert result.estimate == pytest.approx(expected, abs=0.05 * result.std_error)


def test_results_table_has_no_duplicate_column(data):
    roles = {"treatment": "z", "instrument": "z", "covariates": ["x"]}
    table = ps.results_table(data, outcomes=["y"], **roles, random_seed=0, progressbar=False)
    assert table.columns[:4].tolist() == ["control_mean", "itt", "itt_std_error", "posterior"]
    tsls = ps.tsls(data, outcome="y", **roles)
    assert table.loc["y", ["itt", "p_value"]].tolist() == pytest.approx(
        [tsls.estimate, tsls.p_value]
    )
    assert not NONCOMPLIANCE_WORDS.findall(table.to_markdown())
    assert table.plot().get_legend().get_texts()[1].get_text() == "least squares"


@pytest.mark.parametrize(
    ("column", "levels", "labels"), [("arm", {"arm": ARMS}, ARMS), ("code", None, "012")]
)
def test_each_arm_is_compared_with_the_first(data, column, levels, labels):
    model = ps.Model(data, outcome="y", treatment=column, instrument=column, levels=levels)
    effects = model.variant().fit(**SETTINGS).summary()["estimate"]
    means = data.groupby("code")["y"].mean()
    for arm in (1, 2):
        actual = effects[f"effect of {labels[arm]} against {labels[0]}"]
        assert actual == pytest.approx(means[arm] - means[0], abs=0.01)


def test_factorial_trial_has_main_effects(data):
    columns = ["z", "other"]
    fit = ps.Model(data, outcome="y", treatment=columns, instrument=columns).fit(**SETTINGS)
    means = data.groupby(columns)["y"].mean()
    expected = (means[1] - means[0]).mean()
    assert fit.summary().loc["effect of z", "estimate"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"instrument": None}, TypeError, "pass it as both: instrument='z'. If it was not"),
        ({"treatment": "arm", "instrument": "arm"}, ValueError, "control arm of 'arm'"),
        ({"strata": ["complier"]}, ValueError, "only one stratum"),
        ({"principal_ignorability": True}, ValueError, "only one stratum"),
        ({"instrument": ["z", "other"]}, ValueError, "used twice"),
        ({"covariates": ["z"]}, ValueError, "used twice"),
        ({"treatment": "x", "instrument": "x"}, ValueError, "at most 12 arms"),
    ],
)
def test_invalid_roles_are_refused(data, changes, error, message):
    with pytest.raises(error, match=message):
        ps.Model(data, **ROLES | changes)


def test_tsls_does_not_read_arm_codes_as_a_dose(data):
    with pytest.raises(ValueError, match="Compare two at a time"):
        ps.tsls(data, outcome="y", treatment="code", instrument="code")
