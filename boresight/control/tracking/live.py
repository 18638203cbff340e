"""The tracking loop of a model, with the live input that `Tracker` and `Fleet` share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from boresight.control.forecaster import Forecaster
from boresight.control.frontend import FrameReader
from boresight.control.tracking.loop import TrackingLoop
from boresight.control.tracking.motion import Forecast
from boresight.control.tracking.settings import TrackerSettings
from boresight.data.recording import FILE_SENSORS, Sensor
from boresight.errors import BoresightError
from boresight.models.beam_model import BeamModel
from boresight.models.sweep_database import SweepDatabase
from boresight.models.training.splits import HELD_OUT_FOLD
from boresight.radio.types import FloatArray, IntArray

Frame = Mapping[str, Any] | None


def get_sweep_database(model: BeamModel) -> SweepDatabase:
    if model.card.site.codebook.grid is not None:
        message = (
            f'Model "{model.card.name}" is near-field; the tracker serves far-field codebooks.'
        )
        raise BoresightError("codebook_mismatch", message, "Use `boresight predict`.", "model")
    if HELD_OUT_FOLD not in model.sweep_databases:
        message = f'Model "{model.card.name}" stores no sweeps to track with.'
        raise BoresightError("missing_sensor", message, "Train it again.", "model")
    return model.sweep_databases[HELD_OUT_FOLD]


def list_predictor_inputs(model: BeamModel) -> tuple[Sensor, ...]:
    """Return the model's largest sensor set that needs no full sweeps; empty if it has none."""
    return next((mode for mode in model.list_modes() if "sweeps" not in mode), ())


def select_predictor_inputs(model: BeamModel, settings: TrackerSettings) -> tuple[Sensor, ...]:
    """Return the sensors from which the network gives the prior; empty if it does not run."""
    inputs = list_predictor_inputs(model)
    if settings.use_predictor and not inputs:
        message = f'Model "{model.card.name}" predicts only from full sweeps.'
        raise BoresightError("bad_value", message, "Leave out use_predictor.", "use_predictor")
    is_used = settings.use_predictor
    return inputs if (set(inputs) & set(FILE_SENSORS) if is_used is None else is_used) else ()


class LiveLoop(TrackingLoop):
    """Parses frames, and runs the model's network on them with one `Forecaster` per drone."""

    def __init__(self, model: BeamModel, settings: TrackerSettings, budgets: FloatArray) -> None:
        super().__init__(get_sweep_database(model), settings)
        self._model, self._inputs = model, select_predictor_inputs(model, settings)
        self._reader = FrameReader(model.card.site, model.card.columns)
        self._forecasters: dict[int, Forecaster] = {}  # by row
        self.add_drones(budgets)

    def keep_drones(self, rows: IntArray) -> None:
        super().keep_drones(rows)
        if previous := self._forecasters:
            pairs = enumerate(rows.tolist())
            self._forecasters = {new: previous[old] for new, old in pairs if old in previous}

    def start_flight(self, rows: IntArray) -> None:
        super().start_flight(rows)
        for row in self._forecasters.keys() & rows.tolist():
            self._forecasters[row].reset()

    def parse_position_m(self, frame: Mapping[str, Any]) -> FloatArray | None:
        if self._sweeps.gps is None:
            return None
        return self._reader.parse_position_m(self._reader.drop_file_columns(frame))

    def parse_fixes(self, table: Any) -> tuple[Any, FloatArray]:
        return self._reader.parse_fixes(table, has_positions=self._sweeps.gps is not None)

    def split_frames(self, table: Any) -> list[Frame]:
        """Return the rows of a valid `table` of fixes, if the network reads them."""
        if not self._inputs:
            return []
        id_column = self._reader.get_roles(table)["drone"]
        columns = {name: list(table[name]) for name in table.keys() - {id_column}}
        if any(len(cells) != len(table[id_column]) for cells in columns.values()):
            message, fix = "The fixes' columns differ in length.", "Give one cell per drone."
            raise BoresightError("bad_fix", message, fix, "fixes")
        rows = range(len(table[id_column]))
        return [{name: cells[row] for name, cells in columns.items()} for row in rows]

    def forecast_beams(
        self, rows: IntArray, frames: Sequence[Frame]
    ) -> tuple[Forecast | None, dict[int, dict[str, str]]]:
        """Return the network's forecast, and by index into `rows` why a reading was not used."""
        if not self._inputs:
            return None, {}
        spec, reasons = self._model.card.spec, {}
        probability = np.full((len(rows), min(spec.step_count, 2), spec.beams), np.nan, np.float32)
        for index, (row, frame) in enumerate(zip(rows.tolist(), frames, strict=True)):
            sources = self._reader.get_sources(frame) if frame is not None else {}
            # Compiling the encoders is slow, so it waits for the first reading.
            if row not in self._forecasters and (sources or self._settings.use_predictor):
                self._forecasters[row] = Forecaster(self._model, self._inputs)
            if row in self._forecasters:
                forecast = self._forecasters[row].step(frame)
                if lacking := {str(s): why for s, why in forecast.lacking.items() if s in sources}:
                    reasons[index] = lacking
                if forecast.ranking is not None:
                    probability[index] = forecast.ranking[:2].to_probabilities()
        return Forecast.from_probabilities(
            probability, min(spec.horizon, 1), self.patterns
        ), reasons
