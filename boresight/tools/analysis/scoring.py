"""What the analysis tools work on: a model's outcomes on given data, or on its own validation."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import pandas as pd
from pydantic import Field

from boresight.data.recording import Recording
from boresight.errors import BoresightError
from boresight.models.blockage.card import BlockageEvaluation
from boresight.models.card import BeamCard, ModelCard
from boresight.models.evaluation.scores import Evaluation
from boresight.models.outcomes import Outcomes
from boresight.models.store import ModelStore
from boresight.models.training.splits import HELD_OUT_FOLD
from boresight.tools.analysis.features import add_training_features, compute_row_features
from boresight.tools.analysis.pairing import score_all_flights
from boresight.tools.analysis.wording import format_source
from boresight.tools.models import OptionalDataArguments
from boresight.tools.outputs import require_writable
from boresight.tools.report.failures import FailureMap

DEFAULT_TOP_K = 3
TopK = Annotated[int, Field(ge=1, le=256, description="Score the likeliest k beams.")]


class ScoringArguments(OptionalDataArguments):
    model: str


def load_training_outcomes(card: ModelCard) -> Outcomes:
    """Return the validation outcomes of `card`'s version.

    Release 0.1.0 stored none, so its training data is scored again, if that is unchanged.
    """
    store = ModelStore()
    if outcomes := store.read_outcomes(card):
        return outcomes
    with suppress(BoresightError):
        recording = OptionalDataArguments(data=card.source.split(" + ")).load_for_card(card)
        if recording.fingerprint == card.fingerprint:
            recording = recording.select(~np.isin(recording.flight, card.split.test))
            return score_all_flights(store.load(card.name, card.version), recording)[0]
    raise BoresightError(
        "no_stored_flights",
        f'Model "{card.name}" was stored without its flights, and its training data '
        f'"{format_source(card.source)}" is missing or has changed.',
        "Pass the data, or train the model again.",
        "data",
    )


def is_adapted(card: ModelCard) -> bool:
    """Return whether `card`'s version stores only the flights of its adaptation."""
    return isinstance(card, BeamCard) and card.adapted_from is not None


@dataclass(frozen=True)
class ScoredModel:
    card: ModelCard
    outcomes: Outcomes
    evaluation: Evaluation | BlockageEvaluation
    training: Outcomes | None  # None if the model's training flights are unknown

    @classmethod
    def from_arguments(cls, arguments: OptionalDataArguments, name: str) -> Self:
        """Score model `name` on `arguments.data`, as `evaluate` does, or load its validation."""
        store = ModelStore()
        if not arguments.data:
            outcomes = load_training_outcomes(card := store.read_card(name))
            assert isinstance(card.validation, Evaluation | BlockageEvaluation)
            return cls(card, outcomes, card.validation, outcomes)
        model = store.load_cached(name)
        result = model.run_evaluation(arguments.load_for_card(model.card))
        training = store.read_outcomes(model.card)
        return cls(model.card, Outcomes.from_result(result), result.evaluation, training)

    @property
    def recording(self) -> Recording:
        return self.outcomes.recording

    @property
    def is_unseen(self) -> bool:
        """Whether no scored flight is among the model's training or validation flights."""
        return bool((self.outcomes.fold[self.outcomes.rows] == HELD_OUT_FOLD).all())

    @cached_property
    def features(self) -> pd.DataFrame:
        """The features of each sample's predicted row, aligned with `outcomes.samples`."""
        features = compute_row_features(self.recording)
        if self.training and not is_adapted(self.card):
            features = add_training_features(features, self.outcomes, self.training)
        return features.iloc[self.outcomes.rows].reset_index(drop=True)

    def build_failure_map(self, top_k: int) -> FailureMap | None:
        """Return None for blockage, or for data without positions."""
        if not self.outcomes.has_beams:
            return None
        training_m = self.training.recording.valid_position_m if self.training else None
        is_missed = np.asarray(self.outcomes.samples["rank"] >= top_k)
        return FailureMap.from_misses(self.recording, self.outcomes.rows, is_missed, training_m)

    def format_measure(self, top_k: int) -> str:
        return format_measure(self.outcomes, top_k)


def format_measure(outcomes: Outcomes, top_k: int) -> str:
    return f"top-{top_k} accuracy" if outcomes.has_beams else "blockage F1"


def require_output(path: Path | None, suffix: str, arguments: OptionalDataArguments) -> None:
    """Raise, before any work, if the optional `path` cannot take a file with `suffix`."""
    if path is None:
        return
    if path.suffix.lower() != suffix:
        message = f"The result is {suffix[1:].upper()}, and {path.name!r} has another suffix."
        raise BoresightError("bad_output", message, f"Name a {suffix} file.", "out")
    require_writable(path, arguments.data, "out")


def make_missing_input_error(tool_name: str) -> BoresightError:
    message = f"{tool_name} needs a model, data or both."
    return BoresightError("bad_argument", message, "Pass --model NAME, or the data.", "model")
