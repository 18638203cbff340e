"""The beam model: family selection, calibrated forecasts, evaluation and storage."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from boresight.data.recording import Recording, Sensor, require_labels
from boresight.data.windows import Windows
from boresight.errors import BoresightError
from boresight.models.baselines import get_baseline_families
from boresight.models.card import BeamCard
from boresight.models.config import ModelConfig, format_sensor_set
from boresight.models.encoding import find_complete_windows
from boresight.models.ensemble import FoldEnsemble
from boresight.models.evaluation.metrics import EvaluationResult, SampleMetrics
from boresight.models.evaluation.scores import Evaluation
from boresight.models.forecast import BeamRanking, RecordingForecast
from boresight.models.model import EncodedRecording, EnsembleModel, read_parts, write_parts
from boresight.models.predictor import Predictor, Tensors
from boresight.models.registry import find_family, find_trainable_families
from boresight.models.sweep_database import SweepDatabase
from boresight.models.training.cost import measure_latency
from boresight.models.training.cross_validation import CalibratedEnsemble, CrossValidationData
from boresight.models.training.splits import (
    HELD_OUT_FOLD,
    MIN_WINDOW_COUNT,
    TRAIN_ONLY_FOLD,
    TrainingRowIndex,
)
from boresight.radio.types import FloatArray, IntArray


@dataclass(repr=False)
class BeamModel(EnsembleModel[RecordingForecast, EvaluationResult]):
    kind = "beam model"
    card: BeamCard
    baselines: Mapping[str, FoldEnsemble]
    sweep_databases: Mapping[int, SweepDatabase]  # by omitted fold; HELD_OUT_FOLD omits none
    validation_result: EvaluationResult | None = None

    @classmethod
    def fit(cls, data: CrossValidationData) -> Self:
        """Cross-validate each candidate family, and keep the one with the lowest log loss."""
        families, inputs = find_trainable_families(data.spec), data.spec.inputs
        embedded, calibrated = {}, {}
        for name, family in families.items():
            if family.encoder is next(iter(families.values())).encoder:
                accepted = tuple(sensor for sensor in inputs if sensor in family.accepts)
                ensemble = data.fit_ensemble(name, family, accepted)
                embedded[name] = data.embed_rows(ensemble)
                calibrated[name] = embedded[name].calibrate_ensemble(ensemble)
        best = min(calibrated, key=lambda name: calibrated[name].log_loss)
        model = cls.from_ensemble(embedded[best], calibrated[best], data.collect_warnings())
        model.card.candidates = {name: item.log_loss for name, item in calibrated.items()}
        return model

    @classmethod
    def from_ensemble(
        cls, data: CrossValidationData, candidate: CalibratedEnsemble, warnings: Sequence[str]
    ) -> Self:
        """Add baselines, sweep databases and validation. `data` is embedded by `candidate`."""
        recording, ensemble, spec = data.recording, candidate.ensemble, candidate.ensemble.spec
        baselines = {
            name: data.fit_ensemble(name, family, tuple(family.accepts))
            for name, family in get_baseline_families(spec).items()
            if data.can_fit(tuple(family.accepts))
        }
        databases = {
            fold: database
            for fold in (HELD_OUT_FOLD, *range(len(data.split.folds)))
            if not spec.near_field
            and (database := SweepDatabase.fit(recording.select(data.fold != fold)))
        }
        examples = data.build_scorable_examples(spec.inputs)
        card = BeamCard(
            **data.build_card_fields(),
            spec=spec,
            baselines=list(baselines),
            calibration=candidate.calibration,
            latency=measure_latency(ensemble, data.encoder, recording, examples),
        )
        training_rows = TrainingRowIndex.from_recording(recording, data.fold)
        model = cls(card, data.encoder, ensemble, training_rows, baselines, databases)
        model.validation_result = model.evaluate_encoded(
            EncodedRecording(recording, {}, data.encoded, data.fold, ensemble.modes, warnings)
        )
        card.validation = model.validation_result.evaluation
        return model

    @classmethod
    def load(cls, directory: Path, card: BeamCard) -> Self:
        parts, folds = read_parts(directory), range(len(card.split.folds))

        def load_ensemble(name: str, family: type[Predictor], spec: ModelConfig) -> FoldEnsemble:
            return FoldEnsemble(spec, [family.load(spec, parts[f"{name}.{n}"]) for n in folds])

        family, baselines = find_family(card.spec.family), {}
        for name in card.baselines:
            baseline = get_baseline_families(card.spec)[name]
            spec = card.spec.model_copy(update={"inputs": tuple(baseline.accepts)})
            baselines[name] = load_ensemble(name, baseline, spec)
        databases = {
            fold: SweepDatabase.from_tensors(tensors)
            for fold in (HELD_OUT_FOLD, *folds)
            if (tensors := parts[f"patterns.{fold}"])
        }
        encoder, training_rows = family.encoder(parts["encoder"]), TrainingRowIndex(**parts["seen"])
        ensemble = load_ensemble("model", family, card.spec)
        return cls(card, encoder, ensemble, training_rows, baselines, databases)

    def save(self, directory: Path) -> None:
        card = self.card.model_copy(update={"ratings": None})  # without its bundle's other parts
        write_parts(directory, card, self.export_parts())

    def export_parts(self) -> dict[str, Tensors]:
        parts = super().export_parts()
        parts |= {f"patterns.{n}": item.to_tensors() for n, item in self.sweep_databases.items()}
        for name, ensemble in {"model": self.ensemble, **self.baselines}.items():
            parts |= {f"{name}.{n}": member.tensors() for n, member in enumerate(ensemble.members)}
        return parts

    def count_compared_families(self, result: EvaluationResult) -> int:
        """Return how many families competed on the flights of `result`; 1 if those are unseen."""
        assert result.forecast.fold is not None
        is_unseen = (result.forecast.fold[result.metrics.row] == HELD_OUT_FOLD).all()
        return 1 if is_unseen else max(len(self.card.candidates), 1)

    def select_held_out(
        self, recording: Recording, warnings: list[str]
    ) -> tuple[Recording, IntArray]:
        require_labels(recording)
        assert recording.beam is not None
        fold = self.assign_folds(recording)
        is_scorable = self.build_windows(recording).is_scorable(recording.beam[:, 0])
        if (is_scorable & (fold == HELD_OUT_FOLD)).sum() < MIN_WINDOW_COUNT:
            if (fold == TRAIN_ONLY_FOLD).all():
                message = f"The model learned from every flight of {recording.source}."
                raise BoresightError("too_little_data", message, "Score other flights.", "data")
            if (fold != TRAIN_ONLY_FOLD).all():
                return recording, fold
            return recording.select(fold != TRAIN_ONLY_FOLD), fold[fold != TRAIN_ONLY_FOLD]
        if (fold != HELD_OUT_FOLD).any():
            excluded_count = len(np.unique(recording.flight[fold != HELD_OUT_FOLD]))
            warnings.append(
                f"{excluded_count} flights that the model was trained on were left out."
            )
        return recording.select(fold == HELD_OUT_FOLD), fold[fold == HELD_OUT_FOLD]

    def list_baseline_inputs(self) -> list[Sensor]:
        return [sensor for ensemble in self.baselines.values() for sensor in ensemble.spec.inputs]

    def rank_window(
        self, probability: FloatArray, mode: Iterable[Sensor]
    ) -> tuple[BeamRanking, IntArray]:
        """Return one window's calibrated ranking and sweep set sizes, by step ahead."""
        return self.card.calibration[format_sensor_set(mode)].apply(
            BeamRanking.from_probabilities(probability[0])
        )

    def forecast_encoded(
        self, data: EncodedRecording, windows: Windows | None = None
    ) -> RecordingForecast:
        windows = self.build_full_windows(data.recording) if windows is None else windows
        masks, warnings = self.assign_modes(data, data.embedded, windows)
        parts = [self._forecast_mode(data, windows.select(masks[mode]), mode) for mode in masks]
        return RecordingForecast.concatenate(parts, warnings, data.fold)

    def evaluate_encoded(self, data: EncodedRecording) -> EvaluationResult:
        windows = self.build_full_windows(data.recording)
        windows = windows.select(data.fold[windows.last] != TRAIN_ONLY_FOLD)
        forecast = self.forecast_encoded(data, windows)
        scored = forecast.select_scorable()
        windows, metrics = scored.windows, SampleMetrics.from_forecast(scored)
        baselines = {}
        for name, ensemble in self.baselines.items():
            mode = ensemble.spec.inputs
            if len(complete := windows.select(find_complete_windows(data.embedded, windows, mode))):
                output = ensemble.forecast(data.recording, data.embedded, complete, mode, data.fold)
                baselines[name] = SampleMetrics.from_forecast(output)
        subsets = self.score_modes(data._replace(modes=data.modes[1:]), windows)
        evaluation = Evaluation(
            **self.build_evaluation_fields(data, windows),
            scores=metrics.compute_scores(),
            intervals=metrics.compute_intervals(),
            baselines={name: item.compute_scores() for name, item in baselines.items()},
            baseline_intervals={name: item.compute_intervals() for name, item in baselines.items()},
            modes={name: item.compute_scores() for name, item in subsets.items()},
            by_step=metrics.compute_scores_by(metrics.step),
            by_flight=metrics.compute_scores_by(metrics.flight),
            top_k=metrics.compute_top_k(),
            modes_top_k={name: item.compute_top_k() for name, item in subsets.items()},
            inputs=next(iter(self.assign_modes(data, data.embedded, windows)[0])),
            beams=self.card.spec.beams,
            warnings=list(forecast.warnings),
        )
        return EvaluationResult(forecast, metrics, evaluation, baselines)

    def score_modes(
        self, data: EncodedRecording, windows: Windows | None = None
    ) -> dict[str, SampleMetrics]:
        """Return each mode's metrics on those `windows` that have it; by default, the held-out."""
        if windows is None:
            assert data.recording.beam is not None
            windows = self.build_windows(data.recording)
            is_scorable = windows.is_scorable(data.recording.beam[:, 0])
            windows = windows.select(is_scorable & (data.fold != TRAIN_ONLY_FOLD))
        return {
            format_sensor_set(mode): SampleMetrics.from_forecast(
                self._forecast_mode(data, subset, mode)
            )
            for mode in data.modes
            if len(subset := windows.select(find_complete_windows(data.embedded, windows, mode)))
        }

    def _forecast_mode(
        self, data: EncodedRecording, windows: Windows, mode: tuple[Sensor, ...]
    ) -> RecordingForecast:
        raw = self.ensemble.forecast(data.recording, data.embedded, windows, mode, data.fold)
        return self.card.calibration[format_sensor_set(mode)].calibrate_forecast(raw)
