"""Language-independent tests of what a text contains: its words, quotations and numbers."""

import os
import re
from collections.abc import Iterable

_QUOTED = re.compile(r"""(?<!\w)(?:"([^"\n]+)"|'([^'\n]+)'|`([^`\n]+)`|[“„]([^“”\n]+)[”“])(?!\w)""")
_CHARACTER = r"""[^\s,;"'`<>|=()\[\]{}“”¿¡]"""
# Unquoted, a Windows path continues past a space only if a backslash follows soon.
_TOKEN = re.compile(rf"[A-Za-z]:\\{_CHARACTER}*(?: (?:\w+ )?\w+\\{_CHARACTER}*)*|{_CHARACTER}+")
_KEY_PREFIX = re.compile(r"^[A-Za-z_]{2,}:(?!//)")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*|(?<![\w.])\.\d+")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")


def split_words(text: str) -> list[str]:
    """Return the distinct words of `text` without punctuation. A quoted phrase is one word."""
    words: list[str] = []
    for index, piece in enumerate(_QUOTED.split(text)):
        if index % (_QUOTED.groups + 1) == 0:
            words += map(_trim_token, _TOKEN.findall(piece))
        elif piece:
            words.append(piece)
    return list(dict.fromkeys(filter(None, words)))


def _trim_token(token: str) -> str:
    token = _KEY_PREFIX.sub("", token) or token
    if re.fullmatch(r"(.*/)?\.\.?", token) and token != ".":
        return token
    return re.sub(r"(?<=\w)\.\.\.\w*$", "", token).rstrip(".:!?*").lstrip("*")


def is_path_like(word: str) -> bool:
    """Return whether `word` has a letter and a directory separator or a file suffix."""
    return any(map(str.isalpha, word)) and bool(re.search(r"[/\\]|\w\.[^\W\d]\w{1,6}$", word))


def to_absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 - they read no file


def contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `phrase` occurs in `text` as whole words, ignoring case and spacing."""
    words = r"\s+".join(map(re.escape, phrase.split()))
    return bool(words and re.search(rf"(?<![^\W_]){words}(?![^\W_])", text, re.IGNORECASE))


def mask_names(text: str, names: Iterable[str | None], mask: str = "_") -> str:
    """Return `text` with `names` masked, so that `run_2/camera` is not a count or a sensor."""
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![\w-]){re.escape(name)}(?![\w-])", mask, text)
    return text


def find_numbers(text: str) -> list[str]:
    """Return the numbers that `text` writes in digits, as written."""
    return _NUMBER.findall(text)


def parse_number(number: str) -> list[str]:
    """Return the readings of `number` as decimal literals: "1,250" is 1250 or 1.250."""
    readings = [number.replace(",", ".")] if len(re.findall("[.,]", number)) < 2 else []
    if match := _GROUPED_DIGITS.fullmatch(number):
        readings.insert(0, number.replace(match[1], "").replace(",", "."))
    return readings or re.split("[.,]", number)  # a list or a date


def list_values(text: str) -> list[float]:
    """Return every reading of every number in `text`."""
    return [float(reading) for number in find_numbers(text) for reading in parse_number(number)]
