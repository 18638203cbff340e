"""A synthetic flight, and the logs that a base station and a drone would write of it."""

import numpy as np
import pandas as pd

from boresight.radio.geometry import Origin

STATION = Origin(52.4, -1.5)
START_S = 1_790_000_000


def make_flight(row_count=600, seed=0, step_s=0.1):
    """Return one row a step: time_s, lat, lon, height_m, the lobe's centre and the best beam."""
    time_s = np.arange(row_count) * step_s
    phase = np.random.default_rng(seed).uniform(0, 6, 3)
    east_m = 35 * np.sin(time_s / 3.1 + phase[0]) + 20 * np.sin(time_s / 7.7 + phase[1])
    north_m = 60 + 15 * np.sin(time_s / 5.3 + phase[2])
    lat, lon = STATION.to_geodetic(np.column_stack([east_m, north_m]))
    centre = 15.5 + 17 * np.sin(np.arctan2(east_m, north_m))
    columns = {"time_s": START_S + time_s, "lat": lat, "lon": lon}
    columns |= {"height_m": 15 - 15 * np.cos(time_s / 9), "centre": centre}
    return pd.DataFrame(columns).assign(beam=centre.round().astype(int))


def to_report_lines(flight, curvature_db=3.0, ue_id=7):
    """Return the 4 strongest of 32 beams in whole dBm, one line each and the strongest first."""
    distance = np.abs(np.arange(32) - flight["centre"].to_numpy()[:, None])
    beams = np.argsort(distance, axis=1)[:, :4]
    peak_dbm = -70 + 3 * np.sin(flight["time_s"].to_numpy()[:, None])
    level_dbm = peak_dbm - curvature_db * np.take_along_axis(distance, beams, axis=1) ** 2
    lines = {"time": np.repeat(flight["time_s"].to_numpy(), 4), "ue_id": ue_id}
    return pd.DataFrame(lines | {"beam_id": beams.ravel(), "rsrp_dbm": level_dbm.round().ravel()})


def to_fixes(flight, offset_s=0.0):
    """Return every second fix, on a clock that is `offset_s` ahead."""
    fixes = flight[["time_s", "lat", "lon", "height_m"]].iloc[::2]
    return fixes.assign(time_s=fixes["time_s"] + offset_s)


def write_tables(directory, **tables):
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv", index=False)
    return [directory / f"{name}.csv" for name in tables]


def write_logs(directory, flight, offset_s=0.0):
    return write_tables(directory, gnb=to_report_lines(flight), gps=to_fixes(flight, offset_s))


def get_position_error_m(recording, flight):
    """Return the largest distance from `flight`, without the last row, which may hold a fix."""
    position_m = recording.change_origin(STATION).position_m
    horizontal_m = STATION.to_local(flight["lat"].to_numpy(), flight["lon"].to_numpy())
    return np.abs(position_m - np.column_stack([horizontal_m, flight["height_m"]]))[:-1].max()
