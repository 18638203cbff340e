"""The model store: NAME/VERSION/{card.json, weights.safetensors, outcomes.npz}, and NAME/current.

A version is written atomically and is immutable. Its card holds its files' SHA-256 checksums.
"""

import hashlib
import json
import ntpath
import re
import tempfile
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError

from boresight.atomic_io import (
    hash_file,
    read_versioned_json,
    remove_path,
    write_atomically,
    write_text,
)
from boresight.errors import BoresightError, find_closest
from boresight.models.blockage.card import BlockageCard
from boresight.models.card import FORMAT_VERSION, BeamCard, ModelCard
from boresight.models.model import (
    CARD_FILE,
    WEIGHTS_FILE,
    TrainedModel,
    find_model_type,
    read_parts,
)
from boresight.models.outcomes import OUTCOMES_FILE, Outcomes
from boresight.models.replacement import ModelIdentity
from boresight.settings import Settings

UNDER_BASELINE_FIX = "Check the label and sensor columns with `boresight inspect`, or add flights."
_PROBE_BYTES = 4096
_CHECKSUMS_KEY = "sha256"
_ARCHIVE_ERRORS = (SafetensorError, BadZipFile, zlib.error, EOFError)
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, RuntimeError, *_ARCHIVE_ERRORS)


def write_checksums(version_directory: Path) -> None:
    """Record a checksum of every file in `version_directory` in its card."""
    card_path = version_directory / CARD_FILE
    fields = json.loads(card_path.read_bytes())
    fields.pop(_CHECKSUMS_KEY, None)
    checksums = {
        path.relative_to(version_directory).as_posix(): hash_file(path)
        for path in sorted(version_directory.rglob("*"))
        if path.is_file() and path != card_path
    }
    fields[_CHECKSUMS_KEY] = checksums | {CARD_FILE: _hash_card_fields(fields)}
    card_path.write_text(json.dumps(fields, indent=1), encoding="utf-8")


def find_corrupt_file(version_directory: Path) -> str | None:
    """Return the relative path of a missing or modified file, or None if all are intact.

    Release 0.1.0 stored no checksums, so its predictor weights are checked for NaN instead.
    """
    fields = json.loads((version_directory / CARD_FILE).read_bytes())
    if (checksums := fields.pop(_CHECKSUMS_KEY, None)) is None:
        return _find_nan_weights(version_directory)
    if checksums.pop(CARD_FILE) != _hash_card_fields(fields):
        return CARD_FILE
    for name, expected in checksums.items():
        path = version_directory / name
        if not path.is_file() or hash_file(path) != expected:
            return str(name)
    return None


def _find_nan_weights(version_directory: Path) -> str | None:
    for weights_path in sorted(version_directory.rglob(WEIGHTS_FILE)):
        for part, tensors in read_parts(weights_path.parent).items():
            is_predictor = part.partition(".")[0] in ("model", "agent", "pointer")
            if is_predictor and any(np.isnan(tensor).any() for tensor in tensors.values()):
                return weights_path.relative_to(version_directory).as_posix()
    return None


