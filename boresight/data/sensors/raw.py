"""Decoding and validation of one sensor reading, from a file, an HDF5 row, bytes or an array.

A reference is an entry of `Recording.files[sensor].paths`: a file, or "FILE.h5#DATASET/ROW".
"""

import io
import math
import os
import re
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from boresight.confinement import resolve_readable
from boresight.data.hdf5 import read_hdf5_row
from boresight.data.sensors.frames import MAX_FRAME_PIXELS, decode_image
from boresight.errors import BoresightError
from boresight.radio.types import FloatArray

_MAX_HEADER_BYTES = 2**16
_ELEMENT = re.compile(r"element (\S+) (\d+)(.*?)(?=\nelement|\nend_header)", re.DOTALL)
# The PLY type names that NumPy lacks or reads with another size; it knows short, int16 and double.
_PLY_TYPES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}
_INTENSITIES = ("intensity", "scalar_intensity", "reflectivity", "reflectance")


def read_ply(file: BinaryIO, max_points: int) -> FloatArray:
    """Return x, y, z and any intensity from ASCII or binary PLY, (points, 3 or 4)."""
    head, end, _ = file.read(_MAX_HEADER_BYTES).partition(b"end_header")
    lines = [line.strip() for line in (head + end).decode("latin-1").split("\n")]
    header = "\n".join(line for line in lines if not line.startswith(("comment", "obj_info")))
    elements = {name: (int(count), text) for name, count, text in _ELEMENT.findall(header)}
    if not header.startswith("ply") or "vertex" not in elements:
        raise ValueError("it is not a PLY point cloud")
    count, properties = elements["vertex"]
    if count > max_points:
        raise ValueError(f"it has {count:,} points, and the limit is {max_points:,}")
    names = re.findall(r"property \w+ (\w+)", properties)
    if not {"x", "y", "z"} <= set(names):
        raise ValueError("its points have no x, y and z")
    columns = ["x", "y", "z", *[name for name in names if name.lower() in _INTENSITIES][:1]]
    if count == 0:
        return np.zeros((0, 3))
    preceding = [elements[name] for name in takewhile(lambda name: name != "vertex", elements)]
    file.seek(len(head))
    file.readline()
    if "format ascii" in header:
        text = file.read().split(b"\n", sum(row_count for row_count, _ in preceding))[-1]
        return _parse_ascii_rows(text, count, len(names), [names.index(name) for name in columns])
    dtype = _build_dtype(properties).newbyteorder(">" if "big_endian" in header else "<")
    file.seek(sum(n * _build_dtype(text).itemsize for n, text in preceding if n), os.SEEK_CUR)
    body = file.read()
    _require_point_count(len(body) // dtype.itemsize, count)
    if len(elements) == len(preceding) + 1 and len(body) > count * dtype.itemsize:
        raise ValueError("it is longer than its header says")
    vertices = np.frombuffer(body, dtype, count)
    return np.column_stack([vertices[name] for name in columns])


def _build_dtype(properties: str) -> np.dtype[np.void]:
    """Return the record type of a binary PLY element, from its "property TYPE NAME" lines."""
    if "property list" in properties:
        raise ValueError("it has a list property in or before its points")
    fields = re.findall(r"property (\w+) (\S+)", properties)
    return np.dtype([(name, _PLY_TYPES.get(kind, kind)) for kind, name in fields])


def _require_point_count(actual: int, expected: int) -> None:
    if actual < expected:
        raise ValueError(f"it is cut short, at {actual:,} of {expected:,} points")


def _parse_ascii_rows(text: bytes, count: int, width: int, columns: list[int]) -> FloatArray:
    try:
        points = _parse_with_arrow(text, width, columns)[:count]
    except pa.ArrowInvalid:  # PLY allows any spacing, and other elements after the points
        rows = [row for row in text.splitlines() if row.strip()][:count]
        _require_point_count(
            len(rows) - any(len(last.split()) < width for last in rows[-1:]), count
        )
        return np.loadtxt(rows, np.float32, usecols=columns, ndmin=2)
    _require_point_count(len(points), count)
    return points


def _parse_with_arrow(text: bytes, width: int, columns: list[int]) -> FloatArray:
    """Parse single-spaced rows (DeepSense's layout) 3 times as fast as NumPy, without the GIL."""
    names = [str(column) for column in range(width)]
    table = csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(use_threads=False, column_names=names),
        csv.ParseOptions(delimiter=" ", quote_char=False),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.float32()), null_values=[]),
    )
    return np.stack([table.column(column).to_numpy() for column in columns]).T


