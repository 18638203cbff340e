"""Streaming inference for any beam model, with sweep sets that widen when they miss."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from boresight.control.frontend import (
    FrameReader,
    SensorFrontend,
    extrapolate_fix,
    make_dummy_readings,
)
from boresight.control.reports import NO_SIGNAL_REASON, drop_failed_probes, parse_powers
from boresight.control.versions import VersionWatcher, resolve_beam_model
from boresight.data.recording import FILE_SENSORS, MAX_GAP_S, Sensor
from boresight.data.sensors.gps import REJECTION_REASONS
from boresight.data.sensors.raw import Source
from boresight.errors import BoresightError
from boresight.models.beam_model import BeamModel
from boresight.models.encoding import MAX_EXTRAPOLATED_FIXES, Encoded, compute_sweep_levels
from boresight.models.forecast import TABLE_BEAM_COUNT, BeamRanking
from boresight.radio.codebook import Codebook
from boresight.radio.types import FloatArray, IntArray

_HISTORY_LENGTH = 10  # served beams
_MIN_EDGE_COUNT = 7  # a calibrated set also has the best beam at its edge occasionally


class SweepSetWidener:
    """Keeps, for each step ahead, a margin: the number of beams added to the calibrated set.

    The served beam is only the best of the probed set, so it is nearly always inside that set.
    A miss shows as a served beam at the set's edge. While most recent served beams lie at or
    beyond the calibrated set's edge, the margin includes the adjacent beams of all of them.
    """

    def __init__(self, codebook: Codebook, step_count: int) -> None:
        self._codebook, self._margin = codebook, np.zeros(step_count, int)
        self._required_margins: deque[IntArray] = deque(maxlen=_HISTORY_LENGTH)
        # Newest first: step i of entry i predicts the next served beam.
        self._forecasts: deque[tuple[BeamRanking, IntArray] | None] = deque(maxlen=step_count)

    def reset(self) -> None:
        self._margin[:] = 0
        self._forecasts.clear()
        self._required_margins.clear()

    def record_served_beam(self, beam_index: int) -> None:
        """Update the margins. beam_index: zero-based, served on the latest forecast's step 0."""
        adjacent = self._list_adjacent_beams(beam_index)
        required_margin = np.zeros_like(self._margin)
        for step, forecast in enumerate(self._forecasts):
            if forecast is not None:
                ranking, sizes = forecast
                required_margin[step] = ranking[step].find_rank(adjacent).max() + 1 - sizes[step]
        self._required_margins.append(required_margin)
        history = np.array(self._required_margins)
        self._margin = history.max(axis=0) * ((history > 0).sum(axis=0) >= _MIN_EDGE_COUNT)

    def record_missing_forecast(self) -> None:
        self._forecasts.appendleft(None)

    def widen_sizes(self, ranking: BeamRanking, sizes: IntArray) -> IntArray:
        """Record a forecast, and return its calibrated set sizes plus the margins."""
        self._forecasts.appendleft((ranking, sizes))
        return np.asarray(sizes + self._margin)

    def _list_adjacent_beams(self, beam_index: int) -> IntArray:
        """Return beam_index and the beams one index away along each axis of the codebook."""
        axes = self._codebook.axes
        offsets = np.vstack([np.eye(len(axes), dtype=int), -np.eye(len(axes), dtype=int)])
        coordinates = np.array(np.unravel_index(beam_index, axes)) + offsets
        adjacent = np.ravel_multi_index(tuple(coordinates.T), axes, mode="clip")
        return np.append(adjacent, beam_index)


_NO_FIX = np.full(3, np.nan)
_NO_READING_REASON = "It has no reading."


@dataclass(frozen=True)
class BeamForecast:
    """One row per forecast step, as from `predict`. Empty `inputs` means a full sweep."""

    inputs: tuple[Sensor, ...]
    beams: IntArray  # (steps, 5), most probable first; (steps, 0) without inputs
    chances: FloatArray  # the probabilities of `beams`
    sweep_sets: list[list[int]]
    position_m: FloatArray | None  # (steps, 3), from a model that predicts trajectories
    lacking: Mapping[Sensor, str]  # why each of the model's other inputs was not used
    rejected_inputs: Mapping[str, str]  # why a value of this step was ignored, even if extrapolated
    version: int  # of the model
    ranking: BeamRanking | None = None  # of all beams, zero-based; None without inputs


