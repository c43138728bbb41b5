import io

import numpy as np
import pandas as pd
import pytest

ROW_INDEX = np.arange(200)


def cycle_values(*values):
    return [values[i % len(values)] for i in ROW_INDEX]


@pytest.mark.parametrize(
    ("columns", "roles", "message"),
    [
        ({}, {"covariates": ["Agee"]}, "'Agee' is not in the data. Did you mean 'age'"),
        ({}, {"covariates": "agee"}, "Did you mean 'age'"),
        ({}, {"levels": {"arm": 1}}, "'arm' is not in the data"),
        ({}, {"covariates": ["age", "age"]}, "'age' is listed twice"),
        ({}, {"covariates": ["z"]}, "'z' is used twice, as instrument and as covariate"),
        ({}, {"instrument": ["z", "w"]}, "as treatment and as instrument"),
        ({}, {"weights": "age", "cluster": "age"}, "as weights and as cluster"),
        ({}, {"blocks": "y"}, "as outcome and as blocks"),
        ({}, {"missing": "ignore"}, "missing must be one of"),
        ({"z": cycle_values(*[0, 1] * 50, 2)}, {}, "instrument 'z' must be binary"),
        ({"w": lambda d: d.w.mask(d.index == 7, 2)}, {}, "'w' must be binary.*has '2'"),
        ({"w": lambda d: d.w.mask(d.index < 30, 99)}, {}, "'w' must be binary.*has '99'"),
        ({"w": cycle_values("drug", "placebo", "Unknown")}, {}, "'w' must be binary.*'Unknown'"),
        ({"w": lambda d: d.w.where(d.z == 1)}, {"missing": "drop"}, "'w' is blank in every row"),
        ({"w": cycle_values("yes", "no", "n/a")}, {}, "treatment 'w' must be binary.*'n/a'"),
        ({"z": cycle_values(1, 2)}, {}, "ambiguous.*levels={'z': '2'}"),
        ({"y": cycle_values(1, 2)}, {}, "outcome 'y'.*ambiguous"),
        ({"w": cycle_values("a", "b")}, {"levels": {"w": "c"}}, "names 'c'.*only 'a', 'b'"),
        ({}, {"levels": {"y": 1}}, "outcome 'y' must be binary"),
        ({"z": 1}, {}, "instrument 'z' is constant"),
        ({"w": "placebo"}, {}, "treatment 'w' is constant"),
        ({"y": 3.5}, {}, "outcome 'y' is constant"),
        ({"y": np.nan}, {"missing": "model"}, "'y' is missing in every row"),
        ({"age": np.nan}, {"missing": "drop"}, r"No row is left.*'age' \(200\)"),
        ({"y": cycle_values("low", "mid", "high")}, {}, "outcome column 'y' holds text"),
        ({"y": cycle_values("1,200", "900", "15")}, {}, "'y' holds numbers as text"),
        ({"y": pd.date_range("2020", periods=200)}, {}, "'y' holds dates"),
        ({"y": cycle_values(1.0, 2.0, np.inf, 4.0)}, {}, "'y' has 50 infinite"),
        ({"age": cycle_values(1.0, -np.inf)}, {"missing": "drop"}, "'age' has 100 infinite"),
        ({"age": ROW_INDEX * 1j}, {}, "'age' holds complex"),
        ({"age": cycle_values([1], [2])}, {}, "'age' holds lists"),
        ({"age": cycle_values("2020-01-02", "2021-03-04")}, {}, "'age' holds dates as text"),
        ({"age": cycle_values("01/02/2024", "3/4/2024")}, {}, "'age' holds dates as text"),
        ({"site": cycle_values("North", "north", "south")}, {}, "by case.*: 'North', 'north'"),
        ({"site": cycle_values("north.", "north", "south")}, {}, "final stop: 'north', 'north.'"),
        ({}, {"levels": {"site": ["north", "south"]}}, "'east', which levels"),
        ({"v": cycle_values(1, -1)}, {"weights": "v"}, "'v' are negative in 100"),
        ({"v": 0}, {"weights": "v"}, "'v' are all zero"),
        ({}, {"cluster": "site"}, "'site' has only 3 cluster"),
        ({"g": cycle_values("a", None)}, {"blocks": "g", "missing": "model"}, r"'g' \(100\)"),
        ({}, {"assignment_probability": 1}, "strictly between"),
        ({"p": cycle_values(0.5, 0.0)}, {"assignment_probability": "p"}, "'p' must lie strictly"),
        ({}, {"event": "smoker", "covariates": []}, "'y' must hold times from 0"),
        ({"y": ROW_INDEX + 1, "e": 0}, {"event": "e"}, "'e' is 0 in every row"),
        ({"z": lambda d: 1 - d.z}, {}, "'z' lowers uptake.*levels={'z': 0}"),
        ({"w": lambda d: 1 - d.z}, {}, "'z' lowers uptake"),
    ],
)
def test_invalid_input_raises_a_specific_error(trial, prepare_checked, columns, roles, message):
    with pytest.raises(ValueError, match=message):
        prepare_checked(trial.assign(**columns), **roles)


