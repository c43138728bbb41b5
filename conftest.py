"""Fixtures for the examples in the docstrings, which pytest runs as doctests."""

import matplotlib
import pytest

import pstrat as ps

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def example_objects():
    """The objects that the examples of `Model` and `Fit` define, for their methods' examples."""
    data = ps.simulation.simulate("C", n=1000, random_seed=1).data
    roles = {"outcome": "y", "treatment": "w", "instrument": "z", "covariates": ["x"]}
    model = ps.Model(data, **roles)
    fit = model.fit(random_seed=1, progressbar=False)
    return {"ps": ps, "data": data, "roles": roles, "model": model, "fit": fit}


@pytest.fixture(autouse=True)
def prepare_doctest(request, monkeypatch):
    """Give each doctest the example objects and a temporary working directory."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace").update(
            request.getfixturevalue("example_objects")
        )
        monkeypatch.chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
