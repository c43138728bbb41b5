import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pstrat as ps
from pstrat.comparators.linear import estimate_linear_first_stage
from pstrat.data.validation import prepare_study


def test_study_arrays_match_the_input(trial, prepare_checked):
    study = prepare_checked(trial)
    assert study.covariate_names == ("age", "site[east]", "site[north]", "site[south]", "smoker")
    assert study.encoder.term_names == ("age", "site", "site", "site", "smoker")
    expected = np.column_stack([trial.age, pd.get_dummies(trial.site), trial.smoker])
    np.testing.assert_array_equal(study.covariates, expected.astype(float), strict=True)
    np.testing.assert_array_equal(study.treatment, trial.w, strict=True)
    np.testing.assert_array_equal(study.outcome, trial.y)
    assert not study.binary_outcome and study.notes == () and (study.weights == 1).all()


def test_study_shares_no_memory_with_the_input(trial, prepare_checked):
    study = prepare_checked(trial)
    arrays = [study.outcome, study.table["y"].to_numpy(), trial["y"].to_numpy()]
    assert not any(np.shares_memory(arrays[i], arrays[i - 1]) for i in range(3))


def test_no_covariates_and_no_instrument(trial, prepare_checked):
    study = prepare_checked(trial, covariates=(), instrument=None)
    assert study.covariates.shape == (200, 0) and study.instrument is None


def test_constant_columns_are_dropped_and_collinear_ones_kept(trial, prepare_checked):
    data = trial.assign(one=1, word="a", twice=2 * trial.age)
    study = prepare_checked(data, covariates=["one", "age", "word", "twice"])
    assert study.covariate_names == ("age", "twice")


@pytest.mark.parametrize(
    ("no", "yes", "levels"),
    [
        (False, True, None),
        (" No", "YES ", None),
        ("false", "True", None),
        ("0", "1", None),
        (2, 1, 1),
        (1.0, 2.0, "2"),
        (1, 0, 0),
        ("placebo", " Active", "active"),
        ("yes", "no", False),
    ],
)
def test_binary_spellings(trial, prepare_checked, assert_same_study, no, yes, levels):
    trial["y"] = (trial.y > 0).astype(int)
    data = trial.assign(**{name: trial[name].map({0: no, 1: yes}) for name in "ywz"})
    study = prepare_checked(data, levels=None if levels is None else dict.fromkeys("ywz", levels))
    assert study.binary_outcome
    assert_same_study(study, prepare_checked(trial))


def test_missing_values(trial, prepare_checked, assert_same_study):
    data = trial.assign(unused=np.nan).set_axis(range(1000, 1200))
    data.loc[[1000, 1001], "y"] = np.nan
    data.loc[[1001, 1002], "site"] = ["  ", None]
    data["age"] = data.age.where(data.index != 1003)
    with pytest.raises(ValueError, match=r"'y' \(2\), 'age' \(1\), 'site' \(2\).*missing='drop'"):
        prepare_checked(data)

    dropped = prepare_checked(data, missing="drop")
    assert_same_study(dropped, prepare_checked(trial[4:]))
    assert list(dropped.index) == list(range(1004, 1200))
    assert dropped.notes[0].startswith("Dropped 4 of 200 rows")

    kept = prepare_checked(data, missing="model")
    x = pd.DataFrame(kept.covariates, columns=kept.covariate_names)
    assert list(np.flatnonzero(np.isnan(kept.outcome))) == [0, 1]
    assert list(np.flatnonzero(x["site is missing"])) == [1, 2]
    assert list(np.flatnonzero(x["age is missing"])) == [3]
    assert x.age[3] == data.age.median() and (x.filter(like="site").sum(axis=1) == 1).all()
    with pytest.raises(ValueError, match=r"'z' \(1\).*only the outcome and covariates"):
        prepare_checked(data.assign(z=data.z.where(data.index != 1009)), missing="model")


def test_binary_outcome_with_missing_values(trial, prepare_checked):
    words = (trial.y > 0).map({True: "yes", False: "no"}).where(trial.index > 0, "")
    study = prepare_checked(trial.assign(y=words), missing="model")
    assert study.binary_outcome
    np.testing.assert_array_equal(study.outcome, [np.nan, *(trial.y[1:] > 0)])


def test_extra_covariates_count_for_missing_values(trial, prepare_checked):
    data = trial.assign(dose=np.r_[np.nan, np.linspace(1, 2, 199)])
    study = prepare_checked(data, covariates="age", extra=["log(dose)", ["site"]], missing="drop")
    assert study.covariate_names == ("age",)
    matrix = study.build_encoder("log(dose)").transform(study.table)
    np.testing.assert_array_equal(matrix[:, 0], np.log(data.dose[1:]))
    with pytest.raises(ValueError, match="used twice"):
        study.build_encoder(["y"])


