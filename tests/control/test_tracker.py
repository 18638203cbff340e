import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import boresight
from boresight import BoresightError
from boresight.control.tracking import replay
from boresight.control.tracking.baselines import SimulatedReports, build_offsets, replay_neighbours
from boresight.control.tracking.scores import find_drift_intervals
from boresight.models.registry import find_family
from boresight.radio.reports import ReportConditions
from boresight.tools.tracking import replay_tracking as track_tool
from tests.control.tracking_sites import compare_tracker


def run_live_tracker(tracker, table):
    """Return each row's probed beams, served beam and drift alarm, using the public interface."""
    steps = []
    for _, flight in table.groupby("seq_index"):
        tracker.reset()
        for row in flight.to_dict("records"):
            beams = tracker.propose({name: row[name] for name in ("lat", "lon", "height_m")})
            steps.append(
                (beams, tracker.observe({b: row[f"pwr_{b}"] for b in beams}), tracker.drifting)
            )
    return steps


def replay_table(model, table, budget=3.2):
    return compare_tracker(model, boresight.load(table)).run_tracker([budget])[0]


def test_tracker_outperforms_neighbour_baseline_with_fewer_probes(gps_model, new_flights):
    comparison = compare_tracker(gps_model, new_flights.select(np.arange(600)))
    (run,), baseline = (
        comparison.run_tracker([3.2]),
        comparison.run_baselines(3.2, 10)["neighbours_3"],
    )
    assert run.probe_counts.mean() <= 3.2 < baseline.probe_counts.mean()
    assert run.loss_db.mean() < min(baseline.loss_db.mean(), 0.05)
    assert len(set(run.probe_counts)) > 2
    assert not run.alarm.any()


def test_live_tracker_matches_replay(stored, gps_model, simulated, new_flights):
    table = pd.read_csv(simulated(seed=1)).head(450)
    live = run_live_tracker(boresight.Tracker(stored, budget=3.2), table)
    (run,) = compare_tracker(gps_model, new_flights.select(np.arange(450))).run_tracker([3.2])
    assert np.mean([served for _, served, _ in live] == run.served + 1) > 0.99


def test_tracker_ignores_unprobed_powers_and_labels(gps_model, new_flights, monkeypatch):
    recording, read_probes = new_flights.select(np.arange(200)), SimulatedReports.read_probes
    power = np.full_like(recording.power, 1e6)

    def record_probes(reports, rows, drone, beams):
        power[rows[drone], 0, beams] = recording.power[rows[drone], 0, beams]
        return read_probes(reports, rows, drone, beams)

    monkeypatch.setattr(SimulatedReports, "read_probes", record_probes)
    (run,) = compare_tracker(gps_model, recording).run_tracker([3.2])
    monkeypatch.setattr(SimulatedReports, "read_probes", read_probes)
    masked = replace(recording, power=power, beam=np.zeros_like(recording.beam))
    (masked_run,) = compare_tracker(gps_model, masked).run_tracker([3.2])
    assert (power == 1e6).mean() >= 1 - 3.2 / 64
    assert run.served.tolist() == masked_run.served.tolist()


@settings(derandomize=True, deadline=None, database=None, max_examples=8)
@given(st.floats(1, 80), st.integers(0, 99))
def test_tracker_respects_budget_for_random_powers(gps_model, budget, seed):
    tracker = boresight.Tracker(gps_model, budget, max_report_age_steps=0)
    rng, probe_count = np.random.default_rng(seed), 0
    for step in range(1, 120):
        fix = {"lat": 47 + rng.normal(0, 3e-4), "lon": 8 + rng.normal(0, 3e-4), "height_m": 40}
        beams = tracker.propose(fix if rng.random() < 0.8 else None)
        assert tracker.observe({beam: 10 ** rng.uniform(-3, 0) for beam in beams}) in beams
        probe_count += len(beams)
        assert len(set(beams)) == len(beams)
        assert probe_count <= budget * step + 64
        if rng.random() < 0.05:
            tracker.reset()


@pytest.mark.parametrize("fault", ["array:turned", "gps:offset", "gps:frozen", "gps:missing"])
def test_fault_raises_drift_alarm_and_sweeps_bound_loss(gps_model, simulated, fault):
    run = replay_table(gps_model, simulated(1200, 1, [f"{fault}:620:900"]))
    assert not run.alarm[:620].any()
    assert run.alarm[620:900].any()
    assert not run.alarm[1000:].any()
    assert (run.probe_counts[620:900] == 64).any()
    assert np.median(run.loss_db[620:900]) < 0.1
    assert 620 < int(find_drift_intervals(run)[0].first_index) < 900