Frame = NDArray[np.uint8]  # (height, width, 3), RGB
Cloud = NDArray[np.float32]  # (points, 4): x, y, z [m] and intensity
Cube = NDArray[np.complex64]  # (antennas, samples, chirps)
Reading = NDArray[Any]
Source = str | os.PathLike[str] | bytes | Reading
# From a reading and its step's position (NaN without one) to its encoded row, or None if that
# needs the position. An unreadable reading raises BoresightError.
LiveEncoder = Callable[[Source, FloatArray], FloatArray | None]

MAX_POINTS = 2_000_000
MAX_RADAR_VALUES = 2**24
MAX_READING_BYTES = 2**28
_MAX_DISTANCE_M = 1e5
_SCAN_HEIGHT_M = 1.0  # assumed for a planar scanner, whose files state none
_MIN_SIDE = 8  # pixels of a frame, and samples or chirps of a radar
_MAT_NUMBERS = {
    "double",
    "single",
    *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
}
_HDF5_ROW = re.compile(r"(.+\.(?:h5|hdf5))#(.+)/(\d+)", re.IGNORECASE)
_EXPECTED: Mapping[str, str] = {
    "camera": f"an image of up to {MAX_FRAME_PIXELS:,} pixels",
    "lidar": f"PLY, .npy or .mat with up to {MAX_POINTS:,} points of x, y, z and intensity",
    "radar": f".npy or .mat of (antennas, samples, chirps) with up to {MAX_RADAR_VALUES:,} values",
}


def read(sensor: str, source: Source) -> Reading:
    """Return a camera, LiDAR or radar reading, or raise BoresightError with the cause."""
    convert = _CONVERTERS[sensor]
    try:
        return convert(source if isinstance(source, np.ndarray) else _read_source(sensor, source))
    # Decoders raise arbitrary exceptions on corrupt bytes: NumPy propagates tokenizer errors.
    except Exception as error:
        name = f' "{source}"' if isinstance(source, str | os.PathLike) else ""
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise BoresightError(
            "unreadable_reading",
            f"The {sensor} reading{name} cannot be used: {cause}.",
            f"Give {_EXPECTED[sensor]}.",
            sensor,
        ) from error


def load(sensor: str, source: Source) -> Reading | None:
    """Return the reading as `read` does, or None if it is missing, corrupt or too large."""
    try:
        return read(sensor, source)
    except BoresightError:
        return None


def load_camera(source: Source) -> Frame | None:
    return load("camera", source)


def split_reference(reference: str) -> tuple[str, str, int] | None:
    """Return (file, dataset, row) if `reference` points into an HDF5 file, or else None."""
    parts = _HDF5_ROW.fullmatch(reference)
    return (parts[1], parts[2], int(parts[3])) if parts else None


def _read_source(sensor: str, source: str | os.PathLike[str] | bytes) -> Reading:
    if isinstance(source, bytes):
        return _decode_file(sensor, io.BytesIO(source))
    hdf5_row = split_reference(os.fspath(source))
    path = resolve_readable(hdf5_row[0] if hdf5_row else source, sensor)
    if not path.is_file():  # also rejects a FIFO, which would block the control loop
        raise ValueError("there is no such file")
    if hdf5_row:
        row = read_hdf5_row(path, *hdf5_row[1:], MAX_READING_BYTES)
        is_encoded = row.ndim <= 1 and (row.dtype == np.uint8 or row.dtype.kind in "SV")
        return _decode_file(sensor, io.BytesIO(row.tobytes())) if is_encoded else row
    _require_size_limit(path.stat().st_size)
    if path.suffix.lower() == ".npy":
        return _map_npy(path)
    if path.suffix.lower() == ".mat":
        values = _read_mat(path)
        return _convert_planar_scan(values) if sensor == "lidar" else values
    with path.open("rb") as file:
        return _decode_file(sensor, file)


def _map_npy(path: Path) -> Reading:
    """Memory-map a .npy file. Only the header is read, so an oversized shape allocates nothing."""
    try:
        return cast(Reading, np.lib.format.open_memmap(path, mode="r"))
    except ValueError as error:
        if str(error).startswith(("mmap length", "EOF")):
            raise ValueError(f"it is cut short, at {path.stat().st_size:,} bytes") from error
        raise


