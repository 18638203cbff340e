"""The Enwar bundle: the models and policies of a site's control loop, trained and stored as one.

Its directory is its beam model's, with health.safetensors, site/ (routing and handover), blockage/,
and station2/ and on.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from boresight.data.recording import Recording, Sensor, require_labels
from boresight.data.sensors import raw
from boresight.data.sensors.blockage import with_blockage_labels
from boresight.data.windows import get_step_offsets
from boresight.errors import BoresightError
from boresight.models.beam_model import BeamModel
from boresight.models.beam_shapes import BeamShapes, estimate_beam_shapes
from boresight.models.blockage.card import BlockageCard, EnwarEvaluation
from boresight.models.blockage.forecast import BlockageForecast, describe_label_shortage
from boresight.models.blockage.model import BlockageModel
from boresight.models.card import BeamCard, Ratings
from boresight.models.config import ModelConfig, TrainingConfig, format_sensor_set
from boresight.models.encoding import Encoded, find_complete_windows, has_powers
from boresight.models.enwar.live import EncodedReading, LiveAgents, Window, pad_window
from boresight.models.enwar.predictor import EnwarBeam
from boresight.models.evaluation.metrics import EvaluationResult
from boresight.models.evaluation.scores import Evaluation
from boresight.models.forecast import BeamRanking, RecordingForecast
from boresight.models.health.model import HealthModel
from boresight.models.model import (
    CARD_FILE,
    EncodedRecording,
    TrainedModel,
    read_parts,
    write_parts,
)
from boresight.models.policies.handover import HandoverSettings
from boresight.models.policies.handover_tuning import tune_handover
from boresight.models.policies.link_reference import LinkReference
from boresight.models.policies.router import Router
from boresight.models.policies.routing import Rating
from boresight.models.runtime.compilation import compile_network, wrap_eager
from boresight.models.training.cost import time_function
from boresight.models.training.cross_validation import CrossValidationData
from boresight.models.training.pipeline import fit_model
from boresight.models.training.splits import TRAIN_ONLY_FOLD
from boresight.radio.types import BoolArray, FloatArray, IntArray

_TOP_K = 3
_MAX_HEALTH_READINGS = 1200


@dataclass(frozen=True)
class EnwarForecast(RecordingForecast):
    blockage: BlockageForecast | None = None

    def to_dataframe(self) -> pd.DataFrame:
        if self.blockage is None:
            return super().to_dataframe()
        order = pd.MultiIndex.from_product(
            [self.windows.last, get_step_offsets(self.windows.horizon)]
        )
        columns = self.blockage.build_station_columns()
        columns = columns.astype(dict.fromkeys(columns.select_dtypes(int), "Int64"))  # nullable
        return super().to_dataframe().join(columns.reindex(order).reset_index(drop=True))


class EnwarSiteConfig(BaseModel):
    handover: HandoverSettings
    stations_m: list[tuple[float, float, float]]
    beam_shapes: list[BeamShapes]
    link_references: tuple[LinkReference | None, ...] = ()  # by station


class _BundleManifest(BaseModel):
    surroundings: EnwarSiteConfig
    further_stations: int


@dataclass(repr=False)
class Enwar(TrainedModel[EnwarForecast, EvaluationResult]):
    kind = "bundle"
    min_flight_count = BlockageModel.min_flight_count
    min_horizon = 1
    beam: BeamModel  # of the first station, for every subset of the sensors
    blockage: BlockageModel | None  # None for a site with too few blockages
    stations: tuple[BeamModel, ...]  # from GPS, for the second station and on
    health: HealthModel
    router: Router
    site_config: EnwarSiteConfig

    @classmethod
    def add_training_labels(cls, recording: Recording, config: TrainingConfig) -> Recording:
        return recording if recording.power is None else with_blockage_labels(recording)

    @classmethod
    def fit(cls, data: CrossValidationData, fit_router: Callable[..., Router] = Router.fit) -> Self:
        training, spec, notes = data.recording, data.spec, data.collect_warnings()
        stations = _fit_secondary_stations(training, spec, notes)
        obstacle = describe_label_shortage(training, data.fold)
        if "sweeps" in spec.inputs and not has_powers(training):
            obstacle = "Sweeps show a blockage only with the power of every beam."
        if obstacle:
            notes.append(f"There is no blockage agent. {obstacle}")

        ensemble = data.fit_ensemble(spec.family, EnwarBeam, spec.inputs)
        embedded = data.embed_rows(ensemble)
        beam = BeamModel.from_ensemble(embedded, embedded.calibrate_ensemble(ensemble), notes)
        blockage = (
            None if obstacle else BlockageModel.fit(data, (ensemble.members[0], embedded.encoded))
        )

        rows = EncodedRecording(training, data.encoded, embedded.encoded, data.fold, ensemble.modes)
        beam.card.ratings = ratings = rate_sensor_subsets(beam, blockage, rows)
        beam_ratings, blockage_ratings = (
            {mode: by_mode[format_sensor_set(mode)] for mode in ensemble.modes if by_mode}
            for by_mode in (ratings.beam, ratings.blockage)
        )
        router = fit_router(beam_ratings, blockage_ratings, spec.seed)
        site_config = EnwarSiteConfig(
            handover=_tune_handover_rules(blockage, router, rows),
            stations_m=list(training.stations_m),
            beam_shapes=estimate_beam_shapes(training),
            link_references=LinkReference.fit(training, spec.step_count),
        )
        reading_count = min(len(training), _MAX_HEALTH_READINGS)
        health = HealthModel.fit(training, spec.seed, max_readings=reading_count)
        return cls(beam, blockage, stations, health, router, site_config)

    @classmethod
    def load(cls, directory: Path, card: BeamCard) -> Self:
        def read_card[Card: BaseModel](card_type: type[Card], name: str) -> Card:
            return card_type.model_validate_json((directory / name / CARD_FILE).read_bytes())

        manifest, blockage = read_card(_BundleManifest, "site"), None
        if card.get_validation_f1():
            blockage = BlockageModel.load(
                directory / "blockage", read_card(BlockageCard, "blockage")
            )
        names = [f"station{2 + index}" for index in range(manifest.further_stations)]
        return cls(
            BeamModel.load(directory, card),
            blockage,
            tuple(BeamModel.load(directory / name, read_card(BeamCard, name)) for name in names),
            HealthModel.load(directory),
            Router.load(read_parts(directory / "site")["router"]),
            manifest.surroundings,
        )

    def save(self, directory: Path) -> None:
        write_parts(directory, self.card, self.beam.export_parts())
        if self.blockage:
            self.blockage.card.name, self.blockage.card.version = self.card.name, self.card.version
            self.blockage.save(directory / "blockage")
        for number, station in enumerate(self.stations, 2):
            station.save(directory / f"station{number}")
        self.health.save(directory)
        manifest = _BundleManifest(
            surroundings=self.site_config, further_stations=len(self.stations)
        )
        write_parts(directory / "site", manifest, {"router": self.router.to_tensors()})

    @property
    def card(self) -> BeamCard:  # type: ignore[override]
        return self.beam.card

    @property
    def sensors(self) -> tuple[Sensor, ...]:
        return self.card.spec.inputs

    @property
    def history(self) -> int:
        return self.card.spec.history

    @property
    def ratings(self) -> Ratings:
        assert self.card.ratings is not None
        return self.card.ratings

    @property
    def handover(self) -> HandoverSettings:
        return self.site_config.handover

    @property
    def stations_m(self) -> list[tuple[float, float, float]]:
        return self.site_config.stations_m

    @property
    def beam_shapes(self) -> list[BeamShapes]:
        return self.site_config.beam_shapes

    @cached_property
    def live(self) -> LiveAgents:
        """Compiled on first use, for every loop that shares the bundle."""
        return LiveAgents(self.beam, self.blockage, compile_network)

    def encode(self, sensor: Sensor, reading: raw.Reading) -> EncodedReading:
        """Encode a raw reading. GPS is metres in the site's frame; sweeps, (stations, beams)."""
        return self.live.encode(sensor, reading)

    def predict_beams(self, window: Window) -> tuple[BeamRanking, IntArray]:
        """Return the ranked beams and the sweep set's size, by step ahead."""
        return self.live.predict_beams(window)

    def predict_station(
        self, station: int, fixes: Sequence[EncodedReading]
    ) -> tuple[BeamRanking, IntArray]:
        """Return `predict_beams`' result from GPS, for the zero-based `station` of 1 or more."""
        model = self.stations[station - 1]
        window: Encoded = {"gps": pad_window("gps", [fix.embedded for fix in fixes], self.history)}
        return model.rank_window(model.ensemble.compile_predictor(window)(window).chance, window)

    def predict_blockage(self, window: Window) -> tuple[FloatArray, BoolArray]:
        """Return probabilities, (stations, steps), and whether each reaches its threshold."""
        if self.blockage is None:
            message = f'Model "{self.card.name}" has no blockage agent: its data had too few.'
            raise BoresightError("no_blockage_agent", message, "Train on blockages.", "model")
        return self.live.predict_blockage(window)

    def list_parts(self) -> Sequence[TrainedModel | None]:
        return self, self.beam, self.blockage

    def get_validation(self) -> Evaluation | None:
        if not (self.card.validation and self.blockage):
            return self.card.validation
        return EnwarEvaluation(**dict(self.card.validation), blockage=self.blockage.card.validation)

    def encode_recording(self, recording: Recording, inputs: Iterable[Sensor]) -> EncodedRecording:
        return self.beam.encode_recording(recording, inputs)

    def encode_held_out(
        self, recording: Recording, inputs: Iterable[Sensor] = ()
    ) -> EncodedRecording:
        require_labels(recording)
        if self.blockage and recording.power is not None:
            recording = with_blockage_labels(recording)
        return self.beam.encode_held_out(recording, inputs)

    def forecast_encoded(self, data: EncodedRecording) -> EnwarForecast:
        beams, blockage = self.beam.forecast_encoded(data), None
        if self.blockage and self.blockage.build_views(data).keys() & data.modes[0]:
            blockage = self.blockage.forecast_encoded(data, beams.windows)
        return EnwarForecast(**vars(beams), blockage=blockage)

    def evaluate_encoded(self, data: EncodedRecording) -> EvaluationResult:
        beams, scores = self.beam.evaluate_encoded(data), None
        has_labels = data.recording.blocked is not None
        if self.blockage and has_labels and self.blockage.build_views(data).keys() & data.modes[0]:
            scores = self.blockage.evaluate_encoded(data).evaluation
        return replace(beams, evaluation=EnwarEvaluation(**dict(beams.evaluation), blockage=scores))


