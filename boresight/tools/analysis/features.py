"""Measured features of each row, such as height and speed, and the grouping of rows."""

import math
from typing import Literal

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from boresight.data.recording import NO_BEAM, Recording
from boresight.data.windows import Windows
from boresight.errors import BoresightError
from boresight.models.outcomes import Outcomes
from boresight.radio.metrics import to_db
from boresight.radio.types import FloatArray, IntArray

Grouping = Literal["flight", "day", "place", "height", "beam"]
_SPEED_ROWS = 5  # a receiver may repeat its fix between updates
_BIN_COUNT = 5
_DAY_S = 86_400
_MIN_NIGHT_S = 6 * 3600


def get_length_unit(recording: Recording) -> str:
    """Return " m", or "" for coordinates that may be scaled."""
    return " m" if recording.origin or recording.is_near_field else ""


def compute_row_features(recording: Recording) -> pd.DataFrame:
    """Return one row per row of `recording`. A feature that the data lacks is NaN."""
    names = ["height_m", "range_m", "speed_m_per_s", "gps_fault", "beam", "level_db", "blocked"]
    features = pd.DataFrame(np.nan, range(len(recording)), names)
    if (position_m := recording.valid_position_m) is not None:
        features["gps_fault"] = 1.0 * ~np.isfinite(position_m).all(axis=1)
        if np.nan_to_num(position_m[:, 2]).any():
            features["height_m"] = position_m[:, 2]
        if recording.stations_m:
            features["range_m"] = np.linalg.norm(position_m - recording.stations_m[0], axis=1)
        if recording.time_s is not None and get_length_unit(recording):
            windows = Windows.from_recording(recording, 1, 0)
            first = np.maximum(windows.last - _SPEED_ROWS, windows.start)
            last = np.minimum(windows.last + _SPEED_ROWS, windows.end)
            duration_s = pd.Series(recording.time_s[last] - recording.time_s[first])
            distance_m = np.linalg.norm(position_m[last] - position_m[first], axis=1)
            features["speed_m_per_s"] = distance_m / duration_s.where(duration_s > 0)
    if recording.beam is not None and recording.codebook and recording.codebook.size > 1:
        beam = recording.beam[:, 0]
        features["beam"] = np.where(beam == NO_BEAM, np.nan, beam + recording.codebook.first_beam)
    if recording.power is not None:
        features["level_db"] = to_db(np.fmax.reduce(recording.power[:, 0], axis=1))
    if recording.blocked is not None:
        features["blocked"] = recording.blocked[:, 0]
    return features


def add_training_features(
    features: pd.DataFrame, scored: Outcomes, training: Outcomes
) -> pd.DataFrame:
    """Add each row's distance to the nearest training position, and its beam's training rows.

    A row counts only the training rows of the member that predicted it.
    """
    distance_m, beam_row_count = np.full((2, len(features)), np.nan)
    position_m, training_m = scored.recording.valid_position_m, training.recording.valid_position_m
    training_beams = compute_row_features(training.recording)["beam"]
    for fold in np.unique(scored.fold[scored.rows]):
        rows, is_training = scored.fold == fold, training.fold != fold
        counts = training_beams[is_training].value_counts()
        beams = features["beam"][rows]
        beam_row_count[rows] = beams.map(counts).fillna(0).where(beams.notna())
        if position_m is not None and training_m is not None:
            points = training_m[is_training & np.isfinite(training_m).all(axis=1)]
            rows &= np.isfinite(position_m).all(axis=1)
            if len(points):
                distance_m[rows] = KDTree(points).query(position_m[rows])[0]
    return features.assign(training_distance_m=distance_m, beam_training_rows=beam_row_count)


