import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture(scope="session")
def make_trial():
    """Return a simulator of confounded studies with two-sided noncompliance and an effect of 2."""

    def simulate_trial(n=400, seed=0, compliers=0.6):
        rng = np.random.default_rng(seed)
        a, b = rng.normal(size=n), rng.integers(0, 5, n)
        z = (rng.random(n) < expit(0.7 * a - 0.1 * b)).astype(int)
        resistance = rng.random(n)
        w = (resistance < 0.15 + compliers * z).astype(int)
        y = 2 * w + a + 0.3 * b + 2 * resistance + rng.normal(size=n)
        columns = {"y": y, "w": w, "z": z, "a": a, "b": b, "p": expit(0.7 * a - 0.1 * b)}
        extras = {"v": rng.uniform(0.3, 3, n), "g": rng.integers(0, max(n // 5, 2), n)}
        return pd.DataFrame(columns | extras)

    return simulate_trial


@pytest.fixture
def roles():
    return {"outcome": "y", "treatment": "w", "instrument": "z", "covariates": ["a", "b"]}
