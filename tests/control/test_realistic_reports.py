"""Tracking on noisy, delayed and partial reports, without GPS, and with other codebooks."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight import BoresightError, Fleet, Tracker
from boresight.control.tracking.loop import TrackingLoop
from boresight.control.tracking.settings import TrackerSettings
from boresight.models.sweep_database import SweepDatabase
from boresight.models.training.splits import HELD_OUT_FOLD
from boresight.radio.link import LinkBudget
from boresight.radio.reports import ReportConditions
from tests.control.tracking_sites import compare_tracker, keep_best_reports, replace_codebook

NOISY = ReportConditions()
FIX_COLUMNS = ["lat", "lon", "height_m"]


@pytest.fixture(scope="module")
def short_flights(new_flights):
    return new_flights.select(np.arange(300))


def replay_loss_db(model, recording, conditions=NOISY, budget=3.2, **settings):
    (run,) = compare_tracker(model, recording, conditions, **settings).run_tracker([budget])
    return np.nanmean(run.loss_db)


def replace_sweeps(model, training):
    """Return `model` with the tracker's data from `training`, without training a network."""
    sweeps = SweepDatabase.from_tensors(SweepDatabase.fit(training).to_tensors())
    site = model.card.site.model_copy(update={"codebook": training.codebook})
    card = model.card.model_copy(update={"site": site})
    return replace(model, card=card, sweep_databases={HELD_OUT_FOLD: sweeps})


@pytest.mark.parametrize("conditions", [NOISY, ReportConditions(4), ReportConditions(2, 0.5)])
def test_tracker_outperforms_baselines_and_learns_error(gps_model, short_flights, conditions):
    comparison = compare_tracker(gps_model, short_flights, conditions, delay_steps=1)
    (run,), baselines = comparison.run_tracker([3.2]), comparison.run_baselines(3.2, 10)
    assert {"predictor", "filtered_neighbours", "fixed_subset"} <= baselines.keys()
    assert np.nanmean(run.loss_db) < min(np.nanmean(item.loss_db) for item in baselines.values())
    random_db = conditions.error_db * np.sqrt(1 - conditions.offset_share)
    assert run.error_db[-50:].mean() == pytest.approx(random_db, rel=0.3)


def test_choice_is_scored_at_serving_step_within_flight(gps_model, short_flights):
    comparison = compare_tracker(gps_model, short_flights, delay_steps=2)
    run, level_db = (
        comparison.run_baselines(3.2, 1)["periodic_sweep"],
        10 * np.log10(short_flights.power[:, 0]),
    )
    assert np.flatnonzero(np.isnan(run.loss_db)).tolist() == [148, 149, 298, 299]
    expected_db = (
        level_db[2:150].max(axis=1) - level_db[np.arange(2, 150), level_db[:148].argmax(1)]
    )
    assert run.loss_db[:148] == pytest.approx(expected_db, abs=1e-4)


def test_delay_steps_serves_future_beam(gps_model, short_flights):
    current, ahead = (
        compare_tracker(gps_model, short_flights, delay_steps=delay).run_tracker([3.2])[0]
        for delay in (0, 4)
    )
    assert np.nanmean(ahead.loss_db) < np.nanmean(replace(current, delay_steps=4).loss_db) / 2


def test_switch_cost_reduces_switches(gps_model, short_flights):
    free, costly = (
        compare_tracker(gps_model, short_flights, NOISY, switch_cost_db=cost).run_tracker([3.2])[0]
        for cost in (0, 1)
    )
    assert np.count_nonzero(np.diff(costly.served)) < 0.7 * np.count_nonzero(np.diff(free.served))


def test_dbm_reports_respect_probe_cap_and_report_age(gps_model, simulated):
    table = pd.read_csv(simulated(seed=1)).head(100)
    level_dbm = NOISY.add_error(30 + 10 * np.log10(table.filter(like="pwr_").to_numpy()))
    settings = {"delay_steps": 1, "max_probes": 4, "max_report_age_steps": 2}
    tracker, linear = (
        Tracker(gps_model, power_unit="dbm", **settings),
        Tracker(gps_model, **settings),
    )
    fleet, history = Fleet(gps_model, power_unit="dbm", **settings), []
    for fix, levels in zip(table[FIX_COLUMNS].to_dict("records"), level_dbm.tolist(), strict=True):
        history.append(beams := tracker.propose(fix))
        assert len(beams) <= 4 and linear.propose(fix) == beams
        fleet.propose({"drone": ["a"]} | {name: [value] for name, value in fix.items()})
        served = tracker.observe({beam: levels[beam - 1] for beam in beams})
        assert served in sum(history[-3:], [])  # noqa: RUF017
        assert served == linear.observe({beam: 10 ** (levels[beam - 1] / 10) for beam in beams})
        assert [served] == fleet.observe([levels[beam - 1] for beam in beams]).beam.tolist()
    assert 1 < tracker.error_db < 3


