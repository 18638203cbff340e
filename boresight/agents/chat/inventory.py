"""The models and files that a message can refer to."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path, PurePath
from typing import Self

from boresight.agents.text import (
    contains_phrase,
    is_path_like,
    mask_names,
    split_words,
    to_absolute,
)
from boresight.confinement import is_readable
from boresight.models.store import ModelStore
from boresight.tools.site.step_context import list_sites
from boresight.tools.uploads import list_datasets

_MIN_SIMILARITY = 0.85
_MAX_NAMES = 40  # of each kind, in a schema


@dataclass(frozen=True)
class Inventory:
    models: list[str]
    files: dict[str, str]  # the name that the LLM sees, to the absolute path
    words: list[str]  # of the message, which may name a model that does not exist
    mentioned_models: list[str]
    mentioned_files: list[str]  # `typed_files`, or else those that its words resemble
    typed_files: list[str]
    new_files: list[str]  # the typed ones that do not exist
    sites: list[str]  # those with a log

    @classmethod
    def collect(cls, message: str, focus: Mapping[str, str]) -> Self:
        """focus: the `model` and `data` that the conversation used last."""
        words, models = split_words(message), ModelStore().list_names()
        files = _name_files([str(dataset.path) for dataset in list_datasets().datasets])
        for word in words:
            path = to_absolute(word)
            if (_is_present(path) and word not in models) or (
                is_path_like(word) and word not in files
            ):
                files = {name: other for name, other in files.items() if other != path}
                files[word] = path
        if (last := focus.get("data")) and last not in files.values():
            files[last if Path(last).name in files else Path(last).name] = last
        typed_files = [word for word in words if word in files]
        prose = _correct_spelling(mask_names(message, typed_files), models)
        mentioned_models = _find_models(prose, models)
        return cls(
            models,
            files,
            [word for word in words if re.fullmatch(r"\w[\w-]*", word)][:_MAX_NAMES],
            mentioned_models[:_MAX_NAMES],
            (typed_files or find_similar_names(mask_names(prose, mentioned_models), files))[
                :_MAX_NAMES
            ],
            typed_files,
            [name for name in typed_files if not _is_present(files[name])],
            list_sites(),
        )

    def get_file_name(self, path: str) -> str:
        return next((name for name, other in self.files.items() if other == path), Path(path).name)

    def generalize_names(self, text: str) -> str:
        """Return `text` with names in the generic form that the retrieved examples use."""
        text = mask_names(text, self.mentioned_files, "the file")
        text = mask_names(_correct_spelling(text, self.models), self.mentioned_models, "the model")
        text = mask_names(text, self.sites, "the site")
        return re.sub(
            r"(?i)\b(?:the |our |my )?(?:model |file )?(the (model|file))(?: \2)?\b", r"\1", text
        )


def _is_present(path: str) -> bool:
    return is_readable(path) and os.path.exists(path)  # noqa: PTH110 - it never raises


def _correct_spelling(text: str, names: Collection[str]) -> str:
    """Replace the words that are one of `names` but for a typing error. Digits must be exact."""
    plain_names = [name for name in names if name.isalpha()]

    def correct_word(word: re.Match[str]) -> str:
        return next(iter(get_close_matches(word[0], plain_names, 1, _MIN_SIMILARITY)), word[0])

    return re.sub(r"(?<![\w-])[^\W\d_]{5,}(?![\w-])", correct_word, text)


def _find_models(text: str, names: Collection[str]) -> list[str]:
    """Return the `names` in `text`, in which a space may stand for a hyphen or an underscore."""
    found: list[str] = []
    for name in sorted(names, key=len, reverse=True):
        if (masked := mask_names(text, [name, re.sub(r"[_-]", " ", name)])) != text:
            found, text = [*found, name], masked
    return sorted(found)


def find_similar_names(text: str, names: Collection[str]) -> list[str]:
    """Return the `names` with the most words in `text`, as "storm" is in after_storm.csv."""
    counts = {
        name: sum(
            contains_phrase(text, word) for word in re.findall(r"[^\W_]{3,}", PurePath(name).stem)
        )
        for name in names
    }
    best_count = max([1, *counts.values()])
    return [name for name in names if counts[name] == best_count]


def _name_files(paths: list[str]) -> dict[str, str]:
    """Return `paths` by their shortest distinct suffix."""
    files: dict[str, str] = {}
    for path in paths:
        parts = PurePath(path).parts
        suffixes = (PurePath(*parts[start:]) for start in reversed(range(len(parts))))
        distinct = (
            str(suffix)
            for suffix in suffixes
            if sum(other.endswith(os.sep + str(suffix)) for other in paths) <= 1
        )
        files[next(distinct)] = path
    return files
