"""Parses the times in an operator's message: an instant, a period or an order's duration."""

import re
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from text_to_num import alpha2digit

from boresight.errors import BoresightError

_DAY = timedelta(days=1)
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_UNIT = r"s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?"
_SPAN = re.compile(
    r"\s*(?:and\s+|,\s*)?(?P<count>\d+(?:[.,]\d+)?\s*-?|(?:[a-z]+[ -]){0,4}?)"
    rf"(?P<unit>{_UNIT})(?![a-z])(?P<half> and a half)?"
)
_IDIOMS = {"": 1, "a": 1, "an": 1, "another": 1, "a quarter of an": 0.25, "a couple of": 2}
_IDIOMS |= dict.fromkeys(("half", "half a", "half an", "a half"), 0.5)
_CLOCK = (
    r"(?<![\d:])(?P<hour>\d\d?)(?=:\d\d|\s?[ap]m\b)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d))?)?\s?(?P<half>[ap]m\b)?"
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_HOURS = {"morning": (0, 12), "afternoon": (12, 18), "evening": (18, 24)}


class Period(NamedTuple):
    since: datetime
    until: datetime
    by_clock: bool = False  # it was given as a time of day


def parse_period(text: str, now: datetime) -> Period | None:
    """Return the local period in `text`. A time of day is its last occurrence, one minute long."""
    text, now = text.lower(), now.astimezone().replace(tzinfo=None)
    day = _parse_day(text, now.date())
    if clocks := list(re.finditer(_CLOCK, text)):
        first, last = (_parse_clock(clock) for clock in (clocks[0], clocks[-1]))
        until = datetime.combine(day or now.date(), last)
        until -= _DAY * (until > now and day is None)
        since = datetime.combine(until.date(), first) - _DAY * (first > last)
        until += timedelta(seconds=1 if clocks[-1]["second"] else 60, microseconds=-1)
        is_open = len(clocks) == 1 and re.search(r"\b(since|after|from)\b", text)
        return _make_period(since, now if is_open else until, by_clock=True)
    if re.search(r"last night|overnight|the night", text):
        evening = datetime.combine(now.date() - _DAY, time(18))
        return _make_period(evening, min(evening + timedelta(hours=14), now))
    if day:
        start, end = next((hours for name, hours in _HOURS.items() if name in text), (0, 24))
        midnight = datetime.combine(day, time())
        end_time = now if "since" in text else min(midnight + timedelta(hours=end), now)
        return _make_period(midnight + timedelta(hours=start), end_time)
    for word in re.finditer(r"\b(?:(last|past|this) )?(?=\w)", text):
        span, rest = _split_duration(text[word.end() :])
        if span and rest.startswith(" ago"):
            return _make_period(now - span * 1.2, now - span * 0.8)
        if span and word[1]:
            return _make_period(now - span, now)
    return None


def parse_duration(text: str, now: datetime) -> timedelta | None:
    """Return the duration in "for ..." or "until ...", or None unless there is exactly one."""
    text, now = text.lower(), now.astimezone()
    durations = set()
    for word in re.finditer(r"\b(?:for(?: the next)?|(?<!for )the next) ", text):
        span, rest = _split_duration(text[word.end() :])
        if span and not re.match(r"\s*(\d|or\b)", rest):  # "1h30" must not pass for an hour
            durations.add(span)
    for clock in re.finditer(rf"\b(?:until|till?) {_CLOCK}", text):
        end = datetime.combine(now.date(), _parse_clock(clock))
        durations.add((end + _DAY * (end.astimezone() <= now)).astimezone() - now)
    return durations.pop() if len(durations) == 1 else None


def _split_duration(text: str) -> tuple[timedelta, str]:
    """Return the duration at the start of `text`, or 0, and the remaining text."""
    seconds = 0.0
    while (part := _SPAN.match(text)) and (count := _parse_count(part["count"].strip(" -"))):
        seconds += (count + 0.5 * bool(part["half"])) * _UNITS_S[part["unit"][0]]
        text = text[part.end() :]
    return timedelta(seconds=min(seconds, 3650 * 86_400)), text


def _parse_count(words: str) -> float:
    if words[:1].isdecimal():
        return float(words.replace(",", "."))
    integer = words.removesuffix(" and a half")
    digits = alpha2digit(integer, "en", threshold=0)
    count = int(digits) if digits.isdecimal() else _IDIOMS.get(integer, 0)
    return count and count + 0.5 * (integer != words)


def _parse_day(text: str, today: date) -> date | None:
    if match := re.search(r"\d{4}-\d\d-\d\d", text):
        try:
            return datetime.fromisoformat(match[0]).astimezone().date()
        except (ValueError, OverflowError) as error:
            raise _make_time_error(match[0]) from error
    if "yesterday" in text:
        return today - _DAY * (1 + ("day before" in text))
    for number, name in enumerate(_WEEKDAYS):
        if name in text:
            return today - _DAY * ((today.weekday() - number) % 7)
    return today if re.search(rf"today|this ({'|'.join(_HOURS)})", text) else None


def _parse_clock(clock: re.Match[str]) -> time:
    hour, minute, second = (int(clock[part] or 0) for part in ("hour", "minute", "second"))
    if clock["half"] and hour <= 12:
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    try:
        return time(hour, minute, second)
    except ValueError as error:
        raise _make_time_error(clock[0].strip()) from error


def _make_period(since: datetime, until: datetime, by_clock: bool = False) -> Period:
    return Period(since.astimezone(), until.astimezone(), by_clock)


def _make_time_error(text: str) -> BoresightError:
    fix = "Write it like 06:02, or 2027-01-31 06:02."
    return BoresightError("bad_time", f'"{text}" is no time or date.', fix, "text")
