"""Size, speed and agreement of the linear instrumental-variable estimators.

python benchmarks/instruments.py size       # rejection rates of a true null hypothesis
python benchmarks/instruments.py patents patent_examiners.csv
python benchmarks/instruments.py speed      # needs pyfixest
python benchmarks/instruments.py peers      # needs pyfixest and ivmodels
"""

import argparse
import resource
import time
from functools import partial

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import pstrat as ps

ROLES = {"outcome": "y", "treatment": "w", "instrument": "z"}
SEED = 2027


def simulate_judges(rng):
    """100 judges with 50 cases each, and strong selection."""
    judge = np.arange(5000) % 100
    severity = rng.random(5000)
    w = severity < rng.uniform(0.15, 0.85, 100)[judge]
    y = rng.normal(-3 * severity, 0.5)
    return pd.DataFrame({"y": y, "w": w, "z": pd.Categorical(judge)}), ROLES


def simulate_one_strong_site(rng):
    """An offer in each of ten sites, which changes uptake only in the smallest."""
    site = np.repeat(np.arange(10), [40, *[300] * 9])
    offer, propensity = rng.permutation(len(site)) % 2, rng.normal(size=len(site))
    threshold = np.where(site == 0, np.where(offer, -1.9, 1.9), 0)
    data = pd.DataFrame(offer[:, None] * np.eye(10)[site]).add_prefix("z")
    roles = ROLES | {"instrument": list(data), "blocks": "site"}
    return data.assign(y=rng.normal(propensity, 0.3), w=propensity > threshold, site=site), roles


def simulate_clustered_shifts(rng):
    """400 shifts of 4 correlated cases, assigned to 60 judges of unequal caseload in 6 courts."""
    caseloads = rng.gamma(4, size=60)
    shift_judge = rng.choice(60, 400, p=caseloads / caseloads.sum())
    shift = np.arange(1600) // 4
    judge = shift_judge[shift]
    severity = rng.normal(size=400)[shift] + rng.normal(size=1600)
    w = severity < rng.normal(0, 0.7, 60)[judge]
    y = judge % 6 + rng.normal(severity, 0.5 + w)
    columns = {"y": y, "w": w, "z": pd.Categorical(judge), "court": judge % 6, "shift": shift}
    return pd.DataFrame(columns), ROLES | {"blocks": "court", "cluster": "shift"}


def simulate_few_villages(rng):
    """Three weak, skewed instruments that are constant within 24 villages of unequal size."""
    village = np.repeat(np.arange(24), rng.integers(5, 40, 24))
    z = rng.exponential(size=(24, 3))[village]
    error = rng.normal(0, 0.6, 24)[village] + rng.normal(size=len(village))
    data = pd.DataFrame(z).add_prefix("z")
    roles = ROLES | {"instrument": list(data), "cluster": "village"}
    y = rng.normal(error, 0.3 + 0.3 * z[:, 0])
    return data.assign(y=y, w=z @ [0.3, 0.1, 0] + error, village=village), roles


def simulate_borderline_instrument(rng):
    """One instrument with F near the switch to Anderson-Rubin, and an endogeneity of 0.9."""
    z, error = rng.normal(size=(2, 300))
    return pd.DataFrame({"y": rng.normal(error, 0.48), "w": 0.25 * z + error, "z": z}), ROLES


DESIGNS = [
    simulate_judges,
    simulate_one_strong_site,
    simulate_clustered_shifts,
    simulate_few_villages,
    simulate_borderline_instrument,
]


def measure_size(repetition_count, name_filter):
    """Print how often each 5% test rejects the true effect of zero."""
    for design_index, simulate in enumerate(DESIGNS):
        if name_filter not in simulate.__name__:
            continue
        records = []
        for repetition in range(repetition_count):
            data, roles = simulate(np.random.default_rng([SEED, design_index, repetition]))
            ujive, tsls = ps.estimate_iv(data, **roles), ps.tsls(data, **roles)
            records.append(
                {
                    "UJIVE": ujive.p_value < 0.05,
                    "Anderson-Rubin": 0 not in tsls.anderson_rubin(),
                    "2SLS": tsls.p_value < 0.05,
                    "2SLS z test": abs(tsls.estimate) > 1.96 * tsls.std_error,
                    "effective F": tsls.effective_f,
                }
            )
        print(simulate.__name__, pd.DataFrame(records).mean().round(3).to_dict(), flush=True)


def measure_cpu_time(function, repetition_count=5):
    """Return the result of `function`, and its shortest CPU time in seconds."""
    times = []
    for _ in range(repetition_count):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return result, min(times)


