"""The `compare` tool: stored models, paired on the same predictions of the same flights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from boresight.confinement import resolve_writable
from boresight.data.formatting import format_count, join_names
from boresight.errors import BoresightError
from boresight.models.blockage.card import BlockageEvaluation
from boresight.models.card import ModelCard
from boresight.models.evaluation.metrics import compute_finite_mean
from boresight.models.evaluation.scores import CONFIDENCE, Evaluation
from boresight.models.outcomes import Outcomes, compute_score
from boresight.models.store import ModelStore
from boresight.models.training.splits import HELD_OUT_FOLD, MIN_WINDOW_COUNT
from boresight.tools.analysis.pairing import (
    PairedDifference,
    align_outcomes,
    compare_scores,
    score_all_flights,
    select_samples,
)
from boresight.tools.analysis.scoring import (
    DEFAULT_TOP_K,
    TopK,
    format_measure,
    is_adapted,
    load_training_outcomes,
)
from boresight.tools.analysis.wording import (
    format_baseline_name,
    format_baseline_score,
    format_points,
    format_source,
    format_table,
)
from boresight.tools.base import tool
from boresight.tools.models import OptionalDataArguments
from boresight.tools.outputs import write_result, write_table

type Evaluations = Mapping[str, Evaluation | BlockageEvaluation]


class CompareArguments(OptionalDataArguments):
    models: list[str] = Field(max_length=20, description="Two or more; NAME@2 is a version.")
    top_k: TopK = DEFAULT_TOP_K
    out: Path | None = Field(None, description="A directory for a table and a plot.")


class ComparedModel(BaseModel):
    name: str
    version: int
    score: float
    top1: float | None = None
    top3: float | None = None
    top5: float | None = None
    loss_db: float | None = None
    log_loss: float
    latency_ms: float
    deficit: PairedDifference | None = Field(description="The leader's score minus this one's.")
    training_flights: int = Field(description="Scored flights that it trained on; out of fold.")
    by_flight: dict[str, float | None]


class ModelComparison(BaseModel):
    verdict: Literal["better", "inconclusive"] = Field(
        description="Of the leader, over all others."
    )
    winner: str | None
    measure: str
    models: list[ComparedModel] = Field(description="By descending score.")
    baselines: dict[str, float] = Field(description="Each at its best among the models' own.")
    confidence: float = Field(description="Of each interval; higher for over two models.")
    data: str
    flights: int
    predictions: int
    simulated: bool
    warnings: list[str]
    artifacts: list[Path] = []

    @property
    def headline(self) -> str:
        leader, *others = self.models
        scores = join_names(f"{model.name} {model.score:.1%}" for model in self.models)
        rivals = [model for model in others if model.deficit and not model.deficit.is_positive]
        closest = (rivals or others)[0]
        assert closest.deficit is not None
        if self.winner:
            text = f"{leader.name} is {'better' if len(others) == 1 else 'the best'}"
        else:
            text = f"There is no clear difference between {leader.name} and {closest.name}"
        span = "one flight gives no interval"
        if interval := closest.deficit.interval:
            low, high = (100 * bound for bound in interval)
            span = f"{100 * self.confidence:.3g}% interval {low:.1f} to {high:.1f}"
        lead = format_points(closest.deficit.mean)
        return f"{text}. In {self.measure}: {scores}. The lead is {lead} ({span})."

    @property
    def conditions(self) -> str:
        flights = format_count(self.flights, f"{'simulated ' * self.simulated}flight")
        flights += f" of {self.data}"
        if not (trained := [model.name for model in self.models if model.training_flights]):
            return f"Paired on {flights} that no model saw."
        return (
            f"Paired on {flights}; any used to train {join_names(trained)} were scored out of fold."
        )

    def __str__(self) -> str:
        text = f"{self.headline} {self.conditions}"
        if not self.baselines:
            return text
        name = max(self.baselines, key=self.baselines.__getitem__)
        return f"{text} Best baseline: {format_baseline_score(name, self.baselines[name])}."

    def format_details(self) -> str:
        columns = {self.measure: ("score", "{:.1%}"), "top-1": ("top1", "{:.1%}")}
        columns |= {"top-5": ("top5", "{:.1%}"), "loss dB": ("loss_db", "{:.2f}")}
        columns |= {"log loss": ("log_loss", "{:.3f}"), "ms a step": ("latency_ms", "{:.3g}")}
        return "\n".join([format_table("model", self.models, columns), *self.warnings])


@tool(name="compare", changes_state=True)
def compare_models(arguments: CompareArguments) -> ModelComparison:
    """Compare two or more models on the same flights, and say which is better."""
    cards = _read_cards(arguments.models)
    outcomes, evaluations, source = _score_models(arguments, cards)
    warnings = [
        f"{name}: {warning}" for name, item in evaluations.items() for warning in item.warnings
    ]
    paired = _pair_outcomes(outcomes, warnings)
    top_k, first = arguments.top_k, next(iter(paired.values()))
    scores = {
        name: compute_score(item.compute_terms(top_k)) or 0.0 for name, item in paired.items()
    }
    leader, *others = sorted(scores, key=lambda name: -scores[name])
    confidence = 1 - (1 - CONFIDENCE) / len(others)
    deficits = {
        name: compare_scores(paired[leader], paired[name], top_k, confidence) for name in others
    }
    is_clear = all(deficit.is_positive for deficit in deficits.values())
    comparison = ModelComparison(
        verdict="better" if is_clear else "inconclusive",
        winner=leader if is_clear else None,
        measure=format_measure(first, top_k),
        models=[
            _describe_model(name, cards[name], paired[name], top_k, deficits.get(name))
            for name in (leader, *others)
        ],
        baselines=_score_baselines(paired, evaluations, top_k),
        confidence=confidence,
        data=format_source(source),
        flights=len(np.unique(first.recording.cluster[first.rows])),
        predictions=len(first.samples),
        simulated=first.recording.simulated,
        warnings=warnings,
    )
    if arguments.out:
        comparison.artifacts = _write_artifacts(comparison, arguments.out)
    return comparison


def _read_cards(references: list[str]) -> dict[str, ModelCard]:
    """Return the cards by reference, sorted so that no result depends on the given order."""
    store, cards = ModelStore(), {}
    for reference in sorted(set(references)):
        name, separator, version = reference.partition("@")
        cards[reference] = store.read_card(name)
        if separator:
            if version not in (versions := [str(number) for number in store.list_versions(name)]):
                message = f'Model "{name}" has no version {version[:20]!r}.'
                fix = f"It has {join_names(versions)}."
                raise BoresightError("unknown_model", message, fix, "models")
            cards[reference] = store.read_card(name, int(version))
    if len(cards) < 2:
        message, fix = "A comparison needs two different models.", "Repeat --model for each."
        raise BoresightError("bad_argument", message, fix, "models")
    targets = {card.spec.target: name for name, card in cards.items()}
    if len(targets) > 1:
        message = f'Model "{targets["blockage"]}" predicts blockage, and "{targets["beam"]}" beams.'
        raise BoresightError("wrong_model", message, "Compare models of one kind.", "models")
    return cards


def _score_models(
    arguments: CompareArguments, cards: Mapping[str, ModelCard]
) -> tuple[dict[str, Outcomes], Evaluations, str]:
    """Score on `data` or, without it, on the flights of the model that has the most rows.

    An adapted model's flights come first, as the others predate the change at the site.
    """
    reference_card, stored = None, None
    if not arguments.data:
        candidates = [(card, load_training_outcomes(card)) for card in cards.values()]
        reference_card, stored = max(
            candidates, key=lambda pair: (is_adapted(pair[0]), len(pair[1].recording))
        )
    outcomes, evaluations = {}, {}
    for name, card in cards.items():
        if reference_card and card.fingerprint == reference_card.fingerprint:
            assert isinstance(card.validation, Evaluation | BlockageEvaluation)
            outcomes[name] = next(item for other, item in candidates if other is card)
            evaluations[name] = card.validation
            continue
        recording = stored.recording if stored else arguments.load_for_card(card)
        model = ModelStore().load(card.name, card.version)
        try:
            outcomes[name], evaluations[name] = score_all_flights(model, recording)
        except BoresightError as error:
            message = f'Model "{name}" cannot be scored on the same flights: {error.message}'
            raise BoresightError(error.code, message, error.fix, error.field) from error
    return outcomes, evaluations, (stored or next(iter(outcomes.values()))).recording.source


def _pair_outcomes(outcomes: Mapping[str, Outcomes], warnings: list[str]) -> dict[str, Outcomes]:
    """Keep the common samples; if enough are unseen by every model, only those."""
    paired = align_outcomes(outcomes)
    is_unseen = np.all([item.fold[item.rows] == HELD_OUT_FOLD for item in paired.values()], axis=0)
    if not len(is_unseen):
        raise BoresightError(
            "too_little_data",
            "No prediction is held out from all the models at the same step ahead.",
            "Pass flights that none of them was trained on; horizon 0 compares only with itself.",
            "data",
        )
    unseen_row_count = len(np.unique(next(iter(paired.values())).rows[is_unseen]))
    if unseen_row_count >= MIN_WINDOW_COUNT and not is_unseen.all():
        warnings.append("Flights that any of the models was trained on were left out.")
        return select_samples(paired, is_unseen)
    if any(len(item.samples) > len(is_unseen) for item in outcomes.values()):
        warnings.append("Only the predictions that every model can make were scored.")
    return paired


def _describe_model(
    name: str, card: ModelCard, outcomes: Outcomes, top_k: int, deficit: PairedDifference | None
) -> ComparedModel:
    samples, terms = outcomes.samples, outcomes.compute_terms(top_k)
    flight = outcomes.recording.cluster[outcomes.rows]
    beam_scores: dict[str, float | None] = {}
    if outcomes.has_beams:
        beam_scores = {f"top{k}": compute_score(outcomes.compute_terms(k)) for k in (1, 3, 5)}
        beam_scores["loss_db"] = compute_finite_mean(samples["loss_db"].to_numpy(float))
    return ComparedModel(
        name=name,
        version=card.version,
        score=compute_score(terms) or 0.0,
        log_loss=samples["log_loss"].mean(),
        latency_ms=card.latency.p50_ms,
        deficit=deficit,
        training_flights=len(np.unique(flight[outcomes.fold[outcomes.rows] != HELD_OUT_FOLD])),
        by_flight={
            str(key): compute_score(part) for key, part in terms.groupby(flight, sort=False)
        },
        **beam_scores,
    )


def _score_baselines(
    paired: Mapping[str, Outcomes], evaluations: Evaluations, top_k: int
) -> dict[str, float]:
    """Each model has its own fit of a baseline, so take the best on the paired samples."""
    best: dict[str, float] = {}
    for model, outcomes in paired.items():
        scores = {
            name: compute_score(outcomes.compute_terms(top_k, name))
            for name in outcomes.list_baselines()
        }
        evaluation = evaluations[model]
        if isinstance(evaluation, BlockageEvaluation) and evaluation.windows == len(outcomes.rows):
            scores = {name: baseline.f1[1] for name, baseline in evaluation.baselines.items()}
        best |= {name: max(s, best.get(name, s)) for name, s in scores.items() if s is not None}
    return best


def _write_artifacts(comparison: ModelComparison, directory: Path) -> list[Path]:
    from boresight.tools.report.page import plot_fractions

    table_path, plot_path = (
        resolve_writable(directory / f"comparison.{suffix}", "out") for suffix in ("csv", "png")
    )
    directory.mkdir(parents=True, exist_ok=True)
    rows = [
        {"model": model.name, "flight": flight, "score": score}
        for model in comparison.models
        for flight, score in model.by_flight.items()
    ]
    scores = {model.name: model.score for model in comparison.models}
    scores |= {f"{format_baseline_name(k)} (baseline)": v for k, v in comparison.baselines.items()}
    title = f"Paired on {format_count(comparison.flights, 'flight')}"
    figure = plot_fractions(comparison.measure.capitalize(), pd.DataFrame([scores], [""]), title)
    with write_result(plot_path) as temp_path:
        figure.savefig(temp_path, format="png")
    return [write_table(table_path, pd.DataFrame(rows)), plot_path.resolve()]
