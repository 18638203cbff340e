"""Parses a table's per-station columns: position, best beams, powers, codebook and blockage."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boresight.data.readers.cells import Cells
from boresight.data.readers.columns import (
    STATION2_PREFIX,
    find_power_columns,
    format_role_option,
    make_missing_power_error,
    normalize_header,
)
from boresight.data.readers.options import MAX_BEAMS, ReadOptions, require_shape
from boresight.data.readers.positions import (
    PositionColumns,
    read_station_height_m,
    read_station_origin,
)
from boresight.data.readers.reports import (
    Reports,
    blank_placeholders,
    compress_sparse_powers,
    is_sparse,
    read_beam_numbers,
    select_strongest,
)
from boresight.data.recording import NO_BEAM, Assumption, Recording
from boresight.errors import BoresightError
from boresight.radio.codebook import Codebook
from boresight.radio.types import FloatArray, IntArray

_UNIT_NAMES = {"linear": "linear", "db": "dB", "dbm": "dBm", "index": "RSRP index"}
_DBM_OF_ONE_WATT = 30
_DBM_OF_RSRP_INDEX_0 = -156  # RSRP-Range of 3GPP TS 38.331
_MAX_RSRP_INDEX = 127


def convert_levels(
    levels: FloatArray, header: str, unit: str, source: str, fix: str
) -> tuple[FloatArray, str]:
    """Return linear powers, (rows, beams or entries), and the input's unit. dBm become watts.

    header: of the first column. fix: how to state the unit, if it is ambiguous.
    unit: "linear", "db" or "dbm" if the headers or the user specified one, or else "".
    """
    values = levels[np.isfinite(levels)]
    is_rsrp = "rsrp" in normalize_header(header)
    # Linear powers are never negative, but isolated negative cells are errors and do not imply dB.
    if unit != "dbm" and (values < 0).sum() > 0.01 * len(values):
        unit = "dbm" if is_rsrp and not unit and np.isnan(levels).mean() > 0.5 else "db"
    elif not unit and is_rsrp and not (values % 1).any() and values.max() <= _MAX_RSRP_INDEX:
        unit, levels = "index", levels + _DBM_OF_RSRP_INDEX_0
    if not unit and _could_be_decibels(levels):
        message = f"The powers in {source} hardly differ between beams, as if they were in dB."
        raise BoresightError("ambiguous_unit", message, fix, "columns")
    power = levels
    if unit in ("db", "dbm", "index"):
        with np.errstate(over="ignore"):
            power = 10 ** ((levels - _DBM_OF_ONE_WATT * (unit != "db")) / 10)
    power[(power < 0) | (power > np.finfo(np.float32).max)] = np.nan
    power[~(power > 0).any(axis=1)] = np.nan
    return power.astype(np.float32, order="C"), _UNIT_NAMES[unit or "linear"]


def _read_power_columns(
    cells: Cells, headers: list[str], unit: str, station: str
) -> tuple[FloatArray, str] | None:
    levels: FloatArray = np.empty((len(headers), len(cells.sheet)))
    for beam, header in enumerate(headers):
        levels[beam] = cells.parse_numbers(header)
    if not np.isfinite(levels).any():
        return None
    prefix = headers[0].rstrip("0123456789 _")
    fix = (
        f"Pass --column {station}power_db={prefix}, "
        f"or if they are linear --column {station}power={prefix}."
    )
    unit = cells.units.get(headers[0], unit)
    levels = blank_placeholders(levels.T, "rsrp" in normalize_header(headers[0]))
    return convert_levels(levels, headers[0], unit, cells.source, fix)


def _could_be_decibels(power: FloatArray) -> bool:
    """Return whether the best-to-worst beam ratio is too small for linear powers."""
    low, high = np.fmin.reduce(power, axis=1), np.fmax.reduce(power, axis=1)
    is_positive = low > 1
    return bool(
        2 * is_positive.sum() > len(power) and np.median(high[is_positive] / low[is_positive]) < 2.5
    )


_MAX_ZERO_LABEL_ROWS = 10


@dataclass
class BeamColumns:
    beam: IntArray | None = None
    power: FloatArray | None = None
    power_beams: IntArray | None = None
    codebook: Codebook | None = None
    headers: list[str] = field(default_factory=list)  # of the powers
    assumed: set[Assumption] = field(default_factory=set)
    columns: dict[str, str] = field(default_factory=dict)  # power role to its header prefix
    units: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def read_beams(
    cells: Cells,
    roles: Mapping[str, str],
    options: ReadOptions,
    defaults: Mapping[str, str],
    station: str = "",
) -> BeamColumns:
    """Parse one station's beams. station: the prefix of its roles; "" for the first station."""
    result, label_role = BeamColumns(), f"{station}label"
    power_roles = (f"{station}power", f"{station}power_db")
    headers = [header for header in cells.sheet.columns if header not in roles.values()]
    result.columns = {
        role: prefix
        for role, prefix in defaults.items()
        if role in power_roles
        and any(normalize_header(header).startswith(normalize_header(prefix)) for header in headers)
    }
    if overrides := {
        role: options.columns[role] for role in power_roles if role in options.columns
    }:
        result.columns = overrides
    numbered, unit = find_power_columns(headers, result.columns, cells.source, station)
    unit = unit or ("linear" if f"{station}power" in result.columns else "")
    result.headers = list(numbered.values())
    if powers := _read_power_columns(cells, result.headers, unit, station):
        result.power, result.units["power"] = powers
    if numbered and max(numbered) - min(*numbered, 1) >= len(numbered):
        numbered = _add_unreported_columns(result, numbered, options, cells.source, station)
    label = read_beam_numbers(cells, roles.get(label_role), format_role_option(label_role).strip())
    if label is None and label_role in roles:
        result.problems.append(f'Column "{roles[label_role]}" holds no beams.')
    if label is not None and len(label) > _MAX_ZERO_LABEL_ROWS and not label.any():
        result.problems.append(f'Column "{roles[label_role]}" holds only 0, so it counts as empty.')
        label = None
    if label is None and result.power is None:
        return result

    first = options.first_beam
    if first is None and (first := _infer_first_beam(label, result.power)) is None:
        first = min(numbered, default=1)
        result.assumed.add("first_beam")
    size = len(numbered) or options.beams
    if options.beams not in (None, size):
        message = f"{cells.source} has powers for {size} beams, not {options.beams}."
        fix = "Give both stations the same beams." if station else "Leave out --beams."
        raise BoresightError("codebook_mismatch", message, fix, "beams")
    if size is None and label is not None:
        size = max(2, 1 << int(np.nanmax(label) - first).bit_length())
        result.assumed.add("codebook_size")
    assert size is not None
    result.codebook = Codebook((size,), first)

    if label is not None:
        outside = (label < first) | (label >= first + size)
        fix = "" if numbered else "Correct the cell, or pass --beams and --first-beam."
        cells.reject_cells(
            roles[label_role], outside, f"a beam from {first} to {first + size - 1}", fix
        )
        result.beam = np.nan_to_num(label - first, nan=NO_BEAM).astype(np.int64)
    if result.power is not None and is_sparse(result.power):
        _set_partial_reports(result, *compress_sparse_powers(result.power))
    elif result.power is not None:
        result.beam = _reconcile_labels(result.beam, result.power, result.problems)
    return result


