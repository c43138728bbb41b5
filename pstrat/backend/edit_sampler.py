"""One iteration for an edited forest model: its warm-up, proposals, and NUTS for new parameters."""

from typing import Any

import numpy as np
import pymc as pm

from pstrat.backend.edit_density import Point, PymcEditDensity
from pstrat.kernels.likelihood_routines import DataFlags
from pstrat.sampling.chain import Chain
from pstrat.sampling.edited_chain import EditedChain
from pstrat.sampling.posterior import PreparedModel
from pstrat.sampling.tilting import add_tilt_columns

#: Warm-up first ignores the edit, which would reject the large moves from the initial state. Each
#: of those iterations runs this many sweeps, until the unedited chain has run `tune` of them.
_UNEDITED_SWEEPS = 4
#: A NUTS transition costs more than a sweep, and the added parameters also move with each sweep.
_SWEEPS_PER_NUTS_TRANSITION = 2


class EditSampler:
    """Advances an `EditedChain`, and the added continuous parameters.

    Parameters
    ----------
    model : pymc.Model
    prepared_model : PreparedModel
    names : list of str
        The added potentials, observed variables and free variables.
    logp : TensorVariable
        Their log density, from `build_added_logp`.
    parameters : list of TensorVariable
        The value variables that NUTS samples here.
    point : dict of str to ndarray
        A value for each value variable.
    """

    def __init__(
        self,
        model: pm.Model,
        prepared_model: PreparedModel,
        names: list[str],
        logp: Any,
        parameters: list[Any],
        point: Point,
    ) -> None:
        self._prepared_model, self._names = prepared_model, names
        self._parameter_names = [variable.name for variable in parameters]
        self._density = PymcEditDensity(model, prepared_model, logp, parameters, point)
        self._nuts = None
        self.statistic_types: dict[str, Any] = {"edit_acceptance": (float, [])}
        if parameters:
            function = self._density.conditional_function
            self._nuts = pm.NUTS(
                parameters, model=model, logp_dlogp_func=function, initial_point=point
            )
            self.statistic_types["diverging"] = (bool, [])

    def initialize_chain(self, tune: int, rng: np.random.Generator) -> Chain:
        """Reset all adaptation, and return the new chain that makes the proposals."""
        prepared_model, rows = self._prepared_model, self._prepared_model.specification.rows
        flags = DataFlags(rows.is_observed is not True, rows.is_uncensored is not True)
        packed = add_tilt_columns(prepared_model.pack_model(), flags)
        self._chain = prepared_model.initialize_chain(packed, tune, rng)
        self._density.select_chain(self._chain)
        self._edited_chain: EditedChain | None = None
        self._tune, self._iteration = tune, 0
        if self._nuts is not None:
            self._nuts.setup_chain(rng.spawn(1)[0], tune, 0)
            self._nuts.reset_tuning()
        return self._chain

    @property
    def is_in_support(self) -> bool:
        """Whether the edit's log density is finite in the current state."""
        return self._edited_chain is not None and np.isfinite(self._edited_chain.log_density)

    def get_forest_values(self) -> np.ndarray:
        """Return the current value of `forests`, of shape (n_forests, n_patterns)."""
        return self._density.get_forest_values(self._chain)

    def run_iteration(
        self, point: Point, thin: int, has_external_steps: bool
    ) -> tuple[Point, dict[str, Any]]:
        """Run `thin` transitions, and return the added parameters' values and the statistics."""
        self._density.point = point
        if self._edited_chain is None:
            values = [np.ravel(point[name]) for name in self._parameter_names]
            parameters = np.concatenate([[], *values])
            self._edited_chain = EditedChain(self._chain, self._density, parameters)
        elif has_external_steps:
            self._edited_chain.refresh_state()
        chain, edited_chain = self._chain, self._edited_chain
        unedited_count = -(-self._tune // _UNEDITED_SWEEPS)
        if self._iteration == self._tune and self._nuts is not None:
            self._nuts.stop_tuning()

        acceptance, is_diverging = 0.0, False
        if self._iteration < unedited_count:
            chain.warm_up(min(_UNEDITED_SWEEPS, chain.tune - chain.n_tuned))
            edited_chain.refresh_state()
            if chain.n_tuned == chain.tune:
                edited_chain.estimate_directions()
            acceptance, is_diverging = 1.0, self._update_parameters(edited_chain)
        else:
            interval = 1 if self._nuts is None else _SWEEPS_PER_NUTS_TRANSITION
            sweep_count = thin * interval
            for sweep_index in range(sweep_count):
                if self._iteration < self._tune:
                    acceptance += edited_chain.run_adaptive_sweep(
                        (self._iteration - unedited_count) * sweep_count + sweep_index,
                        (self._tune - unedited_count) * sweep_count,
                    )
                else:
                    acceptance += edited_chain.run_sweep()
                if (sweep_index + 1) % interval == 0:
                    is_diverging |= self._update_parameters(edited_chain)
            acceptance /= sweep_count
        if self._iteration >= self._tune and not self.is_in_support:
            raise ValueError(
                f"The log density of the edits {self._names} is {edited_chain.log_density} after "
                f"tune={self._tune} iterations: they exclude nearly all of the unedited posterior. "
                "Replace a hard constraint by a smooth penalty, or increase tune."
            )
        self._iteration += 1
        statistics = {
            "sweep_acceptance": edited_chain.hmc_acceptance,
            "edit_acceptance": acceptance,
        }
        if self._nuts is not None:
            statistics["diverging"] = is_diverging
        return self._get_parameter_values(edited_chain), statistics

    def _get_parameter_values(self, edited_chain: EditedChain) -> Point:
        values = self._density.split_parameters(edited_chain.parameters)
        return dict(zip(self._parameter_names, values, strict=True))

    def _update_parameters(self, edited_chain: EditedChain) -> bool:
        """Run one NUTS transition given the summary, and return whether it diverged."""
        if self._nuts is None or not self.is_in_support:
            return False
        point, (statistics,) = self._nuts.step(
            self._get_parameter_values(edited_chain) | edited_chain.summary
        )
        edited_chain.set_parameters(
            np.concatenate([np.ravel(point[name]) for name in self._parameter_names])
        )
        return statistics["diverging"]
