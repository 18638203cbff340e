"""A Rao-Blackwellised particle filter over the beam coordinate.

A probe's level is floor + depth * shape(beam, coordinate). Particles sample the coordinate and its
velocity, and a Kalman filter per particle integrates out the floor and the depth. The cost depends
on the number of probes, and not on the size of the codebook. The noise comes from a fixed
quasi-random table, so the filter is deterministic.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtr, stdtrit

from boresight.control.tracking.motion import MotionPrior
from boresight.control.tracking.patterns import BeamPatterns, compute_shape
from boresight.control.tracking.report_errors import Residuals, estimate_offsets, learn_errors
from boresight.control.tracking.state import PARTICLE_COUNT, BeamHistory, Probes, TrackerState
from boresight.models.sweep_database import SweepDatabase
from boresight.radio.types import BoolArray, FloatArray, IntArray

GROUP_SIZE = 4  # adjacent particles that one sample represents in a summary
_JUMP_COUNT = 8  # the last particles, which are drawn anew in each step
_TABLE_STEPS = 61
_KRONECKER_RATES = ((1 + 5**0.5) / 2, *np.sqrt([11, 2, 13, 3, 19, 7, 23]))
_JUMP_PROBABILITY = 0.02
_SIDE_LOBE_WIDTHS = 0.8  # side lobes lie from here to one width further
_SIDE_SHARE = 0.1  # the weight of a jump to a side lobe, relative to one to the anchor
_BLIND_SIDE_SHARE = 0.3
_WEAK_JUMP_PROBABILITY = 0.3
_MAX_PULL = 0.3
JITTER_DECAY = 0.6
_ANCHOR_EXPONENT = 0.1  # of the anchor's likelihood: its error repeats in every step
_DRIFT_SCALE = 0.15  # of the velocity that the sensors miss, relative to the noise of their delta
_DRIFT_DECAY = 0.8
_VELOCITY_DECAY = 0.94
_BLIND_NOISE = 0.3  # without a sensor's delta, as a share of the speed
_FLOOR_SCALE = 0.5
_REDRAW_PERIOD = 7  # every so many particles, one redraws its depth
_REDRAW_PROBABILITY = 0.06
_MIN_DEPTH_DB = 0.5
_MAX_DEPTH_DB = 40.0
_UNKNOWN_VARIANCE = 400.0  # of the floor before the first report, as the power unit is arbitrary
_NEW_FLIGHT_STEPS = 30  # of floor changes between flights
_MIN_ERROR_DB = 0.3  # a sharper likelihood would leave too few particles
_DEGREES_OF_FREEDOM = 8
_TEMPERING = 0.8  # resampling by this power of the weights keeps improbable hypotheses alive
_FAILURE_PROBABILITY = 0.02
_SEED_BEAM_COUNT = 4


class _NoiseTable(NamedTuple):
    """Each field is (_TABLE_STEPS, axis_count, PARTICLE_COUNT)."""

    walk: FloatArray
    jitter: FloatArray
    acceleration: FloatArray
    uniform: FloatArray


def _build_noise_table(axis_count: int) -> _NoiseTable:
    """Return Kronecker sequences over the particles, which resampling keeps sorted."""
    rates = np.reshape(_KRONECKER_RATES, (4, 1, 2, 1))[:, :, :axis_count]
    shifts = np.random.default_rng(0).random((4, _TABLE_STEPS, axis_count, 1))
    ranks = (rates * np.arange(PARTICLE_COUNT) + shifts) % 1
    uniform = (ranks.argsort().argsort() + 0.5) / PARTICLE_COUNT
    noise = [0.75 * stdtrit(3, values) for values in uniform[:3]]
    return _NoiseTable(*(values.astype(np.float32) for values in (*noise, uniform[3])))


class BeliefSummary(NamedTuple):
    """A belief in few samples."""

    coordinate: FloatArray  # (axis_count, drone_count, sample_count)
    weight: FloatArray  # (drone_count, sample_count)
    median: FloatArray  # (axis_count, drone_count)
    depth_db: FloatArray  # (drone_count,)


def _sum_groups(values: FloatArray) -> FloatArray:
    """Strided additions are faster than a reduction over so short an axis."""
    return np.asarray(sum(values[..., member::GROUP_SIZE] for member in range(GROUP_SIZE)))


def summarize_belief(state: TrackerState, coordinate: FloatArray) -> BeliefSummary:
    """coordinate: the particles', now or later, (drone_count, axis_count, PARTICLE_COUNT)."""
    weight = _sum_groups(state.weight)
    moment = coordinate * state.weight[:, None]
    mean = _sum_groups(moment) / weight[:, None]
    index = (weight.cumsum(axis=1) < 0.5).sum(axis=1)
    median = mean[np.arange(len(state)), :, index].T
    # The jumps are far apart, so one member stands for each of their groups.
    mean[..., -_JUMP_COUNT // GROUP_SIZE :] = coordinate[..., -_JUMP_COUNT::GROUP_SIZE]
    median[1:] = moment[:, 1:].sum(axis=2).T  # the particles are sorted along the first axis only
    return BeliefSummary(
        mean.swapaxes(0, 1), weight, median, np.vecdot(state.weight, state.depth_db)
    )


class ParticleFilter:
    def __init__(self, sweeps: SweepDatabase, patterns: BeamPatterns) -> None:
        self._patterns, self._dynamics = patterns, sweeps.dynamics
        self._noise = _build_noise_table(len(sweeps.axes))
        self._lower, self._upper = patterns.lower[:, None], patterns.upper[:, None]
        is_redrawn = np.arange(PARTICLE_COUNT) % _REDRAW_PERIOD == _REDRAW_PERIOD // 2
        odds = _REDRAW_PROBABILITY * (_REDRAW_PERIOD - 1)
        self._fade_weight = np.where(is_redrawn, odds, 1).astype(np.float32)
        self._is_redrawn = is_redrawn.astype(np.float32)
        self._is_redrawn[-_JUMP_COUNT:] = self._fade_weight[-_JUMP_COUNT:] = 1

    def predict_belief(self, state: TrackerState, prior: MotionPrior, is_weak: BoolArray) -> None:
        """Apply the prediction step. is_weak: whose level has just dropped."""
        dynamics, row = self._dynamics, state.step % _TABLE_STEPS
        walk, jitter, acceleration, uniform = (table[row] for table in self._noise)
        has_delta, has_anchor = ~np.isnan(prior.delta), ~np.isnan(prior.anchor)
        delta, anchor = np.where(has_delta, prior.delta, 0), np.where(has_anchor, prior.anchor, 0)
        spread = np.where(has_anchor, prior.anchor_spread, self._patterns.widths)
        speed = np.abs(state.estimated_velocity) + dynamics.speed
        noise = np.where(has_delta, prior.noise, _BLIND_NOISE * speed)
        walk_scale = dynamics.persistence**0.5 * noise
        jitter_scale = ((1 - dynamics.persistence) / 2) ** 0.5 * noise
        blind_acceleration = dynamics.acceleration / dynamics.speed * speed

        # With a sensor's delta, the velocity is only the part that it misses.
        decay = np.where(has_delta, _DRIFT_DECAY, _VELOCITY_DECAY).astype(np.float32)
        acceleration_scale = np.where(has_delta, _DRIFT_SCALE * walk_scale, blind_acceleration)
        state.velocity *= decay[..., None]
        state.velocity += acceleration * acceleration_scale[..., None]
        state.coordinate += state.velocity
        state.coordinate += delta[..., None]
        # The bias reverts to zero, but a distant anchor is more likely wrong and pulls less.
        gap = anchor[..., None] - state.coordinate
        pull = has_anchor * np.minimum((walk_scale / spread) ** 2 / 2, _MAX_PULL)
        growth = np.where(has_anchor, prior.bias_growth, 0)
        reach = 9 * np.square(spread)[..., None]
        state.coordinate += gap * (
            pull[..., None] * reach / (gap * gap + reach) - growth[..., None]
        )
        state.coordinate += walk * walk_scale[..., None]
        state.jitter *= JITTER_DECAY
        state.jitter += jitter * jitter_scale[..., None]

        tilt = np.log(1 + 3 * np.square(anchor[..., None] - state.coordinate) / reach)
        tilt *= (np.float32(-2 * _ANCHOR_EXPONENT) * has_anchor)[..., None]
        state.weight *= np.exp(tilt.sum(axis=1))

        is_anchored = has_anchor.all(axis=1)
        state.weight /= state.weight.sum(axis=1, keepdims=True) + 1e-30
        # During an alarm the anchor follows the belief, so the jumps test GPS itself.
        centre = np.where(state.alarm[:, None], state.gps_coordinate, prior.anchor)
        self._add_jumps(state, centre, spread, walk, uniform, is_weak)
        if len(new := np.flatnonzero(np.isnan(state.estimate[:, 0]))):
            anywhere = self._lower + uniform[new] * (self._upper - self._lower)
            nearby = anchor[new, :, None] + walk[new] * spread[new, :, None] / 0.75
            coordinate = np.where(is_anchored[new, None, None], nearby, anywhere)
            self._start_belief(state, new, coordinate, jitter[new])
        state.coordinate.clip(self._lower, self._upper, out=state.coordinate)

        # The depth changes in proportion to itself, or a fade begins or ends and it is redrawn.
        mean_db = self._patterns.depth_mean_db
        change_db = (
            dynamics.depth_change_db
            * (np.vecdot(state.weight, state.depth_db) + mean_db)
            / (2 * mean_db)
        )
        state.covariance[:, 2] += np.square(change_db)
        state.depth_db += self._is_redrawn * (mean_db - state.depth_db)
        state.weight *= self._fade_weight
        state.weight /= state.weight.sum(axis=1, keepdims=True)
        state.covariance[:, 0] += (_FLOOR_SCALE * dynamics.floor_change_db) ** 2

    def switch_velocity_frame(self, state: TrackerState, previous_lead: FloatArray) -> None:
        """Convert the velocities when a sensor's deltas end or begin, and keep their sum."""
        if (is_changed := np.isnan(state.lead) != np.isnan(previous_lead)).any():
            shift = np.where(np.isnan(state.lead), previous_lead, 0)
            converted = np.where(np.isnan(state.lead)[..., None], state.velocity, 0)
            state.velocity[is_changed] = (converted + shift[..., None])[is_changed]

    def _add_jumps(
        self,
        state: TrackerState,
        anchor: FloatArray,
        spread: FloatArray,
        walk: FloatArray,
        uniform: FloatArray,
        is_weak: BoolArray,
    ) -> None:
        """Draw the last particles: near `anchor`, a side lobe away from the belief, or anywhere."""
        near, side = slice(-_JUMP_COUNT, -GROUP_SIZE), slice(-GROUP_SIZE, -1)
        mean = np.matvec(state.coordinate, state.weight)[..., None]
        offset = 2 * uniform - 1
        offset += _SIDE_LOBE_WIDTHS * np.sign(offset)
        side_lobes = mean + offset * self._patterns.widths[:, None]
        anchored = anchor[..., None] + walk[..., near] * (1.5 * spread[..., None])
        state.coordinate[..., near] = np.where(np.isnan(anchored), side_lobes[..., near], anchored)
        state.coordinate[..., side] = side_lobes[..., side]
        state.coordinate[..., -1:] = self._lower + uniform[..., -1:] * (self._upper - self._lower)
        state.jitter[..., -_JUMP_COUNT:] = 0
        probability = np.where(is_weak, _WEAK_JUMP_PROBABILITY, _JUMP_PROBABILITY).astype(
            np.float32
        )
        kept = state.weight[:, :-_JUMP_COUNT]
        kept *= ((1 - probability) / (kept.sum(axis=1) + 1e-30))[:, None]
        share, is_blind = probability[:, None] / GROUP_SIZE, np.isnan(anchor[:, :1])
        state.weight[:, near] = share * np.where(is_blind, _BLIND_SIDE_SHARE, 1)
        state.weight[:, -GROUP_SIZE:] = share * np.where(is_blind, _BLIND_SIDE_SHARE, _SIDE_SHARE)

    def _start_belief(
        self, state: TrackerState, rows: IntArray, coordinate: FloatArray, noise: FloatArray
    ) -> None:
        """Start a flight. The floor belongs to the receiver, so its estimate carries over."""
        order = coordinate[:, :1].argsort(axis=-1)
        state.coordinate[rows] = np.take_along_axis(coordinate, order, axis=-1)
        state.velocity[rows], state.jitter[rows] = noise * np.float32(self._dynamics.speed), 0
        state.floor_db[rows] = state.floor_db[rows].mean(axis=1, keepdims=True)
        state.depth_db[rows], state.weight[rows] = self._patterns.depth_mean_db, 1 / PARTICLE_COUNT
        state.covariance[rows, 0] += _NEW_FLIGHT_STEPS * self._dynamics.floor_change_db**2
        state.covariance[rows, 1:] = 0, self._patterns.depth_std_db**2
        state.estimate[rows] = coordinate.mean(axis=-1)

    def seed_particles(self, state: TrackerState, row: int, strongest: IntArray) -> None:
        """Move every other particle of a drone next to a sweep's `strongest` beams."""
        count = PARTICLE_COUNT // 2
        beams = np.resize(np.append(strongest[:_SEED_BEAM_COUNT], [strongest[0]] * 2), count)
        offset = (self._noise.uniform[0, :, :count] - 0.5) * self._patterns.widths[:, None]
        state.coordinate[row, :, ::2] = self._patterns.centres[:, beams] + offset
        state.weight[row, 1::2] *= 0.5 / state.weight[row, 1::2].sum()
        state.weight[row, ::2] = 0.5 / count
        state.jitter[row, :, ::2] = 0
        state.covariance[row, ::2] += self._patterns.depth_std_db**2

    def seed_jumps(self, state: TrackerState, strongest: IntArray) -> None:
        """Move two jump particles next to each drone's strongest probe."""
        offset = (
            self._noise.uniform[state.step % _TABLE_STEPS, :, :2] - 0.5
        ) * self._patterns.widths[:, None]
        state.coordinate[..., -3:-1] = self._patterns.centres.T[strongest, :, None] + offset

    def update_belief(
        self, state: TrackerState, history: BeamHistory, probes: Probes, level_db: FloatArray
    ) -> FloatArray:
        """Apply the update step, and return each drone's strongest level less its prediction [dB].

        level_db: NaN for a probe that is weaker than all reported ones. Each drone needs a level.
        """
        drone, starts = probes.drone, probes.drone.searchsorted(np.arange(len(state)))
        is_reported = ~np.isnan(level_db)
        depth_db = np.vecdot(state.weight, state.depth_db)
        coordinate = (state.coordinate + state.jitter)[drone].swapaxes(0, 1)
        shape = compute_shape(
            self._patterns.get_gains(coordinate, probes.beams[:, None]), depth_db[drone, None]
        )
        mean_shape = np.vecdot(state.weight[drone], shape)
        strongest_db = np.fmax.reduceat(level_db, starts)
        if (is_first := np.isnan(state.floor_db[:, 0])).any():
            floor_db = strongest_db - depth_db * np.maximum.reduceat(mean_shape, starts)
            state.floor_db[is_first] = floor_db[is_first, None]
            state.covariance[is_first, 0] = _UNKNOWN_VARIANCE

        # Levels are relative to the mean floor, for single precision.
        reference_db = np.vecdot(state.weight, state.floor_db)
        floor_db = state.floor_db - reference_db[:, None]
        offset_db, offset_variance = estimate_offsets(state, history, drone, probes.beams)
        level_db = level_db - reference_db[drone] - offset_db
        predicted_db = depth_db[drone] * mean_shape
        excess_db = strongest_db - reference_db - np.maximum.reduceat(predicted_db, starts)
        misfit = self._patterns.compute_misfit_variance(mean_shape, depth_db[drone])
        variance = state.error_db[drone] ** 2 + offset_variance + misfit + _MIN_ERROR_DB**2
        precision, slack_db = 1 / variance, np.zeros_like(variance)
        if not is_reported.all():
            spread = depth_db[drone] ** 2 * (
                np.vecdot(state.weight[drone], shape * shape) - mean_shape**2
            )
            spread += _project_covariance(state.covariance[drone], mean_shape)
            bound_db = np.fmin.reduceat(level_db + offset_db, starts)[drone] - offset_db
            censored = _approximate_censoring(predicted_db, np.abs(spread), variance, bound_db)
            level_db = np.where(is_reported, level_db, censored[0])
            slack_db = np.where(is_reported, 0, bound_db - level_db)
            precision = np.where(is_reported, precision, censored[1])

        self._condition_particles(state, starts, shape, level_db, precision, floor_db)
        state.floor_db = floor_db + reference_db[:, None]

        probe_weight = state.weight[drone]
        residual = level_db[:, None] - floor_db[drone] - state.depth_db[drone] * shape
        residual_db = np.vecdot(probe_weight, residual)
        spread = np.vecdot(probe_weight, residual * residual) - residual_db**2
        spread += _project_covariance(state.covariance[drone], np.vecdot(probe_weight, shape))
        redundancy = (1 - spread / variance).clip(0.05, 1)
        residuals = Residuals(residual_db + slack_db, is_reported, offset_db, redundancy, misfit)
        learn_errors(state, history, probes, residuals)
        return np.asarray(excess_db)

    def _condition_particles(
        self,
        state: TrackerState,
        starts: IntArray,
        shape: FloatArray,
        level_db: FloatArray,
        precision: FloatArray,
        floor_db: FloatArray,
    ) -> None:
        """Update each particle's weight, depth and `floor_db` in place, and the shared covariance.

        starts: each drone's first probe. shape: (probe_count, PARTICLE_COUNT).
        """
        # The weighted sums over each drone's probes, of the residuals r = y - floor - depth * s.
        matrix = csr_array(
            (precision, np.arange(len(shape)), np.append(starts, len(shape))),
            (len(state), len(shape)),
        )
        sum_s, sum_ss, sum_ys = (
            matrix @ shape,
            matrix @ (shape * shape),
            matrix @ (shape * level_db[:, None]),
        )
        terms = precision * np.stack([np.ones_like(level_db), level_db, level_db**2])
        sum_1, sum_y, sum_yy = np.add.reduceat(terms, starts, axis=1)[..., None]
        sum_r = sum_y - floor_db * sum_1 - state.depth_db * sum_s
        sum_rs = sum_ys - floor_db * sum_s - state.depth_db * sum_ss
        sum_rr = sum_yy - floor_db * (sum_y + sum_r) - state.depth_db * (sum_ys + sum_rs)

        # The Kalman update in information form, with the 2 x 2 matrices written out.
        floor_variance, cross, depth_variance = state.covariance.T[..., None]
        depth_variance = depth_variance + self._is_redrawn * np.float32(
            self._patterns.depth_std_db**2
        )
        prior_determinant = floor_variance * depth_variance - cross * cross
        inverse = 1 / prior_determinant
        floor_information = depth_variance * inverse + sum_1
        cross_information = sum_s - cross * inverse
        depth_information = floor_variance * inverse + sum_ss
        determinant = floor_information * depth_information - cross_information**2
        inverse = 1 / np.maximum(determinant, 1e-5 * floor_information * depth_information)
        floor_step = (depth_information * sum_r - cross_information * sum_rs) * inverse
        depth_step = (floor_information * sum_rs - cross_information * sum_r) * inverse
        misfit_sum = np.abs(sum_rr - floor_step * sum_r - depth_step * sum_rs)
        floor_db += floor_step
        unclipped_db = state.depth_db + depth_step
        state.depth_db = unclipped_db.clip(_MIN_DEPTH_DB, _MAX_DEPTH_DB)
        # Conditioning on the clipped depth moves the floor, and counts as misfit.
        clipped_db = state.depth_db - unclipped_db
        floor_db -= clipped_db * cross_information / floor_information
        misfit_sum += clipped_db**2 / (floor_information * inverse)

        counts = np.diff(starts, append=len(shape)).astype(np.float32)[:, None]
        log_weight = np.log(inverse / prior_determinant) / 2 + np.log(state.weight)
        log_weight -= (_DEGREES_OF_FREEDOM + counts) / 2 * np.log(_DEGREES_OF_FREEDOM + misfit_sum)
        log_weight -= log_weight.max(axis=1, keepdims=True)
        weight = np.exp(np.maximum(log_weight, -25))
        state.weight = weight / weight.sum(axis=1, keepdims=True)
        inverse *= state.weight
        blocks = depth_information, -cross_information, floor_information
        state.covariance = np.stack([np.vecdot(inverse, block) for block in blocks], axis=1)
        state.covariance[:, 1] *= 0.999  # keeps the matrix positive definite

    def resample_particles(self, state: TrackerState) -> None:
        """Sort the particles along the first axis and resample them systematically."""
        drone_count, kept_count = len(state), PARTICLE_COUNT - _JUMP_COUNT
        first = np.arange(drone_count)[:, None] * PARTICLE_COUNT
        order = state.coordinate[:, 0].argsort(axis=1) + first
        tempered = np.exp(_TEMPERING * np.log(state.weight))
        cumulative = tempered.take(order).cumsum(axis=1)
        cumulative *= kept_count / cumulative[:, -1:]
        copies = np.diff((cumulative + 0.5).astype(int), axis=1, prepend=0)
        index = order.ravel().repeat(copies.ravel()).reshape(drone_count, kept_count)
        # The jump particles take their levels and velocity from evenly spaced parents.
        spacing = kept_count // _JUMP_COUNT
        index = np.concatenate([index, index[:, spacing // 2 :: spacing][:, :_JUMP_COUNT]], axis=1)
        weight = (state.weight / tempered).take(index)
        weight[:, kept_count:] = 1e-12
        state.weight = weight / weight.sum(axis=1, keepdims=True)
        state.floor_db, state.depth_db = state.floor_db.take(index), state.depth_db.take(index)
        axis_count = state.coordinate.shape[1]
        shift = first * (axis_count - 1) + np.arange(axis_count) * PARTICLE_COUNT
        index = index[:, None] + shift[..., None]
        state.coordinate, state.jitter = state.coordinate.take(index), state.jitter.take(index)
        state.velocity = state.velocity.take(index)


def _project_covariance(covariance: FloatArray, shape: FloatArray) -> FloatArray:
    """Return the variance of floor + depth * shape."""
    return covariance[:, 0] + shape * (2 * covariance[:, 1] + shape * covariance[:, 2])


def _approximate_censoring(
    mean_db: FloatArray, spread: FloatArray, variance: FloatArray, bound_db: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return a Gaussian level and precision with the effect of "the probe read under bound_db".

    This is one step of expectation propagation. mean_db, spread: the predicted level's moments.
    variance: of the measurement.
    """
    total = spread + variance
    score = ((bound_db - mean_db) / np.sqrt(total)).clip(-4, 4)
    below = ndtr(score)
    hazard = np.exp(-score * score / 2) / (np.float32(np.sqrt(2 * np.pi)) * below)
    shrink = hazard * (hazard + score)
    precision = shrink / (total - shrink * spread) * below / (below + _FAILURE_PROBABILITY)
    return mean_db - np.sqrt(total) / (hazard + score), precision
