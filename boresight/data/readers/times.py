"""Parses a table's time stamps: selects the finest column, infers its unit and anchors it."""

import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from boresight.data.readers.cells import DURATIONS_S, Cells
from boresight.data.readers.columns import ROLES, TIME_ROLES, normalize_header
from boresight.data.recording import MIN_UNIX_TIME_S
from boresight.errors import BoresightError
from boresight.radio.types import FloatArray, TextArray

TIME_OF_DAY, DATE, AMBIGUOUS_DATE = "time of day", "date and time", "date (day first) and time"
DAY_S = 86_400
_CLOCK = r"^(\d{1,2})[:-](\d{1,2})[:-](\d{1,2})(?:([.,-])(\d+))?Z? ?([AaPp][Mm])?$"
_UNITS_S = {"time_ms": 1e-3, "time_us": 1e-6}
_UNIT_NAMES = {1.0: "s", 1e-3: "ms", 1e-6: "us", 1e-9: "ns", DAY_S: "days"}
# An integer counter's median step implies its unit, as rows are between 5 ms and 5 s apart.
_UNITS_BY_MIN_STEP = ((5e6, 1e-9), (5e3, 1e-6), (20, 1e-3))
_MAX_ANCHOR_SPREAD_S = 2.5  # whole seconds, and a drifting counter
_SAMPLED_ROWS = 200


class Times(NamedTuple):
    time_s: FloatArray  # on the input's clock; NaN if empty
    unit: str
    columns: dict[str, str]  # role to header
    problems: tuple[str, ...] = ()

    @property
    def is_wall_clock(self) -> bool:
        return self.unit == TIME_OF_DAY or bool(np.nanmin(self.time_s) > MIN_UNIX_TIME_S)


def read_times(
    cells: Cells, roles: Mapping[str, str], chosen_roles: Collection[str], flight: TextArray
) -> Times | None:
    """Return the finest time column, or the user's, anchored to a coarser wall clock if any."""
    headers = {roles[role]: role for role in TIME_ROLES if role in roles}
    if not headers:
        return None
    required = next(iter(headers))
    headers |= {roles["clock"]: "time"} if "clock" in roles else {}
    for header in cells.sheet.columns.difference(list(roles.values()), sort=False):
        matches = (
            role for role in TIME_ROLES if re.fullmatch(ROLES[role], normalize_header(header))
        )
        headers |= dict.fromkeys([header], role) if (role := next(matches, None)) else {}
    candidates = []
    for header, role in headers.items():
        with suppress(*[BoresightError] * (header != required)):
            if times := _parse_column(cells, header, role, roles.get("date"), flight):
                candidates.append(times)
    if len(candidates) < 2:
        return next(iter(candidates), None)
    finest = candidates[0]
    if not set(TIME_ROLES) & set(chosen_roles):
        counts = [len(np.unique(times.time_s)) for times in candidates]
        finest = next(t for t, n in zip(candidates, counts, strict=True) if n > 0.6 * max(counts))
    clock = next((times for times in candidates if times.is_wall_clock), None)
    return finest if finest.is_wall_clock or clock is None else _anchor_counter(finest, clock)


def _anchor_counter(counter: Times, clock: Times) -> Times:
    """Return `counter` on `clock`'s scale. Each restart of the counter has its own offset."""
    offset_s = pd.Series(clock.time_s - counter.time_s).ffill().bfill()
    if offset_s.isna().all():
        return counter
    distinct_s = np.unique(offset_s)
    starts_s = distinct_s[np.diff(distinct_s, prepend=-np.inf) > _MAX_ANCHOR_SPREAD_S]
    runs = offset_s.groupby(np.searchsorted(starts_s, offset_s, side="right"))
    # A coarse clock is truncated, so the largest difference is the most accurate one.
    anchor_s = runs.transform("max")
    if (anchor_s - offset_s).max() > _MAX_ANCHOR_SPREAD_S:
        return counter
    header = next(name for role, name in clock.columns.items() if role in TIME_ROLES)
    columns = {role: name for role, name in clock.columns.items() if role not in TIME_ROLES}
    return counter._replace(
        time_s=counter.time_s + anchor_s.to_numpy(),
        unit=clock.unit if clock.unit in (TIME_OF_DAY, AMBIGUOUS_DATE) else counter.unit,
        columns=counter.columns | columns | {"clock": header},
    )


def _parse_column(
    cells: Cells, header: str, role: str, date_header: str | None, flight: TextArray
) -> Times | None:
    text, columns = cells.get_text(header).str.strip("[]'"), {role: header}
    if not len(sample := text[text != ""].head(_SAMPLED_ROWS)):
        return None
    if cells.is_numeric(header):
        return _parse_numeric_times(cells, header, role)
    if sample.str.match(_CLOCK).mean() <= 0.5:
        time_s, unit = _parse_timestamps(cells, header, text)
        return Times(time_s, unit, columns)
    inverse, distinct = pd.factorize(text)  # a long-format log repeats each stamp
    clock = (stamps := pd.Series(distinct)).str.extract(_CLOCK)
    is_invalid = (clock[0].isna() & (stamps != "")).to_numpy()
    cells.reject_cells(header, is_invalid[inverse], "a time of day")
    seconds = _parse_time_of_day(clock, stamps)[inverse]
    if date_header is None or (dates := cells.get_text(date_header)).eq("").all():
        return Times(_unwrap_midnight(seconds, flight), TIME_OF_DAY, columns)
    dates = dates.mask(dates == "").ffill().fillna("")  # may be given once per day
    try:
        date_s, unit = _parse_timestamps(cells, date_header, dates)
    except BoresightError:
        if dates.nunique() > 1:
            raise
        return Times(_unwrap_midnight(seconds, flight), TIME_OF_DAY, columns)
    if np.nanmin(date_s) == np.nanmax(date_s):
        seconds = _unwrap_midnight(seconds, flight)
    return Times(seconds + np.round(date_s / DAY_S) * DAY_S, unit, columns | {"date": date_header})


