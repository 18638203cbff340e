"""The schemas of a plan, its command, its violations and its planning context."""

import json
from typing import Any, Literal

from pydantic import BaseModel, Field

from boresight.agents.task import Task
from boresight.agents.task.schema import Goal, summarise_task
from boresight.data.formatting import join_names
from boresight.data.recording import SENSORS, Sensor
from boresight.models.config import Mode
from boresight.models.registry import has_size_options

Method = Literal["hybrid", "nf-track", "enwar", "tracker"]
_GOAL_SUFFIX: dict[Goal, str] = {
    "beam": "",
    "blockage": ", and predict blockages",
    "trajectory": ", and predict the trajectory",
    "track": ", and run the tracker",
    "control": ", and run the control loop",
}


class Plan(BaseModel):
    goal: Goal = "beam"
    method: Method = "hybrid"
    data: str | list[str]
    label: str | None
    columns: dict[str, str] = {}
    beams: int | None = None
    first_beam: int | None = None
    clock_offset_s: float | None = None
    accuracy: float | None
    top_k: int | None
    budget: float | None = None
    family: str
    mode: Mode
    inputs: tuple[Sensor, ...]
    layers: int = 2
    heads: int = 2
    reuse: str | None = Field(None, description="A stored model; null means train.")
    why: str = Field(description="The planner's own words.")
    citations: list[str] = []
    training_s: int | None = Field(None, description="Estimated on this machine.")
    latency_ms: float | None = None

    @property
    def design(self) -> dict[str, Any]:
        return self.model_dump(include={"family", "inputs", "layers", "heads"})

    @property
    def size(self) -> str:
        layers, heads = "s" * (self.layers > 1), "s" * (self.heads > 1)
        shape = f", {self.layers} layer{layers}, {self.heads} head{heads}"
        return self.family + shape * has_size_options(self.family)

    @property
    def costs(self) -> str:
        costs = []
        if self.training_s:
            costs.append(f"about {max(round(self.training_s, -1), 10)} s to train")
        if self.latency_ms:
            costs.append(f"{self.latency_ms:.3g} ms a step")
        return ", ".join(costs)

    def has_size(self, family: str, layers: int, heads: int) -> bool:
        same_shape = not has_size_options(family) or (self.layers, self.heads) == (layers, heads)
        return self.family == family and same_shape

    def __str__(self) -> str:
        action = f"reuse {self.reuse}" if self.reuse else "train a model"
        sensors = join_names(self.inputs)
        return f"{action} ({self.size}) in {self.mode} mode, on {sensors}{_GOAL_SUFFIX[self.goal]}"


class Command(BaseModel):
    tool: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        values = {
            key: json.dumps(value, ensure_ascii=False) for key, value in self.arguments.items()
        }
        return f"{self.tool}({', '.join(f'{key}={value}' for key, value in values.items())})"


class PlanViolation(BaseModel):
    """Why a plan was rejected. `allowed` restricts the planner's next choices, by field."""

    point: str
    reason: str
    allowed: dict[str, list[str | int]] = {}


class Attempt(BaseModel):
    """A plan that ran and missed the target on validation flights."""

    plan: Plan
    model: str
    validation_score: float


class PlanningContext(BaseModel):
    """A complete task, with what the planner and the assessor need to know of its history."""

    task: Task
    data: str | list[str]  # absolute
    columns: dict[str, str] = {}  # role to header, where the manager mapped any
    codebook: dict[str, int | float] = {}  # beams, first_beam and clock_offset_s, where given
    words: str = ""  # the manager's messages about this task
    attempts: list[Attempt] = []
    faults: list[PlanViolation] = []  # of every plan since the last attempt

    @property
    def goal(self) -> Goal:
        return self.task.goal or "beam"

    @property
    def summary(self) -> str:
        """The task in words, without its path, which is long and tells an LLM nothing."""
        return summarise_task(self.task.model_copy(update={"data_path": None}))

    @property
    def target(self) -> float:
        """The required accuracy; 0 if the task sets none, so that any score meets it."""
        return self.task.accuracy or 0.0

    @property
    def top_k(self) -> int | None:
        """The k of the target, or None if the target is not a top-k accuracy."""
        if self.goal in ("beam", "trajectory"):
            return self.task.top_k or 1
        return None if self.goal == "blockage" else self.task.top_k

    @property
    def objectives(self) -> dict[str, Any]:
        values = {"goal": self.goal, "accuracy": self.task.accuracy, "top_k": self.top_k}
        return values | {"budget": self.task.budget if self.goal in ("track", "control") else None}

    @property
    def requested_mode(self) -> Mode:
        return self.task.data_format or "multi"

    @property
    def read_options(self) -> dict[str, Any]:
        """The data tools' arguments. In a blockage or control job, `label` may mark blockages."""
        label, columns = self.task.label, self.columns
        name = (label or "").lower()
        is_blockage = self.goal == "blockage" or (self.goal == "control" and "block" in name)
        if label and is_blockage and "beam" not in name:
            columns = columns | {"blocked": label}
            label = None
        return {"data": self.data, "label": label, "columns": columns, **self.codebook}

    def get_inputs(self, mode: Mode) -> tuple[Sensor, ...]:
        """Return the sensors that the hybrid method uses in `mode`."""
        numeric = set(self.task.sensors or ()) - {"camera"} or {"gps"}
        chosen = (set() if mode == "image" else numeric) | (
            set() if mode == "numeric" else {"camera"}
        )
        return tuple(sensor for sensor in SENSORS if sensor in chosen)
