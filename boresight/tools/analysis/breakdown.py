"""The `breakdown` tool: a model's results, or the statistics of data, by group."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from boresight.data.formatting import format_count, join_names
from boresight.data.recording import Recording
from boresight.errors import BoresightError
from boresight.models.outcomes import compute_score
from boresight.tools.analysis.causes import Cause, find_causes
from boresight.tools.analysis.features import (
    Grouping,
    assign_groups,
    compute_row_features,
    get_length_unit,
)
from boresight.tools.analysis.scoring import (
    DEFAULT_TOP_K,
    ScoredModel,
    TopK,
    make_missing_input_error,
)
from boresight.tools.analysis.wording import format_source, format_split, format_table
from boresight.tools.base import tool
from boresight.tools.models import OptionalDataArguments

_MIN_RANKED_ROWS = 10  # in a smaller cell, band or beam, the worst score is noise
_MAX_LISTED_GROUPS = 5
_MAX_LISTED_CAUSES = 2
_LISTED_BEAM_COUNT = 3


class BreakdownArguments(OptionalDataArguments):
    by: Grouping = Field("flight", description="What to group by.")
    model: str | None = Field(None, description="Without one, the data's own statistics.")
    top_k: TopK = DEFAULT_TOP_K
    group: str | None = Field(None, description="Describe this flight, day or beam.")


def format_group(by: Grouping, name: str) -> str:
    if by in ("place", "height"):
        return f"around {name}" if by == "place" else name
    return name if name.lower().startswith((by, "stretch")) else f"{by} {name}"


class GroupScore(BaseModel):
    name: str
    score: float | None = Field(description="Null for blockage without any blocked step or alarm.")
    rows: int
    predictions: int
    top1: float | None = None
    loss_db: float | None = None
    features: dict[str, float] = Field(description="Means, such as height and speed.")


class ModelBreakdown(BaseModel):
    model: str
    by: Grouping
    measure: str
    score: float | None = Field(description="Over all groups.")
    worst: GroupScore | None
    best: GroupScore | None
    selected: GroupScore | None = Field(description="The one that `group` names.")
    causes: list[Cause] = Field(description="Of the selected group's low score, or the worst's.")
    groups: list[GroupScore]
    split: str

    @classmethod
    def from_scored(
        cls, scored: ScoredModel, by: Grouping, top_k: int, selected_name: str | None = None
    ) -> Self:
        recording, samples = scored.recording, scored.outcomes.samples
        row_groups = assign_groups(recording, compute_row_features(recording), by)
        group = row_groups.iloc[scored.outcomes.rows].reset_index(drop=True)
        terms = scored.outcomes.compute_terms(top_k)
        means = scored.features.drop(columns="beam").groupby(group).mean()
        groups = []
        for name, part in samples.join(terms).groupby(group):
            fields: dict[str, Any] = {"rows": part["row"].nunique(), "predictions": len(part)}
            if scored.outcomes.has_beams:
                fields["top1"] = (part["rank"] == 0).mean()
                fields["loss_db"] = _to_optional(part["loss_db"].mean())
            features = means.loc[[name]].iloc[0].dropna().to_dict()
            groups.append(
                GroupScore(name=str(name), score=compute_score(part), features=features, **fields)
            )
        # Only blocked steps and alarms are evidence about F1.
        sizes = samples["row"].where(terms["weight"] > 0).groupby(group).nunique()
        ranked = [item for item in groups if item.score is not None]
        large = [item for item in ranked if sizes[item.name] >= _MIN_RANKED_ROWS]
        if by not in ("flight", "day") and len(large) > 1:
            ranked = large
        worst = min(ranked, key=lambda item: (item.score, -sizes[item.name]), default=None)
        selected = _find_group(groups, by, selected_name)
        subject = selected or worst
        return cls(
            model=scored.card.name,
            by=by,
            measure=scored.format_measure(top_k),
            score=compute_score(terms),
            worst=worst,
            best=max(ranked, key=lambda item: (item.score, sizes[item.name]), default=None),
            selected=selected,
            causes=find_causes(scored, terms, np.asarray(group == subject.name), by)
            if subject
            else [],
            groups=groups,
            split=format_split(scored.evaluation),
        )

    def __str__(self) -> str:
        subject = self.selected or self.worst
        if not (subject and self.best) or subject.score is None:
            return f"{self.model} has no {self.measure} there: there is no blockage and no alarm."
        name, score = format_group(self.by, subject.name), f"{subject.score:.1%}"
        if len(self.groups) == 1:
            return (
                f"There is only one {self.by}, where {self.model} has a {self.measure} of {score}."
            )
        if self.selected:
            text = f"For {name}, {self.model} has a {self.measure} of {score}"
        else:
            text = (
                f"The worst {self.by} for {self.model} is {name}, with a {self.measure} of {score}"
            )
        text += f" over {format_count(subject.rows, 'row')}, against {self.score:.1%} overall."
        if self.causes:
            causes = "; ".join(cause.text for cause in self.causes[:_MAX_LISTED_CAUSES])
            text += f" Measured reasons: {causes}."
        elif self.score is not None and subject.score < self.score:
            text += " No measured feature explains it."
        best_name = format_group(self.by, self.best.name)
        return f"{text} The best is {best_name}, with {self.best.score:.1%}."

    def format_details(self) -> str:
        columns = {self.measure: ("score", "{:.1%}"), "top-1": ("top1", "{:.1%}")}
        columns |= {"loss dB": ("loss_db", "{:.2f}"), "rows": ("rows", "{:,}")}
        return f"{format_table(self.by, self.groups, columns)}\nScored on {self.split}."


class BeamUsage(BaseModel):
    beam: int
    share: float = Field(description="Of the labelled rows.")


class GroupStatistics(BaseModel):
    name: str
    rows: int
    flights: int
    duration_s: float | None
    min_height_m: float | None
    mean_height_m: float | None
    max_height_m: float | None
    mean_speed_m_per_s: float | None
    max_speed_m_per_s: float | None
    max_range_m: float | None = Field(description="From the first station.")
    mean_level_db: float | None = Field(description="Of the best beam, in the data's power unit.")
    blocked_share: float | None
    gps_fault_share: float | None
    most_used_beams: list[BeamUsage]

    @classmethod
    def from_features(cls, name: str, rows: pd.DataFrame) -> Self:
        """rows: `compute_row_features`, with each row's `flight` and `duration_s`."""
        values = {
            "duration_s": rows["duration_s"].sum(min_count=1),
            "min_height_m": rows["height_m"].min(),
            "mean_height_m": rows["height_m"].mean(),
            "max_height_m": rows["height_m"].max(),
            "mean_speed_m_per_s": rows["speed_m_per_s"].mean(),
            "max_speed_m_per_s": rows["speed_m_per_s"].max(),
            "max_range_m": rows["range_m"].max(),
            "mean_level_db": rows["level_db"].mean(),
            "blocked_share": rows["blocked"].mean(),
            "gps_fault_share": rows["gps_fault"].mean(),
        }
        shares = rows["beam"].value_counts(normalize=True).head(_LISTED_BEAM_COUNT)
        return cls(
            name=name,
            rows=len(rows),
            flights=rows["flight"].nunique(),
            most_used_beams=[BeamUsage(beam=beam, share=share) for beam, share in shares.items()],
            **{key: _to_optional(value) for key, value in values.items()},
        )

    def describe_size(self) -> str:
        size = format_count(self.rows, "row")
        if self.duration_s is None:
            return size
        if self.duration_s < 120:
            return f"{size}, {self.duration_s:.0f} s"
        return f"{size}, {self.duration_s / 60:.1f} minutes"

    def describe_features(self, length_unit: str) -> str:
        parts = []
        if self.max_height_m is not None:
            parts.append(
                f"Heights {round(self.min_height_m or 0)} to {self.max_height_m:.0f}{length_unit} "
                f"(mean {self.mean_height_m:.0f})."
            )
        if self.max_speed_m_per_s is not None:
            parts.append(
                f"Speed {self.mean_speed_m_per_s:.1f} m/s on average, "
                f"{self.max_speed_m_per_s:.1f} at most."
            )
        if self.most_used_beams:
            beams = (f"{item.beam} ({item.share:.0%})" for item in self.most_used_beams)
            parts.append(f"Most used beams: {join_names(beams)}.")
        if self.mean_level_db is not None:
            parts.append(f"Mean level {self.mean_level_db:.1f} dB.")
        if self.blocked_share is not None:
            parts.append(f"Blocked {self.blocked_share:.1%} of the time.")
        return " ".join(parts)


