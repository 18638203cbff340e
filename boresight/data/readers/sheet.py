"""Finds a directory's table, and reads it by its format. pandas is imported lazily."""

import csv
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from boresight.confinement import is_readable, resolve_readable
from boresight.data.readers.columns import is_known_header, normalize_header
from boresight.data.readers.options import MAX_TABLE_BYTES, require_limit
from boresight.data.text import decode_text
from boresight.errors import BoresightError, find_closest

if TYPE_CHECKING:
    import pandas as pd

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
FLIGHT_LOG_SUFFIXES = (".gpx", ".nmea", ".tlog", ".ulg")
_TEXT_SUFFIXES = (".txt", ".log")  # read if named, but not searched for in directories
SEARCH_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES, ".parquet", *FLIGHT_LOG_SUFFIXES)
TABLE_SUFFIXES = (*SEARCH_SUFFIXES, *_TEXT_SUFFIXES)
_HEAD_BYTES = 4096
_EXPORT_FIX = "Export time, latitude, longitude and height as CSV"
_DJI_FIX = "Export it as CSV with AirData or DatCon."
# Suffixes to the format's name and how to convert it.
_UNSUPPORTED_FORMATS = {
    ".zip .gz .tgz .bz2 .xz .zst .7z .rar .tar": (
        "an archive",
        "Unpack it, and name the table or folder.",
    ),
    ".bin": (
        "a binary log, such as ArduPilot's DataFlash",
        "Convert it: mavlogdump.py --format csv --types POS LOG.bin > flight.csv",
    ),
    ".kml .kmz .geojson .fit .igc": (
        "a track in a format other than GPX",
        "Convert it to GPX, for example with GPSBabel.",
    ),
    ".srt": ("a video's subtitle track", f"{_EXPORT_FIX}, or use the flight record."),
    ".ubx": ("a u-blox binary log", "Convert it to NMEA or CSV, for example with u-center."),
    ".bag .mcap .db3": ("a ROS bag", f"{_EXPORT_FIX} from its NavSatFix topic."),
    ".pcap .pcapng .qmdl .qmdl2 .dlf .isf .hdf": (
        "a packet or modem trace",
        "Decode its beam reports to CSV with the columns time, ue_id, beam_id and rsrp_dbm.",
    ),
    ".json .jsonl .ndjson": (
        "JSON",
        "Flatten it to CSV, for example with pandas.json_normalize(records).to_csv(PATH).",
    ),
    ".mat .npy .npz .p .pkl .pickle": (
        "a file of arrays or objects",
        "Save it as CSV or Parquet, with one row for each step.",
    ),
}
_BINARY_FORMATS = {".txt .dat": ("a binary log, such as a DJI flight record", _DJI_FIX)}


def _reject_format(path: Path, formats: Mapping[str, tuple[str, str]]) -> None:
    for suffixes, (name, fix) in formats.items():
        if path.suffix.lower() in suffixes.split():
            message = f"{path.name} is {name}, which is not supported as data."
            raise BoresightError("unreadable_table", message, fix, "data")


def read_sheet(path: Path, expected: Collection[str] = ()) -> pd.DataFrame:
    """Return the rows under the header, indexed by their line number in the file.

    expected: headers that the user specified, which help to distinguish the header from titles.
    """
    _reject_format(path, _UNSUPPORTED_FORMATS)
    require_limit(path.name, path.stat().st_size, MAX_TABLE_BYTES, "bytes")
    try:
        sheet = _read_by_suffix(path, {normalize_header(name) for name in expected})
    except (ValueError, OSError, csv.Error) as error:
        raise BoresightError(
            "unreadable_table",
            f"{path.name} cannot be read as a table: {str(error).strip().rstrip('.')}.",
            "Repair it, or export it again as CSV, Parquet or Excel.",
            "data",
        ) from error
    headers = [" ".join(str(header).split()) for header in sheet.columns]
    sheet = sheet.set_axis(headers, axis="columns").loc[:, [bool(header) for header in headers]]
    return _drop_duplicate_columns(sheet, path.name).dropna(how="all")


def _read_by_suffix(path: Path, expected: set[str]) -> pd.DataFrame:
    from boresight.data.readers.flight_logs import has_nmea_sentences, read_flight_log
    from boresight.data.readers.table_formats import read_delimited, read_parquet, read_workbook

    if (suffix := path.suffix.lower()) == ".parquet":
        return read_parquet(path)
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook(path, expected)
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if suffix in FLIGHT_LOG_SUFFIXES or has_nmea_sentences(head):
        return read_flight_log(path)
    if decode_text(head) is None:
        _reject_format(path, _BINARY_FORMATS)
    return read_delimited(path, expected)


def _drop_duplicate_columns(sheet: pd.DataFrame, source: str) -> pd.DataFrame:
    repeated = sheet.columns.duplicated()
    for header in filter(is_known_header, sheet.columns[repeated].unique()):
        first, *duplicates = (column for _, column in sheet[[header]].items())
        if not all(first.equals(duplicate) for duplicate in duplicates):
            raise BoresightError(
                "ambiguous_column",
                f'{source} has different columns that are all called "{header}".',
                "Rename or remove all but one.",
                "data",
            )
    return sheet.loc[:, ~repeated]


_SEARCH_DEPTH = 3


def find_table(data: str | os.PathLike[str]) -> Path:
    """Return the file `data`, or the only table of that directory."""
    if len(tables := find_tables(data)) > 1:
        names = ", ".join(table.name for table in tables[:8])
        message = f'"{data}" holds {len(tables)} tables: {names}.'
        raise BoresightError("ambiguous_table", message, "Name the file to read.", "data")
    return tables[0]


def find_tables(data: str | os.PathLike[str]) -> list[Path]:
    """Return the file `data`, or the tables at the shallowest depth of that directory."""
    path = resolve_readable(os.path.expanduser(data))  # noqa: PTH111 - Path's version raises for "~name"
    if os.path.isfile(path):  # noqa: PTH113 - Path's version raises for an over-long name
        return [path]
    if not str(data) or not os.path.isdir(path):  # noqa: PTH112
        siblings = path.parent.glob("*") if len(str(path)) < 255 else ()
        match = find_closest(path.name, [entry.name for entry in siblings if is_readable(entry)])
        fix = f'Did you mean "{path.parent / match}"?' if match else "Check the path."
        raise BoresightError("not_found", f'There is no file or folder "{data}".', fix, "data")
    for depth in range(_SEARCH_DEPTH):
        tables = sorted(
            entry
            for entry in path.glob("[!.]*/" * depth + "[!.~]*")
            if entry.suffix.lower() in SEARCH_SUFFIXES and is_readable(entry)
        )
        if tables:
            return [table for table in tables if table.name.startswith("scenario")] or tables
    if (path / ".unfinished").is_dir():
        message = f'The simulation in "{data}" has not finished.'
        raise BoresightError("no_table", message, "Wait for it, or run it again to resume.", "data")
    raise BoresightError(
        "no_table",
        f'"{data}" holds no CSV, Parquet or Excel table and no flight log.',
        "Name a table, or a DeepSense folder that holds its index CSV.",
        "data",
    )
