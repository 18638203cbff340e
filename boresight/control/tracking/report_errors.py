"""Learns each drone's measurement error from its reports: a random part, and an offset per beam."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from boresight.control.tracking.state import ERROR_GRID_DB, BeamHistory, Probes, TrackerState
from boresight.radio.types import BoolArray, FloatArray, IntArray

_EXACT_DB = 0.45
_WARM_UP_REPORTS = 6
_OUTLIER_SHARE = 0.1
_OUTLIER_DB = 1.5
_MEMORY_STEPS = 400
_MAX_LOG_ODDS = 150.0  # bounds the time to notice that the error has changed
_LOG_PRIOR = np.where(ERROR_GRID_DB > 0, -2.0, 0.0).astype(np.float32)
_PRIOR_OFFSET_SHARE = 0.03
_PRIOR_OFFSET_WEIGHT = 30.0
_MAX_RESIDUAL_WEIGHT = 100.0
_MAX_OFFSET_RATIO = 1.0  # to the random variance; larger offsets could hide a side lobe
_OFFSET_DEADBAND = 0.15  # a lasting error of the direction also looks like small offsets
_MIN_VARIANCE = 1e-3


def is_exact(state: TrackerState) -> BoolArray:
    """Return whose reports are precise enough to rank adjacent beams; at first, everyone's."""
    return (state.error_db < _EXACT_DB) | (state.report_count <= _WARM_UP_REPORTS)


def estimate_offsets(
    state: TrackerState, history: BeamHistory, drone: IntArray, beams: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the mean [dB] and variance of the beams' offsets. drone and beams broadcast."""
    noise = state.error_db**2 + _MIN_VARIANCE
    product, weight = state.offset_moments.T
    prior = product + _PRIOR_OFFSET_WEIGHT * _PRIOR_OFFSET_SHARE * noise
    prior_weight = 1 / (prior / (weight + _PRIOR_OFFSET_WEIGHT) / noise - _OFFSET_DEADBAND).clip(
        0.002, _MAX_OFFSET_RATIO
    )
    index = state.row[drone] * history.residual_weight.shape[1] + beams
    total = history.residual_weight.take(index) + prior_weight[drone]
    return history.residual_sum_db.take(index) / total, noise[drone] / total


class Residuals(NamedTuple):
    """One value per probe."""

    level_db: FloatArray  # the level, or an unreported one's bound, less its fit and `offset_db`
    is_reported: BoolArray
    offset_db: FloatArray
    redundancy: FloatArray  # the share of the error's variance that the fit leaves in the residual
    misfit_variance: FloatArray  # of the patterns


def learn_errors(
    state: TrackerState, history: BeamHistory, probes: Probes, residuals: Residuals
) -> None:
    """Update the error's distribution and the offsets. Every drone needs a probe."""
    residual_db, is_reported, offset_db, redundancy, misfit_variance = residuals
    state.report_count += 1
    starts = probes.drone.searchsorted(np.arange(len(state)))
    variance = ERROR_GRID_DB**2 + misfit_variance[:, None]
    square = (residual_db**2 / redundancy)[:, None]
    # An outlier, from a lost beam or a reflection, says little about the measurement error.
    outlier_variance = variance + _OUTLIER_DB**2
    density = (
        _OUTLIER_SHARE / np.sqrt(outlier_variance) / (1 + square / (3 * outlier_variance)) ** 2
    )
    density += np.exp(-np.minimum(square / (2 * variance), 50)) / np.sqrt(variance)
    if len(omitted := np.flatnonzero(~is_reported)):
        score = (residual_db / np.sqrt(redundancy))[omitted, None] / np.sqrt(variance[omitted])
        density[omitted] = ndtr(score) + _OUTLIER_SHARE / 2
        # Its expected residual is the mean of the error below the bound.
        std_db = np.sqrt(state.error_db[probes.drone[omitted]] ** 2 + misfit_variance[omitted])
        score = (residual_db[omitted] / std_db).clip(-3, 5)
        residual_db[omitted] = -std_db * np.exp(-score * score / 2) / (2.5 * ndtr(score))
    terms = np.log(density) * redundancy[:, None]
    total = state.error_log_likelihood * (1 - 1 / _MEMORY_STEPS) + np.add.reduceat(terms, starts)
    total -= total.max(axis=1, keepdims=True)
    state.error_log_likelihood = np.maximum(total, -_MAX_LOG_ODDS)
    posterior = np.exp(state.error_log_likelihood + _LOG_PRIOR)
    state.error_db = np.vecdot(posterior, ERROR_GRID_DB) / posterior.sum(axis=1)

    # A new residual times the mean of the beam's earlier ones estimates the offsets' variance.
    index = state.row[probes.drone], probes.beams
    limit_db = 3 * np.sqrt(state.error_db[probes.drone] ** 2 + misfit_variance)
    residual_db = residual_db.clip(-limit_db, limit_db) + offset_db * redundancy
    sum_db, weight = history.residual_sum_db[index], history.residual_weight[index]
    moments = np.stack([residual_db * sum_db, redundancy * weight], axis=1) / (weight + 3)[:, None]
    state.offset_moments *= 1 - 1 / _MEMORY_STEPS
    state.offset_moments += np.add.reduceat(moments, starts)
    decay = np.minimum(_MAX_RESIDUAL_WEIGHT / (weight + redundancy), 1)
    history.residual_sum_db[index] = (sum_db + residual_db) * decay
    history.residual_weight[index] = (weight + redundancy) * decay