def test_tracker_sweeps_after_large_level_drop(gps_model):
    tracker, fix = boresight.Tracker(gps_model), {"lat": 47.0001, "lon": 8, "height_ft": 130}
    best = tracker.propose(fix)[0]
    for level in [1.0] * 30 + [0.01]:
        tracker.observe({b: level / (1 + (b - best) ** 2 / 9) for b in tracker.propose(fix)})
    assert tracker.propose(fix) == list(range(1, 65))


def test_tracker_reports_invalid_calls(gps_model):
    tracker = boresight.Tracker(gps_model)
    with pytest.raises(BoresightError, match="propose first"):
        tracker.observe({3: 1.0})
    with pytest.raises(BoresightError, match="Give lat, lon, height_m"):
        tracker.propose({"lat": 47, "lon": 8})
    with pytest.raises(BoresightError, match="not dB"):
        tracker.observe(dict.fromkeys(tracker.propose(None), -60.0))
    with pytest.raises(BoresightError, match="at least 1"):
        boresight.Tracker(gps_model, budget=0.5)


def test_track_tool_recommends_tracker_and_writes_report(stored, simulated, edited, tmp_path):
    data = str(edited(simulated(seed=1), lambda t: t[t.index % 150 < 50]))
    report = tmp_path / "report.html"
    tracked = track_tool(data=data, model=stored, report=report)
    assert tracked.steps == 400 and "never saw" in tracked.split
    assert tracked.artifacts == [report, tracked.plot] and tracked.plot.stat().st_size
    assert str(tracked).startswith("Use the tracker, with a budget of")
    assert "2 dB of error and take effect 1 step later" in str(tracked)
    assert tracked.top1 < tracked.top3 <= tracked.top5 and tracked.overhead <= 3.2 / 64
    assert tracked.throughput_mbps > tracked.baselines["periodic_sweep"].throughput_mbps
    text = re.sub(r"<(style|img|meta)[^>]*>([^<]*</style>)?|<[^>]*>", "", report.read_text())
    assert text.index(tracked.recommendation) < text.index("Measurement overhead")
    assert not re.search(r"[a-z]_[a-z]", text)


def test_track_tool_keeps_current_scheme_if_exact_sweeps_are_free(stored, simulated, edited):
    data = str(edited(simulated(seed=1), lambda t: t[t.index % 150 < 30]))
    exact = {"error_db": 0, "delay_steps": 0, "sweep_period_steps": 1, "probe_us": 0}
    tracked = track_tool(data=data, model=stored, budget=1, **exact)
    assert tracked.baselines["periodic_sweep"].loss_db == 0 < tracked.loss_db
    assert str(tracked).startswith("Keep the current periodic sweep")


@pytest.mark.parametrize(("rows", "budget"), [(12, 3.2), (45, 1.0), (45, 2.5), (45, 70)])
def test_short_replay_respects_budget(gps_model, new_flights, rows, budget):
    short = new_flights.select(np.arange(rows))
    without_gps = replace(short, position_m=np.full_like(short.position_m, np.nan))  # needs a sweep
    (run,) = compare_tracker(gps_model, without_gps).run_tracker([budget])
    assert rows <= run.probe_counts.sum() <= budget * rows
    assert (run.probe_counts == 64).all() == (budget >= 64)


def test_replay_shards_and_budgets_are_independent(gps_model, new_flights, monkeypatch):
    monkeypatch.setattr(replay, "_SHARD_STEPS", 150)
    batched = compare_tracker(gps_model, new_flights.select(np.arange(300))).run_tracker([6, 2.5])[
        1
    ]
    (separate,) = compare_tracker(gps_model, new_flights.select(np.arange(150, 300))).run_tracker(
        [2.5]
    )
    assert batched.probe_counts[150:].tolist() == separate.probe_counts.tolist()
    assert batched.served[150:].tolist() == separate.served.tolist()


def test_neighbour_baseline_sweeps_then_tracks_best_beam(gps_model, new_flights):
    power = new_flights.power
    reports = SimulatedReports(10 * np.log10(power[:, 0]), new_flights.segment, ReportConditions(0))
    (run,) = replay_neighbours(reports, (64,), build_offsets([2], 1), [(64, 1.0)])
    for row in range(300):
        is_sweep = row % 150 % 64 == 0
        beams = np.arange(64) if is_sweep else run.served[row - 1] + np.array([-2, 0, 2])
        assert run.probe_counts[row] == len(beams)
        assert run.served[row] == beams[power[row, 0, beams].argmax()]


def test_track_tool_suggests_adapt_only_for_adaptable_model(stored, simulated, edited, monkeypatch):
    data = str(edited(simulated(1200, 1, ["gps:missing:620:900"]), lambda t: t[600:700]))
    assert "then adapt or retrain" in str(track_tool(data=data, model=stored))
    monkeypatch.setattr(find_family("geometric"), "members", 1)  # as an Enwar bundle's
    assert "then retrain" in str(track_tool(data=data, model=stored))
