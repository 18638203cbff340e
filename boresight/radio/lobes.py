"""The geometry of a codebook as its sweeps show it: the grid of beams, and each main lobe."""

import numpy as np

from boresight.radio.types import FloatArray, IntArray

_FLOOR_QUANTILE = 0.2
_MIN_DEPTH_DB = 0.05
_MIN_VERTICAL_SHARE = 0.04
_MIN_WIDTH_BEAMS = 1.5


def list_beam_indices(axes: tuple[int, ...]) -> IntArray:
    """Return each beam's index along each axis, (beam_count, axis_count)."""
    return np.indices(axes).reshape(len(axes), -1).T


def infer_axes(index_gaps: IntArray, beam_count: int) -> tuple[int, ...]:
    """Return the shape of a row-major grid of beams, or (beam_count,) for a linear codebook.

    index_gaps: index differences between beams that point in adjacent directions. In a grid, the
    row length is a frequent gap, and some smaller gap is rare.
    """
    share = np.bincount(np.abs(index_gaps), minlength=beam_count) / max(len(index_gaps), 1)
    scores = {
        length: share[length] - 2 * share[2:length].min()
        for length in range(3, beam_count // 2 + 1)
        if beam_count % length == 0
    }
    length = max(scores, key=scores.__getitem__, default=0)
    is_grid = length and scores[length] > _MIN_VERTICAL_SHARE
    return (beam_count // length, length) if is_grid else (beam_count,)


def separate_floor(level_db: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each beam's linear gain, 0 at the floor and 1 at the peak, and each depth [dB].

    level_db: relative to the best beam, (sweeps, beams). The floor is the level of noise and
    scattering, and a sweep's depth is its peak's level above the floor.
    """
    depth_db = np.maximum(-np.quantile(level_db, _FLOOR_QUANTILE, axis=1), _MIN_DEPTH_DB)
    floor = 10 ** (-depth_db[:, None] / 10)
    gain = np.maximum(10 ** (level_db / 10) - floor, 0) / (1 - floor)
    return gain.astype(np.float32), depth_db.astype(np.float32)


def measure_lobe_widths(gain: FloatArray, axes: tuple[int, ...]) -> FloatArray:
    """Return the main lobe's typical half-power width along each axis [beams]."""
    best = np.unravel_index(gain.argmax(axis=1), axes)
    grid, widths = gain.reshape(-1, *axes), []
    for axis, size in enumerate(axes):
        cut = np.moveaxis(grid, axis + 1, -1)[np.arange(len(grid)), *best[:axis], *best[axis + 1 :]]
        offset = np.arange(size) - best[axis][:, None]
        above, below = (
            np.where((cut < 0.5) & (sign * offset > 0), sign * offset, edge + 1).min(axis=1)
            for sign, edge in ((1, offset[:, -1:]), (-1, -offset[:, :1]))
        )
        widths.append(np.quantile(above + below - 1, [0.4, 0.6, 0.8]).mean())
    return np.maximum(widths, _MIN_WIDTH_BEAMS)


def extract_main_lobes(gain: FloatArray, axes: tuple[int, ...], widths: FloatArray) -> FloatArray:
    """Return weights over each sweep's main lobe, whose centroid is its direction; (sweeps, beams).

    A wide lobe is sharpened, so that side lobes do not count. A lobe of one beam is located by the
    ratio of amplitudes to its stronger neighbour.
    """
    indices = list_beam_indices(axes).T.astype(np.float32)
    centres = indices[:, gain.argmax(axis=1)]
    for radii in (widths, np.maximum(widths - 0.5, 1)):
        lobe = gain + np.float32(1e-9)
        for index, centre, radius in zip(indices, centres, radii, strict=True):
            lobe *= np.abs(index - centre[:, None]) <= radius
        lobe **= np.float32(np.clip(0.6 * (widths.min() - 1), 0.5, 3))
        lobe /= lobe.sum(axis=1, keepdims=True)
        centres = indices @ lobe.T
    return np.asarray(lobe)
