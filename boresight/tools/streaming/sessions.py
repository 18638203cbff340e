"""Per-drone session state, locked during each call and bounded in count and idle time."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, Field

from boresight.errors import BoresightError
from boresight.tools.base import Arguments

IDLE_TIMEOUT_S = 900.0
MAX_DRONES = 256  # for the trackers and for the forecasters, separately
Id = Annotated[str, Field(min_length=1, max_length=64)]
Cell = float | int | Annotated[str, Field(max_length=4096)] | None
Row = Annotated[dict[str, Cell], Field(max_length=1024)]
ReplyStep = Annotated[
    int | None, Field(description="The step of the proposal that was measured; detects lateness.")
]


class DroneArguments(Arguments):
    drone: Id = Field(description="Your id for the drone or vehicle.")


class PowerArguments(DroneArguments):
    powers: dict[int, float | None] = Field(
        description="By beam number, for the probed beams; null if it failed. Linear (not dB), "
        "unless the session's power_unit is dbm."
    )
    step: ReplyStep = None


class LiveReply(BaseModel):
    version: int = Field(description="Of the model that produced this reply.")


class ValidatedReply(LiveReply):
    rejected_inputs: dict[str, str] = Field(description="Why an input of this step was ignored.")


class EndReply(BaseModel):
    ended: bool = Field(description="False if it had no state.")


@dataclass
class _Session[State]:
    config: object
    state: State | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    last_used_s: float = field(default_factory=time.monotonic)


class SessionPool[State]:
    """Sessions by ID. kind: what an ID identifies, and the name of the argument that holds it."""

    def __init__(
        self, capacity: int, close: Callable[[State], None] = lambda held: None, kind: str = "drone"
    ) -> None:
        self._capacity, self._close, self._kind = capacity, close, kind
        self._sessions: dict[str, _Session[State]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def acquire_session(
        self, drone: str, config: object = None, factory: Callable[[], State] | None = None
    ) -> Iterator[State]:
        """Yield the state of `drone`. A new ID gets `factory()`, and its `config` is fixed.

        A session whose first call raises is removed.
        """
        session = self._get_session(drone, config, factory is not None)
        with session.lock:
            if session.state is not None:
                yield session.state
                return
            if factory is None or self._sessions.get(drone) is not session:
                raise self._make_unknown_error(drone)
            try:
                session.state = factory()
                yield session.state
            except BaseException:
                if self._sessions.get(drone) is session:
                    self._sessions.pop(drone, None)
                self._release_session(session)
                raise

    def end_session(self, drone: str) -> EndReply:
        if session := self._sessions.pop(drone, None):
            with session.lock:
                self._release_session(session)
        return EndReply(ended=session is not None)

    def end_all_sessions(self) -> None:
        for drone in list(self._sessions):
            self.end_session(drone)

    def _release_session(self, session: _Session[State]) -> None:
        state, session.state = session.state, None
        if state is not None:
            self._close(state)

    def _get_session(self, drone: str, config: object, can_create: bool) -> _Session[State]:
        with self._lock:
            now_s = time.monotonic()
            for name, session in list(self._sessions.items()):
                if now_s - session.last_used_s > IDLE_TIMEOUT_S:
                    self.end_session(name)
            if not (match := self._sessions.get(drone)):
                if not can_create:
                    raise self._make_unknown_error(drone)
                if len(self._sessions) >= self._capacity:  # a live session is never evicted
                    message = f"{self._capacity} {self._kind}s are live."
                    fix = "End one that has landed."
                    raise BoresightError("too_many_drones", message, fix, self._kind)
                match = self._sessions[drone] = _Session(config)
            if can_create and match.config != config:
                message = (
                    f"{self._format_name(drone)} is live with another model or other settings."
                )
                fix = "End it first, or use another id."
                raise BoresightError("busy", message, fix, self._kind)
            match.last_used_s = now_s
            return match

    def _format_name(self, drone: str) -> str:
        return f"{self._kind.capitalize()} {drone!r}"

    def _make_unknown_error(self, drone: str) -> BoresightError:
        message = f"{self._format_name(drone)} has not started, has ended, or was silent for "
        message += f"{IDLE_TIMEOUT_S:g} s."
        return BoresightError("unknown_drone", message, "Begin its next step.", self._kind)
