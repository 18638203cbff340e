"""Output files. Receipts identify the files that Boresight wrote, by content and not by path.

A file that a user saved or edited has no receipt, so it is never replaced.
"""

import filecmp
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

import pandas as pd

from boresight.atomic_io import hash_file, write_atomically
from boresight.confinement import resolve_writable
from boresight.data.readers.table import DataPaths, find_data_files, list_data_paths
from boresight.errors import BoresightError
from boresight.settings import Settings

_MAX_FIRST_LINE_BYTES = 2**20


def record_result(path: Path) -> None:
    _create_receipt(_get_size_directory(path) / hash_file(path))


@contextmanager
def record_stream(path: Path, first_line: bytes) -> Iterator[None]:
    """Identify a growing file by `first_line`, which survives a kill, and on exit by content."""
    receipt = _get_stream_receipt(first_line)
    _create_receipt(receipt)
    try:
        yield
    finally:
        with suppress(OSError):
            record_result(path)
            receipt.unlink()


def has_receipt(path: Path) -> bool:
    if not path.is_file():
        return False
    with suppress(OSError):
        # Receipts are grouped by size, so that a large data file is rarely hashed.
        directory = _get_size_directory(path)
        if directory.is_dir() and (directory / hash_file(path)).exists():
            return True
        with path.open("rb") as file:
            return _get_stream_receipt(file.readline(_MAX_FIRST_LINE_BYTES)).exists()
    return False


def _create_receipt(receipt: Path) -> None:
    with suppress(OSError):  # in a read-only workspace the result is written, but not replaceable
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _get_size_directory(path: Path) -> Path:
    return Settings().home / "outputs" / str(path.stat().st_size)


def _get_stream_receipt(first_line: bytes) -> Path:
    return Settings().home / "outputs" / "streams" / hashlib.sha256(first_line).hexdigest()


_FORMULA_PREFIX = re.compile(r"^(?=[=@\t\r]|[+-](?![\d.]*$))")


def create_run_directory() -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    directory = Settings().home / "runs" / name
    directory.mkdir(parents=True)
    return directory


def require_writable(path: Path, data: DataPaths | None, field: str) -> None:
    """Raise, before any work, if `path` is not writable or is part of the input `data`."""
    if path.is_dir():
        raise BoresightError("bad_output", f'"{path}" is a folder.', "Name a file.", field)
    # An earlier result in a data directory is no part of the data, unless `data` names it.
    paths = list_data_paths(data) if data else []
    named = [item for item in paths if not os.path.isdir(item)]  # noqa: PTH112
    inputs = named if has_receipt(path) else data
    if path.exists() and inputs and any(map(path.samefile, find_data_files(inputs))):
        raise BoresightError("bad_output", f'"{path}" is the data itself.', "Name another.", field)
    resolved_path = resolve_writable(path, field)
    _require_replaceable(path, field)
    resolved_path.parent.mkdir(parents=True, exist_ok=True)


def is_result(path: Path) -> bool:
    """Return whether the resolved `path` is in the workspace's runs/ or an unmodified result."""
    return path.is_relative_to((Settings().home / "runs").resolve()) or has_receipt(path)


@contextmanager
def write_result(path: Path, field: str = "out") -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path`, if new or an unmodified result.

    A file without a receipt is accepted only if it already has the new content, byte for byte.
    field: the argument that named `path`, for the error.
    """
    with write_atomically(path) as temp_path:
        yield temp_path
        if temp_path.is_file():  # and not a pipe or device
            if not (path.is_file() and filecmp.cmp(path, temp_path, shallow=False)):
                _require_replaceable(path, field)  # the file may have appeared during the work
            record_result(temp_path)


def write_result_text(path: Path, text: str, field: str = "out") -> Path:
    with write_result(path, field) as temp_path:
        temp_path.write_text(text, encoding="utf-8", newline="")
    return path.resolve() if path.is_file() else path


@contextmanager
def open_result_stream(path: Path) -> Iterator[Callable[[str], None]]:
    """Yield a function that appends a line to `path`, which a live reader may follow.

    An earlier result is replaced when the first line is written.
    """
    with ExitStack() as stack:
        file = None

        def write_line(line: str) -> None:
            nonlocal file
            content = f"{line}\n".encode()
            if file is None:
                _require_replaceable(path, "out")
                if path.is_file() or not path.exists():
                    stack.enter_context(record_stream(path, content))
                file = stack.enter_context(path.open("wb"))
            file.write(content)
            file.flush()

        yield write_line


def _require_replaceable(path: Path, field: str) -> None:
    if path.is_file() and path.stat().st_size and not has_receipt(path):
        message = f'"{path}" exists, and is not an unmodified earlier result.'
        raise BoresightError("bad_output", message, "Name another path, or delete it.", field)


def write_table(path: Path, table: pd.DataFrame) -> Path:
    """Write `table` as CSV. Names that a spreadsheet would evaluate as formulas are escaped."""
    escaped = {
        column: table[column].replace({name: _FORMULA_PREFIX.sub("'", name) for name in formulas})
        for column in table.columns.intersection(["index", "flight", "drone"])
        if (formulas := [name for name in table[column].unique() if _FORMULA_PREFIX.match(name)])
    }
    return write_result_text(path, table.assign(**escaped).to_csv(index=False, lineterminator="\n"))
