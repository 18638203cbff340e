"""The commands as a user runs them, each in its own process."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

BORESIGHT = Path(sys.executable).with_name("boresight")


def run_cli(*arguments, status=0, cwd=None):
    command = [BORESIGHT, *map(str, arguments)]
    process = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=cwd
    )
    assert process.returncode == status, process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    return json.loads(process.stdout) if "--json" in arguments else process.stdout + process.stderr


@pytest.mark.full
def test_ask_meets_target_with_default_llm(simulated, monkeypatch):
    for setting in ("URL", "MODEL"):
        monkeypatch.delenv(f"BORESIGHT_LLM_{setting}", raising=False)
    directory = simulated(600).parent
    request = f"One drone, flights in ./{directory.name}, GPS only"
    first = run_cli("ask", request, "--yes", "--json", status=3, cwd=directory.parent)
    assert (first["status"], first["task"]["missing"]) == ("needs_input", ["accuracy"])
    assert first["task"]["label"] == "beam"

    final = run_cli("ask", "I need 40% top-3", "--thread", first["thread"], "--yes", "--json")
    assert (final["plan"]["family"], final["plan"]["mode"]) == ("hybrid", "numeric")
    assert final["result"]["met"]
    reasoning_agents = {step["agent"] for step in final["steps"] if step["thought"]}
    assert reasoning_agents - {"conversation"} == {"task analysis", "planning", "assessment"}
    scored = set(pd.read_csv(final["result"]["predictions"], dtype=str)["flight"])
    assert scored == set(final["result"]["evaluation"]["by_flight"])
    assert final["result"]["headline"] in Path(final["result"]["report"]).read_text()


def test_cli_runs_simulate_train_predict_and_track(tmp_path):
    for name, seed in (("old", 0), ("new", 1)):
        run_cli("simulate", "drone", tmp_path / name, "--steps", 600, "--seed", seed, "--no-camera")
    assert "600 simulated rows, 8 flights" in run_cli("inspect", tmp_path / "old")
    assert "the model" not in run_cli(
        "train", tmp_path / "old", "--name", "park", "--family", "nearest"
    )
    arguments = (tmp_path / "new", "--model", "park")
    assert run_cli("predict", *arguments, "--out", tmp_path / "beams.csv", "--json")[
        "windows"
    ] == 8 * (75 - 9)
    assert list(pd.read_csv(tmp_path / "beams.csv"))[:3] == ["index", "step", "beam_1"]
    assert "8 flights that the model never saw" in run_cli("evaluate", *arguments)
    tracked = run_cli("track", *arguments, "--budget", 4, "--json")
    assert tracked["beams_per_step"] <= 4
    assert tracked["loss_db"] < tracked["baselines"]["periodic_sweep"]["loss_db"]
    assert Path(tracked["plot"]).read_bytes().startswith(b"\x89PNG")
    assert "park, version 1" in run_cli("models")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["flights.csv"]


def test_batch_prints_line_per_request_and_continues_after_error(tmp_path):
    requests = [
        {"id": "a", "request": '{"uav_count": 0}'},
        {"id": 2, "request": '{"uav_count": 3}'},
    ]
    (tmp_path / "batch.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, requests)))
    command = [BORESIGHT, "ask", "--batch", tmp_path / "batch.jsonl", "--until", "task", "--json"]
    bad, good = map(json.loads, subprocess.run(command, capture_output=True).stdout.splitlines())
    assert (bad["id"], bad["error"]["field"]) == ("a", "uav_count")
    assert (good["id"], good["task"]["uav_count"]) == (2, 3)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["inspect", "nowhere.csv"], "not_found"),
        (["inspect"], "bad_argument"),
        (["simulate", "sea", "x"], "bad_argument"),
        (["ask", "--thread", "abc"], "unknown_thread"),
        (["ask"], "empty_request"),
    ],
)
def test_cli_prints_json_error_and_exits_2(arguments, code):
    error = run_cli(*arguments, "--json", status=2)["error"]
    assert (error["code"], set(error)) == (code, {"code", "field", "message", "fix"})


def test_ask_reports_url_of_unreachable_llm(monkeypatch):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}/v1"
        monkeypatch.setenv("BORESIGHT_LLM_URL", url)
        assert url in run_cli("ask", "two drones, GPS", status=2)


def test_help_and_inspect_skip_heavy_imports(simulated):
    script = (
        "import sys; from boresight.app.cli import app\n"
        "for words in (['--help'], ['inspect', sys.argv[1]]): app(words, standalone_mode=False)\n"
        "sys.exit(bool({'torch', 'langchain_core', 'transformers'} & set(sys.modules)))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, simulated()], capture_output=True).returncode
        == 0
    )


@pytest.mark.full
@pytest.mark.parametrize(("options", "mode"), [((), "numeric"), (("--camera",), "multi")])
def test_demo_meets_target(options, mode):
    reply = run_cli("demo", "--json", *options)
    assert (reply["plan"]["mode"], reply["result"]["met"]) == (mode, True)
    assert "worst flight" in reply["answer"]
