"""Parses a table's cells as numbers, identifiers or paths, in any locale and with inline units."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

from boresight.data.readers.options import MAX_NAME_CHARS
from boresight.errors import BoresightError
from boresight.radio.geometry import METRES_PER_FOOT
from boresight.radio.types import BoolArray, FloatArray, IntArray, TextArray

_MISSING = r"(?i)|-+|\?|n/?a|nan|nat|null|none|#[\w/]+[!?]?|[+-]?inf(inity)?"
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_BOOLEANS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def _build_grouping_regex(group: str, decimal: str) -> str:
    return rf"[+-]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{decimal}\d*)?"


def _infer_decimal_mark(text: pd.Series[str]) -> str | None:
    """Return the decimal mark if some cell is unambiguous, or None. "1,234" is ambiguous."""
    for mark, other in (",.", ".,"):
        ends_in_fraction = text.str.fullmatch(rf"[+-]?[\d\{other}]*\{mark}\d+([eE][+-]?\d+)?")
        if (ends_in_fraction & ~text.str.fullmatch(_build_grouping_regex(mark, other))).any():
            return mark
    return None


class Cells:
    """A table's cells, with parsers whose errors name the file, line and column."""

    def __init__(
        self, sheet: pd.DataFrame, source: str, units: Mapping[str, str] | None = None
    ) -> None:
        """units: header to unit, where the cells or a row of units specify one."""
        self.sheet = sheet
        self.source = source
        self.units = units or {}
        self._texts: dict[str, pd.Series[str]] = {}

    def select(self, rows: BoolArray | IntArray) -> Cells:
        return Cells(self.sheet.iloc[rows], self.source, self.units)

    def get_text(self, header: str) -> pd.Series[str]:
        """Return the column as trimmed text; "" where a cell is empty."""
        if header not in self._texts:
            text = self._get_raw_text(header)
            self._texts[header] = text if text.str.isascii().all() else text.str.normalize("NFKC")
        return self._texts[header]

    def parse_names(self, header: str) -> TextArray:
        """Return the column as identifiers, in which 7, 7.0 and 7,0 are equal."""
        self._require_length_limit(header)
        inverse, distinct = pd.factorize(self.get_text(header))
        names = pd.Series(distinct).str.replace(r"^(\d+)[.,]0{1,2}$", r"\1", regex=True)
        return np.asarray(names.to_numpy(str)[inverse])

    def parse_paths(self, header: str) -> list[str]:
        """Return the column as paths with forward slashes, without Unicode normalisation."""
        self._require_length_limit(header)
        return list(self._get_raw_text(header).str.replace("\\", "/").to_numpy(object))

    def is_numeric(self, header: str) -> bool:
        """Return whether most cells are numbers. `parse_numbers` then rejects the others."""
        text = self._strip_spaces(header)
        patterns = [
            _NUMBER.replace(r"\.", "[.,]"),
            _build_grouping_regex(",", "."),
            _build_grouping_regex(".", ","),
            *_BOOLEANS,
        ]
        count = text.str.fullmatch("|".join(patterns), case=False).sum()
        return bool(2 * count > len(text) - text.str.fullmatch(_MISSING).sum())

    def parse_numbers(self, header: str) -> FloatArray:
        """Return the column as floats; NaN where a cell is empty or a missing-value marker."""
        values = self._parse_plain_numbers(header)
        if values is None:
            text = self._normalize_numbers(header)
            missing = text.str.fullmatch(_MISSING)
            self.reject_cells(
                header, ~(missing | text.str.fullmatch(_NUMBER)).to_numpy(), "a number"
            )
            values = text.mask(missing).astype(float).to_numpy()
        return np.where(np.isfinite(values), values, np.nan)

    def reject_cells(self, header: str, invalid: BoolArray, expected: str, fix: str = "") -> None:
        """Raise BoresightError for the first cell that is set in `invalid`, if any."""
        if invalid.any():
            self.raise_cell_error(header, int(invalid.argmax()), expected, fix)

    def raise_cell_error(self, header: str, row: int, expected: str, fix: str = "") -> NoReturn:
        raise BoresightError(
            "bad_value",
            f'{self.source}, line {self.sheet.index[row]}: column "{header}" holds '
            f'"{self.get_text(header).iloc[row][:60]}", which is not {expected}.',
            fix or "Correct the cell or empty it.",
            "data",
        )

    def _get_raw_text(self, header: str) -> pd.Series[str]:
        return self.sheet[header].astype("str").fillna("").str.strip()

    def _require_length_limit(self, header: str) -> None:
        """Enforce MAX_NAME_CHARS: in a NumPy string array, every row is as wide as the longest."""
        too_long = self.get_text(header).str.len().to_numpy() > MAX_NAME_CHARS
        fix = "Shorten it, or close a quotation mark that was left open."
        self.reject_cells(header, too_long, f"within the limit of {MAX_NAME_CHARS} characters", fix)

    def _parse_plain_numbers(self, header: str) -> FloatArray | None:
        column = self.sheet[header]
        if pd.api.types.is_numeric_dtype(column):
            return column.to_numpy(float, na_value=np.nan)
        if self._sheet_decimal_mark == ",":
            return None
        try:
            return np.asarray(pa.array(column.astype("str")).cast(pa.float64()), dtype=float)
        except pa.ArrowInvalid:
            return None

    def _strip_spaces(self, header: str) -> pd.Series[str]:
        text = self.get_text(header).str.replace("[\\s'\u2019]", "", regex=True)
        return text.str.replace("\u2212", "-")

    def _normalize_numbers(self, header: str) -> pd.Series[str]:
        text = self._strip_spaces(header)
        if text.str.contains("(?i)true|false|yes|no").any():
            text = text.str.lower().replace(_BOOLEANS)
        if pd.api.types.is_numeric_dtype(self.sheet[header]):
            return text
        decimal = _infer_decimal_mark(text) or self._sheet_decimal_mark
        if decimal is None:
            is_ambiguous = text.str.fullmatch(_build_grouping_regex(",", ".")).to_numpy()
            fix = "Save numbers without thousands separators and with a decimal point."
            self.reject_cells(header, is_ambiguous, "clearly a whole number or a decimal", fix)
        group = "." if decimal == "," else ","
        grouped = text.str.fullmatch(_build_grouping_regex(group, decimal or "."))
        return text.mask(grouped, text.str.replace(group, "")).str.replace(",", ".")

    @cached_property
    def _sheet_decimal_mark(self) -> str | None:
        corner = self.sheet.iloc[:20, :500].to_numpy().ravel()
        sample = [cell for cell in corner if isinstance(cell, str)]
        return _infer_decimal_mark(
            pd.Series([re.sub(r"\s", "", cell) for cell in sample], dtype="str")
        )