def _read_mat(path: Path) -> Reading:
    """Return a MATLAB file's variable "data", or else its largest one."""
    from scipy.io import loadmat, whosmat

    try:
        shapes = {name: shape for name, shape, kind in whosmat(path) if kind in _MAT_NUMBERS}
    except NotImplementedError:
        raise ValueError("it is in MATLAB's format 7.3; save it again with -v7") from None
    if not shapes:
        raise ValueError("it holds no numeric array")
    name = max(shapes, key=lambda name: (name == "data", math.prod(shapes[name])))
    _require_size_limit(math.prod(shapes[name]) * np.dtype(np.complex128).itemsize)
    return np.asarray(loadmat(path, variable_names=[name])[name])


def _convert_planar_scan(values: Reading) -> Reading:
    """Convert a scan of range [m] and angle, (rays, 2), to level points. Others are unchanged."""
    if values.ndim != 2 or values.shape[1] != 2 or values.dtype.kind not in "uif":
        return values
    range_m, angle = values.astype(float).T
    angle_rad = np.radians(angle) if (np.abs(angle) > 2.01 * np.pi).any() else angle
    height_m = np.where(range_m > 0, _SCAN_HEIGHT_M, 0)  # a ray without a return stays all zeros
    return np.column_stack([range_m * np.cos(angle_rad), range_m * np.sin(angle_rad), height_m])


def _decode_file(sensor: str, file: io.BufferedReader | io.BytesIO) -> Reading:
    if sensor == "radar":
        raise ValueError("it is not an array")
    return np.asarray(decode_image(file)) if sensor == "camera" else read_ply(file, MAX_POINTS)


def _require_size_limit(size_bytes: int) -> None:
    if size_bytes > MAX_READING_BYTES:
        raise ValueError(f"it is larger than {MAX_READING_BYTES // 2**20} MiB")


def _require_layout(values: Reading, kinds: str, is_valid: bool) -> None:
    if values.dtype.kind not in kinds or not is_valid:
        raise ValueError(f"it holds {values.dtype} values in the shape {values.shape}")


def _to_frame(values: Reading) -> Frame:
    """Convert grey or RGBA to uint8 RGB. Floats from 0 to 1 are scaled to 0 to 255."""
    values = np.atleast_3d(values)
    height, width, *channels = values.shape
    is_valid = min(height, width) >= _MIN_SIDE and height * width <= MAX_FRAME_PIXELS
    _require_layout(values, "uif", is_valid and channels in ([1], [3], [4]))
    if values.dtype != np.uint8:
        if not 0 <= values.min() <= values.max() <= 255:
            raise ValueError("its levels are not from 0 to 255")
        values = np.rint(values * 255 if values.dtype.kind == "f" and values.max() <= 1 else values)
    return np.array(np.broadcast_to(values[..., :3], (height, width, 3)), np.uint8, order="C")


def _to_cloud(values: Reading) -> Cloud:
    """Convert to a Cloud. Drop rays without a return, which scanners write as NaN or zeros."""
    _require_layout(
        values, "uif", values.ndim == 2 and values.shape[1] >= 3 and len(values) <= MAX_POINTS
    )
    columns = np.zeros((4, len(values)), np.float32)  # NumPy is slow along a short last axis
    columns[: values.shape[1]] = values.T[:4]
    l1_norm_m = np.abs(columns[:3]).sum(axis=0)
    columns[3, ~np.isfinite(columns[3])] = 0
    is_return = (l1_norm_m > 0) & (l1_norm_m < _MAX_DISTANCE_M)
    return np.stack([column[is_return] for column in columns], axis=1)


def _to_cube(values: Reading) -> Cube:
    """Convert to a Cube. A real last axis of length 2 is I and Q."""
    is_paired = values.ndim == 4 and values.shape[-1] == 2 and values.dtype.kind != "c"
    is_valid = (values.ndim == 3 or is_paired) and min(values.shape[1:3]) >= _MIN_SIDE
    _require_layout(values, "uifc", is_valid and 0 < values.size <= MAX_RADAR_VALUES)
    samples = values[..., 0] + 1j * values[..., 1] if is_paired else values
    cube = np.array(samples, np.complex64, order="C")
    if not np.isfinite(cube.view(np.float32)).all():
        raise ValueError("some of its samples are not numbers")
    return cube


_CONVERTERS: Mapping[str, Callable[[Reading], Reading]] = {
    "camera": _to_frame,
    "lidar": _to_cloud,
    "radar": _to_cube,
}
