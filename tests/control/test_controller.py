import gc
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import boresight
from boresight import BoresightError
from boresight.control.controller import Controller
from boresight.control.links import InitialBlockageDetector
from boresight.control.log.explanation import describe_step, find_mismatches
from boresight.control.log.store import SiteLog
from boresight.control.memory import IncidentHistory
from boresight.control.playback import replay_recording
from boresight.control.tracking.station import StationTracker
from boresight.data.sensors import raw
from boresight.models.enwar.bundle import Enwar
from boresight.models.policies.link_reference import LinkReference
from boresight.models.store import ModelStore
from boresight.radio.propagation import compute_umi_path_loss_db
from boresight.tools.control import LoopSettings, run_control_loop

FILE_SENSORS = ("camera", "lidar", "radar")
STEP_COUNT = 24


@pytest.fixture(scope="module")
def passes(street):
    return boresight.load(street).select(np.arange(STEP_COUNT))


@pytest.fixture
def controller(street_bundle, tmp_path):
    with Controller(street_bundle, log=tmp_path / "log.sqlite") as opened:
        yield opened


def make_frame(passes, row):
    lat, lon = passes.origin.to_geodetic(passes.position_m[row, :2])
    paths = {passes.columns[s]: str(passes.files[s].paths[row]) for s in FILE_SENSORS}
    return {"index": int(passes.index[row]), "lat": float(lat), "lon": float(lon), **paths}


def run_steps(
    controller, passes, rows=range(STEP_COUNT), transform=lambda frame: frame, gain=(1, 1)
):
    steps = []
    for row in rows:
        if row and passes.segment[row] != passes.segment[row - 1]:
            controller.reset()

        def measure_powers(station, beams, row=row):
            return {b: gain[station - 1] * passes.power[row, station - 1, b - 1] for b in beams}

        steps.append(
            controller.step(transform(make_frame(passes, row)), measure_powers, time_s=0.3 * row)
        )
    return steps


def extract_decisions(steps):
    return [(s.index, s.degraded, s.beam_sensors, s.beams, s.station, s.handover) for s in steps]


def assert_log_reproducible(controller):
    logged = controller.log.get_steps()
    assert logged and not any(find_mismatches(step, controller.run) for step in logged)
    assert all(describe_step(step, controller.log.get_runs()[-1]) for step in logged)


def test_paths_arrays_and_replay_match_and_files_are_read_once(
    street_bundle, controller, passes, monkeypatch
):
    def load_arrays(frame):
        arrays = {s: raw.load(s, frame.pop(passes.columns[s])) for s in FILE_SENSORS}
        return frame | arrays

    by_arrays = run_steps(Controller(street_bundle), passes, transform=load_arrays)
    replayed = [step for step, _ in replay_recording(passes, Controller(street_bundle))]
    read, sources = raw.read, []
    monkeypatch.setattr(raw, "read", lambda s, source: sources.append(source) or read(s, source))
    by_paths = run_steps(controller, passes)

    assert (
        extract_decisions(by_paths) == extract_decisions(by_arrays) == extract_decisions(replayed)
    )
    assert len(sources) == len(set(sources)) == 3 * STEP_COUNT
    assert not any(step.fallbacks for step in by_paths)
    assert controller.log.get_steps() == by_paths
    assert sum(step.probe_count for step in by_paths) <= 2 * (3.2 * STEP_COUNT + 64)
    assert all(link.probed_db for step in by_paths for link in step.links)
    assert_log_reproducible(controller)


def test_controller_ignores_unprobed_powers_and_labels(street_bundle, passes):
    steps = [step for step, _ in replay_recording(passes, Controller(street_bundle))]
    power = np.full_like(passes.power, 1e6)
    for row, step in enumerate(steps):
        for station, link in enumerate(step.links):
            beams = np.array(list(link.probed_db)) - 1
            power[row, station, beams] = passes.power[row, station, beams]
    masked = replace(passes, power=power, beam=0 * passes.beam, blocked=1 - passes.blocked)
    rerun = [step for step, _ in replay_recording(masked, Controller(street_bundle))]
    assert extract_decisions(rerun) == extract_decisions(steps)


