"""One server and one headless Chromium for all the page's tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from boresight.settings import use_workspace
from tests.app.server.server_process import TIMEOUT_S, TOKEN, start_server
from tests.app.stub_llm_server import start_mock_llm

# Chromium would otherwise contact its vendor's hosts at every start.
CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="package")
def llm():
    with start_mock_llm() as running:
        yield running


@pytest.fixture(scope="package")
def server(tmp_path_factory, llm):
    base = tmp_path_factory.mktemp("page")
    (base / "root").mkdir()
    settings = {"api_token": TOKEN, "llm_url": llm.url, "max_upload_mb": 5}
    with start_server(base / "root", base / "home", **settings) as served:
        yield served


@pytest.fixture
def in_its_workspace(server):
    with use_workspace(server.home):
        yield


@pytest.fixture(scope="package")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_S / 2)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="package")
def visitor(browser, server):
    """A browser context that has logged in once through the login form."""
    context = browser.new_context(base_url=server.url, reduced_motion="reduce")
    context.set_default_timeout(1000 * TIMEOUT_S / 2)
    assert context.request.post("/login", form={"token": TOKEN}).ok
    return context


@pytest.fixture
def page(visitor):
    """A page that fails the test on any script error or request to another host."""
    page, errors = visitor.new_page(), []
    allowed = ("http://127.0.0.1:", "data:", "blob:")
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on(
        "request", lambda request: request.url.startswith(allowed) or errors.append(request.url)
    )
    yield page
    page.close()
    assert not errors
