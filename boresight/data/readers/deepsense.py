"""Expands cells that hold several numbers into columns: lists, or DeepSense 6G's value files."""

import os
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from boresight.data.readers.cells import Cells
from boresight.data.readers.columns import normalize_header
from boresight.data.readers.options import (
    MAX_TABLE_BYTES,
    MAX_VALUE_FILE_BYTES,
    require_limit,
    require_shape,
)
from boresight.data.readers.reshape import LIST_HEADER, has_lists, parse_lists
from boresight.data.readers.sources import SourceFiles
from boresight.data.text import decode_text
from boresight.radio.types import FloatArray, IntArray

_BATCH_SIZE = 512
# DeepSense writes 3.150000000000000000e+01. Truncated before its exponent, that still parses.
_COMPLETE_EXPONENT = re.compile(rb"e[+-]\d\d\s*$")
_TRUNCATED_NUMBER = re.compile(rb"(\S{1,40}e[+-]\d\d\s+)*-?\d(\.\d*(e[+-]?\d?)?)?")


def read_value_files(
    sources: SourceFiles, paths: list[str], size_bytes: IntArray, width: int | None
) -> FloatArray:
    """Return one row per file; NaN unless it holds `width` numbers (default: the modal count)."""
    files = np.flatnonzero((size_bytes > 0) & (size_bytes <= MAX_VALUE_FILE_BYTES))
    total = int(size_bytes[files].sum())
    require_limit(sources.table.name, total, MAX_TABLE_BYTES, "bytes in one column's files")
    batches = []
    for batch in np.split(files, range(_BATCH_SIZE, len(files), _BATCH_SIZE)):
        sizes = zip(batch.tolist(), size_bytes[batch].tolist(), strict=True)
        contents = [_read_bytes(sources, paths[file], size) for file, size in sizes]
        batches.append((batch, *_parse_batch(_blank_truncated(contents))))
    lengths = np.concatenate([counts[counts > 0] for _, counts, _ in batches])
    width = width or (int(np.bincount(lengths).argmax()) if len(lengths) else 1)
    table = np.full((len(paths), width), np.nan)
    for batch, counts, numbers in batches:
        is_valid = counts == width
        table[batch[is_valid]] = numbers[np.repeat(is_valid, counts)].reshape(-1, width)
    return table


