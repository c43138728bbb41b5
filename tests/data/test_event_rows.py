"""Outcomes in rows without the intermediate event, and events that are unknown."""

import numpy as np
import pandas as pd
import pytest

import pstrat as ps
from pstrat.data.validation import prepare_study

ROLES = dict(outcome="y", treatment="z", intermediate="s")


def simulate_trial(recorded_count):
    """Of 200 rows without the event, `recorded_count` have an outcome."""
    rng, row_indices = np.random.default_rng(0), np.arange(600)
    has_event = row_indices >= 200
    y = np.where(has_event | (row_indices < recorded_count), rng.normal(size=600), np.nan)
    return pd.DataFrame(dict(y=y, z=rng.integers(2, size=600), s=1 * has_event))


@pytest.mark.parametrize(
    ("recorded_count", "missing"), [(1, "raise"), (99, "raise"), (99, "drop"), (39, "model")]
)
def test_few_outcomes_without_the_event_are_not_used(recorded_count, missing):
    data = simulate_trial(recorded_count)
    study = prepare_study(data, **ROLES, missing=missing)
    np.testing.assert_array_equal(study.outcome, simulate_trial(0).y)
    assert study.truncated
    assert data.y.count() == 400 + recorded_count
    (note,) = study.notes
    assert f"recorded in {recorded_count} of the 200 rows" in note
    assert "not used" in note


def test_ordered_outcomes_without_the_event_are_not_used():
    data = simulate_trial(10)
    data["y"] = pd.cut(data.y, [-9, -0.5, 0.5, 9], labels=["poor", "fair", "good"])
    assert prepare_study(data, **ROLES).truncated


def test_many_outcomes_without_the_event_are_modelled():
    study = prepare_study(simulate_trial(40), **ROLES, missing="model")
    assert not study.truncated
    assert study.missing.sum() == 160
    assert "missing at random" in study.notes[0]


def test_bounds_do_not_depend_on_outcomes_without_the_event():
    expected, actual = (ps.bounds(simulate_trial(count), **ROLES) for count in (0, 60))
    assert (actual.lower, actual.upper) == (expected.lower, expected.upper)
    assert any("not used" in note for note in actual.notes)


def test_actg175_keeps_its_measurements_off_treatment(read_public_data):
    data = read_public_data("actg175").query("arms < 2").eval("adhered = 1 - offtrt")
    roles = dict(outcome="cd496", treatment="arms", intermediate="adhered")
    for missing, expected in (("drop", "not used"), ("model", "missing at random")):
        note = prepare_study(data, **roles, missing=missing).notes[0]
        assert "recorded in 132 of" in note
        assert expected in note


@pytest.mark.parametrize("missing", ["raise", "model"])
def test_censored_event_is_refused_without_advising_deletion(missing):
    data = simulate_trial(0).assign(s=lambda d: d.s.where(d.index >= 30))
    with pytest.raises(ValueError, match=r"'s' is missing in 30 row.*biased") as error:
        ps.Model(data, **ROLES, missing=missing)
    assert "drop" not in str(error.value)


def test_dropping_censored_events_states_the_bias():
    data = simulate_trial(0).assign(s=lambda d: d.s.where(d.index >= 30))
    study = prepare_study(data, **ROLES, missing="drop")
    assert study.n_obs == 570
    assert "biased" in study.notes[0]
