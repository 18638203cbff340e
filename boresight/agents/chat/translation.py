"""Translation to English, in which examples are retrieved and tools answer, and back."""

from typing import Annotated

from pydantic import Field

from boresight.agents.structured_output import ask_llm, quote_text
from boresight.agents.text import find_numbers
from boresight.llm import Llm

ENGLISH = "English"
_PROMPT = "conversation/translation"
_MAX_SAMPLE_CHARS = 100  # enough to tell the language
_MAX_MESSAGE_CHARS = 300  # enough to choose a tool
_Language = Annotated[str, Field(pattern="^[A-Z][a-z]{2,11}$")]
_Text = Annotated[str, Field(max_length=2 * _MAX_MESSAGE_CHARS)]


def translate_message(llm: Llm, message: str) -> tuple[str, str]:
    """Return the language of `message`, and the message in English."""
    reply = ask_llm(llm, _PROMPT, quote_text(message[:_MAX_SAMPLE_CHARS]), language=_Language)
    if (language := reply["language"]) == ENGLISH:
        return language, message
    return language, _translate(llm, message[:_MAX_MESSAGE_CHARS], ENGLISH) or message


def translate_text(llm: Llm, text: str, language: str) -> str:
    """Return the English `text` in `language`. The LLM sees nothing else, so it adds no claim."""
    translation = text if language == ENGLISH else _translate(llm, text, language)
    return translation if find_numbers(translation) == find_numbers(text) else text


def _translate(llm: Llm, text: str, language: str) -> str:
    return str(ask_llm(llm, _PROMPT, f"{quote_text(text)} in {language}", text=_Text)["text"])
