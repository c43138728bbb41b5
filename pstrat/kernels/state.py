"""Array layouts of the model and of a chain's state, as the kernels read them.

Rows are sorted by cell (arm and uptake), and each cell is padded with rows of zero weight. Tree
nodes are indexed as in a binary heap: the root is 1, and node k has the children 2k and 2k + 1.
Every range from `start` to `stop`, or from `first` to `last`, is half-open.
"""

from typing import Any, NamedTuple

import numpy as np

MAX_DEPTH = 5
N_NODES = 2 ** (MAX_DEPTH + 1)
#: The `column` of a node that has no split.
LEAF = -1
#: The maximum number of columns in the projection of a ridge function.
MAX_RIDGE_COLUMNS = 4
#: Sentinel for an index or address that does not apply.
NONE = -1
#: One element of an array with one of the dtypes below. In a kernel, its fields are attributes.
type Record = Any


def _make_dtype(**fields: Any) -> np.dtype:
    """Return an aligned structured dtype. Each value is a type code or `(type code, shape)`."""
    descriptors = [
        (name, *(code if isinstance(code, tuple) else [code])) for name, code in fields.items()
    ]
    return np.dtype(descriptors, align=True)


TERM = _make_dtype(
    start="i8",  # the range of rows whose likelihood depends on the term
    stop="i8",
    first_coefficient="i8",
    last_coefficient="i8",
    first_set="i8",  # the range of its sets of random effects
    last_set="i8",
    forest_index="i8",
    prepare_address="i8",  # of the compiled `TermRoutines`
    evaluate_address="i8",
    is_quadratic="i8",
)
COEFFICIENT = _make_dtype(column="i8", prior_index="i8")
#: One term's random effects for one grouping factor. `log_sd` is the chain's state.
EFFECT_SET = _make_dtype(
    grouping="i8", column="i8", first="i8", last="i8", prior_index="i8", log_sd="f8"
)
#: A forest's hyperparameters. The fields from `scale` on are the chain's state.
FOREST = _make_dtype(
    is_sampled="i8",  # false for a pymc-bart forest, and for one deferred in early warm-up
    first_tree="i8",
    n_trees="i8",
    first_ridge="i8",
    n_ridges="i8",
    n_columns="i8",
    split_probability=("f8", MAX_DEPTH + 1),  # by depth
    concentration="f8",  # of the Dirichlet prior on the split columns
    scale_prior_index="i8",
    slope_scale="f8",  # of the slab prior of the slopes; 0 for no slopes or ridge functions
    slope_sparsity="f8",  # the inclusion probability of a slope is Beta(1, slope_sparsity)
    slope_scale_ratio="f8",  # if nonzero, the slab's scale is this times `scale` instead
    sigmoid_probability="f8",  # that a ridge function has the sigmoid basis
    leaf_df="f8",  # of the multivariate t prior of one tree's leaves; 0 for a normal prior
    scale="f8",  # the prior standard deviation of the sum of the trees
    slope_precision="f8",  # of the normal prior of the nonzero slopes
    n_sweeps="i8",
    n_surrogate_sweeps="i8",
    surrogate_rejection_rate="f8",  # a running mean
)
#: `column` indexes the forest's row of `ModelArrays.forest_columns`.
TREE = _make_dtype(column=("i4", N_NODES), cut=("u1", N_NODES), value=("f8", N_NODES))
#: amplitude * basis(sum(weight * column) / norm(weight) - knot). A weight of 0 excludes a column.
RIDGE = _make_dtype(
    amplitude="f8",
    knot="f8",
    sharpness="i8",  # of the sigmoid basis; 0 selects the hinge basis
    column=("i8", MAX_RIDGE_COLUMNS),
    weight=("f8", MAX_RIDGE_COLUMNS),
)
#: A slope that HMC moves. During a transition it is `value + step`, and otherwise `step` is 0.
JOINT_SLOPE = _make_dtype(
    term_index="i8",
    forest_index="i8",
    column="i8",
    feature_index="i8",
    value="f8",
    precision="f8",  # of its normal prior
    step="f8",
)
_MAX_REGIONS = N_NODES + 8
#: Workspace of one tree update, by region (see `regions`). A leading axis of length 2 holds the
#: current tree and then the proposed tree.
REGIONS = _make_dtype(
    code=("i8", _MAX_REGIONS),  # the current leaf, plus RIGHT_FLAG right of the proposed cut
    prunable_node=("i8", _MAX_REGIONS),  # the nodes whose children are both leaves
    node=("i8", (2, _MAX_REGIONS)),
    representative=("i8", (2, _MAX_REGIONS)),  # the leaf's first region, which stores its sums
    value=("f8", (2, _MAX_REGIONS)),
    gradient=("f8", _MAX_REGIONS),
    curvature=("f8", _MAX_REGIONS),
    precision_mean=("f8", _MAX_REGIONS),  # a leaf's posterior precision times its posterior mean
    precision=("f8", _MAX_REGIONS),
    step=("f8", _MAX_REGIONS),  # the proposed value minus the current value
    step_difference=("f8", 2),
)
#: The term that a `ConditionalLikelihood` has selected, and the status of its update.
TERM_CONTEXT = _make_dtype(
    start="i8",
    stop="i8",
    evaluate_address="i8",
    is_quadratic="i8",
    is_greedy="i8",  # see `accept_or_reject_proposal`
    is_reversed="i8",  # whether a forest's updates run in reverse scan order
    is_reversible="i8",  # whether each update must satisfy detailed balance; see `reversible`
    current="i8",  # the index of the current state, 0 or 1; the other holds the proposal
    log_likelihood=("f8", 2),
    exact_log_likelihood="f8",  # saved while the surrogate likelihood is in use
)
#: Sums over the rows of one level of a grouping factor, at its current and proposed effect.
LEVEL = _make_dtype(
    gradient=("f8", 2), curvature=("f8", 2), log_likelihood=("f8", 2), value=("f8", 2)
)


