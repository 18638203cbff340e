"""Each beam's gain as a function of the beam coordinate, fitted to a site's sweeps.

A beam's pattern is a kernel that all beams share, plus its own deviation where sweeps show one.
It is tabulated around the beam's centre, so memory is linear in the number of beams.
"""

import numpy as np
from scipy.ndimage import gaussian_filter, gaussian_filter1d

from boresight.models.sweep_database import SweepDatabase
from boresight.radio.lobes import list_beam_indices, measure_lobe_widths, separate_floor
from boresight.radio.types import FloatArray, IntArray

_RADIUS_WIDTHS = {1: 8.0, 2: 2.0}  # of a beam's table, by axis count
_CELLS_PER_WIDTH = (8, 32)  # as many as _TABLE_SIZE allows
_TABLE_SIZE = 2_500_000
_KERNEL_BANDWIDTH = 0.04  # in lobe widths, as are those below
_DEVIATION_FITS = ((0.4, 4.0), (0.06, 2.0))  # bandwidth, and the prior's weight in sweeps
_CLEAR_DEPTH_DB = 3.0  # a shallower sweep is mostly noise, and gets less weight
_MIN_MISFIT_DB = 0.1
_ESTIMATED_MISFIT_DB = 0.3
_SHAPE_BIN_COUNT = 10
_TYPICAL_MISFIT_GROWTH = np.linspace(0.1, 0, _SHAPE_BIN_COUNT, dtype=np.float32)
NEPERS_PER_DB = np.float32(np.log(10) / 10)


def compute_shape(gain: FloatArray, depth_db: FloatArray) -> FloatArray:
    """Return the level above the floor as a share of `depth_db`. `gain` is overwritten."""
    exponent = NEPERS_PER_DB * depth_db
    gain *= np.expm1(exponent)
    gain += 1
    np.log(gain, out=gain)
    gain /= exponent
    return gain


