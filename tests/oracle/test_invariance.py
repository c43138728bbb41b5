"""Labels, the order of the rows, the outcome's unit and the seed do not move an estimate."""

from dataclasses import replace

import numpy as np
import pytest

from .axes import Axes
from .consistency import MAX_SHIFT, compute_monte_carlo_tolerance
from .outputs import OUTPUTS
from .registry import evaluate_outputs
from .study import Study

KINDS = ("summary: effects", "summary: shares", "effect: subgroups", "profile", "transport")
BASE_AXES = [
    Axes("two_sided", "numeric", "confounded", weights=True),
    Axes("truncation", "numeric", "clusters", missingness="at_random"),
    Axes("several_treatments", "numeric", "blocks", components="glm"),
]
TRANSFORMATIONS = {
    "rename": lambda study: replace(study, axes=study.axes._replace(labels="words")),
    "reorder": lambda study: replace(study, axes=study.axes._replace(row_order="sorted")),
    "rescale": lambda study: replace(study, outcome_scale=1000.0),
    "reseed": lambda study: replace(study, fit_seed=1),
}


def collect_records(study):
    """By kind and label. Renaming several treatments may change which effect is the primary."""
    kinds = KINDS[:2] if study.axes.design == "several_treatments" else KINDS
    evaluation = evaluate_outputs(study, [output for output in OUTPUTS if output.kind in kinds])
    assert evaluation.exceptions == {}
    return {(kind, r.label): r for kind, records in evaluation.records.items() for r in records}


@pytest.fixture(scope="module", params=BASE_AXES, ids=str)
def baseline(request):
    # Unidentified strata mix slowly, so they need more draws for an effective sample size of 400.
    draw_count = 3000 if request.param.design == "several_treatments" else 750
    study = Study(request.param, 0, 800, draw_count=draw_count)
    return study, collect_records(study)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_estimates_are_invariant(baseline, transformation):
    study, expected_records = baseline
    records = collect_records(TRANSFORMATIONS[transformation](study))
    assert records.keys() == expected_records.keys()
    shifts = {}
    for key, expected in expected_records.items():
        # The reference's standard error scales exactly with the unit of each estimand.
        unit_ratio = 1  # An empty stratum's share has no such error, and no unit.
        if expected.reference_std_error > 0:
            unit_ratio = records[key].reference_std_error / expected.reference_std_error
        shifts[key] = (records[key].estimate / unit_ratio - expected.estimate) / expected.std_error
        assert records[key].std_error / unit_ratio == pytest.approx(expected.std_error, rel=0.15)
    tolerance = compute_monte_carlo_tolerance(study.call_fit("summary")["ess"].min())
    assert {key: shift for key, shift in shifts.items() if not abs(shift) < tolerance} == {}
    assert np.sqrt(np.mean(np.square(list(shifts.values())))) < MAX_SHIFT
