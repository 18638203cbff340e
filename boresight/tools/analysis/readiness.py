"""The `readiness` tool: the checks that a model must pass before it goes into service."""

from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from boresight.data.formatting import format_count
from boresight.models.blockage.card import BlockageEvaluation
from boresight.models.card import BeamCard
from boresight.models.evaluation.calibration import COVERAGE
from boresight.models.evaluation.scores import (
    CONFIDENCE,
    Evaluation,
    Interval,
    compute_flight_interval,
)
from boresight.models.evaluation.verdict import VerdictName, decide_verdict
from boresight.models.outcomes import compute_score
from boresight.tools.analysis.breakdown import ModelBreakdown, format_group
from boresight.tools.analysis.scoring import DEFAULT_TOP_K, ScoredModel, ScoringArguments
from boresight.tools.analysis.wording import format_baseline_name, format_split
from boresight.tools.base import tool

DEFAULT_ACCURACY = 0.9
_MIN_FLIGHT_COUNT = 5
_MIN_SWEEP_COVERAGE = 0.9
_MAX_FLIGHT_DEFICIT = 0.2
_MAX_LISTED_CHECKS = 3
# Without a measurement of the link at every step, which these need, a model need not beat them.
SWEEP_BASELINES = ("last_sweep", "same_as_now", "boosted_trees")

CheckStatus = Literal["failed", "inconclusive", "warning", "passed"]
_STATUS_ORDER = ("failed", "inconclusive", "warning", "passed")
_STATUS_BY_VERDICT: dict[VerdictName, CheckStatus] = {
    "met": "passed",
    "not_met": "failed",
    "inconclusive": "inconclusive",
}


class ReadinessArguments(ScoringArguments):
    accuracy: float | None = Field(None, gt=0, le=1, description="The target; default 0.9.")
    top_k: int | None = Field(
        None, ge=1, le=256, description="Of the target; default 1 with an accuracy, else 3."
    )


class ReadinessCheck(BaseModel):
    name: str
    status: CheckStatus
    text: str


class Readiness(BaseModel):
    model: str
    ready: bool
    verdict: Literal["ready", "not_ready", "inconclusive"]
    measure: str
    top_k: int
    score: float | None
    interval: Interval | None
    target: float
    checks: list[ReadinessCheck] = Field(description="The target first; a warning blocks nothing.")
    split: str

    @classmethod
    def from_scored(cls, scored: ScoredModel, accuracy: float | None, top_k: int | None) -> Self:
        top_k = top_k or (1 if accuracy else DEFAULT_TOP_K)
        target, measure = accuracy or DEFAULT_ACCURACY, scored.format_measure(top_k)
        score, interval = _measure_score(scored, top_k)
        if (
            isinstance(scored.evaluation, BlockageEvaluation)
            and scored.evaluation.cross_validated_f1
        ):
            measure = f"cross-validated {measure}"
        verdict = decide_verdict(interval, target)
        relation = {"met": "meets", "not_met": "is under", "inconclusive": "is inconclusive for"}[
            verdict
        ]
        span = f" (interval {interval[0]:.1%} to {interval[1]:.1%})" if interval else ""
        goal = f"the {'default ' * (accuracy is None)}target of {100 * target:g}%"
        if score is None:
            text = "There is no blockage to score it on."
        elif interval is None:
            text = f"Its {measure} is {score:.1%}, but one flight cannot decide {goal}."
        else:
            text = f"Its {measure} of {score:.1%}{span} {relation} {goal}."
        others = [*_check_evidence(scored), *_check_operation(scored, top_k)]
        checks = [
            ReadinessCheck(name="target", status=_STATUS_BY_VERDICT[verdict], text=text),
            *sorted(others, key=lambda check: _STATUS_ORDER.index(check.status)),
        ]
        statuses = {check.status for check in checks}
        is_ready = not statuses & {"failed", "inconclusive"}
        return cls(
            model=scored.card.name,
            ready=is_ready,
            verdict="ready"
            if is_ready
            else "not_ready"
            if "failed" in statuses
            else "inconclusive",
            measure=measure,
            top_k=top_k,
            score=score,
            interval=interval,
            target=target,
            checks=checks,
            split=format_split(scored.evaluation),
        )

    @property
    def headline(self) -> str:
        state = {"ready": "ready", "not_ready": "not ready", "inconclusive": "not yet proven ready"}
        return f"{self.model} is {state[self.verdict]} for service."

    def __str__(self) -> str:
        return " ".join([self.headline, *(c.text for c in self.checks[:_MAX_LISTED_CHECKS])])

    def format_details(self) -> str:
        lines = [f"{check.status:13}{check.text}" for check in self.checks]
        return "\n".join([*lines, f"Scored on {self.split}."])


