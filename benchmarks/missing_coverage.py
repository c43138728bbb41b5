"""Coverage with auxiliary variables and with `missing_shift`, on designs meant to break them.

    python benchmarks/missing_coverage.py --repetitions 100
    python benchmarks/missing_coverage.py --designs dropout --start 1000

The first three designs were available while the estimator was developed, and the rest were not.
True values come from the potential outcomes of a million people. For the shift, the outcomes that
go missing really do differ from comparable recorded ones, by the amounts in `SHIFTS`.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

import pstrat as ps

#: By arm, control first, in standard deviations of the outcome.
SHIFTS = np.array([0.25, -0.25])
POPULATION_SIZE = 1_000_000
ARMS = np.array([[0], [1]])


class People(NamedTuple):
    """`uptake`, `outcome`, `is_recorded` and the auxiliaries have a row for each arm."""

    x: np.ndarray
    arm: np.ndarray
    uptake: np.ndarray
    outcome: np.ndarray
    is_recorded: np.ndarray
    auxiliaries: dict[str, np.ndarray]
    design_columns: dict[str, np.ndarray]


class Design(NamedTuple):
    draw_people: Callable[[np.random.Generator, int], People]
    row_count: int
    options: dict
    shift_sign: int = 1


def draw_compliance(rng, count, always_share=0.0):
    """Return x, a randomised arm, the uptake in each arm, and the resistance to uptake."""
    x, resistance = rng.normal(size=count), rng.random(count)
    uptake = resistance < always_share + 0.7 * ARMS
    return x, rng.integers(2, size=count), 1 * uptake, resistance


def draw_events(rng, log_odds):
    return rng.random(np.shape(log_odds)) < expit(log_odds)


def draw_opposite(rng, count):
    """The treated lose their worst outcomes, and the controls their best."""
    x, arm, uptake, resistance = draw_compliance(rng, count)
    v = uptake + 0.5 * x + resistance + rng.normal(size=count)
    y = v + 0.5 * x + 0.6 * rng.normal(size=count)
    is_recorded = draw_events(rng, 0.9 + 1.2 * (2 * ARMS - 1) * (v - 0.9))
    return People(x, arm, uptake, y, is_recorded, {"v": v}, {})


def draw_quadratic(rng, count):
    """The auxiliary has no linear association with the outcome or with its missingness."""
    x, arm, uptake, resistance = draw_compliance(rng, count, 0.1)
    v = (1 + 0.2 * uptake) * rng.normal(size=count)
    y = v**2 + uptake * (1 + x) + resistance + rng.normal(size=count)
    is_recorded = draw_events(rng, 2 - (0.6 + 1.0 * ARMS) * np.abs(v))
    return People(x, arm, uptake, y, is_recorded, {"v": v}, {})


def draw_dropout(rng, count):
    """A binary outcome after two visits. Each dropout depends on the last measurement."""
    x, arm, uptake, resistance = draw_compliance(rng, count)
    first = 0.5 * uptake + 0.5 * x + resistance + rng.normal(size=count)
    second = first + 0.7 * rng.normal(size=count)
    y = 1.0 * (second + 0.5 * rng.logistic(size=count) > 0.8)
    has_first = draw_events(rng, 2.5 + x + 0 * ARMS)
    has_second = has_first & draw_events(rng, 1.5 + 1.2 * ARMS * (first - 0.8))
    is_recorded = has_second & draw_events(rng, 1.8 + (1.5 * ARMS - 0.5) * (second - 0.8))
    auxiliaries = {
        "first": np.where(has_first, first, np.nan),
        "second": np.where(has_second, second, np.nan),
    }
    return People(x, arm, uptake, y, is_recorded, auxiliaries, {})


def draw_threshold(rng, count):
    """A skewed outcome with an interaction. Most treated rows above a threshold are withdrawn."""
    x, arm, uptake, resistance = draw_compliance(rng, count, 0.1)
    v = 0.5 * uptake + resistance + rng.normal(size=count)
    y = np.exp(0.4 * v + 0.25 * np.tanh(v * x) + 0.3 * np.sin(2 * v) + 0.3 * rng.normal(size=count))
    is_recorded = rng.random((2, count)) < np.where((v > 1.5) & (ARMS == 1), 0.25, 0.85)
    return People(x, arm, uptake, y, is_recorded, {"v": v}, {})


def draw_confounded(rng, count):
    """A confounded instrument, clustered outcomes, and a categorical auxiliary."""
    x, _, uptake, resistance = draw_compliance(rng, count)
    cluster = np.arange(count) // 10
    v = 0.6 * uptake + 0.5 * x + resistance + rng.normal(size=count)
    grade = np.digitize(v, [0, 1, 2])
    y = np.array([0, 0.5, 2, 2.5])[grade] + np.abs(x) + rng.normal(size=count)
    y += rng.normal(0, 0.5, cluster.max() + 1)[cluster]
    is_recorded = draw_events(rng, 1 + (2 * ARMS - 1) * np.array([-1.5, -0.5, 1, 1])[grade])
    auxiliaries = {"grade": np.array(list("abcd"))[grade]}
    arm = 1 * draw_events(rng, 1.2 * x)
    return People(x, arm, uptake, y, is_recorded, auxiliaries, {"cluster": cluster})


def draw_survivors(rng, count):
    """A small trial with deaths, and nine auxiliaries of which eight are noise."""
    x, arm = rng.normal(size=count), rng.integers(2, size=count)
    survival = 1 * (rng.logistic(size=count) < 0.8 + 0.5 * x + 0.9 * ARMS)
    v = 0.6 * ARMS + 0.5 * x + rng.normal(size=count)
    y = 1.2 * v + 0.5 * x * ARMS + rng.standard_t(5, count)
    is_recorded = draw_events(rng, 1 + 1.3 * ARMS * (v - 0.6))
    noise = {f"noise_{index}": rng.normal(size=count) + 0 * v for index in range(8)}
    return People(x, arm, survival, y, is_recorded, {"v": v} | noise, {})


INSTRUMENT_ROLES = {"treatment": "w", "instrument": "z"}
DESIGNS = {
    "opposite": Design(draw_opposite, 600, INSTRUMENT_ROLES),
    "quadratic": Design(draw_quadratic, 600, INSTRUMENT_ROLES),
    # The treated dropouts' risk is too near 0 to be shifted down.
    "dropout": Design(draw_dropout, 600, INSTRUMENT_ROLES, shift_sign=-1),
    "threshold": Design(draw_threshold, 600, INSTRUMENT_ROLES),
    "confounded": Design(draw_confounded, 800, INSTRUMENT_ROLES | {"cluster": "cluster"}),
    "survivors": Design(draw_survivors, 400, {"treatment": "z", "intermediate": "w"}),
}


def compute_truths(design):
    """Return each output's true value, and the shifts in the outcome's units."""
    people = design.draw_people(np.random.default_rng(0), POPULATION_SIZE)
    has_deaths = "intermediate" in design.options
    is_member = people.uptake.all(axis=0) if has_deaths else people.uptake[1] > people.uptake[0]
    effects = people.outcome[1] - people.outcome[0]
    shifts = design.shift_sign * SHIFTS * people.outcome.std()
    changes = np.diff(shifts[:, None] * ~people.is_recorded, axis=0)[0]
    # With an instrument, the change in everyone's outcome is attributed to the compliers.
    change = changes[is_member].mean() if has_deaths else changes.mean() / is_member.mean()
    truths = {
        "effect": effects[is_member].mean(),
        "x <= 0": effects[is_member & (people.x <= 0)].mean(),
        "x > 0": effects[is_member & (people.x > 0)].mean(),
        "shifted": effects[is_member].mean() + change,
    }
    if len(np.unique(people.outcome)) > 2:
        truths["median"] = np.diff(np.median(people.outcome[:, is_member], axis=1)).item()
    return truths, shifts


def build_table(people, has_deaths):
    observed = people.arm, np.arange(len(people.arm))
    has_outcome = people.is_recorded[observed] & ((people.uptake[observed] == 1) | (not has_deaths))
    columns = {name: values[observed] for name, values in people.auxiliaries.items()}
    columns |= {"x": people.x, "z": people.arm, "w": people.uptake[observed]}
    outcome = np.where(has_outcome, people.outcome[observed], np.nan)
    return pd.DataFrame(columns | people.design_columns | {"y": outcome})


def run_repetition(design, seed, truths, shifts):
    """Return a row for each output."""
    people = design.draw_people(np.random.default_rng([1, seed]), design.row_count)
    model = ps.Model(
        build_table(people, "intermediate" in design.options),
        outcome="y",
        covariates=["x"],
        missing="model",
        auxiliary=list(people.auxiliaries),
        **design.options,
    )
    fit = model.fit(draws=400, tune=100, chains=1, random_seed=seed, progressbar=False)
    groups = fit.effect("x", bins=[-10, 0, 10])
    rows = {"effect": fit.effect().iloc[0], "x <= 0": groups.iloc[0], "x > 0": groups.iloc[1]}
    shifted = fit.sensitivity(missing_shift={"control": shifts[0], "treated": shifts[1]})
    rows["shifted"] = shifted.iloc[0]
    if "median" in truths:
        rows["median"] = fit.quantiles([0.5]).iloc[0]
    frame = pd.DataFrame(rows).T[["estimate", "std_error", "lower", "upper"]]
    # The uncorrected posterior sees the recorded outcomes alone, as a fit without auxiliaries does.
    frame.loc["effect", "uncorrected"] = fit._summary.model["late"].mean()
    return frame.assign(truth=pd.Series(truths))


def summarize_output(rows):
    errors = rows["estimate"] - rows["truth"]
    return pd.Series(
        {
            "coverage": rows["truth"].between(rows["lower"], rows["upper"]).mean(),
            "bias / sd": errors.mean() / errors.std(),
            "std_error / sd": rows["std_error"].mean() / errors.std(),
            "uncorrected bias / sd": (rows["uncorrected"] - rows["truth"]).mean() / errors.std(),
        }
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--repetitions", type=int, default=100)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    for name in arguments.designs:
        design, start_time = DESIGNS[name], time.process_time()
        truths, shifts = compute_truths(design)
        seeds = range(arguments.start, arguments.start + arguments.repetitions)
        with threadpool_limits(1):
            rows = pd.concat(run_repetition(design, seed, truths, shifts) for seed in seeds)
        summary = rows.groupby(level=0, sort=False).apply(summarize_output)
        print(f"\n{name} ({time.process_time() - start_time:.0f} CPU-seconds)")
        print(summary.round(2).to_string(na_rep=""), flush=True)


if __name__ == "__main__":
    main()
