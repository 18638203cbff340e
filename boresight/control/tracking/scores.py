"""Scores a replay: the beam chosen in one row is served `delay_steps` later, and scored there."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import BaseModel, Field

from boresight.data.recording import Recording
from boresight.models.evaluation.metrics import compute_finite_mean
from boresight.models.evaluation.scores import Interval, compute_flight_interval
from boresight.radio.link import LinkBudget
from boresight.radio.metrics import compute_power_loss_db, to_db
from boresight.radio.types import BoolArray, FloatArray, IntArray

TOP_K = 5


class LinkScores(BaseModel):
    beams_per_step: float = Field(description="Mean probes, full sweeps included.")
    overhead: float = Field(description="beams_per_step as a share of the codebook.")
    loss_db: float = Field(description="Mean loss of the served beam against the best.")
    within_1db: float
    top1: float = Field(description="How often the served beam is the best.")
    top3: float | None = Field(description="How often the best beam is among the first 3 choices.")
    top5: float | None
    loss_p50_db: float
    loss_p90_db: float
    loss_p95_db: float
    loss_p99_db: float
    switches_per_step: float
    outage: float = Field(description="The share of steps under the outage threshold.")
    throughput_mbps: float = Field(description="Estimated from the link budget.")
    full_sweeps: int
    intervals: dict[str, Interval] = Field(description="95%, with flights as clusters.")


@dataclass(frozen=True)
class ReplayResult:
    """Each array has one value per row of `recording`; a score is NaN if its row is not scored."""

    recording: Recording
    delay_steps: int
    served: IntArray  # chosen after this row's report
    probe_counts: IntArray
    ranked: IntArray | None = None  # (rows, TOP_K)
    alarm: BoolArray | None = None
    bias_beams: FloatArray | None = None
    error_db: FloatArray | None = None

    @cached_property
    def _power(self) -> FloatArray:
        power = self.recording.get_full_powers()
        assert power is not None
        return power

    def _score_choices(self, values: FloatArray) -> FloatArray:
        """Move `values` from the rows of serving to the rows of choosing, within each flight."""
        segment, scores = self.recording.segment, np.full(len(self.served), np.nan)
        rows = np.flatnonzero(segment[self.delay_steps :] == segment[: -self.delay_steps or None])
        scores[rows] = values[rows + self.delay_steps]
        return scores

    def _compute_loss_db(self, beams: IntArray) -> FloatArray:
        delayed = np.roll(beams, self.delay_steps)
        return self._score_choices(compute_power_loss_db(self._power, delayed))

    @cached_property
    def loss_db(self) -> FloatArray:
        return self._compute_loss_db(self.served)

    @cached_property
    def level_db(self) -> FloatArray:
        return self._score_choices(to_db(self._power.max(axis=1))) - self.loss_db

    def compute_throughput_mbps(self, link: LinkBudget) -> FloatArray:
        return link.compute_throughput_bps(self.level_db, self.probe_counts.astype(float)) / 1e6

    def compute_scores(self, link: LinkBudget) -> LinkScores:
        loss_db, beam_count = self.loss_db, self._power.shape[1]

        def mask_unscored(values: BoolArray) -> FloatArray:
            return np.where(np.isnan(loss_db), np.nan, values)

        metrics = {
            "beams_per_step": self.probe_counts.astype(float),
            "loss_db": loss_db,
            "within_1db": mask_unscored(loss_db <= 1),
            "top1": mask_unscored(loss_db == 0),
            "outage": mask_unscored(link.is_outage(self.level_db)),
            "throughput_mbps": self.compute_throughput_mbps(link),
        }
        top_k: dict[str, float | None] = {"top3": None, "top5": None}
        if self.ranked is not None:
            is_best = np.array([self._compute_loss_db(beams) == 0 for beams in self.ranked.T])
            top_k = {
                f"top{k}": compute_finite_mean(mask_unscored(is_best[:k].any(axis=0)))
                for k in (3, 5)
            }
        is_switch = (np.diff(self.served) != 0)[np.diff(self.recording.segment) == 0]
        bounds = {
            name: compute_flight_interval(values, self.recording.cluster)
            for name, values in metrics.items()
        }
        return LinkScores(
            **{name: compute_finite_mean(values) for name, values in metrics.items()},
            **top_k,
            **{f"loss_p{p}_db": float(np.nanpercentile(loss_db, p)) for p in (50, 90, 95, 99)},
            overhead=self.probe_counts.mean() / beam_count,
            switches_per_step=is_switch.sum() / max(len(is_switch), 1),
            full_sweeps=int((self.probe_counts == beam_count).sum()),
            intervals={name: bound for name, bound in bounds.items() if bound},
        )


class DriftInterval(BaseModel):
    flight: str
    first_index: str
    last_index: str
    steps: int
    bias_beams: float


def find_drift_intervals(run: ReplayResult) -> list[DriftInterval]:
    """Return each contiguous interval of drift alarms within a flight."""
    recording = run.recording
    assert run.alarm is not None and run.bias_beams is not None
    labels = np.cumsum(np.diff(run.alarm * (recording.segment + 1), prepend=0) != 0)
    intervals = [np.flatnonzero(labels == label) for label in np.unique(labels[run.alarm])]
    return [
        DriftInterval(
            flight=recording.flight[rows[0]],
            first_index=recording.index[rows[0]],
            last_index=recording.index[rows[-1]],
            steps=len(rows),
            bias_beams=round(float(np.median(run.bias_beams[rows])), 1),
        )
        for rows in intervals
    ]
