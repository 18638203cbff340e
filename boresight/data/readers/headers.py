"""Lists the headers and candidate label columns of data that may not be readable yet."""

import re
from collections import defaultdict
from pathlib import Path

from boresight.data.readers.cells import Cells
from boresight.data.readers.columns import ROLES, is_known_header, normalize_header
from boresight.data.readers.multimodal_nf import is_multimodal_nf
from boresight.data.readers.sheet import read_sheet
from boresight.data.readers.table import DataPaths, find_data_files

_SAMPLED_ROWS = 2000
_SAMPLED_FILES = 8
_MIN_RUN_LENGTH = 4
_MAX_HEADERS = 200
_MAX_CANDIDATES = 8


def find_label_candidates(data: DataPaths) -> list[str]:
    """Return the columns of small integers that have no other role, likely labels first."""
    paths = find_data_files(data)
    if is_multimodal_nf(paths[0]):
        return ["BeamIdx"]
    candidates = {item for path in paths[:_SAMPLED_FILES] for item in _rank_label_columns(path)}
    return [header for *_, header in sorted(candidates)][:_MAX_CANDIDATES]


def _rank_label_columns(path: Path) -> list[tuple[bool, bool, str]]:
    cells = Cells(read_sheet(path).head(_SAMPLED_ROWS), path.name)
    candidates = []
    for header in cells.sheet.columns:
        is_label = re.fullmatch(ROLES["label"], normalize_header(header))
        values = cells.get_text(header)
        is_integer = values.str.fullmatch(r"\d{1,4}([.,]0)?|").all() and values.nunique() > 1
        if is_label or (is_integer and not is_known_header(header)):
            candidates.append((not is_label, "beam" not in normalize_header(header), header))
    return candidates


def list_headers(data: DataPaths) -> tuple[list[str], dict[str, list[str]]]:
    """Return the single headers of `data`'s tables, and the runs of numbered ones by prefix."""
    paths = [path for path in find_data_files(data)[:_SAMPLED_FILES] if not is_multimodal_nf(path)]
    groups = defaultdict(list)
    for header in dict.fromkeys(header for path in paths for header in read_sheet(path).columns):
        groups[header.rstrip("0123456789") or header].append(header)
    numbered = {prefix: group for prefix, group in groups.items() if len(group) >= _MIN_RUN_LENGTH}
    singles = [name for prefix, group in groups.items() if prefix not in numbered for name in group]
    return singles[:_MAX_HEADERS], numbered