def _add_unreported_columns(
    result: BeamColumns, numbered: dict[int, str], options: ReadOptions, source: str, station: str
) -> dict[int, str]:
    """Widen sparse powers by the beams that have no column, since no report lists them."""
    first = min(*numbered, 1 if options.first_beam is None else options.first_beam)
    span = max(numbered) - first + 1
    if result.power is None or not is_sparse(result.power) or span > MAX_BEAMS:
        missing = next(number for number in count(min(*numbered, 1)) if number not in numbered)
        raise make_missing_power_error(source, missing, station)
    size = max(options.beams or 1 << (span - 1).bit_length(), span)
    require_shape(source, len(result.power), size)
    power = np.full((len(result.power), size), np.nan, np.float32)
    power[:, np.array(list(numbered)) - first] = result.power
    result.power = power
    if not options.beams:
        result.assumed.add("codebook_size")
    return {number: numbered.get(number, "") for number in range(first, first + size)}


def _convert_reports(reports: Reports, source: str, options: ReadOptions) -> BeamColumns:
    """Infer the codebook from the reported beam numbers, and convert the levels."""
    result = BeamColumns(headers=reports.headers, problems=list(reports.problems))
    fix = f'Rename "{reports.headers[0]}" to rsrp_db, or to rsrp if it is the RSRP index.'
    power, result.units["power"] = convert_levels(
        reports.levels.copy(), reports.headers[0], reports.unit, source, fix
    )
    is_reported = np.isfinite(power + reports.numbers)
    if not is_reported.any():
        return BeamColumns(problems=[f'Column "{reports.headers[0]}" holds no powers.'])
    numbers = np.unique(reports.numbers[is_reported]).astype(np.int64)
    first = options.first_beam
    if first is None and (first := _infer_first_beam(numbers.astype(float), None)) is None:
        is_3gpp_index = re.search("ssb|cri", " ".join(reports.headers), re.IGNORECASE)
        first = 0 if is_3gpp_index else 1
        result.assumed.add("first_beam")
    span = int(numbers[-1]) - first + 1
    is_full_sweep = is_reported.sum(axis=1).max() == span
    size = options.beams or (span if is_full_sweep else max(2, 1 << (span - 1).bit_length()))
    if numbers[0] < first or span > size:
        message = f"{source} reports beams {numbers[0]} to {numbers[-1]}, not {size} from {first}."
        raise BoresightError(
            "codebook_mismatch", message, "Check --beams and --first-beam.", "beams"
        )
    if not options.beams and (size > span or (result.assumed and not is_full_sweep)):
        result.assumed.add("codebook_size")
    result.codebook = Codebook((size,), first)
    beams = np.where(is_reported, reports.numbers - first, NO_BEAM).astype(np.int64)
    if np.median(is_reported.sum(axis=1)) < size:
        _set_partial_reports(result, np.where(is_reported, power, np.nan), beams)
        return result
    dense = np.full((len(power), size + 1), np.nan, np.float32)
    np.put_along_axis(dense, beams, power, axis=1)
    result.power = np.ascontiguousarray(dense[:, :-1])
    result.beam = _reconcile_labels(None, result.power, result.problems)
    return result


