import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pandas as pd
import psutil
import pytest
from fastapi.openapi.models import OpenAPI

import boresight
from tests.app.server.server_process import TIMEOUT_S, start_server

LONG_TRAINING = {"data": "flights.csv", "name": "endless", "family": "geometric", "epochs": 1000}


def test_tool_list_has_flat_described_schema_for_every_tool(server):
    listed = server.http.get("/v1/tools?tools=all").json()
    functions = {item["function"]["name"]: item["function"] for item in listed}
    assert server.http.get("/v1/profiles").json()["all"] == [*functions]
    sources = "".join(path.read_text() for path in Path(boresight.__file__).parent.rglob("*.py"))
    declared = set(re.findall(r'@tool\(name="(\w+)"', sources))
    assert functions.keys() == declared - {"bench", "bench_interfaces"}  # they need an idle machine
    assert len(functions) <= 128  # OpenAI's limit
    for name, function in functions.items():
        description, schema = function["description"], function["parameters"]
        assert re.search("It changes (no )?state", description) and "numbered" in description
        assert len(description) <= 1024 and not re.search(r"\$ref|prefixItems", json.dumps(schema))
        jsonschema.Draft202012Validator.check_schema(schema)
        assert [
            key for key, item in schema["properties"].items() if "description" not in item
        ] == [], name


def test_tools_enforce_constraints_omitted_from_schemas(server):
    listed = server.http.get("/v1/tools?tools=all").text
    assert not re.search('maxLength|"title"|"default":false', listed)
    error = server.post("ask", text="a" * 4001).json()["error"]
    assert error["field"] == "text" and "4000" in error["message"]


def test_tool_list_filters_by_name_and_allows_null(server):
    listed = server.http.get("/v1/tools", params={"tools": "inspect,train"}).json()
    schemas = {item["function"]["name"]: item["function"]["parameters"] for item in listed}
    assert [*schemas] == ["inspect", "train", "job_status", "job_cancel"]
    jsonschema.validate({"data": "a", "name": "a", "history": None, "beams": 2}, schemas["train"])
    with pytest.raises(jsonschema.ValidationError, match="minimum"):
        jsonschema.validate({"data": "a", "beams": 1}, schemas["inspect"])
    assert server.http.get("/v1/tools?tools=trian").json()["error"]["code"] == "unknown_tool"


def test_openapi_matches_responses_and_docs_page_is_self_hosted(server):
    reply = server.http.get("/openapi.json")
    OpenAPI.model_validate(document := reply.json())
    references = set(re.findall(r'"#/components/schemas/([^"]+)"', reply.text))
    assert references <= document["components"]["schemas"].keys()
    responses = document["paths"]["/v1/tools/inspect"]["post"]["responses"]
    for status, data in (("200", "flights.csv"), ("default", "nowhere.csv")):
        schema = responses[status]["content"]["application/json"]["schema"]
        jsonschema.validate(server.post("inspect", data=data).json(), document | schema)
    assert not re.search("https?://", server.http.get("/docs").text)


@pytest.mark.parametrize(
    ("tool", "body", "expected"),
    [
        ("inspekt", "{}", (404, "unknown_tool", "name")),
        ("inspect", "{data", (400, "bad_json", None)),
        ("inspect", "[]", (400, "bad_json", None)),
        ("inspect", '{"data": "\\ud800"}', (400, "bad_json", None)),
        ("inspect", "", (400, "bad_argument", "data")),
        ("inspect", '{"data": "flights.csv", "self": 1}', (400, "bad_argument", "self")),
        ("inspect", '{"data": "flihgts.csv"}', (400, "not_found", "data")),
        ("train", '{"data": "a", "name": "a", "layers": 0}', (400, "bad_argument", "layers")),
        ("train", '{"data": "a", "name": "a", "wait_s": -1}', (400, "bad_argument", "wait_s")),
        ("train", '{"data": "flights.csv", "name": "../a"}', (400, "bad_name", "name")),
        ("ask", '{"text": " "}', (400, "empty_request", "request")),
        ("ask", '{"text": "yes", "thread": "nope"}', (404, "unknown_thread", "thread")),
        ("job_status", '{"job": "nope"}', (404, "unknown_job", "job")),
    ],
)
def test_error_response_has_code_field_and_fix(server, tool, body, expected):
    reply = server.http.post(f"/v1/tools/{tool}", content=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["field"]) == expected and error["fix"]


def test_repeated_idempotency_key_trains_once(server):
    arguments = {"data": "flights.csv", "name": "once", "family": "nearest"}
    headers = {"Idempotency-Key": "k", "Prefer": "respond-async"}
    accepted = server.http.post("/v1/tools/train", json=arguments, headers=headers)
    assert accepted.status_code == 202
    job = server.http.get(accepted.headers["Location"], params={"wait_s": TIMEOUT_S}).json()
    repeated = server.call("train", **arguments, idempotency_key="k")
    assert repeated == job["result"] | {"job": job["id"]} and repeated["version"] == 1
    assert server.post("train", **arguments, seed=1, idempotency_key="k").status_code == 409


def test_missed_target_on_upload_returns_downloadable_report(server):
    table = (server.root / "flights.csv").read_bytes()
    data = server.http.post("/v1/uploads?name=mine.csv", content=table).json()["data"]
    assert data in [item["path"] for item in server.call("datasets")["datasets"]]
    result = server.call("predict_beams", data=data, family="nearest", accuracy=1)["result"]
    assert result["met"] is False
    report = server.http.get("/v1/files", params={"path": result["report"]})
    assert report.text == Path(result["report"]).read_text()
    assert report.headers["Content-Security-Policy"].startswith("sandbox")