def _parse_numeric_times(cells: Cells, header: str, role: str) -> Times | None:
    values, problems = cells.parse_numbers(header), tuple[str, ...]()
    if not (is_set := np.isfinite(values) & (values != 0)).any():
        return Times(values, "s", {role: header}) if np.isfinite(values).any() else None
    median = float(np.median(values[is_set]))
    steps = np.diff(np.unique(values[is_set]))
    step = float(np.median(steps)) if len(steps) else 0.0
    unit_s = DURATIONS_S.get(cells.units.get(header, "")) or _UNITS_S.get(role)
    counter_unit_s = next((unit for limit, unit in _UNITS_BY_MIN_STEP if step >= limit), None)
    if unit_s is None:  # a Unix time, by its magnitude
        unit_s = next(
            (
                unit
                for unit in (1.0, 1e-3, 1e-6, 1e-9)
                if 1e9 < median * unit < 1e10 and step * unit < 5e3
            ),
            None,
        )
    if unit_s is None and 36_000 < median < 73_000 and 0 < step < 1e-4:  # a spreadsheet's date
        unit_s = DAY_S
    names_seconds = re.search(r"(?i)[\W_]s(ecs?|econds?)?\W*$|^seconds$", header)
    if unit_s is None and counter_unit_s and not names_seconds and not (steps % 1).any():
        unit_s = counter_unit_s
        problems = (
            f'Column "{header}" names no unit. Its median step is {step:,.0f}, so it was read '
            f"as {_UNIT_NAMES[unit_s]}.",
        )
    unit_s = unit_s or 1.0
    if median * unit_s > MIN_UNIX_TIME_S:  # a receiver logs 0 until it knows the time
        values = np.where(is_set, values, np.nan)
    epoch_s = pd.Timestamp("1899-12-30").timestamp() if unit_s == DAY_S else 0.0
    return Times(values * unit_s + epoch_s, _UNIT_NAMES[unit_s], {role: header}, problems)


def _parse_time_of_day(clock: pd.DataFrame, text: pd.Series[str]) -> FloatArray:
    hours, minutes, seconds = (clock[part].astype(float).to_numpy() for part in range(3))
    meridiem = clock[5].fillna("").str.lower().to_numpy(str)
    hours = np.where(meridiem == "", hours, hours % 12 + 12 * (meridiem == "pm"))
    digits = clock[4].fillna("0")
    # After a dash DeepSense writes an unpadded count: microseconds in 01:22:30-405771,
    # milliseconds in 16-58-42-5.
    subseconds = digits.astype(float).to_numpy() * np.where(text.str.contains(":"), 1e-6, 1e-3)
    fraction = np.where(clock[3] == "-", subseconds, ("0." + digits).astype(float))
    return np.asarray(3600 * hours + 60 * minutes + seconds + fraction)


def _unwrap_midnight(seconds: FloatArray, flight: TextArray) -> FloatArray:
    latest = pd.Series(seconds).groupby(flight).transform("max").to_numpy()
    past_midnight = latest - seconds > DAY_S * 0.75
    return np.asarray(seconds + DAY_S * past_midnight)


def _parse_timestamps(cells: Cells, header: str, text: pd.Series[str]) -> tuple[FloatArray, str]:
    """Return Unix times [s], and DATE or AMBIGUOUS_DATE."""
    text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    parses = [_parse_dates(text, "ISO8601", day_first=False)]
    failed = np.isnan(parses[0]) & (text != "").to_numpy()
    if failed.any():
        parses = [_parse_dates(text, "mixed", day_first) for day_first in (True, False)]
        failed = np.isnan(parses[0]) & (text != "").to_numpy()
    fix = "Write it like 2027-01-31 16:58:42.125, or name another with --column time=COLUMN."
    cells.reject_cells(header, failed, "a date and time", fix)
    # Day-first or month-first ambiguity matters only if it changes which rows are adjacent.
    adjacent = [np.diff(np.unique(parse)) < 60 for parse in parses]
    if not np.array_equal(np.sort(adjacent[0]), np.sort(adjacent[-1])):
        cells.raise_cell_error(header, 0, "clearly day first or month first", fix)
    is_unique = np.array_equal(parses[0], parses[-1], equal_nan=True)
    return parses[0], DATE if is_unique else AMBIGUOUS_DATE


def _parse_dates(text: pd.Series[str], layout: str, day_first: bool) -> FloatArray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns whenever day_first cannot apply
        times = pd.to_datetime(text, format=layout, dayfirst=day_first, utc=True, errors="coerce")
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)
