"""Compilation of a PyTorch network: to OpenVINO, a CUDA graph, or eager mode.

ONNX export takes seconds, so graphs are cached by a hash of their operations. Weights are graph
inputs, so a cached graph holds no user data and serves every model of the same architecture.
"""

import hashlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_flatten, tree_leaves

from boresight.atomic_io import write_atomically
from boresight.models.runtime.fallback import suppress_compilation_error
from boresight.models.training.loop import autocast_bfloat16, capture_cuda_graph, select_device
from boresight.settings import Settings


class InferenceGraph:
    def __deepcopy__(self, _: object) -> Self:
        """Return `self`: a graph is immutable, so copies of a model share it."""
        return self


_GRAPH_FORMAT = 1


def collect_weights(network: nn.Module) -> dict[str, Tensor]:
    parameters = network.named_parameters(remove_duplicate=False)
    return dict(chain(parameters, network.named_buffers(remove_duplicate=False)))


def hash_architecture(network: nn.Module, examples: list[Tensor]) -> str | None:
    """Hash every operation that `network` runs, so that any change of code or setting shows.

    Return None if an intermediate tensor is empty, which corrupts OpenVINO's memory.
    """
    named = collect_weights(network) | {str(index): tensor for index, tensor in enumerate(examples)}
    with torch.no_grad(), _OperationHasher(named) as hasher:
        outputs = network(*examples)
    hasher.update_digest([list(named), examples, outputs])
    return None if hasher.has_empty_tensor else str(hasher.digest.hexdigest()[:32])


