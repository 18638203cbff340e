"""The baseline: LangChain's `create_agent` with its human-in-the-loop middleware.

It gets what a small model needs for a fair chance: schema-constrained calls, only the arguments
that users state, a limit on repeated calls, and tool errors as messages. The middleware takes
decisions and not words, so it is told whether a message approves, as if by a button.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any, Self

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel, Field, create_model

from boresight.agents.structured_output import Thought, to_literal
from boresight.agents.tracing import invoke_untraced
from boresight.errors import BoresightError
from boresight.eval.agents.conversation.cases import AgentReply, ToolCall, UserMessage
from boresight.eval.agents.conversation.catalog import CATALOG
from boresight.llm import Llm, Message
from boresight.tools.endpoint import build_flat_schema

MAX_CALLS_PER_TOOL = 2  # in one turn; enough to score two models
MAX_CALLS_PER_TURN = 4
_MAX_TOKENS = 512
_ANSWER_ACTION = "answer"
_INSTRUCTIONS = """\
You are Boresight's assistant. You help the manager of a millimetre-wave base station with \
beam-prediction models, flight data and the site's control loop.
Reply with one JSON object: {{"thought": "...", "tool": {{"name": "...", "arguments": {{...}}}}}}.
Call a tool to get facts or to act; you then see its result. Give null for an optional argument \
that the user did not state. The user is asked to approve any change, so just call the tool.
When you have what you need, call answer. Answer briefly, in the user's language, with the \
figures from the tools' results; never make up a number. For a general question, search the \
documents and name the source. If no tool can do what is asked, say so.

