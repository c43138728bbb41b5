"""Value labels, nonresponse codes and unobserved levels are read correctly or refused by name."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from numpy.testing import assert_array_equal

import pstrat as ps
from pstrat.data.nonresponse import find_nonresponse_codes
from pstrat.data.survey import read_survey_design
from pstrat.estimands.groups import find_groups

ROLES = dict(outcome="y", treatment="w", instrument="z")
ESTIMATORS = [ps.Model, ps.wald, ps.tsls, ps.kappa, ps.dml, ps.itt]
SEVERITY = ["none", "mild", "moderate", "severe"]
ROW_INDEX = np.arange(200)


def round_trip_stata(data, value_labels, directory, **options):
    data.to_stata(directory / "data.dta", write_index=False, value_labels=value_labels)
    return pd.read_stata(directory / "data.dta", **options)


def round_trip_spss(data, value_labels, directory, **options):
    pyreadstat.write_sav(data, directory / "data.sav", variable_value_labels=value_labels)
    return pd.read_spss(directory / "data.sav", **options)


@pytest.fixture
def numeric_trial(trial):
    return trial[["z"]].assign(
        y=100.0 * (trial.age % 30) * (ROW_INDEX % 9 > 0),
        w=trial.w * np.array([2.0, 5, 20])[ROW_INDEX % 3],
        x=trial.age % 40,
        weight=ROW_INDEX % 5 / 2,
    )


@pytest.mark.parametrize("round_trip", [round_trip_stata, round_trip_spss])
@pytest.mark.parametrize("name", ["y", "w", "x", "weight"])
def test_a_partly_labelled_column_is_refused(name, round_trip, numeric_trial, tmp_path):
    roles, value_labels = ROLES | dict(covariates=["x"], weights="weight"), {name: {0: "None"}}
    labelled = round_trip(numeric_trial, value_labels, tmp_path)
    for estimator in (ps.Model, ps.tsls, ps.dml):
        with pytest.raises(ValueError, match=f"'{name}'.*'None'.*convert_categoricals=False"):
            estimator(labelled, **roles)
    unlabelled = round_trip(numeric_trial, value_labels, tmp_path, convert_categoricals=False)
    assert ps.tsls(unlabelled, **roles).estimate == ps.tsls(numeric_trial, **roles).estimate


def test_a_partly_labelled_instrument_is_refused(numeric_trial, tmp_path):
    labelled = round_trip_stata(
        numeric_trial.assign(z=ROW_INDEX % 40), {"z": {0: "None"}}, tmp_path
    )
    with pytest.raises(ValueError, match=r"'z'.*convert_categoricals=False"):
        ps.tsls(labelled, **ROLES)


def test_removing_the_labelled_value_leaves_amounts(numeric_trial, prepare_checked, tmp_path):
    labelled = round_trip_stata(numeric_trial, {"y": {0: "Refused"}}, tmp_path)
    labelled["y"] = labelled.y.cat.remove_categories("Refused")
    study = prepare_checked(labelled, covariates=[], missing="drop")
    assert_array_equal(study.outcome, numeric_trial.y[numeric_trial.y > 0])


def test_a_top_coded_count_is_accepted(trial, prepare_checked):
    y = pd.Categorical.from_codes(ROW_INDEX % 4, ["0", "1", "2", "3+"], ordered=True)
    assert_array_equal(prepare_checked(trial.assign(y=y)).outcome, ROW_INDEX % 4)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator_refuses_a_nonresponse_code(estimator, trial):
    data = trial.assign(y=(trial.age % 101).mask(ROW_INDEX < 12, -99))
    with pytest.raises(ValueError, match=r"'y'.*\[-99\] in 12 row.*levels=\{'y': float\}"):
        estimator(data, **ROLES)


@pytest.mark.parametrize("name", ["y", "w", "x", "weight", "z"])
def test_a_code_in_any_role_is_refused_unless_declared_real(name, numeric_trial, prepare_checked):
    data = numeric_trial.assign(
        z=numeric_trial.z * (1 + ROW_INDEX % 3), weight=1.5 + numeric_trial.weight
    )
    data[name] = data[name].mask(ROW_INDEX < 4, 99999)
    roles = dict(covariates=["x"], weights="weight")
    with pytest.raises(ValueError, match=rf"'{name}' has the value\(s\) \[99999\]"):
        prepare_checked(data, **roles)
    study = prepare_checked(data, **roles, levels={name: float})
    assert_array_equal(study.table[name], data[name])
    assert study.notes == ()


def test_a_short_code_in_a_covariate_is_a_note(trial, prepare_checked):
    (note,) = prepare_checked(trial.assign(age=np.where(ROW_INDEX < 5, 9, 1 + ROW_INDEX % 5))).notes
    assert "'age' has the value(s) [9]" in note


def test_an_outcome_of_1_and_2_can_be_declared_an_amount(trial, prepare_checked):
    assert_array_equal(
        prepare_checked(trial.assign(y=1 + ROW_INDEX % 2), levels={"y": float}).outcome,
        1 + ROW_INDEX % 2,
    )


@pytest.mark.parametrize(
    ("real_values", "codes"),
    [
        (1 + ROW_INDEX % 2, [7]),
        (ROW_INDEX % 2, [8, 9]),
        (1 + ROW_INDEX % 5, [-1]),
        (1 + ROW_INDEX % 5, [-9, -8, 9]),
        (1 + ROW_INDEX % 7, [9]),
        (ROW_INDEX % 11, [77, 88, 99]),
        (ROW_INDEX % 101, [-99, 999]),
        (18 + ROW_INDEX % 50, [99]),
        (250.0 * ROW_INDEX, [-9]),
        (250.0 * ROW_INDEX, [999998, 999999]),
        (np.linspace(-3, 3, 200), [-99]),
        (np.linspace(15, 45, 200), [float(np.float32(99.9))]),
    ],
)
def test_nonresponse_codes_are_detected(real_values, codes):
    assert find_nonresponse_codes(real_values) == []
    assert find_nonresponse_codes(np.concatenate([real_values, np.repeat(codes, 6)])) == codes


def test_a_rounded_normal_outcome_with_two_values_of_minus_1_is_accepted(trial, prepare_checked):
    counts = [2, 3, 11, 16, 34, 54, 68, 97, 86, 87, 51, 38, 18, 13, 9, 8, 1, 1]
    outcome = np.repeat([-1, *np.arange(0.5, 9, 0.5)], counts)
    data = pd.concat([trial] * 3)[: len(outcome)].assign(y=outcome)
    assert_array_equal(prepare_checked(data).outcome, outcome)
    assert find_nonresponse_codes(np.append(outcome, [-1] * 6)) == [-1]


DISTRIBUTIONS = {
    "normal near zero": lambda rng, n: rng.normal(rng.uniform(2, 8), rng.uniform(1, 3), n).round(),
    "normal in halves": lambda rng, n: rng.normal(rng.uniform(4, 12), 3, n).round() / 2,
    "wide normal": lambda rng, n: rng.normal(rng.uniform(0, 90), rng.uniform(1, 20), n).round(),
    "poisson": lambda rng, n: rng.poisson(rng.uniform(0.2, 5), n),
    "large poisson": lambda rng, n: rng.poisson(rng.uniform(50, 90), n),
    "negative binomial": lambda rng, n: rng.negative_binomial(1, rng.uniform(0.05, 0.6), n),
    "lognormal": lambda rng, n: rng.lognormal(rng.uniform(1, 7), 1, n).round(),
    "left skewed": lambda rng, n: (rng.uniform(6, 15) - rng.gamma(3, 1, n)).round(),
    "uniform": lambda rng, n: rng.integers(-1, rng.integers(3, 100), n),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_tail_of_a_distribution_is_not_a_code(distribution):
    rng = np.random.default_rng(0)
    for row_count in np.geomspace(50, 3000, 300).astype(int):
        assert find_nonresponse_codes(DISTRIBUTIONS[distribution](rng, row_count)) == []


def test_public_data_have_no_false_positive_codes(read_public_data):
    for name in ("actg175", "cai_insurance", "card_schooling", "colon", "jobcorps_week208"):
        for _, column in read_public_data(name).select_dtypes("number").items():
            assert find_nonresponse_codes(column.to_numpy()) == []


@pytest.mark.parametrize("name", ["y", "w"])
@pytest.mark.parametrize(
    "levels",
    [
        ["poor", "fair", "excellent", "Don\u2019t know"],
        ["Refused", "poor", "fair", "excellent"],
        ["poor", "fair", "excellent", "Prefer not to say"],
        ["Yes", "No", "Other", "Never asked"],
    ],
)
def test_ordered_nonresponse_is_refused_unless_listed(name, levels, trial, prepare_checked):
    data = trial.assign(**{name: pd.Categorical.from_codes(ROW_INDEX % 4, levels, ordered=True)})
    with pytest.raises(ValueError, match=rf"'{name}' has .*levels=\{{'{name}'"):
        prepare_checked(data)
    study = prepare_checked(data, levels={name: levels})
    assert_array_equal(study.outcome if name == "y" else study.treatment, ROW_INDEX % 4)


def test_not_sure_is_a_real_level_in_the_middle_of_a_scale(trial, prepare_checked):
    y = pd.Categorical.from_codes(ROW_INDEX % 3, ["disagree", "not sure", "agree"], ordered=True)
    assert_array_equal(prepare_checked(trial.assign(y=y)).outcome, ROW_INDEX % 3)


@pytest.mark.parametrize("name", ["y", "w"])
@pytest.mark.parametrize("observed", [[0, 1, 3], [1, 2, 3]])
def test_an_unobserved_level_keeps_its_position(name, observed, trial, prepare_checked):
    codes = np.array(observed)[ROW_INDEX % 3]
    column = pd.Categorical.from_codes(codes, SEVERITY, ordered=True)
    with_unused_code = column.set_categories(["Refused", *SEVERITY])
    for study in (
        prepare_checked(trial.assign(**{name: column})),
        prepare_checked(trial.assign(**{name: with_unused_code})),
        prepare_checked(trial.assign(**{name: column.astype(str)}), levels={name: SEVERITY}),
    ):
        assert_array_equal(study.outcome if name == "y" else study.treatment, codes)
        assert f"{name!r} count as 0 to 3: 'none', 'mild', 'moderate'" in study.notes[0]


def test_a_saved_fit_keeps_an_unobserved_level(trial, tmp_path):
    codes = np.array([0, 1, 3])[ROW_INDEX % 3]
    data = trial.assign(y=pd.Categorical.from_codes(codes, SEVERITY, ordered=True))
    fit = ps.Model(data, **ROLES).fit(100, 50, 1, random_seed=0, progressbar=False)
    fit.save(tmp_path / "fit.nc")
    assert_array_equal(ps.load(tmp_path / "fit.nc").posterior.study.outcome, codes)
    assert list(fit.distribution().index) == ["none", "mild", "severe"]


def test_two_listed_arms_survive_a_reload(trial, prepare_checked):
    data = trial.assign(z=trial.z.map({0: "usual", 1: "offer"}))
    assert_array_equal(prepare_checked(data, levels={"z": ["usual", "offer"]}).arm, trial.z)


def test_descending_levels_keep_each_share_on_its_label(trial):
    data = trial.assign(w=trial.z, y=np.where(ROW_INDEX < 160, 5, 1 + ROW_INDEX % 4))
    model = ps.Model(data, **ROLES, levels={"y": [5, 4, 3, 2, 1]})
    table = model.fit(100, 50, 1, random_seed=0, progressbar=False).distribution()
    expected = (data.y[data.z == 1] == 5).mean()
    assert table.loc["5", "treated"] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("ordered", [False, True])
def test_tsls_reads_a_categorical_of_integers_as_labels(ordered, trial):
    judge = ROW_INDEX % 5
    data = trial.assign(z=judge, w=trial.age < np.array([40, 110, 60, 100, 30])[judge])
    expected = ps.tsls(data.assign(z=[f"judge {k}" for k in judge]), **ROLES)
    actual = ps.tsls(data.assign(z=pd.Categorical(judge, ordered=ordered)), **ROLES)
    assert actual.estimate == pytest.approx(expected.estimate)
    assert actual.overidentification.df == 3
    assert ps.tsls(data, **ROLES).overidentification is None


@pytest.mark.parametrize("name", ["y", "w", "z", "age"])
def test_rows_of_zero_weight_may_have_missing_values(
    name, trial, prepare_checked, assert_same_study
):
    data = trial.assign(weight=(ROW_INDEX >= 30) * 1.5)
    data[name] = data[name].where(ROW_INDEX >= 30)
    assert_same_study(prepare_checked(data, weights="weight"), prepare_checked(trial[30:]))


def test_a_target_row_of_zero_weight_needs_no_cluster():
    frame = pd.DataFrame({"weight": [0, 1, 3], "school": [None, "a", "b"]})
    is_kept, weights, _ = read_survey_design(frame, "weight", "school")
    assert is_kept.tolist() == [False, True, True] and weights.tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: values.dictionary_encode(),
        lambda values: values.cast(pa.string_view()),
        lambda values: values.cast(pa.string_view()).dictionary_encode(),
    ],
    ids=["dictionary", "string_view", "dictionary of string_view"],
)
def test_arrow_text_encodings_are_read(convert, trial, prepare_checked, assert_same_study):
    text = trial.assign(w=trial.w.map({0: "no", 1: "yes"}), school=[f"s{k % 9}" for k in ROW_INDEX])
    text.loc[0, ["site", "y"]] = None
    columns = {
        name: pd.arrays.ArrowExtensionArray(convert(pa.array(text[name].to_numpy(na_value=None))))
        for name in ("w", "site", "school")
    }
    roles = ROLES | dict(covariates=["site"], cluster="school", missing="drop")
    expected = prepare_checked(text, **roles)
    assert_same_study(ps.Model(text.assign(**columns), **roles).specification.study, expected)
    new_rows = pd.DataFrame(
        {"site": convert(pa.array(["east"])).to_pandas(types_mapper=pd.ArrowDtype)}
    )
    assert expected.encoder.transform(new_rows).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("bins", [10**9, range(10**9)], ids=["count", "edges"])
def test_too_many_bins_are_refused(bins, trial):
    description = ps.Model(trial, **ROLES, covariates=["age"]).specification
    with pytest.raises(ValueError, match=r"bins must .*at most 1,00"):
        find_groups(description.study.table, description.inputs, "age", bins)


@pytest.mark.parametrize("estimator", [e for e in ESTIMATORS if e is not ps.tsls])
def test_thousands_of_instrument_labels_are_refused(estimator, trial):
    data = pd.concat([trial] * 50).assign(z=[f"judge {k % 3000}" for k in range(10_000)])
    with pytest.raises(ValueError, match=r"'z'.*3,000 values"):
        estimator(data, **ROLES)
