"""The additive terms of a model, and their priors.

A model has submodels, such as the strata's log odds or the outcome's means. Each submodel has
labelled predictors, and each predictor is a sum of terms. A term is a function of the covariates:

    term(x) = coefficients . x + level effects + forest(x)
"""

from dataclasses import dataclass

from pstrat.model.priors import Prior

STRATA, MISSINGNESS = "strata", "recorded"


def get_shape_submodel(submodel: str) -> str:
    """Return the name of the submodel for the logarithm of a response's second parameter."""
    return f"{submodel}_shape"


def get_variance_submodel(submodel: str) -> str:
    """Return the name of the submodel by which a response's sigma depends on the covariates."""
    return f"{submodel}_spread"


#: The label of the predictor in a submodel that has only one.
SINGLE_PREDICTOR = "all"
#: The name, in PyMC and ArviZ, of the variable that represents all numba forests.
FORESTS = "forests"


@dataclass(frozen=True, eq=False)
class Coefficient:
    """A standardised parameter that multiplies one feature. Feature 0 is the constant 1.

    In the data's units it is `shift + unit * value`, or `unit * exp(value)` in a shape submodel.
    """

    label: str
    prior: Prior
    feature_index: int = 0
    unit: float = 1.0
    shift: float = 0.0


@dataclass(frozen=True, eq=False)
class LevelEffects:
    """A normal effect for each level of a grouping factor, which multiplies one feature.

    Attributes
    ----------
    name : str
        The stem of its variables' names, such as "site".
    factor_index : int
        An index in `ModelInputs.grouping_factors`.
    sd_prior : Prior
        The prior of the logarithm of the effects' standard deviation.
    unit : float
        The factor that converts the effects to the data's units.
    """

    name: str
    factor_index: int
    n_levels: int
    sd_prior: Prior
    feature_index: int = 0
    unit: float = 1.0


@dataclass(frozen=True, eq=False)
class ForestPrior:
    """The prior of a sum of trees, sparse slopes and ridge functions.

    Attributes
    ----------
    feature_indices : tuple of int
        The features that it may use.
    alpha, beta : float
        A node at depth d splits with probability alpha / (1 + d)^beta.
    concentration : float
        The concentration of the Dirichlet prior on the features' split probabilities.
    scale : float
        The typical standard deviation of the sum of the trees.
    scale_prior : Prior or None
        The prior of log(scale), or None for a fixed scale.
    slope_scale : float
        The typical size of a nonzero slope or ridge amplitude; 0 for no slopes. A nonzero slope has
        a Student t prior or, if `n_trees` is 0, a normal prior.
    slope_sparsity : float
        A slope's inclusion probability is Beta(1, slope_sparsity).
    engine : {"numba", "pymc-bart"}
        The sampler. pymc-bart supports only trees.
    has_delayed_warmup : bool
        Whether its updates start late in warm-up. Otherwise it can absorb a main forest's signal
        and leave the chain in a local mode.
    slope_scale_ratio : float
        Unless 0, slopes have this multiple of the trees' estimated scale, and ridge amplitudes
        have that scale. A linear trend is then evidence for nonlinearity too.
    sigmoid_probability : float
        The probability that a ridge function has the sigmoid basis instead of the hinge basis.
    leaf_df : float
        Unless 0, one tree's leaves are multivariate t with these degrees of freedom, not normal.
        A single tree can then hold a large step, which many small leaves would blur.
    """

    n_trees: int
    feature_indices: tuple[int, ...]
    alpha: float
    beta: float
    concentration: float
    scale: float
    scale_prior: Prior | None = None
    slope_scale: float = 0.0
    slope_sparsity: float = 1.0
    n_ridges: int = 0
    engine: str = "numba"
    has_delayed_warmup: bool = False
    slope_scale_ratio: float = 0.0
    sigmoid_probability: float = 0.0
    leaf_df: float = 0.0


@dataclass(frozen=True, eq=False)
class Term:
    """A function of the covariates that adds to some predictors of a submodel.

    `component` is "BART" or "GLM".
    """

    name: str
    submodel: str
    predictors: tuple[str, ...]
    coefficients: tuple[Coefficient, ...]
    level_effects: tuple[LevelEffects, ...] = ()
    forest: ForestPrior | None = None
    component: str = "GLM"

    @property
    def full_name(self) -> str:
        return f"{self.submodel}_{self.name}"

    @property
    def forest_name(self) -> str:
        """The name of the PyMC variable for its forest, if pymc-bart samples it."""
        return f"{self.full_name}_forest"
