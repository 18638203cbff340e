"""The motion prior from GPS and the predictor's forecasts, and the monitor of GPS drift.

Their deltas are accurate, but their coordinates have a per-flight bias, so they are a weak anchor.
"""

from typing import NamedTuple, Self

import numpy as np

from boresight.control.tracking.patterns import BeamPatterns
from boresight.control.tracking.state import TrackerState, update_ema
from boresight.models.sweep_database import LONG_TERM_STEPS, SweepDatabase
from boresight.radio.types import FloatArray

_SPEED_DECAY = 0.7
_MAX_ACCELERATION_WIDTHS = 0.2
_MAX_SPEED_CHANGE = 0.5
_SKIP_NOISE = 0.1
_GRADIENT_STEPS = 1e-3 * np.eye(3, 3, -1)  # none, east and north, in radii of the site
_SENSITIVITY_EXPONENT = 0.5
_VELOCITY_STEPS = 3
_ADVANTAGE_STEPS = 10
_MAX_DELTA_WIDTHS = 0.5
_FORECAST_NOISE = 0.5  # of a forecast's delta, as a share of its spread
_MIN_SPREAD_WIDTHS = 0.1


class Forecast(NamedTuple):
    """A predictor's beam coordinate for the current step, each (drone_count, axis_count)."""

    coordinate: FloatArray  # NaN without a forecast
    lead: FloatArray
    spread: FloatArray

    @classmethod
    def from_probabilities(
        cls, probability: FloatArray, first_step: int, patterns: BeamPatterns
    ) -> Self:
        """probability: (drone_count, steps, beams), from `first_step` steps ahead; or NaN."""
        probability = probability[:, :2, None].astype(np.float32)
        offset = patterns.centres - np.moveaxis(patterns.centres[:, probability.argmax(-1)], 0, 2)
        is_near = np.abs(offset) <= patterns.widths[:, None]
        near = probability * is_near
        mean = np.vecdot(near, patterns.centres) / near.sum(axis=-1)
        spread = np.vecdot(probability[:, 0], np.abs(patterns.centres - mean[:, 0, :, None]))
        lead = mean[:, -1] - mean[:, 0]
        spread = np.maximum(1.25 * spread, _MIN_SPREAD_WIDTHS * patterns.widths)
        return cls(mean[:, 0] - first_step * lead, lead, spread)


class MotionPrior(NamedTuple):
    """Each field is (drone_count, axis_count) [beams]."""

    delta: FloatArray  # since the previous step; NaN if no sensor gives it
    noise: FloatArray  # of `delta`
    anchor: FloatArray  # the sensors' coordinate; NaN if it is missing or unreliable
    anchor_spread: FloatArray
    bias_growth: FloatArray  # the relative change of the anchor's bias


def _estimate_gps_motion(
    state: TrackerState, sweeps: SweepDatabase, widths: FloatArray, position_m: FloatArray
) -> tuple[MotionPrior, FloatArray]:
    """Update the GPS fields of `state`, and return the prior and the next step's delta."""
    gps = sweeps.gps
    assert gps is not None
    points_m = position_m[:, None] + _GRADIENT_STEPS * gps.poses[0].spread
    projected = gps.project_fixes(points_m, sweeps.axes).swapaxes(0, 1)
    coordinate = projected[..., 0].astype(np.float32)
    latest, state.fix_coordinate = coordinate - state.fix_coordinate, coordinate
    # A delta far from the previous one spans dropped steps, and is no measure of the velocity.
    previous = state.fix_deltas[..., -1]
    limit = _MAX_ACCELERATION_WIDTHS * widths + _MAX_SPEED_CHANGE * np.abs(previous)
    change = latest - previous
    skipped = np.where(np.abs(change) > limit, change - np.copysign(limit / 2, change), 0)
    latest = (latest - skipped)[..., None]
    deltas = np.concatenate([state.fix_deltas[..., 1:], latest], axis=-1)
    # Deltas before the first fix, or around a missing one, are imputed with the latest delta.
    state.fix_deltas = np.where(np.isnan(deltas), latest, deltas)
    lag, lead = (np.vecdot(state.fix_deltas, w.astype(np.float32)) for w in (gps.lag, gps.lead))
    coordinate = np.where(np.isnan(lag), coordinate, coordinate + lag)
    state.gps_delta, state.gps_coordinate = coordinate - state.gps_coordinate, coordinate
    delta = state.gps_delta - skipped
    state.speed = np.fmax(np.abs(delta), _SPEED_DECAY * state.speed)
    noise = gps.errors.change_per_beam_moved * state.speed + _SKIP_NOISE * np.abs(skipped)

    # A bias in metres is a bias in beams that scales with the coordinate's gradient.
    gradient = np.hypot(*np.moveaxis(projected[..., 1:] - projected[..., :1], -1, 0)) + 1e-9
    sensitivity = (gradient**_SENSITIVITY_EXPONENT).astype(np.float32)
    growth, state.sensitivity = sensitivity / state.sensitivity - 1, sensitivity
    mean = update_ema(state.mean_sensitivity, sensitivity, np.minimum(state.step, 300)[:, None])
    state.mean_sensitivity = np.where(np.isnan(mean), sensitivity, mean)
    spread = gps.errors.typical_bias * (sensitivity / state.mean_sensitivity).clip(0.5, 2)

    # GPS deltas stay valid if the array is rotated, but not if the receiver is frozen or jammed.
    is_faulty = (state.alarm & (state.gps_advantage < 0))[:, None]
    anchor = coordinate + np.where(state.alarm[:, None], state.bias_beams, state.slow_bias)
    delta, anchor, lead = (np.where(is_faulty, np.nan, v) for v in (delta + skipped, anchor, lead))
    growth = np.where(np.isnan(growth), 0, growth.clip(-0.3, 0.3))
    return MotionPrior(delta, noise + gps.errors.change_at_rest, anchor, spread, growth), lead


