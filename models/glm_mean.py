"""The model of a numeric outcome's mean in plain PyMC, with `ps.GLM()` for strata and outcome.

The outcome is normal, and its mean is the probability-weighted mean over the strata that are
compatible with the row. The shape of its distribution therefore does not inform the strata.
"""

import numpy as np
import pymc as pm

import pstrat as ps

data = ps.simulation.simulate("tutoring", n=1000, random_seed=1).data
covariates = ["pretest", "urban"]
w, z = data["w"].to_numpy(), data["z"].to_numpy()
y = ((data["y"] - data["y"].mean()) / data["y"].std(ddof=0)).to_numpy()
x = (data[covariates] - data[covariates].mean()) / [data["pretest"].std(ddof=0), 1]
x = np.column_stack([np.ones(len(y)), x])
prior_sds = np.array([2, *[2.5 / np.sqrt(len(covariates))] * len(covariates)])

with pm.Model() as model:
    odds = pm.math.exp(pm.Normal("a", 0, prior_sds, shape=(2, len(prior_sds))) @ x.T)
    complier, always = (odds[k] / (1 + odds.sum(axis=0)) for k in range(2))
    pm.Bernoulli("w", always + z * complier, observed=w)

    # Each row's probability of being a complier, given its instrument and treatment.
    p_complier = (z == w) * complier / pm.math.where(w == 1, complier + always, 1 - always)
    b = pm.Normal("b", 0, prior_sds, shape=(4, len(prior_sds)))
    never_y, control_y, treated_y, always_y = (b[k] @ x.T for k in range(4))
    mean = (1 - w) * (p_complier * control_y + (1 - p_complier) * never_y)
    mean += w * (p_complier * treated_y + (1 - p_complier) * always_y)
    sigma = 0.04 + pm.LogNormal("sigma", np.log(0.8), 1, shape=4)
    pm.Normal("y", mean, sigma[2 * w + z], observed=y)

    effect = ps.late_draws(complier, treated_y, control_y)
    pm.Deterministic("late_mixed", effect * data["y"].std(ddof=0))
    idata = pm.sample(chains=4, random_seed=1, progressbar=False)

late = idata.posterior["late_mixed"].values
print(f"LATE {late.mean():.3f} (sd {late.std():.3f})")
