"""HMC moves a forest's large slopes with the coefficients."""

import numpy as np
import pandas as pd
from scipy.special import expit

import pstrat as ps
from pstrat.sampling.chain import Chain


def test_slopes_of_collinear_covariates_mix():
    """Their correlation is 0.995, so separate updates have an autocorrelation of 0.99."""
    rng, row_count = np.random.default_rng(0), 2000
    start, duration, resistance = rng.normal(size=(3, row_count))
    z = np.arange(row_count) % 2
    data = pd.DataFrame({"start": start, "end": start + 0.1 * duration, "z": z})
    data["w"] = z * (rng.random(row_count) < expit(start + 1))
    data["y"] = start + duration + resistance
    roles = dict(outcome="y", treatment="w", instrument="z", covariates=["start", "end"])
    model = ps.Model(data, **roles, outcome_model=ps.BART(n_trees=5), assignment_probability=0.5)
    packed, autocorrelations = model.prepared_model.pack_model(), []
    for generator in rng.spawn(3):
        chain, slopes = Chain(packed, 300, generator), []
        chain.warm_up(300)
        for _ in range(200):
            chain.draw_samples(1, 1)
            slopes.append(chain.forests.slopes[1, 1])  # The baseline's slope on "end".
        autocorrelations.append(np.corrcoef(slopes[1:], slopes[:-1])[0, 1])
    assert np.median(autocorrelations) < 0.5
