"""The live control loop: sensor health, routing, probes, agents, handover and logging."""

import gc
import math
import os
import time
from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np

from boresight.control.frontend import FrameReader, SensorFrame, make_dummy_readings
from boresight.control.inference import AgentForecast, AgentRunner
from boresight.control.links import LinkMonitor
from boresight.control.log.explanation import apply_handover_rule
from boresight.control.log.records import LinkStatus, RunRecord, Source, StepRecord, list_degraded
from boresight.control.log.store import SiteLog
from boresight.control.log.writer import FailureGuard, StepRecorder, collect_alarms
from boresight.control.memory import IncidentHistory
from boresight.control.tracking.settings import require_budget
from boresight.control.tracking.station import MeasurePowers, StationTracker
from boresight.control.versions import VersionWatcher
from boresight.data.recording import MAX_GAP_S, Sensor
from boresight.errors import BoresightError
from boresight.models.enwar.bundle import Enwar
from boresight.models.health.monitor import DEGRADATION_THRESHOLD, FlagHysteresis, HealthMonitor
from boresight.models.policies.handover import HandoverState, RuleName
from boresight.models.store import ModelStore
from boresight.models.training.splits import HELD_OUT_FOLD
from boresight.radio.types import FloatArray


def warm_up_bundle(enwar: Enwar) -> None:
    """Run every component once on noise, so that no live step waits for imports or compilation."""
    noise, live = make_dummy_readings(), enwar.live
    for station in range(1, 1 + len(enwar.stations)):
        enwar.predict_station(station, [live.encode("gps", noise["gps"])])
    guard = FailureGuard()  # a failure here recurs, and is logged, on a real frame
    with guard("health monitor", "it is not warmed up"):
        HealthMonitor(enwar.health).step(noise)
    for sensor in noise.keys() & enwar.sensors:
        with guard(sensor, "it is not warmed up"):
            live.encode(sensor, noise[sensor])
    _collect_garbage_once()


@cache
def _collect_garbage_once() -> None:
    """Run a full garbage collection, which would take most of a live step's deadline.

    Python starts the next only after the libraries' 500,000 objects grow by 25%; no loop does that.
    """
    gc.collect()


_MIN_SWEEP_SET_SIZE = 3
_NO_SENSOR_REASON = "no sensor was usable"


