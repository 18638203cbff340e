"""The `retrain` tool: a model's earlier flights and new ones, behind a paired comparison."""

from dataclasses import replace

import numpy as np
from pydantic import BaseModel, Field

from boresight.confinement import require_all_readable
from boresight.data.concatenation import concatenate_recordings
from boresight.data.formatting import format_count
from boresight.data.recording import Recording, require_labels
from boresight.errors import BoresightError
from boresight.models.config import TargetedConfig
from boresight.models.model import TrainedModel
from boresight.models.outcomes import Outcomes, compute_score
from boresight.models.store import ModelStore
from boresight.models.training.pipeline import fit_model
from boresight.models.training.splits import HELD_OUT_FOLD
from boresight.tools.analysis.pairing import (
    PairedDifference,
    align_outcomes,
    compare_log_loss,
    compare_scores,
    score_all_flights,
    select_samples,
)
from boresight.tools.analysis.scoring import DEFAULT_TOP_K, format_measure, load_training_outcomes
from boresight.tools.analysis.wording import format_source
from boresight.tools.base import tool
from boresight.tools.models import ModelArguments


class RetrainArguments(ModelArguments):
    dry_run: bool = Field(False, description="Compare, but replace nothing.")
    force: bool = Field(False, description="Replace it even if it is not better.")


class RetrainComparison(BaseModel):
    measure: str
    flights: int
    old_score: float
    new_score: float
    gain: PairedDifference = Field(description="New score minus old.")
    log_loss_gain: PairedDifference
    earlier_flights_gain: PairedDifference | None = Field(description="On those alone.")

    def describe_obstacle(self) -> str | None:
        """Return why the retrained model does not count as better, or None if it does."""
        if self.gain.mean < 0:
            return "scores lower"
        if self.earlier_flights_gain and self.earlier_flights_gain.is_negative:
            return "is worse on the earlier flights"
        return None if self.log_loss_gain.is_positive else "is not clearly better"


class RetrainResult(BaseModel):
    model: str
    version: int = Field(description="The version now in use.")
    better: bool
    replaced: bool
    reason: str | None = Field(description="Why the retrained model is not better.")
    earlier_flights: int
    new_flights: int
    comparison: RetrainComparison | None = Field(description="Null if both held out no flight.")
    warnings: list[str]

    def __str__(self) -> str:
        if self.replaced:
            state, outcome = "was replaced by", f"{self.reason}, but it was forced"
            outcome = "is better" if self.better else outcome
        else:
            state, outcome = "stays at", self.reason or "is better, but this was a dry run"
        text = f"{self.model} {state} version {self.version}: the retrained model {outcome}."
        if item := self.comparison:
            text += (
                f" Its {item.measure} is {item.new_score:.1%} against the old one's "
                f"{item.old_score:.1%}, on {format_count(item.flights, 'held-out flight')}."
            )
        new_flights = format_count(self.new_flights, "new flight")
        text += f" Retraining used {self.earlier_flights} earlier and {new_flights}."
        return text + " A rollback undoes this." * self.replaced

    def format_details(self) -> str:
        lines = []
        if self.comparison and (interval := self.comparison.log_loss_gain.interval):
            lines.append(
                f"The gain in log loss is {self.comparison.log_loss_gain.mean:.3f} "
                f"(95% interval {interval[0]:.3f} to {interval[1]:.3f})."
            )
        return "\n".join([*lines, *self.warnings])


@tool(name="retrain", changes_state=True)
def retrain_model(arguments: RetrainArguments) -> RetrainResult:
    """Train a model again on its earlier flights plus new ones; replace it only if better."""
    store = ModelStore()
    old = store.load(arguments.model)
    card = old.card
    store.require_writable(card.name)
    recording, new_flight_count, warnings = _combine_flights(old, arguments.load_for_card(card))
    new = fit_model(recording, TargetedConfig.from_config(card.spec))
    comparison = _compare_versions(old, new, recording)
    reason = comparison.describe_obstacle() if comparison else "shares no held-out flight with it"
    if new.card.describe_baseline_failure():
        reason = "does not beat a constant prediction"
    elif card.get_validation_f1() and not new.card.get_validation_f1():
        reason = "has no blockage agent"
    replaced = (reason is None or arguments.force) and not arguments.dry_run
    if replaced:
        card = store.save(new, card.name, expected_version=card.version)
    return RetrainResult(
        model=card.name,
        version=card.version,
        better=reason is None,
        replaced=replaced,
        reason=reason,
        earlier_flights=max(len(np.unique(recording.flight)) - new_flight_count, 0),
        new_flights=new_flight_count,
        comparison=comparison,
        warnings=warnings,
    )


def _combine_flights(old: TrainedModel, data: Recording) -> tuple[Recording, int, list[str]]:
    """Return the earlier flights with those of `data` that are new, their count, and warnings."""
    part, card = old.get_main_part(), old.card
    data, warnings = part.validate_recording(data, "gps" in card.spec.inputs)
    data = type(old).add_training_labels(data, card.spec)
    require_labels(data)
    if data.simulated != card.simulated:
        message = f'Model "{card.name}" and the new data are not both measured or both simulated.'
        raise BoresightError("mixed_data", message, "Train under another name.", "data")
    is_new = part.assign_folds(data) == HELD_OUT_FOLD
    if not is_new.any():
        message = (
            f'Model "{card.name}" was trained on every flight of {format_source(data.source)}.'
        )
        raise BoresightError("no_new_flights", message, "Pass new flights.", "data")
    data = replace(data, is_fix_rejected=None)  # training validates the fixes of all flights again
    new_flight_count = len(np.unique(data.flight[is_new]))
    try:
        earlier = load_training_outcomes(card).recording
    except BoresightError as error:
        if error.code != "no_stored_flights":
            raise
        if is_new.all():
            fix = "Pass its training data together with the new flights."
            raise BoresightError(error.code, error.message, fix, "data") from error
        return data, new_flight_count, warnings
    require_all_readable(path for files in earlier.files.values() for path in files.paths)
    # Training may have cut a log into blocks, and its warnings were given at that time.
    earlier = replace(
        earlier, flight=earlier.cluster, original_flight=None, is_fix_rejected=None, problems=()
    )
    combined = concatenate_recordings([earlier, data.select(is_new)])
    return replace(combined, source=f"{card.source} + {data.source}"), new_flight_count, warnings


def _compare_versions(
    old: TrainedModel, new: TrainedModel, recording: Recording
) -> RetrainComparison | None:
    result = new.get_main_part().validation_result
    assert result is not None
    paired = align_outcomes(
        {"new": Outcomes.from_result(result), "old": score_all_flights(old, recording)[0]}
    )
    after, before = paired.values()
    if after.samples.empty:
        return None
    earlier_gain = None
    if (is_earlier := before.fold[before.rows] != HELD_OUT_FOLD).any():
        earlier = select_samples(paired, is_earlier)
        earlier_gain = compare_scores(earlier["new"], earlier["old"], DEFAULT_TOP_K)
    return RetrainComparison(
        measure=format_measure(after, DEFAULT_TOP_K),
        flights=len(np.unique(after.recording.cluster[after.rows])),
        old_score=compute_score(before.compute_terms(DEFAULT_TOP_K)) or 0.0,
        new_score=compute_score(after.compute_terms(DEFAULT_TOP_K)) or 0.0,
        gain=compare_scores(after, before, DEFAULT_TOP_K),
        log_loss_gain=compare_log_loss(after, before),
        earlier_flights_gain=earlier_gain,
    )