def _set_partial_reports(result: BeamColumns, power: FloatArray, beams: IntArray) -> None:
    """Store the reports, strongest first, and label the rows that have no label of their own."""
    assert result.codebook is not None
    strongest, tie_problems = select_strongest(power, beams)
    if result.beam is None:
        result.beam = strongest
        result.problems += tie_problems
    else:
        result.beam = np.where(result.beam == NO_BEAM, strongest, result.beam)
    order = np.lexsort([beams, -power], axis=1)
    result.power = np.take_along_axis(power, order, axis=1)
    result.power_beams = np.take_along_axis(beams, order, axis=1)
    result.problems.insert(
        0,
        f"A report holds {np.median((beams != NO_BEAM).sum(axis=1)):.0f} of "
        f"{result.codebook.size} beams. An unreported beam counts as weaker than the weakest "
        "reported one, so losses in dB are estimates.",
    )


def _align_report_widths(stations: Sequence[BeamColumns]) -> None:
    """Give the stations' powers the layout of partial reports, with one width."""
    width = max(station.power.shape[1] for station in stations if station.power is not None)
    for station in stations:
        if station.power is not None:
            if station.power_beams is None:
                station.power, station.power_beams = compress_sparse_powers(station.power)
            padding = ((0, 0), (0, width - station.power.shape[1]))
            station.power = np.pad(station.power, padding, constant_values=np.nan)
            station.power_beams = np.pad(station.power_beams, padding, constant_values=NO_BEAM)


def _infer_first_beam(label: FloatArray | None, power: FloatArray | None) -> int | None:
    if label is None:
        return None
    if (label == 0).any():
        return 0
    if power is not None:
        if is_sparse(power):
            power = np.where(
                np.isnan(power).all(axis=1, keepdims=True), np.nan, np.nan_to_num(power)
            )
        offset = (label - power.argmax(axis=1))[np.isfinite(label + power.sum(axis=1))]
        return next((n for n in (0, 1) if (offset == n).sum() > len(offset) / 2), None)
    highest = int(np.nanmax(label))
    return 1 if highest >= 8 and highest.bit_count() == 1 and (label == 1).any() else None


