"""Runs tests on mutated copies of the package, each in a new process."""

import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from importlib.util import cache_from_source
from io import StringIO
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
#: The kernel cache is keyed by path and source, so a fixed path compiles unmutated kernels once.
COPY_DIRECTORY = ROOT / ".cache" / "mutation"
#: The fork server imports these once. It must not import pstrat.
PRELOADED_MODULES = [
    *("linearmodels.iv", "matplotlib.pyplot", "numba", "pytest", "scipy.stats"),
    *("statsmodels.api", "xarray"),
]


class FailureRecorder:
    """A pytest plugin that lists the tests that fail on an assertion, and not on a crash."""

    def __init__(self):
        self.test_names = []

    def pytest_runtest_makereport(self, item, call):
        if call.excinfo and call.excinfo.errisinstance((AssertionError, pytest.fail.Exception)):
            self.test_names.append(item.name)


def run_pytest(arguments):
    """Run pytest on the copy; return its exit code, its failed assertions and its output."""
    os.chdir(COPY_DIRECTORY)
    sys.path[0] = str(COPY_DIRECTORY)  # The first entry is the original `tests` directory.
    os.environ["PYTHONPATH"] = str(COPY_DIRECTORY)
    recorder = FailureRecorder()
    with redirect_stdout(StringIO()) as output:
        exit_code = pytest.main(["-xq", "--tb=line", *arguments], [recorder])
    return exit_code, recorder.test_names, output.getvalue()


def copy_project():
    shutil.rmtree(COPY_DIRECTORY, ignore_errors=True)
    for name in ("pstrat", "tests", "models"):
        shutil.copytree(ROOT / name, COPY_DIRECTORY / name)
    for name in ("pyproject.toml", "conftest.py"):
        shutil.copy(ROOT / name, COPY_DIRECTORY)


def write_source(path, source):
    path.write_text(source, encoding="utf-8")
    # Bytecode is validated by size and whole seconds, which two versions of a file can share.
    Path(cache_from_source(path)).unlink(missing_ok=True)


@contextmanager
def apply_mutant(mutant):
    path = COPY_DIRECTORY / "pstrat" / mutant.path
    source = path.read_text(encoding="utf-8")
    write_source(path, mutant.mutate_source(source))
    try:
        yield
    finally:
        write_source(path, source)


def count_survivors(mutants):
    """Print each mutant's results, and return the number that some test run does not detect."""
    copy_project()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    survivor_names = set()
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        tests = {test for mutant in mutants for run in mutant.test_runs for test in run}
        exit_code, _, output = pool.submit(run_pytest, sorted(tests)).result()
        if exit_code:
            raise RuntimeError(f"The tests fail without any mutation:\n{output}")
        for mutant in mutants:
            with apply_mutant(mutant):
                for arguments in mutant.test_runs:
                    exit_code, test_names, output = pool.submit(run_pytest, arguments).result()
                    if test_names:
                        status = f"killed by {test_names[0]}"
                    else:
                        status = f"CRASHED\n{output}" if exit_code else "SURVIVED"
                        survivor_names.add(mutant.name)
                    print(f"{mutant.name}: {status}", flush=True)  # noqa: T201
    return len(survivor_names)
