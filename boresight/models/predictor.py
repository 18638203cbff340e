"""The interface that every model family and baseline implements."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from boresight.data.recording import NO_BEAM, Recording, Sensor
from boresight.data.unreported_beams import estimate_powers
from boresight.data.windows import Windows, get_step_offsets
from boresight.models.config import ModelConfig, TrainingConfig
from boresight.models.encoding import Encoded, FrameEncoder, gather_windows
from boresight.progress import track_progress
from boresight.radio.types import BoolArray, FloatArray, IntArray

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Examples:
    """Labelled windows over encoded rows."""

    recording: Recording
    encoded: Encoded
    windows: Windows

    @property
    def beam(self) -> IntArray:
        """(rows,), NO_BEAM where unknown."""
        assert self.recording.beam is not None
        return self.recording.beam[:, 0]

    @property
    def power(self) -> FloatArray | None:
        """(rows, beams), linear; estimated for the beams that a partial report omits."""
        if self.recording.power_beams is None or self.recording.is_near_field:
            return self.recording.get_full_powers()
        return estimate_powers(self.recording, np.arange(len(self.recording)))

    def select(self, selection: BoolArray | IntArray | slice) -> Self:
        return replace(self, windows=self.windows.select(selection))

    def observe(self, inputs: Iterable[Sensor]) -> Encoded:
        return gather_windows(self.encoded, self.windows, inputs)

    @property
    def target_beams(self) -> IntArray:
        return self.windows.get_target_beams(self.beam)

    def compute_beam_shares(self, beam_count: int) -> FloatArray:
        """Return each beam's smoothed frequency among the labels, (beams,)."""
        beams = self.target_beams
        counts = np.bincount(beams[beams != NO_BEAM], minlength=beam_count) + 0.1
        return np.asarray(counts / counts.sum(), np.float32)

    @property
    def rows(self) -> IntArray:
        """Every row that the windows observe or predict."""
        return np.union1d(self.windows.observed_rows, self.windows.target_rows)


def get_target_labels(blocked: FloatArray, windows: Windows) -> FloatArray:
    """Return the labels at the target rows, (windows, stations, steps); NaN past a segment."""
    in_segment = windows.last[:, None] + get_step_offsets(windows.horizon) <= windows.end[:, None]
    return np.where(in_segment[..., None], blocked[windows.target_rows], np.nan).transpose(0, 2, 1)


@dataclass(frozen=True)
class BlockageExamples(Examples):
    """Windows for a blockage head. "sweeps" are absolute levels [dB], (rows, stations, beams)."""

    stations: int
    encoder: FrameEncoder
    beam_predictor: Predictor | None  # see `BlockagePredictor.needs_beam_predictor`
    embedded: Encoded  # the rows as `beam_predictor` reads them

    @property
    def target_blocked(self) -> FloatArray:
        """(windows, stations, steps ahead): 1 if blocked, 0 if clear, NaN if unknown."""
        assert self.recording.blocked is not None
        return get_target_labels(self.recording.blocked[:, : self.stations], self.windows)


class Prediction(NamedTuple):
    chance: FloatArray  # (windows, steps ahead, beams)
    position_m: FloatArray | None = None  # (windows, steps ahead, 3), with a "trajectory" head


LivePredictor = Callable[[Encoded], Prediction]


