"""Computes a fact's values from the tools, and looks for them in an answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from boresight.errors import BoresightError
from boresight.eval.agents.conversation.cases import ExpectedFact
from boresight.eval.agents.conversation.catalog import CATALOG
from boresight.eval.agents.conversation.numbers import contains_value
from boresight.tools.base import to_json_dict

Value = str | int | float
_MIN_SHARED_STEMS = 3
_STEM_LENGTH = 5  # shorter words are mostly function words


@dataclass(frozen=True)
class ResolvedFact:
    fact: ExpectedFact
    values: list[Value]

    def is_stated(self, answer: str, request: str) -> bool:
        """Return whether `answer` states it. Words repeated from `request` are no paraphrase."""
        if self.fact.match == "paraphrase":
            stems = _extract_stems(" ".join(map(str, self.values))) - _extract_stems(request)
            return len(stems & _extract_stems(answer)) >= _MIN_SHARED_STEMS
        if self.fact.match == "citation":
            return any(_is_cited(answer, str(source)) for source in self.values)
        matches = (_is_mentioned(answer, value) for value in self.values)
        return all(matches) if self.fact.match == "all" else any(matches)

    def __str__(self) -> str:
        values = [f"{v:.4g}" if isinstance(v, float) else str(v)[:40] for v in self.values[:6]]
        return f"{self.fact.tool} {'|'.join(self.fact.fields)} ({', '.join(values)})"


def resolve_fact(fact: ExpectedFact) -> ResolvedFact:
    """Call the fact's tool in the current workspace, and select its values."""
    if fact.tool not in CATALOG or CATALOG[fact.tool].needs_approval:
        names = ", ".join(name for name, entry in CATALOG.items() if not entry.needs_approval)
        raise _make_fact_error(f'A fact cannot come from tool "{fact.tool}".', f"Use: {names}.")
    try:
        result = dict(_flatten_json(to_json_dict(CATALOG[fact.tool].tool(**fact.arguments))))
    except BoresightError as error:
        message = f"The fact {fact.tool}({fact.arguments}) failed: {error.message}"
        raise _make_fact_error(message, error.fix) from error
    values: list[Value] = []
    for pattern in fact.fields:
        selected = {path: value for path, value in result.items() if fnmatchcase(path, pattern)}
        if not selected:
            message = f'The result of {fact.tool} has no field "{pattern}".'
            raise _make_fact_error(message, f"Its fields include {', '.join([*result][:8])}.")
        if fact.match in ("lowest", "highest"):
            values.append(_find_extreme_row(selected, result, fact.match == "lowest"))
        else:
            values += selected.values()
    return ResolvedFact(fact, list(dict.fromkeys(values)))


def _make_fact_error(message: str, fix: str) -> BoresightError:
    return BoresightError("bad_line", message, fix, "conversation_set")


def _flatten_json(node: Any, path: str = "") -> Iterator[tuple[str, Value]]:
    """Yield each value that is not null, with its dotted path, such as `models.0.name`."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _flatten_json(child, f"{path}.{key}".removeprefix("."))
    elif node is not None:
        yield path, node


def _find_extreme_row(selected: dict[str, Value], result: dict[str, Value], lowest: bool) -> Value:
    """Return the name of the row with the extreme value: its `name` field, or else its key."""
    path = (min if lowest else max)(selected, key=lambda path: float(selected[path]))
    row_path = path.rpartition(".")[0]
    return result.get(f"{row_path}.name", row_path.rpartition(".")[2])


def _is_mentioned(answer: str, value: Value) -> bool:
    if not isinstance(value, str):
        return contains_value(answer, value)
    if value[:1].isdigit():  # a flight's number, or a range such as "40 to 50 m"
        texts = re.findall(r"\d+(?:\.\d+)?", value)
        return all(contains_value(answer, float(t) if "." in t else int(t)) for t in texts)
    name = re.escape(value.removesuffix(".csv")).replace("_", "[_ ]")
    return bool(re.search(rf"(?<![\w-]){name}(?![\w-])", answer, re.I))


def _is_cited(answer: str, source: str) -> bool:
    """Return whether `answer` names the document of `source`, or its section as a reference."""
    document, _, section = source.partition("#")
    marker = r"(?:[\[(\"“„«]|\b(?:source|fuente|quelle)s?\b[^.\n]*?)\s*"
    return PurePosixPath(document).name in answer or bool(
        section and re.search(marker + re.escape(section), answer, re.I)
    )


def _extract_stems(text: str) -> set[str]:
    words = re.findall(rf"[^\W\d_]{{{_STEM_LENGTH},}}", text.casefold())
    return {word[:_STEM_LENGTH] for word in words}
