"""princeBART's mixture for a binary outcome, on stock pymc-bart: six independent forests.

It is the baseline of benchmarks/speed.py. Run it on at least two cores: on one core, pymc-bart
starts each chain from the previous chain's trees.
"""

import pymc as pm
import pymc_bart as pmb

import pstrat as ps

data = ps.simulation.simulate("C", n=400, random_seed=1).data
y, w, z = (data[name].to_numpy() for name in "ywz")
x = data.drop(columns=["y", "w", "z"]).to_numpy()


def build_probit_forest(name):
    return pm.math.invprobit(pmb.BART(name, x, y, m=50))


if __name__ == "__main__":  # pymc-bart starts subprocesses
    with pm.Model() as model:
        complier = build_probit_forest("complier")
        always = (1 - complier) * build_probit_forest("always_taker")
        never = 1 - complier - always

        means = [build_probit_forest(name) for name in ("never", "control", "treated", "always")]
        never_y, control_y, treated_y, always_y = (y * m + (1 - y) * (1 - m) for m in means)

        likelihood = (1 - w) * (never * never_y + (1 - z) * complier * control_y)
        likelihood += w * (always * always_y + z * complier * treated_y)
        pm.Potential("likelihood", pm.math.log(likelihood))
        pm.Deterministic("late_mixed", ps.late_draws(complier, means[2], means[1]))
        options = dict(var_names=["late_mixed"], compute_convergence_checks=False)
        idata = pm.sample(
            300, tune=200, chains=4, cores=2, random_seed=1, progressbar=False, **options
        )

    late = idata.posterior["late_mixed"].values
    print(f"LATE {late.mean():.3f} (sd {late.std():.3f})")
