"""The PyMC backend: the model as a `pm.Model`, and pstrat's sampler as a PyMC step method."""
