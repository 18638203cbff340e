"""Baselines for the agents: a fixed rule instead of the LLM, and a stock LangChain ReAct agent."""

import json
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, Literal, Self

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from pydantic import BaseModel, Field, create_model

from boresight.agents.planning.plan import Method
from boresight.agents.structured_output import Thought, to_literal
from boresight.agents.tracing import invoke_untraced
from boresight.errors import BoresightError
from boresight.llm import Llm, Message, Usage
from boresight.llm.base import DEFAULT_MAX_TOKENS, Reply
from boresight.models.config import Mode
from boresight.prompts import render_prompt
from boresight.tools.base import Arguments, Tool
from boresight.tools.data import inspect_data, measure_image_blur
from boresight.tools.endpoint import build_flat_schema
from boresight.tools.hardware import get_hardware
from boresight.tools.retrieval.tools import search_documents
from boresight.tools.workflows.base import list_compatible_models


class FirstOptionLlm:
    """Selects the first option of every field. The agents list the default option first."""

    name = "fixed rule"
    usage = Usage()

    def generate(
        self, messages: Sequence[Message], schema: type[Reply], max_tokens: int = DEFAULT_MAX_TOKENS
    ) -> Reply:
        return schema.model_validate(build_first_instance(build_flat_schema(schema)))


def build_first_instance(schema: dict[str, Any]) -> Any:
    """Return the instance of a JSON `schema` without references that takes every first option."""
    if "anyOf" in schema:
        return build_first_instance(schema["anyOf"][0])
    if "properties" in schema:
        return {name: build_first_instance(field) for name, field in schema["properties"].items()}
    if "enum" in schema or "const" in schema:
        return schema["enum"][0] if "enum" in schema else schema["const"]
    return {"string": "Default", "array": []}.get(str(schema["type"]))


class _Data(BaseModel):
    data: str = Field(max_length=300)


class _Query(BaseModel):
    query: str = Field(max_length=100)


class StockPlan(_Data):
    label: str | None = Field(max_length=60)
    accuracy: float | None = Field(ge=0, le=1)
    top_k: int | None = Field(ge=1, le=64)
    method: Method
    mode: Mode
    reuse: bool
    family: Literal["hybrid", "geometric"]
    layers: Literal[1, 2, 3, 4, 6, 8]
    heads: Literal[1, 2, 4, 8]


class _ConstrainedChat(BaseChatModel):
    """Tool calls as schema-constrained actions: small models give no usable native ones.

    A tool is offered only once. Otherwise a small model repeats itself and submits nothing.
    """

    llm: Any
    calls: dict[str, Any] = Field(default_factory=dict)

    @property
    def _llm_type(self) -> str:
        return "schema-constrained"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Self:
        calls = {
            t.name: create_model(t.name, name=to_literal([t.name]), arguments=t.args_schema)
            for t in tools
        }
        return self.model_copy(update={"calls": calls})

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        roles: dict[str, Any] = {"system": "system", "ai": "assistant"}
        chat = [Message(roles.get(item.type, "user"), str(item.content)) for item in messages]
        used = {item.name for item in messages if item.type == "tool"}
        unused = [call for name, call in self.calls.items() if name not in used]
        action = create_model("action", thought=Thought, tool=reduce(or_, unused))
        reply = self.llm.generate(chat, action, 512).model_dump()
        tool = reply["tool"]
        call = {"name": tool["name"], "args": tool["arguments"], "id": str(len(chat))}
        message = AIMessage(json.dumps(reply), tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=message)])


def _to_langchain_tool(tool: Tool[Any, Any], name: str, schema: type[BaseModel]) -> StructuredTool:
    def call_tool(**arguments: Any) -> str:
        try:
            return str(tool(**arguments))
        except BoresightError as error:
            return str(error)

    return StructuredTool.from_function(
        call_tool, name=name, description=tool.description, args_schema=schema
    )


def run_stock_agent(llm: Llm, request: str) -> StockPlan:
    submitted = []

    def submit_plan(**plan: Any) -> str:
        """Submit the final plan."""
        submitted.append(StockPlan(**plan))
        return "Submitted."

    tools = [
        _to_langchain_tool(inspect_data, "inspect", _Data),
        _to_langchain_tool(measure_image_blur, "image_blur", _Data),
        _to_langchain_tool(list_compatible_models, "stored_models", _Data),
        _to_langchain_tool(get_hardware, "hardware", Arguments),
        _to_langchain_tool(search_documents, "search_documents", _Query),
        StructuredTool.from_function(submit_plan, args_schema=StockPlan, return_direct=True),
    ]
    prompt = render_prompt("baseline/stock", tools=tools)
    agent = create_agent(_ConstrainedChat(llm=llm), tools, system_prompt=prompt)
    invoke_untraced(agent, {"messages": [HumanMessage(request)]})
    return submitted[0]