class Controller:
    """Serves one vehicle or drone. Call `step` with each frame, and `close` at the end.

    model: a stored bundle's name, whose current version is followed, or a loaded bundle.
    budget: the mean number of beams probed per step at each station, without forced sweeps.
    inputs: a subset of the model's sensors.
    rule: the handover rule. "auto" is "ahead" if validation showed a gain, or else "none".
    neighbours: east, north and height [m] of stations that the training data did not have.
    log: a log file to replace the site's. A model that was never stored logs to a temporary file.
    resume: restore the log's open faults, blockage durations and serving station.
    """

    def __init__(
        self,
        model: str | Enwar,
        budget: float = 3.2,
        *,
        inputs: Sequence[Sensor] = (),
        rule: RuleName = "auto",
        flagged_limit: float = DEGRADATION_THRESHOLD,
        neighbours: Sequence[tuple[float, float, float]] = (),
        carrier_ghz: float = 60.0,
        drone: str = "",
        log: Path | str | None = None,
        resume: bool = True,
        source: Source = "live",
        data: str | None = None,
    ) -> None:
        self._watcher, self._frame_count = VersionWatcher(model), 0

        def start_run(enwar: Enwar) -> None:
            card = enwar.card
            require_budget(budget)
            enwar.beam.list_modes(inputs)
            FlagHysteresis(flagged_limit)
            _validate_site_options(enwar, rule, neighbours, carrier_ghz)
            run = RunRecord(
                source=source,
                data=data,
                drone=drone,
                model=card.name,
                version=card.version,
                step_s=card.site.step_s,
                sensors=tuple(s for s in enwar.sensors if not inputs or s in inputs),
                stations_m=[*enwar.stations_m, *neighbours],
                beam_shapes=enwar.beam_shapes,
                budget=budget,
                flagged_limit=flagged_limit,
                rule=getattr(enwar.handover, rule),
                routes=list(enwar.router.build_route_table().items()),
            )
            stations = [
                StationTracker(
                    number, card.site.codebook, agent.sweep_databases.get(HELD_OUT_FOLD), budget
                )
                for number, agent in enumerate((enwar.beam, *enwar.stations), 1)
            ]
            log_site = Path(log) if log else card.name or None
            recorder = StepRecorder(SiteLog(log_site), run, resume)
            history = IncidentHistory(recorder, resume)
            links = LinkMonitor(
                stations,
                run.stations_m,
                carrier_ghz,
                run.rule,
                history,
                bool(enwar.blockage),
                enwar.site_config.link_references,
            )
            warm_up_bundle(enwar)
            self._agents = AgentRunner(enwar, history, recorder.run)
            self._recorder, self._links = recorder, links
            self._state = HandoverState.create_initial(links.count)
            if history.rule_state and len(history.rule_state.links) == links.count:
                self._state = history.rule_state
            self._step_number, self._clock_s, self._is_estimated = 0, math.nan, False
            self.log, self.run, self.codebook = recorder.log, recorder.run, card.site.codebook
            self._site, self._reader = card.site, FrameReader(card.site, card.columns)

        self._start_run = start_run
        start_run(_load_shared_bundle(model) if isinstance(model, str) else model)

    def step(
        self,
        frame: Mapping[str, Any] | None,
        measure: MeasurePowers | None = None,
        *,
        time_s: float | None = None,
        captured_s: Mapping[Sensor, float] | None = None,
    ) -> StepRecord:
        """Run one control step. Neither an invalid frame nor a failure of `measure` raises.

        frame: the position, and a camera, LiDAR and radar reading as a path or an array.
        measure(station, beams): returns each beam's linear power; omit it if there is no radio.
        captured_s: each reading's capture time, on the clock of time_s, to detect stale readings.
        """
        self._watcher.apply_update(self._site, self.run.version, self._switch_model)
        self._frame_count += 1
        index: int | str = self._frame_count
        sources = {}
        position_m: FloatArray | BoresightError | None
        try:
            frame = {str(key): value for key, value in (frame if frame is not None else {}).items()}
            roles = self._reader.get_roles(frame)
            name = frame[roles["index"]] if "index" in roles else index
            index = int(name) if isinstance(name, Integral) else str(name)
            sources = self._reader.get_sources(frame)
            position_m = self._reader.parse_position_m(frame)
        except BoresightError as error:
            position_m = BoresightError(error.code, str(error), "")
        except AttributeError, TypeError, ValueError:
            position_m = BoresightError("bad_frame", "The frame is not one value a column.", "")
        step = self.process_frame(
            SensorFrame(index, position_m, sources, time_s, captured_s), measure
        )
        if self._watcher.error:
            step = step.model_copy(update={"fallbacks": [*step.fallbacks, self._watcher.error]})
        return step

    def process_frame(self, frame: SensorFrame, measure: MeasurePowers | None = None) -> StepRecord:
        """Like `step`, for a parsed frame in the site's coordinates [m]."""
        started_s, guard, run = time.perf_counter(), FailureGuard(), self.run
        self._step_number += 1
        self._reset_after_gap(started_s if frame.time_s is None else frame.time_s)

        sensors = self._agents.validate_frame(
            frame, self._recorder.get_exclusions(), measure is not None, guard
        )
        route = self._agents.route_sensors(sensors, guard)
        has_gps = "gps" in sensors and sensors["gps"].usable
        fix_m = self._agents.fix_m if has_gps else None

        serving, swept, reason = self._state.serving, range(0), None
        if not route.beam:
            swept, reason = range(serving, serving + 1), _NO_SENSOR_REASON
        if "sweeps" in route.beam + route.blockage:
            swept, reason = range(self._links.count), reason or "an agent reads whole sweeps"
        probed = self._links.probe_stations(measure, fix_m, swept, guard) if measure else []
        if "sweeps" in sensors:
            power = _to_sweep_power(probed) if len(swept) == len(probed) else None
            self._agents.frontend.add_reading("sweeps", power)
        forecast = self._agents.predict(route, has_gps, guard)
        links = self._links.assess_links(probed, forecast, fix_m)

        if links[0].estimated != self._is_estimated:  # the scale of the levels has changed
            self._is_estimated = links[0].estimated
            self._state = self._state.reset_levels()
        prior_state = self._state
        self._state, decision = apply_handover_rule(run.rule, prior_state, links)

        beams, beam_reason = self._select_reported_beams(links[serving], forecast)
        full_sweep = len(beams) == len(self._links.stations[0].all_beams)
        step = StepRecord(
            index=frame.index,
            degraded=list_degraded(sensors),
            beam_sensors=forecast.beam_sensors,
            blockage_sensors=forecast.blockage_sensors,
            beams=beams,
            full_sweep=full_sweep,
            p_blocked=next(iter(links[serving].p_blocked), None),
            station=serving + 1,
            handover=self._state.serving != serving,
            source=run.source,
            run=run.id,
            number=self._step_number,
            time_s=frame.time_s,
            serving_beam=self._links.get_serving_beam(serving, links[serving]),
            sweep_reason=(reason or beam_reason) if full_sweep else None,
            position_m=None if fix_m is None else tuple(fix_m.round(3).tolist()),
            files={
                sensor: str(Path(source).absolute()).encode(errors="replace").decode()
                for sensor, source in frame.sources.items()
                if isinstance(source, str | os.PathLike)
            },
            sensors=sensors,
            links=links,
            decision=decision,
            rule_state=prior_state,
            fallbacks=list(guard.failures.values()),
            latency_ms=round(1000 * (time.perf_counter() - started_s), 3),
        )
        drifting = [station.number for station in self._links.stations if station.drifting]
        self._recorder.record_step(
            step, collect_alarms(step, bool(route.beam), guard, drifting * has_gps)
        )
        return step

    def reset(self) -> None:
        """Start a new pass or flight, on the first station."""
        self._state = HandoverState.create_initial(self._links.count)
        self._agents.start_track()
        self._links.start_track()

    def close(self) -> None:
        self._recorder.close()

    def _switch_model(self, model: object) -> None:
        """Start a new run in the log, on the same serving station."""
        recorder, state = self._recorder, self._state
        self._start_run(model if isinstance(model, Enwar) else _load_shared_bundle(self.run.model))
        if len(state.links) == self._links.count:
            self._state = state.reset_levels()
        recorder.close()

    def _reset_after_gap(self, clock_s: float) -> None:
        """After a time gap, discard stale history and levels but keep the serving station."""
        if abs(clock_s - self._clock_s) > MAX_GAP_S:
            self._agents.start_track()
            self._links.start_track()
            self._state = self._state.reset_levels()
        self._clock_s = clock_s

    def _select_reported_beams(
        self, link: LinkStatus, forecast: AgentForecast
    ) -> tuple[list[int], str]:
        """Return the beams to report, and the reason to log if they are a full sweep."""
        if link.probed_db:
            level_db = {b: -np.inf if db is None else db for b, db in link.probed_db.items()}
            return sorted(level_db, key=lambda b: -level_db[b]), "the tracker had lost the beam"
        all_beams = self._links.stations[0].all_beams
        if self._state.serving not in forecast.beams:
            return all_beams, "the station had no forecast"
        ranking, sweep_size = forecast.beams[self._state.serving]
        sweep_set = ranking.beams[0, : max(int(sweep_size[0]), _MIN_SWEEP_SET_SIZE)]
        return [all_beams[beam] for beam in sweep_set], "the forecast was unsure"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _to_sweep_power(probed: list[dict[int, float | None]]) -> FloatArray | None:
    level_db = np.array([list(levels.values()) for levels in probed], dtype=float)
    return 10 ** (level_db / 10) if level_db.size and np.isfinite(level_db).all() else None


