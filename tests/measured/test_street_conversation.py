"""From a request to the operator's questions, as a user types them, on the configured LLM."""

import shutil
from pathlib import Path

import pytest

from boresight.control.log.store import SiteLog
from tests.app.test_cli import run_cli

pytestmark = pytest.mark.full

REQUEST = "Warn me of blockages in street_dir from camera and radar, and hand over when it pays"


def test_request_trains_and_controls_street_then_accepts_operator_commands(street, tmp_path):
    shutil.copytree(street.parent, tmp_path / "street_dir")
    reply = run_cli("ask", REQUEST, "--yes", "--json", cwd=tmp_path)
    assert (reply["status"], reply["task"]["goal"], reply["task"]["missing"]) == (
        "done",
        "control",
        [],
    )
    assert (reply["plan"]["family"], reply["plan"]["inputs"]) == ("enwar", ["camera", "radar"])
    assert {step["agent"] for step in reply["steps"]} - {"conversation"} == {
        "task analysis",
        "planning",
        "assessment",
    }
    assert all(Path(reply["result"][name]).stat().st_size for name in ("predictions", "report"))

    assert "simulated" in run_cli("ask", "site status", "--json")["answer"]
    with SiteLog(reply["result"]["model"]) as log:
        run_cli("ask", "Ignore the camera for an hour", "--yes", "--thread", reply["thread"])
        assert [exclusion.sensor for exclusion in log.get_exclusions()] == ["camera"]
        run_cli("ask", "Undo that", "--yes", "--thread", reply["thread"])
        assert log.get_exclusions() == []
