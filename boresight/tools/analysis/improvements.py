"""The `improvements` tool: actions ranked by the gain that the model's own outcomes indicate."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from boresight.data.formatting import join_names
from boresight.models.blockage.card import BlockageEvaluation
from boresight.models.card import BeamCard
from boresight.models.outcomes import compute_score
from boresight.models.registry import list_families
from boresight.radio.types import BoolArray
from boresight.tools.analysis.causes import format_beam_offset, measure_beam_offset
from boresight.tools.analysis.features import format_position, get_length_unit
from boresight.tools.analysis.readiness import SWEEP_BASELINES, score_baselines
from boresight.tools.analysis.scoring import DEFAULT_TOP_K, ScoredModel, ScoringArguments, TopK
from boresight.tools.analysis.wording import format_baseline_name, format_points, format_split
from boresight.tools.base import tool

_MIN_GAIN = 0.005
_MIN_DRIFT = 0.05
_MIN_SAMPLE_COUNT = 30
_EXTRA_PROBE_COUNT = 2
_TAIL_SHARE = 0.2
_MAX_LISTED = 3


class ImprovementArguments(ScoringArguments):
    top_k: TopK = DEFAULT_TOP_K


class Improvement(BaseModel):
    name: str
    action: str
    gain: float | None = Field(description="In the score; null if it has not been measured.")
    is_estimate: bool = Field(description="It assumes that these samples would match the others.")
    evidence: str

    def __str__(self) -> str:
        if self.gain is None:
            return f"{self.action} (untested)"
        return f"{self.action} ({'up to ' * self.is_estimate}+{format_points(self.gain)})"


class ImprovementList(BaseModel):
    model: str
    measure: str
    score: float | None
    improvements: list[Improvement] = Field(description="By descending gain; they overlap.")
    split: str

    @classmethod
    def from_scored(cls, scored: ScoredModel, top_k: int) -> Self:
        terms = scored.outcomes.compute_terms(top_k)
        score, measured = compute_score(terms), []
        if score is not None:
            measured = [
                *_list_design_changes(scored, score, top_k),
                *_list_data_changes(scored, terms, score, top_k),
            ]
        measured = [item for item in measured if item.gain and item.gain >= _MIN_GAIN]
        return cls(
            model=scored.card.name,
            measure=scored.format_measure(top_k),
            score=score,
            improvements=[
                *sorted(measured, key=lambda item: -(item.gain or 0)),
                *_list_untested_changes(scored),
            ],
            split=format_split(scored.evaluation),
        )

    def __str__(self) -> str:
        current = f"{self.model}'s {self.measure}"
        current += "" if self.score is None else f" of {self.score:.1%}"
        if not self.improvements:
            return f"Nothing measured would improve {current}."
        items = "; ".join(map(str, self.improvements[:_MAX_LISTED]))
        return f"To improve {current}, the largest gain first: {items}."

    def format_details(self) -> str:
        lines = [f"{n}. {item}: {item.evidence}" for n, item in enumerate(self.improvements, 1)]
        return "\n".join([*lines, f"Scored on {self.split}."])


def _list_design_changes(scored: ScoredModel, score: float, top_k: int) -> Iterator[Improvement]:
    """Yield the alternatives whose scores on these flights are known."""
    evaluation, outcomes, spec = scored.evaluation, scored.outcomes, scored.card.spec

    def create(name: str, action: str, subject: str, value: float | None) -> Improvement:
        evidence = f"{subject} scores {value or 0:.1%}."
        gain = (value or 0) - score
        return Improvement(
            name=name, action=action, gain=gain, is_estimate=False, evidence=evidence
        )

    baselines = score_baselines(scored, top_k)
    costly = set() if "sweeps" in spec.inputs else baselines.keys() & SWEEP_BASELINES
    for names in (baselines.keys() - costly, costly):
        if name := max(names, key=baselines.__getitem__, default=None):
            subject = f"{format_baseline_name(name)} baseline"
            key, action = "beat_baseline", f"train on more flights, as the {subject} beats it"
            if name in list_families(spec.target):
                action = f"train with the family {name}"
            elif name in costly:
                key, action = "add_sweeps", "use past sweeps, which costs a sweep every step"
            yield create(key, action, f"The {subject}", baselines[name])
    if isinstance(evaluation, BlockageEvaluation):
        modes = {name: stations[0].f1[1] for name, stations in evaluation.modes.items()}
    else:
        modes = {name: shares[:top_k][-1] for name, shares in evaluation.modes_top_k.items()}
        if (count := top_k + _EXTRA_PROBE_COUNT) < evaluation.beams:
            action = f"probe {count} beams instead of {top_k}"
            yield create(
                "more_probes", action, f"Top-{count}", evaluation.get_top_k_accuracy(count)
            )
        if evaluation.horizon > 1:
            first_step = compute_score(outcomes.compute_terms(top_k)[outcomes.samples["step"] == 1])
            action = f"predict 1 step ahead instead of {evaluation.horizon}"
            yield create("shorter_horizon", action, "The first step", first_step)
    if modes:
        mode = max(modes, key=lambda name: modes[name] or 0)
        sensors = join_names(mode.split("+"))
        yield create("fewer_sensors", f"use only {sensors}", f"The model on {sensors}", modes[mode])


def _list_data_changes(
    scored: ScoredModel, terms: pd.DataFrame, score: float, top_k: int
) -> Iterator[Improvement]:
    """Yield the remedies for subsets of samples that score under the others."""
    features, unit = scored.features, get_length_unit(scored.recording)

    def estimate(name: str, action: str, subject: str, mask: BoolArray) -> Iterator[Improvement]:
        inside, outside = compute_score(terms[mask]), compute_score(terms[~mask])
        if min(mask.sum(), (~mask).sum()) >= _MIN_SAMPLE_COUNT and None not in (inside, outside):
            evidence = (
                f"{subject} ({mask.mean():.0%} of the predictions) score {inside:.1%}, "
                f"and the others {outside:.1%}."
            )
            gain = (outside or 0) - score
            yield Improvement(
                name=name, action=action, gain=gain, is_estimate=True, evidence=evidence
            )

    if scored.is_unseen and scored.training:
        validation = compute_score(scored.training.compute_terms(top_k)) or 0.0
        if validation - score >= _MIN_DRIFT:
            evidence = f"The model scored {validation:.1%} in validation."
            name, action = "retrain", "retrain it with these flights"
            everything = np.ones(len(terms), bool)
            if scored.outcomes.has_beams and (
                offset := measure_beam_offset(scored, terms, everything)
            ):
                name, action = "adapt", "adapt it to these flights"
                evidence += f" Its misses here are consistently {format_beam_offset(offset)}."
            gain = validation - score
            yield Improvement(
                name=name, action=action, gain=gain, is_estimate=True, evidence=evidence
            )
    if "training_distance_m" in features:
        distance_m = features["training_distance_m"]
        is_far = np.asarray(distance_m > (limit_m := distance_m.quantile(1 - _TAIL_SHARE)))
        action = "record more flights where training has few"
        if (failures := scored.build_failure_map(top_k)) and failures.hotspots:
            hotspot = failures.hotspots[0]
            position = format_position(scored.recording, hotspot.east, hotspot.north)
            action = f"record more flights, first around {position}"
        subject = f"Positions over {limit_m:.2g}{unit} from any in training"
        yield from estimate("more_flights", action, subject, is_far)
    if "gps" in scored.card.spec.inputs:
        is_faulty = np.asarray(features["gps_fault"] == 1)
        yield from estimate(
            "gps_faults", "fix the GPS dropouts", "Rows without a valid fix", is_faulty
        )
    if scored.outcomes.has_beams and scored.card.spec.inputs == ("gps",):
        flight = scored.recording.flight[scored.outcomes.rows]
        biased = [
            name for name in np.unique(flight) if measure_beam_offset(scored, terms, flight == name)
        ]
        action = "use a more accurate GPS, or closed-loop tracking"
        yield from estimate(
            "gps_bias", action, "Flights with one-sided misses", np.isin(flight, biased)
        )


def _list_untested_changes(scored: ScoredModel) -> Iterator[Improvement]:
    card = scored.card
    unused = [s for s in scored.recording.sensors if s not in (*card.spec.inputs, "sweeps")]
    changes = {}
    if unused:
        changes["more_sensors"] = (
            f"train with {join_names(unused)} too",
            "The data has these readings, and the model does not use them.",
        )
    if (
        isinstance(card, BeamCard)
        and card.spec.family in card.baselines
        and len(card.candidates) < 2
    ):
        changes["other_family"] = (
            "train with the family auto",
            f"Only {card.spec.family}, a baseline, was tried.",
        )
    for name, (action, evidence) in changes.items():
        yield Improvement(name=name, action=action, gain=None, is_estimate=True, evidence=evidence)


@tool(name="improvements", changes_state=False)
def list_improvements(arguments: ImprovementArguments) -> ImprovementList:
    """Recommend what would make a model more accurate, ranked by the measured gain."""
    scored = ScoredModel.from_arguments(arguments, arguments.model)
    return ImprovementList.from_scored(scored, arguments.top_k)
