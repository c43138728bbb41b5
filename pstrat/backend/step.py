"""The compiled sampler as a PyMC step method."""

from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, Competence

from pstrat.backend.edit_density import Point, build_added_logp
from pstrat.backend.edit_sampler import EditSampler
from pstrat.backend.edits import find_model_edits, reject_unsupported_edits
from pstrat.backend.forests import ForestsRV, evaluate_forests
from pstrat.backend.parameters import get_raw_value, set_raw_value
from pstrat.model.terms import FORESTS
from pstrat.sampling.draws import Draws
from pstrat.sampling.posterior import PreparedModel


class ForestModel(pm.Model):
    """A `pm.Model` that tags its variables, so that `SweepStep` can claim those that a user adds.

    `pm.sample` shows a step method each variable without its model. An untagged parameter goes to
    PyMC's own NUTS, which is also exact but evaluates the whole likelihood.
    """

    def register_rv(self, *arguments: Any, **options: Any) -> Any:
        variable = super().register_rv(*arguments, **options)
        variable.tag.pstrat_in_forest_model = True
        return variable


def assign_to_sweep_step(variable: Any, prepared_model: PreparedModel) -> None:
    """Tag `variable`, so that `pm.sample` assigns it to `SweepStep` by default."""
    variable.tag.pstrat_prepared_model = prepared_model


def _get_prepared_model(variable: Any) -> PreparedModel | None:
    op = getattr(variable.owner, "op", None)
    return (
        op.prepared_model
        if isinstance(op, ForestsRV)
        else getattr(variable.tag, "pstrat_prepared_model", None)
    )


