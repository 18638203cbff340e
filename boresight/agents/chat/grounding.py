"""Composes an answer whose numbers all come from the tools' results, in any language."""

import re
from collections.abc import Sequence

from text_to_num import alpha2digit

from boresight.agents.text import find_numbers, list_values, parse_number

FAILURE_PREFIX = "Failed. "
_LANGUAGE_CODES = {
    "English": "en",
    "Spanish": "es",
    "German": "de",
    "French": "fr",
    "Italian": "it",
    "Portuguese": "pt",
    "Dutch": "nl",
}
_ORDINAL = re.compile(r"\b[1-3](?:st|nd|rd|[ºª]|er|ère|ème)\b")  # "the second file" is no figure


def split_sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?]) +", text)


def compose_answer(text: str, results: Sequence[str], sources: Sequence[str], language: str) -> str:
    """Return the LLM's `text`, unless it has an unsupported number, and then its evidence.

    The evidence is `sources`, or else what `text` omits of the last result, such as the conditions
    of a score.
    """
    is_repeated = not sources and _is_restated(text, split_sentences(results[-1])[0], share=0.99)
    if is_repeated or find_unsupported_numbers(text, results, language):
        text = ""
    citation = f"Sources: {'; '.join(dict.fromkeys(sources))}" if sources else ""
    lines = [] if sources and text else results[-1].removeprefix(FAILURE_PREFIX).splitlines()
    omitted = (
        " ".join(part for part in split_sentences(line) if not _is_restated(part, text))
        for line in lines
    )
    return "\n".join(filter(None, [text, *omitted, citation]))


def _is_restated(sentence: str, text: str, share: float = 0.7) -> bool:
    """Return whether `text` has all numbers of `sentence`, and over `share` of its words."""
    words, stated = (set(re.findall(r"[\w.]*\w", part.casefold())) for part in (sentence, text))
    has_numbers = set(find_numbers(sentence)) <= set(find_numbers(text))
    return has_numbers and len(words & stated) > share * len(words)


def find_unsupported_numbers(answer: str, results: Sequence[str], language: str) -> list[str]:
    """Return the numbers of `answer`, in digits or words, that no number of `results` rounds to."""
    source = "\n".join(results)
    known = list_values(f"{source}\n{alpha2digit(source, 'en', threshold=0)}")
    spelled = alpha2digit(answer, _LANGUAGE_CODES.get(language, "en"), threshold=2)
    # In most of these languages, the word for one is also an article.
    from_words = [number for number in find_numbers(_ORDINAL.sub("", spelled)) if number != "1"]
    numbers = dict.fromkeys([*find_numbers(answer), *from_words])
    return [number for number in numbers if not _is_supported(number, known)]


def _is_supported(number: str, known: Sequence[float]) -> bool:
    for reading in parse_number(number):
        tolerance = 0.5 * 10.0 ** -len(reading.partition(".")[2]) + 1e-9
        if any(abs(float(reading) - value) <= tolerance for value in known):
            return True
    return False
