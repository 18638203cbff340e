"""Several files as one recording: concatenation, the join by drone and time, and clock offsets."""

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight import BoresightError
from boresight.confinement import confine
from boresight.tools.data import inspect_data, list_columns
from boresight.tools.uploads import store_upload
from tests.synthetic_logs import (
    START_S,
    get_position_error_m,
    make_flight,
    to_fixes,
    to_report_lines,
    write_logs,
    write_tables,
)

FLIGHT = make_flight()
TABLE = FLIGHT.drop(columns="centre").assign(station_lat=52.4, station_lon=-1.5)


@pytest.mark.parametrize("table", [TABLE, TABLE.assign(flight=np.arange(600) // 200)])
def test_rotated_logs_equal_one_table(tmp_path, table):
    whole, *parts = write_tables(tmp_path, whole=table, late=table[250:], early=table[:250])
    assert boresight.load(parts).fingerprint == boresight.load(whole).fingerprint


def test_overlapping_logs_keep_each_row_once(tmp_path):
    recording = boresight.load(write_tables(tmp_path, early=TABLE[:300], late=TABLE[280:]))
    assert (len(recording), len(set(recording.segment))) == (600, 1)
    assert "20 rows repeat" in recording.problems[0]


def test_directory_keeps_equally_named_flights_apart_and_lists_skipped_files(tmp_path):
    days = {f"day{n}": make_flight(seed=n).drop(columns="centre").assign(flight=1) for n in (1, 2)}
    days["day2"]["time_s"] += 86_400
    write_tables(tmp_path, **days, copy=days["day1"], notes=pd.DataFrame({"weather": ["dry"]}))
    recording = boresight.load(tmp_path)
    assert set(recording.flight) == {"copy:1", "day2:1"}
    assert len(set(recording.index)) == 1200
    assert "day1.csv repeats copy.csv" in recording.problems[0]
    assert "left out: notes.csv" in recording.problems[1]


def test_files_share_one_beam_numbering(tmp_path):
    low, high = TABLE[:50].assign(beam=[0, 5] * 25), TABLE[100:150].assign(beam=[9, 40] * 25)
    recording = boresight.load(write_tables(tmp_path, low=low, high=high))
    assert recording.codebook == ((64,), 0, None)
    assert set(recording.beam[:, 0]) == {0, 5, 9, 40}


def test_full_sweeps_concatenate_with_partial_reports(tmp_path):
    sweeps = pd.DataFrame(np.eye(32)[:3] + 0.1).add_prefix("pwr_").assign(time=[1, 1.1, 1.2])
    paths = write_tables(tmp_path, sweeps=sweeps, reports=to_report_lines(FLIGHT[:2]))
    power = boresight.load(paths).get_reported_powers()
    assert np.isfinite(power).sum(axis=1).tolist() == [32, 32, 32, 4, 4]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (TABLE.assign(station_lat=52.41), "from sites 1,113 m apart"),
        (TABLE.drop(columns="height_m"), "do not both have heights"),
        (TABLE[["beam"]].assign(x=TABLE["lat"], y=1), "with local coordinates"),
    ],
)
def test_load_rejects_files_of_different_kinds(tmp_path, other, expected):
    with pytest.raises(BoresightError, match=expected):
        boresight.load(write_tables(tmp_path, first=TABLE, other=other))


@pytest.mark.parametrize("offset_s", [0, 18, -18, 7200, -3582, 19_800, 4.3, -137])
def test_join_recovers_clock_offset(tmp_path, offset_s):
    recording = boresight.load(*write_logs(tmp_path, FLIGHT, offset_s))
    assert recording.clock_offset_s == pytest.approx(offset_s, abs=0.11)
    assert get_position_error_m(recording, FLIGHT) < (0.05 if offset_s % 18 == 0 else 2)
    assert any("clock offset was applied" in text for text in recording.problems) == bool(offset_s)


def test_join_aligns_boot_clock(tmp_path):
    recording = boresight.load(write_logs(tmp_path, FLIGHT, 250 - START_S))
    assert recording.clock_offset_s == pytest.approx(250 - START_S, abs=0.11)


def test_join_aligns_time_of_day_with_dates(tmp_path):
    lines = to_report_lines(FLIGHT)
    lines["time"] = pd.to_datetime(lines["time"], unit="s").dt.round("ms").dt.strftime("%T.%f")
    paths = write_tables(tmp_path, gnb=lines, gps=to_fixes(FLIGHT, 18))
    assert boresight.load(paths).clock_offset_s == 18


def test_join_applies_no_offset_without_evidence(tmp_path):
    time_s = np.arange(-600, 1200) / 10
    straight = FLIGHT.assign(centre=4 + np.arange(600) / 25)
    fixes = pd.DataFrame({"time_s": START_S + time_s, "lat": 52.4, "lon": -1.5 + time_s / 7e4})
    paths = write_tables(tmp_path, gnb=to_report_lines(straight), gps=fixes)
    recording = boresight.load(paths)
    assert recording.clock_offset_s == 0
    assert any("no clock offset was applied" in text for text in recording.problems)
    assert boresight.load(paths, clock_offset_s=18).clock_offset_s == 18


def test_join_rejects_positions_of_another_day(tmp_path):
    with pytest.raises(BoresightError, match="No clock offset clearly aligns them"):
        boresight.load(write_logs(tmp_path, FLIGHT, 86_400))


def test_join_skips_gaps_and_stray_fixes(tmp_path):
    fixes = to_fixes(FLIGHT).drop(index=range(200, 300, 2))
    fixes.loc[400, "lat"] += 0.1
    recording = boresight.load(write_tables(tmp_path, gnb=to_report_lines(FLIGHT), gps=fixes))
    assert not recording.has_reading("gps")[202:297].any()
    assert get_position_error_m(recording.select(np.arange(300, 600)), FLIGHT[300:]) < 0.2


def test_join_matches_drones_by_file_name(tmp_path):
    flights = {7: FLIGHT, 12: make_flight(seed=1)}
    lines = pd.concat([to_report_lines(flight, ue_id=n) for n, flight in flights.items()])
    fixes = {f"gps_ue{n:02}": to_fixes(flight, 18) for n, flight in flights.items()}
    recording = boresight.load(write_tables(tmp_path, gnb=lines, **fixes))
    for number, flight in flights.items():
        assert get_position_error_m(recording.select(recording.drone == str(number)), flight) < 0.05
    with pytest.raises(BoresightError, match="match none of those"):
        boresight.load(write_tables(tmp_path, gnb=lines, gps=fixes["gps_ue07"]))


def test_column_options_apply_to_the_file_that_has_them(tmp_path):
    fixes = to_fixes(FLIGHT).rename(columns={"lat": "Breite", "lon": "Länge"})
    paths = write_tables(tmp_path, gnb=to_report_lines(FLIGHT), gps=fixes)
    columns = {"lat": "Breite", "lon": "Länge"}
    assert boresight.load(paths, columns=columns).sensors == ["gps", "sweeps"]
    assert "Breite" in [column.header for column in list_columns(data=str(tmp_path)).columns]
    with pytest.raises(BoresightError, match='None of the 2 files has a column "Best"'):
        boresight.load(paths, columns=columns, label="Best")


def test_confinement_covers_every_path(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    inside, outside = write_logs(shared, FLIGHT)[0], write_logs(tmp_path, FLIGHT)[1]
    confine([shared])
    try:
        assert inspect_data(data=str(inside)).rows == 600
        with pytest.raises(BoresightError, match="outside the folders"):
            inspect_data(data=[str(inside), str(outside)])
    finally:
        confine(None)


def test_uploads_to_one_dataset_form_one_recording(tmp_path):
    paths = write_logs(tmp_path, FLIGHT)
    uploads = [store_upload(path, path.name, "monday") for path in paths]
    assert boresight.load(uploads[-1].data).sensors == ["gps", "sweeps"]
    for dataset in ("monday", "../monday"):
        with pytest.raises(BoresightError, match=r"is in use|cannot be added"):
            store_upload(paths[0], paths[0].name, dataset)
