"""Execution backends. Each yields the records of one repetition at a time, in completion order."""

from collections.abc import Generator
from typing import Any

from joblib import Parallel, delayed, parallel_config
from threadpoolctl import threadpool_limits

from pstrat.simulation.repetition import FitRecord, RepetitionTask


def run_on_processes(tasks: list[RepetitionTask], worker_count: int) -> Generator[list[FitRecord]]:
    """Run `tasks` on local processes with one BLAS thread each, or in this one if there is one."""
    if worker_count == 1:
        with threadpool_limits(1):
            yield from (task.fit_estimators() for task in tasks)
        return
    # Loky needs no `__main__` guard, and can serialize functions defined in a notebook.
    with parallel_config("loky", inner_max_num_threads=1):
        parallel = Parallel(worker_count, return_as="generator_unordered", batch_size=1)
    yield from parallel(delayed(task.fit_estimators)() for task in tasks)


def run_on_dask(tasks: list[RepetitionTask], client: Any) -> Generator[list[FitRecord]]:
    """Run `tasks` on a Dask cluster. Closing the generator cancels the unfinished tasks."""
    from distributed import as_completed

    futures = [client.submit(task.fit_estimators, pure=False) for task in tasks]
    try:
        for future in as_completed(futures, loop=client.loop):
            yield future.result()
    finally:
        client.cancel(futures)
