"""Coverage, RMSE and interval width of every reported average, on the designs of stress.py.

    python benchmarks/stress_coverage.py [design ...]

Each design gets 200 data sets, and the default model one chain of 400 draws. It is compared with
the design-based estimators of reference_estimators.py. Each finished design is cached in
output/stress_coverage/, so an interrupted run resumes. Delete the cache after changing the package.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from reference_estimators import (
    MEAN_LABELS,
    SHARE_LABELS,
    SUBGROUP_LABELS,
    compute_reference_estimates,
)
from stress import DESIGNS

import pstrat as ps

REPETITIONS, SEED = 200, 2027
RECORD_COLUMNS = ["method", "quantity", "estimate", "lower", "upper"]
QUANTITIES_BY_CATEGORY = {
    "LATE": ["LATE"],
    "ITT": ["intention to treat"],
    "shares": SHARE_LABELS,
    "means": MEAN_LABELS,
    "subgroups": SUBGROUP_LABELS,
    "contrast": ["contrast"],
    "transport": ["transport", "compliers in the target"],
}


def parse_subgroup_rule(sample):
    """Return the arguments of `Fit.effect` that define two subgroups, and the second's row mask."""
    column, _, threshold = sample.subgroup_rule.partition(">")
    values = sample.covariates[column].to_numpy()
    if not threshold:
        return {"by": column}, values == 1
    return {"by": column, "bins": [-np.inf, float(threshold), np.inf]}, values > float(threshold)


def compute_sample_estimands(sample):
    """Compute every quantity from the potential outcomes of `sample`."""
    n = len(sample.z)
    weights = np.broadcast_to(sample.weight, n)

    def compute_mean(values, mask):
        return np.average(np.broadcast_to(values, n)[mask], weights=weights[mask])

    is_complier, all_rows = sample.stratum == 1, weights > 0
    effect = sample.y1 - sample.y0
    estimands = {
        label: compute_mean(sample.stratum == stratum, all_rows)
        for stratum, label in enumerate(SHARE_LABELS)
    }
    estimands["LATE"] = compute_mean(effect, is_complier)
    estimands["intention to treat"] = compute_mean(effect * is_complier, all_rows)
    for label, outcome in zip(MEAN_LABELS, (sample.y1, sample.y0), strict=True):
        estimands[label] = compute_mean(outcome, is_complier)
    if sample.subgroup_rule:
        _, subgroup_mask = parse_subgroup_rule(sample)
        estimands["group 0"] = compute_mean(effect, is_complier & ~subgroup_mask)
        estimands["group 1"] = compute_mean(effect, is_complier & subgroup_mask)
        estimands["contrast"] = estimands["group 1"] - estimands["group 0"]
    if (target_mask := sample.target_mask) is not None:
        estimands["transport"] = compute_mean(sample.conditional_effect, target_mask)
        estimands["compliers in the target"] = compute_mean(effect, is_complier & target_mask)
    return estimands


def compute_true_values(design_name):
    """Average the estimands of four samples, each hundreds of times the design's default size."""
    scale = 200 if design_name == "rare_purchases" else 500
    samples = (DESIGNS[design_name](np.random.default_rng(seed), scale) for seed in range(4))
    return pd.DataFrame(map(compute_sample_estimands, samples)).mean()


def estimate_with_posterior(sample, target_data, seed):
    data, roles = sample.build_observed_data()
    fit = ps.Model(data, **roles).fit(
        draws=400, tune=200, chains=1, cores=1, random_seed=seed, progressbar=False
    )
    tables = [fit.summary()]
    if sample.subgroup_rule:
        subgroup_arguments, _ = parse_subgroup_rule(sample)
        tables.append(fit.effect(**subgroup_arguments).set_axis(SUBGROUP_LABELS))
        tables.append(fit.effect(**subgroup_arguments, contrasts=True).set_axis(["contrast"]))
    records = list(pd.concat(tables)[["estimate", "lower", "upper"]].itertuples(name=None))
    if target_data is not None:
        for quantity, among in zip(
            QUANTITIES_BY_CATEGORY["transport"], ("everyone", "compliers"), strict=True
        ):
            transported = fit.transport(target_data, among=among)
            records.append((quantity, transported.estimate, *transported.interval()))
    return [("pstrat", *record) for record in records]


def estimate_with_references(sample, _target_data, _seed):
    masks = {} if sample.target_mask is None else {"compliers in the target": sample.target_mask}
    if sample.subgroup_rule:
        _, subgroup_mask = parse_subgroup_rule(sample)
        masks |= {"group 0": ~subgroup_mask, "group 1": subgroup_mask}
    return compute_reference_estimates(*sample.build_observed_data(), masks)


