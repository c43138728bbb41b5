"""Validation of the input DataFrame, and its conversion to arrays by role."""
