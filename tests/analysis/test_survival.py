"""The outputs of censored times: published figures, limits of follow-up, and their agreement."""

import pickle

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg

import pstrat as ps
from pstrat.estimands.hazard_ratio import solve_hazard_ratios

SAMPLER = {"draws": 300, "tune": 100, "chains": 2, "random_seed": 0, "progressbar": False}
ROLES = {"treatment": "w", "instrument": "z"}
TIME_ROLES = ROLES | {"outcome": "time", "event": "status"}


@pytest.fixture(scope="module")
def trial():
    """Whole-number times from 0, and two causes. The late site is followed to 4, the other to 8."""
    rng, row_count = np.random.default_rng(0), 900
    z, is_late = rng.integers(2, size=(2, row_count))
    w = z * (rng.random(row_count) < 0.8)
    times = np.floor(rng.exponential(np.where(w, 16, 7)))
    ends = np.minimum(np.floor(rng.exponential(20, row_count)), np.where(is_late, 4, 8))
    causes = np.where(is_late | (rng.random(row_count) < 0.7), 1, 2)
    columns = {"time": np.minimum(times, ends), "status": causes * (times <= ends)}
    return pd.DataFrame(columns).assign(z=z, w=w, site=np.where(is_late, "late", "early"))


@pytest.fixture(scope="module")
def fit(trial):
    return ps.Model(trial, **TIME_ROLES, cause=1, covariates=["site"], horizon=6).fit(**SAMPLER)


def test_incidences_and_survival_sum_to_one(fit):
    tables = [fit.survival(range(9))]
    tables += [fit.estimate_cumulative_incidence(range(9), cause) for cause in (1, 2)]
    np.testing.assert_allclose(sum(table["treated"] for table in tables), 1)
    assert tables[0]["control"][0.0] < 0.95


@pytest.mark.parametrize(("horizon", "cause"), [(6, 1), (3, 1), (8, 2)])
def test_time_lost_is_the_area_under_the_incidence(fit, horizon, cause):
    area = fit.estimate_cumulative_incidence(range(horizon), cause)["estimate"].sum()
    row = fit.restricted_mean(horizon, cause=cause).iloc[0]
    assert abs(row["estimate"] - area) < 0.02 * row["std_error"]


def test_the_primary_effect_is_on_the_time_lost(fit):
    assert fit.late.estimand == "LATE on the restricted mean time lost to cause 1 up to 6"
    assert fit.restricted_mean(6)["estimate"].item() == fit.late.estimate < 0


def test_quantiles_invert_the_incidence_or_are_not_reached(fit):
    table, curve = fit.quantiles([0.3, 0.9]), fit.estimate_cumulative_incidence(range(9))
    assert table["control"][0.3] == curve.index[curve["control"] >= 0.3][0]
    unreached = table.loc[0.9]
    assert unreached[["estimate", "treated", "control"]].isna().all()
    assert unreached[["treated_lower", "treated_upper"]].tolist() == [8, np.inf]
    assert "not reached by the end of follow-up, 8" in table.notes[-1]
    assert [text.get_text() for text in table.plot().texts][-1] == "not reached"


def test_ratio_compares_the_risks(fit):
    row = fit.survival(5, scale="ratio").iloc[0]
    assert row["estimate"] == pytest.approx((1 - row["treated"]) / (1 - row["control"]))
    assert 0 < row["lower"] < row["estimate"] < row["upper"] < 1


def test_a_group_has_no_estimate_beyond_its_follow_up(fit):
    table = fit.survival([4, 6], by="site")
    assert table["estimate"].isna().tolist() == [False, False, False, True]
    assert fit.restricted_mean(6, by="site")["estimate"].isna().tolist() == [False, True]
    assert fit.restricted_mean(4, by="site")["estimate"].notna().all()


def test_a_group_without_events_has_an_open_interval(fit):
    row = fit.estimate_cumulative_incidence(3, cause=2, by="site").loc["late"].iloc[0]
    assert row["treated"] < 0.005 < row["treated_upper"]


