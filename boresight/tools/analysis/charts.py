"""The charts of a model's results and of data. Importing this module imports matplotlib."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from boresight.data.recording import Recording
from boresight.errors import BoresightError
from boresight.models.blockage.card import BlockageEvaluation
from boresight.models.evaluation.scores import Evaluation
from boresight.models.outcomes import compute_score
from boresight.tools.analysis.breakdown import DataBreakdown, ModelBreakdown, format_group
from boresight.tools.analysis.features import (
    format_position,
    get_length_unit,
)
from boresight.tools.analysis.scoring import (
    ScoredModel,
)
from boresight.tools.analysis.wording import format_baseline_name
from boresight.tools.report.page import (
    create_chart,
    plot_accuracy,
    plot_confusion_matrix,
    plot_failure_map,
)

type Drawing = tuple[Figure, str]  # the chart, and what it shows in one sentence
_MAX_TOP_K = 10
_MAX_TICK_COUNT = 40
_MAX_LABEL_CHARS = 24
_MAX_HORIZONTAL_CHARS = 75  # of all tick labels together
_MAX_POINT_COUNT = 20_000


def plot_bars(
    x_label: str, y_label: str, shares: pd.Series, title: str, highlighted: str | None = None
) -> Figure:
    """Plot `shares` (0 to 1) in their order. The bar named `highlighted` is always labelled."""
    figure, axes = create_chart(x_label, y_label, title)
    is_highlighted = shares.index == highlighted
    axes.bar(range(len(shares)), shares, color=np.where(is_highlighted, "#c0392b", "#1f5fa8"))
    ticks = range(0, len(shares), -(-len(shares) // _MAX_TICK_COUNT))
    labels = [str(shares.index[tick])[-_MAX_LABEL_CHARS:] for tick in ticks]
    rotation = 90 if sum(map(len, labels)) > _MAX_HORIZONTAL_CHARS else 0
    axes.set_xticks(ticks, labels, rotation=rotation, fontsize=7, parse_math=False)
    for index in np.flatnonzero(is_highlighted):
        label = f"Worst: {str(highlighted)[-_MAX_LABEL_CHARS:]}".replace("$", r"\$")
        axes.plot(index, shares.iloc[index], "v", color="#c0392b", label=label, clip_on=False)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_tracks(recording: Recording, unit: str, title: str) -> Figure:
    """Plot the positions from above, coloured by height if there is one."""
    suffix = f" ({unit})" if unit else ""
    figure, axes = create_chart(f"East{suffix}", f"North{suffix}", title)
    assert recording.valid_position_m is not None
    east, north, height = recording.valid_position_m[:: len(recording) // _MAX_POINT_COUNT + 1].T
    has_height = np.nan_to_num(height).any()
    points = axes.scatter(east, north, 3, height if has_height else None, linewidths=0)
    if has_height:
        figure.colorbar(points, label=f"Height{suffix}")
    if recording.stations_m:
        axes.plot(
            *np.array(recording.stations_m)[:, :2].T,
            "^",
            color="#c0392b",
            markersize=9,
            label="Station",
        )
        axes.legend(frameon=False)
    axes.set_aspect("equal", adjustable="datalim")
    return figure


def draw_group_scores(breakdown: ModelBreakdown) -> Drawing:
    measure, by, worst, best = breakdown.measure, breakdown.by, breakdown.worst, breakdown.best
    scores = pd.Series({group.name: group.score for group in breakdown.groups}, dtype=float)
    title = f"{breakdown.model}: {measure} by {by}"
    label = measure[0].upper() + measure[1:]
    figure = plot_bars(
        by.capitalize(), label, scores, title, worst.name if worst and worst != best else None
    )
    if not (worst and best and breakdown.score is not None):
        return figure, "There is no blockage and no alarm."
    (axes,) = figure.axes
    axes.axhline(breakdown.score, color="#444444", linestyle="--", linewidth=1, label="Overall")
    axes.set_ylim(0, 1.02)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    if len(scores) == 1:
        return figure, str(breakdown)
    return figure, (
        f"The lowest is {format_group(by, worst.name)} with {worst.score:.1%}, and the highest "
        f"{format_group(by, best.name)} with {best.score:.1%}; overall it is {breakdown.score:.1%}."
    )


def draw_steps(scored: ScoredModel, top_k: int) -> Drawing:
    evaluation, outcomes, measure = scored.evaluation, scored.outcomes, scored.format_measure(top_k)
    if isinstance(evaluation, BlockageEvaluation):
        lines = pd.DataFrame({measure: evaluation.scores.f1}, dtype=float).fillna(0)
    else:
        steps = outcomes.samples["step"]
        lines = pd.DataFrame(
            {
                scored.format_measure(k): outcomes.compute_terms(k)["hits"].groupby(steps).mean()
                for k in sorted({1, top_k})
            }
        )
    scores = lines[measure]
    return plot_accuracy("Steps ahead", lines, f"{scored.card.name}: {measure} by step ahead"), (
        f"It is {scores.iloc[0]:.1%} at step {scores.index[0]} and {scores.iloc[-1]:.1%} "
        f"at step {scores.index[-1]}."
    )


def draw_top_k(scored: ScoredModel, top_k: int) -> Drawing:
    evaluation, outcomes = cast(Evaluation, scored.evaluation), scored.outcomes
    counts = range(1, min(max(_MAX_TOP_K, top_k), evaluation.beams) + 1)
    names = {scored.card.name: None} | {
        f"{format_baseline_name(name)} (baseline)": name
        for name in outcomes.list_baselines()
        if name != scored.card.spec.family
    }
    lines = {
        label: {k: compute_score(outcomes.compute_terms(k, name)) for k in counts}
        for label, name in names.items()
    }
    title = f"{scored.card.name}: accuracy by beams probed"
    shares = (
        f"{evaluation.get_top_k_accuracy(k):.1%} with {k}" for k in sorted({1, top_k, counts[-1]})
    )
    return plot_accuracy("Beams probed", pd.DataFrame(lines), title), f"It is {', '.join(shares)}."


def _draw_confusion(scored: ScoredModel, top_k: int) -> Drawing:
    recording, samples = scored.recording, scored.outcomes.samples
    assert recording.beam is not None and recording.codebook is not None
    best = recording.beam[scored.outcomes.rows, 0]
    pairs = [(*pair, n) for pair, n in Counter(zip(best, samples["chosen"], strict=True)).items()]
    title = f"{scored.card.name}: first choice against best beam"
    finding = f"The first choice is the best beam {(samples['rank'] == 0).mean():.1%} of the time."
    return plot_confusion_matrix(pairs, recording.codebook, title), finding


def _draw_failures(scored: ScoredModel, top_k: int) -> Drawing:
    if (failures := scored.build_failure_map(top_k)) is None:
        raise _make_no_positions_error()
    (figure := plot_failure_map(failures, top_k)).axes[0].set_title(
        f"{scored.card.name}: map of top-{top_k} misses"
    )
    if not failures.hotspots:
        return figure, "No place stands out."
    hotspot = failures.hotspots[0]
    position = format_position(scored.recording, hotspot.east, hotspot.north)
    return figure, f"Misses concentrate around {position}, where {hotspot.miss_share:.0%} miss."


def _draw_tracks(recording: Recording, name: str) -> Drawing:
    if (position_m := recording.valid_position_m) is None or np.isnan(position_m).all():
        raise _make_no_positions_error()
    unit = get_length_unit(recording)
    east, north = np.nanmax(position_m[:, :2], axis=0) - np.nanmin(position_m[:, :2], axis=0)
    finding = (
        f"They span {east:.3g}{unit} from west to east and {north:.3g}{unit} from south to north."
    )
    return plot_tracks(recording, unit.strip(), f"{name}: map of the flights"), finding


def _draw_beam_usage(recording: Recording, name: str) -> Drawing:
    breakdown = DataBreakdown.from_recording(recording, "beam")
    counts = pd.Series({int(group.name): group.rows for group in breakdown.groups})
    if not recording.is_near_field:
        counts = counts.reindex(range(counts.index[0], counts.index[-1] + 1), fill_value=0)
    title = f"{name}: how often each beam is the best"
    return plot_bars("Beam", "Share of the rows", counts / counts.sum(), title), str(breakdown)


def _draw_heights(recording: Recording, name: str) -> Drawing:
    breakdown = DataBreakdown.from_recording(recording, "height")
    counts = pd.Series({group.name: group.rows for group in breakdown.groups})
    shares = counts / counts.sum()
    finding = f"The most common height is {shares.idxmax()}, with {shares.max():.0%} of the rows."
    return plot_bars("Height", "Share of the rows", shares, f"{name}: rows by height"), finding


def _make_no_positions_error() -> BoresightError:
    message = "A map needs positions, and the data has too few."
    return BoresightError("missing_column", message, "Plot another kind.", "kind")


BEAM_CHARTS: Mapping[str, Callable[[ScoredModel, int], Drawing]] = {
    "top_k": draw_top_k,
    "confusion": _draw_confusion,
    "map": _draw_failures,
}
DATA_CHARTS: Mapping[str, Callable[[Recording, str], Drawing]] = {
    "map": _draw_tracks,
    "beam_usage": _draw_beam_usage,
    "heights": _draw_heights,
}
