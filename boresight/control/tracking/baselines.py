"""Tracking baselines, which get the same reports as the tracker.

A filtered baseline returns one run per filter coefficient, and is scored by the best of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from boresight.control.tracking.probe_planner import select_fixed_subset
from boresight.models.sweep_database import SweepDatabase
from boresight.radio.lobes import list_beam_indices
from boresight.radio.reports import ReportConditions
from boresight.radio.types import FloatArray, IntArray

FILTER_COEFFICIENTS = (1.0, 0.5, 0.25, 0.1)  # the weight of a new report, as in layer-3 filtering
_NEIGHBOUR_COUNT = 25


class SimulatedReports(NamedTuple):
    """What a probe of each beam would report in each row."""

    level_db: FloatArray  # (rows, beams); NaN if unmeasured
    segment: IntArray
    conditions: ReportConditions

    def read_probes(self, rows: IntArray, drone: IntArray, beams: IntArray) -> FloatArray:
        """Return the probes' levels, with NaN if unreported. drone: indices into `rows`."""
        return self.conditions.keep_strongest(self.level_db[rows[drone], beams], drone)


class BaselineRun(NamedTuple):
    served: IntArray  # (rows,): the beam chosen after each row's report
    probe_counts: IntArray


def replay_neighbours(
    reports: SimulatedReports,
    axes: tuple[int, ...],
    offsets: IntArray,
    settings: list[tuple[int, float]],
) -> list[BaselineRun]:
    """Probe around the serving beam between sweeps, and serve the strongest filtered level.

    offsets: of the probes from the serving beam, (axis_count, probe_count).
    settings: each run's sweep period [steps] and filter coefficient.
    """
    row_count, beam_count = reports.level_db.shape
    starts = np.flatnonzero(np.diff(reports.segment, prepend=-1))
    lengths = np.diff(starts, append=row_count)
    run, flight = np.indices((len(settings), len(starts))).reshape(2, -1)
    periods, coefficients = (np.array(column)[run] for column in zip(*settings, strict=True))
    served, counts = np.zeros((2, len(settings), row_count), int)
    indices, best = list_beam_indices(axes), np.zeros(len(run), int)
    filtered_db = np.full((len(run), beam_count), np.nan, np.float32)
    for step in range(lengths.max()):
        active = np.flatnonzero(step < lengths[flight])
        rows = starts[flight[active]] + step
        is_probed = np.zeros((len(active), beam_count), bool)
        neighbours = indices[best[active]].T[..., None] + offsets[:, None]
        is_inside = ((neighbours >= 0) & (neighbours < np.array(axes)[:, None, None])).all(axis=0)
        beams = np.ravel_multi_index(tuple(neighbours[:, is_inside]), axes)
        is_probed[is_inside.nonzero()[0], beams] = True
        is_probed[step % periods[active] == 0] = True
        drone, beams = is_probed.nonzero()
        level_db = reports.read_probes(rows, drone, beams)
        previous_db = filtered_db[active[drone], beams]
        smooth_db = previous_db + coefficients[active[drone]] * (level_db - previous_db)
        level_db = np.where(np.isnan(smooth_db), level_db, smooth_db)
        # A beam that leaves the probed set restarts its filter when it returns.
        current_db = np.full(is_probed.shape, np.nan, np.float32)
        current_db[drone, beams] = level_db
        filtered_db[active] = current_db
        has_report = ~np.isnan(current_db).all(axis=1)
        best[active[has_report]] = np.nanargmax(current_db[has_report], axis=1)
        served[run[active], rows], counts[run[active], rows] = best[active], is_probed.sum(axis=1)
    return [BaselineRun(*pair) for pair in zip(served, counts, strict=True)]


def build_offsets(distances: list[int], axis_count: int) -> IntArray:
    """Return 0 and ± each distance along each axis, (axis_count, probe_count)."""
    steps = [sign * distance for distance in distances for sign in (-1, 1)]
    along_axes = np.kron(np.eye(axis_count, dtype=int), steps).astype(int)
    return np.hstack([np.zeros((axis_count, 1), int), along_axes])


def replay_fixed_subset(
    reports: SimulatedReports, rows: IntArray, sweeps: SweepDatabase, size: int
) -> Iterator[IntArray]:
    """Yield the beams served in `rows` from the reports of the best fixed subset of `size` beams.

    For each filter coefficient: the strongest beam, and the best of the nearest stored sweeps.
    """
    subset = select_fixed_subset(sweeps, size)
    drone, beams = np.arange(len(rows)).repeat(len(subset)), np.tile(subset, len(rows))

    def to_features(level_db: FloatArray) -> FloatArray:
        """An unreported beam gets the weakest reported level."""
        level_db = level_db.reshape(-1, len(subset))
        level_db = np.maximum(level_db - np.fmax.reduce(level_db, axis=1, keepdims=True), -30)
        weakest_db = np.fmin.reduce(level_db, axis=1, keepdims=True)
        return np.nan_to_num(np.where(np.isnan(level_db), weakest_db, level_db))

    stored_db = sweeps.level_db[:, subset].ravel()
    stored_db = reports.conditions.keep_strongest(
        stored_db, np.arange(len(stored_db)) // len(subset)
    )
    stored = to_features(stored_db)
    tree = KDTree(stored - stored.mean(axis=1, keepdims=True))
    features = pd.DataFrame(to_features(reports.read_probes(rows, drone, beams)))
    for coefficient in FILTER_COEFFICIENTS:
        smooth = features.groupby(reports.segment[rows]).ewm(alpha=coefficient).mean().to_numpy()
        yield subset[smooth.argmax(axis=1)]
        ranks = [*range(1, min(_NEIGHBOUR_COUNT, len(stored)) + 1)]
        nearest = tree.query(smooth - smooth.mean(axis=1, keepdims=True), ranks)[1]
        yield np.concatenate(
            [
                sweeps.level_db[block].sum(axis=1).argmax(axis=1)
                for block in np.array_split(nearest, nearest.size * sweeps.beam_count // 2**22 + 1)
            ]
        )
