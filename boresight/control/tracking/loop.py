"""The tracking step for a batch of drones: propose probes, update the belief, choose the beam."""

from functools import lru_cache

import numpy as np

from boresight.control.tracking import bayes_filter, motion
from boresight.control.tracking.bayes_filter import ParticleFilter, summarize_belief
from boresight.control.tracking.motion import DriftMonitor, Forecast
from boresight.control.tracking.patterns import BeamPatterns
from boresight.control.tracking.probe_planner import (
    ProbePlanner,
    consume_budget,
    refill_budget,
    select_fixed_subset,
)
from boresight.control.tracking.report_errors import is_exact
from boresight.control.tracking.settings import TrackerSettings
from boresight.control.tracking.state import BeamHistory, Probes, TrackerState
from boresight.models.sweep_database import SweepDatabase
from boresight.radio.lobes import list_beam_indices
from boresight.radio.metrics import rank_beams
from boresight.radio.types import BoolArray, FloatArray, IntArray

_WEAK_DB = 3.0
_LOST_DB = 8.5
_DROP_MARGIN = 2.0  # in standard deviations of the measurement error
_FAILED_REPORT_DB = 3.0  # two consecutive failed reports start a search, and three a sweep
_DRIFT_SWEEP_FRACTION = 0.1
_MAX_FULL_SWEEP_BEAMS = 256  # a larger codebook's sweep skips beams whose lobes overlap
_SWEEP_BEAMS_PER_WIDTH = 2
_SCAN_CONTRAST = 0.65  # of the typical depth, between two probes of a scan that has found the lobe
_MAX_UPDATE_PROBES = 64  # the strongest of a sweep
_MAX_RANGE_DB = 30.0  # of a report's levels
_MAX_LEVEL_CHANGE_DB = 50.0  # a larger one is a change of the receiver's gain or unit
_LEAD_DECAY = 0.9
_EXACT_MARGIN_DB = 1.0  # by which an unprobed beam must be expected to beat an exact probe


@lru_cache(maxsize=16)
def _build_components(sweeps: SweepDatabase) -> tuple[BeamPatterns, ParticleFilter, ProbePlanner]:
    patterns = BeamPatterns(sweeps)
    return patterns, ParticleFilter(sweeps, patterns), ProbePlanner(patterns)


def get_patterns(sweeps: SweepDatabase) -> BeamPatterns:
    return _build_components(sweeps)[0]


