"""Runs one case on one agent, and computes its metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from boresight.agents.batch import BatchRequest
from boresight.agents.conversation import create_thread_id, run_turn
from boresight.agents.memory.similarity import score_similarity
from boresight.agents.planning.assessment import review_plan
from boresight.agents.planning.observations import METHOD_FAMILY, Observations
from boresight.agents.planning.plan import Plan
from boresight.agents.planning.planner import MAX_SEARCHES, Planner
from boresight.agents.state import AgentModels, Turn
from boresight.agents.task import analyse
from boresight.errors import BoresightError
from boresight.eval.agents.baselines import FirstOptionLlm, run_stock_agent
from boresight.eval.agents.cases import (
    STORED_MODEL,
    AssessCase,
    CandidatePlan,
    EvaluationFixture,
    PlanCase,
    SiteCase,
    TaskCase,
)
from boresight.eval.experiment import Row
from boresight.llm import Llm
from boresight.llm.base import is_setup_error
from boresight.tools.retrieval.tools import search_documents

SIMILARITY_THRESHOLD = 0.75


@dataclass
class AgentTrial:
    """`score_<part>` updates `metrics` incrementally, so a failed reply's cost is recorded."""

    llm: Llm
    fixture: EvaluationFixture
    metrics: Row = field(default_factory=dict)

    def score_case(self, part: str, case: BatchRequest) -> Row:
        """Return the metrics of `case`. An agent's error counts as a wrong answer."""
        self.metrics |= {"part": part, "llm": self.llm.name, "id": case.id, "valid": True}
        try:
            getattr(self, f"score_{part}")(case)
        except BoresightError as error:
            if is_setup_error(error) or error.field == "sets":
                raise  # not the agent's failure; a rerun resumes here
            is_valid = error.code != "llm_bad_reply"
            self.metrics |= {"valid": is_valid, "right": False, "detail": str(error)}
        return self.metrics

    def score_task(self, case: TaskCase) -> None:
        absent = [name for name, value in case.expect.items() if value is None]
        self.metrics |= {"fields": len(case.expect), "absent": len(absent)}
        with self._measure_cost():
            task = analyse(self.llm, case.request)[0]
        wrong = {
            n: getattr(task, n) for n, value in case.expect.items() if getattr(task, n) != value
        }
        self.metrics |= {
            "right": not wrong,
            "fields_right": len(case.expect) - len(wrong),
            "invented": len(wrong.keys() & absent),
            "detail": wrong,
        }

    def score_plan(self, case: PlanCase) -> None:
        """Score the production graph, from the request's text to an approved plan."""
        turn = Turn(create_thread_id(), AgentModels(self.llm, self.llm, self.llm), until="plan")
        request = self.fixture.format_request(case)
        if isinstance(self.llm, FirstOptionLlm):  # it cannot read, so it is given the right task
            request = self.fixture.build_context(case).task.model_dump_json()
        with self.fixture.enter_workspace(case), self._measure_cost():
            reply = run_turn(request, turn, is_new=True)
        self.metrics["returned"] = sum(step.action == "return" for step in reply.steps)
        self._compare_plan(reply.plan if reply.command else None, case)

    def score_stock(self, case: PlanCase) -> None:
        request = self.fixture.format_request(case)
        with self.fixture.enter_workspace(case), self._measure_cost():
            submitted = run_stock_agent(self.llm, request)
        self._compare_plan(self._build_plan(CandidatePlan(**dict(submitted)), case), case)

    def score_rounds(self, case: PlanCase) -> None:
        """Compare the plan after each forced search with the reference plan, as in the paper.

        The similarity threshold applies only here, since production has no reference plan.
        """
        context, cosines = self.fixture.build_context(case), []
        with self.fixture.enter_workspace(case), self._measure_cost():
            observations = Observations.collect(context)
            for search_count in range(1, MAX_SEARCHES + 1):
                planner = Planner(self.llm, observations)
                list(planner.run_loop(search_count))
                text = f"{planner.plan}. {planner.plan and planner.plan.why}"
                cosines.append(float(score_similarity(text, [case.reference])[0]))
        passing = [n for n, value in enumerate(cosines, 1) if value >= SIMILARITY_THRESHOLD]
        stop = min(passing, default=len(cosines))
        self.metrics |= {
            "similarity_2": cosines[1],
            "similarity_3": cosines[2],
            "similarity_stop": cosines[stop - 1],
            "rounds_to_stop": stop,
        }

    def score_assess(self, case: AssessCase) -> None:
        context = self.fixture.build_context(case)
        with self.fixture.enter_workspace(case):
            observations = Observations.collect(context)
            observations.passages = search_documents(query="model", kinds=["document"]).passages
            with self._measure_cost():
                plan = self._build_plan(case.plan, case)
                violations = review_plan(self.llm, plan, observations)[0]
        points = [violation.point for violation in violations]
        self.metrics |= {
            "right": case.fault in points if case.fault else not points,
            "faulty_passed": bool(case.fault and not points),
            "detail": [violation.reason for violation in violations],
        }

    def _build_plan(self, proposal: CandidatePlan, case: SiteCase) -> Plan:
        context = self.fixture.build_context(case)
        inputs = context.get_inputs(proposal.mode)
        if proposal.method != "hybrid":
            inputs = tuple(context.task.sensors or inputs)
        defaults = context.objectives | {"family": METHOD_FAMILY[proposal.method], "inputs": inputs}
        reuse = {"reuse": STORED_MODEL if proposal.reuse else None, "why": ""}
        return Plan(
            **context.read_options | defaults | proposal.model_dump(exclude_none=True) | reuse
        )

    def _compare_plan(self, plan: Plan | None, case: PlanCase) -> None:
        self.metrics |= {"right": False, "detail": str(plan or "no plan")}
        if plan is None:
            return
        expected = self._build_plan(CandidatePlan(**dict(case.expect)), case)
        scored = {"data", "label", "method", "inputs", "reuse"} | case.expect.model_fields_set
        fields = sorted(scored.union(self.fixture.build_context(case).objectives))
        if wrong := [name for name in fields if getattr(plan, name) != getattr(expected, name)]:
            self.metrics["detail"] += f"; wrong: {', '.join(wrong)}"
        else:
            self.metrics["right"] = self.fixture.is_executable(plan, case)

    @contextmanager
    def _measure_cost(self) -> Iterator[None]:
        initial_usage, started_s = self.llm.usage, time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - started_s
            self.metrics |= {"seconds": seconds, **asdict(self.llm.usage - initial_usage)}
