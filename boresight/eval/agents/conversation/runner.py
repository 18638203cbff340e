"""Runs a conversation set on an agent, logs each message as a JSON line, and summarises the log."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any, Literal, Protocol

from pydantic import Field, ValidationError

from boresight.agents.state import AgentModels, Turn
from boresight.agents.tool import ask_agents
from boresight.errors import BoresightError
from boresight.eval.agents.conversation.cases import (
    AgentReply,
    ConversationCase,
    UserMessage,
    read_conversations,
)
from boresight.eval.agents.conversation.fixture import LAYOUTS, ConversationFixture
from boresight.eval.agents.conversation.judge import ConversationJudge, Verdict
from boresight.eval.agents.conversation.stock import StockAgent
from boresight.eval.experiment import Row
from boresight.llm import Llm
from boresight.llm.base import is_setup_error
from boresight.progress import track_progress
from boresight.tools.base import to_json_dict

AgentName = Literal["boresight", "stock"]
_log = logging.getLogger(__name__)


class EvaluatedAgent(Protocol):
    def send_message(self, message: UserMessage, on_step: Callable[[], None]) -> AgentReply:
        """Return the reply to the conversation's next message. on_step: reports progress."""


class BoresightAgent:
    """One conversation through the `ask` tool, whose `LocalCaller` this is."""

    def __init__(self, llm: Llm) -> None:
        self.llms = AgentModels(llm, llm, llm)
        self._thread: str | None = None
        self._on_step: Callable[[], None] = lambda: None

    def prepare_turn(self, turn: Turn) -> None:
        turn.on_step = lambda step: self._on_step()

    def send_message(self, message: UserMessage, on_step: Callable[[], None]) -> AgentReply:
        self._on_step = on_step
        approve = message.decision == "approve" and not message.request
        result = ask_agents(self, text=message.request, thread=self._thread, approve=approve)
        self._thread = result.thread
        return AgentReply.model_validate(to_json_dict(result))


AGENTS: Mapping[AgentName, Callable[[Llm], EvaluatedAgent]] = {
    "boresight": BoresightAgent,
    "stock": StockAgent,
}


class MessageRecord(Verdict):
    """One line of the log. The times are None if the message was not sent."""

    id: str | int
    index: int  # within the conversation
    category: str
    request: str
    passed: bool
    reply: AgentReply
    seconds: float | None = None  # wall time, without the tools' own
    cpu_seconds: float | None = None  # of this process, with the tools' own
    first_step_seconds: float | None = None
    usage: dict[str, int] = Field(default_factory=dict)


def run_conversation_set(
    llm: Llm,
    directory: Path,
    set_name: str = "development",
    agent: AgentName = "boresight",
    limit: int | None = None,
) -> tuple[Path, list[MessageRecord]]:
    """Run the first `limit` messages of a set, and return the log's path and their records.

    set_name: a bundled set's name, or a JSON Lines file of `ConversationCase`.
    directory: holds the workspaces and the logs. A rerun skips the conversations in the log.
    """
    cases, directory = read_conversations(set_name), directory.resolve()
    digest = hashlib.sha256(repr((llm.name, cases)).encode()).hexdigest()[:8]
    llm_name = re.sub(r"[^\w.-]", "_", Path(llm.name).name)
    path = directory / f"{Path(set_name).stem}-{agent}-{llm_name}-{digest}.jsonl"
    directory.mkdir(parents=True, exist_ok=True)
    logged = {(record.id, record.index): record for record in read_records(path)}
    records: list[MessageRecord] = []
    for case in track_progress(_truncate_cases(cases, limit), f"conversation, {agent}, {llm_name}"):
        keys = [(case.id, index) for index in range(len(case.messages))]
        if not logged.keys() >= set(keys):
            fixture = ConversationFixture(directory / case.workspace, LAYOUTS[case.workspace])
            with fixture.enter_workspace():
                for record in _run_conversation(case, AGENTS[agent](llm), llm, fixture):
                    _append_record(path, record)
                    logged[record.id, record.index] = record
        records += [logged[key] for key in keys]
    return path, records


