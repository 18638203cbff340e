"""Conversations in the terminal: interactive, in a batch, and the demo."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

from boresight.agents.batch import BatchRequest, read_requests
from boresight.agents.conversation import ConversationReply, collect_notes, validate_thread_id
from boresight.agents.state import AgentModels, ConversationState, Turn
from boresight.agents.structured_output import AgentStep
from boresight.agents.task.analysis import validate_request
from boresight.agents.tool import AskResult, ask_agents
from boresight.app.cli.output import EXIT_BAD_INPUT, Json, print_text, show_error, show_json
from boresight.errors import BoresightError
from boresight.llm.base import is_setup_error
from boresight.progress import track_progress
from boresight.settings import Settings
from boresight.tools.outputs import create_run_directory
from boresight.tools.simulation import simulate_data

_CONCURRENT_REQUESTS = 8
_DEMO_STEP_COUNT = 2100


class TerminalSession:
    """The `LocalCaller` of the `ask` tool. `thread` is that of the latest turn."""

    def __init__(self, show_steps: bool = True) -> None:
        self.llms, self.show_steps = AgentModels.connect(Settings()), show_steps
        self.thread: str | None = None

    def prepare_turn(self, turn: Turn) -> None:
        self.thread = turn.thread
        if self.show_steps:
            turn.on_step, turn.on_run = _show_step, _show_start

    def send_message(self, text: str, **values: Any) -> AskResult:
        # Validated here for `request_too_long`, where the tool's schema gives `bad_argument`.
        return ask_agents(self, text=text and validate_request(text), **values)


def run_ask(
    _tool: object,
    values: dict[str, Any],
    batch: Annotated[Path | None, typer.Option(help='JSON lines of {"id", "request"}.')] = None,
    as_json: Json = False,
) -> None:
    text, thread = values.pop("text"), values.pop("thread", None)
    if batch and (text or thread):
        message = "--batch takes its requests from the file alone."
        raise BoresightError("bad_argument", message, "Leave out the text and --thread.", "batch")
    if batch:
        raise typer.Exit(_run_batch(batch, values, as_json))
    if not (thread or text.strip()):
        fix = 'Try: boresight ask "One drone, flights in logs/, GPS, label beam, 80% top-3"'
        raise BoresightError("empty_request", "The request is empty.", fix, "request")
    if thread is not None:
        validate_thread_id(thread)
    raise typer.Exit(_run_conversation(text, values | {"thread": thread}, as_json))


def _run_conversation(text: str, values: dict[str, Any], as_json: bool) -> int:
    """Run turns and return the exit status. Without a TTY, print how to resume instead."""
    session, approved = TerminalSession(), values["approve"]
    while True:
        try:
            reply = session.send_message(text, **values)
        except BoresightError as error:
            thread = session.thread or values["thread"]
            if not thread or error.code in ("unknown_thread", "request_too_long"):
                raise
            show_error(error, as_json, thread=thread)
            if not as_json:
                print_text(_format_recovery_hint(error, thread, approved), err=True, dim=True)
            return EXIT_BAD_INPUT
        if as_json:
            show_json(_dump_reply(reply))
            return reply.exit_status
        _show_reply(reply)
        if not (reply.question and sys.stdin.isatty() and (text := _read_user_input())):
            print_text(_format_resume_hint(reply), dim=True)
            return reply.exit_status
        # The read options are now in the thread's state, and repeating them would reset its plan.
        values = {"thread": reply.thread, "approve": approved, "until": values.get("until")}


def _run_batch(path: Path, values: dict[str, Any], as_json: bool) -> int:
    """Print one line per request, in order. An invalid request does not stop the others."""
    session, exit_status = TerminalSession(show_steps=False), 0
    requests = read_requests(path, BatchRequest, "batch")

    def answer_request(line: BatchRequest) -> AskResult | BoresightError:
        try:
            return session.send_message(line.request, **values)
        except BoresightError as error:
            return error

    # Concurrency helps only with an LLM server, and only one model trains at a time.
    is_concurrent = Settings().llm_url and values.get("until") == "task"
    pool = ThreadPoolExecutor(_CONCURRENT_REQUESTS if is_concurrent else 1)
    try:
        replies = track_progress(pool.map(answer_request, requests), "Requests", len(requests))
        for line, reply in zip(requests, replies, strict=True):
            if isinstance(reply, BoresightError):
                if is_setup_error(reply) or reply.field == "until":
                    raise reply  # a bad setting or option would fail every request
                exit_status = show_error(reply, as_json, id=line.id)
            elif as_json:
                show_json({"id": line.id, **_dump_reply(reply)})
            else:
                task = reply.task
                note = f" Missing: {', '.join(task.missing)}." if task.missing else ""
                print_text(
                    f"{line.id} [{reply.status}, thread {reply.thread}] {task.summary}{note}"
                )
    finally:
        pool.shutdown(cancel_futures=True)
    return exit_status


def run_demo(
    camera: Annotated[
        bool, typer.Option("--camera", help="Use camera frames too. Slower.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a conversation about simulated flights. Only the user's messages are scripted."""
    sensors, target_percent = ("the camera and GPS together", 80) if camera else ("GPS only", 50)
    print_text(f"Simulating {_DEMO_STEP_COUNT} steps of drone flights.", err=True)
    directory = create_run_directory() / "flights"
    simulate_data(world="drone", folder=directory, steps=_DEMO_STEP_COUNT, camera=camera)
    script = [
        (f'One drone, flights in "{directory}", use {sensors}', False),
        (f"I need {target_percent}% top-3", False),
        ("yes", True),
        ("Where does it fail?", False),
    ]
    session, exit_status = TerminalSession(), 0
    for text, approved in script:
        print_text(f"\nManager: {text}", err=as_json, bold=True)
        reply = session.send_message(text, thread=session.thread, approve=approved)
        exit_status = reply.exit_status if approved else exit_status
        if not as_json:
            _show_reply(reply)
    if as_json:
        show_json(_dump_reply(reply))
    raise typer.Exit(exit_status)


