"""A ground map of a model's top-k miss rate, which shows where to record more flights."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel

from boresight.data.recording import Recording
from boresight.models.card import BeamCard
from boresight.models.evaluation.metrics import EvaluationResult
from boresight.radio.types import BoolArray, FloatArray, IntArray

_CELLS_PER_SIDE = 14
_MIN_PREDICTIONS = 10
_MAX_HOTSPOTS = 3
_MAX_PLOT_POINTS = 4000


class Hotspot(BaseModel):
    east: float
    north: float
    height_m: float
    lat_lon_deg: tuple[float, float] | None
    miss_share: float
    predictions: int
    training_rows: int

    @property
    def location(self) -> str:
        ground = (
            "{:.5f}, {:.5f}".format(*self.lat_lon_deg)
            if self.lat_lon_deg
            else f"{self.east:.3g}, {self.north:.3g}"
        )
        return f"{ground} at about {self.height_m:.0f} m" if self.height_m else ground


@dataclass(frozen=True)
class FailureMap:
    edges: tuple[FloatArray, FloatArray]
    miss_rate: FloatArray  # (east cells, north cells); NaN under _MIN_PREDICTIONS
    training_points: FloatArray  # (n, 2)
    hotspots: list[Hotspot]
    unit: str
    has_station: bool

    @classmethod
    def from_evaluation(
        cls, card: BeamCard, data: Recording, result: EvaluationResult, top_k: int
    ) -> Self | None:
        """Bin the top-k misses by position. data: all rows, for plotting training flights."""
        scored, metrics = result.forecast.recording, result.metrics
        if scored.position_m is None or data.position_m is None:
            return None
        folds = (
            [*card.split.folds, card.split.taught] if card.fingerprint == data.fingerprint else []
        )
        training_flights = [flight for fold in folds for flight in fold]
        if scored.origin:
            data = data.change_origin(scored.origin)
        data = data.select(np.isin(data.flight, training_flights))
        training_m = None
        if len(data):
            training_m = card.site.reject_implausible_fixes(data)[0].valid_position_m
        return cls.from_misses(scored, metrics.row, metrics.rank >= top_k, training_m)

    @classmethod
    def from_misses(
        cls, scored: Recording, rows: IntArray, is_missed: BoolArray, training_m: FloatArray | None
    ) -> Self | None:
        """Bin the predictions of `rows` by position; None if too few have a fix."""
        if (position_m := scored.valid_position_m) is None:
            return None
        has_fix = np.isfinite(position_m[rows]).all(axis=1)
        if has_fix.sum() < _MIN_PREDICTIONS:
            return None
        points, missed = position_m[rows[has_fix]], is_missed[has_fix]
        train_xy: FloatArray = np.empty((0, 2))
        if training_m is not None:
            train_xy = training_m[np.isfinite(training_m).all(axis=1), :2]

        cell_size = float(np.ptp(points[:, :2], axis=0).max()) / _CELLS_PER_SIDE or 1.0
        east, north = (
            np.arange(a.min(), a.max() + 1.5 * cell_size, cell_size) for a in points[:, :2].T
        )

        def bin_points(xy: FloatArray, weights: FloatArray | None = None) -> FloatArray:
            return np.asarray(np.histogram2d(xy[:, 0], xy[:, 1], (east, north), weights=weights)[0])

        total, misses = bin_points(points), bin_points(points, missed * 1.0)
        train_counts = bin_points(train_xy)
        rate = np.where(total >= _MIN_PREDICTIONS, misses / np.maximum(total, 1), np.nan)
        heights_m = bin_points(points, points[:, 2]) / np.maximum(total, 1)
        # Proportional to the miss rate's z-score, so that a sparse cell does not lead by noise.
        excess = np.nan_to_num((rate - missed.mean()) * np.sqrt(total), nan=-1)
        hotspots = []
        for flat_index in np.argsort(-excess, axis=None)[:_MAX_HOTSPOTS]:
            if excess[cell := np.unravel_index(flat_index, excess.shape)] <= 0:
                break
            centre = np.array([east[cell[0]], north[cell[1]]]) + cell_size / 2
            lat, lon = scored.origin.to_geodetic(centre) if scored.origin else (None, None)
            hotspots.append(
                Hotspot(
                    east=centre[0],
                    north=centre[1],
                    height_m=float(heights_m[cell]),
                    lat_lon_deg=None if lat is None or lon is None else (float(lat), float(lon)),
                    miss_share=float(rate[cell]),
                    predictions=int(total[cell]),
                    training_rows=int(train_counts[cell]),
                )
            )
        sampled = train_xy[:: len(train_xy) // _MAX_PLOT_POINTS + 1]
        unit = "m" if scored.origin else ""
        return cls((east, north), rate, sampled, hotspots, unit, bool(scored.stations_m))
