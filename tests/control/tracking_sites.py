"""Helpers for tracking tests: replays, partial reports and sites with any codebook."""

from dataclasses import replace

import numpy as np

from boresight.control.tracking.replay import TrackerComparison
from boresight.control.tracking.settings import TrackerSettings
from boresight.data.simulation.drone import FOCAL_PX, FRAME_SIZE_PX, project_to_image
from boresight.radio.codebook import Codebook, build_steering_beams, compute_array_response
from boresight.radio.reports import ReportConditions

EXACT = ReportConditions(error_db=0)


def compare_tracker(model, recording, conditions=EXACT, **settings):
    return TrackerComparison.from_recording(
        model, recording, [], conditions, TrackerSettings(**settings)
    )


def keep_best_reports(recording, count=4, error_db=2.0):
    """Return `recording` with only each row's `count` strongest levels, after adding error."""
    level_db = ReportConditions(error_db, seed=7).add_error(10 * np.log10(recording.power[:, 0]))
    tie_break = 1e-3 * np.random.default_rng(0).random(level_db.shape)
    beams = np.argsort(tie_break - level_db)[:, :count]
    power = 10 ** (np.take_along_axis(level_db, beams, axis=1) / 10)
    return replace(recording, power=power[:, None], power_beams=beams[:, None], beam=beams[:, :1])


def replace_codebook(recording, axes, element_counts):
    """Return simulated flights as a linear or planar array sees them, with flat beam numbers."""
    pixel = project_to_image(recording.reference_position_m)[0]
    slope = (pixel - np.array(FRAME_SIZE_PX) / 2) / FOCAL_PX
    cosines = (slope / np.sqrt(1 + np.square(slope).sum(axis=1, keepdims=True))).T
    power = np.ones((len(recording), 1))
    for cosine, size, element_count in zip(cosines, axes[::-1], element_counts[::-1], strict=False):
        beams = build_steering_beams(size, element_count, 90)
        gain = np.abs(compute_array_response(cosine, element_count) @ beams.conj().T) ** 2
        power = (gain[:, :, None] / element_count * power[:, None]).reshape(len(recording), -1)
    power = ((power + 0.01) * np.random.default_rng(0).lognormal(0, 0.02, power.shape)).astype("f4")
    return replace(
        recording,
        power=power[:, None],
        beam=power.argmax(axis=1)[:, None],
        codebook=Codebook((power.shape[1],)),
    )