def _dump_reply(reply: AskResult) -> dict[str, Any]:
    return reply.model_dump(mode="json", exclude={"missing"})  # it is in `task`


def _read_user_input() -> str:
    try:
        return str(typer.prompt(">", default="", show_default=False, prompt_suffix=" "))
    except typer.Abort:
        return ""


def _show_step(step: AgentStep) -> None:
    action = " -> ".join(filter(None, [step.action, step.observation]))
    print_text(
        f"[{step.agent}] " + "\n  ".join(filter(None, [step.thought, action])), err=True, dim=True
    )


def _show_start(state: ConversationState) -> None:
    print_text("\n".join([f"Running: {_describe_plan(state)}", *state.warnings]), err=True)


def _describe_plan(state: ConversationState | ConversationReply) -> str:
    if state.plan is None:
        return str(state.command)
    costs = state.plan.costs
    return f"{state.plan}{'; ' * bool(costs)}{costs}."


def _show_reply(reply: ConversationReply) -> None:
    if answer := reply.own_answer:
        print_text("\n".join([answer, *(str(p) for p in reply.artifacts if str(p) not in answer)]))
    elif result := reply.result:
        print_text(f"\n{result['headline']}", bold=True)
        print_text(
            "\n".join([*result["advice"], *collect_notes(reply), "", result.get("details", ""), ""])
        )
        print_text(f"Model:       {result['model'] or 'not stored'}")
        print_text(f"Predictions: {result['predictions']}\nReport:      {result['report']}")
    else:
        if reply.task.summary:
            print_text(f"Understood: {reply.task.summary}")
        if reply.plan and reply.status == "planned":
            print_text(f"Plan: {_describe_plan(reply)}\nSources: {'; '.join(reply.plan.citations)}")
        for line in collect_notes(reply):
            print_text(line)
    if reply.question and reply.question != reply.own_answer:
        print_text(reply.question, bold=True)


def _format_recovery_hint(error: BoresightError, thread: str, approved: bool) -> str:
    if is_setup_error(error):  # the message is stored, and is reprocessed
        return f"To go on from here: boresight ask --thread {thread}{' --yes' * approved}"
    return f'To correct it: boresight ask "..." --thread {thread}'


def _format_resume_hint(reply: ConversationReply) -> str:
    if reply.status == "planned" or (reply.status == "understood" and not reply.task.missing):
        return f"To run it: boresight ask --thread {reply.thread} --yes"
    return f'To go on: boresight ask "..." --thread {reply.thread}'
