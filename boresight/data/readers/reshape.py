"""Reshapes tables to one step a row and one value a cell: windows in a row, lists in a cell."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

from boresight.data.readers.cells import Cells
from boresight.data.readers.columns import LEVEL, ROLES, normalize_header
from boresight.data.readers.options import require_shape
from boresight.radio.types import FloatArray, IntArray

# Columns whose lists become numbered columns: powers by beam, or a report's beams and levels.
LIST_HEADER = rf"({LEVEL})s?(dbm?|index|idx)?|(best|top)?(beam|ssb)(id|idx|index)?s?"
_SAMPLED_ROWS = 50
_NUMBER = r"(?:[-+]?[\d.]+(?:e[-+]?\d+)?|nan)"
_LIST = (
    rf"(?is)[\[({{]+\s*{_NUMBER}([\s,;\[\]]+{_NUMBER})+[\s,]*[\])}}]+"
    rf"|{_NUMBER}((,\s+|\s+|\s*[;|]\s*){_NUMBER})+|{_NUMBER}(,{_NUMBER}){{2,}}|-?\d+\.\d+,-?\d+\.\d+"
)


def _get_list_text(cells: Cells, header: str) -> pd.Series[str]:
    """Return the column as text, in which Parquet's arrays are bracketed lists too."""
    column = cells.sheet[header]
    if column.dtype == object and column.map(np.ndim).any():
        return column.map(lambda cell: str(np.ravel(cell).tolist()) if np.ndim(cell) else "")
    return cells.get_text(header)


def has_lists(cells: Cells, header: str) -> bool:
    if pd.api.types.is_numeric_dtype(cells.sheet[header]):
        return False
    sample = Cells(cells.sheet[[header]].dropna().head(_SAMPLED_ROWS), cells.source)
    text = _get_list_text(sample, header).str.replace(r"np\.\w+\(|\)(?=.)", "", regex=True)
    return bool(len(text) and text.str.fullmatch(_LIST).mean() > 0.5)


def parse_lists(cells: Cells, header: str) -> FloatArray:
    """Return the lists as rows, (rows, longest list), padded with NaN."""
    text = _get_list_text(cells, header)
    fix = "Write every number of the list: NumPy abbreviates long arrays when it prints them."
    cells.reject_cells(header, text.str.contains("...", regex=False).to_numpy(), "a list", fix)
    tokens = text.str.replace(r"np\.\w+|[\[\](){},;|]", " ", regex=True).str.split()
    counts = np.array([len(row) for row in tokens])
    require_shape(cells.source, len(counts), int(counts.max()))
    flat = pd.Series([token for row in tokens for token in row], dtype="str")
    numbers = pd.to_numeric(flat, errors="coerce").to_numpy(float)
    is_invalid = np.isnan(numbers) & ~flat.str.fullmatch("(?i)nan|none|null").to_numpy()
    row = np.repeat(np.arange(len(counts)), counts)
    cells.reject_cells(
        header, np.isin(np.arange(len(counts)), row[is_invalid]), "a list of numbers"
    )
    values = np.full((len(counts), counts.max()), np.nan)
    values[np.arange(counts.max()) < counts[:, None]] = numbers
    return values


_STEP_SUFFIX = re.compile(r"(.*\S)[_ ]t?(\d{1,2})")
_LABEL = f"{ROLES['label']}|{ROLES['blocked']}|unit1(pwr(60ghz)?|blockage)"
_FILE_INPUT = "|".join(
    [*(ROLES[role] for role in ("camera", "lidar", "radar")), "unit2(loc|loccal|pos)"]
)
_NUMERIC_INPUT = "|".join(ROLES[role] for role in ("lat", "lon", "x", "y", "height_m", "height_ft"))
_MIN_NUMERIC_STEPS = 3  # lat_1 and lat_2 may be two devices
SAMPLE_HEADER, GROUP_HEADER = "\0sample", "\0group"  # no file's header can equal these


class Unstacked(NamedTuple):
    cells: Cells
    sample_shape: tuple[int, int] | None = None  # history and horizon, if a line had several steps
    label: str | None = None  # a single step's label, which keeps its numbered header