ESTIMATORS = {"posterior": estimate_with_posterior, "reference": estimate_with_references}


def draw_target_data(design, rng):
    """Draw the covariates of up to 500 independent rows from the design's target population."""
    population = design(rng, 5)
    covariates = population.covariates[population.target_mask]
    weights = np.broadcast_to(population.weight, len(population.z))[population.target_mask]
    row_count = min(500, len(covariates))
    return covariates.sample(row_count, replace=True, weights=weights, random_state=rng)


def run_repetition(design_name, estimator_name, seed, repetition):
    rng = np.random.default_rng([seed, list(DESIGNS).index(design_name), repetition])
    design = DESIGNS[design_name]
    sample = design(rng)
    target_data = None if sample.target_mask is None else draw_target_data(design, rng)
    records = ESTIMATORS[estimator_name](sample, target_data, repetition)
    return pd.DataFrame(records, columns=RECORD_COLUMNS).assign(repetition=repetition)


def load_or_run_repetitions(design_name, estimator_name, seed, repetition_count, output_directory):
    path = output_directory / f"{design_name}-{estimator_name}-{seed}-{repetition_count}.csv"
    if not path.exists():
        frames = Parallel(-1)(
            delayed(run_repetition)(design_name, estimator_name, seed, repetition)
            for repetition in range(repetition_count)
        )
        pd.concat(frames).to_csv(path, index=False)
    return pd.read_csv(path)


def compute_metrics(design_name, records, repetition_count):
    """Return pstrat's coverage by quantity, with RMSE and width relative to the best reference.

    A reference is eligible if its coverage is at least 0.92 and at least 90% of its fits succeed.
    Two more rows give the coverage of DML's LATE and of AIPW's intention-to-treat effect.
    """
    true_value = records["quantity"].map(compute_true_values(design_name))
    records = records.assign(
        covered=(records["lower"] - 1e-9 <= true_value) & (true_value <= records["upper"] + 1e-9),
        squared_error=(records["estimate"] - true_value) ** 2,
        width=records["upper"] - records["lower"],
    )
    metrics = records.groupby(["quantity", "method"]).agg(
        coverage=("covered", "mean"),
        rmse=("squared_error", "mean"),
        width=("width", "median"),
        n=("covered", "size"),
    )
    metrics["rmse"] **= 0.5
    posterior, references = metrics.xs("pstrat", level=1), metrics.drop("pstrat", level=1)
    is_eligible = (references["coverage"] >= 0.92) & (references["n"] >= 0.9 * repetition_count)
    best = references[is_eligible].groupby("quantity")[["rmse", "width"]].min()
    posterior = posterior.assign(
        rmse=posterior["rmse"] / best["rmse"], width=posterior["width"] / best["width"]
    )
    reference_coverage = {
        "DML": metrics["coverage"].get(("LATE", "DML")),
        "AIPW": metrics["coverage"].get(("intention to treat", "AIPW")),
    }
    return pd.concat([posterior, pd.DataFrame({"coverage": reference_coverage})])


def print_report(metrics):
    categories = {
        quantity: category
        for category, quantities in QUANTITIES_BY_CATEGORY.items()
        for quantity in quantities
    }
    metrics = metrics.rename_axis(["design", "quantity"]).reset_index()
    metrics["category"] = metrics["quantity"].replace(categories)
    for metric, aggregation in (("coverage", "min"), ("rmse", "max"), ("width", "max")):
        table = metrics.pivot_table(metric, "design", "category", aggregation, sort=False)
        table = table.reindex(columns=[*QUANTITIES_BY_CATEGORY, "DML", "AIPW"])
        table.loc["mean of all"] = metrics.groupby("category")[metric].mean()
        print(f"\n{metric}: the worst quantity of each category")
        print(table.dropna(axis=1, how="all").round(3).to_string(na_rep=""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--repetitions", type=int, default=REPETITIONS)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--output", type=Path, default=Path("output/stress_coverage"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    metrics = {}
    for design_name in arguments.designs:
        records = pd.concat(
            load_or_run_repetitions(
                design_name, estimator_name, arguments.seed, arguments.repetitions, arguments.output
            )
            for estimator_name in ESTIMATORS
        )
        metrics[design_name] = compute_metrics(design_name, records, arguments.repetitions)
    print_report(pd.concat(metrics))


if __name__ == "__main__":
    main()
