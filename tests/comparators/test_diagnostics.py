import numpy as np
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.metrics import r2_score, root_mean_squared_error
from sklearn.neighbors import KNeighborsRegressor

import pstrat as ps
from pstrat.comparators.learners import Parametric

MATHTEXT_COLUMN = r"$\pay in $"


@pytest.fixture(scope="module")
def data(make_trial):
    return make_trial(2000).rename(columns={"a": MATHTEXT_COLUMN})


def fit_dml(data, **learners):
    fast_learners = {
        f"{role}_learner": Parametric() for role in ("outcome", "treatment", "propensity")
    }
    roles = {
        "outcome": "y",
        "treatment": "w",
        "instrument": "z",
        "covariates": [MATHTEXT_COLUMN, "b"],
    }
    return ps.dml(data, **roles, **fast_learners | learners)


@pytest.mark.parametrize("name", ["overlap", "weight_tails", "balance", "calibration", "stability"])
def test_correct_nuisances_give_no_alert_and_plot(data, name):
    table = getattr(fit_dml(data), name)()
    assert isinstance(table, ps.Table)
    assert not table.alerts
    assert np.isfinite(table.to_numpy(float)).all()
    np.ravel(table.plot())[0].figure.canvas.draw()


def test_tables_match_reference_formulas(data):
    result, treated = fit_dml(data), data.z.to_numpy() == 1
    propensity, treated_mean = (
        result.nuisances[0].propensity[treated],
        result.nuisances[0].outcome[1, treated],
    )
    assert result.overlap().loc["instrument = 1", "median"] == pytest.approx(np.median(propensity))
    effective_size = np.sum(1 / propensity) ** 2 / np.sum(propensity**-2)
    assert result.weight_tails().loc["instrument = 1", "effective_rows"] == pytest.approx(
        effective_size
    )
    arms = data.groupby("z")[MATHTEXT_COLUMN]
    difference = arms.mean().diff().iloc[1] / arms.var(ddof=0).mean() ** 0.5
    assert result.balance().loc[MATHTEXT_COLUMN, "before"] == pytest.approx(difference)
    row, y = result.calibration().loc["outcome", "instrument = 1"], data.y[treated]
    assert row["rmse"] == pytest.approx(root_mean_squared_error(y, treated_mean))
    assert row["r_squared"] == pytest.approx(r2_score(y, treated_mean))
    assert row["slope"] == pytest.approx(np.polyfit(treated_mean, y, 1)[0])


def test_misspecified_nuisances_give_alerts(data):
    assert MATHTEXT_COLUMN in fit_dml(data, propensity_learner=DummyRegressor()).balance().alerts[0]
    overfitted = fit_dml(data, propensity_learner=KNeighborsRegressor(3))
    assert "extreme" in overfitted.overlap().alerts[0]
    assert "count as only" in overfitted.weight_tails().alerts[0]
    assert "propensity learner" in overfitted.calibration().alerts[0]
    table = fit_dml(data).stability({"constant": DummyRegressor()}, seeds=[], truncations=[])
    assert "learner, constant" in table.alerts[0]


def test_stability_rows_match_direct_refits(data):
    table = fit_dml(data).stability({}, seeds=[7], truncations=[0.3])["estimate"]
    assert table["fold seed", "7"] == fit_dml(data, random_seed=7).estimate
    assert table["truncation", "0.3"] == fit_dml(data, truncate=0.3).estimate
    assert table.nunique() == 3
