import pytest

from pstrat.inference.context import InferenceContext
from pstrat.inference.population import Population

from .studies import fit_model, get_complier_moments, simulate_data


@pytest.fixture(scope="session")
def trial_data():
    return simulate_data()


@pytest.fixture(scope="session")
def trial_fit(trial_data):
    """A randomised trial with one covariate."""
    return fit_model(trial_data, covariates=["x"], assignment_probability=0.5)


@pytest.fixture(scope="session")
def trial(trial_fit):
    return InferenceContext(trial_fit.posterior)


@pytest.fixture(scope="session")
def moments(trial_fit):
    return get_complier_moments(trial_fit.model)


@pytest.fixture(scope="session")
def halves(trial_data):
    """The rows with x <= 0 and those with x > 0."""
    return Population(trial_data.is_high.to_numpy())


@pytest.fixture(scope="session")
def weighted_trial(trial_data):
    fit = fit_model(trial_data, covariates=["x"], assignment_probability=0.5, weights="weight")
    return InferenceContext(fit.posterior)


@pytest.fixture(scope="session")
def poor_overlap():
    data = simulate_data(confounding=2.5)
    fit = fit_model(data, covariates=["x"], assignment_probability="propensity")
    return InferenceContext(fit.posterior)
