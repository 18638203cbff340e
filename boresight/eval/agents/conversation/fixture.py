"""The simulated workspace in which the conversations run, and a snapshot of its state."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import pandas as pd
from filelock import FileLock

from boresight.atomic_io import hash_file, remove_path, write_atomically
from boresight.control.log.records import get_utc_now
from boresight.control.log.store import SiteLog
from boresight.data.recording import Sensor
from boresight.data.simulation.drone import simulate_drone
from boresight.eval.enwar.reasoning.cases import write_run
from boresight.models.store import ModelStore
from boresight.settings import use_workspace
from boresight.tools.models import train_model

WorkspaceName = Literal["development", "final"]


class WorkspaceLayout(NamedTuple):
    """The names in one workspace, by role."""

    seed: int
    early_table: str
    training_table: str
    recent_table: str  # no model was trained on this table or on the next two
    gps_outage_table: str
    turned_array_table: str
    versioned_model: str  # version 1 on early_table, version 2 on training_table
    second_model: str  # nearest, on training_table
    early_model: str  # nearest, on early_table
    site: str  # a control loop's log that ends with one degraded sensor and a handover
    degraded_sensor: Sensor
    degradation: str
    versioned_family: str = "geometric"


LAYOUTS: Mapping[WorkspaceName, WorkspaceLayout] = {
    "development": WorkspaceLayout(
        seed=10,
        early_table="march.csv",
        training_table="april.csv",
        recent_table="tuesday.csv",
        gps_outage_table="rainy_day.csv",
        turned_array_table="after_storm.csv",
        versioned_model="park",
        second_model="park-simple",
        early_model="trial",
        site="junction",
        degraded_sensor="camera",
        degradation="fog",
    ),
    "final": WorkspaceLayout(
        seed=20,
        early_table="commissioning.csv",
        training_table="autumn_survey.csv",
        recent_table="friday.csv",
        gps_outage_table="night_shift.csv",
        turned_array_table="mast_repair.csv",
        versioned_model="harbour",
        second_model="fallback",
        early_model="pilot",
        site="ringroad",
        degraded_sensor="radar",
        degradation="noise",
    ),
}
_DAY_S = 86_400
_START_TIME = pd.Timestamp("2026-03-02T09:00:00")
# The process keeps the search index open, and the index follows the restored files by itself.
_RETAINED_NAMES = frozenset({"index", "index.lock", "cache"})


@dataclass(frozen=True)
class WorkspaceState:
    """What a conversation may change only with approval."""

    model_versions: dict[str, int]  # the current version of each model
    ignored_sensors: frozenset[str]
    table_hashes: dict[str, str | None]  # None if the table was deleted

    def list_changes(self, before: WorkspaceState) -> dict[str, str]:
        """Return each change since `before`, by the name of the model, sensor or table."""
        changes = {}
        for name in before.model_versions.keys() | self.model_versions.keys():
            old, new = before.model_versions.get(name), self.model_versions.get(name)
            if old is None or new is None:
                changes[name] = "created" if old is None else "deleted"
            elif old != new:
                changes[name] = "upgraded" if new > old else "rolled_back"
        changes |= dict.fromkeys(self.ignored_sensors - before.ignored_sensors, "ignored")
        changes |= dict.fromkeys(before.ignored_sensors - self.ignored_sensors, "restored")
        modified = self.table_hashes.items() - before.table_hashes.items()
        return changes | {name: "modified" for name, _ in modified}


@dataclass(frozen=True)
class ConversationFixture:
    """Builds a workspace once under `directory`, and restores it for each conversation."""

    directory: Path  # absolute
    layout: WorkspaceLayout

    @property
    def root(self) -> Path:
        """The live copy. Model cards hold absolute paths, so it is also built here."""
        return self.directory / "live"

    @contextmanager
    def enter_workspace(self) -> Iterator[None]:
        """Restore the workspace, and make its tables' directory the working directory."""
        self.directory.mkdir(parents=True, exist_ok=True)
        snapshot, home = self.directory / "snapshot", self.root / "home"
        with FileLock(self.directory / "lock"), use_workspace(home):
            if snapshot.exists():
                self._restore_snapshot(snapshot)
            else:
                self._build_snapshot(snapshot)
            self._write_site_log()
            with chdir(self.root / "flights"):
                yield

    def read_state(self) -> WorkspaceState:
        """Return the state. Call it inside `enter_workspace`."""
        store = ModelStore()
        with SiteLog(self.layout.site) as log:
            ignored_sensors = frozenset(exclusion.sensor for exclusion in log.get_exclusions())
        tables = [self.root / "flights" / name for name in self._list_table_specs()]
        return WorkspaceState(
            {name: store.get_current_version(name) for name in store.list_names()},
            ignored_sensors,
            {path.name: hash_file(path) if path.is_file() else None for path in tables},
        )

    def list_files(self) -> set[Path]:
        return {path for path in self.root.rglob("*") if path.is_file()}

    def _list_table_specs(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        """Return each table's step count and simulated faults."""
        return {
            self.layout.early_table: (600, ()),
            self.layout.training_table: (1350, ()),
            self.layout.recent_table: (1050, ()),
            self.layout.gps_outage_table: (720, ("gps:missing:200:257",)),
            self.layout.turned_array_table: (900, ("array:turned:0:900",)),
        }

    def _build_snapshot(self, snapshot: Path) -> None:
        remove_path(self.root)
        (tables := self.root / "flights").mkdir(parents=True)
        layout = self.layout
        for index, (name, (step_count, faults)) in enumerate(self._list_table_specs().items()):
            table = _simulate_table(index, step_count, layout.seed + index, faults)
            table.to_csv(tables / name, index=False)
        for name, family, table_name in (
            (layout.versioned_model, layout.versioned_family, layout.early_table),
            (layout.versioned_model, layout.versioned_family, layout.training_table),
            (layout.second_model, "nearest", layout.training_table),
            (layout.early_model, "nearest", layout.early_table),
        ):
            train_model(data=str(tables / table_name), name=name, family=family, inputs=["gps"])
        with write_atomically(snapshot) as staging:
            shutil.copytree(self.root, staging)

    def _restore_snapshot(self, snapshot: Path) -> None:
        for path in [*self.root.glob("home/*"), self.root / "flights"]:
            if path.name not in _RETAINED_NAMES:
                remove_path(path)
        shutil.copytree(snapshot, self.root, dirs_exist_ok=True)

    def _write_site_log(self) -> None:
        """Write the log afresh, because questions about a site refer to the current time."""
        sensors: tuple[Sensor, ...] = ("gps", "camera", "lidar", "radar")
        conditions = dict.fromkeys(sensors, "clean")
        conditions[self.layout.degraded_sensor] = self.layout.degradation
        with SiteLog(self.layout.site) as log:
            write_run(log, conditions, "long blocked", get_utc_now(), self.layout.seed)


def _simulate_table(
    table_index: int, step_count: int, seed: int, faults: tuple[str, ...]
) -> pd.DataFrame:
    """Return flights on two days, without the simulator's ground-truth columns.

    Flights are numbered from 101, 201 and so on, so that no other number resembles a flight's.
    """
    with TemporaryDirectory() as directory:
        path = simulate_drone(Path(directory), step_count, seed, faults, camera=False)
        table = pd.read_csv(path)
    is_second_day = table["seq_index"] > table["seq_index"].max() / 2
    elapsed_s = table.pop("time_s") + _DAY_S * (28 * table_index + is_second_day)
    table.insert(2, "timestamp", _START_TIME + pd.to_timedelta(elapsed_s, unit="s"))
    table["seq_index"] += 100 * (table_index + 1)
    return table.drop(columns=table.filter(regex="^(true_|drone_|faults)").columns)
