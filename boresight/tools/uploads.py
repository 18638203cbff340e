"""Storage of uploaded files and zip archives, and the tool that lists accessible datasets."""

import os
import re
import secrets
import shutil
import stat
import tempfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from lzma import LZMAError
from pathlib import Path, PurePosixPath, PureWindowsPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from filelock import FileLock
from pydantic import BaseModel, Field

from boresight.confinement import get_data_roots, is_readable
from boresight.data.formatting import format_count, join_names
from boresight.data.readers.nf_channels import DATASET_SUFFIX
from boresight.data.readers.sheet import SEARCH_SUFFIXES, TABLE_SUFFIXES
from boresight.errors import BoresightError
from boresight.settings import Settings
from boresight.tools.base import Arguments, tool
from boresight.tools.outputs import is_result
from boresight.tools.retrieval.intake import FORMAT_BY_SUFFIX

MAX_ZIP_ENTRIES = 500_000
UPLOAD_SUFFIXES = sorted({*TABLE_SUFFIXES, *FORMAT_BY_SUFFIX, ".h5", ".hdf5", ".zip"})
_DATASET_NAME = re.compile(r"\w[\w-]{0,63}")
_DATASET_MARKER = ".dataset"
_RESERVED_BYTES = 2**28  # left free, for models and logs


class Upload(BaseModel):
    data: Path = Field(description="What the tools take as their data.")
    files: int
    size_bytes: int


def get_upload_directory() -> Path:
    (directory := Settings().home / "data").mkdir(parents=True, exist_ok=True)
    return directory


def sanitize_filename(name: str) -> str:
    """Return the basename of `name`, in characters that are safe in paths, HTML and text."""
    path = PureWindowsPath(name)
    if path.suffix.lower() not in UPLOAD_SUFFIXES:
        message = f"{name[:80]!r} is not a table, a document or a zip."
        raise BoresightError(
            "bad_upload", message, f"Send one of {' '.join(UPLOAD_SUFFIXES)}.", "name"
        )
    return (re.sub(r"[^\w-]+", "_", path.stem)[:48].strip("_-") or "data") + path.suffix.lower()


def require_uploadable(size_bytes: int) -> None:
    if size_bytes > (max_mb := Settings().max_upload_mb) * 2**20:
        fix = "Put it in a --data-root folder, or raise BORESIGHT_MAX_UPLOAD_MB."
        raise BoresightError("too_large", f"The upload is over {max_mb:,} MiB.", fix, "file")


def store_upload(file: Path, name: str, dataset: str | None = None) -> Upload:
    """Store `file` atomically in a new directory, and extract it if `name` is a zip.

    dataset: the name of a directory that collects several uploads as one recording.
    """
    filename = Path(sanitize_filename(name))
    require_uploadable(file.stat().st_size)
    if dataset is not None and (not _DATASET_NAME.fullmatch(dataset) or filename.suffix == ".zip"):
        message = f"{name[:80]!r} cannot be added to the dataset {dataset[:80]!r}."
        fix = "Name the dataset with up to 64 letters, digits, - and _, and send a zip alone."
        raise BoresightError("bad_upload", message, fix, "dataset")
    directory = get_upload_directory() / (dataset or f"{filename.stem}-{secrets.token_hex(3)}")
    with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as temp_directory:
        (staging := Path(temp_directory) / "upload").mkdir()
        if filename.suffix == ".zip":
            sizes, data = _extract_zip(file, staging), directory
        else:
            _require_disk_space(staging, file.stat().st_size)
            sizes = [shutil.copyfile(file, staging / filename).stat().st_size]
            data = directory / filename
        if dataset:
            _add_to_dataset(staging / filename, data := directory)
        else:
            staging.rename(directory)
    return Upload(data=data, files=len(sizes), size_bytes=sum(sizes))


def _add_to_dataset(file: Path, directory: Path) -> None:
    """Move `file` into `directory`, which must be new or made by this function."""
    with FileLock(directory.parent / ".datasets.lock"):
        if not os.path.lexists(directory):
            directory.mkdir()
            (directory / _DATASET_MARKER).touch()
        if not (directory / _DATASET_MARKER).exists() or (directory / file.name).exists():
            message = f'The name "{directory.name}/{file.name}" is in use.'
            raise BoresightError("bad_upload", message, "Choose another name.", "dataset")
        file.rename(directory / file.name)


