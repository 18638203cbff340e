"""The blockage model: late fusion of a family's outputs, and evaluation against the baselines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import numpy as np

from boresight.data.duplicates import hash_row_runs
from boresight.data.formatting import format_count
from boresight.data.recording import NO_BEAM, Recording, Sensor, require_recording
from boresight.data.sensors.blockage import with_blockage_labels
from boresight.data.windows import Windows
from boresight.errors import BoresightError
from boresight.models.blockage.card import (
    BlockageCard,
    BlockageEvaluation,
    BlockageScores,
    LateFusion,
)
from boresight.models.blockage.forecast import (
    BlockageEvaluationResult,
    BlockageForecast,
    compute_f1_intervals,
    count_events,
    cross_validate_f1,
    describe_label_shortage,
    find_best_threshold,
    find_scorable_windows,
)
from boresight.models.blockage.trees import BoostedTrees, gather_sweep_levels
from boresight.models.card import Latency
from boresight.models.config import TrainingConfig, format_sensor_set
from boresight.models.encoding import (
    Encoded,
    compute_sweep_levels_db,
    find_complete_windows,
    has_powers,
)
from boresight.models.ensemble import FoldEnsemble
from boresight.models.evaluation.metrics import compute_finite_mean
from boresight.models.model import EncodedRecording, EnsembleModel, read_parts, write_parts
from boresight.models.predictor import (
    BlockageExamples,
    BlockagePredictor,
    Predictor,
    get_target_labels,
)
from boresight.models.registry import find_family
from boresight.models.training.cost import time_function
from boresight.models.training.cross_validation import MIN_HISTORY, CrossValidationData
from boresight.models.training.splits import (
    HELD_OUT_FOLD,
    MIN_WINDOW_COUNT,
    TRAIN_ONLY_FOLD,
    TrainingRowIndex,
)
from boresight.radio.codebook import Codebook
from boresight.radio.types import BoolArray, FloatArray, IntArray

_MIN_NEW_ROWS = 200
_MARGIN_ROWS = 20


@dataclass(repr=False)
class BlockageModel(EnsembleModel[BlockageForecast, BlockageEvaluationResult]):
    kind = "blockage model"
    min_flight_count = 5
    min_horizon = 1
    sweeps_description = "powers at every station"
    card: BlockageCard
    beam_predictor: Predictor | None  # locates the user for the members, if they need that
    trees: BoostedTrees | None  # the baseline, where the data had powers
    validation_result: BlockageEvaluationResult | None = None

    @classmethod
    def add_training_labels(cls, recording: Recording, config: TrainingConfig) -> Recording:
        recording = with_blockage_labels(recording)
        assert recording.blocked is not None
        if recording.is_near_field:
            message = (
                f"Blockage models need a linear codebook, and {recording.source} is near-field."
            )
            raise BoresightError("unsupported_input", message, "Pass --target beam.", "target")
        if "sweeps" not in recording.sensors:  # the flight split needs a placeholder beam label
            beam = np.where(np.isfinite(recording.blocked[:, :1]), 0, NO_BEAM)
            recording = replace(recording, beam=beam, power=None, codebook=Codebook((1,), 0))
        if "sweeps" in config.inputs and not has_powers(recording):
            message = f"{recording.source} lacks the power of every beam, which shows a blockage."
            raise BoresightError(
                "missing_sensor", message, "Add them, or use other inputs.", "inputs"
            )
        return recording

    @classmethod
    def require_learnable_labels(cls, recording: Recording, fold: IntArray) -> None:
        if reason := describe_label_shortage(recording, fold):
            message = f"{recording.source} has too few blockages. {reason}"
            raise BoresightError("too_little_data", message, "Record more of them.", "data")

    @classmethod
    def fit(cls, data: CrossValidationData, beam: tuple[Predictor, Encoded] | None = None) -> Self:
        """beam: a bundle's beam predictor, fitted without the validation fold, and its rows."""
        recording, fold, inputs = data.recording, data.fold, data.spec.inputs
        assert recording.blocked is not None
        stations = int(np.isfinite(recording.blocked).any(axis=0).cumprod().sum())
        if "sweeps" in inputs and not has_powers(recording, stations):
            stations = 1
        card = BlockageCard(
            **data.build_card_fields(),
            spec=data.spec,
            stations=stations,
            fusion={},
            latency=Latency(p50_ms=0, p95_ms=0),
        )
        spec, family = card.spec, _find_blockage_family(card)
        beam_predictor, embedded = None, data.encoded
        if family.needs_beam_predictor(spec, recording):
            if beam is None:
                fitted = family.beam_family.fit(spec, data.build_training_sets(inputs)[0])
                beam = fitted, fitted.embed(data.encoded)
            beam_predictor, embedded = beam
        training_rows = TrainingRowIndex.from_recording(recording, fold)
        model = cls(card, data.encoder, FoldEnsemble(spec, []), training_rows, beam_predictor, None)
        modes, warnings = family.modes(inputs), data.collect_warnings()
        encoded = EncodedRecording(recording, data.encoded, embedded, fold, modes, warnings)

        examples = model.build_examples(encoded, model.build_windows(recording))
        usable = find_complete_windows(examples.encoded, examples.windows, inputs)
        usable &= np.isfinite(examples.target_blocked).any(axis=(1, 2))
        usable &= examples.windows.observed_count >= min(MIN_HISTORY, spec.history)
        examples = examples.select(usable)
        masks = [fold[examples.windows.last] != index for index in range(len(data.split.folds))]
        model.ensemble = FoldEnsemble.fit(family, spec, [examples.select(mask) for mask in masks])
        model.trees = BoostedTrees.fit(recording, examples.windows, masks, spec.seed)

        validation = examples.select(find_scorable_windows(recording, examples.windows, fold))
        truth, temperatures = validation.target_blocked, family.get_fusion_temperatures(spec)
        for mode in modes:
            probs = model._predict_unfused(validation, mode, fold)
            card.fusion[format_sensor_set(mode)] = [
                LateFusion.fit(probs[:, n], truth[:, n], temperatures) for n in range(stations)
            ]
        model.validation_result = model.evaluate_encoded(encoded)
        card.validation = model.validation_result.evaluation
        card.latency = model._measure_latency(validation.select(slice(1)))
        return model

    @classmethod
    def load(cls, directory: Path, card: BlockageCard) -> Self:
        parts, spec, family = read_parts(directory), card.spec, _find_blockage_family(card)
        members = []
        for prefix in (f"{index}." for index in range(len(card.split.folds))):
            keys = [key for key in parts["agent"] if key.startswith(prefix)]
            tensors = {key.removeprefix(prefix): parts["agent"][key] for key in keys}
            members.append(family.load(spec, tensors))
        return cls(
            card,
            family.encoder(parts["encoder"]),
            FoldEnsemble(spec, members),
            TrainingRowIndex(**parts["seen"]),
            family.beam_family.load(spec, parts["pointer"]) if parts["pointer"] else None,
            BoostedTrees.load(parts["trees"], spec.step_count) if parts["trees"] else None,
        )

    def save(self, directory: Path) -> None:
        parts = self.export_parts()
        parts["agent"] = {
            f"{index}.{key}": value
            for index, member in enumerate(self.ensemble.members)
            for key, value in member.tensors().items()
        }
        parts["pointer"] = self.beam_predictor.tensors() if self.beam_predictor else {}
        parts["trees"] = self.trees.state_dict() if self.trees else {}
        write_parts(directory, self.card, parts)

    def encode_held_out(self, recording: Recording, inputs: Iterable[Sensor]) -> EncodedRecording:
        require_recording(recording)
        return super().encode_held_out(with_blockage_labels(recording), inputs)

    def validate_recording(
        self, recording: Recording, uses_gps: bool
    ) -> tuple[Recording, list[str]]:
        require_recording(recording)
        if self.card.spec.beams == 1:  # it was trained without any beams
            recording = replace(recording, beam=None, power=None, power_beams=None, codebook=None)
        return super().validate_recording(recording, uses_gps)

    def assign_folds(self, recording: Recording) -> IntArray:
        """In a log without flights, long runs of new rows are held out."""
        fold = super().assign_folds(recording)
        if "flights" not in recording.assumed:
            return fold
        keys, rows = hash_row_runs(recording)
        edges = [-_MARGIN_ROWS - 1, *np.unique(rows[np.isin(keys, self.training_rows.keys)])]
        for start, stop in zip(edges, [*edges[1:], len(fold) + _MARGIN_ROWS], strict=True):
            if stop - start > _MIN_NEW_ROWS:
                fold[start + _MARGIN_ROWS + 1 : stop - _MARGIN_ROWS] = HELD_OUT_FOLD
        return fold

    def select_held_out(
        self, recording: Recording, warnings: list[str]
    ) -> tuple[Recording, IntArray]:
        fold, windows = self.assign_folds(recording), self.build_windows(recording)
        usable, is_new = find_scorable_windows(recording, windows, fold), fold == HELD_OUT_FOLD
        if (usable & is_new).sum() >= MIN_WINDOW_COUNT and not is_new.all():
            warnings.append(f"It left out {format_count((~is_new).sum(), 'training row')}.")
            usable, fold = usable & is_new, np.where(is_new, HELD_OUT_FOLD, TRAIN_ONLY_FOLD)
        if not usable.any():
            raise BoresightError(
                "too_little_data",
                f"{recording.source} has no labelled run of {windows.history + windows.horizon} "
                "rows that the model did not learn from.",
                "Score other, or longer, flights.",
                "data",
            )
        selected = np.isin(recording.flight, recording.flight[usable])
        return recording.select(selected), fold[selected]

    def embed_rows(self, encoded: Encoded) -> Encoded:
        return self.beam_predictor.embed(encoded) if self.beam_predictor else encoded

    def build_views(self, data: EncodedRecording) -> Encoded:
        """Return the rows with absolute sweep levels: relative ones would hide a blockage."""
        views: dict[Sensor, FloatArray] = {s: v for s, v in data.encoded.items() if s != "sweeps"}
        if has_powers(data.recording, stations := self.card.stations):
            assert data.recording.power is not None
            views["sweeps"] = compute_sweep_levels_db(data.recording.power[:, :stations])
        return views

    def build_examples(self, data: EncodedRecording, windows: Windows) -> BlockageExamples:
        context = self.card.stations, self.encoder, self.beam_predictor, data.embedded
        return BlockageExamples(data.recording, self.build_views(data), windows, *context)

    def forecast_encoded(
        self, data: EncodedRecording, windows: Windows | None = None
    ) -> BlockageForecast:
        windows = self.build_full_windows(data.recording) if windows is None else windows
        examples = self.build_examples(data, windows)
        masks, warnings = self.assign_modes(data, examples.encoded, windows)
        probs = np.full((len(windows), self.card.stations, windows.horizon), np.nan)
        blocked = np.zeros(probs.shape, dtype=bool)
        for mode, mask in masks.items():
            probs[mask], blocked[mask] = self._predict_fused(examples.select(mask), mode, data.fold)
        forecast = BlockageForecast(data.recording, windows, probs, blocked, warnings, data.fold)
        return forecast.select(np.any(list(masks.values()), axis=0))

    def predict_rows(self, data: EncodedRecording, inputs: Iterable[Sensor]) -> FloatArray:
        """Return a live loop's probabilities at held-out rows, (rows, stations, steps), or NaN."""
        windows = self.build_windows(data.recording).select(data.fold != TRAIN_ONLY_FOLD)
        forecast = self.forecast_encoded(data._replace(modes=self.list_modes(inputs)), windows)
        probs = np.full((len(data.recording), *forecast.probability.shape[1:]), np.nan)
        probs[forecast.windows.last] = forecast.probability
        return probs

    def evaluate_encoded(self, data: EncodedRecording) -> BlockageEvaluationResult:
        recording, fold = data.recording, data.fold
        if recording.blocked is None:
            message = f"{recording.source} has no blockage labels."
            raise BoresightError("no_label", message, "Add a blocked column of 0 and 1.", "label")
        windows = self.build_windows(recording)
        windows = windows.select(find_scorable_windows(recording, windows, fold))
        forecast = self.forecast_encoded(data, windows)
        windows, forecasts = forecast.windows, {data.modes[0]: forecast}
        examples = self.build_examples(data, windows)
        for mode in data.modes[1:]:
            subset = examples.select(find_complete_windows(examples.encoded, windows, mode))
            if len(subset.windows):
                output = self._predict_fused(subset, mode, fold)
                forecasts[mode] = BlockageForecast(recording, subset.windows, *output)
        stations = range(min(self.card.stations, recording.blocked.shape[1]))
        modes = {
            format_sensor_set(mode): [item.compute_scores(station) for station in stations]
            for mode, item in forecasts.items()
        }
        conditions, warnings = self.build_evaluation_fields(data, windows), list(forecast.warnings)
        if (fold[windows.last] != HELD_OUT_FOLD).any():
            conditions["cross_validated_f1"] = cross_validate_f1(forecast, conditions["split"])
            conditions["split"] += ", which also chose the cut-offs"
        if not self.trees:
            warnings.append(
                "There are no boosted trees, which need powers and blockages in every fold."
            )
        scored = np.isin(np.arange(len(fold)), windows.target_rows)
        scores = next(iter(modes.values()))
        evaluation = BlockageEvaluation(
            **conditions,
            scores=scores[0],
            f1_intervals=compute_f1_intervals(forecast),
            baselines=self._score_baselines(recording, windows, fold),
            stations=scores,
            modes=modes,
            events=[count_events(recording, scored, station) for station in stations],
            blocked_share=[
                compute_finite_mean(recording.blocked[scored, n]) or 0.0 for n in stations
            ],
            derived_labels="blocked" in recording.assumed,
            inputs=data.modes[0],
            warnings=warnings,
        )
        return BlockageEvaluationResult(forecast, evaluation)

    def fuse_sensors(
        self, per_sensor: FloatArray, mode: Sequence[Sensor]
    ) -> tuple[FloatArray, BoolArray]:
        """Fuse and threshold `per_sensor` probabilities, (windows, stations, steps, sensors)."""
        fusions = self.card.fusion[format_sensor_set(mode)]
        probs = np.stack(
            [fusion.fuse_probabilities(per_sensor[:, n]) for n, fusion in enumerate(fusions)],
            axis=1,
        )
        return probs, probs >= np.array([fusion.cut_offs for fusion in fusions])

    def _predict_fused(
        self, examples: BlockageExamples, mode: tuple[Sensor, ...], fold: IntArray
    ) -> tuple[FloatArray, BoolArray]:
        """Return calibrated probabilities and thresholded flags, (windows, stations, steps)."""
        return self.fuse_sensors(self._predict_unfused(examples, mode, fold), mode)

    def _predict_unfused(
        self, examples: BlockageExamples, mode: tuple[Sensor, ...], fold: IntArray
    ) -> FloatArray:
        """Return the members' mean or, for a window in a fold, the out-of-fold prediction."""
        spec, window_fold, total = self.card.spec, fold[examples.windows.last], None
        for index, member in enumerate(self.ensemble.members):
            if not (mask := (window_fold == index) | (window_fold < 0)).any():
                continue
            output = cast(BlockagePredictor, member).predict_unfused(examples.select(mask), mode)
            if output.shape[:-1] != (expected := (int(mask.sum()), spec.stations, spec.step_count)):
                message = f"Family {spec.family} returned the shape {output.shape[:-1]}."
                fix = f"Make it return (windows, stations, steps ahead), here {expected}."
                raise BoresightError("bad_value", message, fix, "family")
            total = np.zeros((len(mask), *output.shape[1:]), "f4") if total is None else total
            total[mask] += output
        assert total is not None
        total[window_fold < 0] /= len(self.ensemble.members)
        return total

    def _measure_latency(self, window: BlockageExamples) -> Latency:
        """Time the encoding of one row and the whole ensemble's prediction for `window`."""
        inputs, row = self.card.spec.inputs, window.recording.select(window.windows.last)
        fold = np.full(len(window.recording), HELD_OUT_FOLD)

        def run_step() -> None:
            self.embed_rows(self.encoder.encode(row, set(inputs) & set(row.sensors)))
            self._predict_fused(window, inputs, fold)

        return time_function(run_step)

    def _score_baselines(
        self, recording: Recording, windows: Windows, fold: IntArray
    ) -> dict[str, BlockageScores]:
        """Score the baselines. They get oracle inputs: the current label, or the best threshold."""
        assert recording.blocked is not None
        current = np.nan_to_num(recording.blocked[windows.last, :1])
        outputs = {"same_as_now": (windows, np.repeat(current, windows.horizon, axis=1))}
        if self.trees and (found := gather_sweep_levels(recording, windows)):
            subset, level_db = windows.select(found[0]), found[1]
            probs = self.trees.predict_probability(level_db, fold[subset.last])
            outputs["boosted_trees"] = subset, probs
        scores = {}
        for name, (subset, probs) in outputs.items():
            truth = get_target_labels(recording.blocked, subset)[:, 0]
            alarm = probs >= [*map(find_best_threshold, probs.T, truth.T, strict=True)]
            forecast = BlockageForecast(recording, subset, probs[:, None], alarm[:, None])
            scores[name] = forecast.compute_scores()
        return scores


def _find_blockage_family(card: BlockageCard) -> type[BlockagePredictor]:
    family = find_family(card.spec.family, "blockage")
    if not issubclass(family, BlockagePredictor):
        message = (
            f"Family {card.spec.family} declares a blockage head, but is no BlockagePredictor."
        )
        fix = "Derive it from boresight.models.predictor.BlockagePredictor."
        raise BoresightError("unsupported_input", message, fix, "family")
    return family
