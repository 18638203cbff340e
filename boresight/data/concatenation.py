"""Concatenates recordings of one site and codebook into one recording."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from boresight.data.recording import MAX_GAP_S, NO_BEAM, Recording, Sensor, SensorFiles
from boresight.errors import BoresightError
from boresight.radio.types import FloatArray, IntArray, TextArray

MAX_STATION_SPREAD_M = 50.0
_MAX_SITE_DISTANCE_M = 10_000.0  # beyond any millimetre-wave link
# Each array's value in the rows of a part that lacks it.
_FILL_VALUES = {
    "position_m": np.nan,
    "true_position_m": np.nan,
    "beam": NO_BEAM,
    "power": np.nan,
    "power_beams": NO_BEAM,
    "blocked": np.nan,
    "faults": "",
    "channels": "",
    "city": "",
}


def concatenate_recordings(parts: Sequence[Recording]) -> Recording:
    """Return the rows of `parts` in one frame, codebook and clock, ordered by flight.

    Flight names and row identifiers that collide get their part's file name as a prefix.
    """
    if len(parts) == 1:
        return parts[0]
    parts = _align_codebooks(_align_frames(parts))
    names = _name_parts(parts)
    time_s, epoch_s, problems = _concatenate_times(parts)
    flight, drone = _name_tracks(parts, names, time_s)
    index = np.concatenate([part.index for part in parts])
    if pd.Series(index).duplicated().any():
        index = _prefix_names(names, [part.index for part in parts])
    if any(part.power_beams is not None for part in parts):
        parts = [_list_power_beams(part) for part in parts]
    unused = frozenset().union(*(part.unused_columns for part in parts))
    combined = replace(
        parts[0],
        paths=tuple(path for part in parts for path in part.paths),
        index=index,
        flight=flight,
        drone=drone,
        time_s=time_s,
        epoch_s=epoch_s,
        files=_concatenate_files(parts),
        simulated=any(part.simulated for part in parts),
        sample_shape=min((part.sample_shape for part in parts if part.sample_shape), default=None),
        assumed=frozenset().union(*(part.assumed for part in parts)),
        chosen_roles=frozenset().union(*(part.chosen_roles for part in parts)),
        unused_columns=unused,
        problems=tuple(dict.fromkeys([*problems, *(p for part in parts for p in part.problems)])),
        **{name: _merge_mappings(parts, name) for name in ("columns", "units", "role_candidates")},
        **{
            name: _concatenate_arrays(parts, [getattr(part, name) for part in parts], fill)
            for name, fill in _FILL_VALUES.items()
        },
    )
    return _drop_overlap(combined.select(argsort_tracks(combined)))


def rank_naturally(names: TextArray) -> IntArray:
    """Return each name's rank in natural order: "flight 2" comes before "flight 10"."""
    inverse, distinct = pd.factorize(names)
    padded = pd.Series(distinct).str.replace(r"\d+", lambda run: run[0].zfill(20), regex=True)
    return np.asarray(np.argsort(np.argsort(padded.to_numpy(str), kind="stable"))[inverse])


def argsort_tracks(recording: Recording, tie_breaker: FloatArray | None = None) -> IntArray:
    """Return the stable order by flight, drone, time and `tie_breaker`."""
    keys = [
        tie_breaker,
        recording.time_s,
        *map(rank_naturally, (recording.drone, recording.flight)),
    ]
    return np.asarray(np.lexsort([key for key in keys if key is not None]))


def infer_flights_from_gaps(time_s: FloatArray) -> TextArray:
    """Split at gaps in all drones' reports, so that simultaneous drones are held out together."""
    order = np.argsort(time_s)
    number = np.cumsum(np.diff(time_s[order], prepend=-np.inf).round(3) > MAX_GAP_S)
    return np.asarray(number[np.argsort(order)].astype(f"U{len(str(number[-1]))}"))


def _raise_mismatch(first: Recording, second: Recording, cause: str) -> NoReturn:
    message = f'"{first.source}" and "{second.source}" {cause}.'
    fix = "Name only files of one site and codebook, or make them alike."
    raise BoresightError("mixed_data", message, fix, "data")


def _name_parts(parts: Sequence[Recording]) -> list[str]:
    stems = [Path(part.source).stem for part in parts]
    is_unique = len(set(stems)) == len(stems)
    return stems if is_unique else [f"{stem}-{n}" for n, stem in enumerate(stems, 1)]


