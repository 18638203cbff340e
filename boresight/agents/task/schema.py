"""The schema of the manager's task."""

from collections.abc import Collection
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from boresight.data.formatting import join_names

Goal = Literal["beam", "blockage", "trajectory", "track", "control"]
Sensor = Literal["gps", "camera", "lidar", "radar", "sweeps"]
DataFormat = Literal["numeric", "image", "multi"]

_BEAM_FIELDS = ("uav_count", "data_path", "data_format", "label", "accuracy")

_GOAL_NAMES: dict[Goal, str] = {
    "beam": "Beam prediction",
    "blockage": "Blockage prediction",
    "trajectory": "Trajectory prediction",
    "track": "Beam tracking",
    "control": "Link control",
}


class Task(BaseModel):
    """Each field is None unless the manager stated it. No goal means beam prediction."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    summary: str | None = None
    goal: Goal | None = None
    sensors: list[Sensor] | None = Field(default=None, min_length=1)
    avoided: list[Sensor] | None = Field(default=None, min_length=1)  # where none are named
    budget: float | None = Field(default=None, ge=1)  # mean beams probed a step
    latency_ms: float | None = Field(default=None, gt=0)
    uav_count: int | None = Field(default=None, ge=1)
    data_path: str | None = Field(default=None, min_length=1)  # as typed
    more_data_paths: list[str] | None = Field(default=None, min_length=1)  # of the same recording
    data_format: DataFormat | None = None
    label: str | None = Field(default=None, min_length=1)
    accuracy: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=1)

    @property
    def data_paths(self) -> list[str]:
        return [self.data_path, *(self.more_data_paths or ())] if self.data_path else []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def missing(self) -> list[str]:
        """What the goal needs and is still unknown. Only beam prediction needs more than data."""
        if self.goal not in (None, "beam"):
            return [] if self.data_path else ["data_path"]
        is_street = "radar" in (self.sensors or ())
        required = [name for name in _BEAM_FIELDS if not (is_street and name == "uav_count")]
        return [name for name in required if getattr(self, name) is None]

    @model_validator(mode="before")
    @classmethod
    def _drop_derived_fields(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {name: value for name, value in values.items() if name != "missing"}
        return values


def sort_sensors(sensors: Collection[Sensor]) -> tuple[Sensor, ...]:
    return tuple(sensor for sensor in get_args(Sensor) if sensor in sensors)


def get_data_format(sensors: Collection[Sensor]) -> DataFormat:
    if set(sensors) == {"camera"}:
        return "image"
    modalities = {"gps" if sensor == "sweeps" else sensor for sensor in sensors}  # both are tables
    return "multi" if len(modalities) > 1 else "numeric"


def summarise_task(task: Task) -> str:
    """Return a one-sentence summary, built only from the fields so that it invents no value."""
    opening = _GOAL_NAMES[task.goal or "beam"]
    if task.uav_count:
        opening += f" for {task.uav_count} drone{'s' if task.uav_count > 1 else ''}"
    inputs = join_names(task.sensors or (), "") or (task.data_format and f"{task.data_format} data")
    target = [task.accuracy and f"{task.accuracy * 100:g}%", task.top_k and f"top-{task.top_k}"]
    clauses = [
        opening,
        task.data_path and f"data in {join_names(task.data_paths)}",
        inputs and f"using {inputs}",
        task.avoided and f"without {' or '.join(task.avoided)}",
        task.budget and f"probing {task.budget:g} beams a step",
        task.label and f"label {task.label}",
        any(target) and f"target {' '.join(part for part in target if part)} accuracy",
        task.latency_ms and f"within {task.latency_ms:g} ms",
    ]
    return ", ".join(clause for clause in clauses if clause) + "."
