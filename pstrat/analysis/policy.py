"""`Policy`: a learned rule for making offers, and its file."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pstrat.data.frames import convert_to_frame
from pstrat.estimands.offer import build_offer_effect
from pstrat.estimands.policy import FittedRule, OfferGain, OfferRule, PolicyOptions, predict_offers
from pstrat.estimands.summary import FitSummary
from pstrat.estimands.tree_rules import SplitCondition
from pstrat.inference.context import InferenceContext
from pstrat.model.arguments import ModelArguments
from pstrat.report import policy as policy_report
from pstrat.results.draws import build_estimate
from pstrat.results.estimate import Estimate
from pstrat.results.table import Table
from pstrat.sampling.posterior import Posterior
from pstrat.storage import files

#: The group that a policy adds to the file of its fit, and the version of that group's schema.
_POLICY_GROUP, _POLICY_VERSION = "policy", 1


class FitContents(NamedTuple):
    """What `Fit.save` writes."""

    model_arguments: ModelArguments
    posterior: Posterior
    summary: FitSummary
    idata: xr.DataTree


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A rule for whom to make an offer to, as `Fit.learn_policy` and `ps.load_policy` return it.

    Attributes
    ----------
    value : Estimate
        The net gain per person of the whole population, against offering to nobody. Each row is
        scored under a rule that was learned without it.

    Examples
    --------
    >>> policy = fit.learn_policy(cost=0.02, depth=1)
    >>> policy.value.method
    'cross-fitted'
    """

    value: Estimate
    _gain: OfferGain
    _rule: OfferRule
    _fit_contents: FitContents

    @cached_property
    def _fitted_rule(self) -> FittedRule:
        context = self._gain.effect.context
        gains = self._gain.predict_gains(context, context.marginal_rows)
        return FittedRule.from_pattern_gains(self._rule, context.inputs, gains)

    @property
    def offer_share(self) -> float:
        """The share of the fitted population that gets an offer.

        Examples
        --------
        >>> fit.learn_policy(budget=0.1).offer_share <= 0.1
        True
        """
        weights = self._gain.effect.context.study.weights
        return float(np.average(self._fitted_rule.offers, weights=weights))

    @property
    def rules(self) -> Table | None:
        """The leaves of a policy that has a `depth`, or else None.

        For each leaf's rule, the columns are `offer`, its `share` of the population, and the
        model's `predicted_gain` from an offer, net of the costs.

        Examples
        --------
        >>> fit.learn_policy(depth=1).rules.columns.tolist()
        ['offer', 'share', 'predicted_gain']
        """
        if not self._rule.leaves:
            return None
        return policy_report.format_policy_rules(self._gain, self._fitted_rule)

    def predict(self, data: Any) -> pd.Series:
        """Decide whether each row gets an offer.

        Parameters
        ----------
        data : DataFrame
            The model's covariates, for any rows.

        Returns
        -------
        Series of bool
            With the index of `data`. A `budget` was turned into a fixed rule on the fitted rows,
            so the share of offers among other rows may differ from it.

        Raises
        ------
        ValueError
            If a covariate is absent or has an unseen category.

        Examples
        --------
        >>> fit.learn_policy().predict(data.head(3)).dtype
        dtype('bool')
        """
        frame = convert_to_frame(data)
        rows = self._gain.effect.context.inputs.encode_rows(frame)
        offers = predict_offers(self._gain, self._rule, rows) if len(frame) else np.empty(0)
        return pd.Series(offers, frame.index, bool, "offer")

    def plot(self, ax: Any = None) -> Any:
        """Plot the distribution of the predicted net gain, with and without an offer.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The Axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> fit.learn_policy().plot().get_ylabel()
        'share of the population'
        """
        return policy_report.plot_policy_gains(self._gain, self._fitted_rule, ax)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one netCDF file, for `ps.load_policy`. It holds the fit, and so its data.

        Parameters
        ----------
        path : str or path-like
            The file to write. It is replaced atomically.

        Raises
        ------
        OSError
            If the file cannot be written. Any earlier file is left as it was.

        Examples
        --------
        >>> policy = fit.learn_policy()
        >>> policy.save("policy.nc")
        >>> ps.load_policy("policy.nc").predict(data).equals(policy.predict(data))
        True
        """
        document = {
            "version": _POLICY_VERSION,
            "options": asdict(self._gain.options),
            "threshold": self._rule.threshold,
            "leaves": self._rule.leaves,
            "leaf_offers": self._rule.leaf_offers,
            "value": {k: getattr(self.value, k) for k in ("n_obs", "estimand", "method", "notes")},
        }
        encoded = json.dumps(document, default=lambda number: number.item()).encode()
        idata = self._fit_contents.idata.copy()
        idata[_POLICY_GROUP] = xr.Dataset(
            {
                "metadata": ("policy_byte", np.frombuffer(encoded, np.uint8)),
                "value_draws": ("policy_draw", self.value.draws),
            }
        )
        files.save_fit(path, *self._fit_contents._replace(idata=idata))

    def __repr__(self) -> str:
        heading = policy_report.describe_policy(self._gain.options, self.offer_share)
        rules = [] if self.rules is None else [repr(self.rules)]
        return "\n".join([heading, repr(self.value), *rules])


def load_policy(path: str | PathLike[str]) -> Policy:
    """Read a policy that `Policy.save` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or os.PathLike
        The saved file.

    Returns
    -------
    Policy

    Raises
    ------
    ValueError
        If the file is not a saved policy, or has a newer format version.

    Examples
    --------
    >>> fit.learn_policy(depth=1).save("policy.nc")
    >>> ps.load_policy("policy.nc").value.method
    'cross-fitted'
    """
    contents = FitContents(*files.load_fit(path))
    if _POLICY_GROUP not in contents.idata.children:
        raise ValueError(f"{path} holds a fit and no policy. Read it with ps.load.")
    group, context = (
        contents.idata.children[_POLICY_GROUP].dataset,
        InferenceContext(contents.posterior),
    )
    try:
        document = json.loads(group["metadata"].values.tobytes())
        if document["version"] != _POLICY_VERSION:
            raise ValueError(f"its version is {document['version']!r}, not {_POLICY_VERSION}")
        effect = build_offer_effect(context, "A policy")
        gain = OfferGain(effect, PolicyOptions(**document["options"]))
        rule = _deserialize_rule(document, len(context.inputs.names))
        fields = document["value"] | {"notes": tuple(document["value"]["notes"])}
        value = build_estimate(group["value_draws"].values, **fields)
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"{path} cannot be loaded as a policy: {error}. Upgrade pstrat, or save it again."
        ) from error
    return Policy(value, gain, rule, contents)


def _deserialize_rule(document: dict[str, Any], column_count: int) -> OfferRule:
    leaves = tuple(
        tuple(SplitCondition(int(index), float(cut), bool(side)) for index, cut, side in leaf)
        for leaf in document["leaves"]
    )
    leaf_offers = tuple(map(bool, document["leaf_offers"]))
    has_valid_columns = all(0 <= c.column_index < column_count for leaf in leaves for c in leaf)
    if not has_valid_columns or len(leaves) != len(leaf_offers):
        raise ValueError("its leaves do not match the model's covariates")
    return OfferRule(float(document["threshold"]), leaves, leaf_offers)
