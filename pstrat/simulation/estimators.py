"""The registry of built-in estimators.

An estimator is a function `estimator(data, *, outcome, treatment, instrument, covariates)`,
with `intermediate` instead of `instrument` for a design with deaths. It returns an object with
`.estimate`, `.std_error` and `.interval()`. If it has a parameter named `random_seed`, the runner
passes one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

import pstrat as ps
from pstrat.results.estimate import Estimate

type EstimatorFunction = Callable[..., Any]


def fit_default_model(data: pd.DataFrame, *, random_seed: int, **roles: Any) -> Estimate:
    """Return the posterior LATE of `ps.Model` with its default settings."""
    # Repetitions run in parallel, so more cores per fit would oversubscribe the machine.
    return ps.Model(data, **roles).fit(random_seed=random_seed, cores=1, progressbar=False).late


def fit_pstrata_model(data: pd.DataFrame, *, random_seed: int, **roles: Any) -> Estimate:
    """Return the posterior LATE of PStrata's model, in which both components are GLMs."""
    components = {"strata_model": ps.GLM(), "outcome_model": ps.GLM()}
    return fit_default_model(data, random_seed=random_seed, **roles, **components)


def fit_princebart_model(data: pd.DataFrame, *, random_seed: int, **roles: Any) -> Estimate:
    """Return the posterior LATE of princeBART's model, with an independent forest per mean."""
    components = {"strata_model": ps.BART(shared=False), "outcome_model": ps.BART(shared=False)}
    return fit_default_model(data, random_seed=random_seed, **roles, **components)


ESTIMATORS: dict[str, EstimatorFunction] = {
    "2sls": ps.tsls,
    "kappa": ps.kappa,
    "dml": ps.dml,
    "principal_score": ps.principal_score,
    "principal_weighting": partial(ps.principal_score, method="weighting"),
    "survivors": partial(ps.principal_score, method="naive"),
    "pstrat": fit_default_model,
    "pstrata": fit_pstrata_model,
    "unrelated_forests": fit_princebart_model,
}
