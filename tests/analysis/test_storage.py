"""Saving and loading fits, and the schema of the file."""

import ast
import errno
import json
import os
import pickle
import re
import subprocess
import sys
from dataclasses import fields, is_dataclass
from datetime import timedelta, timezone
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import pstrat as ps
from pstrat.estimands.row_posterior import ObservedRows
from pstrat.storage import migrations
from pstrat.storage.study import encode_indicator_columns

FIXTURE_DIRECTORY = Path(__file__).parent / "saved"
FIXTURE_NAMES = sorted(path.stem for path in FIXTURE_DIRECTORY.glob("*.nc"))
SPECIAL_CHARACTERS = 'it\'s "$x$" / <b>é'
TABLES_EXPRESSION = "[f.summary(), f.effect('size'), f.effect('day'), f.profile(), f.membership()]"
SAMPLER_OPTIONS = dict(draws=10, tune=10, chains=1, random_seed=0, progressbar=False)


@pytest.fixture(scope="module")
def edge_case_data(data):
    rows = data.head(300).rename(columns={"x": SPECIAL_CHARACTERS, "y": 5})
    rows["day"] = pd.Timestamp("2020-01-01", tz="CET") + pd.to_timedelta(rows.school, "D")
    rows["size"] = pd.Categorical(rows.region, ["south", "east", "north"], ordered=True)
    rows["z"] = rows.z.map({0: "control", 1: "invited"})
    rows.loc[:9, "noise"] = np.nan
    return rows.set_index([rows.region.rename("area"), rows.index.rename(None)])


@pytest.fixture(scope="module")
def original_fit(fit_model, edge_case_data):
    import pymc as pm

    outcome_model = ps.GLM(
        covariates="bs(noise, df=4) + size",
        intercept=pm.Laplace.dist(1, 5),
        coefficients={("complier_treated", "size"): pm.Normal.dist(0, 2)},
    )
    options = dict(outcome=5, levels={"z": "invited"}, missing="drop", outcome_model=outcome_model)
    return fit_model(edge_case_data, [SPECIAL_CHARACTERS, "day", "size"], **options, draws=30)


@pytest.fixture
def saved_path(original_fit, tmp_path):
    original_fit.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def read_datatree(path):
    with xr.open_datatree(path, engine="h5netcdf") as lazy_tree:
        return lazy_tree.load()


def read_stored_fit(path):
    return migrations.migrate_datatree(read_datatree(path), encode_indicator_columns)


def read_expected_values(name):
    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text())


def modify_file(path, modify_tree):
    tree = read_datatree(path)
    modify_tree(tree)
    tree.to_netcdf(path, engine="h5netcdf")


def replace_metadata_text(tree, old_text, new_text):
    dataset = tree["pstrat"].to_dataset()
    document = dataset.metadata.values.tobytes().replace(old_text.encode(), new_text.encode())
    metadata = "metadata_dim_0", np.frombuffer(document, np.uint8)
    tree["pstrat"].dataset = dataset.drop_vars("metadata").assign(metadata=metadata)


