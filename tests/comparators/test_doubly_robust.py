import doubleml
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.stats import chi2
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pstrat as ps
from pstrat.comparators.learners import Parametric, Stack
from pstrat.comparators.scores import compute_aipw_score

ATE_ROLES = {"outcome": "y", "treatment": "z", "covariates": ["a", "b"]}
FAST_LEARNERS = {f"{role}_learner": Parametric() for role in ("outcome", "treatment", "propensity")}
FOREST_OPTIONS = {"n_estimators": 3, "min_samples_leaf": 10, "random_state": 1}
LEARNERS = [
    (LinearRegression(), LogisticRegression()),
    (RandomForestRegressor(**FOREST_OPTIONS), RandomForestClassifier(**FOREST_OPTIONS)),
]


def fit_doubleml(model, folds):
    splits = [[(np.flatnonzero(f != k), np.flatnonzero(f == k)) for k in range(3)] for f in folds]
    return model.set_sample_splitting(splits).fit()


@pytest.mark.filterwarnings("ignore:Propensity predictions")
@pytest.mark.parametrize(("regressor", "classifier"), LEARNERS)
@pytest.mark.parametrize(("n_repeats", "binary", "one_sided"), [(1, False, True), (2, True, False)])
def test_dml_and_aipw_match_doubleml(
    make_trial, roles, regressor, classifier, n_repeats, binary, one_sided
):
    data, rng = make_trial(), np.random.default_rng(0)
    data["a"] = data.a + 2 * data.z * (data.a > 1)  # some propensities to truncate
    if binary:
        data["y"], regressor = (data.y > 2).astype(int), classifier
    if one_sided:
        data["w"] *= data.z
    folds = [rng.permutation(len(data)) % 3 for _ in range(n_repeats)]
    options = {"outcome_learner": regressor, "propensity_learner": classifier, "folds": folds}
    late = doubleml.DoubleMLIIVM(
        doubleml.DoubleMLData(data, "y", "w", ["a", "b"], "z"),
        *(regressor, classifier, classifier),
        subgroups={"always_takers": not one_sided, "never_takers": True},
    )
    ate = doubleml.DoubleMLIRM(
        doubleml.DoubleMLData(data, "y", "z", ["a", "b"]), regressor, classifier
    )
    result = ps.dml(data, **roles, **options, treatment_learner=classifier, std_errors="classical")
    for actual, reference in [(result, late), (ps.aipw(data, **ATE_ROLES, **options), ate)]:
        fit_doubleml(reference, folds)
        assert actual.estimate == pytest.approx(reference.coef[0], rel=1e-9)
        assert actual.std_error == pytest.approx(reference.se[0], rel=1e-9)
    if n_repeats == 1:
        # DoubleML leaves the score's variance uncentred, which moves the critical value.
        critical = chi2.ppf(0.95, 1)
        confidence_set = result.anderson_rubin(chi2.cdf(critical / (1 - critical / len(data)), 1))
        np.testing.assert_allclose(confidence_set.intervals, late.robust_confset(), rtol=1e-8)


def test_score_broadcasts_over_draws():
    y, z = np.array([3.0, 1.0]), np.array([1, 0], dtype=np.int8)
    scores = compute_aipw_score(y, z, 0.25, np.array([[2.0], [3.0]]), np.array([[0.0], [1.0]]))
    np.testing.assert_allclose(scores, [[2 + 4, 2 - 4 / 3], [2, 2]])


@pytest.mark.parametrize(
    "design", [{}, {"weights": "v", "cluster": "g", "assignment_probability": "p"}]
)
def test_without_covariates_all_agree_with_wald(make_trial, design):
    data, roles = make_trial(), {"outcome": "y", "treatment": "w", "instrument": "z"}
    wald = ps.wald(data, **roles, **design)
    itt = ps.wald(data.assign(w=data.z), **roles, **design)
    pairs = [(f(data, **roles, **design), wald) for f in (ps.dml, ps.kappa, ps.tsls)]
    for f in (ps.aipw, ps.ipw, ps.outcome_regression):
        pairs.append((f(data, outcome="y", treatment="z", **design), itt))
    for result, expected in pairs:
        assert result.estimate == pytest.approx(expected.estimate, rel=1e-9)
        # Averaged scores divide by the total weight and Wald by each arm's, equal if fitted.
        assert result.std_error == pytest.approx(expected.std_error, rel=0.1 if design else 1e-9)


