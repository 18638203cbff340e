"""Interpolates fixes in time, and estimates the offset between two logs' clocks.

The best beam is a smooth function of the position, so the right offset is the one at which a
polynomial of the interpolated positions predicts the reported beams best.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from boresight.data.recording import MAX_GAP_S, NO_BEAM
from boresight.radio.types import BoolArray, FloatArray, IntArray

GPS_MINUS_UTC_S = 18.0
_ZONE_STEP_S = 900.0  # every time zone is a multiple of 15 minutes
_MAX_ZONE_S = 14 * 3600.0
_MAX_GAP_TO_MEDIAN_STEP = 2.5  # one lost fix of a slow receiver is interpolated
_MAX_INTERPOLATED_S = 10.0
_SAMPLE_COUNT = 800
_MIN_SAMPLE_COUNT = 40
_MAX_SEARCHED_OFFSETS = 3000
# A cubic fits one short flight at any offset, so it is tried only if a plane decides nothing.
_DEGREES = (1, 3)
_CLEAR_ERROR_RATIO = 0.75
_UNUSUAL_ERROR_RATIO = 0.6  # for an offset that is not a standard one
_MIN_UNUSUAL_SPAN_S = 30.0  # one short pass also fits the positions of another pass
_FIT_EVIDENCE = "by how well the positions predict the beams"
_QUANTIZATION_BEAMS = 0.25  # the mean error of a perfect fit, from rounding to whole beams
_RIVAL_DISTANCE_S = 5.0
_SNAP_DISTANCE_S = 0.6  # a receiver's latency, which a live model sees too
_FULL_COVERAGE = 0.97


class FixInterpolator:
    """Linear interpolation of each drone's fixes, never across a gap in them."""

    def __init__(self, time_s: FloatArray, drone: IntArray, position_m: FloatArray) -> None:
        order = np.lexsort([time_s, drone])
        self.start_s, self.end_s = float(time_s.min()), float(time_s.max())
        self._keys = self._to_keys(time_s[order], drone[order])
        self._position_m = position_m[order]
        steps_s = np.diff(self._keys)
        self._step_s = (
            min(float(np.median(steps_s[steps_s > 0])), MAX_GAP_S) if steps_s.any() else 0
        )
        slow_step_s = float(np.median(steps_s)) if len(steps_s) else 0.0
        self._max_gap_s = np.clip(
            _MAX_GAP_TO_MEDIAN_STEP * slow_step_s, MAX_GAP_S, _MAX_INTERPOLATED_S
        )

    def interpolate(self, time_s: FloatArray, drone: IntArray) -> FloatArray:
        """Return positions, (rows, 3). Beside a gap the nearest fix holds for a step; then NaN."""
        keys = self._to_keys(time_s, drone)
        after = np.searchsorted(self._keys, keys)
        before, after = np.maximum(after - 1, 0), np.minimum(after, len(self._keys) - 1)
        since_s, until_s = np.abs(keys - self._keys[before]), np.abs(self._keys[after] - keys)
        is_inside = (before < after) & (since_s + until_s <= self._max_gap_s)
        weight = np.where(is_inside, since_s / (since_s + until_s + 1e-12), until_s < since_s)
        is_covered = is_inside | (np.minimum(since_s, until_s) <= self._step_s)
        start_m, end_m = self._position_m[before], self._position_m[after]
        return np.where(is_covered[:, None], start_m + weight[:, None] * (end_m - start_m), np.nan)

    def _to_keys(self, time_s: FloatArray, drone: IntArray) -> FloatArray:
        """Return one sort key for drone and time. A margin separates the drones' ranges."""
        span_s, margin_s = self.end_s - self.start_s, 2 * _MAX_INTERPOLATED_S
        elapsed_s = np.clip(time_s - self.start_s, -margin_s, span_s + margin_s)
        return np.asarray(elapsed_s + drone * (span_s + 3 * margin_s))


