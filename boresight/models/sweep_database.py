"""Sweeps by direction, a map from position to direction, and their error statistics.

A direction is a beam coordinate: one fractional index per axis of the codebook, so that 20.5 lies
between beams 20 and 21. `SweepDatabase` uses only NumPy once it is fitted, for low latency.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from boresight.data.recording import Recording
from boresight.data.windows import Windows
from boresight.models.encoding import extrapolate_backwards
from boresight.models.layers.pose import Pose, normalize_beam_index
from boresight.models.predictor import Tensors
from boresight.radio.lobes import (
    extract_main_lobes,
    infer_axes,
    list_beam_indices,
    measure_lobe_widths,
    separate_floor,
)
from boresight.radio.metrics import SWEEP_DEPTH_DB, to_db
from boresight.radio.types import BoolArray, FloatArray, IntArray

FIX_HISTORY = 6
LONG_TERM_STEPS = 300
_MIN_SWEEP_COUNT = 20
_MAX_SWEEP_COUNT = 2000
_MAX_STORED_LEVELS = 2**20
_MAX_FITTED_LEVELS = 2**22
_MAX_PARTIAL_ROWS = 5000
_DYNAMIC_RANGE_DB = 30.0
_BIAS_STEPS = 41
_SMOOTHING_STEPS = 9
_PRIOR_REPORTS = 6.0
_LONG_LAG_STEPS = 5
_MAX_LOBE_BINS = 64
_MIN_FULL_SHARE = 0.8  # of the beams, for a row to count as a full sweep
_DEFAULT_LEAD = (0.1, 0.1, 0.1, 0.2, 0.5)


class GpsErrors(NamedTuple):
    """Error statistics of the beam coordinate from GPS [beams], each (axis_count,)."""

    change_at_rest: FloatArray  # in one step
    change_per_beam_moved: FloatArray
    typical_bias: FloatArray
    p99_bias: FloatArray  # 99th percentile of the bias over some seconds
    long_term_bias: FloatArray  # the largest mean over LONG_TERM_STEPS, across flights


class Dynamics(NamedTuple):
    """Typical changes in one step."""

    speed: float = 1.0  # of the beam coordinate [beams]
    acceleration: float = 0.3
    persistence: float = 0.4  # the share of the variance of a change in GPS bias that lasts
    floor_change_db: float = 0.2
    depth_change_db: float = 0.6


@dataclass(frozen=True, eq=False)
class GpsMap:
    """Maps recent fixes to beam coordinates."""

    poses: tuple[Pose, ...]  # one per axis
    lag: FloatArray  # (FIX_HISTORY - 1,): weights on recent deltas that give the current direction
    lead: FloatArray  # the same for the change until the next step
    errors: GpsErrors

    def project_fixes(self, position_m: FloatArray, axes: tuple[int, ...]) -> FloatArray:
        """Return the beam coordinates of position_m, (axis_count, ...), without the lag."""
        return _project_fixes(self.poses, position_m, axes)


@dataclass(frozen=True, eq=False)
class SweepDatabase:
    level_db: FloatArray  # (sweeps, beams), relative to each sweep's best beam
    coordinate: FloatArray  # (axis_count, sweeps)
    axes: tuple[int, ...]
    gps: GpsMap | None
    dynamics: Dynamics
    is_estimated: bool  # whether `level_db` was completed from partial reports or labels

    @classmethod
    def fit(cls, recording: Recording) -> Self | None:
        if (samples := _Samples.from_recording(recording)) is None:
            return None
        level_db, is_estimated = samples.complete_levels()
        gain, depth_db = separate_floor(level_db)
        lobe = extract_main_lobes(gain, samples.axes, measure_lobe_widths(gain, samples.axes))
        coordinate, gps, persistence = samples.fit_coordinates(lobe)
        dynamics = samples.estimate_dynamics(coordinate, depth_db, is_estimated)
        count = min(_MAX_SWEEP_COUNT, _MAX_STORED_LEVELS // level_db.shape[1])
        rows = _subsample_by_density(level_db.argmax(axis=1), count)
        dynamics = dynamics._replace(persistence=persistence)
        return cls(level_db[rows], coordinate[:, rows], samples.axes, gps, dynamics, is_estimated)

    def refit_pose(self, recording: Recording) -> Self:
        """Return a copy whose array pose is fitted to the sweeps of `recording`."""
        samples = _Samples.from_recording(recording, self.axes)
        if self.gps is None or samples is None or not samples.has_gps:
            return self
        samples = samples.select(samples.has_fix)
        stored, new = np.exp(self.level_db), np.exp(samples.complete_levels()[0])
        nearest = (new @ stored.T / np.linalg.norm(stored, axis=1)).argmax(axis=1)
        lagged = np.diff(self.gps.project_fixes(samples.tracks, self.axes)) @ self.gps.lag
        poses = tuple(
            pose.refit(samples.tracks[:, -1], normalize_beam_index(target, size))
            for pose, target, size in zip(
                self.gps.poses, self.coordinate[:, nearest] - lagged, self.axes, strict=True
            )
        )
        return replace(self, gps=replace(self.gps, poses=poses))

    @property
    def beam_count(self) -> int:
        return int(self.level_db.shape[1])

    def to_tensors(self) -> Tensors:
        """Return the stored arrays. Those of a linear codebook have no dimension for the axis."""
        tensors = {
            "level_db": self.level_db,
            "place": self.coordinate.T.squeeze(),
            "axes": np.array(self.axes),
            "dynamics": np.array(self.dynamics),
            "is_estimated": np.array([self.is_estimated]),
        }
        if gps := self.gps:
            tensors["pose"] = np.array([np.hstack(pose) for pose in gps.poses]).squeeze()
            tensors |= {"lag": gps.lag, "lead": gps.lead, "errors": np.array(gps.errors).squeeze()}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        """Version 0.1.0 stored no axes, dynamics, is_estimated or lead."""
        level_db, gps = tensors["level_db"], None
        axes = tuple(tensors["axes"].tolist()) if "axes" in tensors else (level_db.shape[1],)
        if "pose" in tensors:
            rows = tensors["pose"].reshape(len(axes), -1)
            gps = GpsMap(
                tuple(Pose(row[:3], float(row[3]), row[4:]) for row in rows),
                tensors["lag"],
                tensors.get("lead", np.array(_DEFAULT_LEAD)),
                GpsErrors(*tensors["errors"].reshape(-1, len(axes))),
            )
        return cls(
            level_db,
            tensors["place"].reshape(len(level_db), -1).T,
            axes,
            gps,
            Dynamics(*map(float, tensors.get("dynamics", ()))),
            bool(tensors.get("is_estimated", False)),
        )


class _Samples(NamedTuple):
    """The labelled rows of a recording."""

    axes: tuple[int, ...]
    reported_db: FloatArray  # (rows, beams); NaN if unreported
    best: IntArray
    tracks: FloatArray  # (rows, FIX_HISTORY, 3); NaN without a fix
    segment: IntArray

    @classmethod
    def from_recording(
        cls, recording: Recording, axes: tuple[int, ...] | None = None
    ) -> Self | None:
        if (usable := recording.has_reading("sweeps")).sum() < _MIN_SWEEP_COUNT:
            return None
        assert recording.beam is not None and recording.codebook is not None
        beam_count = recording.codebook.size
        max_count = _MAX_FITTED_LEVELS // beam_count
        if recording.power_beams is not None:  # completing a row is slow
            max_count = min(max_count, _MAX_PARTIAL_ROWS)
        rows = _select_blocks(np.flatnonzero(usable), max_count)
        tracks = np.full((len(rows), FIX_HISTORY, 3), np.nan)
        if recording.position_m is not None:
            windows = Windows.from_recording(recording, FIX_HISTORY, 0).select(rows)
            tracks = extrapolate_backwards(
                recording.position_m[windows.observed_rows], windows.observed_count
            )
            tracks = np.where(np.isnan(tracks), recording.position_m[rows, None], tracks)
        best, power = recording.beam[rows, 0], recording.select(rows).get_reported_powers()
        reported_db = np.full((len(rows), beam_count), np.nan, np.float32)
        reported_db = reported_db if power is None else to_db(power).astype(np.float32)
        is_break = (np.diff(recording.segment[rows], prepend=0) > 0) | (
            np.diff(rows, prepend=0) > FIX_HISTORY
        )
        if axes is None and len(axes := recording.codebook.axes) == 1:
            axes = infer_axes(_list_adjacent_gaps(reported_db, best), beam_count)
        return cls(axes, reported_db, best, tracks, is_break.cumsum())

    def select(self, rows: BoolArray) -> Self:
        return type(self)(
            self.axes,
            self.reported_db[rows],
            self.best[rows],
            self.tracks[rows],
            self.segment[rows],
        )

    @property
    def has_fix(self) -> BoolArray:
        return np.asarray(np.isfinite(self.tracks).all(axis=(1, 2)))

    @property
    def has_gps(self) -> bool:
        return bool(self.has_fix.sum() >= _MIN_SWEEP_COUNT)

    def complete_levels(self) -> tuple[FloatArray, bool]:
        """Return every beam's level relative to the best [dB], and whether most are estimates."""
        is_reported = np.isfinite(self.reported_db)
        counts, indices = is_reported.sum(axis=1), list_beam_indices(self.axes).astype(np.float32)
        is_full = counts >= _MIN_FULL_SHARE * is_reported.shape[1]
        level_db = self.reported_db - np.fmax.reduce(self.reported_db, axis=1, keepdims=True)
        distance = sum(np.square(index - index[self.best, None]) for index in indices.T)
        estimate_db = np.maximum(-0.3 * distance, -SWEEP_DEPTH_DB)  # a typical lobe, for labels
        if (is_partial := ~is_full & (counts > 1)).sum() >= _MIN_SWEEP_COUNT:
            from boresight.models.partial_reports import complete_reports  # imports torch

            partial = self.select(is_partial)
            estimate_db[is_partial] = complete_reports(
                partial.reported_db, *partial.estimate_smooth_track(), partial.segment, self.axes
            )
        level_db = np.where(is_reported & is_full[:, None], level_db, estimate_db)
        return np.maximum(level_db, -_DYNAMIC_RANGE_DB, dtype="f4"), bool(is_full.mean() < 0.5)

    def estimate_smooth_track(self) -> tuple[FloatArray, FloatArray]:
        """Return coordinates in which the reports' errors average out, and the reports' spread.

        This is a mean shift in time and direction, so that a beam reported by chance is ignored.
        """
        indices, has_fix = list_beam_indices(self.axes).T, self.has_fix & self.has_gps
        rows, beams = np.nonzero(np.isfinite(self.reported_db))
        track = self.smooth_rows(indices[:, self.best], _LONG_LAG_STEPS)
        located, base = self.select(has_fix), track.copy()
        poses = located.fit_poses(track[:, has_fix]) if has_fix.any() else ()
        if poses:
            base[:, has_fix] = expected = located.fit_lag(poses, track[:, has_fix])[1]
            track[:, has_fix] = expected + located.smooth_rows(
                indices[:, located.best] - expected, _BIAS_STEPS // 2
            )
        for _ in range(3):
            offset = indices[:, beams] - track[:, rows]
            spread = np.maximum(np.median(np.abs(offset), axis=1, keepdims=True), 0.5)
            weight = np.exp(-np.square(offset / (2 * spread)).sum(axis=0) / 2)
            total = np.bincount(rows, weight, len(self.best)) + 1e-9
            centre = track + np.array([np.bincount(rows, weight * row) for row in offset]) / total
            if poses:
                base[:, has_fix] = located.fit_lag(poses, centre[:, has_fix])[1]
            groups = pd.DataFrame(np.vstack([total * (centre - base), total]).T).groupby(
                self.segment
            )
            sums = groups.rolling(_SMOOTHING_STEPS, 1, center=True).sum().to_numpy().T
            slow_bias = self.smooth_rows(track - base, _BIAS_STEPS)
            track = base + (sums[:-1] + _PRIOR_REPORTS * slow_bias) / (sums[-1] + _PRIOR_REPORTS)
        return track, spread[:, 0]

    def fit_poses(self, coordinate: FloatArray) -> tuple[Pose, ...]:
        return tuple(
            Pose.fit(self.tracks[:, -1], normalize_beam_index(values, size))
            for values, size in zip(coordinate, self.axes, strict=True)
        )

    def fit_lag(
        self, poses: tuple[Pose, ...], coordinate: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the lag weights, the coordinates that GPS then gives, and its recent deltas."""
        from_gps = _project_fixes(poses, self.tracks, self.axes)
        deltas = np.diff(from_gps)
        lag = _fit_robust_ridge(
            deltas.reshape(-1, FIX_HISTORY - 1), (coordinate - from_gps[..., -1]).ravel(), 1.0
        )
        return lag, from_gps[..., -1] + deltas @ lag, deltas

    def fit_coordinates(self, lobe: FloatArray) -> tuple[FloatArray, GpsMap | None, float]:
        """Return each row's coordinate, the map from GPS, and `Dynamics.persistence`."""
        centre = (lobe @ list_beam_indices(self.axes).astype(np.float32)).T.astype(float)
        if not self.has_gps:
            return centre, None, Dynamics().persistence
        has_fix, coordinate = self.has_fix, centre
        located, bins = self.select(has_fix), _bin_lobes(lobe, self.axes)
        poses = located.fit_poses(centre[:, has_fix])
        # A lobe's centre moves in uneven steps, as the beams do. Regressing on GPS, less each
        # flight's slow bias, linearises it.
        for _ in range(3):
            expected = located.fit_lag(poses, coordinate[:, has_fix])[1]
            bias = coordinate[:, has_fix] - expected
            slow_bias = located.smooth_rows(bias, _BIAS_STEPS) - np.median(bias, 1, keepdims=True)
            shifts = expected + slow_bias - centre[:, has_fix]
            coordinate = centre + [
                weights @ _fit_robust_ridge(weights[has_fix], shift, ridge=0.1)
                for weights, shift in zip(bins, shifts, strict=True)
            ]
        lag, expected, deltas = located.fit_lag(poses, coordinate[:, has_fix])
        bias = coordinate[:, has_fix] - expected
        rows = located.find_pairs(1)
        next_offset = coordinate[:, has_fix][:, rows + 1] - expected[:, rows]
        next_offset -= located.smooth_rows(bias, _SMOOTHING_STEPS)[:, rows]
        lead = np.array(_DEFAULT_LEAD)
        design = deltas[:, rows].reshape(-1, FIX_HISTORY - 1)
        lead += _fit_robust_ridge(design, next_offset.ravel() - design @ lead, ridge=10.0)
        errors = np.array([*map(located.estimate_gps_errors, bias, expected, strict=True)])
        gps = GpsMap(poses, lag, lead, GpsErrors(*errors.T))
        return coordinate, gps, located.estimate_persistence(bias)

    def smooth_rows(self, values: FloatArray | IntArray, step_count: int) -> FloatArray:
        """Return the centred rolling median within each segment. values: (series, rows)."""
        rolling = pd.DataFrame(values.T).groupby(self.segment).rolling(step_count, 1, center=True)
        return np.array(rolling.median().to_numpy().T)

    def find_pairs(self, lag_steps: int) -> IntArray:
        """Return the rows that are followed by `lag_steps` more in their segment."""
        return np.flatnonzero(self.segment[lag_steps:] == self.segment[:-lag_steps])

    def measure_change(self, values: FloatArray, lag_steps: int, default: float) -> float:
        """Return the typical absolute change over `lag_steps`. values: (..., rows)."""
        rows = self.find_pairs(lag_steps)
        change = np.abs(values[..., rows + lag_steps] - values[..., rows])
        change = change[np.isfinite(change)]
        return float(np.quantile(change, 0.7)) if len(change) >= _MIN_SWEEP_COUNT else default

    def estimate_gps_errors(self, bias: FloatArray, expected: FloatArray) -> list[float]:
        """Return the fields of `GpsErrors` for one axis."""
        rows = self.find_pairs(1)
        change, moved = np.abs(np.diff(bias))[rows], np.abs(np.diff(expected))[rows]
        at_rest, growth = 0.3, 0.3  # typical of measured sites; for independent rows
        if len(moved) >= _MIN_SWEEP_COUNT:
            design = np.stack([np.ones_like(moved), moved], 1)
            at_rest, growth = _fit_robust_ridge(design, change, 1e-3)
        return [
            max(at_rest, 0.1),
            max(growth, 0.03),
            max(float(np.quantile(np.abs(bias), 0.75)), 0.25),
            float(np.quantile(np.abs(self.smooth_rows(bias[None], _BIAS_STEPS)), 0.99)),
            float(np.abs(lfilter([1 / LONG_TERM_STEPS], [1, 1 / LONG_TERM_STEPS - 1], bias)).max()),
        ]

    def estimate_persistence(self, bias: FloatArray) -> float:
        """The variance of a random walk grows with the lag, and that of white jitter does not."""
        short, long = (self.measure_change(bias, lag, np.nan) for lag in (1, _LONG_LAG_STEPS))
        share = ((long / (short + 1e-6)) ** 2 - 1) / (_LONG_LAG_STEPS - 1)
        return Dynamics().persistence if np.isnan(share) else float(np.clip(share, 0.05, 1))

    def estimate_dynamics(
        self, coordinate: FloatArray, depth_db: FloatArray, is_estimated: bool
    ) -> Dynamics:
        default, lag = Dynamics(), _LONG_LAG_STEPS
        velocity = np.full_like(coordinate, np.nan)
        rows = self.find_pairs(lag)
        velocity[:, rows] = (coordinate[:, rows + lag] - coordinate[:, rows]) / lag
        dynamics = Dynamics(
            max(self.measure_change(coordinate, lag, lag * default.speed) / lag, 0.05),
            max(self.measure_change(velocity, lag, default.acceleration) / lag**0.5, 0.01),
        )
        if is_estimated:
            return dynamics
        floor_db = np.fmax.reduce(self.reported_db, axis=1) - depth_db
        return dynamics._replace(
            floor_change_db=max(self.measure_change(floor_db, 1, default.floor_change_db), 0.05),
            depth_change_db=max(self.measure_change(depth_db, 1, default.depth_change_db), 0.1),
        )


def _project_fixes(
    poses: tuple[Pose, ...], position_m: FloatArray, axes: tuple[int, ...]
) -> FloatArray:
    return np.array(
        [
            (pose.project_points(position_m) + 1) * ((size - 1) / 2)
            for pose, size in zip(poses, axes, strict=True)
        ]
    )


def _list_adjacent_gaps(reported_db: FloatArray, best: IntArray) -> IntArray:
    """Return the gaps from each best beam to the next two, or else to the next row's best."""
    rows = np.isfinite(reported_db).sum(axis=1) > 2
    if rows.sum() < _MIN_SWEEP_COUNT:
        return np.asarray((gaps := np.diff(best))[gaps != 0])
    strongest = np.argpartition(-reported_db[rows], [0, 1, 2], axis=1)[:, :3]
    return np.asarray((strongest[:, 1:] - strongest[:, :1]).ravel())


def _bin_lobes(lobe: FloatArray, axes: tuple[int, ...]) -> list[FloatArray]:
    """Return each axis's marginal of `lobe`, (rows, at most _MAX_LOBE_BINS)."""
    return [
        (lobe @ np.eye(bins, dtype="f4")[index * bins // size]).astype(float)
        for index, size in zip(list_beam_indices(axes).T, axes, strict=True)
        for bins in [min(size, _MAX_LOBE_BINS)]
    ]


def _select_blocks(rows: IntArray, max_count: int) -> IntArray:
    """Return about `max_count` of `rows` or fewer, in evenly spaced blocks of adjacent rows."""
    block = np.arange(len(rows)) // _BIAS_STEPS
    return rows[block * max_count % len(rows) < max_count]


def _subsample_by_density(best: IntArray, max_count: int) -> IntArray:
    """Return at most `max_count` row indices, thinning the most frequent best beams the most."""
    order = np.argsort(best, kind="stable")
    cumulative = np.cumsum(np.bincount(best)[best[order]] ** -0.7)
    indices = np.searchsorted(cumulative, np.linspace(0, cumulative[-1], max_count))
    return np.asarray(order[np.unique(indices.clip(max=len(order) - 1))])


def _fit_robust_ridge(design: FloatArray, target: FloatArray, ridge: float) -> FloatArray:
    """Return ridge regression weights under a Huber loss with a threshold of half a beam."""
    weight = np.ones(len(target))
    for _ in range(5):
        weighted = design.T * weight
        normal = weighted @ design + ridge * np.eye(len(weighted))
        solution = np.linalg.solve(normal, weighted @ target)
        weight = 1 / np.maximum(2 * np.abs(design @ solution - target), 1)
    return np.asarray(solution)
