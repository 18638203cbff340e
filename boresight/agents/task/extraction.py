"""Extracts task fields from a message in any wording, in two LLM steps that code checks.

The LLM first quotes the words that state each field, and then converts each quotation on its own.
A quotation must occur in the message, and a value must follow from the quotation's digits, if any.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import permutations
from pathlib import PurePath
from typing import Annotated, Any, get_args

from pydantic import Field
from text_to_num import alpha2digit

from boresight.agents.structured_output import ask_llm, quote_text, to_list_type, to_literal
from boresight.agents.task.schema import Goal, Sensor, Task, get_data_format, sort_sensors
from boresight.agents.text import (
    is_path_like,
    list_values,
    mask_names,
    split_words,
)
from boresight.llm import Llm

_Quotation = Annotated[str, Field(max_length=60)]
_Quotations = Annotated[list[_Quotation], Field(max_length=4)]
_Number = Annotated[float, Field(ge=0, le=1e6)]
_MAX_NAME_OPTIONS = 400  # servers limit the values of a schema's enums
_MAX_PATHS = 8
_CONTEXT_WORD_COUNT = 4
_MIN_SIMILARITY = 0.8
# A quotation of this form needs no LLM to convert it.
_PLAIN_NUMBERS = {
    "accuracy": r"\d+([.,]\d+)? ?%?",
    "top_k": r"top[ -]?\d+",
    "latency": r"\d+([.,]\d+)? ?ms",
    "probes": r"\d+([.,]\d+)?( beams| probes)?( a step| per step)?",
    "drones": r"\d+( drones?| uavs?)?",
}
_GOALS: dict[str, Goal] = {
    "predict beams": "beam",
    "warn of blockage": "blockage",
    "predict positions": "trajectory",
    "track the beam live": "track",
    "hand over": "control",
}
_LOOP_GOALS = ("track", "control")
_SENSOR_GROUPS: dict[str, set[Sensor]] = {"both": {"gps", "camera"}, "all": {"gps", "camera"}}
_FORMAT_SENSORS: dict[str | None, set[Sensor]] = {
    "numeric": {"gps"},
    "image": {"camera"},
    "multi": {"gps", "camera"},
    None: set(),
}
_QUESTIONS = {
    "uav_count": "How many drones?",
    "data_path": "Where is the data?",
    "data_format": "Which sensors?",
    "label": "Which label column?",
    "accuracy": "What accuracy?",
}


@dataclass
class FieldExtractor:
    llm: Llm
    text: str
    known: Task
    asked: Sequence[str]  # the fields of the question that `text` answers
    columns: Sequence[str]  # the label columns that the question offered
    quotations: dict[str, Any] = field(default_factory=dict)  # the LLM's, by key

    def extract_fields(self) -> dict[str, Any]:
        """Return the fields that the message states."""
        self.quotations = self._quote_message()
        self._confirm_output()
        path = self._read_name("data", "data_path")
        label = self._read_name("label", "label") if self.quotations["label"] != path else None
        names = [path, label, self.quotations["output"]]
        more_paths = [
            other
            for other in dict.fromkeys(self.quotations.get("more_data", ()))
            # A slash alone, as in "lat/lon", does not make a path.
            if other not in names
            and (PurePath(other).suffix or PurePath(other).parent == PurePath(path or "").parent)
        ]
        prose = mask_names(self.text, [*names, *more_paths])
        supported = {
            key: [
                quotation
                for quotation in (value if isinstance(value, list) else [value])
                if quotation and _is_quoted(quotation, prose)
            ]
            for key, value in self.quotations.items()
        }
        supported["top_k"] = (
            supported["top_k"] or re.findall(rf"(?i)\b{_PLAIN_NUMBERS['top_k']}\b", prose)[-1:]
        )
        goal = _GOALS.get(self.quotations["job"])
        if goal == "beam" and self.known.goal and supported["probes"] + supported["top_k"]:
            goal = None  # "make it 2 beams" corrects a number
        numbers = {key: self._read_number(key, supported[key]) for key in _PLAIN_NUMBERS}
        budget, top_k = numbers["probes"], numbers["top_k"]
        if goal in _LOOP_GOALS and not (budget or numbers["latency"]):  # "a slot" suggests time
            budget = self._read_number("probes", supported["latency"])
        if (goal or self.known.goal) not in _LOOP_GOALS:  # probing k beams is top-k
            budget, top_k = None, top_k or budget
        elif not budget and top_k and not re.search("(?i)top", supported["top_k"][0]):
            budget, top_k = top_k, None
        fields = {
            "goal": goal,
            "data_path": path,
            "more_data_paths": more_paths if path and more_paths else None,
            "label": label,
            "uav_count": _to_integer(numbers["drones"]),
            "accuracy": numbers["accuracy"] and round(numbers["accuracy"] / 100, 6),
            "top_k": _to_integer(top_k),
            "latency_ms": numbers["latency"],
            "budget": budget,
        }
        stated = {name: value for name, value in fields.items() if value is not None}
        return stated | self._read_inputs(supported["inputs"], supported["excluded"], goal)

    def _quote_message(self) -> dict[str, Any]:
        words = [word for word in split_words(self.text) if any(map(str.isalpha, word))]
        words = [word for word in words if not re.fullmatch(_PLAIN_NUMBERS["top_k"], word.lower())]
        names = sorted(words, key=str.isalpha)[:_MAX_NAME_OPTIONS]
        paths = list(filter(is_path_like, names))
        questions = [_QUESTIONS[name] for name in self.asked if name in _QUESTIONS]
        if self.columns and "label" in self.asked:
            questions.append(f"Columns: {', '.join(map(quote_text, self.columns))}.")
        if self.known.goal in _LOOP_GOALS and not questions:
            questions.append("Any change to the tracking?")
        return ask_llm(
            self.llm,
            "task/quotations",
            " ".join(questions) + "\n" * bool(questions) + self.text,
            job=to_literal([None, *_GOALS]),
            drones=_Quotation | None,
            output=to_literal([None, *names]),
            data=to_literal([None, *names]),
            **{"more_data": to_list_type(to_literal(paths), _MAX_PATHS)} if paths[1:] else {},
            label=to_literal(dict.fromkeys([None, *self.columns, *names])),
            inputs=_Quotations,
            excluded=_Quotations,
            accuracy=_Quotation | None,
            top_k=_Quotation | None,
            latency=_Quotation | None,
            probes=_Quotation | None,
        )

    def _convert(self, key: str, quotation: str, value_type: Any) -> Any:
        return ask_llm(self.llm, "task/values", f"{key}: {quotation}", value=value_type)["value"]

    def _confirm_output(self) -> None:
        """Take the quoted output for the data if there is no other, unless its context agrees."""
        output, data = self.quotations["output"], self.quotations["data"]
        if output and is_path_like(output) and (data in (None, output) or data.isalpha()):
            context = _get_context(mask_names(self.text, [output], "X"), "X")
            if self._convert("path", context, to_literal(["read", "written"])) == "read":
                self.quotations |= {"output": None, "data": output}

    def _read_name(self, key: str, field_name: str) -> str | None:
        """Return the quoted path or column. An ordinary word must be a name in its context."""
        name: str | None = self.quotations[key]
        if name == self.quotations["output"]:
            return None
        if name is None or name in self.columns or field_name in self.asked or not name.isalpha():
            return name
        context = _get_context(self.text, name)
        return name if self._convert(key, context, to_literal([None, name])) else None

    def _read_number(self, key: str, quotations: list[str]) -> float | None:
        """Return the quotation's value: a count, a percentage or milliseconds."""
        if not quotations:
            return None
        digits = list_values(quotation := quotations[0])
        if re.fullmatch(_PLAIN_NUMBERS[key], quotation, re.IGNORECASE):
            is_share = key == "accuracy" and digits[-1] <= 1 and "%" not in quotation
            return digits[-1] * (100 if is_share else 1)
        value: float | None = self._convert(key, quotation, _Number | None)
        if value is None or not digits:
            return value
        return next(
            (v for v in _derive_values(key, digits) if math.isclose(v, value, rel_tol=0.01)), None
        )

    def _read_sensors(self, quotations: list[str]) -> set[str]:
        names = [*get_args(Sensor), *_SENSOR_GROUPS]
        sensors = {
            quotation.lower()
            if quotation.lower() in names
            else self._convert("sensor", quotation, to_literal([None, *names]))
            for quotation in quotations
        }
        return sensors - {None}

    def _read_stance(self, quotation: str) -> str:
        """Return what the sentence of a quoted input says of it, which the LLM often misses."""
        sentences = [
            s for s in re.split(r"(?<=[.!?])\s+|\n", self.text) if _is_quoted(quotation, s)
        ]
        # A list of fields has no room for a negation or an aside.
        clauses = re.split(r"[,;:]", sentences[-1]) if sentences else []
        if all(
            len(c.split()) <= len(quotation.split()) for c in clauses if _is_quoted(quotation, c)
        ):
            return "to be used"
        stances = to_literal(["to be used", "ruled out", "only mentioned"])
        return str(self._convert("use", f"{quotation}, in {quote_text(sentences[-1])}", stances))

    def _read_inputs(
        self, inputs: list[str], excluded: list[str], goal: Goal | None
    ) -> dict[str, Any]:
        """Return the sensors and the data format, if the message selects or excludes a sensor."""
        stances = {quotation: self._read_stance(quotation) for quotation in inputs}
        excluded = [*excluded, *(words for words in stances if stances[words] == "ruled out")]
        named = self._read_sensors([words for words in stances if stances[words] == "to be used"])
        known = self.known
        avoided = self._read_sensors(excluded) & set(get_args(Sensor))
        if named == {"all"} and not avoided:
            return {"sensors": None, "data_format": "multi"}
        single = named - _SENSOR_GROUPS.keys()
        selected = (single or set().union(*map(_SENSOR_GROUPS.__getitem__, named))) - avoided
        retained = set(known.sensors or _FORMAT_SENSORS[known.data_format]) - avoided
        if selected and retained - selected:
            is_added = self._convert("change", self.text, to_literal(["replace", "add"])) == "add"
            retained = retained if is_added else set()
        if selected or (avoided and known.sensors and retained):
            chosen: Any = selected | retained
            return {"sensors": list(sort_sensors(chosen)), "data_format": get_data_format(chosen)}
        return _exclude_sensors(avoided, known, goal or known.goal) if avoided else {}


