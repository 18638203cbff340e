"""Readers for delimited text, Parquet and workbooks, with header detection and size limits."""

import csv
import io
import re
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile, is_zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from python_calamine import CalamineError

from boresight.data.readers.columns import is_known_header, normalize_header
from boresight.data.readers.options import (
    MAX_CELLS,
    MAX_LINE_BYTES,
    MAX_TABLE_BYTES,
    MAX_WORKBOOK_BYTES,
    MAX_WORKBOOK_CELLS,
    require_limit,
    require_shape,
)
from boresight.data.text import decode_text

HEADER_SEARCH_ROWS = 50
_WORD = re.compile(r"\W*[^\W\d]")
_MAX_HEADER_CHARS = 200


def score_header(cells: Iterable[object], expected: set[str]) -> tuple[int, int]:
    """Return the counts of known headers and of words. Titles have few cells, data has numbers."""
    texts = (cell[:_MAX_HEADER_CHARS] for cell in cells if isinstance(cell, str))
    words = list(filter(_WORD.match, texts))
    return sum(is_known_header(word) or normalize_header(word) in expected for word in words), len(
        words
    )


def find_header_row(rows: Sequence[Iterable[object]], expected: set[str]) -> int:
    if not rows:
        raise ValueError("it is empty")
    return max(range(len(rows)), key=lambda row: score_header(rows[row], expected))


_SEPARATORS = ",;\t|"


def read_delimited(path: Path, expected: set[str]) -> pd.DataFrame:
    row_count = _count_rows(path)
    content = _read_as_utf8(path)
    head = [line.decode() for line in islice(io.BytesIO(content), HEADER_SEARCH_ROWS)]
    separator_count = max((line.count(sep) for line in head for sep in _SEPARATORS), default=0)
    require_shape(path.name, 1, separator_count // 2)  # each cell may have a decimal comma
    splits = {sep: [_split_line(line, sep) for line in head] for sep in _SEPARATORS}
    lines = {sep: find_header_row(cells, expected) for sep, cells in splits.items()}
    separator = max(splits, key=lambda sep: score_header(splits[sep][lines[sep]], expected))
    header, width = splits[separator][lines[separator]], max(map(len, splits[separator]))
    require_shape(path.name, row_count, width)
    sheet = pd.read_csv(
        io.BytesIO(content),
        sep=separator,
        header=None,
        names=range(width),
        skiprows=lines[separator] + 1,
        skip_blank_lines=False,
        skipinitialspace=True,
        dtype=str,
    )
    sheet.index += lines[separator] + 2
    if len(overflow := sheet.iloc[:, len(header) :].dropna(how="all")):
        raise ValueError(f"line {overflow.index[0]} has more cells than the header")
    return sheet.iloc[:, : len(header)].set_axis([name.strip(' "') for name in header], axis=1)


def _count_rows(path: Path) -> int:
    """Count the lines after the first, without loading the file into memory."""
    line_count = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, MAX_LINE_BYTES + 1), b""):
            line_count += (newline_count := block.count(b"\n") or block.count(b"\r"))
            if not newline_count:
                fix = "Save it as CSV, with one line for each step."
                require_limit(path.name, len(block), MAX_LINE_BYTES, "bytes in one line", fix)
            require_shape(path.name, line_count - 1, 1)
    return line_count - 1


def _read_as_utf8(path: Path) -> bytes:
    """Return the text as UTF-8 bytes for pandas; a StringIO would use 4 bytes per character."""
    if (text := decode_text(path.read_bytes())) is None:
        raise ValueError("it is not text")
    return text.encode()


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator)) if separator in line else [line.strip()]


def read_parquet(path: Path) -> pd.DataFrame:
    _check_parquet_size(path)
    sheet = pd.read_parquet(path)
    sheet = sheet.reset_index(drop=sheet.index.names == [None])
    return sheet.set_axis(sheet.index + 1)


def _check_parquet_size(path: Path) -> None:
    metadata = pq.read_metadata(path)
    require_shape(path.name, metadata.num_rows, metadata.num_columns)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(metadata.num_columns)]
    require_limit(path.name, sum(chunk.num_values for chunk in chunks), MAX_CELLS, "cells")
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    require_limit(path.name, size, MAX_TABLE_BYTES, "bytes once unpacked")
    # A dictionary-encoded string is stored once, but is materialised for every row.
    texts = list({chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"})
    for column in pq.ParquetFile(path, read_dictionary=texts).read(texts).columns:
        for part in column.chunks if pa.types.is_dictionary(column.type) else ():
            size += pc.sum(pc.binary_length(part.dictionary).take(part.indices)).as_py() or 0
    require_limit(path.name, size, MAX_TABLE_BYTES, "bytes once unpacked")


_BLOCK_BYTES = 2**20
_DIMENSION = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^>]{0,99}(?<!/)>(?!</c>)')


def read_workbook(path: Path, expected: set[str]) -> pd.DataFrame:
    try:
        if is_zipfile(path):
            _check_workbook_size(path)
        sheets = pd.read_excel(path, sheet_name=None, header=None, engine="calamine")
    except (CalamineError, BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(error) from error
    candidates = []
    for cells in sheets.values():
        if rows := cells.head(HEADER_SEARCH_ROWS).to_numpy().tolist():
            header = find_header_row(rows, expected)
            sheet = cells.iloc[header + 1 :].set_axis(cells.iloc[header].fillna(""), axis="columns")
            candidates.append(
                (score_header(rows[header], expected), sheet.set_axis(sheet.index + 1))
            )
    if not candidates:
        raise ValueError("it is empty")
    # Sheets with the same header continue one table; the others are notes.
    best = max(candidates, key=lambda scored: scored[0])[1]
    parts = [sheet for _, sheet in candidates if list(sheet.columns) == list(best.columns)]
    require_shape(path.name, sum(map(len, parts)), best.shape[1])
    return pd.concat(parts).infer_objects()


def _check_workbook_size(path: Path) -> None:
    with ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
        fix = "Save the table as CSV or Parquet."
        require_limit(path.name, size, MAX_WORKBOOK_BYTES, "bytes once unpacked", fix)
        if corrupt_part := archive.testzip():  # also verifies each part's declared size
            raise ValueError(f"its part {corrupt_part} is damaged")
        cell_count = 0
        for name in archive.namelist():
            if name.startswith("xl/worksheets/"):
                with archive.open(name) as part:
                    cell_count += _count_spanned_cells(part)
    fix = f"Delete any stray cell far from the table. {fix}"
    require_limit(path.name, cell_count, MAX_WORKBOOK_CELLS, "cells, empty ones included", fix)


def _count_spanned_cells(part: IO[bytes]) -> int:
    """Count the cells from A1 to the last filled row and column; the reader allocates them all."""
    extent = _DIMENSION.search(part.read(_BLOCK_BYTES))
    if extent and (count := _parse_column(extent[1]) * int(extent[2])) <= MAX_WORKBOOK_CELLS:
        return count
    part.seek(0)  # the declared dimension includes empty formatted cells
    max_row = max_column = 0
    for block in iter(partial(part.read, _BLOCK_BYTES), b""):
        if filled := _FILLED_CELL.findall(block):
            max_row = max(max_row, int(filled[-1][1]))
            max_column = max(max_column, *map(_parse_column, {letters for letters, _ in filled}))
    return max_row * max_column


def _parse_column(letters: bytes) -> int:
    return sum((code - ord("@")) * 26**power for power, code in enumerate(reversed(letters)))
