"""`boresight ask` in this process, with a stub LLM."""

import json

import pytest
from typer.testing import CliRunner

from boresight import BoresightError
from boresight.app.cli import app
from tests.agents.scripted_manager import PreferenceLlm


@pytest.fixture(autouse=True)
def connections(monkeypatch):
    """The stub LLMs that the command connected to."""
    llms = []

    def connect_stub(settings):
        llms.append(PreferenceLlm(accuracy="20%"))
        return llms[-1]

    monkeypatch.setattr("boresight.agents.state.connect", connect_stub)
    return llms


def run_ask(*arguments):
    return CliRunner().invoke(app, ["ask", *map(str, arguments)], catch_exceptions=False)


def test_thread_continues_without_job_store(simulated, home):
    first = run_ask(json.dumps({"data_path": str(simulated(600))}), "--json")
    reply = json.loads(first.stdout)
    assert (first.exit_code, reply["task"]["missing"]) == (3, ["accuracy"])
    assert "missing" not in reply
    second = run_ask("I need 20% accuracy", "--thread", reply["thread"], "--until", "task")
    assert second.exit_code == 0 and f"--thread {reply['thread']} --yes" in second.stdout
    assert "[task analysis]" in second.stderr
    assert not (home / "jobs.sqlite").exists()


def test_error_in_first_turn_names_new_thread():
    failed = run_ask('{"uav_count": 0}', "--json")
    thread = json.loads(failed.stdout)["thread"]
    corrected = run_ask('{"uav_count": 2}', "--thread", thread, "--until", "task", "--json")
    assert (failed.exit_code, json.loads(corrected.stdout)["task"]["uav_count"]) == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["a" * 4001], "request_too_long"), (["yes", "--thread", "a-b"], "unknown_thread")],
)
def test_invalid_text_or_thread_raises_specific_code(arguments, code):
    with pytest.raises(BoresightError) as raised:
        run_ask(*arguments)
    assert raised.value.code == code


def test_batch_shares_one_connection_and_stops_on_invalid_option(tmp_path, connections):
    requests = [{"id": count, "request": json.dumps({"uav_count": count})} for count in (1, 2)]
    (path := tmp_path / "batch.json").write_text(json.dumps(requests))
    lines = run_ask("--batch", path, "--until", "task", "--json").stdout.splitlines()
    assert [json.loads(line)["task"]["uav_count"] for line in lines] == [1, 2]
    assert len(connections) == 1
    with pytest.raises(BoresightError, match="until"):
        run_ask("--batch", path, "--until", "end")