def assert_deep_equal(actual, expected, path="root"):
    """Compare by reflection, so that a new field fails here until the schema stores it."""
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, obj=path)
    elif isinstance(expected, np.ndarray | pd.Index):
        assert_array_equal(np.asarray(actual), np.asarray(expected), err_msg=path, strict=True)
    elif is_dataclass(expected):
        assert type(actual) is type(expected), path
        for field in fields(expected):
            values = getattr(actual, field.name), getattr(expected, field.name)
            assert_deep_equal(*values, f"{path}.{field.name}")
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key, value in expected.items():
            assert_deep_equal(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_deep_equal(actual[index], value, f"{path}[{index}]")
    elif type(expected).__module__.startswith("pstrat"):
        # The encoders are rebuilt from the table; the arrays that they produce are compared.
        assert type(actual) is type(expected), path
    else:
        assert actual == expected, path


def list_keys(value):
    """Return the keys at every depth of a JSON value, except the user's column names."""
    if isinstance(value, list):
        return set().union(*map(list_keys, value))
    if not isinstance(value, dict):
        return set()
    children = [item for key, item in value.items() if key not in ("levels", "random_slopes")]
    return set(value) | list_keys(children)


def test_round_trip_preserves_results(original_fit, edge_case_data, saved_path):
    loaded, new_rows = ps.load(saved_path), edge_case_data.tail(9)
    pd.testing.assert_frame_equal(loaded.membership(), original_fit.membership())
    assert loaded.predict(new_rows).identical(original_fit.predict(new_rows))
    assert repr(loaded.model) == repr(original_fit.model) and "Dropped 10" in repr(loaded)
    expected = original_fit.model.fit(**SAMPLER_OPTIONS).idata
    assert loaded.model.fit(**SAMPLER_OPTIONS).idata.identical(expected)
    loaded.compute_log_likelihood()
    loaded.save(saved_path)
    assert ps.load(saved_path).idata.identical(loaded.idata)


def test_round_trip_preserves_every_field(original_fit, saved_path):
    loaded = ps.load(saved_path)
    assert_deep_equal(loaded.model.model_arguments, original_fit.model.model_arguments)
    assert_deep_equal(loaded.posterior.prepared_model, original_fit.posterior.prepared_model)
    assert_deep_equal(loaded.posterior.draws, original_fit.posterior.draws)


def test_round_trip_preserves_custom_strata_and_covariate_set(fit_model, data, tmp_path):
    uptake = {"never": (0, 0), "moved": (0, 1), "always": (1, 1)}
    strata = [
        ps.Stratum(name, uptake=dict(enumerate(np.array(row)))) for name, row in uptake.items()
    ]
    outcome_model = ps.GLM(covariates={"x", "noise", "weight", "region"})
    original = fit_model(data.head(200), ["x"], strata=strata, outcome_model=outcome_model, draws=8)
    original.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc")
    assert loaded.predict(data.tail(5)).identical(original.predict(data.tail(5)))
    assert loaded.model.model_arguments.arguments["strata"] == strata


def test_model_and_fit_can_be_pickled(original_fit, edge_case_data, tmp_path):
    joblib.dump(original_fit, tmp_path / "fit.joblib")
    loaded, new_rows = joblib.load(tmp_path / "fit.joblib"), edge_case_data.tail(9)
    assert loaded.summary().equals(original_fit.summary())
    assert loaded.predict(new_rows).identical(original_fit.predict(new_rows))
    model = pickle.loads(pickle.dumps(original_fit.model))
    expected = original_fit.model.fit(**SAMPLER_OPTIONS).idata
    assert model.fit(**SAMPLER_OPTIONS).idata.identical(expected)


def test_new_process_gives_identical_tables(original_fit, saved_path):
    script = f"import sys, pstrat; f = pstrat.load(sys.argv[1]); print(ascii({TABLES_EXPRESSION}))"
    command = [sys.executable, "-c", script, saved_path]
    process = subprocess.run(command, capture_output=True, text=True)
    expected = ascii(eval(TABLES_EXPRESSION, {"f": original_fit}))
    assert (process.stdout.strip(), process.stderr) == (expected, "")


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=60, tz="CET", name="when"),
        pd.date_range("2020", periods=60, tz="dateutil/Europe/Paris"),
        pd.date_range("2020", periods=60, tz=timezone(timedelta(hours=-3), "BRT")),
        pd.date_range("2020", periods=60),
        pd.timedelta_range(0, periods=60, freq="h"),
        pd.Index([*"abc", 1, 2.5] * 12, name=0),
    ],
    ids=["zoned", "dateutil", "named offset", "dates", "durations", "mixed"],
)
def test_round_trip_preserves_row_index(index, fit_model, data, tmp_path):
    fit_model(data.head(60).set_axis(index), [], draws=8).save(tmp_path / "fit.nc")
    actual = ps.load(tmp_path / "fit.nc").membership().index
    assert actual.tolist() == index.tolist() and actual.name == index.name


def test_formula_in_file_is_not_executed(saved_path, tmp_path):
    marker_path = tmp_path / "executed"
    formula = json.dumps(f"I(noise + open({str(marker_path)!r}, 'w').write('x'))")
    original_formula = '"bs(noise, df=4) + size"'
    modify_file(saved_path, lambda tree: replace_metadata_text(tree, original_formula, formula))
    with pytest.raises(ValueError, match=r"cannot be loaded.*formula"):
        ps.load(saved_path)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("modify_tree", "message"),
    [
        (lambda tree: tree.attrs.update(pstrat_format_version=99), "newer pstrat"),
        (lambda tree: tree.attrs.clear(), "did not write"),
        (lambda tree: tree["pstrat/forest_feature_index"].values.fill(10**6), "inconsistent"),
        (lambda tree: tree["pstrat/study_treatment"].values.fill(7), "none of its strata"),
        (lambda tree: replace_metadata_text(tree, "df=4)", "df=4, degree=2)"), "at fit time"),
        (
            lambda tree: replace_metadata_text(tree, '"feature_index": 0', '"feature_index": 99'),
            "draws do not match",
        ),
    ],
)
def test_invalid_file_is_rejected(saved_path, modify_tree, message):
    modify_file(saved_path, modify_tree)
    with pytest.raises(ValueError, match=message):
        ps.load(saved_path)