def _is_quoted(quotation: str, text: str) -> bool:
    """Return whether `text` has each word of `quotation`, whose spelling the LLM may correct."""
    quoted, words = (
        re.findall(r"[^\W\d_]+|\d+", alpha2digit(phrase, "en", threshold=0).casefold())
        for phrase in (quotation, text)
    )
    return bool(quoted) and all(
        word in words or (word.isalpha() and get_close_matches(word, words, cutoff=_MIN_SIMILARITY))
        for word in quoted
    )


def _get_context(text: str, word: str) -> str:
    """Return each occurrence of `word` in `text`, with a few words before it and one after."""
    pattern = rf"(?:\S+\s+){{0,{_CONTEXT_WORD_COUNT}}}\S*\b{re.escape(word)}\b\S*(?:\s+\S+)?"
    return " ".join(" ... ".join(re.findall(pattern, text)).split())


def _derive_values(key: str, digits: Sequence[float]) -> Iterator[float]:
    """Yield the values that a quotation with the numbers `digits` can state."""
    yield from digits
    if key == "drones":
        yield from (sum(digits), 1)  # 1 is an article, as in "a drone at 40 m"
    if key == "latency":
        yield from (value * factor for value in digits for factor in (1e3, 6e4, 1e-3))
    if key == "accuracy":
        ratios = [100 * part / whole for part, whole in permutations([*digits, 1], 2) if whole]
        yield from ratios
        yield from (100 - percent for percent in (*digits, *ratios))


def _to_integer(value: float | None) -> int | None:
    return int(value) if value is not None and value == int(value) else None


def _exclude_sensors(added: set[Any], known: Task, goal: Goal | None) -> dict[str, Any]:
    """Return the fields that exclude `added` too. Excluding GPS or the camera sets the format."""
    avoided, others = added | set(known.avoided or ()), _FORMAT_SENSORS["multi"] - added
    if goal in (None, "beam") and len(others) == 1:
        fields = {"data_format": get_data_format(others)}
        return fields | {"sensors": None, "avoided": list(sort_sensors(avoided - others))}
    return {"sensors": None, "avoided": list(sort_sensors(avoided))}
