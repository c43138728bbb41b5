"""A joint-distribution (Geweke) test of the whole sweep.

Alternating "simulate data given the state" with "one sweep given the data" leaves the prior
invariant if and only if the sweep targets the posterior. The data are simulated here from the
stored draws, independently of the package's likelihood. The prior's moments have closed forms.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, softmax

import pstrat as ps
from pstrat.kernels.likelihood_routines import DATA_COLUMNS
from pstrat.kernels.ridge_functions import (
    AMPLITUDE_SCALE,
    COLUMN_PROBABILITY,
    KNOT_SD,
    MAX_SHARPNESS,
    RIDGE_SPARSITY,
)
from pstrat.kernels.state import JOINT_SLOPE
from pstrat.model.likelihood import RowData
from pstrat.sampling.chain import Chain
from pstrat.sampling.packing import TrainingData, pack_model

N_ROWS = 31
#: The median absolute value of a nonzero slope, in units of its prior scale, by `n_trees > 0`.
MEDIAN_ABSOLUTE_SLOPES = {True: stats.t.ppf(0.75, 4), False: stats.norm.ppf(0.75)}


def build_small_model(family="bernoulli", **options):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, N_ROWS) if family == "bernoulli" else rng.poisson(2, N_ROWS) + 1.0
    data = pd.DataFrame({"a": rng.normal(size=N_ROWS), "b": rng.integers(0, 3, N_ROWS), "y": y})
    data["z"], data["w"] = np.arange(N_ROWS) % 2, rng.integers(0, 2, N_ROWS)
    data["site"] = np.arange(N_ROWS) // 2 % 4
    data.loc[1, "y"] += 30 * (family == "mean")  # An outlier raises the lower bound on sigma.
    if options.get("missing") == "model":
        data.loc[0, "y"] = np.nan
    bart = ps.BART(n_trees=2, prior_scale=0.6, beta=1.0)
    components = {"strata_model": bart, "outcome_model": bart}
    roles = dict(outcome="y", treatment="w", instrument="z", covariates=["a", "b"])
    return ps.Model(
        data, **roles, family=family, assignment_probability=0.5, **components | options
    )


def simulate_rows(prepared_model, draw, rng):
    """Return each row's simulated uptake and standardised outcome, given one draw."""
    specification = prepared_model.specification
    layout, strata, z = specification.layout, specification.layout.strata, specification.study.arm
    terms = [
        np.broadcast_to(v[0], N_ROWS)
        for v in draw.evaluate_terms(layout, prepared_model.fitted_rows)
    ]
    terms = [values[specification.inputs.pattern_indices].astype(float) for values in terms]

    def get_predictor(submodel, name):
        return layout.compute_predictor(terms, submodel, name) + np.zeros(N_ROWS)

    def get_stratum_predictors(submodel):
        return np.array(
            [
                np.where(z, get_predictor(submodel, treated), get_predictor(submodel, control))
                for control, treated in strata.mean_labels
            ]
        )

    probabilities = softmax([get_predictor("strata", name) for name in strata.names], axis=0)
    stratum = (rng.random(N_ROWS) > probabilities.cumsum(axis=0)[:-1]).sum(axis=0)
    row_stratum = stratum, range(N_ROWS)
    uptakes = np.array(strata.uptake)[:, z]
    w, means = uptakes[row_stratum], get_stratum_predictors("outcome")
    if layout.family.name == "bernoulli":
        y = 1.0 * (rng.random(N_ROWS) < expit(means[row_stratum]))
    elif layout.family.name == "gaussian":
        sigma = np.exp(get_stratum_predictors("outcome_shape")[row_stratum])
        y = rng.normal(means[row_stratum], sigma)
    else:
        mixture_weights = probabilities * (uptakes == w)
        cell_log_sd = [get_predictor("outcome_shape", f"z{z[i]}_w{w[i]}")[i] for i in range(N_ROWS)]
        spread = get_predictor("outcome_spread", "all")
        sigma = np.exp(cell_log_sd + spread / np.sqrt(1 + (spread / 1.5) ** 2))
        sigma = np.hypot(sigma, layout.family.noise_floor)
        y = rng.normal((mixture_weights * means).sum(axis=0) / mixture_weights.sum(axis=0), sigma)
    if "recorded" in layout.responses:
        y[rng.random(N_ROWS) > expit(get_stratum_predictors("recorded")[row_stratum])] = np.nan
    return w, y


