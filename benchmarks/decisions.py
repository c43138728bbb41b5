"""Regret, coverage, size and power of the decision outputs.

    python benchmarks/decisions.py regret      # against grf and EconML, where installed
    python benchmarks/decisions.py coverage    # intervals, and the test's rejection rate
    python benchmarks/decisions.py speed

grf runs if `Rscript` is on the path or RSCRIPT names it. EconML runs if ECONML_PYTHON names an
interpreter that has it. Each method uses one core and its default settings.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from conditional import find_rscript
from scipy.special import expit

import pstrat as ps

SEED, COST = 2027, 0.15
ROLES = {"outcome": "y", "treatment": "w", "instrument": "z"}


class OfferDesign(NamedTuple):
    """Functions of x, of shape (n_covariates, n): the effect, P(complier) and the baseline."""

    compute_effect: object
    compute_compliance: object
    compute_baseline: object
    is_two_sided: bool = False


DEVELOPMENT = {
    "targeted offers": OfferDesign(
        lambda x: 0.3 + 0.8 * np.tanh(2 * x[0]),
        lambda x: expit(1.5 * x[1]),
        lambda x: x[2] + np.abs(x[3]),
    ),
    "linear": OfferDesign(
        lambda x: 0.25 + 0.4 * x[0] - 0.3 * x[1], lambda x: 0.6 + 0 * x[0], lambda x: x[0] + x[2]
    ),
    "corner": OfferDesign(
        lambda x: 1.5 * (x[0] > 0) * (x[1] > -0.5) - 0.3,
        lambda x: expit(0.5 + 0.5 * x[2]),
        lambda x: np.sin(x[3]) + 0.5 * x[0],
    ),
}
HELD_OUT = {
    "product": OfferDesign(
        lambda x: 0.3 + 0.8 * x[0] * x[1], lambda x: expit(0.4 + x[2]), lambda x: x[3] + x[4] ** 2
    ),
    "two-sided dome": OfferDesign(
        lambda x: 1.2 - 0.8 * np.abs(x[0]) - 0.4 * x[1].clip(0),
        lambda x: 0.8 * expit(1 + x[1]),
        lambda x: x[0] + x[2] * (x[3] > 0),
        is_two_sided=True,
    ),
    "two-sided uptake": OfferDesign(
        lambda x: 0.5 + 0.5 * np.sin(x[2]),
        lambda x: 0.85 * expit(1.5 * x[0] - x[1]),
        lambda x: np.exp(0.5 * x[3]) - x[1],
        is_two_sided=True,
    ),
}
REGRET_DESIGNS = DEVELOPMENT | HELD_OUT
#: In "constant", the offer's effect equals its cost everywhere, so every rule has the value 0.
COVERAGE_DESIGNS = {
    "constant": OfferDesign(
        lambda x: COST / 0.6 + 0 * x[0],
        lambda x: 0.6 + 0 * x[0],
        lambda x: x[0] + np.abs(x[1]),
        True,
    ),
    "slope": OfferDesign(
        lambda x: 0.3 + 0.3 * x[0], lambda x: expit(0.7 + 0.5 * x[1]), lambda x: x[1] + np.abs(x[2])
    ),
    "step": OfferDesign(
        lambda x: 1.2 * (x[0] > 0) * (x[1] > -0.5) - 0.1,
        lambda x: 0.7 + 0 * x[0],
        lambda x: np.sin(x[2]) + x[0],
        is_two_sided=True,
    ),
}

GRF_SCRIPT = """
arguments <- commandArgs(TRUE)
test_data <- read.csv(arguments[1])
for (path in arguments[-1]) {
  data <- read.csv(path)
  start_time <- proc.time()
  forest <- grf::causal_forest(data[names(test_data)], data$y, data$z, num.threads = 1)
  gain <- predict(forest, test_data, num.threads = 1)$predictions
  seconds <- sum((proc.time() - start_time)[1:2])
  write.csv(data.frame(gain, seconds, p_value = grf::test_calibration(forest)[2, 4]), path)
}
"""
#: The cost is subtracted from the offered rows' outcomes, so each learner maximises the net gain.
ECONML_SCRIPT = """
import sys, pandas as pd
from econml.policy import DRPolicyForest, DRPolicyTree
test_data = pd.read_csv(sys.argv[1])
for path in sys.argv[2:]:
    data = pd.read_csv(path)
    learners = {
        "forest": DRPolicyForest(n_jobs=1, random_state=0),
        "tree": DRPolicyTree(max_depth=2, random_state=0),
    }
    net_outcome = data["y"] - COST * data["z"]
    offers = {
        name: learner.fit(net_outcome, data["z"], X=data[list(test_data)]).predict(test_data)
        for name, learner in learners.items()
    }
    pd.DataFrame(offers).to_csv(path)
