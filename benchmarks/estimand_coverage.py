"""Bias, MSE and coverage for survivor effects, doses, several arms and quantile effects.

    python benchmarks/estimand_coverage.py [study ...]

Each study gets 200 data sets, and the default model one chain of 400 draws. The designs here were
not used in tuning.
"""

import argparse
from functools import cache, partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import expit

import pstrat as ps
from pstrat.simulation.deaths import FRAIL_SURVIVORS_OUTCOME_GAP

REPETITIONS, SEED, POPULATION_SIZE = 200, 2027, 2_000_000
COVARIATES = [f"x{j}" for j in range(6)]
ROLES = dict(outcome="y", treatment="w", instrument="z", covariates=COVARIATES)
QUANTILES = [0.25, 0.5, 0.75, 0.9]


def fit_one_chain(data, roles, rng):
    return ps.Model(data, **roles).fit(
        draws=400, tune=200, chains=1, cores=1, random_seed=rng, progressbar=False
    )


def build_frame(x, **columns):
    return pd.DataFrame(x.T, columns=COVARIATES).assign(**columns)


def build_error_record(quantity, method, result, true_value):
    """Subtract `true_value` from the estimate and limits of an Estimate or a table's row."""
    limits = result[["lower", "upper"]] if isinstance(result, pd.Series) else result.interval()
    return quantity, method, result.estimate - true_value, *(limit - true_value for limit in limits)


def evaluate_survivor_effect(rng, design):
    sample = ps.simulation.simulate(design, random_seed=rng)
    data, roles = sample.data, sample.roles
    yield build_error_record("always", "pstrat", fit_one_chain(data, roles, rng).late, sample.late)
    # The weighting estimator assumes a known propensity score, so it is given the true one.
    data_with_propensity = data.assign(propensity=sample.truth["propensity"])
    weighting = ps.principal_score(
        data_with_propensity, **roles, method="weighting", assignment_probability="propensity"
    )
    yield build_error_record("always", "weighting", weighting, sample.late)


def evaluate_frail_survivors(rng):
    """Evaluate the estimate, sensitivity analysis and bounds without principal ignorability."""
    sample = ps.simulation.simulate("frail_survivors", random_seed=rng)
    fit = fit_one_chain(sample.data, sample.roles, rng)
    yield build_error_record("always", "pstrat", fit.late, sample.late)
    sensitivity_row = fit.sensitivity(outcome_gap=FRAIL_SURVIVORS_OUTCOME_GAP).iloc[0]
    yield build_error_record("always", "at the true gap", sensitivity_row, sample.late)
    yield "always", "bounds", np.nan, *np.subtract(fit.bounds().interval(), sample.late)


def simulate_dose(n, rng):
    """The dose response is concave, and both the dose and the instrument are confounded."""
    x, ability = rng.normal(size=(6, n)), rng.normal(size=n)
    z = rng.random(n) < expit(0.6 * x[0] + 0.5 * np.abs(x[1]) - 0.4)
    latent_dose = 3 + 0.8 * x[0] + 0.6 * x[2] + ability
    doses = [
        np.clip(np.round(latent_dose + shift), 0, 10) for shift in (0, 1.2 + 0.8 * expit(x[3]))
    ]
    baseline = x[0] + np.abs(x[1]) + 0.5 * x[2] * x[3] + 0.7 * ability + rng.normal(size=n)
    outcomes = [baseline + 3 * np.log1p(amount) for amount in doses]
    true_value = np.sum(outcomes[1] - outcomes[0]) / np.sum(doses[1] - doses[0])
    return build_frame(x, z=z, w=np.choose(z, doses), y=np.choose(z, outcomes)), true_value


def simulate_three_arms(n, rng):
    """Compliers with either active arm have lower untreated outcomes than noncompliers."""
    x, confounder, arm = rng.normal(size=(6, n)), rng.normal(size=n), rng.integers(3, size=n)
    complier_masks = [
        confounder < 0.7 + 0.5 * x[0],
        confounder + rng.normal(size=n) < 0.3 - 0.5 * x[1],
    ]
    effects = [1 + 0.4 * x[0], 0.5 + 0.5 * (x[2] > 0)]
    treatment_index = np.select(
        [(arm == 1) & complier_masks[0], (arm == 2) & complier_masks[1]], [1, 2]
    )
    baseline = x[0] + np.sin(2 * x[1]) + 0.5 * x[3] ** 2 + 0.6 * confounder + rng.normal(size=n)
    names = np.array(["usual", "drug", "therapy"])
    y = baseline + np.choose(treatment_index, [0, *effects])
    true_value = [effect[mask].mean() for effect, mask in zip(effects, complier_masks, strict=True)]
    return build_frame(x, z=names[arm], w=names[treatment_index], y=y), true_value