LENGTHS_M = {"ft": METRES_PER_FOOT, "feet": METRES_PER_FOOT, "m": 1.0, "metres": 1.0, "meters": 1.0}
DURATIONS_S = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "us": 1e-6}
_POWER_UNITS = ("db", "dbm")
_ANGLE_UNITS = ("°", "deg")
_SAMPLED_ROWS = 20
_UNIT_SUFFIX = re.compile(r"[^a-z]*\d(?:e[+-]?\d+)?\s*([a-z°]+)")


def strip_units(cells: Cells, roles: Mapping[str, str]) -> Cells:
    """Move units from the cells, or from a row under the header, into `Cells.units`."""
    header_roles = {header: role for role, header in roles.items()}
    units, stripped = {}, {}
    for header, column in zip(
        cells.sheet.columns, cells.sheet.head(_SAMPLED_ROWS).to_numpy(object).T, strict=True
    ):
        allowed = _get_allowed_units(header_roles.get(header))
        texts = [cell.strip().casefold() for cell in column if isinstance(cell, str)]
        if isinstance(column[0], str) and (unit := texts[0].strip("()[]")) in allowed:
            units[header] = unit
        suffixes = {match[1] for text in texts if (match := _UNIT_SUFFIX.fullmatch(text))}
        if matches := sorted(suffixes.intersection(allowed)):
            # Only one unit is stripped, so a cell in another unit is rejected as non-numeric.
            units[header] = matches[0]
            stripped[header] = cells.get_text(header).str.replace(
                rf"(?i)\s*{matches[0]}$", "", regex=True
            )
    if not units:
        return cells
    has_unit_row = units.keys() - stripped.keys()
    return Cells(
        cells.sheet.assign(**stripped).iloc[1 if has_unit_row else 0 :], cells.source, units
    )


def _get_allowed_units(role: str | None) -> Collection[str]:
    """Return the units valid for `role`, so that the S of a latitude is never read as seconds."""
    if role is None or role == "rsrp":
        return _POWER_UNITS
    if "height" in role or "altitude" in role:
        return LENGTHS_M
    if role.startswith("time"):
        return DURATIONS_S
    return _ANGLE_UNITS if role.endswith(("lat", "lon")) else ()
