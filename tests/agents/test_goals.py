"""Goals and data that require a method other than the hybrid model."""

from pathlib import Path

import jsonschema
import pandas as pd
import pytest

from boresight import BoresightError
from boresight.data.simulation.near_field import simulate_near_field
from boresight.models.store import ModelStore
from boresight.tools.models import train_model
from boresight.tools.workflows import load_workflow
from tests.agents.scripted_manager import Manager


@pytest.fixture(scope="module")
def city(tmp_path_factory):
    return str(simulate_near_field(tmp_path_factory.mktemp("city"), 1000, seed=3))


def test_planner_is_offered_only_nf_track_for_near_field_data(city):
    task = {"uav_count": 1, "data_path": city, "label": "BeamIdx", "accuracy": 0.3, "top_k": 5}
    manager = Manager(model="hybrid", query="What is NF-TrackLLM?")
    reply = manager.send_message(task | {"sensors": ["lidar"]}, until="plan")
    assert (reply.plan.family, reply.plan.inputs) == ("nf-track", ("gps", "lidar"))
    assert "GPS is added" in reply.reasons[0]
    assert reply.plan.citations == ["knowledge/models.md#NF-TrackLLM"]
    jsonschema.validate(
        reply.command.arguments, load_workflow("beam").arguments.model_json_schema()
    )


def test_trajectory_goal_scores_only_out_of_fold_flights(city):
    split = ModelStore().read_card(train_model(data=city, name="path", family="kalman").model).split
    task = {"goal": "trajectory", "data_path": city, "sensors": ["gps"]}
    reply = Manager().send_message(task, approved=True)
    assert (reply.command.tool, reply.plan.reuse) == ("predict_trajectory", "path")
    assert (reply.exit_status, reply.result["met"]) == (0, None)
    table = pd.read_csv(reply.result["predictions"], dtype={"flight": str})
    assert table[["x_m", "y_m", "z_m"]].notna().all(axis=None)
    assert set(table["split"]) == {"out_of_fold", "in_sample"}
    scored_flights = set(reply.result["evaluation"]["by_flight"])
    assert (
        scored_flights
        <= set(table["flight"][table["split"] == "out_of_fold"])
        <= set(split.folds[0])
    )
    error_m = reply.result["evaluation"]["scores"]["position_error_m"]
    assert f"{error_m:.2f} m off" in reply.result["headline"]


def test_trajectory_goal_does_not_reuse_beam_model(simulated, stored):
    reply = Manager().send_message(
        {"goal": "trajectory", "data_path": str(simulated())}, until="plan"
    )
    assert (reply.plan.family, reply.plan.reuse, reply.plan.inputs) == ("nf-track", None, ("gps",))


def test_track_goal_respects_budget_and_scores_power_loss(simulated):
    manager = Manager()
    task = {"goal": "track", "data_path": str(simulated(600)), "budget": 2, "accuracy": 0.5}
    reply = manager.send_message(task, approved=True)
    assert (reply.command.tool, reply.result["met"]) == ("track_beams", True)
    steps = pd.read_csv(reply.result["predictions"], dtype={"flight": str})
    assert (len(steps), set(steps["split"])) == (600, {"out_of_fold"})
    assert steps["probes"].mean() < 2.5
    assert reply.result["score"] == pytest.approx((steps["loss_db"].dropna() <= 1).mean(), abs=0.01)
    assert reply.result["headline"] in Path(reply.result["report"]).read_text()

    strict = manager.send_message({"accuracy": 0.999, "top_k": 1}, approved=True)
    assert (strict.plan.reuse, strict.exit_status) == (reply.result["model"], 4)
    assert strict.result["headline"].startswith("Not met: top-1")


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"goal": "control"}, "near-field data, which the goal control cannot use"),
        ({"goal": "trajectory", "sensors": ["gps", "radar"]}, "radar, which most rows"),
        ({"goal": "trajectory", "sensors": ["gps", "sweeps"]}, "cannot use sweeps"),
        ({"goal": "trajectory", "avoided": ["gps"]}, "GPS was ruled out"),
    ],
)
def test_unsupported_task_is_rejected_before_approval(city, task, words):
    with pytest.raises(BoresightError, match=words):
        Manager().send_message(task | {"data_path": city}, approved=True)
    assert ModelStore().list_names() == []
