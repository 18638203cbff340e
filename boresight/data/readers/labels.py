"""Rejects input columns that leak the label."""

import numpy as np

from boresight.data.readers.cells import Cells
from boresight.data.readers.positions import POSITION_ROLES
from boresight.data.recording import NO_BEAM, Recording
from boresight.errors import BoresightError
from boresight.radio.types import FloatArray

_MIN_ROWS = 20
_COPY_RESIDUAL = 1e-3  # of the column's std; a beam that tracks a position gives 15 times this


def reject_label_leakage(recording: Recording, cells: Cells) -> None:
    """Raise if a position column is a copy of a label. `recording` is in the table's row order."""
    labels: dict[str, FloatArray] = {}
    if recording.beam is not None:
        beam = recording.beam[:, 0]
        labels["best beam"] = np.where(beam == NO_BEAM, np.nan, beam)
    if recording.blocked is not None:
        labels["blockage label"] = recording.blocked[:, 0]
    input_roles = POSITION_ROLES if recording.position_m is not None else ()
    for role in filter(recording.columns.__contains__, input_roles):
        header = recording.columns[role]
        for name, label in labels.items():
            if _is_copy(cells.parse_numbers(header), label):
                raise BoresightError(
                    "label_as_input",
                    f'In {cells.source}, column "{header}" is a copy of the {name}, so a model '
                    "would read its answer from its input.",
                    f"Remove the column, or name the measured one with --column {role}=COLUMN.",
                    "label",
                )


def _is_copy(feature: FloatArray, label: FloatArray) -> bool:
    """Return whether `feature` equals `label` up to an offset and a scale."""
    is_finite = np.isfinite(feature + label)
    feature, label = feature[is_finite], label[is_finite]
    class_count = len(np.unique(label))
    if class_count < 2 or len(label) < max(_MIN_ROWS, 2 * class_count) or not np.ptp(feature):
        return False
    if class_count == 2:  # a line passes through any two points
        return bool(np.array_equal(feature, label))
    # Where a beam only follows a position, the position still varies within the beam.
    residual = feature - np.polyval(np.polyfit(label, feature, 1), label)
    return bool(residual.std() < _COPY_RESIDUAL * feature.std())
