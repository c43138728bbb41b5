"""The response families, and the selection of one for an outcome."""

from dataclasses import replace

import numpy as np

from pstrat.model.families.base import Family
from pstrat.model.families.bernoulli import Bernoulli
from pstrat.model.families.gamma import Gamma
from pstrat.model.families.gaussian import Gaussian
from pstrat.model.families.inverse_gaussian import InverseGaussian
from pstrat.model.families.lognormal import LogNormal
from pstrat.model.families.mean import Mean
from pstrat.model.families.negative_binomial import NegativeBinomial
from pstrat.model.families.poisson import Poisson
from pstrat.model.families.weibull import Weibull

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        Bernoulli,
        Mean,
        Gaussian,
        LogNormal,
        Gamma,
        InverseGaussian,
        Poisson,
        NegativeBinomial,
        Weibull,
    )
}
#: The names of the families that have a likelihood for censored times.
SURVIVAL_FAMILIES = [
    name
    for name, f in FAMILIES.items()
    if f.compute_log_survival is not Family.compute_log_survival
]
LOG_ODDS = Bernoulli("logit")


def select_family(
    name: str | None, link: str | None, values: np.ndarray, column: str, horizon: float | None
) -> Family:
    """Validate the family `name` against `values`, and fit its units. None selects a default."""
    y = np.sort(values[~np.isnan(values)])
    if name is None:
        name = "bernoulli" if horizon is None and np.isin(y, (0, 1)).all() else "mean"
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(f"There is no family {name!r}. Choose from {', '.join(FAMILIES)}.")
    family = FAMILIES[name]
    if horizon is not None and name not in ("mean", *SURVIVAL_FAMILIES):
        raise ValueError(
            f"family={name!r} cannot take censored times. Leave family out, to assume no shape, "
            f"or choose from {SURVIVAL_FAMILIES}."
        )
    if link is not None and link not in family.links:
        raise ValueError(f"family={name!r} has the links {list(family.links)}; got {link!r}.")
    is_invalid, expected = {
        "binary": ((y != 0) & (y != 1), "0 or 1"),
        "real": (~np.isfinite(y), "finite numbers"),
        "positive": (y <= 0, "positive numbers"),
        "count": ((y < 0) | (y % 1 != 0) | (y > 1e6), "whole numbers from 0 to a million"),
    }[family.support]
    if is_invalid.any():
        raise ValueError(
            f"family={name!r} needs {expected}, but the outcome {column!r} has "
            f"{y[is_invalid][0]:g} ({is_invalid.sum():,} such rows). Leave family out: "
            "the default suits any outcome."
        )
    return replace(family.from_values(y, link or family.links[0]), horizon=horizon)
