"""The live tracker for many drones at once, in the user's column names, ids and beam numbers."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from boresight.control.frontend import parse_numbers
from boresight.control.reports import (
    AMBIGUOUS_REASON,
    NO_SIGNAL_REASON,
    ProposalSequence,
    to_level_db,
    to_linear_power,
)
from boresight.control.tracking.live import LiveLoop
from boresight.control.tracking.settings import LiveSettings, require_budget
from boresight.control.tracking.state import Probes
from boresight.control.versions import VersionWatcher, resolve_beam_model
from boresight.data.sensors.gps import REJECTION_REASONS, VALID, BatchFixValidator
from boresight.errors import BoresightError
from boresight.models.beam_model import BeamModel
from boresight.radio.types import BoolArray, FloatArray, IntArray

Ids = Iterable[Any]
# By drone id, then by a sensor, "powers" or "model": why that input was not used in this step.
RejectedInputs = dict[Any, dict[str, str]]


@dataclass(frozen=True)
class ProposedProbes:
    """Columns with one row per probe."""

    drone: NDArray[Any]
    beam: IntArray
    step: int  # the proposal's number, from 1
    rejected_inputs: RejectedInputs


@dataclass(frozen=True)
class ServedBeams:
    """Columns with a row for each drone of the step."""

    drone: NDArray[Any]
    beam: IntArray
    drifting: BoolArray
    error_db: FloatArray  # the standard deviation of the reports' random error, as learned so far
    rejected_inputs: RejectedInputs


class _PendingProposal(NamedTuple):
    ids: pd.Index[Any]
    probes: Probes
    row_count: int  # of `ProposedProbes`: the probes and any padding
    rejected_inputs: RejectedInputs


class Fleet:
    """Tracks each drone as a separate `Tracker` would. Each step: `propose`, measure, `observe`.

    model: a stored model's name, whose current version is followed, or a loaded model.
    budget: the mean number of beams probed per step and drone, full sweeps included.
    settings: the fields of `LiveSettings`, such as power_unit, delay_steps and max_probes.
    """

    def __init__(self, model: str | BeamModel, budget: float = 3.2, **settings: Any) -> None:
        self._watcher, self._budget, self._ids = VersionWatcher(model), budget, pd.Index([])
        require_budget(budget)
        self._settings = LiveSettings.from_values(**settings)
        self._load_model(resolve_beam_model(model), np.empty(0))
        self._proposals: ProposalSequence[_PendingProposal, int] = ProposalSequence()

    @property
    def version(self) -> int:
        """The model version in use; 0 for a model that was never stored."""
        return self._card.version

    @property
    def drones(self) -> list[Hashable]:
        return list(self._ids.tolist())

    def join(self, drones: Ids, budget: float) -> None:
        """Add drones with a specific budget. Other drones join with their first fix."""
        require_budget(budget)
        ids = _parse_ids(drones)
        if len(existing := ids.intersection(self._ids)):
            message = f"Drone {existing.tolist()[0]!r} has joined already."
            raise BoresightError("busy", message, "Let it leave first.", "drones")
        self._get_or_add_rows(ids, budget)

    def leave(self, drones: Ids) -> None:
        """Remove these drones. Unknown ids are ignored, as in `reset`."""
        remaining = np.flatnonzero(~self._ids.isin(_parse_ids(drones)))
        self._ids = self._ids[remaining]
        self._loop.keep_drones(remaining)
        self._validator.keep_tracks(remaining)

    def reset(self, drones: Ids) -> None:
        """Start a new flight for these drones."""
        rows = np.flatnonzero(self._ids.isin(_parse_ids(drones)))
        self._loop.start_flight(rows)
        self._validator.reset_tracks(rows)

    def propose(self, fixes: pd.DataFrame | Mapping[str, Any]) -> ProposedProbes:
        """Return this step's probes.

        fixes: one row per active drone, with its id under `drone`, and its position, or NaN
        without a fix. The state of any other drone is unchanged.
        """
        self._watcher.apply_update(self._card.site, self.version, self._switch_model)
        ids, position_m = self._loop.parse_fixes(fixes)
        ids = _parse_ids(ids)
        rows, rejected = self._get_or_add_rows(ids, self._budget), RejectedInputs()
        if self._watcher.error:
            rejected = {drone: {"model": self._watcher.error} for drone in ids.tolist()}
        status = self._validator.validate_fixes(
            rows, position_m, self._loop.state.predicted_beam[rows]
        )
        if (is_rejected := status != VALID).any():
            position_m[is_rejected] = np.nan
            for drone, code in zip(ids[is_rejected].tolist(), status[is_rejected], strict=True):
                rejected.setdefault(drone, {})["gps"] = REJECTION_REASONS[code]
        forecast, reasons = self._loop.forecast_beams(rows, self._loop.split_frames(fixes))
        for index, by_sensor in reasons.items():
            rejected.setdefault(ids.tolist()[index], {}).update(by_sensor)
        probes = self._loop.propose_beams(rows, position_m, forecast)
        drone, beam = ids.to_numpy()[probes.drone], probes.beams + self._first_beam
        # A reply without `step` is identified only by its length. After an ambiguous one, repeat
        # the last row until the length is unique, which distinguishes lost replies from late ones.
        while (
            self._proposals.was_ambiguous and len(beam) and len(beam) in self._proposals.unanswered
        ):
            drone, beam = np.append(drone, drone[-1:]), np.append(beam, beam[-1:])
        self._proposals.open_proposal(_PendingProposal(ids, probes, len(beam), rejected), len(beam))
        return ProposedProbes(drone, beam, self._proposals.step, rejected)

    def observe(self, powers: ArrayLike | Sequence[object], step: int | None = None) -> ServedBeams:
        """Return the beams to serve.

        powers: of each proposed row, in their order; NaN if it failed or was not reported.
        step: that of the `ProposedProbes` that `powers` answers.
        """
        ids, probes, row_count, rejected = proposal = self._proposals.get_pending(step)
        rows = self._ids.get_indexer(ids)
        is_member = rows >= 0  # a drone may have left after the proposal
        if self._proposals.is_ambiguous(
            step, lambda earlier_count: isinstance(powers, Sized) and len(powers) == earlier_count
        ):
            beam = self._loop.get_fallback_beams(rows[is_member])
            reasons = dict.fromkeys(ids.tolist(), AMBIGUOUS_REASON)
        else:
            power = _parse_power_column(powers, row_count)[: len(probes.beams)]
            power = to_linear_power(power, self._settings.power_unit)
            power, reasons = _validate_reports(proposal, power)
            self._proposals.close_proposal()
            if not is_member.all():
                probes, is_kept = probes.select_drones(is_member)
                power = power[is_kept]
            beam = self._loop.observe_levels(rows[is_member], probes, to_level_db(power))
        rejected = rejected | {
            drone: rejected.get(drone, {}) | {"powers": reason} for drone, reason in reasons.items()
        }
        state, rows = self._loop.state, rows[is_member]
        drone, beam = ids.to_numpy()[is_member], beam + self._first_beam
        return ServedBeams(drone, beam, state.alarm[rows], state.error_db[rows], rejected)

    def _load_model(self, model: BeamModel, budgets: FloatArray) -> None:
        site = model.card.site
        self._loop = LiveLoop(model, self._settings, budgets)
        self._card, self._first_beam = model.card, site.codebook.first_beam
        self._validator = BatchFixValidator(site.get_fix_limits(is_track=True), len(budgets))

    def _switch_model(self, model: BeamModel) -> None:
        previous_state = self._loop.state
        self._load_model(resolve_beam_model(model), previous_state.budget)
        self._loop.state.copy_budget_from(previous_state)

    def _get_or_add_rows(self, ids: pd.Index[Any], budget: float) -> IntArray:
        """Return each drone's row in the state, adding new drones with `budget`."""
        rows = self._ids.get_indexer(ids)
        if len(new := np.flatnonzero(rows < 0)):
            rows[new] = len(self._ids) + np.arange(len(new))
            self._ids = self._ids.append(ids[new]) if len(self._ids) else ids[new]
            self._loop.add_drones(np.full(len(new), budget))
            self._validator.add_tracks(len(new))
        return rows