def _prefix_names(prefixes: Sequence[str], columns: Sequence[TextArray]) -> TextArray:
    pairs = zip(prefixes, columns, strict=True)
    return np.concatenate([np.strings.add(f"{prefix}:", column) for prefix, column in pairs])


def _merge_mappings(parts: Sequence[Recording], name: str) -> Any:
    """Merge the parts' mappings `name`. The first part with a key gives its value."""
    merged: dict[str, Any] = {}
    for part in parts:
        merged |= {key: value for key, value in getattr(part, name).items() if key not in merged}
    return merged


def _align_frames(parts: Sequence[Recording]) -> list[Recording]:
    """Return `parts` with one origin, one ground altitude and one list of stations."""
    located = [part for part in parts if part.position_m is not None]
    if not located:
        return list(parts)
    reference = max(located, key=lambda part: len(part.stations_m))
    for part in located:
        if (part.origin is None) != (reference.origin is None):
            _raise_mismatch(reference, part, "mix latitude and longitude with local coordinates")
        if ("height" in part.units) != ("height" in reference.units):
            _raise_mismatch(reference, part, "do not both have heights")
        if part.origin and reference.origin:
            distance_m = reference.origin.compute_distance_m(part.origin)
            if distance_m > (MAX_STATION_SPREAD_M if part.stations_m else _MAX_SITE_DISTANCE_M):
                _raise_mismatch(reference, part, f"are from sites {distance_m:,.0f} m apart")
    altitudes_m = [part.ground_altitude_m for part in located if part.ground_altitude_m is not None]
    ground_m = min(altitudes_m, default=None)
    frame: dict[str, Any] = {
        "origin": reference.origin,
        "stations_m": reference.stations_m,
        "ground_altitude_m": ground_m,
    }
    return [
        replace(part.change_origin(reference.origin).change_ground_altitude(ground_m), **frame)
        for part in parts
    ]


def _align_codebooks(parts: Sequence[Recording]) -> list[Recording]:
    """Return `parts` with one codebook. A stated size or numbering overrides an inferred one."""
    labelled = [(part, part.codebook) for part in parts if part.codebook]
    if not labelled:
        return list(parts)
    numbered = [item for item in labelled if "first_beam" not in item[0].assumed]
    sized = [item for item in labelled if "codebook_size" not in item[0].assumed]
    reference, codebook = max(sized or labelled, key=lambda item: item[1].size)
    first_beam = min(own.first_beam for _, own in numbered or labelled)
    if not sized:
        highest = max(part.get_highest_beam() + own.first_beam for part, own in labelled)
        codebook = codebook._replace(axes=(max(2, 1 << (highest - first_beam).bit_length()),))
    codebook = codebook._replace(first_beam=first_beam)
    known = {"first_beam"} if numbered else set[str]()
    known |= {"codebook_size"} if sized else set()
    aligned = []
    for part in parts:
        if own := part.codebook:
            if "codebook_size" not in part.assumed:
                if (own.axes, own.grid) != (codebook.axes, codebook.grid):
                    cause = f"have different codebooks, of {codebook.size} and {own.size} beams"
                    _raise_mismatch(reference, part, cause)
            elif part.get_highest_beam() + own.first_beam - first_beam >= codebook.size or (
                own.first_beam < first_beam
            ):
                _raise_mismatch(reference, part, "number their beams differently")
            else:
                part = part.shift_beams(own.first_beam - first_beam)
        aligned.append(replace(part, codebook=codebook, assumed=part.assumed - known))
    return aligned


def _concatenate_times(parts: Sequence[Recording]) -> tuple[FloatArray | None, float, list[str]]:
    """Return the rows' times, their epoch and the problems."""
    if untimed := [part for part in parts if part.time_s is None]:
        problem = f'"{untimed[0].source}" has no time stamps, so those of all files were left out.'
        return None, 0.0, [problem] * (len(untimed) < len(parts))
    epoch_s = min(part.epoch_s for part in parts)
    times_s = [part.time_s + (part.epoch_s - epoch_s) for part in parts if part.time_s is not None]
    steps_s = [part.step_s for part in parts if part.step_s]
    problems = []
    if steps_s and max(steps_s) > 1.5 * min(steps_s):
        problems.append(
            f"The files' rates range from {1 / max(steps_s):.3g} to {1 / min(steps_s):.3g} rows "
            "a second, and a model learns one step duration."
        )
    return np.concatenate(times_s), epoch_s, problems