class SweepStep(BlockedStep):
    """A step method that runs sweeps of pstrat's sampler.

    It samples pstrat's forests and the level effects. Another step method may sample the
    coefficients, and `ParticleStep` samples pymc-bart's forests. If the user has added to the
    model's density, each sweep is a Metropolis-Hastings proposal, and added continuous parameters
    in `vars` are sampled by NUTS.
    """

    name = "pstrat"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {"sweep_acceptance": (float, [])}  # type: ignore[misc]

    def __init__(
        self,
        vars: list[Any],
        model: Any = None,
        prepared_model: PreparedModel | None = None,
        thin: int = 1,
        added_logp: Any = None,
        initial_point: Point | None = None,
        compile_kwargs: Any = None,
        blocked: bool = True,
    ) -> None:
        model = pm.modelcontext(model)
        self.vars = [model.rvs_to_values.get(variable, variable) for variable in vars]
        prepared_model = prepared_model or next(
            filter(None, map(_get_prepared_model, model.free_RVs))
        )
        edits = find_model_edits(model, prepared_model)
        reject_unsupported_edits(edits, prepared_model)
        self.prepared_model, self.thin, self.tune = prepared_model, thin, True
        self._value_names = {
            variable: model.rvs_to_values[model[variable.name]].name
            for variable in prepared_model.specification.variables
        }
        self._sampled_names = {variable.name for variable in self.vars}
        self._external_variables = [
            variable
            for variable, name in self._value_names.items()
            if name not in self._sampled_names
        ]
        coefficients = [
            variable for variable in self._value_names if variable.source == "coefficients"
        ]
        if self._external_variables and self._external_variables != coefficients:
            raise ValueError(
                f"{[variable.name for variable in self._external_variables]} are assigned to "
                "another step method. It must sample all of "
                f"{[variable.name for variable in coefficients]}, or none."
            )
        self._has_external_steps = len(self.vars) < len(model.value_vars)
        self._edit_sampler = None
        if edits.added:
            parameters = [v for v in self.vars if model.values_to_rvs[v].name in edits.added]
            self._edit_sampler = EditSampler(
                model,
                prepared_model,
                edits.added,
                build_added_logp(model, edits.added) if added_logp is None else added_logp,
                parameters,
                initial_point or model.initial_point(),
            )
            statistics = self.stats_dtypes_shapes | self._edit_sampler.statistic_types
            self.stats_dtypes_shapes = statistics  # type: ignore[misc]
            self.stats_dtypes = [{name: dtype for name, (dtype, _) in statistics.items()}]

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        # Restarting from the seed sequence reproduces the draws of the threaded sampler.
        seed: Any = rng.bit_generator.seed_seq
        chain_rng, prepared_model = np.random.default_rng(seed), self.prepared_model
        self._chain = (
            prepared_model.initialize_chain(prepared_model.pack_model(), tune, chain_rng)
            if self._edit_sampler is None
            else self._edit_sampler.initialize_chain(tune, chain_rng)
        )
        self.rng, self.tune, self._started = rng, tune > 0, False
        if self._external_variables:
            self._chain.step_size = 0.0

    def _apply_initial_values(self, point: Point) -> None:
        """Copy the user's initial values to the chain. PyMC's defaults are 0 on the raw scale."""
        if np.any(point.get(FORESTS, 0)):
            raise ValueError(f"{FORESTS!r} takes no initial value: the trees start empty.")
        self._copy_from_point(
            point,
            [
                variable
                for variable, name in self._value_names.items()
                if np.abs(point[name]).max() > 1e-6
            ],
        )
        self._started = True

    def _copy_from_point(self, point: Point, variables: list[Any]) -> None:
        for variable in variables:
            raw = point[self._value_names[variable]]
            set_raw_value(variable, self.prepared_model.specification, self._chain.linear, raw)

    def step(self, point: Point) -> tuple[Point, list[dict]]:
        chain, layout = self._chain, self.prepared_model.specification.layout
        if not self._started:
            self._apply_initial_values(point)
        self._copy_from_point(point, self._external_variables)
        for term_index in layout.pymc_bart_term_indices:
            values = point[layout.terms[term_index].forest_name]
            chain.forests.fit[layout.forest_term_indices.index(term_index)] = values[
                chain.packed.pattern_index
            ]
        if self._edit_sampler is None:
            new_values, statistics = self._run_unedited_sweeps()
        else:
            new_values, statistics = self._run_edited_sweeps(self._edit_sampler, point)
            if not self._edit_sampler.is_in_support:
                # This occurs only in warm-up. Other step methods need a point of finite density.
                return point, [statistics]
        new_values |= {
            name: get_raw_value(variable, self.prepared_model.specification, chain.linear)
            for variable, name in self._value_names.items()
            if name in self._sampled_names
        }
        return point | new_values, [statistics]

    def _run_unedited_sweeps(self) -> tuple[Point, dict[str, Any]]:
        """Return the new value of `forests`, if the model has it, and the statistics."""
        chain, new_values = self._chain, {}
        draw = chain.warm_up(1) if chain.n_tuned < chain.tune else chain.draw_samples(1, self.thin)
        if chain.packed.layout.nonparametric_term_indices:
            new_values[FORESTS] = evaluate_forests(self.prepared_model, draw)
        return new_values, self._get_statistics(draw)

    def _run_edited_sweeps(
        self, sampler: EditSampler, point: Point
    ) -> tuple[Point, dict[str, Any]]:
        """Return the new values of `forests` and of the added parameters, and the statistics."""
        new_values, statistics = sampler.run_iteration(point, self.thin, self._has_external_steps)
        new_values[FORESTS] = sampler.get_forest_values()
        draw = self._chain.draw_samples(1, thin=0)  # It records the state, and runs no sweep.
        draw.acceptance[:] = statistics["sweep_acceptance"]
        return new_values, statistics | self._get_statistics(draw)

    def _get_statistics(self, draw: Draws) -> dict[str, Any]:
        return {"sweep_acceptance": draw.acceptance[0]}

    @staticmethod
    def competence(var: Any, has_grad: bool) -> Competence:
        if _get_prepared_model(var):
            return Competence.IDEAL
        # This ties with NUTS, and PyMC selects the earlier of `STEP_METHODS`.
        is_added = hasattr(var.tag, "pstrat_in_forest_model")
        return pm.NUTS.competence(var, has_grad) if is_added else Competence.INCOMPATIBLE


class RecordingStep(SweepStep):
    """A `SweepStep` that returns each complete draw, with its trees, as the statistic `record`."""

    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "sweep_acceptance": (float, []),
        "record": (object, []),
    }

    def _get_statistics(self, draw: Draws) -> dict[str, Any]:
        # NumPy would convert an unwrapped `Draws` to an array, because it is a sequence.
        return super()._get_statistics(draw) | {"record": SimpleNamespace(draw=draw)}


STEP_METHODS.insert(0, SweepStep)
