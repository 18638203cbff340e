"""The nodes around a turn: reading the message, approval, and waiting for the manager."""

import re
from typing import Literal, get_args

from langgraph.graph import END
from langgraph.types import interrupt

from boresight.agents.state import ConversationState, Turn
from boresight.agents.structured_output import AgentStep, ask_llm, quote_text, to_literal
from boresight.agents.task.analysis import parse_json_object
from boresight.agents.text import is_path_like, list_values, split_words

UNCHANGED_PLAN = "Your message did not change the plan."
ReplyKind = Literal["approve", "refuse", "detail", "other"]
# The page's button and the plainest replies need no LLM.
_PLAIN_REPLIES: dict[str, ReplyKind] = {
    **dict.fromkeys(("y", "yes", "ok", "okay", "approve", "approved", "go ahead"), "approve"),
    **dict.fromkeys(("n", "no", "cancel", "stop", "abort"), "refuse"),
}


def read_message(state: ConversationState, turn: Turn) -> str:
    """Route the message: a reply to what is pending, or else work for the conversation agent."""
    state.start_turn()
    if not (text := state.message):
        return "run_command" if turn.approved and _is_runnable(state, turn) else "carry_on"
    is_open = state.is_job_open or state.status == "planned"
    state.messages.append(text)
    kind = _PLAIN_REPLIES.get(re.sub(r"[.!\s]+$", "", text).lower())
    if kind is None and (turn.until or parse_json_object(text)):
        return "analyse_task"
    if kind is None and state.is_site_awaited:
        return "ask_operator"
    if not is_open:
        if kind is None:
            return "choose_action"
        state.answer = "Nothing is waiting to run. Ask a question, or say what you need."
        return finish_turn(state)
    kind = kind or _classify_reply(state, turn)
    if kind == "refuse":
        state.reset_plan()
        state.status, state.words = "unresolved", ""
        state.reasons = ["Cancelled. Nothing more was run."]
        return END
    if kind == "approve" and state.status != "needs_input":
        return "run_command" if _is_runnable(state, turn) else "carry_on"
    state.is_correction = kind != "other"
    return "analyse_task" if state.is_correction and state.is_job_open else "choose_action"


def _classify_reply(state: ConversationState, turn: Turn) -> ReplyKind:
    """Return what the message does with the pending plan or question.

    The LLM sees the manager's message alone, so no document or result can approve anything.
    """
    text = state.message
    kinds = list(get_args(ReplyKind))
    if not _may_approve(text, str(state.command)):
        kinds.remove("approve")
    kind: ReplyKind = ask_llm(
        turn.llms.task, "conversation/reply", quote_text(text), kind=to_literal(kinds[::-1])
    )["kind"]
    step = AgentStep(agent="conversation", thought="", action=f"read_reply({kind})", observation="")
    state.record_step(turn, step)
    return kind


def _may_approve(text: str, command: str) -> bool:
    """Return False for a question, or for a message with a number or path that `command` lacks."""
    known = list_values(command)
    has_new_number = any(v not in known and v / 100 not in known for v in list_values(text))
    has_new_path = any(is_path_like(word) and word not in command for word in split_words(text))
    return not ("?" in text or has_new_number or has_new_path)


def _is_runnable(state: ConversationState, turn: Turn) -> bool:
    is_confirmed = turn.is_answer or not state.must_confirm
    return state.status == "planned" and turn.until is None and is_confirmed


def finish_turn(state: ConversationState, missing_argument: str | None = None) -> str:
    """Return the next node after an answer, which leaves any pending plan or question open."""
    if state.question:
        return "wait_for_manager"
    if missing_argument and not state.is_job_open and state.status != "planned":
        state.status, state.question = "needs_input", state.answer
        state.missing_argument = missing_argument
    elif state.status in ("needs_input", "unresolved"):
        state.status = "done"
    return END


def request_approval(state: ConversationState, turn: Turn) -> str:
    if turn.approved and not state.must_confirm:
        return "run_command"
    state.question = state.question or "Run this plan? Approve it, or say what to change."
    return "wait_for_manager"


def wait_for_manager(state: ConversationState, turn: Turn) -> str:
    # A resumed node starts again from its first line, so nothing comes before the interrupt.
    text = interrupt(state.question)["text"]
    state.remember_exchange()
    state.message, turn.is_answer = text, True
    return "understand"
