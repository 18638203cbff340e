import json
import shutil
import socket

import anyio
import httpx2
import pytest
from pydantic import SecretStr
from starlette.responses import Response
from typer.testing import CliRunner

from boresight.app.cli import app
from boresight.app.server import auth
from boresight.app.server.auth import AccessPolicy
from boresight.app.server.middleware import GuardMiddleware
from boresight.confinement import confine
from tests.app.server.server_process import AUTH_HEADERS, TIMEOUT_S, TOKEN, start_server

PROTECTED_PATHS = ("/", "/v1/tools", "/v1/jobs", "/mcp", "/docs", "/openapi.json", "/config")


@pytest.fixture
def stranger(server):
    with httpx2.Client(base_url=server.url, timeout=TIMEOUT_S) as client:
        yield client


def parse_error(reply):
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.parametrize(
    "options", [("--host", "0.0.0.0"), ("--host", "::"), ("--host", ""), ("--allow-host", "a.test")]
)
def test_serve_requires_token_beyond_loopback(options, monkeypatch):
    monkeypatch.delenv("BORESIGHT_API_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It would bind."))
    assert CliRunner().invoke(app, ["serve", *options]).exception.code == "token_needed"


def test_serve_reports_busy_port_and_invalid_root(monkeypatch, tmp_path):
    monkeypatch.setattr("boresight.app.server.middleware.configure_logging", lambda: None)
    roots = ".", "nowhere", tmp_path.anchor
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = ["serve", "--port", str(listener.getsockname()[1])]
        runs = [CliRunner().invoke(app, [*port, "--data-root", root]) for root in roots]
    confine(None)
    assert [run.exception.code for run in runs] == ["bad_address", "not_found", "not_allowed"]


def test_serve_shares_only_workspace_without_data_root(tmp_path, simulated):
    (start_directory := tmp_path / "start").mkdir()
    private_table = shutil.copy(simulated(600), start_directory / "private.csv")
    with start_server(start_directory, "../home", is_root_shared=False) as server:
        assert server.call("datasets")["datasets"] == []
        assert parse_error(server.post("inspect", data=str(private_table))) == (
            403,
            "outside_roots",
        )
        assert parse_error(server.post("inspect", data="private.csv")) == (400, "not_found")
        server.call("simulate", world="drone", folder="flights", steps=60, camera=False)
        assert server.call("inspect", data="flights")["rows"] == 60
    assert (tmp_path / "home/data/flights").is_dir()
    assert list(start_directory.iterdir()) == [private_table]


def test_failed_call_does_not_expose_file_at_output_path(server):
    arguments = {"data": "flights.csv", "model": "missing", "out": "later.csv"}
    assert parse_error(server.post("predict", **arguments)) == (400, "unknown_model")
    (server.root / "later.csv").write_text("private")
    assert parse_error(server.http.get("/v1/files?path=later.csv")) == (404, "unknown_file")
    assert parse_error(server.post("predict", **arguments)) == (400, "bad_output")
    (server.root / "later.csv").unlink()


def test_access_policy_validates_hosts_origins_and_sessions(monkeypatch):
    public = AccessPolicy("0.0.0.0", ("Beams.test",), SecretStr(TOKEN))
    assert all(map(public.is_allowed_host, ("192.0.2.7:7860", "beams.test", "[::1]:7860")))
    assert not any(
        map(public.is_allowed_host, ("other.test", "", "other.test@localhost", "localhost:x"))
    )
    assert not public.is_same_origin("http://192.0.2.8:7860", "192.0.2.7:7860")
    assert not AccessPolicy("::1", (), SecretStr("another")).is_valid_session(
        public.create_session()
    )
    monkeypatch.setattr(auth, "SESSION_LIFETIME_S", -1)
    assert not public.is_valid_session(public.create_session())


def test_routes_except_health_require_authentication(stranger):
    assert stranger.get("/health").json() == {"status": "ok"}
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": "boresight_login=9e9.0"}):
        for path in PROTECTED_PATHS:
            assert parse_error(stranger.get(path, headers=headers)) == (401, "unauthorized")
    assert parse_error(stranger.post("/v1/uploads?name=a.csv", content="a"))[0] == 401
    assert 'action="/login"' in stranger.get("/", headers={"Accept": "text/html"}).text
    assert stranger.post("/login", data={"token": "wrong"}).status_code == 401
    cookie = stranger.post("/login", data={"token": TOKEN}).headers["Set-Cookie"]
    assert "HttpOnly" in cookie and TOKEN not in cookie
    assert stranger.get("/").is_success and stranger.get("/v1/tools").is_success


