"""Probes every station, and derives each link's status from the probes and the forecasts."""

from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from boresight.control.inference import AgentForecast
from boresight.control.log.explanation import find_strongest_beam
from boresight.control.log.records import LinkStatus
from boresight.control.log.writer import FailureGuard
from boresight.control.memory import IncidentHistory
from boresight.control.reports import NO_SIGNAL_REASON
from boresight.control.tracking.station import MeasurePowers, StationTracker, to_levels_db
from boresight.models.policies.handover import LinkState, Rule, update_link
from boresight.models.policies.link_reference import LinkReference
from boresight.radio.propagation import compute_umi_path_loss_db
from boresight.radio.types import FloatArray

_NEIGHBOUR_COUNT = 5
_OFFSET_HISTORY_LENGTH = 300  # steps
_OFFSET_PRIOR_STEPS = 30  # for which the training data's power unit is assumed
_OFFSET_QUANTILE = 0.6  # above the median, because blocked steps lower the offsets


class InitialBlockageDetector:
    """Detects a blockage that began before the pass, by comparison with the training levels.

    The offset between the live power unit and the training data's is estimated across passes.
    """

    def __init__(self, reference: LinkReference, blocked_db: float) -> None:
        """blocked_db: how far under the reference level a link counts as blocked."""
        self.persistence = reference.persistence
        self._samples, self._low_level_db = np.array(reference.samples), reference.low_level_db
        self._blocked_db = blocked_db
        self._offsets_db = deque([0.0] * _OFFSET_PRIOR_STEPS, maxlen=_OFFSET_HISTORY_LENGTH)
        self.start_pass()

    def start_pass(self) -> None:
        self._has_been_clear, self.is_blocked = False, False

    def record_level(self, level_db: float | None, position_m: FloatArray | None) -> None:
        """Update `is_blocked`. level_db: of the strongest probe; None if none was measured."""
        if level_db is None:
            self.is_blocked = False
            return
        offset_db = level_db - self._estimate_clear_level_db(position_m)
        self._offsets_db.append(offset_db)
        if not self._has_been_clear:
            clear_offset_db = np.quantile(self._offsets_db, _OFFSET_QUANTILE)
            self.is_blocked = bool(clear_offset_db - offset_db > self._blocked_db)
            self._has_been_clear = not self.is_blocked

    def _estimate_clear_level_db(self, position_m: FloatArray | None) -> float:
        if position_m is None or not len(self._samples):
            return self._low_level_db
        nearest = np.square(self._samples[:, :3] - position_m).sum(axis=1).argsort()
        return float(median(self._samples[nearest[:_NEIGHBOUR_COUNT], 3].tolist()))


BLOCKED_DB = 6.0  # under the link's level before the fade
DEFAULT_MAST_M = 10.0  # both defaults apply when the data has no heights
DEFAULT_ANTENNA_M = 1.5
_LISTED_BEAM_COUNT = 3
_MAX_OCCLUDED_STEPS = 15