def test_singly_robust_estimators_match_reference_formulas(make_trial):
    data = make_trial(3000)
    x, treated = sm.add_constant(data[["a", "b"]]), data.z == 1
    fits = [sm.OLS(data.y[rows], x[rows]).fit(cov_type="HC0") for rows in (~treated, treated)]
    centre = x.mean()
    regression = ps.outcome_regression(data, **ATE_ROLES, folds=3)
    std_error = np.sqrt(sum(centre @ fit.cov_params() @ centre for fit in fits))
    expected = centre @ (fits[1].params - fits[0].params)
    assert regression.estimate == pytest.approx(expected, abs=0.2 * std_error)
    assert regression.std_error == pytest.approx(std_error, rel=0.15)

    # With perfect compliance, kappa is the same normalised IPW, with an analytic error.
    exact = ps.kappa(data.assign(i=data.z), **ATE_ROLES, instrument="i", propensity="logit")
    ipw = ps.ipw(data, **ATE_ROLES, folds=3)
    assert ipw.estimate == pytest.approx(exact.estimate, abs=0.3 * exact.std_error)
    assert ipw.std_error == pytest.approx(exact.std_error, rel=0.15)
    assert (ipw.estimand, regression.estimand) == ("ATE", "ATE")


def test_bootstrap_resamples_whole_clusters(make_trial):
    data = make_trial(200).assign(g=range(200))
    copied = data.loc[data.index.repeat(9)]
    single = ps.outcome_regression(data, **ATE_ROLES)
    assert ps.outcome_regression(copied, **ATE_ROLES, cluster="g").std_error == pytest.approx(
        single.std_error, rel=0.25
    )


def test_folds_are_stratified_repeated_and_keep_clusters_whole(make_trial, roles):
    data = make_trial()
    folds = ps.dml(data, **roles, **FAST_LEARNERS, n_repeats=2).folds
    assert (folds[0] != folds[1]).mean() > 0.5
    counts = data.assign(fold=folds[0]).groupby(["z", "w", "fold"]).size().unstack()
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 1
    folds = ps.dml(data, **roles, **FAST_LEARNERS, cluster="g").folds
    assert data.assign(fold=folds[0]).groupby("g").fold.nunique().max() == 1


def test_held_out_predictions_do_not_depend_on_their_fold(make_trial, roles):
    data = make_trial(200)
    folds = np.arange(200) % 2
    changed = data.assign(y=data.y + 50 * (folds == 0))
    before, after = (ps.dml(d, **roles, folds=folds).nuisances[0].outcome for d in (data, changed))
    np.testing.assert_array_equal(before[:, folds == 0], after[:, folds == 0])
    assert (after - before)[:, folds == 1].min() > 40


def test_stack_weights_the_correctly_specified_learner():
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(-1, 1, (3000, 3)), rng.normal(0, 0.3, 3000)
    assert Stack().fit(x, x.sum(axis=1) + noise).ensemble_weights_[1] > 0.7
    assert Stack().fit(x, np.abs(x[:, 0]) + (x[:, 1] > 0) + noise).ensemble_weights_[2] > 0.7


def test_stack_does_not_overfit_clusters():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 20)
    x, arm = rng.normal(size=(100, 5))[groups], rng.integers(0, 2, 100)[groups]
    assert (
        Stack().fit(x, arm, groups=groups).ensemble_weights_[2]
        < 0.5
        < Stack().fit(x, arm).ensemble_weights_[2]
    )


