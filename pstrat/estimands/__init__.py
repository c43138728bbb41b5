"""Estimands: each is a function of moments, which the inference engine estimates."""
