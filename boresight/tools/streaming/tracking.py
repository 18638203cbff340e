"""Streaming tools: the tracker for one drone or a fleet (as columns), and the forecaster."""

from typing import Annotated, Any

from pydantic import Field

from boresight.control.forecaster import Forecaster
from boresight.control.tracking.fleet import Fleet
from boresight.control.tracking.settings import LiveSettings
from boresight.control.tracking.tracker import Tracker
from boresight.data.recording import Sensor
from boresight.errors import BoresightError
from boresight.tools.base import Arguments, Tool, tool
from boresight.tools.streaming.sessions import (
    MAX_DRONES,
    DroneArguments,
    EndReply,
    Id,
    LiveReply,
    PowerArguments,
    ReplyStep,
    Row,
    SessionPool,
    ValidatedReply,
)

MAX_FLEETS = 16
MAX_FLEET_SIZE = 10_000
_SESSION_FIELDS = {"model", "budget", *LiveSettings.model_fields}
Ids = Annotated[list[Id], Field(max_length=MAX_FLEET_SIZE)]
# Text passes the schema, so that one drone's malformed value does not fail the other drones' step.
ColumnValues = list[float | Annotated[str, Field(max_length=64)] | None]


class FleetArguments(Arguments):
    fleet: Id = Field(description="Your id for the fleet.")


class FixesArguments(FleetArguments, LiveSettings):
    model: str
    drones: Ids = Field(description="Those that take part in this step. A new id joins.")
    fixes: dict[str, ColumnValues] = Field(
        description="Their positions in the training data's own columns and units, such as "
        '{"lat": [33.3111], "lon": [-111.8923], "height_ft": [31.5]}; null without a fix.'
    )
    budget: float = Field(3.2, ge=1, allow_inf_nan=False, description="For each drone, a step.")
    new_flights: Ids = Field([], description="Forget where these drones were.")
    leaving: Ids = Field([], description="Forget these drones.")


class FleetPowerArguments(FleetArguments):
    powers: ColumnValues = Field(
        description="Of each proposed beam, in order and in power_unit; null if unreported."
    )
    step: ReplyStep = None


class FleetReply(LiveReply):
    drones: list[str]
    beams: list[int] = Field(description="One for each entry of drones.")
    rejected_inputs: dict[str, dict[str, str]] = Field(
        description="By drone and input: why it was ignored in this step."
    )


class FleetProposeReply(FleetReply):
    step: int = Field(description="Pass it to fleet_observe.")


class FleetObserveReply(FleetReply):
    drifting: list[str] = Field(description="The drones whose GPS and probes disagree.")


def create_fleet_tools() -> list[Tool[Any, Any]]:
    fleets: SessionPool[Fleet] = SessionPool(MAX_FLEETS, kind="fleet")

    @tool(name="fleet_propose", changes_state=True)
    def propose_beams(arguments: FixesArguments) -> FleetProposeReply:
        """Begin a step of live tracking for many drones: the beams to probe for each."""
        config = arguments.model_dump(include=_SESSION_FIELDS)
        with fleets.acquire_session(arguments.fleet, config, lambda: Fleet(**config)) as fleet:
            remaining = set(fleet.drones).difference(arguments.leaving)
            if len(remaining.union(arguments.drones)) > MAX_FLEET_SIZE:
                message = f"A fleet holds at most {MAX_FLEET_SIZE:,} drones."
                fix = "Name those that have landed under leaving, or use another fleet."
                raise BoresightError("too_many_drones", message, fix, "drones")
            fleet.leave(arguments.leaving)
            fleet.reset(arguments.new_flights)
            probes = fleet.propose({**arguments.fixes, "drone": arguments.drones})
            return FleetProposeReply(
                drones=probes.drone.tolist(),
                beams=probes.beam.tolist(),
                step=probes.step,
                version=fleet.version,
                rejected_inputs=probes.rejected_inputs,
            )

    @tool(name="fleet_observe", changes_state=True)
    def observe_powers(arguments: FleetPowerArguments) -> FleetObserveReply:
        """End a fleet's step: from the probed beams' powers, each drone's beam to serve."""
        with fleets.acquire_session(arguments.fleet) as fleet:
            served = fleet.observe(arguments.powers, arguments.step)
            return FleetObserveReply(
                drones=served.drone.tolist(),
                beams=served.beam.tolist(),
                drifting=served.drone[served.drifting].tolist(),
                version=fleet.version,
                rejected_inputs=served.rejected_inputs,
            )

    @tool(name="fleet_end", changes_state=True)
    def end_session(arguments: FleetArguments) -> EndReply:
        """Forget a fleet and all its drones."""
        return fleets.end_session(arguments.fleet)

    return [propose_beams, observe_powers, end_session]