def test_plot_has_steps_and_the_numbers_at_risk(fit, trial):
    table = pickle.loads(pickle.dumps(fit.survival()))
    expected = np.sum((trial.w == 1) & (trial.time >= 4))
    assert table["treated_at_risk"][4.0] == expected
    ax = table.plot()
    assert {line.get_drawstyle() for line in ax.lines} == {"steps-post"}
    assert [text.xy[0] for text in ax.texts if text.get_text() == str(expected)] == [4]
    assert [ax.get_title("left") for ax in fit.survival(by="site").plot()] == [
        "site: early",
        "site: late",
    ]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("survival", {"times": 8.5}, "runs from 0 to 8"),
        ("survival", {"times": ["5"]}, "must be numbers"),
        ("survival", {"times": np.zeros(1001)}, "at most 1,000"),
        ("survival", {"scale": "odds_ratio"}, "scale"),
        ("restricted_mean", {"horizon": 9}, "ends at 8"),
        ("estimate_hazard_ratio", {"horizon": True}, "must be positive"),
        ("estimate_cumulative_incidence", {"cause": 3}, r"causes are \[1, 2\]"),
    ],
)
def test_invalid_arguments_are_refused(fit, method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(fit, method)(**arguments)


def test_competing_risks_survive_saving_and_refuse_a_parametric_family(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc")
    assert loaded.estimate_hazard_ratio().estimate == fit.estimate_hazard_ratio().estimate
    with pytest.raises(ValueError, match="cannot take cause=1"):
        loaded.model.variant(family="weibull")


def test_hazard_ratio_is_coxs_with_efron_ties():
    rng, arms = np.random.default_rng(1), np.arange(4000) % 2
    times = np.ceil(rng.weibull(np.where(arms, 2, 0.8)) * 2).clip(max=5)
    risks = np.array([[np.mean(times[arms == arm, None] <= range(5), axis=0)] for arm in (1, 0)])
    expected = PHReg(times, arms, status=times < 5, ties="efron").fit().params
    actual = solve_hazard_ratios(risks, np.diff(risks, prepend=0))
    np.testing.assert_allclose(np.log(actual[0]), expected, atol=1e-3)


def test_results_table_takes_events_by_outcome(trial):
    data = trial.assign(score=trial.time % 3)
    options = ROLES | {"outcomes": ["time", "score"], "cause": 1, "horizon": 6}
    table = ps.results_table(
        data, **options, event={"time": "status"}, random_seed=0, progressbar=False
    )
    expected = ps.wald(data, **TIME_ROLES, cause=1, horizon=6)
    assert table["tsls"]["time"] == pytest.approx(expected.estimate)
    assert table["tsls"]["score"] == pytest.approx(ps.tsls(data, outcome="score", **ROLES).estimate)
    assert "time lost to cause 1 up to 6" in table.notes[-1]
    with pytest.raises(TypeError, match="must be a dict by outcome"):
        ps.results_table(data, **options, event="status")
    with pytest.raises(ValueError, match="cannot average the censored times"):
        ps.results_table(data, **options, event={"time": "status"}, index=True)


def test_colon_trial_matches_kaplan_meier_and_cox(read_public_data):
    data = read_public_data("colon").query("rx != 'Lev'").assign(z=lambda d: d.rx != "Obs")
    roles = {"outcome": "death_days", "instrument": "z", "event": "died", "horizon": 1826}
    itt = ps.itt(data, **roles, std_errors="classical")
    assert (itt.estimate, itt.std_error) == pytest.approx((111.440, 47.015), abs=5e-4)
    fit = ps.Model(data, **roles, treatment="z").fit(**SAMPLER)
    curves = fit.survival([1826, 3000])
    np.testing.assert_allclose(curves[["treated", "control"]].iloc[0], [0.634015, 0.525669], 1e-4)
    assert curves["control"][3000.0] == pytest.approx(0.41, abs=0.005)
    assert fit.quantiles(0.25)["treated"].item() == pytest.approx(977, abs=10)
    assert fit.estimate_hazard_ratio().estimate == pytest.approx(0.6888, abs=0.005)


def test_actg_trial_matches_each_cells_kaplan_meier(read_public_data):
    data = read_public_data("actg175").query("arms < 2").eval("adhered = arms * (1 - offtrt)")
    roles = {"outcome": "days", "treatment": "adhered", "instrument": "arms", "event": "cens"}
    for estimator in (ps.wald, ps.tsls):
        assert estimator(data, **roles, horizon=1000).estimate == pytest.approx(136.8488, abs=1e-4)
