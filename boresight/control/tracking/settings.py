"""The tracker's settings, which `Tracker`, `Fleet`, the tools and the replay share."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from boresight.errors import BoresightError

MAX_DELAY_STEPS = 20
PowerUnit = Literal["linear", "dbm"]


class TrackerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    delay_steps: int = Field(
        0, ge=0, le=MAX_DELAY_STEPS, description="The chosen beam is served so many steps later."
    )
    max_probes: int | None = Field(None, ge=1, description="A cap on one step's probes.")
    switch_cost_db: float = Field(
        0.02, ge=0, allow_inf_nan=False, description="The expected gain that a beam switch needs."
    )
    max_report_age_steps: int | None = Field(
        None, ge=0, description="Serve only beams reported within so many steps; default: any."
    )
    fixed_probes: bool = Field(
        False, description="Probe one subset, chosen from the training data, at every step."
    )
    use_predictor: bool | None = Field(
        None,
        description="Run the model's network for the prior; default: if it reads a camera, LiDAR "
        "or radar.",
    )

    @classmethod
    def from_values(cls, **values: Any) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            field = str(first["loc"][0])
            message = f"{field} is {first['input']!r}: {first['msg'].lower()}."
            fix = f"The settings are budget, {', '.join(cls.model_fields)}."
            raise BoresightError("bad_value", message, fix, field) from error


class LiveSettings(TrackerSettings):
    power_unit: PowerUnit = Field("linear", description="Of the reported powers.")


def require_budget(beams_per_step: float) -> None:
    if not 1 <= beams_per_step < math.inf:
        message = f"A budget of {beams_per_step:g} beams a step cannot keep a link."
        raise BoresightError("bad_value", message, "Give at least 1, such as 3.2.", "budget")
