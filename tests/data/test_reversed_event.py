"""An intermediate event counts as reversed only if the outcome is nearly absent where it is 1."""

import numpy as np
import pandas as pd
import pytest

import pstrat as ps


def build_model(recorded_share):
    """The outcome is recorded in that share of the rows with the event, and 70% of the others."""
    rng = np.random.default_rng(0)
    z, event = rng.integers(2, size=(2, 600))
    is_recorded = rng.random(600) < np.where(event, recorded_share, 0.7)
    data = pd.DataFrame({"z": z, "s": event, "y": np.where(is_recorded, rng.random(600), np.nan)})
    return ps.Model(data, outcome="y", treatment="z", intermediate="s", missing="model")


def test_heavy_missingness_with_the_event_is_modelled():
    assert build_model(0.4).specification.study.n_obs == 600


def test_outcome_absent_with_the_event_raises():
    with pytest.raises(ValueError, match="reversed"):
        build_model(0.02)
