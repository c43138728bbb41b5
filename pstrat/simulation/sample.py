"""A simulated data set, and the observation step that the instrument designs share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, logit

STRATUM_NAMES = ("never_taker", "complier", "always_taker")


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """One simulated data set with its true effect. A design returns one.

    Parameters
    ----------
    data : DataFrame of shape (n_rows, n_columns)
        The observed data. Built-in designs have the outcome `y`, the treatment `w`, the
        instrument `z` and covariates. Those with deaths have `y`, the intermediate event
        `survived`, the treatment `z` and covariates.
    roles : dict
        The keyword arguments that name an estimator's columns, such as `outcome="y"`.
    late : float
        The population LATE. With deaths, it is the average effect in the "always" stratum.
    truth : DataFrame or None, default None
        The latent values of each row: `stratum`, the potential outcomes `y0` and `y1`, and
        `propensity`, the propensity score of `z`. Designs with deaths omit `y0` and `y1`.

    Examples
    --------
    >>> import pandas as pd
    >>> import pstrat as ps
    >>> data = pd.DataFrame({"y": [0.3, 2.1], "w": [0, 1], "z": [0, 1]})
    >>> roles = {"outcome": "y", "treatment": "w", "instrument": "z"}
    >>> ps.simulation.Sample(data, roles, late=2.0)
    Sample of 2 rows with true LATE 2
    """

    data: pd.DataFrame
    roles: dict[str, Any]
    late: float
    truth: pd.DataFrame | None = None

    def __repr__(self) -> str:
        return f"Sample of {len(self.data):,} rows with true LATE {self.late:.4g}"


type SimulationDesign = Callable[..., Sample]


def compute_propensity_score(index: NDArray[np.float64], overlap: float) -> NDArray[np.float64]:
    """Map `index` in [-1, 1] to P(Z = 1) in [overlap, 1 - overlap], linearly on the logit scale."""
    if not 0 < overlap <= 0.5:
        raise ValueError(f"overlap must be above 0 and at most 0.5; got {overlap!r}.")
    return expit(-index * logit(overlap))


def draw_observed_sample(
    covariates: pd.DataFrame,
    propensity_score: NDArray[np.float64],
    potential_treatments: tuple[NDArray[np.bool_], NDArray[np.bool_]],
    potential_outcomes: tuple[NDArray[Any], NDArray[Any]],
    late: float,
    rng: np.random.Generator,
) -> Sample:
    """Draw the instrument Z, and observe W = W(Z) and Y = Y(W).

    `potential_treatments` is (W(0), W(1)) and `potential_outcomes` is (Y(0), Y(1)). Every array
    has shape (n_rows,).

    Returns
    -------
    Sample
        The observed data, their roles and the true values.
    """
    z = rng.random(len(covariates)) < propensity_score
    w = np.where(z, potential_treatments[1], potential_treatments[0])
    y0, y1 = (y.astype(int) if y.dtype == bool else y for y in potential_outcomes)
    observed = pd.DataFrame({"y": np.where(w, y1, y0), "w": w.astype(int), "z": z.astype(int)})
    stratum = pd.Categorical.from_codes(np.sum(potential_treatments, axis=0), STRATUM_NAMES)
    return Sample(
        data=pd.concat([observed, covariates], axis=1),
        roles={"outcome": "y", "treatment": "w", "instrument": "z", "covariates": list(covariates)},
        late=late,
        truth=pd.DataFrame(
            {"stratum": stratum, "y0": y0, "y1": y1, "propensity": propensity_score}
        ),
    )
