"""Tables that are not one step a row and one value a cell, and MATLAB and chunked HDF5 readings."""

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import boresight
from boresight import BoresightError
from boresight.data.sensors import raw
from boresight.data.sensors.lidar import find_objects
from tests.synthetic_logs import STATION, make_flight, write_tables

FLIGHT = make_flight(900)
POWER = np.eye(8)[[2, 5, 7]] + 0.125


def test_windows_in_rows_train_with_their_own_history_and_horizon(tmp_path):
    starts = np.array([start for start in range(895) if start % 100 < 90])
    columns = {
        f"{name}_{n + 1}": FLIGHT[name].to_numpy()[starts + n]
        for name in ("lat", "lon")
        for n in range(3)
    }
    columns |= {f"beam_{n + 1}": FLIGHT["beam"].to_numpy()[starts + n] for n in (3, 4)}
    recording = boresight.load(write_tables(tmp_path, windows=pd.DataFrame(columns)))
    assert (len(recording), len(set(recording.flight))) == (5 * 810, 9)  # overlaps stay together
    model = boresight.train(recording, family="nearest")
    assert (model.card.spec.history, model.card.spec.horizon) == (3, 2)
    assert model.card.validation.windows == 810


def test_single_step_suffix_keeps_label_header(tmp_path):
    table = pd.DataFrame({"unit1_pwr_1": POWER.tolist(), "unit1_beam_1": [3, 6, 8]})
    recording = boresight.load(write_tables(tmp_path, task=table))
    assert (recording.columns["label"], recording.codebook.size) == ("unit1_beam_1", 8)


def test_challenge_index_labels_last_step_and_extrapolates_fixes(tmp_path):
    for step in (1, 2):
        np.savetxt(tmp_path / f"gps{step}.txt", [52.4 + step / 1e5, -1.5])
    row = {f"unit1_rgb_{step}": f"./{step}.jpg" for step in (1, 2, 3, 4)}
    row |= {"unit2_loc_1": "./gps1.txt", "unit2_loc_2": "./gps2.txt", "unit1_beam": 9}
    recording = boresight.load(write_tables(tmp_path, index=pd.DataFrame([row])))
    assert (recording.sample_shape, recording.beam[:, 0].tolist()) == ((4, 0), [-1, -1, -1, 8])
    assert np.diff(recording.position_m[:, 1]) == pytest.approx(1.113, abs=0.001)
    assert recording.files["camera"].paths[2].endswith("3.jpg")


@pytest.mark.parametrize(
    "format_list",
    [list, np.array2string, lambda row: ";".join(map(str, row)), lambda row: tuple(row.tolist())],
)
def test_lists_in_cells_become_columns(tmp_path, format_list):
    columns = {"powers": POWER, "position": np.array([[52.4001, -1.5]] * 3)}
    table = pd.DataFrame(
        {name: [str(format_list(row)) for row in rows] for name, rows in columns.items()}
    )
    recording = boresight.load(write_tables(tmp_path, log=table))
    np.testing.assert_allclose(recording.get_full_powers(), POWER)
    assert recording.origin == (52.4001, -1.5)


def test_parquet_arrays_become_columns(tmp_path):
    pd.DataFrame(
        {"pwr": list(POWER), "pos": [[3.0, 40.0, 9.0], [9, 50, 9], [20, 60, 9]]}
    ).to_parquet(tmp_path / "a.parquet")
    recording = boresight.load(tmp_path)
    assert (recording.beam[:, 0].tolist(), recording.position_m[0].tolist()) == (
        [2, 5, 7],
        [3, 40, 9],
    )


def test_load_rejects_abbreviated_list(tmp_path):
    table = pd.DataFrame({"pwr": ["[1 2 3]", "[1 2 3]", "[1 ... 3]"]})
    with pytest.raises(BoresightError, match=r"line 4.*NumPy abbreviates"):
        boresight.load(write_tables(tmp_path, log=table))


def test_four_arrays_on_moving_station_form_one_codebook(tmp_path):
    north_m = np.arange(60) * 2.0
    table = pd.DataFrame({"unit1_overall-beam": np.full(60, 18)})
    for header, east_m, ahead_m in (("unit1_gps1", 0, 0), ("unit2_gps1", -3, 10)):
        lat, lon = STATION.to_geodetic(np.column_stack([np.full(60, east_m), north_m + ahead_m]))
        table[header] = np.column_stack([lat, lon]).tolist()
    for array in range(1, 5):
        np.savetxt(tmp_path / f"{array}.txt", POWER[0] * (1 + (array == 3)))
        table[f"unit1_pwr{array}"] = f"./{array}.txt"
    recording = boresight.load(write_tables(tmp_path, scenario=table))
    assert (recording.codebook, recording.power.shape) == (((32,), 0, None), (60, 1, 32))
    np.testing.assert_allclose(recording.position_m[:, :2], [[10, 3]] * 60, atol=0.01)


@pytest.mark.parametrize("convert_angle", [np.asarray, np.radians])
def test_mat_scan_becomes_points_that_survive_ground_removal(tmp_path, convert_angle):
    angle_deg = np.linspace(80, 100, 41)
    savemat(
        tmp_path / "scan.mat", {"data": np.column_stack([np.full(41, 8), convert_angle(angle_deg)])}
    )
    (detected,) = find_objects(raw.read("lidar", tmp_path / "scan.mat")).objects()
    assert detected.centre_m[:2] == pytest.approx([0, 8], abs=0.2)


def test_mat_radar_cube_round_trips_and_truncation_is_reported(tmp_path):
    cube = np.arange(512).reshape(4, 16, 8) * (1 + 1j)
    savemat(path := tmp_path / "radar.mat", {"frame": cube, "gain": 3})
    np.testing.assert_array_equal(raw.read("radar", path), cube)
    path.write_bytes(path.read_bytes()[:2000])
    assert raw.load("radar", path) is None


def test_hdf5_rows_are_read_once_per_chunk(tmp_path, monkeypatch):
    def write_clouds(scale):
        clouds = scale * np.arange(1, 10 * 6 * 3 + 1, dtype="f4").reshape(10, 6, 3)
        with h5py.File(tmp_path / "new.h5", "w") as file:
            file.create_dataset("points", data=clouds, chunks=(4, 3, 1), compression="gzip")
        (tmp_path / "new.h5").replace(tmp_path / "city.h5")
        return clouds

    selections, get_item = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(
        h5py.Dataset, "__getitem__", lambda self, key: selections.append(key) or get_item(self, key)
    )
    for scale in (1, 2):  # a replaced file is read again
        for row, cloud in enumerate(write_clouds(scale)):
            reading = raw.read("lidar", f"{tmp_path}/city.h5#points/{row}")
            np.testing.assert_array_equal(reading[:, :3], cloud)
    assert len(selections) == 2 * 3
    assert raw.load("lidar", f"{tmp_path}/city.h5#points/10") is None