class ModelArrays(NamedTuple):
    """Read-only arrays that all chains share.

    Attributes
    ----------
    features, bins : ndarray of shape (n_features, n_rows)
        Feature values and their bin indices, as in `FeatureMatrix`.
    n_cuts : ndarray of shape (n_features,)
    codes : ndarray of shape (n_groupings, n_rows)
        Each row's level of each grouping factor.
    terms : ndarray of TERM, shape (n_terms,)
    coefficients : ndarray of COEFFICIENT, shape (n_coefficients,)
    forest_columns : ndarray of shape (n_forests, max_columns)
        The feature index of each forest's columns.
    prior_quantiles : ndarray of shape (n_priors, n_quantiles)
    gradient_address : int
        The compiled routine for the joint log-likelihood and its gradient.
    """

    features: np.ndarray
    bins: np.ndarray
    n_cuts: np.ndarray
    codes: np.ndarray
    terms: np.ndarray
    coefficients: np.ndarray
    forest_columns: np.ndarray
    prior_quantiles: np.ndarray
    gradient_address: int


class ConditionalLikelihood(NamedTuple):
    """The likelihood as a function of one term's value, conditional on all other terms.

    Attributes
    ----------
    cell_bounds : ndarray of shape (n_cells + 1,)
        The first row of each cell, followed by `n_rows`.
    data : ndarray of shape (len(DATA_COLUMNS), n_rows)
    term_values : ndarray of shape (n_terms, n_rows)
    cache : ndarray of shape (n_cache_columns, n_rows)
        Intermediate results of the compiled routines.
    fit : ndarray of shape (2, n_rows)
        The selected term's value in the current and proposed states, which `context` indexes.
    gradient, curvature : ndarray of shape (2, n_rows)
        The first derivative and negative second derivative of each row's log-likelihood in `fit`.
    log_likelihood : ndarray of shape (2, n_rows)
        Stored only for terms with random effects.
    context : ndarray of TERM_CONTEXT, shape (1,)
    """

    cell_bounds: np.ndarray
    data: np.ndarray
    term_values: np.ndarray
    cache: np.ndarray
    fit: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    log_likelihood: np.ndarray
    context: np.ndarray


class ForestState(NamedTuple):
    """One chain's forests. Each is a sum of trees, sparse slopes and ridge functions.

    Attributes
    ----------
    settings : ndarray of FOREST, shape (n_forests,)
    trees : ndarray of TREE, shape (n_trees,)
        The trees of all forests, concatenated.
    ridges : ndarray of RIDGE, shape (n_ridges,)
        The ridge functions of all forests, concatenated.
    leaf_indices : ndarray of shape (n_trees, n_rows)
    split_counts, slopes : ndarray of shape (n_forests, max_columns)
    tree_sum : ndarray of shape (n_forests, n_rows)
    fit : ndarray of shape (n_forests, n_rows)
        `tree_sum` plus the slopes and ridge functions.
    expansion_points : ndarray of shape (n_forests, n_rows)
        The running mean of the value of each forest's term; see `surrogate`.
    """

    settings: np.ndarray
    trees: np.ndarray
    ridges: np.ndarray
    leaf_indices: np.ndarray
    split_counts: np.ndarray
    slopes: np.ndarray
    tree_sum: np.ndarray
    fit: np.ndarray
    expansion_points: np.ndarray


class LinearState(NamedTuple):
    """One chain's coefficients and random effects.

    Attributes
    ----------
    raw : ndarray of shape (n_coefficients,)
        The coefficients in the non-centred parameterisation, with standard normal priors.
    coefficients : ndarray of shape (n_coefficients,)
        `raw`, transformed by each prior's quantile function.
    sets : ndarray of EFFECT_SET, shape (n_sets,)
    effects : ndarray of shape (n_effects,)
        The random effects of all sets, concatenated.
    """

    raw: np.ndarray
    coefficients: np.ndarray
    sets: np.ndarray
    effects: np.ndarray


class ForestSnapshot(NamedTuple):
    """A copy of one forest's part of `ForestState`, restored if a surrogate sweep is rejected."""

    trees: np.ndarray
    ridges: np.ndarray
    split_counts: np.ndarray
    slopes: np.ndarray
    fit: np.ndarray


class Workspace(NamedTuple):
    """Preallocated buffers for one update.

    Attributes
    ----------
    zeros, basis, proposed_basis, step : ndarray of float32, shape (n_rows,)
    region_codes, right_mask : ndarray of uint8, shape (n_rows,)
    regions : ndarray of REGIONS, shape (1,)
    proposed_ridge : ndarray of RIDGE, shape (1,)
    levels : ndarray of LEVEL, shape (n_effects,)
    snapshot : ForestSnapshot
    """

    zeros: np.ndarray
    region_codes: np.ndarray
    right_mask: np.ndarray
    basis: np.ndarray
    proposed_basis: np.ndarray
    step: np.ndarray
    regions: np.ndarray
    proposed_ridge: np.ndarray
    levels: np.ndarray
    snapshot: ForestSnapshot