class Forecaster:
    """Predicts one drone's or vehicle's next beams. Each reading is encoded once.

    model: a stored model's name, whose current version is followed, or a loaded model.
    inputs: a subset of the model's sensors.
    """

    def __init__(self, model: str | BeamModel, inputs: Iterable[Sensor] = ()) -> None:
        self._watcher = VersionWatcher(model)
        self._inputs: Any = inputs if isinstance(inputs, str) else tuple(inputs)
        self._load_model(resolve_beam_model(model))

    def _load_model(self, model: BeamModel) -> None:
        card, self._modes = model.card, model.list_modes(self._inputs)
        self._model = model
        self._frontend = SensorFrontend[FloatArray](card.site.get_fix_limits(), card.spec.history)
        self._widener = SweepSetWidener(card.site.codebook, card.spec.step_count)
        self._reader, self._codebook = FrameReader(card.site, card.columns), card.site.codebook
        self._encoders = {
            sensor: model.encoder.create_live_encoder(sensor, self._codebook)
            for sensor in self._modes[0]
            if sensor in FILE_SENSORS
        }
        self._missing_fix_count, self._time_s = 0, float("nan")
        # Only the mode with all inputs is compiled: the others are fast enough, and rare.
        self._compiled = model.ensemble.compile_predictor(self._make_warmup_window())

    def reset(self) -> None:
        """Start a new flight."""
        self._frontend.reset()
        self._widener.reset()

    def step(
        self,
        frame: Mapping[str, Any] | None,
        *,
        sweep: Mapping[int, float] | None = None,
        time_s: float | None = None,
        served_beam: int | None = None,
    ) -> BeamForecast:
        """Forecast the next beams from the sensors with a full window of consecutive readings.

        frame: the position, and each other sensor's reading as a path, bytes or an array.
        sweep: for a model that reads sweeps, each beam's linear power in the latest one.
        time_s: the frame's timestamp; a gap of more than 2 s starts a new flight.
        served_beam: the best beam found by probing the previous call's first sweep set. The sets
            widen while such beams lie at or beyond their edges.
        """
        card = self._model.card
        self._watcher.apply_update(
            card.site, card.version, lambda model: self._load_model(resolve_beam_model(model))
        )
        rejected = {"model": self._watcher.error} if self._watcher.error else {}
        frame, sensors = {} if frame is None else frame, self._modes[0]
        readings: dict[Sensor, Source | None] = {**self._reader.get_sources(frame)}
        file_column_count = len(self._reader.get_roles(frame).keys() & FILE_SENSORS)
        has_fix = "gps" in sensors and len(frame.keys()) > file_column_count
        fix_m = self._reader.parse_position_m(frame) if has_fix else None
        if sweep and "sweeps" in sensors:
            readings["sweeps"] = self._compute_levels_db(sweep)
            if readings["sweeps"] is None:
                rejected["sweeps"] = NO_SIGNAL_REASON
        if served_beam is not None:
            self._widener.record_served_beam(self._get_beam_index(served_beam))
        if time_s is not None:
            if round(abs(time_s - self._time_s), 3) > MAX_GAP_S:
                self.reset()
            self._time_s = time_s
        if reason := REJECTION_REASONS.get(self._frontend.validator.validate_fix(fix_m)):
            fix_m, rejected["gps"] = None, reason
        readings["gps"] = fix_m = self._fill_missing_fix(fix_m)
        encode = partial(self._encode_reading, _NO_FIX if fix_m is None else fix_m)

        windows, missing, history = {}, {}, self._model.card.spec.history
        for sensor in sensors:
            self._frontend.add_reading(sensor, readings.get(sensor))
            try:
                self._frontend.encode_pending(sensor, encode)
            except BoresightError as error:
                missing[sensor] = error.message
                continue
            window = windows[sensor] = self._frontend.get_window(sensor)
            if not window:
                missing[sensor] = rejected.get(sensor, _NO_READING_REASON)
            elif len(window) != history:
                missing[sensor] = f"It has {len(window)} of {history} readings in a run."
        mode = next((mode for mode in self._modes if not missing.keys() & mode), ())
        return self._build_forecast({sensor: windows[sensor] for sensor in mode}, missing, rejected)

    def _encode_reading(self, position_m: FloatArray, sensor: Sensor, reading: Any) -> FloatArray:
        """Return the reading's embedding. A file sensor's encoder also decodes it."""
        if sensor in self._encoders:
            reading = self._encoders[sensor](reading, position_m)
            if reading is None:
                raise BoresightError("missing_sensor", _NO_READING_REASON, "", sensor)
        return np.asarray(self._model.ensemble.embed({sensor: reading[None]})[sensor][0])

    def _get_beam_index(self, served_beam: int) -> int:
        first, size = self._codebook.first_beam, self._codebook.size
        if served_beam not in range(first, first + size):
            message = f"served_beam is {served_beam!r}, which is not in the codebook."
            fix = f"Give a beam from {first} to {first + size - 1}."
            raise BoresightError("bad_value", message, fix, "served_beam")
        return int(served_beam) - first

    def _build_forecast(
        self,
        windows: Mapping[Sensor, list[FloatArray]],
        missing: Mapping[Sensor, str],
        rejected: Mapping[str, str],
    ) -> BeamForecast:
        card, first, mode = self._model.card, self._codebook.first_beam, tuple(windows)
        if not mode:
            empty = np.empty((card.spec.step_count, 0))
            self._widener.record_missing_forecast()
            full_sweeps = [list(range(first, first + card.spec.beams)) for _ in empty]
            return BeamForecast(
                (), empty.astype(int), empty, full_sweeps, None, missing, rejected, card.version
            )
        window = {sensor: np.array(rows)[None] for sensor, rows in windows.items()}
        predict = self._compiled if mode == self._modes[0] else self._model.ensemble.predict_mean
        probability, position_m = predict(window)
        ranking, sizes = self._model.rank_window(probability, mode)
        beams, sizes = ranking.beams + first, self._widener.widen_sizes(ranking, sizes)
        return BeamForecast(
            inputs=mode,
            beams=beams[:, :TABLE_BEAM_COUNT],
            chances=ranking.probability[:, :TABLE_BEAM_COUNT],
            sweep_sets=[row[:size].tolist() for row, size in zip(beams, sizes, strict=True)],
            position_m=None if position_m is None else position_m[0],
            lacking=missing,
            rejected_inputs=rejected,
            version=card.version,
            ranking=ranking,
        )

    def _fill_missing_fix(self, fix_m: FloatArray | None) -> FloatArray | None:
        """Extrapolate up to MAX_EXTRAPOLATED_FIXES missing fixes linearly, as in a recording."""
        self._missing_fix_count = self._missing_fix_count + 1 if fix_m is None else 0
        fixes_m = self._frontend.fixes_m
        if 0 < self._missing_fix_count <= MAX_EXTRAPOLATED_FIXES and len(fixes_m) == 2:
            return extrapolate_fix(fixes_m)
        return fix_m

    def _compute_levels_db(self, sweep: Mapping[int, float]) -> FloatArray | None:
        measured = drop_failed_probes(parse_powers(sweep, self._codebook))
        if not any(measured.values()):
            return None
        power = np.full((1, self._codebook.size), np.nan, np.float32)
        power[0, np.array(list(measured)) - self._codebook.first_beam] = list(measured.values())
        return np.asarray(compute_sweep_levels(np.nanargmax(power, 1)[None], power, power.size)[0])

    def _make_warmup_window(self) -> Encoded:
        """Return a window of synthetic readings, which also warms up the encoders."""
        readings = make_dummy_readings() | {"sweeps": np.zeros(self._codebook.size, np.float32)}
        rows = {s: self._encode_reading(readings["gps"], s, readings[s]) for s in self._modes[0]}
        return {s: np.array([[row] * self._model.card.spec.history]) for s, row in rows.items()}
