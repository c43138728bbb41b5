import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pstrat as ps

STRATUM_NAMES = np.array(["never_taker", "complier", "always_taker"])


def simulate_data(row_count=1200, seed=0, confounded=True):
    """Simulate a study whose effect is 1 + 2 x, plus 1 in the south. Compliance rises with x."""
    rng = np.random.default_rng(seed)
    x, noise = rng.uniform(size=(2, row_count))
    region = rng.choice(["east", "north", "south"], row_count)
    propensity_score = expit(2 * x - 1) if confounded else np.full(row_count, 0.5)
    z, uniform = rng.random(row_count) < propensity_score, rng.random(row_count)
    stratum = np.where(uniform < 0.3 + 0.5 * x, 1, np.where(rng.random(row_count) < 0.6, 0, 2))
    w = np.where(stratum == 1, z, stratum == 2)
    gain = 1 + 2 * x + (region == "south")
    y = x + 0.5 * stratum + w * gain + 0.5 * rng.normal(size=row_count)
    columns = dict(
        y=y, w=w * 1, z=z * 1, x=x, noise=noise, region=region, propensity_score=propensity_score
    )
    return pd.DataFrame(columns).assign(
        stratum=STRATUM_NAMES[stratum],
        gain=gain,
        passed=(rng.random(row_count) < expit(y - 2)) * 1,
        weight=rng.uniform(0.5, 3, row_count),
        school=rng.integers(40, size=row_count),
    )


def build_model(data, covariates=("x", "region"), glm=False, **options):
    component = ps.GLM() if glm else ps.BART(n_trees=10)
    defaults = dict(outcome="y", treatment="w", instrument="z")
    defaults |= dict(strata_model=component, outcome_model=component)
    return ps.Model(data, covariates=covariates, **defaults | options)


def fit_model(data, *args, draws=200, **options):
    sampler_options = dict(tune=150, chains=2, cores=1, random_seed=1, progressbar=False)
    return build_model(data, *args, **options).fit(draws, **sampler_options)


def compute_late_from_predictions(fit, rows, weights=1.0):
    """Return draws of the compliers' effect among `rows`, from `Fit.predict`."""
    predictions = fit.predict(rows, corrected=False)
    complier_weights = predictions.stratum_probability.sel(stratum="complier").values * np.asarray(
        weights
    )
    return (complier_weights * predictions.effect.values).sum(-1) / complier_weights.sum(-1)


@pytest.fixture(scope="session", name="compute_late_from_predictions")
def provide_compute_late_from_predictions():
    return compute_late_from_predictions


@pytest.fixture(scope="session", name="simulate_data")
def provide_simulate_data():
    return simulate_data


@pytest.fixture(scope="session", name="build_model")
def provide_build_model():
    return build_model


@pytest.fixture(scope="session", name="fit_model")
def provide_fit_model():
    return fit_model


@pytest.fixture(scope="session")
def data():
    return simulate_data()


@pytest.fixture(scope="session")
def continuous_fit(data):
    return fit_model(data, ["x", "noise", "region"], draws=500)


@pytest.fixture(scope="session")
def binary_fit(data):
    return fit_model(data, outcome="passed", weights="weight", glm=True, draws=300)


@pytest.fixture(scope="session")
def is_near_truth():
    """A function that returns whether every estimate is within 3.5 standard errors of `truth`.

    No standard error may exceed `max_std_error`, or an interval that is too wide would always pass.
    """

    def check_estimates(table, truth, max_std_error):
        is_near = np.abs(table.estimate - truth) < 3.5 * table.std_error
        return bool(np.all(is_near & (table.std_error <= max_std_error)))

    return check_estimates


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "analysis":
            item.add_marker(pytest.mark.filterwarnings("error::RuntimeWarning"))
