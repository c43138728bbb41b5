"""The rejection rates of the interaction tests of `Fit.compare_subgroups`.

Each study has one factor that modifies the effect, and five that predict the outcome but do not
modify the effect on the tested scale. Usage: python benchmarks/interaction_tests.py [REPETITIONS]
"""

import sys

import numpy as np
import pandas as pd

import pstrat as ps

ROW_COUNT, CLUSTER_COUNT, LEVEL = 600, 20, 0.05
#: The probabilities of each factor's levels.
NULL_FACTORS = {
    "even": [0.5, 0.5],
    "uneven": [0.15, 0.85],
    "three": [0.2, 0.3, 0.5],
    "four": [0.1, 0.2, 0.3, 0.4],
    "five": [0.2] * 5,
}
DESIGNS = ("numeric", "risk ratio, noncompliance", "20 clusters", "censored ratio")


def simulate_study(design: str, rng: np.random.Generator) -> tuple[pd.DataFrame, dict]:
    """Return the data, and the arguments of `ps.Model` that depend on the design."""
    data = pd.DataFrame({k: rng.choice(len(p), ROW_COUNT, p=p) for k, p in NULL_FACTORS.items()})
    prognosis = (data / data.max()).mean(axis=1)
    data["modifier"], data["z"] = rng.integers(2, size=(2, ROW_COUNT))
    noise, roles = rng.normal(size=ROW_COUNT), {"treatment": "z"}
    if design == "20 clusters":
        data["site"] = rng.integers(CLUSTER_COUNT, size=ROW_COUNT)
        data["z"], roles["cluster"] = data["site"] % 2, "site"
        noise += rng.normal(0, 0.4, CLUSTER_COUNT)[data["site"]]
    if design == "risk ratio, noncompliance":
        data["w"], roles["treatment"] = data["z"] * (rng.random(ROW_COUNT) < 0.8), "w"
        risk = (0.3 + 0.4 * prognosis) * np.where(data["w"], 0.9 - 0.4 * data["modifier"], 1)
        data["y"] = rng.random(ROW_COUNT) < risk
    elif design == "censored ratio":
        # A share of people has the event almost at once, which scales the restricted mean.
        share = (0.9 - 0.5 * prognosis) * np.where(data["z"], 1, 0.9 - 0.3 * data["modifier"])
        time = np.where(rng.random(ROW_COUNT) < share, rng.exponential(4, ROW_COUNT), 1e-3)
        censoring_time = rng.uniform(0.5, 8, ROW_COUNT)
        data["y"], data["event"] = np.minimum(time, censoring_time), time <= censoring_time
        roles |= {"event": "event", "horizon": 4}
    else:
        data["y"] = 2 * prognosis + data["z"] * (0.3 + 0.5 * data["modifier"]) + noise
    return data, roles


def compute_p_values(design: str, seed: int) -> dict[str, float]:
    data, roles = simulate_study(design, np.random.default_rng([seed, DESIGNS.index(design)]))
    factors = [*NULL_FACTORS, "modifier"]
    model = ps.Model(data, outcome="y", instrument="z", covariates=factors, **roles)
    fit = model.fit(draws=250, tune=100, chains=2, cores=1, random_seed=seed, progressbar=False)
    table = fit.compare_subgroups(factors, scale="ratio" if "ratio" in design else "difference")
    return {name: test["p_value"] for name, test in table.attrs["interaction_tests"].items()}


def main(repetition_count: int) -> None:
    for design in DESIGNS:
        p_values = pd.DataFrame(compute_p_values(design, seed) for seed in range(repetition_count))
        is_rejected = p_values < LEVEL
        print(
            f"{design}: size {is_rejected[list(NULL_FACTORS)].mean(axis=None):.3f}, "
            f"power {is_rejected['modifier'].mean():.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 60)
