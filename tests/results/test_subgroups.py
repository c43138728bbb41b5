"""`Fit.compare_subgroups`: its table, its interaction tests and its forest plot."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy import stats
from statsmodels.duration.hazard_regression import PHReg

import pstrat as ps
from pstrat.estimands.subgroups import compute_interaction_test

SETTINGS = {"draws": 500, "tune": 50, "chains": 2, "random_seed": 0, "progressbar": False}
LONG_NAME = "cost in $ at baseline, or in $ at the screening visit if that was later"
FACTORS = ["sex", "stage", LONG_NAME]
ROLES = {"treatment": "z", "instrument": "z", "covariates": FACTORS, "missing": "model"}
COLUMNS = ["estimate", "std_error", "lower", "upper", "n_obs"]


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(0), 1000
    frame = pd.DataFrame({"z": rng.integers(2, size=row_count), LONG_NAME: rng.random(row_count)})
    frame["sex"] = rng.choice(["female", "male"], row_count)
    frame["stage"] = rng.choice([1, 2, 3, np.nan], row_count, p=[0.3, 0.3, 0.3, 0.1])
    risk = 0.6 - 0.25 * frame["z"] * (frame["sex"] == "male")
    return frame.assign(y=1 * (rng.random(row_count) < risk), time=rng.exponential(size=row_count))


@pytest.fixture(scope="module")
def fit(data):
    return ps.Model(data, outcome="y", **ROLES).fit(**SETTINGS)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("scale", ["difference", "ratio", "odds_ratio"])
def test_rows_equal_those_of_effect(fit, scale):
    table = fit.compare_subgroups(FACTORS, bins={LONG_NAME: 2}, scale=scale, ci_prob=0.9)
    arguments = {"overall": {}, "sex": {"by": "sex"}, "stage": {"by": "stage"}}
    arguments[LONG_NAME] = {"by": LONG_NAME, "bins": 2}
    expected = [fit.effect(**options, scale=scale, ci_prob=0.9) for options in arguments.values()]
    np.testing.assert_array_equal(table[COLUMNS], np.vstack(expected))
    assert table.index.unique("factor").tolist() == list(arguments)


def test_counts_match_the_data(fit, data):
    table = fit.compare_subgroups("stage").iloc[1:]
    assert table.index.get_level_values("level").tolist() == ["1", "2", "3", "missing"]
    for arm, code in {"treated": 1, "control": 0}.items():
        outcomes = data[data["z"] == code].groupby("stage", dropna=False)["y"]
        assert table[f"{arm}_rows"].tolist() == outcomes.size().tolist()
        assert table[f"{arm}_events"].tolist() == outcomes.sum().tolist()


@pytest.mark.parametrize("scale", ["difference", "ratio"])
@pytest.mark.parametrize("factor", ["sex", "stage"])
def test_interaction_statistic_matches_cochrans_q(fit, data, factor, scale):
    cells = data.groupby([factor, "z"])["y"]
    means, variances = cells.mean().unstack(), (cells.sem() ** 2).unstack()
    if scale == "ratio":
        means, variances = np.log(means), variances / means**2
    effects, weights = means[1] - means[0], 1 / variances.sum(axis=1)
    expected = weights @ (effects - np.average(effects, weights=weights)) ** 2
    table = fit.compare_subgroups(factor, scale=scale)
    test = table.attrs["interaction_tests"][factor]
    assert test["df"] == len(effects) - 1
    assert np.sqrt(test["statistic"]) == pytest.approx(np.sqrt(expected), abs=0.3)
    assert table["interaction_p_value"].dropna().tolist() == [test["p_value"]]


def test_interaction_test_allows_for_covariance():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(4000, 2)) + 10 * rng.normal(size=(4000, 1))
    z_score = 3 / np.std(draws[:, 1] - draws[:, 0], ddof=1)
    test = compute_interaction_test(np.array([1.0, 4.0]), np.cov(draws.T))
    assert test == pytest.approx((z_score**2, 1, 2 * stats.norm.sf(z_score)))
    assert compute_interaction_test(np.zeros(2), np.zeros((2, 2))).df == 0


def test_parametric_model_does_not_shrink_the_test(fit, data):
    components = {"outcome_model": ps.BART(prior_scale=0.01), "family": "gaussian"}
    model = ps.Model(
        data.assign(y=data["y"] + data["time"] / 100), outcome="y", **ROLES, **components
    )
    actual, expected = (
        result.compare_subgroups("sex").attrs["interaction_tests"]["sex"]["statistic"]
        for result in (model.fit(**SETTINGS), fit)
    )
    assert actual == pytest.approx(expected, rel=0.2)


def test_censored_times_have_restricted_means_and_event_counts(data):
    data = data.assign(status=np.where(data["y"], 2, data.index % 2))
    fit = ps.Model(data, outcome="time", event="status", cause=2, horizon=1, **ROLES).fit(
        **SETTINGS
    )
    table = fit.compare_subgroups("sex")
    np.testing.assert_array_equal(table[COLUMNS][1:], fit.restricted_mean(1, by="sex"))
    assert table["treated_events"].iloc[0] == data["y"] @ data["z"]
    assert "lost to cause 2" in " ".join(table.plot().get_xlabel().split())


def test_hazard_ratios_match_cox_regression(data):
    rng = np.random.default_rng(1)
    is_male = data["sex"] == "male"
    time, censoring_time = data["time"] * (1 + data["z"] * is_male), rng.uniform(0, 4, len(data))
    data = data.assign(time=np.minimum(time, censoring_time), event=time <= censoring_time)
    data["rare"] = (data.index < 100) & ~(data["event"] & (data["z"] == 1))
    roles = ROLES | {"outcome": "time", "event": "event"}
    fit = ps.Model(data, **roles | {"covariates": ["sex"]}).fit(**SETTINGS)
    table = fit.compare_subgroups("sex", scale="hazard_ratio")
    assert table["estimate"].iloc[0] == fit.estimate_hazard_ratio().estimate
    coxes = [PHReg(g["time"], g[["z"]], g["event"]).fit() for _, g in data.groupby("sex")]
    for cox, (_, row) in zip(coxes, table[1:].iterrows(), strict=True):
        actual = np.log(row[["estimate", "lower", "upper"]].to_numpy(float))
        np.testing.assert_allclose(actual, [*cox.params, *cox.conf_int()[0]], atol=cox.bse[0] / 2)
    z_score = (coxes[0].params - coxes[1].params) / np.hypot(coxes[0].bse, coxes[1].bse)
    statistic = table.attrs["interaction_tests"]["sex"]["statistic"]
    assert np.sqrt(statistic) == pytest.approx(z_score.item(), rel=0.15)
    assert table.plot().get_xscale() == "log"

    counts = data.groupby(["z", "event"]).cumcount()
    data["small"] = counts < np.where(data["event"], 1, 10)
    fit = ps.Model(data, **roles | {"covariates": ["rare", "small"]}).fit(**SETTINGS)
    table = fit.compare_subgroups(["rare", "small"], scale="hazard_ratio")
    assert table["estimate"].isna().tolist() == [False, False, True, False, False]
    assert table["lower"].iloc[-1] == 0
    assert "rare: 1 level(s) have no hazard ratio: one arm has no event." in table.notes
    reversed_fit = fit.model.variant(levels={"z": 0}).fit(**SETTINGS)
    table = reversed_fit.compare_subgroups("small", scale="hazard_ratio")
    assert any(text.get_text().endswith("to inf)") for text in table.plot().texts)
    assert table["upper"].iloc[-1] == np.inf


def test_level_in_one_arm_has_no_estimate_and_no_test(data):
    data = data.assign(sex=np.where((data["z"] == 1) & (data.index < 20), "other", "female"))
    fit = ps.Model(data, outcome="y", **ROLES).fit(**SETTINGS | {"draws": 50})
    table = fit.compare_subgroups("sex", scale="ratio")
    assert table["estimate"].isna().tolist() == [False, False, True]
    assert table["interaction_p_value"].isna().all()
    assert "not estimable" in [text.get_text() for text in table.plot().texts]


@pytest.mark.parametrize(("scale", "axis_scale"), [("difference", "linear"), ("ratio", "log")])
def test_forest_plot_shows_the_table_within_the_figure(fit, scale, axis_scale):
    table = fit.compare_subgroups(FACTORS, scale=scale)
    ax = table.plot()
    ax.figure.draw_without_rendering()
    assert ax.get_xscale() == axis_scale
    np.testing.assert_allclose(
        ax.collections[1].get_offsets()[:, 0].compressed(), table["estimate"][1:]
    )
    boxes = [text.get_window_extent() for text in ax.texts]
    assert all(ax.figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert all(box.count_overlaps([*boxes, ax.bbox]) == 1 for box in boxes)
    assert not any(text.get_parse_math() for text in ax.texts)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"factors": "sex", "scale": "hazard_ratio"}, ValueError, "is for censored times"),
        ({"factors": []}, ValueError, "factors must name"),
        ({"factors": ["age"]}, ValueError, "'age' is not a covariate"),
        ({"factors": "sex", "bins": 2}, TypeError, "bins must be a dict"),
        ({"factors": "sex", "bins": {"stage": 2}}, ValueError, r"bins names \['stage'\]"),
        ({"factors": LONG_NAME, "bins": {LONG_NAME: 51}}, ValueError, "has 51 levels"),
    ],
)
def test_invalid_arguments_are_refused(fit, arguments, error, message):
    with pytest.raises(error, match=message):
        fit.compare_subgroups(**arguments)