class MutableDataset:
    """Packed data that can be replaced without invalidating a chain's arrays by row.

    Every row is packed once in every cell, and has a nonzero weight only in its current cell.
    """

    def __init__(self, prepared_model):
        specification = prepared_model.specification
        self.specification, cells = specification, specification.layout.strata.cells
        n_packed = len(cells) * N_ROWS
        cell_index, pattern_index = np.divmod(np.arange(n_packed), N_ROWS)
        is_observed = True if specification.rows.is_observed is True else np.ones(n_packed, bool)
        rows = RowData(0, 0, np.zeros(n_packed), is_observed)
        data = TrainingData(rows, cell_index, pattern_index, np.ones(n_packed))
        self.packed = packed = pack_model(
            specification.layout, prepared_model.fitted_rows.padded, data
        )
        self.data = dict(zip(DATA_COLUMNS, packed.data, strict=True))
        self.row_index = np.argsort(specification.inputs.pattern_indices)[packed.pattern_index]
        self.arm, self.uptake = np.repeat(cells, np.diff(packed.cell_bounds), axis=0).T
        self.is_padding = self.data["weight"] == 0
        self.data["weight"][:] = 0

    def set_data(self, w, y, weight):
        z, w, y = (values[self.row_index] for values in (self.specification.study.arm, w, y))
        self.data["weight"][:] = weight * (~self.is_padding & (self.arm == z) & (self.uptake == w))
        self.data["outcome"][:], self.data["is_observed"][:] = np.nan_to_num(y), ~np.isnan(y)


def compute_expected_splits(split_probabilities):
    expected = 0.0
    for probability in split_probabilities[::-1]:
        expected = probability * (1 + 2 * expected)
    return expected