def _reconcile_labels(beam: IntArray | None, power: FloatArray, problems: list[str]) -> IntArray:
    complete = np.isfinite(power).all(axis=1)
    is_unswept = np.isnan(power).all(axis=1) & (beam is None or beam == NO_BEAM)  # counted later
    if incomplete_count := (~complete & ~is_unswept).sum():
        problems.append(f"{incomplete_count} rows lack some or all powers.")
    if beam is None:
        return np.where(complete, power.argmax(axis=1), NO_BEAM)
    label_power = power[np.arange(len(beam)), beam]
    # An argmax over NaN points at the first NaN, so such a label is an artefact, not a beam.
    # A row without any power keeps its label unless it is 0, the argmax of an all-NaN row.
    from_nan = (beam != NO_BEAM) & np.isnan(label_power)
    from_nan &= np.isfinite(power).any(axis=1) | (beam == 0)
    if from_nan.any():
        problems.append(f"{from_nan.sum()} labels point at a missing power and were left out.")
    if weak_count := ((beam != NO_BEAM) & complete & (label_power < power.max(axis=1))).sum():
        problems.append(f"In {weak_count} rows the label is not the beam with the highest power.")
    return np.where(from_nan, NO_BEAM, beam)


def add_station_data(
    recording: Recording,
    cells: Cells,
    positions: PositionColumns,
    options: ReadOptions,
    defaults: Mapping[str, str],
    reports: Reports | None,
) -> Recording:
    """Return `recording`, which is in the table's row order, with its per-station arrays.

    Each has one entry per station in the table; NaN or NO_BEAM where a station lacks a column.
    """
    roles, problems = recording.columns, list(recording.problems)
    first = (
        read_beams(cells, roles, options, defaults)
        if reports is None
        else _convert_reports(reports, cells.source, options)
    )
    second = BeamColumns()
    if first.codebook:  # both stations have the same kind of array
        shared = {"beams": first.codebook.size, "first_beam": first.codebook.first_beam}
        second = read_beams(
            cells, roles, options.model_copy(update=shared), defaults, STATION2_PREFIX
        )
    blocked = [
        _read_blockage(cells, roles.get(role)) for role in ("blocked", f"{STATION2_PREFIX}blocked")
    ]
    stations_m = _read_stations_m(cells, roles, positions, problems)
    has_second = len(stations_m) > 1 or second.codebook is not None or blocked[1] is not None
    station_count = 1 + has_second
    problems += [*first.problems, *(f"Station 2: {problem}" for problem in second.problems)]
    if first.power_beams is not None or second.power_beams is not None:
        _align_report_widths([first, second])
    return replace(
        recording,
        power_beams=_stack_stations(
            [first.power_beams, second.power_beams][:station_count], NO_BEAM
        ),
        unused_columns=recording.unused_columns - {*first.headers, *second.headers},
        beam=_stack_stations([first.beam, second.beam][:station_count], NO_BEAM),
        power=_stack_stations([first.power, second.power][:station_count], np.nan),
        blocked=_stack_stations(blocked[:station_count], np.nan),
        codebook=first.codebook,
        stations_m=stations_m,
        assumed=recording.assumed | first.assumed,
        columns={**roles, **first.columns, **second.columns},
        units={
            **recording.units,
            **first.units,
            **{f"station 2's {name}": unit for name, unit in second.units.items()},
        },
        problems=tuple(problems),
    )


def _stack_stations(columns: Sequence[NDArray[Any] | None], fill: float) -> NDArray[Any] | None:
    first = next((column for column in columns if column is not None), None)
    if first is None:
        return None
    return np.stack(
        [np.full_like(first, fill) if part is None else part for part in columns], axis=1
    )


def _read_blockage(cells: Cells, header: str | None) -> FloatArray | None:
    if header is None:
        return None
    blocked = cells.parse_numbers(header)
    cells.reject_cells(header, ~np.isnan(blocked) & ~np.isin(blocked, (0, 1)), "0 or 1")
    return None if np.isnan(blocked).all() else blocked


def _read_stations_m(
    cells: Cells, roles: Mapping[str, str], positions: PositionColumns, problems: list[str]
) -> tuple[tuple[float, float, float], ...]:
    second = read_station_origin(cells, roles, STATION2_PREFIX, problems)
    if positions.origin is None or not positions.is_station_origin:
        if second:
            problems.append("Station 2's position needs the first station's, and was left out.")
        return ()
    stations_m = [(0.0, 0.0, read_station_height_m(cells, roles, "station_"))]
    if second:
        east_m, north_m = positions.origin.to_local(*map(np.asarray, second)).tolist()
        stations_m.append((east_m, north_m, read_station_height_m(cells, roles, STATION2_PREFIX)))
    return tuple(stations_m)
