"""`Recording`, the data type that every reader and simulator returns, and its validation."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, Self, get_args

import numpy as np

from boresight.errors import BoresightError
from boresight.radio.codebook import Codebook
from boresight.radio.geometry import Origin
from boresight.radio.metrics import to_db
from boresight.radio.types import BoolArray, FloatArray, IntArray, TextArray

Sensor = Literal["gps", "camera", "lidar", "radar", "sweeps"]
SENSORS: tuple[Sensor, ...] = get_args(Sensor)
FILE_SENSORS: tuple[Sensor, ...] = ("camera", "lidar", "radar")
MAX_GAP_S = 2.0
MAX_SPEED_M_PER_S = 150.0  # a faster step is a wrong fix
NO_BEAM = -1
MIN_UNIX_TIME_S = 1e9  # 2001; a smaller time counts from a boot, a take-off or midnight
Assumption = Literal["flights", "codebook_size", "first_beam", "blocked", "height_unit"]


@dataclass(frozen=True)
class SensorFiles:
    """One file per row, opened on demand. A missing file has size 0."""

    paths: TextArray
    size_bytes: IntArray


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Recording:
    """Rows ordered by flight, drone and time, in SI units, with zero-based beam indices.

    The first axis of every array is the row. An absent column is None; a single missing
    value is NaN, or NO_BEAM.

    Powers have two layouts:
    - Full sweeps: `power_beams` is None, and `power[row, station, beam]` is NaN if unmeasured.
    - Partial reports: `power[row, station, n]` is the power of beam `power_beams[row, station, n]`.
      An unreported beam has no entry. It is not missing: its power is at most the row's weakest
      reported one. A report with fewer entries than the widest is padded with NaN and NO_BEAM,
      and a row of only padding has no report. Entries are in no defined order, and rounded
      levels may tie; `beam` is then one of the strongest. `get_reported_powers` and
      `get_power_bounds` give either layout with one column per beam.
    """

    source: str
    paths: tuple[str, ...] = ()  # the absolute paths of the tables or dataset files that were read
    index: TextArray  # each row's identifier in the input
    flight: TextArray
    drone: TextArray
    original_flight: TextArray | None = None  # set if `flight` names the blocks of a split log
    city: TextArray | None = None  # near-field data; splits hold out whole cities
    time_s: FloatArray | None = None  # from `epoch_s`
    position_m: FloatArray | None = None  # (rows, 3): east, north and up from the origin
    is_fix_rejected: BoolArray | None = None  # (rows,): implausible for a model's site
    true_position_m: FloatArray | None = None
    beam: IntArray | None = None  # (rows, stations)
    power: FloatArray | None = None  # (rows, stations, beams or top k), linear
    power_beams: IntArray | None = None  # which beams `power` holds, if only the top k
    blocked: FloatArray | None = None  # (rows, stations): 1 or 0
    files: Mapping[Sensor, SensorFiles] = field(default_factory=dict)
    faults: TextArray | None = None  # simulated ground truth, such as "camera:fog:0.60"
    channels: TextArray | None = None  # where each row's near-field channel is stored

    codebook: Codebook | None = None
    origin: Origin | None = None  # None when positions came as local or scaled coordinates
    ground_altitude_m: float | None = None  # of height 0, if the input has sea-level altitudes
    epoch_s: float = 0.0  # on the input's clock: Unix time if it has dates
    clock_offset_s: float | None = None  # by which a joined position log's clock was ahead
    # The history and horizon of one sample, if the rows are independent samples and not tracks.
    sample_shape: tuple[int, int] | None = None
    stations_m: tuple[tuple[float, float, float], ...] = ()
    simulated: bool = False
    # Properties that the reader inferred; a stored model's values override them.
    assumed: frozenset[Assumption] = frozenset()
    columns: Mapping[str, str] = field(default_factory=dict)  # role to header in the input
    chosen_roles: frozenset[str] = frozenset()  # roles that the user assigned
    unused_columns: frozenset[str] = frozenset()
    role_candidates: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # unused headers
    units: Mapping[str, str] = field(default_factory=dict)
    problems: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        count = len(np.unique(self.flight))
        return f"Recording({self.source!r}, {len(self)} rows, {count} flights, {self.sensors})"

    def select(self, rows: BoolArray | IntArray) -> Self:
        """Return the given rows. They become adjacent unless `time_s` shows a gap."""
        arrays: dict[str, Any] = {
            item.name: value[rows]
            for item in fields(self)
            if isinstance(value := getattr(self, item.name), np.ndarray)
        }
        files = {
            sensor: SensorFiles(column.paths[rows], column.size_bytes[rows])
            for sensor, column in self.files.items()
        }
        return replace(self, files=files, **arrays)

    def select_station(self, station: int) -> Self:
        """Return the recording with only the station at the zero-based index `station`."""
        arrays: dict[str, Any] = {
            name: value[:, station : station + 1]
            for name in ("beam", "power", "power_beams", "blocked")
            if (value := getattr(self, name)) is not None
        }
        return replace(self, stations_m=self.stations_m[station : station + 1], **arrays)

    def has_reading(self, sensor: Sensor) -> BoolArray:
        """Return a mask of the rows that have a reading of `sensor`."""
        if sensor == "gps" and self.position_m is not None:
            return np.asarray(np.isfinite(self.position_m).all(axis=1))
        if sensor == "sweeps" and self.beam is not None:
            return np.asarray(self.beam[:, 0] != NO_BEAM)
        if sensor in self.files:
            return self.files[sensor].size_bytes > 0
        return np.zeros(len(self), dtype=bool)

    @cached_property
    def sensors(self) -> list[Sensor]:
        """The sensors with at least one reading."""
        return [sensor for sensor in SENSORS if self.has_reading(sensor).any()]

    @property
    def cluster(self) -> TextArray:
        """Each row's independent unit for confidence intervals: its flight in the input.

        The blocks of a split flight share its GPS bias, so they are one cluster.
        """
        return self.flight if self.original_flight is None else self.original_flight

    @cached_property
    def is_same_track(self) -> BoolArray:
        """Whether each row after the first has the same flight and drone as the previous row."""
        same = (self.flight[1:] == self.flight[:-1]) & (self.drone[1:] == self.drone[:-1])
        return np.asarray(same)

    @cached_property
    def segment(self) -> IntArray:
        """Each row's contiguous segment: one flight, one drone, no gap over MAX_GAP_S."""
        is_contiguous = self.is_same_track
        if self.time_s is not None:
            is_contiguous = is_contiguous & (np.diff(self.time_s).round(3) <= MAX_GAP_S)
        return np.concatenate([[0], np.cumsum(~is_contiguous)])[: len(self)]

    @cached_property
    def step_s(self) -> float | None:
        """The median interval between rows."""
        if self.time_s is None or not self.is_same_track.any():
            return None
        steps = np.diff(self.time_s)[self.is_same_track]
        # Whole-second timestamps on data faster than 1 Hz have a median interval of 0.
        return round(float(np.median(steps) or steps[steps <= MAX_GAP_S].mean()), 6) or None

    def get_full_powers(self) -> FloatArray | None:
        """Return the first station's linear power per beam, (rows, beams); NaN if unmeasured.

        Return None if the data has no powers, or only those of the top-k beams.
        """
        return None if self.power is None or self.power_beams is not None else self.power[:, 0]

    def get_reported_powers(self, station: int = 0) -> FloatArray | None:
        """Return the linear power per beam, (rows, beams); NaN if unreported or unmeasured."""
        if self.power is None or self.power_beams is None:
            return None if self.power is None else self.power[:, station]
        assert self.codebook is not None
        # The extra last column receives the padding, whose index NO_BEAM is -1.
        power = np.full((len(self), self.codebook.size + 1), np.nan, self.power.dtype)
        np.put_along_axis(power, self.power_beams[:, station], self.power[:, station], axis=1)
        return power[:, :-1]

    def get_power_bounds(self, station: int = 0) -> FloatArray | None:
        """Return `get_reported_powers`, with the row's weakest power for an unreported beam.

        That is an upper bound on its power, so a loss computed from it is a lower bound.
        """
        power = self.get_reported_powers(station)
        if power is None or self.power_beams is None:
            return power
        return np.where(np.isnan(power), np.fmin.reduce(power, axis=1, keepdims=True), power)

    def get_highest_beam(self) -> int:
        """Return the highest beam index among the labels and the reports."""
        arrays = (array for array in (self.beam, self.power_beams) if array is not None)
        return max((int(array.max()) for array in arrays), default=NO_BEAM)

    def shift_beams(self, shift: int) -> Self:
        """Return the recording with `shift` added to the labels and the reported beams."""
        arrays: dict[str, Any] = {
            name: np.where(beams == NO_BEAM, NO_BEAM, beams + shift)
            for name in ("beam", "power_beams")
            if (beams := getattr(self, name)) is not None
        }
        return replace(self, **arrays)

    @property
    def has_unix_time(self) -> bool:
        return self.time_s is not None and self.epoch_s > MIN_UNIX_TIME_S

    @property
    def is_near_field(self) -> bool:
        return self.codebook is not None and self.codebook.grid is not None

    @property
    def valid_position_m(self) -> FloatArray | None:
        """`position_m` with NaN in the rows of `is_fix_rejected`."""
        if self.position_m is None or self.is_fix_rejected is None:
            return self.position_m
        return np.where(self.is_fix_rejected[:, None], np.nan, self.position_m)

    @property
    def reference_position_m(self) -> FloatArray | None:
        """The reference for trajectory errors: ground truth if known, or else the valid fixes."""
        return self.valid_position_m if self.true_position_m is None else self.true_position_m

    def change_origin(self, origin: Origin | None) -> Self:
        """Return the recording with east and north relative to `origin`."""
        if not self.origin or not origin or self.position_m is None or origin == self.origin:
            return self
        position_m = self.position_m.copy()
        position_m[:, :2] = origin.to_local(*self.origin.to_geodetic(position_m[:, :2]))
        truth_m = self.true_position_m
        if truth_m is not None:
            shifted_m = origin.to_local(*self.origin.to_geodetic(truth_m[:, :2]))
            truth_m = np.column_stack([shifted_m, truth_m[:, 2]])
        return replace(self, position_m=position_m, true_position_m=truth_m, origin=origin)

    def change_ground_altitude(self, altitude_m: float | None) -> Self:
        """Return the recording with heights above `altitude_m`, if both altitudes are known."""
        if self.ground_altitude_m is None or altitude_m is None or self.position_m is None:
            return self
        shift_m = np.array([0, 0, self.ground_altitude_m - altitude_m])
        return replace(self, position_m=self.position_m + shift_m, ground_altitude_m=altitude_m)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the parsed content, invariant to the file's format, units and row order."""
        parts = [
            self.segment,
            None if self.time_s is None else (self.time_s - self.time_s[0]).round(3),
            None if self.position_m is None else self.position_m.round(4),
            self.beam,
            self.power,
            self.blocked,
            *(files.size_bytes for files in self.files.values() if files.size_bytes.any()),
        ]
        digest = hashlib.sha256()
        for part in parts:
            for block in [] if part is None else np.array_split(part, len(part) // 1024 + 1):
                values = to_db(block).round(2) if part is self.power else block
                # Adding 0 turns -0.0 into 0.0, and NaN has many bit patterns.
                values = np.nan_to_num(values + 0.0, nan=np.inf, posinf=np.inf)
                digest.update(np.asarray(values, dtype="<f8").tobytes())
            digest.update(b"|")
        return digest.hexdigest()[:16]


def require_recording(value: object) -> None:
    if not isinstance(value, Recording):
        message = f"A Recording is needed, not a {type(value).__name__}."
        raise BoresightError("bad_argument", message, "Pass boresight.load(PATH).", "recording")


def require_labels(recording: Recording) -> None:
    require_recording(recording)
    if "sweeps" not in recording.sensors:
        message = " ".join(
            [f"{recording.source} has neither best beams nor powers.", *recording.problems]
        )
        fix = "Name a column that holds the best beams with --label."
        if recording.codebook and recording.codebook.grid:
            fix = "Use near-field files that hold BeamIdx. `boresight predict` needs no labels."
        raise BoresightError("no_label", message, fix, "label")
