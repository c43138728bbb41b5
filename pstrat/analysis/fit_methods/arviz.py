"""The methods of `Fit` that return ArviZ groups."""

from collections.abc import Callable
from functools import cached_property

import xarray as xr

from pstrat.analysis import inference_data, pointwise
from pstrat.analysis.fit_methods.base import FitState
from pstrat.analysis.memory import require_replicate_memory
from pstrat.diagnostics import replicates
from pstrat.sampling.posterior import Posterior


class ArviZMethods(FitState):
    """A part of `Fit`."""

    @cached_property
    def idata(self) -> xr.DataTree:
        """A copy of the draws, as an `xarray.DataTree` for ArviZ. Changing it changes no result.

        The group `posterior` holds the summary's variables and the identified parameters. If there
        are others, such as a forest's intercept, `sampler_state` holds every parameter.

        If `posterior` has more entries than ArviZ's default `plot.max_subplots`, the first access
        raises that setting to 200. A value that you have set is kept.

        Examples
        --------
        >>> fit.idata["posterior"]["late"].shape
        (4, 1000)
        """
        inference_data.raise_subplot_limit(self._idata)
        return self._idata

    def posterior_predictive(self, draws: int = 200) -> xr.DataTree:
        """Replicate the uptake in each arm and the outcomes in each cell, for `az.plot_ppc_dist`.

        Parameters
        ----------
        draws : int, default 200
            The number of replicates.

        Returns
        -------
        xarray.DataTree
            The groups `posterior_predictive` and `observed_data`, with variables such as
            `treatment_z0` and `outcome_z1_w0`.

        Examples
        --------
        >>> fit.posterior_predictive(10)["posterior_predictive"].sizes["draw"]
        10
        """
        require_replicate_memory(draws, self.posterior.study.n_obs)
        tree = replicates.build_predictive_tree(
            self.posterior.thin_draws(draws), "posterior_predictive"
        )
        return self._note_unused_prior(tree, "Fit.posterior_predictive")

    def compute_log_prior(self) -> xr.DataTree:
        """Add the log prior of the named parameters to `idata`.

        Returns
        -------
        xarray.DataTree
            `idata`, with the group `log_prior`.

        Examples
        --------
        >>> "log_prior" in fit.compute_log_prior().children
        True
        """
        return self._add_group("log_prior", inference_data.build_log_prior)

    def compute_log_likelihood(self) -> xr.DataTree:
        """Add each row's log-likelihood to `idata`, for `az.loo`, `az.compare` and `az.psense`.

        Its variable `outcome` covers the row's uptake and outcome, and not whether the outcome was
        recorded. `observed_data` is reduced to the same variable, with -inf for an absent outcome.
        With censored times in the "mean" family, the variables are the uptake and
        `restricted_time`, which cannot be compared with another family's likelihood.

        Returns
        -------
        xarray.DataTree
            `idata`, with the groups `log_likelihood` and `log_prior`.

        Examples
        --------
        >>> fit.compute_log_likelihood()["log_likelihood"]["outcome"].shape
        (4, 1000, 1000)
        """
        self.compute_log_prior()
        if "log_likelihood" not in self.idata.children:
            self.idata["observed_data"] = pointwise.build_observed_data(self.posterior)
        return self._add_group("log_likelihood", pointwise.build_log_likelihood)

    def compute_posterior_predictive(self) -> xr.DataTree:
        """Add a replicate of each row in each draw to `idata`, for `az.plot_loo_pit`.

        Returns
        -------
        xarray.DataTree
            `idata`, with the groups `posterior_predictive`, `log_likelihood` and `log_prior`.

        Examples
        --------
        >>> fit.compute_posterior_predictive()["posterior_predictive"]["outcome"].shape
        (4, 1000, 1000)
        """
        self.compute_log_likelihood()
        return self._add_group("posterior_predictive", pointwise.build_posterior_predictive)

    def _add_group(self, name: str, build_group: Callable[[Posterior], xr.Dataset]) -> xr.DataTree:
        if name not in self.idata.children:
            self.idata[name] = build_group(self.posterior)
        return self.idata