class Predictor(ABC):
    """Beam probabilities from a window of rows that `encoder` has encoded one by one."""

    accepts: ClassVar[frozenset[Sensor]]
    heads: ClassVar[frozenset[str]] = frozenset({"beam"})
    encoder: ClassVar[type[FrameEncoder]] = FrameEncoder
    usual_inputs: ClassVar[tuple[Sensor, ...]] = ("gps", "camera")  # where the data has them
    history: ClassVar[int] = 10
    horizon: ClassVar[int] = 5
    members: ClassVar[int] = 5  # one per fold; 1 holds out `validation_share` of the flights
    near_field: ClassVar[bool] = False  # whether it can use a codebook of focal points
    underdog: ClassVar[bool] = False  # "auto" tries it even if it ignores an input
    batch_windows: ClassVar[int] = 2048  # windows per call of `predict`
    compiled_windows: ClassVar[int] = 0  # windows per offline call of `live`; 0 disables it

    @classmethod
    def count_members(cls, config: TrainingConfig) -> int:
        """Return the ensemble size for `config`, whose inputs are resolved."""
        return cls.members

    @classmethod
    def get_default_history(cls, inputs: tuple[Sensor, ...]) -> int:
        return cls.history

    @classmethod
    def fit_encoder(cls, recording: Recording, spec: ModelConfig) -> FrameEncoder:
        return cls.encoder.fit(recording, spec.inputs)

    @classmethod
    @abstractmethod
    def fit(cls, spec: ModelConfig, examples: Examples) -> Self:
        """Fit a predictor. The result is deterministic in `spec` and `examples`."""

    @classmethod
    def fit_each(
        cls, specs: Sequence[ModelConfig], training_sets: Sequence[Examples]
    ) -> list[Self]:
        """Fit an ensemble's members, whose `specs` differ only in the seed."""
        tracked = track_progress(training_sets, f"Training {specs[0].family}")
        return [cls.fit(spec, examples) for spec, examples in zip(specs, tracked, strict=True)]

    @classmethod
    @abstractmethod
    def load(cls, spec: ModelConfig, tensors: Tensors) -> Self:
        """Rebuild a predictor from the result of `tensors`."""

    @abstractmethod
    def tensors(self) -> Tensors:
        """Return all learned arrays by name."""

    @abstractmethod
    def probabilities(self, observed: Mapping[Sensor, FloatArray]) -> FloatArray:
        """Return (windows, steps ahead, beams) from each sensor's (windows, history, ...)."""

    def embed(self, encoded: Encoded) -> Encoded:
        """Return the rows as `predict` reads them. A sole member runs its frame networks here."""
        return encoded

    def predict(self, observed: Mapping[Sensor, FloatArray]) -> Prediction:
        """Return the outputs of all heads."""
        return Prediction(self.probabilities(observed))

    @classmethod
    def live(cls, members: Sequence[Self], example: Encoded) -> LivePredictor | None:
        """Return the members' mean compiled for the shapes of `example`; None if unsupported."""
        return None

    @classmethod
    def rehearse(
        cls, spec: ModelConfig, examples: Examples, window_count: int
    ) -> tuple[Self, float]:
        """Fit a few `examples`; return the predictor and the time [s] to fit `window_count`."""
        started_s = time.perf_counter()
        predictor = cls.fit(spec, examples)
        return predictor, (time.perf_counter() - started_s) * window_count / len(examples.windows)

    def moved_to_fit(self, examples: Examples) -> Self | None:
        """Return a copy with the array pose fitted to `examples`; None if it has no pose."""
        return None

    @classmethod
    def modes(cls, inputs: tuple[Sensor, ...]) -> list[tuple[Sensor, ...]]:
        """Return the sensor sets that one fitted predictor supports, largest first."""
        return [inputs]


class ArrayPredictor(Predictor):
    """A predictor whose whole state is a dictionary of arrays."""

    def __init__(self, spec: ModelConfig, arrays: Tensors) -> None:
        self.spec, self.arrays = spec, arrays

    @classmethod
    def load(cls, spec: ModelConfig, tensors: Tensors) -> Self:
        return cls(spec, tensors)

    def tensors(self) -> Tensors:
        return self.arrays


class BlockagePredictor(Predictor):
    """A family with a blockage head. The model calibrates its output and chooses the thresholds.

    `fit` gets `BlockageExamples`. `probabilities` returns (windows, `spec.stations`, steps ahead).
    """

    heads = frozenset({"blockage"})
    beam_family: ClassVar[type[Predictor]]  # required if `needs_beam_predictor` can be true

    @classmethod
    def needs_beam_predictor(cls, spec: ModelConfig, recording: Recording) -> bool:
        """Return whether a sole member locates the user with a predictor of `beam_family`."""
        return False

    @classmethod
    def get_fusion_temperatures(cls, spec: ModelConfig) -> Sequence[float]:
        """Return the softmax temperatures to try for the weights of `predict_unfused`'s outputs."""
        return (1.0,)

    def predict_unfused(self, examples: BlockageExamples, mode: tuple[Sensor, ...]) -> FloatArray:
        """Return the probabilities for late fusion, (windows, stations, steps ahead, outputs)."""
        starts = range(0, len(examples.windows), size := self.batch_windows)
        batches = (examples.select(slice(start, start + size)).observe(mode) for start in starts)
        return np.concatenate([*map(self.probabilities, batches)])[..., None]
