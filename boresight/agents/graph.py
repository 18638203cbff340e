"""The conversation as a state machine: the agent's tool loop, the first paper's Algorithm 1 for
new modelling work, the operator's orchestrator, and approval before anything changes.
"""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command

from boresight.agents.state import ConversationState, Turn

_FINISH = ("wait_for_manager", END)
# A node updates the state and returns the next node's key. Its module is imported on first use, so
# that task analysis does not wait for the model code. The keys are stored in checkpoints.
_NODES: Mapping[str, tuple[str, tuple[str, ...]]] = {
    "understand": (
        "dialogue:read_message",
        ("choose_action", "analyse_task", "ask_operator", "carry_on", "run_command", *_FINISH),
    ),
    "choose_action": (
        "chat:choose_action",
        ("choose_action", "analyse_task", "ask_operator", "seek_approval", *_FINISH),
    ),
    "ask_operator": ("operator:ask_operator", ("choose_action", "seek_approval", *_FINISH)),
    "analyse_task": ("task:analyse_task", ("carry_on",)),
    "carry_on": ("task:route_task", ("make_plan", "seek_approval", *_FINISH)),
    "wait_for_manager": ("dialogue:wait_for_manager", ("understand",)),
    "make_plan": ("planning:make_plan", ("assess_plan", "conclude")),
    "assess_plan": (
        "planning:assess_plan",
        ("make_plan", "seek_approval", "conclude", END),
    ),
    "seek_approval": (
        "dialogue:request_approval",
        ("wait_for_manager", "run_command"),
    ),
    "run_command": ("execution:run_command", ("make_plan", "conclude", END)),
    "conclude": ("execution:conclude_job", (END,)),
}


class GraphState(TypedDict):
    state: dict[str, Any]


def build_graph() -> StateGraph[GraphState, Turn, GraphState, GraphState]:
    graph = StateGraph(GraphState, context_schema=Turn)
    for name, (address, destinations) in _NODES.items():
        graph.add_node(name, _make_node(address), destinations=destinations)
    return graph.add_edge(START, "understand")


def _make_node(address: str) -> Any:
    def run_node(state: GraphState, runtime: Runtime[Turn]) -> Command[str]:
        handler: Callable[[ConversationState, Turn], str] = resolve_name(
            f"boresight.agents.nodes.{address}"
        )
        current = ConversationState.model_validate(state["state"])
        next_node = handler(current, runtime.context)
        return Command(update={"state": current.model_dump(mode="json")}, goto=next_node)

    return run_node
