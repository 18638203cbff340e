"""The properties of a model's training site, and the validation of recordings against them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn, Self

import numpy as np
from pydantic import BaseModel

from boresight.data.recording import NO_BEAM, Recording
from boresight.data.sensors.gps import (
    MAX_COORDINATE,
    REJECTION_REASONS,
    VALID,
    FixLimits,
    count_repeats,
    validate_tracks,
)
from boresight.errors import BoresightError
from boresight.radio.codebook import Codebook
from boresight.radio.geometry import Origin
from boresight.radio.types import FloatArray, IntArray

MAX_STEP_RATIO = 1.5
SAME_STATION_M = 30.0  # a station's GPS fix drifts by a few metres
_SAME_AREA_RADII = 4.0
_MAX_RADIUS_M = 10_000.0  # beyond any millimetre-wave link
_MAX_FLIGHT_DISTANCE_RADII = 10.0  # a whole flight may be this far from the others
_MIN_OUTLIER_DISTANCE_M = 4.0
_MIN_OUTLIER_DISTANCE_RADII = 0.15  # replaces the former for small areas and scaled coordinates
_SPARE_REPEAT_COUNT = 3
_DEFAULT_STEP_S = 0.1
_MAX_FIX_INTERVAL_S = 1.2  # receivers update at 1 Hz or faster
_MAX_RESTING_BEAM_RANGE = 2  # at rest, the label still alternates between neighbouring beams


class Site(BaseModel):
    codebook: Codebook
    codebook_assumed: bool
    step_s: float | None
    origin: Origin | None
    area: tuple[float, float, float] | None  # east, north and radius of the training positions
    at_station: bool
    has_height: bool
    max_fix_repeat_count: int | None = None  # None in cards stored before it was measured
    ground_altitude_m: float | None = None  # of height 0, if the data had sea-level altitudes
    has_ordered_rows: bool = True  # False if rows are independent, so that fixes may jump

    @classmethod
    def from_recording(cls, recording: Recording, has_ordered_rows: bool) -> Self:
        """has_ordered_rows: whether a window spans several rows, so that `step_s` matters."""
        assert recording.codebook is not None
        return cls(
            codebook=recording.codebook,
            codebook_assumed="codebook_size" in recording.assumed,
            step_s=recording.step_s if has_ordered_rows else None,
            origin=recording.origin,
            area=_estimate_area(recording),
            at_station=bool(recording.stations_m),
            has_height="height" in recording.units,
            max_fix_repeat_count=_estimate_max_repeat_count(recording),
            ground_altitude_m=recording.ground_altitude_m,
            has_ordered_rows=has_ordered_rows,
        )

    def get_fix_limits(self, is_track: bool = False) -> FixLimits:
        """is_track: whether the fixes are consecutive even if the model's rows need not be."""
        max_repeat_count = self.max_fix_repeat_count
        if max_repeat_count is None:
            max_repeat_count = _count_rows_per_slowest_fix(self.step_s)
        if self.area is None:
            return FixLimits(0j, MAX_COORDINATE / 2, max_repeat_count, math.inf)
        east, north, radius = self.area
        outlier_distance = min(_MIN_OUTLIER_DISTANCE_M, _MIN_OUTLIER_DISTANCE_RADII * radius)
        return FixLimits(
            centre=complex(east, north),
            max_distance=self.get_max_distance(radius),
            max_repeat_count=max_repeat_count,
            min_outlier_distance=outlier_distance
            if is_track or self.has_ordered_rows
            else math.inf,
        )

    def reject_implausible_fixes(self, recording: Recording) -> tuple[Recording, list[str]]:
        """Set `is_fix_rejected` of a recording in this site's frame; one warning per reason."""
        if recording.position_m is None:
            return recording, []
        is_start = np.diff(recording.segment, prepend=-1) > 0
        is_start[1:] |= recording.index[1:] == recording.index[:-1]  # a copied row is no new fix
        status = validate_tracks(self.get_fix_limits(), recording.position_m, is_start)
        warnings = [
            f"GPS counts as absent in {len(rows):,} of {len(recording):,} rows, first in row "
            f"{recording.index[rows[0]]}. {reason}"
            for code, reason in REJECTION_REASONS.items()
            if len(rows := np.flatnonzero(status == code))
        ]
        return replace(recording, is_fix_rejected=status != VALID), warnings

    def validate_recording(
        self, recording: Recording, uses_gps: bool
    ) -> tuple[Recording, list[str]]:
        """Return `recording` in this site's frame and codebook, and warnings; or raise."""
        if self.step_s and recording.step_s:
            steps_s = sorted([self.step_s, recording.step_s])
            if steps_s[1] > MAX_STEP_RATIO * steps_s[0]:
                _raise_mismatch(
                    "step_mismatch",
                    f"{recording.source} has a row every {recording.step_s:.3g} s, but the model "
                    f"learned steps of {self.step_s:.3g} s.",
                )
        warnings = self._collect_codebook_warnings(recording)
        recording = self._convert_labels(recording)
        if recording.position_m is None:
            return recording, warnings
        if (mismatch := self._describe_position_mismatch(recording)) is None:
            recording = self._convert_positions(recording)
            if uses_gps:
                recording, fix_warnings = self.reject_implausible_fixes(recording)
                warnings += fix_warnings
            return recording, warnings
        if uses_gps:
            _raise_mismatch(
                "position_mismatch", f"The model learned from {mismatch}, unlike this data."
            )
        return replace(recording, position_m=None), warnings

    def shift_to_origin(self, recording: Recording) -> Recording:
        """Return `recording` with positions relative to this site's origin, if it has one."""
        return recording.change_origin(self.origin).change_ground_altitude(self.ground_altitude_m)

    def is_other_site(self, recording: Recording) -> bool:
        """Return whether `recording` has another station, or most fixes outside `area`."""
        return self._describe_site_mismatch(recording) is not None

    def _describe_site_mismatch(self, recording: Recording) -> str | None:
        if self.origin and recording.origin and self.at_station and recording.stations_m:
            station_distance_m = self.origin.compute_distance_m(recording.origin)
            if station_distance_m > SAME_STATION_M:
                return f"Its station is {station_distance_m:,.0f} m from the model's"
        shifted = self.shift_to_origin(recording)
        if self.area is None or shifted.position_m is None or not shifted.has_reading("gps").any():
            return None
        east, north, radius = self.area
        offset = shifted.position_m[shifted.has_reading("gps")] - [east, north, 0]
        distance = np.median(np.linalg.norm(offset * [1, 1, self.has_height], axis=1))
        if distance <= (max_distance := self.get_max_distance(radius)):
            return None
        unit = " m" * bool(self.origin)
        return (
            f"Its median fix is {distance:,.0f}{unit} from the centre of the model's area, and "
            f"the limit is {max_distance:,.0f}{unit}"
        )

    def get_max_distance(self, radius: float) -> float:
        return max(_SAME_AREA_RADII * radius, SAME_STATION_M if self.origin else 0.0)

    def may_have_fewer_beams(self, recording: Recording) -> bool:
        codebook = recording.codebook
        return bool(
            codebook and "codebook_size" in recording.assumed and codebook.size < self.codebook.size
        )

    def _collect_codebook_warnings(self, recording: Recording) -> list[str]:
        warnings = []
        if self.may_have_fewer_beams(recording):
            warnings.append(
                f"The labels fill under half of the model's {self.codebook.size} beams. "
                "If the array has fewer, these results are wrong."
            )
        if (
            "first_beam" in recording.assumed
            and "label" in recording.columns
            and not self.codebook_assumed
        ):
            warnings.append(
                f"Beams are taken to count from {self.codebook.first_beam}, as in training."
            )
        return warnings

    def _describe_position_mismatch(self, recording: Recording) -> str | None:
        if (self.origin is None) != (recording.origin is None):
            return "latitude and longitude" if self.origin else "local coordinates"
        if self.has_height and "height" not in recording.units:
            return "positions with a height"
        return None

    def _convert_positions(self, recording: Recording) -> Recording:
        if mismatch := self._describe_site_mismatch(recording):
            raise BoresightError(
                "another_site",
                f"{recording.source} is from another site. {mismatch}.",
                "Check the signs and units of its positions, or train or adapt a model on it.",
                "data",
            )
        recording = self.shift_to_origin(recording)
        if not self.has_height and recording.position_m is not None:
            recording = replace(recording, position_m=recording.position_m * [1, 1, 0])
        return recording

    def _convert_labels(self, recording: Recording) -> Recording:
        expected, actual, beam = self.codebook, recording.codebook, recording.beam
        if actual is None or beam is None:
            return replace(recording, codebook=expected)
        if expected.grid and not actual.grid:
            _raise_mismatch(
                "codebook_mismatch", f"The model is near-field, and {recording.source} is not."
            )
        if "codebook_size" not in recording.assumed and actual.axes != expected.axes:
            _raise_mismatch(
                "codebook_mismatch",
                f"{recording.source} has {actual.size} beams, but the model has {expected.size}.",
            )
        if actual.grid != expected.grid:
            _raise_mismatch(
                "codebook_mismatch", f"{recording.source} has another near-field array or grid."
            )
        first = expected.first_beam if "first_beam" in recording.assumed else actual.first_beam
        if self.codebook_assumed and "codebook_size" in recording.assumed:
            first = expected.first_beam  # both are inferred, so keep the labels' numbers
        if self.codebook_assumed and first != expected.first_beam:
            _raise_mismatch(
                "codebook_mismatch",
                f"{recording.source} counts beams from {first}, but training assumed "
                f"{expected.first_beam} (set by --first-beam).",
            )
        if "label" in recording.columns or "codebook_size" in recording.assumed:
            if recording.power_beams is not None:
                beam = np.append(beam, recording.power_beams)
            numbers = beam[beam != NO_BEAM] + actual.first_beam
            if len(outside := numbers[(numbers < first) | (numbers >= first + expected.size)]):
                _raise_mismatch(
                    "codebook_mismatch",
                    f"{recording.source} has a beam {outside[0]}, but the model has beams {first} "
                    f"to {first + expected.size - 1} (set by "
                    "--beams and --first-beam in training).",
                )
            recording = recording.shift_beams(actual.first_beam - first)
        return replace(recording, codebook=expected._replace(first_beam=first))


