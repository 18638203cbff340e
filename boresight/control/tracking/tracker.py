"""The live tracker for one drone, in the user's column names and beam numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from boresight.control.reports import (
    AMBIGUOUS_REASON,
    NO_SIGNAL_REASON,
    UNCONFIRMED_STEP_REASON,
    ProposalSequence,
    matches_proposal,
    parse_powers,
    require_proposed_beams,
    to_level_db,
)
from boresight.control.tracking.live import LiveLoop
from boresight.control.tracking.settings import LiveSettings, require_budget
from boresight.control.tracking.state import Probes
from boresight.control.versions import VersionWatcher, resolve_beam_model
from boresight.data.sensors.gps import REJECTION_REASONS, FixValidator
from boresight.models.beam_model import BeamModel

_ROWS = np.zeros(1, int)
_NO_FIX = np.full(3, np.nan)


class Tracker:
    """Tracks one drone's best beam. Each step: `propose`, measure those beams, `observe`.

    model: a stored model's name, whose current version is followed, or a loaded model.
    budget: the mean number of beams probed per step, full sweeps included.
    settings: the fields of `LiveSettings`, such as power_unit, delay_steps and max_probes.
    """

    def __init__(self, model: str | BeamModel, budget: float = 3.2, **settings: Any) -> None:
        self._watcher, self._budget = VersionWatcher(model), budget
        require_budget(budget)
        self._settings = LiveSettings.from_values(**settings)
        self._load_model(resolve_beam_model(model))
        self._proposals: ProposalSequence[list[int], list[int]] = ProposalSequence()
        # Why an input of this step was not used, by "gps", "powers" or "model".
        # "step" marks a report that was used although it may be late.
        self.rejected_inputs: dict[str, str] = {}

    @property
    def drifting(self) -> bool:
        """Whether GPS and the probes disagree, or either has been unusable for several steps."""
        return bool(self._loop.state.alarm[0])

    @property
    def error_db(self) -> float:
        """The standard deviation of the reports' random error, as learned so far."""
        return float(self._loop.state.error_db[0])

    @property
    def version(self) -> int:
        """The model version in use; 0 for a model that was never stored."""
        return self._card.version

    @property
    def step(self) -> int:
        """The number of the latest proposal, from 1."""
        return self._proposals.step

    def reset(self) -> None:
        """Start a new flight."""
        self._loop.start_flight(_ROWS)
        self._validator.reset()
        self._proposals.close_proposal()

    def propose(self, fix: Mapping[str, Any] | None) -> list[int]:
        """Return the beams to probe. fix: this step's position and other readings, or None."""
        self._watcher.apply_update(self._card.site, self.version, self._switch_model)
        position_m = None if fix is None else self._loop.parse_position_m(fix)
        self.rejected_inputs = {"model": self._watcher.error} if self._watcher.error else {}
        status = self._validator.validate_fix(position_m, int(self._loop.state.predicted_beam[0]))
        if reason := REJECTION_REASONS.get(status):
            position_m, self.rejected_inputs["gps"] = None, reason
        forecast, reasons = self._loop.forecast_beams(_ROWS, [fix])
        self.rejected_inputs |= reasons.get(0, {})
        position_m = _NO_FIX if position_m is None else position_m
        probes = self._loop.propose_beams(_ROWS, position_m[None], forecast)
        beams: list[int] = (probes.beams + self._first_beam).tolist()
        self._proposals.open_proposal(beams.copy(), beams.copy())
        return beams

    def observe(self, powers: Mapping[int, float | None], step: int | None = None) -> int:
        """Return the beam to serve, from each probed beam's power; NaN or absent if it failed.

        step: the value of `self.step` after the proposal that `powers` answers.
        """
        proposed = self._proposals.get_pending(step)
        report = parse_powers(powers, self._card.site.codebook, self._settings.power_unit)
        # The same beams can be proposed indefinitely, so consecutive ambiguous reports are not all
        # discarded. They are keyed by beam, so no power is assigned to another beam.
        is_usable_if_ambiguous = self._proposals.was_ambiguous and matches_proposal(
            report, proposed
        )
        is_ambiguous = self._proposals.is_ambiguous(
            step, lambda earlier: matches_proposal(report, earlier)
        )
        if is_ambiguous and not is_usable_if_ambiguous:
            self.rejected_inputs["powers"] = AMBIGUOUS_REASON
            return int(self._loop.get_fallback_beams(_ROWS)[0]) + self._first_beam
        require_proposed_beams(report, proposed)
        self._proposals.close_proposal(is_confirmed=not is_ambiguous)
        self.rejected_inputs.pop("powers", None)
        if is_ambiguous:
            self.rejected_inputs["step"] = UNCONFIRMED_STEP_REASON
        report = dict.fromkeys(proposed, np.nan) | report
        power, beams = np.array([*report.values()]), np.array([*report], int) - self._first_beam
        if not (power > 0).any():
            self.rejected_inputs["powers"] = NO_SIGNAL_REASON
        probes = Probes(np.zeros_like(beams), beams)
        return (
            int(self._loop.observe_levels(_ROWS, probes, to_level_db(power))[0]) + self._first_beam
        )

    def _load_model(self, model: BeamModel) -> None:
        site = model.card.site
        self._loop = LiveLoop(model, self._settings, np.array([self._budget]))
        self._card, self._first_beam = model.card, site.codebook.first_beam
        self._validator = FixValidator(site.get_fix_limits(is_track=True))

    def _switch_model(self, model: BeamModel) -> None:
        previous_state = self._loop.state
        self._load_model(resolve_beam_model(model))
        self._loop.state.copy_budget_from(previous_state)
