"""Runs one turn of a stored conversation, in any process, and builds its reply."""

import secrets
from pathlib import Path
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command as Resume
from pydantic import BaseModel, Field

from boresight.agents.checkpointer import open_checkpointer
from boresight.agents.graph import GraphState, build_graph
from boresight.agents.planning.plan import Command, Plan
from boresight.agents.state import FORMAT_VERSION, ConversationState, Status, Turn
from boresight.agents.structured_output import AgentStep
from boresight.agents.task import Task
from boresight.agents.task.analysis import validate_request
from boresight.agents.tracing import invoke_untraced
from boresight.errors import BoresightError
from boresight.tools.data import cache_recordings

_FIRST_STEP = AgentStep(agent="conversation", thought="", action="read_message", observation="")
_READING_NODES = ("understand", "choose_action", "analyse_task")  # these run nothing approved


class ConversationReply(BaseModel):
    thread: str
    status: Status
    task: Task
    question: str | None = Field(description="What the manager must answer or approve.")
    options: dict[str, list[str]] = Field(description="Answers that the data offers, by field.")
    answer: str | None = Field(description="The reply's text.")
    is_job_update: bool = Field(False, description="`answer` restates task, plan or result.")
    tool_calls: list[Command] = Field([], description="The tools that ran in this turn.")
    observations: list[str] = Field([], description="Their results, as text.")
    artifacts: list[Path] = Field([], description="The plots and files that they wrote.")
    tool_seconds: float = Field(0, description="Their running time.")
    plan: Plan | None
    command: Command | None
    reasons: list[str]
    warnings: list[str]
    result: dict[str, Any] | None
    steps: list[AgentStep]

    @property
    def own_answer(self) -> str | None:
        """The answer, unless other fields hold the same in more detail."""
        return None if self.is_job_update else self.answer

    @property
    def exit_status(self) -> int:
        if self.question:
            return 3
        is_unmet = self.status == "unresolved" or (self.result or {}).get("met") is False
        return 4 if is_unmet and not self.own_answer else 0


def create_thread_id() -> str:
    return secrets.token_hex(4)


def validate_thread_id(thread: str) -> None:
    if not (thread.isascii() and thread.isalnum() and len(thread) <= 32):
        raise _make_unknown_error(thread)


def run_turn(text: str, turn: Turn, is_new: bool) -> ConversationReply:
    """Run the graph on `text`. Empty `text` resumes a paused or killed conversation."""
    if text:
        validate_request(text)  # before it is stored or consumes a pending interrupt
        turn.on_step(_FIRST_STEP)
    validate_thread_id(turn.thread)
    config: RunnableConfig = {"configurable": {"thread_id": turn.thread}}
    may_resume = turn.may_resume and turn.until is None
    with open_checkpointer(turn.thread) as saver, cache_recordings():
        graph = build_graph().compile(saver)
        try:
            snapshot = graph.get_state(config)
        except ValueError as error:
            raise _make_damaged_error(turn.thread) from error
        if not is_new and not snapshot.values:
            raise _make_unknown_error(turn.thread)
        stored = snapshot.values.get("state", {})
        if stored.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            message = f"Conversation {turn.thread} was stored by a newer Boresight."
            raise BoresightError("newer_format", message, "Upgrade Boresight.", "thread")
        state = ConversationState.model_validate(stored)
        state.remember_exchange()
        state.message = text
        graph_input: GraphState | Resume[Any] | None = {"state": state.model_dump(mode="json")}
        if turn.columns or turn.codebook:  # new read options invalidate the plan
            state.reset_plan()
            state.status = "understood"
            state.columns |= turn.columns
            state.codebook |= turn.codebook
            graph_input = {"state": state.model_dump(mode="json")}
        elif snapshot.interrupts:
            graph_input = Resume(resume={"text": text})
        elif snapshot.next and not text and (may_resume or snapshot.next[0] in _READING_NODES):
            graph_input = None
        output = invoke_untraced(graph, graph_input, config, context=turn, durability="sync")
    state = ConversationState.model_validate(output["state"])
    if turn.until == "plan" and state.status == "planned":
        state.question = None
    reply = ConversationReply(thread=turn.thread, **dict(state))
    if reply.answer is None:
        reply.answer, reply.is_job_update = _describe_job(reply), True
    return reply


def _describe_job(reply: ConversationReply) -> str:
    if reply.result:
        lines = [reply.result["headline"], *reply.result["advice"]]
    elif reply.status == "planned":
        lines = [f"Plan: {reply.plan or reply.command}."]
    else:
        lines = []
    summary = reply.task.summary if reply.plan or reply.status != "planned" else None
    is_relevant = not reply.result and reply.status != "unresolved"
    return "\n".join(
        filter(
            None, [summary if is_relevant else None, *lines, *collect_notes(reply), reply.question]
        )
    )


def _make_damaged_error(thread: str) -> BoresightError:
    message, fix = f"Conversation {thread} is damaged.", "Leave out --thread to start a new one."
    return BoresightError("workspace_error", message, fix, "thread")


def _make_unknown_error(thread: str) -> BoresightError:
    message = f'There is no conversation "{thread[:40]}".'
    return BoresightError("unknown_thread", message, "Leave out --thread to start one.", "thread")


def collect_notes(reply: ConversationReply) -> list[str]:
    """Return the unique reasons and warnings, except those that `reply.result` already shows."""
    shown = [reply.result["headline"], *reply.result["advice"]] if reply.result else []
    return [line for line in dict.fromkeys([*reply.reasons, *reply.warnings]) if line not in shown]
