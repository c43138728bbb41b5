"""The content of a saved fit as plain data, and its netCDF groups."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pstrat.storage import tables

FORMAT_VERSION = 6
VERSION_ATTRIBUTE = "pstrat_format_version"

type JsonObject = dict[str, Any]
type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredFit:
    """The content of a file of the current format. It holds no pstrat object.

    Attributes
    ----------
    metadata : dict
        The JSON document.
    arrays : dict of str to ndarray
        The other variables of the group `pstrat`.
    table : DataFrame
        The used columns, after validation and recoding, with a default index.
    index : Index
        The user's row labels.
    idata : DataTree
        The ArviZ groups.
    """

    metadata: JsonObject
    arrays: Arrays
    table: pd.DataFrame
    index: pd.Index
    idata: xr.DataTree


def build_datatree(stored: StoredFit) -> xr.DataTree:
    document = json.dumps(stored.metadata, default=_to_json_scalar).encode()
    arrays = {"metadata": np.frombuffer(document, np.uint8), **stored.arrays}
    tree = stored.idata.copy()
    tree.attrs = {**stored.idata.attrs, VERSION_ATTRIBUTE: FORMAT_VERSION}
    # Arrays share the dimensions of equal size, since each dimension takes time to write and read.
    tree["pstrat"] = xr.Dataset(
        {
            name: ([f"axis_{k}_size_{size}" for k, size in enumerate(values.shape)], values)
            for name, values in arrays.items()
        }
    )
    tree["pstrat/table"] = tables.serialize_table(stored.table)
    tree["pstrat/index"] = tables.serialize_index(stored.index)
    return tree


def parse_datatree(tree: xr.DataTree, metadata_name: str = "metadata") -> StoredFit:
    """Split a file into its parts, without interpreting them.

    `metadata_name` names the variable that holds the JSON document, and the attribute that holds
    each column's metadata.
    """
    arrays = {str(name): variable.values for name, variable in tree["pstrat"].data_vars.items()}
    idata = tree.drop_nodes("pstrat")
    del idata.attrs[VERSION_ATTRIBUTE]
    for node in idata.subtree:
        for variable in node.variables.values():
            variable.encoding = {}
    return StoredFit(
        metadata=json.loads(arrays.pop(metadata_name).tobytes()),
        arrays=arrays,
        table=tables.deserialize_table(tree["pstrat/table"].to_dataset(), metadata_name),
        index=tables.deserialize_index(tree["pstrat/index"].to_dataset(), metadata_name),
        idata=idata,
    )


def _to_json_scalar(value: Any) -> Any:
    """Convert a NumPy scalar, or a label of another type, such as a date in `Stratum.uptake`."""
    return value.item() if isinstance(value, np.number | np.bool_) else str(value)
