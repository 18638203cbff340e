"""Measured explanations of why one group of samples scores under the others.

A feature explains as much of the gap as its values in the group cost the other samples. That is
an association, not proof of a cause, and correlated features explain the same part of the gap.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from boresight.data.formatting import format_count
from boresight.models.outcomes import compute_score
from boresight.radio.types import BoolArray
from boresight.tools.analysis.features import Grouping, get_length_unit
from boresight.tools.analysis.scoring import ScoredModel

_QUANTILE_COUNT = 10
_MIN_BIN_WEIGHT = 30
_MIN_EXPLAINED = 0.02
_MIN_EFFECT_SIZE = 0.5  # the difference of means, in standard deviations
_MIN_ONE_SIDED_SHARE = 0.8
_MIN_MISS_COUNT = 10
# By feature: the phrases for a lower and a higher mean (None: no plausible cause), and a format.
_PHRASES: Mapping[str, tuple[str | None, str | None, str]] = {
    "training_distance_m": (None, "farther from the training positions", "{:.2g}{unit}"),
    "beam_training_rows": ("beams that are rare in training", None, "{:,.0f} rows"),
    "gps_fault": (None, "more GPS faults", "{:.0%}"),
    "height_m": ("lower height", "greater height", "{:.0f}{unit}"),
    "range_m": ("closer to the station", "farther from the station", "{:.0f}{unit}"),
    "speed_m_per_s": ("lower speed", "higher speed", "{:.1f} m/s"),
    "level_db": ("weaker signal", None, "{:.1f} dB"),
    "blocked": (None, "more blockage", "{:.0%}"),
}


class Cause(BaseModel):
    feature: str
    value: float = Field(description="The feature's mean in the group.")
    value_elsewhere: float
    explained: float = Field(description="The part of the score's gap that it accounts for.")
    text: str


def find_causes(
    scored: ScoredModel, terms: pd.DataFrame, is_group: BoolArray, by: Grouping
) -> list[Cause]:
    """Return the causes of the low score of `is_group`, a group of kind `by`, the largest first."""
    score, other_score = compute_score(terms[is_group]), compute_score(terms[~is_group])
    if score is None or other_score is None or score >= other_score:
        return []
    causes, unit = [], get_length_unit(scored.recording)
    for name, (lower, higher, template) in _PHRASES.items():
        is_label = name == "blocked" and not scored.outcomes.has_beams
        if name not in scored.features or is_label or name == f"{by}_m":
            continue
        values = scored.features[name]
        inside, outside = values[is_group].mean(), values[~is_group].mean()
        phrase = higher if inside > outside else lower
        if not (phrase and abs(inside - outside) > _MIN_EFFECT_SIZE * values.std()):
            continue
        explained = min(other_score - _predict_score(values, terms, is_group), other_score - score)
        if explained >= _MIN_EXPLAINED:
            texts = [template.format(value, unit=unit) for value in (inside, outside)]
            text = f"{phrase} ({texts[0]} against {texts[1]})"
            fields = {"value": inside, "value_elsewhere": outside, "explained": explained}
            causes.append(Cause(feature=name, text=text, **fields))
    if not scored.outcomes.has_beams:
        causes += _find_alarm_errors(scored, is_group, other_score - score)
    elif by != "beam":  # a single beam's misses are one-sided by regression to the mean
        causes += _find_beam_offset(scored, terms, is_group, other_score - score, by)
    return sorted(causes, key=lambda cause: -cause.explained)


def _predict_score(values: pd.Series, terms: pd.DataFrame, is_group: BoolArray) -> float:
    """Return the group's score if its samples did as well as others with similar `values`.

    A bin that hardly occurs outside the group is scored on all its samples.
    """
    edges = np.unique(values.quantile(np.linspace(0, 1, _QUANTILE_COUNT + 1)))
    bins = np.where(values.isna(), -1, np.searchsorted(edges, values))
    everywhere, elsewhere = (
        terms.groupby(bins).sum(),
        terms.mul(~is_group, axis=0).groupby(bins).sum(),
    )
    sums = elsewhere.where(elsewhere["weight"] >= _MIN_BIN_WEIGHT, everywhere, axis=0)
    weights = everywhere["weight"] - elsewhere["weight"]
    return float((weights * sums["hits"] / sums["weight"]).sum() / weights.sum())


def measure_beam_offset(scored: ScoredModel, terms: pd.DataFrame, mask: BoolArray) -> float:
    """Return the median error [beams] of the misses in `mask` if most have one sign, else 0."""
    assert scored.recording.beam is not None
    error = scored.outcomes.samples["chosen"] - scored.recording.beam[scored.outcomes.rows, 0]
    error = error[mask & (terms["hits"] == 0)]
    if scored.recording.is_near_field or len(error) < _MIN_MISS_COUNT:
        return 0.0
    is_one_sided = max((error > 0).mean(), (error < 0).mean()) >= _MIN_ONE_SIDED_SHARE
    return float(error.median()) if is_one_sided else 0.0


def format_beam_offset(offset: float) -> str:
    return f"{format_count(round(abs(offset)), 'beam')} too {'high' if offset > 0 else 'low'}"


def _find_beam_offset(
    scored: ScoredModel, terms: pd.DataFrame, is_group: BoolArray, gap: float, by: Grouping
) -> list[Cause]:
    """One-sided misses explain their excess over the other side's."""
    if not (offset := measure_beam_offset(scored, terms, is_group)):
        return []
    assert scored.recording.beam is not None
    error = scored.outcomes.samples["chosen"] - scored.recording.beam[scored.outcomes.rows, 0]
    excess = abs((np.sign(error) * (1 - terms["hits"]))[is_group].mean())
    may_be_bias = "gps" in scored.card.spec.inputs and by in ("flight", "day")
    text = f"its misses are consistently {format_beam_offset(offset)}"
    return [
        Cause(
            feature="beam_offset",
            value=offset,
            value_elsewhere=measure_beam_offset(scored, terms, ~is_group),
            explained=min(excess, gap),
            text=text + ", as with a GPS bias or a turned array" * may_be_bias,
        )
    ]


def _find_alarm_errors(scored: ScoredModel, is_group: BoolArray, gap: float) -> list[Cause]:
    samples = scored.outcomes.samples
    is_missed, is_false = (
        samples["blocked"] & ~samples["alarm"],
        samples["alarm"] & ~samples["blocked"],
    )
    missed_count, false_count = int(is_missed[is_group].sum()), int(is_false[is_group].sum())
    is_error = is_missed | is_false
    return [
        Cause(
            feature="alarm_errors",
            value=is_error[is_group].mean(),
            value_elsewhere=is_error[~is_group].mean(),
            explained=gap,
            text=f"{format_count(missed_count, 'missed blocked step')} and "
            f"{format_count(false_count, 'false alarm')}",
        )
    ]
