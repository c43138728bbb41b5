"""Conversion between pandas columns and netCDF variables."""

import json
import re
from collections.abc import Iterable
from datetime import UTC, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
import xarray as xr


def serialize_table(table: pd.DataFrame) -> xr.Dataset:
    return _serialize_columns(table[name] for name in table)


def deserialize_table(dataset: xr.Dataset, attribute: str) -> pd.DataFrame:
    """Read a table whose variables hold their JSON metadata in the netCDF `attribute`."""
    return pd.concat(_deserialize_columns(dataset, attribute), axis=1)


def serialize_index(index: pd.Index) -> xr.Dataset:
    # An integer name would make `get_level_values(level)` ambiguous.
    unnamed = index.set_names([None] * index.nlevels)
    return _serialize_columns(
        unnamed.get_level_values(level).rename(name) for level, name in enumerate(index.names)
    )


def deserialize_index(dataset: xr.Dataset, attribute: str) -> pd.Index:
    """Read an index whose variables hold their JSON metadata in the netCDF `attribute`."""
    index = pd.MultiIndex.from_arrays(_deserialize_columns(dataset, attribute))
    return index if index.nlevels > 1 else index.get_level_values(0)


def _serialize_columns(columns: Iterable[pd.Series | pd.Index]) -> xr.Dataset:
    """Name the variables by column index, since netCDF restricts names. Store text as codes."""
    variables = {}
    for column_index, column in enumerate(map(pd.Series, columns)):
        metadata: dict[str, Any] = {"name": _to_json_scalar(column.name)}
        if isinstance(column.dtype, pd.DatetimeTZDtype):
            metadata |= _serialize_timezone(column.dt.tz)
            column = column.dt.tz_convert(None)
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufmM":
            metadata["dtype"], values = str(column.dtype), column.to_numpy()
            values = values.view("i8") if column.dtype.kind in "mM" else values
        elif (
            isinstance(column.dtype, pd.CategoricalDtype)
            and column.cat.categories.dtype.kind == "O"
        ):
            values = column.cat.codes.to_numpy()
            metadata["ordered"] = bool(column.cat.ordered)
            metadata["labels"] = [_to_json_scalar(label) for label in column.cat.categories]
        else:
            values, labels = pd.factorize(column)
            metadata["labels"] = [_to_json_scalar(label) for label in labels.tolist()]
        variables[f"column_{column_index}"] = ("row", values, {"metadata": json.dumps(metadata)})
    return xr.Dataset(variables)


def _deserialize_columns(dataset: xr.Dataset, attribute: str) -> list[pd.Series]:
    columns = []
    for column_index in range(len(dataset)):
        variable = dataset[f"column_{column_index}"]
        values, metadata = variable.values, json.loads(variable.attrs[attribute])
        if "labels" in metadata:
            values = np.array([*metadata["labels"], None], object)[values]
        column = pd.Series(values.astype(metadata.get("dtype", object)), name=metadata["name"])
        if "zone" in metadata:
            column = column.dt.tz_localize("UTC").dt.tz_convert(_deserialize_timezone(metadata))
        if "ordered" in metadata:
            categories = list(dict.fromkeys(metadata["labels"]))
            column = column.astype(pd.CategoricalDtype(categories, metadata["ordered"]))
        columns.append(column.infer_objects())
    return columns


def _to_json_scalar(label: Any) -> Any:
    return label if isinstance(label, int | float | None) else str(label)


def _serialize_timezone(zone: tzinfo) -> dict[str, Any]:
    offset = zone.utcoffset(None)
    if offset is None or isinstance(zone, ZoneInfo):
        return {"zone": str(zone)}
    return {"zone": zone.tzname(None) or "", "offset": offset.total_seconds()}


def _deserialize_timezone(metadata: dict[str, Any]) -> tzinfo:
    """Return UTC for an unknown zone name, which preserves every instant."""
    name = metadata["zone"]
    if "offset" in metadata:
        return timezone(timedelta(seconds=metadata["offset"]), name)
    if match := re.fullmatch(r"UTC([-+])(\d\d):(\d\d)", name):
        return timezone(int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3])))
    try:
        return ZoneInfo(re.sub(r"^tzfile\('(.*zoneinfo[\\/]+)?|'\)$", "", name))
    except ZoneInfoNotFoundError, ValueError, OSError:
        return UTC
