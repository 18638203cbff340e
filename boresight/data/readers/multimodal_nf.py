"""Reader for the Multimodal-NF layout: the public dataset, or `simulate near-field` output."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from boresight.data.readers import nf_channels
from boresight.data.readers.nf_channels import (
    SENSOR_FILES,
    find_datasets,
    find_sensor_files,
    get_dataset,
    make_file_error,
    make_references,
    open_nf_file,
    read_optional,
)
from boresight.data.readers.options import MAX_ROWS, require_limit
from boresight.data.recording import NO_BEAM, Recording
from boresight.errors import BoresightError
from boresight.radio.codebook import Codebook
from boresight.radio.types import FloatArray, IntArray

SLOT_S = 0.1
TOP_BEAM_COUNT = 5
_ADDED_NOISE_M = 1.0
_UNITS = {"position": "m", "height": "m", "time": f"slots of {SLOT_S:g} s", "power": "linear SNR"}


def is_multimodal_nf(data: str | os.PathLike[str]) -> bool:
    return bool(find_datasets(data))


def read_multimodal_nf(*data: str | os.PathLike[str]) -> Recording:
    """Read dataset files, or all of those in directories, with their image and LiDAR files."""
    roots: dict[Path, Path] = {}
    for item in data:
        if not (paths := find_datasets(item)):
            message = f'"{item}" holds no file named like City_001_dataset.h5.'
            raise BoresightError("not_found", message, "Name such a file, or its folder.", "data")
        roots |= dict.fromkeys(paths, Path(item).expanduser().resolve())
    parts: list[Recording] = []
    for path, root in roots.items():
        parts.append(_read_file(path, root, sum(map(len, parts))))
    _require_one_dataset(parts)
    from boresight.data.concatenation import concatenate_recordings  # lazy: imports pandas

    recording = concatenate_recordings(parts)
    files, problems = dict(recording.files), list(recording.problems)
    for sensor, (suffix, _) in SENSOR_FILES.items():
        if missing := [Path(part.source) for part in parts if not part.files[sensor].paths[0]]:
            count = f"{len(missing)} of {len(parts)} dataset files, such as {missing[0].name}"
            problems.append(f"No *{suffix} file was found for {count}.")
        if len(missing) == len(parts):
            del files[sensor]
    if (city_count := len({part.flight[0].partition("-")[0] for part in parts})) > 1:
        problems.append(
            f"The flights come from {city_count} cities. Splits hold out whole cities, unless "
            "there are too few for one each in training, validation and any test."
        )
    return replace(recording, source=str(data[0]), files=files, problems=tuple(problems))


def _read_file(path: Path, root: Path, prior_row_count: int) -> Recording:
    with open_nf_file(path) as file:
        if not (rows := len(positions := get_dataset(file, "Pos", None, 3))):
            raise make_file_error(path, "has no rows")
        require_limit(root.name, prior_row_count + rows, MAX_ROWS, "rows", "Name fewer cities.")
        true_m = positions[()].astype(float)
        city, trajectory = get_dataset(file, "Metadata", rows, 2)[()].astype(np.int64).T
        codebook = nf_channels.read_codebook(file)
        assert codebook.grid is not None
        beams, power = _read_top_beams(file, codebook, rows)
        channels = nf_channels.find_channel_dataset(file, codebook.grid, rows)
        fix_m, has_los = read_optional(file, "Gps", rows, 3), read_optional(file, "Has_LoS", rows)
        if "Faults" in file and getattr(file["Faults"], "shape", None) != (rows,):
            raise make_file_error(path, 'has "Faults" that are not one text a row')
        faults = file["Faults"][()].astype(str) if "Faults" in file else None
        problems = []
        if has_los is not None and not has_los.any() and fix_m is None:
            problems.append('"Has_LoS" is 0 in every row of a file, which is likely an error.')
        if channels == "H" and not nf_channels.powers_match_grid(file, codebook, beams, power):
            problems.append(
                '"H" does not give the powers in "BeamPower" with the assumed codebook, so '
                "geometric look-ups and rates may be wrong."
            )
    if fix_m is None:
        noise = np.random.default_rng(np.abs([city[0], trajectory[0]])).normal(size=true_m.shape)
        fix_m = true_m + _ADDED_NOISE_M * noise
        problems.append(
            f'"Pos" is the true position, so GPS is "Pos" plus seeded noise of '
            f"{_ADDED_NOISE_M:g} m on each axis."
        )
    starts = np.flatnonzero(np.diff([city, trajectory], prepend=-np.inf).any(axis=0))
    lengths = np.diff(starts, append=rows)
    names = [f"{city[start]}-{trajectory[start]}" for start in starts]
    if len(set(names)) < len(names):
        raise make_file_error(
            path, f"has trajectory {Counter(names).most_common(1)[0][0]} in several pieces"
        )
    flight, slot = np.repeat(names, lengths), np.arange(rows) - np.repeat(starts, lengths)
    return Recording(
        source=str(path),
        paths=(str(path),),
        city=city.astype(str),
        index=np.strings.add(flight, np.array([f"-{n}" for n in range(lengths.max())])[slot]),
        flight=flight,
        drone=np.full(rows, "1"),
        time_s=slot * SLOT_S,
        position_m=fix_m.astype(float),
        true_position_m=true_m,
        beam=None if beams is None else beams[:, :1],
        power=None if power is None else power[:, None],
        power_beams=None if beams is None or power is None else beams[:, None],
        blocked=None if has_los is None else (has_los == 0).astype(float)[:, None],
        files={
            sensor: find_sensor_files(path, root, sensor, trajectory) for sensor in SENSOR_FILES
        },
        faults=faults,
        channels=make_references(f"{path}#{channels}", rows) if channels else None,
        codebook=codebook,
        stations_m=(codebook.grid.array_m,),
        simulated=True,  # the public set is ray-traced too
        columns={} if beams is None else {"label": "BeamIdx"},
        units=_UNITS,
        problems=tuple(problems),
    )


def _read_top_beams(
    file: Any, codebook: Codebook, row_count: int
) -> tuple[IntArray | None, FloatArray | None]:
    """Return flat beam indices and their linear SNRs, best first, (rows, TOP_BEAM_COUNT)."""
    by_axis = read_optional(file, "BeamIdx", row_count, TOP_BEAM_COUNT, 3)
    if by_axis is None:
        return None, None
    if not ((by_axis >= 0) & (by_axis < codebook.axes)).all():
        size = " x ".join(map(str, codebook.axes))
        message = f'"{file.filename}" has beams outside a codebook of {size}, counted from 0.'
        fix = 'Use labels from that codebook, or describe yours in a "codebook" attribute.'
        raise BoresightError("codebook_mismatch", message, fix, "data")
    beams = np.ravel_multi_index(tuple(np.moveaxis(by_axis.astype(int), -1, 0)), codebook.axes)
    gain = read_optional(file, "BeamPower", row_count, TOP_BEAM_COUNT)
    if gain is None:
        return beams, None
    has_path = gain[:, :1] > 0
    power = np.where(has_path, gain * nf_channels.SNR_PER_GAIN, np.nan).astype(np.float32)
    return np.where(has_path, beams, NO_BEAM), power


def _require_one_dataset(parts: list[Recording]) -> None:
    flight_sources: dict[str, str] = {}
    for part in parts:
        flights = np.unique(part.flight).tolist()
        duplicate = next((flight for flight in flights if flight in flight_sources), None)
        if duplicate or part.codebook != parts[0].codebook:
            other = flight_sources[duplicate] if duplicate else parts[0].source
            cause = f"both hold trajectory {duplicate}" if duplicate else "have different codebooks"
            message = f'"{other}" and "{part.source}" {cause}.'
            raise BoresightError("mixed_data", message, "Name a folder with one dataset.", "data")
        flight_sources |= dict.fromkeys(flights, part.source)
