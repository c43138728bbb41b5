"""Custom scikit-learn learners, and covariates with sentinel values or rare levels."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import StackingRegressor, VotingRegressor
from sklearn.linear_model import LassoCV, LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.tree import DecisionTreeRegressor

import pstrat as ps

LOGISTIC_LEARNERS = dict(
    treatment_learner=LogisticRegression(), propensity_learner=LogisticRegression()
)


@pytest.mark.parametrize("code", [-999, 999_999, 99_999_999])
def test_sentinel_value_raises_and_if_accepted_does_not_bias_forest(code, make_trial, roles):
    clean = make_trial(2000)
    coded = clean.assign(a=clean.a.mask(clean.index % 100 == 0, code))
    for estimator in (ps.dml, ps.tsls, ps.kappa, ps.Model):
        with pytest.raises(ValueError, match=f"'a'.*{code}.*nonresponse codes"):
            estimator(coded, **roles)
    roles["levels"] = {"a": float}
    actual, expected = ps.dml(coded, **roles), ps.dml(clean, **roles)
    assert actual.estimate == pytest.approx(expected.estimate, abs=0.6 * expected.std_error)


def test_training_rows_are_not_sorted_by_outcome(make_trial, roles):
    correlations = []

    class RecordingRegressor(RegressorMixin, BaseEstimator):
        def fit(self, x, y):
            correlations.append(np.corrcoef(y, np.arange(len(y)))[0, 1])
            return self

        def predict(self, x):
            return np.zeros(len(x))

    ps.dml(
        make_trial(2000).sort_values("y"),
        **roles,
        outcome_learner=RecordingRegressor(),
        **LOGISTIC_LEARNERS,
    )
    assert len(correlations) == 10 and np.abs(correlations).max() < 0.15


@pytest.mark.parametrize(
    "learner",
    [
        LassoCV(cv=KFold(3, shuffle=True)),
        GridSearchCV(DecisionTreeRegressor(), {"max_depth": [2, 3, 4]}, cv=KFold(2, shuffle=True)),
    ],
    ids=["lasso", "search"],
)
def test_shuffled_inner_folds_are_seeded(learner, make_trial, roles):
    estimates = {
        ps.dml(make_trial(), **roles, outcome_learner=learner, **LOGISTIC_LEARNERS).estimate
        for _ in range(3)
    }
    assert len(estimates) == 1 and learner.cv.random_state is None


@pytest.mark.parametrize(
    "learner",
    [
        VotingRegressor([("line", LinearRegression())]),
        TransformedTargetRegressor(LinearRegression(), func=np.negative, inverse_func=np.negative),
        StackingRegressor([("line", LinearRegression())], LinearRegression()),
    ],
    ids=["voting", "transformed", "stacking"],
)
def test_weights_are_passed_to_meta_estimators(learner, make_trial, roles):
    def fit_dml(outcome_learner):
        return ps.dml(
            make_trial(2000),
            **roles,
            weights="v",
            outcome_learner=outcome_learner,
            **LOGISTIC_LEARNERS,
        )

    # Stacking slightly rescales the linear predictions.
    tolerance = 2e-3 if isinstance(learner, StackingRegressor) else 1e-9
    assert fit_dml(learner).estimate == pytest.approx(
        fit_dml(LinearRegression()).estimate, abs=tolerance
    )


def test_kappa_reports_singleton_level_as_violation(make_trial, roles):
    data = make_trial().assign(
        ward=lambda d: np.where(d.index == 7, "annex", np.where(d.g % 2, "n", "s"))
    )
    roles["covariates"] += ["ward"]
    result = ps.kappa(data, **roles)
    assert result.violations.tolist() == [7] and "annex" in " ".join(result.notes)
    assert result.estimate == pytest.approx(ps.kappa(data.drop(7), **roles).estimate)


def test_kappa_matches_tsls_on_surgery_simulations():
    """The confounding is nonlinear, so kappa and 2SLS share a bias and can be compared."""
    samples = [ps.simulation.simulate("surgery", random_seed=seed) for seed in range(150)]
    differences = [
        ps.kappa(s.data, **s.roles).estimate - ps.tsls(s.data, **s.roles).estimate for s in samples
    ]
    assert abs(np.mean(differences)) < 0.02 and np.abs(differences).max() < 0.5
