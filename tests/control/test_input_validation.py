"""Implausible fixes, and empty, misaddressed or late reports, in batch and on every live path."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight import BoresightError, Fleet, Forecaster, Tracker
from boresight.control.reports import AMBIGUOUS_REASON, NO_SIGNAL_REASON, UNCONFIRMED_STEP_REASON
from boresight.data.sensors.gps import FROZEN, OUT_OF_AREA, OUTLIER, REJECTION_REASONS
from tests.control.test_forecaster import POSITION_COLUMNS as FIX_COLUMNS
from tests.control.test_forecaster import assert_matches_predict
from tests.control.tracking_sites import compare_tracker

FIX = {"lat": 47.0001, "lon": 8.0, "height_m": 40.0}
ALL_BEAMS = list(range(1, 65))


@pytest.fixture
def flight(simulated):
    return pd.read_csv(simulated(seed=1)).head(150)


@pytest.mark.parametrize(
    ("corrupt", "status"),
    [
        (lambda table: table.assign(lon=-table.lon), OUT_OF_AREA),
        (lambda table: table.assign(lon=table.lon * 1e7), OUT_OF_AREA),
        (lambda table: table.assign(lon=table.lon + 720), OUT_OF_AREA),
        (lambda table: table.assign(lat=table.lat * 1e7), OUT_OF_AREA),
        (lambda table: table.assign(height_m=table.height_m * 1000), OUT_OF_AREA),
        (lambda table: table.assign(lat=table.lat[0], lon=table.lon[0]), FROZEN),
    ],
)
def test_forecaster_sweeps_on_implausible_fixes(gps_model, flight, corrupt, status):
    forecaster = Forecaster(gps_model)
    for fix in corrupt(flight.head(20))[FIX_COLUMNS].to_dict("records"):
        forecast = forecaster.step(fix)
        assert forecast.sweep_sets[0] == ALL_BEAMS and not forecast.chances.size
    assert forecast.lacking == forecast.rejected_inputs == {"gps": REJECTION_REASONS[status]}


def test_batch_and_live_reject_same_fixes(gps_model, flight, tmp_path):
    flight.loc[30, "lat"] += 3e-4
    flight.loc[50:55, "lon"] *= -1
    flight.loc[90:99, ["lat", "lon"]] = flight.loc[89, ["lat", "lon"]].to_numpy()
    assert_matches_predict(gps_model, flight, tmp_path)
    recording, warnings = gps_model.validate_recording(
        boresight.load(tmp_path / "flights.csv"), uses_gps=True
    )
    assert np.flatnonzero(recording.is_fix_rejected).tolist() == [
        30,
        *range(50, 56),
        *range(93, 100),
    ]
    for status in (OUT_OF_AREA, FROZEN, OUTLIER):
        assert any(REJECTION_REASONS[status] in warning for warning in warnings)


@pytest.mark.parametrize("columns", [["lat"], ["lat", "station_lat"]])
def test_predict_rejects_table_5_km_from_site(gps_model, flight, tmp_path, columns):
    flight[columns] += 0.045
    flight.to_csv(tmp_path / "far.csv", index=False)
    with pytest.raises(BoresightError, match=r"another site.* [45],\d{3} m") as caught:
        gps_model.predict(boresight.load(tmp_path / "far.csv"))
    assert caught.value.code == "another_site"


def test_tracker_loss_is_lower_with_outliers_than_without_gps(gps_model, new_flights):
    def compute_loss_db(position_m):
        recording = replace(new_flights, position_m=position_m).select(np.arange(600))
        return compare_tracker(gps_model, recording).run_tracker([3.2])[0].loss_db.mean()

    with_outliers_m = new_flights.position_m.copy()
    with_outliers_m[10::20, 0] += 10
    assert compute_loss_db(with_outliers_m) < compute_loss_db(with_outliers_m * np.nan)


def test_tracker_treats_rejected_fix_as_missing(gps_model):
    tracker = Tracker(gps_model)
    assert tracker.propose(FIX | {"lon": -8}) == Tracker(gps_model).propose(None) == ALL_BEAMS
    assert tracker.rejected_inputs == {"gps": REJECTION_REASONS[OUT_OF_AREA]}


@pytest.mark.parametrize(("power", "sweep_step"), [(0.0, 2), (np.nan, 4)])
def test_reports_without_signal_are_flagged_and_start_sweep(gps_model, flight, power, sweep_step):
    tracker, probe_counts = Tracker(gps_model, budget=20), []
    for fix in flight.head(15)[FIX_COLUMNS].to_dict("records"):
        beams = tracker.propose(fix)
        tracker.observe(dict.fromkeys(beams, power))
        probe_counts.append(len(beams))
        assert tracker.rejected_inputs == {"powers": NO_SIGNAL_REASON}
    assert probe_counts.index(64) + 1 == sweep_step
    assert tracker.drifting


def test_tracker_rejects_wrong_beam_keys_and_accepts_retry(gps_model):
    tracker = Tracker(gps_model)
    beams = tracker.propose(FIX)
    for keys in ([beam - 1 for beam in beams], range(1, len(beams) + 1)):
        with pytest.raises(BoresightError, match="but the proposal has"):
            tracker.observe(dict.fromkeys(keys, 1.0))
    assert tracker.observe({beam: beam for beam in beams}) == max(beams)


def test_tracker_rejects_late_report(gps_model):
    tracker = Tracker(gps_model)
    first_beams, second_beams = tracker.propose(FIX), tracker.propose(FIX)
    late_report = {beam: float(beam == first_beams[-1]) for beam in first_beams}
    with pytest.raises(BoresightError, match="for step 1, but the open proposal is step 2"):
        tracker.observe(late_report, step=1)
    assert tracker.observe(late_report) == second_beams[0] != first_beams[-1]
    assert tracker.rejected_inputs == {"powers": AMBIGUOUS_REASON}
    assert tracker.observe({beam: beam for beam in second_beams}) == max(second_beams)
    assert tracker.rejected_inputs == {}


def test_lost_report_discards_at_most_one_later_report(gps_model):
    tracker, rejections, is_best_served = Tracker(gps_model, budget=64), [], []
    tracker.propose(FIX)
    for _ in range(3):
        beams = tracker.propose(None)
        is_best_served.append(tracker.observe({beam: beam for beam in beams}) == max(beams))
        rejections.append(tracker.rejected_inputs)
    # Identical sweeps cannot show whether one report was lost or every report is late.
    assert rejections == [{"powers": AMBIGUOUS_REASON}, *[{"step": UNCONFIRMED_STEP_REASON}] * 2]
    assert is_best_served == [False, True, True]
    tracker.propose(FIX)
    assert tracker.observe({beam: 65 - beam for beam in tracker.propose(FIX)}, tracker.step) == 1


def test_fleet_rejects_late_report(gps_model):
    fleet = Fleet(gps_model, budget=64)
    first, second = (fleet.propose({"drone": ["a"]}) for _ in range(2))
    with pytest.raises(BoresightError, match="for step 1"):
        fleet.observe(first.beam, first.step)
    assert fleet.observe(first.beam).rejected_inputs == {"a": {"powers": AMBIGUOUS_REASON}}
    assert fleet.observe(second.beam).beam.tolist() == [64]


def propose_for_one_drone(fleet, fix):
    return fleet.propose({"drone": ["a"]} | {name: [value] for name, value in fix.items()})


@pytest.mark.parametrize("delay_steps", [1, 3])
def test_constant_report_delay_flags_every_report(gps_model, flight, delay_steps):
    fleet, tracker, fleet_reports, tracker_reports = Fleet(gps_model), Tracker(gps_model), [], []
    fixes, powers = flight[FIX_COLUMNS].to_dict("records"), flight.filter(like="pwr_").to_numpy()
    for fix, power in zip(fixes, powers, strict=True):
        fleet_reports.append(power[propose_for_one_drone(fleet, fix).beam - 1])
        tracker_reports.append({beam: power[beam - 1] for beam in tracker.propose(fix)})
        if len(fleet_reports) > delay_steps:
            served = fleet.observe(fleet_reports.pop(0))
            assert served.rejected_inputs["a"]["powers"] == AMBIGUOUS_REASON
            tracker.observe(tracker_reports.pop(0))
            assert tracker.rejected_inputs.keys() & {"powers", "step"}


@pytest.mark.parametrize("lost_count", [1, 5])
@pytest.mark.parametrize(("budget", "fix"), [(3.2, FIX), (64, {})])
def test_fleet_recovers_one_step_after_lost_reports(gps_model, budget, fix, lost_count):
    fleet = Fleet(gps_model, budget)
    for _ in range(lost_count):
        propose_for_one_drone(fleet, fix)
    fleet.observe(propose_for_one_drone(fleet, fix).beam)
    for _ in range(3):
        beams = propose_for_one_drone(fleet, fix).beam
        served = fleet.observe(beams)
        assert "powers" not in served.rejected_inputs.get("a", {})
        assert served.beam.tolist() == [beams.max()]
    assert len(beams) == len(set(beams))


def test_tracker_clears_flag_once_beams_identify_proposal(gps_model, flight):
    tracker, is_flagged = Tracker(gps_model), []
    fixes, powers = flight[FIX_COLUMNS].to_dict("records"), flight.filter(like="pwr_").to_numpy()
    unanswered = set(tracker.propose(fixes[0]))
    for fix, power in zip(fixes[1:], powers[1:], strict=True):
        beams = set(tracker.propose(fix))
        beams = beams if is_flagged else beams & unanswered  # the first report fits both proposals
        tracker.observe({beam: power[beam - 1] for beam in beams})
        is_flagged.append(bool(tracker.rejected_inputs.keys() & {"powers", "step"}))
    assert is_flagged[0] and not any(is_flagged[20:])


@pytest.mark.parametrize(("lat", "power"), [(470001000, -60), ("north", "weak"), (np.inf, np.inf)])
def test_fleet_isolates_invalid_values_per_drone(gps_model, lat, power):
    fleet, tracker = Fleet(gps_model), Tracker(gps_model)
    fixes = {name: [value] * 2 for name, value in FIX.items()} | {"lat": [lat, FIX["lat"]]}
    probes = fleet.propose(fixes | {"drone": ["faulty", "healthy"]})
    healthy_beams = tracker.propose(FIX)
    assert probes.beam.tolist() == ALL_BEAMS + healthy_beams
    served = fleet.observe([power, *probes.beam[1:].tolist()])
    assert served.beam[1] == max(healthy_beams)
    assert served.rejected_inputs == {
        "faulty": {
            "gps": REJECTION_REASONS[OUT_OF_AREA],
            "powers": "powers[0] is not a finite linear power of 0 or more.",
        }
    }


def test_served_beam_feedback_widens_miscalibrated_sweep_set(gps_model, flight):
    power, best_beam = flight.filter(like="pwr_").to_numpy(), flight.beam.to_numpy()
    biased_fixes = flight.assign(lon=flight.lon + 1e-4)[FIX_COLUMNS].to_dict("records")

    def measure_coverage(has_feedback):
        forecaster, served_beam, hits = Forecaster(gps_model), None, []
        for next_row, fix in enumerate(biased_fixes[:-1], 1):
            forecast = forecaster.step(fix, served_beam=served_beam if has_feedback else None)
            served_beam = max(forecast.sweep_sets[0], key=lambda beam: power[next_row, beam - 1])
            hits.append(served_beam == best_beam[next_row])
        return np.mean(hits[30:])

    assert measure_coverage(has_feedback=False) < 0.5
    assert measure_coverage(has_feedback=True) > 0.9
    with pytest.raises(BoresightError, match="served_beam is 0"):
        Forecaster(gps_model).step(FIX, served_beam=0)
