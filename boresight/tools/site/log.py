"""Tools for a site's operator: read the log, explain a step, and exclude a sensor."""

from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from boresight.control.log.explanation import describe_step, find_mismatches
from boresight.control.log.outbox import get_outbox_directory, send_orphaned_outboxes
from boresight.control.log.records import (
    Exclusion,
    Incident,
    Source,
    StepRecord,
    format_local_time,
    get_utc_now,
)
from boresight.control.log.store import SiteLog
from boresight.data.recording import Sensor
from boresight.errors import BoresightError
from boresight.models.store import ModelStore
from boresight.tools.base import Arguments, tool


class SiteArguments(Arguments):
    model: str = Field(description="The stored model that serves the site.")

    def open_log(self) -> SiteLog:
        # A site on another host has its log here, but maybe not its model.
        if self.model not in SiteLog.list_sites():
            ModelStore().read_card(
                self.model
            ).require_beams()  # a mistyped name must not start an empty log
        return SiteLog(self.model)


class LogArguments(SiteArguments):
    since: datetime | None = Field(None, description="Local time, unless it has a zone.")
    until: datetime | None = None
    source: Source | None = None
    limit: int = Field(10, ge=1, le=1000, description="The newest so many of each list.")


class SiteStatus(BaseModel):
    latest: StepRecord | None
    age_s: float | None
    handovers: list[StepRecord]
    incidents: list[Incident] = Field(description="Other than blockages, which are routine.")
    exclusions: list[Exclusion]
    narrowed: bool = Field(False, description="Whether a period or a source was asked for.")

    def __str__(self) -> str:
        lines = [
            "No logged step fits that period or source." if self.narrowed else "No step is logged."
        ]
        if last := self.latest:
            lines = [
                f"The last step was {self.age_s:,.0f} s ago, on {last.source} data: station "
                f"{last.station}, degraded sensors: {', '.join(last.degraded) or 'none'}."
            ]
        lines += [
            f"{format_local_time(i.since)} {i.sensor} ignored until {format_local_time(i.until)}"
            for i in self.exclusions
        ]
        lines += [
            f"{format_local_time(i.began)} {i.detail} "
            f"({i.steps} step{'s' * (i.steps != 1)}{', open' * i.is_open}; {i.source})"
            for i in self.incidents
        ]
        lines += [
            f"{format_local_time(step.at)} Handover from station "
            f"{step.station} to {step.decision.target} "
            f"(run {step.run}, row {step.index}; {step.source})"
            for step in self.handovers
            if step.decision
        ]
        return "\n".join(lines)


@tool(name="site_status", changes_state=False)
def get_site_status(arguments: LogArguments) -> SiteStatus:
    """The control loop's latest step, handovers and incidents, and the sensors being ignored."""
    filters = arguments.model_dump(include={"since", "until", "source"})
    with arguments.open_log() as log:
        if not log.path:
            send_orphaned_outboxes(log, get_outbox_directory(log.name))
        latest = next(iter(log.get_steps(**filters, limit=1)), None)
        incidents = [
            incident
            for kind in ("sensor_fault", "no_sensor", "failure", "drift")
            for incident in log.get_incidents(**filters, kind=kind, limit=arguments.limit)
        ]
        return SiteStatus(
            latest=latest,
            age_s=(get_utc_now() - latest.at).total_seconds() if latest else None,
            handovers=log.get_steps(**filters, handover=True, limit=arguments.limit),
            incidents=sorted(incidents, key=lambda item: item.began)[-arguments.limit :],
            exclusions=log.get_exclusions(),
            narrowed=any(filters.values()),
        )


class ExplainArguments(SiteArguments):
    at: datetime | None = Field(None, description="The last step up to this time; default: now.")
    run: int | None = Field(None, ge=1, lt=2**63)
    index: int | str | None = Field(None, description="The row, as the data names it.")
    handover: bool = Field(False, description="Only steps that handed over.")


class StepExplanation(BaseModel):
    sentences: list[str]
    differences: list[str] = Field(description="Decisions that the logged inputs do not give.")
    step: StepRecord

    def __str__(self) -> str:
        mismatch = f"Derived again, these differ from the log: {', '.join(self.differences)}."
        return "\n".join([*self.sentences, *[mismatch] * bool(self.differences)])


@tool(name="explain_step", changes_state=False)
def explain_step(arguments: ExplainArguments) -> StepExplanation:
    """Why the control loop did what it did at a step, derived again from the step's inputs."""
    with arguments.open_log() as log:
        keys = arguments.model_dump(include={"run", "index"})
        steps = log.get_steps(
            **keys, until=arguments.at, handover=arguments.handover or None, limit=1
        )
        if not steps:
            message = f'The log of "{arguments.model}" holds no such step.'
            raise BoresightError("no_step", message, "`boresight site status` shows what it holds.")
        (step,), (run,) = steps, log.get_runs(steps[0].run)
    return StepExplanation(
        sentences=describe_step(step, run), differences=find_mismatches(step, run), step=step
    )


class SensorArguments(SiteArguments):
    sensor: Sensor
    also: tuple[Sensor, ...] = Field((), description="Further sensors.")


class IgnoreArguments(SensorArguments):
    minutes: float = Field(60, gt=0, le=1e6, description="After which it is used again.")
    reason: str = Field("", max_length=200)


class ExclusionList(BaseModel):
    exclusions: list[Exclusion] = Field(description="All that are now in force.")

    def __str__(self) -> str:
        lines = [
            f"The {i.sensor} is ignored until {format_local_time(i.until)}."
            for i in self.exclusions
        ]
        return "\n".join(lines) or "No sensor is ignored."


@tool(name="ignore_sensor", changes_state=True)
def ignore_sensor(arguments: IgnoreArguments) -> ExclusionList:
    """Keep the site's control loops off a sensor for a while, within a second."""
    with arguments.open_log() as log:
        for sensor in (arguments.sensor, *arguments.also):
            log.exclude_sensor(sensor, timedelta(minutes=arguments.minutes), arguments.reason)
        return ExclusionList(exclusions=log.get_exclusions())


@tool(name="restore_sensor", changes_state=True)
def restore_sensor(arguments: SensorArguments) -> ExclusionList:
    """Undo ignore_sensor. The sensor is used again if it is healthy."""
    with arguments.open_log() as log:
        for sensor in (arguments.sensor, *arguments.also):
            log.restore_sensor(sensor)
        return ExclusionList(exclusions=log.get_exclusions())
