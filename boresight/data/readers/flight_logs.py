"""Converts GPX, NMEA, ULog and MAVLink logs to tables whose headers state their units."""

import io
import re
import struct
from collections.abc import Callable, Mapping
from contextlib import closing, redirect_stdout
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from boresight.data.readers.options import MAX_TEXT_LOG_BYTES, require_limit, require_shape
from boresight.data.readers.times import DAY_S
from boresight.data.text import decode_text
from boresight.errors import BoresightError, format_install_hint

_NMEA_SENTENCE = re.compile(rb"\$[A-Z]{2}(?:GGA|RMC),[^$*\r\n]*\*[0-9A-Fa-f]{2}")


def has_nmea_sentences(content: bytes) -> bool:
    return bool(_NMEA_SENTENCE.search(content))


def read_flight_log(path: Path) -> pd.DataFrame:
    """Return one row per fix, indexed from 1. Raise ValueError if the log is invalid."""
    fixes = _READERS.get(path.suffix.lower(), _read_nmea)(path)
    if fixes.empty:
        raise ValueError("it holds no positions")
    require_shape(path.name, *fixes.shape)
    return fixes.dropna(axis="columns", how="all").set_axis(pd.RangeIndex(1, len(fixes) + 1))


def _read_text_log(path: Path) -> bytes:
    require_limit(path.name, path.stat().st_size, MAX_TEXT_LOG_BYTES, "bytes")
    return path.read_bytes()


def _read_gpx(path: Path) -> pd.DataFrame:
    import gpxpy
    from gpxpy.gpx import GPXException

    text = decode_text(_read_text_log(path)) or ""
    if "<!DOCTYPE" in text:  # its entities could expand without bound, or name other files
        raise ValueError("it has a DOCTYPE, which GPX does not use")
    try:
        tracks = gpxpy.parse(re.sub(r"^\s*<\?xml.*?\?>", "", text, count=1)).tracks
    except GPXException as error:
        raise ValueError(error) from error
    rows = [
        (number, _to_unix_s(point.time), point.latitude, point.longitude, point.elevation)
        for number, track in enumerate(tracks, 1)
        for point in track.walk(only_points=True)
    ]
    return pd.DataFrame(rows, columns=["flight", "time_s", "lat", "lon", "altitude_msl_m"])


def _to_unix_s(time: datetime | None) -> float | None:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp() if time else None


def _read_nmea(path: Path) -> pd.DataFrame:
    """Merge each epoch's GGA sentence, which has the altitude, with its RMC, which has the date."""
    from pynmeagps import NMEAMessageError, NMEAParseError, NMEAReader, NMEATypeError

    epochs: list[dict[str, Any]] = []
    for sentence in _NMEA_SENTENCE.findall(_read_text_log(path)):
        try:
            message: Any = NMEAReader.parse(sentence + b"\r\n")
        except NMEAMessageError, NMEAParseError, NMEATypeError:  # a wrong checksum: a lost fix
            continue
        if not getattr(message, "time", None):
            continue
        if not epochs or epochs[-1]["time"] != message.time:
            epochs.append({"time": message.time})
        is_gga = message.msgID == "GGA"
        if getattr(message, "quality", 0) if is_gga else getattr(message, "status", "") == "A":
            names = {"lat": "lat", "lon": "lon", "alt": "altitude_msl_m", "date": "date"}
            values = {name: getattr(message, key, "") for key, name in names.items()}
            epochs[-1] |= {name: value for name, value in values.items() if value != ""}
    fixes = pd.DataFrame(epochs, columns=["time", "date", "lat", "lon", "altitude_msl_m"])
    fixes["time"] = fixes["time"].map(str)
    if fixes["date"].notna().any():
        seconds = pd.to_timedelta(fixes.pop("time")).dt.total_seconds()
        seconds += DAY_S * (seconds.diff() < -DAY_S / 2).cumsum()
        midnight_s = (pd.to_datetime(fixes.pop("date")) - pd.Timestamp(0)).dt.total_seconds()
        fixes["time_s"] = seconds + (midnight_s - seconds // DAY_S * DAY_S).ffill().bfill()
    return fixes


_ULOG_GPS_TOPICS = ("vehicle_gps_position", "sensor_gps")


def _read_ulog(path: Path) -> pd.DataFrame:
    """Take the estimator's positions or else the receiver's, on the receiver's UTC clock."""
    from pyulog import ULog
    from pyulog.exceptions import ULogException

    names = ["vehicle_global_position", *_ULOG_GPS_TOPICS, "home_position"]
    try:
        with redirect_stdout(io.StringIO()):  # pyulog prints its warnings
            topics = {item.name: item.data for item in ULog(str(path), names).data_list[::-1]}
    except (ULogException, TypeError, LookupError, NotImplementedError, struct.error) as error:
        raise ValueError(error) from error
    gps: Mapping[str, Any] = next((topics[name] for name in _ULOG_GPS_TOPICS if name in topics), {})
    fields: Mapping[str, Any] = topics.get("vehicle_global_position", gps)
    if fields is not gps:
        lat, lon, altitude_m = fields["lat"], fields["lon"], fields["alt"]
    elif "latitude_deg" in gps:  # since PX4 1.14
        lat, lon, altitude_m = gps["latitude_deg"], gps["longitude_deg"], gps["altitude_msl_m"]
    elif "lat" in gps:
        lat, lon, altitude_m = gps["lat"] / 1e7, gps["lon"] / 1e7, gps["alt"] / 1e3
    else:
        return pd.DataFrame()
    time_s = fields["timestamp"] / 1e6
    if (has_utc := np.asarray(gps.get("time_utc_usec", [0])) > 0).any():
        time_s += np.median((gps["time_utc_usec"] / 1e6 - gps["timestamp"] / 1e6)[has_utc])
    lat = np.where(fields.get("fix_type", 3) < 2, np.nan, lat)
    fixes = pd.DataFrame({"time_s": time_s, "lat": lat, "lon": lon})
    if home := topics.get("home_position"):
        return fixes.assign(height_m=altitude_m - home["alt"][0])
    return fixes.assign(altitude_msl_m=altitude_m)


def _read_tlog(path: Path) -> pd.DataFrame:
    """Take each vehicle's GLOBAL_POSITION_INT, at the ground station's time of receipt."""
    try:
        from pymavlink import mavutil
    except ImportError as error:
        message = f"{path.name} is a MAVLink log, and pymavlink is not installed."
        raise BoresightError(
            "missing_extra", message, format_install_hint("mavlink"), "data"
        ) from error
    rows = []
    with closing(mavutil.mavlogfile(str(path))) as log:
        while fix := log.recv_match(type="GLOBAL_POSITION_INT"):
            position = (fix.lat / 1e7, fix.lon / 1e7, fix.relative_alt / 1e3)
            rows.append((fix.get_srcSystem(), fix._timestamp, *position))
    fixes = pd.DataFrame(rows, columns=["drone", "time_s", "lat", "lon", "height_m"])
    # A single vehicle's system id is nearly always the default 1, and identifies nothing.
    return fixes if fixes["drone"].nunique() > 1 else fixes.drop(columns="drone")


_READERS: Mapping[str, Callable[[Path], pd.DataFrame]] = {
    ".gpx": _read_gpx,
    ".tlog": _read_tlog,
    ".ulg": _read_ulog,
}
