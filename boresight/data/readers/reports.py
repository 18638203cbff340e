"""Beam reports that list only the strongest beams: one line a beam, ranked or sparse columns."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from boresight.data.readers.cells import Cells
from boresight.data.readers.columns import LEVEL, normalize_header
from boresight.data.readers.options import MAX_BEAMS, MAX_CELLS, require_limit
from boresight.data.recording import NO_BEAM
from boresight.errors import BoresightError
from boresight.radio.metrics import to_db
from boresight.radio.types import BoolArray, FloatArray, IntArray, TextArray

_MAX_BLANK_CHARS = len("none")
_MAX_REPORTED_BEAMS = 8  # in 3GPP Release 19
_USUAL_REPORTED_BEAMS = 4
_MAX_LINE_INTERVAL_S = 0.004  # under the shortest report period
_MAX_PLACEHOLDER_DBM = -140.0  # the bottom of the L1-RSRP range
_MAX_NEIGHBOUR_DISTANCE = 4  # in beams; a reported beam beyond it is another path
_PRIOR_DB_PER_BEAM = 0.2
_PRIOR_REPORT_COUNT = 5


class Reports(NamedTuple):
    """Each report's entries in the input's order, (reports, entries), padded with NaN."""

    numbers: FloatArray  # beams, numbered as in the input
    levels: FloatArray  # in `unit`
    unit: str  # "db" or "dbm" if stated, or else ""
    headers: list[str]  # the first is a level's
    problems: tuple[str, ...] = ()


def read_beam_numbers(cells: Cells, header: str | None, option: str) -> FloatArray | None:
    """Return the column's beam numbers, NaN where unswept; None without any."""
    if header is None:
        return None
    fix = f"Correct the cell, or name the column of best beams with {option.rstrip('=')}."
    if not cells.is_numeric(header):
        is_text = cells.get_text(header).str.len().to_numpy() > _MAX_BLANK_CHARS
        cells.reject_cells(header, is_text, "a beam number", fix)
    label = cells.parse_numbers(header)
    label = np.where(label == -1, np.nan, label)  # a common sentinel for "not swept"
    is_invalid = (label % 1 > 0) | (label < 0) | (label > MAX_BEAMS)
    cells.reject_cells(header, is_invalid, "a beam number", fix)
    return None if np.isnan(label).all() else label


def _get_unit(cells: Cells, header: str, levels: FloatArray) -> str:
    if stated := re.search(r"dbm?(?=\d*$)", normalize_header(header)):
        return cells.units.get(header, stated[0])
    is_dbm = "rsrp" in normalize_header(header) and (levels < 0).any()
    return cells.units.get(header, "dbm" if is_dbm else "")


