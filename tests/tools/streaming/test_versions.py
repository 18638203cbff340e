from dataclasses import replace

import pytest

from boresight import BoresightError, Tracker
from boresight.models.store import ModelStore
from boresight.tools.service import Service
from boresight.tools.streaming import tracking

FIX = {"lat": 47.0001, "lon": 8.0, "height_m": 40.0}
FLEET_FIXES = {name: [value] for name, value in FIX.items()}


def save_version(model, **changes):
    return ModelStore().save(replace(model, card=model.card.model_copy(), **changes), "park")


@pytest.fixture
def rotated_version(stored, gps_model):
    """Version 2, whose tracker points about 10 beams higher than version 1's."""
    databases = {}
    for fold, fitted in gps_model.sweep_databases.items():
        (pose,) = fitted.gps.poses
        rotated = pose._replace(values=pose.values + ([0] * 6 + [0.3]))
        databases[fold] = replace(fitted, gps=replace(fitted.gps, poses=(rotated,)))
    return save_version(gps_model, sweep_databases=databases)


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("track_propose", {"drone": "a", "fix": FIX}),
        ("fleet_propose", {"fleet": "f", "drones": ["a"], "fixes": FLEET_FIXES}),
    ],
)
def test_rollback_updates_live_tracker(gps_model, rotated_version, tool, arguments):
    expected_beam = Tracker(gps_model).propose(FIX)[0]
    with Service([]) as service:
        before = service.call(tool, arguments | {"model": "park"})
        ModelStore().rollback("park")
        after = service.call(tool, arguments | {"model": "park"})
    assert (before["version"], after["version"]) == (2, 1)
    assert before["beams"][0] - 5 > after["beams"][0] == expected_beam


def test_rollback_updates_live_forecaster(rotated_version):
    arguments = {"drone": "a", "model": "park", "frame": FIX}
    with Service([]) as service:
        assert service.call("forecast_step", arguments)["version"] == 2
        ModelStore().rollback("park")
        assert service.call("forecast_step", arguments)["version"] == 1


def test_tracker_keeps_loaded_version_when_new_version_is_corrupt(stored, gps_model):
    tracker = Tracker(stored)
    ModelStore().get_weights_path(save_version(gps_model)).write_bytes(b"truncated")
    assert tracker.propose(FIX) == Tracker(gps_model).propose(FIX)
    assert tracker.version == 1
    assert tracker.rejected_inputs["model"].startswith("Version 1 stays in use.")


def test_failed_first_call_releases_session(stored, monkeypatch):
    monkeypatch.setattr(tracking, "MAX_DRONES", 1)
    with Service([]) as service:
        with pytest.raises(BoresightError, match="Give lat, lon"):
            service.call("track_propose", {"drone": "a", "model": stored, "fix": {"north": 1}})
        assert (
            service.call("track_propose", {"drone": "b", "model": stored, "fix": FIX})["step"] == 1
        )
