"""The interface that every LLM backend implements, with token accounting and shared errors."""

import threading
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from operator import add, sub
from typing import Any, Literal, Protocol, TypeVar

from pydantic import BaseModel, SecretStr, ValidationError

from boresight.errors import BoresightError


@dataclass(frozen=True)
class Usage:
    """Cumulative counts; subtract an earlier snapshot for the usage in between.

    A call is one reply, even one that was rejected and retried. `prompt_tokens` includes
    `cached_prompt_tokens`. A count that a server does not report stays 0.
    """

    calls: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(add, astuple(self), astuple(other), strict=True))

    def __sub__(self, other: Usage) -> Usage:
        return Usage(*map(sub, astuple(self), astuple(other), strict=True))


class UsageMeter:
    """A thread-safe running total of `Usage`."""

    def __init__(self) -> None:
        self.total = Usage()
        self._lock = threading.Lock()

    def add(self, usage: Usage) -> None:
        with self._lock:
            self.total += usage


Reply = TypeVar("Reply", bound=BaseModel)

DEFAULT_MAX_TOKENS = 256
URL, MODEL, KEY = "BORESIGHT_LLM_URL", "BORESIGHT_LLM_MODEL", "BORESIGHT_LLM_API_KEY"


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str
    is_transient: bool = False  # it and all later messages stay out of the stored prefix cache

    @property
    def encodable_content(self) -> str:
        """The content without lone surrogates, which come from undecodable file names."""
        return self.content.encode(errors="replace").decode()


class Llm(Protocol):
    @property
    def name(self) -> str:
        """The model's name, for traces."""

    @property
    def usage(self) -> Usage:
        """This object's cumulative calls and tokens, over all threads."""

    def generate(
        self,
        messages: Sequence[Message],
        schema: type[Reply],
        max_tokens: int = DEFAULT_MAX_TOKENS,
    ) -> Reply:
        """Return the reply at temperature 0, valid against `schema`, or raise BoresightError.

        The schema constrains the reply but is not shown to the model: the messages must
        say what its fields mean.
        """


def format_first_error(error: ValidationError) -> str:
    """Return the location and message of the first validation error, on one line."""
    detail = error.errors()[0]
    location = ".".join(map(str, detail["loc"]))
    return f"{location}: {detail['msg']}" if location else detail["msg"]


def create_bad_reply_error(cause: str) -> BoresightError:
    return BoresightError(
        "llm_bad_reply",
        f"The LLM gave no usable reply ({cause}).",
        "Reword the request, or set BORESIGHT_LLM_MODEL to a stronger model. "
        "A server must enforce JSON schemas, as vLLM does.",
        "BORESIGHT_LLM_MODEL",
    )


def is_setup_error(error: BoresightError) -> bool:
    """Return whether a setting or a server caused `error`, and not the request or the reply."""
    return (error.field or "").startswith("BORESIGHT_") and error.code != "llm_bad_reply"


def validate_api_key(key: SecretStr) -> SecretStr:
    """Return `key` stripped, or raise if it is blank or invalid in an HTTP header."""
    text = key.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable()):
        raise BoresightError(
            "llm_unauthorised",
            f"{KEY} is blank or holds characters that no key has.",
            "Copy the key again.",
            KEY,
        )
    return SecretStr(text)


def build_strict_schema(schema: type[BaseModel]) -> dict[str, Any]:
    """Return the JSON schema with all keys required and no others, as strict servers demand."""
    root = schema.model_json_schema()
    for definition in (root, *root.get("$defs", {}).values()):
        if "properties" in definition:
            definition["required"] = list(definition["properties"])
            definition["additionalProperties"] = False
    return root
