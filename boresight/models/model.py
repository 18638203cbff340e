"""`TrainedModel`, the interface of beam models, blockage models and bundles, and their files.

One version on disk is a JSON card, and named parts in one safetensors file.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Self, cast
from warnings import warn

import numpy as np
import pandas as pd
from pydantic import BaseModel
from safetensors.numpy import load_file, save

from boresight.data.formatting import format_count, join_names
from boresight.data.recording import NO_BEAM, Recording, Sensor, require_recording
from boresight.data.windows import Windows
from boresight.errors import BoresightError
from boresight.models.blockage.card import BlockageEvaluation
from boresight.models.blockage.forecast import BlockageEvaluationResult, BlockageForecast
from boresight.models.card import ModelCard
from boresight.models.config import ModelKind, TrainingConfig
from boresight.models.encoding import Encoded, FrameEncoder, encode_available, find_complete_windows
from boresight.models.ensemble import FoldEnsemble
from boresight.models.evaluation.metrics import EvaluationResult
from boresight.models.evaluation.scores import Evaluation
from boresight.models.forecast import RecordingForecast
from boresight.models.predictor import Tensors
from boresight.models.site import restore_altitudes
from boresight.models.training.cross_validation import CrossValidationData
from boresight.models.training.splits import (
    HELD_OUT_FOLD,
    MIN_FLIGHT_COUNT,
    TrainingRowIndex,
    get_in_sample_warnings,
)
from boresight.radio.types import BoolArray, IntArray

CARD_FILE, WEIGHTS_FILE = "card.json", "weights.safetensors"
Modes = Sequence[tuple[Sensor, ...]]
_MODEL_TYPES: Mapping[ModelKind, str] = {  # imported on use: a bundle needs PyTorch
    "beam model": "boresight.models.beam_model:BeamModel",
    "blockage model": "boresight.models.blockage.model:BlockageModel",
    "bundle": "boresight.models.enwar.bundle:Enwar",
}


def find_model_type(kind: ModelKind) -> type[TrainedModel]:
    return cast(type[TrainedModel], resolve_name(_MODEL_TYPES[kind]))


class EncodedRecording(NamedTuple):
    """A validated recording with each file decoded once, which the parts of a bundle share."""

    recording: Recording
    encoded: Encoded  # by the model's encoder
    embedded: Encoded  # and then by its frame networks
    fold: IntArray  # of each row
    modes: Modes  # the sensor sets to predict from, largest first
    warnings: Sequence[str] = ()


class TrainedModel[
    Forecast: RecordingForecast | BlockageForecast = Any,
    Result: EvaluationResult | BlockageEvaluationResult = Any,
](ABC):
    kind: ClassVar[ModelKind]
    min_flight_count: ClassVar[int] = MIN_FLIGHT_COUNT  # fewer flights are cut into sections
    min_horizon: ClassVar[int] = 0
    card: ModelCard
    validation_result: Result | None = None  # of a part; set by training, and not by `load`

    def __repr__(self) -> str:
        spec = self.card.spec
        return f"{type(self).__name__}({self.card.name!r}, {spec.family}, {spec.inputs})"

    def predict(self, recording: Recording, inputs: Iterable[Sensor] = ()) -> pd.DataFrame:
        """Return one row per full window and step ahead. `inputs` may name fewer sensors.

        Training flights are predicted out of fold; the `split` column identifies them.
        Reasons for skipped windows go to `warnings.warn` and the table's `attrs["warnings"]`.
        """
        forecast = self.forecast(recording, inputs)
        for message in forecast.warnings:
            warn(message, stacklevel=2)
        table = forecast.to_dataframe()
        table.attrs["warnings"] = list(forecast.warnings)
        return table

    def evaluate(
        self, recording: Recording, inputs: Iterable[Sensor] = ()
    ) -> Evaluation | BlockageEvaluation:
        """Score the model and its baselines, never on a flight that trained the weights."""
        return self.run_evaluation(recording, inputs).evaluation

    def forecast(self, recording: Recording, inputs: Iterable[Sensor] = ()) -> Forecast:
        return self.forecast_encoded(self.encode_recording(recording, inputs))

    def run_evaluation(self, recording: Recording, inputs: Iterable[Sensor] = ()) -> Result:
        return self.evaluate_encoded(self.encode_held_out(recording, inputs))

    def get_validation(self) -> BaseModel | None:
        """Return the scores of every head on the validation flights."""
        return self.card.validation

    def list_parts(self) -> Sequence[TrainedModel | None]:
        return (self,)

    def get_main_part(self) -> EnsembleModel[Any, Any]:
        """Return this model or, of a bundle, its beam model."""
        return next(part for part in self.list_parts() if isinstance(part, EnsembleModel))

    def get_part[Part: TrainedModel](self, model_type: type[Part]) -> Part:
        """Return this model or, of a bundle, its beam or blockage model; raise if there is none."""
        for part in self.list_parts():
            if isinstance(part, model_type):
                return part
        raise self.card.make_kind_error(model_type.kind)

    @classmethod
    def add_training_labels(cls, recording: Recording, config: TrainingConfig) -> Recording:
        """Return `recording` with any labels that have to be derived."""
        return recording

    @classmethod
    def require_learnable_labels(cls, recording: Recording, fold: IntArray) -> None:
        """Raise if every label is the same beam, on which any model scores 100%."""
        assert recording.beam is not None and recording.codebook is not None
        labels = recording.beam[:, 0]
        if len(beams := np.unique(labels[labels != NO_BEAM])) != 1:
            return
        column = recording.columns.get("label")
        raise BoresightError(
            "constant_label",
            f"{recording.source} has a constant label: "
            + (f'column "{column}"' if column else "the strongest power")
            + f" gives beam {beams[0] + recording.codebook.first_beam} in every labelled row.",
            "Pass --label with the column of best beams, or add flights in which the beam changes.",
            "label",
        )

    @classmethod
    @abstractmethod
    def fit(cls, data: CrossValidationData) -> Self:
        """Fit, calibrate and validate. `fit_model` prepares `data`."""

    @classmethod
    @abstractmethod
    def load(cls, directory: Path, card: Any) -> Self:
        """Read what `save` wrote. `card` has been read already, and is of this kind of model."""

    @abstractmethod
    def save(self, directory: Path) -> None:
        """Create `directory`, and write the card and weights. `ModelStore` versions it."""

    @abstractmethod
    def encode_recording(self, recording: Recording, inputs: Iterable[Sensor]) -> EncodedRecording:
        """Validate and encode every row."""

    @abstractmethod
    def encode_held_out(self, recording: Recording, inputs: Iterable[Sensor]) -> EncodedRecording:
        """Validate and encode the flights that may be scored, for the baselines as well."""

    @abstractmethod
    def forecast_encoded(self, data: EncodedRecording) -> Forecast:
        """Forecast each full window with the first of `data.modes` whose readings it has."""

    @abstractmethod
    def evaluate_encoded(self, data: EncodedRecording) -> Result:
        """Score the labelled windows that are unseen or have an out-of-fold member."""


@dataclass(repr=False)
class EnsembleModel[
    Forecast: RecordingForecast | BlockageForecast,
    Result: EvaluationResult | BlockageEvaluationResult,
](TrainedModel[Forecast, Result]):
    """A model of one head: an encoder, and a fold ensemble of one family's predictors."""

    sweeps_description: ClassVar[str] = "sweeps"  # in an error about missing readings
    card: ModelCard
    encoder: FrameEncoder
    ensemble: FoldEnsemble
    training_rows: TrainingRowIndex

    def encode_recording(self, recording: Recording, inputs: Iterable[Sensor]) -> EncodedRecording:
        modes = self.list_modes(inputs)
        recording, warnings = self.validate_recording(recording, "gps" in modes[0])
        return self._encode_rows(recording, self.assign_folds(recording), modes, warnings)

    def encode_held_out(self, recording: Recording, inputs: Iterable[Sensor]) -> EncodedRecording:
        modes = self.list_modes(inputs)
        recording, warnings = self.validate_recording(recording, "gps" in modes[0])
        recording, fold = self.select_held_out(recording, warnings)
        return self._encode_rows(recording, fold, modes, warnings, self.list_baseline_inputs())

    def validate_recording(
        self, recording: Recording, uses_gps: bool
    ) -> tuple[Recording, list[str]]:
        """Return `recording` in this model's frame and codebook, and all warnings about it."""
        require_recording(recording)
        self.card.require_same_columns(recording)
        recording = restore_altitudes(recording, self.card.columns)
        recording, warnings = self.card.site.validate_recording(recording, uses_gps)
        return recording, [*warnings, *recording.problems]

    def assign_folds(self, recording: Recording) -> IntArray:
        return self.training_rows.get_row_folds(recording)

    @abstractmethod
    def select_held_out(
        self, recording: Recording, warnings: list[str]
    ) -> tuple[Recording, IntArray]:
        """Return the unseen flights (if too few, the out-of-fold ones) and each row's fold."""

    def list_baseline_inputs(self) -> list[Sensor]:
        return []

    def list_modes(self, inputs: Iterable[Sensor] = ()) -> Modes:
        """Return the model's sensor sets that are subsets of `inputs`, largest first."""
        allowed = {inputs} if isinstance(inputs, str) else set(inputs or self.card.spec.inputs)
        if modes := [mode for mode in self.ensemble.modes if set(mode) <= allowed]:
            return modes
        options = " or ".join(",".join(mode) for mode in self.ensemble.modes)
        message = f'Model "{self.card.name}" cannot predict from {join_names(sorted(allowed))}.'
        raise BoresightError("unsupported_input", message, f"Pass --inputs {options}.", "inputs")

    def build_windows(self, recording: Recording) -> Windows:
        return Windows.from_recording(recording, self.card.spec.history, self.card.spec.horizon)

    def build_full_windows(self, recording: Recording) -> Windows:
        windows = self.build_windows(recording)
        return windows.select(windows.observed_count == windows.history)

    def embed_rows(self, encoded: Encoded) -> Encoded:
        return self.ensemble.embed(encoded)

    def assign_modes(
        self, data: EncodedRecording, rows: Encoded, windows: Windows
    ) -> tuple[dict[tuple[Sensor, ...], BoolArray], list[str]]:
        """Return a mask by mode, with each window in its first complete mode, and warnings."""
        masks, pending, warnings = {}, np.ones(len(windows), dtype=bool), list(data.warnings)
        for mode in data.modes:
            if (mask := pending & find_complete_windows(rows, windows, mode)).any():
                masks[mode], pending = mask, pending & ~mask
                if mode != data.modes[0]:
                    count_text = format_count(int(mask.sum()), "window")
                    warnings.append(f"{count_text} had only {join_names(mode)} to go by.")
        if not masks:
            smallest = (mode for mode in data.modes if len(mode) == len(data.modes[-1]))
            required = " or ".join(map(join_names, smallest))
            raise BoresightError(
                "too_little_data",
                f"{data.recording.source} has no {windows.history} rows in a run with "
                f"{required.replace('sweeps', self.sweeps_description)}.",
                "Run `boresight inspect` on it to see what is missing.",
                "data",
            )
        if pending.any():
            warnings.append(f"{pending.sum():,} windows lack a reading and were skipped.")
        return masks, warnings + get_in_sample_warnings(data.fold[windows.last[~pending]])

    def build_evaluation_fields(self, data: EncodedRecording, windows: Windows) -> dict[str, Any]:
        """Return the measurement conditions that every evaluation of `windows` states."""
        recording, member_count = data.recording, len(self.ensemble.members)
        return {
            "split": describe_split(recording, windows.last, data.fold, member_count),
            "windows": len(windows),
            "history": windows.history,
            "horizon": windows.horizon,
            "step_s": recording.step_s,
            "simulated": recording.simulated,
            "fingerprint": recording.fingerprint,
        }

    def export_parts(self) -> dict[str, Tensors]:
        return {"encoder": self.encoder.tensors, "seen": vars(self.training_rows)}

    def _encode_rows(
        self,
        recording: Recording,
        fold: IntArray,
        modes: Modes,
        warnings: list[str],
        extra_inputs: Iterable[Sensor] = (),
    ) -> EncodedRecording:
        inputs = {*modes[0], *extra_inputs}
        encoded = encode_available(self.encoder, recording, inputs, self.card.spec.horizon)
        warnings += self.encoder.collect_warnings(recording, encoded)
        return EncodedRecording(recording, encoded, self.embed_rows(encoded), fold, modes, warnings)


