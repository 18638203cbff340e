"""The orchestrator's reply (two headline lines, then details or the paper's eight sections) and
its agent manager. LLM text is included only where the log supports it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel, Field

from boresight.agents.memory.facts import is_grounded
from boresight.agents.memory.tool import search_memory
from boresight.agents.operator.reasoner import LlmChoice
from boresight.agents.structured_output import AgentStep
from boresight.tools.base import Tool
from boresight.tools.site.agents import (
    run_beam_agent,
    run_blockage_agent,
    run_handover_agent,
    run_health_agent,
)
from boresight.tools.site.findings import AgentReport
from boresight.tools.site.perception import run_perception_agent
from boresight.tools.site.step_context import StepContext

SECTIONS = (
    "Environment status",
    "Sensor selection",
    "Routing",
    "Trajectory",
    "Blockage status",
    "Handover status",
    "Predicted beam and properties",
    "Perception",
)


class AgentRequest(BaseModel):
    tool: str
    arguments: dict[str, object]


class OperatorReply(BaseModel):
    headline: str = Field(description="Two lines.")
    details: list[str] = []
    unclear: bool = Field(False, description="It asks back, and changed nothing.")
    order: AgentRequest | None = Field(None, description="A change that awaits approval.")
    # Both are for the conversation's state.
    named_site: str | None = Field(None, exclude=True)
    pending_message: str | None = Field(None, exclude=True)  # awaits the name of its site
    requests: list[AgentRequest] = Field([], description="The agents that were called, in order.")
    findings: list[AgentReport] = []
    steps: list[AgentStep] = []
    # The LLM's words before they were checked: for scoring, and never for showing.
    choices: list[LlmChoice] = Field([], exclude=True, repr=False)

    def __str__(self) -> str:
        return "\n".join([self.headline, *[""] * bool(self.details), *self.details])

    @classmethod
    def from_findings(
        cls, findings: Sequence[AgentReport], count: int = 1, with_origin: bool = True
    ) -> Self:
        """Build a reply that starts with the first `count` findings, the requested ones."""
        answers = [finding.lines[0] for finding in findings[:count]]
        rest = [line for n, item in enumerate(findings) for line in item.lines[n < count :]]
        first, second, *details = [*answers, *rest, *[findings[0].origin] * with_origin]
        return cls(headline=f"{first}\n{second}", details=details, findings=list(findings))

    @classmethod
    def from_skipped(cls, text: str) -> OperatorReply:
        return cls(headline=f'"{text}" was passed over.\nSend it as a message of its own.')

    @classmethod
    def merge_replies(cls, replies: Sequence[OperatorReply]) -> OperatorReply:
        """Merge the replies to one message, in order. They share a reasoner, and so its trace."""
        first, *others = replies
        extra = [line for reply in others for line in ("", *str(reply).splitlines())]
        recorded = max(replies, key=lambda reply: len(reply.steps))
        return cls(
            headline=first.headline,
            details=[*first.details, *extra[not first.details :]],
            unclear=all(reply.unclear for reply in replies),
            order=first.order,
            requests=[request for reply in replies for request in reply.requests],
            findings=[finding for reply in replies for finding in reply.findings],
            steps=recorded.steps,
            choices=recorded.choices,
        )

    @classmethod
    def build_report(
        cls, findings: Sequence[AgentReport], reasons: Mapping[str, list[str]]
    ) -> Self:
        """Build the eight-section report. reasons: additional sentences, by section."""
        sections = {topic: lines for item in findings for topic, lines in item.sections.items()}
        opening = [sections[topic][0] for topic in (SECTIONS[5], SECTIONS[6])]
        state = [sections[topic][0] for topic in (SECTIONS[4], SECTIONS[1])]
        details = [
            f"{topic}: {' '.join([*sections[topic], *reasons.get(topic, ())])}"
            for topic in SECTIONS
        ]
        return cls(
            headline=f"{' '.join(opening)}\n{' '.join(state)}",
            details=[*details, findings[0].origin],
            findings=list(findings),
        )


# Keyed by the names that the prompts use.
AGENTS: Mapping[str, Tool[Any, AgentReport]] = {
    "sensors": run_health_agent,
    "beam": run_beam_agent,
    "blockage": run_blockage_agent,
    "handover": run_handover_agent,
    "scene": run_perception_agent,
    "history": search_memory,
}
DISPATCH_TOPICS = (*AGENTS, "accuracy", "report")
REPORT_AGENTS = ("sensors", "beam", "blockage", "handover", "scene")


@dataclass
class AgentManager:
    """Sends each agent a JSON request, at most once, and collects the findings."""

    requests: list[AgentRequest] = field(default_factory=list)
    findings: dict[str, AgentReport] = field(default_factory=dict)

    def call_agent(self, agent: str, context: StepContext, **arguments: object) -> None:
        if agent in self.findings:
            return
        step = {"model": context.log.name, "run": context.step.run, "step": context.step.number}
        request = AgentRequest(tool=AGENTS[agent].name, arguments=step | arguments)
        self.requests.append(request)
        self.findings[agent] = AGENTS[agent](**request.model_dump(mode="json")["arguments"])


_PROMPT_SECTIONS = {"sensor": "Sensor selection", "handover": "Handover status"}


def get_reason(choice: LlmChoice) -> str:
    """Return the LLM's thought, or "" if it is truncated, ungrounded or contradicts the log."""
    is_complete = choice.thought.endswith(".")  # else it was cut off
    is_valid = is_complete and choice.matches_log and is_grounded(choice.thought, choice.message)
    return choice.thought if is_valid else ""


def compose_reply(
    findings: Sequence[AgentReport],
    choices: Sequence[LlmChoice],
    requested_count: int,
    is_report: bool,
) -> OperatorReply:
    reasons = defaultdict(list)
    for choice in choices:
        if (
            choice.logged
            and (reason := get_reason(choice))
            and "keep" not in choice.chosen.values()
        ):
            subject = f" on the {choice.subject}" if choice.subject else ""
            reasons[_PROMPT_SECTIONS[choice.prompt]].append(f"The LLM{subject}: {reason}")
    if is_report:
        reply = OperatorReply.build_report(findings, reasons)
    else:
        reply = OperatorReply.from_findings(findings, requested_count)
        reply.details[-1:-1] = [reason for group in reasons.values() for reason in group]
    return reply


def to_trace_step(choice: LlmChoice) -> AgentStep:
    action = ", ".join(filter(None, [choice.subject, *choice.chosen.values()]))
    observation = "The log agrees." if choice.matches_log else "The log says otherwise, and stands."
    return AgentStep(
        agent="orchestrator",
        thought=get_reason(choice),
        action=f"{choice.prompt}: {action}",
        observation=observation if choice.logged else "",
    )