class TrackingLoop:
    """Each drone is a row of `state`. A step's `rows` must be unique, and beams are zero-based.

    requires_gps: whether missing fixes raise the drift alarm.
    """

    def __init__(
        self, sweeps: SweepDatabase, settings: TrackerSettings, requires_gps: bool = True
    ) -> None:
        self._sweeps, self._settings = sweeps, settings
        self.patterns, self._filter, self._planner = _build_components(sweeps)
        self._drift = DriftMonitor(sweeps, self.patterns.widths, requires_gps)
        self._sizes = {"axes": len(sweeps.axes), "beams": sweeps.beam_count}
        self.state = TrackerState.create(0, **self._sizes)
        self._history = BeamHistory.create(0, **self._sizes)
        is_large = sweeps.beam_count > _MAX_FULL_SWEEP_BEAMS
        self.sweep_beams = self._list_spaced_beams(
            is_large * self.patterns.widths / _SWEEP_BEAMS_PER_WIDTH
        )
        # A scan starts with the beams that are strongest on average.
        scan_beams = self._list_spaced_beams(self.patterns.widths)
        mean_power = (10 ** (sweeps.level_db[:, scan_beams] / 10)).mean(axis=0)
        self._scan_beams, self._fixed_subset = scan_beams[rank_beams(mean_power)], np.empty(0, int)

    def _list_spaced_beams(self, spacing: FloatArray) -> IntArray:
        stride = np.maximum(spacing // 1, 1)
        return np.flatnonzero(
            (list_beam_indices(self._sweeps.axes) % stride == stride // 2).all(axis=1)
        )

    def add_drones(self, budgets: FloatArray) -> None:
        added = TrackerState.create(len(budgets), **self._sizes)
        added.budget = np.minimum(budgets, self._sweeps.beam_count, dtype=float)
        added.row = len(self.state) + np.arange(len(budgets))
        self.state = self.state.concatenate_rows(added)
        self._history = self._history.concatenate_rows(
            BeamHistory.create(len(budgets), **self._sizes)
        )
        if self._settings.fixed_probes and len(budgets):
            self._fixed_subset = select_fixed_subset(self._sweeps, int(self.state.budget.max()))

    def keep_drones(self, rows: IntArray) -> None:
        if len(rows) < len(self.state):
            self.state, self._history = self.state.take_rows(rows), self._history.take_rows(rows)
            self.state.row = np.arange(len(rows))

    def start_flight(self, rows: IntArray) -> None:
        self.state.start_flight(rows)
        self._history.start_flight(rows)

    def propose_beams(
        self,
        rows: IntArray,
        position_m: FloatArray,
        forecast: Forecast | None = None,
        limit: FloatArray | float = np.inf,
    ) -> Probes:
        """position_m: (len(rows), 3); NaN without a fix. limit: caps this step's probes."""
        if not len(rows):
            return Probes(np.empty(0, int), np.empty(0, int))
        limit = np.minimum(limit, np.full(len(rows), self._settings.max_probes or np.inf))
        with self.state.edit_rows(rows) as state:
            state.step += 1
            previous_lead = state.lead
            prior = motion.estimate_motion(
                state, self._sweeps, self.patterns.widths, position_m, forecast
            )
            self._filter.switch_velocity_frame(state, previous_lead)
            # A sensor's first estimate ends a search, and the belief restarts around it.
            is_anchored = ~np.isnan(prior.anchor).any(axis=1) & np.isnan(previous_lead[:, 0])
            state.estimate[is_anchored & (~state.is_located | (state.scan_count > 0))] = np.nan
            state.scan_count[is_anchored] = 0
            self._filter.predict_belief(state, prior, state.drop_db > _WEAK_DB)
            state.is_located |= is_anchored
            probes = self._plan_probes(state, limit)
            consume_budget(state, probes.count_by_drone(len(state)))
        return probes

    def observe_levels(self, rows: IntArray, probes: Probes, level_db: FloatArray) -> IntArray:
        """Return each drone's beam to serve `delay_steps` later.

        level_db: of each probe; NaN if it failed or was not reported, and -inf for a power of 0.
        """
        if not len(rows):
            return np.empty(0, int)
        with self.state.edit_rows(rows) as state:
            is_finite = np.isfinite(level_db)
            has_signal = probes.select(is_finite).count_by_drone(len(state)) > 0
            strongest = np.full(len(state), -1)
            is_sweep = probes.count_by_drone(len(state)) >= len(self.sweep_beams)
            if not has_signal.all():
                is_zero = probes.select(level_db == -np.inf).count_by_drone(len(state)) > 0
                with state.edit_rows(np.flatnonzero(~has_signal)) as silent:
                    self._record_empty_report(silent, is_zero[~has_signal])
                probes, mask = probes.select_drones(has_signal)
                level_db = level_db[mask]
            if has_signal.any():
                with state.edit_rows(np.flatnonzero(has_signal)) as active:
                    strongest[has_signal] = self._update_state(active, probes, level_db)
            served = self._select_serving_beams(state, strongest, is_sweep)
            state.serving_beam = served.copy()
        return served

    def get_fallback_beams(self, rows: IntArray) -> IntArray:
        """Return the beams to serve when a report cannot be used."""
        if not len(rows):
            return np.empty(0, int)
        return self._select_serving_beams(
            self.state.take_rows(rows), np.full(len(rows), -1), np.zeros(len(rows), bool)
        )

    def rank_beams(self, rows: IntArray, count: int) -> IntArray:
        """Return the beams with the highest expected levels at the serving step, best first."""
        state = self.state.take_rows(rows)
        belief = summarize_belief(state, self._extrapolate_particles(state))
        beams, level_db = self._planner.rank_serving_beams(belief, state.serving_beam[:, None])
        level_db[:, 0] = np.inf
        is_repeat = np.tril(beams[:, :, None] == beams[:, None], -1).any(axis=2)
        order = np.where(is_repeat, np.inf, -level_db).argsort(axis=1, kind="stable")
        return np.take_along_axis(beams, order[:, :count], axis=1)

    def _is_selecting(self, state: TrackerState) -> BoolArray:
        """Return who serves the strongest probe: exact and current levels outrank the patterns."""
        return is_exact(state) & (
            not self._settings.delay_steps and not self._settings.fixed_probes
        )

    def _plan_probes(self, state: TrackerState, limit: FloatArray) -> Probes:
        beam_count, max_age = self._sweeps.beam_count, self._settings.max_report_age_steps
        belief = summarize_belief(state, state.coordinate + state.jitter)
        state.predicted_beam = self._planner.find_central_beams(belief)
        budget = refill_budget(state, len(self.sweep_beams), limit)
        if self._settings.fixed_probes:
            is_used = (
                np.arange(len(self._fixed_subset)) < np.minimum(state.budget, limit)[:, None] // 1
            )
            drone, rank = is_used.nonzero()
            return Probes(drone, self._fixed_subset[rank])

        is_selecting, first_beam = self._is_selecting(state), np.full(len(state), -1)
        if max_age is not None:  # the beam that is to be served needs a recent report
            intended = self._select_serving_beams(state)
            is_stale = state.step - self._history.report_step[state.row, intended] > max_age
            first_beam = np.where(is_stale & ~is_selecting, intended, -1)
        plans = self._planner.plan_probes(
            state, self._history, belief, budget, is_selecting, first_beam
        )
        is_drift_due = state.alarm & (state.steps_to_drift_sweep <= 0)
        needs_sweep = ~state.is_located | is_drift_due | (state.drop_db > _LOST_DB)
        is_sweep = needs_sweep & budget.can_sweep
        self._replace_with_scan(state, plans, needs_sweep & ~is_sweep, budget.max_probes)
        is_full = np.minimum(state.budget, limit) >= beam_count
        drone, rank = ((plans >= 0) & ~(is_sweep | is_full)[:, None]).nonzero()
        drones, beams = [drone], [plans[drone, rank]]
        for mask, swept in ((is_sweep & ~is_full, self.sweep_beams), (is_full, range(beam_count))):
            if len(sweeping := np.flatnonzero(mask)):
                drones.append(sweeping.repeat(len(swept)))
                beams.append(np.tile(swept, len(sweeping)))
        order = (drone := np.concatenate(drones)).argsort(kind="stable")
        return Probes(drone[order], np.concatenate(beams)[order])

    def _replace_with_scan(
        self, state: TrackerState, plans: IntArray, is_lost: BoolArray, max_probes: FloatArray
    ) -> None:
        """Spread a sweep over several steps, for drones with no sensor and many lobes to search."""
        is_due = is_lost & np.isnan(state.lead[:, 0]) & (len(self._scan_beams) > 2 * max_probes)
        if len(rows := np.flatnonzero(is_due | (state.scan_count > 0))):
            ranks = np.arange(min(plans.shape[1], len(self._scan_beams)))
            beams = self._scan_beams.take(state.scan_count[rows, None] + ranks, mode="wrap")
            plans[rows] = -1
            plans[rows, : len(ranks)] = np.where(ranks < max_probes[rows, None], beams, -1)
            state.scan_count[rows] += (plans[rows] >= 0).sum(axis=1)

    def _update_state(self, state: TrackerState, probes: Probes, level_db: FloatArray) -> IntArray:
        """Apply reports that each have a finite level, and return their strongest beams."""
        is_reported, drones = ~np.isnan(level_db), np.arange(len(state))
        reported, starts = probes.select(is_reported), probes.drone.searchsorted(drones)
        self._history.report_step[state.row[reported.drone], reported.beams] = state.step[
            reported.drone
        ]
        strongest_db = np.fmax.reduceat(level_db, starts)
        is_serving = probes.beams == state.serving_beam[probes.drone]
        score_db = level_db + self._settings.switch_cost_db * is_serving
        is_strongest = score_db == np.fmax.reduceat(score_db, starts)[probes.drone]
        strongest = probes.beams[is_strongest][probes.drone[is_strongest].searchsorted(drones)]
        level_db = np.maximum(level_db, (strongest_db - _MAX_RANGE_DB)[probes.drone])

        # A report of the usual maximum size omits the weakest probes; in a shorter one they failed.
        sizes = reported.count_by_drone(len(state))
        state.max_report_size = np.maximum(state.max_report_size, sizes)
        is_used = is_reported | (sizes == state.max_report_size)[probes.drone]
        counts = np.diff(starts, append=len(level_db))
        is_sweep = counts >= len(self.sweep_beams)
        contrast_db = strongest_db - np.fmin.reduceat(level_db, starts)
        is_found = (state.scan_count > 0) & (
            contrast_db > _SCAN_CONTRAST * self.patterns.depth_mean_db
        )
        state.scan_count[is_found | is_sweep | (state.scan_count >= len(self._scan_beams))] = 0
        for row in np.flatnonzero(is_sweep | is_found | (counts > _MAX_UPDATE_PROBES)).tolist():
            order = starts[row] + np.argsort(-level_db[starts[row] :][: counts[row]], kind="stable")
            self._filter.seed_particles(state, row, probes.beams[order[: sizes[row]]])
            is_used[order[_MAX_UPDATE_PROBES:]] = False

        self._filter.seed_jumps(state, strongest)
        peak_db = state.floor_db[:, 0] + state.depth_db[:, 0]
        if (is_rescaled := np.abs(strongest_db - peak_db) > _MAX_LEVEL_CHANGE_DB).any():
            state.floor_db[is_rescaled] = np.nan
        excess_db = self._filter.update_belief(
            state, self._history, probes.select(is_used), level_db[is_used].astype(np.float32)
        )
        self._filter.resample_particles(state)
        estimate = summarize_belief(state, state.coordinate).median.T
        motion.update_velocity(state, estimate, self.patterns.widths)
        self._drift.update_alarm(state, estimate - state.gps_coordinate)

        # If a search or a sweep found nothing better, the link itself has faded.
        is_faded = is_sweep | is_found | (state.drop_db > _WEAK_DB)
        state.drop_db = np.where(is_faded, 0, -excess_db - _DROP_MARGIN * state.error_db)
        state.drop_db[is_rescaled & (strongest_db < peak_db) & ~is_sweep] = 2 * _LOST_DB
        state.is_located[:] = True
        period = (len(self.sweep_beams) / (_DRIFT_SWEEP_FRACTION * state.budget)).astype(np.float32)
        countdown = np.where(is_sweep, period, state.steps_to_drift_sweep - 1)
        state.steps_to_drift_sweep = np.where(state.alarm, countdown, 0)
        return np.asarray(strongest)

    def _record_empty_report(self, state: TrackerState, is_zero: BoolArray) -> None:
        """is_zero: whether a probe measured 0, which is a lost link; else all probes failed."""
        penalty_db = _FAILED_REPORT_DB + np.float32(_LOST_DB) * is_zero
        state.drop_db = np.maximum(state.drop_db, 0) + penalty_db
        self._filter.resample_particles(state)
        self._drift.update_alarm(state, np.full_like(state.bias_beams, np.nan))

    def _extrapolate_particles(self, state: TrackerState) -> FloatArray:
        if not (delay_steps := self._settings.delay_steps):
            return state.coordinate + state.jitter
        step_count = (1 - _LEAD_DECAY**delay_steps) / (1 - _LEAD_DECAY)
        lead = np.where(np.isnan(state.lead), 0, state.lead)[..., None]
        coordinate = state.coordinate + step_count * (state.velocity + lead)
        coordinate += bayes_filter.JITTER_DECAY**delay_steps * state.jitter
        return coordinate.clip(self.patterns.lower[:, None], self.patterns.upper[:, None])

    def _select_serving_beams(
        self,
        state: TrackerState,
        strongest: IntArray | None = None,
        is_sweep: BoolArray | None = None,
    ) -> IntArray:
        """Return the beams with the best expected level when served, less the switch cost.

        strongest: each drone's strongest probe, or -1 without a report. None ignores the reports.
        """
        belief = summarize_belief(state, self._extrapolate_particles(state))
        previous = np.where(state.serving_beam < 0, state.predicted_beam, state.serving_beam)
        measured = previous if strongest is None else np.where(strongest < 0, previous, strongest)
        beams, level_db = self._planner.rank_serving_beams(
            belief, np.stack([previous, measured], 1)
        )
        if strongest is None or is_sweep is None:
            is_selecting = np.zeros(len(state), bool)
        else:
            is_selecting = self._is_selecting(state) & (strongest >= 0)
            # An exact probe is served unless all probes have missed the peak. No sweep misses it.
            level_db[:, 1] += is_selecting * np.where(is_sweep, 2 * _MAX_RANGE_DB, _EXACT_MARGIN_DB)
            if (max_age := self._settings.max_report_age_steps) is not None:
                age = state.step[:, None] - self._history.report_step[state.row[:, None], beams]
                level_db[(age > max_age) & (beams != measured[:, None])] = -np.inf
            if is_selecting.any():  # the other exact probes are known to be weaker
                is_probed = (
                    self._history.report_step[state.row[:, None], beams] == state.step[:, None]
                )
                level_db[is_probed & is_selecting[:, None] & (beams != measured[:, None])] = -np.inf
        level_db[:, 0] += self._settings.switch_cost_db * (
            (state.serving_beam >= 0) & ~is_selecting
        )
        return np.asarray(beams[np.arange(len(state)), level_db.argmax(axis=1)])