Tools:
{tools}
- answer(text): Reply to the user."""


class _AnswerArguments(BaseModel):
    text: str = Field(max_length=900)


@cache
def _build_argument_schema(tool_name: str) -> type[BaseModel]:
    """Return the catalog's arguments of a tool. Constrained replies fill every key, so null is
    allowed for the optional ones.
    """
    entry = CATALOG[tool_name]
    fields: dict[str, Any] = {}
    for name in entry.argument_names:
        info = entry.tool.arguments.model_fields[name]
        # Plain strings: one table at a time, and some grammar engines reject the format "path".
        annotation: Any = str if name in ("data", "out", "folder") else info.annotation
        fields[name] = (annotation, ...) if info.is_required() else (annotation | None, None)
    return create_model(f"{tool_name}_arguments", **fields)


@cache
def _build_call_schema(tool_name: str) -> type[BaseModel]:
    is_answer = tool_name == _ANSWER_ACTION
    arguments = _AnswerArguments if is_answer else _build_argument_schema(tool_name)
    return create_model(tool_name, name=to_literal([tool_name]), arguments=arguments)


@cache
def build_system_prompt() -> str:
    """Return the prompt, which is the same for every message so that its KV cache is reused."""
    lines = []
    for name, entry in CATALOG.items():
        schema = build_flat_schema(entry.tool.arguments)
        required, properties = schema.get("required", ()), schema["properties"]
        signature = ", ".join(key + "?" * (key not in required) for key in entry.argument_names)
        notes = [
            f"{key}: {'|'.join(choices) if choices else properties[key]['description']}"
            for key in entry.argument_names
            if key not in ("model", "data")
            and ((choices := properties[key].get("enum")) or "description" in properties[key])
        ]
        text = " ".join([entry.tool.description, *notes])
        lines.append(f"- {name}({signature}): {' '.join(text.split())}")
    lines.append("model is a stored model's name or a site's, and data is a table's file name.")
    return _INSTRUCTIONS.format(tools="\n".join(lines))


class ConstrainedChatModel(BaseChatModel):
    """Tool calls and answers as schema-constrained actions: small models give no usable native
    calls, and repeat a call forever unless it is withdrawn.
    """

    llm: Any
    tool_names: tuple[str, ...] = ()
    call_counts: Any  # a Counter of this turn's calls, shared with the copies that hold tools
    on_reply: Callable[[], None]

    @property
    def _llm_type(self) -> str:
        return "schema-constrained"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Self:
        return self.model_copy(update={"tool_names": tuple(tool.name for tool in tools)})

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        counts = self.call_counts
        names = [name for name in self.tool_names if counts[name] < MAX_CALLS_PER_TOOL]
        names = [*names * (counts.total() < MAX_CALLS_PER_TURN), _ANSWER_ACTION]
        calls = reduce(or_, map(_build_call_schema, names))
        schema = create_model("action", thought=Thought, tool=calls)
        action = self.llm.generate([*map(_to_message, messages)], schema, _MAX_TOKENS)
        self.on_reply()
        reply = action.model_dump(mode="json")
        name, arguments = reply["tool"]["name"], reply["tool"]["arguments"]
        tool_calls = []
        if name != _ANSWER_ACTION:
            counts[name] += 1
            stated = {key: value for key, value in arguments.items() if value is not None}
            tool_calls.append({"name": name, "args": stated, "id": str(len(messages))})
        message = AIMessage(json.dumps(reply, ensure_ascii=False), tool_calls=tool_calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def _to_message(message: BaseMessage) -> Message:
    if isinstance(message, ToolMessage):
        return Message("user", f"Result of {message.name}:\n{message.content}", is_transient=True)
    roles: dict[str, Any] = {"system": "system", "ai": "assistant"}
    return Message(roles.get(message.type, "user"), str(message.content), message.type != "system")


class StockAgent:
    """One conversation with the stock agent."""

    def __init__(self, llm: Llm) -> None:
        self._reply = AgentReply()
        self._call_counts: Counter[str] = Counter()
        self._on_step: Callable[[], None] = lambda: None
        model = ConstrainedChatModel(
            llm=llm, call_counts=self._call_counts, on_reply=lambda: self._on_step()
        )
        approval = HumanInTheLoopMiddleware(
            {name: entry.needs_approval for name, entry in CATALOG.items()},
            interrupt_mode="batched",
        )
        self._graph = create_agent(
            model,
            [self._wrap_tool(name) for name in CATALOG],
            system_prompt=build_system_prompt(),
            middleware=[approval],
            checkpointer=InMemorySaver(),
        )

    def send_message(self, message: UserMessage, on_step: Callable[[], None]) -> AgentReply:
        graph_input: Any = {"messages": [HumanMessage(message.request)]}
        if self._reply.proposal:
            rejection = {"type": "reject", "message": message.request}
            decision = {"type": "approve"} if message.decision == "approve" else rejection
            graph_input = Command(resume={"decisions": [decision]})
        self._reply, self._on_step = (reply := AgentReply()), on_step
        self._call_counts.clear()
        output = invoke_untraced(self._graph, graph_input, {"configurable": {"thread_id": "1"}})
        action = json.loads(output["messages"][-1].content)["tool"]
        if output.get("__interrupt__"):
            arguments = output["messages"][-1].tool_calls[0]["args"]
            reply.status = "planned"
            reply.command = ToolCall(tool=action["name"], arguments=arguments)
        else:
            reply.answer = action["arguments"]["text"]
        return reply

    def _wrap_tool(self, name: str) -> StructuredTool:
        tool = CATALOG[name].tool

        def call_tool(**values: Any) -> str:
            arguments = {key: value for key, value in values.items() if value is not None}
            started_s = time.perf_counter()
            try:
                text = str(tool(**arguments))
            except BoresightError as error:
                text = str(error)
            self._reply.tool_seconds += time.perf_counter() - started_s
            self._reply.tool_calls.append(ToolCall(tool=name, arguments=arguments))
            self._reply.observations.append(text)
            return text

        return StructuredTool.from_function(
            call_tool,
            name=name,
            description=tool.description,
            args_schema=_build_argument_schema(name),
        )