class ClockOffset(NamedTuple):
    offset_s: float  # by which the positions' clock is ahead of the reports'
    evidence: str | None  # None if the data cannot confirm the offset

    def describe(self, source: str) -> list[str]:
        """Return the problem to report, unless the clocks are known to agree."""
        if self.evidence is None:
            return [
                f"The data does not show whether the clock of {source} agrees with the reports', "
                "so no clock offset was applied. GPS time is 18 s ahead of UTC: if the clocks "
                "differ, pass --clock-offset-s."
            ]
        if not self.offset_s:
            return []
        zone_s = _ZONE_STEP_S * round(abs(self.offset_s) / _ZONE_STEP_S)
        rest_s = abs(self.offset_s) - zone_s
        parts = f" ({zone_s / 3600:g} h{f' {rest_s:+.3g} s' * bool(rest_s)})"
        parts *= 0 < zone_s <= _MAX_ZONE_S
        return [
            f"The clock of {source} is {abs(self.offset_s):.12g} s{parts} "
            f"{'ahead of' if self.offset_s > 0 else 'behind'} the reports', {self.evidence}. "
            "That clock offset was applied; --clock-offset-s overrides it."
        ]


class _BeamFit:
    """How well the positions at a clock offset predict a sample of the reported beams."""

    def __init__(
        self,
        fixes: FixInterpolator,
        time_s: FloatArray,
        drone: IntArray,
        beam: IntArray,
        degree: int,
    ) -> None:
        self._monomials = np.array(list(combinations_with_replacement(range(4), degree))).T
        self._fixes, self._time_s, self._drone, self._beam = fixes, time_s, drone, beam
        self._prior_error = np.abs(beam - np.median(beam))

    def find_covered(self, offset_s: float) -> BoolArray:
        return np.isfinite(self._fixes.interpolate(self._time_s + offset_s, self._drone)[:, 0])

    def compute_error(self, offset_s: float, rows: BoolArray | slice = slice(None)) -> float:
        """Return the mean error [beams] on `rows`. A report without a fix gets the median beam."""
        position_m = self._fixes.interpolate(self._time_s[rows] + offset_s, self._drone[rows])
        is_covered, error = np.isfinite(position_m[:, 0]), self._prior_error[rows].copy()
        if is_covered.sum() >= _MIN_SAMPLE_COUNT:
            centred = position_m[is_covered] - np.median(position_m[is_covered], axis=0)
            scale = np.abs(centred[:, :2]).mean() + 1e-9
            axes = np.vstack([np.ones(len(centred)), np.clip(centred.T / scale, -10, 10)])
            terms, beam = axes[self._monomials].prod(axis=0), self._beam[rows][is_covered]
            gram = terms @ terms.T + 1e-4 * len(beam) * np.eye(len(terms))
            error[is_covered] = np.abs(np.linalg.solve(gram, terms @ beam) @ terms - beam)
        return max(float(error.mean()), _QUANTIZATION_BEAMS)

    def is_clearly_better(
        self, offset_s: float, rival_s: float, ratio: float = _CLEAR_ERROR_RATIO
    ) -> bool:
        """Compare on the reports that both offsets cover, so that coverage is no evidence."""
        is_covered = self.find_covered(offset_s)
        rows = is_covered & self.find_covered(rival_s)
        if rows.sum() < max(_MIN_SAMPLE_COUNT, is_covered.sum() / 4):
            rows = is_covered
        if not rows.any():
            return False
        error, rival_error = (self.compute_error(value, rows) for value in (offset_s, rival_s))
        return error < ratio * rival_error


