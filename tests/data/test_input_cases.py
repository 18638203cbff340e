"""Reads the directories under BORESIGHT_INPUT_CASES, each as its expected.json specifies."""

import json
import os
from pathlib import Path

import pytest

from boresight.tools.base import to_json_dict
from boresight.tools.data import inspect_data

DIRECTORY = os.environ.get("BORESIGHT_INPUT_CASES")
CASES = sorted(Path(DIRECTORY).glob("*/expected.json")) if DIRECTORY else []


@pytest.mark.skipif(not CASES, reason="BORESIGHT_INPUT_CASES names no directory of cases")
@pytest.mark.parametrize("path", CASES, ids=[path.parent.name for path in CASES])
def test_inspect_matches_expected_reading(path):
    case = json.loads(path.read_text())
    summary = to_json_dict(inspect_data(data=[str(path.parent / name) for name in case["data"]]))
    for key, expected in case["inspect"].items():
        if key == "sensors":
            assert set(expected) <= set(summary[key])
        elif isinstance(expected, dict):
            assert expected.items() <= summary[key].items()
        else:
            assert summary[key] == expected, key
    problems = " ".join(summary["problems"]).casefold()
    for text in case["problem_mentions"]:
        assert text.casefold() in " ".join([problems, *summary["unused_columns"]]).casefold()
    for text in case.get("problem_excludes", []):
        assert text.casefold() not in problems