def simulate_skewed_outcome(n, rng, zero_inflated):
    """The outcome is lognormal, with about 40% zeros if `zero_inflated`."""
    x, confounder = rng.normal(size=(6, n)), rng.normal(size=n)
    z, is_always_taker = rng.random(n) < expit(0.5 * x[0]), confounder > 1.1
    is_complier = ~is_always_taker & (confounder + 0.4 * x[1] > -0.6)
    baseline = np.exp(0.5 * x[0] + 0.3 * np.abs(x[2]) + 0.3 * confounder + 0.8 * rng.normal(size=n))
    employment_index = x[1] / 2 + rng.logistic(size=n) if zero_inflated else np.ones(n)
    outcomes = [baseline * (employment_index > -0.4), 1.3 * baseline * (employment_index > -0.7)]
    control_quantiles, treated_quantiles = (
        np.quantile(y[is_complier], QUANTILES) for y in outcomes
    )
    w = is_always_taker | (is_complier & z)
    return build_frame(x, z=z, w=w, y=np.choose(w, outcomes)), treated_quantiles - control_quantiles


@cache
def compute_true_value(design, *options):
    return design(POPULATION_SIZE, np.random.default_rng(0), *options)[1]


def evaluate_dose(rng):
    data = simulate_dose(1500, rng)[0]
    true_value = compute_true_value(simulate_dose)
    yield build_error_record("response", "pstrat", fit_one_chain(data, ROLES, rng).late, true_value)
    yield build_error_record("response", "2SLS", ps.tsls(data, **ROLES), true_value)


def evaluate_three_arms(rng):
    data = simulate_three_arms(1500, rng)[0]
    summary = fit_one_chain(data, ROLES, rng).summary()
    for name, true_value in zip(
        ("drug", "therapy"), compute_true_value(simulate_three_arms), strict=True
    ):
        yield build_error_record(
            name, "pstrat", summary.filter(like=f"{name} against", axis=0).iloc[0], true_value
        )
        pair = data[data["z"].isin(["usual", name])]
        pair = pair.assign(z=pair["z"] == name, w=pair["w"] == name)
        yield build_error_record(name, "2SLS", ps.tsls(pair, **ROLES), true_value)


def evaluate_quantiles(rng, zero_inflated):
    data = simulate_skewed_outcome(1500, rng, zero_inflated)[0]
    table = fit_one_chain(data, ROLES, rng).quantiles(QUANTILES)
    true_values = compute_true_value(simulate_skewed_outcome, zero_inflated)
    for (probability, result), true_value in zip(table.iterrows(), true_values, strict=True):
        yield build_error_record(f"quantile {probability}", "pstrat", result, true_value)


# The index of a study in STUDIES is part of its seed, so add new studies at the end.
STUDIES = {
    name: partial(evaluate_survivor_effect, design=name)
    for name in ("heart_failure", "stroke", "intensive_care", "sepsis")
} | {
    "frail_survivors": evaluate_frail_survivors,
    "dose": evaluate_dose,
    "three_arms": evaluate_three_arms,
    "skewed": partial(evaluate_quantiles, zero_inflated=False),
    "zero_heavy": partial(evaluate_quantiles, zero_inflated=True),
}


def run_repetition(name, seed, repetition):
    return list(STUDIES[name](np.random.default_rng([seed, list(STUDIES).index(name), repetition])))


def compute_metrics(records):
    frame = pd.DataFrame(records, columns=["quantity", "method", "bias", "lower", "upper"])
    frame["mse"] = frame["bias"] ** 2
    frame["coverage"] = (frame["lower"] <= 1e-9) & (frame["upper"] >= -1e-9)
    return frame.groupby(["quantity", "method"], sort=False)[["bias", "mse", "coverage"]].mean()


if __name__ == "__main__":
    import estimand_coverage  # A cached function is pickled by reference, so not from __main__.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--repetitions", type=int, default=REPETITIONS)
    parser.add_argument("--seed", type=int, default=SEED)
    arguments = parser.parse_args()
    for name in arguments.studies:
        repetitions = range(arguments.repetitions)
        batches = Parallel(-1)(
            delayed(estimand_coverage.run_repetition)(name, arguments.seed, k) for k in repetitions
        )
        table = compute_metrics([record for records in batches for record in records])
        print(f"\n{name}\n{table.to_string(float_format='{:.4g}'.format)}", flush=True)
