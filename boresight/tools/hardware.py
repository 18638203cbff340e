"""Tools that report this machine's resources and estimate training time and latency."""

import psutil
from pydantic import BaseModel, Field

from boresight.data.formatting import format_count
from boresight.data.windows import ensure_flight_count
from boresight.models.config import TrainingConfig
from boresight.models.registry import find_trainable_families, get_model_kind
from boresight.models.training.cost import estimate_training_time
from boresight.models.training.pipeline import resolve_config
from boresight.models.training.splits import MIN_FLIGHT_COUNT, split_flights
from boresight.tools.base import Arguments, tool
from boresight.tools.data import DataArguments

_BUNDLE_TIME_FACTOR = 3  # training time relative to the beam model, which alone is timed


class Hardware(BaseModel):
    cores: int
    free_memory_gb: float
    gpu: str | None

    def __str__(self) -> str:
        return (
            f"Training would get {format_count(self.cores, 'core')}, {self.free_memory_gb:g} GB "
            f"of free memory and {f'the GPU {self.gpu}' if self.gpu else 'no GPU'}."
        )


@tool(name="hardware", changes_state=False)
def get_hardware(arguments: Arguments) -> Hardware:
    """The cores, free memory and GPU that training would get."""
    import torch

    return Hardware(
        cores=torch.get_num_threads(),
        free_memory_gb=round(psutil.virtual_memory().available / 1e9, 1),
        gpu=torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    )


class EstimateArguments(DataArguments, TrainingConfig):
    latency: bool = Field(True, description="Also time a live step, which takes some seconds.")


class CostEstimate(BaseModel):
    training_s: int
    latency_ms: float | None = Field(description="Median, from one new row to its beams.")


@tool(name="estimate", changes_state=False)
def estimate_cost(arguments: EstimateArguments) -> CostEstimate:
    """How long a design would take to train and to predict here, from a short rehearsal."""
    recording = ensure_flight_count(arguments.load_recording(), MIN_FLIGHT_COUNT)
    config = resolve_config(arguments, recording)
    split_flights(recording, config, 0.0)  # raises on too little data, before any approval
    costs = [
        estimate_training_time(recording, config.model_copy(update={"family": family}))
        for family in find_trainable_families(config)
    ]
    factor = _BUNDLE_TIME_FACTOR if get_model_kind(config.family, config.target) == "bundle" else 1
    return CostEstimate(
        training_s=round(factor * sum(seconds for seconds, _ in costs)),
        latency_ms=max(latency().p50_ms for _, latency in costs) if arguments.latency else None,
    )
