"""Memory checks that raise before an allocation that would exceed the available memory."""

import psutil

from pstrat.data.arguments import require_count
from pstrat.model.specification import ModelSpecification


def require_bytes(required_bytes: float, operation: str, remedy: str) -> None:
    """Raise MemoryError, naming `operation` and `remedy`, unless `required_bytes` are available."""
    available_bytes = psutil.virtual_memory().available
    if required_bytes > available_bytes:
        raise MemoryError(
            f"{operation} needs about {required_bytes / 1e9:,.1f} GB, and "
            f"{available_bytes / 1e9:,.1f} GB are free. {remedy}"
        )


def require_replicate_memory(draws: int, row_count: int) -> None:
    """Check that `draws` replicated data sets of `row_count` rows fit in memory."""
    require_count("draws", draws, 1)
    require_bytes(9 * draws * row_count, "Replicating the data", "Lower draws.")


def require_sampling_memory(specification: ModelSpecification, draws: int, chains: int) -> None:
    """Check that a fit fits in memory. The error names the argument behind its largest part."""
    layout, row_count = specification.layout, specification.study.n_obs
    tree_count = sum(term.forest.n_trees for term in layout.terms if term.forest)
    coefficient_count = len(layout.coefficients)
    level_count = sum(effects.n_levels for _, effects in layout.level_effects)
    tabulated_count = len(layout.pymc_bart_term_indices) * len(specification.inputs.pattern_counts)
    bytes_per_draw = (
        50 * tree_count + 40 * coefficient_count + 12 * level_count + 20 * tabulated_count + 1000
    )
    bytes_per_row = tree_count + 12 * len(layout.terms) + 50
    design_bytes = 10 * row_count * len(specification.features)
    precision_bytes = 48 * chains * coefficient_count * (coefficient_count + level_count)
    bytes_by_remedy = {
        "Lower draws; thin runs as long and keeps fewer.": chains * draws * bytes_per_draw,
        "Lower chains, or n_trees.": chains * row_count * bytes_per_row,
        "Use fewer covariates or levels.": design_bytes + precision_bytes,
    }
    remedy = max(bytes_by_remedy, key=bytes_by_remedy.__getitem__)
    require_bytes(sum(bytes_by_remedy.values()), "This fit", remedy)
