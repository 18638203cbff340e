"""Orders to exclude or restore a sensor. The LLM classifies a message as one; code proposes it only
if the order, the sensor and the duration all occur in the operator's text.
"""

import re
from collections.abc import Sequence
from typing import Any, get_args

from boresight.agents.operator.reply import AgentRequest, OperatorReply
from boresight.agents.operator.times import parse_duration
from boresight.control.log.records import get_utc_now
from boresight.data.formatting import join_names
from boresight.data.recording import Sensor
from boresight.tools.base import Tool
from boresight.tools.site.log import ignore_sensor, restore_sensor
from boresight.tools.site.step_context import StepContext

_NAMES = {"gps": "gps|gnss", "camera": "cameras?|cam|video", "sweeps": "sweeps"}
_SENSOR = "|".join(_NAMES.get(sensor, f"{sensor}s?") for sensor in get_args(Sensor))
_LIST = rf"(?:the |our )?(?:{_SENSOR})\b(?:(?:,? and |, ?| & |,? or )(?:the )?(?:{_SENSOR})\b)*"
_NOT = r"(?:do not|don['\u2019]?t|never|stop|no longer|quit)"
_DROP = r"(?:(?:ignor|exclud|disabl)(?:e|ing)|disregard|drop|mute|skip|suspend|bypass|avoid)"
_OBJECT = rf"(?:{_LIST}|it\b|them\b)"
_MOVE = r"(?:turn|switch|leave|take|keep)"
_IGNORE = re.compile(
    rf"\b(?:(?:{_DROP}|{_NOT} (?:us|trust|rely)\w*(?: on)?|{_MOVE} (?:off|out)) {_OBJECT}"
    rf"|{_MOVE} {_OBJECT}(?: \w+)? (?:off|out)\b)"
)
_RESTORE = re.compile(
    rf"\b(?:undo|restore|re-?enable|enable|resume|reinstate|include|unignore|back|again|lift|cancel"
    rf"|revert|can use|(?:turn|switch)\b.*\bon|{_NOT} {_DROP})\b"
)
SENSOR_NAMES = re.compile(rf"\b(?:{_SENSOR})\b", re.I)
_UNNAMED = re.compile(r"\b(?:undo|revert|all|every\w*|sensors?|exclusions?|orders?|ignoring)\b")
_QUESTION = re.compile(
    r"\W*(?:why|what|when|who|how|which|did|is|are|was|were|should|do (?:we|you|i))\b"
)
_NO_ORDER = re.compile(
    rf"^{_QUESTION.pattern}"
    r"|\b(?:if|unless|whether|except|instead|tomorrow|starting|later|after)\b"
    r"|\b(?:in|at|from) (?:\d|an? (?:hour|min|day))"
)
_EXAMPLE = 'Say the whole order, as in "ignore the camera for an hour".'


def parse_sensors(text: str) -> tuple[Sensor, ...]:
    patterns = ((s, _NAMES.get(s, f"{s}s?")) for s in get_args(Sensor))
    return tuple(sensor for sensor, name in patterns if re.search(rf"\b(?:{name})\b", text, re.I))


def may_be_order(text: str) -> bool:
    """Return False for a question, or for a message with no word that could refer to a sensor."""
    cues = (SENSOR_NAMES, _IGNORE, _UNNAMED)
    return not _QUESTION.match(words := text.lower()) and any(cue.search(words) for cue in cues)


def exclude_sensors(context: StepContext, text: str) -> OperatorReply:
    words, sensors = text.lower(), parse_sensors(text)
    is_negated = re.search(rf"\b(?:{_NOT}|not) (?:{_DROP}|{_MOVE})", words)
    if not _IGNORE.search(words) or is_negated or _NO_ORDER.search(words):
        return _ask_to_clarify("That is no plain order to ignore a sensor from now on.")
    if not sensors and len(context.step.degraded) == 1:  # "it" is the one that is failing
        sensors = tuple(context.step.degraded)
    if reason := _check_sensors(context, words, sensors):
        return _ask_to_clarify(reason)
    if (duration := parse_duration(text, get_utc_now())) is None:
        return _ask_to_clarify(f"For how long is the {join_names(sensors)} to be ignored?")
    excluded = {
        *sensors,
        *context.step.degraded,
        *(order.sensor for order in context.log.get_exclusions()),
    }
    usable = [sensor for sensor in context.sensors if sensor not in excluded]
    outcome = (
        f"That leaves {join_names(usable)}."
        if usable
        else "No sensor is left: every beam will be swept."
    )
    minutes = duration.total_seconds() / 60
    headline = (
        f"This ignores the {join_names(sensors)} for {minutes:g} min, from the loop's next step.\n"
        f'{outcome} To undo it, say "use the {join_names(sensors)} again".'
    )
    order = _build_order(ignore_sensor, context, sensors, minutes=round(minutes, 2))
    return OperatorReply(headline=headline, order=order)


def restore_sensors(context: StepContext, text: str) -> OperatorReply:
    words, sensors = text.lower(), parse_sensors(text)
    example = 'Say "undo", or "use the camera again".'
    is_negated = re.search(rf"\b(?:{_NOT}|not)\b(?! {_DROP})", words)
    is_opposite = _IGNORE.search(words) and not re.search(rf"{_NOT} {_DROP}|undo|cancel", words)
    if not _RESTORE.search(words) or is_negated or is_opposite or _NO_ORDER.search(words):
        return _ask_to_clarify("That is no plain order to use a sensor again now.", example)
    active = [order.sensor for order in sorted(context.log.get_exclusions(), key=lambda o: o.since)]
    if not sensors and re.search(r"\b(?:all|every\w*)\b", words):
        sensors = tuple(active)
    elif not sensors and re.fullmatch(r"\W*(please )?(undo|revert)( \w+){0,3}\W*", words):
        sensors = tuple(active[-1:])
    elif reason := _check_sensors(context, words, sensors):
        return _ask_to_clarify(reason, example)
    restored = [sensor for sensor in sensors if sensor in active]
    remaining = f"Still ignored: {join_names((s for s in active if s not in restored), 'nothing')}."
    if not restored:
        return OperatorReply(headline=f"No such order is in force.\n{remaining}")
    message = f"This uses the {join_names(restored)} again from the loop's next step, if healthy."
    order = _build_order(restore_sensor, context, restored)
    return OperatorReply(headline=f"{message}\n{remaining}", order=order)


def _build_order(
    tool: Tool[Any, Any], context: StepContext, sensors: Sequence[Sensor], **options: float
) -> AgentRequest:
    first, *others = sensors
    arguments = {"model": context.log.name, "sensor": first, **options}
    return AgentRequest(tool=tool.name, arguments=arguments | ({"also": others} if others else {}))


def _check_sensors(context: StepContext, words: str, sensors: tuple[Sensor, ...]) -> str | None:
    """Return why `sensors` is ambiguous or invalid, as in "ignore the camera and use the radar"."""
    if not sensors or any(parse_sensors(span) != sensors for span in re.findall(_LIST, words)):
        return "Which sensor is meant?"
    if absent := [sensor for sensor in sensors if sensor not in context.sensors]:
        return (
            f"This site's loop reads no {join_names(absent)}, only {join_names(context.sensors)}."
        )
    return None


def _ask_to_clarify(reason: str, example: str = _EXAMPLE) -> OperatorReply:
    return OperatorReply(headline=f"Nothing was changed. {reason}\n{example}", unclear=True)
