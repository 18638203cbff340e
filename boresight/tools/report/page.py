"""The self-contained HTML evaluation report, and its headless matplotlib charts."""

import base64
import io
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from boresight.data.recording import Recording
from boresight.data.summary import summarize_recording
from boresight.models.card import BeamCard
from boresight.models.evaluation.metrics import EvaluationResult
from boresight.models.evaluation.verdict import TopKVerdict
from boresight.radio.codebook import Codebook
from boresight.tools.report.failures import FailureMap

_COLOURS = ("#1f5fa8", "#d9822b", "#2e8b57", "#8a56ac", "#777777", "#c0392b")


def create_chart(x_label: str, y_label: str, title: str = "") -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.6, 4.2), dpi=140, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label, title=title)
    axes.set_prop_cycle(color=_COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_lines(x_label: str, y_label: str, lines: pd.DataFrame, title: str = "") -> Figure:
    """Plot each column of `lines` against the integer index, from y = 0."""
    figure, axes = create_chart(x_label, y_label, title)
    axes.plot(lines, "o-", label=list(lines.columns))
    axes.set(xticks=lines.index, ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    return figure


def plot_accuracy(x_label: str, lines: pd.DataFrame, title: str = "") -> Figure:
    (axes,) = (figure := plot_lines(x_label, "Accuracy", lines, title)).axes
    axes.set_ylim(0, 1.02)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_fractions(y_label: str, fractions: pd.DataFrame, title: str) -> Figure:
    """Plot `fractions` (0 to 1) as bars, with a group per row and a series per column."""
    figure, axes = create_chart("", y_label, title)
    group_count, series_count = fractions.shape
    width = 0.8 / series_count
    for index, (series, values) in enumerate(fractions.astype(float).items()):
        positions = np.flatnonzero(values.notna()) - 0.4 + width * (index + 0.5)
        bars = axes.bar(positions, values.dropna(), width, label=str(series).replace("_", " "))
        axes.bar_label(bars, fmt=lambda value: f"{100 * value:.0f}", fontsize=7)
    axes.set_xticks(range(group_count), fractions.index, fontsize=8)
    axes.set_ylim(0, 1.08)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=min(series_count, 3), frameon=False, fontsize=8)
    return figure


def plot_confusion_matrix(
    pairs: Sequence[tuple[int, int, int]], codebook: Codebook, title: str = ""
) -> Figure:
    """Plot (best, predicted, count) `pairs`, normalised by row; in the near field, by azimuth."""
    beam_count, stride = codebook.axes[0], codebook.size // codebook.axes[0]
    unit = "'s azimuth" * (stride > 1)
    figure, axes = create_chart(f"First choice{unit}", f"Best beam{unit}", title)
    counts = np.zeros((beam_count, beam_count))
    for best, predicted, count in pairs:
        counts[best // stride, predicted // stride] += count
    edges = (codebook.first_beam - 0.5, codebook.first_beam + beam_count - 0.5)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    norm = PowerNorm(0.6, 0, 1)
    image = axes.imshow(fractions, "Blues", norm, origin="lower", extent=(*edges, *edges))
    figure.colorbar(image, format=PercentFormatter(1), label="Share of the best beam's steps")
    return figure


def plot_failure_map(failures: FailureMap, top_k: int) -> Figure:
    unit = f" ({failures.unit})" if failures.unit else ""
    figure, axes = create_chart(f"East{unit}", f"North{unit}")
    miss_rate = np.ma.masked_invalid(failures.miss_rate.T)
    mesh = axes.pcolormesh(*failures.edges, miss_rate, cmap="YlOrRd", vmin=0, vmax=1)
    axes.plot(*failures.training_points.T, ".", color="#444444", markersize=1, alpha=0.25)
    for number, hotspot in enumerate(failures.hotspots, 1):
        box = {"boxstyle": "circle", "facecolor": "white"}
        axes.text(hotspot.east, hotspot.north, str(number), ha="center", va="center", bbox=box)
    if failures.has_station:
        axes.plot(0, 0, "^", color=_COLOURS[0], markersize=10, label="Station")
        axes.legend(frameon=False)
    axes.set_aspect("equal", adjustable="datalim")
    figure.colorbar(mesh, format=PercentFormatter(1), label=f"Top-{top_k} misses")
    return figure


TEMPLATES = Environment(
    loader=PackageLoader("boresight.tools.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_report(
    card: BeamCard,
    recording: Recording,
    result: EvaluationResult,
    verdict: TopKVerdict | None,
    top_k: int = 3,
    failures: FailureMap | None = None,
) -> str:
    """Return the HTML report. failures: the map of `result` at `top_k`, if already built."""
    evaluation = result.evaluation
    failures = failures or FailureMap.from_evaluation(card, recording, result, top_k)
    by_step = {
        f"top-{k}": {
            step: getattr(scores, f"top{k}") for step, scores in evaluation.by_step.items()
        }
        for k in (1, 3, 5)
    }
    codebook = result.forecast.recording.codebook
    assert codebook is not None
    return TEMPLATES.get_template("report.html").render(
        card=card,
        data=summarize_recording(recording),
        same_data=card.fingerprint == recording.fingerprint,
        evaluation=evaluation,
        verdict=verdict,
        top_k=top_k,
        failures=failures,
        written=datetime.now(UTC),
        step_chart=to_data_url(plot_accuracy("Steps ahead", pd.DataFrame(by_step))),
        confusion_chart=to_data_url(
            plot_confusion_matrix(result.metrics.count_confusion_pairs(), codebook)
        ),
        map_chart=to_data_url(plot_failure_map(failures, top_k)) if failures else None,
    )


def to_data_url(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
