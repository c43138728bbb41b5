"""The effect in "always" and its bounds, where the direction of monotonicity may vary.

    python benchmarks/survivors.py coverage                  # also widths and mean squared errors
    python benchmarks/survivors.py stability                 # across seeds, on one small trial
    python benchmarks/survivors.py public --data DIRECTORY   # published figures, and stability

The priors and thresholds were chosen on the designs that are not held out, with `--seed 1`.
"""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

import pstrat as ps

ROLES = {"outcome": "y", "treatment": "z", "intermediate": "alive"}
SHORT_RUN = {"draws": 200, "tune": 150, "chains": 2, "cores": 1, "progressbar": False}
POPULATION_SIZE = 1_000_000


class People(NamedTuple):
    """Covariates of shape (n_columns, n), and pairs of (control, treated) values."""

    x: np.ndarray
    propensity: np.ndarray | float
    is_alive: tuple[np.ndarray, np.ndarray]
    outcomes: tuple[np.ndarray, np.ndarray]


def draw_survival(frailty, log_odds, shift):
    return frailty < expit(log_odds), frailty < expit(log_odds + shift)


# In each simulator, `strength` multiplies the treatment's effect on the log odds of survival.


def simulate_two_way_survival(rng, n, strength):
    x = rng.standard_normal((3, n))
    is_alive = draw_survival(rng.random(n), 0.5, strength * (0.3 - 1.5 * x[0]))
    control = 2 * x[0] + x[1] + rng.standard_normal(n)
    return People(x, 0.5, is_alive, (control, control + 1 + 1.5 * x[0]))


def simulate_two_way_attrition(rng, n, strength):
    x, frailty = rng.integers(2, size=(1, n)), rng.random(n)
    rate = np.where(x[0], 0.5, 0.8)
    is_alive = frailty < rate, frailty < rate + strength * np.where(x[0], 0.35, -0.3)
    outcome = (frailty > 0.5) * (4 * x[0] - 2) + rng.standard_normal(n)
    return People(x, 0.5, is_alive, (outcome, outcome))


def simulate_small_trial(rng, n, strength):
    x = rng.standard_normal((2, n))
    is_alive = draw_survival(rng.random(n), 0.6 - 0.7 * x[0], strength * 0.5)
    control = x[0] + 0.7 * x[1] + rng.gamma(3, 0.6, n)
    return People(x, 0.5, is_alive, (control, control + 0.5 + 0.3 * x[0]))


def simulate_weak_reversal(rng, n, strength):
    """The outcome is a function of frailty, which puts the effect at its lower bound."""
    x, frailty = rng.standard_normal((4, n)), rng.random(n)
    log_odds, shift = 0.8 + 0.5 * x[1], strength * (0.1 + 0.35 * x[0])
    outcome = x[1] + 3 * np.sign(0.1 + 0.35 * x[0]) * (frailty - 0.4)
    return People(x, 0.5, draw_survival(frailty, log_odds, shift), (outcome, outcome + 0.3))


def simulate_confounded(rng, n, strength):
    x = rng.standard_normal((6, n))
    shift = strength * (0.8 + 0.3 * np.tanh(x[2]))
    is_alive = draw_survival(rng.random(n), 0.5 - 0.6 * x[0] - 0.3 * x[1] ** 2, shift)
    control = np.exp(0.4 * x[0] + 0.3 * np.abs(x[1]) + 0.4 * rng.standard_normal(n))
    return People(x, expit(0.5 * x[0]), is_alive, (control, 1.3 * control))


def simulate_interaction(rng, n, strength):
    x, noise = rng.standard_normal((4, n)), rng.logistic(size=n)
    shift = strength * (0.3 + 1.2 * np.tanh(2 * x[0] * x[1]))
    is_alive = draw_survival(rng.random(n), 0.7 + 0.5 * x[2], shift)
    outcomes = (1.0 * (noise < x[0] + x[2] + arm * (0.4 + 0.8 * x[1])) for arm in (0, 1))
    return People(x, 0.5, is_alive, tuple(outcomes))


