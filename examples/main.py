"""Estimate the LATE in a real trial, and in a simulated study where 2SLS is biased."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import pstrat as ps


def fit_and_plot(title, model, ax):
    print(f"\n== {title} ==\n")
    fit = model.fit(random_seed=1)
    comparison = fit.compare()
    print(fit.summary(), comparison, sep="\n\n")
    comparison.plot(ax=ax)
    ax.set_title(title, loc="right", fontsize="medium")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", type=Path, default=Path("output/comparison.png"))
    output_path = parser.parse_args().plot

    figure = Figure(figsize=(7, 7), layout="constrained")
    trial_ax, simulation_ax = figure.subplots(2)

    trial_model = ps.Model(
        ps.datasets.vitamin_a(), outcome="survived", treatment="received", instrument="assigned"
    )
    fit_and_plot("The vitamin A trial", trial_model, trial_ax)

    sample = ps.simulation.simulate("C", n=2000, random_seed=1)
    fit_and_plot("Simulated design C", ps.Model(sample.data, **sample.roles), simulation_ax)
    print(f"The true LATE is {sample.late:.4f}.")
    simulation_ax.legend(
        handles=[simulation_ax.axvline(sample.late, color="C3", linestyle="--", label="Truth")]
    )

    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=120)
    print(f"\nSaved the plot as {output_path.resolve()}")


if __name__ == "__main__":
    main()