def test_corrupt_file_is_rejected(original_fit, saved_path):
    content = saved_path.read_bytes()
    coefficient = original_fit.posterior.draws.coefficients[0, :1].tobytes()
    truncated = [b"", content[: len(content) // 2], content[:-10]]
    for corrupt_content in [*truncated, content.replace(coefficient, bytes(8))]:
        saved_path.write_bytes(corrupt_content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            ps.load(saved_path)


def test_full_disk_preserves_existing_file(original_fit, saved_path, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    saved_path.write_bytes(b"existing")
    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(OSError, match="No space left"):
        original_fit.save(saved_path)
    assert saved_path.read_bytes() == b"existing"
    assert list(saved_path.parent.iterdir()) == [saved_path]


# The fixtures hold simulated data, and their expected values come from the version that saved them.
# If a test below fails, users' files break too: never regenerate a fixture.


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_saving_a_fixture_writes_its_migrated_content(name, tmp_path):
    """For the format 6 fixture, this pins every key, value and array that `save` writes."""
    ps.load(FIXTURE_DIRECTORY / f"{name}.nc").save(tmp_path / "fit.nc")
    assert read_datatree(tmp_path / "fit.nc").attrs["pstrat_format_version"] == 6
    expected = read_stored_fit(FIXTURE_DIRECTORY / f"{name}.nc")
    actual = read_stored_fit(tmp_path / "fit.nc")
    assert actual.metadata == json.loads(json.dumps(expected.metadata))
    assert_deep_equal(actual.arrays, expected.arrays)
    assert_deep_equal(actual.table, expected.table)


def test_every_key_is_documented():
    stored = read_stored_fit(FIXTURE_DIRECTORY / "format_6_sites.nc")
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    array_names = {re.sub(r"_\d+", "_K", name) for name in stored.arrays}
    array_names = {name.replace("propensity_K", "forest") for name in array_names}
    array_names = {re.sub(r"^(reported|model)_.*", r"\1_NAME", name) for name in array_names}
    assert (list_keys(stored.metadata) | array_names) - set(re.findall(r"`(\w+)`", page)) == set()


def test_migrations_import_only_the_schema():
    directory = Path(migrations.__file__).parent
    trees = [ast.parse(path.read_text()) for path in directory.glob("*.py")]
    modules = {
        module
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for module in [getattr(node, "module", None) or node.names[0].name]
        if module.startswith("pstrat") and not module.startswith("pstrat.storage.migrations")
    }
    assert modules == {"pstrat.storage.schema"}


def test_format_1_formula_fixture_gives_stored_values():
    loaded, expected = ps.load(FIXTURE_DIRECTORY / "format_1.nc"), read_expected_values("format_1")
    new_rows = pd.DataFrame({"x": [0.1, 0.8], "region": ["east", "south"]})
    actual = dict(loaded.predict(new_rows, corrected=False).mean(["chain", "draw"]))
    actual["late"] = [loaded.late.estimate, loaded.late.std_error]
    actual["by_region"] = loaded.effect("region", estimand="mixed")[["estimate", "std_error"]]
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert_allclose(actual[name], values, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("kind", ["weighted", "sites", "censored", "latent"])
def test_format_1_fixture_gives_stored_values(kind, tmp_path):
    loaded = ps.load(FIXTURE_DIRECTORY / f"format_1_{kind}.nc")
    actual = dict(
        loaded.predict(loaded.posterior.study.table.head(3), corrected=False).mean(
            ["chain", "draw"]
        )
    )
    actual["late"] = [loaded.late.estimate, loaded.late.std_error]
    actual["mixed"] = loaded.effect("x", bins=2, estimand="mixed")[["estimate", "std_error"]]
    actual["membership"] = loaded.membership().head(4)
    # The stored values include the missingness indicator, which the ArviZ group omits.
    rows = ObservedRows(loaded.model.specification, np.arange(4))
    joint = loaded.posterior.map_chunks(lambda p: {"joint": rows.compute_log_likelihood(p)})
    actual["log_likelihood"] = loaded.posterior.reshape_by_chain(joint["joint"])[1, 5]
    for name, values in read_expected_values("format_1_kinds")[kind].items():
        assert_allclose(actual[name], values, atol=1e-5, err_msg=name)
    loaded.report(tmp_path / "report.html")
    loaded.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").summary().equals(loaded.summary())


@pytest.mark.parametrize("name", [name for name in FIXTURE_NAMES if "format_1" not in name])
def test_later_format_fixture_gives_stored_values(name):
    prefix, kind = name.rsplit("_", 1)
    loaded, expected = ps.load(FIXTURE_DIRECTORY / f"{name}.nc"), read_expected_values(prefix)[kind]
    effect = loaded.predict(loaded.posterior.study.table.head(3), corrected=False).effect.mean(
        ["chain", "draw"]
    )
    assert_allclose(effect, expected["effect"], atol=1e-5)
    assert_allclose([loaded.late.estimate, loaded.late.std_error], expected["late"], atol=1e-5)
    log_likelihood, *_ = loaded.compute_log_likelihood().log_likelihood.data_vars.values()
    assert_allclose(log_likelihood[0, 5, :4], expected["log_likelihood"], atol=1e-5)


def test_old_fit_keeps_ordinal_coding_and_arm_order():
    """The outcome had five levels. The middle one was empty, and pstrat 0.3 dropped it."""
    loaded = ps.load(FIXTURE_DIRECTORY / "format_3_ordinal.nc")
    assert np.unique(loaded.posterior.study.outcome).tolist() == [0, 1, 2, 3]
    assert loaded.posterior.study.get_labels("instrument") == ("call", "control", "sms")
    assert loaded.model.strata[1:3] == ("complier from control to sms", "complier from sms to call")


def test_old_fit_keeps_nonresponse_codes():
    study = ps.load(FIXTURE_DIRECTORY / "format_3_codes.nc").posterior.study
    assert study.outcome.min() == -99 and study.covariates.max() == 999
