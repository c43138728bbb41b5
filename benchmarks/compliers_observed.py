"""Coverage with both an instrument and an intermediate event.

    python benchmarks/compliers_observed.py [--repetitions 100] [--first-seed 0] [DESIGN ...]

For each design it prints the coverage of the estimate's 95% interval and of the bounds', and the
estimate's bias and standard deviation in units of its mean standard error. Each fit is one chain.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import pstrat as ps

ROLES = dict(outcome="y", treatment="w", instrument="z", intermediate="s", covariates=["x1", "x2"])
POPULATION_SIZE = 1_000_000


@dataclass(frozen=True)
class Design:
    """A structural model. Noncompliers differ from compliers in both the event and the outcome.

    Attributes:
        event_shift: From x1, the treatment's effect on the log odds of the event.
        is_ignorable: If not, the outcome is a decreasing function of resistance to the event. That
            puts the effect at one of its bounds, and only their interval should cover it.
    """

    event_shift: Callable
    row_count: int = 1000
    uptake_log_odds: tuple[float, float] = (-1.8, 1.4)
    outcome: str = "normal"
    is_confounded: bool = False
    is_ignorable: bool = True


DEVELOPMENT_DESIGNS = {
    "increasing": Design(lambda x: 1.0 + 0 * x),
    "no effect on the event": Design(lambda x: 0 * x),
    "both directions": Design(lambda x: 1.2 * x),
    "at a bound": Design(lambda x: 1.0 + 0 * x, is_ignorable=False),
}
HELD_OUT_DESIGNS = {
    "decreasing, one-sided, binary": Design(
        lambda x: -0.8 + 0 * x, uptake_log_odds=(-np.inf, 0.7), outcome="binary"
    ),
    "no effect, skewed, 400 rows": Design(lambda x: 0 * x, 400, outcome="skewed"),
    "both directions, confounded": Design(
        lambda x: np.where(x > 0.4, -0.8, 0.8), uptake_log_odds=(-1.0, 1.0), is_confounded=True
    ),
    "at a bound, both directions": Design(lambda x: np.tanh(2 * x), is_ignorable=False),
}
DESIGNS = DEVELOPMENT_DESIGNS | HELD_OUT_DESIGNS


def simulate_people(design, rng, row_count):
    """Return the observed table, with each person's `effect`; NaN outside the target stratum."""
    x1, x2 = rng.normal(size=(2, row_count))
    uptake_resistance, event_resistance = rng.logistic(size=(2, row_count))
    uptake = uptake_resistance < np.array(design.uptake_log_odds)[:, None] + 0.5 * x2
    compliance_type = uptake.sum(axis=0) - 1  # -1 never-taker, 0 complier, 1 always-taker
    treatments = np.array([[0], [1]])
    event_log_odds = 0.8 + 0.5 * x1 - 0.4 * x2 + 0.6 * compliance_type
    events = event_resistance < event_log_odds + treatments * design.event_shift(x1)
    noise = rng.normal(size=(2, row_count))
    if not design.is_ignorable:
        noise = -0.6 * event_resistance
    outcomes = x1 + 0.5 * np.abs(x2) + 0.8 * compliance_type + treatments * (1 + 0.5 * x1) + noise
    outcomes = {"normal": outcomes, "binary": 1.0 * (outcomes > 1), "skewed": np.exp(outcomes / 3)}[
        design.outcome
    ]
    rows = np.arange(row_count)
    z = 1 * (rng.random(row_count) < expit(design.is_confounded * (0.6 * x1 - 0.4 * x2)))
    w = 1 * uptake[z, rows]
    is_target = (compliance_type == 0) & events.all(axis=0)
    return pd.DataFrame(
        dict(
            x1=x1,
            x2=x2,
            z=z,
            w=w,
            s=1 * events[w, rows],
            y=np.where(events[w, rows], outcomes[w, rows], np.nan),
            effect=np.where(is_target, outcomes[1] - outcomes[0], np.nan),
        )
    )


def measure_design(name, seeds):
    design, design_index, records = DESIGNS[name], list(DESIGNS).index(name), []
    truth = simulate_people(design, np.random.default_rng(0), POPULATION_SIZE).effect.mean()
    for seed in seeds:
        rng = np.random.default_rng([design_index, seed])
        model = ps.Model(simulate_people(design, rng, design.row_count), **ROLES)
        fit = model.fit(draws=400, tune=150, chains=1, random_seed=seed, progressbar=False)
        bounds = fit.bounds()
        (lower, upper), (bounds_lower, bounds_upper) = fit.late.interval(), bounds.interval()
        records.append(
            {
                "estimate covers": lower <= truth <= upper,
                "bounds cover": bounds_lower <= truth <= bounds_upper,
                "bias": fit.late.estimate - truth,
                "std_error": fit.late.std_error,
                "bounds width": bounds.upper - bounds.lower,
            }
        )
    frame = pd.DataFrame(records)
    row = frame.mean()
    row["bias"] /= row["std_error"]
    row["sd"] = frame["bias"].std() / row["std_error"]
    if not design.is_ignorable:
        row[["estimate covers", "bias", "sd"]] = np.nan
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", choices=DESIGNS, metavar="DESIGN")
    parser.add_argument("--repetitions", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.repetitions)
    rows = {name: measure_design(name, seeds) for name in arguments.designs or DESIGNS}
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
