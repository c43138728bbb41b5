"""One repetition of a simulation study: draw a data set, and fit each estimator to it."""

import json
from copy import deepcopy
from dataclasses import dataclass
from hashlib import sha256
from inspect import signature
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from pstrat.simulation.designs import simulate
from pstrat.simulation.estimators import EstimatorFunction
from pstrat.simulation.sample import Sample, SimulationDesign

type FitRecord = dict[str, Any]


class DatasetKey(NamedTuple):
    """The identifier of a data set. Its fields determine the seed, and are checkpoint keys."""

    design: str
    n: int
    overlap: float | None
    repetition: int


KEY_FIELDS = (*DatasetKey._fields, "estimator")
ESTIMATE_FIELDS = ("estimate", "std_error", "lower", "upper")
RECORD_FIELDS = (*KEY_FIELDS, "true_late", *ESTIMATE_FIELDS, "seconds", "error")


@dataclass(frozen=True)
class RepetitionTask:
    """The unit of work that a backend sends to a worker."""

    key: DatasetKey
    design: SimulationDesign
    estimators: dict[str, EstimatorFunction]
    random_seed: int

    def fit_estimators(self) -> list[FitRecord]:
        """Simulate the data set, and return one record with `RECORD_FIELDS` per estimator."""
        # Hashing the key makes the seeds independent of the worker and of the other tasks.
        digest = sha256(json.dumps([self.random_seed, *self.key]).encode()).digest()
        data_sequence, fit_sequence = np.random.SeedSequence(int.from_bytes(digest)).spawn(2)
        sample = simulate(
            self.design, self.key.n, overlap=self.key.overlap, random_seed=data_sequence
        )
        fit_seed = int(fit_sequence.generate_state(1)[0]) // 2  # Some libraries need 31 bits.
        return [
            self.key._asdict()
            | {"estimator": name, "true_late": float(sample.late)}
            | _fit_estimator(estimator, sample, fit_seed)
            for name, estimator in self.estimators.items()
        ]


def _fit_estimator(estimator: EstimatorFunction, sample: Sample, seed: int) -> FitRecord:
    """Time one fit. An exception or a non-finite result is recorded in `error`, not raised."""
    options = {"random_seed": seed} if "random_seed" in signature(estimator).parameters else {}
    start_time = perf_counter()
    try:
        # Copies isolate the later estimators from one that mutates its arguments.
        result = estimator(sample.data.copy(), **deepcopy(sample.roles), **options)
        values = map(float, [result.estimate, result.std_error, *result.interval()])
        record: FitRecord = dict(zip(ESTIMATE_FIELDS, values, strict=True))
        if not np.isfinite(list(record.values())).all():
            raise ArithmeticError(f"the result is not finite: {record}")
        record["error"] = None
    except Exception as error:
        record = dict.fromkeys(ESTIMATE_FIELDS) | {"error": f"{type(error).__name__}: {error}"}
    return record | {"seconds": perf_counter() - start_time}
