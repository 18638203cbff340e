"""The embedded LLM: a Hugging Face chat model on this machine, loaded once on first use."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from boresight.delegation import call_shared, has_partial_listener, report_partial
from boresight.llm.base import (
    DEFAULT_MAX_TOKENS,
    Message,
    Reply,
    Usage,
    UsageMeter,
    build_strict_schema,
    create_bad_reply_error,
    format_first_error,
)

if TYPE_CHECKING:
    from boresight.llm.engine.decoder import ConstrainedDecoder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"

_decoders: dict[str, ConstrainedDecoder] = {}
_decoder_lock = threading.Lock()  # a decoder has one KV cache


class EmbeddedLlm:
    """Runs the model with hub name or directory `name`. Instances share the loaded weights."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._meter = UsageMeter()

    @property
    def usage(self) -> Usage:
        return self._meter.total

    def estimate_memory(self) -> int:
        """Return the bytes of main memory that loading would take, or 0 if it is loaded."""
        return call_shared(estimate_memory, MemoryEstimate, name=self.name).extra_bytes

    def load_model(self) -> ModelInfo:
        return call_shared(load_model, ModelInfo, name=self.name)

    def generate(
        self,
        messages: Sequence[Message],
        schema: type[Reply],
        max_tokens: int = DEFAULT_MAX_TOKENS,
    ) -> Reply:
        result = call_shared(
            complete_chat,
            ChatResult,
            name=self.name,
            messages=[
                asdict(message) | {"content": message.encodable_content} for message in messages
            ],
            schema=build_strict_schema(schema),
            max_tokens=max_tokens,
            is_streamed=has_partial_listener(),
        )
        self._meter.add(result.usage)
        if result.text is None:
            raise create_bad_reply_error(f"it was cut off at {max_tokens} tokens")
        try:
            return schema.model_validate_json(result.text)
        except ValidationError as error:  # a validator can require more than a grammar can
            raise create_bad_reply_error(format_first_error(error)) from error


class ModelInfo(BaseModel):
    backend: str
    context_length: int


class MemoryEstimate(BaseModel):
    extra_bytes: int  # of main memory that loading would take


class ChatResult(BaseModel):
    text: str | None  # None if `max_tokens` cut the reply off
    usage: Usage


def load_model(name: str) -> ModelInfo:
    backend = _run_decoder(name, lambda decoder: decoder.backend)
    return ModelInfo(backend=backend.name, context_length=backend.context_length)


def complete_chat(
    name: str,
    messages: list[dict[str, Any]],
    schema: dict[str, Any],
    max_tokens: int,
    is_streamed: bool,
) -> ChatResult:
    chat = [Message(**message) for message in messages]
    on_text = report_partial if is_streamed else None
    text, usage = _run_decoder(
        name, lambda decoder: decoder.complete(chat, schema, max_tokens, on_text)
    )
    return ChatResult(text=text, usage=usage)


def estimate_memory(name: str) -> MemoryEstimate:
    from boresight.llm.engine.loading import estimate_loading_bytes

    return MemoryEstimate(extra_bytes=0 if name in _decoders else estimate_loading_bytes(name))


def _run_decoder[Result](name: str, operation: Callable[[ConstrainedDecoder], Result]) -> Result:
    """Apply `operation` to the model's decoder, which moves to the CPU if the GPU is exhausted."""
    from boresight.llm.engine.loading import load_decoder  # slow to import

    with _decoder_lock:
        try:
            if name not in _decoders:
                _decoders[name] = load_decoder(name)
            return operation(_decoders[name])
        except MemoryError:
            _decoders.pop(name, None)
        _decoders[name] = load_decoder(name, allow_gpu=False)
        return operation(_decoders[name])
