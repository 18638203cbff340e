"""Chooses each step's probes within the budget, and the beam to serve.

A token bucket enforces the budget, and the cost per probe rises as its balance falls. Only a sweep
may overdraw it, so total probes <= step_count * budget + beam_count.
"""

from typing import NamedTuple

import numpy as np

from boresight.control.tracking.bayes_filter import GROUP_SIZE, BeliefSummary
from boresight.control.tracking.patterns import BeamPatterns, compute_shape
from boresight.control.tracking.report_errors import estimate_offsets
from boresight.control.tracking.state import PARTICLE_COUNT, BeamHistory, TrackerState
from boresight.models.sweep_database import SweepDatabase
from boresight.radio.types import BoolArray, FloatArray, IntArray

_UNIT_BUDGET_COST_DB = 0.1
_RESERVE_STEPS = 8  # of budget, which the bucket aims to hold
_MAX_RESERVES = 8.0  # bounds the burst after a period of few probes
_COST_LEARNING_RATE = 2e-3
_LOG_COST_RANGE = (-14.0, 5.0)


class ProbeBudget(NamedTuple):
    """Each drone's probe allowance and cost per probe [dB] for this step."""

    can_sweep: BoolArray
    max_probes: FloatArray
    cost_db: FloatArray


def refill_budget(state: TrackerState, sweep_size: int, limit: FloatArray) -> ProbeBudget:
    """Add one step's tokens, and return the allowance. limit: an additional cap on probes."""
    budget = state.budget
    balance = state.token_balance = state.token_balance + budget
    # A negative balance still allows ceil(budget) - 1 probes, and at least 1, to keep the link.
    max_probes = np.maximum(np.maximum(balance // 1, np.ceil(budget) - 1), 1)
    surplus = np.maximum(balance, 0) / (_RESERVE_STEPS * budget) - 1
    cost_db = _UNIT_BUDGET_COST_DB / budget**2 * np.exp(state.log_cost_offset - surplus)
    cost_db = np.where(budget >= limit, 0, cost_db)  # unspent tokens could never be used
    return ProbeBudget(
        (balance >= 0) & (limit >= sweep_size), np.minimum(max_probes, limit), cost_db
    )


def consume_budget(state: TrackerState, probe_count: IntArray) -> None:
    reserve = _RESERVE_STEPS * state.budget
    state.token_balance = np.minimum(state.token_balance - probe_count, _MAX_RESERVES * reserve)
    deficit = np.minimum(1 - state.token_balance / reserve, 1)
    state.log_cost_offset = (state.log_cost_offset + _COST_LEARNING_RATE * deficit).clip(
        *_LOG_COST_RANGE
    )


MAX_PLANNED_PROBES = 16
# By axis count: the radius of the candidate probes and of the candidate serving beams, in strides.
_RADII = {1: (7, 4), 2: (2.3, 1.5)}
_STRIDES_PER_WIDTH = {1: 6, 2: 3}
_SERVING_STRIDES_PER_WIDTH = 16
_OUTER_SAMPLES = [0, -3, -2, -1]  # the ends of the sorted particles, and the jumps
_MAX_ERROR_WIDTHS = 1.0  # the loss saturates beyond the main lobe
_OFFSET_PENALTY = 3.0  # an offset repeats in every step, so it costs more than random error
_EXACT_INFORMATION_WEIGHT = 0.01
_MIN_SELECTING_PROBES = 2
_SCATTER_WIDTHS = 0.04
_RIPPLE_SCALE = 1.5  # of a beam's deviation from its pattern, relative to the misfit at the peak
_RIPPLE_SHAPE = (61, 32, PARTICLE_COUNT // GROUP_SIZE)  # steps, candidates and samples
_MIN_DEPTH_SHARE = 0.6


def _build_stencil(radius: float, axis_count: int) -> IntArray:
    """Return the grid's offsets within `radius`, nearest first, (axis_count, 1, count)."""
    offsets = np.indices([2 * int(radius) + 1] * axis_count).reshape(axis_count, -1) - int(radius)
    distance = np.linalg.norm(offsets, axis=0)
    return np.asarray(
        offsets[:, None, distance.argsort(kind="stable")[: (distance <= radius).sum()]]
    )


class ProbePlanner:
    def __init__(self, patterns: BeamPatterns) -> None:
        self._patterns, axis_count = patterns, len(patterns.axes)
        self._probe_stencil, self._serving_stencil = (
            _build_stencil(radius, axis_count) for radius in _RADII[axis_count]
        )
        self._widths = patterns.widths[:, None]
        self._stride = np.maximum(self._widths / _STRIDES_PER_WIDTH[axis_count], 1)
        self._serving_stride = np.maximum(self._widths // _SERVING_STRIDES_PER_WIDTH, 1).astype(int)
        self._ripple = np.random.default_rng(0).standard_t(3, _RIPPLE_SHAPE).astype(np.float32)

    def compute_levels(self, belief: BeliefSummary, beams: IntArray) -> FloatArray:
        """Return the levels above the floor [dB], (drone_count, beam_count, sample_count)."""
        gain = self._patterns.get_gains(belief.coordinate[:, :, None], beams[..., None])
        depth_db = belief.depth_db[:, None, None]
        level_db = compute_shape(gain, depth_db)
        level_db *= depth_db
        return level_db

    def find_central_beams(self, belief: BeliefSummary) -> IntArray:
        return self._patterns.to_beams(self._patterns.find_nearest_indices(belief.median))

    def rank_serving_beams(
        self, belief: BeliefSummary, extra_beams: IntArray
    ) -> tuple[IntArray, FloatArray]:
        """Return `extra_beams` and the beams around the median, and their expected levels [dB]."""
        centre = self._patterns.find_nearest_indices(belief.median)[..., None]
        beams = self._patterns.to_beams(
            centre + self._serving_stencil * self._serving_stride[..., None]
        )
        beams = np.concatenate([extra_beams, beams], axis=1)
        return beams, np.matvec(self.compute_levels(belief, beams), belief.weight)

    def plan_probes(
        self,
        state: TrackerState,
        history: BeamHistory,
        belief: BeliefSummary,
        budget: ProbeBudget,
        is_selecting: BoolArray,
        first_beam: IntArray,
    ) -> IntArray:
        """Return probes in greedy order, (drone_count, depth), padded with -1.

        A probe's gain is the expected loss that it removes by narrowing the belief, as in an
        ensemble Kalman filter.
        is_selecting: who serves the strongest probe, and so also gains from a stronger one.
        first_beam: a probe that is required, or -1.
        """
        drones = np.arange(len(state))
        # A depth near zero may also mean that the probes miss the lobe.
        min_depth_db = _MIN_DEPTH_SHARE * self._patterns.depth_mean_db
        belief = belief._replace(depth_db=np.maximum(belief.depth_db, min_depth_db))
        # A selection fails in the belief's tails, which so few samples do not reach.
        ripple = self._ripple[state.step % len(self._ripple)]
        scatter = ripple[:, -len(self._widths) :].swapaxes(0, 1) * self._widths[..., None]
        scatter *= (np.float32(_SCATTER_WIDTHS) * is_selecting)[:, None]
        belief = belief._replace(coordinate=belief.coordinate + scatter)
        error = (belief.coordinate - belief.median[..., None]) / self._widths[..., None]
        beams = self._list_candidates(belief, error, is_selecting, first_beam)
        level_db = self.compute_levels(belief, beams)
        mean_db, root = np.matvec(level_db, belief.weight), np.sqrt(belief.weight)

        # Rows: the candidates' levels, then the direction. Columns: independent sources of error.
        count, depth_db = beams.shape[1], belief.depth_db[:, None]
        factor = np.zeros((len(state), count + len(error), root.shape[1] + 2), np.float32)
        np.multiply(level_db - mean_db[..., None], root[:, None], out=factor[:, :count, :-2])
        error = error.clip(-_MAX_ERROR_WIDTHS, _MAX_ERROR_WIDTHS).swapaxes(0, 1)
        error -= np.matvec(error, belief.weight)[..., None]
        loss_scale = np.where(is_selecting, _EXACT_INFORMATION_WEIGHT, 1)[:, None] * depth_db
        factor[:, count:, :-2] = error * (root * np.sqrt(loss_scale))[:, None]
        floor_variance, cross, depth_variance = state.covariance.T[..., None]
        floor_std = np.sqrt(np.where(np.isnan(state.floor_db[:, :1]), 100, floor_variance))
        factor[:, :count, -2] = floor_std + cross / floor_std * mean_db / depth_db
        factor[:, :count, -1] = (
            np.sqrt(np.abs(depth_variance - (cross / floor_std) ** 2)) * mean_db / depth_db
        )
        variance = np.vecdot(factor[:, :count], factor[:, :count])
        variance += self._patterns.compute_misfit_variance(mean_db / depth_db, depth_db)
        variance += _OFFSET_PENALTY * estimate_offsets(state, history, drones[:, None], beams)[1]
        variance += state.error_db[:, None] ** 2
        covariance = factor[:, count:] @ factor[:, :count].mT

        shortfall_db = None
        if is_selecting.any():
            ripple_db = _RIPPLE_SCALE * self._patterns.peak_misfit_db
            shortfall_db = level_db + ripple_db * ripple[:, :count]
        search = _GreedySearch(
            drones,
            beams,
            factor,
            variance,
            covariance,
            np.zeros_like(variance),
            belief.weight * is_selecting[:, None],
            shortfall_db,
        )
        return _select_greedily(search, budget, first_beam >= 0)

    def _list_candidates(
        self,
        belief: BeliefSummary,
        error: FloatArray,
        is_selecting: BoolArray,
        first_beam: IntArray,
    ) -> IntArray:
        """Return a stencil around the median, as wide as the belief, and beams at its tails."""
        stride = np.where(is_selecting, self._serving_stride, self._stride)
        spread = np.vecdot(np.abs(error), belief.weight) * self._widths
        stride = np.maximum(stride, 2 * spread / self._probe_stencil.max())[..., None]
        centre = self._patterns.find_nearest_indices(belief.median)[..., None]
        stencil = centre + (self._probe_stencil * stride).round().astype(int)
        tails = self._patterns.find_nearest_indices(belief.coordinate[..., _OUTER_SAMPLES])
        beams = self._patterns.to_beams(np.concatenate([stencil, tails], axis=-1))
        beams[:, 0] = np.where(first_beam >= 0, first_beam, beams[:, 0])
        return beams


class _GreedySearch(NamedTuple):
    """The arrays of the drones that are still choosing probes."""

    drones: IntArray
    beams: IntArray  # (drone_count, candidate_count)
    factor: FloatArray
    variance: FloatArray  # of each candidate's report, given the chosen probes
    covariance: FloatArray  # of that report with the direction
    penalty: FloatArray  # infinite for a chosen beam
    selection_weight: FloatArray
    shortfall_db: FloatArray | None  # by sample: a candidate's level above the strongest probe's


def _select_greedily(search: _GreedySearch, budget: ProbeBudget, is_forced: BoolArray) -> IntArray:
    depth, count = min(int(budget.max_probes.max()), MAX_PLANNED_PROBES), search.beams.shape[1]
    plans = np.full((len(search.drones), depth), -1)
    columns: list[FloatArray] = []  # of the pivoted Cholesky factor of the covariance
    for rank in range(depth):
        gain_db = np.square(search.covariance).sum(axis=1) / search.variance - search.penalty
        if search.shortfall_db is not None:
            gain_db += np.matvec(search.shortfall_db, search.selection_weight)
        best = gain_db.argmax(axis=1)
        if rank:
            is_active = gain_db.max(axis=1) >= budget.cost_db[search.drones]
            is_active |= (rank < _MIN_SELECTING_PROBES) & (search.selection_weight[:, 0] > 0)
            is_active &= budget.max_probes[search.drones] > rank
            if not is_active.any():
                break
            if not is_active.all():
                search = _GreedySearch(*(None if a is None else a[is_active] for a in search))  # type: ignore[arg-type]
                best, columns = best[is_active], [column[is_active] for column in columns]
        else:
            best[is_forced] = 0
        rows = np.arange(len(best))
        chosen = plans[search.drones, rank] = search.beams[rows, best]
        search.penalty[search.beams == chosen[:, None]] = np.inf
        column = np.matvec(search.factor, search.factor[rows, best])
        for earlier in columns:
            column -= earlier * earlier[rows, best, None]
        column /= np.sqrt(search.variance[rows, best, None])
        columns.append(column)
        np.maximum(search.variance - column[:, :count] ** 2, 1e-3, out=search.variance)
        search.covariance[...] -= column[:, count:, None] * column[:, None, :count]
        if (shortfall_db := search.shortfall_db) is not None:
            shortfall_db -= shortfall_db[rows, best, None]
            np.maximum(shortfall_db, 0, out=shortfall_db)
    return plans


def select_fixed_subset(sweeps: SweepDatabase, size: int) -> IntArray:
    """Return the `size` beams whose strongest is nearest to the best beam in the stored sweeps."""
    level_db, beams = sweeps.level_db, list[int]()
    for _ in range(min(size, sweeps.beam_count)):
        mean_db = level_db.mean(axis=0)
        mean_db[beams] = -np.inf
        beams.append(int(mean_db.argmax()))
        level_db = np.maximum(level_db, level_db[:, beams[-1], None])
    return np.array(beams)
