import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SEEDED_SETTINGS = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def normalize_whitespace(label):
    return " ".join(label.split())


CONVERSIONS = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "object": lambda d: d.astype(object),
    "narrow": lambda d: d.astype({"y": "float32", "age": "int8", "w": "uint8", "z": "float16"}),
    "sparse": lambda d: d.astype({"w": "Sparse[int]"}),
    "decimal": lambda d: d.assign(y=d.y.map(Decimal)),
    "categorical": lambda d: d.astype(dict.fromkeys(["w", "z", "site"], "category")),
    "unused levels": lambda d: d.assign(
        site=pd.Categorical(d.site, ["south", "west", "north", "east"], ordered=True)
    ),
    "duplicated index": lambda d: d.set_axis([7] * len(d)),
    "multi-level index": lambda d: d.set_index(["site", "age"], drop=False),
    "polars": pl.from_pandas,
    "polars categories": lambda d: pl.from_pandas(d).cast({"site": pl.Categorical}),
    "empty rows": lambda d: pd.read_csv(io.StringIO(d.to_csv(index=False) + ",,,,,\n, ,,,,\n")),
    "european csv": lambda d: pd.read_csv(
        io.StringIO(d.to_csv(sep=";", decimal=",")), sep=";", decimal=","
    ),
    "arrow csv": lambda d: pd.read_csv(io.StringIO(d.to_csv()), dtype_backend="pyarrow"),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_study_is_invariant_to_dtype_and_container(
    trial, prepare_checked, assert_same_study, conversion
):
    assert_same_study(prepare_checked(CONVERSIONS[conversion](trial)), prepare_checked(trial))


@pytest.mark.parametrize("conversion", ["nullable", "arrow", "object", "categorical", "polars"])
def test_missing_values_are_dropped_for_every_dtype(
    trial, prepare_checked, assert_same_study, conversion
):
    incomplete = trial.astype({"smoker": "boolean"}).mask(np.eye(200, 6, dtype=bool))
    assert_same_study(
        prepare_checked(CONVERSIONS[conversion](incomplete), missing="drop"),
        prepare_checked(trial[6:]),
    )


def test_empty_rows_are_noted_but_partly_empty_ones_are_missing(trial, prepare_checked):
    data = trial.reindex(range(203))
    assert prepare_checked(data).notes == ("Ignored 3 empty row(s).",)
    with pytest.raises(ValueError, match=r"'y' \(1\)"):
        prepare_checked(data.assign(remark=[None] * 202 + ["total"]))


def test_stata_and_spss_labels(trial, prepare_checked, assert_same_study, tmp_path):
    coded = trial.assign(site=trial.site.map({"south": 1, "north": 2, "east": 3})).astype(float)
    labels = {"site": {1: "south", 2: "north", 3: "east"}, "z": {0: "control", 1: "invited"}}
    coded.to_stata(tmp_path / "t.dta", value_labels=labels)
    pyreadstat.write_sav(coded, tmp_path / "t.sav", variable_value_labels=labels)
    for data in (pd.read_stata(tmp_path / "t.dta"), pd.read_spss(tmp_path / "t.sav")):
        assert_same_study(prepare_checked(data, levels={"z": "invited"}), prepare_checked(trial))


@pytest.mark.parametrize(
    "conversion",
    [
        lambda t: t,
        lambda t: t.astype("M8[ns]"),
        lambda t: t.dt.date,
        lambda t: t.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        lambda t: t.dt.to_period("D"),
        lambda t: t.astype("date32[pyarrow]"),
        lambda t: t - pd.Timestamp("1970"),
    ],
)
def test_dates_become_days(trial, prepare_checked, conversion):
    days = (18_000 + trial.age).where(trial.index > 0)
    study = prepare_checked(
        trial.assign(t=conversion(pd.to_datetime(days, unit="D"))), covariates="t", missing="drop"
    )
    np.testing.assert_array_equal(study.covariates[:, 0], days[1:])


def test_ordered_categories_keep_their_order_for_groups(trial, prepare_checked):
    order = ["south", "north", "east"]
    study = prepare_checked(trial.assign(site=pd.Categorical(trial.site, order, ordered=True)))
    assert list(study.table.groupby("site", observed=True).groups) == order


