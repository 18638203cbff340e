"""Task analysis: validates the fields that a message states, and merges them into the task."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from boresight.agents.structured_output import AgentStep
from boresight.agents.task.extraction import FieldExtractor
from boresight.agents.task.schema import Task, get_data_format, summarise_task
from boresight.errors import BoresightError
from boresight.llm import Llm

MAX_REQUEST_CHARS = 4000


def analyse(
    llm: Llm,
    text: str,
    known: Task | None = None,
    asked: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> tuple[Task, list[AgentStep]]:
    """Return the task that `text` states, and the agent's trace steps.

    With `known`, the text is a later message: a correction, or an answer about the `asked`
    fields, for which the label `columns` were offered. Fields that it does not restate are kept.
    A JSON object of task fields alone is used directly, without the LLM and without steps.
    """
    text = validate_request(text)
    known = known or Task()
    if (values := parse_json_object(text)) and values.keys() <= {*Task.model_fields, "missing"}:
        return merge_fields(known, _read_task_object(values)), []
    if (match := re.search(r"(?s)\{.*\}", text)) and (values := parse_json_object(match[0])):
        text = text.replace(match[0], "\n".join(_flatten_object(values)))

    extractor = FieldExtractor(llm, text, known, asked, columns)
    extracted = extractor.extract_fields()
    quotations = {key: value for key, value in extractor.quotations.items() if value}
    errors = _find_errors(extracted)
    accepted = {name: value for name, value in extracted.items() if name not in errors}
    task = merge_fields(known, accepted)
    findings = [
        f"Supported by the message: {', '.join(accepted) or 'no value'}.",
        *(f"Refused {name}={extracted[name]!r}: {reason}." for name, reason in errors.items()),
        f"Missing: {', '.join(task.missing) or 'nothing'}.",
    ]
    arguments = ", ".join(f"{name}={value!r}" for name, value in extracted.items())
    step = AgentStep(
        agent="task analysis",
        thought=json.dumps(quotations, ensure_ascii=False),
        action=f"record({arguments})",
        observation=" ".join(findings),
    )
    return task, [step]


def validate_request(text: str) -> str:
    text = text.encode(errors="replace").decode().strip()
    if not text:
        raise BoresightError(
            "empty_request",
            "The request is empty.",
            "Say how many drones, where the data is, which sensors, the label column "
            "and the accuracy that you need.",
            "request",
        )
    if len(text) > MAX_REQUEST_CHARS:
        raise BoresightError(
            "request_too_long",
            f"The request has {len(text)} characters; the limit is {MAX_REQUEST_CHARS}.",
            "Keep only the part that describes the task.",
            "request",
        )
    return text


def parse_json_object(text: str) -> dict[str, Any] | None:
    try:
        values = json.loads(text)
    except ValueError, RecursionError:
        return None
    return values if isinstance(values, dict) and values else None


def _read_task_object(values: dict[str, Any]) -> dict[str, Any]:
    for name, reason in _find_errors(values).items():
        fix = "Correct the value, or leave it out. Accuracy is a share, such as 0.9."
        raise BoresightError("bad_task", f'The task\'s "{name}" is invalid: {reason}.', fix, name)
    fields = Task.model_validate(values).model_dump(exclude_none=True, exclude={"missing"})
    if "sensors" in fields:
        fields.setdefault("data_format", get_data_format(fields["sensors"]))
    return fields


def _flatten_object(values: dict[str, Any]) -> Iterator[str]:
    """Yield a `key: value` line for each leaf, which the LLM can quote without escapes."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from (f"{key} {line}" for line in _flatten_object(value))
        elif value is not None:
            items = map(str, value if isinstance(value, list) else [value])
            yield f"{key.replace('_', ' ')}: " + ", ".join(
                f'"{item}"' if " " in item else item for item in items
            )


def _find_errors(fields: dict[str, Any]) -> dict[str, str]:
    """Return the validation error of each invalid field, such as 0 drones or 120%."""
    try:
        Task.model_validate(fields, strict=True)
    except ValidationError as error:
        return {str(item["loc"][0]): item["msg"].lower() for item in error.errors()}
    return {}


def merge_fields(known: Task, fields: dict[str, Any]) -> Task:
    """Return `known` updated with `fields`, without the values that they invalidate."""
    if fields.get("data_format", known.data_format) != known.data_format:
        fields = {"sensors": None} | fields  # the old sensors belong to the old format
    if "data_path" in fields:
        fields = {"more_data_paths": None} | fields
    if fields.get("sensors") or fields.get("data_format"):
        fields = {"avoided": None} | fields
    goals = {known.goal or "beam", fields.get("goal") or known.goal or "beam"}
    if len(goals) > 1 and not known.missing:  # a target or label means something else now
        stale = ["accuracy", "top_k", *["label"] * ("blockage" in goals)]
        fields = dict.fromkeys(stale) | fields
    task = known.model_copy(update=fields)
    return task.model_copy(update={"summary": fields.get("summary") or summarise_task(task)})