def test_weights_clusters_and_subsets(trial, prepare_checked, assert_same_study):
    data = trial.assign(v=1e307 * (trial.index % 4), school=[f"s{i % 10}" for i in range(200)])
    roles = dict(weights="v", cluster="school", assignment_probability=0.5)
    study = prepare_checked(data, **roles)
    assert study.notes == ("Dropped 50 row(s) with zero weight in 'v'.",)
    np.testing.assert_allclose(study.weights, study.index % 4 / 2)
    np.testing.assert_array_equal(study.cluster, study.index % 10)
    np.testing.assert_array_equal(study.assignment_probability, np.full(150, 0.5))

    mask = (study.cluster > 2) & (study.weights < 1.2)
    subset = study.select_rows(mask)
    expected_subset = prepare_checked(data.loc[study.index[mask]], **roles)
    np.testing.assert_allclose(subset.weights, expected_subset.weights, rtol=1e-14)
    assert_same_study(subset, replace(expected_subset, weights=subset.weights))
    assert subset.encoder is study.encoder and subset.index.equals(study.index[mask])
    with pytest.raises(ValueError, match="'z' is constant"):
        study.select_rows(study.instrument == 1)


def test_large_integer_cluster_ids_stay_distinct(trial, prepare_checked):
    ids = pd.array(2**60 + np.arange(200) % 10, dtype="Int64")
    ids[0] = None
    study = prepare_checked(trial.assign(ids=ids), cluster="ids", missing="drop")
    np.testing.assert_array_equal(study.cluster, np.arange(1, 200) % 10)


def test_event_times(trial, prepare_checked):
    study = prepare_checked(trial.assign(y=1 + trial.age % 2, seen=trial.age > 40), event="seen")
    assert not study.binary_outcome and set(study.outcome) == {1, 2}
    np.testing.assert_array_equal(study.event, trial.age > 40)


def test_a_confounded_instrument_may_look_reversed(prepare_checked):
    rng = np.random.default_rng(1)
    x = rng.normal(size=3000)
    z = rng.random(3000) < expit(-2 * x)
    data = pd.DataFrame({"x": x, "z": z, "w": rng.random(3000) < expit(2 * x + 0.7 * z), "y": x**2})
    with pytest.raises(ValueError, match="lowers uptake"):
        prepare_checked(data, covariates=[])
    prepare_checked(data, covariates=["x"])
    prepare_checked(data, covariates=[], extra=[["x"]])
    prepare_checked(data, covariates=[], monotone=False)


def test_first_stage_is_weighted_least_squares(trial, prepare_checked):
    study = prepare_checked(
        trial.assign(v=trial.age, far=1e9 + trial.age), weights="v", covariates=["far", "site"]
    )
    design = np.column_stack([trial.z, trial.age, pd.get_dummies(trial.site)]).astype(float)
    solve = np.linalg.inv(design.T * study.weights @ design) @ design.T * study.weights
    residual = trial.w - design @ (solve @ trial.w)
    result = estimate_linear_first_stage(study)
    assert result.estimate == pytest.approx(solve[0] @ trial.w, rel=1e-6)
    variance = solve[0] ** 2 @ (residual**2 / (1 - np.diag(design @ solve)))
    assert result.std_error == pytest.approx(np.sqrt(variance), rel=1e-6)


def test_more_covariates_than_rows(trial, prepare_checked):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 50)))
    assert prepare_checked(trial[:30].join(noise), covariates=range(50)).covariates.shape == (
        30,
        50,
    )


def test_validation_imports_no_slow_dependency():
    code = (
        "import sys, pstrat.datasets as d;"
        f"from {prepare_study.__module__} import {prepare_study.__name__} as prepare;"
        "prepare(d.vitamin_a().assign(x=1.0), outcome='survived', treatment='received',"
        " instrument='assigned', covariates='x');"
        "assert not {'pymc', 'numba', 'scipy.stats', 'formulaic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_vitamin_a_matches_the_public_file(load_reference):
    _, data, _ = load_reference("vitamin_a_wald")
    assert ps.datasets.vitamin_a().value_counts().to_dict() == data.value_counts().to_dict()


def test_oregon_household_size_is_a_category(load_reference, prepare_checked):
    _, data, roles = load_reference("oregon_tsls")
    assert prepare_checked(data, **roles).covariate_names == ("numhh[1]", "numhh[2]", "numhh[3+]")
    with pytest.raises(ValueError, match="identifier"):
        prepare_checked(data, **roles | {"covariates": ["household_id"]})
