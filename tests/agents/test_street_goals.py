"""Enwar's goals in a conversation, and the operator's messages that follow them."""

import copy
from pathlib import Path

import jsonschema
import pandas as pd
import pytest

from boresight.control.log.store import SiteLog
from boresight.data.readers.table import read_recording
from boresight.models.store import ModelStore
from boresight.tools.workflows import load_workflow
from tests.agents.scripted_manager import Manager, PreferenceLlm


@pytest.fixture
def task(street, street_bundle):
    ModelStore().save(copy.deepcopy(street_bundle), "road")
    return {"goal": "control", "data_path": str(street), "sensors": ["camera", "radar"]}


def test_control_goal_reuses_bundle_with_requested_sensors_only(task):
    reply = Manager().send_message(task, approved=True)
    assert (reply.status, reply.exit_status, reply.result["met"]) == ("done", 0, None)
    assert (reply.plan.family, reply.plan.reuse) == ("enwar", "road")
    jsonschema.validate(
        reply.command.arguments, load_workflow("control").arguments.model_json_schema()
    )
    steps = pd.read_json(reply.result["predictions"], lines=True, dtype={"index": str})
    assert set(steps["beam_sensors"].explode().dropna()) <= {"camera", "radar"}
    recording = read_recording(task["data_path"])
    replayed = recording.flight[pd.Series(recording.index).isin(steps["index"])]
    assert len(replayed) == len(steps)
    assert not set(replayed) & set(ModelStore().read_card("road").split.taught)
    assert f"{len(steps)} simulated steps" in Path(reply.result["report"]).read_text()


def test_blockage_target_uses_f1(task):
    manager = Manager()
    reply = manager.send_message(task | {"goal": "blockage", "accuracy": 1.0}, approved=True)
    assert (reply.command.tool, reply.plan.reuse) == ("predict_blockages", "road")
    assert (reply.exit_status, reply.result["met"]) == (4, False)
    assert "F1" in reply.result["headline"] and "F1" in reply.warnings[0]
    assert pd.read_csv(reply.result["predictions"])["p_blocked"].between(0, 1).all()
    manager.llm = PreferenceLlm(tool="job_details")
    assert reply.result["headline"] in manager.send_message("Did it meet my target?").answer


def test_plan_selects_sensors_and_stored_model_by_goal(task, street):
    def make_plan(**fields):
        return Manager().send_message({"data_path": str(street), **fields}, until="plan").plan

    assert make_plan(goal="control", avoided=["lidar"]).inputs == ("gps", "camera", "radar")
    beams = make_plan(sensors=["radar"], label="unit1_beam", accuracy=0.5)
    assert (beams.method, beams.reuse) == ("enwar", "road")
    powers = make_plan(goal="blockage", sensors=["sweeps"], label="unit1_blocked")
    assert (powers.reuse, powers.label) == (None, None)
    assert powers.columns == {"blocked": "unit1_blocked"}


def test_operator_message_is_answered_and_keeps_pending_plan(task):
    manager = Manager()
    manager.send_message(task, approved=True)
    status_llm = PreferenceLlm(tool="site", topic="site status")
    for operator in (manager, Manager()):
        reply = operator.send_message("site status", status_llm)
        assert "simulated" in reply.answer and reply.exit_status == 0
        assert reply.steps[-1].agent == "orchestrator"

    order_llm = PreferenceLlm(tool="site", topic="ignore a sensor")
    with SiteLog("road") as log:
        assert manager.send_message("ignore the camera for an hour", order_llm).status == "planned"
        assert log.get_exclusions() == []
        manager.send_message("yes")
        assert [order.sensor for order in log.get_exclusions()] == ["camera"]

    planning = Manager(kind="detail", excluded=["radar"])
    planning.send_message(task)
    assert planning.send_message("ignore the radar").task.sensors == ["camera"]
    assert "simulated" in planning.send_message("site status", status_llm).answer
    assert planning.send_message("yes").status == "done"


def test_single_network_predictions_label_in_sample_passes(street):
    job = load_workflow("blockage")(data=str(street), inputs=["radar"], epochs=1)
    split = ModelStore().read_card(job.model, version=1).split
    table = pd.read_csv(job.result.predictions, dtype=str)
    assert job.trained and not split.test
    assert table.groupby("split")["flight"].agg(set).to_dict() == {
        "out_of_fold": set(split.folds[0]),
        "in_sample": set(split.taught),
    }
    task = {"data_path": str(street), "sensors": ["radar"], "goal": "blockage"}
    assert Manager().send_message(task, until="plan").plan.reuse == job.model
    assert Manager().send_message(task | {"goal": "control"}, until="plan").plan.reuse is None
