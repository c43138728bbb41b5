"""Frequentist estimators for comparison with the posterior. This package never imports PyMC."""
