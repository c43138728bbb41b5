"""Simulated studies, and the engine's objects built from given nuisance functions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import pstrat as ps
from pstrat.designs.moments import OUTCOME
from pstrat.inference.engine import Mode, compute_estimand
from pstrat.inference.observation import ObservationModel
from pstrat.inference.one_step import OneStepEstimator
from pstrat.inference.population import WHOLE_STUDY, WeightedSample

ROLES = {"outcome": "y", "treatment": "w", "instrument": "z"}


def simulate_data(row_count=600, confounding=0.0):
    """Simulate a study whose propensity has log odds `confounding * x`. Compliers gain 1 + x."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    propensity = expit(confounding * x)
    z = 1 * (rng.random(row_count) < propensity)
    stratum = rng.choice(3, row_count, p=[0.2, 0.6, 0.2])
    w = np.where(stratum == 1, z, stratum // 2)
    y = 5 + x + 0.5 * stratum + w * (1 + x) + rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "z": z, "w": w, "y": y, "propensity": propensity}).assign(
        weight=rng.uniform(0.3, 2, row_count) * (1 + (x > 0)),
        site=np.arange(row_count) % 20,
        is_high=1 * (x > 0),
    )


def build_model(data, **options):
    return ps.Model(data, **ROLES | {"strata_model": ps.GLM(), "outcome_model": ps.GLM()} | options)


def fit_model(data, draws=300, **options):
    model = build_model(data, **options)
    return model.fit(draws, tune=150, chains=2, cores=1, random_seed=1, progressbar=False)


def build_sample(study, propensity=0.5, population=WHOLE_STUDY):
    """Weight each arm of each group by its normalised inverse propensity scores."""
    group_codes = population.get_group_codes(study.n_obs)
    weights = pd.Series(study.weights / np.where(study.arm, propensity, 1 - propensity))
    arm_weights = weights / weights.groupby([group_codes, study.arm]).transform("sum")
    row_weights = population.compute_row_weights(study)
    return WeightedSample(study, group_codes, row_weights, arm_weights.to_numpy(), study.cluster)


def build_estimator(model, nuisances, is_missing_by_stratum=False):
    """Build the one-step estimator for `nuisances`, which are in the outcome's own units."""
    specification, study = model.specification, model.specification.study
    return OneStepEstimator(
        specification.design.strata,
        specification.cell_indices,
        {OUTCOME: np.nan_to_num(study.outcome)},
        ObservationModel(study, None, is_missing_by_stratum),
        nuisances,
    )


def evaluate_cells(model, compute_value):
    """Stack `compute_value(arm, uptake)` to shape (n_cells, 1, n_rows)."""
    specification = model.specification
    zeros = np.zeros((1, specification.study.n_obs))
    return np.array([zeros + compute_value(*cell) for cell in specification.design.strata.cells])


def get_complier_moments(model):
    """Return the compliers' share, and that share times their treated and control means."""
    design = model.specification.design
    return design.build_contrast_moments(design.primary_contrast)


@dataclass
class RawMoments:
    """An estimand that returns the draws of its moments, and keeps what the engine passed it."""

    moments: list
    required_assumptions: frozenset = frozenset()
    name: str = "the test estimand"

    def build_moments(self, design):
        return self.moments

    def combine_moments(self, estimates):
        self.estimates = estimates
        return {moment: estimates[moment].draws for moment in self.moments}


def estimate_moments(context, moments, population=WHOLE_STUDY, mode=Mode.REPORTED):
    """Return the engine's `MomentEstimates` of `moments`."""
    estimand = RawMoments(list(moments))
    compute_estimand(estimand, context, population, mode)
    return estimand.estimates.select_moments(moments)
