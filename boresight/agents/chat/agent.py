"""The conversation agent's LLM step: from the message and the results so far to the next action.

The prompt's fixed part is in the prefix cache, and each step only appends to the previous one.
"""

import json
from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Annotated, Any

from pydantic import Field, create_model

from boresight.agents.chat.catalog import CHAT_TOOLS
from boresight.agents.chat.inventory import Inventory
from boresight.agents.chat.shortlist import REPEAT, RetrievedExample, rank_actions
from boresight.agents.planning.plan import Command
from boresight.agents.state import ConversationState
from boresight.agents.structured_output import load_examples, quote_text, to_literal
from boresight.llm import Llm, Message

ANSWER, NEW_JOB, JOB_DETAILS, SITE = "answer", "new_job", "job_details", "site"
GREET, UNSUPPORTED = "greet", "unsupported"
MAX_ANSWER_CHARS = 180  # the result follows the answer, which need not repeat it
_MAX_RESULT_CHARS = 600
_MAX_RECALLED_CHARS = 140
_MAX_TOKENS = 400
_MORE_TOOLS = "other"  # none of the shortlist fits, so all are offered
_SHORTLIST_LENGTH = 4
_SHORTLIST_MARGIN = 0.5  # under the best action's score
_Answer = Annotated[str, Field(min_length=1, max_length=MAX_ANSWER_CHARS)]


class ConversationAgent:
    def __init__(self, llm: Llm, state: ConversationState) -> None:
        self.llm, self.state = llm, state
        self.inventory = Inventory.collect(state.message, state.focus)
        self._available = self._list_available_actions()
        self._shortlist = self._build_shortlist()

    def _build_shortlist(self) -> list[RetrievedExample]:
        """Return an example for each of the likeliest actions, the best first."""
        state, previous = self.state, self.state.previous
        repeated = previous.last_action if previous else None
        is_correction = state.is_correction and state.command is not None
        if state.command and is_correction:
            repeated = state.command.tool
        ranked: dict[str, tuple[RetrievedExample, float]] = {}
        for example, score in rank_actions(self.inventory.generalize_names(state.english_message)):
            if example.tool == REPEAT and repeated not in (None, GREET, UNSUPPORTED):
                example = RetrievedExample(example.message, str(repeated))
            # A correction keeps the pending tool, or names another change.
            is_change = example.tool in CHAT_TOOLS and CHAT_TOOLS[example.tool].approval != "none"
            if example.tool in self._available and (is_change or not is_correction):
                ranked.setdefault(example.tool, (example, score))
        min_score = max(score for _, score in ranked.values()) - _SHORTLIST_MARGIN
        shortlist = [example for example, score in ranked.values() if score >= min_score]
        return shortlist[:_SHORTLIST_LENGTH]

    def choose_action(self, may_call: bool) -> dict[str, Any]:
        """Return the LLM's `tool` and its arguments. Only a tool's result can be put into words."""
        names = [example.tool for example in self._shortlist]
        if self.state.observations:
            tools = sorted(self._available & CHAT_TOOLS.keys()) if may_call else []
            return self._generate_call([ANSWER, *tools])
        call = self._generate_call([*names, _MORE_TOOLS])
        return self._generate_call(sorted(self._available)) if call["tool"] == _MORE_TOOLS else call

    def _generate_call(self, names: list[str]) -> dict[str, Any]:
        calls = [
            create_model(name, tool=to_literal([name]), **self._get_field_types(name))
            for name in names
        ]
        schema = create_model("action", call=reduce(or_, calls))
        return dict(self.llm.generate(self._build_chat(), schema, _MAX_TOKENS).model_dump()["call"])

    def _list_available_actions(self) -> set[str]:
        names = {name for name, entry in CHAT_TOOLS.items() if entry.is_available(self.inventory)}
        optional = {
            SITE: self.inventory.sites,
            JOB_DETAILS: self.state.plan or self.state.last_result,
        }
        return names | {NEW_JOB, GREET, UNSUPPORTED} | {name for name in optional if optional[name]}

    def _get_field_types(self, name: str) -> dict[str, Any]:
        if name in CHAT_TOOLS:
            return CHAT_TOOLS[name].build_field_types(self.inventory, self.state.focus)
        # The forced `language` steers the text better than an instruction does.
        return (
            {"language": to_literal([self.state.language]), "text": _Answer}
            if name == ANSWER
            else {}
        )

    def _build_chat(self) -> list[Message]:
        chat = [*load_examples("conversation/agent")]
        chat.append(Message("user", self._describe_turn(), is_transient=True))
        for action, observation in zip(self.state.actions, self.state.observations, strict=True):
            chat.append(Message("assistant", json.dumps({"call": action}, ensure_ascii=False)))
            result = _shorten(observation, _MAX_RESULT_CHARS)
            chat.append(Message("user", f"Result: {result}"))
        return chat

    def _describe_turn(self) -> str:
        state, lines = self.state, []
        if previous := state.previous:
            calls = [
                self._format_command(command)
                for command in previous.tool_calls[-1:]
                if command.tool in CHAT_TOOLS
            ]
            outcome = calls or [
                previous.last_action or _shorten(previous.answer, _MAX_RECALLED_CHARS)
            ]
            lines.append(
                f"Before: {_shorten(previous.message, _MAX_RECALLED_CHARS)} -> {outcome[0]}"
            )
        if state.command and state.status == "planned":
            pending = NEW_JOB if state.plan else self._format_command(state.command)
            lines.append(f"Awaits approval: {pending}")
        if state.focus:
            lines.append(f"Last used: {', '.join(self._format_names(state.focus).values())}")
        similar = "; ".join(f"{e.message} -> {e.call}" for e in reversed(self._shortlist))
        lines += [
            f"Similar: {similar}; none of these -> {_MORE_TOOLS}",
            f"Message: {quote_text(state.english_message)}",
        ]
        named = {"Models": self.inventory.mentioned_models, "Files": self.inventory.mentioned_files}
        lines += [
            f"{kind}: {' '.join(', '.join(names).split())}"
            for kind, names in named.items()
            if names
        ]
        return "\n".join(lines)

    def _format_command(self, command: Command) -> str:
        fields = CHAT_TOOLS[command.tool].fields if command.tool in CHAT_TOOLS else ()
        arguments = self._format_names({k: v for k, v in command.arguments.items() if k in fields})
        return f"{command.tool}({', '.join(f'{k}={v}' for k, v in arguments.items())})"

    def _format_names(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if not (data := arguments.get("data")):
            return dict(arguments)
        names = map(self.inventory.get_file_name, [data] if isinstance(data, str) else data)
        return {**arguments, "data": " ".join(names)}


def _shorten(text: str, max_chars: int) -> str:
    text = " ".join(text.split())
    return quote_text(text if len(text) <= max_chars else text[:max_chars].rpartition(" ")[0])
