"""Data over a size limit is rejected with its cause, under memory and CPU time limits."""

import json
import subprocess
import sys
import zipfile

import h5py
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from boresight.data.readers import options

HEADER = b"lat,lon,beam\n"
# The memory limit is added to the libraries' usage, which differs between machines.
RLIMIT_SCRIPT = """
import json, resource, sys
import h5py, psutil
from boresight.data.readers import assembly, table_formats
from boresight.errors import BoresightError
from boresight.tools.data import inspect_data

inspect_data(data=sys.argv[1])
room = psutil.Process().memory_info().data + 2**29
resource.setrlimit(resource.RLIMIT_DATA, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[2:]:
    try:
        print(json.dumps(str(inspect_data(data=path))), flush=True)
    except BoresightError as error:
        print(json.dumps(str(error)), flush=True)
"""


def write_sparse_file(path, size):
    with path.open("wb") as file:
        file.write(HEADER)
        file.truncate(size)


def write_distant_cell(path, value="note"):
    book = openpyxl.Workbook()
    for row in (["lat", "lon", "beam"], [47, 8, 1]):
        book.active.append(row)
    book.active["CA1048576"].value = value
    book.active["CA1048576"].number_format = "0.0"
    book.save(path)


def write_oversized_workbook(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/sharedStrings.xml", b"<sst/>")
        archive.filelist[0].file_size = options.MAX_WORKBOOK_BYTES + 1  # the declared size


def write_repeated_string(path):
    column = pa.DictionaryArray.from_arrays([0] * 30_000, ["x" * 100_000])
    pq.write_table(pa.table({"flight": column}), path, store_schema=False)


def write_oversized_value_files(path):
    for number in range(2100):
        write_sparse_file(path.parent / f"{number}.txt", options.MAX_VALUE_FILE_BYTES)
    path.write_text("unit1_pwr_60ghz\n" + "".join(f"{number}.txt\n" for number in range(2100)))


def write_oversized_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("Pos", (10**10, 3), "f4", chunks=(1000, 3))


def make_reading_writer(sensor, suffix, header):
    def write_file(path):
        path.with_suffix(suffix).write_bytes(header + bytes(99))
        path.write_text(f"{sensor}\n{path.with_suffix(suffix).name}\n")

    return write_file


def make_writer(content):
    return lambda path: path.write_bytes(content())


CASES = {
    "large.csv": (
        lambda path: write_sparse_file(path, options.MAX_TABLE_BYTES + 1),
        "2,147,483,648 bytes",
    ),
    "line.csv": (lambda path: write_sparse_file(path, 2**30), "bytes in one line"),
    "rows.csv": (
        make_writer(lambda: HEADER + b"1,1,1\n" * (options.MAX_ROWS + 1)),
        "2,000,000 rows",
    ),
    "columns.csv": (make_writer(lambda: b"a," * 500_000 + b"\n1\n"), "40,000 columns"),
    "cells.csv": (make_writer(lambda: b"a," * 30_000 + b"\n1" * 100_000), "200,000,000 cells"),
    "name.csv": (
        make_writer(lambda: b"flight,x,y\n" + b"1,1,1\n" * 9000 + b"a" * 10**6 + b",1,1\n"),
        "limit of 500 characters",
    ),
    "values.csv": (write_oversized_value_files, "bytes in one column's files"),
    "stray.xlsx": (write_distant_cell, "Delete any stray cell"),
    "formatted.xlsx": (lambda path: write_distant_cell(path, None), "1 rows, 1 flight"),
    "packed.xlsx": (write_oversized_workbook, "bytes once unpacked"),
    "packed.csv.gz": (
        make_writer(lambda: b"\x1f\x8b"),
        "is an archive, which is not supported as data. Unpack it",
    ),
    "rows.parquet": (
        lambda path: pq.write_table(pa.table({"x": pa.repeat(1, options.MAX_ROWS + 1)}), path),
        "2,000,000 rows",
    ),
    "City_1_dataset.h5": (write_oversized_hdf5, "2,000,000 rows"),
    "image.csv": (
        make_reading_writer("camera", ".ppm", b"P6 60000 60000 255\n"),
        "50,000,000 pixels",
    ),
    "cloud.csv": (
        make_reading_writer(
            "lidar", ".ply", b"ply\nformat ascii 1.0\nelement vertex 999999999\nend_header\n"
        ),
        "limit is 2,000,000",
    ),
    "text.parquet": (write_repeated_string, "bytes once unpacked"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit requires Linux")
def test_inspect_rejects_oversized_inputs_within_rlimits(tmp_path):
    pq.write_table(pa.table({"x": [1], "y": [2]}), tmp_path / "small.parquet")
    for name, (write_file, _) in CASES.items():
        write_file(tmp_path / name)
    command = [sys.executable, "-c", RLIMIT_SCRIPT, "small.parquet", *CASES]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    for (name, (_, expected)), line in zip(CASES.items(), process.stdout.splitlines(), strict=True):
        assert name in json.loads(line)
        assert expected in json.loads(line)