def write_parts(directory: Path, card: BaseModel, parts: Mapping[str, Tensors]) -> None:
    directory.mkdir()
    (directory / CARD_FILE).write_text(card.model_dump_json(indent=1), encoding="utf-8")
    flat = {
        f"{part}/{key}": np.array(value, order="C")
        for part, tensors in parts.items()
        for key, value in tensors.items()
    }
    (directory / WEIGHTS_FILE).write_bytes(save(flat))  # save_file would mask ENOSPC


def read_parts(directory: Path) -> Mapping[str, Tensors]:
    """Return the tensors by part name. An empty or absent part maps to an empty dictionary."""
    parts: dict[str, Tensors] = defaultdict(dict)
    for name, value in load_file(directory / WEIGHTS_FILE).items():
        part, _, key = name.partition("/")
        parts[part][key] = value
    return parts


def describe_split(
    recording: Recording, rows: IntArray, fold_of_row: IntArray, member_count: int
) -> str:
    flight_count = len(np.unique(recording.flight[rows]))
    noun = "unbroken stretch" if "flights" in recording.assumed else "flight"
    if recording.original_flight is not None:
        noun = "log section"
    if (fold_of_row[rows] == HELD_OUT_FOLD).all():
        return f"{format_count(flight_count, noun)} that the model never saw"
    if member_count == 1:
        return (
            f"{format_count(flight_count, f'validation {noun}')} that the model never learned from"
        )
    if flight_count == 1:
        return f"1 {noun} used in training, each part scored by the member that never saw it"
    return (
        f"{format_count(flight_count, noun)} used in training, "
        "each scored by the member that never saw it"
    )
