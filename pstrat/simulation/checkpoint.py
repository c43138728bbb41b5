"""Checkpoint files in JSON Lines format: a header, then one record for each finished fit."""

import json
import os
from pathlib import Path

from pstrat.simulation.repetition import FitRecord

_FORMAT = "pstrat simulation 1"


def load_checkpoint(
    path: Path, random_seed: int, *, use_stored_seed: bool
) -> tuple[int, list[FitRecord]]:
    """Return the seed and the records stored at `path`, creating the file if it is absent or empty.

    A new file stores `random_seed`. An existing file must store the same seed, unless
    `use_stored_seed` is true.
    """
    content = path.read_bytes() if path.exists() else b""
    complete_lines = content[: content.rfind(b"\n") + 1]
    header_prefix = json.dumps({"format": _FORMAT})[:-1].encode()
    if not (content.startswith(header_prefix) or header_prefix.startswith(content)):
        raise ValueError(
            f"checkpoint={str(path)!r} exists and is not a checkpoint of a simulation study. "
            "Pass another path."
        )
    entries = [
        _parse_line(path, line_number, line)
        for line_number, line in enumerate(complete_lines.splitlines(), 1)
    ]
    if entries and not use_stored_seed and entries[0]["random_seed"] != random_seed:
        raise ValueError(
            f"checkpoint={str(path)!r} was written with random_seed={entries[0]['random_seed']}, "
            f"not {random_seed}. Pass that seed, or another checkpoint path."
        )
    if len(complete_lines) < len(content):
        os.truncate(path, len(complete_lines))  # Discard a partial write, so its fit is repeated.
    if not entries:
        entries = [{"format": _FORMAT, "random_seed": random_seed}]
        append_records(path, entries)
    header, *records = entries
    return header["random_seed"], records


def append_records(path: Path, records: list[FitRecord]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))


def _parse_line(path: Path, line_number: int, line: bytes) -> FitRecord:
    try:
        return json.loads(line)
    except ValueError as error:
        raise ValueError(
            f"Line {line_number} of checkpoint={str(path)!r} is not valid JSON. "
            "Delete that line, and its fit will run again."
        ) from error
