"""The conversation agent's nodes: choose an action, run a tool, and answer from its result."""

import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from boresight.agents.chat.agent import (
    ANSWER,
    GREET,
    JOB_DETAILS,
    MAX_ANSWER_CHARS,
    NEW_JOB,
    SITE,
    UNSUPPORTED,
    ConversationAgent,
)
from boresight.agents.chat.catalog import CHAT_TOOLS, MISSING_ARGUMENT
from boresight.agents.chat.grounding import (
    FAILURE_PREFIX,
    compose_answer,
    find_unsupported_numbers,
    split_sentences,
)
from boresight.agents.chat.translation import translate_message, translate_text
from boresight.agents.nodes.dialogue import UNCHANGED_PLAN, finish_turn
from boresight.agents.planning.plan import Command
from boresight.agents.state import ConversationState, Turn
from boresight.agents.structured_output import AgentStep
from boresight.data.formatting import join_names
from boresight.delegation import listen_for_partials
from boresight.errors import BoresightError
from boresight.llm.base import is_setup_error
from boresight.tools.retrieval.tools import SearchResult
from boresight.tools.workflows.base import WorkflowResult

MAX_CALLS = 3  # in one turn
_ABILITIES = (
    "I can inspect flight data, and train, score, compare, explain and manage models that predict "
    "and track beams."
)
_FIXED_ANSWERS = {
    GREET: f"Glad to help. {_ABILITIES}",
    UNSUPPORTED: f"I can't do that. {_ABILITIES}",
}


def choose_action(state: ConversationState, turn: Turn) -> str:
    """Let the LLM call a tool, enter a subgraph or answer. A failed call may be repaired once."""
    if not state.english_message:
        state.language, state.english_message = translate_message(turn.llms.task, state.message)
    agent = ConversationAgent(turn.llms.task, state)
    may_call = len(state.actions) < MAX_CALLS and state.failure_count < 2
    action = _generate_action(agent, turn, may_call)
    if action in state.actions:
        action = _generate_action(agent, turn, may_call=False)
    arguments = dict(action)
    name = arguments.pop("tool")
    if name == ANSWER:
        return _accept_answer(state, arguments["text"])
    state.last_action = name
    if name == NEW_JOB:
        return "analyse_task"
    if name == SITE:
        return "ask_operator"
    if name in _FIXED_ANSWERS:
        state.answer = translate_text(turn.llms.task, _FIXED_ANSWERS[name], state.language)
        return finish_turn(state)
    if name == JOB_DETAILS:
        return _record_observation(state, turn, action, _describe_job(state))
    try:
        command = CHAT_TOOLS[name].build_command(arguments, agent.inventory, state.focus)
        if CHAT_TOOLS[name].approval != "none":
            return propose_command(state, turn, command)
        return _record_observation(state, turn, action, call_tool(state, turn, command))
    except BoresightError as error:
        if is_setup_error(error):
            raise
        if arguments.get("model") in agent.inventory.models:  # for the corrected message
            state.update_focus({"model": arguments["model"]})
        if error.code == MISSING_ARGUMENT:
            state.answer = (
                f"{translate_text(turn.llms.task, error.message, state.language)} {error.fix}"
            )
            return finish_turn(state, missing_argument=error.field)
        state.failure_count += 1
        return _record_observation(state, turn, action, f"{FAILURE_PREFIX}{error}")


def _generate_action(agent: ConversationAgent, turn: Turn, may_call: bool) -> dict[str, Any]:
    state = agent.state

    def show_draft(partial_reply: str) -> None:
        reply = from_json(partial_reply, allow_partial="trailing-strings")
        text = reply.get("call", {}).get("text", "").rpartition(" ")[0]  # whole words only
        if text and not find_unsupported_numbers(text, state.observations, state.language):
            assert turn.on_draft
            turn.on_draft(text)

    with listen_for_partials(show_draft if state.observations and turn.on_draft else None):
        return agent.choose_action(may_call)


