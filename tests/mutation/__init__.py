"""Mutation tests: `cd tests && python -m mutation {inference,sampler} [NAME ...]`.

A mutant is a copy of the package with one incorrect expression, on which some test must fail. A run
takes several minutes, so the test suite checks only that each mutant still applies.
"""