""".replace("COST", str(COST))


def draw_covariates(rng, covariate_count, row_count):
    values = rng.standard_normal((row_count, covariate_count))
    return pd.DataFrame(values, columns=[f"x{j}" for j in range(covariate_count)])


def simulate_study(design, rng, covariate_count, row_count):
    """The resistance to uptake confounds the outcome. A third of the others may always take it."""
    data = draw_covariates(rng, covariate_count, row_count)
    x, z, resistance = data.to_numpy().T, rng.integers(2, size=row_count), rng.random(row_count)
    compliance = design.compute_compliance(x)
    w = 1 * (resistance < design.is_two_sided * (1 - compliance) / 3 + z * compliance)
    y = design.compute_baseline(x) - resistance + w * design.compute_effect(x)
    return data.assign(y=y + rng.standard_normal(row_count), w=w, z=z)


def compute_true_effects(design, covariates):
    """Return P(complier), the compliers' effect and the offer's effect at each row."""
    x = covariates.to_numpy().T
    compliance, effect = design.compute_compliance(x), design.compute_effect(x)
    return compliance, effect, compliance * effect


def run_peer(executable, script, test_data, samples):
    """Run `script` in one process. It replaces each sample's file with its results."""
    with tempfile.TemporaryDirectory() as directory:
        script_path, *paths = (Path(directory) / f"file_{k}" for k in range(2 + len(samples)))
        script_path.write_text(script)
        for frame, path in zip([test_data, *samples], paths, strict=True):
            frame.to_csv(path, index=False)
        subprocess.run([executable, script_path, *paths], check=True)
        return [pd.read_csv(path) for path in paths[1:]]


def fit_study(data, **options):
    covariates = [name for name in data if name.startswith("x")]
    model = ps.Model(data, **ROLES, covariates=covariates)
    return model.fit(cores=1, random_seed=0, progressbar=False, **options)


def measure_regret(arguments):
    """The regret is the best rule's value less the learned one's, at 5,000 new rows."""
    names = arguments.designs or list(REGRET_DESIGNS)
    test_data = draw_covariates(np.random.default_rng(arguments.seed), 10, 5000)
    keys = [
        (name, repetition) for name in names for repetition in range(arguments.repetitions or 3)
    ]
    samples, offers, seconds = [], [], []
    for name, repetition in keys:
        rng = np.random.default_rng([arguments.seed, list(REGRET_DESIGNS).index(name), repetition])
        samples.append(simulate_study(REGRET_DESIGNS[name], rng, 10, 3000))
        start_time = time.process_time()
        fit = fit_study(samples[-1])
        offers.append({"pstrat": fit.learn_policy(COST).predict(test_data)})
        seconds.append({"pstrat seconds": time.process_time() - start_time})
        offers[-1]["pstrat tree"] = fit.learn_policy(COST, depth=2).predict(test_data)
    if rscript := find_rscript():
        for index, result in enumerate(run_peer(rscript, GRF_SCRIPT, test_data, samples)):
            offers[index]["grf"] = result["gain"] > COST
            seconds[index]["grf seconds"] = result["seconds"][0]
    if interpreter := os.environ.get("ECONML_PYTHON"):
        for index, result in enumerate(run_peer(interpreter, ECONML_SCRIPT, test_data, samples)):
            offers[index] |= {f"econml {name}": result[name] for name in ("forest", "tree")}
    rows = []
    for (name, _), method_offers, method_seconds in zip(keys, offers, seconds, strict=True):
        gains = compute_true_effects(REGRET_DESIGNS[name], test_data)[2] - COST
        regrets = {k: np.mean(gains.clip(0) - gains * v) for k, v in method_offers.items()}
        rows.append({"design": name} | regrets | method_seconds)
    table = pd.DataFrame(rows).groupby("design", sort=False).mean()
    means = {"geometric mean": table, "held out": table[table.index.isin(HELD_OUT)]}
    means = pd.DataFrame({label: np.exp(np.log(part).mean()) for label, part in means.items()})
    print(pd.concat([table, means.T]).round(4).to_string())


def compute_qini_area(priorities, effects, weights):
    order = np.argsort(priorities)
    weights = weights[order] / weights.sum()
    return (np.cumsum(weights) - weights / 2 - 0.5) * effects[order] @ weights


def is_covered(interval, truth):
    return interval[0] - 1e-9 <= truth <= interval[1] + 1e-9