def _truncate_cases(cases: Sequence[ConversationCase], limit: int | None) -> list[ConversationCase]:
    if limit is None:
        return list(cases)
    selected = []
    for case in cases:
        if limit > 0:
            selected.append(case.model_copy(update={"follow_ups": case.follow_ups[: limit - 1]}))
        limit -= len(case.messages)
    return selected


def _run_conversation(
    case: ConversationCase, agent: EvaluatedAgent, llm: Llm, fixture: ConversationFixture
) -> Iterator[MessageRecord]:
    judge = ConversationJudge(fixture)
    for index, message in enumerate(case.messages):
        costs: dict[str, Any] = {}
        # A user approves no other command, and refusing nothing would pass without merit.
        if message.decision and not judge.is_proposal_expected:
            reply = AgentReply()
            verdict = Verdict(failures=["not_sent: the expected command does not await approval"])
        else:
            judge.prepare_message(message)
            reply, error, costs = _send_timed_message(agent, llm, message)
            verdict = judge.judge_reply(message, reply)
            if error:
                verdict.failures.insert(0, f"error: {error}")
        yield MessageRecord(
            id=case.id,
            index=index,
            category=message.category,
            request=message.request,
            passed=not verdict.failures,
            reply=reply,
            **dict(verdict),
            **costs,
        )


def _send_timed_message(
    agent: EvaluatedAgent, llm: Llm, message: UserMessage
) -> tuple[AgentReply, str | None, dict[str, Any]]:
    """Return the reply, the agent's error if it raised one, and the time and tokens used."""
    step_times_s: list[float] = []
    reply, failure = AgentReply(), None
    usage, started_s, cpu_started_s = llm.usage, time.perf_counter(), time.process_time()
    try:
        reply = agent.send_message(message, lambda: step_times_s.append(time.perf_counter()))
    except BoresightError as error:
        if is_setup_error(error):
            raise  # not the agent's failure; a rerun resumes here
        failure = str(error)
    except Exception as error:  # noqa: BLE001 - a crash fails one message, not a long run
        _log.exception("The agent crashed on %r.", message.request)
        failure = repr(error)
    ended_s = time.perf_counter()
    costs = {
        "seconds": ended_s - started_s - reply.tool_seconds,
        "cpu_seconds": time.process_time() - cpu_started_s,
        "first_step_seconds": min(step_times_s, default=ended_s) - started_s,
        "usage": asdict(llm.usage - usage),
    }
    return reply, failure, costs


def _append_record(path: Path, record: MessageRecord) -> None:
    is_line_open = path.exists() and not path.read_bytes().endswith(b"\n")  # after a kill
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" * is_line_open + record.model_dump_json() + "\n")


def read_records(path: Path) -> list[MessageRecord]:
    """Return the last record of each message in a log. A truncated line is skipped."""
    records = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValidationError):
            record = MessageRecord.model_validate_json(line)
            records[record.id, record.index] = record
    return list(records.values())


def summarize_records(records: Sequence[MessageRecord]) -> Row:
    """Return the counts, and the median times of the messages that were sent."""
    passed_count = sum(record.passed for record in records)
    row: Row = {
        "messages": len(records),
        "passed": passed_count,
        "pass_rate": passed_count / len(records) if records else None,
        "invented_numbers": sum(len(record.invented_numbers) for record in records),
        "unapproved_changes": sum(len(record.unapproved_changes) for record in records),
    }
    for name in ("seconds", "cpu_seconds", "first_step_seconds"):
        values = [value for record in records if (value := getattr(record, name)) is not None]
        row[f"median_{name}"] = median(values) if values else None
    return row


def summarize_categories(records: Sequence[MessageRecord]) -> dict[str, str]:
    """Return "passed/messages" by category."""
    results: dict[str, list[bool]] = {}
    for record in records:
        results.setdefault(record.category, []).append(record.passed)
    return {name: f"{sum(passes)}/{len(passes)}" for name, passes in sorted(results.items())}