def restore_altitudes(recording: Recording, columns: Mapping[str, str]) -> Recording:
    """Undo the conversion to heights if a model's `columns` take the same column as a height."""
    heights = {header for role, header in columns.items() if role.startswith("height")}
    altitudes = {name for role, name in recording.columns.items() if role.startswith("altitude")}
    return recording.change_ground_altitude(0.0) if heights & altitudes else recording


def _estimate_area(recording: Recording) -> tuple[float, float, float] | None:
    if recording.position_m is None or not recording.has_reading("gps").any():
        return None
    points = recording.position_m[recording.has_reading("gps")]
    east, north, _ = np.median(points, axis=0)
    distance = np.linalg.norm(points - [east, north, 0], axis=1)
    max_distance = _find_max_inlier_distance(recording, distance)
    if recording.origin:  # fixes with a lost sign must not define the area
        max_distance = min(max_distance, max(_MAX_RADIUS_M, float(np.median(distance))))
    return east, north, float(np.quantile(distance[distance <= max_distance], 0.99))


def _find_max_inlier_distance(recording: Recording, distance: FloatArray) -> float:
    """Return the distance at which a gap separates the majority of fixes from outliers, or inf.

    distance: of each fix from the centre, in any unit. A gap counts if a flight jumps across it, or
    if it exceeds `_MAX_FLIGHT_DISTANCE_RADII`. A majority at rest, as on a launch pad, is no area.
    """
    if recording.beam is None:
        return math.inf
    has_fix = recording.has_reading("gps")
    beam, flight = recording.beam[has_fix, 0], recording.flight[has_fix]
    ordered = np.sort(distance)[len(distance) // 2 :]
    is_gap = (ordered[1:] > _SAME_AREA_RADII * ordered[:-1]) & (ordered[:-1] > 0)
    for inner, outer in zip(ordered[:-1][is_gap], ordered[1:][is_gap], strict=True):
        is_inlier = distance <= inner
        has_jump = np.isin(flight[~is_inlier], flight[is_inlier]).any()
        is_far = outer > _MAX_FLIGHT_DISTANCE_RADII * inner
        if (has_jump or is_far) and _is_label_moving(beam[is_inlier]):
            return float(inner)
    return math.inf


def _estimate_max_repeat_count(recording: Recording) -> int | None:
    """Return the limit on repeats of a fix, which a slow or stationary receiver also causes.

    A run of repeats that outlasts the update interval while the label moves is a frozen receiver,
    and does not count.
    """
    if recording.position_m is None or not (has_fix := recording.has_reading("gps")).any():
        return None
    repeat_counts = count_repeats(recording.position_m, recording.segment)
    starts = np.flatnonzero(repeat_counts == 0)
    lengths = np.diff(starts, append=len(recording))
    max_update_rows = max(
        _count_rows_per_slowest_fix(recording.step_s), 2 * np.median(lengths[has_fix[starts]])
    )
    is_long, is_healthy = lengths > max_update_rows, has_fix.copy()
    for start, stop in zip(starts[is_long], (starts + lengths)[is_long], strict=True):
        if recording.beam is not None and _is_label_moving(recording.beam[start:stop, 0]):
            is_healthy[start:stop] = False
    typical_count = int(np.quantile(repeat_counts[is_healthy], 0.99, method="higher"))
    return 2 * typical_count + _SPARE_REPEAT_COUNT


def _count_rows_per_slowest_fix(step_s: float | None) -> int:
    return math.ceil(_MAX_FIX_INTERVAL_S / (step_s or _DEFAULT_STEP_S))


def _is_label_moving(beam: IntArray) -> bool:
    """The 10th to 90th percentile range ignores isolated wrong labels."""
    labels = beam[beam != NO_BEAM]
    return bool(len(labels) and np.ptp(np.quantile(labels, [0.1, 0.9])) > _MAX_RESTING_BEAM_RANGE)


def _raise_mismatch(code: str, message: str) -> NoReturn:
    raise BoresightError(code, message, "Use data like the model's, or train on this data.", "data")