def test_concurrent_conversations_stay_isolated(server):
    table = pd.read_csv(server.root / "flights.csv").head(30)
    (server.root / "sites").mkdir()

    def run_conversation(n):
        data, label = f"sites/{n}.csv", f"best_of_site{n}"
        table.rename(columns={"beam": label}).to_csv(server.root / data, index=False)
        first = server.call("ask", text=f"Predict the beams of {n} drones. The data is in {data}")
        assert (first["status"], first["task"]["label"]) == ("needs_input", label)
        assert first["missing"] == ["accuracy"]
        thread = {"thread": first["thread"], "until": "task"}
        server.call("ask", text=json.dumps({"label": label}), **thread)
        final = server.call("ask", text=f"Use GPS, and I need {50 + n}% accuracy.", **thread)
        values = [final["task"][name] for name in ("uav_count", "data_path", "label", "accuracy")]
        assert (final["status"], values) == ("understood", [n, data, label, (50 + n) / 100])
        assert len(server.call("job_list", thread=first["thread"])["jobs"]) == 3
        return first["thread"]

    with ThreadPoolExecutor(20) as pool:
        assert len(set(pool.map(run_conversation, range(2, 22)))) == 20


@pytest.fixture
def empty_server(tmp_path, home, simulated, llm):
    """A server without stored models, so that the planner cannot reuse another test's."""
    (root := tmp_path / "root").mkdir()
    shutil.copy(simulated(600), root / "flights.csv")
    with start_server(root, home, llm_url=llm.url) as running:
        yield running


def test_plan_uses_training_queue_and_cancel_revokes_approval(empty_server):
    server = empty_server
    task = {"data_path": "flights.csv", "accuracy": 0.2, "top_k": 5}
    thread = server.call("ask", text=json.dumps(task))["thread"]
    blockers = [
        server.call("train", **LONG_TRAINING | {"name": name}, wait_s=0)["job"]
        for name in ("a", "b")
    ]
    job = server.call("ask", text="yes", thread=thread, wait_s=0)["job"]
    while not (status := server.call("job_status", job=job, wait_s=0.2))["plan"] or (
        status["state"] == "running"
    ):
        assert status["state"] in ("queued", "running")
    assert status["state"] == "queued"
    for cancelled in (job, *blockers):
        server.call("job_cancel", job=cancelled)
    assert server.call("ask", thread=thread)["status"] == "planned"
    assert server.call("ask", text="yes", thread=thread)["result"]["verdict"] == "met"


def test_server_responds_during_training_and_cancel_stops_worker(server):
    server.call("train", data="flights.csv", name="ready", family="nearest")
    job = server.call("train", **LONG_TRAINING, wait_s=0)["job"]
    assert server.wait_for_progress(job)["progress"]["title"] == "Training geometric"
    assert server.http.get("/health").is_success
    assert server.call("inspect", data="flights.csv")["rows"] == 600
    assert server.call("predict", data="flights.csv", model="ready", out="ready.csv")["rows"]
    assert server.call("track_propose", drone="a", model="ready", fix=None)["beams"]
    assert server.call("job_status", job=job)["state"] == "running"

    workers = server.process.children()
    assert server.http.delete(f"/v1/jobs/{job}").json()["state"] == "cancelled"
    assert sum(not worker.is_running() for worker in workers) == 1
    assert "endless" not in [item["name"] for item in server.call("stored_models")["models"]]


@pytest.mark.full
def test_conversation_reruns_plan_after_cancelled_job(server):
    text = "One drone, the data is in ./flights.csv, GPS only, label beam, I need 30% top-3"
    planned = server.call("ask", text=text)
    assert (planned["status"], planned["result"]) == ("planned", None)
    job = server.call("ask", thread=planned["thread"], approve=True, wait_s=0)["job"]
    server.wait_for_progress(job)
    assert server.call("job_cancel", job=job)["state"] == "cancelled"
    final = server.call("ask", thread=planned["thread"], approve=True)
    assert (final["status"], final["result"]["met"]) == ("done", True)
    assert server.call("job_status", job=final["job"])["plan"] == planned["plan"]
    assert server.call("job_status", job=planned["job"])["steps"] == planned["steps"]


@pytest.mark.full
def test_thread_continues_after_cancelled_first_turn(server):
    first = server.call("ask", text="5 drones", wait_s=0)
    server.call("job_cancel", job=first["job"])
    assert server.call("ask", text="2 drones", thread=first["thread"])["task"]["uav_count"] == 2


@pytest.mark.full
def test_killed_server_leaves_no_worker_and_restart_resumes_jobs(tmp_path, simulated, home):
    (root := tmp_path / "root").mkdir()
    shutil.copy(simulated(600), root / "flights.csv")
    with start_server(root, home, job_workers=1) as first:
        long_job = first.call("train", **LONG_TRAINING, wait_s=0)["job"]
        queued = first.call("train", data="flights.csv", name="a", family="nearest", wait_s=0)[
            "job"
        ]
        first.wait_for_progress(long_job)
        (worker,) = first.process.children()
        first.process.kill()
    while worker.is_running() and not psutil.wait_procs([worker], 0.1)[0]:
        if worker.status() == psutil.STATUS_ZOMBIE:  # a container may have nothing that reaps it
            break
    with start_server(root, home, job_workers=1) as second:
        assert second.call("job_cancel", job=long_job)["attempts"] == 2
        assert second.call("job_status", job=queued, wait_s=TIMEOUT_S)["result"]["model"] == "a"