def test_corrupt_image_degrades_camera_with_one_alarm(controller, passes, tmp_path):
    (corrupt := tmp_path / "broken.jpg").write_bytes(b"\xff\xd8 cut short")
    steps = run_steps(
        controller, passes, range(8), lambda f: f | {passes.columns["camera"]: corrupt}
    )
    for step in steps:
        assert "camera" in step.degraded and "broken.jpg" in step.sensors["camera"].reason
        assert step.beam_sensors and "camera" not in step.beam_sensors + step.blockage_sensors
    assert ["camera" in (step.alarm or "") for step in steps] == [True] + [False] * 7
    assert_log_reproducible(controller)


@pytest.mark.parametrize(
    "frame",
    [
        None,
        7,
        {"lat": 33, "lon": [1, 2]},
        {},
        {"lat": "north", "lon": [], "camera": 3, "lidar": np.zeros(2), "radar": "\udcff"},
    ],
)
def test_no_usable_sensor_triggers_sweep_and_one_alarm(controller, passes, frame):
    steps = run_steps(controller, passes, range(6), lambda _: frame)
    for row, step in enumerate(steps):
        assert step.full_sweep and sorted(step.beams) == list(range(1, 65))
        assert (step.beam_sensors, step.blockage_sensors, step.p_blocked) == ((), (), None)
        assert step.serving_beam == passes.power[row, step.station - 1].argmax() + 1
    assert [bool(step.alarm) for step in steps] == [True] + [False] * 5
    assert steps[0].alarm.startswith("No usable sensor")
    assert_log_reproducible(controller)


@pytest.mark.parametrize("part", ["encode", "predict_beams", "predict_blockage", "predict_station"])
def test_model_failure_logs_fallback_and_recovers(controller, passes, monkeypatch, part):
    def raise_error(*_):
        raise RuntimeError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(Enwar, part, raise_error)
        steps = run_steps(controller, passes, range(4))
    assert all("out of memory" in step.fallbacks[0] and step.serving_beam for step in steps)
    assert [bool(step.alarm) for step in steps] == [True, False, False, False]
    assert all(step.full_sweep for step in steps) == (part == "encode")
    (after,) = run_steps(controller, passes, [4])
    assert after.beam_sensors and after.blockage_sensors and not after.fallbacks
    assert_log_reproducible(controller)


@pytest.mark.parametrize("answer", [lambda *_: 1 / 0, lambda *_: None, lambda _, b: {b[0]: -70}])
def test_step_continues_when_measure_fails(controller, passes, answer):
    step = controller.step(make_frame(passes, 0), answer)
    assert step.beam_sensors and step.serving_beam is None and not step.handover
    assert "probe of station 1" in step.fallbacks[0]


def test_running_loop_applies_exclusion_and_restore(controller, passes):
    (before,) = run_steps(controller, passes, [0])
    sensor, operator = before.blockage_sensors[0], SiteLog(controller.log.path)
    operator.exclude_sensor(sensor, timedelta(hours=1), "being cleaned")
    (during,) = run_steps(controller, passes, [1])
    operator.restore_sensor(sensor)
    (after,) = run_steps(controller, passes, [2])
    assert sensor in during.degraded and sensor not in during.beam_sensors + during.blockage_sensors
    assert "being cleaned" in " ".join(describe_step(during, controller.run)) and not during.alarm
    assert after.blockage_sensors == before.blockage_sensors


def test_handover_is_explained_verified_and_resumed(street_bundle, passes, tmp_path):
    with Controller(street_bundle, rule="paper", log=tmp_path / "log") as first:
        steps = run_steps(first, passes, range(7), gain=(1, 1e6))
    assert [(s.station, s.handover) for s in steps[3:6]] == [(1, False), (1, True), (2, False)]
    assert describe_step(steps[4], first.run)[0].startswith(
        "Handed over from station 1 to 2 because"
    )
    assert find_mismatches(steps[3].model_copy(update={"handover": True}), first.run) == [
        "handover"
    ]
    for resume, station in ((True, 2), (False, 1)):
        with Controller(street_bundle, log=tmp_path / "log", resume=resume) as rerun:
            assert run_steps(rerun, passes, [7])[0].station == station


