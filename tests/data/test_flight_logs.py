"""Flight logs in each supported format, and the unit and datum of heights."""

import struct
from functools import reduce
from operator import xor

import numpy as np
import pandas as pd
import pytest

import boresight
from boresight import BoresightError
from boresight.control.frontend import FrameReader
from tests.synthetic_logs import START_S, get_position_error_m, make_flight, write_tables

FLIGHT = make_flight(100, step_s=0.2)
GROUND_M = 412.0
STAMPS = pd.to_datetime(FLIGHT["time_s"], unit="s").dt.round("ms")
BOOT_US = (np.arange(100) * 200_000 + 93_000_000).tolist()
LAT_E7, LON_E7 = ((FLIGHT[name] * 1e7).round().astype(int) for name in ("lat", "lon"))
ALTITUDE_MM = ((GROUND_M + FLIGHT["height_m"]) * 1000).round().astype(int)


def write_airdata(path):
    columns = {
        "time(millisecond)": np.arange(100) * 200 + 700,
        "datetime(utc)": STAMPS.dt.floor("s"),
        "latitude": FLIGHT["lat"],
        "longitude": FLIGHT["lon"],
        "altitude_above_seaLevel(feet)": ALTITUDE_MM / 304.8,
        "altitude(feet)": ALTITUDE_MM / 304.8,
        "height_above_takeoff(feet)": FLIGHT["height_m"] / 0.3048,
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def write_px4_csv(path):
    utc_us = (FLIGHT["time_s"] * 1e6).round().astype(int).mask(FLIGHT.index < 3, 0)
    columns = {"timestamp": BOOT_US, "time_utc_usec": utc_us, "lat": LAT_E7, "lon": LON_E7}
    pd.DataFrame(columns | {"alt": ALTITUDE_MM, "fix_type": 3}).to_csv(path, index=False)


def write_gpx(path):
    points = (
        f'<trkpt lat="{row.lat}" lon="{row.lon}"><ele>{GROUND_M + row.height_m}</ele>'
        f"<time>{stamp.isoformat()}Z</time></trkpt>"
        for row, stamp in zip(FLIGHT.itertuples(), STAMPS, strict=True)
    )
    header = '<?xml version="1.0" encoding="UTF-8"?><gpx xmlns="http://www.topografix.com/GPX/1/1">'
    path.write_text(f"{header}<trk><trkseg>{''.join(points)}</trkseg></trk></gpx>")


def write_nmea(path):
    lines = ["$GPGGA,000000.00,0000.0,N,00000.0,E,1,08,1.0,0.0,M,,M,,*00"]  # a wrong checksum
    for row, stamp in zip(FLIGHT.itertuples(), STAMPS, strict=True):
        clock = f"{stamp:%H%M%S.%f}"[:-4]
        position = f"52{row.lat % 1 * 60:09.6f},N,001{-row.lon % 1 * 60:09.6f},W"
        for body in (
            f"GNGGA,{clock},{position},1,12,0.8,{GROUND_M + row.height_m:.2f},M,47.0,M,,",
            f"GNRMC,{clock},A,{position},5.0,90.0,{stamp:%d%m%y},,,A",
        ):
            lines.append(f"${body}*{reduce(xor, body.encode()):02X}")
    path.write_text("\r\n".join(lines))


def write_ulog(path):
    def pack_message(kind, payload):
        return struct.pack("<Hc", len(payload), kind) + payload

    fields = b"uint64_t timestamp;uint64_t time_utc_usec;int32_t lat;int32_t lon;int32_t alt;"
    content = b"ULog\x01\x12\x35\x01" + bytes(8)
    content += pack_message(b"F", b"vehicle_gps_position:" + fields)
    content += pack_message(b"A", bytes(3) + b"vehicle_gps_position")
    for values in zip(
        BOOT_US, STAMPS.dt.as_unit("us").astype(int), LAT_E7, LON_E7, ALTITUDE_MM, strict=True
    ):
        content += pack_message(b"D", struct.pack("<HQQiii", 0, *values))
    path.write_bytes(content)


def write_tlog(path):
    dialect = pytest.importorskip("pymavlink.dialects.v20.common")
    link, content = dialect.MAVLink(None, srcSystem=1), b""
    for time_s, lat, lon, altitude_mm in zip(
        FLIGHT["time_s"], LAT_E7, LON_E7, ALTITUDE_MM, strict=True
    ):
        relative_mm = altitude_mm - int(GROUND_M * 1000)
        fix = link.global_position_int_encode(0, lat, lon, altitude_mm, relative_mm, 0, 0, 0, 0)
        for message in (link.heartbeat_encode(2, 3, 0, 0, 4), fix):
            content += struct.pack(">Q", round(time_s * 1e6)) + message.pack(link)
    path.write_bytes(content)


WRITERS = {
    "airdata.csv": write_airdata,
    "px4.csv": write_px4_csv,
    "track.gpx": write_gpx,
    "receiver.log": write_nmea,
    "flight.ulg": write_ulog,
    "flight.tlog": write_tlog,
}


@pytest.mark.parametrize("name", WRITERS)
def test_flight_log_gives_utc_times_and_heights_above_takeoff(tmp_path, name):
    WRITERS[name](tmp_path / name)
    recording = boresight.load(tmp_path / name)
    assert (len(recording), recording.step_s) == (100, pytest.approx(0.2))
    assert recording.epoch_s == pytest.approx(START_S, abs=0.01)
    assert get_position_error_m(recording, FLIGHT) < 0.02
    assert "height_unit" not in recording.assumed


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("flight.bin", b"\xa3\x95\x80", "mavlogdump.py"),
        ("DJIFlightRecord.txt", bytes(range(256)) * 8, "AirData"),
        ("track.kml", b"<kml/>", "Convert it to GPX"),
        ("track.gpx", b"<gpx><trk>", "cannot be read"),
        ("track.gpx", b'<!DOCTYPE gpx [<!ENTITY a "b">]><gpx/>', "DOCTYPE"),
        ("flight.ulg", b"ULog", "cannot be read"),
        ("flight.tlog", bytes(64), "holds no positions|pymavlink is not installed"),
        ("receiver.nmea", b"$GPGSV,1,1,00*79", "holds no positions"),
    ],
)
def test_load_names_unsupported_or_invalid_log(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BoresightError, match=expected):
        boresight.load(tmp_path / name)


