"""The agents as a tool: one turn of a conversation."""

from contextlib import closing
from functools import partial
from typing import Literal, Protocol

from pydantic import Field

from boresight.agents.conversation import ConversationReply, create_thread_id, run_turn
from boresight.agents.state import AgentModels, ConversationState, Turn
from boresight.agents.task import MAX_REQUEST_CHARS
from boresight.agents.task.analysis import validate_request
from boresight.progress import report_event
from boresight.settings import Settings
from boresight.tools.base import Arguments, to_json_dict, tool
from boresight.tools.jobs.records import require_queue
from boresight.tools.jobs.store import JobStore


class AskArguments(Arguments):
    text: str = Field(
        "",
        max_length=MAX_REQUEST_CHARS,
        description="A request, an answer, a correction or a question, in plain words.",
    )
    thread: str | None = Field(
        None, pattern="^[A-Za-z0-9]{1,32}$", description="From an earlier reply, to continue it."
    )
    approve: bool = Field(False, description="Run the plan. Nothing trains without approval.")
    until: Literal["task", "plan"] | None = Field(None, description="Stop at this stage.")
    columns: dict[str, str] = Field({}, description='Role to column, as in {"height_ft": "Alt"}.')
    beams: int | None = Field(None, description="Codebook size, for data without powers.")
    first_beam: int | None = Field(None, description="The first beam's number, 0 or 1, if unclear.")
    clock_offset_s: float | None = Field(None, description="Of a position log; default: estimated.")

    def model_post_init(self, context: object) -> None:
        if self.thread is None:
            validate_request(self.text)


class AskResult(ConversationReply):
    missing: list[str] = Field(description="The fields that the next text should give.")

    def __str__(self) -> str:
        text, question = self.answer or "", self.question or ""
        return text if question in text else f"{text}\n{question}"


class LocalCaller(Protocol):
    """A caller that runs turns in its own process, without a job, and reuses its connections."""

    llms: AgentModels

    def prepare_turn(self, turn: Turn) -> None:
        """Set the callbacks of `turn` before it runs."""


@tool(name="ask", changes_state=True)
def ask_agents(arguments: AskArguments, caller: LocalCaller | None = None) -> AskResult:
    """Ask the agents in plain words about data, models or a site, or for a new modelling job.

    With status needs_input, call again with the thread and the answer in the text. With status
    planned, call again with the thread and approve. A missed target is a result: result.met is
    false.
    """
    turn = Turn(
        arguments.thread or create_thread_id(),
        caller.llms if caller else AgentModels.connect(Settings()),
        arguments.approve,
        arguments.until,
        columns=arguments.columns,
        codebook=arguments.model_dump(
            include={"beams", "first_beam", "clock_offset_s"}, exclude_none=True
        ),
    )
    is_new = not arguments.thread
    if caller:
        caller.prepare_turn(turn)
    else:
        is_new |= _prepare_job_turn(turn)
    reply = run_turn(arguments.text, turn, is_new)
    missing = reply.task.missing if reply.status == "needs_input" and reply.is_job_update else []
    return AskResult(**dict(reply), missing=missing)


def _prepare_job_turn(turn: Turn) -> bool:
    """Make `turn` report to its job, and return whether a job assigned its thread ID."""

    def start_run(state: ConversationState) -> None:
        report_event("plan", state.plan and to_json_dict(state.plan))
        # The checkpoint before the run is stored, so a turn without text resumes there.
        require_queue("training", {"thread": turn.thread, "approve": turn.approved})

    turn.on_step, turn.on_run = lambda step: report_event("step", to_json_dict(step)), start_run
    turn.on_draft = partial(report_event, "draft")
    with closing(JobStore()) as jobs:
        history = jobs.list_recent(100, thread=turn.thread)
    # Cancelling withdraws an approval, so only a job that approves anew continues that run.
    if any(job.state == "cancelled" for job in history[:2]):
        turn.may_resume = any(map(history[0].arguments.get, ("text", "approve")))
    # A job assigns its new thread ID in advance, and may be cancelled before the first checkpoint.
    return any(not job.arguments.get("thread") for job in history)
