"""The assessment agent: code checks that a plan is feasible and meets the task, and then the LLM
reads the request itself for conditions that the plan drops.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from text_to_num import alpha2digit

from boresight.agents.planning.observations import Observations
from boresight.agents.planning.plan import Command, Plan, PlanningContext, PlanViolation
from boresight.agents.structured_output import AgentStep, Thought, ask_llm, quote_text, to_literal
from boresight.agents.text import contains_phrase
from boresight.data.readers.columns import normalize_header
from boresight.llm import Llm
from boresight.models.registry import find_family
from boresight.tools.workflows import load_workflow

AllowedValues = dict[str, list[str | int]]
Violations = Iterator[tuple[str, AllowedValues]]  # a reason, and the values that would fix it


@dataclass(frozen=True)
class PlanChecker:
    plan: Plan
    observed: Observations
    context: PlanningContext

    def check_data(self) -> Violations:
        if self.plan.data != self.context.data:
            yield f"The data is {self.context.data}, not {self.plan.data}.", {}

    def check_label(self) -> Violations:
        if normalize_header(self.plan.label or "") != normalize_header(
            expected := self.context.read_options["label"] or ""
        ):
            yield f"The label is {expected or 'not given'}, not {self.plan.label}.", {}

    def check_target(self) -> Violations:
        for name, expected in self.context.objectives.items():
            if (planned := getattr(self.plan, name)) != expected:
                yield f"The task's {name} is {expected or 'not set'}, not {planned}.", {}

    def check_method(self) -> Violations:
        if self.plan.method not in (methods := self.observed.selector.list_methods()):
            yield f"This goal and data need {' or '.join(methods)}, not {self.plan.method}.", {}

    def check_mode(self) -> Violations:
        mode, inputs, reason = self.observed.get_selection(self.plan.method)
        if (self.plan.mode, self.plan.inputs) != (mode, inputs):
            reason = reason or f"The task is for {' and '.join(inputs)}."
            yield f"{reason} Use {mode} mode.", {"mode": [mode]}
        if not self._accepts_inputs(self.plan.family):
            yield f"A {self.plan.family} model cannot use the camera.", {"model": ["hybrid"]}

    def check_reuse(self) -> Violations:
        inputs = self.observed.get_selection(self.plan.method).inputs
        reusable = [
            model.name for model, _ in self.observed.list_reusable(self.plan.method, inputs)
        ]
        if self.plan.reuse and self.plan.reuse not in reusable:
            yield f"The stored model {self.plan.reuse} does not fit this task.", {}

    def check_design(self) -> Violations:
        tried = [attempt.plan for attempt in self.observed.data_attempts]
        if not self.plan.reuse and any(
            self.plan.has_size(t.family, t.layers, t.heads) for t in tried
        ):
            untried: list[str | int] = [n for n in (4, 1, 2) if n not in [t.layers for t in tried]]
            allowed: AllowedValues = {"model": ["hybrid", "stop"], "layers": untried}
            yield "That design was tried and missed the target.", allowed

    def check_latency(self) -> Violations:
        limit_ms, step_ms = self.context.task.latency_ms, self.plan.latency_ms
        if limit_ms and step_ms and step_ms > limit_ms:
            fastest = "geometric" if self._accepts_inputs("geometric") else "hybrid"
            allowed: AllowedValues = {"model": [fastest], "layers": [1]}
            reason = f"A step would take {step_ms:.3g} ms here, over the limit of {limit_ms:g} ms."
            hint = " GPS alone is far quicker." if "camera" in self.plan.inputs else ""
            yield reason + hint, allowed if self.plan.method == "hybrid" else {}

    def _accepts_inputs(self, family: str) -> bool:
        return (
            set(self.observed.get_selection(self.plan.method).inputs) <= find_family(family).accepts
        )


CHECKS: Mapping[str, Callable[[PlanChecker], Violations]] = {
    "data": PlanChecker.check_data,
    "label": PlanChecker.check_label,
    "target": PlanChecker.check_target,
    "method": PlanChecker.check_method,
    "mode": PlanChecker.check_mode,
    "reuse": PlanChecker.check_reuse,
    "design": PlanChecker.check_design,
    "latency": PlanChecker.check_latency,
}


def find_violations(plan: Plan, observed: Observations) -> list[PlanViolation]:
    checker = PlanChecker(plan, observed, observed.context)
    violations = [
        PlanViolation(point=point, reason=reason, allowed=allowed)
        for point, check in CHECKS.items()
        for reason, allowed in check(checker)
    ]
    # If the method is wrong, the other violations would only mislead the planner.
    return [v for v in violations if v.point == "method"] or violations


LLM_OBJECTION = "wishes"  # the point of a violation that the LLM found


def review_plan(
    llm: Llm, plan: Plan, observed: Observations
) -> tuple[list[PlanViolation], AgentStep]:
    """Return the plan's violations, empty if it may run. The LLM cannot overrule a failed check."""
    violations, thought = find_violations(plan, observed), ""
    if not violations and observed.context.words:
        violations, thought = _find_dropped_condition(llm, plan, observed)
    findings = [f"Failed {v.point}: {v.reason}" for v in violations]
    step = AgentStep(
        agent="assessment",
        thought=thought,
        action="return" if violations else "approve",
        observation=" ".join(findings) or f"Passed: {', '.join(CHECKS)}.",
    )
    return violations, step


def _find_dropped_condition(
    llm: Llm, plan: Plan, observed: Observations
) -> tuple[list[PlanViolation], str]:
    """Return a violation if the plan drops a condition that the LLM quotes from the request, or
    from a site document that the planner read.
    """
    context = observed.context
    request = " ".join(
        [context.words, *(p.text for p in observed.passages if p.kind == "document")]
    )
    request = alpha2digit(request, "en")  # the plan has digits
    action = f"reuse the stored {plan.size}" if plan.reuse else f"train {plan.size}, on the data"
    message = f"Request: {quote_text(request)}\nPlan: {action}. {context.summary}"
    reply = ask_llm(
        llm,
        "assessment/review",
        message,
        condition=Thought | None,
        is_met=to_literal([True, False]),
    )
    condition = reply["condition"] or ""
    quantities = re.findall(r"\d+ \w+", condition)  # a small LLM cannot compare these
    is_planned = quantities and all(contains_phrase(action, words) for words in quantities)
    if reply["is_met"] or is_planned or not contains_phrase(request, condition):
        return [], condition and f"{quote_text(condition)} is met."
    reason = f"The plan does not cover {quote_text(condition)}."
    return [PlanViolation(point=LLM_OBJECTION, reason=reason)], reason


def build_command(plan: Plan) -> Command:
    """Return the command that runs `plan`, validated against its tool's schema."""
    job = load_workflow(plan.goal)
    values = plan.model_dump(exclude_none=True) | {"model": plan.reuse, "stop_under_target": True}
    arguments = job.arguments(**{n: values[n] for n in values.keys() & job.arguments.model_fields})
    return Command(tool=job.name, arguments=arguments.model_dump(mode="json", exclude_unset=True))