@pytest.mark.parametrize(
    "values",
    [
        cycle_values("1,200", "950"),
        cycle_values("$5", "$7.50", "-$2"),
        cycle_values("12%", "15 %"),
        cycle_values("3,5", "4,25"),
        cycle_values("1", "2", "3"),
        cycle_values("0", "1", "n/a"),
        cycle_values(1.5, 2.5, "."),
        cycle_values(*map(str, range(30)), "refused"),
        cycle_values(*(f"{kg} kg" for kg in range(60, 90))),
        pd.Categorical(cycle_values(*range(30), "refused")),
    ],
)
def test_numbers_stored_as_text_raise(trial, prepare_checked, values):
    with pytest.raises(ValueError, match=r"'age' holds numbers as text.*to_numeric"):
        prepare_checked(trial.assign(age=values))


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (cycle_values("1", "2", "3+"), ["1", "2", "3+"]),
        (cycle_values("18-24", "25-34", "35-44"), ["18-24", "25-34", "35-44"]),
        (pd.Categorical(cycle_values(10, 2, 1)), ["1", "2", "10"]),
        (pd.Categorical(cycle_values("AA", "Aa", "aa")), ["AA", "Aa", "aa"]),
        (cycle_values("a", " a", "b ", "c"), ["a", "b", "c"]),
        (cycle_values("a b", "a\xa0b", "a  b", "\xe9", "e\u0301", "z"), ["a b", "z", "\xe9"]),
        (cycle_values("Yes", "yes", "NO"), ["yes"]),
    ],
)
def test_text_categories_are_accepted(trial, prepare_checked, values, levels):
    study = prepare_checked(trial.assign(x=values), covariates="x")
    assert study.covariate_names == tuple(f"x[{level}]" for level in levels)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", [f"P{i}" for i in ROW_INDEX]),
        ("x", ROW_INDEX[::-1] + 1000),
        ("x", ROW_INDEX.astype(float)),
        ("x", 3 * ROW_INDEX),
        ("patient_id", ROW_INDEX**3),
    ],
)
def test_identifier_covariate_raises(trial, prepare_checked, name, values):
    with pytest.raises(ValueError, match=f"'{name}' looks like an identifier"):
        prepare_checked(trial.assign(**{name: values}), covariates=[name])


def test_measurements_are_not_identifiers(trial, prepare_checked):
    rng = np.random.default_rng(0)
    income = rng.choice(100_000, 200, replace=False)
    prepare_checked(
        trial.assign(paid=income, grid=np.linspace(0, 1, 200)), covariates=["paid", "grid"]
    )
    large = pd.concat([trial] * 25).assign(town=[f"t{i % 500}" for i in range(5000)])
    assert len(prepare_checked(large, covariates="town", monotone=False).groupings[0]) == 500


def test_misparsed_csv_raises_with_a_remedy(trial, prepare_checked):
    with pytest.raises(ValueError, match=r"read as one column.*sep=';'"):
        prepare_checked(pd.read_csv(io.StringIO(trial.to_csv(sep=";", index=False))))
    with pytest.raises(ValueError, match="' y' is padded"):
        prepare_checked(trial.add_prefix(" "))
    with pytest.raises(ValueError, match="skiprows"):
        prepare_checked(pd.read_csv(io.StringIO("Results,,,,,\n" + trial.to_csv(index=False))))
    with pytest.raises(ValueError, match="'age' is duplicated"):
        prepare_checked(pd.concat([trial, trial.age], axis=1))
    with pytest.raises(ValueError, match="reset_index"):
        prepare_checked(trial.set_index("site"))
    with pytest.raises(ValueError, match="no rows"):
        prepare_checked(trial[:0])


def test_invalid_argument_type_raises(trial, prepare_checked):
    for data, roles, message in [
        ("trial.csv", {}, "pandas.read_csv"),
        (trial.to_numpy(), {}, "not ndarray"),
        (trial, {"weights": trial.age}, "weights takes the name of a column"),
        (trial, {"outcome": ["y"]}, "outcome takes the name"),
        (trial, {"covariates": trial[["age"]]}, "list of column names"),
        (trial, {"levels": "active"}, "levels must be a dict"),
        (trial, {"levels": {"y": [0, 1]}}, "the one value"),
        (trial, {"levels": {"site": "north"}}, "must list the category's levels"),
    ]:
        with pytest.raises(TypeError, match=message):
            prepare_checked(data, **roles)
