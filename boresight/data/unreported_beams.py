"""Estimates the powers of the beams that partial reports leave out."""

from dataclasses import replace

import numpy as np

from boresight.data.recording import NO_BEAM, Recording
from boresight.radio.metrics import SWEEP_DEPTH_DB, to_db
from boresight.radio.types import FloatArray, IntArray

_MAX_LOBE_DISTANCE = 4  # in beams; a reported beam further from the centre is another path
_DEFAULT_CURVATURE_DB = 0.3  # per squared beam, if the reports do not show the main lobe


def estimate_powers(recording: Recording, rows: IntArray) -> FloatArray:
    """Return the first station's linear powers in `rows` of partial reports, (len(rows), beams).

    A reported beam keeps its power. An unreported one follows a parabolic main lobe around the
    label, between the weakest reported power and SWEEP_DEPTH_DB under the strongest.
    """
    distinct, inverse = np.unique(rows, return_inverse=True)
    reports = recording.select(distinct)
    bounds, reported = reports.get_power_bounds(), reports.get_reported_powers()
    assert bounds is not None and reported is not None and reports.beam is not None
    offset = np.arange(bounds.shape[1], dtype=np.float32) - reports.beam[:, :1].astype(np.float32)
    drop_db = np.minimum(_fit_curvature_db(recording) * offset**2, SWEEP_DEPTH_DB)
    lobe = np.minimum(bounds.max(axis=1, keepdims=True) * 10 ** (-drop_db / 10), bounds)
    return np.asarray(np.where(np.isnan(reported), lobe, reported)[inverse])


def complete_sweeps(recording: Recording) -> tuple[Recording, list[str]]:
    """Return the first station with full sweeps, and a warning if they are estimates."""
    if recording.power_beams is None or recording.is_near_field:
        return recording, []
    power = estimate_powers(recording, np.arange(len(recording)))[:, None]
    warning = (
        "The reports hold only the strongest beams. A probe of any other beam got its estimated "
        "level, so the losses are estimates, and may be optimistic."
    )
    return replace(recording.select_station(0), power=power, power_beams=None), [warning]


def _fit_curvature_db(recording: Recording) -> float:
    """Return the main lobe's drop [dB] per squared beam from its centre.

    Each report's levels are regressed on the squared distance from its mean beam. That distance
    is independent of the levels' rounding, so rounding does not bias the slope.
    """
    assert recording.power is not None and recording.power_beams is not None
    beams = np.ma.masked_equal(recording.power_beams[:, 0], NO_BEAM)
    squared = (beams - beams.mean(axis=1, keepdims=True)) ** 2
    is_one_lobe = (squared.max(axis=1) <= _MAX_LOBE_DISTANCE**2).filled(False)
    centred = (squared - squared.mean(axis=1, keepdims=True)).filled(0)[is_one_lobe]
    level_db = np.nan_to_num(to_db(recording.power[is_one_lobe, 0]))
    slope_db = -float((centred * level_db).sum()) / max(float((centred**2).sum()), 1e-9)
    return slope_db if slope_db > 0 else _DEFAULT_CURVATURE_DB