def _parse_power_column(powers: object, probe_count: int) -> FloatArray:
    try:
        return parse_numbers(powers, (probe_count,))
    except (TypeError, ValueError) as error:
        message = f"The powers are not {probe_count:,} numbers."
        fix = "Give one for each proposed beam, in their order, and NaN for a failed probe."
        raise BoresightError("bad_value", message, fix, "powers") from error


def _validate_reports(
    proposal: _PendingProposal, power: FloatArray
) -> tuple[FloatArray, dict[Any, str]]:
    """Return power with NaN for each drone that has an invalid value, and the reasons by drone."""
    if ((power > 0) & (power < np.inf)).all():
        return power, {}
    ids, drones = proposal.ids.tolist(), proposal.probes.drone
    is_invalid = (power < 0) | (power == np.inf)
    if is_invalid.all():
        message = f"No power is a measurement: drone {ids[0]!r} has {power[0]}."
        raise BoresightError(
            "bad_value", message, 'Give linear power, not dB, or set power_unit="dbm".', "powers"
        )
    without_signal = np.flatnonzero(np.bincount(drones[power > 0], minlength=len(ids)) == 0)
    reasons = {ids[row]: NO_SIGNAL_REASON for row in without_signal}
    for index in np.flatnonzero(is_invalid):
        reasons[ids[drones[index]]] = f"powers[{index}] is not a finite linear power of 0 or more."
    return np.where(np.isin(drones, drones[is_invalid]), np.nan, power), reasons


def _parse_ids(drones: Ids) -> pd.Index[Any]:
    fix = "Give a list of numbers or names, each drone's once."
    try:
        ids: pd.Index[Any] = pd.Index(drones, copy=True, tupleize_cols=False)
        repeats = [] if ids.is_unique else ids[ids.duplicated()].tolist()
    except (TypeError, ValueError) as error:
        raise BoresightError("bad_value", "drones is not a list of ids.", fix, "drones") from error
    if repeats or ids.hasnans:
        message = f"Drone {repeats[0]!r} is named twice." if repeats else "A drone has no id."
        raise BoresightError("bad_value", message, fix, "drones")
    return ids
