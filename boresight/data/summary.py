"""Summary of a recording: its contents, its data-quality problems and its corrupt sensor files."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby

import numpy as np
from pydantic import BaseModel, Field

from boresight.data.formatting import format_count
from boresight.data.readers.columns import format_role_option
from boresight.data.recording import (
    MAX_GAP_S,
    MAX_SPEED_M_PER_S,
    NO_BEAM,
    Recording,
    Sensor,
    SensorFiles,
)
from boresight.data.sensors.blockage import find_blockage_events
from boresight.errors import BoresightError
from boresight.progress import track_progress

_VALID_STREAK = 8
_TRAILERS = {"jpg": b"\xff\xd9", "jpeg": b"\xff\xd9", "png": b"IEND\xaeB`\x82", "ply": b"\n"}
_HEAD_BYTES = 1024
_VERTEX_COUNT = re.compile(rb"element vertex ([1-9]\d{0,9})")


def find_corrupt_files(sensor: Sensor, files: SensorFiles) -> list[str]:
    """Return the error message of each row whose file exists and cannot be decoded.

    To avoid decoding every file, each list of suspects is decoded until _VALID_STREAK consecutive
    files are valid: bad trailers, the smallest and largest normalised sizes, and an even sample.
    """
    exists = files.size_bytes > 0
    paths, sizes = files.paths[exists].tolist(), files.size_bytes[exists].tolist()
    if not paths:
        return []
    probes = {
        path: _probe_file(path, size)
        for path, size in track_progress(
            zip(paths, sizes, strict=True), f"Checking {sensor}", len(paths)
        )
    }
    by_size = sorted(probes, key=lambda path: probes[path][1])
    sample = [paths[n] for n in np.linspace(0, len(paths) - 1, _VALID_STREAK).astype(int)]
    errors: dict[str, str | None] = {}
    bad_trailer = [path for path in by_size if not probes[path][0]]
    for suspects in (bad_trailer, by_size, by_size[::-1], sample):
        streak = 0
        for path in track_progress(suspects, f"Decoding {sensor}"):
            if path not in errors:
                errors[path] = _get_decode_error(sensor, path)
            if (streak := 0 if errors[path] else streak + 1) == _VALID_STREAK:
                break
    return [error for path in paths if (error := errors.get(path))]


def _probe_file(path: str, size: int) -> tuple[bool, float]:
    """Return whether the file has its format's trailer, and its bytes (per point for PLY)."""
    suffix = path.rpartition(".")[2].lower()
    if (trailer := _TRAILERS.get(suffix)) is None:
        return True, size
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path is slow
        vertices = _VERTEX_COUNT.search(file.read(_HEAD_BYTES)) if suffix == "ply" else None
        file.seek(size - len(trailer))
        return file.read(len(trailer)) == trailer, size / (int(vertices[1]) if vertices else 1)
    return False, 0


def _get_decode_error(sensor: Sensor, path: str) -> str | None:
    from boresight.data.sensors import raw  # lazy: most tables need no sensor decoder

    try:
        raw.read(sensor, path)
    except BoresightError as error:
        return error.message
    return None


_STRAY_TO_USUAL_STEP = 20.0
_MIN_STEP_COUNT = 30


def find_problems(
    recording: Recording, missing: Mapping[Sensor, int], gap_count: int, unseen_beams: list[int]
) -> list[str]:
    """List the problems. missing: rows without a reading. unseen_beams: numbered as in the data."""
    codebook = recording.codebook
    problems = [*recording.problems, *_find_timing_problems(recording, gap_count)]
    problems += _find_jumps(recording)
    nouns = {"gps": "GPS fix", "sweeps": "best beam"}
    problems += [
        f"{count} of {len(recording)} rows have no {nouns[sensor]}."
        if sensor in nouns
        else f"{count} of {len(recording)} {sensor} files are missing or empty."
        for sensor, count in missing.items()
        if count
    ]
    for sensor, files in recording.files.items():
        if reasons := find_corrupt_files(sensor, files):
            count = f"{len(reasons)} of {len(recording)} {sensor} files"
            problems.append(f"{count} are cut short or damaged. {reasons[0]}")
    if recording.role_candidates:
        options = "; ".join(
            " or ".join(format_role_option(role) + shlex.quote(name) for name in names)
            for role, names in recording.role_candidates.items()
        )
        problems.append(f"Some unused columns may have a role. To read them, pass {options}.")
    if unseen_beams:
        problems.append(
            f"No model learns a beam that is never the best: {_format_ranges(unseen_beams)}."
        )
    if codebook and "codebook_size" in recording.assumed:
        problems.append(
            f"There are no {'powers' if recording.power is None else 'full sweeps'}, so "
            f"{codebook.size} beams from {codebook.first_beam} were "
            "assumed. Pass --beams and --first-beam if that is wrong."
        )
    return problems


