"""Every public output against the oracle, over a pairwise cover of the axes.

`python benchmarks/oracle.py --cover-index N` prints every record of the study `N-...`.
"""

from dataclasses import replace

import pytest

from .consistency import list_inconsistencies
from .outputs import OUTPUTS
from .records import MAX_Z_SCORE
from .registry import evaluate_outputs
from .study import list_cover_studies

#: An error beyond this many standard errors fails without a replication.
CONCLUSIVE_Z_SCORE = 6.0
REPLICATION_SIZE_FACTOR = 4


@pytest.fixture(
    scope="module", params=list_cover_studies(), ids=lambda study: f"{study.seed}-{study.axes}"
)
def evaluated_study(request):
    # The copy keeps the parameter from holding the fit and the population after its tests.
    study = replace(request.param)
    return study, evaluate_outputs(study, OUTPUTS)


def list_failures(evaluation):
    failures = [(kind, message) for kind, message in evaluation.exceptions.items()]
    for kind, records in evaluation.records.items():
        for record in records:
            if violations := record.list_violations():
                failures.append((kind, f"{' and '.join(violations)}: {record}"))
    return failures


def is_inconclusive(records):
    """Whether the only violations are errors that chance can explain."""
    violating = [record for record in records if record.list_violations()]
    return bool(violating) and all(
        record.list_violations() == ["error"]
        and MAX_Z_SCORE < abs(record.z_score) <= CONCLUSIVE_Z_SCORE
        for record in violating
    )


def test_outputs_match_oracle(evaluated_study):
    """The cover has thousands of records, so chance alone can put one beyond 4 standard errors.

    Such an output must pass on an independent sample of four times the size, which doubles the
    z-score of a bias.
    """
    study, evaluation = evaluated_study
    kinds = {kind for kind, records in evaluation.records.items() if is_inconclusive(records)}
    failures = [failure for failure in list_failures(evaluation) if failure[0] not in kinds]
    if kinds:
        row_count = REPLICATION_SIZE_FACTOR * study.row_count
        replication = replace(study, row_count=row_count, sample_index=1)
        outputs = [output for output in OUTPUTS if output.kind in kinds]
        replicated_failures = list_failures(evaluate_outputs(replication, outputs))
        failures += [(f"{kind} (replicated)", message) for kind, message in replicated_failures]
    assert not failures, "\n".join(f"{kind}: {message}" for kind, message in failures)


def test_outputs_of_one_quantity_agree(evaluated_study):
    study, evaluation = evaluated_study
    messages = list_inconsistencies(study, evaluation.refusals)
    assert not messages, "\n".join(f"{label}: {message}" for label, message in messages.items())
