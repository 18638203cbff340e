"""Base-station logs at scale: accuracy from partial reports, and the cost of reading."""

# ruff: noqa: T201

import json
import subprocess
import sys
import time

import h5py
import numpy as np
import pandas as pd
import pytest

import boresight
from boresight.data.sensors import raw
from tests.measured.protocol import DRONE_FOLDS

pytestmark = pytest.mark.full
MIDNIGHT_S = 1_778_544_000


def write_logs(table, directory, is_ranked):
    """Write `table` as best-4 reports in whole dBm, and as 5 Hz fixes on GPS time."""
    power = table.filter(like="pwr_").to_numpy()
    best = np.argsort(-power, axis=1)[:, :4]
    best = best if is_ranked else np.sort(best, axis=1)
    level_dbm = 10 * np.log10(np.take_along_axis(power, best, axis=1)) - 60
    reports = {
        "time": np.repeat(MIDNIGHT_S + table["time_s"], 4),
        "ue_id": 1,
        "beam_id": best.ravel() + 1,
        "rsrp_dbm": level_dbm.round().ravel().astype(int),
    }
    pd.DataFrame(reports).to_csv(directory / "gnb.csv", index=False)
    tracks = []
    for _, flight in table.groupby("seq_index"):
        time_s = np.arange(flight["time_s"].min(), flight["time_s"].max() + 0.2, 0.2)
        columns = ("lat", "lon", "height_ft")
        track = {name: np.interp(time_s, flight["time_s"], flight[name]) for name in columns}
        stamps = pd.to_datetime(MIDNIGHT_S + time_s + 18, unit="s").round("ms")
        tracks.append(pd.DataFrame({"gps_time": stamps, **track}))
    pd.concat(tracks).to_csv(directory / "gps.csv", index=False)
    return boresight.load(directory / "gnb.csv", directory / "gps.csv")


def test_best_4_log_trains_within_3_points_of_clean_table(real_data, tmp_path):
    table = pd.read_csv(real_data / "scenario23.csv")
    clean = boresight.load(real_data / "scenario23.csv")
    is_test = np.isin(clean.flight.astype(int), DRONE_FOLDS[1])
    test, is_test_line = clean.select(is_test), table["seq_index"].isin(DRONE_FOLDS[1])
    expected = boresight.train(clean.select(~is_test)).evaluate(test).scores
    print(f"\nclean table: top-1 {expected.top1:.4f}, top-3 {expected.top3:.4f}")
    for is_ranked in (True, False):
        log = write_logs(table[~is_test_line], tmp_path, is_ranked)
        assert log.clock_offset_s == 18
        model = boresight.train(log)
        scores = model.evaluate(test).scores
        estimate = model.evaluate(write_logs(table[is_test_line], tmp_path, is_ranked)).scores
        print(
            f"lines in order of {'strength' if is_ranked else 'beam number'}, "
            f"{model.card.spec.family}: top-1 {scores.top1:.4f}, top-3 {scores.top3:.4f}, loss "
            f"{scores.loss_db:.2f} dB; from the reports alone, {estimate.loss_db:.2f} dB, and at "
            f"least {estimate.loss_db_lower_bound:.2f} dB"
        )
        assert scores.top3 >= expected.top3 - 0.03


MEASURE_LOAD = """
import json, sys, time
from boresight.tools.data import inspect_data

summary = inspect_data(data=sys.argv[1:])
peak_kib = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(json.dumps([time.process_time(), int(peak_kib), summary.rows, summary.clock_offset_s]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak memory is read from /proc")
def test_million_report_lines_read_within_10_s_and_1_gb(tmp_path):
    def compute_east_m(time_s, drone):
        return 40 * np.sin(time_s / 17 + drone) + 25 * np.sin(time_s / 41 + 2 * drone)

    rng, report = np.random.default_rng(0), np.arange(250_000)
    time_s, drone = report // 5 / 10, report % 5
    centre = 32 + 28 * np.sin(np.arctan2(compute_east_m(time_s, drone), 50))
    beams = np.floor(centre)[:, None] + np.arange(-1, 3)
    level_dbm = -70 - (beams - centre[:, None]) ** 2 + rng.normal(size=beams.shape)
    reports = {
        "time": np.repeat(pd.to_datetime(MIDNIGHT_S + time_s, unit="s").round("ms"), 4),
        "ue_id": np.repeat(drone, 4),
        "beam_id": beams.ravel().astype(int),
        "rsrp_dbm": level_dbm.round().ravel().astype(int),
    }
    pd.DataFrame(reports).to_csv(tmp_path / "gnb.csv", index=False)
    time_s, drone = report[:125_000] // 5 / 5, drone[:125_000]
    lon = 8 + compute_east_m(time_s, drone) / 75_900
    fixes = {"time": MIDNIGHT_S + time_s + 18, "ue_id": drone, "lat": 47.000451, "lon": lon}
    pd.DataFrame(fixes).to_csv(tmp_path / "gps.csv", index=False)

    command = [sys.executable, "-c", MEASURE_LOAD, tmp_path / "gnb.csv", tmp_path / "gps.csv"]
    cpu_s, peak_kib, row_count, offset_s = json.loads(subprocess.check_output(command))
    print(f"\n1,000,000 lines and 125,000 fixes: {cpu_s:.1f} CPU s, {peak_kib / 1024:.0f} MiB")
    assert (row_count, offset_s) == (250_000, 18)
    assert cpu_s < 10
    assert peak_kib * 1024 < 1e9


@pytest.mark.parametrize(
    ("sensor", "shape", "dtype"), [("lidar", (10_000, 3), "f4"), ("camera", (224, 224, 3), "u1")]
)
def test_chunked_hdf5_reads_10_times_faster_than_by_row(tmp_path, sensor, shape, dtype):
    path, row_count = tmp_path / "city.h5", 2000
    with h5py.File(path, "w") as file:  # h5py's automatic chunks, as in the public generator
        dataset = file.create_dataset("rows", (row_count, *shape), dtype, compression="gzip")
        read_count = 2 * dataset.chunks[0]
        dataset[:read_count] = np.random.default_rng(0).uniform(1, 64, (read_count, *shape))
    started_s = time.process_time()
    for row in range(8):
        with h5py.File(path) as file:
            expected = file["rows"][row]
    by_row_ms = 1000 * (time.process_time() - started_s) / 8
    started_s = time.process_time()
    readings = [raw.read(sensor, f"{path}#rows/{row}") for row in range(read_count)]
    by_chunk_ms = 1000 * (time.process_time() - started_s) / read_count
    print(f"\n{sensor}: {by_row_ms:.1f} ms a row by row, {by_chunk_ms:.2f} ms by chunk")
    np.testing.assert_array_equal(readings[7][..., :3], expected)
    assert by_chunk_ms < by_row_ms / 10