def _find_timing_problems(recording: Recording, gap_count: int) -> list[str]:
    if recording.time_s is None:
        return []
    problems = []
    if recording.step_s and recording.step_s > MAX_GAP_S:
        problems.append(
            f"Rows are {recording.step_s:g} s apart, so none follows another. "
            "If the time is in milliseconds, pass --column time_ms=COLUMN."
        )
    elif gap_count:
        problems.append(
            f"{gap_count} gaps over {MAX_GAP_S:g} s break flights; no window spans them."
        )
    steps_s = np.diff(recording.time_s)
    if repeat_count := (recording.is_same_track & (steps_s == 0)).sum():
        problems.append(
            f"{repeat_count} rows repeat the time stamp before them. "
            "If several drones share the table, pass --column drone=COLUMN."
        )
    return problems


def _find_jumps(recording: Recording) -> list[str]:
    """Report steps that are faster than any drone or, without times, far longer than the others."""
    if recording.position_m is None or recording.sample_shape:
        return []
    rows = np.flatnonzero(recording.has_reading("gps"))
    is_same = np.diff(recording.segment[rows]) == 0
    distance = np.linalg.norm(np.diff(recording.position_m[rows], axis=0), axis=1)
    if recording.time_s is not None and recording.origin and recording.step_s:
        steps_s = np.maximum(np.diff(recording.time_s[rows]), recording.step_s)
        is_jump, limit = distance > MAX_SPEED_M_PER_S * steps_s, f"{MAX_SPEED_M_PER_S:g} m/s"
        description = f"faster than {limit}"
    elif (is_moving := is_same & (distance > 0)).sum() >= _MIN_STEP_COUNT:
        usual = np.quantile(distance[is_moving], 0.9)
        is_jump = distance > _STRAY_TO_USUAL_STEP * usual * np.diff(rows)
        description = f"by over {_STRAY_TO_USUAL_STEP:g} usual steps"
    else:
        return []
    if not len(jump_rows := rows[1:][is_jump & is_same]):
        return []
    return [
        f"The position jumps {description} {len(jump_rows)} times, first in row "
        f"{recording.index[jump_rows[0]]}: these are stray fixes, or starts of unnamed flights."
    ]