def unstack_windows(cells: Cells) -> Unstacked:
    """Return one row per step for a table of numbered columns such as unit1_rgb_1 to unit1_rgb_5.

    An unnumbered label belongs to the last step, and any other unnumbered column to every step.
    """
    inputs, labels = _find_step_columns(cells)
    families, sheet = inputs | labels, cells.sheet
    steps = sorted({step for columns in families.values() for step in columns})
    if not inputs and steps != [1]:
        return Unstacked(cells)
    if len(steps) == 1:
        names = {columns[steps[0]]: name for name, columns in families.items()}
        is_label = re.compile(ROLES["label"]).fullmatch
        found = [h for h in sheet.columns if is_label(normalize_header(names.get(h, h)))]
        names = {header: name for header, name in names.items() if header not in found}
        label = found[0] if len(found) == 1 else None
        return Unstacked(Cells(sheet.rename(columns=names), cells.source), label=label)
    numbered = [header for columns in families.values() for header in columns.values()]
    shared = sheet.drop(columns=[*numbered, *families], errors="ignore")
    require_shape(cells.source, len(sheet) * len(steps), shared.shape[1] + len(families))
    final = [header for header in shared.columns if re.fullmatch(_LABEL, normalize_header(header))]
    shared = shared.assign(
        **{SAMPLE_HEADER: np.arange(len(sheet)), GROUP_HEADER: _group_overlapping(cells, inputs)}
    )
    frames = [
        shared.drop(columns=final if step != steps[-1] else []).assign(
            **{name: sheet[columns[step]] for name, columns in families.items() if step in columns}
        )
        for step in steps
    ]
    history = steps.index(max(max(columns) for columns in inputs.values())) + 1
    rows = pd.concat(frames).sort_values(SAMPLE_HEADER, kind="stable")
    return Unstacked(Cells(rows, cells.source), (history, len(steps) - history))


def _find_step_columns(cells: Cells) -> tuple[dict[str, dict[int, str]], ...]:
    """Return the numbered inputs and the numbered labels: name, then step, to header."""
    families: dict[str, dict[int, str]] = defaultdict(dict)
    for header in cells.sheet.columns:
        if match := _STEP_SUFFIX.fullmatch(header):
            families[match[1]][int(match[2])] = header
    inputs, labels = {}, {}
    for name, columns in families.items():
        key, first_step = normalize_header(name), min(columns)
        if max(columns) - first_step >= len(columns) or name in cells.sheet.columns:
            continue
        if re.fullmatch(_LABEL, key):
            if "pwr" not in key or not cells.is_numeric(columns[first_step]):
                labels[name] = columns
        elif first_step <= 1 and (
            (re.fullmatch(_FILE_INPUT, key) and not cells.is_numeric(columns[first_step]))
            or (re.fullmatch(_NUMERIC_INPUT, key) and len(columns) >= _MIN_NUMERIC_STEPS)
        ):
            inputs[name] = columns
    return inputs, labels


def _group_overlapping(cells: Cells, inputs: dict[str, dict[int, str]]) -> IntArray:
    """Number the groups of windows that share a step, which a split must keep together."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    longest, row_count = max(inputs.values(), key=len), len(cells.sheet)
    alike = [columns for columns in inputs.values() if columns.keys() == longest.keys()]
    readings = pd.concat(
        pd.util.hash_pandas_object(cells.sheet[[columns[step] for columns in alike]], index=False)
        for step in longest
    )
    has_reading = cells.sheet[list(longest.values())].notna().to_numpy().T.ravel()
    window = np.tile(np.arange(row_count), len(longest))[has_reading]
    first = pd.Series(window).groupby(readings.to_numpy()[has_reading]).transform("first")
    links = coo_array((np.ones(len(window)), (window, first.to_numpy())), (row_count, row_count))
    return np.asarray(connected_components(links, directed=False)[1] + 1)


def extrapolate_window_fixes(position_m: FloatArray, step_count: int) -> tuple[FloatArray, int]:
    """Extrapolate the steps at which no window has a fix. Also return the count of given steps."""
    windows = position_m.reshape(-1, step_count, 3).copy()
    given_count = int(np.isfinite(windows).all(axis=2).any(axis=0).cumprod().sum())
    for step in range(given_count, step_count) if given_count >= 2 else ():
        windows[:, step] = 2 * windows[:, step - 1] - windows[:, step - 2]
    return windows.reshape(-1, 3), given_count