def _extract_zip(file: Path, directory: Path) -> list[int]:
    try:
        with ZipFile(file) as archive:
            if len(archive.infolist()) > MAX_ZIP_ENTRIES:
                message = f"The zip has over {MAX_ZIP_ENTRIES:,} entries."
                raise BoresightError("too_large", message, "Split it.", "file")
            entries = [entry for entry in archive.infolist() if _should_extract(entry)]
            # zipfile stops at the size that an entry declares, so the limit cannot be evaded.
            sizes = [entry.file_size for entry in entries]
            if sum(sizes) > (max_mb := Settings().max_unpacked_mb) * 2**20:
                message = f"The zip unpacks to over {max_mb:,} MiB."
                fix = "Put it in a --data-root folder, or raise BORESIGHT_MAX_UNPACKED_MB."
                raise BoresightError("too_large", message, fix, "file")
            if not entries:
                raise _make_zip_error("it holds no files")
            _require_disk_space(directory, sum(sizes))
            for entry in entries:
                (path := directory / _get_entry_path(entry)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                with archive.open(entry) as source, path.open("xb") as destination:
                    shutil.copyfileobj(source, destination)
    except (
        BadZipFile,
        zlib.error,
        LZMAError,
        EOFError,
        RuntimeError,
        OSError,
        ValueError,
    ) as error:
        raise _make_zip_error(str(getattr(error, "strerror", None) or error)[:200]) from error
    return sizes


def _get_entry_path(entry: ZipInfo) -> PurePosixPath:
    return PurePosixPath(entry.filename.replace("\\", "/"))


def _should_extract(entry: ZipInfo) -> bool:
    path = _get_entry_path(entry)
    if ".." in path.parts or PureWindowsPath(path).anchor:
        raise _make_zip_error(f"{entry.filename[:80]!r} leads out of its folder")
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise _make_zip_error(f"{entry.filename[:80]!r} is a link")
    is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in path.parts)
    return not (is_hidden or entry.filename.endswith(("/", "\\")))


def _require_disk_space(directory: Path, size_bytes: int) -> None:
    if shutil.disk_usage(directory).free < size_bytes + _RESERVED_BYTES:
        fix = f'Delete old uploads from "{get_upload_directory()}".'
        raise BoresightError("disk_full", "The workspace has no room for this upload.", fix, "file")


def _make_zip_error(cause: str) -> BoresightError:
    fix = "Zip the data's folder again, without links or a password."
    return BoresightError("bad_upload", f"The zip cannot be used: {cause}.", fix, "file")


MAX_DATASETS = 200
_MAX_NAMED_DATASETS = 20
_MAX_DEPTH = 3
_MAX_DIRECTORIES = 1000
_MAX_DIRECTORY_ENTRIES = 2000  # a directory may hold one frame per row


class Dataset(BaseModel):
    path: Path = Field(description="What the tools take as their data.")
    name: str


class DatasetList(BaseModel):
    datasets: list[Dataset] = Field(description=f"Found by their names; {MAX_DATASETS} at most.")
    roots: list[Path] = Field(description="The shared folders.")
    workspace: Path = Field(description="Where uploads go. Simulate into a new folder in it.")

    def __str__(self) -> str:
        if not self.datasets:
            return "There is no data yet. Upload a file, or simulate some."
        names = [dataset.name for dataset in self.datasets[:_MAX_NAMED_DATASETS]]
        if rest_count := len(self.datasets) - len(names):
            names.append(f"{rest_count} more")
        return f"{format_count(len(self.datasets), 'dataset')}: {join_names(names)}."


@tool(name="datasets", changes_state=False)
def list_datasets(arguments: Arguments) -> DatasetList:
    """The tables and near-field folders among the uploads and in the shared folders."""
    confined_roots, workspace = get_data_roots(), get_upload_directory()
    roots = [Path.cwd()] if confined_roots is None else list(confined_roots)
    by_path = {
        path: Dataset(path=path, name=str(path.relative_to(root)) if path != root else root.name)
        for root in (workspace, *roots)
        for path in islice(_find_dataset_paths(root), MAX_DATASETS)
    }
    return DatasetList(
        datasets=[*by_path.values()][:MAX_DATASETS], roots=roots, workspace=workspace
    )


def _find_dataset_paths(root: Path) -> Iterator[Path]:
    """Yield the tables and near-field directories under `root`, breadth first."""
    queue, home = deque([(root, 0)]), Settings().home
    for _ in range(_MAX_DIRECTORIES):
        if not queue:
            return
        directory, depth = queue.popleft()
        entries: list[os.DirEntry[str]] = []
        with suppress(OSError), os.scandir(directory) as listing:
            entries = sorted(islice(listing, _MAX_DIRECTORY_ENTRIES), key=lambda entry: entry.name)
        if any(entry.name.endswith((DATASET_SUFFIX, _DATASET_MARKER)) for entry in entries):
            yield directory
        for entry in entries:
            if entry.name.startswith((".", "~")) or not entry.name.isprintable():
                continue
            if entry.is_dir(follow_symlinks=False):
                if depth < _MAX_DEPTH and entry.path != str(home) and is_readable(entry):
                    queue.append((Path(entry), depth + 1))
            elif _is_table(Path(entry)):
                yield Path(entry)


def _is_table(path: Path) -> bool:
    return path.name.lower().endswith(SEARCH_SUFFIXES) and is_readable(path) and not is_result(path)
