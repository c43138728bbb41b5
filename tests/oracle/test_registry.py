"""The registry is complete, and its criteria reject wrong results."""

from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

import pstrat as ps

from .axes import build_pairwise_cover, list_valid_axes
from .outputs import OUTPUTS
from .records import Record
from .registry import NO_ESTIMATE, Refusal, define_output, evaluate_outputs
from .study import list_cover_studies

CORRECT_RECORD = Record("effect", 1.1, 0.1, 0.9, 1.3, 1.0, 1.0, reference_std_error=0.1)


def test_every_public_name_has_an_oracle_or_a_reason():
    public_names = {f"ps.{name}" for name in ps.__all__}
    public_names |= {f"Fit.{name}" for name in dir(ps.Fit) if not name.startswith("_")}
    tested_names = {output.public_name for output in OUTPUTS}
    assert public_names - tested_names - NO_ESTIMATE.keys() == set()
    assert (tested_names | NO_ESTIMATE.keys()) - public_names == set()
    assert tested_names & NO_ESTIMATE.keys() == set()


def test_kinds_of_output_are_unique():
    assert len({output.kind for output in OUTPUTS}) == len(OUTPUTS)


def test_cover_contains_every_valid_pair():
    def collect_pairs(studies):
        return {pair for axes in studies for pair in combinations(axes.list_values(), 2)}

    assert collect_pairs(build_pairwise_cover()) == collect_pairs(list_valid_axes())


def test_cover_requires_a_result_from_every_output():
    studies = list_cover_studies()

    def is_tested(output, study):
        required = [refusal for refusal in output.refusals if refusal.is_required]
        return output.condition(study) and not any(r.condition(study) for r in required)

    untested = [o.kind for o in OUTPUTS if not any(is_tested(o, study) for study in studies)]
    assert untested == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"estimate": 1.41}, ["error"]),
        ({"estimate": 0.59}, ["error"]),
        ({"estimate": np.nan}, ["error"]),
        ({"std_error": np.nan}, ["error"]),
        ({"std_error": 0.0}, ["error"]),
        ({"estimate": 2.0, "std_error": 0.3}, ["too wide"]),
        ({"estimate": 1.8, "truth_upper": 1.5}, []),
        ({"estimate": 2.0, "truth_upper": 1.5}, ["error"]),
        ({"std_error": 0.01, "is_model_based": True}, []),
        ({"estimate": 1.5, "std_error": np.nan, "is_model_based": True}, ["error"]),
    ],
)
def test_record_lists_its_violations(changes, expected):
    assert replace(CORRECT_RECORD, **changes).list_violations() == expected


@pytest.mark.parametrize(
    ("error", "is_refusal_expected", "expected_field"),
    [
        (None, False, "records"),
        (None, True, "exceptions"),
        (ValueError("A dose has no strata."), True, "refusals"),
        (ValueError("A dose has no strata."), False, "exceptions"),
        (ValueError("Shapes do not match."), True, "exceptions"),
        (KeyError("dose"), True, "exceptions"),
    ],
)
def test_only_the_expected_refusal_is_accepted(error, is_refusal_expected, expected_field):
    @define_output("kind", "Fit.late", refusals=[Refusal(lambda _: is_refusal_expected, "dose")])
    def read_records(study):
        if error:
            raise error
        return [CORRECT_RECORD]

    evaluation = evaluate_outputs(SimpleNamespace(call_fit=lambda method: None), [read_records])
    assert [name for name, entries in vars(evaluation).items() if entries] == [expected_field]
