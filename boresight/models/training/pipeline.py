"""The training pipeline of every kind of model: resolve, validate, split, encode and fit."""

import time
from dataclasses import replace

import numpy as np

from boresight.data.recording import Recording, require_labels, require_recording
from boresight.data.windows import ensure_flight_count
from boresight.errors import BoresightError
from boresight.models.config import ModelConfig, TargetedConfig, TrainingConfig
from boresight.models.model import TrainedModel, find_model_type
from boresight.models.registry import (
    find_candidate_families,
    find_trainable_families,
    get_model_kind,
    select_family,
)
from boresight.models.site import Site
from boresight.models.training.cross_validation import CrossValidationData
from boresight.models.training.resume import enable_checkpoints
from boresight.models.training.splits import split_flights


def fit_model(
    recording: Recording, config: TrainingConfig, test_share: float = 0.0
) -> TrainedModel:
    """Train on all flights except a `test_share` of them, which is never read.

    After an interruption, the same call resumes from its checkpoints.
    """
    started_s = time.perf_counter()
    model_type, data = prepare_training(recording, config, test_share)
    config_json = TargetedConfig.from_config(config).model_dump_json()
    with enable_checkpoints(f"{recording.fingerprint} {config_json} {test_share}"):
        model = model_type.fit(data)
    model.card.fingerprint = recording.fingerprint
    model.card.training_s = round(time.perf_counter() - started_s, 1)
    return model


def prepare_training(
    recording: Recording, config: TrainingConfig, test_share: float = 0.0
) -> tuple[type[TrainedModel], CrossValidationData]:
    """Return the type of model to fit, and the flights outside `test_share`, split and encoded."""
    model_type, recording, spec = resolve_training(recording, config)
    family = next(iter(find_trainable_families(spec).values()))
    recording = remove_implausible_fixes(recording, spec)
    recording = ensure_flight_count(recording, model_type.min_flight_count + bool(test_share))
    split = split_flights(recording, spec, test_share, family.count_members(spec))
    training = recording.select(~np.isin(recording.flight, split.test))
    model_type.require_learnable_labels(training, split.get_row_folds(training))
    encoder = family.fit_encoder(training, spec)
    return model_type, CrossValidationData.from_recording(training, spec, split, encoder)


def resolve_training(
    recording: Recording, config: TrainingConfig
) -> tuple[type[TrainedModel], Recording, ModelConfig]:
    """Return the type of model, `recording` with the labels that it learns, and its config."""
    require_recording(recording)
    config = TargetedConfig.from_config(config)
    model_type = find_model_type(get_model_kind(select_family(config, recording), config.target))
    recording = model_type.add_training_labels(recording, config)
    spec = resolve_config(config, recording)
    if spec.horizon < model_type.min_horizon:
        message = f"A {model_type.kind} looks ahead, so its horizon cannot be 0."
        fix = "Pass --horizon 1 or more."
        if recording.sample_shape and config.horizon is None:
            message += f" The rows of {recording.source} are independent samples, not tracks."
            fix = "Use a log in time order; `boresight inspect` shows the finding."
        raise BoresightError("bad_argument", message, fix, "horizon")
    return model_type, recording, spec


def remove_implausible_fixes(recording: Recording, spec: ModelConfig) -> Recording:
    """Set the fixes that a model of `recording` would reject to NaN; `problems` gets the reasons.

    NaN, unlike `is_fix_rejected`, also hides them from every fit that reads `position_m`.
    """
    site = Site.from_recording(recording, has_ordered_rows=spec.has_ordered_rows)
    validated, warnings = site.reject_implausible_fixes(recording)
    if not warnings:
        return recording
    problems = (*warnings, *recording.problems)
    return replace(recording, position_m=validated.valid_position_m, problems=problems)


def resolve_config(config: TrainingConfig, recording: Recording) -> ModelConfig:
    """Return `config` resolved for `recording`, with the family's defaults filled in."""
    require_labels(recording)
    assert recording.codebook is not None
    config, near_field = TargetedConfig.from_config(config), recording.is_near_field
    name = select_family(config, recording)
    primary = next(iter(find_candidate_families(name, config.target, near_field).values()))
    defaults = primary.usual_inputs
    inputs = set(config.inputs) or {
        name for name in defaults if recording.has_reading(name).mean() >= 0.5
    }
    absent = inputs - set(recording.sensors)
    if absent or not inputs:
        raise BoresightError(
            "missing_sensor",
            f"{recording.source} has no {' or '.join(sorted(absent) or defaults)} to learn from.",
            f"Restore the readings, or pass --inputs from: {', '.join(recording.sensors)}.",
            "inputs",
        )
    if "gps" in inputs and "height_unit" in recording.assumed:
        datum = "altitude" if "altitude" in recording.columns else "height"
        header = recording.columns.get(datum)
        raise BoresightError(
            "ambiguous_unit",
            f'In {recording.source}, column "{header}" names no unit, and may be metres or feet.',
            f"Pass --column {datum}_m={header} or --column {datum}_ft={header}.",
            "columns",
        )
    ordered = tuple(sensor for sensor in recording.sensors if sensor in inputs)
    values = {"history": primary.get_default_history(ordered), "horizon": primary.horizon}
    if recording.sample_shape:  # independent samples, which no longer window fits
        values = dict(zip(("history", "horizon"), recording.sample_shape, strict=True))
    values |= config.model_dump(exclude_none=True)
    return ModelConfig(
        **values | {"family": name, "inputs": ordered},
        beams=recording.codebook.size,
        near_field=recording.codebook if near_field else None,
    )
