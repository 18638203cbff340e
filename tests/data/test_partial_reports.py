"""Reports of the strongest beams, in every layout, and what training and scoring make of them."""

import re

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight.data.duplicates import find_duplicate_flights
from boresight.data.unreported_beams import complete_sweeps, estimate_powers
from boresight.radio.metrics import to_db
from tests.synthetic_logs import make_flight, to_report_lines, write_logs, write_tables

FLIGHT = make_flight(200)
LINES = to_report_lines(FLIGHT)
BEAMS, LEVELS = (LINES[name].to_numpy().reshape(-1, 4) for name in ("beam_id", "rsrp_dbm"))
SPARSE = LINES.pivot(index="time", columns="beam_id", values="rsrp_dbm").reindex(columns=range(32))
SPARSE = SPARSE.add_prefix("rsrp_").reset_index()
RANKED = pd.DataFrame(
    {"time": FLIGHT["time_s"]}
    | {f"ssb_id_{n + 1}": BEAMS[:, n] for n in range(4)}
    | {f"rsrp_{n + 1}": LEVELS[:, n] for n in range(4)}
)
LAYOUTS = {
    "shuffled lines": LINES.sample(frac=1, random_state=0),
    "RSRP index": LINES.assign(rsrp=LINES["rsrp_dbm"] + 156).drop(columns="rsrp_dbm"),
    "a stamp for each line": LINES.assign(time=LINES["time"] + np.arange(800) % 4 * 1e-4),
    "whole-second stamps": LINES.assign(time=(LINES["time"] + 1e-3) // 1),
    "a neighbouring cell": pd.concat([LINES.assign(pci=1), LINES[::4].assign(pci=2, beam_id=31)]),
    "a repeated line": pd.concat([LINES, LINES[:1]]),
    "sparse columns": SPARSE,
    "zeros for unreported beams": SPARSE.fillna(0),
    "a floor for unreported beams": SPARSE.fillna(-156),
    "columns only for reported beams": SPARSE.dropna(axis=1, how="all"),
    "the level after the beam number": SPARSE.rename(
        columns=lambda name: re.sub(r"rsrp_(\d+)", r"ssb\1_rsrp", name)
    ),
    "ranked columns": RANKED,
    "lists": FLIGHT[["time_s"]].assign(beam_ids=BEAMS.tolist(), rsrp_dbm=LEVELS.tolist()),
}


@pytest.fixture
def load(tmp_path):
    return lambda table: boresight.load(write_tables(tmp_path, log=table), beams=32, first_beam=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_same_reports(load, layout):
    recording = load(LAYOUTS[layout])
    expected_dbm = SPARSE.drop(columns="time").to_numpy()
    np.testing.assert_allclose(to_db(recording.get_reported_powers()) + 30, expected_dbm, atol=1e-3)
    assert (recording.step_s, recording.get_full_powers()) == (pytest.approx(0.1, abs=1e-4), None)
    label_dbm = expected_dbm[np.arange(200), recording.beam[:, 0]]
    np.testing.assert_array_equal(label_dbm, LEVELS[:, 0])


def test_lines_without_time_stamps_group_by_position(load):
    positions = {name: np.repeat(FLIGHT[name].to_numpy(), 4) for name in ("lat", "lon")}
    recording = load(LINES.drop(columns="time").assign(**positions))
    np.testing.assert_array_equal(np.sort(recording.power_beams[:, 0]), np.sort(BEAMS))


def test_lines_with_unknown_level_column_are_reported(load):
    assert "--column rsrp=COLUMN" in load(LINES.rename(columns={"rsrp_dbm": "Pegel"})).problems[0]


def test_differential_levels_count_in_2_db_steps(load):
    table = pd.DataFrame({"beam_1": [4], "rsrp_1": [-80], "beam_2": [5], "diff_rsrp_2": [3]})
    assert to_db(load(table).power[0, 0]) + 30 == pytest.approx([-80, -86])


def test_unreported_beam_is_bounded_by_weakest_report(load):
    recording = load(LINES.drop(index=3))
    bounds_dbm = to_db(recording.get_power_bounds()) + 30
    assert recording.power_beams[0, 0, 3] == -1
    assert bounds_dbm[:2, 0] == pytest.approx([LEVELS[0, 2], LEVELS[1, 3]])


def test_lines_of_every_beam_are_full_sweeps(tmp_path):
    lines = pd.DataFrame({"report_id": np.arange(36) // 12, "beam": np.arange(36) % 12})
    recording = boresight.load(write_tables(tmp_path, log=lines.assign(rsrp=-60 - lines["beam"])))
    assert recording.get_full_powers().shape == (3, 12)


def test_one_line_a_report_stays_a_log_of_labels(load):
    recording = load(LINES[::4])
    assert (len(recording), recording.power, recording.unused_columns) == (200, None, {"rsrp_dbm"})


def test_ties_follow_line_order_only_if_it_is_a_ranking(load):
    flight = make_flight(1500)
    lines = to_report_lines(flight, curvature_db=0.15)
    assert load(lines).beam[:, 0].tolist() == flight["beam"].tolist()
    by_number = lines.sort_values(["time", "rsrp_dbm", "beam_id"], ascending=[True, False, True])
    error = load(by_number).beam[:, 0] - flight["beam"]
    first_listed_error = by_number["beam_id"].to_numpy()[::4] - flight["beam"]
    assert np.abs(error).mean() < 0.6 * np.abs(first_listed_error).mean()


def test_estimate_powers_recovers_main_lobe_from_rounded_levels(load):
    flight = make_flight(1500)
    recording = load(to_report_lines(flight, curvature_db=0.3))
    level_db = to_db(estimate_powers(recording, np.arange(1500)))
    beam = recording.beam[:, 0]
    drop_db = (
        level_db.max(axis=1) - level_db[np.arange(1500), np.where(beam < 16, beam + 4, beam - 4)]
    )
    assert drop_db.mean() == pytest.approx(0.3 * 4**2, rel=0.15)


def test_complete_sweeps_keeps_reports_and_respects_bounds(load):
    recording = load(LINES)
    completed, (warning,) = complete_sweeps(recording)
    power, reported = completed.get_full_powers(), recording.get_reported_powers()
    np.testing.assert_array_equal(power[np.isfinite(reported)], reported[np.isfinite(reported)])
    assert ((power > 0) & (power <= recording.get_power_bounds())).all()
    assert "estimates" in warning


def test_rounded_reports_do_not_make_flights_duplicates(load):
    flights = [make_flight(seed=n).assign(time_s=lambda f, n=n: f.time_s + 100 * n) for n in (1, 2)]
    assert len(set(find_duplicate_flights(load(to_report_lines(pd.concat(flights)))))) == 2


def test_model_from_logs_states_estimated_loss(tmp_path):
    model = boresight.train(
        boresight.load(write_logs(tmp_path, make_flight(1500), 18)), family="nearest", horizon=1
    )
    evaluation = model.evaluate(boresight.load(write_logs(tmp_path, make_flight(400, seed=5))))
    assert evaluation.scores.top3 > 0.7
    assert 0 < evaluation.scores.loss_db_lower_bound <= evaluation.scores.loss_db
    assert "the loss is an estimate" in str(evaluation)
