"""The mutants stay applicable as the package is edited."""

import ast

import pytest

from .inference_mutants import INFERENCE_MUTANTS
from .runner import ROOT
from .sampler_mutants import SAMPLER_MUTANTS

MUTANTS = [*INFERENCE_MUTANTS, *SAMPLER_MUTANTS]


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_pattern_occurs_once_and_changes_the_syntax_tree(mutant):
    source = (ROOT / "pstrat" / mutant.path).read_text(encoding="utf-8")
    assert not ast.compare(ast.parse(mutant.mutate_source(source)), ast.parse(source))


def test_mutant_names_are_unique():
    assert len({mutant.name for mutant in MUTANTS}) == len(MUTANTS)


def test_sampler_mutants_name_existing_tests():
    for test in {test for mutant in SAMPLER_MUTANTS for run in mutant.test_runs for test in run}:
        path, name = test.partition("[")[0].split("::")
        assert f"def {name}(" in (ROOT / path).read_text(encoding="utf-8")
