"""Combines logs: concatenates those of one kind, and joins reports with positions by time."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from boresight.data.concatenation import concatenate_recordings
from boresight.data.readers.clock import ClockOffset, FixInterpolator, estimate_clock_offset
from boresight.data.readers.columns import TIME_ROLES
from boresight.data.readers.options import ReadOptions
from boresight.data.readers.times import AMBIGUOUS_DATE, DAY_S, TIME_OF_DAY
from boresight.data.recording import MAX_SPEED_M_PER_S, NO_BEAM, Recording
from boresight.errors import BoresightError
from boresight.radio.types import BoolArray, IntArray, TextArray

_TRACK_ROLES = ("index", "flight", "drone", *TIME_ROLES, "clock", "date")


def combine_logs(parts: Sequence[Recording], options: ReadOptions) -> Recording:
    """Return `parts` as one recording. Logs of positions alone complete the logs without any."""
    tracks = [part for part in parts if part.sensors == ["gps"] and part.blocked is None]
    reports = [part for part in parts if part.position_m is None]
    if not tracks or not reports:
        return concatenate_recordings(parts)
    for part in (*reports, *tracks):
        if part.time_s is None:
            raise BoresightError(
                "no_time",
                f"{Path(part.source).name} has no time stamps, which join reports and positions.",
                "Name the column with --column time=COLUMN, or merge the files into one table.",
                "columns",
            )
    # Logs that count from their own start have one offset each.
    dated = [track for track in tracks if track.has_unix_time]
    groups = [dated] * bool(dated) + [[track] for track in tracks if not track.has_unix_time]
    joined = concatenate_recordings(reports)
    for group in groups:
        joined = _join_positions(joined, group, options.clock_offset_s)
    complete = [part for part in parts if part not in tracks and part not in reports]
    return concatenate_recordings([joined, *complete])


def _join_positions(
    reports: Recording, tracks: Sequence[Recording], offset_s: float | None
) -> Recording:
    """Return `reports` with the positions of `tracks`, interpolated to the reports' times."""
    names = Path(tracks[0].source).name + f" and {len(tracks) - 1} more" * (len(tracks) > 1)
    # A file without a drone column is one drone's, which its file name may identify.
    fixes = concatenate_recordings(
        [
            track
            if "drone" in track.columns
            else replace(
                track,
                drone=np.full(len(track), Path(track.source).stem),
                columns={**track.columns, "drone": ""},
            )
            for track in tracks
        ]
    )
    # The reports may have a frame, from their station's columns or from an earlier join.
    fixes = fixes.change_origin(reports.origin).change_ground_altitude(reports.ground_altitude_m)
    assert reports.time_s is not None and fixes.time_s is not None and fixes.position_m is not None
    report_drone, fix_drone = _match_drones(reports, fixes, names)
    is_stray = _find_stray_fixes(fixes)
    is_usable = fixes.has_reading("gps") & (fix_drone >= 0) & ~is_stray
    logs = (reports, fixes)
    is_dated = all(log.has_unix_time and log.units["time"] != AMBIGUOUS_DATE for log in logs)
    is_wall_clock = all(log.has_unix_time or log.units["time"] == TIME_OF_DAY for log in logs)
    start_s = fixes.epoch_s - reports.epoch_s
    if is_wall_clock and not is_dated:  # only the times of day compare
        start_s -= DAY_S * round(start_s / DAY_S)
    interpolator = FixInterpolator(
        fixes.time_s[is_usable] + start_s,
        fix_drone[is_usable],
        fixes.position_m[is_usable],
    )
    if offset_s is None:
        beam = np.full(len(reports), NO_BEAM) if reports.beam is None else reports.beam[:, 0]
        offset = estimate_clock_offset(
            interpolator, reports.time_s, report_drone, beam, is_wall_clock, is_dated
        )
    else:
        offset = ClockOffset(offset_s, "as --clock-offset-s says")
    position_m = interpolator.interpolate(reports.time_s + offset.offset_s, report_drone)
    if np.isnan(position_m).all():
        raise BoresightError(
            "no_overlap",
            f"The reports span {_format_span(reports)} and the positions in {names} span "
            f"{_format_span(fixes)}. No clock offset clearly aligns them.",
            "Check that the files are of the same flights, or pass --clock-offset-s with the "
            "seconds by which the positions' clock is ahead.",
            "clock_offset_s",
        )
    if reports.position_m is not None:
        position_m = np.where(np.isnan(reports.position_m), position_m, reports.position_m)
    problems = [*reports.problems, *fixes.problems, *offset.describe(names)]
    if is_stray.any():
        problems.append(f"{is_stray.sum()} stray fixes in {names} were left out.")
    if unmatched := np.unique(fixes.drone[fix_drone < 0]).tolist():
        problems.append(f"The fixes of {', '.join(unmatched[:8])} match no drone of the reports.")
    if fixes.step_s and reports.step_s and fixes.step_s > 2 * reports.step_s:
        problems.append(
            f"Positions are interpolated between fixes {fixes.step_s:.2g} s apart. A live receiver "
            "lacks the later fix, so forecasts may score better here than live."
        )
    position_columns = {r: name for r, name in fixes.columns.items() if r not in _TRACK_ROLES}
    return replace(
        reports,
        paths=(*reports.paths, *fixes.paths),
        position_m=position_m,
        origin=fixes.origin,
        ground_altitude_m=fixes.ground_altitude_m,
        stations_m=(reports.stations_m if fixes.origin else ()) or fixes.stations_m,
        clock_offset_s=offset.offset_s,
        simulated=reports.simulated or fixes.simulated,
        assumed=reports.assumed | (fixes.assumed - {"flights"}),
        columns={**reports.columns, **position_columns},
        chosen_roles=reports.chosen_roles | fixes.chosen_roles,
        unused_columns=reports.unused_columns | fixes.unused_columns,
        role_candidates={
            role: headers
            for role, headers in {**fixes.role_candidates, **reports.role_candidates}.items()
            if role not in reports.columns and role not in position_columns
        },
        units={**fixes.units, **reports.units},
        problems=tuple(problems),
    )


