"""The roles `event=`, `censored=` and `cause=`, and the follow-up that supports a horizon."""

import numpy as np
import pandas as pd
import pytest

from pstrat.data.follow_up import choose_horizon, find_follow_up_limit, find_group_follow_up_ends
from pstrat.data.validation import prepare_study

ROLES = {"outcome": "time", "treatment": "w", "instrument": "z"}


@pytest.fixture
def data():
    index = np.arange(240)
    codes = index // 2 % 3
    return pd.DataFrame({"time": index // 2, "z": index % 2, "w": index % 2, "status": codes})


def test_times_of_zero_are_kept_and_negative_times_are_refused(data):
    assert prepare_study(data, **ROLES, censored="status").outcome.min() == 0
    with pytest.raises(ValueError, match="'time' must hold times from 0, but 2 are negative"):
        prepare_study(data.assign(time=data.time - 0.5), **ROLES, censored="status")


@pytest.mark.parametrize("dtype", [int, float, "category", "Int64"])
def test_every_positive_censoring_code_is_censored(data, dtype):
    study = prepare_study(data.astype({"status": dtype}), **ROLES, censored="status")
    np.testing.assert_array_equal(study.event, data.status == 0)
    rebuilt = prepare_study(study.table, **study.roles, trusted=True)
    np.testing.assert_array_equal(rebuilt.event, study.event)


def test_censored_takes_booleans_and_a_declared_label(data):
    data = data.assign(flag=data.status > 0, label=np.where(data.status > 0, "alive", "dead"))
    for options in ({"censored": "flag"}, {"censored": "label", "levels": {"label": "alive"}}):
        study = prepare_study(data, **ROLES, **options)
        np.testing.assert_array_equal(study.event, data.status == 0)


@pytest.mark.parametrize("name", ["CNSR", "os_cnsr", "is_censored"])
def test_a_censoring_flag_is_not_read_as_an_event(data, name):
    data[name] = 1 * (data.status > 0)
    with pytest.raises(ValueError, match=f"pass censored='{name}'"):
        prepare_study(data, **ROLES, event=name)
    study = prepare_study(data, **ROLES, event=name, levels={name: 1})
    np.testing.assert_array_equal(study.event, data[name])


def test_cause_keeps_the_codes_and_counts_them(data):
    study = prepare_study(data, **ROLES, event="status", cause=np.int64(2))
    np.testing.assert_array_equal(study.event, data.status)
    assert "80 events have cause 2, 80 have a competing cause" in study.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event": "status"}, "name one in cause="),
        ({"event": "status", "cause": 3}, "cause=3 does not occur in 'status'"),
        ({"event": "status", "cause": 0}, "positive integer"),
        ({"event": "status", "cause": "death"}, "positive integer"),
        ({"event": "fraction", "cause": 1}, "non-negative integer codes"),
        ({"event": "many", "cause": 1}, "at most 10"),
        ({"event": "status", "cause": 2, "levels": {"status": 2}}, "Remove that entry"),
        ({"censored": "status", "cause": 1}, "needs event="),
        ({"censored": "status", "event": "status"}, "not both"),
        ({"censored": "positive"}, "never 0"),
    ],
)
def test_invalid_event_arguments_are_refused(data, options, message):
    data = data.assign(fraction=data.status / 2, many=data.time, positive=data.status + 1)
    with pytest.raises(ValueError, match=message):
        prepare_study(data, **ROLES, **options)


def test_horizon_ends_with_the_shorter_follow_up(data):
    """The control arm is followed to time 40, and the treated arm to 119."""
    data["event"] = (data.z == 1) | (data.time < 40)
    data["time"] = data.time.where(data.event, 40)
    study = prepare_study(data, **ROLES, event="event")
    assert choose_horizon(study, None) == 40
    assert find_follow_up_limit(study, arms=[1]).time == 119
    with pytest.raises(ValueError, match="ends at 40 where 'z' is 0 and 'w' is 0; got 41"):
        choose_horizon(study, 41)


@pytest.mark.parametrize(("cell_size", "expected"), [(1, 119), (30, 5)])
def test_only_a_negligible_cell_may_end_before_the_limit(data, cell_size, expected):
    is_in_cell = (data.z == 1) & (data.time < cell_size)
    data = data.assign(
        event=~is_in_cell, w=data.w * ~is_in_cell, time=data.time.mask(is_in_cell, 5)
    )
    assert find_follow_up_limit(prepare_study(data, **ROLES, event="event")).time == expected


def test_a_group_ends_at_its_last_time_only_if_that_is_censored(data):
    study = prepare_study(data.assign(event=data.time != 39), **ROLES, event="event")
    ends = find_group_follow_up_ends(study, data.time.to_numpy() // 40, [0, 1])
    np.testing.assert_array_equal(ends, [39, np.inf, np.inf])