def test_levels_are_marked_3gpp_estimates_without_probes(street_bundle, passes):
    neighbour_m = (*passes.position_m[2, :2].tolist(), 3.0)
    controller = Controller(street_bundle, rule="paper", neighbours=[neighbour_m])
    step = controller.step(make_frame(passes, 0))
    user_m = np.array([*passes.position_m[0, :2], 1.5])
    loss_db = compute_umi_path_loss_db(np.array(neighbour_m), user_m, 60, np.array(True))
    assert [link.estimated for link in step.links] == [True] * 3
    assert step.links[2].level_db == pytest.approx(-loss_db, abs=0.01)
    assert step.decision.target == 3 and "3GPP" in describe_step(step, controller.run)[0]
    assert step.beams[:3] == step.links[0].forecast[0] and step.probe_count == 0


def test_unselected_inputs_are_not_read_and_raise_no_alarm(street_bundle, passes):
    controller = Controller(street_bundle, inputs=["camera"])
    (step,) = run_steps(
        controller, passes, [0], lambda frame: frame | {"unit1_radar": "absent.npy"}
    )
    assert (step.beam_sensors, step.degraded, step.alarm) == (("camera",), (), None)
    assert_log_reproducible(controller)


@pytest.mark.parametrize(
    "wrong",
    [
        {"budget": 0},
        {"rule": "a4"},
        {"flagged_limit": 30},
        {"neighbours": [(1, 2)]},
        {"carrier_ghz": 6e10},
    ],
)
def test_invalid_settings_are_rejected_before_log_creation(street_bundle, tmp_path, wrong):
    with pytest.raises(BoresightError):
        Controller(street_bundle, log=tmp_path / "log", **wrong)
    assert not (tmp_path / "log").exists()


def test_blocked_probes_do_not_update_tracker(controller, passes, monkeypatch):
    updated, observe = [], StationTracker.observe_powers
    monkeypatch.setattr(
        StationTracker, "observe_powers", lambda *a: updated.append(a[0].number) or observe(*a)
    )
    monkeypatch.setattr(Enwar, "predict_blockage", lambda *_: (np.zeros((2, 5)), None))
    for row, power in enumerate([1.0] * 2 + [0.01] * 3):
        frame = make_frame(passes, row)
        step = controller.step(frame, lambda n, beams, p=power: dict.fromkeys(beams, (p, 1)[n - 1]))
    assert (updated.count(1), updated.count(2)) == (2, 5)
    assert [link.blocked_steps for link in step.links] == [3, 0]


def test_suspended_sensor_is_used_only_as_fallback(controller, passes, monkeypatch):
    monkeypatch.setattr(
        IncidentHistory, "get_suspension_reason", lambda _, s: "it keeps failing" * (s == "gps")
    )
    (with_others,) = run_steps(controller, passes, [0])
    (gps_only,) = run_steps(controller, passes, [1], lambda f: {"lat": f["lat"], "lon": f["lon"]})
    assert with_others.degraded == ("gps",) and "gps" not in with_others.beam_sensors
    assert gps_only.beam_sensors == ("gps",)
    assert_log_reproducible(controller)


def test_step_avoids_pytorch_and_preserves_thread_and_gc_settings(
    street_bundle, passes, monkeypatch
):
    def get_thread_counts():
        return torch.get_num_threads(), {p["filepath"]: p["num_threads"] for p in threadpool_info()}

    def measure_powers(_, beams):
        during.append(get_thread_counts())
        return dict.fromkeys(beams, 1.0)

    freeze_count, during, controller = gc.get_freeze_count(), [], Controller(street_bundle)
    before = get_thread_counts()
    monkeypatch.setattr(torch.nn.Module, "__call__", lambda *_: 1 / 0)
    step = controller.step(make_frame(passes, 0), measure_powers)
    assert step.beam_sensors and step.blockage_sensors and not step.fallbacks
    assert during == [before] * 2 and gc.get_freeze_count() <= freeze_count


@pytest.mark.parametrize(("names", "given"), [(["7", "-8"], [7, -8]), (["7", "08"], ["7", "08"])])
def test_row_index_is_integer_only_if_all_names_are_integers(controller, passes, names, given):
    rows = replace(passes.select(np.arange(2)), index=np.array(names))
    assert [step.index for step, _ in replay_recording(rows, controller)] == given
    assert [step.index for step in controller.log.get_steps(index=names[0])] == given[:1]


