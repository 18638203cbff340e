"""The graph's nodes that run an approved command and close the job."""

import json
import time

from langgraph.graph import END

from boresight.agents.planning.assessment import build_command
from boresight.agents.planning.plan import Attempt
from boresight.agents.state import MAX_ROUNDS, ConversationState, Turn
from boresight.atomic_io import write_text
from boresight.tools.workflows import load_workflow
from boresight.tools.workflows.base import WorkflowResult


def run_command(state: ConversationState, turn: Turn) -> str:
    assert state.command is not None
    state.question, state.must_confirm = None, False
    if state.plan is None:
        from boresight.agents.nodes.chat import run_approved_tool  # slow to import

        turn.on_run(state)
        return run_approved_tool(state, turn)
    if state.attempts:
        state.command.arguments["plan_count"] = len(state.attempts) + 1
    turn.on_run(state)
    start_s = time.perf_counter()
    job = load_workflow(state.plan.goal)(**state.command.arguments)
    state.tool_calls.append(state.command)
    state.tool_seconds += time.perf_counter() - start_s
    if job.result and not job.model and state.attempts:  # an earlier plan's model was stored
        state.reasons.append(job.result.headline)
        return "conclude"
    if job.result:
        return _store_result(state, turn, job.result)
    assert job.validation_score is not None and state.plan.accuracy is not None
    state.attempts.append(
        Attempt(plan=state.plan, model=job.model, validation_score=job.validation_score)
    )
    state.reasons.append(
        f"{job.model} reached {job.validation_score:.1%} top-{state.plan.top_k} "
        f"on validation flights, under the target of {100 * state.plan.accuracy:g}%."
    )
    state.status, state.faults = "understood", []
    return "make_plan" if state.rounds < MAX_ROUNDS else "conclude"


def conclude_job(state: ConversationState, turn: Turn) -> str:
    """Score the best attempt against the unchanged target; with no attempt, run nothing."""
    if not state.attempts:
        state.status = "unresolved"
        state.reasons.append(f"No plan passed in {MAX_ROUNDS} rounds, so nothing was run.")
        return END
    best = max(state.attempts, key=lambda attempt: attempt.validation_score)
    state.plan, state.command = best.plan, build_command(best.plan)
    overrides = {"model": best.model, "stop_under_target": False, "plan_count": len(state.attempts)}
    result = load_workflow(best.plan.goal)(**state.command.arguments | overrides).result
    assert result is not None
    return _store_result(state, turn, result)


def _store_result(state: ConversationState, turn: Turn, result: WorkflowResult) -> str:
    state.status, state.words = "done", ""
    state.result = state.last_result = result.model_dump(mode="json")
    state.observations.append("\n".join([result.headline, *result.advice]))
    state.artifacts += [result.report, result.predictions]
    # Without `data`, follow-up questions use the model's held-out results.
    state.focus = {"model": result.model} if result.model else {}
    if state.task.goal == "control":
        state.site = result.model
    if result.met is False:
        state.reasons += [result.headline, *result.advice]
    if (limit_ms := state.task.latency_ms) and result.latency and result.latency.p50_ms > limit_ms:
        state.status = "unresolved"
        state.reasons.append(
            f"A step takes {result.latency.p50_ms:g} ms, over the limit of {limit_ms:g} ms."
        )
    directory = result.report.parent
    trace_fields = {
        "messages",
        "task",
        "steps",
        "attempts",
        "plan",
        "command",
        "reasons",
        "warnings",
        "result",
    }
    trace = state.model_dump(mode="json", include=trace_fields) | {
        "thread": turn.thread,
        "llms": turn.llms.names,
    }
    write_text(directory / "trace.json", json.dumps(trace, indent=1))
    sentences = [f"{state.task.summary} Plan: {state.plan}.", result.headline, *result.advice]
    write_text(directory / "summary.md", " ".join(sentences) + "\n")
    return END
