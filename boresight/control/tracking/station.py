"""The tracker of one station in the control loop."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from boresight.control.reports import (
    drop_failed_probes,
    parse_powers,
    require_proposed_beams,
    to_level_db,
)
from boresight.control.tracking.loop import TrackingLoop
from boresight.control.tracking.motion import Forecast
from boresight.control.tracking.settings import TrackerSettings
from boresight.control.tracking.state import Probes
from boresight.models.sweep_database import SweepDatabase
from boresight.radio.codebook import Codebook
from boresight.radio.metrics import rank_beams, to_db
from boresight.radio.types import FloatArray

# From a station's number and some beams to the linear power of each; NaN if a probe failed.
MeasurePowers = Callable[[int, list[int]], Mapping[int, float]]
# The handover rule needs the serving beam's level, so that beam is probed in every step.
_SETTINGS = TrackerSettings(max_report_age_steps=0)
_ROWS = np.zeros(1, int)


class StationTracker:
    """Probes one station. `beam_prior` is zero-based; other beams use the user's numbering."""

    def __init__(
        self, number: int, codebook: Codebook, sweeps: SweepDatabase | None, budget: float
    ) -> None:
        self.number, self._codebook, self._budget = number, codebook, budget
        self._loop = sweeps and TrackingLoop(sweeps, _SETTINGS, requires_gps=False)
        if self._loop:
            self._loop.add_drones(np.array([budget]))
        self.all_beams = [beam + codebook.first_beam for beam in range(codebook.size)]
        self.serving_beam: int | None = None  # None until this step's powers are observed

    @property
    def drifting(self) -> bool:
        return bool(self._loop and self._loop.state.alarm[0])

    def reset(self) -> None:
        if self._loop:
            self._loop.start_flight(_ROWS)

    def propose_beams(
        self, position_m: FloatArray | None, beam_prior: FloatArray | None
    ) -> list[int]:
        """Return the beams to probe. A model without stored sweeps uses only `beam_prior`.

        beam_prior: the beam agent's probabilities from this step on, (steps, beams).
        """
        self.serving_beam = None
        if loop := self._loop:
            forecast = None
            if beam_prior is not None:
                forecast = Forecast.from_probabilities(beam_prior[None], 0, loop.patterns)
            position_m = np.full(3, np.nan) if position_m is None else position_m
            beams = loop.propose_beams(_ROWS, position_m[None], forecast).beams
        elif beam_prior is None:
            return self.all_beams
        else:
            beams = rank_beams(beam_prior[0])[: math.floor(self._budget)]
        return [self.all_beams[beam] for beam in beams]

    def probe_beams(self, beams: list[int], measure: MeasurePowers) -> dict[int, float]:
        """Return the linear powers of the successful probes, by beam."""
        report = parse_powers(measure(self.number, list(beams)), self._codebook)
        require_proposed_beams(report, beams)
        powers = drop_failed_probes(report)
        return {beam: powers[beam] for beam in beams if beam in powers}

    def observe_powers(self, powers: Mapping[int, float]) -> None:
        if self._loop:
            beams = np.array([*powers], int) - self._codebook.first_beam
            probes, level_db = Probes(np.zeros_like(beams), beams), np.array([*powers.values()])
            served = self._loop.observe_levels(_ROWS, probes, to_level_db(level_db))
            self.serving_beam = self.all_beams[served[0]]


def to_levels_db(beams: list[int], powers: Mapping[int, float]) -> dict[int, float | None]:
    levels = to_db(np.array([powers.get(beam, np.nan) for beam in beams])).round(2).tolist()
    return {
        beam: level if beam in powers else None for beam, level in zip(beams, levels, strict=True)
    }
