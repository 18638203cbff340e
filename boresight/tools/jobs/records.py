"""Job records, and moving a running job to another queue so that it blocks no short job."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from boresight.errors import BoresightError

JobState = Literal["queued", "running", "done", "failed", "cancelled"]
# Each queue has separate workers, so that a short job never waits behind a long one.
QueueName = Literal["agents", "training", "scoring"]
Json = dict[str, Any]
MAX_ATTEMPTS = 2  # the job itself may be the cause of the crash
FINAL_REPORTS = ("done", "failed", "requeue")  # after one of these, the worker is idle
LEASE_EXPIRED_STATUS = 75  # a worker's exit status when its server's lease expired


def get_utc_now() -> datetime:
    return datetime.now(UTC)


class Progress(BaseModel):
    title: str
    done: int
    total: int | None

    def __str__(self) -> str:
        return f"{self.title}: {self.done}{f' of {self.total}' * bool(self.total)}"


class Problem(BaseModel):
    code: str = Field(description="Stable, for programs to match.")
    field: str | None = Field(description="The argument or setting at fault.")
    message: str
    fix: str


class Job(BaseModel):
    id: str
    tool: str
    arguments: Json
    state: JobState = "queued"
    created: datetime = Field(default_factory=get_utc_now)
    started: datetime | None = None
    ended: datetime | None = None
    attempts: int = Field(0, description="Over 1 if a restart of the server interrupted it.")
    progress: Progress | None = Field(None, description="Of the present stage.")
    thread: str | None = Field(None, description="The conversation that it is a turn of.")
    steps: list[Json] = Field([], description="The agents' steps so far.")
    draft: str | None = Field(None, description="The agents' answer so far.")
    plan: Json | None = Field(None, description="The agents' plan, once it runs.")
    result: Json | None = Field(None, description="The tool's own, when done.")
    text: str | None = Field(None, description="The result in words.")
    error: Problem | None = None

    @property
    def finished(self) -> bool:
        return self.state not in ("queued", "running")

    def apply_report(self, kind: str, value: Any) -> None:
        """Update the job from a worker's report."""
        if kind == "progress":
            self.progress = Progress.model_validate(value)
        elif kind == "step":
            self.steps.append(value)
        elif kind == "draft":
            self.draft = value
        elif kind == "plan":
            self.plan = value
        elif kind == "requeue":  # no attempt failed
            self.state, self.progress, self.attempts = "queued", None, self.attempts - 1
        elif kind == "done":
            self.result, self.text = value["result"], value["text"]
            self.mark_finished("done")
        elif kind == "failed":
            self.error = Problem.model_validate(value)
            self.mark_finished("failed")

    def mark_interrupted(self) -> None:
        """Requeue a running job whose server died, or fail it after `MAX_ATTEMPTS`."""
        if self.state == "running" and self.attempts < MAX_ATTEMPTS:
            self.state, self.progress, self.steps = "queued", None, []
        elif self.state == "running":
            message = f"The server stopped during this job, {self.attempts} times."
            self.apply_report(
                "failed", BoresightError("interrupted", message, "Call again.").to_dict()
            )

    def mark_finished(self, state: JobState) -> None:
        self.state, self.ended = state, get_utc_now()
        self.progress = self.draft = None


class JobRequest(BaseModel):
    tool: str = Field(description="MODULE:NAME, from the registry at dispatch, never a caller.")
    values: Json
    folder: Path = Field(description="Where relative paths start.")
    roots: tuple[Path, ...] | None = Field(description="The confinement that it was accepted in.")


def make_internal_error() -> BoresightError:
    message, fix = "Boresight failed unexpectedly.", "The server's log has the details."
    return BoresightError("internal_error", message, fix)


_current_queue: QueueName | None = None


class RequeueSignal(Exception):  # noqa: N818 - it signals no error
    """Unwinds the job's tool. The server requeues it in `queue_name` with `values`."""

    def __init__(self, queue_name: QueueName, values: Json) -> None:
        super().__init__(queue_name, values)
        self.queue_name, self.values = queue_name, values


def set_current_queue(queue_name: QueueName) -> None:
    global _current_queue
    _current_queue = queue_name


def require_queue(queue_name: QueueName, values: Json) -> None:
    """Requeue the current job, if any, with arguments `values` unless it is in `queue_name`."""
    if _current_queue not in (None, queue_name):
        raise RequeueSignal(queue_name, values)
