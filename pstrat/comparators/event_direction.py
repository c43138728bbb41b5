"""Each row's direction of monotonicity, for the estimators that have no `Fit`.

Two forests that are fitted to one arm each differ by their noise, which would reverse the direction
in many rows. So the direction comes from the joint model of the event that `ps.Model` uses.
"""

import numpy as np

from pstrat.data.study import Study
from pstrat.designs.base import StudyDesign
from pstrat.designs.intermediate import build_intermediate_design
from pstrat.inference.config import WorkBudget
from pstrat.inference.direction import DirectionProbabilities, estimate_direction
from pstrat.model.components import BART, GLM, Component
from pstrat.model.specification import build_specification
from pstrat.sampling.cores import limit_blas_threads
from pstrat.sampling.posterior import Posterior, PreparedModel

_WARM_UP_SWEEPS = 150
_DRAW_BUDGET = WorkBudget(1e6, 200, 2000)


def fit_direction(study: Study, horizon: float | None, seed: int) -> DirectionProbabilities:
    """Sample the model of the event. The outcome does not inform it, so its means are constants."""
    design, _ = build_intermediate_design(study, None, is_ignorable=True)
    return estimate_direction(sample_event_model(study, design, GLM(covariates=[]), horizon, seed))


def sample_event_model(
    study: Study, design: StudyDesign, outcome_model: Component, horizon: float | None, seed: int
) -> Posterior:
    """Run one short chain, which suffices for the posterior mean of the nuisance functions."""
    specification = build_specification(
        study,
        design,
        (BART(), outcome_model),
        family=None,
        link=None,
        horizon=horizon,
        models_missingness=False,
    )
    model = PreparedModel.from_specification(specification)
    with limit_blas_threads():
        chain = model.initialize_chain(
            model.pack_model(), _WARM_UP_SWEEPS, np.random.default_rng(seed)
        )
        chain.warm_up(_WARM_UP_SWEEPS)
        draws = chain.draw_samples(_DRAW_BUDGET.compute_count(study.n_obs), 1)
    return Posterior(model, draws, 1, seed, 1)