@pytest.mark.parametrize(
    "setting", [{"power_unit": "watt"}, {"delay_steps": -1}, {"max_probes": 0}, {"delay": 1}]
)
def test_invalid_setting_is_named(gps_model, setting):
    with pytest.raises(BoresightError, match=f"{next(iter(setting))} is"):
        Tracker(gps_model, **setting)


def test_tracker_learns_site_from_best_4_reports(gps_model, flights, short_flights):
    model = replace_sweeps(gps_model, keep_best_reports(flights.select(np.arange(750))))
    assert model.sweep_databases[HELD_OUT_FOLD].is_estimated
    full_db = replay_loss_db(gps_model, short_flights, delay_steps=1)
    assert replay_loss_db(model, short_flights, delay_steps=1) < full_db + 0.1


def test_tracker_without_gps_outperforms_fixed_subset(gps_model, flights, short_flights):
    model = replace_sweeps(gps_model, replace(flights, position_m=None))
    recording, best_4 = replace(short_flights, position_m=None), ReportConditions(report_beams=4)
    comparison = compare_tracker(model, recording, best_4, max_probes=8)
    (run,), baseline = comparison.run_tracker([8]), comparison.run_baselines(8, 10)["fixed_subset"]
    assert run.probe_counts.max() == 8 and not run.alarm.any()
    assert run.loss_db.mean() < min(baseline.loss_db.mean(), 0.25)
    assert replay_loss_db(model, recording, best_4, 8, fixed_probes=True) < baseline.loss_db.mean()
    tracker = Tracker(model, 8, fixed_probes=True)
    assert tracker.propose(None) == tracker.propose({"lat": 47}) != []


def test_predictor_gives_motion_prior(gps_model, flights, simulated, short_flights):
    """The stored sweeps have no GPS map here, so only the network can use the positions."""
    model = replace_sweeps(gps_model, replace(flights, position_m=None))
    has_window = np.arange(len(short_flights)) % 150 >= model.card.spec.history
    losses_db = []
    for is_used in (False, True):
        comparison = compare_tracker(
            model, short_flights, NOISY, delay_steps=1, use_predictor=is_used
        )
        losses_db.append(np.nanmean(comparison.run_tracker([1])[0].loss_db[has_window]))
    assert losses_db[1] < losses_db[0] / 2
    table, tracker = pd.read_csv(simulated(seed=1)).head(30), Tracker(model, use_predictor=True)
    for fix in table[FIX_COLUMNS].to_dict("records"):
        served = tracker.observe(dict.fromkeys(tracker.propose(fix)))  # every probe fails
    assert abs(served - table["beam"].iloc[-1]) <= 4


def test_camera_frames_locate_beam_without_fix_or_report(street_bundle, street):
    frames = [{"camera": path} for path in boresight.load(street).files["camera"].paths[:8]]
    tracker, fleet = Tracker(street_bundle, max_probes=3), Fleet(street_bundle, max_probes=3)
    blind, forecaster = Tracker(street_bundle, max_probes=3), boresight.Forecaster(street_bundle)
    for frame in frames:
        beams, blind_beams = tracker.propose(frame), blind.propose(None)
        assert fleet.propose({"drone": [1], "camera": [frame["camera"]]}).beam.tolist() == beams
        forecast = forecaster.step(frame)
    assert forecast.inputs == ("camera",) and beams != blind_beams
    tracker.propose({"camera": "missing.jpg"})
    assert "camera" in tracker.rejected_inputs


@pytest.mark.parametrize(
    ("axes", "element_counts"),
    [
        ((24,), (16,)),
        ((1024,), (32,)),
        ((6, 8), (4, 8)),
        ((32, 32), (16, 16)),
        ((64, 64), (16, 16)),
    ],
)
def test_tracker_supports_other_codebooks(gps_model, flights, short_flights, axes, element_counts):
    model = replace_sweeps(gps_model, replace_codebook(flights, axes, element_counts))
    sweeps = model.sweep_databases[HELD_OUT_FOLD]
    assert sweeps.axes == axes
    tracemalloc.start()
    TrackingLoop(sweeps, TrackerSettings())
    peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print(f"Start-up memory for {axes}: {peak_mb:.0f} MB")  # noqa: T201
    assert peak_mb < 150
    recording = replace_codebook(short_flights, axes, element_counts)
    assert replay_loss_db(model, recording, delay_steps=1) < 0.5


def test_reports_keep_strongest_probes():
    level_db, report = np.array([1.0, 3, 2, 5, np.nan, 4, 6]), np.array([0, 0, 0, 1, 2, 2, 2])
    kept_db = ReportConditions(report_beams=2).keep_strongest(level_db, report)
    np.testing.assert_array_equal(kept_db, [np.nan, 3, 2, 5, np.nan, 4, 6])


def test_throughput_excludes_probe_time_and_outage():
    link = LinkBudget(noise_db=-90, bandwidth_hz=1e6, outage_snr_db=0, probe_share=0.1)
    level_db = np.array([-90 + 10 * np.log10(15), -91, 0])
    rate_bps = link.compute_throughput_bps(level_db, np.array([5, 0, 0]))
    assert rate_bps == pytest.approx([0.5 * 0.75 * 4e6, 0, 7.4e6])