def _hash_card_fields(fields: dict[str, Any]) -> str:
    """Hash the values, so that the card's whitespace and line endings do not matter."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


class DamagedModelError(BoresightError):
    def __init__(self, message: str) -> None:
        super().__init__("damaged_model", message, "Restore its directory, or retrain.", "model")

    def __reduce__(self) -> tuple[type[DamagedModelError], tuple[str]]:
        return DamagedModelError, (self.message,)


class ModelStore:
    def __init__(self, home: Path | None = None) -> None:
        self.root = (home or Settings().home) / "models"

    def get_directory(self, name: str) -> Path:
        if not re.fullmatch(r"\w([\w .-]{0,62}\w)?", name):
            raise BoresightError(
                "bad_name",
                f'"{name[:80]}" cannot name a model.',
                "Use up to 64 letters and digits, with - _ . or spaces between them.",
                "name",
            )
        return self.root / name

    def list_names(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob("*/current"))

    def require_writable(self, name: str) -> None:
        """Fail before training if `name` is invalid or the disk is full."""
        directory = self.get_directory(name)
        self._require_portable_name(name)
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryFile(dir=self.root) as probe:
                probe.write(bytes(_PROBE_BYTES))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(directory)) from error

    def require_same_identity(self, name: str, identity: ModelIdentity) -> None:
        """Refuse to reuse an existing `name` for another site, codebook or kind of model."""
        card = self._find_readable_card(name)
        current = card and ModelIdentity(card.kind, card.site, card.simulated)
        if current and (difference := current.describe_difference(identity)):
            fix = "Train under another name, or pass --replace to reassign this one."
            raise BoresightError("name_in_use", f'Model "{name}" {difference}.', fix, "replace")

    def save(
        self,
        model: TrainedModel,
        name: str,
        *,
        replace: bool = False,
        expected_version: int | None = None,
        check_baseline: bool = True,
    ) -> ModelCard:
        """Store `model` as the next version of `name`, and make it current.

        replace: allow another site, codebook or kind than the current version's.
        expected_version: the version that `model` was derived from, which must still be current.
        check_baseline: False only for an experiment's private store, which reports any score.
        """
        self.require_writable(name)
        card, directory = model.card, self.get_directory(name)
        if check_baseline and (failure := card.describe_baseline_failure()):
            message = f'The model was not stored as "{name}": {failure}.'
            raise BoresightError("under_baseline", message, UNDER_BASELINE_FIX, "data")
        with self._create_lock():
            self._require_portable_name(name)
            self._require_current_version(name, expected_version)
            if not replace:
                identity = ModelIdentity(model.kind, card.site, card.simulated)
                self.require_same_identity(name, identity)
            for variant in self._list_case_variants(name):
                remove_path(self.root / variant)  # it has no version, or the name was refused above
            directory.mkdir(exist_ok=True)
            for staging in directory.glob(".*.unfinished"):  # under the lock, none is being written
                remove_path(staging)
            previous = self._find_readable_card(name)
            card.name, card.replaces = name, previous.version if previous else None
            card.version = 1 + max(self.list_versions(name), default=0)
            with write_atomically(directory / str(card.version)) as staging:
                model.save(staging)
                if result := model.get_main_part().validation_result:
                    Outcomes.from_result(result).save(staging / OUTCOMES_FILE)
                write_checksums(staging)
            write_text(directory / "current", str(card.version))
        return card

    def rollback(self, name: str, expected_version: int | None = None) -> ModelCard:
        """Make the version that the current one replaced current, if it loads."""
        self._require_known_name(name)
        with self._create_lock():
            self._require_current_version(name, expected_version)
            try:
                version = self.read_card(name).replaces
            except DamagedModelError:
                fallback = self._find_readable_card(name)
                version = fallback.version if fallback else None
            if version is None:
                message = f'Model "{name}" has no earlier version.'
                raise BoresightError("no_earlier_version", message, "Keep it, or retrain.", "model")
            card = self.load(name, version).card
            write_text(self.get_directory(name) / "current", str(version))
        return card

    def delete(self, name: str) -> list[int]:
        """Remove `name`, even if it is damaged, and return the versions that it had."""
        self._require_known_name(name)
        with self._create_lock():
            self._require_known_name(name)
            directory, versions = self.get_directory(name), self.list_versions(name)
            if not directory.is_symlink():
                (directory / "current").unlink()  # first, so that no reader finds a partial model
            remove_path(directory)
        return versions

    def get_current_version(self, name: str) -> int:
        self._require_known_name(name)
        with _translate_read_errors(f'The file "current" of model "{name}"'):
            return int((self.get_directory(name) / "current").read_text())

    def list_versions(self, name: str) -> list[int]:
        paths = (self.root / name).glob("*")
        return sorted(int(path.name) for path in paths if path.name.isdecimal())

    def read_card(self, name: str, version: int | None = None) -> ModelCard:
        """Return the card of `version`, by default the current one."""
        version = version or self.get_current_version(name)
        with _translate_read_errors(f'The card of model "{name}", version {version},'):
            path = self.get_directory(name) / str(version) / CARD_FILE
            fields = read_versioned_json(path, FORMAT_VERSION, "model")
            card_type = BlockageCard if fields.get("target") == "blockage" else BeamCard
            # The directories may have been renamed.
            return card_type.model_validate(fields | {"name": name, "version": version})

    def list_cards(self) -> tuple[list[ModelCard], list[str]]:
        """Return every readable current card, and an error message for each other model."""
        cards, unreadable = [], []
        for name in self.list_names():
            try:
                cards.append(self.read_card(name))
            except BoresightError as error:
                unreadable.append(str(error))
        return cards, unreadable

    def load(self, name: str, version: int | None = None) -> TrainedModel:
        """Verify and load `version`, by default the current one. `get_part` selects a kind."""
        card = self.read_card(name, version)
        directory, model_type = self.get_weights_path(card).parent, find_model_type(card.kind)
        subject = f'The weights of model "{name}", version {card.version},'
        with _translate_read_errors(subject):
            if corrupt_file := find_corrupt_file(directory):
                raise DamagedModelError(f"{subject} cannot be read: {corrupt_file} is corrupt.")
            return model_type.load(directory, card)

    def load_cached(self, name: str) -> TrainedModel:
        """Return `load`, cached by version for the process. Callers must not mutate it."""
        card = self.read_card(name)
        return _load_cached_version(self.root.parent, name, card.version, card.created)

    def read_outcomes(self, card: ModelCard) -> Outcomes | None:
        """Return the validation outcomes of `card`'s version; None if it was stored without."""
        path = self.get_weights_path(card).with_name(OUTCOMES_FILE)
        with _translate_read_errors(f'The flights of model "{card.name}", version {card.version},'):
            return Outcomes.load(path, card.source) if path.exists() else None

    def get_weights_path(self, card: ModelCard) -> Path:
        return self.get_directory(card.name) / str(card.version) / WEIGHTS_FILE

    def _create_lock(self) -> FileLock:
        """Return one lock for all names, since two names can map to one directory."""
        return FileLock(self.root / ".lock")

    def _find_readable_card(self, name: str) -> ModelCard | None:
        """Return the current card or, if that is damaged, the newest readable one before it."""
        if not (self.get_directory(name) / "current").exists():
            return None
        versions = self.list_versions(name)
        with suppress(DamagedModelError):
            current = self.get_current_version(name)
            versions = [version for version in versions if version <= current]
        for version in reversed(versions):
            with suppress(DamagedModelError):
                return self.read_card(name, version)
        return None

    def _list_case_variants(self, name: str) -> list[str]:
        """Return the other directories that macOS or Windows would take for a new `name`."""
        existing = [path.name for path in self.root.glob("*")]
        if name in existing:
            return []
        return [other for other in existing if _casefold_name(other) == _casefold_name(name)]

    def _require_portable_name(self, name: str) -> None:
        for variant in self._list_case_variants(name):
            if self.list_versions(variant):
                message = f'"{name}" differs only in case from the stored model "{variant}".'
                raise BoresightError("bad_name", message, f'Use "{variant}" or another.', "name")
        if ntpath.isreserved(name) and name not in self.list_names():
            message = f'"{name}" is a reserved file name on Windows.'
            raise BoresightError("bad_name", message, "Use another name.", "name")

    def _require_known_name(self, name: str) -> None:
        self.get_directory(name)
        if name not in (names := self.list_names()):
            fix = f"Stored: {', '.join(names[:10])}." if names else "Train one first."
            if suggestion := find_closest(name, names):
                fix = f'Did you mean "{suggestion}"?'
            raise BoresightError("unknown_model", f'There is no model "{name}".', fix, "model")

    def _require_current_version(self, name: str, expected: int | None) -> None:
        if expected is not None and (current := self.get_current_version(name)) != expected:
            message = f'Model "{name}" is now at version {current}, not {expected}.'
            fix = "Nothing was changed. Check the model, and repeat the call if it is still needed."
            raise BoresightError("version_conflict", message, fix, "model")


@lru_cache(4)
def _load_cached_version(home: Path, name: str, version: int, created: datetime) -> TrainedModel:
    return ModelStore(home).load(name, version)


def _casefold_name(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


@contextmanager
def _translate_read_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise DamagedModelError(f"{subject} cannot be read.") from error
