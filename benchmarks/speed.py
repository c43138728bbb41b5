"""The timings of docs/speed.md: `python benchmarks/speed.py [section ...]`, on an idle machine.

Other libraries come from the `benchmarks` dependency group. The public data sets are used if
they are present.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
from scipy.special import expit

import pstrat as ps

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
DATA_DIRECTORY = BENCHMARK_DIRECTORY.parents[1] / "shared" / "data"
GLM_COMPONENTS = dict(strata_model=ps.GLM(), outcome_model=ps.GLM())
FIT_OPTIONS = dict(random_seed=1, progressbar=False)


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def run_in_subprocess(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    result, seconds = time_call(
        subprocess.run, command, env=environment, capture_output=True, check=True
    )
    return result.stdout.decode().strip(), seconds


def report_fit(label, data, roles, **options):
    start_cpu_time = time.process_time()
    fit, seconds = time_call(lambda: ps.Model(data, **roles).fit(**FIT_OPTIONS | options))
    cpu_seconds = time.process_time() - start_cpu_time
    table, sweeps = fit.summary(), fit.idata.posterior.attrs["sweeps"]
    print(
        f"{label:32} {seconds:6.1f} s  {cpu_seconds:6.1f} CPU s  {sweeps:6,} sweeps  "
        f"{fit._summary.failures.stopping_reason}  min ESS {table['ess'].min():5.0f}  "
        f"R-hat {table['r_hat'].max():.3f}  "
        f"effect {fit.late.estimate:.4g} ({fit.late.std_error:.3g})",
        flush=True,
    )
    return fit


def load_public_data():
    if not DATA_DIRECTORY.is_dir():
        print("(the public data sets are absent)")
        return
    for entry in json.loads((DATA_DIRECTORY / "references.json").read_text()):
        is_selected = entry["estimator"] == "tsls" or entry["name"] == "vitamin_a_wald"
        if is_selected and not (entry["weights"] or entry["cluster"]):
            data = pd.read_csv(DATA_DIRECTORY / entry["file"])
            roles = {
                key: entry[key] for key in ("outcome", "treatment", "instrument", "covariates")
            }
            name = entry["name"].removesuffix("_tsls").removesuffix("_wald")
            yield name, data.query(entry["query"]) if entry["query"] else data, roles


def time_start_up():
    """Import, and the first fit in a new process with an empty and a warm compile cache."""
    code_template = (
        "import pstrat as ps; s = ps.simulation.simulate('C', random_seed=1); "
        "ps.Model(s.data, **s.roles, {}).fit(progressbar=False).summary()"
    )
    print(f"import pstrat: {run_in_subprocess('import pstrat')[1]:.2f} s")
    variants = ("outcome_model=ps.GLM()", "link='probit'", "family='poisson'")
    with tempfile.TemporaryDirectory() as cache_directory:
        for label, options in (
            ("cold", ""),
            ("warm", ""),
            *(("warm", variant) for variant in variants),
        ):
            seconds = run_in_subprocess(
                code_template.format(options), NUMBA_CACHE_DIR=cache_directory
            )[1]
            print(f"import, fit and summary, {label} cache {options}: {seconds:.1f} s")


def measure_ess_rate():
    """Effective draws of late_mixed per second on one core, including set-up and warm-up."""
    rates = {"threads": [], "pm.sample": []}
    for seed in range(1, 6):
        sample = ps.simulation.simulate("C", 400, random_seed=seed)
        for backend, options in (
            ("threads", {}),
            ("pm.sample", {"compute_convergence_checks": False}),
        ):
            model = ps.Model(sample.data, **sample.roles)
            fit, seconds = time_call(model.fit, cores=1, **FIT_OPTIONS, **options)
            rates[backend].append(fit.summary().loc["LATE", "ess"] / seconds)
    for backend, backend_rates in rates.items():
        print(
            f"pstrat on {backend}: median {np.median(backend_rates):.0f}, from",
            np.round(backend_rates),
        )
    report_fit("default fit", sample.data, sample.roles)


def measure_pymc_bart_ess_rate():
    """Effective draws per core-second of models/bart_mixture.py, counting only sampling time."""
    idata = runpy.run_path(
        str(BENCHMARK_DIRECTORY.parent / "models" / "bart_mixture.py"), run_name="__main__"
    )["idata"]
    late, seconds = idata.posterior["late_mixed"].values, idata.posterior.attrs["sampling_time"]
    rate = az.ess(late) / (2 * seconds)
    print(f"{rate:.2f}; R-hat {az.rhat(late):.2f} after {seconds:.0f} s on 2 cores")


def time_default_fits():
    """Default fits on all cores."""
    for seed in (2, 3):
        sample = ps.simulation.simulate("hard", random_seed=seed)
        report_fit(f"hard study, data set {seed}", sample.data, sample.roles)
    for name, data, roles in load_public_data():
        report_fit(name, data, roles)
        report_fit(f"{name}, GLM", data, roles | GLM_COMPONENTS)
    if DATA_DIRECTORY.is_dir():
        data = pd.read_csv(DATA_DIRECTORY / "jobcorps_week208.csv")
        roles = dict(outcome="log_wage", treatment="assigned", intermediate="employed")
        report_fit(
            "Job Corps wages", data, roles | dict(covariates=list(data)[4:], missing="model")
        )
        data = pd.read_csv(DATA_DIRECTORY / "card_schooling.csv")
        roles = dict(outcome="lwage", treatment="educ", instrument="nearc4")
        report_fit("Card", data, roles | dict(covariates=["age", *list(data)[7:]]))


def simulate_complex_sample():
    """400 rows with weights, counts, and 40 clusters that are randomised in 10 blocks."""
    rng, n = np.random.default_rng(400), 400
    cluster = np.arange(n) // 10
    x, u, z = rng.normal(size=(3, n)), rng.random(n), cluster % 2
    w = u < 0.15 + 0.6 * z
    y = w + x[0] + u + rng.normal(size=40)[cluster] + rng.normal(size=n)
    data = pd.DataFrame(x.T).add_prefix("x").assign(y=y, w=w, z=z, cluster=cluster)
    data = data.assign(
        block=cluster // 4, weight=rng.lognormal(0, 0.5, n), count=rng.integers(1, 6, n)
    )
    roles = dict(outcome="y", treatment="w", instrument="z", covariates=list(data)[:3])
    return data, roles | dict(cluster="cluster", blocks="block", weights="weight", counts="count")


def iterate_difficult_studies():
    yield "complex sample", *simulate_complex_sample()
    if not DATA_DIRECTORY.is_dir():
        return
    data = pd.read_csv(DATA_DIRECTORY / "cai_insurance.csv").dropna()
    covariates = "male age agpop ricearea_2010 literacy intensive risk_averse disaster_prob village"
    roles = dict(outcome="takeup_survey", treatment="pre_takeup_rate", instrument="default")
    yield "Cai", data, roles | dict(covariates=covariates.split(), cluster="address")
    data = pd.read_csv(DATA_DIRECTORY / "actg175.csv").query("arms < 2")
    roles = dict(outcome="days", event="cens", treatment="arms", intermediate="adhered")
    covariates = ["age", "wtkg", "karnof", "preanti", "symptom", "cd40", "cd80"]
    yield "ACTG 175", data.assign(adhered=1 - data["offtrt"]), roles | dict(covariates=covariates)


def time_difficult_fits():
    """Default fits of designs that combine several options, with five seeds each."""
    for name, data, roles in iterate_difficult_studies():
        for seed in range(1, 6):
            report_fit(name, data, roles, random_seed=seed)


def simulate_large_study(n):
    """Fifteen covariates, a binary outcome, and interactions in the strata, baseline and effect."""
    rng = np.random.default_rng(n)
    x, u = rng.normal(size=(15, n)), rng.random(n)
    z, is_always_taker = rng.random(n) < expit(0.4 * x[0]), u < 0.15
    is_complier = ~is_always_taker & (u < 0.3 + 0.6 * expit(x[1] + 0.5 * x[2] * x[3]))
    baseline_logit = (
        -0.5 + 0.6 * x[0] + 0.5 * x[4] * x[5] + 0.4 * np.abs(x[6]) + 0.7 * is_always_taker
    )
    effect_logit, w = 0.4 + 0.5 * (x[1] > 0) * (x[7] > 0), is_always_taker | (is_complier & z)
    data = pd.DataFrame(x.T).add_prefix("x").assign(z=z, w=w)
    true_late = (expit(baseline_logit + effect_logit) - expit(baseline_logit))[is_complier].mean()
    roles = dict(outcome="y", treatment="w", instrument="z", covariates=list(data)[:15])
    return data.assign(y=rng.random(n) < expit(baseline_logit + w * effect_logit)), roles, true_late


def report_large_fits(n, seeds):
    data, roles, true_late = simulate_large_study(n)
    for seed in seeds:
        report_fit(f"{n:,} rows (truth {true_late:.4f})", data, roles, random_seed=seed)
    peak_kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(f"  peak memory {int(peak_kilobytes) / 1e6:.2f} GB")


def time_large_fits(sizes=(10_000, 100_000), seeds=(1, 2, 3, 4, 5)):
    """Default fits of a binary outcome with interactions, in one subprocess per sample size."""
    script = str(BENCHMARK_DIRECTORY / "speed.py")
    for n in sizes:
        code = f"import runpy; runpy.run_path({script!r})['report_large_fits']({n}, {seeds})"
        print(run_in_subprocess(code)[0], flush=True)


def time_million_rows():
    """One default fit of a binary outcome with interactions, on a million rows."""
    time_large_fits([1_000_000], seeds=[1])


def time_grouped_fits():
    """Fits with thousands of blocks or random intercepts, each with five rows."""
    for group_count in (1000, 4000):
        rng, site = np.random.default_rng(group_count), np.repeat(np.arange(group_count), 5)
        x = rng.normal(size=(3, len(site)))
        u = rng.random(len(site))
        site_intercept = rng.normal(size=group_count)
        z = rng.random((group_count, 5)).argsort(axis=1).ravel() < (2 + (site_intercept > 0))[site]
        w = u < 0.15 + 0.6 * z
        y = w + x[0] + site_intercept[site] + u + rng.normal(size=len(site))
        data = pd.DataFrame(x.T).add_prefix("x").assign(y=y, w=w, z=z, site=site)
        roles = dict(outcome="y", treatment="w", instrument="z", covariates=list(data)[:3])
        report_fit(f"{group_count:,} blocks", data, roles | dict(blocks="site"))
        components = dict(strata_model=ps.GLM(), outcome_model=ps.GLM(random_intercepts="site"))
        report_fit(f"{group_count:,} random intercepts", data, roles | components)


def time_wide_data():
    """A thousand covariates, and twenty outcomes."""
    sample, rng = ps.simulation.simulate("reminder", 2000, random_seed=4), np.random.default_rng(4)
    data = sample.data.join(pd.DataFrame(rng.normal(size=(2000, 980))).add_prefix("noise"))
    fit = report_fit("2,000 rows by 1,000", data, sample.roles | dict(covariates=list(data)[3:]))
    print(f"importance: {time_call(fit.importance)[1]:.1f} s")
    sample = ps.simulation.simulate("therapy", 5000, random_seed=4)
    outcomes = {f"y{k}": sample.data["y"] + rng.gamma(2, 1 + k, 5000) for k in range(14)}
    outcomes |= {f"y{k}": outcomes[f"y{k - 14}"] > 25 for k in range(14, 20)}
    roles = {role: sample.roles[role] for role in ("treatment", "instrument", "covariates")}
    seconds = time_call(
        ps.results_table,
        sample.data.assign(**outcomes),
        outcomes=list(outcomes),
        **roles,
        **FIT_OPTIONS,
    )[1]
    print(f"results_table, 20 outcomes on 5,000 rows: {seconds:.0f} s")


def time_families():
    """Each optional outcome family, with the default sampler settings."""
    designs = runpy.run_path(str(BENCHMARK_DIRECTORY / "option_coverage.py"))["FAMILIES"]
    for name, design in designs.items():
        for n in (1000, 20_000):
            sample = design(n, np.random.default_rng(1))
            report_fit(f"{name}, {n:,}", sample.data, sample.roles)


def time_tree_updates():
    """Microseconds per tree update, compared with bartz and stochtree."""
    runpy.run_path(str(BENCHMARK_DIRECTORY / "trees.py"), run_name="__main__")


SECTIONS = {
    "start_up": time_start_up,
    "design_c": measure_ess_rate,
    "stock_pymc_bart": measure_pymc_bart_ess_rate,
    "trees": time_tree_updates,
    "convergence": time_default_fits,
    "difficult": time_difficult_fits,
    "scale": time_large_fits,
    "million": time_million_rows,
    "levels": time_grouped_fits,
    "wide": time_wide_data,
    "families": time_families,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS), help="by default, all")
    selected_names = parser.parse_args().sections or SECTIONS
    # An untimed fit excludes imports and compilation from the first section's timings.
    sample = ps.simulation.simulate("C", random_seed=0)
    ps.Model(sample.data, **sample.roles).fit(**FIT_OPTIONS).compare().plot()
    for name in selected_names:
        print(f"\n== {name}: {SECTIONS[name].__doc__}")
        SECTIONS[name]()


if __name__ == "__main__":
    main()
