"""The command line of the mutation tests. The exit code is 1 if any mutant survives."""

import argparse
import sys

from .inference_mutants import INFERENCE_MUTANTS
from .runner import count_survivors
from .sampler_mutants import SAMPLER_MUTANTS

SUITES = {"inference": INFERENCE_MUTANTS, "sampler": SAMPLER_MUTANTS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m mutation")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*", help="the mutants to run; by default all")
    arguments = parser.parse_args()
    mutants = {mutant.name: mutant for mutant in SUITES[arguments.suite]}
    if unknown_names := set(arguments.names) - set(mutants):
        parser.error(f"unknown mutants {sorted(unknown_names)}; choose from {', '.join(mutants)}")
    selected_mutants = [mutants[name] for name in arguments.names or mutants]
    survivor_count = count_survivors(selected_mutants)
    killed_count = len(selected_mutants) - survivor_count
    sys.stdout.write(f"{killed_count} of {len(selected_mutants)} mutants were killed.\n")
    sys.exit(survivor_count > 0)