def test_server_rejects_foreign_hosts_and_origins(server):
    port = server.url.rpartition(":")[2]
    for path in (*PROTECTED_PATHS, "/health"):
        for host in (f"other.test:{port}", "localhost.other.test", "192.0.2.7"):
            assert parse_error(server.http.get(path, headers={"Host": host})) == (
                403,
                "foreign_host",
            )
        for origin in (f"http://other.test:{port}", "null", "http://localhost:1"):
            reply = server.http.post(path, headers={"Origin": origin})
            assert parse_error(reply) == (403, "foreign_origin")
    assert server.http.post("/v1/tools/job_list", headers={"Origin": server.url}).is_success


def test_server_rejects_paths_outside_data_roots(server):
    task = {"uav_count": 1, "data_format": "numeric", "label": "beam", "accuracy": 0.5}
    replies = [
        server.post("inspect", data=str(server.root.parent / "secret.csv")),
        server.post("train", data="../secret.csv", name="a", family="nearest"),
        server.post("predict", data="flights.csv", model="a", out="../out.csv"),
        server.post("ask", text=json.dumps(task | {"data_path": "../secret.csv"})),
        server.http.get("/v1/files", params={"path": "../secret.csv"}),
        server.http.get("/v1/files", params={"path": str(server.home / "jobs.sqlite")}),
    ]
    assert {parse_error(reply) for reply in replies} == {(403, "outside_roots")}
    turn = server.call("ask", text="The data is in ../secret.csv")
    assert "outside the folders" in turn["question"] and not turn["options"]
    assert parse_error(server.http.get("/v1/files?path=flights.csv")) == (404, "unknown_file")


def test_server_rejects_arguments_that_load_code(server):
    for tool in server.http.get("/v1/tools?tools=all").json():
        names = {"models", "llms", "llm_model"} & {*tool["function"]["parameters"]["properties"]}
        assert names == ({"models"} if tool["function"]["name"] == "compare" else set())
    assert parse_error(server.post("compare", models=["./own", "b"])) == (400, "bad_name")
    for arguments in ({"models": ["./own"]}, {"out": "own"}, {"task_set": "own.jsonl"}):
        assert parse_error(server.post("eval_agents", **arguments)) == (400, "bad_argument")
    reply = server.post("train", data="flights.csv", name="a", family="json:loads")
    assert parse_error(reply) == (400, "unknown_family")


def test_body_limit_applies_with_and_without_content_length(server):
    before = set(server.home.glob("data/*"))
    for path in ("/v1/uploads?name=a.csv", "/v1/tools/inspect", "/mcp"):
        assert parse_error(server.http.post(path, content=bytes(3 * 2**20))) == (413, "too_large")
        chunks = iter([bytes(2**20)] * 5)
        assert parse_error(server.http.post(path, content=chunks)) == (413, "too_large")
    assert set(server.home.glob("data/*")) == before
    full_sweep = server.post(
        "fleet_observe", fleet="none", powers=[1.2345678901234567e-09] * 640_000
    )
    assert full_sweep.status_code == 404
    oversized = server.http.post("/v1/tools/fleet_observe", content=bytes(2**24 + 1))
    assert parse_error(oversized) == (413, "too_large")


def test_rate_limit_is_per_client_and_exempts_streaming_tools(monkeypatch):
    monkeypatch.setenv("BORESIGHT_MAX_REQUESTS_PER_MINUTE", "3")
    guard = GuardMiddleware(
        Response(), AccessPolicy("127.0.0.1", (), SecretStr(TOKEN)), {"track_propose"}
    )

    async def send_requests(address, *paths, headers=AUTH_HEADERS):
        transport = httpx2.ASGITransport(guard, client=(address, 1))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return [await http.get(path, headers=headers) for path in paths]

    async def check_limits():
        live = ["/v1/tools/track_propose"] * 5
        *allowed, rejected = await send_requests(
            "127.0.0.1", *live, "/v1/jobs", "/", "/mcp", "/v1/tools"
        )
        assert parse_error(rejected) == (429, "too_many_requests")
        assert 1 <= int(rejected.headers["Retry-After"]) <= 60
        allowed += await send_requests("127.0.0.1", "/health", *live)
        allowed += await send_requests(
            "127.0.0.1", "/mcp", headers=AUTH_HEADERS | {"Mcp-Name": "track_propose"}
        )
        allowed += await send_requests("127.0.0.2", "/v1/tools")
        assert all(reply.is_success for reply in allowed)
        unauthorized = await send_requests(
            "127.0.0.3", *live, headers={"Authorization": "Bearer wrong"}
        )
        assert [reply.status_code for reply in unauthorized] == [401, 401, 401, 429, 429]

    anyio.run(check_limits)


def test_server_log_is_json_lines_without_token(server):
    server.post("inspect", data="nowhere\n.csv")
    text = server.log.read_text()
    entries = [json.loads(line) for line in text.splitlines()]
    calls = [(entry["tool"], entry["error"]) for entry in entries if entry["event"] == "tool"]
    assert calls[-1] == ("inspect", "not_found") and TOKEN not in text
