"""Write the fixture of the current format version, and its expected values.

Run it once for each new format: `python tests/analysis/saved/make_fixture.py`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pstrat as ps
from pstrat.storage.schema import FORMAT_VERSION

ROW_COUNT = 160


def simulate_data():
    rng = np.random.default_rng(0)
    x, z = rng.uniform(size=ROW_COUNT).round(2), rng.integers(2, size=ROW_COUNT)
    stratum = rng.choice(3, ROW_COUNT, p=[0.2, 0.6, 0.2])
    w = np.where(stratum == 1, z, stratum // 2)
    return pd.DataFrame(
        {
            "y": (x + w + rng.normal(size=ROW_COUNT)).round(2),
            "w": w,
            "z": z,
            "x": x,
            "region": rng.choice(["east", "north", "south"], ROW_COUNT),
            "site": rng.integers(10, size=ROW_COUNT),
            "weight": rng.uniform(0.5, 2, ROW_COUNT).round(2),
        }
    )


def build_model(data):
    """Use both components, keyed priors and custom strata, so that every JSON key occurs."""
    uptake = {"never": (0, 0), "moved": (0, 1), "always": (1, 1)}
    return ps.Model(
        data,
        outcome="y",
        treatment="w",
        instrument="z",
        covariates="log1p(x) + region",
        weights="weight",
        cluster="site",
        strata=[ps.Stratum(name, uptake=dict(enumerate(row))) for name, row in uptake.items()],
        strata_model=ps.BART(n_trees=3),
        outcome_model=ps.GLM(
            random_intercepts="site", coefficients={"region": pm.Laplace.dist(0, 2)}
        ),
    )


def main():
    path = Path(__file__).parent / f"format_{FORMAT_VERSION}_sites.nc"
    if path.exists():
        raise SystemExit(f"{path} exists. A fixture is never regenerated: raise FORMAT_VERSION.")
    data = simulate_data()
    fit = build_model(data).fit(draws=8, tune=50, chains=2, random_seed=1, progressbar=False)
    fit.save(path)
    log_likelihood = fit.compute_log_likelihood().log_likelihood.outcome[0, 5, :4]
    expected = {
        "effect": fit.predict(data.head(3), corrected=False)
        .effect.mean(["chain", "draw"])
        .values.tolist(),
        "late": [fit.late.estimate, fit.late.std_error],
        "log_likelihood": log_likelihood.values.tolist(),
    }
    path.with_name(f"format_{FORMAT_VERSION}.json").write_text(json.dumps({"sites": expected}))


if __name__ == "__main__":
    main()
