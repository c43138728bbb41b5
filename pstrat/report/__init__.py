"""Formatting only: the tables, plots and HTML page of results that are already estimated."""