def _read_bytes(sources: SourceFiles, path: str, size: int) -> bytes:
    """Read a file through its descriptor, which takes a third of the time of a file object."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError:
        sources.is_cacheable = False  # the file exists, so the error may be transient
        return b""


def _blank_truncated(contents: list[bytes]) -> list[bytes]:
    unterminated = [n for n, content in enumerate(contents) if not content.endswith(b"\n")]
    complete = (bool(_COMPLETE_EXPONENT.search(content[-6:])) for content in contents)
    if not unterminated or 2 * sum(complete) <= len(contents):
        return contents
    truncated = {n for n in unterminated if _TRUNCATED_NUMBER.fullmatch(contents[n])}
    return [b"" if n in truncated else content for n, content in enumerate(contents)]


def _parse_batch(contents: list[bytes]) -> tuple[IntArray, FloatArray]:
    """Return the count of numbers in each file, and all the numbers concatenated."""
    try:
        tokens = pc.ascii_split_whitespace(
            pc.ascii_trim_whitespace(pa.array(contents, pa.string()))
        )
        return np.asarray(tokens.value_lengths()), np.asarray(tokens.flatten().cast(pa.float64()))
    except pa.ArrowInvalid:  # parse one by one, so that only the invalid files are lost
        parsed = [_parse_file(content) for content in contents]
        return np.array([len(numbers) for numbers in parsed]), np.concatenate(parsed)


def _parse_file(content: bytes) -> list[float]:
    try:
        return [float(token) for token in (decode_text(content) or "").split()]
    except ValueError:
        return []


# Regexes for an index's columns, the preferred one first, and the plain columns that their cells
# hold. A single string is the prefix of one column for each beam.
_VALUE_COLUMNS: Mapping[tuple[str, ...], tuple[str, ...] | str] = {
    ("unit2loccal", "unit2(loc|pos|gps1)", "(ue|user|drone)?(loc|location|pos|position|gps)"): (
        "lat",
        "lon",
    ),
    ("unit1(loc|pos|gps1)", "(bs|station|gnb)(loc|location|pos|position)"): (
        "station_lat",
        "station_lon",
    ),
    ("unit2height",): ("height_ft",),
    ("unit1blockage",): ("blocked",),
    ("unit1pwr(60ghz)?",): "pwr_",
    **{(f"unit1pwr{array}",): f"pwr{array}_" for array in range(1, 5)},
    ("unit3loc",): ("station2_lat", "station2_lon"),
    ("unit3pwr60ghz",): "station2_pwr_",
}
_MAX_SITE_SPAN_DEG = 0.5


def expand_value_cells(cells: Cells, sources: SourceFiles) -> tuple[Cells, list[str]]:
    """Return the table with its value files and lists as columns, and the problems found."""
    headers = {normalize_header(header): header for header in cells.sheet.columns}
    parts, expanded, problems = [], [], list[str]()
    for patterns, names in _VALUE_COLUMNS.items():
        width = None if isinstance(names, str) else len(names)
        present = [
            headers[name]
            for pattern in patterns
            for name in filter(re.compile(pattern).fullmatch, headers)
            if _holds_values(cells, headers[name], width)
        ]
        for header in present:
            expanded.append(header)
            is_list = has_lists(cells, header)
            values = (
                parse_lists(cells, header)
                if is_list
                else _read_column(cells, header, sources, width, problems)
            )
            if not np.isnan(values).all():
                columns = _name_columns(names, values, is_list)
                parts.append(pd.DataFrame(values[:, : len(columns)], cells.sheet.index, columns))
                break
    for name, header in headers.items():
        if header not in expanded and re.fullmatch(LIST_HEADER, name) and has_lists(cells, header):
            expanded.append(header)
            values = parse_lists(cells, header)
            columns = _name_columns(f"{header}_", values, is_list=True)
            parts.append(pd.DataFrame(values, cells.sheet.index, columns))
    if not expanded:
        return cells, []
    replaced = [name for part in parts for name in part.columns]
    remaining = cells.sheet.drop(columns=[*expanded, *replaced], errors="ignore")
    return Cells(pd.concat([remaining, *parts], axis="columns"), cells.source), problems


def _holds_values(cells: Cells, header: str, width: int | None) -> bool:
    """Return whether the column can hold `width` values. Only DeepSense's headers name files."""
    if not normalize_header(header).startswith("unit"):
        return has_lists(cells, header)
    return width == 1 or has_lists(cells, header) or not cells.is_numeric(header)


def _name_columns(names: tuple[str, ...] | str, values: FloatArray, is_list: bool) -> list[str]:
    if isinstance(names, str):
        return [f"{names}{n + 1}" for n in range(values.shape[1])]
    if is_list and names == ("lat", "lon"):
        low, high = np.nanquantile(values[:, :2], [0.1, 0.9], axis=0)
        is_geodetic = (
            abs(high[0]) <= 90 and (high - low).max() < _MAX_SITE_SPAN_DEG < abs(high).max() - 1
        )
        names = ("lat", "lon", "altitude") if is_geodetic else ("x", "y", "z")
    return list(names[: values.shape[1]])


def _read_column(
    cells: Cells, header: str, sources: SourceFiles, width: int | None, problems: list[str]
) -> FloatArray:
    if width == 1 and cells.is_numeric(header):
        return cells.parse_numbers(header)[:, None]
    inverse, distinct = pd.factorize(np.array(cells.parse_paths(header), object))
    paths, size_bytes = sources.resolve_paths(distinct.tolist())
    values = read_value_files(sources, paths, size_bytes, width)
    require_shape(cells.source, len(inverse), values.shape[1])
    values, has_path = values[inverse], (distinct != "")[inverse]
    if not has_path.any():
        problems.append(f'Column "{header}" names no files.')
    elif (failed := np.isnan(values).all(axis=1) & has_path).any():
        problems.append(
            f"{failed.sum()} of {has_path.sum()} files of {header} are missing, cut short or not "
            f'numbers, such as "{distinct[inverse[failed.argmax()]]}".'
        )
    return values
