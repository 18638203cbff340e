"""Detection of duplicate rows and flights, also under other names or with other rounding."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from boresight.data.recording import Recording
from boresight.data.windows import Windows
from boresight.radio.types import FloatArray, IntArray, TextArray

MIN_MATCH_COUNT = 8
_BATCH_ROWS = 8192
_RUN_LENGTH = 3
_LABEL_RUNS = ((24, 8), (96, 6))  # (length, min changes), for fast passes and slow flights


def hash_row_runs(recording: Recording) -> tuple[NDArray[np.uint64], IntArray]:
    """Return hashes of short runs of consecutive readings, and the last row of each run.

    Runs of labels are invariant to rounding of the readings. A nearly constant run is not
    hashed, since it would match every hover or launch pad.
    """
    signals: list[tuple[FloatArray | IntArray, int, int]] = []
    if recording.position_m is not None:
        horizontal = recording.position_m[:, :2].round(3 if recording.origin else 6)
        signals.append((horizontal, _RUN_LENGTH, _RUN_LENGTH - 1))
    # The few rounded levels of a partial report recur in every flight.
    if recording.power is not None and (recording.power_beams is None or recording.is_near_field):
        levels = np.log(recording.power[:, 0, :8] + 1e-30).round(2)
        signals.append((levels, _RUN_LENGTH, _RUN_LENGTH - 1))
    if "camera" in recording.files:
        signals.append(
            (recording.files["camera"].size_bytes[:, None], _RUN_LENGTH, _RUN_LENGTH - 1)
        )
    if recording.beam is not None:
        signals += [(recording.beam, *run) for run in _LABEL_RUNS]

    keys = [np.empty(0, np.uint64)]
    rows = [np.empty(0, np.int64)]
    for values, length, min_changes in signals:
        windows = Windows.from_recording(recording, length, 0)
        change_counts = np.append(0, (np.abs(np.diff(values, axis=0)) > 0).any(axis=1).cumsum())
        changes = change_counts - change_counts[windows.last + 1 - windows.observed_count]
        rows.append(np.flatnonzero(changes >= min_changes))
        for start in range(0, len(rows[-1]), _BATCH_ROWS):  # bounds the memory
            runs = values[windows.select(rows[-1][start : start + _BATCH_ROWS]).observed_rows] + 0.0
            table = pd.DataFrame(runs.reshape(len(runs), -1), dtype=float)
            keys.append(np.asarray(pd.util.hash_pandas_object(table, index=False), np.uint64))
    return np.concatenate(keys), np.concatenate(rows)


def find_duplicate_flights(recording: Recording) -> TextArray:
    """Return each row's flight name; for a duplicate flight, the name of the earlier original."""
    keys, rows = hash_row_runs(recording)
    flight = pd.Series(recording.flight[rows])
    first = flight.groupby(keys).transform("first")
    matches = pd.DataFrame({"copy": flight, "of": first, "row": rows})[flight != first]
    counts = matches.groupby(["copy", "of"])["row"].nunique().sort_values()
    original_names = dict(counts[counts >= MIN_MATCH_COUNT].index.tolist())
    return pd.Series(recording.flight).replace(original_names).to_numpy(str)
