"""Beam forecasts for a recording's windows, as rankings truncated to `MAX_RANKED_BEAMS`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from boresight.data.recording import Recording
from boresight.data.windows import Windows, get_step_offsets
from boresight.errors import BoresightError
from boresight.models.training.splits import get_split_labels
from boresight.radio.metrics import rank_beams
from boresight.radio.types import BoolArray, FloatArray, IntArray

MAX_RANKED_BEAMS = 256


@dataclass(frozen=True)
class BeamRanking:
    """The most probable beams. The others share the remaining probability equally."""

    beams: IntArray  # (..., ranked), by descending probability
    probability: FloatArray  # (..., ranked)
    codebook_size: int

    @classmethod
    def from_probabilities(cls, probability: FloatArray) -> Self:
        """Rank the beams by `probability`, (..., beams)."""
        if probability.shape[-1] <= MAX_RANKED_BEAMS:
            beams = rank_beams(probability)
        else:
            beams = np.argpartition(-probability, MAX_RANKED_BEAMS, axis=-1)[..., :MAX_RANKED_BEAMS]
            order = rank_beams(np.take_along_axis(probability, beams, axis=-1))
            beams = np.take_along_axis(beams, order, axis=-1)
        ranked = np.take_along_axis(probability, beams, axis=-1)
        return cls(beams.astype(np.int32), ranked, probability.shape[-1])

    @classmethod
    def concatenate(cls, parts: Sequence[BeamRanking]) -> Self:
        beams = np.concatenate([part.beams for part in parts])
        return cls(
            beams, np.concatenate([part.probability for part in parts]), parts[0].codebook_size
        )

    def __getitem__(self, selection: Any) -> Self:
        return replace(self, beams=self.beams[selection], probability=self.probability[selection])

    def to_probabilities(self) -> FloatArray:
        """Return the probability of every beam, (..., codebook_size)."""
        probability = self._compute_unranked_probability().repeat(self.codebook_size, axis=-1)
        np.put_along_axis(probability, self.beams, self.probability, axis=-1)
        return probability

    def find_rank(self, beam: IntArray) -> IntArray:
        """Return the zero-based rank of `beam`, (...), or the ranking's length if absent."""
        matches = self.beams == beam[..., None]
        return np.asarray(
            np.where(matches.any(axis=-1), matches.argmax(axis=-1), matches.shape[-1])
        )

    def compute_log_loss(self, best: IntArray) -> FloatArray:
        probability = np.concatenate(
            [self.probability, self._compute_unranked_probability()], axis=-1
        )
        at_best = np.take_along_axis(probability, self.find_rank(best)[..., None], axis=-1)[..., 0]
        return np.asarray(-np.log(np.maximum(at_best, 1e-9)))

    def apply_temperature(self, temperature: float) -> Self:
        exponent, peak = np.float32(1 / temperature), self.probability[..., :1]
        weight = (self.probability / peak) ** exponent
        unranked = self._unranked_count * (self._compute_unranked_probability() / peak) ** exponent
        return replace(self, probability=weight / (weight.sum(axis=-1, keepdims=True) + unranked))

    @property
    def _unranked_count(self) -> int:
        return int(self.codebook_size - self.beams.shape[-1])

    def _compute_unranked_probability(self) -> FloatArray:
        remainder = np.maximum(1 - self.probability.sum(axis=-1, keepdims=True), 0)
        return np.asarray(remainder / max(self._unranked_count, 1))


TABLE_BEAM_COUNT = 5


@dataclass(frozen=True)
class RecordingForecast:
    recording: Recording
    windows: Windows
    ranking: BeamRanking  # (windows, steps)
    position_m: FloatArray | None = None  # (windows, steps, 3)
    sweep_size: IntArray | None = None  # (windows, steps): the sweep set's beam count
    warnings: Sequence[str] = ()
    fold: IntArray | None = None  # (rows,): fold index, HELD_OUT_FOLD or TRAIN_ONLY_FOLD

    @classmethod
    def concatenate(cls, parts: Sequence[Self], warnings: Sequence[str], fold: IntArray) -> Self:
        """Merge forecasts for disjoint windows of one recording, in row order."""

        def concatenate_field(name: str) -> Any:
            arrays = [getattr(part, name) for part in parts]
            return None if arrays[0] is None else np.concatenate(arrays)

        windows = Windows.concatenate([part.windows for part in parts])
        ranking = BeamRanking.concatenate([part.ranking for part in parts])
        arrays = map(concatenate_field, ("position_m", "sweep_size"))
        merged = cls(parts[0].recording, windows, ranking, *arrays)
        return replace(merged.select(np.argsort(windows.last)), warnings=warnings, fold=fold)

    def select(self, selection: BoolArray | IntArray) -> Self:
        return replace(
            self,
            windows=self.windows.select(selection),
            ranking=self.ranking[selection],
            position_m=None if self.position_m is None else self.position_m[selection],
            sweep_size=None if self.sweep_size is None else self.sweep_size[selection],
        )

    def select_scorable(self) -> Self:
        """Select the windows whose target rows are in the recording and labelled."""
        assert self.recording.beam is not None
        mask = self.windows.is_scorable(self.recording.beam[:, 0])
        if not mask.any():
            row_count = self.windows.history + self.windows.horizon
            message = f"{self.recording.source} has no labelled run of {row_count} rows to score."
            raise BoresightError("too_little_data", message, "Use longer flights.", "data")
        return self.select(mask)

    def to_dataframe(self) -> pd.DataFrame:
        """Return one row per window and step ahead, in the data's beam numbering."""
        recording = self.recording
        assert recording.codebook is not None and self.sweep_size is not None
        assert self.fold is not None
        steps = get_step_offsets(self.windows.horizon)
        last = np.repeat(self.windows.last, len(steps))
        probability = self.ranking.probability.reshape(len(last), -1)
        beams = self.ranking.beams.reshape(len(last), -1) + recording.codebook.first_beam
        ranks = range(min(TABLE_BEAM_COUNT, beams.shape[1]))
        names = np.arange(beams.max() + 1).astype(str).astype(object)
        columns = {
            "index": recording.index[last],
            "step": np.tile(steps, len(self.windows)),
            **{f"beam_{rank + 1}": beams[:, rank] for rank in ranks},
            **{f"p_{rank + 1}": probability[:, rank].astype(float).round(5) for rank in ranks},
            "sweep_set": [
                " ".join(names[row[:size]])
                for row, size in zip(beams, self.sweep_size.ravel(), strict=True)
            ],
        }
        if self.position_m is not None:
            axes = self.position_m.reshape(-1, 3).round(3).T
            columns |= dict(zip(("x_m", "y_m", "z_m"), axes, strict=True))
        return pd.DataFrame(columns | build_flight_columns(recording, last, self.fold))


def build_flight_columns(recording: Recording, last: IntArray, fold: IntArray) -> dict[str, Any]:
    """Return the last columns of a prediction table whose windows end at the rows `last`."""
    drone = {"drone": recording.drone[last]} if "drone" in recording.columns else {}
    return {"flight": recording.flight[last], **drone, "split": get_split_labels(fold[last])}
