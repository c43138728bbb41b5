"""`auxiliary=` and `Fit.sensitivity(missing_shift=)`, as a user calls them."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pstrat as ps

ROLES = {"treatment": "w", "instrument": "z", "covariates": ["x"], "missing": "model"}
FIT_OPTIONS = {"draws": 300, "tune": 100, "chains": 2, "random_seed": 0, "progressbar": False}
COLUMNS = ["estimate", "std_error", "lower", "upper"]


@pytest.fixture(scope="module")
def data():
    """Compliers gain 1, all of it through `visit`. The arms lose opposite ends of `visit`."""
    rng, row_count = np.random.default_rng(0), 1200
    x, z = rng.normal(size=row_count), rng.integers(2, size=row_count)
    w = z * (rng.random(row_count) < 0.8)
    visit = w + 0.5 * x + rng.normal(size=row_count)
    y = visit + 0.5 * rng.normal(size=row_count)
    is_recorded = rng.random(row_count) < expit(1 + (2 * z - 1) * (visit - 0.4))
    frame = pd.DataFrame({"x": x, "z": z, "w": w, "visit": visit})
    return frame.assign(
        y=np.where(is_recorded, y, np.nan), event=np.where(is_recorded, y > 0, np.nan)
    )


def build_model(data, **options):
    return ps.Model(data, **{"outcome": "y", "auxiliary": ["visit"]} | ROLES | options)


@pytest.fixture(scope="module")
def fit(data):
    return build_model(data).fit(**FIT_OPTIONS)


@pytest.fixture(scope="module")
def binary_fit(data):
    return build_model(data, outcome="event", covariates=[], auxiliary=[]).fit(**FIT_OPTIONS)


def test_every_estimator_recovers_the_effect_that_complete_cases_miss(data, fit):
    complete_cases = ps.tsls(data, outcome="y", **ROLES | {"missing": "drop"})
    assert complete_cases.estimate - 1 > 3 * complete_cases.std_error
    for table in (fit.compare(), fit.effect("x", bins=2), fit.quantiles([0.5])):
        assert ((table["estimate"] - 1).abs() < 3 * table["std_error"]).all()
        assert (table["std_error"] < 0.17).all()
    assert not any("misspecified" in alert for alert in fit.alerts)


def test_results_table_lets_one_outcome_predict_another(data, fit):
    options = ROLES | {"auxiliary": ["visit"], "random_seed": 0, "progressbar": False}
    table = ps.results_table(data, outcomes=["visit", "y"], **options)
    expected = fit.compare().loc["2SLS", ["estimate", "std_error"]].tolist()
    assert table[["tsls", "tsls_std_error"]].iloc[1].tolist() == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"index=.*auxiliary="):
        ps.results_table(data, outcomes=["visit", "y"], index=True, **options)


def test_saved_fit_keeps_a_categorical_auxiliary_with_missing_values(data, tmp_path):
    grade = pd.cut(data["visit"], [-9, 0, 1, 9], labels=["low", "middle", "high"])
    graded = data.assign(grade=grade.where(data.index % 10 > 0)).head(300)
    fit = build_model(graded, auxiliary="grade").fit(**FIT_OPTIONS)
    fit.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc")
    for compute in (lambda f: f.effect("x", bins=2), lambda f: f.sensitivity(missing_shift=[1])):
        np.testing.assert_allclose(compute(loaded)[COLUMNS], compute(fit)[COLUMNS])
    assert loaded.model.variant(family="mean").specification.study.roles["auxiliary"] == ["grade"]


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda fit, data: fit.predict(data), "Fit.predict .*auxiliary"),
        (lambda fit, data: fit.importance(), "Fit.importance .*auxiliary"),
        (lambda fit, data: fit.effect(estimand="mixed"), "'mixed' .*auxiliary"),
        (lambda fit, data: fit.effect("visit"), "visit"),
    ],
)
def test_outputs_of_the_uncorrected_posterior_are_refused(fit, data, call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call(fit, data)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"missing": "drop"}, "needs missing='model'"),
        ({"missingness": "latent_ignorable"}, "needs missingness='at_random'"),
        ({"family": "gaussian"}, "gaussian family.*ignores auxiliary"),
        ({"auxiliary": ["x"]}, "'x' is used twice, as covariate and as auxiliary"),
        ({"auxiliary": ["y"]}, "'y' is used twice, as outcome and as auxiliary"),
        ({"auxiliary": ["vist"]}, "'visit'"),
        ({"auxiliary": ["is_lost"]}, "'is_lost' is missing or constant wherever 'y' is recorded"),
        ({"auxiliary": ["coded"]}, r"'coded' has the value\(s\) \[999\]"),
    ],
)
def test_invalid_auxiliaries_are_refused(data, options, pattern):
    coded = data["visit"].where(data.index % 50 > 0, 999)
    with pytest.raises(ValueError, match=pattern):
        build_model(data.assign(is_lost=data["y"].isna(), coded=coded), **options)


def test_rows_without_comparable_respondents_raise_an_alert(data, fit):
    withdrawn = data.assign(y=data["y"].where(data["visit"] < 1)).head(500)
    alerts = build_model(withdrawn).fit(**FIT_OPTIONS).alerts
    assert any("of being recorded" in alert for alert in alerts)
    assert not any("of being recorded" in alert for alert in fit.alerts)


def test_no_shift_gives_the_reported_effect(fit):
    table = fit.sensitivity(missing_shift=[-1, 0, 1])
    assert table.index.name == "missing_shift"
    np.testing.assert_allclose(table.loc[0, COLUMNS], fit.effect().iloc[0][COLUMNS], rtol=1e-12)


def test_shift_matches_the_wald_ratio_of_the_missing_indicator(data, binary_fit):
    table = binary_fit.sensitivity(missing_shift={"treated": [0, 0.1], "control": [0, -0.2]})
    missing_rates = data["event"].isna().groupby(data["z"]).mean()
    complier_share = data.loc[data["z"] == 1, "w"].mean()
    expected = [
        (t * missing_rates[1] - c * missing_rates[0]) / complier_share for t, c in table.index
    ]
    np.testing.assert_allclose(table["estimate"] - binary_fit.late.estimate, expected, atol=5e-4)


@pytest.mark.parametrize("margin", [None, 0.4])
def test_interval_ends_at_the_margin_at_each_tipping_point(fit, margin):
    points = fit.sensitivity(missing_shift=0, margin=margin).attrs["tipping_points"]
    assert points["treated"] < 0 < points["control"]
    for arm, point in points.items():
        table = fit.sensitivity(missing_shift={arm: point}, margin=margin)
        assert table["lower"].item() == pytest.approx(margin or 0, abs=1e-5)
        assert table.attrs["tipping_point"] == pytest.approx(point)


def test_binary_shifts_stay_within_the_probability_scale(binary_fit):
    table = binary_fit.sensitivity(missing_shift=True, margin=-0.9)
    assert np.ptp(table.index) == pytest.approx(1)
    assert table.attrs["tipping_points"] == {"treated": None, "control": None}
    with pytest.raises(ValueError, match=r"between -0\.\d+ and 0\.\d+ in the treated arm"):
        binary_fit.sensitivity(missing_shift=[0.9])


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"margin": 1}, "needs missing_shift"),
        ({"missing_shift": [1], "margin": [1, 2]}, "margin must be one finite number"),
        ({"missing_shift": [1], "direct_effect": [1]}, "one violation at a time"),
        ({"missing_shift": [np.nan]}, "finite numbers"),
        ({"missing_shift": {"placebo": 1}}, "keys"),
        ({"missing_shift": dict.fromkeys(["treated", "control"], range(99))}, "limit is 2,500"),
    ],
)
def test_invalid_shifts_are_refused(fit, options, pattern):
    with pytest.raises(ValueError, match=pattern):
        fit.sensitivity(**options)


def test_plots_mark_the_tipping_point_and_the_regions(fit):
    table = fit.sensitivity(missing_shift=True)
    assert table.plot().lines[-1].get_xdata()[0] == table.attrs["tipping_point"]
    ax = fit.sensitivity(missing_shift={"treated": [-5, 0, 5], "control": [-5, 0, 5]}).plot()
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels[:2] == ["interval above zero", "interval below zero"]


def test_week_20_count_is_not_adjusted_for_in_actg_175(read_public_data):
    """As a covariate it would absorb most of the effect on the count at week 96, and leave 27."""
    trial = read_public_data("actg175").query("arms < 2")
    roles = {"outcome": "cd496", "treatment": "arms", "instrument": "arms", "covariates": ["cd40"]}
    late = ps.Model(trial, **roles, missing="model", auxiliary=["cd420"]).fit(**FIT_OPTIONS).late
    assert late.estimate == pytest.approx(68, abs=late.std_error / 2)
