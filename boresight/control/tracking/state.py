"""The tracker's per-drone state, and the ragged list of a step's probes.

Every operation on them treats the drones independently, so a drone gets the same beams alone and
in a fleet.
"""

# ruff: noqa: RUF009

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np

from boresight.models.sweep_database import FIX_HISTORY
from boresight.radio.types import BoolArray, FloatArray, IntArray

PARTICLE_COUNT = 48
ERROR_GRID_DB = np.array([0.0, 0.3, 0.6, 1.0, 1.45, 2.0, 2.8, 4.0, 5.6, 8.0], np.float32)
NEVER = -(2**30)  # a step number


def update_ema(mean: FloatArray, value: FloatArray, time_constant: float | IntArray) -> FloatArray:
    """Return the updated exponential moving average, skipping NaN. time_constant: in steps."""
    return np.where(np.isnan(value), mean, mean + (value - mean) / np.float32(time_constant))


class Probes(NamedTuple):
    drone: IntArray  # (probe_count,): ascending indices into the step's drones
    beams: IntArray

    def select(self, selection: BoolArray) -> Self:
        return type(self)(self.drone[selection], self.beams[selection])

    def count_by_drone(self, drone_count: int) -> IntArray:
        return np.bincount(self.drone, minlength=drone_count)

    def select_drones(self, is_kept: BoolArray) -> tuple[Self, BoolArray]:
        """Return the probes of these drones, which are renumbered, and a mask of those probes."""
        mask = is_kept[self.drone]
        return type(self)((is_kept.cumsum() - 1)[self.drone[mask]], self.beams[mask]), mask


def _define_column(
    initial: float, *shape: int | str, dtype: type = np.float32, is_per_flight: bool = False
) -> Any:
    """shape: after the drone's dimension, with "axes" and "beams" for the codebook's sizes."""
    return field(metadata={"spec": (initial, shape, dtype), "is_per_flight": is_per_flight})


class _DroneTable:
    """The base of dataclasses whose fields have one row per drone."""

    @classmethod
    def create(cls, drone_count: int, **sizes: int) -> Self:
        columns = []
        for column in fields(cls):  # type: ignore[arg-type]
            initial, shape, dtype = column.metadata["spec"]
            shape = [sizes.get(size, size) for size in shape]
            columns.append(np.full((drone_count, *shape), initial, dtype))
        return cls(*columns)

    def start_flight(self, rows: IntArray) -> None:
        for column in fields(self):  # type: ignore[arg-type]
            if column.metadata["is_per_flight"]:
                getattr(self, column.name)[rows] = column.metadata["spec"][0]

    def take_rows(self, rows: IntArray | slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def concatenate_rows(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(np.concatenate(pair) for pair in pairs))


@dataclass
class BeamHistory(_DroneTable):
    """Per-beam statistics. They can be large, so they are indexed in place and never copied."""

    residual_sum_db: FloatArray = _define_column(0, "beams")
    residual_weight: FloatArray = _define_column(0, "beams")
    report_step: IntArray = _define_column(NEVER, "beams", dtype=np.int32, is_per_flight=True)


@dataclass
class TrackerState(_DroneTable):
    """Coordinates and deltas are in beams, and NaN means unknown."""

    # The particles. Each has its own Kalman mean of the floor and the depth.
    coordinate: FloatArray = _define_column(0, "axes", PARTICLE_COUNT)
    jitter: FloatArray = _define_column(0, "axes", PARTICLE_COUNT)  # of this step only
    velocity: FloatArray = _define_column(0, "axes", PARTICLE_COUNT)
    floor_db: FloatArray = _define_column(np.nan, PARTICLE_COUNT)
    depth_db: FloatArray = _define_column(0, PARTICLE_COUNT)
    weight: FloatArray = _define_column(0, PARTICLE_COUNT)
    covariance: FloatArray = _define_column(0, 3)  # floor, floor with depth, and depth [dB²]

    estimate: FloatArray = _define_column(np.nan, "axes", is_per_flight=True)
    estimated_velocity: FloatArray = _define_column(0, "axes", is_per_flight=True)
    is_located: BoolArray = _define_column(False, dtype=bool, is_per_flight=True)
    scan_count: IntArray = _define_column(0, dtype=int, is_per_flight=True)  # probes of this scan
    drop_db: FloatArray = _define_column(0, is_per_flight=True)  # under the predicted level
    predicted_beam: IntArray = _define_column(0, dtype=int)  # for the current step
    serving_beam: IntArray = _define_column(-1, dtype=int, is_per_flight=True)

    fix_coordinate: FloatArray = _define_column(np.nan, "axes", is_per_flight=True)
    fix_deltas: FloatArray = _define_column(np.nan, "axes", FIX_HISTORY - 1, is_per_flight=True)
    gps_coordinate: FloatArray = _define_column(np.nan, "axes", is_per_flight=True)
    sensitivity: FloatArray = _define_column(np.nan, "axes", is_per_flight=True)  # per metre
    mean_sensitivity: FloatArray = _define_column(np.nan, "axes")
    gps_delta: FloatArray = _define_column(np.nan, "axes", is_per_flight=True)
    gps_advantage: FloatArray = _define_column(0, is_per_flight=True)  # over the velocity
    forecast_coordinate: FloatArray = _define_column(np.nan, "axes", is_per_flight=True)
    lead: FloatArray = _define_column(np.nan, "axes", is_per_flight=True)  # the next step's delta
    speed: FloatArray = _define_column(0, "axes", is_per_flight=True)

    row: IntArray = _define_column(0, dtype=int)  # in `BeamHistory`
    step: IntArray = _define_column(0, dtype=int)
    report_count: IntArray = _define_column(0, dtype=int)
    error_log_likelihood: FloatArray = _define_column(0, len(ERROR_GRID_DB))
    error_db: FloatArray = _define_column(1)
    offset_moments: FloatArray = _define_column(0, 2)
    max_report_size: IntArray = _define_column(0, dtype=int)

    budget: FloatArray = _define_column(1, dtype=float)
    token_balance: FloatArray = _define_column(0, dtype=float)
    log_cost_offset: FloatArray = _define_column(0, dtype=float)

    bias_beams: FloatArray = _define_column(0, "axes")
    fast_bias: FloatArray = _define_column(0, "axes")
    slow_bias: FloatArray = _define_column(0, "axes")
    alarm: BoolArray = _define_column(False, dtype=bool)
    steps_to_drift_sweep: FloatArray = _define_column(0)

    def __len__(self) -> int:
        return len(self.row)

    def copy_budget_from(self, other: Self) -> None:
        self.budget, self.token_balance = other.budget, other.token_balance
        self.log_cost_offset = other.log_cost_offset

    @contextmanager
    def edit_rows(self, rows: IntArray) -> Iterator[Self]:
        """Yield the state of `rows`, and write its changes back on exit."""
        if len(rows) == len(self) and (rows == np.arange(len(rows))).all():
            yield self
            return
        yield (subset := self.take_rows(rows))
        for column, changed in zip(vars(self).values(), vars(subset).values(), strict=True):
            column[rows] = changed
