"""Calls that a server runs in one process for all its workers, so that they share a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pydantic import BaseModel

type Transport = Callable[[str, dict[str, Any]], dict[str, Any]]

_transport: Transport | None = None
_partial_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def set_transport(transport: Transport) -> None:
    """Send this process's `call_shared` calls to `transport`, as MODULE:NAME and JSON arguments."""
    global _transport
    _transport = transport


def call_shared[Result: BaseModel](
    function: Callable[..., Result], result_type: type[Result], /, **arguments: Any
) -> Result:
    """Call the module-level `function`: in the shared process in a server, otherwise directly."""
    if _transport is None:
        return function(**arguments)
    address = f"{function.__module__}:{function.__name__}"
    return result_type.model_validate(_transport(address, arguments))


@contextmanager
def listen_for_partials(listener: Callable[[str], None] | None) -> Iterator[None]:
    """Send the partial results of the shared calls in this context to `listener`."""
    token = _partial_listener.set(listener)
    try:
        yield
    finally:
        _partial_listener.reset(token)


def has_partial_listener() -> bool:
    return _partial_listener.get() is not None


def report_partial(text: str) -> None:
    if listener := _partial_listener.get():
        listener(text)
