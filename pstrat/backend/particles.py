"""pymc-bart's variables and particle Gibbs step, seeded and reset for each chain."""

from typing import Any

import numpy as np
import pymc_bart
from bartrs import PGBART
from bartrs.bartrs import PyBartSettings, PySampler
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import Competence

from pstrat.backend.processes import prefer_fork


def create_bart_variable(*arguments: Any, **options: Any) -> Any:
    """Create a `pymc_bart.BART` variable, tagged so that `pm.sample` selects `ParticleStep`."""
    with prefer_fork():
        variable = pymc_bart.BART(*arguments, **options)
    variable.tag.pstrat_particles = True
    return variable


class ParticleStep(PGBART):
    """Resets `PGBART`, which seeds every chain with 0 and reuses the previous chain's trees."""

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        self.pg_bart = PySampler.init(
            x=np.asfortranarray(self.X),
            y=self.bart.Y,
            model=self.compiled_pymc_model.get_function_pointer(),
            settings=PyBartSettings(**self._settings_params, seed=int(rng.integers(2**63))),
        )
        self._non_tune_steps, self._synced_all_trees = 0, False
        super().setup_chain(rng, tune, draws)

    @staticmethod
    def competence(var: Any, has_grad: bool) -> Competence:
        return Competence.IDEAL if hasattr(var.tag, "pstrat_particles") else Competence.INCOMPATIBLE


STEP_METHODS.insert(0, ParticleStep)