def _measure_score(scored: ScoredModel, top_k: int) -> tuple[float | None, Interval | None]:
    """Return the score and interval that a workflow's verdict would use."""
    evaluation, outcomes = scored.evaluation, scored.outcomes
    if isinstance(evaluation, BlockageEvaluation):
        if f1 := evaluation.cross_validated_f1:
            return f1.score, f1.interval
        return evaluation.scores.f1[1], evaluation.f1_intervals.get(1)
    assert isinstance(scored.card, BeamCard)
    family_count = 1 if scored.is_unseen else max(len(scored.card.candidates), 1)
    hits = outcomes.compute_terms(top_k)["hits"].to_numpy()
    confidence = 1 - (1 - CONFIDENCE) / family_count
    return hits.mean(), compute_flight_interval(
        hits, scored.recording.cluster[outcomes.rows], confidence
    )


def score_baselines(scored: ScoredModel, top_k: int) -> dict[str, float]:
    """Return each baseline's main score."""
    if isinstance(scored.evaluation, BlockageEvaluation):
        scores = {name: item.f1[1] for name, item in scored.evaluation.baselines.items()}
    else:
        names = scored.outcomes.list_baselines()
        scores = {name: compute_score(scored.outcomes.compute_terms(top_k, name)) for name in names}
    return {name: score for name, score in scores.items() if score is not None}


def _create_check(name: str, is_passed: bool, otherwise: CheckStatus, text: str) -> ReadinessCheck:
    return ReadinessCheck(name=name, status="passed" if is_passed else otherwise, text=text)


def _check_evidence(scored: ScoredModel) -> Iterator[ReadinessCheck]:
    evaluation = scored.evaluation
    text = "It was scored on " + (
        "simulated data only." if evaluation.simulated else "measured data."
    )
    yield _create_check("measured_data", not evaluation.simulated, "inconclusive", text)
    if isinstance(evaluation, BlockageEvaluation) and evaluation.derived_labels:
        text = "Its blockage labels are derived from powers, not observed."
        yield _create_check("observed_labels", False, "inconclusive", text)
    flight_count = len(np.unique(scored.recording.cluster[scored.outcomes.rows]))
    text = f"It was scored on {format_count(flight_count, 'flight')}"
    is_enough = flight_count >= _MIN_FLIGHT_COUNT
    text += "." if is_enough else f"; {_MIN_FLIGHT_COUNT} are needed."
    yield _create_check("flight_count", is_enough, "inconclusive", text)


def _check_operation(scored: ScoredModel, top_k: int) -> Iterator[ReadinessCheck]:
    card, evaluation = scored.card, scored.evaluation
    breakdown = ModelBreakdown.from_scored(scored, "flight", top_k)
    score, worst = breakdown.score or 0.0, breakdown.worst
    if worst and worst.score is not None and len(breakdown.groups) > 1:
        text = f"Its worst is {format_group('flight', worst.name)}, with {worst.score:.1%}."
        yield _create_check(
            "worst_flight", score - worst.score <= _MAX_FLIGHT_DEFICIT, "warning", text
        )
    baselines = {
        name: value
        for name, value in score_baselines(scored, top_k).items()
        if name != card.spec.family
        and ("sweeps" in card.spec.inputs or name not in SWEEP_BASELINES)
    }
    if baselines:
        name = max(baselines, key=baselines.__getitem__)
        verb = "beats" if score > baselines[name] else "does not beat"
        text = f"It {verb} the {format_baseline_name(name)} baseline ({baselines[name]:.1%})."
        status: CheckStatus = "failed" if name == "most_frequent" else "warning"
        yield _create_check("baselines", score > baselines[name], status, text)
    if (
        isinstance(evaluation, Evaluation)
        and (coverage := evaluation.scores.sweep_set_coverage) is not None
    ):
        text = f"Its {COVERAGE:.0%} sweep set holds the best beam {coverage:.1%} of the time."
        yield _create_check("calibration", coverage >= _MIN_SWEEP_COVERAGE, "failed", text)
    if evaluation.step_s:
        step_ms = 1000 * evaluation.step_s
        text = f"A prediction takes up to {card.latency.p95_ms:.3g} ms of a {step_ms:.0f} ms step."
        yield _create_check("latency", card.latency.p95_ms < step_ms, "failed", text)
    text = (
        "It was scored on new flights."
        if scored.is_unseen
        else "Confirm it on another day's flights."
    )
    yield _create_check("new_flights", scored.is_unseen, "warning", text)


@tool(name="readiness", changes_state=False)
def check_readiness(arguments: ReadinessArguments) -> Readiness:
    """Decide whether a model is good enough to put into service, with reasons."""
    scored = ScoredModel.from_arguments(arguments, arguments.model)
    return Readiness.from_scored(scored, arguments.accuracy, arguments.top_k)
