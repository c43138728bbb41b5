"""The reader of a fit with `effect_prior`."""

import numpy as np
import pymc as pm

import pstrat as ps

from .conditions import is_selected
from .effect_outputs import GROUPS, expect_effect
from .records import read_estimate, read_row
from .registry import define_output


@define_output("effect_prior", "Fit.late", lambda study: is_selected(study, 3, 8))
def read_effect_under_prior(study):
    """The prior's centre is drawn about the truth, so the posterior must be calibrated."""
    expectation, scale = expect_effect(study), study.fit.late.std_error
    centre = np.random.default_rng([study.seed, 102]).normal(expectation.truth, scale)
    prior = pm.Normal.dist(centre, scale)
    fit = ps.Model(study.data, **study.model_arguments, effect_prior=prior).fit(**study.fit_options)
    yield read_estimate("late", fit.late, expectation)
    by_group = fit.effect(study.builder.columns["group"])
    for label, weight in GROUPS.items():
        yield read_row(label, by_group.loc[label], expect_effect(study, weight))