def call_tool(state: ConversationState, turn: Turn, command: Command) -> str:
    """Run `command`, note what it used and wrote, and return its result as text."""
    start_s = time.perf_counter()
    try:
        result = CHAT_TOOLS[command.tool].tool(**command.arguments)
    finally:
        state.tool_seconds += time.perf_counter() - start_s
    state.tool_calls.append(command)
    state.update_focus(command.arguments)
    state.artifacts = list(dict.fromkeys([*state.artifacts, *_list_artifacts(result)]))
    if isinstance(result, SearchResult) and result.passages:
        state.sources += [passage.source for passage in result.passages]
        return "\n".join(passage.text for passage in result.passages)
    data, text = command.arguments.get("data", []), str(result)
    names = {path: Path(path).name for path in ([data] if isinstance(data, str) else data)}
    for path, name in names.items():
        text = text.replace(path, name)
    is_named = all(name in text for name in names.values())
    return text if is_named else f"On {join_names(names.values())}: {text}"


def _list_artifacts(result: BaseModel) -> list[Path]:
    return [*getattr(result, "artifacts", ()), *filter(None, [getattr(result, "preview", None)])]


def _record_observation(
    state: ConversationState, turn: Turn, action: dict[str, Any], observation: str
) -> str:
    state.actions.append(action)
    state.observations.append(observation)
    arguments = {key: value for key, value in action.items() if value not in (None, [])}
    call = Command(tool=arguments.pop("tool"), arguments=arguments)
    step = AgentStep(agent="conversation", thought="", action=str(call), observation=observation)
    state.record_step(turn, step)
    return "choose_action"


def _describe_job(state: ConversationState) -> str:
    lines = []
    if state.last_result and (state.result or not state.plan):
        result = WorkflowResult.model_validate(state.last_result)
        lines += [result.headline, *result.advice]
    if plan := state.plan:
        lines.append(f"Plan: {plan}; {plan.costs or 'its costs were not measured'}.")
        lines += [f"The planner's reasons: {plan.why}", *state.warnings]
    return "\n".join(lines)


def _accept_answer(state: ConversationState, text: str) -> str:
    text = text.removeprefix(FAILURE_PREFIX)
    if len(text) >= MAX_ANSWER_CHARS:  # it was cut off
        text = " ".join(split_sentences(text)[:-1]) or (f"{text}…" if state.sources else "")
    state.answer = compose_answer(text, state.observations, state.sources, state.language)
    return finish_turn(state)


def propose_command(state: ConversationState, turn: Turn, command: Command) -> str:
    """Hold `command` for approval, in place of any pending plan."""
    notes = []
    if state.status == "planned":
        is_same = state.command == command
        notes.append(UNCHANGED_PLAN if is_same else "This replaces the earlier plan.")
    entry = CHAT_TOOLS[command.tool]
    # Advance approval covers what the message asks for, never what a tool's result suggested.
    must_confirm = entry.approval == "shown" or bool(state.observations) or UNCHANGED_PLAN in notes
    state.reset_plan()
    state.status, state.command, state.must_confirm = "planned", command, must_confirm
    state.update_focus(command.arguments)
    effect = " ".join(entry.tool.description.split())
    state.answer = " ".join([*notes, f"Nothing has run yet. I would run {command}: {effect}"])
    state.question = translate_text(
        turn.llms.task, "Run this? Approve it, or say what to change.", state.language
    )
    return "seek_approval"


def run_approved_tool(state: ConversationState, turn: Turn) -> str:
    """Run the approved command. Its own text is the answer, so that no change is misreported."""
    assert state.command is not None
    command = state.command
    state.answer = call_tool(state, turn, command)
    state.observations, state.actions = [state.answer], []
    state.status = "done"
    step = AgentStep(
        agent="conversation", thought="", action=str(command), observation=state.answer
    )
    state.record_step(turn, step)
    return finish_turn(state)