def evaluate_sample(design, data, test_data):
    """A Qini area's truth is that of the whole fit's ranking, and a value's that of its rule."""
    fit = fit_study(data, draws=100, tune=150, chains=1, thin=3)
    compliance, effect, offer_effect = compute_true_effects(design, test_data)
    draws = fit.predict(test_data).isel(draw=slice(None, None, 2))
    predicted_compliance = draws["stratum_probability"].sel(stratum="complier")
    targets = {
        "treatment": (draws["effect"], effect, compliance),
        "offer": (draws["effect"] * predicted_compliance, offer_effect, np.ones(len(effect))),
    }
    columns, results = np.column_stack([np.ones(len(effect)), test_data]), {}
    for of, (predictions, effects, weights) in targets.items():
        results[f"rejection rate, {of}"] = fit.test_heterogeneity(of=of).p_value < 0.05
        area = compute_qini_area(predictions.mean(["chain", "draw"]).values, effects, weights)
        interval = fit.estimate_qini_curve(of=of).attrs["area"].interval()
        results[f"Qini area, {of}"] = is_covered(interval, area * (np.ptp(effects) > 0))
        table = fit.project_effect(of=of)
        truth = np.linalg.solve((columns.T * weights) @ columns, columns.T @ (weights * effects))
        results[f"projection, {of}"] = np.mean(
            (table["lower"] <= truth) & (truth <= table["upper"])
        )
    for label, depth in (("policy", None), ("policy tree", 2)):
        policy = fit.learn_policy(COST, depth=depth)
        value = np.mean(policy.predict(test_data) * (offer_effect - COST))
        results[label] = is_covered(policy.value.interval(), value)
    value = np.mean((test_data["x0"] > 0) * (offer_effect - COST))
    results["given rule"] = is_covered(fit.evaluate_policy(data["x0"] > 0, COST).interval(), value)
    leaves = fit.effect_tree()
    selections = [test_data.eval(rule) if len(leaves) > 1 else True for rule in leaves.index]
    truth = [np.average(effect, weights=compliance * selection) for selection in selections]
    results["effect_tree"] = np.mean((leaves["lower"] <= truth) & (truth <= leaves["upper"]))
    return results


def measure_coverage(arguments):
    """Each sample has 1,000 rows and five covariates. grf's test is of the offer's effect."""
    test_data = draw_covariates(np.random.default_rng(arguments.seed), 5, 10_000)
    columns = {}
    for name in arguments.designs or COVERAGE_DESIGNS:
        design, index = COVERAGE_DESIGNS[name], list(COVERAGE_DESIGNS).index(name)
        samples = [
            simulate_study(design, np.random.default_rng([arguments.seed, index, k]), 5, 1000)
            for k in range(arguments.repetitions or 100)
        ]
        results = pd.DataFrame([evaluate_sample(design, data, test_data) for data in samples])
        columns[name] = results.mean()
        if (rscript := find_rscript()) and (count := arguments.peer_repetitions):
            peer_results = run_peer(rscript, GRF_SCRIPT, test_data.head(2), samples[:count])
            rejections = [result["p_value"][0] < 0.05 for result in peer_results]
            columns[name]["paired rejections, offer"] = results["rejection rate, offer"][
                :count
            ].mean()
            columns[name]["paired rejections, grf"] = np.mean(rejections)
    print(pd.DataFrame(columns).round(3).to_string())


def measure_speed(arguments):
    """CPU seconds of each call on a fit of 20,000 rows. The first cross-fitted call refits."""
    data = simulate_study(HELD_OUT["two-sided dome"], np.random.default_rng(0), 10, 20_000)
    start_time = time.process_time()
    fit = fit_study(data)
    print(f"fit: {time.process_time() - start_time:.1f}")
    calls = {
        "test_heterogeneity, with the refits": fit.test_heterogeneity,
        "estimate_qini_curve": fit.estimate_qini_curve,
        "project_effect": fit.project_effect,
        "learn_policy": lambda: fit.learn_policy(COST),
        "learn_policy(depth=3, budget=0.2)": lambda: fit.learn_policy(COST, depth=3, budget=0.2),
        "evaluate_policy": lambda: fit.evaluate_policy(data["x0"] > 0, COST),
        "effect_tree": fit.effect_tree,
        "compare_strata": fit.compare_strata,
        "extrapolate_effect": fit.extrapolate_effect,
    }
    for label, call in calls.items():
        start_time = time.process_time()
        call()
        print(f"{label}: {time.process_time() - start_time:.2f}")


def main():
    sections = {"regret": measure_regret, "coverage": measure_coverage, "speed": measure_speed}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("section", choices=sections)
    parser.add_argument("designs", nargs="*", help="by default, all of the section's")
    parser.add_argument("--repetitions", type=int, help="by default 3, or 100 for coverage")
    parser.add_argument("--peer-repetitions", type=int, default=0, help="samples for grf's test")
    parser.add_argument("--seed", type=int, default=SEED)
    arguments = parser.parse_args()
    sections[arguments.section](arguments)


if __name__ == "__main__":
    main()