def assign_groups(recording: Recording, features: pd.DataFrame, by: Grouping) -> pd.Series:
    """Return each row's group as an ordered categorical; NaN for a row that has none."""
    match by:
        case "flight":
            return pd.Series(pd.Categorical(recording.flight, pd.unique(recording.flight)))
        case "day":
            return _assign_days(recording)
        case "beam":
            keys, format_key = features["beam"], lambda key: f"{key:.0f}"
        case "height":
            heights, unit = features["height_m"], get_length_unit(recording)
            size = _choose_bin_size(float(heights.quantile(0.99) - heights.quantile(0.01)))
            keys = heights.clip(lower=0 if heights.quantile(0.01) > -size else None) // size * size
            format_key = lambda key: f"{key + 0:g} to {key + size:g}{unit}"  # noqa: E731
        case "place":
            return _assign_cells(recording)
    if keys.isna().all():
        raise _make_missing_column_error(by)
    return keys.astype("category").cat.rename_categories(format_key)


def _assign_days(recording: Recording) -> pd.Series:
    """Group by the date on which each flight starts.

    Without dates, days are numbered from 1, and a pause of `_MIN_NIGHT_S` starts a new one.
    """
    if recording.time_s is None:
        raise _make_missing_column_error("day")
    if recording.has_unix_time:
        start_s = pd.Series(recording.time_s).groupby(recording.flight).transform("min")
        days = ((start_s + recording.epoch_s) // _DAY_S).astype("category")
        return days.cat.rename_categories(lambda day: str(np.datetime64(int(day), "D")))
    times_s = np.unique(recording.time_s)
    starts_s = times_s[np.diff(times_s, prepend=-np.inf) >= _MIN_NIGHT_S]
    numbers = np.cumsum(np.maximum(np.round(np.diff(starts_s, prepend=starts_s[0]) / _DAY_S), 1))
    codes = np.searchsorted(starts_s, recording.time_s, "right") - 1
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index([f"{n:.0f}" for n in numbers])))


def _assign_cells(recording: Recording) -> pd.Series:
    """Group by square ground cells, named by their centres."""
    if (position_m := recording.valid_position_m) is None or np.isnan(position_m).all():
        raise _make_missing_column_error("place")
    ground_m: FloatArray = position_m[:, :2]
    extents = np.ptp(np.nanquantile(ground_m, [0.01, 0.99], axis=0), axis=0)
    size = _choose_bin_size(float(extents.max()))
    size = max(size, 1.0) if recording.origin else size  # names have whole metres
    cells = pd.Series(np.round(ground_m / size) @ [size, size * 1j])
    codes: IntArray
    codes, centres = pd.factorize(cells.where(np.isfinite(cells)))
    names = [format_position(recording, centre.real, centre.imag) for centre in centres]
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(names)))


def format_position(recording: Recording, east: float, north: float) -> str:
    """Name a ground position relative to the station or, without one, by its coordinates."""
    if recording.origin and not recording.stations_m:
        lat_deg, lon_deg = recording.origin.to_geodetic(np.array([east, north]))
        return f"latitude {lat_deg:.5f}, longitude {lon_deg:.5f}"
    if not recording.origin:
        return f"x {east + 0:.4g}, y {north + 0:.4g}"
    offsets = [
        f"{abs(offset):.0f} m {directions[bool(offset > 0)]}"
        for offset, directions in ((east, ("west", "east")), (north, ("south", "north")))
        if round(offset)
    ]
    return f"{' and '.join(offsets)} of the station" if offsets else "the station"


def _choose_bin_size(extent: float) -> float:
    """Return 1, 2 or 5 times a power of ten, which gives about `_BIN_COUNT` bins."""
    if not extent > 0:
        return 1.0
    size = extent / _BIN_COUNT
    power = 10.0 ** math.floor(math.log10(size))
    return min((power * step for step in (1, 2, 5, 10)), key=lambda x: abs(math.log(x / size)))


def _make_missing_column_error(by: Grouping) -> BoresightError:
    column = {"day": "time stamps", "place": "positions", "height": "heights"}.get(by, "beams")
    message = f"The data has no {column}, so it cannot be grouped by {by}."
    return BoresightError("missing_column", message, "Group it by flight.", "by")
