"""Finds the numbers in an answer, and compares them with reference values.

It shares no code with the agent's own check of its numbers, so that it can catch that one's errors.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_DIGITS = r"\d+(?:[.,]\d+|[ \u00a0\u202f]\d{3}(?!\d))*"
_PERCENT = r"\s*(?:%|per ?cent|prozent|por ciento|pour ?cent|p(?:oi|u)nk?t|pp\b)"
# The first number of "12 to 42%" is a percentage too.
_PERCENT_SUFFIX = re.compile(rf"(?:\s*(?:[-\u2013]|[^\W\d]{{1,3}})\s*{_DIGITS})?{_PERCENT}", re.I)
# Digits that state no quantity: list markers, footnotes, top-k labels, ordinals and identifiers.
_NON_QUANTITY = re.compile(
    r"^\s*\d{1,2}[.)]\s|\[\d\]|\btop[- \u2011]?\d{1,2}\b(?![.,]\d|\s*%)"
    r"|\b\d+(?:G|GPP|-?D|st|nd|rd|th)\b|\b[^\W\d]+\d\w*|\S*/\S*\.[a-z]{2,5}\b",
    re.I | re.M,
)
_THOUSANDS = re.compile(r"([1-9]\d{0,2}(?:([., \u00a0\u202f])\d{3})+)(?:(?!\2)[.,](\d+))?")
_ROUNDING_TOLERANCE = 0.55  # in units of the last digit; over 0.5, since a tool may round first
_NUMBER_WORDS = {
    word: value
    for value, words in enumerate(
        (
            "two dos zwei deux",
            "three tres drei trois",
            "four cuatro vier quatre",
            "five cinco fünf cinq",
            "six seis sechs",
            "seven siete sieben sept",
            "eight ocho acht huit",
            "nine nueve neun neuf",
            "ten diez zehn dix",
        ),
        start=2,
    )
    for word in words.split()
}


@dataclass(frozen=True)
class WrittenNumber:
    """A number as written, without its sign."""

    text: str
    is_percent: bool = False

    @property
    def readings(self) -> list[tuple[float, int]]:
        """Each possible value with its count of decimals: "1,050" is 1050 or 1.050."""
        readings = []
        if plain := re.fullmatch(r"(\d+)(?:[.,](\d+))?", self.text):
            readings.append((plain[1], plain[2] or ""))
        if grouped := _THOUSANDS.fullmatch(self.text):
            readings.append((re.sub(r"\D", "", grouped[1]), grouped[3] or ""))
        return [(float(f"{whole}.{decimals}"), len(decimals)) for whole, decimals in readings]

    @property
    def parts(self) -> list[WrittenNumber]:
        """The separate numbers, if the text is a list such as "60,61,59" or "301 302"."""
        is_decimal = re.fullmatch(r"\d+[.,]\d+", self.text)
        texts = [] if is_decimal else re.split(r"[,\s]", self.text)
        return [WrittenNumber(text, self.is_percent) for text in texts] if texts[1:] else []

    def matches_value(self, value: float) -> bool:
        """Return whether this is `value` rounded, or the share `value` as a percentage."""
        magnitudes = [abs(value)] + [100 * abs(value)] * (self.is_percent and abs(value) <= 1)
        return any(
            abs(reading - magnitude) <= _ROUNDING_TOLERANCE * 10**-decimals
            # Otherwise any share would support a bare 0 or 1, and "1%".
            and (decimals > 0 or magnitude >= 1 or reading == magnitude)
            for reading, decimals in self.readings
            for magnitude in magnitudes
        )


def find_numbers(answer: str) -> list[WrittenNumber]:
    """Return the quantities that `answer` states in digits."""
    return _scan_numbers(_NON_QUANTITY.sub(" ; ", answer))


def contains_value(answer: str, value: float) -> bool:
    """Return whether `answer` states `value`, in digits or, up to ten, as a word."""
    numbers = [part for number in find_numbers(answer) for part in (number, *number.parts)]
    if isinstance(value, int):  # a count or an ID, which a rounded figure or a share is not
        readings = [r for number in numbers if not number.is_percent for r in number.readings]
        return (abs(value), 0) in readings or value in _find_number_words(answer)
    return any(number.matches_value(value) for number in numbers)


def find_unsupported_numbers(answer: str, sources: Iterable[str]) -> list[str]:
    """Return the numbers of `answer` that are no number of `sources`, even when rounded."""
    values: set[float] = set()
    for source in sources:
        values.update(_find_number_words(source))
        for number in _scan_numbers(source):
            readings = [value for part in (number, *number.parts) for value, _ in part.readings]
            values.update(readings, (value / 100 for value in readings if number.is_percent))
            if not readings or re.fullmatch(r"\d+,\d+", number.text):  # 02.03.2026, or [60,61]
                values.update(map(float, re.findall(r"\d+", number.text)))

    def is_supported(number: WrittenNumber) -> bool:
        parts = number.parts
        if not (number.readings or parts):
            parts = [WrittenNumber(text) for text in re.findall(r"\d+", number.text)]
        return any(map(number.matches_value, values)) or (
            bool(parts) and all(map(is_supported, parts))
        )

    return [number.text for number in find_numbers(answer) if not is_supported(number)]


def _scan_numbers(text: str) -> list[WrittenNumber]:
    return [
        WrittenNumber(match[0], bool(_PERCENT_SUFFIX.match(text, match.end())))
        for match in re.finditer(_DIGITS, text)
    ]


def _find_number_words(text: str) -> set[int]:
    words = re.findall(r"\w+", text.casefold())
    return {_NUMBER_WORDS[word] for word in words if word in _NUMBER_WORDS}