def simulate_harm(rng, n, strength):
    x = rng.standard_normal((10, n))
    is_alive = draw_survival(rng.random(n), 1.6 + 0.6 * x[0] - 0.4 * x[1], strength * -0.7)
    control = np.sin(2 * x[0]) + x[1] + 0.5 * x[2] * x[3] + 0.7 * rng.standard_t(5, n)
    return People(x, 0.6, is_alive, (control, control - 0.4 + 0.4 * x[1]))


def simulate_harmed_subgroup(rng, n, strength):
    x = np.vstack([rng.random(n) < 0.2, rng.standard_normal((4, n))])
    is_alive = draw_survival(rng.random(n), 0.6 - 0.5 * x[1], strength * (0.7 - 2 * x[0]))
    control = 10 - 2 * x[0] + 1.5 * x[1] + np.maximum(x[2], 0) + rng.standard_normal(n)
    return People(x, expit(0.4 * x[2]), is_alive, (control, control + 1 - 2 * x[0]))


class SurvivorDesign(NamedTuple):
    """`direction` is None if it varies. Without `is_ignorable`, only the bounds should cover."""

    simulate: Callable
    row_count: int
    direction: str | None = None
    is_ignorable: bool = True
    is_held_out: bool = False


DESIGNS = {
    "two_way_survival": SurvivorDesign(simulate_two_way_survival, 2000),
    "two_way_attrition": SurvivorDesign(simulate_two_way_attrition, 6000, is_ignorable=False),
    "small_trial": SurvivorDesign(simulate_small_trial, 172, "increasing"),
    "weak_reversal": SurvivorDesign(simulate_weak_reversal, 1200, is_ignorable=False),
    "confounded": SurvivorDesign(simulate_confounded, 1000, "increasing"),
    "interaction": SurvivorDesign(simulate_interaction, 1200, is_held_out=True),
    "harm": SurvivorDesign(simulate_harm, 800, "decreasing", is_held_out=True),
    "harmed_subgroup": SurvivorDesign(simulate_harmed_subgroup, 1000, is_held_out=True),
}


@cache
def compute_truth(name, strength):
    """Return the effect in "always", and its share."""
    people = DESIGNS[name].simulate(np.random.default_rng(0), POPULATION_SIZE, strength)
    is_always = np.logical_and(*people.is_alive)
    return (people.outcomes[1] - people.outcomes[0])[is_always].mean(), is_always.mean()


def draw_study(name, strength, rng):
    design = DESIGNS[name]
    people = design.simulate(rng, design.row_count, strength)
    arm = 1 * (rng.random(design.row_count) < people.propensity)
    is_alive = np.choose(arm, people.is_alive)
    covariates = {f"x{index}": column for index, column in enumerate(people.x)}
    outcome = np.where(is_alive, np.choose(arm, people.outcomes), np.nan)
    data = pd.DataFrame({"y": outcome, "z": arm, "alive": is_alive} | covariates)
    return data, ROLES | {"covariates": list(covariates)}


def run_repetition(name, strength, seed, repetition, compares_widths):
    design, (effect, share) = DESIGNS[name], compute_truth(name, strength)
    rng = np.random.default_rng([seed, list(DESIGNS).index(name), strength, repetition])
    data, roles = draw_study(name, strength, rng)
    fit = ps.Model(data, **roles).fit(**SHORT_RUN, random_seed=rng)
    bounds, share_row = fit.bounds(), fit.summary().loc["share of always"]
    interval, bounds_interval = fit.late.interval(), bounds.interval()
    record = {
        "bounds": bounds_interval[0] <= effect <= bounds_interval[1],
        "share": share_row["lower"] <= share <= share_row["upper"],
        "share_z": (share_row["estimate"] - share) / share_row["std_error"],
        "within_bounds": bounds.lower - 1e-9 <= fit.late.estimate <= bounds.upper + 1e-9,
    }
    if design.is_ignorable:
        weighting = ps.principal_score(data, **roles, method="weighting")
        record |= {
            "estimate": interval[0] <= effect <= interval[1],
            "estimate_z": (fit.late.estimate - effect) / fit.late.std_error,
            "squared_error": (fit.late.estimate - effect) ** 2,
            "weighting_squared_error": (weighting.estimate - effect) ** 2,
        }
    if compares_widths and design.direction:
        model = ps.Model(data, **roles, monotonicity=design.direction)
        prespecified = model.fit(**SHORT_RUN, random_seed=rng)
        record["width"] = np.ptp(interval) / np.ptp(prespecified.late.interval())
        record["bounds_width"] = np.ptp(bounds_interval) / np.ptp(prespecified.bounds().interval())
    return record