def _format_ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda i: i[1] - i[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


_MAX_LISTED_BEAMS = 256
_MAX_PRINTED_COLUMNS = 20


class Summary(BaseModel):
    source: str
    simulated: bool
    rows: int
    sequences: int = Field(description="Flights or passes.")
    drones: int | None = Field(description="Distinct ids; null without an id column.")
    rate_hz: float | None
    gaps: int = Field(description=f"Pauses over {MAX_GAP_S:g} s inside a flight.")
    beams: int | None = Field(description="Codebook size.")
    codebook_axes: list[int] | None = Field(description="Near field: azimuths, zeniths, ranges.")
    near_field: bool = Field(description="Whether beams focus on points, not in directions.")
    first_beam: int | None
    beams_seen: int | None = Field(description="How many are ever the first station's best.")
    beams_never_seen: list[int] = Field(description=f"Empty over {_MAX_LISTED_BEAMS} beams.")
    label: str | None
    has_powers: bool
    partial_powers: bool = Field(False, description="Whether rows report only their best beams.")
    has_station: bool
    stations: int
    blocked_share: float | None = Field(description="At the first station; null without labels.")
    blockage_events: int | None
    sensors: list[Sensor] = Field(description="Those with at least one reading.")
    missing: dict[Sensor, int] = Field(description="Rows without a reading, by sensor.")
    units: dict[str, str] = Field(description="As read from the file.")
    columns: dict[str, str] = Field(description="Role to column.")
    unused_columns: list[str] = Field([], description="The headers that were not read.")
    role_candidates: dict[str, list[str]] = Field({}, description="Unused columns by likely role.")
    clock_offset_s: float | None = Field(None, description="Of a joined position log.")
    problems: list[str]
    fingerprint: str

    def __str__(self) -> str:
        drones = f", {format_count(self.drones, 'drone')}" if self.drones else ""
        rate = f"{self.rate_hz:g} rows a second" if self.rate_hz else "no time stamps"
        label = f'label "{self.label}"' if self.label else "no label column"
        powers = "with powers" if self.has_powers else "without powers"
        powers = "with partial powers" if self.partial_powers else powers
        unused = ", ".join(self.unused_columns[:_MAX_PRINTED_COLUMNS])
        if (hidden_count := len(self.unused_columns) - _MAX_PRINTED_COLUMNS) > 0:
            unused += f" and {hidden_count} more"
        axes = " x ".join(map(str, self.codebook_axes or []))
        grid = f" (near field: {axes} in azimuth, zenith and range)" * self.near_field
        stations = (
            f"{self.stations} stations, positions" if self.stations > 1 else "station position"
        )
        blockage = []
        if self.blocked_share is not None:
            where = " at the first station" * (self.stations > 1)
            blockage.append(
                f"Blocked{where}: {self.blocked_share:.1%} of rows, "
                f"in {format_count(self.blockage_events or 0, 'event')}"
            )
        lines = [
            f"{self.source}: {self.rows:,} {'simulated ' * self.simulated}rows, "
            f"{format_count(self.sequences, 'flight')}{drones}, {rate}",
            f"Beams: {self.beams}{grid} numbered from {self.first_beam}, {label}, {powers}"
            if self.beams
            else "Beams: none",
            f"Sensors: {', '.join(self.sensors) or 'none'}; "
            f"{stations} {'given' if self.has_station else 'not given'}",
            *blockage,
            f"Read as: {'; '.join(f'{name} in {unit}' for name, unit in self.units.items())}",
            *[f"Unused columns: {unused}"] * bool(unused),
            f"Fingerprint: {self.fingerprint}",
            "Problems:" if self.problems else "No problems found.",
        ]
        return "\n".join([*lines, *(f"- {problem}" for problem in self.problems)])


def summarize_recording(recording: Recording) -> Summary:
    codebook, step_s = recording.codebook, recording.step_s
    sensors = dict.fromkeys([*recording.sensors, *recording.files])
    missing = {sensor: int((~recording.has_reading(sensor)).sum()) for sensor in sensors}
    gap_count = int((recording.is_same_track & (np.diff(recording.segment) > 0)).sum())
    unseen_beams, seen = [], None
    if codebook and recording.beam is not None:
        seen = np.setdiff1d(recording.beam[:, 0], NO_BEAM)
        if codebook.size <= _MAX_LISTED_BEAMS:
            unseen = np.setdiff1d(np.arange(codebook.size), seen)
            unseen_beams = (unseen + codebook.first_beam).tolist()
    blocked = (
        np.full(len(recording), np.nan) if recording.blocked is None else recording.blocked[:, 0]
    )
    has_blockage = bool(np.isfinite(blocked).any())

    return Summary(
        source=recording.source,
        simulated=recording.simulated,
        rows=len(recording),
        sequences=len(np.unique(recording.flight)),
        drones=len(np.unique(recording.drone)) if "drone" in recording.columns else None,
        rate_hz=round(1 / step_s, 2) if step_s else None,
        gaps=gap_count,
        beams=codebook.size if codebook else None,
        codebook_axes=list(codebook.axes) if codebook else None,
        near_field=recording.is_near_field,
        beams_seen=None if seen is None else len(seen),
        first_beam=codebook.first_beam if codebook else None,
        beams_never_seen=unseen_beams,
        label=recording.columns.get("label"),
        has_powers=recording.power is not None,
        partial_powers=recording.power_beams is not None,
        unused_columns=sorted(recording.unused_columns),
        role_candidates={role: list(names) for role, names in recording.role_candidates.items()},
        clock_offset_s=recording.clock_offset_s,
        has_station=bool(recording.stations_m),
        stations=_count_stations(recording),
        blocked_share=round(float(np.nanmean(blocked)), 4) if has_blockage else None,
        blockage_events=len(find_blockage_events(blocked == 1, recording.segment))
        if has_blockage
        else None,
        sensors=recording.sensors,
        missing=missing,
        units=dict(recording.units),
        columns=dict(recording.columns),
        problems=find_problems(recording, missing, gap_count, unseen_beams),
        fingerprint=recording.fingerprint,
    )


def _count_stations(recording: Recording) -> int:
    widths = (part.shape[1] for part in (recording.beam, recording.blocked) if part is not None)
    return max(1, len(recording.stations_m), *widths)
