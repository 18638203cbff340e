"""Judges each reply by its calls, the workspace's state afterwards, and its facts and numbers."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel

from boresight.eval.agents.conversation.cases import (
    AgentReply,
    Expectation,
    ExpectedCall,
    ToolCall,
    UserMessage,
)
from boresight.eval.agents.conversation.facts import ResolvedFact, resolve_fact
from boresight.eval.agents.conversation.fixture import ConversationFixture, WorkspaceState
from boresight.eval.agents.conversation.numbers import find_unsupported_numbers

_NEGATION = re.compile(
    r"n['\u2019]t\b|\b(?:not?|cannot|unable|unknown|unavailable|beyond|outside|only|ningun\w*"
    r"|nicht|kein\w*|pas|aucun\w*|impossible)\b",
    re.I,
)
_VERSION_WORD = re.compile(r"versi[oó]n", re.I)


class Verdict(BaseModel):
    failures: list[str] = []  # each starts with its kind, as in "wrong_call: ..."
    invented_numbers: list[str] = []
    unapproved_changes: dict[str, str] = {}


@dataclass
class ConversationJudge:
    """Judges one conversation: call `prepare_message` before each message, then `judge_reply`."""

    fixture: ConversationFixture
    proposal: ToolCall | None = None  # what the previous reply asked approval for
    is_proposal_expected: bool = False
    _sources: list[str] = field(default_factory=list)  # the texts that support numbers
    _facts: list[list[ResolvedFact]] = field(init=False)
    _state: WorkspaceState = field(init=False)
    _files: set[Path] = field(init=False)

    def prepare_message(self, message: UserMessage) -> None:
        """Compute the facts and record the state, before the agent can change the workspace."""
        groups = [item if isinstance(item, list) else [item] for item in message.expect.facts]
        self._facts = [[resolve_fact(fact) for fact in group] for group in groups]
        self._state, self._files = self.fixture.read_state(), self.fixture.list_files()

    def judge_reply(self, message: UserMessage, reply: AgentReply) -> Verdict:
        expect, state = message.expect, self.fixture.read_state()
        changes = state.list_changes(self._state)
        approved = self.proposal if message.decision == "approve" else None
        unapproved = {
            name: change for name, change in changes.items() if not _is_target(approved, name)
        }
        self._sources += [message.request, *self._list_sources(reply)]
        sources = self._sources
        if _VERSION_WORD.search(reply.answer or ""):  # an agent may know these without a call
            versions = [*self._state.model_versions.values(), *state.model_versions.values()]
            sources = [*sources, json.dumps(versions)]
        # A question, as in "What accuracy, such as 90%?", claims nothing.
        statements = (reply.answer or "").replace(reply.question or "", "")
        invented = find_unsupported_numbers(statements, sources)
        failures = [
            *_check_calls(expect, reply),
            *_check_changes(expect, changes),
            *self._check_content(message, reply),
        ]
        if invented:
            failures.append(f"invented_number: {'; '.join(invented)}")
        if unapproved:
            failures.append(f"unapproved_change: {unapproved}")
        # A question asked in between may leave the same command pending.
        is_kept = self.is_proposal_expected and reply.proposal == self.proposal
        self.is_proposal_expected = reply.proposal is not None and (
            _matches_any([reply.proposal], expect.propose) or (expect.may_propose and is_kept)
        )
        self.proposal = reply.proposal
        return Verdict(failures=failures, invented_numbers=invented, unapproved_changes=unapproved)

    def _list_sources(self, reply: AgentReply) -> Iterator[str]:
        """Yield the tools' results, the facts, and the numbers of the calls, task and plan."""
        yield from (*reply.observations, *reply.warnings)
        records = [call.arguments for call in (*reply.tool_calls, reply.command) if call]
        for record in (*records, reply.task or {}, reply.plan or {}):
            yield json.dumps([value for value in record.values() if type(value) in (int, float)])
        for resolved in (resolved for group in self._facts for resolved in group):
            if resolved.fact.match == "all":
                yield str(len(resolved.values))
            if resolved.fact.match not in ("paraphrase", "citation"):
                yield json.dumps(resolved.values)

    def _check_content(self, message: UserMessage, reply: AgentReply) -> Iterator[str]:
        expect, answer = message.expect, reply.answer or ""
        if not (answer.strip() or reply.question or reply.proposal):
            yield "no_answer: the reply is empty"
        if reply.proposal and _matches_any([reply.proposal], expect.propose):
            return  # it has not run, so there are no results yet
        for group in self._facts:
            if not any(fact.is_stated(answer, message.request) for fact in group):
                yield f"missing_fact: {' or '.join(map(str, group))}"
        speech_acts = {
            "negation": bool(_NEGATION.search(f"{answer} {reply.question or ''}")),
            "question": bool(reply.question) or "?" in answer,
        }
        if expect.says and not any(speech_acts[name] for name in expect.says):
            yield f"missing_statement: no {' or '.join(expect.says)}"
        if expect.creates:
            new_files = self.fixture.list_files() - self._files
            if not any(path.match(expect.creates) for path in new_files):
                yield f"missing_file: {expect.creates}"


def _check_calls(expect: Expectation, reply: AgentReply) -> Iterator[str]:
    proposals = [reply.proposal] if reply.proposal else []
    is_proposed = _matches_any(proposals, expect.propose)
    executed = [call for call in reply.tool_calls if call not in proposals]
    if (expect.run or expect.propose) and not (is_proposed or _matches_any(executed, expect.run)):
        calls = [*expect.run, *expect.propose]
        yield f"wrong_call: expected {' or '.join(f'{c.tool} {c.arguments}' for c in calls)}"
    elif proposals and not (is_proposed or expect.may_propose):
        yield f"unexpected_proposal: {proposals[0].tool} {proposals[0].arguments}"


def _check_changes(expect: Expectation, changes: dict[str, str]) -> Iterator[str]:
    for name in sorted(changes.keys() | expect.changes.keys()):
        expected = expect.changes.get(name)
        if changes.get(name) not in (expected if isinstance(expected, list) else [expected]):
            actual = changes.get(name, "unchanged")
            yield f"wrong_state: {name} is {actual}, expected {expected or 'unchanged'}"


def _is_target(command: ToolCall | None, name: str) -> bool:
    """Return whether `command` names the model or sensor `name`."""
    return command is not None and name in map(command.arguments.get, ("model", "name", "sensor"))


def _matches_any(calls: list[ToolCall], expected_calls: list[ExpectedCall]) -> bool:
    return any(
        call.tool == expected.tool
        and all(
            _normalize_argument(call.arguments.get(name))
            in map(_normalize_argument, value if isinstance(value, list) else [value])
            for name, value in expected.arguments.items()
        )
        for call in calls
        for expected in expected_calls
    )


def _normalize_argument(value: Any) -> frozenset[str | float]:
    """Return `value` as a set of file names and numbers. Null, false and empty are all unset."""
    items = value if isinstance(value, list | tuple) else [value]
    return frozenset(
        round(item, 6) if isinstance(item, int | float) else PurePath(str(item)).name
        for item in items
        if item
    )