def _name_tracks(
    parts: Sequence[Recording], names: Sequence[str], time_s: FloatArray | None
) -> tuple[TextArray, TextArray]:
    """Return each row's flight and drone. A flight may continue from one file into the next."""
    flights, drone = [part.flight for part in parts], np.concatenate([p.drone for p in parts])
    rows = pd.DataFrame({"part": np.repeat(np.arange(len(parts)), [len(p) for p in parts])})
    rows = rows.assign(flight=np.concatenate(flights), time_s=np.nan if time_s is None else time_s)
    has_one_clock = all(part.has_unix_time for part in parts)
    if time_s is not None and all("flights" in part.assumed for part in parts):
        spans = sorted(rows.groupby("part")["time_s"].agg(["min", "max"]).to_numpy().tolist())
        if all(earlier[1] <= later[0] for earlier, later in pairwise(spans)):
            return infer_flights_from_gaps(time_s), drone
        if has_one_clock:  # simultaneous logs without a drone column are different drones
            if not all("drone" in part.columns for part in parts) and not _repeat_rows(
                parts, time_s
            ):
                drone = _prefix_names(names, [part.drone for part in parts])
            return infer_flights_from_gaps(time_s), drone
    pieces = rows.groupby(["flight", "part"])["time_s"].agg(["min", "max"]).sort_values("min")
    by_flight = pieces.groupby("flight")
    gap_s = (pieces["min"] - by_flight["max"].shift())[by_flight.cumcount() > 0]
    has_drone_ids = has_one_clock and all("drone" in part.columns for part in parts)
    if gap_s.between(-np.inf if has_drone_ids else 0, MAX_GAP_S).all():
        return np.concatenate(flights), drone
    return _prefix_names(names, flights), drone


def _repeat_rows(parts: Sequence[Recording], time_s: FloatArray) -> bool:
    """Return whether the rows that share a time are copies, as where rotated logs overlap."""
    columns = [time_s[:, None]]
    for name in ("position_m", "beam"):
        values = _concatenate_arrays(parts, [getattr(part, name) for part in parts], 0)
        columns += [] if values is None else [values]
    rows = pd.DataFrame(np.hstack(columns).round(3))
    return bool(rows.duplicated().sum() > 0.9 * rows.duplicated([0]).sum())


def _list_power_beams(part: Recording) -> Recording:
    """Return `part` with its full sweeps in the layout of partial reports."""
    if part.power is None or part.power_beams is not None:
        return part
    beams = np.where(np.isnan(part.power), NO_BEAM, np.arange(part.power.shape[2]))
    return replace(part, power_beams=beams)


def _concatenate_arrays(
    parts: Sequence[Recording], arrays: Sequence[NDArray[Any] | None], fill: object
) -> Any:
    """Concatenate `arrays` by row. An absent array, station or report entry becomes `fill`."""
    if not (present := [array for array in arrays if array is not None]):
        return None
    shape = np.max([array.shape for array in present], axis=0)[1:]
    result = np.full((sum(map(len, parts)), *shape), fill, np.result_type(*present))
    for start, array in zip(np.cumsum([0, *map(len, parts)]), arrays, strict=False):
        if array is not None:
            result[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
    return result


def _concatenate_files(parts: Sequence[Recording]) -> dict[Sensor, SensorFiles]:
    files = {}
    for sensor in dict.fromkeys(sensor for part in parts for sensor in part.files):
        columns = [part.files.get(sensor) for part in parts]
        files[sensor] = SensorFiles(
            _concatenate_arrays(parts, [None if c is None else c.paths for c in columns], ""),
            _concatenate_arrays(parts, [None if c is None else c.size_bytes for c in columns], 0),
        )
    return files


def _drop_overlap(recording: Recording) -> Recording:
    """Drop the rows that equal the previous one in track, time, position and label."""
    if recording.time_s is None or not recording.has_unix_time or not recording.step_s:
        return recording
    steps_s = np.abs(np.diff(recording.time_s))
    is_repeat = recording.is_same_track & (steps_s < 1e-4)
    if is_repeat.mean() > 0.5:  # coarse time stamps, not an overlap
        return recording
    for values in (recording.position_m, recording.beam):
        if values is not None:
            is_repeat &= np.isclose(values[1:], values[:-1], rtol=0, atol=1e-4, equal_nan=True).all(
                axis=1
            )
    if not is_repeat.any():
        return recording
    problem = f"{is_repeat.sum()} rows repeat an earlier one and were left out."
    recording = recording.select(np.append(True, ~is_repeat))
    return replace(recording, problems=(*recording.problems, problem))