def _find_stray_fixes(fixes: Recording) -> BoolArray:
    """Return a mask of the fixes that are too far from both neighbours for any drone's speed."""
    assert fixes.position_m is not None and fixes.time_s is not None
    distance_m = np.linalg.norm(np.diff(fixes.position_m, axis=0), axis=1)
    is_jump = distance_m > MAX_SPEED_M_PER_S * np.maximum(np.diff(fixes.time_s), fixes.step_s or 0)
    is_jump &= fixes.is_same_track & (fixes.origin is not None)
    return np.asarray(np.append(False, is_jump) & np.append(is_jump, False))


def _match_drones(reports: Recording, fixes: Recording, names: str) -> tuple[IntArray, IntArray]:
    """Return a drone index for each report and each fix; -1 for a fix of no reported drone."""
    if not _has_simultaneous_drones(reports) and not _has_simultaneous_drones(fixes):
        is_named_alike = "drone" in reports.columns and np.isin(fixes.drone, reports.drone).any()
        if not is_named_alike:
            return np.zeros(len(reports), np.int64), np.zeros(len(fixes), np.int64)
    report_drone, report_ids = pd.factorize(reports.drone)
    fix_drone, fix_ids = pd.factorize(fixes.drone)
    matches = np.array([_find_drone(name, report_ids.tolist()) for name in fix_ids.tolist()])
    if "drone" not in reports.columns or (matches < 0).all():
        raise BoresightError(
            "unmatched_drones",
            f"Several drones fly at once, and the reports' ids ({_format_ids(report_ids)}) match "
            f"none of those in {names} ({_format_ids(fix_ids)}).",
            "Give both files a drone_id column with the same ids, or put the id into the name of "
            "each position file, as in gps_ue7.csv.",
            "data",
        )
    return report_drone, matches[fix_drone]


def _has_simultaneous_drones(log: Recording) -> bool:
    spans = pd.Series(log.time_s).groupby(log.segment).agg(["min", "max"]).to_numpy().tolist()
    return any(later[0] < earlier[1] for earlier, later in pairwise(sorted(spans)))


def _find_drone(name: str, report_ids: list[str]) -> int:
    """Return the index of the only id that equals `name`, a part of it, or its number; or -1."""

    def tokenize(text: str) -> list[str]:
        return [token.lstrip("0") or "0" for token in re.findall(r"\d+|[^\W\d_]+", text.casefold())]

    tokens, candidates = tokenize(name), list(map(tokenize, report_ids))
    numbers = list(filter(str.isdigit, tokens))
    for is_match in (
        [candidate == tokens for candidate in candidates],
        [f" {' '.join(candidate)} " in f" {' '.join(tokens)} " for candidate in candidates],
        [bool(numbers) and list(filter(str.isdigit, c)) == numbers for c in candidates],
    ):
        if sum(is_match) == 1:
            return is_match.index(True)
    return -1


def _format_ids(ids: TextArray) -> str:
    return ", ".join(ids[:8].tolist())


def _format_span(log: Recording) -> str:
    assert log.time_s is not None
    ends_s = log.epoch_s + np.array([log.time_s.min(), log.time_s.max()])
    if log.has_unix_time:
        return " to ".join(map(str, ends_s.astype(np.int64).astype("datetime64[s]")))
    return f"{ends_s[0]:,.0f} s to {ends_s[1]:,.0f} s"
