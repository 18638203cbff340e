"""Builds a Recording from a table's columns and the files that they reference."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from boresight.data.concatenation import infer_flights_from_gaps
from boresight.data.readers.beams import add_station_data
from boresight.data.readers.cells import Cells, strip_units
from boresight.data.readers.columns import (
    POWER_ROLES,
    TIME_ROLES,
    assign_roles,
    format_role_option,
    normalize_header,
)
from boresight.data.readers.deepsense import expand_value_cells
from boresight.data.readers.labels import reject_label_leakage
from boresight.data.readers.options import ReadOptions
from boresight.data.readers.plausibility import check_plausibility
from boresight.data.readers.positions import read_positions
from boresight.data.readers.reports import Reports, group_report_lines, read_ranked_columns
from boresight.data.readers.reshape import (
    GROUP_HEADER,
    SAMPLE_HEADER,
    extrapolate_window_fixes,
    unstack_windows,
)
from boresight.data.readers.sheet import read_sheet
from boresight.data.readers.sources import SourceFiles
from boresight.data.readers.times import read_times
from boresight.data.readers.tracks import argsort_rows, filter_data_rows, read_track_names
from boresight.data.recording import FILE_SENSORS, Recording, Sensor, SensorFiles
from boresight.errors import BoresightError
from boresight.radio.types import FloatArray, TextArray

_PREDICTION_HEADERS = {"sweep_set", "p_blocked"}
_REPORT_ROLES = ("rsrp", "rank", "cell")


@dataclass
class _Steps:
    """A table reshaped to one row a step, with the columns that identify each step."""

    cells: Cells
    roles: dict[str, str]
    flight: TextArray
    drone: TextArray
    time_s: FloatArray | None = None
    time_unit: str | None = None
    reports: Reports | None = None


def build_recording(
    sources: SourceFiles, options: ReadOptions, defaults: Mapping[str, str], is_part: bool
) -> Recording:
    """is_part: whether other tables are read too, which may hold the columns in `options`."""
    cells, sample_shape, label = unstack_windows(_read_cells(sources, options, defaults))
    cells, problems = expand_value_cells(cells, sources)
    if label:
        defaults = {**defaults, "label": label}
    if is_part:
        options = _restrict_options(options, cells)
    if sample_shape is None:
        steps = _read_steps(cells, options, defaults, problems)
    else:
        steps = _read_window_steps(cells, options, defaults, problems)
    cells, time_s = steps.cells, steps.time_s
    fixed_roles = [role for role, name in steps.roles.items() if defaults.get(role) == name]
    positions = read_positions(cells, steps.roles, [*fixed_roles, *options.columns], is_part)
    roles, position_m = positions.roles, positions.position_m
    if sample_shape and position_m is not None:
        position_m, given_count = extrapolate_window_fixes(position_m, sum(sample_shape))
        if 2 <= given_count < sample_shape[0]:
            problems.append(f"Positions after step {given_count} of each window are extrapolated.")
    epoch_s = 0.0 if time_s is None else float(np.nanmin(time_s))
    has_flights = "flight" in roles or sample_shape is not None
    simulated = _stack_columns(cells, roles, "simulated")
    row_numbers = np.arange(1, len(cells.sheet) + 1).astype(f"U{len(str(len(cells.sheet)))}")
    recording = Recording(
        source=str(sources.table),
        paths=(str(sources.table),),
        index=cells.parse_names(roles["index"]) if "index" in roles else row_numbers,
        flight=steps.flight,
        drone=steps.drone,
        time_s=None if time_s is None else (time_s - epoch_s).round(6),
        epoch_s=epoch_s,
        position_m=position_m,
        true_position_m=_stack_columns(cells, roles, "true_x", "true_y", "true_z"),
        files=_resolve_sensor_files(cells, roles, sources),
        faults=cells.parse_names(roles["faults"]) if "faults" in roles else None,
        origin=positions.origin,
        ground_altitude_m=positions.ground_altitude_m,
        sample_shape=sample_shape,
        simulated=simulated is not None and bool((simulated == 1).any()),
        assumed=frozenset(positions.assumed | (set() if has_flights else {"flights"})),
        columns=roles,
        chosen_roles=frozenset(options.column_overrides),
        unused_columns=frozenset(cells.sheet.columns)
        - {*roles.values(), SAMPLE_HEADER, GROUP_HEADER},
        units=({"time": steps.time_unit} if steps.time_unit else {}) | positions.units,
        problems=tuple(positions.problems),
    )
    recording = add_station_data(recording, cells, positions, options, defaults, steps.reports)
    reject_label_leakage(recording, cells)
    if time_s is not None and (undated_count := np.isnan(time_s).sum()):
        problems.append(f"{undated_count} rows have no time stamp and were left out.")
    order = argsort_rows(recording, cells, roles)
    recording = replace(recording.select(order), problems=(*problems, *recording.problems))
    recording = check_plausibility(recording, cells.select(order))
    if not recording.sensors and not recording.files and recording.blocked is None:
        raise _make_unknown_columns_error(recording, cells, problems)
    return recording


def _make_unknown_columns_error(
    recording: Recording, cells: Cells, problems: list[str]
) -> BoresightError:
    headers = ", ".join(cells.sheet.columns[:20])[:500]
    likely = " ".join(
        format_role_option(role) + shlex.quote(names[0])
        for role, names in recording.role_candidates.items()
    )
    return BoresightError(
        "no_known_columns",
        f"{cells.source} has no positions, beams or sensor files under names that are known. "
        f"Its columns: {headers}. {' '.join(problems)}".strip(),
        f"Name them, as in {likely or '--label Best --column lat=Breite --column lon=Laenge'}.",
        "columns",
    )


def _read_cells(sources: SourceFiles, options: ReadOptions, defaults: Mapping[str, str]) -> Cells:
    expected = [*options.column_overrides.values(), *defaults.values()]
    cells = _require_rows(Cells(read_sheet(sources.table, expected), sources.table.name))
    if {"step", "split"} <= set(cells.sheet) and _PREDICTION_HEADERS & set(cells.sheet):
        message = f"{cells.source} holds predictions, not measurements."
        raise BoresightError("no_known_columns", message, "Name the measured data.", "data")
    return cells


def _restrict_options(options: ReadOptions, cells: Cells) -> ReadOptions:
    """Return `options` without the columns that this table lacks."""
    headers = list(map(normalize_header, cells.sheet.columns))
    columns = {
        role: name
        for role, name in options.column_overrides.items()
        if normalize_header(name) in headers
        or (role in POWER_ROLES and any(h.startswith(normalize_header(name)) for h in headers))
    }
    return options.model_copy(update={"label": None, "columns": columns})


def _read_steps(
    cells: Cells, options: ReadOptions, defaults: Mapping[str, str], problems: list[str]
) -> _Steps:
    overrides = options.column_overrides
    roles = assign_roles(list(cells.sheet.columns), overrides, cells.source, defaults)
    cells = filter_data_rows(_require_rows(strip_units(cells, roles)), roles, problems)
    for role in ("index", "flight", "drone"):
        if role in roles and (cells.get_text(roles[role]) == "").all():
            problems.append(f'Column "{roles.pop(role)}" is empty and was left out.')
    flight, drone = (read_track_names(cells, roles.get(role)) for role in ("flight", "drone"))
    times = read_times(cells, roles, overrides, flight)
    roles = {role: name for role, name in roles.items() if role not in (*TIME_ROLES, "date")}
    steps = _Steps(cells, roles, flight, drone)
    if times:
        steps.time_s, steps.time_unit = times.time_s, times.unit
        roles |= times.columns
        problems += times.problems
    if grouped := group_report_lines(cells, roles, (flight, drone), steps.time_s):
        steps.reports, lines, steps.time_s = grouped
        steps.cells, steps.flight, steps.drone = cells.select(lines), flight[lines], drone[lines]
    else:
        steps.reports = read_ranked_columns(cells)
        for role in (*_REPORT_ROLES, *["label"] * bool(steps.reports)):
            roles.pop(role, None)
    if "flight" not in roles:
        steps.flight = (
            steps.drone if steps.time_s is None else infer_flights_from_gaps(steps.time_s)
        )
    return steps


def _read_window_steps(
    cells: Cells, options: ReadOptions, defaults: Mapping[str, str], problems: list[str]
) -> _Steps:
    """Make each window a track of its own. Overlapping windows are one flight."""
    headers = list(cells.sheet.columns.drop([SAMPLE_HEADER, GROUP_HEADER]))
    roles = assign_roles(headers, options.column_overrides, cells.source, defaults)
    for role in (*TIME_ROLES, "date", "drone", *_REPORT_ROLES):
        roles.pop(role, None)
    flight = read_track_names(cells, roles.get("flight", GROUP_HEADER))
    window_count = cells.sheet[SAMPLE_HEADER].nunique()
    problems.insert(
        0,
        f"Each of the {window_count:,} lines is a window of {len(flight) // window_count} steps, "
        "and each step was read as a row.",
    )
    return _Steps(cells, roles, flight, cells.parse_names(SAMPLE_HEADER))


def _require_rows(cells: Cells) -> Cells:
    if not len(cells.sheet):
        message = f"{cells.source} has a header but no rows."
        raise BoresightError("too_little_data", message, "Export the flights again.", "data")
    return cells


def _stack_columns(cells: Cells, roles: Mapping[str, str], *names: str) -> FloatArray | None:
    if not set(names) <= roles.keys():
        return None
    return np.stack([cells.parse_numbers(roles[role]) for role in names], axis=1)


def _resolve_sensor_files(
    cells: Cells, roles: Mapping[str, str], sources: SourceFiles
) -> dict[Sensor, SensorFiles]:
    files = {}
    for sensor in FILE_SENSORS:
        if sensor in roles and not cells.is_numeric(roles[sensor]):  # "frame" may be a counter
            paths, size_bytes = sources.resolve_paths(cells.parse_paths(roles[sensor]))
            files[sensor] = SensorFiles(np.array(paths, str), size_bytes)
    return files
