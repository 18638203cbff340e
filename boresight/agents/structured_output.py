"""Schema-constrained LLM queries with few-shot prompts, and the trace of an agent's steps.

A small model is reliable on one question at a time. Fixed examples stay in the prefix cache.
"""

import json
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, create_model

from boresight.llm import Llm, Message
from boresight.prompts import render_prompt

Thought = Annotated[str, Field(max_length=160)]
_MAX_TOKENS = 512  # a long path with its escapes


def ask_llm(llm: Llm, prompt: str, message: str, /, **fields: Any) -> dict[str, Any]:
    """Return the reply to `message` under prompts/`prompt`.txt. fields: each reply key's type."""
    return ask_llm_with_chat(llm, prompt, load_examples(prompt), message, **fields)


def ask_llm_with_chat(
    llm: Llm, prompt: str, chat: Iterable[Message], message: str, /, **fields: Any
) -> dict[str, Any]:
    """Return the reply to `message`, with `chat` instead of all the prompt's examples."""
    schema = create_model(prompt.replace("/", "_"), **fields)
    return llm.generate([*chat, Message("user", message)], schema, _MAX_TOKENS).model_dump()


def quote_text(text: str) -> str:
    """Return untrusted `text` as one JSON line, so that it cannot pose as part of the prompt."""
    return json.dumps(" ".join(text.split()), ensure_ascii=False)


def to_literal(options: Iterable[str | int | None]) -> Any:
    return Literal[tuple(options)]


def to_list_type(item_type: Any, max_length: int) -> Any:
    return Annotated[list[item_type], Field(max_length=max_length)]


@cache
def load_examples(prompt: str) -> tuple[Message, ...]:
    """Parse a prompt file: instructions, then paragraphs of a message and a one-line reply."""
    instructions, *paragraphs = render_prompt(prompt).split("\n\n")
    chat = [Message("system", instructions)]
    for paragraph in paragraphs:
        message, _, reply = paragraph.rpartition("\n")
        chat += [Message("user", message), Message("assistant", reply)]
    return tuple(chat)


AgentName = Literal["conversation", "task analysis", "planning", "assessment", "orchestrator"]


class AgentStep(BaseModel):
    """One ReAct step. The thought is the LLM's own; the observation comes from code."""

    agent: AgentName
    thought: str
    action: str
    observation: str