class LinkMonitor:
    """stations: those that can be probed. stations_m: all stations' positions [m], if known."""

    def __init__(
        self,
        stations: Sequence[StationTracker],
        stations_m: Sequence[tuple[float, float, float]],
        carrier_ghz: float,
        rule: Rule,
        history: IncidentHistory,
        has_blockages: bool,
        references: Sequence[LinkReference | None],
    ) -> None:
        self.stations, self.count = stations, max(len(stations), len(stations_m))
        self._stations_m = np.array([(*ground, up or DEFAULT_MAST_M) for *ground, up in stations_m])
        self._carrier_ghz, self._history, self._has_blockages = carrier_ghz, history, has_blockages
        self._rule = rule.model_copy(update={"smoothing": 0.0})
        self._detectors = {
            index: InitialBlockageDetector(reference, BLOCKED_DB)
            for index, reference in enumerate(references[: self.count])
            if reference
        }
        self.start_track()

    def start_track(self) -> None:
        for station in self.stations:
            station.reset()
        for detector in self._detectors.values():
            detector.start_pass()
        self._history.clear_blockages()
        self._measured = [LinkState()] * self.count
        self._occluded_steps = [0] * self.count
        self._beam_prior: FloatArray | None = None

    def probe_stations(
        self,
        measure: MeasurePowers,
        position_m: FloatArray | None,
        swept: range,
        guard: FailureGuard,
    ) -> list[dict[int, float | None]]:
        """Return each station's levels [dB] by beam. swept: the stations that sweep fully."""
        probed = []
        for index, station in enumerate(self.stations):
            beams, powers = station.all_beams, {}
            with guard(f"tracker of station {station.number}", "every beam is swept"):
                proposed = station.propose_beams(position_m, None if index else self._beam_prior)
                beams = beams if index in swept else proposed
            with guard(f"probe of station {station.number}", "its power is unknown"):
                powers = station.probe_beams(beams, measure)
                if not any(powers.values()):
                    raise ValueError(NO_SIGNAL_REASON)
            probed.append(to_levels_db(beams, powers))
            if not self._is_occluded(index, _get_peak_db(probed[-1])) or beams == station.all_beams:
                with guard(f"tracker of station {station.number}", "its belief is unchanged"):
                    station.observe_powers(powers)
        return probed

    def assess_links(
        self,
        probed: list[dict[int, float | None]],
        forecast: AgentForecast,
        position_m: FloatArray | None,
    ) -> list[LinkStatus]:
        self._beam_prior = None
        if 0 in forecast.beams:
            self._beam_prior = forecast.beams[0][0][:2].to_probabilities()
        probed = probed + [{}] * (self.count - len(probed))
        for index, detector in self._detectors.items():
            detector.record_level(_get_peak_db(probed[index]), position_m)
        links = [
            self._update_status(index, levels, forecast) for index, levels in enumerate(probed)
        ]
        # Measured powers are in the user's unit, so they are not comparable with an estimate.
        if not all(probed) and position_m is not None and len(self._stations_m) == self.count > 1:
            user_m = np.array([*position_m[:2], position_m[2] or DEFAULT_ANTENNA_M])
            is_los = np.array([not link.blocked_steps for link in links])
            loss_db = compute_umi_path_loss_db(self._stations_m, user_m, self._carrier_ghz, is_los)
            for link, link_loss_db in zip(links, loss_db.round(2).tolist(), strict=True):
                link.level_db, link.estimated = -link_loss_db, True
        return links

    def get_serving_beam(self, index: int, link: LinkStatus) -> int | None:
        """Return the tracker's choice among this step's probes, or else the strongest probe."""
        chosen = self.stations[index].serving_beam if index < len(self.stations) else None
        is_measured = chosen is not None and link.probed_db.get(chosen) is not None
        return chosen if is_measured else find_strongest_beam(link)

    def _is_occluded(self, index: int, level_db: float | None) -> bool:
        """Whether the probes measure only reflections and noise, which would bias the tracker."""
        previous = self._measured[index]
        is_occluded = (previous.p_next or 0.0) >= self._rule.blocked_above or _is_faded(
            previous, level_db
        )
        self._occluded_steps[index] = self._occluded_steps[index] + 1 if is_occluded else 0
        # A lost beam also looks like a blockage, so tracker updates resume after a limit.
        return self._has_blockages and 0 < self._occluded_steps[index] <= _MAX_OCCLUDED_STEPS

    def _update_status(
        self, index: int, probed: dict[int, float | None], forecast: AgentForecast
    ) -> LinkStatus:
        level_db = _get_peak_db(probed)
        link = LinkStatus(level_db=level_db, probed_db=probed)
        if forecast.p_blocked is not None and index < len(forecast.p_blocked):
            link.p_blocked = tuple(forecast.p_blocked[index].astype(float).round(4).tolist())
        if index in forecast.beams:
            top_beams = forecast.beams[index][0].beams[:, :_LISTED_BEAM_COUNT]
            link.forecast = (top_beams + self.stations[index].all_beams[0]).tolist()

        detector = self._detectors.get(index)
        started_blocked = detector is not None and detector.is_blocked
        is_missed = bool(link.p_blocked) and link.p_blocked[0] < self._rule.blocked_above
        if detector and started_blocked and is_missed:
            link.p_blocked, link.is_overridden = detector.persistence, True

        current = update_link(self._rule, self._measured[index], link.reading)
        self._measured[index], is_predicted = current, current.p_now >= self._rule.blocked_above
        blocked = (
            is_predicted if level_db is None else started_blocked or _is_faded(current, level_db)
        )
        link.blocked_steps = self._history.record_blockage(f"station {index + 1}", blocked)
        if not link.p_blocked:
            link.p_blocked = self._history.estimate_survival(f"station {index + 1}")
            link.from_history = bool(link.p_blocked)
        return link


def _get_peak_db(probed: dict[int, float | None]) -> float | None:
    return max((level for level in probed.values() if level is not None), default=None)


def _is_faded(link: LinkState, level_db: float | None) -> bool:
    return (
        level_db is not None and link.clear_db is not None and link.clear_db - level_db > BLOCKED_DB
    )
