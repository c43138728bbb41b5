import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "pstrat"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LAYER_ORDER = (
    *("results", "data", "designs", "model", "kernels", "sampling", "inference", "estimands"),
    *("comparators", "diagnostics", "report", "storage", "backend", "analysis", "simulation"),
)
PYMC_MODULES = {"pymc", "pytensor", "pymc_bart", "bartrs"}
PRINT_LOADED_MODULES = "\nimport sys\nprint(*sys.modules)"


def find_imported_names(source_path):
    """Yield the qualified name of every import in a file or directory, at any nesting depth."""
    for path in source_path.rglob("*.py") if source_path.is_dir() else [source_path]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_imported_layers(layer):
    names = [name.split(".") for name in find_imported_names(PACKAGE / layer)]
    return {name[1] for name in names if name[0] == "pstrat" and name[1:]} & set(LAYER_ORDER) - {
        layer
    }


def test_every_subpackage_is_in_the_layer_order():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYER_ORDER)


@pytest.mark.parametrize("layer", LAYER_ORDER)
def test_layer_imports_only_earlier_layers(layer):
    assert find_imported_layers(layer) <= set(LAYER_ORDER[: LAYER_ORDER.index(layer)])


@pytest.mark.parametrize("layer", ["results", "data"])
def test_base_layers_import_no_other_layer(layer):
    assert find_imported_layers(layer) == set()


def test_import_graph_has_no_cycle():
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}
    graph = {
        module: {
            imported
            for name in find_imported_names(path)
            for imported in (name, name.rpartition(".")[0])
        }
        & paths.keys()
        for module, path in paths.items()
    }
    assert any(graph.values())
    TopologicalSorter(graph).prepare()  # Raises CycleError, which lists the cycle.


def test_dependencies_match_imports():
    modules = {name.split(".")[0] for name in find_imported_names(PACKAGE)}
    distributions = packages_distributions()
    third_party = modules - sys.stdlib_module_names - {"pstrat"}
    imported = {canonicalize_name(distributions[module][0]) for module in third_party}
    declared = {Requirement(line).name for line in PROJECT["project"]["dependencies"]}
    # distributed comes with the dask extra, xarray loads h5netcdf, and users import ArviZ.
    assert imported - {"distributed"} == declared - {"arviz", "h5netcdf"}


def test_lock_file_satisfies_every_requirement():
    lock = (ROOT / "requirements-dev.txt").read_text()
    pins = dict(re.findall(r"^(\S+)==(\S+)", lock, re.MULTILINE))
    assert len(pins) == len(lock.splitlines()), "the lock file holds something other than pins"
    for line in PROJECT["project"]["dependencies"] + PROJECT["dependency-groups"]["dev"]:
        requirement = Requirement(line)
        assert pins[requirement.name] in requirement.specifier, line


def test_import_loads_no_library(run_script):
    added = set(run_script("import pstrat" + PRINT_LOADED_MODULES).split()) - set(
        run_script(PRINT_LOADED_MODULES).split()
    )
    assert {name.split(".")[0] for name in added} - sys.stdlib_module_names == {"pstrat"}


def test_comparators_never_load_pymc(run_script):
    source = """
import pstrat as ps

study = ps.simulation.simulate("C", random_seed=1)
roles = dict(outcome="y", treatment="w")
ps.wald(study.data, **roles, instrument="z")
ps.compare({f.__name__: f(study.data, **study.roles) for f in (ps.tsls, ps.kappa, ps.dml)})
ps.aipw(study.data, **roles, covariates=["x"])
for estimator in (ps.ipw, ps.outcome_regression):
    estimator(study.data, **roles, covariates=["x"], n_boot=20)
"""
    loaded = set(run_script(source + PRINT_LOADED_MODULES).split())
    assert "sklearn" in loaded
    assert loaded & PYMC_MODULES == set()


def test_default_fit_never_loads_pymc(run_script):
    source = """
import pstrat as ps

study = ps.simulation.simulate("C", random_seed=1)
fit = ps.Model(study.data, **study.roles).fit(random_seed=1)
fit.summary(), fit.compare(), fit.effect(by="x"), fit.save("fit.nc"), ps.load("fit.nc").late
"""
    loaded = set(run_script(source + PRINT_LOADED_MODULES).split())
    assert "numba" in loaded
    assert loaded & PYMC_MODULES == set()
