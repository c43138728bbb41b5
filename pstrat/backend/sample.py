"""Sampling with `pm.sample`, for its keywords, NUTS, edited models and pymc-bart."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pstrat.backend.edit_density import build_added_logp, differentiate_logp
from pstrat.backend.edits import find_model_edits, reject_unsupported_edits
from pstrat.backend.processes import prefer_fork
from pstrat.backend.step import RecordingStep
from pstrat.model.terms import FORESTS
from pstrat.sampling.draws import Draws, ForestDraws
from pstrat.sampling.posterior import PreparedModel

#: Any of these keywords assigns the intercepts and coefficients to NUTS.
NUTS_KEYWORDS = {"target_accept", "nuts", "nuts_sampler", "init", "n_init", "jitter_max_retries"}
_RESERVED_KEYWORDS = {"step", "var_names", "model", "return_inferencedata"}
#: The values of `init` that work when NUTS samples only a subset of the variables.
_SUPPORTED_INITS = ("auto", "adapt_diag", "jitter+adapt_diag")


class PymcSampler:
    """Runs `pm.sample` on one model, with the user's keywords.

    Attributes
    ----------
    uses_only_sweep_step : bool
        Whether pstrat's step method samples every variable.
    is_edited : bool
        Whether the user's edits change the posterior.
    """

    def __init__(
        self, prepared_model: PreparedModel, model: pm.Model, options: dict[str, Any]
    ) -> None:
        if reserved := sorted(options.keys() & _RESERVED_KEYWORDS):
            raise ValueError(
                f"Model.fit sets the keywords {reserved} itself. To set them, call pm.sample on "
                "Model.pymc_model."
            )
        self._prepared_model, self._model, self._options = prepared_model, model, options
        self._layout = prepared_model.specification.layout
        self._edits = find_model_edits(model, prepared_model)
        self._has_forests = bool(
            self._layout.forest_term_indices or self._layout.nonparametric_term_indices
        )
        if self._has_forests:
            reject_unsupported_edits(self._edits, prepared_model)
        if self._edits.data:
            raise ValueError(
                f"The PyMC model observes other data at {self._edits.data}, so a Fit would be "
                "inconsistent with the Model's data. Create a Model from the new data, or call "
                "pm.sample on the PyMC model."
            )
        self.is_edited = bool(self._edits.density)
        # Building this graph is slow, so every round's step methods share it.
        self._added_logp = None
        if self._has_forests and self._edits.added:
            self._added_logp = build_added_logp(model, self._edits.added)
        self._uses_nuts = bool(options.keys() & NUTS_KEYWORDS) or (
            self.is_edited and not self._has_forests
        )
        self.uses_only_sweep_step = not (self._uses_nuts or self._layout.pymc_bart_term_indices)

    def sample(
        self, thin: int, **options: Any
    ) -> tuple[list[Draws], dict[str, np.ndarray], dict[str, xr.Dataset]]:
        """Call `pm.sample` with `options`, which the user's keywords override.

        Returns
        -------
        chains : list of Draws
        statistics : dict of str to ndarray of shape (n_chains, n_draws)
            PyMC's numeric sampler statistics.
        groups : dict of str to Dataset
            The warm-up groups, and under "posterior" the variables that the user added.
        """
        defaults = {"compute_convergence_checks": False, "quiet": not options["progressbar"]}
        options = defaults | options | self._options
        if self._has_forests or not self._uses_nuts:
            options["step"] = self._build_steps(options, thin)
        model, added_names = self._model, self._edits.density + self._edits.derived
        traced_names = [
            variable.name
            for variable in (*model.free_RVs, *model.deterministics)
            if variable.name != FORESTS
        ]
        if options.get("discard_tuned_samples", True):
            traced_names = [
                name for name in traced_names if name not in ("late_mixed", "stratum_share")
            ]
        with prefer_fork():
            idata = pm.sample(model=model, var_names=traced_names, **options)

        posterior, stats = idata["posterior"].dataset, idata["sample_stats"].dataset
        chains = [
            self._extract_chain_draws(
                posterior.isel(chain=chain_index), stats.isel(chain=chain_index)
            )
            for chain_index in range(stats.sizes["chain"])
        ]
        groups = {
            name: _select_numeric_variables(group.dataset)
            for name, group in idata.children.items()
            if name.startswith("warmup")
        }
        parameter_names = {
            variable.name for variable in self._prepared_model.specification.variables
        }
        groups["posterior"] = posterior[
            [name for name in added_names if name in posterior and name not in parameter_names]
        ]
        statistics = {
            str(name): array.values
            for name, array in _select_numeric_variables(stats).items()
            if array.ndim == 2
        }
        return chains, statistics, groups

    def _build_steps(self, options: dict[str, Any], thin: int) -> list[Any]:
        """Return the step methods, and remove the keywords for NUTS from `options`."""
        model, variables, steps = self._model, self._prepared_model.specification.variables, []
        sweep_variables = [
            model[variable.name]
            for variable in variables
            if not (self._uses_nuts and variable.source == "coefficients")
        ]
        if self._uses_nuts:
            coefficients = [
                model[variable.name] for variable in variables if variable.source == "coefficients"
            ]
            steps.append(self._build_coefficient_step(coefficients, options))
        else:
            sweep_variables += self._list_differentiable_additions()
        for term_index in self._layout.pymc_bart_term_indices:
            from pstrat.backend.particles import ParticleStep

            steps.append(
                ParticleStep([model[self._layout.terms[term_index].forest_name]], model=model)
            )
        if self._layout.nonparametric_term_indices:
            sweep_variables.append(model[FORESTS])
        if sweep_variables:
            steps.append(
                RecordingStep(
                    sweep_variables,
                    model=model,
                    prepared_model=self._prepared_model,
                    thin=thin,
                    added_logp=self._added_logp,
                )
            )
        return steps

    def _list_differentiable_additions(self) -> list[Any]:
        """Return the added parameters that NUTS can sample. `pm.sample` assigns the others."""
        return [
            variable
            for variable in self._model.free_RVs
            if variable.name in self._edits.added
            and pm.NUTS.competence(variable, has_grad=True)
            and differentiate_logp(self._added_logp, self._model.rvs_to_values[variable])
            is not None
        ]

    def _build_coefficient_step(self, variables: list[Any], options: dict[str, Any]) -> pm.NUTS:
        init = options.pop("init", "auto")
        sampler = options.pop("nuts_sampler", "pymc")
        unsupported = sorted(options.keys() & {"n_init", "jitter_max_retries"})
        if init not in _SUPPORTED_INITS:
            unsupported.append(f"init={init!r}")
        if sampler not in (None, "pymc"):
            unsupported.append(f"nuts_sampler={sampler!r}")
        if unsupported:
            raise ValueError(
                f"{', '.join(unsupported)} cannot be used with forests, where PyMC's NUTS samples "
                f"only the coefficients and init must be one of {_SUPPORTED_INITS}. Remove the "
                "keyword, or use GLM components."
            )
        if init != "adapt_diag" and options.get("initvals") is None:
            rng = np.random.default_rng(options["random_seed"])
            point = self._model.initial_point()
            names = [self._model.rvs_to_values[variable].name for variable in variables]
            options["initvals"] = [
                {name: rng.uniform(-0.5, 0.5, point[name].shape) for name in names}
                for _ in range(options["chains"])
            ]
        step_options = (
            {"target_accept": options.pop("target_accept")} if "target_accept" in options else {}
        )
        variables = variables + self._list_differentiable_additions()
        return pm.NUTS(variables, model=self._model, **options.pop("nuts", {}), **step_options)

    def _extract_chain_draws(self, posterior: xr.Dataset, stats: xr.Dataset) -> Draws:
        """Convert one chain's trace to the sampler's standardised `Draws`."""
        layout, n_draws = self._layout, stats.sizes["draw"]
        tabulated = {
            term_index: posterior[layout.terms[term_index].forest_name].values.astype("f4")
            for term_index in layout.pymc_bart_term_indices
        }
        if "record" in stats:
            recorded = Draws.concatenate_draws(
                [np.asarray(record).item().draw for record in stats["record"].values]
            )
            return replace(recorded, tabulated=tabulated)
        scales = [term.forest.scale for term in layout.terms if term.forest]
        draws = Draws(
            coefficients=np.zeros((n_draws, len(layout.coefficients))),
            log_sds=np.zeros((n_draws, len(layout.level_effects))),
            effects=np.zeros(
                (n_draws, sum(levels.n_levels for _, levels in layout.level_effects)), np.float32
            ),
            scales=np.tile(scales, (n_draws, 1)),
            acceptance=np.ones(n_draws),
            forests=ForestDraws.create_empty(n_draws, len(scales)),
            tabulated=tabulated,
        )
        for variable in self._prepared_model.specification.variables:
            values = (
                posterior[variable.name].values
                if variable.name in posterior
                else self._get_fixed_value(variable.name)
            )
            getattr(draws, variable.source)[:, variable.indices] = variable.standardise_values(
                values
            )
        return draws

    def _get_fixed_value(self, name: str) -> np.ndarray:
        """Return the value to which `pm.do` or `pm.observe` has fixed a parameter."""
        variable = self._model[name]
        return self._model.rvs_to_values.get(variable, variable).eval(mode="FAST_COMPILE")


def _select_numeric_variables(dataset: xr.Dataset) -> xr.Dataset:
    return dataset[[name for name, values in dataset.items() if values.dtype.kind in "biuf"]]