class BeamPatterns:
    """Coordinates have the codebook's axes as their first dimension."""

    def __init__(self, sweeps: SweepDatabase) -> None:
        self.axes, self.beam_count = sweeps.axes, sweeps.beam_count
        gain, depth_db = separate_floor(sweeps.level_db)
        is_clear = depth_db >= min(_CLEAR_DEPTH_DB, float(np.median(depth_db)))
        self.widths = measure_lobe_widths(gain[is_clear], self.axes).astype(np.float32)
        self.depth_mean_db, self.depth_std_db = float(depth_db.mean()), float(depth_db.std()) + 1

        indices = list_beam_indices(self.axes).T
        best = indices[:, gain.argmax(axis=1)]
        axis_centres = [
            _estimate_centres(index[is_clear], coordinate[is_clear], size, width)
            for index, coordinate, size, width in zip(
                best, sweeps.coordinate, self.axes, self.widths, strict=True
            )
        ]
        self._edges = [(centres[1:] + centres[:-1]) / 2 for centres in axis_centres]
        self.centres = np.array([*map(np.take, axis_centres, indices, strict=True)], np.float32)
        self.lower = self.centres.min(axis=1) - self.widths / 2
        self.upper = self.centres.max(axis=1) + self.widths / 2

        radius_widths = _RADIUS_WIDTHS[len(self.axes)]
        side_cells = (_TABLE_SIZE / self.beam_count) ** (1 / len(self.axes))
        cells_per_width = int(np.clip(side_cells / (2 * radius_widths), *_CELLS_PER_WIDTH))
        self._cells_per_beam = cells_per_width / self.widths
        radius = np.minimum(radius_widths * self.widths, self.upper - self.lower)
        radius_cells = np.ceil(radius * self._cells_per_beam).astype(int)
        self._shape = tuple((2 * radius_cells + 1).tolist())
        self._origins = (
            self.centres * self._cells_per_beam[:, None] - radius_cells[:, None] - 0.5
        ).astype(np.float32)

        beams = np.arange(self.beam_count)
        cells = self._find_cells(sweeps.coordinate[..., None].astype(np.float32), beams)
        weight = np.minimum(depth_db / _CLEAR_DEPTH_DB, 1)[:, None].repeat(self.beam_count, 1) ** 2
        self._table = self._fit_table(cells, gain, weight, cells_per_width)
        self.peak_misfit_db, self._misfit_growth = _ESTIMATED_MISFIT_DB, _TYPICAL_MISFIT_GROWTH
        if not sweeps.is_estimated:
            shape = compute_shape(self._table.take(cells), depth_db[:, None])
            self.peak_misfit_db, self._misfit_growth = _fit_misfit(
                shape, depth_db[:, None], sweeps.level_db
            )

    def get_gains(self, coordinate: FloatArray, beams: IntArray) -> FloatArray:
        """Return linear gains, 0 at the floor and 1 at the peak. The arguments broadcast."""
        return self._table.take(self._find_cells(coordinate, beams))

    def compute_misfit_variance(self, shape: FloatArray, depth_db: FloatArray) -> FloatArray:
        """Return the variance [dB²] of a level about its pattern, without measurement error."""
        growth = self._misfit_growth.take(_find_shape_bins(shape))
        return np.square(self.peak_misfit_db + growth * depth_db)

    def find_nearest_indices(self, coordinate: FloatArray) -> IntArray:
        """Return the nearest beam's index along each axis."""
        return np.array([*map(np.searchsorted, self._edges, coordinate, strict=True)])

    def to_beams(self, indices: IntArray) -> IntArray:
        """Return the beams at these per-axis indices, clipped to the codebook."""
        return np.asarray(np.ravel_multi_index(tuple(indices), self.axes, mode="clip"))

    def _find_cells(self, coordinate: FloatArray, beams: IntArray) -> IntArray:
        cells = beams.astype(np.int32)
        for axis, size in enumerate(self._shape):
            offset = coordinate[axis] * self._cells_per_beam[axis] - self._origins[axis][beams]
            cells = cells * np.int32(size) + offset.clip(0, size - 1, out=offset).astype(np.int32)
        return cells

    def _fit_table(
        self, cells: IntArray, gain: FloatArray, weight: FloatArray, cells_per_width: int
    ) -> FloatArray:
        size = int(np.prod(self._shape))

        def smooth_sums(
            values: FloatArray, index: IntArray, count: int, width: float
        ) -> FloatArray:
            """Return sums of `values` under a Gaussian of height 1, (count, *self._shape)."""
            sums = np.bincount(index.ravel(), values.ravel(), count * size).astype(np.float32)
            sigma = max(width * cells_per_width, 0.5)
            axes = tuple(range(1, 1 + len(self._shape)))
            smooth = gaussian_filter(
                sums.reshape(count, *self._shape), sigma, mode="constant", truncate=3, axes=axes
            )
            smooth *= np.float32((2.5 * sigma) ** len(self._shape))
            return np.asarray(smooth)

        # The outermost cells collect every direction beyond the table, and only set the far level.
        is_inside = np.pad(np.ones(np.subtract(self._shape, 2), bool), 1)
        kernel_cells = cells % size
        is_far = ~is_inside.take(kernel_cells)
        far_gain = gain[is_far].mean() if is_far.any() else 0.0
        weight = np.where(is_far, 0, weight)
        kernel = np.full((1, *self._shape), far_gain, np.float32)
        for bandwidth in (5 * _KERNEL_BANDWIDTH, _KERNEL_BANDWIDTH, _KERNEL_BANDWIDTH):
            residual = weight * (gain - kernel.take(kernel_cells))
            total, count = (smooth_sums(v, kernel_cells, 1, bandwidth) for v in (residual, weight))
            kernel += total / (count + 1)
        table = kernel.repeat(self.beam_count, axis=0)
        for bandwidth, prior_weight in _DEVIATION_FITS:
            residual = weight * (gain - table.take(cells))
            total = smooth_sums(residual, cells, self.beam_count, bandwidth)
            total /= smooth_sums(weight, cells, self.beam_count, bandwidth) + prior_weight
            table += total
        table[:, ~is_inside] = far_gain
        return np.asarray(table.clip(0, None, out=table).ravel())


def _estimate_centres(
    best: IntArray, coordinate: FloatArray, size: int, width: float
) -> FloatArray:
    """Return the ascending coordinates at which one axis's beams point."""
    # The outermost beams are also the best beyond the codebook's span.
    offset = coordinate - best
    is_used = (best > 0) & (best < size - 1) & (np.abs(offset - np.median(offset)) < width)
    total, count = (
        gaussian_filter1d(np.bincount(best, values, size), width / 2, mode="constant")
        for values in (offset * is_used, is_used.astype(float))
    )
    return np.sort(np.arange(size) + total / (count + 0.05))


def _fit_misfit(
    shape: FloatArray, depth_db: FloatArray, level_db: FloatArray
) -> tuple[float, FloatArray]:
    """Return the patterns' error at the peak [dB], and by shape what it adds per dB of depth."""
    drop_db = depth_db * (1 - shape)
    is_top = drop_db < np.maximum(0.5, drop_db.min(axis=1, keepdims=True) + 1e-3)
    error_db = level_db + drop_db
    error_db -= (error_db * is_top).sum(axis=1, keepdims=True) / is_top.sum(axis=1, keepdims=True)
    at_peak_db = max(float(np.quantile(np.abs(error_db[is_top]), 0.7)), _MIN_MISFIT_DB)
    excess, bins = (np.abs(error_db) - at_peak_db) / depth_db, _find_shape_bins(shape)
    growth = [
        np.quantile(values, 0.7) if len(values := excess[bins == index]) else default
        for index, default in enumerate(_TYPICAL_MISFIT_GROWTH)
    ]
    return at_peak_db, np.maximum(growth, 0, dtype=np.float32)


def _find_shape_bins(shape: FloatArray) -> IntArray:
    return np.minimum((shape * _SHAPE_BIN_COUNT).astype(np.int32), _SHAPE_BIN_COUNT - 1)
