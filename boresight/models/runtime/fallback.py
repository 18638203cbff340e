"""The error policy of compilation: warn and run eagerly, unless GPU memory is exhausted."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from boresight.errors import BoresightError, get_first_line


class EagerFallbackWarning(RuntimeWarning):
    """Compilation failed, so a network runs in eager PyTorch."""


@contextmanager
def suppress_compilation_error(operation: str) -> Iterator[None]:
    """Replace an error in the block by a warning. The code after the block must run eagerly.

    operation: the subject of the messages, such as "Compiling PatchNetwork for cuda".
    Raise BoresightError if the GPU is out of memory, which eager execution needs too.
    """
    try:
        yield
    except (RuntimeError, ImportError) as error:
        # Exporters and graph capture raise a generic error on top of the specific one.
        causes = _list_causes(error)
        if any(map(_is_gpu_out_of_memory, causes)):
            raise BoresightError(
                "gpu_out_of_memory",
                f"{operation} failed: the GPU is out of memory.",
                "Free GPU memory, or set CUDA_VISIBLE_DEVICES= (empty) to use the CPU.",
            ) from error
        warnings.warn(
            f"{operation} failed ({type(causes[-1]).__name__}: {get_first_line(causes[-1])}). "
            "It runs in eager PyTorch, which is slower.",
            EagerFallbackWarning,
            stacklevel=3,
        )


def _list_causes(error: Exception) -> list[Exception]:
    """Return the exception chain, from `error` to its root cause."""
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    return [error, *_list_causes(cause)] if isinstance(cause, Exception) else [error]


def _is_gpu_out_of_memory(error: Exception) -> bool:
    # Only PyTorch's allocator raises OutOfMemoryError; the CUDA runtime's errors are generic.
    return str(error).startswith(("CUDA out of memory", "CUDA error: out of memory"))
