"""MSE and coverage of the LATE: `python benchmarks/accuracy.py vignette`, or `realistic`.

Fits are checkpointed in output/, so an interrupted study resumes. Delete the checkpoint after
changing the package.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import pstrat as ps

SEED = 2027  # No prior was tuned on it.
OUTPUT_DIRECTORY = Path("output")


def fit_short_chains(data, *, random_seed, component, **roles):
    """Run 2 chains of 400 draws, whose Monte Carlo error adds under 1% to the MSE."""
    model = ps.Model(data, **roles, strata_model=component, outcome_model=component)
    return model.fit(400, chains=2, cores=1, random_seed=random_seed, progressbar=False).late


def run_study(name, designs, estimators, **options):
    estimators = {"2sls": ps.tsls, "kappa": ps.kappa} | estimators
    checkpoint = OUTPUT_DIRECTORY / f"{name}.jsonl"
    results = ps.simulation.run(
        designs, estimators, random_seed=SEED, checkpoint=checkpoint, **options
    )
    table = results.summary()
    np.ravel(table.plot())[0].figure.savefig(OUTPUT_DIRECTORY / f"{name}.png", dpi=80)
    for metric in ("relative_mse", "relative_mse_mcse", "coverage", "failures"):
        by_estimator = table[metric].unstack("estimator", sort=False)
        print(f"\n{metric}\n{by_estimator.round(3).to_string()}")
    relative_mse, coverage = (
        table[metric].unstack("estimator") for metric in ("relative_mse", "coverage")
    )
    print(f"\ngeometric mean of relative MSE\n{np.exp(np.log(relative_mse).mean()).round(3)}")
    print(f"\nmean coverage\n{coverage.mean().round(3)}")
    print(f"\nTotal CPU minutes: {results.repetitions['seconds'].sum() / 60:.0f}")


def run_vignette_study(designs, repetitions):
    estimators = {
        "pstrata": partial(fit_short_chains, component=ps.GLM()),
        "unrelated_forests": partial(fit_short_chains, component=ps.BART(shared=False)),
        "pstrat": partial(fit_short_chains, component=ps.BART()),
    }
    options = dict(overlaps=[0.02, 0.05], repetitions=repetitions or 400)
    run_study("vignette", designs or ["A", "C"], estimators, **options)


def run_realistic_study(designs, repetitions):
    designs = designs or ["B", "D", *ps.simulation.TUNING, *ps.simulation.HELD_OUT]
    estimators = {"pstrat": partial(fit_short_chains, component=ps.BART())}
    run_study("realistic", designs, estimators, repetitions=repetitions or 150)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["vignette", "realistic"])
    parser.add_argument("designs", nargs="*")
    parser.add_argument("--repetitions", type=int)
    arguments = parser.parse_args()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    run_selected_study = {"vignette": run_vignette_study, "realistic": run_realistic_study}[
        arguments.study
    ]
    run_selected_study(arguments.designs, arguments.repetitions)
