"""The cost of editing a forest model in PyMC: `python benchmarks/edits.py [design ...]`.

Each fit has 4 chains of 1,000 draws on one core. Its CPU time covers all of `Model.fit`, including
the compilation of PyTensor's graphs and of the tilted likelihood. It excludes imports, building
`pymc_model`, and numba's compilation of the kernels, which is cached once for each installation.
"""

import sys
import time

import arviz as az
import numpy as np
import pymc as pm

import pstrat as ps

ROW_COUNTS = {"tutoring": 1000, "C": 2000}
#: The earlier trial's distance from the unedited estimate and its standard error, both in unedited
#: standard errors, and whether its own effect is an added parameter.
EDITS = {
    "earlier trial": (1.0, 1.0, False),
    "conflicting trial": (4.0, 0.5, False),
    "trial with a parameter": (1.0, 1.0, True),
}
FIT_OPTIONS = {"cores": 1, "random_seed": 1, "progressbar": False}


def measure_fit(model):
    """Return the fit, and its CPU milliseconds per effective draw of `late_mixed`."""
    start = time.process_time()
    fit = model.fit(1000, **FIT_OPTIONS)
    seconds = time.process_time() - start
    return fit, 1000 * seconds / float(az.ess(fit.idata.posterior["late_mixed"].values))


def add_earlier_trial(model, result, standard_error, has_parameter):
    with model.pymc_model as graph:
        effect = graph["late_mixed"]
        if has_parameter:
            effect = pm.Normal("earlier_effect", effect, 0.6 * standard_error)
            standard_error *= 0.8
        pm.Normal("earlier_trial", effect, standard_error, observed=result)


def run_design(design):
    sample = ps.simulation.simulate(design, ROW_COUNTS[design], random_seed=1)
    ps.Model(sample.data, **sample.roles).fit(5, 5, 1, **FIT_OPTIONS)
    unedited_fit, unedited_cost = measure_fit(ps.Model(sample.data, **sample.roles))
    estimate, error = unedited_fit.late.estimate, unedited_fit.late.std_error
    print(f"{design}: unedited {unedited_cost:.2f} ms per effective draw")
    for name, (distance, error_ratio, has_parameter) in EDITS.items():
        model = ps.Model(sample.data, **sample.roles)
        add_earlier_trial(model, estimate + distance * error, error_ratio * error, has_parameter)
        fit, cost = measure_fit(model)
        conjugate_estimate = estimate + distance * error / (1 + error_ratio**2)
        conjugate_error = error * error_ratio / np.hypot(1, error_ratio)
        print(
            f"  {name}: {cost / unedited_cost:.1f} times the cost; against the conjugate answer, "
            f"{(fit.late.estimate - conjugate_estimate) / conjugate_error:+.2f} standard errors "
            f"and {fit.late.std_error / conjugate_error:.2f} times the standard error",
            flush=True,
        )


if __name__ == "__main__":
    for design in sys.argv[1:] or ROW_COUNTS:
        run_design(design)
