"""User options for reading a table, and size limits that are checked before allocation."""

from pydantic import BaseModel, ConfigDict, Field

from boresight.errors import BoresightError

MAX_BEAMS = 16_384
MAX_TABLE_BYTES = 2**31
MAX_FILES = 5000
MAX_ROWS = 2_000_000
MAX_COLUMNS = 40_000  # two stations' powers, and more
MAX_CELLS = 200_000_000
MAX_LINE_BYTES = 2**22
MAX_NAME_CHARS = 500  # of a path, or of a row's, flight's or drone's name
MAX_WORKBOOK_BYTES = 2**30  # unpacked
MAX_WORKBOOK_CELLS = 25_000_000
MAX_TEXT_LOG_BYTES = 2**27  # GPX and NMEA, whose parsers create an object per fix
MAX_VALUE_FILE_BYTES = 2**20

_SPLIT_FIX = "Split it by flight into smaller files, or leave out columns that are not needed."


def require_limit(source: str, amount: int, limit: int, noun: str, fix: str = _SPLIT_FIX) -> None:
    if amount > limit:
        message = f"{source} has more than the limit of {limit:,} {noun}."
        raise BoresightError("too_large", message, fix, "data")


def require_shape(source: str, row_count: int, column_count: int) -> None:
    require_limit(source, row_count, MAX_ROWS, "rows")
    require_limit(source, column_count, MAX_COLUMNS, "columns", "Save one row for each step.")
    require_limit(source, row_count * column_count, MAX_CELLS, "cells")


class ReadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    label: str | None = Field(None, description="Column of best beams, if it has an unusual name.")
    columns: dict[str, str] = Field(
        default_factory=dict, description='Role to column, such as {"height_ft": "Alt"}.'
    )
    beams: int | None = Field(
        None, ge=2, le=MAX_BEAMS, description="Codebook size, for data without powers."
    )
    first_beam: int | None = Field(None, ge=0, le=1, description="Number of the first beam.")
    clock_offset_s: float | None = Field(
        None,
        allow_inf_nan=False,
        description="Seconds by which a position log's clock is ahead; default: estimated.",
    )

    @property
    def column_overrides(self) -> dict[str, str]:
        return self.columns | ({"label": self.label} if self.label else {})
