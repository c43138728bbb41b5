"""`Model`, the entry point that validates a study and samples its posterior, and `load`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from html import escape
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pstrat import __version__
from pstrat.analysis import sampling_loop
from pstrat.analysis.edit_prior import add_edit_priors
from pstrat.analysis.fit import Fit
from pstrat.analysis.inference_data import build_posterior_dataset
from pstrat.analysis.memory import require_replicate_memory, require_sampling_memory
from pstrat.analysis.sampling_loop import OPTIONAL_GROUPS, SamplingOptions
from pstrat.designs.strata import Stratum
from pstrat.diagnostics.replicates import build_predictive_tree
from pstrat.estimands.summary import Provenance, compute_summary
from pstrat.inference.context import InferenceContext
from pstrat.inference.engine import Mode
from pstrat.model.arguments import ModelArguments
from pstrat.model.auxiliary import require_no_auxiliaries
from pstrat.model.components import BART, Component
from pstrat.model.specification import ModelSpecification
from pstrat.report.effect_prior import describe_effect_prior, note_unused_prior
from pstrat.report.equations import format_equations
from pstrat.sampling.posterior import Posterior, PreparedModel
from pstrat.storage import files

if TYPE_CHECKING:
    import pymc as pm


class Model:
    """A principal stratification model. It validates the data; `fit` samples the posterior.

    Give `instrument`, for the effect of a treatment that people can refuse, or `intermediate`, for
    effects within the strata of an event after assignment. With both, those strata are compliers.

    Parameters
    ----------
    data : pandas.DataFrame or polars.DataFrame
        One row per person, or per group of identical people with `counts`. It is not modified.
    outcome : str
        A binary, numeric or ordered column; with `event`, the times.
    treatment : str or list of str
        With `instrument`, the uptake: binary, a dose, labels of several treatments, or a list of
        binary columns. With `intermediate` alone, the binary assignment. With both, binary uptake.
    instrument : str or list of str, optional
        The assignment or encouragement: binary, several arms, or a list of columns. If the
        treatment itself was randomised, name the same column as in `treatment`.
    intermediate : str, optional
        A binary event after assignment, such as survival. If the outcome is missing wherever the
        event is 0, the outcome is undefined there.
    covariates : list of str or str, default ()
        Baseline columns, or one formula.
    family : str, optional
        By default "bernoulli" for a binary outcome and "mean" for any other, censored times
        included. Also "gaussian", "lognormal", "gamma", "inverse_gaussian", "poisson",
        "negative_binomial" and "weibull".
    link : str, optional
        "probit" or "cloglog" for "bernoulli", or "log" for "gaussian". By default the family's.
    strata : list of str or Stratum, optional
        By default the strata that monotonicity allows, less any that the data rule out.
    principal_ignorability : bool, optional
        Whether strata that share an arm and an uptake share their mean, given the covariates. With
        `intermediate` it defaults to True, and False needs a `family`. With `instrument` it
        defaults to False, and True replaces the exclusion restriction.
    monotonicity : {"conditional", "increasing", "decreasing"}, default "conditional"
        With `intermediate`, the direction in which the treatment can move the event. By default
        there is one direction at any covariate values, which is learnt and may vary with them.
    strata_model : BART or GLM, default BART()
        How the stratum probabilities, or a dose, depend on the covariates.
    outcome_model : BART or GLM, default BART()
        How the outcome depends on the covariates.
    weights : str, optional
        A column of sampling weights. Their scale does not matter.
    cluster : str, optional
        A column that labels groups of dependent rows.
    blocks : str or list of str, optional
        The columns within whose values the assignment was random.
    counts : str, optional
        A column of frequency weights: the number of people that each row stands for.
    assignment_probability : float or str, optional
        The known probability that the assignment is 1, as a number or a column. By default the
        propensity score is estimated.
    event : str, optional
        For right-censored times, a binary column that is 1 where the event was observed.
        With `cause`, it is 0 where the time is censored and otherwise the code of the cause.
    censored : str, optional
        In place of `event`, a column such as CDISC's CNSR: 0 where the event was observed, and a
        positive code for each reason for censoring.
    cause : int, optional
        The code in `event` of the cause of interest; the other causes compete. The effect is then
        on the restricted mean time lost to this cause.
    horizon : float, optional
        The upper limit of the restricted mean. By default the times' 90th percentile, or earlier
        if some cell of arm and uptake follows under 10% of its rows that long.
    levels : dict, optional
        By column name: the value that counts as 1, the list of the column's levels in order, or
        `float` to declare that every value is a real measurement and none is a nonresponse code.
    missing : {"raise", "drop", "model"}, default "raise"
        What to do with rows that lack the outcome or a covariate. "model" keeps them.
    missingness : {"at_random", "latent_ignorable"}, default "at_random"
        With missing="model", "latent_ignorable" lets the probability of a missing outcome depend
        on the stratum.
    auxiliary : list of str, default ()
        With missing="model", columns measured after assignment, such as an earlier visit's outcome.
        They predict the missing outcomes and who lacks them, and are never adjusted for. They may
        have missing values of their own.
    effect_prior : PyMC distribution, optional
        A prior on the reported primary effect, in its units, such as `pm.Normal.dist(0, 30)`. It
        multiplies the density that the fit would otherwise report, and the other estimates follow.
        It must be continuous, with fixed parameters and a quantile function.

    Raises
    ------
    ValueError
        If a column is absent, invalid or ambiguous, or the arguments do not describe a supported
        design. The message names the column or argument and the remedy.

    Examples
    --------
    >>> import pstrat as ps
    >>> data = ps.simulation.simulate("C", n=1000, random_seed=1).data
    >>> model = ps.Model(data, outcome="y", treatment="w", instrument="z", covariates=["x"])
    >>> model.family
    'bernoulli'
    """

    def __init__(
        self,
        data: Any,
        *,
        outcome: str,
        treatment: str | list[str],
        instrument: str | list[str] | None = None,
        intermediate: str | None = None,
        covariates: Sequence[str] | str = (),
        family: str | None = None,
        link: str | None = None,
        strata: Sequence[str | Stratum] | None = None,
        principal_ignorability: bool | None = None,
        monotonicity: str = "conditional",
        strata_model: Component = BART(),  # noqa: B008 (frozen)
        outcome_model: Component = BART(),  # noqa: B008
        weights: str | None = None,
        cluster: str | None = None,
        blocks: str | list[str] | None = None,
        counts: str | None = None,
        assignment_probability: str | float | None = None,
        event: str | None = None,
        censored: str | None = None,
        cause: int | None = None,
        horizon: float | None = None,
        levels: Mapping[str, Any] | None = None,
        missing: str = "raise",
        missingness: str = "at_random",
        auxiliary: Sequence[str] | str = (),
        effect_prior: Any = None,
    ) -> None:
        roles: dict[str, Any] = {
            "outcome": outcome,
            "treatment": treatment,
            "instrument": instrument,
            "intermediate": intermediate,
            "covariates": covariates,
            "weights": weights,
            "cluster": cluster,
            "blocks": blocks,
            "counts": counts,
            "assignment_probability": assignment_probability,
            "event": event,
            "censored": censored,
            "cause": cause,
            "levels": levels,
            "missing": missing,
            "auxiliary": auxiliary,
        }
        self.model_arguments = ModelArguments.from_data(
            data,
            **roles,
            family=family,
            link=link,
            strata=strata,
            principal_ignorability=principal_ignorability,
            monotonicity=monotonicity,
            strata_model=strata_model,
            outcome_model=outcome_model,
            horizon=horizon,
            missingness=missingness,
            effect_prior=effect_prior,
        )

    @classmethod
    def _from_arguments(
        cls, model_arguments: ModelArguments, prepared_model: PreparedModel | None = None
    ) -> Model:
        model = object.__new__(cls)
        model.model_arguments = model_arguments
        if prepared_model is not None:
            model.prepared_model = prepared_model
        return model

    def variant(self, **changes: Any) -> Model:
        """Return the model of the same rows with some arguments changed.

        Parameters
        ----------
        **changes
            Arguments of `Model`, other than `data`.

        Returns
        -------
        Model
            A new model. This one is unchanged.

        Raises
        ------
        ValueError
            If the changed arguments are invalid.

        Examples
        --------
        >>> model.variant(outcome_model=ps.GLM(), link="probit").family
        'bernoulli'
        """
        return self._from_arguments(self.model_arguments.replace_arguments(**changes))

    @property
    def specification(self) -> ModelSpecification:
        """The validated data, design and parameter layout; for internal use."""
        return self.model_arguments.specification

    @property
    def notes(self) -> tuple[str, ...]:
        """The decisions made about the data, such as dropped rows, and any `effect_prior`."""
        return (*describe_effect_prior(self.specification), *self.model_arguments.notes)

    @property
    def family(self) -> str:
        """The name of the outcome's family."""
        return self.specification.layout.family.name

    @property
    def strata(self) -> tuple[str, ...]:
        """The names of the principal strata."""
        return self.specification.layout.strata.names

    @cached_property
    def prepared_model(self) -> PreparedModel:
        """The specification with its propensity score fitted; for internal use."""
        return PreparedModel.from_specification(self.specification)

    @cached_property
    def pymc_model(self) -> pm.Model:
        """The model in PyMC.

        With GLM components it is an ordinary PyMC model, and `fit` honours what you add to it.
        With forests, `fit` and `pm.sample` honour added potentials, observed variables and
        parameters, and refuse by name to replace or remove one of pstrat's own variables.
        """
        from pstrat.backend.builder import build_pymc_model

        return build_pymc_model(self.prepared_model)

    def _list_edits(self) -> list[str]:
        if "pymc_model" not in vars(self):
            return []
        from pstrat.backend.edits import find_model_edits

        edits = find_model_edits(self.pymc_model, self.prepared_model)
        return edits.density + edits.derived

    def fit(
        self,
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 4,
        cores: int | None = None,
        random_seed: Any = None,
        progressbar: bool = True,
        thin: int = 1,
        **kwargs: Any,
    ) -> Fit:
        """Sample the posterior.

        Parameters
        ----------
        draws : int, optional
            Draws kept from each chain. By default 1,000, or fewer beyond 50,000 rows, from chains
            that continue until every variable in the group `posterior` of `Fit.idata` has
            converged, or the iteration limit is reached.
        tune : int, optional
            Warm-up iterations. By default 300, or 1,000 with `pm.sample`'s own step methods.
        chains : int, default 4
            The number of chains. They start from overdispersed values.
        cores : int, optional
            Chains to run at once; by default, all cores. The draws do not depend on it.
        random_seed : int or numpy.random.Generator, optional
            The seed of the sampler and of every result of the fit. `Fit.report` states it, or the
            one that was drawn if it is None.
        progressbar : bool, default True
            Whether to show progress.
        thin : int, default 1
            Iterations per kept draw.
        **kwargs
            Passed to `pm.sample`, which then runs the chains. NUTS's keywords, such as
            `target_accept`, assign the coefficients to NUTS. None changes the posterior.

        Returns
        -------
        Fit
            The fitted model.

        Raises
        ------
        ValueError
            If an argument is out of range or cannot be honoured.
        MemoryError
            If the fit would exceed the available memory. It is raised before sampling starts.

        Examples
        --------
        >>> model.fit(draws=500, chains=2, random_seed=1).late.draws.shape
        (1000,)
        """
        requested_groups = dict(kwargs.pop("idata_kwargs", None) or {})
        if unknown := sorted(requested_groups.keys() - set(OPTIONAL_GROUPS)):
            raise ValueError(f"idata_kwargs takes {OPTIONAL_GROUPS} here, and not {unknown}.")
        is_large = len(self.specification.inputs.pattern_counts) > sampling_loop.LARGE_PATTERN_COUNT
        options = SamplingOptions(draws, tune, chains, cores, thin, progressbar, kwargs, is_large)
        fit = self._sample_posterior(options, random_seed)
        for group, is_requested in requested_groups.items():
            if is_requested:
                getattr(fit, f"compute_{group}")()
        return fit

    def _fit_from_short_run(self, random_seed: Any, cores: int | None, progressbar: bool) -> Fit:
        """Fit as `fit` does, but with no more draws than convergence needs."""
        options = SamplingOptions(None, None, 4, cores, 1, progressbar, {}, starts_short=True)
        return self._sample_posterior(options, random_seed)

    def _sample_posterior(self, options: SamplingOptions, random_seed: Any) -> Fit:
        require_sampling_memory(self.specification, options.draw_count, options.chains)
        if self._list_edits():
            remedy = "Use effect_prior= in place of the edits, or leave auxiliary= out."
            require_no_auxiliaries(self.specification.study, "An edited pymc_model", remedy)
        if random_seed is None:  # The report states it, so that this fit can be reproduced too.
            random_seed = np.random.default_rng().integers(2**32)
        seed = int(np.random.default_rng(random_seed).integers(2**62))
        if (
            options.pymc_keywords
            or self.specification.layout.pymc_bart_term_indices
            or self._list_edits()
        ):
            rounds = sampling_loop.iterate_pymc_rounds(
                self.prepared_model, self.pymc_model, options, seed
            )
            rounds = add_edit_priors(rounds, self.prepared_model, self.pymc_model, options, seed)
            context, summary, idata = sampling_loop.sample_until_converged(
                self.prepared_model, rounds, options, seed
            )
        else:
            context, summary, idata = sampling_loop.sample_on_threads(
                self.prepared_model, options, seed
            )
        integer_seed = int(random_seed) if isinstance(random_seed, Integral) else None
        summary = replace(summary, provenance=Provenance(__version__, integer_seed))
        model, prepared_model = self, context.posterior.prepared_model
        if prepared_model is not self.prepared_model:  # The chains were restarted.
            model = Model._from_arguments(self.model_arguments, prepared_model)
        return Fit(model, context, summary, idata)

    def prior_predictive(self, draws: int = 200, random_seed: Any = None) -> xr.DataTree:
        """Sample the prior, and replicate the data from each draw.

        Parameters
        ----------
        draws : int, default 200
            The number of prior draws.
        random_seed : int or numpy.random.Generator, optional
            The seed.

        Returns
        -------
        xarray.DataTree
            The groups `prior`, `prior_predictive` and `observed_data`, for `az.plot_ppc_dist`.

        Raises
        ------
        ValueError
            If `pymc_model` has been edited. Use `pm.sample_prior_predictive` on it instead.

        Examples
        --------
        >>> model.prior_predictive(draws=50, random_seed=1)["prior"]["late"].shape
        (1, 50)
        """
        require_replicate_memory(draws, self.specification.study.n_obs)
        if edits := self._list_edits():
            raise ValueError(
                f"pymc_model has the edits {edits}. Use pm.sample_prior_predictive on it."
            )
        rng = np.random.default_rng(random_seed)
        prior = Posterior(
            self.prepared_model,
            self.prepared_model.draw_prior(draws, rng),
            1,
            int(rng.integers(2**62)),
            1,
        )
        variables = compute_summary(InferenceContext(prior), Mode.MODEL)
        tree = build_predictive_tree(prior, "prior_predictive")
        tree["prior"] = build_posterior_dataset(prior, variables, {"late": variables["late"]})
        return note_unused_prior(tree, "Model.prior_predictive", self.specification.effect_prior)

    def __getstate__(self) -> dict[str, Any]:
        if edits := self._list_edits():
            raise TypeError(f"A model whose pymc_model has edits ({edits}) cannot be pickled.")
        return {name: value for name, value in vars(self).items() if name != "pymc_model"}

    def __repr__(self) -> str:
        return "\n".join([format_equations(self.specification), *self.notes])

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"


def load(path: str | PathLike[str]) -> Fit:
    """Read a fit that `Fit.save` wrote, in this or an earlier version. No code in the file is run.

    Parameters
    ----------
    path : str or os.PathLike
        The saved file.

    Returns
    -------
    Fit
        The fit, with its model and data.

    Raises
    ------
    ValueError
        If the file is not a saved fit, or has a newer format version.

    Examples
    --------
    >>> fit.save("fit.nc")
    >>> ps.load("fit.nc").late.estimate == fit.late.estimate
    True
    """
    model_arguments, posterior, summary, idata = files.load_fit(path)
    return Fit._from_posterior(
        Model._from_arguments(model_arguments, posterior.prepared_model),
        posterior,
        summary,
        idata,
    )
