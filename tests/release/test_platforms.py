"""Platform differences: the start method of processes, and the location of the cache."""

import sys
from pathlib import Path

import pytest
from nbformat.v4 import new_code_cell, new_notebook

import pstrat as ps
from pstrat.kernels.jit import CACHE_DIRECTORY

# macOS and Windows spawn their processes. The script defines a design, and has no main guard.
SPAWN_SCRIPT = """
import multiprocessing

import pstrat as ps

multiprocessing.set_start_method("spawn", force=True)
print("started")


def simulate_study(n, rng):
    return ps.simulation.simulate("C", n, random_seed=rng)


study = simulate_study(200, 1)
model = ps.Model(study.data, **study.roles)
serial, parallel = (model.fit(draws=50, cores=n, random_seed=1).late.draws for n in (1, 2))
assert (serial == parallel).all()

results = ps.simulation.run(simulate_study, "2sls", repetitions=4, workers=2, random_seed=1)
print("estimates:", results.repetitions["estimate"].count())
"""

# The start method is Linux's default, forkserver. There is no main guard.
PYMC_BART_SCRIPT = """
import multiprocessing

import pstrat as ps
from pstrat.sampling.cores import count_available_cores

start_method = multiprocessing.get_start_method()
print("started")
child_counts = []


def count_children(**_):
    child_counts.append(len(multiprocessing.active_children()))


study = ps.simulation.simulate("C", 200, random_seed=1)
forest = ps.BART(engine="pymc-bart", n_trees=5)
model = ps.Model(study.data, **study.roles, strata_model=forest, outcome_model=ps.GLM())
fit = model.fit(draws=10, tune=10, chains=2, progressbar=False, callback=count_children)
assert fit.late.draws.size == 20
# One child is pymc-bart's manager, and the others run chains.
assert max(child_counts) > 1 or count_available_cores() == 1
assert multiprocessing.get_start_method() == start_method
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its processes")
def test_pymc_bart_uses_several_processes_without_a_main_guard(run_script):
    assert run_script(PYMC_BART_SCRIPT).count("started") == 1


def test_script_without_a_main_guard_under_spawn(run_script):
    stdout = run_script(
        SPAWN_SCRIPT + "model.fit(draws=20, tune=20, compute_convergence_checks=False)"
    )
    assert stdout.count("started") == 1
    assert "estimates: 4" in stdout


def test_notebook_under_spawn(run_notebook):
    outputs = run_notebook(new_notebook(cells=[new_code_cell(SPAWN_SCRIPT)]))
    assert "estimates: 4" in "".join(output.get("text", "") for output in outputs)


def test_machine_code_is_cached_outside_the_package():
    study = ps.simulation.simulate("C", random_seed=1)
    ps.Model(study.data, **study.roles).fit(draws=20, tune=20, progressbar=False)
    assert any(CACHE_DIRECTORY.rglob("*.nbc"))
    assert not any(Path(ps.__file__).parent.rglob("*.nb[ci]"))