class _OperationHasher(TorchFunctionMode):
    def __init__(self, named: dict[str, Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256(f"{_GRAPH_FORMAT} {torch.__version__}".encode())
        self.has_empty_tensor = False
        # A reference to each tensor prevents the reuse of its address.
        self._tensors_by_address = {
            _get_storage_address(tensor): (name, tensor) for name, tensor in named.items()
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.update_digest((resolve_name(func) or func.__name__, args, kwargs))
        result = func(*args, **(kwargs or {}))
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                self.has_empty_tensor |= not output.numel()
                self._tensors_by_address.setdefault(
                    _get_storage_address(output), (f"#{len(self._tensors_by_address)}", output)
                )
        return result

    def update_digest(self, values: Any) -> None:
        leaves, shape = tree_flatten(values)
        self.digest.update(repr([str(shape), *map(self._describe_value, leaves)]).encode())

    def _describe_value(self, value: Any) -> Any:
        if isinstance(value, Tensor) and (
            entry := self._tensors_by_address.get(_get_storage_address(value))
        ):
            tensor = torch.func.debug_unwrap(value)
            return entry[0], tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        # Any other array is a constant, which the graph will hold.
        return (value.tolist(), value.dtype) if hasattr(value, "tolist") else value


def _get_storage_address(tensor: Tensor) -> int:
    return int(torch.func.debug_unwrap(tensor).untyped_storage().data_ptr())


_export_lock = threading.Lock()  # the exporter keeps its state in globals


def get_or_export_onnx(network: nn.Module, examples: list[Tensor]) -> bytes | None:
    """Return `network` as an ONNX graph, or None if it cannot be compiled.

    The graph's inputs are `examples`, followed by the weights under their names.
    """
    with _export_lock, torch.inference_mode(False), torch.no_grad():
        examples = [example.clone() for example in examples]
        if (digest := hash_architecture(network, examples)) is None:
            return None
        path = Settings().cache_dir / "graphs" / f"{digest}.onnx"
        with suppress(OSError):
            return path.read_bytes()
        graph = _export_onnx(network, examples)
    with suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as staging:
            staging.write_bytes(graph)
    return graph


def _export_onnx(network: nn.Module, examples: list[Tensor]) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(network, tuple(examples), optimize=False, verbose=False)
    assert program is not None
    graph = program.model.graph
    for name in sorted(graph.initializers.keys() & collect_weights(network).keys()):
        weight = graph.initializers.pop(name)
        weight.const_value = None
        graph.inputs.append(weight)
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, which are most of its size
    return bytes(program.model_proto.SerializeToString())


_CONVERTER = "openvino.tools.ovc"


class OpenVinoGraph(InferenceGraph):
    def __init__(
        self, onnx: bytes, network: nn.Module, examples: list[Tensor], use_bfloat16: bool
    ) -> None:
        openvino, weights = _import_openvino(), collect_weights(network)
        core = openvino.Core()
        graph = core.read_model(onnx)
        inputs = graph.get_parameters()
        for parameter in inputs[len(examples) :]:
            weight = weights[parameter.get_friendly_name()].detach().contiguous().numpy()
            parameter.output(0).replace(openvino.op.Constant(weight).output(0))
        # One unpinned thread: a second gains little here, and stalls when the machine is busy.
        settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        # The Snippets code generator computes wrong outputs for Enwar's networks with AVX2.
        settings |= {"SNIPPETS_MODE": "DISABLE"}
        has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        precision = {"INFERENCE_PRECISION_HINT": "bf16" if use_bfloat16 and has_bfloat16 else "f32"}
        model = openvino.Model(graph.get_results(), inputs[: len(examples)])
        self._graph = core.compile_model(model, "CPU", settings | precision)
        self._threads = threading.local()
        self(*(example.numpy() for example in examples))  # the first call allocates

    def __call__(self, *arrays: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        local = self._threads
        if not hasattr(local, "request"):
            local.request = self._graph.create_infer_request()
            local.inputs = [tensor.data for tensor in local.request.input_tensors]
        for buffer, array in zip(local.inputs, arrays, strict=True):
            buffer[...] = np.reshape(array, buffer.shape)
        return tuple(local.request.infer().to_tuple())


@cache
def _import_openvino() -> Any:
    """Import OpenVINO without its converter, which is unused and sends telemetry on import."""
    sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
    try:
        return import_module("openvino")
    finally:
        if sys.modules.get(_CONVERTER, "") is None:
            del sys.modules[_CONVERTER]


_WARM_UP_RUNS = 3
_capture_lock = threading.Lock()


class CudaGraph(InferenceGraph):
    def __init__(self, network: nn.Module, examples: list[Tensor], use_bfloat16: bool) -> None:
        self._network = network  # keeps alive the weights that the graph reads in place
        self._inputs, self._lock, self._graph = examples, threading.Lock(), torch.cuda.CUDAGraph()

        def run_network() -> list[Tensor]:
            with torch.no_grad(), autocast_bfloat16(examples[0].device, use_bfloat16):
                result = network(*examples)
            outputs = [result] if isinstance(result, Tensor) else result
            return [tensor.float() if tensor.is_floating_point() else tensor for tensor in outputs]

        with _capture_lock:
            for _ in range(_WARM_UP_RUNS):
                run_network()
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._outputs = run_network()

    def __call__(self, *arrays: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        with self._lock, torch.inference_mode():
            for buffer, array in zip(self._inputs, arrays, strict=True):
                buffer.copy_(torch.tensor(array, dtype=buffer.dtype).reshape(buffer.shape))
            self._graph.replay()
            return tuple(output.cpu().numpy() for output in self._outputs)


class EagerGraph(InferenceGraph):
    def __init__(self, network: nn.Module, examples: list[Tensor]) -> None:
        self._network, self._examples, self._lock = network, examples, threading.Lock()

    def __call__(self, *arrays: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        tensors = [
            tensor.new_tensor(array) for tensor, array in zip(self._examples, arrays, strict=True)
        ]
        with self._lock, torch.inference_mode():
            result = self._network(*tensors)
        return tuple(
            tensor.cpu().numpy() for tensor in ([result] if isinstance(result, Tensor) else result)
        )


Array = NDArray[Any]
Compiled = Callable[..., tuple[Array, ...]]


def compile_network(network: nn.Module, *examples: Array, use_bfloat16: bool = False) -> Compiled:
    """Return a thread-safe function from arrays shaped like `examples` to the outputs.

    `network` takes and returns tensors, and must not branch on their values. Its current weights
    are used. All floats are float32, so centre large coordinates beforehand.
    use_bfloat16: applies only where the device has kernels for it.
    If compilation fails, the function is eager, with an `EagerFallbackWarning`.
    """
    device = select_device()
    with suppress_compilation_error(f"Compiling {type(network).__name__} for {device.type}"):
        network, tensors = network.to(device).eval(), _to_tensors(examples)
        if device.type == "cuda":
            return CudaGraph(network, tensors, use_bfloat16)
        if (onnx := get_or_export_onnx(network, tensors)) is not None:
            return OpenVinoGraph(onnx, network, tensors, use_bfloat16)
    run_eagerly = wrap_eager(network, *examples)
    run_eagerly(*examples)  # raises if the error is in `network` itself
    return run_eagerly


def compile_training_loss(
    loss: nn.Module, example: tuple[Tensor, ...], update_count: int
) -> Callable[..., Tensor]:
    """Return `loss` as CUDA graphs where `capture_cuda_graph` succeeds, or else unchanged."""
    with suppress_compilation_error("CUDA graph capture of the training step"), _capture_lock:
        compiled_loss = capture_cuda_graph(loss, example, update_count)
        # Direct capture modifies `loss` in place. `torch.compile` returns a wrapper, which
        # compiles and captures during its first calls.
        if compiled_loss is not loss:
            for _ in range(_WARM_UP_RUNS):
                compiled_loss(*example).backward()
                loss.zero_grad()
        return compiled_loss
    return loss


def wrap_eager(network: nn.Module, *examples: Array) -> Compiled:
    """Return the same interface as `compile_network`, in eager PyTorch: no set-up, but slower."""
    return EagerGraph(network.to(select_device()).eval(), _to_tensors(examples))


def _to_tensors(examples: tuple[Array, ...]) -> list[torch.Tensor]:
    tensors = (torch.tensor(example, device=select_device()) for example in examples)
    return [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]
