import shutil

import pytest

from tests.app.server.server_process import TOKEN, start_server
from tests.app.stub_llm_server import start_mock_llm


@pytest.fixture(scope="package")
def llm():
    with start_mock_llm() as running:
        yield running


@pytest.fixture(scope="package")
def server(tmp_path_factory, simulated, llm):
    """One server for the package, with flights.csv inside its data root and secret.csv outside."""
    base = tmp_path_factory.mktemp("served")
    (base / "root").mkdir()
    for name in ("root/flights.csv", "secret.csv"):
        shutil.copy(simulated(600), base / name)
    settings = {"api_token": TOKEN, "llm_url": llm.url, "max_upload_mb": 2}
    with start_server(base / "root", base / "home", **settings) as served:
        yield served
