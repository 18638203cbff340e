"""Parses a table's tracks: data rows, flight and drone names, and the rows' order."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import pandas as pd

from boresight.data.concatenation import argsort_tracks
from boresight.data.readers.cells import Cells
from boresight.data.readers.columns import TIME_ROLES
from boresight.data.recording import FILE_SENSORS, Recording
from boresight.radio.types import IntArray, TextArray

_SUMMARY_ROW = r"(?i)(grand |sub)?(total|sum|mean|average)s?:?"
_NUMERIC_ROLES = ("lat", "lon", "x", "y", "label", "blocked")


def filter_data_rows(cells: Cells, roles: Mapping[str, str], problems: list[str]) -> Cells:
    """Return the cells without notes, repeated headers and duplicate rows."""
    sheet = cells.sheet
    numeric = [roles[role] for role in _NUMERIC_ROLES if role in roles]
    numeric += [roles["rsrp"]] if {"label", "rsrp"} <= roles.keys() else []
    if len(numeric) > 1:
        others = [roles[role] for role in ("index", "time", *FILE_SENSORS) if role in roles]
        is_data = np.zeros(len(sheet), dtype=bool)
        for header in numeric + others:
            pattern = r"[^a-zA-Z]*\d.*" if header in numeric else r"[\W\d]*\d[\W\d]*|.*\.\w{3,4}"
            is_data |= cells.get_text(header).str.fullmatch(pattern).to_numpy()
        is_data &= ~cells.get_text(sheet.columns[0]).str.fullmatch(_SUMMARY_ROW).to_numpy()
        if is_data.any() and not is_data.all():
            problems.append(
                f"{(~is_data).sum()} rows hold no data and were left out, "
                f"the first on line {sheet.index[~is_data][0]}."
            )
            sheet = sheet[is_data]
    # Without an index or time column, identical rows are valid: the drone may be hovering.
    # So are the identical lines of two reports within one coarse time stamp.
    keys = [roles[role] for role in ("index", *TIME_ROLES) if role in roles]
    if keys and not {"label", "rsrp"} <= roles.keys():
        is_duplicate = sheet.duplicated(keys)
        if is_duplicate.any() and (is_duplicate := sheet.duplicated()).any():
            problems.append(f"{is_duplicate.sum()} rows repeat an earlier one and were left out.")
            sheet = sheet[~is_duplicate]
    return cells if sheet is cells.sheet else Cells(sheet, cells.source, cells.units)


def read_track_names(cells: Cells, header: str | None) -> TextArray:
    if header is None:
        return np.full(len(cells.sheet), "1")
    inverse, distinct = pd.factorize(cells.parse_names(header))
    counts = Counter(dict(zip(distinct.tolist(), np.bincount(inverse).tolist(), strict=True)))
    # "North run" and "north run." are one flight, under its most common spelling.
    modal = {name.casefold().rstrip("."): name for name, _ in counts.most_common()[::-1]}
    names = np.array([modal[name.casefold().rstrip(".")] for name in counts])[inverse]
    cells.reject_cells(header, names == "", "a name", "Fill it in: the row's track is unknown.")
    return names


def argsort_rows(recording: Recording, cells: Cells, roles: Mapping[str, str]) -> IntArray:
    index = None
    if "index" in roles and cells.is_numeric(roles["index"]):
        index = cells.parse_numbers(roles["index"])
        if recording.time_s is None:
            cells.reject_cells(
                roles["index"], np.isnan(index), "a number", "Fill it in: it orders rows."
            )
    order = argsort_tracks(recording, index)
    return order if recording.time_s is None else order[np.isfinite(recording.time_s[order])]