def group_report_lines(
    cells: Cells,
    roles: Mapping[str, str],
    track: tuple[TextArray, TextArray],
    time_s: FloatArray | None,
) -> tuple[Reports, IntArray, FloatArray | None] | None:
    """Return the reports of a table with one line a beam, their first lines and their times.

    track: each line's flight and drone. Return None if most reports have a single line.
    """
    if not {"label", "rsrp"} <= roles.keys() or not cells.is_numeric(roles["rsrp"]):
        return None
    if (numbers := read_beam_numbers(cells, roles["label"], "--label")) is None:
        return None
    levels = cells.parse_numbers(roles["rsrp"])
    if time_s is not None:
        key = time_s
    elif "index" in roles and not cells.get_text(roles["index"]).is_unique:
        key = np.asarray(pd.factorize(cells.get_text(roles["index"]))[0], dtype=float)
    elif axes := [roles[role] for role in ("lat", "lon", "x", "y") if role in roles]:
        position = cells.sheet[axes].ffill()  # each line of a report repeats its position
        key = np.cumsum(position.ne(position.shift()).any(axis=1).to_numpy(), dtype=float)
    else:
        return None
    lines, problems = np.flatnonzero(np.isfinite(key)), []
    if undated_count := len(key) - len(lines):
        problems.append(f"{undated_count} lines have no time stamp and were left out.")
    if "cell" in roles and len(counts := cells.get_text(roles["cell"]).value_counts()) > 1:
        lines = lines[(cells.get_text(roles["cell"]) == counts.index[0]).to_numpy()[lines]]
        problems.append(
            f'{counts.iloc[1:].sum():,} lines have another cell than "{counts.index[0]}" in '
            f'"{roles["cell"]}" and were left out, because a model serves one station.'
        )
    flight, drone = (pd.factorize(names)[0] for names in track)
    lines = lines[np.lexsort([key[lines], drone[lines], flight[lines]])]
    is_new_track = np.diff(flight[lines], prepend=-1) | np.diff(drone[lines], prepend=-1)
    is_first = (is_new_track != 0) | (np.diff(key[lines], prepend=-np.inf) > _MAX_LINE_INTERVAL_S)
    if not len(lines):
        return None
    stamp = np.cumsum(is_first) - 1
    if _find_repeats(stamp, numbers[lines]).mean() > 0.1:  # several reports share a time stamp
        is_first = _split_stamps(cells, roles, lines, stamp, numbers)
    if is_first.mean() > 2 / 3:
        return None
    report = np.cumsum(is_first) - 1
    first_lines = lines[is_first]
    if time_s is not None:
        time_s = _spread_times(time_s[first_lines], stamp[is_first])
    if "rank" in roles and cells.is_numeric(roles["rank"]):
        lines = lines[np.lexsort([cells.parse_numbers(roles["rank"])[lines], report])]
    if (is_repeat := _find_repeats(report, numbers[lines])).any():
        problems.append(f"{is_repeat.sum()} lines repeat a beam of their report and were left out.")
        lines, report = lines[~is_repeat], report[~is_repeat]
    entry = _count_within(report)
    shape = (len(first_lines), int(entry.max()) + 1)
    require_limit(cells.source, shape[0] * shape[1], MAX_CELLS, "cells")
    tables = np.full((2, *shape), np.nan)
    tables[:, report, entry] = numbers[lines], levels[lines]
    unit = _get_unit(cells, roles["rsrp"], levels)
    return (
        Reports(tables[0], tables[1], unit, [roles["rsrp"], roles["label"]], tuple(problems)),
        first_lines,
        time_s,
    )


def _count_within(group: IntArray) -> IntArray:
    """Return each element's zero-based index within its run of the sorted `group`."""
    return np.asarray(np.arange(len(group)) - np.searchsorted(group, group))


def _find_repeats(report: IntArray, numbers: FloatArray) -> BoolArray:
    keys = pd.Series(report * (MAX_BEAMS + 1.0) + numbers)
    return np.asarray(keys.duplicated() & keys.notna())


def _split_stamps(
    cells: Cells, roles: Mapping[str, str], lines: IntArray, stamp: IntArray, numbers: FloatArray
) -> BoolArray:
    """Return a mask of each report's first line: by its id, its rank, or a constant size."""
    is_first: BoolArray
    is_new_stamp: BoolArray = np.diff(stamp, prepend=-1) > 0
    if "rank" in roles and cells.is_numeric(roles["rank"]):
        rank = cells.parse_numbers(roles["rank"])[lines]
        return np.asarray(is_new_stamp | (np.diff(rank, prepend=0) <= 0))
    if "index" in roles:
        ids = pd.factorize(cells.get_text(roles["index"]))[0][lines]
        if (is_first := is_new_stamp | (np.diff(ids, prepend=-1) != 0)).mean() <= 0.5:
            return np.asarray(is_first)
    line_counts, entry = np.bincount(stamp), _count_within(stamp)
    beam_count = len(np.unique(numbers[np.isfinite(numbers)]))
    for size in (beam_count, *range(_MAX_REPORTED_BEAMS, 0, -1)):
        is_first = entry % size == 0
        has_repeats = _find_repeats(np.cumsum(is_first), numbers[lines]).mean() > 0.01
        if (line_counts % size == 0).mean() > 0.9 and not has_repeats:
            break
    levels = cells.parse_numbers(roles["rsrp"])[lines]
    # In a log of best beams, with one line a report, the beam lasts and the level has no trend.
    steps, beam_steps = (np.diff(v)[~is_new_stamp[1:]] for v in (levels, numbers[lines]))
    if size == 1 and (beam_steps != 0).mean() > 0.7 and (steps < 0).sum() > 1.5 * (steps > 0).sum():
        raise BoresightError(
            "ambiguous_reports",
            f"In {cells.source}, reports of varying size share a time stamp.",
            "Export finer time stamps, or add a report_id or rank column.",
            "data",
        )
    return is_first


