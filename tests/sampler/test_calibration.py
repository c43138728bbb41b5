"""Simulation-based calibration: a small run of benchmarks/calibration.py."""

import runpy
from pathlib import Path

import pytest

import pstrat as ps

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "calibration.py"


@pytest.mark.parametrize("family", ["bernoulli", "mean"])
@pytest.mark.parametrize("component", [ps.GLM(), ps.BART(n_trees=5)], ids=["GLM", "BART"])
def test_calibration_ranks_are_uniform(component, family):
    compute_p_values = runpy.run_path(str(SCRIPT))["compute_p_values"]
    assert min(compute_p_values(component, family, n_rows=60, repetitions=160, workers=1)) > 0.001
