"""Test and cross-validation splits by flight, and recognition of training rows by content."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from boresight.data.duplicates import MIN_MATCH_COUNT, find_duplicate_flights, hash_row_runs
from boresight.data.formatting import join_names
from boresight.data.recording import Recording
from boresight.data.windows import Windows, partition_flights
from boresight.errors import BoresightError
from boresight.models.config import ModelConfig
from boresight.models.encoding import extrapolate_missing_fixes, is_present
from boresight.radio.types import BoolArray, IntArray, TextArray

HELD_OUT_FOLD = -1
TRAIN_ONLY_FOLD = -2  # trains every member, so it is never scored
TEST_SHARE = 0.25  # of the flights, where cross-validation is not available
MIN_FLIGHT_COUNT = 3
MIN_WINDOW_COUNT = 40


class Split(BaseModel):
    folds: list[list[str]] = Field(description="Flights that member n never saw, for each n.")
    test: list[str] = Field(description="Flights that no member saw and that chose nothing.")
    taught: list[str] = Field([], description="With a single fold, the flights outside it.")

    def get_row_folds(self, recording: Recording) -> IntArray:
        fold = np.where(np.isin(recording.flight, self.taught), TRAIN_ONLY_FOLD, HELD_OUT_FOLD)
        for index, flights in enumerate(self.folds):
            fold[np.isin(recording.flight, flights)] = index
        return fold


def get_split_labels(fold: IntArray) -> TextArray:
    """Return the `split` column for windows with the given fold indices.

    "in_sample" arises only for the training flights of a single-network model.
    """
    return np.select(
        [fold == HELD_OUT_FOLD, fold == TRAIN_ONLY_FOLD], ["unseen", "in_sample"], "out_of_fold"
    )


def get_in_sample_warnings(fold: IntArray) -> list[str]:
    """Return a warning if any window of `fold` has no out-of-fold prediction."""
    if not (window_count := int((fold == TRAIN_ONLY_FOLD).sum())):
        return []
    return [
        f"{window_count:,} windows are training data of this single-network model. Their split is "
        '"in_sample", and they overstate its accuracy.'
    ]


def find_usable_windows(recording: Recording, spec: ModelConfig) -> BoolArray:
    """Return a mask of the rows that end a window with complete inputs and labels."""
    assert recording.beam is not None
    windows = Windows.from_recording(recording, spec.history, spec.horizon)
    usable = windows.is_scorable(recording.beam[:, 0])
    for sensor in spec.inputs:
        present = recording.has_reading(sensor)
        if sensor == "gps" and present.any():
            present = is_present(extrapolate_missing_fixes(recording))
        usable &= windows.is_complete(present)
    return usable


def split_flights(
    recording: Recording, spec: ModelConfig, test_share: float, fold_count: int = 5
) -> Split:
    original = find_duplicate_flights(recording)  # copies stay on one side of every split
    is_usable = find_usable_windows(recording, spec)
    flights = original[is_usable]
    names, min_count = np.unique(flights), MIN_FLIGHT_COUNT + bool(test_share)
    if len(flights) < MIN_WINDOW_COUNT or len(names) < min_count:
        raise make_too_little_data_error(
            recording,
            spec,
            f"There are {len(flights)} in {len(names)} flights, and holding whole flights out "
            f"needs {MIN_WINDOW_COUNT} in {min_count}",
        )
    if recording.city is not None and len(np.unique(recording.city[is_usable])) >= min_count - 1:
        original, flights = recording.city, recording.city[is_usable]  # a model can memorise a map
        names = np.unique(flights)
    test = (
        partition_flights(flights, [1 - test_share, test_share], spec.seed)[1] if test_share else []
    )
    flights = flights[~np.isin(flights, test)]
    group_count = min(fold_count, len(names) - len(test))
    shares = (
        [1 / group_count] * group_count
        if fold_count > 1
        else [spec.validation_share, 1 - spec.validation_share]
    )
    groups = partition_flights(flights, shares, spec.seed)
    too_short = np.setdiff1d(original, names).tolist()  # to score, but usable for training
    for index, flight in enumerate(too_short):
        groups[index % group_count if fold_count > 1 else 1].append(flight)
    *groups, test = (
        np.unique(recording.flight[np.isin(original, group)]).tolist() for group in [*groups, test]
    )
    return Split(folds=groups[:fold_count], test=test, taught=groups[1] if fold_count == 1 else [])


def make_too_little_data_error(
    recording: Recording, spec: ModelConfig, cause: str
) -> BoresightError:
    return BoresightError(
        "too_little_data",
        f"{recording.source} has too little data. A window is {spec.history + spec.horizon} rows "
        f"in a run with {join_names(spec.inputs)} and a label. {cause}.",
        "Record more flights; scattered rows can be trained on with --history 1 --horizon 0. "
        "`boresight inspect` shows gaps and missing readings.",
        "data",
    )


@dataclass(frozen=True)
class TrainingRowIndex:
    keys: NDArray[np.uint64]
    fold: IntArray

    @classmethod
    def from_recording(cls, recording: Recording, fold_of_row: IntArray) -> Self:
        keys, rows = hash_row_runs(recording)
        return cls(keys, fold_of_row[rows].astype(np.int8))

    def merge(self, other: TrainingRowIndex) -> TrainingRowIndex:
        return TrainingRowIndex(np.append(self.keys, other.keys), np.append(self.fold, other.fold))

    def get_row_folds(self, recording: Recording) -> IntArray:
        """Return each row's training fold, or HELD_OUT_FOLD for the rows of a new flight."""
        keys, rows = hash_row_runs(recording)
        known = pd.Series(self.fold, self.keys).groupby(level=0).first()
        matched = pd.Series(known.reindex(keys).to_numpy(float)).groupby(rows).first()
        flights = matched.reindex(range(len(recording))).groupby(recording.flight)
        min_matches = np.minimum(MIN_MATCH_COUNT, flights.transform("size") / 2)
        filled = flights.ffill().fillna(flights.bfill())
        return np.asarray(
            filled.where(flights.transform("count") >= min_matches, HELD_OUT_FOLD), dtype=np.int64
        )
