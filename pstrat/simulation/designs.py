"""The registry of built-in designs.

A design is a function `design(n, rng) -> Sample`. It may also take `overlap`, the minimum
probability of either value of the instrument.
"""

from inspect import signature

import numpy as np

from pstrat.simulation import deaths, realistic, vignette
from pstrat.simulation.sample import Sample, SimulationDesign

#: The designs on which priors may be tuned.
TUNING = ("reminder", "screening", "training", "savings", "tutoring")
#: The designs that are reserved for evaluation.
HELD_OUT = ("surgery", "vaccine", "insurance", "credit", "therapy")
#: The designs with truncation by death. Principal ignorability holds in all but the last.
DEATHS = ("intensive_care", "heart_failure", "sepsis", "stroke", "frail_survivors")

DESIGNS: dict[str, SimulationDesign] = {
    "A": vignette.simulate_design_a,
    "B": vignette.simulate_design_b,
    "C": vignette.simulate_design_c,
    "D": vignette.simulate_design_d,
    "reminder": realistic.simulate_reminder,
    "screening": realistic.simulate_screening,
    "training": realistic.simulate_training,
    "savings": realistic.simulate_savings,
    "tutoring": realistic.simulate_tutoring,
    "surgery": realistic.simulate_surgery,
    "vaccine": realistic.simulate_vaccine,
    "insurance": realistic.simulate_insurance,
    "credit": realistic.simulate_credit,
    "therapy": realistic.simulate_therapy,
    "hard": realistic.simulate_hard,
    "intensive_care": deaths.simulate_intensive_care,
    "heart_failure": deaths.simulate_heart_failure,
    "sepsis": deaths.simulate_sepsis,
    "stroke": deaths.simulate_stroke,
    "frail_survivors": deaths.simulate_frail_survivors,
}


def get_default_sample_size(design: SimulationDesign) -> int:
    """Return the `default_n` of `design`, or 400 if it has none."""
    return getattr(design, "default_n", 400)


def has_overlap_parameter(design: SimulationDesign) -> bool:
    """Return whether `design` accepts an `overlap` argument."""
    return "overlap" in signature(design).parameters


def simulate(
    design: str | SimulationDesign,
    n: int | None = None,
    *,
    overlap: float | None = None,
    random_seed: int | np.random.SeedSequence | np.random.Generator | None = None,
) -> Sample:
    """Draw one data set from a design.

    Parameters
    ----------
    design : str or callable
        A key of `ps.simulation.DESIGNS`, or a function `design(n, rng)` that returns a `Sample`.
    n : int or None, default None
        The number of rows. None uses the design's default, which is 400 for a custom design.
    overlap : float or None, default None
        The minimum probability of either value of the instrument, in (0, 0.5]. None uses the
        design's default.
    random_seed : int, SeedSequence, Generator or None, default None
        The source of randomness, as `numpy.random.default_rng` accepts it.

    Returns
    -------
    Sample
        The observed `data`, their `roles`, the true `late` and the latent values in `truth`.

    Raises
    ------
    ValueError
        If `design` is an unknown name, if `overlap` is out of range, or if the design has no
        `overlap` parameter and one is given.
    TypeError
        If the design does not return a `Sample`.

    Examples
    --------
    >>> import pstrat as ps
    >>> sample = ps.simulation.simulate("C", n=200, random_seed=1)
    >>> sample
    Sample of 200 rows with true LATE -0.1623
    >>> list(sample.data)
    ['y', 'w', 'z', 'x']
    """
    if isinstance(design, str) and design not in DESIGNS:
        raise ValueError(f"There is no design {design!r}. Choose from {', '.join(DESIGNS)}.")
    design_function = DESIGNS[design] if isinstance(design, str) else design
    if overlap is not None and not has_overlap_parameter(design_function):
        raise ValueError(
            f"design={design!r} has no overlap parameter; got overlap={overlap!r}. Omit overlap."
        )
    options = {} if overlap is None else {"overlap": overlap}
    n = get_default_sample_size(design_function) if n is None else n
    sample = design_function(n, np.random.default_rng(random_seed), **options)
    if not isinstance(sample, Sample):
        raise TypeError(
            "design must return ps.simulation.Sample(data, roles, late); got "
            f"{type(sample).__name__}."
        )
    return sample
