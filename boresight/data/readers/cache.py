"""A workspace cache of parsed recordings, stored as arrays and JSON without pickle.

A corrupt, stale or other-version entry is a cache miss, and write failures are ignored.
"""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_type_hints
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from boresight.atomic_io import write_atomically
from boresight.data.readers.options import ReadOptions
from boresight.data.readers.sources import (
    DirectorySnapshot,
    SourceFiles,
    find_base_directory,
    hash_stats,
    stat_paths,
)
from boresight.data.recording import SENSORS, Recording, SensorFiles
from boresight.settings import Settings

Arrays = Mapping[str, NDArray[Any]]


def serialize_recording(recording: Recording) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    arrays, values = {}, {}
    for item in fields(recording):
        value = getattr(recording, item.name)
        if isinstance(value, np.ndarray):
            arrays[item.name] = value
        elif value is not None and item.name != "files":
            values[item.name] = sorted(value) if isinstance(value, frozenset) else value
    for sensor, files in recording.files.items():
        arrays |= {f"{sensor}.paths": files.paths, f"{sensor}.size_bytes": files.size_bytes}
    return arrays, values


def deserialize_recording(arrays: Arrays, values: Mapping[str, Any]) -> Recording:
    parts = {name: _get_adapter(name).validate_python(value) for name, value in values.items()}
    parts |= {item.name: arrays[item.name] for item in fields(Recording) if item.name in arrays}
    files = {
        sensor: SensorFiles(arrays[f"{sensor}.paths"], arrays[f"{sensor}.size_bytes"])
        for sensor in SENSORS
        if f"{sensor}.paths" in arrays
    }
    return Recording(files=files, **parts)


@cache
def _get_adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(Recording)[name])


FORMAT_VERSION = 1
MAX_CACHE_BYTES = 2**31
_MAX_ENTRIES = 1000
_MIN_FREE_BYTES = 2**30  # disk space reserved for results
_LIBRARIES = (
    "numpy",
    "pandas",
    "pyarrow",
    "python_calamine",
    "bs4",
    "charset_normalizer",
    "gpxpy",
    "pymavlink",
    "pynmeagps",
    "pyulog",
)
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError, EOFError, RuntimeError, BadZipFile)


def _hash_reader_code() -> list[int]:
    """Return a hash that changes with the readers' code and each reinstall of their libraries."""
    package = Path(__file__).parents[2]
    patterns = ("data/*.py", "data/readers/*.py", "data/sensors/raw.py", "radio/*.py")
    modules = sorted(str(path) for pattern in patterns for path in package.glob(pattern))
    libraries = [spec.origin for spec in map(find_spec, _LIBRARIES) if spec and spec.origin]
    return [sys.hexversion, hash_stats(stat_paths(map(os.fsencode, [*modules, *libraries])))]


_CODE_HASH = _hash_reader_code()  # at import: a running process keeps its code after an upgrade


class CacheEntry:
    def __init__(
        self, table: Path, options: ReadOptions, defaults: Mapping[str, str], is_part: bool
    ) -> None:
        values = options.model_dump(include=set(ReadOptions.model_fields))
        key = hashlib.sha256(
            json.dumps([str(table), values, dict(defaults), is_part]).encode()
        ).hexdigest()
        self._table, self._path = table, Settings().home / "cache" / "reads" / f"{key[:32]}.npz"

    def load(self) -> Recording | None:
        try:
            # The archive checks each array against its CRC.
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                head = json.loads(arrays["head"].tobytes())
                if not self._is_current(head, arrays):
                    return None
                recording = deserialize_recording(
                    {name: arrays[name] for name in head["arrays"]}, head["values"]
                )
        except _READ_ERRORS:
            return None
        with suppress(OSError):
            os.utime(self._path)  # for LRU eviction
        return recording

    def save(self, recording: Recording, sources: SourceFiles) -> None:
        if not sources.is_cacheable:
            return
        arrays, values = serialize_recording(recording)
        head = {
            "format_version": FORMAT_VERSION,
            "code": _CODE_HASH,
            "bases": sources.bases,
            "watched": [
                (os.fsdecode(w.directory), len(w.paths), w.stat_hash) for w in sources.snapshots
            ],
            "arrays": list(arrays),
            "values": values,
        }
        arrays["head"] = np.frombuffer(json.dumps(head).encode(), np.uint8)
        arrays["watched"] = np.frombuffer(b"".join(w.paths for w in sources.snapshots), np.uint8)
        with suppress(OSError):
            if _evict_entries(self._path.parent, sum(array.nbytes for array in arrays.values())):
                with write_atomically(self._path) as temp_path, temp_path.open("wb") as file:
                    np.savez(file, allow_pickle=False, **arrays)

    def _is_current(self, head: Mapping[str, Any], arrays: Arrays) -> bool:
        if head["format_version"] != FORMAT_VERSION or head["code"] != _CODE_HASH:
            return False
        paths, start = arrays["watched"].tobytes(), 0
        for directory, length, stat_hash in head["watched"]:
            if not DirectorySnapshot(
                os.fsencode(directory), paths[start : start + length], stat_hash
            ).is_unchanged():
                return False
            start += length
        return all(
            find_base_directory(self._table.parent, probes) == base
            for probes, base in head["bases"]
        )


def _evict_entries(directory: Path, size_bytes: int) -> bool:
    """Evict LRU entries and orphaned temporary files. Return whether `size_bytes` then fit."""
    if size_bytes > MAX_CACHE_BYTES:
        return False
    directory.mkdir(0o700, parents=True, exist_ok=True)  # the data may be private
    paths = list(directory.iterdir())
    stats = zip(stat_paths(map(os.fsencode, paths)), paths, strict=True)
    entries = [(stat.st_mtime_ns, stat.st_size, path) for stat, path in stats if stat]
    total = size_bytes
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 2):
        if (total := total + size) > MAX_CACHE_BYTES or count > _MAX_ENTRIES:
            path.unlink(missing_ok=True)
    return shutil.disk_usage(directory).free > size_bytes + _MIN_FREE_BYTES
