import json

import numpy as np
import pandas as pd
import pytest

from pstrat.data.validation import prepare_study


@pytest.fixture
def trial():
    rng = np.random.default_rng(0)
    n = 200
    z = rng.integers(2, size=n)
    w = (rng.random(n) < 0.15 + 0.6 * z).astype(np.int64)
    return pd.DataFrame(
        {
            "y": rng.integers(-40, 40, size=n) / 4 + w,
            "w": w,
            "z": z,
            "age": rng.integers(18, 120, size=n),
            "site": rng.choice(["north", "south", "east"], n),
            "smoker": rng.random(n) < 0.3,
        }
    )


@pytest.fixture(scope="session")
def prepare_checked():
    """Prepare a study with the trial's roles, and assert that it survives a save and reload."""

    def prepare_and_check(data, **overrides):
        roles = dict(
            outcome="y", treatment="w", instrument="z", covariates=["age", "site", "smoker"]
        )
        original = data.copy() if isinstance(data, pd.DataFrame) else None
        study = prepare_study(data, **roles | overrides)
        if original is not None:
            pd.testing.assert_frame_equal(data, original)
        # A saved fit holds the table with its labels as plain text, and the roles as JSON.
        stored_table = study.table.astype(dict.fromkeys(study.roles["levels"], object))
        reloaded = prepare_study(stored_table, **json.loads(json.dumps(study.roles)), trusted=True)
        assert_studies_equal(study, reloaded)
        assert reloaded.roles == study.roles
        pd.testing.assert_frame_equal(reloaded.table, study.table)
        np.testing.assert_array_equal(study.encoder.transform(study.table), study.covariates)
        return study

    return prepare_and_check


def assert_studies_equal(actual, expected):
    assert actual.covariate_names == expected.covariate_names
    assert actual.binary_outcome == expected.binary_outcome
    for field in (
        "outcome",
        "treatment",
        "instrument",
        "event",
        "covariates",
        "weights",
        "cluster",
    ):
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field), strict=True)


@pytest.fixture(scope="session")
def assert_same_study():
    return assert_studies_equal
