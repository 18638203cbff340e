"""The task analysis nodes: read the task, infer what has one possible value, ask for the rest."""

from functools import partial
from typing import Any

from langgraph.graph import END

from boresight.agents.state import ConversationState, Turn
from boresight.agents.structured_output import AgentStep
from boresight.agents.task import MAX_REQUEST_CHARS, Task, analyse
from boresight.agents.task.analysis import merge_fields, parse_json_object
from boresight.agents.task.schema import get_data_format
from boresight.agents.text import mask_names, to_absolute
from boresight.errors import BoresightError
from boresight.tools.data import ColumnOptions, describe_columns

_QUESTIONS = {
    "uav_count": "How many drones are there?",
    "data_path": "Where is the data? Give a table, or a folder such as a DeepSense download.",
    "data_format": "Which sensors should be used: GPS, the camera, or both?",
    "label": "Which column holds the best beam?",
    "accuracy": 'What accuracy do you need? For example "80% top-3".',
}
_DESCRIPTIONS = {"uav_count": "drone count {}", "data_format": "{} data", "label": 'label "{}"'}


def analyse_task(state: ConversationState, turn: Turn) -> str:
    """Merge the message into the task, and discard the plan of the earlier task."""
    text = state.message
    asked = state.task.missing if state.is_job_open and state.status == "needs_input" else ()
    read_task = partial(
        analyse, turn.llms.task, text, asked=asked, columns=state.options.get("label", ())
    )
    task, steps = read_task(state.task)
    if state.inferred and task.data_paths != state.task.data_paths:  # inferred from the old data
        task, steps = read_task(merge_fields(state.task, dict.fromkeys(state.inferred)))
    for step in steps:
        state.record_step(turn, step)
    has_path = bool(task.data_path and task.data_path in text)
    if task.data_path == state.task.data_path and not state.is_job_open:  # as in "that file"
        last_data = state.focus.get("data")
        task = merge_fields(
            task,
            {"data_path": last_data}
            if last_data not in (None, state.data) and not has_path
            else {},
        )
    state.inferred = [
        name for name in state.inferred if getattr(task, name) == getattr(state.task, name)
    ]
    if task.data_paths != state.task.data_paths:
        paths = [to_absolute(path) for path in task.data_paths]
        state.data, state.inferred = paths if paths[1:] else paths[0], []
    corrected = state.command if state.status == "planned" else None
    state.reset_plan()
    state.task, state.status, state.corrected_command = task, "understood", corrected
    state.update_focus({"data": state.data})
    if steps or not parse_json_object(text):  # the planner and the assessor read these words
        words = mask_names(text, task.data_paths, "the data")
        state.words = f"{state.words}\n{words}".strip()[-MAX_REQUEST_CHARS:]
    return "carry_on"


def route_task(state: ConversationState, turn: Turn) -> str:
    """Return the next node for the conversation's status and missing fields."""
    if state.status in ("done", "unresolved") or state.missing_argument:
        return END
    if state.status == "planned":
        return END if turn.until else "seek_approval"
    columns, error_text = None, ""
    if state.task.missing and state.data and turn.until != "task":
        try:
            columns = describe_columns(data=state.data, columns=state.columns, **state.codebook)
        except BoresightError as error:
            error_text = f"I could not look at the data yet: {error}\n"
        else:
            _infer_fields(state, turn, columns)
    if state.task.missing:
        question, state.options = build_question(state.task, columns)
        state.status, state.question = "needs_input", error_text + question
        return "wait_for_manager"
    return END if turn.until == "task" else "make_plan"


def infer_missing_fields(task: Task, columns: ColumnOptions) -> dict[str, Any]:
    """Return the missing fields of `task` for which the data allows only one value."""
    sensors = [sensor for sensor in columns.sensors if sensor not in (task.avoided or ())]
    values = {
        "uav_count": columns.drones or 1,  # without an id column, all flights are one drone's
        "data_format": get_data_format(sensors) if len(sensors) == 1 else None,
        "label": columns.labels[0] if len(columns.labels) == 1 else None,
    }
    return {name: values[name] for name in task.missing if values.get(name)}


def describe_inferred_fields(task: Task, names: list[str]) -> str:
    values = ", ".join(_DESCRIPTIONS[name].format(getattr(task, name)) for name in names)
    return f"Taken from the data: {values}. Say so if that is wrong."


def build_question(task: Task, columns: ColumnOptions | None) -> tuple[str, dict[str, list[str]]]:
    """Return the question for `task.missing`, and the data's options by field."""
    options = (
        {"label": columns.labels, "data_format": list[str](columns.sensors)} if columns else {}
    )
    options = {name: values for name, values in options.items() if values and name in task.missing}
    lines = ["I need to know:" if len(task.missing) > 1 else "One more thing:"]
    for name in task.missing:
        hint = f" The data has: {', '.join(options[name])}." if name in options else ""
        lines.append(f"- {_QUESTIONS[name]}{hint}")
    return "\n".join(lines), options


def _infer_fields(state: ConversationState, turn: Turn, columns: ColumnOptions) -> None:
    if not (fields := infer_missing_fields(state.task, columns)):
        return
    state.task, state.inferred = merge_fields(state.task, fields), [*state.inferred, *fields]
    state.status, state.question, state.options = "understood", None, {}
    state.warnings = [describe_inferred_fields(state.task, state.inferred)]
    step = AgentStep(
        agent="task analysis",
        thought="The data may determine what is missing.",
        action="describe_columns",
        observation=state.warnings[0],
    )
    state.record_step(turn, step)
