"""Checks of the features that docs/install.md lists, which scripts/check-install runs.

The environment has pstrat's runtime dependencies and Polars, and no development tools.
"""

import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import arviz as az
import numpy as np
import polars as pl

import pstrat as ps

FIT_OPTIONS = dict(chains=2, cores=1, random_seed=1, progressbar=False)


def check_environment_is_clean():
    assert Path(ps.__file__).is_relative_to(sys.prefix), ps.__file__
    assert not any(map(find_spec, ("pytest", "nutpie", "dask")))


def fit_polars(study):
    columns = {name: study.data[name].to_numpy() for name in study.data}
    frame = pl.DataFrame(columns | {"site": np.where(columns["x"] > 0.5, "north", "south")})
    roles = study.roles | {"covariates": ["x", "site"]}
    assert ps.tsls(frame, **study.roles).estimate == ps.tsls(study.data, **study.roles).estimate
    return ps.Model(frame, **roles).fit(**FIT_OPTIONS)


def check_save_and_load(fit):
    fit.save("fit.nc")
    assert ps.load("fit.nc").effect("site").equals(fit.effect("site"))


def check_report(fit):
    fit.report("report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "data:image/" in page and "<th>DML</th>" in page


def check_exports(table):
    table.to_docx("table.docx")
    table.to_excel("table.xlsx")
    for name in ("table.docx", "table.xlsx"):
        with zipfile.ZipFile(name) as archive:
            assert any(b"south" in archive.read(member) for member in archive.namelist()), name
    for text in (table.to_markdown(), table.to_latex(), table.to_html()):
        assert "south" in text, text


def check_arviz(fit):
    summary = az.summary(fit.idata, var_names=["late"], round_to="none")
    assert np.isclose(summary.loc["late", "mean"], fit.late.estimate)
    az.plot_trace(fit.idata, var_names=["late_mixed"]).savefig("trace.png")
    assert Path("trace.png").read_bytes().startswith(b"\x89PNG")


def check_pymc(study):
    """A keyword for `pm.sample` runs the chains through PyMC, with identical draws."""
    model = ps.Model(study.data, **study.roles)
    pymc_fit = model.fit(100, **FIT_OPTIONS, discard_tuned_samples=False)
    assert "warmup_posterior" in pymc_fit.idata.children
    assert np.array_equal(pymc_fit.late.draws, model.fit(100, **FIT_OPTIONS).late.draws)


if __name__ == "__main__":
    check_environment_is_clean()
    study = ps.simulation.simulate("C", n=400, random_seed=1)
    fit = fit_polars(study)
    check_save_and_load(fit)
    check_report(fit)
    check_exports(fit.effect("site"))
    check_arviz(fit)
    check_pymc(study)
