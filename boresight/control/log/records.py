"""The log's record types. Stations are one-based, and beams are numbered as in the user's data."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from boresight.data.recording import Sensor
from boresight.models.beam_shapes import BeamShapes
from boresight.models.policies.handover import HandoverDecision, HandoverState, LinkReading, Rule
from boresight.models.policies.routing import Route, Subset

Source = Literal["live", "replayed", "simulated"]
IncidentKind = Literal["sensor_fault", "no_sensor", "blockage", "failure", "drift"]


def get_utc_now() -> datetime:
    return datetime.now(UTC)


def format_local_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S}"


class RunRecord(BaseModel):
    """One run of a control loop: the settings that are constant across its steps."""

    id: int = 0
    started: AwareDatetime = Field(default_factory=get_utc_now)
    source: Source
    data: str | None = Field(None, description="The recording, unless the frames are live.")
    drone: str = ""
    model: str
    version: int
    step_s: float | None
    sensors: Subset = Field((), description="Those of the model's that this run may use.")
    stations_m: list[tuple[float, float, float]] = Field([], description="Empty when unknown.")
    beam_shapes: list[BeamShapes] = Field(
        [], description="For each station and beam, its centre and width in degrees."
    )
    budget: float = Field(description="Mean beams probed a step at each station.")
    flagged_limit: float = Field(description="The share of flagged frames that degrades a sensor.")
    rule: Rule
    routes: list[tuple[Subset, Route]] = Field(description="For each set of degraded sensors.")


class SensorStatus(BaseModel):
    usable: bool
    state: str = Field(
        description="The monitor's word, or excluded, persistent, failing or unused."
    )
    reason: str = ""
    flagged_share: float = Field(0.0, description="Of the last few frames.")


def list_degraded(sensors: Mapping[Sensor, SensorStatus]) -> Subset:
    return tuple(
        s for s, status in sensors.items() if not status.usable and status.state != "unused"
    )


class LinkStatus(BaseModel):
    """One station at one step."""

    level_db: float | None = Field(None, description="What the handover rule compared.")
    estimated: bool = Field(False, description="The level is 3GPP path loss, not a measurement.")
    p_blocked: tuple[float, ...] = Field((), description="For each step ahead; none if unknown.")
    from_history: bool = Field(False, description="They come from past blockages' durations.")
    is_overridden: bool = Field(
        False, description="The agent missed a pass's initial blockage; p_blocked is from training."
    )
    blocked_steps: int = Field(0, description="How long the present blockage has lasted.")
    forecast: list[list[int]] = Field([], description="The 3 likeliest beams, by step ahead.")
    probed_db: dict[int, float | None] = Field({}, description="By beam; null if a probe failed.")

    @property
    def reading(self) -> LinkReading:
        is_as_tuned = not (self.estimated or self.from_history or self.is_overridden)
        return LinkReading(self.level_db, self.p_blocked, is_as_tuned)


class StepRecord(BaseModel):
    index: int | str
    degraded: Subset
    beam_sensors: Subset
    blockage_sensors: Subset
    beams: list[int] = Field(
        description="Probed at the serving station, or without probing the next step's sweep set."
    )
    full_sweep: bool
    p_blocked: float | None = Field(description="Of the serving link on the next step.")
    station: int = Field(description="Serving now; a handover takes effect on the next step.")
    handover: bool
    latency_ms: float = Field(0.0, description="From the frame's arrival to the decision.")

    source: Source
    run: int
    number: int = Field(description="Within the run, from 1.")
    at: AwareDatetime = Field(default_factory=get_utc_now)
    time_s: float | None = Field(None, description="The recording's own clock.")
    serving_beam: int | None = Field(description="The strongest probed; null if none was heard.")
    sweep_reason: str | None = None
    position_m: tuple[float, float, float] | None
    files: dict[Sensor, str] = Field(description="The readings that came as paths.")
    sensors: dict[Sensor, SensorStatus]
    links: list[LinkStatus]
    decision: HandoverDecision | None = Field(description="About the best other station.")
    rule_state: HandoverState = Field(
        description="The rule's memory before; its stations count from 0."
    )
    fallbacks: list[str] = Field(description="What failed in this step, and why.")
    alarm: str | None = Field(None, description="Set only on the step that opens an incident.")

    @property
    def probe_count(self) -> int:
        return sum(len(link.probed_db) for link in self.links)


class Incident(BaseModel):
    """One continuous occurrence of a fault, blockage, failure or drift."""

    run: int
    first_step: int = Field(description="The number of its first step in that run.")
    kind: IncidentKind
    subject: str = Field(description="The sensor, station or part.")
    detail: str
    source: Source
    drone: str
    began: AwareDatetime
    last_seen: AwareDatetime
    steps: int = 0
    is_open: bool = True


class Exclusion(BaseModel):
    """An operator's temporary exclusion of a sensor."""

    sensor: Sensor
    reason: str
    since: AwareDatetime
    until: AwareDatetime