def rate_sensor_subsets(
    beam: BeamModel, blockage: BlockageModel | None, data: EncodedRecording
) -> Ratings:
    """Return each subset's validation score, and its latency from decoded readings.

    The networks run eagerly, so that training never waits for a compiler. The loop is faster.
    """
    live = LiveAgents(beam, blockage, wrap_eager)
    windows = beam.build_windows(data.recording)
    row = int(find_complete_windows(data.embedded, windows, data.modes[0]).argmax())
    step = {sensor: _get_raw_reading(data, sensor, row) for sensor in data.modes[0]}
    encoding_ms = {s: time_function(partial(live.encode, s, step[s])).p50_ms for s in step}
    encoded = {sensor: live.encode(sensor, reading) for sensor, reading in step.items()}

    def measure_ms(predict: Callable[[Window], object], mode: Sequence[Sensor]) -> float:
        """Time `predict` on new window objects, since the last window is cached."""
        return time_function(
            lambda: predict({s: [EncodedReading(*encoded[s])] * windows.history for s in mode})
        ).p50_ms

    ratings = Ratings(beam={}, blockage={}, encoding_ms=encoding_ms)
    outcomes = beam.score_modes(data)
    for mode in beam.list_modes():
        name, encode_ms = format_sensor_set(mode), sum(encoding_ms[sensor] for sensor in mode)
        top_k = float(np.mean(outcomes[name].rank[outcomes[name].step == 1] < _TOP_K))
        ratings.beam[name] = Rating(
            top_k, round(encode_ms + measure_ms(live.predict_beams, mode), 2)
        )
        if blockage:
            f1 = blockage.card.get_validation_f1()[name]
            blockage_ms = measure_ms(live.predict_blockage, mode)
            ratings.blockage[name] = Rating(f1, round(encode_ms + blockage_ms, 2))
    return ratings


