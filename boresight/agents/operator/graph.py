"""The orchestrator's graph and nodes. Each node updates the `OperatorState` and names the next.

It has no checkpointer, so another graph's node can run it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from boresight.agents.operator import orders
from boresight.agents.operator.classification import (
    MAX_TOPIC_CHARS,
    ORDER_TOPICS,
    classify_handover,
    classify_sensor,
    classify_topics,
    group_sub_questions,
)
from boresight.agents.operator.reasoner import Reasoner, expand_acronyms, load_override
from boresight.agents.operator.reply import (
    DISPATCH_TOPICS,
    REPORT_AGENTS,
    AgentManager,
    OperatorReply,
    compose_reply,
    to_trace_step,
)
from boresight.agents.operator.selection import find_site_mentions, find_site_question, select_step
from boresight.agents.operator.times import Period, parse_period
from boresight.agents.tracing import invoke_untraced
from boresight.control.log.records import format_local_time, get_utc_now
from boresight.errors import BoresightError
from boresight.llm import Llm
from boresight.models.store import ModelStore
from boresight.tools.site.findings import AgentReport
from boresight.tools.site.overview import report_status, summarize_shift
from boresight.tools.site.step_context import StepContext, list_sites, open_log

_FOLLOW_UP_AGENTS = ("none", "blockage", "sensors", "scene", "history")


@dataclass
class OperatorState:
    text: str
    context: StepContext
    reasoner: Reasoner | None  # without one, a report holds the log's findings alone
    topics: list[str] = field(default_factory=list)
    is_pinned: bool = False  # use the step of `context`, ignoring any times in `text`
    run_perception: bool = True
    period: Period | None = None
    manager: AgentManager = field(default_factory=AgentManager)
    requested_count: int = 0
    remark: str | None = None  # on how the step differs from the one asked for
    failure: BoresightError | None = None  # of the LLM, after the agents had answered
    reply: OperatorReply | None = None

    def __post_init__(self) -> None:
        self.text = expand_acronyms(self.text)


def read_message(state: OperatorState) -> str:
    if not state.topics and state.reasoner:
        state.topics = classify_topics(state.reasoner, state.text)
    agent_topics = [topic for topic in state.topics if topic in DISPATCH_TOPICS]
    if state.topics[0] in ORDER_TOPICS:
        return "apply_order"
    if not agent_topics and state.topics[0] == "other":
        return END
    state.period = parse_period(state.text, get_utc_now())
    state.topics = agent_topics or state.topics
    return "call_agents" if agent_topics else "write_overview"


def apply_order(state: OperatorState) -> str:
    handler = orders.exclude_sensors if state.topics[0] == "ignore" else orders.restore_sensors
    state.reply = handler(state.context, state.text)
    return END


def write_overview(state: OperatorState) -> str:
    if state.topics[0] == "status":
        finding = report_status(state.context)
    else:
        finding = summarize_shift(model=state.context.log.name, **_get_time_range(state))
    state.reply = OperatorReply.from_findings([finding], with_origin=False)
    return END


def call_agents(state: OperatorState) -> str:
    latest, topics = state.context, state.topics
    if not state.is_pinned and set(topics) != {"history"}:
        # An accuracy drop seen at 06:02 ends later, so an instant does not select the step.
        period = None if "accuracy" in topics and _is_instant(state.period) else state.period
        step, remark = select_step(latest, state.text, period, "handover" in topics)
        if step is None:
            lines = [
                "The log holds no such step.",
                f"Its last is of {format_local_time(latest.step.at)}.",
            ]
            state.reply = OperatorReply.from_findings(
                [AgentReport.from_context(latest, {"Log": lines})], with_origin=False
            )
            return END
        state.context, state.remark = StepContext(latest.log, step), remark
    for topic in topics:
        if topic == "accuracy":
            since = _get_time_range(state).get("since")
            state.manager.call_agent("beam", state.context, trend=True, since=since)
        elif topic == "history":
            sensors = orders.parse_sensors(state.text)
            query = {
                "query": state.text[:MAX_TOPIC_CHARS],
                "sensors": sensors,
                **_get_time_range(state),
            }
            state.manager.call_agent(topic, state.context, **query)
        else:
            for agent in REPORT_AGENTS if topic == "report" else [topic]:
                options = {"look": state.run_perception} if agent == "scene" else {}
                state.manager.call_agent(agent, state.context, **options)
    state.requested_count = len(state.manager.findings)
    return "call_follow_up" if state.requested_count == 1 else "classify_step"


def call_follow_up(state: OperatorState) -> str:
    ((first, finding),) = state.manager.findings.items()
    if (reasoner := state.reasoner) is None or first in ("scene", "history"):
        return "classify_step"
    offered = [
        a for a in _FOLLOW_UP_AGENTS if a != first and (a != "history" or reasoner.ablation.memory)
    ]
    agent = reasoner.choose_option(
        "further", finding.brief, with_thought=False, next=offered
    ).chosen["next"]
    context = StepContext.from_log(state.context.log, run=finding.run, number=finding.step)
    if agent == "history":
        state.manager.call_agent(
            agent, context, query="sensor failed", sensors=context.step.degraded
        )
    elif agent != "none":
        state.manager.call_agent(agent, context, **({"look": False} if agent == "scene" else {}))
    return "classify_step"


def classify_step(state: OperatorState) -> str:
    requested = list(state.manager.findings)[: state.requested_count]
    if reasoner := state.reasoner:
        try:
            for sensor in state.context.sensors if "sensors" in requested else ():
                classify_sensor(reasoner, state.context, sensor)
            if "handover" in requested:
                classify_handover(reasoner, state.context)
        except BoresightError as error:  # the findings from the log are still returned
            state.failure = error
    return "write_reply"


def write_reply(state: OperatorState) -> str:
    choices = state.reasoner.choices if state.reasoner else []
    findings = list(state.manager.findings.values())
    is_report = state.topics == ["report"]
    state.reply = reply = compose_reply(findings, choices, state.requested_count, is_report)
    if state.remark:
        reply.headline = f"{state.remark} {reply.headline}"
    if state.failure:
        reply.details.append(f"The LLM's reasons are missing ({state.failure.code}).")
    return END


def _get_time_range(state: OperatorState) -> dict[str, object]:
    period = state.period
    return {"since": period.since, "until": period.until} if period else {}


def _is_instant(period: Period | None) -> bool:
    return period is not None and (period.until - period.since).total_seconds() <= 60


_NODES: Mapping[str, tuple[Callable[[OperatorState], str], tuple[str, ...]]] = {
    "read_message": (read_message, ("apply_order", "write_overview", "call_agents", END)),
    "apply_order": (apply_order, (END,)),
    "write_overview": (write_overview, (END,)),
    "call_agents": (call_agents, ("call_follow_up", "classify_step", END)),
    "call_follow_up": (call_follow_up, ("classify_step",)),
    "classify_step": (classify_step, ("write_reply",)),
    "write_reply": (write_reply, (END,)),
}


class _OperatorGraphState(TypedDict):
    state: OperatorState


def answer_operator(llm: Llm, text: str, site: str | None = None) -> OperatorReply | None:
    """Return the reply to an operator's message, or None if it is not about a running site.

    site: the site to use if `text` names none.
    """
    logged_names = list_sites()
    unlogged_names = sorted({*ModelStore().list_names()} - {*logged_names})
    mentions = find_site_mentions(text, logged_names, unlogged_names)
    named_site = next((name for name in mentions.names if name in logged_names), None)
    with open_log(named_site or site or next(iter(logged_names), None)) as log:
        reasoner = Reasoner(llm, load_override(log))
        text, context = expand_acronyms(mentions.text or text), StepContext.from_log(log)
        topics = classify_topics(reasoner, text)
        if topics[0] == "other":
            return None
        is_order = topics[0] in ORDER_TOPICS
        if question := find_site_question(mentions, logged_names, unlogged_names, site, is_order):
            return question
        replies = [
            run_orchestrator(OperatorState(part, context, reasoner, part_topics))
            or OperatorReply.from_skipped(part)
            for part, part_topics in group_sub_questions(text, topics)
        ]
    reply = OperatorReply.merge_replies(replies)
    reply.named_site = named_site
    if len(logged_names) > 1:
        reply.headline = f"Site {log.name}: {reply.headline}"
    return reply


def report_step(
    llm: Llm | None, context: StepContext, run_perception: bool = True
) -> OperatorReply:
    """Return the eight-section report. run_perception: run the detector and describer if needed."""
    reasoner = Reasoner(llm, load_override(context.log)) if llm else None
    reply = run_orchestrator(
        OperatorState(
            "", context, reasoner, ["report"], is_pinned=True, run_perception=run_perception
        )
    )
    assert reply is not None
    return reply


def run_orchestrator(state: OperatorState) -> OperatorReply | None:
    invoke_untraced(_build_graph(), {"state": state})
    if reply := state.reply:
        reply.requests = state.manager.requests
        reply.choices = state.reasoner.choices if state.reasoner else []
        reply.steps = [to_trace_step(choice) for choice in reply.choices]
    return reply


@cache
def _build_graph() -> Any:
    graph = StateGraph(_OperatorGraphState)
    for name, (handler, destinations) in _NODES.items():
        graph.add_node(name, _make_node(handler), destinations=destinations)
    return graph.add_edge(START, "read_message").compile(checkpointer=False)


def _make_node(handler: Callable[[OperatorState], str]) -> Any:
    def run_node(state: _OperatorGraphState) -> Command[str]:
        return Command(goto=handler(state["state"]))

    return run_node
