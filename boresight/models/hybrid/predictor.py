"""The base network of the hybrid families, its vectorized ensemble training, and its predictor."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from boresight.data.recording import NO_BEAM, Sensor
from boresight.data.windows import Windows
from boresight.models.config import ModelConfig
from boresight.models.encoding import Encoded, is_present
from boresight.models.layers.beam_geometry import (
    BeamHead,
    CandidateSelector,
    GeometryEncoder,
    GeometryEncoding,
    SweepEncoder,
)
from boresight.models.layers.mamba import select_fastest_mixers
from boresight.models.layers.pose import normalize_beam_index
from boresight.models.layers.tensors import (
    export_state,
    has_weight_decay,
    load_state,
    to_device_tensors,
)
from boresight.models.predictor import Examples, LivePredictor, Prediction, Predictor, Tensors
from boresight.models.runtime.compilation import compile_network, compile_training_loss
from boresight.models.training.loop import UpdateSchedule, run_training_loop, select_device
from boresight.progress import track_progress
from boresight.radio.metrics import to_db
from boresight.radio.types import FloatArray

Modes = list[tuple[Sensor, ...]]
SensorEncodings = Mapping[Sensor, GeometryEncoding]


class BeamNetwork(nn.Module, ABC):
    width_factor: ClassVar[int] = 1  # hidden width divided by the configured width

    def __init__(self, spec: ModelConfig) -> None:
        super().__init__()
        self.spec = spec
        self.sights = nn.ModuleDict()
        self.feature_counts: dict[Sensor, int] = {}
        for sensor in spec.inputs:
            encoder: GeometryEncoder | SweepEncoder | CandidateSelector
            if sensor == "sweeps":
                encoder = SweepEncoder(spec.history, spec.horizon, spec.beams)
            else:
                encoder = (CandidateSelector if sensor == "camera" else GeometryEncoder)(
                    spec.history, spec.horizon
                )
            self.sights[sensor] = encoder
            self.feature_counts[sensor] = encoder.feature_count
        self.head = BeamHead(self.width_factor * spec.width, spec.beams, len(spec.inputs))

    @abstractmethod
    def compute_hidden(self, mode_encodings: Sequence[SensorEncodings]) -> list[Tensor]:
        """Return each mode's hidden vectors, (batch, steps, hidden width)."""

    def forward(self, observed: Mapping[Sensor, Tensor], modes: Modes) -> list[Tensor]:
        """Return each mode's log-probabilities, (batch, steps, beams)."""
        numeric: dict[Sensor, GeometryEncoding] = {}
        if "gps" in observed:
            numeric["gps"] = self.sights["gps"](observed["gps"])
        if "sweeps" in observed:
            numeric["sweeps"] = self.sights["sweeps"](observed["sweeps"], numeric.get("gps"))
        mode_encodings: list[dict[Sensor, GeometryEncoding]] = []
        for mode in modes:
            encodings = {sensor: numeric[sensor] for sensor in mode if sensor in numeric}
            if "camera" in mode:
                hint = encodings.get("sweeps") or encodings.get("gps")
                encodings["camera"] = self.sights["camera"](observed["camera"], hint)
            mode_encodings.append(encodings)
        outputs = []
        for encodings, hidden in zip(
            mode_encodings, self.compute_hidden(mode_encodings), strict=True
        ):
            # The sweep encoder's estimate already includes the bias-corrected GPS estimate.
            sources = [
                sensor for sensor in encodings if sensor != "gps" or "sweeps" not in encodings
            ]
            coords = {
                self.spec.inputs.index(sensor): encodings[sensor].future_coord for sensor in sources
            }
            sweep_db = observed["sweeps"][:, -1] if "sweeps" in encodings else None
            outputs.append(self.head(hidden, coords, sweep_db))
        return outputs

    def fit_geometry(self, examples: Examples) -> None:
        """Initialize each sensor's geometry before gradient descent refines it."""
        sample = examples.windows.select(slice(None, None, len(examples.windows) // 2000 + 1))
        for sensor, encoder in self._get_pose_encoders().items():
            encoder.fit_geometry(
                *self._select_labelled(examples, sensor),
                examples.encoded[sensor][sample.observed_rows],
            )

    def refit_pose(self, examples: Examples) -> None:
        """Refit each sensor's pose. Gradient steps on so few sweeps would only fit noise."""
        for sensor, encoder in self._get_pose_encoders().items():
            encoder.refit_pose(*self._select_labelled(examples, sensor))

    def _get_pose_encoders(self) -> dict[Sensor, GeometryEncoder | CandidateSelector]:
        encoders = {sensor: self.sights[sensor] for sensor in self.spec.inputs}
        return {
            name: module
            for name, module in encoders.items()
            if isinstance(module, GeometryEncoder | CandidateSelector)
        }

    def _select_labelled(self, examples: Examples, sensor: Sensor) -> tuple[FloatArray, FloatArray]:
        """Return the labelled rows' readings and their normalized best-beam indices."""
        rows, readings = examples.rows, examples.encoded[sensor]
        rows = rows[(examples.beam[rows] != NO_BEAM) & is_present(readings[rows])]
        return readings[rows], normalize_beam_index(
            examples.beam[rows].astype(float), self.spec.beams
        )


_CENTRE_KEY = "sights.gps.centre"


class VectorizedEnsemble(nn.Module):
    """Runs copies of all members in each operation; positions come from `centre_inputs`.

    A member is so small that launching an operation costs as much as its arithmetic.
    """

    def __init__(self, networks: Sequence[BeamNetwork]) -> None:
        super().__init__()
        states = [network.state_dict() for network in networks]
        stacked = {name: torch.stack([entries[name] for entries in states]) for name in states[0]}
        self._origin_m = torch.zeros(3).numpy()
        if _CENTRE_KEY in stacked:  # so that single precision is enough, even for map coordinates
            self._origin_m = stacked[_CENTRE_KEY][0].cpu().numpy()
            stacked[_CENTRE_KEY] = stacked[_CENTRE_KEY] - stacked[_CENTRE_KEY][0]
        self._shapes: list[dict[str, torch.Size]] = [{}, {}, {}]
        parameters = dict(networks[0].named_parameters())
        for name, value in states[0].items():
            group = int(not has_weight_decay(name, value)) if name in parameters else 2
            self._shapes[group][name] = value.shape
        # One row per member, so the optimiser updates two tensors rather than hundreds.
        rows = {name: value.reshape(len(states), -1).float() for name, value in stacked.items()}
        empty = next(iter(rows.values()))[:, :0]  # a network that reads only sweeps has no buffers
        decaying, steady, fixed = (
            torch.cat([empty, *(rows[name] for name in entries)], dim=1) for entries in self._shapes
        )
        self.decaying, self.steady = nn.Parameter(decaying), nn.Parameter(steady)
        self.fixed = nn.Buffer(fixed)
        self._template = (copy.deepcopy(networks[0]),)  # in a tuple, so that it is no submodule

    def centre_inputs(self, observed: Mapping[Sensor, FloatArray]) -> list[FloatArray]:
        return [rows - self._origin_m if name == "gps" else rows for name, rows in observed.items()]

    def forward(self, observed: Mapping[Sensor, Tensor], modes: Modes, shared: bool) -> Tensor:
        """Return log-probabilities, (members, modes, batch, steps, beams).

        shared: whether all members see one batch; if not, members are the inputs' first axis.
        """
        template = self._template[0].train(self.training)

        def run_member(rows: tuple[Tensor, ...], inputs: Mapping[Sensor, Tensor]) -> Tensor:
            output = torch.func.functional_call(
                template, self._unflatten_state(rows), (inputs, modes)
            )
            return torch.stack(output)

        run_all = torch.vmap(run_member, (0, None if shared else 0), randomness="different")
        log_probs: Tensor = run_all((self.decaying, self.steady, self.fixed), observed)
        return log_probs

    def clip_gradients(self) -> None:
        """Clip each member's gradient to a norm of 1, as if it were trained alone."""
        gradients = [param.grad for param in self.parameters() if param.grad is not None]
        norm = torch.cat(gradients, dim=1).norm(dim=1, keepdim=True)
        for gradient in gradients:
            gradient /= norm.clamp(min=1)

    def copy_weights_to(self, networks: Sequence[BeamNetwork]) -> None:
        for network, *rows in zip(networks, self.decaying, self.steady, strict=True):
            network.load_state_dict(self._unflatten_state(rows), strict=False)

    def _unflatten_state(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            name: part.view(shape)
            for row, shapes in zip(rows, self._shapes, strict=False)
            for (name, shape), part in zip(
                shapes.items(), row.split([shape.numel() for shape in shapes.values()]), strict=True
            )
        }


class MeanProbability(nn.Module):
    """The members' mean probabilities, from the windows of a mode's sensors in its order."""

    def __init__(self, ensemble: VectorizedEnsemble, mode: tuple[Sensor, ...]) -> None:
        super().__init__()
        self.ensemble, self._mode = ensemble, mode

    def forward(self, *windows: Tensor) -> Tensor:
        observed = dict(zip(self._mode, windows, strict=True))
        probs: Tensor = self.ensemble(observed, [self._mode], True)[:, 0].exp()
        return probs.mean(dim=0)


BATCH_SIZE = 128
LEARNING_RATE = 5e-3
# A model can tell flights apart by their height or lane and learn each one's GPS bias, which
# is useless on the next flight. Stronger decay on less data lets the geometry dominate.
_DECAY_AT_7000_WINDOWS = 2.0
_MAX_DECAY = 40.0
_SOFT_LABEL_WEIGHT = 0.25
_TEMPERATURE_DB = 0.15


def train_networks(
    networks: Sequence[BeamNetwork],
    training_sets: Sequence[Examples],
    modes: Modes,
    update_count: int,
) -> None:
    """Train `networks` in parallel, each on its training set; all sets index the same rows."""
    spec, device, ensemble = networks[0].spec, select_device(), VectorizedEnsemble(networks)
    labels = torch.tensor(
        compute_soft_labels(training_sets[0], spec.beams), dtype=torch.float32, device=device
    )

    def to_tensors(batch: Examples) -> tuple[Tensor, ...]:
        windows = [
            array.astype(np.float32) for array in ensemble.centre_inputs(batch.observe(spec.inputs))
        ]
        arrays = (batch.windows.target_rows, batch.target_beams != NO_BEAM, *windows)
        return tuple(
            torch.tensor(array, device=device).unflatten(0, (-1, BATCH_SIZE)) for array in arrays
        )

    seeds = [network.spec.seed for network in networks]
    example = to_tensors(next(sample_batches(training_sets, seeds, 1)))
    loss = compile_training_loss(
        _EnsembleLoss(ensemble, labels, spec.inputs, modes), example, update_count
    )
    groups = [
        {"params": [ensemble.decaying], "weight_decay": compute_weight_decay(training_sets)},
        {"params": [ensemble.steady], "weight_decay": 0.0},
    ]
    batches = sample_batches(training_sets, seeds, update_count)
    run_training_loop(
        ensemble,
        groups,
        track_progress(batches, f"Training {spec.family}", update_count),
        update_count,
        lambda batch: loss(*to_tensors(batch)),
        LEARNING_RATE,
        ensemble.clip_gradients,
    )
    ensemble.copy_weights_to(networks)


class _EnsembleLoss(nn.Module):
    """The sum of the members' cross-entropies, over every mode."""

    def __init__(
        self, ensemble: VectorizedEnsemble, labels: Tensor, inputs: tuple[Sensor, ...], modes: Modes
    ) -> None:
        super().__init__()
        self.ensemble, self._labels, self._inputs, self._modes = ensemble, labels, inputs, modes

    def forward(self, targets: Tensor, mask: Tensor, *windows: Tensor) -> Tensor:
        labels = self._labels[targets] * mask[..., None]
        output = self.ensemble(dict(zip(self._inputs, windows, strict=True)), self._modes, False)
        losses: Tensor = -(output * labels[:, None]).flatten(1).sum(dim=1)
        return (losses / labels.flatten(1).sum(dim=1)).sum()


def sample_batches(
    training_sets: Sequence[Examples], seeds: Sequence[int], update_count: int
) -> Iterator[Examples]:
    """Yield per update BATCH_SIZE windows of each training set, concatenated in order."""
    combined = replace(
        training_sets[0], windows=Windows.concatenate([subset.windows for subset in training_sets])
    )
    counts = [len(subset.windows) for subset in training_sets]
    rngs = map(np.random.default_rng, seeds)
    draws = list(zip(rngs, np.cumsum([0, *counts[:-1]]), counts, strict=True))
    for _ in range(update_count):
        indices = [start + rng.integers(count, size=BATCH_SIZE) for rng, start, count in draws]
        yield combined.select(np.concatenate(indices))


def compute_weight_decay(training_sets: Sequence[Examples]) -> float:
    window_count = np.mean([len(examples.windows) for examples in training_sets])
    return float(min(_DECAY_AT_7000_WINDOWS * (7000 / window_count) ** 0.8, _MAX_DECAY))


def compute_soft_labels(examples: Examples, beam_count: int) -> FloatArray:
    """Return labels smoothed over nearly as strong beams, (rows, beams); 0 if unlabelled."""
    labels: FloatArray = (examples.beam[:, None] == np.arange(beam_count)).astype(np.float32)
    if examples.power is None:
        return labels
    level_db = to_db(examples.power) - to_db(examples.power.max(axis=1, keepdims=True))
    soft = np.exp(level_db / _TEMPERATURE_DB)
    soft /= soft.sum(axis=1, keepdims=True)
    agrees = (examples.beam != NO_BEAM) & (level_db[np.arange(len(labels)), examples.beam] == 0)
    return np.asarray(labels + agrees[:, None] * _SOFT_LABEL_WEIGHT * np.nan_to_num(soft - labels))


_SCHEDULE = UpdateSchedule(
    BATCH_SIZE, default_epochs=16, default_update_range=(300, 840), min_update_count=12
)
_TIMED_UPDATE_COUNT = 4


class NetworkPredictor(Predictor):
    network_type: ClassVar[type[BeamNetwork]]
    compiled_windows = 32 if select_device().type == "cpu" else 0

    def __init__(self, network: BeamNetwork) -> None:
        self.network = network.to(select_device()).eval()
        self._batch_network: BeamNetwork | None = None

    @classmethod
    def fit(cls, spec: ModelConfig, examples: Examples) -> Self:
        return cls.fit_each([spec], [examples])[0]

    @classmethod
    def fit_each(
        cls, specs: Sequence[ModelConfig], training_sets: Sequence[Examples]
    ) -> list[Self]:
        """Train on a fixed schedule; without early stopping the held-out fold can calibrate."""
        window_count = sum(len(item.windows) for item in training_sets) // len(training_sets)
        update_count = _SCHEDULE.count_updates(specs[0].epochs, window_count)
        with torch.random.fork_rng():
            members = [cls.from_geometry(*pair) for pair in zip(specs, training_sets, strict=True)]
            networks = [member.network for member in members]
            train_networks(networks, training_sets, cls.modes(specs[0].inputs), update_count)
        return members

    @classmethod
    def from_geometry(cls, spec: ModelConfig, examples: Examples) -> Self:
        """Return an untrained predictor with its geometry initialized. Seeds torch."""
        torch.manual_seed(spec.seed)
        network = cls.network_type(spec)
        network.fit_geometry(examples)
        return cls(network)

    @classmethod
    def rehearse(cls, spec: ModelConfig, examples: Examples, windows: int) -> tuple[Self, float]:
        with torch.random.fork_rng():
            predictor, member_count = cls(cls.network_type(spec)), cls.members
            for update_count in (2, _TIMED_UPDATE_COUNT):  # the first few only warm up
                started_s = time.perf_counter()
                networks = [predictor.network] * member_count
                training_sets = [examples] * member_count
                train_networks(networks, training_sets, cls.modes(spec.inputs), update_count)
        update_s = (time.perf_counter() - started_s) / update_count / member_count
        return predictor, update_s * _SCHEDULE.count_updates(spec.epochs, windows)

    def moved_to_fit(self, examples: Examples) -> Self:
        network = copy.deepcopy(self.network).cpu()
        network.refit_pose(examples)
        return type(self)(network)

    @classmethod
    def load(cls, spec: ModelConfig, tensors: Tensors) -> Self:
        with torch.random.fork_rng():
            network = cls.network_type(spec)
        return cls(load_state(network, tensors))

    def tensors(self) -> Tensors:
        return export_state(self.network)

    @torch.inference_mode()
    def probabilities(self, observed: Mapping[Sensor, FloatArray]) -> FloatArray:
        # Positions stay in double precision until the network has centred them.
        inputs, mode = to_device_tensors(self.network, observed), tuple(observed)
        network = self.network
        if len(observed[mode[0]]) == self.batch_windows:  # only full batches amortize tuning
            self._batch_network = self._batch_network or select_fastest_mixers(
                network, lambda candidate: candidate(inputs, [mode])
            )
            network = self._batch_network
        (log_probs,) = network(inputs, [mode])
        return np.asarray(log_probs.exp().cpu().numpy())

    @classmethod
    def live(cls, members: Sequence[Self], example: Encoded) -> LivePredictor:
        ensemble = VectorizedEnsemble([member.network for member in members])
        run = compile_network(
            MeanProbability(ensemble, tuple(example)), *ensemble.centre_inputs(example)
        )
        return lambda window: Prediction(run(*ensemble.centre_inputs(window))[0])