def _get_raw_reading(data: EncodedRecording, sensor: Sensor, row: int) -> raw.Reading:
    recording = data.recording
    if sensor == "gps":
        return np.asarray(data.embedded[sensor][row])
    if sensor != "sweeps":
        return raw.read(sensor, str(recording.files[sensor].paths[row]))
    if recording.power is None or recording.power_beams is not None:
        return np.asarray(10 ** (data.embedded[sensor][row] / 10))
    return np.asarray(np.nan_to_num(recording.power[row]))


def _fit_secondary_stations(
    training: Recording, spec: ModelConfig, notes: list[str]
) -> tuple[BeamModel, ...]:
    """Fit a GPS model for each station after the first, which alone has the other sensors."""
    assert training.beam is not None
    settings = spec.model_dump(include={"history", "horizon", "epochs", "seed"})
    config, models = TrainingConfig(family="geometric", inputs=("gps",), **settings), []
    for station in range(1, training.beam.shape[1]):
        try:
            models.append(fit_model(training.select_station(station), config).get_part(BeamModel))
        except BoresightError as error:
            notes.append(f"Station {station + 1} has no beam model. {error.message}")
            break
    return tuple(models)


def _tune_handover_rules(
    blockage: BlockageModel | None, router: Router, data: EncodedRecording
) -> HandoverSettings:
    training, held_out = data.recording, data.fold != TRAIN_ONLY_FOLD
    assert training.beam is not None
    p_blocked = None
    if blockage and blockage.card.stations == training.beam.shape[1] > 1:
        p_blocked = blockage.predict_rows(data, router.select_route(()).blockage)[held_out]
    return tune_handover(training.select(held_out), p_blocked)
