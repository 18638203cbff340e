"""The baseline predictors that are reported beside every score."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from scipy.ndimage import convolve1d
from scipy.spatial import KDTree

from boresight.data.recording import Sensor
from boresight.models.config import ModelConfig
from boresight.models.predictor import ArrayPredictor, Examples, Predictor, Tensors
from boresight.models.registry import find_family
from boresight.radio.types import FloatArray

_NEIGHBOUR_COUNT = 25
_TREND_STEPS = 5
_SMOOTHING_KERNEL = 0.5 ** np.abs(np.arange(-32, 33))


class NearestNeighbours(ArrayPredictor):
    """A vote of the 25 training windows that are nearest in position and velocity."""

    accepts = frozenset({"gps"})

    def __init__(self, spec: ModelConfig, arrays: Tensors) -> None:
        super().__init__(spec, arrays)
        self.tree = KDTree(arrays["states"])

    @classmethod
    def fit(cls, spec: ModelConfig, examples: Examples) -> Self:
        states = _compute_motion_state(examples.observe(["gps"])["gps"])
        beams = examples.target_beams.astype(np.int16)
        return cls(spec, {"states": states.astype(np.float32), "beams": beams})

    def probabilities(self, observed: Mapping[Sensor, FloatArray]) -> FloatArray:
        ranks = range(1, min(_NEIGHBOUR_COUNT, len(self.arrays["beams"])) + 1)
        nearest = self.tree.query(_compute_motion_state(observed["gps"]), k=list(ranks))[1]
        beams = self.arrays["beams"][nearest]  # (windows, neighbours, steps)
        votes = np.zeros((len(beams), self.spec.step_count, self.spec.beams + 1), dtype=np.float32)
        window, _, step = np.indices(beams.shape, sparse=True)
        np.add.at(votes, (window, step, beams), 1)  # NO_BEAM votes into the spare last column
        votes = votes[..., :-1]
        # Smoothing over adjacent beams breaks the ties between beams without votes.
        scores = votes + 0.05 * convolve1d(votes, _SMOOTHING_KERNEL, mode="constant") + 1e-3
        return np.asarray(scores / scores.sum(axis=-1, keepdims=True))


def _compute_motion_state(track: FloatArray) -> FloatArray:
    """Return the last position and the displacement over `_TREND_STEPS`, (windows, 6)."""
    earlier = track[:, max(track.shape[1] - 1 - _TREND_STEPS, 0)]
    return np.concatenate([track[:, -1], track[:, -1] - earlier], axis=1)


class LastSweep(ArrayPredictor):
    """Keeps the last sweep's ranking. It needs a full sweep at every step."""

    accepts = frozenset({"sweeps"})

    @classmethod
    def fit(cls, spec: ModelConfig, examples: Examples) -> Self:
        return cls(spec, {})

    def probabilities(self, observed: Mapping[Sensor, FloatArray]) -> FloatArray:
        weight = np.exp(observed["sweeps"][:, -1:])
        return np.repeat(weight / weight.sum(axis=-1, keepdims=True), self.spec.step_count, axis=1)


class MostFrequent(ArrayPredictor):
    """Ranks beams by their frequency as the best beam, and reads no sensor."""

    accepts = frozenset()

    @classmethod
    def fit(cls, spec: ModelConfig, examples: Examples) -> Self:
        return cls(spec, {"shares": examples.compute_beam_shares(spec.beams)})

    def probabilities(self, observed: Mapping[Sensor, FloatArray]) -> FloatArray:
        return np.tile(self.arrays["shares"], (1, self.spec.step_count, 1))


def get_baseline_families(spec: ModelConfig) -> Mapping[str, type[Predictor]]:
    if spec.near_field:
        return {"kalman": find_family("kalman"), "most_frequent": MostFrequent}
    return {"nearest": NearestNeighbours, "last_sweep": LastSweep, "most_frequent": MostFrequent}