def estimate_motion(
    state: TrackerState,
    sweeps: SweepDatabase,
    widths: FloatArray,
    position_m: FloatArray,
    forecast: Forecast | None,
) -> MotionPrior:
    """Update the sensors' fields of `state`. position_m: (drone_count, 3); NaN without a fix."""
    lead = delta = anchor = spread = noise = np.full_like(state.lead, np.nan)
    growth = np.zeros_like(lead)
    if sweeps.gps:
        prior, lead = _estimate_gps_motion(state, sweeps, widths, position_m)
        delta, noise, anchor, spread, growth = prior
    if forecast is None:
        state.forecast_coordinate = np.full_like(state.lead, np.nan)
    else:
        no_gps, has_forecast = np.isnan(delta), ~np.isnan(forecast.coordinate)
        delta = np.where(no_gps, forecast.coordinate - state.forecast_coordinate, delta)
        noise = np.where(no_gps, _FORECAST_NOISE * forecast.spread, noise)
        lead = np.where(no_gps, forecast.lead, lead)
        # A forecast that is much less certain than GPS, or that shares its drift, is not used.
        is_used = has_forecast & (np.isnan(anchor) | (forecast.spread < 2 * spread))
        is_used &= ~state.alarm[:, None] | np.isnan(state.gps_coordinate)
        anchor = np.where(is_used, forecast.coordinate, anchor)
        spread = np.where(is_used, forecast.spread, spread)
        state.forecast_coordinate = forecast.coordinate
    state.lead = lead
    return MotionPrior(
        *(values.astype(np.float32) for values in (delta, noise, anchor, spread, growth))
    )


def update_velocity(state: TrackerState, estimate: FloatArray, widths: FloatArray) -> None:
    """Set the posterior's coordinate, its velocity, and the advantage of GPS over that velocity."""
    limit = _MAX_DELTA_WIDTHS * widths
    delta, state.estimate = (estimate - state.estimate).clip(-limit, limit), estimate
    advantage = np.abs(delta - state.estimated_velocity) - np.abs(delta - state.gps_delta)
    advantage = np.maximum(advantage, -limit).sum(axis=1)
    state.gps_advantage = update_ema(state.gps_advantage, advantage, _ADVANTAGE_STEPS)
    state.estimated_velocity = update_ema(state.estimated_velocity, delta, _VELOCITY_STEPS)


_FAST_STEPS = 12
_MIN_LIMIT_WIDTHS = 1 / 3
_HYSTERESIS_RATIO = 0.6


class DriftMonitor:
    """Detects GPS bias with two moving averages: a fast one for faults, a slow one for rotation.

    The thresholds come from the biases of the training flights.
    requires_gps: whether missing fixes count as drift, for loops without a health monitor.
    """

    def __init__(self, sweeps: SweepDatabase, widths: FloatArray, requires_gps: bool) -> None:
        errors = sweeps.gps and sweeps.gps.errors
        p99_bias, long_term_bias = (errors.p99_bias, errors.long_term_bias) if errors else (0, 0)
        min_limit = np.maximum(_MIN_LIMIT_WIDTHS * widths, 1)
        min_limit = np.maximum(min_limit, 1.5 * errors.typical_bias) if errors else min_limit
        self._fast_limit = np.maximum(1.5 * p99_bias, 2 * min_limit, dtype=np.float32)
        self._slow_limit = np.maximum(1.5 * long_term_bias, min_limit, dtype=np.float32)
        self._cap = 2 * self._fast_limit  # one outlier must not raise the alarm
        self._no_fix_bias = self._cap if requires_gps and errors else np.float32(np.nan)

    def update_alarm(self, state: TrackerState, bias: FloatArray) -> None:
        """bias: the probed beam coordinate minus the GPS one; NaN without either."""
        magnitude = np.where(np.isnan(bias), self._no_fix_bias, np.minimum(np.abs(bias), self._cap))
        fast = state.fast_bias = update_ema(state.fast_bias, magnitude, _FAST_STEPS)
        state.bias_beams = update_ema(state.bias_beams, bias, _FAST_STEPS)
        clipped = bias.clip(-2 * self._slow_limit, 2 * self._slow_limit)
        state.slow_bias = update_ema(state.slow_bias, clipped, LONG_TERM_STEPS)
        # The slow average lags the end of a fault, so it is capped by the fast one.
        slow_ratio = np.minimum(np.abs(state.slow_bias), fast) / self._slow_limit
        ratio = np.maximum(fast / self._fast_limit, slow_ratio).max(axis=1)
        state.alarm = ratio > np.where(state.alarm, _HYSTERESIS_RATIO, 1.0)
