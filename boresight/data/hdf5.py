"""Opens HDF5 files and reads their rows. Under confinement, rejects external references."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boresight.confinement import get_data_roots, refuse_if_confined, resolve_readable

_MAX_CACHED_BLOCKS = 2  # a camera's and a LiDAR's, which the control loop reads in turn
# (path, file version, dataset) to a block's first row and its rows; least recently used first.
_blocks: dict[tuple[Path, tuple[int, ...], str], tuple[int, NDArray[Any]]] = {}
_blocks_lock = Lock()


def read_hdf5_row(path: Path, name: str, row: int, max_bytes: int) -> NDArray[Any]:
    """Return a row of dataset `name`. Raise ValueError if it is larger than `max_bytes`.

    HDF5 decompresses whole chunks, and a chunk may span hundreds of rows. Those rows are read as
    one block of at most `max_bytes` and cached, so that sequential reads decompress it once.
    """
    import h5py

    key = (path, _get_version(path), name)
    with _blocks_lock:  # held while reading, so that parallel readers wait for the same block
        start, block = _blocks.get(key, (0, np.empty(0)))
        if not start <= row < start + len(block):
            with open_hdf5(path) as file:
                if not isinstance(dataset := file[name], h5py.Dataset):
                    raise ValueError(f'"{name}" is not a dataset')
                if (row_bytes := dataset.nbytes // max(len(dataset), 1)) > max_bytes:
                    raise ValueError(f"it is larger than {max_bytes // 2**20} MiB")
                chunk_rows = dataset.chunks[0] if dataset.compression else 1
                if chunk_rows == 1 or dataset.dtype.hasobject:
                    return np.asarray(dataset[row])
                block_rows = min(chunk_rows, max_bytes // max(row_bytes, 1))
                start = row - row % chunk_rows % block_rows
                block = dataset[
                    start : min(start + block_rows, row - row % chunk_rows + chunk_rows)
                ]
        _blocks.pop(key, None)
        _blocks[key] = start, block
        if len(_blocks) > _MAX_CACHED_BLOCKS:
            del _blocks[next(iter(_blocks))]
        return np.array(block[row - start])


def _get_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_ctime_ns, status.st_size


@contextmanager
def open_hdf5(path: str | Path) -> Iterator[Any]:
    import h5py

    path = resolve_readable(path)
    if get_data_roots() is not None and (
        name := _find_external_reference(path, _get_version(path))
    ):
        message = f'"{name}" in "{path}" is kept in another file.'
        refuse_if_confined(message, "Save it again with its data inside.", "data")
    with h5py.File(path, "r", locking=False) as file:
        yield file


@lru_cache(maxsize=1024)
def _find_external_reference(path: Path, version: tuple[int, ...]) -> str | None:
    """Return the first external link, or virtual or externally stored dataset. HDF5 searches
    several directories for their files, so those cannot be validated by path.
    """
    import h5py

    def check_link(name: str, link: Any) -> str | None:
        if isinstance(link, h5py.SoftLink):  # its target is visited separately
            return None
        if not isinstance(link, h5py.HardLink):
            return name
        node = file[name]
        return (
            name if isinstance(node, h5py.Dataset) and (node.is_virtual or node.external) else None
        )

    with h5py.File(path, "r", locking=False) as file:
        external_name: str | None = file.visititems_links(check_link)
    return external_name
