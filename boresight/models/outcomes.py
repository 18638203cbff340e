"""`Outcomes`: a model's result on each scored sample, with the recording that it was scored on.

A stored version keeps those of its validation, so analysis and retraining need no data file.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from boresight.data.readers.cache import deserialize_recording, serialize_recording
from boresight.data.recording import Recording
from boresight.models.blockage.forecast import BlockageEvaluationResult
from boresight.models.evaluation.metrics import EvaluationResult
from boresight.models.predictor import get_target_labels
from boresight.radio.types import IntArray

OUTCOMES_FILE = "outcomes.npz"
_BASELINE_PREFIX = "rank of "
_SAMPLE_PREFIX, _RECORDING_PREFIX = "samples/", "recording/"


@dataclass(frozen=True)
class Outcomes:
    """The columns of `samples` are `row` (the predicted one), `step` and `log_loss`, and:

    for beams: `rank` of the best beam, `chosen`, `loss_db`, `sweep_size`, and each baseline's rank;
    for blockage, one step ahead at the first station: `alarm` and `blocked`.
    """

    recording: Recording  # in the model's frame and codebook
    fold: IntArray  # of each row
    samples: pd.DataFrame

    @classmethod
    def from_result(cls, result: EvaluationResult | BlockageEvaluationResult) -> Self:
        forecast = result.forecast
        assert forecast.fold is not None
        if isinstance(result, BlockageEvaluationResult):
            return cls(forecast.recording, forecast.fold, _tabulate_blockage(result))
        return cls(forecast.recording, forecast.fold, _tabulate_beams(result))

    @classmethod
    def load(cls, path: Path, source: str) -> Self:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)

        def select_arrays(prefix: str) -> dict[str, Any]:
            return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

        values = json.loads(arrays["values"].tobytes()) | {"source": source}
        recording = deserialize_recording(select_arrays(_RECORDING_PREFIX), values)
        return cls(recording, arrays["fold"], pd.DataFrame(select_arrays(_SAMPLE_PREFIX)))

    def save(self, path: Path) -> None:
        recording_arrays, values = serialize_recording(self.recording)
        del values["source"], values["paths"]  # the card names the data
        arrays = {_RECORDING_PREFIX + name: array for name, array in recording_arrays.items()}
        arrays |= {
            f"{_SAMPLE_PREFIX}{name}": column.to_numpy() for name, column in self.samples.items()
        }
        arrays |= {
            "fold": self.fold,
            "values": np.frombuffer(json.dumps(values).encode(), np.uint8),
        }
        with path.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)

    @property
    def has_beams(self) -> bool:
        return "rank" in self.samples

    @property
    def rows(self) -> IntArray:
        return np.asarray(self.samples["row"])

    def list_baselines(self) -> list[str]:
        columns = (name for name in self.samples.columns if name.startswith(_BASELINE_PREFIX))
        return [name.removeprefix(_BASELINE_PREFIX) for name in columns]

    def compute_terms(self, top_k: int, baseline: str | None = None) -> pd.DataFrame:
        """Return each sample's `hits` and `weight`. The ratio of their sums is the main score.

        That is top-k accuracy for beams, and F1 for blockage.
        """
        if not self.has_beams:
            alarm, blocked = self.samples["alarm"], self.samples["blocked"]
            return pd.DataFrame({"hits": 2.0 * (alarm & blocked), "weight": 1.0 * alarm + blocked})
        rank = self.samples[_BASELINE_PREFIX + baseline if baseline else "rank"]
        return pd.DataFrame({"hits": 1.0 * (rank < top_k), "weight": 1.0 * rank.notna()})

    def build_sample_keys(self) -> pd.MultiIndex:
        """Return keys that identify a sample in any selection of whole flights."""
        keys = pd.DataFrame({"flight": self.recording.cluster, "index": self.recording.index})
        keys["occurrence"] = keys.groupby(["flight", "index"]).cumcount()
        keys = keys.iloc[self.rows].assign(step=self.samples["step"].to_numpy())
        return pd.MultiIndex.from_frame(keys)


def compute_score(terms: pd.DataFrame) -> float | None:
    """Return the main score of `Outcomes.compute_terms` rows, or None if they have no weight."""
    weight = terms["weight"].sum()
    return float(terms["hits"].sum() / weight) if weight else None


def _tabulate_beams(result: EvaluationResult) -> pd.DataFrame:
    metrics = result.metrics
    integers = {name: getattr(metrics, name) for name in ("row", "step", "rank", "chosen")}
    samples = pd.DataFrame(integers | {"sweep_size": metrics.measures["sweep_set_size"]})
    floats = {name: metrics.measures[name] for name in ("loss_db", "log_loss")}
    keys = pd.MultiIndex.from_arrays([metrics.row, metrics.step])
    for name, baseline in result.baseline_metrics.items():
        rank = pd.Series(baseline.rank, pd.MultiIndex.from_arrays([baseline.row, baseline.step]))
        floats[_BASELINE_PREFIX + name] = rank.reindex(keys).to_numpy(float)
    return samples.astype(np.int32).join(pd.DataFrame(floats, dtype=np.float32))


def _tabulate_blockage(result: BlockageEvaluationResult) -> pd.DataFrame:
    forecast = result.forecast
    assert forecast.recording.blocked is not None
    truth = get_target_labels(forecast.recording.blocked, forecast.windows)[:, 0, 0]
    probability = forecast.probability[:, 0, 0]
    samples = pd.DataFrame(
        {
            "row": forecast.windows.last + 1,
            "step": 1,
            "alarm": forecast.blocked[:, 0, 0],
            "blocked": truth == 1,
            "log_loss": -np.log(
                np.maximum(np.where(truth == 1, probability, 1 - probability), 1e-9)
            ),
        }
    )
    return samples[np.isfinite(truth)].reset_index(drop=True)
