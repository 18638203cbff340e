from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from boresight.errors import BoresightError
from boresight.models.config import TrainingConfig
from boresight.models.encoding import FrameEncoder
from boresight.models.hybrid.networks import Geometric
from boresight.models.hybrid.predictor import train_networks
from boresight.models.runtime import compilation
from boresight.models.runtime.compilation import compile_network, compile_training_loss
from boresight.models.runtime.fallback import EagerFallbackWarning
from boresight.models.training.cross_validation import CrossValidationData
from boresight.models.training.loop import select_device
from boresight.models.training.pipeline import resolve_config
from boresight.models.training.splits import split_flights

ROWS = np.arange(1, 7, dtype=np.float32).reshape(3, 2)


class ValueDependentBranch(nn.Module):
    """Can be neither exported nor captured."""

    def forward(self, rows):
        return 2 * rows if rows.sum() > 0 else -rows


@pytest.fixture(autouse=True)
def empty_graph_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BORESIGHT_CACHE_DIR", str(tmp_path))


def test_uncompilable_network_warns_and_runs_eagerly():
    with pytest.warns(EagerFallbackWarning, match="Compiling ValueDependentBranch"):
        run = compile_network(ValueDependentBranch(), ROWS)
    np.testing.assert_array_equal(run(ROWS)[0], 2 * ROWS)
    np.testing.assert_array_equal(run(-ROWS)[0], ROWS)


@pytest.mark.parametrize("error", [RuntimeError("unsupported"), ImportError("unsupported")])
def test_backend_error_warns_and_runs_eagerly(monkeypatch, error):
    monkeypatch.setattr(compilation, "get_or_export_onnx", lambda *_: b"graph")
    for backend in ("OpenVinoGraph", "CudaGraph"):
        monkeypatch.setattr(compilation, backend, Mock(side_effect=error))
    with pytest.warns(EagerFallbackWarning, match=f"{type(error).__name__}: unsupported"):
        run = compile_network(nn.Tanh(), ROWS)
    np.testing.assert_allclose(run(ROWS)[0], np.tanh(ROWS), atol=1e-6)


def test_error_in_network_is_raised():
    with pytest.warns(EagerFallbackWarning), pytest.raises(RuntimeError, match="shapes"):
        compile_network(nn.Linear(5, 1), ROWS)


@pytest.mark.parametrize(
    "cause",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB."),
        RuntimeError("CUDA error: out of memory"),
    ],
)
def test_gpu_out_of_memory_is_raised(monkeypatch, cause):
    error = RuntimeError("operation failed due to a previous error during capture")
    error.__context__ = cause
    monkeypatch.setattr(compilation, "select_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(compilation, "_to_tensors", lambda examples: [])
    monkeypatch.setattr(compilation, "CudaGraph", Mock(side_effect=error))
    with pytest.raises(BoresightError, match="CUDA_VISIBLE_DEVICES") as raised:
        compile_network(nn.Tanh(), ROWS)
    assert raised.value.code == "gpu_out_of_memory"


def test_training_continues_after_failed_capture(monkeypatch, flights):
    config = resolve_config(TrainingConfig(family="geometric", epochs=1), flights)
    split = split_flights(flights, config, 0, 2)
    data = CrossValidationData.from_recording(flights, config, split, FrameEncoder({}))
    examples = data.build_training_sets(config.inputs)[0]

    def train_weights():
        network = Geometric.from_geometry(config, examples).network
        train_networks([network], [examples], [config.inputs], 3)
        return network.state_dict()

    expected = train_weights()
    monkeypatch.setattr(compilation, "capture_cuda_graph", Mock(side_effect=RuntimeError("sync")))
    with pytest.warns(EagerFallbackWarning, match="training step failed .RuntimeError: sync"):
        torch.testing.assert_close(train_weights(), expected)


def test_deferred_compilation_error_returns_eager_loss(monkeypatch):
    wrapper = Mock(side_effect=RuntimeError("no C compiler"))
    monkeypatch.setattr(compilation, "capture_cuda_graph", lambda *_: wrapper)
    loss = nn.Linear(2, 1)
    with pytest.warns(EagerFallbackWarning, match="no C compiler"):
        assert compile_training_loss(loss, (torch.tensor(ROWS),), 50_000) is loss


@pytest.mark.skipif(not torch.cuda.is_available(), reason="graph capture needs CUDA")
def test_dropout_and_gradients_work_after_failed_capture():
    loss = nn.Sequential(nn.Linear(2, 64), nn.Dropout(), ValueDependentBranch())
    example = (torch.tensor(ROWS, device=select_device()),)
    with pytest.warns(EagerFallbackWarning):
        run = compile_training_loss(loss.to(select_device()), example, 100)
    assert not torch.equal(run(*example), run(*example))
    run(*example).sum().backward()
    assert loss[0].weight.grad.any()
