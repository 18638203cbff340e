"""Paired differences between models, on the samples that all of them may be scored on."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from boresight.data.recording import Recording, require_labels
from boresight.data.sensors.blockage import with_blockage_labels
from boresight.models.blockage.card import BlockageEvaluation
from boresight.models.encoding import encode_available
from boresight.models.evaluation.scores import (
    CONFIDENCE,
    Evaluation,
    Interval,
    compute_flight_interval,
)
from boresight.models.model import TrainedModel
from boresight.models.outcomes import Outcomes, compute_score
from boresight.radio.types import BoolArray, FloatArray


def score_all_flights(
    model: TrainedModel, recording: Recording
) -> tuple[Outcomes, Evaluation | BlockageEvaluation]:
    """Score unseen flights and, out of fold, training flights. `evaluate` takes only one kind."""
    part, spec = model.get_main_part(), model.card.spec
    if spec.target == "blockage":
        recording = with_blockage_labels(recording)
    else:
        require_labels(recording)
    data = part.encode_recording(recording, ())
    inputs = set(part.list_baseline_inputs()) - data.embedded.keys()
    baseline_rows = encode_available(part.encoder, data.recording, inputs, spec.horizon)
    result = part.evaluate_encoded(data._replace(embedded={**baseline_rows, **data.embedded}))
    return Outcomes.from_result(result), result.evaluation


def align_outcomes(outcomes: Mapping[str, Outcomes]) -> dict[str, Outcomes]:
    """Return each model's outcomes on the samples that all have, in one order."""
    keys = {name: item.build_sample_keys() for name, item in outcomes.items()}
    common = reduce(lambda left, right: left.intersection(right, sort=False), keys.values())
    return {
        name: replace(
            item, samples=item.samples.iloc[keys[name].get_indexer(common)].reset_index(drop=True)
        )
        for name, item in outcomes.items()
    }


def select_samples(outcomes: Mapping[str, Outcomes], mask: BoolArray) -> dict[str, Outcomes]:
    return {
        name: replace(item, samples=item.samples[mask].reset_index(drop=True))
        for name, item in outcomes.items()
    }


class PairedDifference(BaseModel):
    mean: float
    interval: Interval | None = Field(description="With flights as clusters; null for one flight.")

    @property
    def is_positive(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    @property
    def is_negative(self) -> bool:
        return self.interval is not None and self.interval[1] < 0


def compare_scores(
    first: Outcomes, second: Outcomes, top_k: int, confidence: float = CONFIDENCE
) -> PairedDifference:
    """Return the main score of `first` minus that of `second`, which are aligned."""
    first_values, second_values = (
        _linearize(item.compute_terms(top_k)) for item in (first, second)
    )
    return _summarize_differences(first_values - second_values, first, confidence)


def compare_log_loss(first: Outcomes, second: Outcomes) -> PairedDifference:
    """Return how much lower the log loss of `first` is than that of `second`."""
    gains = second.samples["log_loss"] - first.samples["log_loss"]
    return _summarize_differences(gains.to_numpy(float), first, CONFIDENCE)


def _linearize(terms: pd.DataFrame) -> FloatArray:
    """Return values whose mean is the score, and whose variance is the score's to first order."""
    if (score := compute_score(terms)) is None:
        return np.zeros(len(terms))
    residuals = (terms["hits"] - score * terms["weight"]) / terms["weight"].mean()
    return np.asarray(score + residuals).round(12)


def _summarize_differences(
    differences: FloatArray, outcomes: Outcomes, confidence: float
) -> PairedDifference:
    # The shift selects Student's interval; those for non-negative values never include zero.
    shift = differences.min() + 1
    cluster = outcomes.recording.cluster[outcomes.rows]
    bounds = compute_flight_interval(differences - shift, cluster, confidence)
    interval = (round(bounds[0] + shift, 9), round(bounds[1] + shift, 9)) if bounds else None
    return PairedDifference(mean=differences.mean(), interval=interval)
