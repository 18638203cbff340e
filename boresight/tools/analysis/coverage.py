"""The `beams_needed` tool: how many of the likeliest beams hold the best one often enough."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Self

from pydantic import BaseModel, Field

from boresight.data.formatting import format_count
from boresight.models.evaluation.scores import Evaluation, Interval, compute_flight_interval
from boresight.models.evaluation.verdict import decide_verdict
from boresight.models.outcomes import Outcomes
from boresight.models.store import ModelStore
from boresight.tools.analysis.scoring import ScoredModel, ScoringArguments
from boresight.tools.analysis.wording import format_split
from boresight.tools.base import tool


class CoverageArguments(ScoringArguments):
    coverage: float = Field(0.95, gt=0, le=1, description="The required share of steps.")
    top_k: int | None = Field(None, ge=1, description="Also give the share for so many beams.")


class BeamsNeeded(BaseModel):
    model: str
    coverage: float
    beams_needed: int = Field(description="The smallest k whose top-k reaches the coverage.")
    achieved: float
    interval: Interval | None
    beams_for_confidence: int | None = Field(description="The smallest k whose 95% interval does.")
    codebook_size: int
    top_k: list[float] = Field(description="Top-1, top-2 and so on.")
    requested_k: int | None = Field(description="The argument top_k.")
    split: str

    def get_top_k_accuracy(self, top_k: int) -> float:
        return 1.0 if top_k >= self.codebook_size else self.top_k[:top_k][-1]

    @property
    def headline(self) -> str:
        needed, size = self.beams_needed, self.codebook_size
        text = (
            f"{self.model} needs {needed} of {size} beams for {100 * self.coverage:g}%: they hold "
            f"the best one {self.achieved:.1%} of the time"
        )
        if needed > 1:
            text += f", against {self.get_top_k_accuracy(needed - 1):.1%} with {needed - 1}"
        return f"{text}."

    def __str__(self) -> str:
        text, needed, size = self.headline, self.beams_needed, self.codebook_size
        if k := self.requested_k:
            beams, share = format_count(min(k, size), "beam"), self.get_top_k_accuracy(k)
            text = f"Probing {beams} finds the best one {share:.1%} of the time. {text}"
        if self.beams_for_confidence == size > needed:
            text += " Being 95% confident of that needs more flights."
        elif (self.beams_for_confidence or 0) > needed:
            text += f" To be 95% confident of it, probe {self.beams_for_confidence}."
        return f"{text} Measured on {self.split}."

    @classmethod
    def from_evaluation(
        cls,
        model: str,
        evaluation: BaseModel | None,
        outcomes: Outcomes | None,
        coverage: float,
        top_k: int | None = None,
    ) -> Self:
        """outcomes: those of `evaluation`. Without them, there are no intervals."""
        assert isinstance(evaluation, Evaluation)
        shares, counts = evaluation.top_k, range(1, len(evaluation.top_k) + 1)

        def compute_interval(k: int) -> Interval | None:
            if outcomes is None or k not in counts:
                return None
            hits = outcomes.compute_terms(k)["hits"].to_numpy()
            return compute_flight_interval(hits, outcomes.recording.cluster[outcomes.rows])

        def find_count(is_enough: Callable[[int], bool]) -> int:
            """Beyond the ranked beams, only a full sweep is known to hold the best one."""
            index = bisect_left(counts, True, key=is_enough)
            return counts[index] if index < len(counts) else evaluation.beams

        needed, confident_count = find_count(lambda k: shares[k - 1] >= coverage), None
        if interval := compute_interval(needed):
            confident_count = find_count(
                lambda k: decide_verdict(compute_interval(k), coverage) == "met"
            )
        return cls(
            model=model,
            coverage=coverage,
            beams_needed=needed,
            achieved=shares[needed - 1] if needed in counts else 1.0,
            interval=interval,
            beams_for_confidence=confident_count,
            codebook_size=evaluation.beams,
            top_k=shares,
            requested_k=top_k,
            split=format_split(evaluation),
        )


@tool(name="beams_needed", changes_state=False)
def count_beams_needed(arguments: CoverageArguments) -> BeamsNeeded:
    """Count how many beams to probe to find the best one in a given share of steps."""
    store, name = ModelStore(), arguments.model
    card, targets = store.read_card(name).require_beams(), (arguments.coverage, arguments.top_k)
    if not arguments.data:  # the card suffices, so a model without outcomes has an answer too
        return BeamsNeeded.from_evaluation(
            name, card.validation, store.read_outcomes(card), *targets
        )
    scored = ScoredModel.from_arguments(arguments, name)
    return BeamsNeeded.from_evaluation(name, scored.evaluation, scored.outcomes, *targets)