def measure_coverage(arguments):
    for strength, count in ((1, arguments.repetitions), (0, arguments.null_repetitions)):
        means = {}
        for name in arguments.designs if count else ():
            records = [
                run_repetition(
                    name, strength, arguments.seed, index, strength and index < count // 3
                )
                for index in range(count)
            ]
            means[name] = pd.DataFrame(records, dtype=float).mean()
        if not means:
            continue
        table = pd.DataFrame(means).T
        if "estimate" in table:
            table["mse_ratio"] = table.pop("squared_error") / table.pop("weighting_squared_error")
        table.loc["mean"] = table.mean()
        if "mse_ratio" in table:
            table.loc["mean", "mse_ratio"] = np.exp(np.log(table["mse_ratio"][:-1]).mean())
        print(f"\n{'An' if strength else 'No'} effect on survival, {count} repetitions")
        print(table.round(3).to_string(), flush=True)


def print_seed_spread(label, model, seed_count):
    """Print each end's mean over default fits, and its standard deviation in standard errors."""
    ends, errors = [], []
    for seed in range(seed_count):
        fit = model.fit(random_seed=seed, progressbar=False)
        bounds = fit.bounds()
        ends.append([*fit.late.interval(), *bounds.interval()])
        errors.append([*[fit.late.std_error] * 2, bounds.lower_std_error, bounds.upper_std_error])
    scores = np.array(ends) / np.mean(errors, axis=0)
    print(
        f"{label}: bounds [{bounds.lower:.6g}, {bounds.upper:.6g}], {len(fit.alerts)} alerts\n"
        f"    ends of the estimate's and the bounds' intervals {np.mean(ends, axis=0).round(4)}\n"
        f"    sd {scores.std(axis=0, ddof=1).round(3)}, range {np.ptp(scores, axis=0).round(3)}",
        flush=True,
    )


def measure_stability(arguments):
    for index in range(3):
        rng = np.random.default_rng([arguments.seed, index])
        data, roles = draw_study("small_trial", 1, rng)
        print_seed_spread(f"small_trial {index}", ps.Model(data, **roles), arguments.seeds)


def measure_public_data(arguments):
    job_corps = pd.read_csv(arguments.data / "jobcorps_week208.csv")
    actg = pd.read_csv(arguments.data / "actg175.csv").query("arms <= 1")
    actg = actg.assign(adhered=1 - actg["offtrt"], cd420=actg["cd420"].mask(actg["offtrt"] == 1))
    studies = {
        "ARDSNet": (ps.datasets.ardsnet(), ("y", "assigned", "survived"), []),
        "ACTG 175": (actg, ("cd420", "arms", "adhered"), ["age", "karnof", "cd40", "symptom"]),
        "Job Corps": (job_corps, ("log_wage", "assigned", "employed"), list(job_corps)[4:]),
    }
    for label, (data, columns, covariates) in studies.items():
        roles = dict(zip(ROLES, columns, strict=True))
        bounds = ps.bounds(data, **roles)
        print(f"{label}, ps.bounds: [{bounds.lower:.6f}, {bounds.upper:.6f}]")
        model = ps.Model(data, **roles, covariates=covariates, missing="model")
        print_seed_spread(f"{label}, {len(covariates)} covariates", model, arguments.seeds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    studies = {
        "coverage": measure_coverage,
        "stability": measure_stability,
        "public": measure_public_data,
    }
    parser.add_argument("study", choices=studies)
    parser.add_argument("--seed", type=int, default=2027, help="the seed of the simulated data")
    parser.add_argument("--repetitions", type=int, default=75, help="for each design")
    parser.add_argument("--null-repetitions", type=int, default=20, help="with equal survival")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--seeds", type=int, default=3, help="the number of fits of one data set")
    parser.add_argument("--data", type=Path, help="the directory of the public data files")
    arguments = parser.parse_args()
    if arguments.study == "public" and arguments.data is None:
        parser.error("The study 'public' needs --data.")
    with threadpool_limits(1):
        studies[arguments.study](arguments)


if __name__ == "__main__":
    main()