def measure_patents(path):
    """Print UJIVE on the patent examiners' data, with its CPU time and peak memory."""
    data = pd.read_csv(path, dtype={"examiner": int}).astype({"examiner": "category"})
    roles = {"outcome": "ln_total_patents_appl", "treatment": "dallowed", "instrument": "examiner"}
    result, seconds = measure_cpu_time(partial(ps.estimate_iv, data, **roles, blocks="ind_year"), 1)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(result, f"{seconds:.1f} CPU-seconds, {gigabytes:.2f} GB", sep="\n")


def simulate_fixed_effects(row_count, level_counts):
    rng = np.random.default_rng(SEED)
    x, error, noise = rng.normal(size=(3, row_count))
    z = rng.integers(2, size=row_count)
    data = pd.DataFrame({"x": x, "z": z, "w": (z + error > 0.5) * 1.0})
    data["y"] = data.w + x + error + noise
    for index, level_count in enumerate(level_counts):
        codes = rng.integers(level_count, size=row_count)
        data[f"f{index}"] = pd.Categorical(codes)
        data["y"] += rng.normal(size=level_count)[codes]
    return data, [f"f{index}" for index in range(len(level_counts))]


def measure_speed():
    """Print the CPU time of ps.tsls and of pyfixest, with thousands of fixed effects."""
    import pyfixest

    for level_counts in ([5000], [5000, 2000]):
        data, factors = simulate_fixed_effects(200_000, level_counts)
        formula = f"y ~ x + [w ~ z] | {' + '.join(factors)}"
        for cluster in (None, "f0"):
            vcov = {"CRV1": cluster} if cluster else "hetero"
            peer, peer_seconds = measure_cpu_time(partial(pyfixest.feols, formula, data, vcov=vcov))
            times = {"pyfixest": peer_seconds}
            for std_errors in ("leverage", "classical"):
                options = {"covariates": ["x", *factors], "cluster": cluster}
                result, times[std_errors] = measure_cpu_time(
                    partial(ps.tsls, data, **ROLES, **options, std_errors=std_errors)
                )
                np.testing.assert_allclose(result.estimate, peer.coef()["w"], rtol=1e-6)
            print(level_counts, f"{cluster=}", {k: round(v, 3) for k, v in times.items()})


def compare_with_peers():
    """Print the relative differences from pyfixest and ivmodels."""
    import pyfixest
    from ivmodels import KClass
    from ivmodels.tests import inverse_anderson_rubin_test

    def print_difference(label, actual, expected):
        print(f"{label}: {np.max(np.abs(np.divide(actual, expected) - 1)):.1e}")

    data, factors = simulate_fixed_effects(20_000, [500, 200])
    uncorrected = pyfixest.ssc(k_adj=False, G_adj=False)
    for cluster in (["f0"], ["f0", "f1"]):
        vcov = {"CRV1": "+".join(cluster)}
        peer = pyfixest.feols("y ~ x + [w ~ z] | f0 + f1", data, vcov=vcov, ssc=uncorrected)
        options = {"covariates": ["x", *factors], "cluster": cluster, "std_errors": "classical"}
        result = ps.tsls(data, **ROLES, **options)
        expected = peer.coef()["w"], peer.se()["w"]
        print_difference(f"pyfixest, {cluster=}", (result.estimate, result.std_error), expected)

    data["u"] = data.x**2 * data.z
    roles = ROLES | {"instrument": ["z", "u"], "covariates": ["x"]}
    result = ps.estimate_iv(data, **roles, method="liml", std_errors="classical")
    arrays = {"X": data[["w"]], "y": data.y, "Z": data[["z", "u"]], "C": data[["x"]]}
    arrays = {name: values.to_numpy(float) for name, values in arrays.items()}
    print_difference("ivmodels, LIML", result.estimate, KClass("liml").fit(**arrays).coef_[0])
    # ivmodels assumes equal variances, which holds here, so the sets agree up to sampling error.
    peer_set = inverse_anderson_rubin_test(**arrays, alpha=0.05)
    print("Anderson-Rubin:", result.anderson_rubin(), "ivmodels:", f"{peer_set:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["size", "patents", "speed", "peers"])
    parser.add_argument("path", nargs="?", default="patent_examiners.csv")
    parser.add_argument("--repetitions", type=int, default=1000)
    parser.add_argument("--design", default="", help="part of the name of the designs to run")
    arguments = parser.parse_args()
    commands = {
        "size": partial(measure_size, arguments.repetitions, arguments.design),
        "patents": partial(measure_patents, arguments.path),
        "speed": measure_speed,
        "peers": compare_with_peers,
    }
    with threadpool_limits(1):
        commands[arguments.command]()


if __name__ == "__main__":
    main()
