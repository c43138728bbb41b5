"""`BART` and `GLM`: the models of how strata or outcomes depend on the covariates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pstrat.data.arguments import require_count, require_positive
from pstrat.data.terms import normalize_names
from pstrat.model.priors import convert_to_prior

ENGINES = ("numba", "pymc-bart")
#: The arguments of `GLM` that are priors.
PRIOR_ARGUMENTS = ("intercept", "probability", "coefficients", "dispersion", "site_sd")


@dataclass(frozen=True, kw_only=True)
class BART:
    """Bayesian additive regression trees, for the `strata_model` or `outcome_model` of a `Model`.

    Each predictor is a sum of trees, sparse linear terms and smooth basis functions.

    Parameters
    ----------
    n_trees : int, optional
        The number of trees in each forest. The default grows with the number of rows.
    covariates : sequence of str or str, optional
        Column names or a formula for this component. The default is the model's `covariates`.
    prior_scale : float, default 1.0
        A positive factor for the scale of every prior.
    alpha : float, default 0.95
        A node at depth d splits with probability ``alpha / (1 + d) ** beta``. Between 0 and 1.
    beta : float, default 2.0
        The depth penalty in that formula. At least 0.
    shared : bool, default True
        Whether the outcome means share a baseline forest and an effect forest, with estimated
        scales. False gives princeBART's prior: independent forests with a fixed scale.
    engine : {"numba", "pymc-bart"}, default "numba"
        The tree sampler. "pymc-bart" uses that package's particle sampler, which is much slower.

    Raises
    ------
    ValueError
        If `n_trees`, `prior_scale`, `alpha`, `beta` or `engine` is outside its range.

    Examples
    --------
    >>> import pstrat as ps
    >>> component = ps.BART(n_trees=50, covariates=["age", "income"])
    >>> component.n_trees, component.has_custom_priors
    (50, False)
    >>> ps.BART(prior_scale=2).has_custom_priors
    True
    """

    n_trees: int | None = None
    covariates: Sequence[str] | str | None = None
    prior_scale: float = 1.0
    alpha: float = 0.95
    beta: float = 2.0
    shared: bool = True
    engine: str = "numba"

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise ValueError(f"engine must be one of {ENGINES}; got {self.engine!r}.")
        if self.n_trees is not None:
            require_count("n_trees", self.n_trees, 1)
        require_positive("prior_scale", self.prior_scale)
        if not (0 < self.alpha < 1 and self.beta >= 0):
            raise ValueError(
                f"alpha must lie between 0 and 1, and beta be at least 0; got {self.alpha!r} "
                f"and {self.beta!r}."
            )

    @property
    def has_custom_priors(self) -> bool:
        """Whether `prior_scale` or `shared` differs from its default."""
        return self.prior_scale != 1 or not self.shared


@dataclass(frozen=True, kw_only=True)
class GLM:
    """A generalised linear model, for the `strata_model` or `outcome_model` of a `Model`.

    Each stratum's log odds, or each outcome mean, has a linear predictor. A prior is a continuous
    scalar PyMC distribution such as ``pm.Normal.dist(0, 1)``, on the link scale and in the data's
    units. The default priors are weakly informative and adapt to those units.

    Parameters
    ----------
    covariates : sequence of str or str, optional
        Column names or a formula for this component. The default is the model's `covariates`.
    random_intercepts : str or sequence of str, optional
        The columns that identify sites. Each site has a normal intercept in every predictor.
    random_slopes : dict of str to str or sequence of str, optional
        For each column of sites, the covariates whose slopes vary by site.
    prior_scale : float, default 1.0
        A positive factor for the scale of the priors on intercepts and coefficients.
    intercept : distribution or dict, optional
        The prior of a predictor at the mean covariates, or a dict of priors by predictor.
    probability : distribution or dict, optional
        An alternative to `intercept`: the prior of its inverse logit.
    coefficients : distribution or dict, optional
        One prior for all coefficients, or a dict by covariate or by (predictor, covariate).
    dispersion : distribution or dict, optional
        The prior of the family's sigma or shape, or a dict of priors by predictor.
    site_sd : distribution or dict, optional
        The prior of the random intercepts' standard deviation, or a dict of priors by predictor.

    Raises
    ------
    ValueError
        If `prior_scale` is not positive, both `intercept` and `probability` are given, `site_sd`
        is given without `random_intercepts`, or a prior is discrete or has no quantile function.
    TypeError
        If `random_slopes` is not a dict, or a prior is not a scalar PyMC distribution.

    Examples
    --------
    >>> import pstrat as ps
    >>> component = ps.GLM(random_intercepts="clinic", random_slopes={"clinic": "age"})
    >>> component.random_terms
    [('clinic', None), ('clinic', 'age')]
    """

    covariates: Sequence[str] | str | None = None
    random_intercepts: Sequence[str] | str | None = None
    random_slopes: Mapping[str, Sequence[str] | str] | None = None
    prior_scale: float = 1.0
    intercept: Any = None
    probability: Any = None
    coefficients: Any = None
    dispersion: Any = None
    site_sd: Any = None

    def __post_init__(self) -> None:
        require_positive("prior_scale", self.prior_scale)
        if self.intercept is not None and self.probability is not None:
            raise ValueError("intercept and probability are two ways to set one prior. Give one.")
        if self.site_sd is not None and self.random_intercepts is None:
            raise ValueError("site_sd needs random_intercepts, the column that names the sites.")
        if not isinstance(self.random_slopes, Mapping | None):
            raise TypeError(
                "random_slopes takes a dict, such as {'clinic': 'age'}; "
                f"got {self.random_slopes!r}."
            )
        for name in PRIOR_ARGUMENTS:
            value = getattr(self, name)
            if isinstance(value, Mapping):
                object.__setattr__(
                    self, name, {key: convert_to_prior(p) for key, p in value.items()}
                )
            elif value is not None:
                object.__setattr__(self, name, convert_to_prior(value))

    @property
    def has_custom_priors(self) -> bool:
        """Whether any prior is given, or `prior_scale` is not 1."""
        return self.prior_scale != 1 or any(
            getattr(self, name) is not None for name in PRIOR_ARGUMENTS
        )

    @property
    def random_terms(self) -> list[tuple[str, str | None]]:
        """The (site column, covariate) of each random effect; an intercept's covariate is None."""
        terms: list[tuple[str, str | None]] = [
            (site, None) for site in normalize_names("random_intercepts", self.random_intercepts)
        ]
        for site, covariates in (self.random_slopes or {}).items():
            terms += [(str(site), name) for name in normalize_names("random_slopes", covariates)]
        return terms


type Component = BART | GLM
