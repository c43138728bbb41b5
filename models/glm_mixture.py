"""PStrata's mixture for a binary outcome in plain PyMC: `ps.GLM()` for strata and outcome."""

import numpy as np
import pymc as pm
from scipy.special import logit

import pstrat as ps

data = ps.simulation.simulate("reminder", n=600, random_seed=1).data
covariates = ["frailty", "visits"]
y, w, z = (data[name].to_numpy() for name in "ywz")
x = data[covariates].to_numpy()
x = (x - x.mean(axis=0)) / x.std(axis=0)
prior_sd = 2.5 / np.sqrt(len(covariates))

with pm.Model() as model:
    # Log odds of being a complier and an always-taker, against a never-taker.
    log_odds = pm.Normal("a", 0, 2, shape=2)
    log_odds += x @ pm.Normal("b", 0, prior_sd, shape=(x.shape[1], 2))
    odds = pm.math.exp(log_odds)
    never = 1 / (1 + odds.sum(axis=1))
    complier, always = never * odds[:, 0], never * odds[:, 1]

    intercept = pm.Normal("c", logit(y.mean()), 2, shape=4)
    mean = pm.math.sigmoid(intercept + x @ pm.Normal("d", 0, prior_sd, shape=(x.shape[1], 4)))
    density = pm.math.where(y, mean.T, 1 - mean.T)
    never_y, control_y, treated_y, always_y = (density[k] for k in range(4))

    likelihood = (1 - w) * (never * never_y + (1 - z) * complier * control_y)
    likelihood += w * (always * always_y + z * complier * treated_y)
    pm.Potential("likelihood", pm.math.log(likelihood))
    pm.Deterministic("late_mixed", ps.late_draws(complier, mean[:, 2], mean[:, 1]))
    idata = pm.sample(chains=4, random_seed=1, progressbar=False)

late = idata.posterior["late_mixed"].values
print(f"LATE {late.mean():.3f} (sd {late.std():.3f})")