def _spread_times(time_s: FloatArray, stamp: IntArray) -> FloatArray:
    """Spread the reports that share a time stamp evenly over the stamps' resolution."""
    counts, steps_s = np.bincount(stamp), np.diff(np.unique(time_s))
    if counts.max() == 1 or not len(steps_s):
        return time_s
    return np.asarray(time_s + np.median(steps_s) * _count_within(stamp) / counts[stamp])


_RANKED_BEAM = re.compile(
    r"(?:best|top)?(?:beam|ssb|ssbri|cri)(?:id|idx|index)?s?(\d)(?:id|idx|index)?"
)
_RANKED_LEVEL = re.compile(
    rf"(?:best|top)?(?:(?:beam|ssb)(?P<head>\d))?(?P<diff>diff|delta)?(?:{LEVEL})s?(?:dbm?|index|idx)?(?P<tail>\d)?(?:dbm?)?"
)


def read_ranked_columns(cells: Cells) -> Reports | None:
    """Return the reports of a table with pairs such as beam_1, rsrp_1, beam_2 and rsrp_2."""
    beam_headers, level_headers, differential = {}, {}, []
    for header in cells.sheet.columns:
        if match := _RANKED_BEAM.fullmatch(name := normalize_header(header)):
            beam_headers[int(match[1])] = header
        elif (match := _RANKED_LEVEL.fullmatch(name)) and (rank := match["head"] or match["tail"]):
            level_headers[int(rank)] = header
            differential += [header] * bool(match["diff"])
    if len(beam_headers) < 2 or beam_headers.keys() != level_headers.keys():
        return None
    ranks, empty = sorted(beam_headers), np.full(len(cells.sheet), np.nan)
    columns = [read_beam_numbers(cells, beam_headers[rank], "--label") for rank in ranks]
    numbers = np.column_stack([empty if column is None else column for column in columns])
    headers = [level_headers[rank] for rank in ranks]
    levels = np.column_stack([cells.parse_numbers(header) for header in headers])
    unit = _get_unit(cells, headers[0], levels)
    for header in differential:  # in dB, or in 3GPP's steps of 2 dB under the strongest beam
        is_db = _get_unit(cells, header, levels[:, headers.index(header)])
        drop_db = np.abs(levels[:, headers.index(header)]) * (1 if is_db else 2)
        levels[:, headers.index(header)] = levels[:, 0] - drop_db
    return Reports(numbers, levels, unit, [*headers, *beam_headers.values()])