def estimate_clock_offset(
    fixes: FixInterpolator,
    time_s: FloatArray,
    drone: IntArray,
    beam: IntArray,
    is_wall_clock: bool,
    is_dated: bool,
) -> ClockOffset:
    """Return the offset to add to the reports' `time_s`; 0 unless the evidence is clear.

    is_wall_clock: both clocks tell the time of day, so that they likely differ by a standard
        offset: a time zone, the leap seconds, or both.
    is_dated: both also tell the date.
    """
    low_s, high_s = fixes.start_s - float(time_s.max()), fixes.end_s - float(time_s.min())
    reach_s = _MAX_ZONE_S + _ZONE_STEP_S / 2 if is_dated else np.inf
    low_s, high_s = max(low_s, -reach_s), min(high_s, reach_s)
    is_labelled = beam != NO_BEAM
    is_in_reach = (time_s > fixes.start_s - reach_s) & (time_s < fixes.end_s + reach_s)
    rows = np.flatnonzero(is_in_reach & (is_labelled if is_labelled.any() else True))
    if low_s >= high_s or not len(rows):
        return ClockOffset(0.0, None)
    rows = rows[:: len(rows) // _SAMPLE_COUNT + 1]
    fits = [_BeamFit(fixes, time_s[rows], drone[rows], beam[rows], degree) for degree in _DEGREES]
    standard_s = np.zeros(1)
    if is_wall_clock:
        zones_s = _ZONE_STEP_S * np.arange(low_s // _ZONE_STEP_S, high_s // _ZONE_STEP_S + 2)
        standard_s = np.union1d(0, zones_s[:, None] + GPS_MINUS_UTC_S * np.arange(-1, 2))
        standard_s = standard_s[np.argsort(np.abs(standard_s), kind="stable")]
        centre_s = min(standard_s, key=fits[0].compute_error)
        low_s, high_s = max(low_s, centre_s - _ZONE_STEP_S), min(high_s, centre_s + _ZONE_STEP_S)

    for fit in fits:
        if (offset_s := _search_offset(fit, low_s, high_s)) is None:
            continue
        nearest_s = float(standard_s[np.abs(standard_s - offset_s).argmin()])
        distance_s = abs(nearest_s - offset_s)
        if distance_s <= _SNAP_DISTANCE_S:
            return ClockOffset(nearest_s, _FIT_EVIDENCE)
        # Where the standard offset fits as well, the minimum may be an artefact of the polynomial.
        is_long = np.ptp(time_s[rows]) >= _MIN_UNUSUAL_SPAN_S
        if is_long and fit.is_clearly_better(offset_s, nearest_s, _UNUSUAL_ERROR_RATIO):
            return ClockOffset(offset_s, _FIT_EVIDENCE)
        if distance_s <= _RIVAL_DISTANCE_S / 2:
            return ClockOffset(nearest_s, _FIT_EVIDENCE)
    return _select_standard_offset(fits[0], standard_s)


def _search_offset(fit: _BeamFit, low_s: float, high_s: float) -> float | None:
    """Return the best offset in the range, if it is clearly better than the best distant one."""
    step_s = max(1.0, (high_s - low_s) / _MAX_SEARCHED_OFFSETS)
    offsets_s = np.arange(np.floor(low_s), high_s, step_s)
    if not len(offsets_s):
        return None
    errors = np.array([fit.compute_error(offset_s) for offset_s in offsets_s])
    best_s = min(
        offsets_s[errors.argmin()] + step_s * np.linspace(-1, 1, 41), key=fit.compute_error
    )
    is_distant = np.abs(offsets_s - best_s) >= max(_RIVAL_DISTANCE_S, 2 * step_s)
    rivals_s = offsets_s[is_distant][np.argsort(errors[is_distant])[:3]]
    is_clear = len(rivals_s) and all(fit.is_clearly_better(best_s, rival) for rival in rivals_s)
    return round(float(best_s), 2) if is_clear else None


def _select_standard_offset(fit: _BeamFit, standard_s: FloatArray) -> ClockOffset:
    """Decide among the standard offsets, smallest first, by their fit and then their coverage."""
    coverage = np.array([fit.find_covered(offset_s).mean() for offset_s in standard_s])
    candidates_s = standard_s[coverage > coverage.max() / 2].tolist()
    if not candidates_s:
        return ClockOffset(0.0, None)
    best_s = min(candidates_s, key=fit.compute_error)
    rivals_s = [offset_s for offset_s in candidates_s if offset_s != best_s]
    if rivals_s and all(fit.is_clearly_better(best_s, rival_s) for rival_s in rivals_s):
        return ClockOffset(best_s, _FIT_EVIDENCE)
    covering_s = standard_s[coverage >= _FULL_COVERAGE].tolist()
    if len(covering_s) == 1 and not fit.is_clearly_better(best_s, covering_s[0]):
        return ClockOffset(covering_s[0], "by the time spans that the logs cover")
    # Where only the leap seconds are uncertain, the time zone still applies.
    zones_s = {round(offset_s / _ZONE_STEP_S) * _ZONE_STEP_S for offset_s in candidates_s}
    if len(zones_s) == 1 and (zone_s := zones_s.pop()) % 1800 == 0 and zone_s:
        return ClockOffset(zone_s, "by the time spans that the logs cover, give or take 18 s")
    return ClockOffset(0.0, None)
