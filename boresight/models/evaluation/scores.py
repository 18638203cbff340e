"""Scores, their measurement conditions, and confidence intervals.

The intervals are cluster-robust, because the windows of one flight are strongly correlated.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, computed_field
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit

from boresight.data.formatting import join_names
from boresight.data.recording import Sensor
from boresight.radio.types import FloatArray, IntArray, TextArray

Interval = tuple[float, float]


def _make_optional_field(description: str = "") -> Any:
    return Field(None, description=description, exclude_if=lambda value: value is None)


class Scores(BaseModel):
    """Means over all windows and steps ahead. Shares run from 0 to 1."""

    top1: float
    top3: float
    top5: float
    loss_db: float | None = Field(description="Of the first choice; null without powers.")
    loss_db_lower_bound: float | None = _make_optional_field(
        "Only with partial reports, from which loss_db and within_1db are estimates."
    )
    within_1db: float | None
    dba: float | None = _make_optional_field("Distance-based accuracy of the ITU 2022 challenge.")
    log_loss: float
    sweep_set_coverage: float | None = None
    sweep_set_size: float | None = None
    position_mae_m: float | None = _make_optional_field("Absolute errors summed over x, y and z.")
    position_error_m: float | None = _make_optional_field("Straight-line distance from the truth.")
    azimuth_top1: float | None = _make_optional_field()
    azimuth_top5: float | None = _make_optional_field()
    elevation_top1: float | None = _make_optional_field()
    elevation_top5: float | None = _make_optional_field()
    distance_top1: float | None = _make_optional_field()
    distance_top5: float | None = _make_optional_field()
    rate_codebook_bits: float | None = _make_optional_field("bit/s/Hz through the first choice.")
    rate_best_beam_bits: float | None = _make_optional_field("Through the codebook's best beam.")
    rate_focused_bits: float | None = _make_optional_field("Focused on the predicted position.")
    rate_perfect_bits: float | None = _make_optional_field("With perfect channel knowledge.")


def format_score_table(rows: dict[str, Scores]) -> str:
    has_powers = any(row.loss_db is not None for row in rows.values())
    has_positions = any(row.position_mae_m is not None for row in rows.values())
    width = max(15, *map(len, rows))
    lines = [f"{'':{width}}  top-1  top-3  top-5"]
    lines[0] += "  loss dB  within 1 dB" * has_powers + "  position MAE m" * has_positions
    for name, row in rows.items():
        link = "" if row.loss_db is None else f" {row.loss_db:8.2f} {row.within_1db:12.1%}"
        link += "" if row.position_mae_m is None else f" {row.position_mae_m:15.2f}"
        lines.append(f"{name:{width}} {row.top1:6.1%} {row.top3:6.1%} {row.top5:6.1%}{link}")
    return "\n".join(lines)


class FlightCoverage(BaseModel):
    flight: str
    sweep_set_coverage: float


class Evaluation(BaseModel):
    scores: Scores
    intervals: dict[str, Interval] = Field(description="95%, with flights as clusters.")
    baselines: dict[str, Scores]
    baseline_intervals: dict[str, dict[str, Interval]]
    modes: dict[str, Scores] = Field(description="The same weights with fewer sensors.")
    by_step: dict[int, Scores]
    by_flight: dict[str, Scores]
    top_k: list[float] = Field(description="Top-1, top-2 and so on.")
    modes_top_k: dict[str, list[float]]
    split: str
    windows: int
    inputs: tuple[Sensor, ...]
    beams: int
    history: int
    horizon: int
    step_s: float | None
    simulated: bool
    fingerprint: str
    warnings: list[str]

    @computed_field(description="The flight on which the sweep set held the best beam least often.")  # type: ignore[prop-decorator]
    @property
    def worst_flight(self) -> FlightCoverage | None:
        coverages = [
            FlightCoverage(flight=flight, sweep_set_coverage=scores.sweep_set_coverage)
            for flight, scores in self.by_flight.items()
            if scores.sweep_set_coverage is not None
        ]
        return min(coverages, key=lambda item: item.sweep_set_coverage, default=None)

    def get_top_k_accuracy(self, top_k: int) -> float:
        return self.top_k[min(top_k, len(self.top_k)) - 1]

    def __str__(self) -> str:
        lines = [format_score_table({"model": self.scores, **self.modes, **self.baselines})]
        spans = [
            f"{name.replace('top', 'top-')} {low:.1%} to {high:.1%}"
            for name, (low, high) in self.intervals.items()
            if name in ("top1", "top3")
        ]
        if spans:
            lines.append(f"95% intervals: {', '.join(spans)}.")
        if (bound_db := self.scores.loss_db_lower_bound) is not None:
            lines.append(
                f"The reports omit the weaker beams, so the loss is an estimate; it is at least "
                f"{bound_db:.2f} dB. Top-k counts only the labelled one of tied beams."
            )
        if worst := self.worst_flight:
            lines.append(
                f"The sweep set of {self.scores.sweep_set_size:.1f} beams held the best one "
                f"{self.scores.sweep_set_coverage:.1%} of the time, and "
                f"{worst.sweep_set_coverage:.1%} on its worst flight, {worst.flight}."
            )
        return "\n".join(filter(None, [*lines, self.rates, self.conditions, *self.warnings]))

    @property
    def rates(self) -> str | None:
        if (scores := self.scores).rate_focused_bits is None:
            return None
        return (
            f"Rate in bit/s/Hz: {scores.rate_codebook_bits:.2f} through the first choice, "
            f"{scores.rate_best_beam_bits:.2f} through the codebook's best, "
            f"{scores.rate_focused_bits:.2f} focused on the predicted position, "
            f"{scores.rate_perfect_bits:.2f} with perfect channel knowledge."
        )

    @property
    def conditions(self) -> str:
        ahead = f"1 to {self.horizon} steps ahead" if self.horizon else "the current beam"
        interval = f" of {self.step_s:.3g} s" if self.step_s else ""
        return (
            f"{'Simulated' if self.simulated else 'Measured'} data, {self.beams} beams, {ahead} "
            f"from {self.history} steps{interval} of {join_names(self.inputs)}; "
            f"{self.windows:,} windows of {self.split}."
        )


CONFIDENCE = 0.95
# A few flights can agree by chance, so a proportion's intraclass correlation has a lower bound.
_MIN_INTRACLASS_CORRELATION = 0.03


def compute_flight_interval(
    values: FloatArray, flight: TextArray | IntArray, confidence: float = CONFIDENCE
) -> Interval | None:
    """Return the confidence interval of the mean of `values`, or None for under two flights.

    NaN is skipped. The variance is the delete-one-flight jackknife, and the degrees of freedom
    come from Kish's effective flight count, so that one long flight does not count as many.
    Values of 0 and 1 get the Korn-Graubard interval, other non-negative values a gamma upper
    bound, and the rest Student's t interval.
    """
    is_finite = np.isfinite(values)
    values, flight_index = values[is_finite], pd.factorize(flight[is_finite])[0]
    sums, counts = np.bincount(flight_index, values), np.bincount(flight_index)
    if (flight_count := len(counts)) < 2:
        return None
    mean, tail = float(values.mean()), (1 - confidence) / 2
    jackknife_means = (sums.sum() - sums) / (len(values) - counts)
    variance = (flight_count - 1) * float(np.square(jackknife_means - mean).mean())
    effective_flight_count = len(values) ** 2 / float(np.square(counts).sum())
    t_quantile = float(stdtrit(max(effective_flight_count - 1, 1), 1 - tail))
    inflation = float(t_quantile / ndtri(1 - tail)) ** 2

    if ((values == 0) | (values == 1)).all():
        inverse_size = max(
            variance / (mean * (1 - mean)) if 0 < mean < 1 else 0.0,
            _MIN_INTRACLASS_CORRELATION / effective_flight_count,
            1 / len(values),
        )
        return _compute_clopper_pearson(mean, 1 / (inverse_size * inflation), tail)
    margin = t_quantile * math.sqrt(variance)
    if values.min() < 0 or not variance:
        return mean - margin, mean + margin
    shape = mean**2 / (variance * inflation)
    return max(mean - margin, 0.0), float(mean * gammaincinv(shape + 1, 1 - tail) / shape)


def _compute_clopper_pearson(proportion: float, sample_size: float, tail: float) -> Interval:
    successes, failures = proportion * sample_size, (1 - proportion) * sample_size
    low = betaincinv(successes, failures + 1, tail) if successes else 0.0
    high = betaincinv(successes + 1, failures, 1 - tail) if failures else 1.0
    return float(low), float(high)


def estimate_additional_flights(
    score: float, interval: Interval, target: float, flight_count: int
) -> int | None:
    """Estimate the extra flights for `interval` to exclude `target`; None past 1,000 in all."""
    margin = score - interval[0] if score >= target else interval[1] - score
    required = flight_count * (margin / max(abs(score - target), 1e-9)) ** 2
    return max(math.ceil(required) - flight_count, 1) if required <= 1000 else None
