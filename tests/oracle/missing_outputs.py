"""Readers of the sensitivity to missing outcomes."""

import numpy as np

from . import estimands
from .conditions import has_exclusion, has_latent_missingness
from .effect_outputs import expect_effect
from .records import read_row
from .registry import Refusal, define_output
from .simulator import ALL_STRATA


def compute_shift_slope(study, side):
    """What one unit of shift in the treated (`side` 0) or control (1) arm adds to the effect."""
    population, model, stratum = study.population, study.model, study.primary_stratum
    people, arm = population.people, stratum.compared_arms[side]
    auxiliary = model.draw_auxiliary(np.random.default_rng(study.seed), people.outcome[arm])
    missing_probability = 1 - model.compute_response_probability(
        people, np.full(len(people.x), arm), people.exposure[arm], None, auxiliary
    )
    if has_exclusion(study):  # The whole arm's shift is attributed to the compliers.
        mean = population.get_members(ALL_STRATA).compute_mean(missing_probability)
        mean = mean / estimands.compute_share(population, stratum)
    else:
        mean = population.get_members(stratum).compute_mean(missing_probability)
    return (1 - 2 * side) * mean[0]


@define_output(
    "sensitivity: missing_shift",
    "Fit.sensitivity",
    refusals=[
        Refusal(lambda study: study.axes.missingness == "none", "needs missing outcomes"),
        Refusal(has_latent_missingness, "latent_ignorable"),
    ],
)
def read_missing_shift(study):
    # The missing outcomes of a rare event can only move up.
    size = 0.2 if study.model.has_binary_outcome else study.outcome_sd
    expectation = expect_effect(study)
    for side, arm in enumerate(("treated", "control")):
        shift = size
        if study.model.has_binary_outcome:
            grid = study.fit.sensitivity(missing_shift={arm: True}).index
            shift = size if grid.max() > size else -size
        row = study.fit.sensitivity(missing_shift={arm: [shift]}).iloc[0]
        truth = expectation.truth + shift * compute_shift_slope(study, side)
        yield read_row(arm, row, expectation._replace(truth=truth))
