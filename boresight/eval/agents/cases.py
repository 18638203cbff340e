"""The schemas of the question sets, and the fixture of sites, models and documents they use.

The bundled sets are model-labelled.
"""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field, field_validator

from boresight.agents.batch import BatchRequest
from boresight.agents.planning.assessment import build_command
from boresight.agents.planning.plan import Method, Plan, PlanningContext
from boresight.agents.task import Task
from boresight.agents.task.schema import Goal
from boresight.atomic_io import write_text
from boresight.data.recording import Sensor
from boresight.data.simulation.drone import TABLE_NAME, simulate_drone
from boresight.errors import BoresightError
from boresight.models.config import Mode
from boresight.settings import use_workspace
from boresight.tools.data import cache_recordings
from boresight.tools.models import train_model
from boresight.tools.retrieval.tools import docs_add, search_documents
from boresight.tools.simulation import simulate_data
from boresight.tools.workflows import load_workflow

SETS_DIRECTORY = Path(__file__).parent / "sets"
DATA_PLACEHOLDER = "{data}"


class TaskCase(BatchRequest):
    expect: dict[str, Any] = Field(description="Task fields; null means not stated.")

    @field_validator("expect")
    @classmethod
    def _validate_task(cls, expect: dict[str, Any]) -> dict[str, Any]:
        return expect | Task.model_validate(expect).model_dump(include=set(expect) - {"missing"})


class SiteCase(BatchRequest):
    """A request, with {data} as a placeholder for the site's path, and its workspace's state."""

    task: Task = Field(description="The request as understood, without data_path.")
    site: str = Field(
        description="clear, blurred, no_frames, no_gps, street, near_field; or a path."
    )
    stored: bool = Field(False, description="Whether a GPS model of the site is stored.")
    documents: tuple[str, ...] = ()


class PlanFields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    method: Method = "hybrid"
    mode: Mode
    inputs: tuple[Sensor, ...] | None = Field(None, description="Default: as the task says.")
    reuse: bool = False
    family: str | None = Field(None, description="Default: the method's own.")
    layers: int = 2
    heads: int = 2


class PlanCase(SiteCase):
    expect: PlanFields = Field(description="Only the fields that are given are scored.")
    reference: str = Field(description="The right plan in words.")


class CandidatePlan(PlanFields):
    """A plan to assess. Unset fields are taken from the task."""

    data: str | None = None
    label: str | None = None
    accuracy: float | None = None
    top_k: int | None = None
    goal: Goal | None = None
    budget: float | None = None
    latency_ms: float | None = None


class AssessCase(SiteCase):
    plan: CandidatePlan
    fault: Literal["data", "label", "target", "method", "mode", "reuse", "wishes", "latency"] | None


STORED_MODEL = "site-gps"
_STEP_COUNT = 240
TRACED_SITES = {
    "street": {"world": "street", "steps": 400, "size": "small"},
    "near_field": {"world": "near-field", "steps": 1200},
}
_SITE_FAULTS = {
    "clear": (),
    "blurred": ("camera:blur",),
    "no_frames": ("camera:missing",),
    "no_gps": ("gps:missing",),
}


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class EvaluationFixture:
    """Builds sites and workspaces once under `directory`, never in the user's workspace."""

    directory: Path

    def build_context(self, case: SiteCase) -> PlanningContext:
        data = self._prepare_site(case.site)
        task = case.task.model_copy(update={"data_path": data})
        if task.missing:
            message = f"Case {case.id} has no {', '.join(task.missing)} in its task."
            raise BoresightError("bad_line", message, "Complete the task.", "sets")
        return PlanningContext(
            task=task, data=data, words=case.request.replace(DATA_PLACEHOLDER, "the data")
        )

    def format_request(self, case: SiteCase) -> str:
        return case.request.replace(DATA_PLACEHOLDER, f'"{self._prepare_site(case.site)}"')

    @contextmanager
    def enter_workspace(self, case: SiteCase) -> Iterator[None]:
        home = self.directory / f"home-{_compute_digest(case.stored and case.site, case.documents)}"
        with use_workspace(home), cache_recordings():
            with self._get_lock():
                if not (home / "ready").exists():
                    self._populate_workspace(home, case)
            yield

    def is_executable(self, plan: Plan, case: SiteCase) -> bool:
        """Return whether `plan` trains or reuses a model and scores it. The result is cached."""
        arguments = build_command(plan).arguments
        if plan.goal == "beam":  # an unreachable target, so that the job ends at validation
            arguments |= {"accuracy": 1.0, "top_k": 1}
        if plan.method in ("nf-track", "enwar"):  # their full schedules take minutes
            arguments |= {"epochs": 1}
        result_path = self.directory / "ran" / _compute_digest(plan.goal, sorted(arguments.items()))
        with self._get_lock():
            if not result_path.exists():
                result_path.parent.mkdir(exist_ok=True)
                scratch = use_workspace(self.directory / "home-runs")  # isolates new models
                try:
                    with self.enter_workspace(case) if arguments.get("model") else scratch:
                        write_text(result_path, f"ok {load_workflow(plan.goal)(**arguments).model}")
                except BoresightError as error:
                    # After one epoch a score may be under the baseline; the command still ran.
                    write_text(result_path, "ok " * (error.code == "under_baseline") + str(error))
        return result_path.read_text(encoding="utf-8").startswith("ok ")

    def _get_lock(self) -> FileLock:
        self.directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.directory / "lock", is_singleton=True)

    def _prepare_site(self, site: str) -> str:
        if site in TRACED_SITES:
            directory = self.directory / f"site-{_compute_digest(site)}"
            with self._get_lock():
                simulate_data(folder=directory, **TRACED_SITES[site])  # no-op if already complete
            return str(directory)
        if site not in _SITE_FAULTS:
            return str(Path(site).resolve())
        directory = self.directory / f"site-{list(_SITE_FAULTS).index(site) + 1}"  # hides the fault
        with self._get_lock():
            if not (directory / TABLE_NAME).exists():
                shutil.rmtree(directory, ignore_errors=True)
                faults = [f"{fault}:0:{_STEP_COUNT}" for fault in _SITE_FAULTS[site]]
                simulate_drone(directory, _STEP_COUNT, faults=faults)
        return str(directory)

    def _populate_workspace(self, home: Path, case: SiteCase) -> None:
        home.mkdir(exist_ok=True)
        if case.stored:
            read_options = self.build_context(case).read_options
            train_model(**read_options, name=STORED_MODEL, family="geometric", inputs=["gps"])
        for number, text in enumerate(case.documents, 1):
            docs_add(source=str(write_text(home / f"site-notes-{number}.txt", text)))
        search_documents(query="beam")  # builds the index outside the timed section
        write_text(home / "ready", "")