def _load_shared_bundle(name: str) -> Enwar:
    """Return the shared bundle, so that its networks are compiled once per process."""
    return ModelStore().load_cached(name).get_part(Enwar)


def _validate_site_options(
    enwar: Enwar, rule: str, neighbours: Sequence[tuple[float, float, float]], carrier_ghz: float
) -> None:
    if rule not in get_args(RuleName):
        raise BoresightError(
            "bad_value",
            f'There is no rule "{rule}".',
            "Use auto, none, ahead, eager, paper or a3.",
            "rule",
        )
    if not 0.5 <= carrier_ghz <= 100:
        message = f"3GPP's path loss does not hold at {carrier_ghz:g} GHz."
        raise BoresightError("bad_value", message, "Give 0.5 to 100.", "carrier_ghz")
    if any(len(point_m) != 3 or not math.isfinite(sum(point_m)) for point_m in neighbours):
        message, fix = "A neighbour position is not three numbers.", "Give east, north and height."
        raise BoresightError("bad_value", message, fix, "neighbours")
    if neighbours and len(enwar.stations_m) <= len(enwar.stations):
        message = "The training data did not say where its stations stand."
        fix = "Train on data with station_lat and station_lon, or give no neighbours."
        raise BoresightError("no_station_place", message, fix, "neighbours")