def write_altitudes(directory, flight, header="alt_m", **columns):
    table = flight.drop(columns=["centre", "height_m"]).assign(**columns)
    return write_tables(directory, log=table.assign(**{header: GROUND_M + flight["height_m"]}))


def test_station_altitude_sets_ground(tmp_path):
    paths = write_altitudes(tmp_path, FLIGHT[50:], bs_alt_m=GROUND_M + 6, bs_height_m=6)
    assert get_position_error_m(boresight.load(paths), FLIGHT[50:]) < 1e-6


def test_train_asks_for_unit_of_altitude(tmp_path):
    paths = write_altitudes(tmp_path, make_flight(), "altitude")
    with pytest.raises(BoresightError, match="altitude_m=altitude or --column altitude_ft="):
        boresight.train(boresight.load(paths), family="nearest")
    recording = boresight.load(paths, columns={"altitude_ft": "altitude"})
    assert recording.position_m[:, 2].max() == pytest.approx(30 * 0.3048, abs=0.01)


@pytest.mark.parametrize(("columns", "ground_m"), [({}, 0), ({"height_m": "alt_m"}, GROUND_M)])
def test_model_keeps_its_datum_for_later_data_and_live_fixes(tmp_path, columns, ground_m):
    training = boresight.load(
        write_altitudes(tmp_path, make_flight(900, step_s=0.2)), columns=columns
    )
    model = boresight.train(training, family="nearest")
    airborne = boresight.load(write_altitudes(tmp_path, FLIGHT[50:]))
    converted, _ = model.validate_recording(airborne, uses_gps=True)
    assert converted.position_m[:, 2] == pytest.approx(
        ground_m + FLIGHT["height_m"][50:].to_numpy()
    )
    fix = {"lat": 52.4, "lon": -1.5, "alt_m": GROUND_M + 20}
    position_m = FrameReader(model.card.site, model.card.columns).parse_position_m(fix)
    assert position_m[2] == pytest.approx(ground_m + 20)