class ProposeArguments(DroneArguments, LiveSettings):
    model: str
    fix: Row | None = Field(
        description="The position in the training data's own columns and units, such as "
        '{"lat": 33.3111, "lon": -111.8923, "height_ft": 31.5}, and the paths of any "camera", '
        '"lidar" and "radar" files on the server; null without any.'
    )
    budget: float = Field(3.2, ge=1, allow_inf_nan=False, description="Mean beams probed a step.")
    new_flight: bool = Field(False, description="Forget where the drone was.")


class ProposeReply(ValidatedReply):
    beams: list[int] = Field(description="To probe now.")
    step: int = Field(description="Pass it to track_observe.")


class ObserveReply(ValidatedReply):
    beam: int = Field(description="To serve on.")
    drifting: bool = Field(description="GPS and the probes disagree, or either stays unusable.")
    error_db: float = Field(description="The reports' measurement error, as learned so far.")


def create_tracker_tools() -> list[Tool[Any, Any]]:
    trackers: SessionPool[Tracker] = SessionPool(MAX_DRONES)

    @tool(name="track_propose", changes_state=True)
    def propose_beams(arguments: ProposeArguments) -> ProposeReply:
        """Begin a step of live tracking: the beams to probe. Then call track_observe."""
        config = arguments.model_dump(include=_SESSION_FIELDS)
        with trackers.acquire_session(
            arguments.drone, config, lambda: Tracker(**config)
        ) as tracker:
            if arguments.new_flight:
                tracker.reset()
            return ProposeReply(
                beams=tracker.propose(arguments.fix),
                step=tracker.step,
                version=tracker.version,
                rejected_inputs=tracker.rejected_inputs,
            )

    @tool(name="track_observe", changes_state=True)
    def observe_powers(arguments: PowerArguments) -> ObserveReply:
        """End a step of live tracking: from the probed beams' powers, the beam to serve."""
        with trackers.acquire_session(arguments.drone) as tracker:
            return ObserveReply(
                beam=tracker.observe(arguments.powers, arguments.step),
                drifting=tracker.drifting,
                error_db=round(tracker.error_db, 2),
                version=tracker.version,
                rejected_inputs=tracker.rejected_inputs,
            )

    @tool(name="track_end", changes_state=True)
    def end_session(arguments: DroneArguments) -> EndReply:
        """Forget a drone's tracker."""
        return trackers.end_session(arguments.drone)

    return [propose_beams, observe_powers, end_session]


class ForecastArguments(DroneArguments):
    model: str
    frame: Row | None = Field(
        description="The position in the training data's own columns and units, and the paths of "
        'any "camera", "lidar" and "radar" files on the server.'
    )
    sweep: dict[int, float] = Field({}, description="If it reads sweeps: linear power by beam.")
    inputs: tuple[Sensor, ...] = Field((), description="Fewer sensors than the model can use.")
    time_s: float | None = Field(None, allow_inf_nan=False, description="On any steady clock.")
    served_beam: int | None = Field(
        None, description="The best beam in the previous reply's first sweep set; widens the sets."
    )
    new_flight: bool = Field(False, description="Forget the earlier readings.")


class ForecastReply(ValidatedReply):
    """Each list has one entry for each step ahead."""

    inputs: tuple[Sensor, ...] = Field(description="The sensors used. With none, sweep all beams.")
    beams: list[list[int]] = Field(description="The likeliest first.")
    chances: list[list[float]] = Field(description="That each of those beams is the best.")
    sweep_sets: list[list[int]] = Field(description="Hold the best beam 95% of the time.")
    position_m: list[list[float]] | None = Field(description="If it predicts trajectories.")
    lacking: dict[Sensor, str] = Field(description="Why each other sensor was not used.")


def create_forecast_tools() -> list[Tool[Any, Any]]:
    forecasters: SessionPool[Forecaster] = SessionPool(MAX_DRONES)

    @tool(name="forecast_step", changes_state=True)
    def forecast_beams(arguments: ForecastArguments) -> ForecastReply:
        """Give a beam model one drone's newest readings, for its beams on the next steps."""
        config = arguments.model, arguments.inputs
        with forecasters.acquire_session(
            arguments.drone, config, lambda: Forecaster(*config)
        ) as forecaster:
            if arguments.new_flight:
                forecaster.reset()
            forecast = forecaster.step(
                arguments.frame,
                sweep=arguments.sweep,
                time_s=arguments.time_s,
                served_beam=arguments.served_beam,
            )
        return ForecastReply(
            inputs=forecast.inputs,
            beams=forecast.beams.tolist(),
            chances=forecast.chances.astype(float).round(4).tolist(),
            sweep_sets=forecast.sweep_sets,
            position_m=None if forecast.position_m is None else forecast.position_m.tolist(),
            lacking=dict(forecast.lacking),
            rejected_inputs=dict(forecast.rejected_inputs),
            version=forecast.version,
        )

    @tool(name="forecast_end", changes_state=True)
    def end_session(arguments: DroneArguments) -> EndReply:
        """Forget a drone's readings."""
        return forecasters.end_session(arguments.drone)

    return [forecast_beams, end_session]