def test_replay_counts_truncated_files(street_bundle, passes, tmp_path):
    rows, truncated = passes.select(np.arange(5)), tmp_path / "cut.ply"
    truncated.write_bytes(Path(rows.files["lidar"].paths[0]).read_bytes()[:999])
    paths = np.where([0, 1, 0, 1, 0], str(truncated), rows.files["lidar"].paths)
    rows = replace(rows, files={**rows.files, "lidar": replace(rows.files["lidar"], paths=paths)})
    warnings = run_control_loop(
        street_bundle, rows, tmp_path / "steps.jsonl", LoopSettings()
    ).warnings
    assert warnings[-1].startswith("2 lidar files gave no reading") and "cut short" in warnings[-1]


def test_replay_rejects_data_without_model_sensors(street_bundle, passes, tmp_path):
    no_sensors = replace(passes, files={}, position_m=None)
    with pytest.raises(BoresightError, match="has no gps or camera or lidar or radar"):
        run_control_loop(street_bundle, no_sensors, tmp_path / "steps.jsonl", LoopSettings())
    assert not (tmp_path / "steps.jsonl").exists()


def test_initially_blocked_pass_is_reported_as_blocked(controller, passes, monkeypatch):
    monkeypatch.setattr(Enwar, "predict_blockage", lambda *_: (np.zeros((2, 5)), None))
    clear_rows = np.flatnonzero((passes.blocked == 0).all(axis=1))[:3].tolist()
    steps = run_steps(controller, passes, clear_rows[:2], gain=(0.003, 1))
    assert [[link.blocked_steps for link in step.links] for step in steps] == [[1, 0], [2, 0]]
    assert all(step.p_blocked > 0.5 for step in steps)
    (clear_step,) = run_steps(controller, passes, clear_rows[2:])
    assert (clear_step.links[0].blocked_steps, clear_step.p_blocked) == (0, 0)
    assert_log_reproducible(controller)


def test_initial_blockage_detector_learns_another_power_unit():
    reference = LinkReference(samples=(), low_level_db=-90, persistence=(0.9,))
    detector = InitialBlockageDetector(reference, blocked_db=6)
    for _ in range(60):
        detector.record_level(-120, None)
    for level_db, expected in ((-120, False), (-140, True)):
        detector.start_pass()
        detector.record_level(level_db, None)
        assert detector.is_blocked == expected


@pytest.mark.parametrize("rule", ["none", "auto"])
def test_disabled_rule_never_hands_over(street_bundle, passes, rule):
    assert street_bundle.handover.validation_gain_db is None  # too few validation steps
    with Controller(street_bundle, rule=rule) as controller:
        steps = run_steps(controller, passes, range(7), gain=(1, 1e6))
        assert {(step.station, step.handover) for step in steps} == {(1, False)}
        assert "handover is switched off" in describe_step(steps[-1], controller.run)[0]
        assert_log_reproducible(controller)


def test_out_of_area_fix_counts_as_missing(controller, passes):
    (step,) = run_steps(controller, passes, [0], lambda frame: frame | {"lon": -frame["lon"]})
    assert step.degraded == ("gps",) and step.position_m is None
    assert "not a position in the model's area" in step.alarm


@pytest.mark.parametrize("power", [0.0, np.nan])
def test_probes_without_signal_raise_alarm(controller, passes, power):
    step = controller.step(make_frame(passes, 0), lambda _, beams: dict.fromkeys(beams, power))
    assert "No probe has a positive power" in step.alarm


def test_running_controller_applies_rollback(street_bundle, passes):
    for _ in range(2):
        beam = replace(street_bundle.beam, card=street_bundle.card.model_copy())
        ModelStore().save(replace(street_bundle, beam=beam), "street")
    with Controller("street", rule="paper", resume=False) as controller:
        run_steps(controller, passes, range(6), gain=(1, 1e6))
        ModelStore().rollback("street")
        (step,) = run_steps(controller, passes, [6], gain=(1, 1e6))
        assert [run.version for run in controller.log.get_runs()] == [2, 1]
        assert (step.run, step.station) == (controller.run.id, 2)
