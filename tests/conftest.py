import os
from pathlib import Path

import pandas as pd
import pytest

from boresight.data.readers.table import read_recording
from boresight.data.simulation.drone import simulate_drone
from tests.postgres import database, postgres, shared_database  # noqa: F401


def pytest_configure(config):
    # Otherwise a network that no longer compiles would pass its tests in eager mode.
    category = "boresight.models.runtime.fallback.EagerFallbackWarning"
    config.addinivalue_line("filterwarnings", f"error::{category}")


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """Set a workspace for the fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BORESIGHT_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("BORESIGHT_DATABASE_URL", raising=False)
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test gets an empty workspace, and never the developer's own."""
    monkeypatch.setenv("BORESIGHT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def real_data():
    if "BORESIGHT_REAL_DATA" not in os.environ:
        pytest.skip("BORESIGHT_REAL_DATA is unset")
    return Path(os.environ["BORESIGHT_REAL_DATA"])


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """Return a function that simulates flights and caches the table's path by arguments."""
    paths = {}

    def get_table(steps=1200, seed=0, faults=(), camera=False):
        key = (steps, seed, tuple(faults), camera)
        if key not in paths:
            paths[key] = simulate_drone(
                tmp_path_factory.mktemp("site"), steps, seed, faults, camera
            )
        return paths[key]

    return get_table


@pytest.fixture(scope="session")
def flights(simulated):
    return read_recording(simulated())


@pytest.fixture(scope="session")
def new_flights(simulated):
    return read_recording(simulated(seed=1))


@pytest.fixture(scope="session")
def gps_model(flights):
    """Shared by many tests, which must not change it."""
    import boresight

    return boresight.train(flights, family="geometric")


@pytest.fixture(scope="session")
def street(tmp_path_factory):
    from boresight.data.simulation.street import simulate_street

    return simulate_street(tmp_path_factory.mktemp("street"), 300, seed=4, size="small")


@pytest.fixture(scope="session")
def street_bundle(street):
    """Barely trained, and shared by many tests, which must not change it."""
    import boresight

    return boresight.train(boresight.load(street), family="enwar", epochs=2)


@pytest.fixture
def stored(gps_model):
    """The name of a copy of that model in this test's workspace."""
    from dataclasses import replace

    from boresight.models.store import ModelStore

    ModelStore().save(replace(gps_model, card=gps_model.card.model_copy()), "park")
    return "park"


@pytest.fixture
def edited(tmp_path):
    """Return a function that saves a transformed copy of a table, with cells read as text."""

    def save_table(table, transform, name="edited.csv"):
        transform(pd.read_csv(table, dtype=str)).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return save_table
