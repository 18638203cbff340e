"""A plug-in family with a blockage head, from training to the planner."""

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight import BoresightError
from boresight.models.predictor import BlockagePredictor
from boresight.models.registry import find_candidate_families
from boresight.tools.models import evaluate_model, train_model
from boresight.tools.workflows.base import list_compatible_models
from tests.agents.scripted_manager import Manager


class BlockageMap(BlockagePredictor):
    """The share of blocked labels by step ahead, for each metre of the last observed x."""

    accepts = frozenset({"gps"})
    history, horizon, batch_windows = 2, 2, 100

    def __init__(self, shares):
        self.shares = shares  # (metres, stations, steps)

    @classmethod
    def fit(cls, spec, examples):
        cell, blocked = get_cells(examples.observe(["gps"])), examples.target_blocked
        totals, counts = np.zeros((2, 64, spec.stations, spec.step_count))
        np.add.at(totals, cell, blocked == 1)
        np.add.at(counts, cell, np.isfinite(blocked))
        return cls(totals / np.maximum(counts, 1))

    @classmethod
    def load(cls, spec, tensors):
        return cls(tensors["shares"])

    def tensors(self):
        return {"shares": self.shares}

    def probabilities(self, observed):
        assert len(observed["gps"]) <= self.batch_windows
        return self.shares[get_cells(observed)]


def get_cells(observed):
    return observed["gps"][:, -1, 0].astype(int)


@pytest.fixture(autouse=True)
def install_plugin(tmp_path, monkeypatch):
    (info := tmp_path / "site/blockage_map-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: blockage-map\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[boresight.families]\ngridmap = {__name__}:BlockageMap"
    )
    monkeypatch.syspath_prepend(info.parent)


def write_passes(path, seed):
    """Write 15 passes behind a wall that spans x from 20 to 30 m."""
    rng = np.random.default_rng(seed)
    x_m = np.concatenate([np.arange(40) + rng.random() for _ in range(15)])
    table = {"seq_index": np.arange(600) // 40, "x_m": x_m, "y_m": 20 + rng.random(600)}
    table["blocked"] = ((x_m > 20) & (x_m < 30)).astype(int)
    pd.DataFrame(table).to_csv(path, index=False)
    return str(path)


@pytest.fixture
def passes(tmp_path):
    return write_passes(tmp_path / "passes.csv", 0)


def test_plugin_is_trained_stored_loaded_and_evaluated(passes, tmp_path):
    trained = train_model(data=passes, name="wall", target="blockage", family="gridmap")
    assert (trained.family, trained.validation.history) == ("gridmap", 2)
    assert "member that never saw it" in trained.validation.split
    new_passes = write_passes(tmp_path / "new.csv", 1)
    result = evaluate_model(data=new_passes, model="wall")
    assert "never saw" in result.split and result.scores.f1 == {1: 1.0, 2: 1.0}
    assert result.baselines["same_as_now"].f1[2] == pytest.approx(0.8)
    recording = boresight.load(new_passes)
    unstored = boresight.train(boresight.load(passes), target="blockage", family="gridmap")
    assert boresight.load_model("wall").predict(recording).equals(unstored.predict(recording))


def test_blockage_plugin_is_no_beam_family(flights):
    assert "gridmap" not in find_candidate_families("auto", "beam", near_field=False)
    with pytest.raises(BoresightError, match="gridmap does not predict beam"):
        boresight.train(flights, family="gridmap")


def test_plugin_output_of_wrong_shape_is_refused(passes, monkeypatch):
    monkeypatch.setattr(BlockageMap, "probabilities", lambda self, observed: np.zeros((1, 2)))
    with pytest.raises(BoresightError, match=r"returned the shape \(\d+, 2\)"):
        train_model(data=passes, name="wall", target="blockage", family="gridmap")


def test_planner_chooses_trains_and_reuses_plugin(passes):
    task = {"goal": "blockage", "data_path": passes, "accuracy": 0.8}
    assert Manager().send_message(task, until="plan").plan.family == "enwar"
    reply = Manager(model="gridmap").send_message(task, approved=True)
    assert (reply.plan.family, reply.result["met"]) == ("gridmap", True)
    plan = Manager().send_message(task, until="plan").plan
    assert (plan.family, plan.reuse) == ("gridmap", reply.result["model"])


def test_model_of_uninstalled_plugin_is_not_offered_for_reuse(passes, tmp_path):
    train_model(data=passes, name="wall", target="blockage", family="gridmap")
    assert [model.name for model in list_compatible_models(data=passes).models] == ["wall"]
    (tmp_path / "site/blockage_map-1.dist-info/entry_points.txt").unlink()
    assert list_compatible_models(data=passes).models == []
    with pytest.raises(BoresightError, match='no model family "gridmap"'):
        boresight.load_model("wall")
