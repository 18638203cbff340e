"""The readers' entry point: reads files and directories as one Recording, through the cache."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from boresight.data.readers.cache import CacheEntry
from boresight.data.readers.columns import format_role_option
from boresight.data.readers.multimodal_nf import read_multimodal_nf
from boresight.data.readers.nf_channels import find_datasets
from boresight.data.readers.options import MAX_FILES, MAX_ROWS, ReadOptions, require_limit
from boresight.data.readers.sheet import find_tables
from boresight.data.readers.sources import SourceFiles
from boresight.data.recording import Recording
from boresight.errors import BoresightError

type DataPath = str | os.PathLike[str]
type DataPaths = DataPath | Sequence[DataPath]
_MAX_NAMED_PATHS = 3


def list_data_paths(data: DataPaths) -> list[str]:
    paths = list(data) if isinstance(data, list | tuple) else [data]
    for path in paths or [data]:
        if not isinstance(path, str | os.PathLike):
            kind = f"a {type(path).__name__}" if paths else "an empty list"
            message = f"The data must be a path or a list of paths, not {kind}."
            raise BoresightError("bad_argument", message, "Save it as CSV or Parquet.", "data")
    require_limit("The data", len(paths), MAX_FILES, "files", "Name fewer files.")
    return list(map(str, paths))


def find_data_files(data: DataPaths) -> list[Path]:
    """Return the distinct tables or near-field dataset files of `data`, as absolute paths."""
    files = dict.fromkeys(
        file.parent.resolve() / file.name
        for path in list_data_paths(data)
        for file in find_datasets(path) or find_tables(path)
    )
    require_limit("The data", len(files), MAX_FILES, "files", "Name fewer files.")
    return list(files)


def read_recording(
    data: DataPaths,
    options: ReadOptions | None = None,
    default_columns: Mapping[str, str] | None = None,
) -> Recording:
    """Read tables, flight logs, or directories such as a DeepSense download, as one recording.

    default_columns: role to header in a model's training data; used where a table has them.
    """
    paths, options = list_data_paths(data), options or ReadOptions()
    source = " + ".join(paths)
    if len(paths) > _MAX_NAMED_PATHS:
        source = f"{paths[0]} + {len(paths) - 1} more"
    is_near_field = [bool(find_datasets(path)) for path in paths]
    if all(is_near_field):
        return replace(read_multimodal_nf(*paths), source=source)
    if any(is_near_field):
        message = f"{source} mixes near-field HDF5 files with tables."
        raise BoresightError("mixed_data", message, "Name only one of the two kinds.", "data")
    tables = find_data_files(paths)
    if len(tables) == 1:
        return replace(_read_table(tables[0], options, default_columns or {}), source=source)
    return replace(_read_tables(tables, paths, options, default_columns or {}), source=source)


def _read_table(
    table: Path, options: ReadOptions, defaults: Mapping[str, str], is_part: bool = False
) -> Recording:
    """is_part: whether other tables are read too, which may hold the columns in `options`."""
    entry = CacheEntry(table, options, defaults, is_part)
    if (recording := entry.load()) is None:
        from boresight.data.readers.assembly import build_recording  # lazy: imports pandas

        sources = SourceFiles(table)
        recording = build_recording(sources, options, defaults, is_part)
        entry.save(recording, sources)
    return recording


def _read_tables(
    tables: list[Path], paths: list[str], options: ReadOptions, defaults: Mapping[str, str]
) -> Recording:
    """Combine `tables`. One without known columns is skipped unless `paths` names it."""
    from boresight.data.readers.join import combine_logs

    named = {os.path.realpath(os.path.expanduser(path)) for path in paths}  # noqa: PTH111
    parts: dict[tuple[object, ...], Recording] = {}
    problems, errors = [], []
    for table in tables:
        try:
            part = _read_table(table, options, defaults, is_part=True)
        except BoresightError as error:
            is_skippable = error.code in ("no_known_columns", "too_little_data")
            if not is_skippable or os.path.realpath(table) in named:
                raise
            errors.append(error)
            problems.append(f"A file was left out: {error.message}")
            continue
        own_problems = tuple(f"{table.name}: {problem}" for problem in part.problems)
        key = (part.fingerprint, part.epoch_s, part.origin, part.drone[0])
        if (
            first := parts.setdefault(key, replace(part, problems=own_problems))
        ).paths != part.paths:
            problems.append(f"{table.name} repeats {Path(first.source).name} and was left out.")
        row_count = sum(map(len, parts.values()))
        require_limit("The data", row_count, MAX_ROWS, "rows", "Name fewer files.")
    if not parts:
        raise errors[0]
    for role, name in options.column_overrides.items():
        if not any(role in part.chosen_roles for part in parts.values()):
            unused = sorted({header for part in parts.values() for header in part.unused_columns})
            raise BoresightError(
                "unknown_column",
                f'None of the {len(tables)} files has a column "{name}".',
                f"Pass {format_role_option(role)}COLUMN. Unused columns: {', '.join(unused[:20])}.",
                "label" if role == "label" else "columns",
            )
    recording = combine_logs(list(parts.values()), options)
    return replace(recording, problems=(*problems, *recording.problems))