def compute_forest_statistics(forests, forest_index, prior):
    """Return functions of one forest's state whose prior mean is zero."""
    forest = forests.settings[forest_index]
    trees = forests.trees[forest["first_tree"] :][: forest["n_trees"]]
    is_split = trees["column"] >= 0
    is_leaf = ~is_split & is_split[:, np.arange(64) // 2]
    is_leaf[:, 0], is_leaf[:, 1] = False, ~is_split[:, 1]
    standardized_leaves = trees["value"][is_leaf] * np.sqrt(forest["n_trees"]) / forest["scale"]
    slopes = forests.slopes[forest_index, : forest["n_columns"]]
    slope_scale = forest["slope_scale_ratio"] * forest["scale"] or forest["slope_scale"]
    is_below_median = np.abs(slopes) < MEDIAN_ABSOLUTE_SLOPES[forest["n_trees"] > 0] * slope_scale
    statistics = {
        "slope inclusion": np.mean(slopes != 0) - 1 / (1 + forest["slope_sparsity"]),
        "slope size": np.sum((slopes != 0) * (is_below_median - 0.5)),
    }
    if forest["n_trees"]:
        expected_splits = compute_expected_splits(forest["split_probability"])
        leaf_statistic = np.mean(standardized_leaves**2) - 1
        if prior.leaf_df:  # They have no variance, but their tail probabilities are uniform.
            tails = 2 * stats.t.sf(np.abs(standardized_leaves), prior.leaf_df)
            leaf_statistic = 0.5 - tails.mean()
        statistics |= {
            "splits": is_split.sum(axis=1).mean() - expected_splits,
            "leaves": leaf_statistic,
            "scale": (np.log(forest["scale"]) < prior.scale_prior.transform_from_raw(np.zeros(())))
            - 0.5,
        }
    else:
        statistics["slope variance"] = np.sum((slopes != 0) * ((slopes / slope_scale) ** 2 - 1))
    if forest["n_ridges"]:
        ridges = forests.ridges[forest["first_ridge"] :][: forest["n_ridges"]]
        is_active = ridges["amplitude"] != 0
        prior_sd = forest["scale"] if forest["slope_scale_ratio"] else AMPLITUDE_SCALE * slope_scale
        expected_sharpness = forest["sigmoid_probability"] * (1 + MAX_SHARPNESS) / 2
        has_column = ridges["weight"][:, 1:] != 0
        statistics |= {
            "ridge inclusion": is_active.mean() - 1 / (1 + RIDGE_SPARSITY),
            "ridge amplitude": np.sum(is_active * ((ridges["amplitude"] / prior_sd) ** 2 - 1)),
            "knots": np.sum(is_active * ((ridges["knot"] / KNOT_SD) ** 2 - 1)),
            "sharpness": np.sum(is_active * (ridges["sharpness"] - expected_sharpness)),
            "ridge columns": np.sum(is_active[:, None] * (has_column - COLUMN_PROBABILITY)),
        }
    return statistics


def compute_prior_statistics(chain):
    """Return functions of the chain's state whose prior mean is zero."""
    layout, linear = chain.packed.layout, chain.linear
    statistics = {"raw": linear.raw.mean(), "raw squared": (linear.raw**2).mean() - 1}
    statistics |= {f"raw {k}": value for k, value in enumerate(linear.raw)}
    for k, (effect_set, (_, prior)) in enumerate(
        zip(linear.sets, layout.level_effects, strict=True)
    ):
        effects = linear.effects[effect_set["first"] : effect_set["last"]]
        statistics[f"sd {k}"] = prior.sd_prior.transform_to_raw(effect_set["log_sd"])[0]
        statistics[f"effects {k}"] = np.mean((effects / np.exp(effect_set["log_sd"])) ** 2) - 1
    for k, t in enumerate(layout.forest_term_indices):
        forest_statistics = compute_forest_statistics(chain.forests, k, layout.terms[t].forest)
        for name, value in forest_statistics.items():
            statistics[f"{name} {k}"] = value
            statistics[name] = statistics.get(name, 0.0) + value
    return statistics


def compute_z_scores(series, n_batches=30):
    """Return each statistic's mean divided by its Monte Carlo standard error, from batch means."""
    frame = pd.DataFrame(series)
    batch_means = frame.groupby(np.arange(len(frame)) * n_batches // len(frame)).mean()
    return batch_means.mean() / batch_means.sem()


def randomize_metric(chain, rng):
    """Let HMC move each forest's first two slopes. Any shear and directions are valid."""
    arrays = chain.packed.arrays
    entries = [
        (t, k, column, arrays.forest_columns[k, column], 0.0, 0.0, 0.0)
        for k, t in enumerate(chain.packed.layout.forest_term_indices)
        for column in range(2)
    ]
    chain._metric_adapter.add_slopes(np.array(entries, JOINT_SLOPE))
    chain._metric_adapter.update_metric(reset=True)
    slopes, coefficient_count = chain.hmc.slopes, len(chain.linear.raw)
    slopes.directions[:, :coefficient_count] = 0.1 * rng.normal(size=(len(entries), 1))
    slopes.curvature[:] = 1 + np.eye(len(entries))
    chain.hmc.shear[:] = 0.1 * rng.normal(size=chain.hmc.shear.shape)


def run_geweke_test(model, n_rounds, seed, *, weight=1.0, rejection_rate=None):
    """Return z-scores of the prior's moments. The prior is invariant only if `weight` is 0 or 1.

    With `rejection_rate=0`, nearly every sweep uses the surrogate likelihood; with 1, nearly none.
    """
    dataset, rng = MutableDataset(model.prepared_model), np.random.default_rng(seed)
    chain = Chain(dataset.packed, 0, rng)
    draw = chain.draw_samples(1, 200)
    randomize_metric(chain, rng)
    series = []
    for _ in range(n_rounds):
        if weight:
            dataset.set_data(*simulate_rows(model.prepared_model, draw, rng), weight)
        # No single step size suits every data set from the prior predictive distribution.
        chain.step_size = np.exp(rng.uniform(-4, -1))
        if rejection_rate is not None:
            chain.forests.settings["surrogate_rejection_rate"] = rejection_rate
        draw = chain.draw_samples(1, 5)
        series.append(compute_prior_statistics(chain))
    return compute_z_scores(series)


#: For 100 t statistics with 29 degrees of freedom, the family-wise false positive rate is 1%.
MAX_Z_SCORE = 4.5
SITE_GLM = ps.GLM(random_intercepts="site", random_slopes={"site": "a"}, prior_scale=0.6)

MODELS = {
    "bernoulli": {},
    "gaussian": {"family": "gaussian"},
    "mean": {"family": "mean"},
    "sites": {"family": "mean", "strata_model": SITE_GLM, "outcome_model": SITE_GLM},
    "defiers and missing outcomes": {
        "strata": [
            "never_taker",
            "complier",
            "defier",
            ps.Stratum("always_taker", exclusion=False),
        ],
        "missing": "model",
        "missingness": "latent_ignorable",
    },
}


def test_sampler_recovers_prior_without_data():
    assert run_geweke_test(build_small_model(), 4000, 1, weight=0).abs().max() < MAX_Z_SCORE


@pytest.mark.parametrize("name", MODELS)
def test_sweep_preserves_joint_distribution(name):
    model = build_small_model(**MODELS[name])
    assert len(model.strata) >= 3
    z_scores = run_geweke_test(model, 4000, 1)
    assert z_scores.abs().max() < MAX_Z_SCORE, z_scores.abs().nlargest(3)


@pytest.mark.parametrize("rejection_rate", [0, 1])
def test_surrogate_and_exact_sweeps_preserve_joint_distribution(rejection_rate):
    z_scores = run_geweke_test(build_small_model(), 4000, 1, rejection_rate=rejection_rate)
    assert z_scores.abs().max() < MAX_Z_SCORE


def test_geweke_test_detects_doubled_likelihood_weight():
    assert run_geweke_test(build_small_model(), 1500, 1, weight=2).abs().max() > MAX_Z_SCORE
