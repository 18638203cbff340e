"""Validates measurement reports: their values, their beams, and the proposal that they answer."""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np

from boresight.errors import BoresightError
from boresight.radio.codebook import Codebook
from boresight.radio.types import FloatArray

NO_SIGNAL_REASON = "No probe has a positive power."
AMBIGUOUS_REASON = (
    "The report may answer an earlier proposal, which got no reply. Pass step to identify it."
)
UNCONFIRMED_STEP_REASON = (
    "The powers were used for the beams that they name, but may be from an earlier step. Pass step."
)
_MAX_REPLY_DELAY_STEPS = 256
_MAX_LISTED_BEAMS = 8


def to_linear_power(power: FloatArray, unit: str) -> FloatArray:
    """Return `power` in a linear unit: milliwatts for "dbm"."""
    if unit != "dbm":
        return power
    with np.errstate(over="ignore"):
        return np.asarray(np.power(10.0, power / 10))


def to_level_db(power: FloatArray) -> FloatArray:
    """Return linear `power` in dB: -inf for 0, and NaN for a failed probe."""
    with np.errstate(divide="ignore"):
        return np.asarray(10 * np.log10(power))


def parse_powers(
    powers: Mapping[int, float | None], codebook: Codebook, unit: str = "linear"
) -> dict[int, float]:
    """Return the linear power by beam, with NaN for a failed probe."""
    first, size = codebook.first_beam, codebook.size
    try:
        parsed = {
            beam: math.nan if power is None else float(power) for beam, power in powers.items()
        }
    except (AttributeError, TypeError, ValueError) as error:
        message, fix = "The powers are not numbers by beam.", "Pass {beam: power, ...}."
        raise BoresightError("bad_value", message, fix, "powers") from error
    if unit != "linear":
        linear = to_linear_power(np.array([*parsed.values()]), unit)
        parsed = dict(zip(parsed, linear.tolist(), strict=True))
    expected = 'linear power, not dB (or set power_unit="dbm"),' if unit == "linear" else "dBm"
    for beam, power in parsed.items():
        if beam not in range(first, first + size) or power < 0 or power == math.inf:
            raise BoresightError(
                "bad_value",
                f"Beam {beam!r} with power {power} cannot be a measurement.",
                f"Give {expected} for beams {first} to {first + size - 1}.",
                "powers",
            )
    return parsed


def drop_failed_probes(powers: Mapping[int, float]) -> dict[int, float]:
    return {int(beam): power for beam, power in powers.items() if not math.isnan(power)}


def matches_proposal(reported: Collection[int], proposed: Collection[int]) -> bool:
    """A report may omit failed probes, or add beams to a complete report, but not both."""
    reported_set = set(reported)
    return reported_set.issubset(proposed) or reported_set.issuperset(proposed)


def require_proposed_beams(reported: Collection[int], proposed: Collection[int]) -> None:
    if not matches_proposal(reported, proposed):
        reported_beams, proposed_beams = (
            sorted(beams)[:_MAX_LISTED_BEAMS] for beams in (reported, proposed)
        )
        message = f"powers has beams {reported_beams}, but the proposal has {proposed_beams}."
        fix = "Key the powers by the beam numbers of the latest proposal."
        raise BoresightError("bad_value", message, fix, "powers")


class ProposalSequence[Proposal, Signature]:
    """Numbers proposals from 1, and detects a reply that may answer an earlier proposal.

    A signature is what a reply without `step` reveals of its proposal: its beams or its length.
    Replies are assumed to arrive in order and at most once, but may be late or lost.
    """

    def __init__(self) -> None:
        self.step = 0
        self.was_ambiguous = False  # the result of `is_ambiguous` for the latest reply
        self._pending: Proposal | None = None
        # The signatures of the proposals whose reply may still arrive, oldest first.
        self.unanswered: list[Signature] = []

    def open_proposal(self, proposal: Proposal, signature: Signature) -> None:
        self.step, self._pending = self.step + 1, proposal
        self.unanswered = [*self.unanswered[-_MAX_REPLY_DELAY_STEPS:], signature]

    def close_proposal(self, is_confirmed: bool = True) -> None:
        """is_confirmed: whether no reply to this or an earlier proposal can still arrive."""
        self._pending = None
        if is_confirmed:
            self.unanswered, self.was_ambiguous = [], False

    def get_pending(self, step: int | None) -> Proposal:
        """Return the open proposal. step: the number that the reply states, if any."""
        if self._pending is None:
            raise BoresightError("out_of_turn", "No beams are proposed.", "Call propose first.")
        if step is not None and step != self.step:
            message = f"The report is for step {step}, but the open proposal is step {self.step}."
            raise BoresightError("out_of_turn", message, "Report the latest proposal.", "step")
        return self._pending

    def is_ambiguous(self, step: int | None, matches: Callable[[Signature], bool]) -> bool:
        """Whether a reply without `step` matches an earlier unanswered proposal.

        Such a reply accounts for the oldest match only, so all later proposals stay unanswered.
        """
        earlier = self.unanswered[:-1] if step is None else []
        index = next((index for index, signature in enumerate(earlier) if matches(signature)), None)
        if index is not None:
            del self.unanswered[: index + 1]
        self.was_ambiguous = index is not None
        return self.was_ambiguous
