"""Short phrases that the results' texts share. They hold no raw key and no server path."""

from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from boresight.data.formatting import join_names
from boresight.models.blockage.card import BlockageEvaluation, EnwarEvaluation
from boresight.models.evaluation.scores import Evaluation

_BASELINE_NAMES: Mapping[str, str] = {
    "nearest": "nearest neighbours",
    "kalman": "Kalman filter",
    "last_sweep": "last full sweep",
    "most_frequent": "most frequent beams",
    "same_as_now": "current link state",
}


def format_source(source: str) -> str:
    """Return the file or directory names in `source`, without their parent directories."""
    return " + ".join(PureWindowsPath(path).name or path for path in source.split(" + "))


def format_baseline_name(name: str) -> str:
    return _BASELINE_NAMES.get(name, name.replace("_", " "))


def format_baseline_score(name: str, score: float) -> str:
    cost = " (costs a sweep every step)" if name == "last_sweep" else ""
    return f"{format_baseline_name(name)} {score:.1%}{cost}"


def format_points(difference: float) -> str:
    """Format the magnitude of a difference of two shares, in percentage points."""
    return f"{100 * abs(difference):.1f} points"


def format_split(evaluation: Evaluation | BlockageEvaluation) -> str:
    return evaluation.split + " (simulated data)" * evaluation.simulated


def describe_scores(evaluation: Evaluation | BlockageEvaluation) -> str:
    """Return a predicate for a model's name: its main scores and split, then its baselines'."""
    scores: dict[str, float | None]
    if isinstance(evaluation, BlockageEvaluation):
        own, measure = evaluation.scores, "F1"
        if own.f1[1] is None:
            return f"has no F1: there is no blockage and no alarm in {format_split(evaluation)}."
        text = (
            f"has a blockage F1 of {own.f1[1]:.1%} one step ahead, on {format_split(evaluation)}."
        )
        if own.recall[1] is not None and own.precision[1] is not None:
            text += (
                f" It warns of {own.recall[1]:.0%} of blocked steps, and "
                f"{own.precision[1]:.0%} of its alarms are right."
            )
        if evaluation.derived_labels:
            text += " The labels are derived from powers."
        scores = {name: baseline.f1[1] for name, baseline in evaluation.baselines.items()}
    else:
        beams, measure = evaluation.scores, "top-3"
        text = (
            f"has a top-1 accuracy of {beams.top1:.1%}, top-3 {beams.top3:.1%} and top-5 "
            f"{beams.top5:.1%}, on {format_split(evaluation)}."
        )
        if beams.loss_db is not None:
            estimated = "an estimated " * (beams.loss_db_lower_bound is not None)
            text += f" Its first choice loses {estimated}{beams.loss_db:.2f} dB."
        if beams.position_error_m is not None:
            text += f" Its positions are {beams.position_error_m:.2f} m off."
        blockage = evaluation.blockage if isinstance(evaluation, EnwarEvaluation) else None
        if blockage and blockage.scores.f1[1] is not None:
            text += f" Its blockage F1 is {blockage.scores.f1[1]:.1%}."
        scores = {name: baseline.top3 for name, baseline in evaluation.baselines.items()}
    baselines = [
        format_baseline_score(name, score) for name, score in scores.items() if score is not None
    ]
    return text + f" Baselines in {measure}: {join_names(baselines)}." * bool(baselines)


def format_table(heading: str, items: Sequence[Any], columns: Mapping[str, tuple[str, str]]) -> str:
    """Tabulate `items` by `name`. columns: title to attribute and format. Omits empty ones."""
    names = [heading, *(item.name for item in items)]
    lines = [name.ljust(max(map(len, names))) for name in names]
    for title, (attribute, template) in columns.items():
        values = [getattr(item, attribute) for item in items]
        if any(value is not None for value in values):
            cells = [title, *("-" if value is None else template.format(value) for value in values)]
            width = 2 + max(map(len, cells))
            lines = [line + cell.rjust(width) for line, cell in zip(lines, cells, strict=True)]
    return "\n".join(lines)