class DataBreakdown(BaseModel):
    data: str
    by: Grouping
    total: GroupStatistics
    selected: GroupStatistics | None = Field(description="The one that `group` names.")
    groups: list[GroupStatistics]
    length_unit: str = Field(description='Empty if the coordinates may be scaled; otherwise "m".')
    simulated: bool

    @classmethod
    def from_recording(
        cls, recording: Recording, by: Grouping, selected_name: str | None = None
    ) -> Self:
        features = compute_row_features(recording)
        rows = features.assign(flight=recording.flight, duration_s=np.nan)
        if recording.time_s is not None:
            is_contiguous = np.diff(recording.segment, prepend=-1) == 0
            rows["duration_s"] = np.diff(recording.time_s, prepend=0) * is_contiguous
        groups = [
            GroupStatistics.from_features(str(name), part)
            for name, part in rows.groupby(assign_groups(recording, features, by))
        ]
        return cls(
            data=format_source(recording.source),
            by=by,
            total=GroupStatistics.from_features("all", rows),
            selected=_find_group(groups, by, selected_name),
            groups=groups,
            length_unit=get_length_unit(recording).strip(),
            simulated=recording.simulated,
        )

    def __str__(self) -> str:
        total, unit = self.total, f" {self.length_unit}".rstrip()
        if group := self.selected:
            text = (
                f"In {self.data}, {format_group(self.by, group.name)} has {group.describe_size()}."
            )
            return f"{text} {group.describe_features(unit)}".strip()
        if self.by == "beam":
            return self._describe_beams()
        count = format_count(len(self.groups), "height band" if self.by == "height" else self.by)
        text = f"{self.data} has {count} ({total.describe_size()}{', simulated' * self.simulated})."
        if len(self.groups) > 1 and self.by in ("flight", "day"):
            text += f" {self._describe_extremes()}"
        elif len(self.groups) > 1:
            largest = max(self.groups, key=lambda group: group.rows)
            name, share = format_group(self.by, largest.name), largest.rows / total.rows
            text += f" The most common is {name}, with {share:.0%} of the rows."
        return f"{text} {total.describe_features(unit)}".strip()

    def _describe_beams(self) -> str:
        groups = sorted(self.groups, key=lambda group: -group.rows)
        row_count = sum(group.rows for group in groups)
        beams = (
            f"{item.name} ({item.rows / row_count:.1%})" for item in groups[:_MAX_LISTED_GROUPS]
        )
        return (
            f"The most used beams in {self.data} are {join_names(beams)}. Of the "
            f"{format_count(len(groups), 'beam')} in use, the rarest is {groups[-1].name}, with "
            f"{format_count(groups[-1].rows, 'row')}."
        )

    def _describe_extremes(self) -> str:
        by_length = sorted(self.groups, key=lambda group: group.duration_s or group.rows)
        extremes = [
            f"{adjective} is {format_group(self.by, group.name)} ({group.describe_size()})"
            for adjective, group in (("longest", by_length[-1]), ("shortest", by_length[0]))
        ]
        for adjective, field in (("highest", "max_height_m"), ("fastest", "max_speed_m_per_s")):
            if (peak := getattr(self.total, field)) is not None:
                group = max(self.groups, key=lambda group: getattr(group, field) == peak)
                extremes.append(f"{adjective} {format_group(self.by, group.name)}")
        return f"The {', the '.join(extremes)}."

    def format_details(self) -> str:
        columns = {"rows": ("rows", "{:,}"), "seconds": ("duration_s", "{:,.0f}")}
        columns |= {"height": ("mean_height_m", "{:.1f}"), "m/s": ("mean_speed_m_per_s", "{:.1f}")}
        columns |= {"level dB": ("mean_level_db", "{:.1f}"), "blocked": ("blocked_share", "{:.1%}")}
        return format_table(self.by, self.groups, columns)


def _to_optional(value: float) -> float | None:
    return None if pd.isna(value) else float(value)


def _find_group[Group: (GroupScore, GroupStatistics)](
    groups: Sequence[Group], by: Grouping, name: str | None
) -> Group | None:
    if name is None:
        return None
    for group in groups:
        if name.strip().casefold() in (group.name.casefold(), f"{by} {group.name}".casefold()):
            return group
    fix = f"Name one of: {', '.join(group.name for group in groups[:10])}."
    raise BoresightError("unknown_group", f"There is no {by} {name[:60]!r}.", fix, "group")


@tool(name="breakdown", changes_state=False)
def build_breakdown(arguments: BreakdownArguments) -> ModelBreakdown | DataBreakdown:
    """Find the worst and best flight, day, place, height or beam, and why.

    Without a model, it gives the data's statistics: durations, heights, speeds and most used beams.
    """
    if arguments.model:
        scored = ScoredModel.from_arguments(arguments, arguments.model)
        return ModelBreakdown.from_scored(scored, arguments.by, arguments.top_k, arguments.group)
    if not arguments.data:
        raise make_missing_input_error("breakdown")
    return DataBreakdown.from_recording(arguments.load_recording(), arguments.by, arguments.group)
