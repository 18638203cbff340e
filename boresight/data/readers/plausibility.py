"""Checks that rows form tracks and that the label varies, and proposes roles for columns."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from boresight.data.readers.cells import Cells
from boresight.data.readers.columns import normalize_header
from boresight.data.readers.options import MAX_BEAMS
from boresight.data.recording import NO_BEAM, Recording
from boresight.errors import BoresightError
from boresight.radio.types import FloatArray, IntArray

_MIN_STEP_COUNT = 30
# Consecutive rows of a track are much closer than two random ones; shuffled rows are as far.
_MAX_TRACK_ROUGHNESS = 0.6
_MAX_INTERLEAVED_ROUGHNESS = 0.2
_MIN_POWER_COLUMNS = 8
_MIN_BEAM_SPREAD = 2.0
_MAX_INTERLEAVED_COUNT = 32
_MAX_CHECKED_ROWS = 20_000
_MAX_CHECKED_COLUMNS = 60
_MAX_CANDIDATES = 4


def check_plausibility(recording: Recording, cells: Cells) -> Recording:
    """Return `recording` with the findings. `cells` has the same rows in the same order."""
    head = recording.select(np.arange(min(len(recording), _MAX_CHECKED_ROWS)))
    unused = [header for header in cells.sheet.columns if header in recording.unused_columns]
    columns = cells.select(np.arange(len(head)))
    candidates = _find_role_candidates(head, columns, unused[:_MAX_CHECKED_COLUMNS])
    problems, sample_shape = _check_label(recording), recording.sample_shape
    prefixes = Counter(header.rstrip("0123456789") for header in unused)
    runs = [prefix for prefix, count in prefixes.items() if prefix and count >= _MIN_POWER_COLUMNS]
    if runs and recording.power is None:
        candidates = {r: h for r, h in candidates.items() if h[0].rstrip("0123456789") not in runs}
        candidates["power"] = runs
    elif _has_report_lines(head):
        problems.append(
            "Most rows share a time stamp and a position with the previous one, but not its beam. "
            "If they are the lines of one report, name their level with --column rsrp=COLUMN."
        )
    if sample_shape is None and not _is_track(head, np.arange(len(head)), head.segment):
        sample_shape = (1, 0)
        problems.append(_describe_disorder(head))
        candidates |= _find_ordering_columns(head, columns, unused[:_MAX_CHECKED_COLUMNS])
    return replace(
        recording,
        sample_shape=sample_shape,
        role_candidates={
            role: tuple(names[:_MAX_CANDIDATES]) for role, names in candidates.items()
        },
        problems=(*recording.problems, *problems),
    )


def _check_label(recording: Recording) -> list[str]:
    if recording.beam is None or recording.codebook is None:
        return []
    labels = recording.beam[recording.beam[:, 0] != NO_BEAM, 0]
    if len(labels) < _MIN_STEP_COUNT or np.ptp(labels):
        return []
    header = recording.columns.get("label")
    subject = f'Column "{header}"' if header else "The strongest power"
    return [
        f"{subject} gives beam {labels[0] + recording.codebook.first_beam} in every row. A "
        "constant label cannot be learned: name the column of best beams with --label."
    ]


def _has_report_lines(recording: Recording) -> bool:
    if recording.time_s is None or recording.beam is None or recording.power is not None:
        return False
    is_line = (np.diff(recording.time_s) == 0) & (np.diff(recording.beam[:, 0]) != 0)
    if recording.position_m is not None:
        is_line &= ~np.diff(recording.position_m, axis=0).any(axis=1)
    return len(recording) >= _MIN_STEP_COUNT and bool(is_line.mean() > 0.45)


def _compute_distances(
    values: FloatArray, track: IntArray, lag: int = 1
) -> tuple[float, float] | None:
    """Return the median distance between rows `lag` apart, and between random rows of a track."""
    is_valid = np.isfinite(values).all(axis=1)
    values, track = values[is_valid], track[is_valid]
    if (is_same := track[lag:] == track[:-lag]).sum() < _MIN_STEP_COUNT:
        return None
    shuffled = values[np.lexsort([np.random.default_rng(0).random(len(track)), track])]
    ordered, random = (
        float(np.median(np.linalg.norm(rows[lag:] - rows[:-lag], axis=1)[is_same]))
        for rows in (values, shuffled)
    )
    return ordered, random


def _is_track(recording: Recording, order: IntArray, track: IntArray) -> bool:
    """Return False only if every signal is as rough in `order` as when shuffled.

    track: each ordered row's track, ascending. A hover has a rough position but a steady beam.
    """
    is_rough = []
    if recording.position_m is not None:
        distances = _compute_distances(recording.position_m[order, :2], track)
        if distances and distances[1] > 0:
            is_rough.append(distances[0] > _MAX_TRACK_ROUGHNESS * distances[1])
    # With time stamps, rough beams alone are a noisy link.
    if recording.beam is not None and (is_rough or recording.time_s is None):
        beam = recording.beam[order, :1]
        if distances := _compute_distances(np.where(beam == NO_BEAM, np.nan, beam), track):
            is_spread = distances[1] >= _MIN_BEAM_SPREAD
            is_rough.append(is_spread and distances[0] > _MAX_TRACK_ROUGHNESS * distances[1])
    return not (is_rough and all(is_rough))


def _describe_disorder(recording: Recording) -> str:
    consequence, position_m = "Training predicts only the current beam", recording.position_m
    for lag in range(2, _MAX_INTERLEAVED_COUNT) if position_m is not None else ():
        assert position_m is not None
        distances = _compute_distances(position_m[:, :2], recording.segment, lag)
        if distances and distances[0] < _MAX_INTERLEAVED_ROUGHNESS * distances[1]:
            return (
                f"The rows are not in one track's order: {lag} users are interleaved. "
                f"{consequence} until you pass --column drone=COLUMN."
            )
    return (
        "The rows are not in time order: consecutive rows are as far apart as random ones, as "
        f"with shuffled samples or mixed users. {consequence}. Held-out rows then lie beside "
        "training rows, so the scores overstate those on a new flight."
    )


def _find_ordering_columns(
    recording: Recording, cells: Cells, headers: list[str]
) -> dict[str, list[str]]:
    """Return the columns that make tracks of the rows, by grouping or by sorting them."""
    candidates = defaultdict(list)
    for header in headers:
        codes, distinct = pd.factorize(cells.get_text(header))
        if 1 < len(distinct) <= len(codes) / 10:
            track = recording.segment * len(distinct) + codes
            order = np.argsort(track, kind="stable")
            is_beam = "beam" in normalize_header(header)  # its groups have a steady label
            if not is_beam and _is_track(recording, order, track[order]):
                candidates["drone"].append(header)
        elif (values := _parse_column(cells, header)) is not None and not (values % 1).any():
            order = np.lexsort([values, recording.segment])
            if len(distinct) > len(codes) / 2 and _is_track(
                recording, order, recording.segment[order]
            ):
                candidates["index"].append(header)
    return candidates


def _parse_column(cells: Cells, header: str) -> FloatArray | None:
    try:
        values = cells.parse_numbers(header) if cells.is_numeric(header) else None
    except BoresightError:
        return None
    return None if values is None or np.isnan(values).mean() > 0.5 else values


def _find_role_candidates(
    recording: Recording, cells: Cells, headers: list[str]
) -> dict[str, list[str]]:
    """Return, for each role that `recording` lacks, the `headers` whose values suit it."""
    candidates: dict[str, list[str]] = defaultdict(list)
    degrees = []
    for header in headers:
        name, values = normalize_header(header), _parse_column(cells, header)
        if values is None:
            continue
        finite = values[np.isfinite(values)]
        spread, is_integer = np.ptp(finite), not (finite % 1).any()
        if is_integer and finite.min() >= -1 and finite.max() <= MAX_BEAMS and spread:
            if "label" not in recording.columns and _could_be_label(recording, name, values):
                candidates["label"].append(header)
        elif (
            0 < spread < 0.5
            and 1 < np.abs(finite).max() <= 180
            and (finite.round(4) != finite).any()
        ):
            degrees.append((header, np.abs(finite).max() <= 90))
        if (
            recording.time_s is None
            and (np.diff(finite) > 0).mean() > 0.9
            and (not is_integer or finite.min() > 1e9)
        ):
            candidates["time"] += [header] * bool(spread >= 0.5)
        if "height" not in recording.units and re.search("height|alt|hoehe|höhe", name) and spread:
            candidates["height_ft" if re.search("ft$|feet", name) else "height_m"].append(header)
    if recording.position_m is None and len(degrees) >= 2:
        lat = next((header for header, is_lat in degrees if is_lat), None)
        if lat:
            candidates["lat"] = [lat]
            candidates["lon"] = [next(header for header, _ in degrees if header != lat)]
    if "flight" not in recording.columns:
        candidates["flight"] = [
            header
            for header in headers
            if header not in candidates["label"] and _has_long_runs(cells, header)
        ]
    return {role: names for role, names in candidates.items() if names}


def _could_be_label(recording: Recording, name: str, values: FloatArray) -> bool:
    if recording.beam is None:
        return bool(re.search("beam|label|target|class", name)) or len(np.unique(values)) in range(
            8, len(values) // 2
        )
    offset = values - recording.beam[:, 0]
    return bool(max((offset == 0).mean(), (offset == 1).mean()) > 0.9)


def _has_long_runs(cells: Cells, header: str) -> bool:
    """Return whether each of the column's values fills one run of rows, like a flight's name."""
    codes, distinct = pd.factorize(cells.get_text(header))
    is_counter = not cells.is_numeric(header) or distinct.str.fullmatch(r"\d{1,4}").all()
    run_count = 1 + np.count_nonzero(np.diff(codes))
    return bool(is_counter and 2 <= run_count == len(distinct) <= len(codes) / 10)
