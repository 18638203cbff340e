"""The result of `track`, and its recommendation in plain sentences."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, computed_field
from scipy.special import bdtr

from boresight.control.tracking.scores import DriftInterval, LinkScores, ReplayResult
from boresight.data.formatting import format_count, join_names
from boresight.models.evaluation.scores import Interval, compute_flight_interval
from boresight.radio.link import LinkBudget

CURRENT_SCHEME = "periodic_sweep"
BUDGET_TOLERANCE_DB = 0.03
FAILURE_WITHIN_1DB = 0.95  # a flight fails if fewer of its steps are within 1 dB
_LISTED_FLIGHT_COUNT = 5
_SIGN_TEST_LEVEL = 0.025
BASELINE_LABELS: Mapping[str, str] = {
    "periodic_sweep": "Periodic sweep (current scheme)",
    "full_sweep": "Sweep at every step, averaged",
    "neighbours_3": "Nearest neighbouring beams",
    "neighbours_5": "Wider neighbouring beams",
    "filtered_neighbours": "Neighbouring beams, averaged",
    "fixed_subset": "Best fixed set of beams",
    "predictor": "Prediction without probes",
}


class Assumptions(BaseModel):
    error_db: float
    offset_share: float
    report_beams: int | None
    delay_steps: int
    max_probes: int | None
    switch_cost_db: float
    max_report_age_steps: int | None
    fixed_probes: bool
    sweep_period_steps: int
    bandwidth_mhz: float
    snr_db: float
    outage_snr_db: float
    probe_us: float
    step_s: float
    is_step_assumed: bool
    beam_count: int

    def describe_reports(self) -> str:
        error = f"have {self.error_db:g} dB of error" if self.error_db else "are exact"
        size = f", hold the best {self.report_beams} beams" if self.report_beams else ""
        delay = f"{self.delay_steps} step{'s' * (self.delay_steps > 1)} later"
        return f"Reports {error}{size} and take effect {delay if self.delay_steps else 'at once'}."


class CurvePoint(BaseModel):
    budget: float
    beams_per_step: float
    loss_db: float
    within_1db: float
    throughput_mbps: float


class FlightScores(BaseModel):
    flight: str
    steps: int
    loss_db: float
    within_1db: float
    outage: float
    current_loss_db: float = Field(description="Of the current scheme.")
    worst_index: str = Field(description="The row whose choice lost the most.")
    has_failed: bool


class TrackResult(LinkScores):
    verdict: Literal["use_tracker", "keep_current", "inconclusive"]
    throughput_gain_interval_mbps: Interval | None = Field(description="Over the current scheme.")
    flight_count: int
    better_flight_count: int = Field(description="With more throughput than the current scheme.")
    model: str
    budget: float
    recommended_budget: float
    assumptions: Assumptions
    learned_error_db: float = Field(description="The tracker's estimate of the random error.")
    steps: int
    split: str
    simulated: bool
    baselines: dict[str, LinkScores]
    curve: list[CurvePoint] = Field(description="The tracker at several budgets.")
    worst_flights: list[FlightScores]
    plot: Path
    report: Path
    artifacts: list[Path] = Field(description="The files that were written.")
    drift: list[DriftInterval] = Field(description="When GPS and the probes disagreed.")
    can_adapt: bool = Field(description="Whether `adapt` takes this model.")
    warnings: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def recommendation(self) -> str:
        budget = f"a budget of {self.recommended_budget:g} probes a step"
        return {
            "use_tracker": f"Use the tracker, with {budget}.",
            "keep_current": "Keep the current periodic sweep: it gives more throughput.",
            "inconclusive": "These flights do not show whether the tracker beats the current "
            f"periodic sweep. Record more flights, or try it with {budget}.",
        }[self.verdict]

    def list_findings(self) -> list[str]:
        """Return the sentences that support the recommendation."""
        current, period = self.baselines[CURRENT_SCHEME], self.assumptions.sweep_period_steps
        lines = [
            f"With {self.beams_per_step:.1f} probes a step, the tracker loses "
            f"{format_db(self.loss_db)} dB of signal against the best beam. The current scheme, a "
            f"full sweep every {f'{period} steps' if period > 1 else 'step'}, uses "
            f"{current.beams_per_step:.1f} probes a step and loses "
            f"{format_db(current.loss_db)} dB.",
            f"Estimated throughput is {self.throughput_mbps:,.0f} Mbit/s against "
            f"{current.throughput_mbps:,.0f}, and the link is down {self.outage:.1%} of the time "
            f"against {current.outage:.1%}.",
        ]
        best = min(self.baselines, key=lambda name: self.baselines[name].loss_db)
        if (rival := self.baselines[best]).loss_db < self.loss_db:
            lines.append(
                f'The method "{BASELINE_LABELS[best]}" loses less, {format_db(rival.loss_db)} dB, '
                f"with {rival.beams_per_step:.1f} probes a step."
            )
        if failed := [item.flight for item in self.worst_flights if item.has_failed]:
            lines.append(f"It does worst on flight{'s' * (len(failed) > 1)} {join_names(failed)}.")
        return lines

    def describe_drift(self) -> list[str]:
        if not self.drift:
            return []
        longest = max(self.drift, key=lambda episode: episode.steps)
        return [
            f"Drift: GPS and the probes disagreed for {sum(s.steps for s in self.drift):,} steps, "
            f"longest in flight {longest.flight} from row {longest.first_index}, by "
            f"{longest.bias_beams:g} beams. If it lasts, check the GPS, then "
            f"{'adapt or ' if self.can_adapt else ''}retrain the model."
        ]

    def describe_data(self) -> str:
        source = "Simulated" if self.simulated else "Measured"
        flights = format_count(self.flight_count, "held-out flight")
        return f"{source} data, {self.steps:,} steps of {flights}."

    def __str__(self) -> str:
        conditions = f"{self.assumptions.describe_reports()} {self.describe_data()}"
        lines = [self.recommendation, *self.list_findings(), conditions, *self.describe_drift()]
        return "\n".join([*lines, *self.warnings, f"Report: {self.report}"])


def format_db(value_db: float) -> str:
    return f"{value_db:.3f}" if value_db < 0.1 else f"{value_db:.2f}"


def compare_runs(run: ReplayResult, current: ReplayResult, link: LinkBudget) -> dict[str, Any]:
    """Return the verdict and its evidence: the paired throughput gain, and the flights that gain.

    A few flights of unequal length give a wide interval even if all gain, so a sign test counts.
    """
    gain_mbps = run.compute_throughput_mbps(link) - current.compute_throughput_mbps(link)
    low, high = (interval := compute_flight_interval(gain_mbps, run.recording.cluster)) or (0, 0)
    by_flight = pd.Series(gain_mbps).groupby(run.recording.cluster).mean().dropna()
    better_count, worse_count = int((by_flight > 0).sum()), int((by_flight < 0).sum())
    p_value = bdtr(min(better_count, worse_count), better_count + worse_count, 0.5)
    is_consistent = np.sign(better_count - worse_count) == np.sign(mean := np.nanmean(gain_mbps))
    verdict = "inconclusive"
    if low > 0 or high < 0 or (is_consistent and p_value < _SIGN_TEST_LEVEL):
        verdict = "use_tracker" if mean > 0 else "keep_current"
    return {
        "verdict": verdict,
        "throughput_gain_interval_mbps": interval,
        "flight_count": len(by_flight),
        "better_flight_count": better_count,
    }


def select_budget(curve: Sequence[CurvePoint]) -> float:
    """Return the smallest budget whose loss is within BUDGET_TOLERANCE_DB of the lowest."""
    limit_db = min(point.loss_db for point in curve) + BUDGET_TOLERANCE_DB
    return min(point.budget for point in curve if point.loss_db <= limit_db)


def find_worst_flights(
    run: ReplayResult, current: ReplayResult, link: LinkBudget
) -> list[FlightScores]:
    columns = {
        "loss_db": run.loss_db,
        "within_1db": run.loss_db <= 1,
        "outage": link.is_outage(run.level_db),
        "current_loss_db": current.loss_db,
    }
    flights = pd.DataFrame(columns).dropna().groupby(pd.Series(run.recording.flight))
    table = flights.mean().assign(steps=flights.size())
    table["worst_index"] = run.recording.index[flights["loss_db"].idxmax()]
    table["has_failed"] = (table["within_1db"] < FAILURE_WITHIN_1DB) | (
        table["loss_db"] > table["current_loss_db"]
    )
    worst = table.sort_values(["has_failed", "loss_db"], ascending=False)[:_LISTED_FLIGHT_COUNT]
    return [*map(FlightScores.model_validate, worst.reset_index(names="flight").to_dict("records"))]
