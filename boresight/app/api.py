"""The Python API: `load`, `train` and `load_model`. Models have `predict` and `evaluate`."""

from typing import Any

from boresight.control.tracking.tracker import Tracker
from boresight.data.readers.options import ReadOptions
from boresight.data.readers.table import DataPath, DataPaths, list_data_paths, read_recording
from boresight.data.recording import Recording
from boresight.errors import BoresightError
from boresight.models.config import TargetedConfig
from boresight.models.model import TrainedModel
from boresight.models.store import ModelStore
from boresight.models.training.pipeline import fit_model
from boresight.tools.base import validate_arguments
from boresight.tools.models import train_and_store

__all__ = ["BoresightError", "Tracker", "load", "load_model", "train"]


def load(data: DataPaths, *more_data: DataPath, **options: Any) -> Recording:
    """Read tables, flight logs or directories as one recording.

    Options: label, columns, beams, first_beam, clock_offset_s.
    """
    return read_recording(
        [*list_data_paths(data), *more_data], validate_arguments(ReadOptions, options)
    )


def train(
    recording: Recording, name: str | None = None, *, replace: bool = False, **design: Any
) -> TrainedModel:
    """Train a model, and store it if it has a name.

    replace: allow an existing `name` to pass to another site, codebook or kind of model.
    Design: target, family, inputs, history, horizon, layers, heads, width, trained_layers, preset,
    epochs, seed. Whatever they give has `predict`, `evaluate` and `card`.
    """
    config = validate_arguments(TargetedConfig, design)
    if name is None:
        return fit_model(recording, config)
    return train_and_store(recording, config, name, replace)


def load_model(name: str) -> TrainedModel:
    return ModelStore().load(name)
