import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix


@pytest.mark.parametrize(
    "formula",
    [
        "age + I(age**2) + np.log1p(age)",
        "~ site * age - 1",
        "smoker * log(age) + C(smoker):site",
        "C(smoker):age",
        "C(smoker) * age",
        "bs(age, df=5) + site",
        "bs(age, knots=[40, 70], degree=2)",
        "cr(age, df=4):site",
        "poly(age, 3)",
        "scale(age):center(age)",
        "(age + site + smoker)**2",
        "I((age > 50) & (site == 'north')) + {age // 10}",
    ],
)
def test_formulas_span_what_formulaic_builds(trial, prepare_checked, formula):
    study = prepare_checked(trial, covariates=formula)
    ones = np.ones((200, 1))
    actual = np.hstack([ones, study.covariates])
    expected = np.hstack([ones, np.asarray(model_matrix(formula, trial), dtype=float)])
    ranks = [np.linalg.matrix_rank(m) for m in (actual, expected, np.hstack([actual, expected]))]
    assert len(set(ranks)) == 1
    # New rows reuse the fitted knots, moments and levels.
    np.testing.assert_allclose(
        study.encoder.transform(trial[5:7]), study.covariates[5:7], atol=1e-12
    )


def test_names_that_need_quoting_or_shadow_functions(trial, prepare_checked):
    data = trial.assign(**{"pay ($)": trial.age, "log": trial.age.astype(np.int8)})
    study = prepare_checked(data, covariates="sqrt(`pay ($)`) + Q('pay ($)') + log(log * log)")
    expected = np.column_stack([np.sqrt(trial.age), trial.age, np.log(trial.age**2)])
    np.testing.assert_allclose(study.covariates, expected)
    assert study.encoder.sources == ("pay ($)", "log")


def test_c_declares_a_category(trial, prepare_checked):
    data = trial.assign(zip=trial.site.map({"east": "02139", "north": "10001", "south": "94110"}))
    assert prepare_checked(data, covariates="C(zip)").covariate_names[0] == "C(zip)[02139]"


def test_comparisons_follow_folded_labels(trial, prepare_checked):
    data = trial.assign(smoker=trial.smoker.map({True: "Yes", False: "No"}))
    study = prepare_checked(data, covariates="I(smoker == 'Yes') + I(site in ['east', 'south'])")
    expected = np.column_stack([trial.smoker, trial.site != "north"])
    np.testing.assert_array_equal(study.covariates, expected)
    np.testing.assert_array_equal(study.encoder.transform(data[:1]), expected[:1])


def test_formula_terms_get_missingness_indicators(trial, prepare_checked):
    data = trial.assign(age=trial.age.where(trial.index > 0))
    study = prepare_checked(data, covariates="poly(age, 2) + C(age > 50)", missing="model")
    x = pd.DataFrame(study.covariates, columns=study.covariate_names)
    assert x.filter(like="is missing").sum().tolist() == [1, 1]
    np.testing.assert_array_equal(study.encoder.transform(data[:1]), study.covariates[:1])


@pytest.mark.parametrize(
    "code",
    [
        "open('{path}', 'w')",
        "I(age + open('{path}', 'w').write('x'))",
        "np.save('{path}', age)",
        "age.to_csv('{path}')",
        "bs(age, df=open('{path}', 'w'))",
        "np.log(age, out=age)",
        "scale(age, _state=age)",
        "I(age.__class__)",
        "I(age[0])",
        "I([a for a in age])",
        "I((lambda: age)())",
        "Q(site)",
    ],
)
def test_only_listed_python_is_allowed(trial, prepare_checked, tmp_path, code):
    with pytest.raises(ValueError, match=r"not allowed in a formula\. Compute the column first"):
        prepare_checked(
            trial, covariates="age + " + code.format(path=(tmp_path / "out").as_posix())
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age + log(y)", "'y' is used twice"),
        ("age:Q('z')", "'z' is used twice"),
        ("y ~ age", "several parts"),
        ("age +* site", "valid formula"),
        ("age site", "valid formula"),
        ("log(age +)", "valid formula"),
        (".", "valid formula"),
        ("I(age * trial)", "'trial' is not in the data"),
        ("log(age - 50)", "not finite"),
        ("I(age + 9**9**9)", "not finite"),
        ("log(site)", "site is text"),
        ("I(age == 'old')", "numbers with text"),
        ("poly(age, 1000000)", "at most 100"),
        ("I(site == 'nroth')", "unseen category 'nroth'"),
        ("bs()", "not allowed"),
        ("I(3)", "uses no column"),
        ("C(age + (site == 'east') / 9 + (site == 'north') / 7 + smoker / 2)", "identifier"),
    ],
)
def test_invalid_formula_raises(trial, prepare_checked, formula, message):
    with pytest.raises(ValueError, match=message):
        prepare_checked(trial, covariates=formula)
