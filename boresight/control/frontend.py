"""Live sensor input: parses frames, validates fixes, and buffers a window of encoded readings."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from boresight.data.readers.columns import assign_roles
from boresight.data.readers.positions import POSITION_ROLES, find_height_role
from boresight.data.recording import FILE_SENSORS, Sensor
from boresight.data.sensors.gps import MAX_COORDINATE, FixLimits, FixValidator
from boresight.data.sensors.raw import Reading, Source
from boresight.errors import BoresightError
from boresight.models.site import Site
from boresight.radio.types import FloatArray


@dataclass(frozen=True)
class SensorFrame:
    """One step's parsed input, in SI units."""

    index: int | str
    position_m: FloatArray | BoresightError | None = None  # or why the fix could not be read
    sources: Mapping[Sensor, Source] = field(default_factory=dict)
    time_s: float | None = None
    captured_s: Mapping[Sensor, float] | None = None


class FrameReader:
    def __init__(self, site: Site, columns: Mapping[str, str]) -> None:
        """columns: role to header, as in the training data."""
        self._site, self._columns = site, columns
        headers = [name for role, name in columns.items() if role in POSITION_ROLES]
        self._position_columns = headers or ["x_m", "y_m", "z_m"]  # HDF5 files have no columns
        self._roles: dict[tuple[str, ...], dict[str, str]] = {}

    def get_roles(self, frame: Mapping[str, Any]) -> Mapping[str, str]:
        """Return the frame's key for each column role."""
        if (names := tuple(frame.keys())) not in self._roles:
            self._roles = {names: assign_roles(names, {}, "The fix", self._columns)}
        return self._roles[names]

    def get_sources(self, frame: Mapping[str, Any]) -> dict[Sensor, Source]:
        """Return the source of each file sensor, omitting empty cells (None, "" or NaN)."""
        roles = self.get_roles(frame)
        cells = ((sensor, frame[roles[sensor]]) for sensor in FILE_SENSORS if sensor in roles)
        return {
            sensor: cell
            for sensor, cell in cells
            if not (cell is None or isinstance(cell, float) or (isinstance(cell, str) and not cell))
        }

    def drop_file_columns(self, frame: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `frame` without its camera, LiDAR and radar readings."""
        roles = self.get_roles(frame)
        names = {roles[sensor] for sensor in FILE_SENSORS if sensor in roles}
        return {name: frame[name] for name in frame.keys() - names} if names else frame

    def parse_position_m(self, fix: Mapping[str, Any]) -> FloatArray | None:
        if not len(fix.keys()):
            return None
        position_m = self._parse_positions_m(fix, ())
        return None if math.isnan(position_m[0]) else position_m

    def parse_fixes(self, table: Any, has_positions: bool) -> tuple[Any, FloatArray]:
        """Return a table's drone ids and positions [m], (drone_count, 3). Only ids are required."""
        try:
            ids = table[self.get_roles(table)["drone"]]
            drone_count = len(ids)
        except (AttributeError, KeyError, TypeError) as error:
            message = "The fixes are not a table with a column of drone ids."
            fix = f"Give the columns {', '.join(['drone', *self._position_columns])}."
            raise BoresightError("bad_fix", message, fix, "fixes") from error
        if not has_positions or len((table := self.drop_file_columns(table)).keys()) == 1:
            return ids, np.full((drone_count, 3), np.nan)
        return ids, self._parse_positions_m(table, (drone_count,))

    def _parse_positions_m(self, fixes: Mapping[str, Any], shape: tuple[int, ...]) -> FloatArray:
        """Return positions [m], (*shape, 3), from columns of `shape`; NaN for a missing fix.

        An invalid coordinate gives MAX_COORDINATE, which the fix validator rejects.
        """
        site, roles = self._site, self.get_roles(fixes)
        height = find_height_role(roles) if site.has_height else ("", 0.0)
        axes = ("lat", "lon") if site.origin else ("x", "y")
        try:
            if height is None:
                raise KeyError("height")
            first, second = (parse_numbers(fixes[roles[role]], shape) for role in axes)
            up_m: Any = (
                parse_numbers(fixes[roles[height[0]]], shape) * height[1]
                if site.has_height
                else 0.0
            )
            if height[0].startswith("altitude"):  # a model without a ground altitude: TypeError
                up_m = up_m - site.ground_altitude_m
        except (KeyError, ValueError, TypeError) as error:
            names = ", ".join(list(map(str, fixes.keys()))[:8])
            raise BoresightError(
                "bad_fix",
                f"A fix with {names} does not give the model's position in numbers.",
                f"Give {', '.join(self._position_columns)}, or None without a fix.",
                "fix",
            ) from error
        position_m, magnitude = np.empty((*shape, 3)), abs(first) + abs(second) + abs(up_m)
        position_m[..., 0], position_m[..., 1], position_m[..., 2] = first, second, up_m
        is_missing, is_invalid = magnitude != magnitude, magnitude >= MAX_COORDINATE
        if site.origin:
            is_missing |= (first == 0) & (second == 0)  # a receiver's encoding of "no fix"
            is_invalid |= (abs(first) > 90) | (abs(second) > 360)
            with np.errstate(invalid="ignore", over="ignore"):
                position_m[..., :2] = site.origin.to_local(first, second)
        position_m[is_invalid] = MAX_COORDINATE
        position_m[is_missing] = np.nan
        return position_m


def parse_numbers(cells: Any, shape: tuple[int, ...]) -> FloatArray:
    """Return cells as floats. In a column, a non-numeric cell becomes infinity.

    Raises ValueError or TypeError for another shape, and for a non-numeric scalar.
    """
    try:
        numbers = np.asarray(cells, dtype=float)
    except TypeError, ValueError, OverflowError:
        if not shape:
            raise ValueError("cells is not a number") from None
        numbers = np.array([_parse_number(cell) for cell in cells])
    if numbers.shape != shape:
        raise ValueError(f"cells has shape {numbers.shape}, expected {shape}")
    return numbers[()]  # a NumPy scalar is faster than a 0-d array


def _parse_number(cell: Any) -> float:
    try:
        return math.nan if cell is None else float(cell)
    except TypeError, ValueError, OverflowError:
        return math.inf


_MAX_ENCODINGS = 3  # per step, so that a newly routed sensor's backlog misses no deadline


@dataclass(slots=True)
class _BufferEntry[Encoding]:
    reading: Source | None  # released once it is encoded
    encoding: Encoding | None = None


class SensorFrontend[Encoding]:
    """Holds one track's fix validator, and each sensor's last `history` consecutive readings."""

    def __init__(self, limits: FixLimits, history: int) -> None:
        self.validator = FixValidator(limits)
        self.fixes_m: deque[Any] = deque(maxlen=2)  # the latest consecutive GPS readings
        self._buffers: dict[Sensor, deque[_BufferEntry[Encoding]]] = defaultdict(
            lambda: deque(maxlen=history)
        )

    def reset(self) -> None:
        """Start a new track."""
        self.validator.reset()
        self.fixes_m.clear()
        self._buffers.clear()

    def add_reading(self, sensor: Sensor, reading: Source | None) -> None:
        """Buffer this step's reading. None is a gap, which discards the sensor's window."""
        if reading is None:
            self._buffers[sensor].clear()
            if sensor == "gps":
                self.fixes_m.clear()
        else:
            self._buffers[sensor].append(_BufferEntry(reading))
            if sensor == "gps":
                self.fixes_m.append(reading)

    def encode_pending(self, sensor: Sensor, encode: Callable[[Sensor, Any], Encoding]) -> None:
        """Encode the sensor's newest readings, each once. A failure discards its window."""
        pending = [entry for entry in self._buffers[sensor] if entry.encoding is None]
        try:
            for entry in pending[-_MAX_ENCODINGS:]:
                entry.reading, entry.encoding = None, encode(sensor, entry.reading)
        except Exception:
            self.add_reading(sensor, None)
            raise

    def get_window(self, sensor: Sensor) -> list[Encoding]:
        """Return the sensor's latest consecutive encodings, oldest first."""
        window: list[Encoding] = []
        for entry in self._buffers[sensor]:
            if entry.encoding is None:
                window.clear()
            else:
                window.append(entry.encoding)
        return window


def extrapolate_fix(fixes_m: Sequence[FloatArray]) -> FloatArray | None:
    """Return the next position [m] at the velocity of two fixes. A single fix is repeated."""
    return 2 * fixes_m[-1] - fixes_m[0] if fixes_m else None


def make_dummy_readings() -> dict[Sensor, Reading]:
    """Return random readings for warm-up, so that no live step waits for lazy initialization."""
    rng = np.random.default_rng(0)
    return {
        "gps": np.ones(3),
        "camera": rng.integers(256, size=(64, 64, 3), dtype=np.uint8),
        "lidar": rng.normal(0, 3, (500, 4)).astype(np.float32),
        "radar": rng.normal(size=(4, 64, 64)).astype(np.complex64),
    }
