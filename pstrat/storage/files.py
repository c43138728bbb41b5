"""Saving a fit to a file, and loading a file of any format version."""

import os
from pathlib import Path

import xarray as xr

from pstrat.estimands.summary import FitSummary
from pstrat.model.arguments import ModelArguments
from pstrat.results.files import write_atomically
from pstrat.sampling.posterior import Posterior
from pstrat.storage.migrations import migrate_datatree
from pstrat.storage.schema import build_datatree
from pstrat.storage.serialization import deserialize_fit, serialize_fit
from pstrat.storage.study import encode_indicator_columns


def save_fit(
    path: str | os.PathLike[str],
    model_arguments: ModelArguments,
    posterior: Posterior,
    summary: FitSummary,
    idata: xr.DataTree,
) -> None:
    tree = build_datatree(serialize_fit(model_arguments, posterior, summary, idata))
    # With checksums, a corrupt file raises an error instead of giving other numbers.
    encoding = {
        node.path: {
            name: {"fletcher32": True} for name, variable in node.data_vars.items() if variable.size
        }
        for node in tree.subtree
    }
    write_atomically(path, tree.to_netcdf(engine="h5netcdf", encoding=encoding))


def load_fit(
    path: str | os.PathLike[str],
) -> tuple[ModelArguments, Posterior, FitSummary, xr.DataTree]:
    with Path(path).expanduser().open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf") as lazy_tree:
                tree = lazy_tree.load()
            stored = migrate_datatree(tree, encode_indicator_columns)
            model_arguments, posterior, summary = deserialize_fit(stored)
        except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"{path} cannot be loaded as a fit: {error}. If it is truncated or damaged, "
                "restore a copy or save the fit again."
            ) from error
    return model_arguments, posterior, summary, stored.idata
