"""Measure how often the comparators' default tests reject a true null, and their intervals' width.

    python benchmarks/rejection_rates.py [--repetitions 1000] [--seed 2027] [--designs NAME ...]

The targets, at a nominal 5%: a size of at most 6.5%, a family-wise error of at most 7% over a table
of four outcomes, and an interval at most 5% wider than the classical one in the reference designs,
where that one holds its size. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from pstrat.comparators.balance import compute_balance
from pstrat.comparators.doubly_robust import estimate_dml
from pstrat.comparators.kappa import estimate_kappa
from pstrat.comparators.linear import estimate_itt, estimate_wald
from pstrat.comparators.multiplicity import compute_romano_wolf_p_values
from pstrat.comparators.tsls import estimate_tsls
from pstrat.data.influence import sum_by_unit
from pstrat.data.validation import prepare_study

MAX_SIZE, MAX_FAMILY_WISE_ERROR, MAX_WIDTH_RATIO = 0.065, 0.07, 1.05
OUTCOMES = ["a", "b", "c", "d"]

type Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class NullDesign:
    """A trial with four outcomes and no effect. `simulate` returns them as "y", (4, n_rows)."""

    simulate: Callable[[np.random.Generator], Columns]
    options: dict[str, Any] = field(default_factory=dict)
    is_reference: bool = False


def assign_arms(rng, unit_count, treated_count):
    return rng.permutation(unit_count) < treated_count


def assign_pairs(rng, pair_count):
    return np.arange(2 * pair_count) % 2 == np.repeat(rng.integers(2, size=pair_count), 2)


def draw_effects(rng, codes, scale):
    return rng.normal(0, scale, (4, codes.max() + 1))[:, codes]


def simulate_rare_events(rng):
    return {"z": assign_arms(rng, 400, 80), "y": rng.random((4, 400)) < 0.025}


def simulate_paired_clusters(rng, pair_count=40):
    cluster = np.repeat(np.arange(2 * pair_count), 25)
    y = draw_effects(rng, cluster // 2, 1) + draw_effects(rng, cluster, 0.5)
    z = assign_pairs(rng, pair_count)[cluster]
    return {"z": z, "y": rng.normal(y), "cluster": cluster, "block": cluster // 2}


def simulate_clusters(rng, sizes, treated_count):
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    z = assign_arms(rng, len(sizes), treated_count)[cluster]
    return {"z": z, "y": rng.normal(draw_effects(rng, cluster, 0.5)), "cluster": cluster}


def simulate_rare_costs(rng):
    costs = (rng.random((4, 600)) < 0.05) * rng.lognormal(0, 1, (4, 600))
    return {"z": assign_arms(rng, 600, 100), "y": costs}


def simulate_clustered_rare_events(rng):
    cluster = np.repeat(np.arange(30), 30)
    risk = 0.02 * rng.gamma(1, 1, (4, 30))[:, cluster]
    z = assign_arms(rng, 30, 6)[cluster]
    return {"z": z, "y": rng.random((4, 900)) < risk, "cluster": cluster}


def simulate_skewed_weights(rng):
    z, y = assign_arms(rng, 150, 40), rng.normal(size=(4, 150))
    return {"z": z, "y": y, "weight": rng.lognormal(0, 1, 150)}


def simulate_large_trial(rng):
    z = assign_arms(rng, 400, 200)
    return {"z": z, "y": rng.normal(0, 1 + z, (4, 400))}


def simulate_common_events(rng):
    return {"z": assign_arms(rng, 1000, 200), "y": rng.random((4, 1000)) < 0.15}


CLUSTERED, PAIRED = {"cluster": "cluster"}, {"cluster": "cluster", "blocks": "block"}
UNEQUAL_SIZES = np.geomspace(5, 150, 16).astype(int)
DESIGNS = {
    "rare_events": NullDesign(simulate_rare_events),
    "paired_clusters": NullDesign(simulate_paired_clusters, PAIRED),
    "ten_clusters": NullDesign(lambda rng: simulate_clusters(rng, [40] * 10, 5), CLUSTERED),
    "five_pairs": NullDesign(lambda rng: simulate_paired_clusters(rng, 5), PAIRED),
    "unequal_clusters": NullDesign(lambda rng: simulate_clusters(rng, UNEQUAL_SIZES, 6), CLUSTERED),
    "rare_costs": NullDesign(simulate_rare_costs),
    "clustered_rare_events": NullDesign(simulate_clustered_rare_events, CLUSTERED),
    "skewed_weights": NullDesign(simulate_skewed_weights, {"weights": "weight"}),
    "large_trial": NullDesign(simulate_large_trial, is_reference=True),
    "common_events": NullDesign(simulate_common_events, is_reference=True),
    "many_clusters": NullDesign(lambda rng: simulate_clusters(rng, [8] * 100, 50), CLUSTERED, True),
}


def run_repetition(design, rng):
    """Return each test's p-value, and the widths of the default and the classical interval."""
    columns = design.simulate(rng)
    while not np.ptp(1.0 * columns["y"], axis=1).all():  # A constant outcome is refused.
        columns = design.simulate(rng)
    outcomes = dict(zip(OUTCOMES, 1.0 * columns.pop("y"), strict=True))
    uptake = columns["z"] & (rng.random(len(columns["z"])) < 0.8)
    data = pd.DataFrame(columns | outcomes | {"w": uptake})
    roles = {"treatment": "w", "instrument": "z", **design.options}
    study = prepare_study(data, outcome="a", **roles)

    results = {"classical": estimate_wald(study, "classical"), "wald": estimate_wald(study)}
    widths = [np.ptp(results[name].interval()) for name in ("wald", "classical")]
    if design.is_reference:
        return {name: result.p_value for name, result in results.items()}, widths
    results["itt"] = estimate_itt(study)
    if study.cluster is not None:
        results |= {"kappa": estimate_kappa(study), "dml": estimate_dml(study)}
    table = [estimate_tsls(replace(study, outcome=values)) for values in outcomes.values()]
    results["tsls"] = table[0]
    row = {name: result.p_value for name, result in results.items()}

    influences = np.array([result.influence for result in table])
    if study.cluster is not None:
        influences = sum_by_unit(influences, study.cluster)
    p_values = np.array([result.p_value for result in table])
    row["family_wise"] = compute_romano_wolf_p_values(p_values, influences).min()

    balance = compute_balance(prepare_study(data, outcome=None, covariates=OUTCOMES, **roles), {})
    row["balance"], row["joint_balance"] = balance["p_value"]["a"], balance.attrs["joint_p_value"]
    return row, widths


def measure_design(name, repetition_count, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    repetitions = [run_repetition(DESIGNS[name], rng) for _ in range(repetition_count)]
    p_values, widths = zip(*repetitions, strict=True)
    default_width, classical_width = np.mean(widths, axis=0)
    rates = (pd.DataFrame(p_values) < 0.05).mean()
    return {**rates, "width_ratio": default_width / classical_width}


def list_missed_targets(name, figures):
    limits = {
        "classical": 1,
        "family_wise": MAX_FAMILY_WISE_ERROR,
        "width_ratio": MAX_WIDTH_RATIO if DESIGNS[name].is_reference else np.inf,
    }
    return [
        f"{name}: {column}"
        for column, value in figures.items()
        if value > limits.get(column, MAX_SIZE)
    ]


def run_benchmark():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repetitions", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    arguments = parser.parse_args()
    missed_targets = []
    for name in arguments.designs:
        figures = measure_design(name, arguments.repetitions, arguments.seed)
        print(name, *(f"{column}={value:.3f}" for column, value in figures.items()), flush=True)
        missed_targets += list_missed_targets(name, figures)
    print("Missed targets:", ", ".join(missed_targets) or "none")
    return bool(missed_targets)


if __name__ == "__main__":
    sys.exit(run_benchmark())