def test_parametric_matches_statsmodels(make_trial):
    data = make_trial()
    x = sm.add_constant(data[["a", "b"]])
    for target, family in [("y", sm.families.Gaussian()), ("w", sm.families.Binomial())]:
        expected = sm.GLM(data[target], x, family, var_weights=data.v).fit().predict()
        model = Parametric(penalty=0).fit(data[["a", "b"]], data[target], data.v)
        np.testing.assert_allclose(model.predict(data[["a", "b"]]), expected, atol=1e-6)


def test_default_dml_removes_confounding_that_biases_tsls(make_trial, roles):
    data, rng = make_trial(4000), np.random.default_rng(1)
    data["z"] = (rng.random(4000) < np.where(data.a.abs() > 0.7, 0.8, 0.2)).astype(int)
    data["w"] = data.z * (rng.random(4000) < 0.7)
    data["y"] = 2 * data.w + 2 * data.a.abs() + rng.normal(size=4000)
    result = ps.dml(data, **roles)
    assert abs(result.estimate - 2) < 3 * result.std_error < 0.3
    assert ps.tsls(data, **roles).estimate > 3


def test_truncated_lists_row_labels(make_trial, roles):
    data = make_trial().rename(index="row {}".format)
    result = ps.dml(data, **roles, **FAST_LEARNERS, truncate=0.2)
    extreme = np.abs(result.nuisances[0].propensity - 0.5) > 0.3
    assert extreme.any()
    assert list(result.truncated) == list(data.index[extreme])
    assert f"in {extreme.sum()} of 400 rows" in result.notes[0]


def test_weights_are_passed_to_pipelines_and_searches(make_trial):
    def estimate_ate(learner):
        options = {"outcome_learner": learner, "assignment_probability": "p", "weights": "v"}
        return ps.aipw(make_trial(), **ATE_ROLES, **options).estimate

    expected = estimate_ate(LinearRegression())
    search = GridSearchCV(Ridge(), {"alpha": [1e-9, 1e9]}, cv=2)
    assert estimate_ate(make_pipeline(StandardScaler(), LinearRegression())) == pytest.approx(
        expected
    )
    assert estimate_ate(search) == pytest.approx(expected)
    with pytest.raises(ValueError, match="takes no sample_weight"):
        estimate_ate(KNeighborsRegressor())


def test_unseeded_learners_are_seeded_without_mutation(make_trial):
    forest = RandomForestRegressor(n_estimators=2)
    options = {"outcome_learner": forest, "assignment_probability": "p"}
    first, second, other = (
        ps.aipw(make_trial(), **ATE_ROLES, **options, random_seed=s) for s in (1, 1, 2)
    )
    assert first.estimate == second.estimate != other.estimate
    assert forest.random_state is None
    assert not hasattr(forest, "estimators_")


class NanRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        return self

    def predict(self, X):
        return np.full(len(X), np.nan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": [0, 1]}, "each of the 400 rows"),
        ({"folds": np.zeros(400)}, "nothing to train on"),
        ({"folds": np.arange(400) % 2, "cluster": "g"}, "splits a cluster"),
        ({"folds": np.arange(400) % 2, "n_repeats": 3}, "one labelling per repeat"),
        ({"n_repeats": 0}, "at least 1"),
        ({"truncate": 0.5}, "below 0.5"),
        ({"outcome_learner": LogisticRegression()}, "is a classifier"),
        ({"outcome_learner": Ridge}, "scikit-learn estimator"),
        ({"outcome_learner": NanRegressor()}, "not finite"),
        ({"propensity_learner": KNeighborsRegressor(1), "truncate": 0}, "are 0 or 1"),
        ({"assignment_probability": "p"}, "neither fitted nor truncated"),
    ],
)
def test_invalid_options_raise(make_trial, roles, options, message):
    with pytest.raises(ValueError, match=message):
        ps.dml(make_trial(), **roles, **FAST_LEARNERS | options)


def test_option_of_another_estimator_raises(make_trial):
    with pytest.raises(TypeError, match="no option 'instrument'"):
        ps.aipw(make_trial(), **ATE_ROLES, instrument="w")
    with pytest.raises(TypeError, match="no option 'outcome_learner'"):
        ps.ipw(make_trial(), **ATE_ROLES, outcome_learner=Ridge())
