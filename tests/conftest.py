import json
from pathlib import Path

import pandas as pd
import pytest

PUBLIC_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def read_public_data():
    """A function that reads a public data set by its file name, without the extension."""
    if not PUBLIC_DATA_DIRECTORY.is_dir():
        pytest.skip("the public test data (../shared/data) are absent")
    return lambda name: pd.read_csv(PUBLIC_DATA_DIRECTORY / f"{name}.csv")


@pytest.fixture(scope="session")
def load_reference():
    """A function that loads an entry of references.json by name, as (entry, data, roles)."""
    if not PUBLIC_DATA_DIRECTORY.is_dir():
        pytest.skip("the public test data (../shared/data) are absent")
    references = json.loads((PUBLIC_DATA_DIRECTORY / "references.json").read_text())
    entries = {entry["name"]: entry for entry in references}

    def load_entry(name):
        entry = entries[name]
        data = pd.read_csv(PUBLIC_DATA_DIRECTORY / entry["file"])
        if entry["query"]:
            data = data.query(entry["query"])
        keys = ("outcome", "treatment", "instrument", "covariates")
        return entry, data, {key: entry[key] for key in keys}

    return load_entry
