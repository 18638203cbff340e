"""Each beam's compass bearing and width, estimated from a site's data."""

import numpy as np
from numpy.polynomial import polynomial

from boresight.data.recording import Recording
from boresight.radio.types import FloatArray

# By beam number: the centre's compass bearing from its station, and the half-power width [deg].
BeamShapes = dict[int, tuple[float, float | None]]
_MIN_ROW_COUNT = 30
_DEGREE = 3  # enough for beams spaced evenly in angle or in its sine
_MAX_RESIDUAL_DEG = 5.0
_NEIGHBOUR_RADIUS = 2
_INITIAL_FIT_ROW_COUNT = 500


def estimate_beam_shapes(recording: Recording) -> list[BeamShapes]:
    """Return each station's shapes; empty without its position, or if the bearing fit fails."""
    station_count = 0 if recording.beam is None else recording.beam.shape[1]
    return [
        _estimate_station_beam_shapes(recording.select_station(station))
        for station in range(station_count)
    ]


def _estimate_station_beam_shapes(recording: Recording) -> BeamShapes:
    from scipy.optimize import least_squares  # slow to import
    from scipy.stats import theilslopes

    codebook, position_m = recording.codebook, recording.position_m
    if recording.beam is None or position_m is None or not recording.stations_m or not codebook:
        return {}
    beam = recording.beam[:, 0]
    # The outermost beams also win wherever the user is beyond the codebook's span.
    rows = recording.has_reading("gps") & (beam > 0) & (beam < codebook.size - 1)
    if recording.blocked is not None:
        rows &= recording.blocked[:, 0] != 1
    beam, offset_m = beam[rows], position_m[rows] - recording.stations_m[0]
    if len(codebook.axes) > 1 or len(beam) < _MIN_ROW_COUNT or len(np.unique(beam)) <= _DEGREE:
        return {}
    direction = np.exp(1j * np.arctan2(offset_m[:, 0], offset_m[:, 1]))
    azimuth_deg = np.angle(direction / direction.mean(), deg=True)
    # A narrow range of beams does not constrain the curvature, so its fit is linear.
    is_wide = np.ptp(np.quantile(beam, [0.1, 0.9])) > codebook.size / 3
    terms = polynomial.polyvander(beam / codebook.size, _DEGREE if is_wide else 1)
    sample = slice(None, None, len(beam) // _INITIAL_FIT_ROW_COUNT + 1)
    initial = np.zeros(terms.shape[1])
    initial[1] = theilslopes(azimuth_deg[sample], terms[sample, 1]).slope
    initial[0] = np.median(azimuth_deg - terms @ initial)

    def compute_residual_deg(weights: FloatArray) -> FloatArray:
        return np.asarray(terms @ weights - azimuth_deg)

    fit = least_squares(compute_residual_deg, initial, loss="cauchy")
    if not np.median(np.abs(fit.fun)) <= _MAX_RESIDUAL_DEG:
        return {}

    is_inlier = np.abs(fit.fun) <= _MAX_RESIDUAL_DEG  # the rest were reflections
    beam, lobe_widths = beam[is_inlier], _count_half_power_beams(recording)[rows][is_inlier]
    shapes: BeamShapes = {}
    for index in range(max(beam.min() - 1, 0), min(beam.max() + 2, codebook.size)):
        left, centre, right = polynomial.polyval(
            (index + np.array([-0.5, 0, 0.5])) / codebook.size, fit.x
        )
        nearby = lobe_widths[(np.abs(beam - index) <= _NEIGHBOUR_RADIUS) & (lobe_widths > 0)]
        lobe = np.mean(np.quantile(nearby, [0.25, 0.5, 0.75])) if len(nearby) else 0.0
        shapes[index + codebook.first_beam] = (
            round(float(centre + np.angle(direction.mean(), deg=True)) % 360, 1),
            round(float(lobe * abs(right - left)), 1) or None,
        )
    return shapes


def _count_half_power_beams(recording: Recording) -> FloatArray:
    """Count each sweep's beams with at least half the peak power; 0 without a full sweep."""
    if recording.power is None or recording.power_beams is not None:
        return np.zeros(len(recording))
    power = recording.power[:, 0]
    return np.asarray((power >= power.max(axis=1, keepdims=True) / 2).sum(axis=1))
