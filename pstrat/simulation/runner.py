"""Run a simulation study over designs, sample sizes, overlaps, repetitions and estimators."""

import warnings
from collections.abc import Iterable
from contextlib import closing, nullcontext
from os import PathLike
from pathlib import Path
from secrets import randbits
from typing import Any

import pandas as pd
from joblib import cpu_count
from rich.progress import MofNCompleteColumn, Progress

from pstrat.data.arguments import require_count
from pstrat.simulation.backends import run_on_dask, run_on_processes
from pstrat.simulation.checkpoint import append_records, load_checkpoint
from pstrat.simulation.designs import DESIGNS
from pstrat.simulation.estimators import ESTIMATORS
from pstrat.simulation.grid import (
    FunctionRegistry,
    FunctionSelection,
    build_dataset_keys,
    resolve_functions,
)
from pstrat.simulation.repetition import (
    ESTIMATE_FIELDS,
    KEY_FIELDS,
    RECORD_FIELDS,
    DatasetKey,
    FitRecord,
    RepetitionTask,
)
from pstrat.simulation.results import Results

type RecordIndex = dict[tuple[Any, ...], FitRecord]


def run(
    designs: FunctionSelection,
    estimators: FunctionSelection,
    *,
    n: int | Iterable[int] | None = None,
    overlaps: float | Iterable[float] | None = None,
    repetitions: int = 100,
    random_seed: int | None = None,
    workers: int | None = None,
    client: Any = None,
    checkpoint: str | PathLike[str] | None = None,
    progressbar: bool = True,
) -> Results:
    """Fit every estimator to the same simulated data sets.

    A fit that fails is recorded in the results and does not stop the study. A keyboard interrupt
    returns the fits that have finished, with a warning.

    Parameters
    ----------
    designs : str, callable, or a list or dict of them
        Keys of `ps.simulation.DESIGNS`, or functions `design(n, rng)` that return a `Sample`.
        The keys of a dict label the results.
    estimators : str, callable, or a list or dict of them
        Keys of `ps.simulation.ESTIMATORS`, or functions `estimator(data, **roles)` that return an
        object with `estimate`, `std_error` and `interval()`. A function with a `random_seed`
        parameter is passed a seed.
    n : int, iterable of int or None, default None
        The sample sizes. None uses each design's default.
    overlaps : float, iterable of float or None, default None
        The minimum probabilities of either value of the instrument, each in (0, 0.5]. None uses
        each design's default. A design without an `overlap` parameter runs once.
    repetitions : int, default 100
        The number of data sets per design, sample size and overlap.
    random_seed : int or None, default None
        None uses the checkpoint's seed, or else a new one, which the results record.
    workers : int or None, default None
        The number of local processes. None uses one per core, and 1 uses the calling process.
    client : dask.distributed.Client or None, default None
        A client whose cluster runs the fits instead of local processes.
    checkpoint : path-like or None, default None
        A JSON Lines file to which finished fits are appended. Fits already in it are not repeated.
    progressbar : bool, default True
        Whether to display a progress bar.

    Returns
    -------
    Results
        One row per fit in `repetitions`, and the performance metrics in `summary()`.

    Raises
    ------
    ValueError
        If a name is unknown or duplicated, a number is out of range, both `workers` and `client`
        are given, or `checkpoint` is another kind of file or stores another `random_seed`.
    TypeError
        If a design or estimator is neither a name nor a function, or `n` or `overlaps` is not
        numeric.
    KeyboardInterrupt
        If the study is interrupted before any fit has finished.

    Examples
    --------
    >>> import pstrat as ps
    >>> options = dict(repetitions=3, random_seed=1, workers=1, progressbar=False)
    >>> results = ps.simulation.run(["A", "C"], ["2sls", "kappa"], **options)
    >>> results.summary()["repetitions"].tolist()
    [3, 3, 3, 3]
    """
    named_designs = resolve_functions("design", designs, DESIGNS)
    named_estimators = resolve_functions("estimator", estimators, ESTIMATORS)
    dataset_keys = build_dataset_keys(named_designs, n, overlaps, repetitions)
    if client is not None and workers is not None:
        raise ValueError(
            f"Pass workers or client, not both; got workers={workers!r} and a client, whose "
            "cluster sets the number of workers."
        )
    worker_count = cpu_count() if workers is None else workers
    seed = randbits(32) if random_seed is None else random_seed
    require_count("workers", worker_count, 1)
    require_count("random_seed", seed, 0)
    seed = int(seed)  # A NumPy integer is not JSON serializable.

    records: list[FitRecord] = []
    if checkpoint is not None:
        seed, records = load_checkpoint(Path(checkpoint), seed, use_stored_seed=random_seed is None)
    finished = _index_records(records)
    tasks = _build_pending_tasks(dataset_keys, named_designs, named_estimators, seed, finished)
    fit_keys = [(*key, name) for key in dataset_keys for name in named_estimators]
    batches = (
        run_on_processes(tasks, int(worker_count)) if client is None else run_on_dask(tasks, client)
    )
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with closing(batches), progress if progressbar else nullcontext():
            progress_id = progress.add_task(
                "Fits", total=len(fit_keys), completed=len(finished.keys() & fit_keys)
            )
            for records in batches:
                finished |= _index_records(records)
                if checkpoint is not None:
                    append_records(Path(checkpoint), records)
                progress.advance(progress_id, len(records))
    except KeyboardInterrupt:
        if finished.keys().isdisjoint(fit_keys):
            raise
        warnings.warn("Interrupted: the results contain only the finished fits.", stacklevel=2)

    table = _tabulate_records([finished[key] for key in fit_keys if key in finished])
    return Results(repetitions=table, random_seed=seed, planned=len(fit_keys))


def _index_records(records: list[FitRecord]) -> RecordIndex:
    return {tuple(record[field] for field in KEY_FIELDS): record for record in records}


def _build_pending_tasks(
    dataset_keys: list[DatasetKey],
    designs: FunctionRegistry,
    estimators: FunctionRegistry,
    seed: int,
    finished: RecordIndex,
) -> list[RepetitionTask]:
    """Return a task for each data set that has an estimator without a record in `finished`."""
    tasks = []
    # Ordering by repetition keeps the scenarios of an interrupted study balanced.
    for key in sorted(dataset_keys, key=lambda key: key.repetition):
        pending = {name: fit for name, fit in estimators.items() if (*key, name) not in finished}
        if pending:
            tasks.append(RepetitionTask(key, designs[key.design], pending, seed))
    return tasks


def _tabulate_records(records: list[FitRecord]) -> pd.DataFrame:
    # Explicit dtypes keep a column whose values are all None from having dtype object.
    dtypes = dict.fromkeys(("overlap", *ESTIMATE_FIELDS), float) | {"error": "string"}
    return pd.DataFrame(records, columns=RECORD_FIELDS).astype(dtypes)