@pytest.mark.parametrize(
    "names",
    [
        ["in $", "a b", "é'\"", "<b>", "a + b", "`"],
        list(range(6)),
        list(pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]])),
    ],
)
def test_arbitrary_column_names_are_accepted(trial, prepare_checked, names):
    roles = dict(zip(["outcome", "treatment", "instrument"], names, strict=False))
    data = trial.set_axis(pd.Index(names), axis=1)
    study = prepare_checked(data, **roles, covariates=names[3:])
    np.testing.assert_array_equal(study.covariates, prepare_checked(trial).covariates)
    np.testing.assert_array_equal(study.encoder.transform(data), study.covariates)


def test_encoder_validates_new_rows(trial, prepare_checked):
    encoder = prepare_checked(trial).encoder
    new = pd.DataFrame({"smoker": [1], "site": [" North"], "age": [30]})
    assert encoder.transform(new).tolist() == [[30, 0, 1, 0, 1]]
    assert encoder.transform(new[:0]).shape == (0, 5)
    for rows, message in [
        (new.drop(columns="age"), "'age' is not in the data"),
        (new.assign(site="west"), "unseen category 'west'"),
        (new.assign(site=None), "'site' is missing in 1 row"),
        (new.assign(age=np.nan), "'age' is missing in 1 row"),
        (new.assign(age=np.inf), "infinite"),
        (new.assign(age="30"), "'age' holds text"),
        (new.assign(age=pd.Timestamp("2020")), "'age' holds dates"),
    ]:
        with pytest.raises(ValueError, match=message):
            encoder.transform(rows)


@SEEDED_SETTINGS
@given(seed=st.integers(0, 2**32), dtype=st.sampled_from([object, "string", "category"]))
def test_study_is_invariant_to_row_order(trial, prepare_checked, seed, dtype):
    trial = trial.assign(school="s" + (trial.age % 12).astype(str))
    shuffled = trial.sample(frac=1, random_state=seed % 2**32).astype({"site": dtype})
    original, permuted = (
        prepare_checked(trial, cluster="school"),
        prepare_checked(shuffled, cluster="school"),
    )
    for field in ("outcome", "instrument", "covariates", "cluster"):
        np.testing.assert_array_equal(
            getattr(original, field)[permuted.index], getattr(permuted, field)
        )


@SEEDED_SETTINGS
@given(
    labels=st.lists(
        st.text("abcé $<>'\"[]:", min_size=1).filter(str.strip),
        min_size=3,
        max_size=3,
        unique_by=normalize_whitespace,
    )
)
def test_encoding_is_invariant_to_labels(trial, prepare_checked, labels):
    renamed = trial.assign(
        site=trial.site.map(dict(zip(["east", "north", "south"], labels, strict=True)))
    )
    study = prepare_checked(renamed, covariates="site")
    order = [
        study.covariate_names.index(f"site[{normalize_whitespace(label)}]") for label in labels
    ]
    np.testing.assert_array_equal(study.covariates[:, order], pd.get_dummies(trial.site))


@SEEDED_SETTINGS
@given(power=st.integers(-12, 12), shift=st.floats(-1e6, 1e6))
def test_validation_is_invariant_to_units(trial, prepare_checked, power, shift):
    data = trial.assign(y=(trial.y + shift) * 10.0**power, age=(trial.age + shift) * 10.0**power)
    study = prepare_checked(data)
    np.testing.assert_array_equal(study.outcome, data.y)
    np.testing.assert_array_equal(study.covariates[:, 0], data.age)
    with pytest.raises(ValueError, match="lowers uptake"):
        prepare_checked(data, levels={"z": 0})


@settings(SEEDED_SETTINGS, max_examples=200)
@given(
    column=st.sampled_from(["y", "w", "age"]),
    cells=st.lists(
        st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3) | st.dates(),
        min_size=1,
        max_size=4,
    ),
    missing=st.sampled_from(["raise", "drop", "model"]),
)
def test_arbitrary_values_are_accepted_or_the_error_names_their_column(
    trial, prepare_checked, column, cells, missing
):
    data = trial.assign(**{column: pd.Series((cells * 200)[:200], dtype=object)})
    try:
        study = prepare_checked(data, missing=missing)
    except ValueError as error:
        assert repr(column) in str(error)
    else:
        assert np.isfinite(study.covariates).all()
