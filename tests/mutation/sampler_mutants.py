"""Mutants of the sampler. Each mutant of a kernel costs a compilation."""

from .mutant import Mutant

JOINT_FILE = "tests/sampler/test_joint_distribution.py"
PRIOR_TEST = [f"{JOINT_FILE}::test_sampler_recovers_prior_without_data"]
JOINT_TEST = [f"{JOINT_FILE}::test_sweep_preserves_joint_distribution[bernoulli]"]
SURROGATE_TEST = [f"{JOINT_FILE}::test_surrogate_and_exact_sweeps_preserve_joint_distribution[0]"]
QUADRATURE_TEST = [
    "tests/sampler/test_known_answers.py::test_split_probability_of_one_tree_matches_quadrature"
]
SCRIPT_TEST = ["tests/sampler/test_scripts.py::test_glm_posterior_matches_pymc_script[glm_mixture]"]

SAMPLER_MUTANTS = [
    Mutant(
        "grow_proposal_ratio",
        "kernels/trees.py",
        "/ (2 * (n_choices + n_added))",
        "/ (n_choices + n_added)",
        [PRIOR_TEST, JOINT_TEST],
    ),
    Mutant(
        "leaf_density_determinant",
        "kernels/leaves.py",
        "(exponent - math.log(determinant)) / 2",
        "exponent / 2",
        [QUADRATURE_TEST],
    ),
    Mutant(
        "hmc_kinetic_energy",
        "kernels/hamiltonian.py",
        "log_density - _sum_products(momentum, momentum) / 2",
        "log_density - _sum_products(momentum, momentum) / 4",
        [PRIOR_TEST, JOINT_TEST],
    ),
    Mutant(
        "joint_slope_prior",
        "kernels/hamiltonian.py",
        "(slope.value + slope.step / 2)",
        "(slope.step / 2)",
        [PRIOR_TEST],
    ),
    Mutant(
        "tree_precision_degrees_of_freedom",
        "kernels/trees.py",
        "draw_chi_square(forest.leaf_df + n_leaves, rng)",
        "draw_chi_square(forest.leaf_df + 1.0, rng)",
        [PRIOR_TEST],
    ),
    Mutant(
        "ridge_function_proposal_ratio",
        "kernels/ridge_functions.py",
        "log_ratio + basis_log_ratio",
        "log_ratio",
        [PRIOR_TEST],
    ),
    Mutant(
        "surrogate_sweep_acceptance",
        "kernels/surrogate.py",
        "accept_or_reject_proposal(context, log_ratio, rng)",
        "accept_or_reject_proposal(context, 1e30, rng)",
        [SURROGATE_TEST],
    ),
    Mutant(
        "ridge_amplitude_scale_prior",
        "kernels/forests.py",
        "ScalePriorFactor(SLOPE_DF - n_active,",
        "ScalePriorFactor(SLOPE_DF,",
        [PRIOR_TEST],
    ),
    Mutant(
        "stratum_outcome_density",
        "model/likelihood.py",
        "xp.exp(d - log_factor) for w, d",
        "xp.exp(log_densities[0] - log_factor) for w, d",
        [SCRIPT_TEST],
    ),
]
