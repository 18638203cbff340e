"""Tools that inspect data. They import neither torch nor an LLM."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np
from pydantic import BaseModel, Field

from boresight.data.readers.columns import POWER_ROLES, ROLES
from boresight.data.readers.options import ReadOptions
from boresight.data.readers.table import read_recording
from boresight.data.recording import Recording, Sensor
from boresight.data.summary import Summary, summarize_recording
from boresight.errors import BoresightError
from boresight.tools.base import tool

MIN_SHARPNESS = 0.48  # real night frames score about 0.8, and 0.35 once blurred by 2 pixels
_MIN_RELATIVE_SHARPNESS = 0.6
_MAX_BLURRED_FRACTION = 0.3
_SAMPLE_FRAME_COUNT = 24
_recording_cache: ContextVar[dict[str, Recording]] = ContextVar("recording_cache")


class DataArguments(ReadOptions):
    data: str | list[str] = Field(
        description="A table, flight log or directory. Several form one recording."
    )

    def load_recording(self) -> Recording:
        cache = _recording_cache.get({})
        key = self.model_dump_json(include=set(DataArguments.model_fields))
        if key not in cache:
            cache[key] = read_recording(self.data, self)
        return cache[key]


@contextmanager
def cache_recordings() -> Iterator[None]:
    """Cache recordings in this context, so that tools read the same data only once."""
    token = _recording_cache.set({})
    try:
        yield
    finally:
        _recording_cache.reset(token)


@tool(name="inspect", changes_state=False)
def inspect_data(arguments: DataArguments) -> Summary:
    """What the data holds and what is wrong with it."""
    return summarize_recording(arguments.load_recording())


class ColumnOptions(BaseModel):
    labels: list[str] = Field(description="Columns that could hold the best beam.")
    sensors: list[Sensor]
    drones: int | None


@tool(name="describe_columns", changes_state=False)
def describe_columns(arguments: DataArguments) -> ColumnOptions:
    """What a user who has not named the label or the sensors can choose from."""
    from boresight.data.readers.headers import find_label_candidates

    labels = find_label_candidates(arguments.data)
    summary = summarize_recording(
        arguments.model_copy(update={"label": next(iter(labels), None)}).load_recording()
    )
    sensors = [sensor for sensor in summary.sensors if sensor != "sweeps"]
    return ColumnOptions(labels=labels, sensors=sensors, drones=summary.drones)


class Column(BaseModel):
    header: str = Field(description="For numbered columns such as L1 to L64, their prefix.")
    title: str
    role: str | None = Field(description="As read without options.")
    likely_roles: list[str]
    roles: list[str] = Field(description="The roles that it can be given.")


class ColumnList(BaseModel):
    columns: list[Column]


@tool(name="list_columns", changes_state=False)
def list_columns(arguments: DataArguments) -> ColumnList:
    """The data's columns and their possible roles, even if the data cannot be read yet."""
    from boresight.data.readers.headers import list_headers

    headers, prefixes = list_headers(arguments.data)
    roles, candidates = {}, {}
    with suppress(BoresightError):  # the mapping is what resolves such an error
        recording = arguments.load_recording()
        roles = {header: role for role, header in recording.columns.items()}
        candidates = dict(recording.role_candidates)
        if recording.power is not None:
            unused = recording.unused_columns
            roles |= {name: "power" for name, group in prefixes.items() if group[0] not in unused}
    titles = {header: header for header in headers}
    titles |= {prefix: f"{group[0]} to {group[-1]}" for prefix, group in prefixes.items()}
    return ColumnList(
        columns=[
            Column(
                header=header,
                title=title,
                role=roles.get(header),
                likely_roles=[role for role, names in candidates.items() if header in names],
                roles=list(POWER_ROLES if header in prefixes else ROLES),
            )
            for header, title in titles.items()
        ]
    )


class BlurReport(BaseModel):
    frames: int = Field(description="Sampled frames that opened.")
    sharpness: float | None = Field(description="Median; near 0.8 when sharp.")
    threshold: float
    blurred_share: float | None
    blurred: bool = Field(description=f"Over {_MAX_BLURRED_FRACTION:.0%} of the frames are.")

    def __str__(self) -> str:
        if not self.frames:
            return "no frame can be opened."
        if self.blurred:
            measure = f"{self.blurred_share:.0%} under a sharpness of {self.threshold:g}"
            return f"the frames are blurred ({measure})."
        return f"the frames are sharp ({self.sharpness:g})."


@tool(name="image_blur", changes_state=False)
def measure_image_blur(arguments: DataArguments) -> BlurReport:
    """Whether the camera's frames are too blurred to find a drone in."""
    from boresight.data.sensors.frames import compute_sharpness, open_frame

    recording = arguments.load_recording()
    rows = np.flatnonzero(recording.has_reading("camera"))
    sample_rows = rows[:: len(rows) // _SAMPLE_FRAME_COUNT + 1]
    frames = (open_frame(recording.files["camera"].paths[row]) for row in sample_rows)
    scores = np.array([compute_sharpness(frame) for frame in frames if frame is not None])
    if not len(scores):
        return BlurReport(
            frames=0, sharpness=None, threshold=MIN_SHARPNESS, blurred_share=None, blurred=False
        )
    threshold = max(MIN_SHARPNESS, _MIN_RELATIVE_SHARPNESS * float(np.quantile(scores, 0.9)))
    fraction = float(np.mean(scores < threshold))
    return BlurReport(
        frames=len(scores),
        sharpness=round(float(np.median(scores)), 2),
        threshold=round(threshold, 2),
        blurred_share=round(fraction, 2),
        blurred=fraction > _MAX_BLURRED_FRACTION,
    )
