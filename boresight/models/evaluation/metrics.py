"""Per-sample metrics of a forecast, including near-field per-axis accuracy and link rates."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from boresight.data.recording import NO_BEAM, Recording
from boresight.data.unreported_beams import estimate_powers
from boresight.data.windows import get_step_offsets
from boresight.models.evaluation.scores import Evaluation, Interval, Scores, compute_flight_interval
from boresight.models.forecast import BeamRanking, RecordingForecast
from boresight.radio.metrics import compute_dba_score, compute_power_loss_db, rank_beams
from boresight.radio.near_field import focal_points_m, focus, rate_bits
from boresight.radio.types import FloatArray, IntArray, TextArray

AXES = ("azimuth", "elevation", "distance")
_BATCH_ROWS = 256


def compute_near_field_metrics(
    recording: Recording, row: IntArray, ranking: BeamRanking, position_m: FloatArray | None
) -> dict[str, FloatArray]:
    """Return one value per predicted row, keyed by the name of its score."""
    assert recording.codebook is not None and recording.beam is not None
    axes, best = recording.codebook.axes, recording.beam[row, 0]
    measures: dict[str, FloatArray] = {}
    ranked, targets = np.unravel_index(ranking.beams, axes), np.unravel_index(best, axes)
    for name, size, indices, target in zip(AXES, axes, ranked, targets, strict=True):
        cells = indices + size * np.arange(len(row))[:, None]
        marginal = np.bincount(cells.ravel(), ranking.probability.ravel(), len(row) * size)
        hit = rank_beams(marginal.reshape(-1, size).astype(float)) == target[:, None]
        measures |= {f"{name}_top{k}": hit[:, :k].any(axis=1).astype(float) for k in (1, 5)}
    if recording.channels is not None:
        measures |= _compute_link_metrics(recording, row, ranking.beams[:, 0], position_m)
    return measures


def _compute_link_metrics(
    recording: Recording, row: IntArray, chosen: IntArray, position_m: FloatArray | None
) -> dict[str, FloatArray]:
    from boresight.data.readers.nf_channels import load_channels

    assert recording.codebook and recording.codebook.grid and recording.beam is not None
    grid, points_m = recording.codebook.grid, focal_points_m(recording.codebook)
    foci_m = {"codebook": points_m[chosen], "best_beam": points_m[recording.beam[row, 0]]}
    foci_m |= {} if position_m is None else {"focused": position_m}
    rates = {name: np.empty(len(row)) for name in [*foci_m, "perfect"]}
    for start in range(0, len(row), _BATCH_ROWS):
        batch = slice(start, start + _BATCH_ROWS)
        channel = load_channels(recording, row[batch])
        rates["perfect"][batch] = np.log2(1 + np.square(np.linalg.norm(channel, axis=1)))
        for name, focus_m in foci_m.items():
            rates[name][batch] = rate_bits(channel, focus(grid, focus_m[batch]))
    best_snr, chosen_snr = (np.exp2(rates[name]) - 1 + 1e-12 for name in ("best_beam", "codebook"))
    loss_db = np.maximum(10 * np.log10(best_snr / chosen_snr), 0)
    return {"loss_db": loss_db} | {f"rate_{name}_bits": rate for name, rate in rates.items()}


@dataclass(frozen=True)
class SampleMetrics:
    """One entry for each labelled step ahead of each window."""

    row: IntArray  # the predicted row
    step: IntArray
    flight: TextArray
    cluster: TextArray  # the unit of confidence intervals; see Recording.cluster
    best: IntArray
    chosen: IntArray
    rank: IntArray  # zero-based rank of the best beam
    ranked_count: int
    measures: dict[str, FloatArray]  # by the name of the score that is their mean

    @classmethod
    def from_forecast(cls, forecast: RecordingForecast) -> Self:
        recording, targets = forecast.recording, forecast.windows.target_rows
        assert recording.beam is not None
        labelled = recording.beam[targets, 0] != NO_BEAM
        row, ranking = targets[labelled], forecast.ranking[labelled]
        best, ranked = recording.beam[row, 0], ranking.beams
        rank = ranking.find_rank(best)
        loss_db: FloatArray = np.full(len(row), np.nan)
        if (power := recording.get_full_powers()) is not None:
            loss_db = compute_power_loss_db(power[row], ranked[:, 0])
        measures: dict[str, Any] = {f"top{k}": rank < k for k in (1, 3, 5)}
        if recording.power_beams is not None and not recording.is_near_field:
            loss_db = compute_power_loss_db(estimate_powers(recording, row), ranked[:, 0])
            bounds = recording.get_power_bounds()
            assert bounds is not None
            measures["loss_db_lower_bound"] = compute_power_loss_db(bounds[row], ranked[:, 0])
        measures |= {"loss_db": loss_db, "log_loss": ranking.compute_log_loss(best)}
        position_m = None if forecast.position_m is None else forecast.position_m[labelled]
        if position_m is not None and (truth_m := recording.reference_position_m) is not None:
            measures["position_mae_m"] = np.abs(position_m - truth_m[row]).sum(axis=1)
            measures["position_error_m"] = np.linalg.norm(position_m - truth_m[row], axis=1)
        if recording.is_near_field:
            measures |= compute_near_field_metrics(recording, row, ranking, position_m)
        else:
            measures["dba"] = compute_dba_score(ranked, best)
        loss_db = measures["loss_db"]
        measures["within_1db"] = np.where(np.isnan(loss_db), np.nan, loss_db <= 1)
        if forecast.sweep_size is not None:
            size = forecast.sweep_size[labelled]
            measures |= {"sweep_set_coverage": rank < size, "sweep_set_size": size}
        step = np.broadcast_to(get_step_offsets(forecast.windows.horizon), targets.shape)[labelled]
        as_floats = {name: values.astype(float) for name, values in measures.items()}
        flight = recording.flight[row]
        cluster = recording.cluster[row]
        ranked_count = ranked.shape[1]
        return cls(row, step, flight, cluster, best, ranked[:, 0], rank, ranked_count, as_floats)

    def count_clusters(self) -> int:
        return len(pd.unique(self.cluster))

    def compute_scores(self) -> Scores:
        return Scores.model_validate(
            {name: compute_finite_mean(v) for name, v in self.measures.items()}
        )

    def compute_scores_by(self, group: IntArray | TextArray) -> dict[Any, Scores]:
        means = pd.DataFrame(self.measures).groupby(group, sort=False).mean()
        rows = means.astype(object).where(means.notna(), None).to_dict("index")
        return {name: Scores.model_validate(row) for name, row in rows.items()}

    def compute_intervals(self) -> dict[str, Interval]:
        measures = self.measures | {f"top{k}": (self.rank < k).astype(float) for k in (2, 4)}
        flight_index = pd.factorize(self.cluster)[0]  # integers group faster than names
        intervals = {
            name: compute_flight_interval(values, flight_index) for name, values in measures.items()
        }
        return {name: interval for name, interval in intervals.items() if interval}

    def count_confusion_pairs(self) -> list[tuple[int, int, int]]:
        """Return (best beam, first choice, count) for each pair that occurred."""
        pairs = Counter(zip(self.best.tolist(), self.chosen.tolist(), strict=True))
        return [(*pair, count) for pair, count in pairs.items()]

    def compute_top_k(self) -> list[float]:
        counts = np.bincount(self.rank, minlength=self.ranked_count)[: self.ranked_count]
        return list((counts.cumsum() / len(self.rank)).tolist())


@dataclass(frozen=True)
class EvaluationResult:
    """A model's forecast, per-sample metrics and summary on labelled flights."""

    forecast: RecordingForecast
    metrics: SampleMetrics
    evaluation: Evaluation
    baseline_metrics: Mapping[str, SampleMetrics]


def compute_finite_mean(values: FloatArray) -> float | None:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None