def blank_placeholders(levels: FloatArray, is_rsrp: bool) -> FloatArray:
    """Set to NaN a value such as 0 or -156 that fills the unreported beams of levels in dB."""
    if levels.shape[1] <= _USUAL_REPORTED_BEAMS or not (is_rsrp or (levels < 0).any()):
        return levels
    first_row = np.sort(levels[np.isfinite(levels).any(axis=1).argmax()])
    value = first_row[len(first_row) // 2]
    if (value == 0 or value <= _MAX_PLACEHOLDER_DBM) and (levels == value).mean() > 0.5:
        return np.where(levels == value, np.nan, levels)
    return levels


def is_sparse(power: FloatArray) -> bool:
    """Return whether most measured rows lack beams, so that those are unreported and not lost."""
    counts, beam_count = np.isfinite(power).sum(axis=1), power.shape[1]
    if beam_count <= _USUAL_REPORTED_BEAMS or not counts.any():
        return False
    # The same few beams in every row are a measured subset or dead columns, not the strongest.
    has_fixed_beams = np.isfinite(power).any(axis=0).sum() == counts.max() > _MAX_REPORTED_BEAMS
    is_incomplete = counts[counts > 0] < (counts.max() if has_fixed_beams else beam_count)
    return bool(is_incomplete.mean() > 0.5)


def compress_sparse_powers(power: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the finite entries of `power`, (rows, beams), and their beam indices, both padded."""
    is_missing = np.isnan(power)
    beams = np.argsort(is_missing, axis=1, kind="stable")[:, : (~is_missing).sum(axis=1).max()]
    entries = np.take_along_axis(power, beams, axis=1)
    return entries, np.where(np.isnan(entries), NO_BEAM, beams)


def select_strongest(power: FloatArray, beams: IntArray) -> tuple[IntArray, list[str]]:
    """Return each report's strongest beam, and a problem if rounded levels tie.

    Of tied beams, the first listed is taken if the log ranks them before rounding, which shows
    as significantly higher pooled levels. Otherwise the pooled levels decide.
    """
    rows = np.arange(len(power))
    is_tied = power == np.fmax.reduce(power, axis=1, keepdims=True)
    first, last = is_tied.argmax(axis=1), power.shape[1] - 1 - is_tied[:, ::-1].argmax(axis=1)
    if not (has_tie := is_tied.sum(axis=1) > 1).any():
        return beams[rows, first], []
    level_db = _pool_levels_db(power, beams)
    margin_db = (level_db[rows, first] - level_db[rows, last])[has_tie]
    is_by_number = abs((beams[rows, first] < beams[rows, last])[has_tie].mean() - 0.5) > 0.45
    is_ranked = not is_by_number and margin_db.mean() > 3 * margin_db.std() / len(margin_db) ** 0.5
    if not is_ranked:
        first = np.where(is_tied, level_db, -np.inf).argmax(axis=1)
    rule = "the first listed" if is_ranked else "the strongest over all reports of those beams"
    problem = (
        f"In {has_tie.sum():,} of {len(rows):,} reports several beams tie for the highest level, "
        f"and the label is {rule}."
    )
    return beams[rows, first], [problem]


def _pool_levels_db(power: FloatArray, beams: IntArray) -> FloatArray:
    """Return each entry's mean relative level over the reports that list the same set of beams.

    The path loss dithers the rounding, so the mean resolves differences under one rounding step.
    A rare set is shrunk towards a prior that favours the beams near the report's centre.
    """
    weights = np.nan_to_num(power)
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    prior_db = np.zeros(power.shape)
    for entry in range(power.shape[1]):
        distance = np.minimum(np.abs(beams - beams[:, entry, None]), _MAX_NEIGHBOUR_DISTANCE)
        prior_db -= _PRIOR_DB_PER_BEAM * weights[:, entry, None] * distance
    order = np.argsort(beams, axis=1)
    sets = pd.DataFrame(np.take_along_axis(beams, order, axis=1))
    level_db = to_db(power / np.fmax.reduce(power, axis=1, keepdims=True)).round(3)
    by_set = pd.DataFrame(np.take_along_axis(level_db, order, axis=1), dtype=float).groupby(
        pd.util.hash_pandas_object(sets, index=False)
    )
    sum_db = np.take_along_axis(by_set.transform("sum").to_numpy(), np.argsort(order), axis=1)
    report_count = by_set.transform("size").to_numpy()[:, None]
    pooled_db = (sum_db + _PRIOR_REPORT_COUNT * prior_db) / (report_count + _PRIOR_REPORT_COUNT)
    return np.asarray(pooled_db.round(5) - 1e-6 * beams / MAX_BEAMS)  # independent of line order
