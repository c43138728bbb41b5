"""Checks of a fit: alerts, comparisons, replicated data and sensitivity analyses."""
