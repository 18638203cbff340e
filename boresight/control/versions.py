"""Follows a stored model's current version, so that a rollback or an update reaches live loops."""

from collections.abc import Callable
from typing import Any

from boresight.errors import BoresightError
from boresight.models.beam_model import BeamModel
from boresight.models.site import Site
from boresight.models.store import ModelStore


def resolve_beam_model(model: str | BeamModel) -> BeamModel:
    """Return the model, or a bundle's beam model. A stored model is loaded once and shared."""
    loaded = ModelStore().load_cached(model) if isinstance(model, str) else model
    return loaded.get_part(BeamModel)


class VersionWatcher:
    """Costs one `stat` call per step. Create it before the first load, to miss no change."""

    def __init__(self, model: object) -> None:
        """model: a stored model's name; any other object has no versions to follow."""
        self.error: str | None = None  # why the current version is not in use
        self._name = model if isinstance(model, str) else None
        if self._name is not None:
            self._store = ModelStore()
            self._pointer_path = self._store.get_directory(self._name) / "current"
            self._signature = self._read_signature()

    def apply_update(self, site: Site, version: int, switch_model: Callable[[Any], None]) -> None:
        """Call switch_model with the current version if it is no longer `version`.

        A version that cannot be loaded, or that needs other input than `site`, only sets `error`.
        """
        if self._name is None or (signature := self._read_signature()) == self._signature:
            return
        self._signature, self.error = signature, None
        try:
            model = self._store.load_cached(self._name)
            if _get_input_format(model.card.require_beams().site) != _get_input_format(site):
                message = "The current version has another codebook or position format."
                raise BoresightError("codebook_mismatch", message, "Restart the loop to use it.")
            if model.card.version != version:
                switch_model(model)
        except BoresightError as error:
            self.error = f"Version {version} stays in use. {error}"

    def _read_signature(self) -> tuple[int, int] | None:
        try:
            status = self._pointer_path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns


def _get_input_format(site: Site) -> tuple[object, ...]:
    return site.codebook, site.origin is None, site.has_height
