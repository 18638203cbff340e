"""The graph's planning and assessment nodes (at most three rounds), and a plan's warnings."""

from collections.abc import Iterator

from langgraph.graph import END

from boresight.agents.nodes.dialogue import UNCHANGED_PLAN
from boresight.agents.nodes.task import describe_inferred_fields
from boresight.agents.planning.assessment import LLM_OBJECTION, build_command, review_plan
from boresight.agents.planning.observations import Observations
from boresight.agents.planning.plan import Plan
from boresight.agents.planning.planner import Planner, add_costs
from boresight.agents.state import MAX_ROUNDS, ConversationState, Turn
from boresight.agents.structured_output import AgentStep

_TARGET_WITHOUT_K = {
    "beam": "top-1, since no k was given",
    "trajectory": "the beams' top-1, since no k was given",
    "track": "the share of steps within 1 dB of the best beam",
    "blockage": "the F1 score of blockages one step ahead",
    "control": "the F1 score of blockages one step ahead",
}


def collect_warnings(plan: Plan, observed: Observations) -> list[str]:
    task, warnings = observed.context.task, [observed.get_selection(plan.method).reason]
    if plan.method != "enwar":
        warnings += _check_drone_count(plan, observed)
    if task.accuracy and (task.top_k is None or plan.top_k is None):
        warnings.append(f"The target is taken as {_TARGET_WITHOUT_K[plan.goal]}.")
    if plan.goal == "control" and observed.selector.summary.stations < 2:
        warnings.append("The data has one station, so there is none to hand over to.")
    if plan.method == "tracker" and task.latency_ms:
        warnings.append("The tracker's steps are not timed against the latency limit.")
    return [warning for warning in warnings if warning]


def _check_drone_count(plan: Plan, observed: Observations) -> Iterator[str]:
    requested, actual = observed.context.task.uav_count, observed.selector.summary.drones
    if requested and actual is not None and actual != requested:
        yield f"The request's drone count is {requested}, but the data has ids of {actual}."
    if requested and actual is None and requested > 1:
        yield (
            f"The request says {requested} drones, but the data has no drone id, so each flight "
            "counts as one drone's."
        )
    if plan.mode == "image" and max(requested or 1, actual or 1) > 1:
        yield "Frames alone do not tell which drone is which; add GPS if they fly together."


def make_plan(state: ConversationState, turn: Turn) -> str:
    observed = _get_observations(state, turn)
    planner = Planner(turn.llms.planning, observed)
    for step in planner.run_loop():
        state.record_step(turn, step)
    if (plan := planner.plan) is None:
        return "conclude"
    state.plan, state.command, state.rounds = add_costs(plan, observed), None, state.rounds + 1
    return "assess_plan"


def assess_plan(state: ConversationState, turn: Turn) -> str:
    assert state.plan is not None
    observed = _get_observations(state, turn)
    violations, step = review_plan(turn.llms.assessment, state.plan, observed)
    state.record_step(turn, step)
    state.warnings = collect_warnings(state.plan, observed)
    if state.inferred:
        state.warnings.append(describe_inferred_fields(state.task, state.inferred))
    # An LLM objection without a failed check goes to the planner once, then to the manager.
    is_final = any(v.point == LLM_OBJECTION for v in state.faults) or state.rounds >= MAX_ROUNDS
    objections = [v.reason for v in violations if v.point == LLM_OBJECTION and is_final]
    if violations and not objections:
        state.faults += violations
        state.reasons += [v.reason for v in violations if v.reason not in state.reasons]
        return "make_plan" if state.rounds < MAX_ROUNDS else "conclude"

    state.status, state.command = "planned", build_command(state.plan)
    if setup_reason := observed.get_selection(state.plan.method).reason:
        state.reasons = [
            setup_reason,
            *(reason for reason in state.reasons if setup_reason not in reason),
        ]
    state.reasons = [reason for reason in state.reasons if reason not in objections]
    state.warnings += objections
    if state.command == state.corrected_command:
        state.question = f"{UNCHANGED_PLAN} Approve it, or say what to change."
    if "label" in state.inferred and "beam" not in str(state.task.label).casefold():
        # The only column of small integers may be a battery level.
        state.question = f'Approve only if "{state.task.label}" holds the best beam.'
    if state.plan.mode == "image" and observed.blur and observed.blur.blurred:
        advice = (
            'Say "use GPS instead"'
            if observed.has_mode("numeric")
            else "Clean the lens and fly again"
        )
        state.question = (
            f"You asked for the camera, but {observed.blur} {advice}, or approve anyway."
        )
    state.must_confirm = state.question is not None
    return END if turn.until == "plan" else "seek_approval"


def _get_observations(state: ConversationState, turn: Turn) -> Observations:
    """Return the observations, gathered once per turn since files and models may change."""
    if turn.observations is None:
        turn.observations = Observations.collect(state.planning_context)
        for tool, finding in turn.observations.findings.items():
            step = AgentStep(agent="planning", thought="", action=tool, observation=finding)
            state.record_step(turn, step)
    turn.observations.context = state.planning_context
    return turn.observations
