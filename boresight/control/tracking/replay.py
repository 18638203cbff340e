"""Replays recorded sweeps through the tracker and the baselines, revealing only their reports.

A shard is a sequence of whole flights. All shards and budgets advance as one batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from boresight.control.reports import to_level_db
from boresight.control.tracking.baselines import (
    FILTER_COEFFICIENTS,
    SimulatedReports,
    build_offsets,
    replay_fixed_subset,
    replay_neighbours,
)
from boresight.control.tracking.live import (
    get_sweep_database,
    list_predictor_inputs,
    select_predictor_inputs,
)
from boresight.control.tracking.loop import TrackingLoop, get_patterns
from boresight.control.tracking.motion import Forecast
from boresight.control.tracking.scores import TOP_K, ReplayResult
from boresight.control.tracking.settings import TrackerSettings, require_budget
from boresight.data.recording import Recording, Sensor
from boresight.data.unreported_beams import complete_sweeps
from boresight.errors import BoresightError
from boresight.models.beam_model import BeamModel
from boresight.models.forecast import RecordingForecast
from boresight.models.sweep_database import LONG_TERM_STEPS, SweepDatabase
from boresight.models.training.splits import HELD_OUT_FOLD
from boresight.progress import track_progress
from boresight.radio.link import LinkBudget
from boresight.radio.metrics import to_db
from boresight.radio.reports import ReportConditions
from boresight.radio.types import IntArray

_SHARD_STEPS = 3 * LONG_TERM_STEPS  # so that the slow drift average and the probe cost converge
_FORECAST_BATCH_LEVELS = 2**20
_REFERENCE_BEAM_COUNT = 64  # the neighbour baselines' periods grow with the codebook
_REFERENCE_WIDTH_BEAMS = 6.0  # and their offsets with the lobe


@dataclass(frozen=True)
class TrackerComparison:
    """Flights with full sweeps, and for each row the fold that the tracker must not have seen."""

    model: BeamModel
    recording: Recording
    fold: IntArray
    conditions: ReportConditions
    settings: TrackerSettings
    _forecasts: dict[tuple[Sensor, ...], RecordingForecast | None] = field(
        default_factory=dict, init=False
    )

    @classmethod
    def from_recording(
        cls,
        model: BeamModel,
        recording: Recording,
        warnings: list[str],
        conditions: ReportConditions,
        settings: TrackerSettings,
    ) -> Self:
        has_gps_map = get_sweep_database(model).gps is not None
        recording, site_warnings = model.validate_recording(recording, uses_gps=has_gps_map)
        recording, estimate_warnings = complete_sweeps(recording)
        power = recording.get_full_powers()
        if power is None or not np.isfinite(power).all(axis=1).any():
            message = f"{recording.source} has no powers for every beam, so no probe can be played."
            raise BoresightError("no_powers", message, "Use flights with full sweeps.", "data")
        warnings += [*estimate_warnings, *site_warnings]
        if has_gps_map and "gps" not in recording.sensors:
            warnings.append("The data has no GPS, so the tracker ran without it.")
        recording, fold = model.select_held_out(recording, warnings)
        if np.bincount(recording.segment).max() <= settings.delay_steps:
            message = f"No flight is longer than the delay of {settings.delay_steps} steps."
            raise BoresightError("too_little_data", message, "Use longer flights.", "data")
        return cls(model, recording, fold, conditions, settings)

    @cached_property
    def _reports(self) -> SimulatedReports:
        power = self.recording.get_full_powers()
        assert power is not None
        level_db = self.conditions.add_error(to_level_db(power.astype(float)).astype(np.float32))
        return SimulatedReports(level_db, self.recording.segment, self.conditions)

    def build_link_budget(
        self, snr_db: float, bandwidth_hz: float, outage_snr_db: float, probe_share: float
    ) -> LinkBudget:
        """snr_db: of the best beam, as a median over the rows; it sets the noise level."""
        power = self.recording.get_full_powers()
        assert power is not None
        noise_db = float(np.nanmedian(to_db(power.max(axis=1)))) - snr_db
        return LinkBudget(noise_db, bandwidth_hz, outage_snr_db, probe_share)

    def run_tracker(self, budgets: Sequence[float]) -> list[ReplayResult]:
        """Return one replay per budget, which it never exceeds."""
        for budget in budgets:
            require_budget(budget)
        recording, shape = self.recording, (len(budgets), len(self.recording))
        (served, counts), ranked = np.zeros((2, *shape), int), np.zeros((*shape, TOP_K), int)
        alarm, (bias_beams, error_db) = np.zeros(shape, bool), np.zeros((2, *shape))
        position_m = recording.valid_position_m
        position_m = np.full((len(recording), 3), np.nan) if position_m is None else position_m
        is_start = np.diff(recording.segment, prepend=-1) > 0
        for sweeps, fold_rows in self._split_folds():
            loop = TrackingLoop(sweeps, self.settings, requires_gps="gps" in recording.sensors)
            forecast = self._summarize_forecast(sweeps)
            offsets, lengths = _assign_shards(recording.segment[fold_rows], len(budgets))
            loop.add_drones(shard_budgets := np.resize(budgets, len(lengths)).astype(float))
            # A live loop may exceed its budget by a sweep temporarily; a finite replay may not.
            reserve = np.ceil(shard_budgets / 2)
            remaining = np.floor(shard_budgets * lengths) - reserve * lengths
            for step in track_progress(range(lengths.max()), "Tracking"):
                drones = np.flatnonzero(step < lengths)
                rows = fold_rows[offsets[drones] + step]
                index = drones % len(budgets), rows
                if is_start[rows].any():
                    loop.start_flight(drones[is_start[rows]])
                remaining += reserve
                prior = forecast and Forecast(*(column[rows] for column in forecast))
                probes = loop.propose_beams(drones, position_m[rows], prior, remaining[drones])
                counts[index] = probes.count_by_drone(len(drones))
                remaining[drones] -= counts[index]
                level_db = self._reports.read_probes(rows, *probes)
                served[index] = loop.observe_levels(drones, probes, level_db)
                ranked[index] = loop.rank_beams(drones, TOP_K)
                state = loop.state
                alarm[index], error_db[index] = state.alarm[drones], state.error_db[drones]
                bias_beams[index] = state.bias_beams[
                    drones, np.abs(state.bias_beams[drones]).argmax(1)
                ]
        columns = zip(served, counts, ranked, alarm, bias_beams, error_db, strict=True)
        return [ReplayResult(recording, self.settings.delay_steps, *fields) for fields in columns]

    def run_baselines(self, budget: float, sweep_period_steps: int) -> dict[str, ReplayResult]:
        """Return each baseline's replay. One with several variants gives its best on this data."""
        sweeps, reports = get_sweep_database(self.model), self._reports
        axes, scale = sweeps.axes, max(sweeps.beam_count / _REFERENCE_BEAM_COUNT, 1)
        gap = max(round(2 * float(get_patterns(sweeps).widths.min()) / _REFERENCE_WIDTH_BEAMS), 1)
        near, wide = build_offsets([gap], len(axes)), build_offsets([gap, 2 * gap], len(axes))
        short, long = round(46 * scale), round(64 * scale)
        filters = FILTER_COEFFICIENTS
        sweeping = replay_neighbours(
            reports, axes, near[:, :0], [(sweep_period_steps, 1.0), *((1, c) for c in filters)]
        )
        three = replay_neighbours(reports, axes, near, [(long, c) for c in filters])
        five = replay_neighbours(reports, axes, wide, [(short, c) for c in filters])
        size = min(int(budget), self.settings.max_probes or sweeps.beam_count, sweeps.beam_count)
        fixed = np.zeros((2 * len(filters), len(self.recording)), int)
        for database, rows in self._split_folds():
            fixed[:, rows] = [*replay_fixed_subset(reports, rows, database, size)]
        counts = np.full(len(self.recording), size)
        variants: dict[str, Sequence[tuple[IntArray, IntArray]]] = {
            "periodic_sweep": sweeping[:1],
            "full_sweep": sweeping[1:],
            "neighbours_3": three[:1],
            "neighbours_5": five[:1],
            "filtered_neighbours": three + five,
            "fixed_subset": [(served, counts) for served in fixed],
        }
        if (predicted := self._predict_beams()) is not None:
            variants["predictor"] = [(predicted, 0 * counts)]
        return {
            name: min(
                (ReplayResult(self.recording, self.settings.delay_steps, *run) for run in runs),
                key=lambda result: np.nanmean(result.loss_db),
            )
            for name, runs in variants.items()
        }

    def _split_folds(self) -> Iterator[tuple[SweepDatabase, IntArray]]:
        databases = self.model.sweep_databases
        for fold in np.unique(self.fold).tolist():
            yield databases.get(fold, databases[HELD_OUT_FOLD]), np.flatnonzero(self.fold == fold)

    def _get_forecast(self, inputs: tuple[Sensor, ...]) -> RecordingForecast | None:
        """Return the network's forecast from those `inputs` that the data has, if it has any."""
        inputs = tuple(sensor for sensor in inputs if sensor in self.recording.sensors)
        if inputs not in self._forecasts:
            self._forecasts[inputs], model = None, self.model
            if any(set(mode) <= set(inputs) for mode in model.list_modes()):
                data = model.encode_recording(self.recording, inputs)._replace(fold=self.fold)
                try:
                    forecast = model.forecast_encoded(data, model.build_windows(data.recording))
                except BoresightError as error:
                    if error.code != "too_little_data":
                        raise
                else:
                    self._forecasts[inputs] = forecast
        return self._forecasts[inputs]

    def _summarize_forecast(self, sweeps: SweepDatabase) -> Forecast | None:
        """Return the prior by row. As in a live loop, it needs a full window."""
        if (
            forecast := self._get_forecast(select_predictor_inputs(self.model, self.settings))
        ) is None:
            return None
        columns = np.full((3, len(self.recording), len(sweeps.axes)), np.nan, np.float32)
        windows, patterns = forecast.windows, get_patterns(sweeps)
        full = np.flatnonzero(windows.observed_count == windows.history)
        for batch in np.array_split(
            full, len(full) * sweeps.beam_count // _FORECAST_BATCH_LEVELS + 1
        ):
            columns[:, windows.last[batch]] = Forecast.from_probabilities(
                forecast.ranking[batch, :2].to_probabilities(), min(windows.horizon, 1), patterns
            )
        return Forecast(*columns)

    def _predict_beams(self) -> IntArray | None:
        """Return the network's first choice for the serving step, or its latest one."""
        if (forecast := self._get_forecast(list_predictor_inputs(self.model))) is None:
            return None
        delay_steps, windows = self.settings.delay_steps, forecast.windows
        step = min(max(delay_steps, 1), max(windows.horizon, 1)) - 1
        beams = pd.Series(forecast.ranking.beams[:, step, 0], windows.last)
        beams = beams.reindex(range(len(self.recording)))
        if windows.horizon and not delay_steps:  # the previous row's forecast is for this row
            beams = beams.groupby(self.recording.segment).shift().fillna(beams)
        return np.asarray(beams.ffill().bfill(), int)


def _assign_shards(segment: IntArray, budget_count: int) -> tuple[IntArray, IntArray]:
    """Return the first row and the length of each shard, repeated for each budget."""
    starts = np.flatnonzero(np.diff(segment, prepend=-1))
    shard = starts * max(len(segment) // _SHARD_STEPS, 1) // len(segment)
    offsets = starts[np.unique(shard, return_index=True)[1]]
    return offsets.repeat(budget_count), np.diff(offsets, append=len(segment)).repeat(budget_count)
