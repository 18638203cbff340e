"""The workflow that runs the closed-loop beam tracker."""

from dataclasses import replace

import numpy as np
import pandas as pd

from boresight.control.tracking.replay import TrackerComparison
from boresight.control.tracking.scores import ReplayResult
from boresight.data.recording import Recording, Sensor
from boresight.models.beam_model import BeamModel
from boresight.models.evaluation.verdict import (
    TargetVerdict,
    TopKVerdict,
    describe_better_baselines,
)
from boresight.models.model import describe_split
from boresight.models.training.splits import get_split_labels
from boresight.radio.types import IntArray
from boresight.tools.base import tool
from boresight.tools.outputs import create_run_directory, write_table
from boresight.tools.tracking import ReplaySettings
from boresight.tools.workflows.base import (
    BaselineComparison,
    ClosedLoopArguments,
    KeyFigure,
    WorkflowOutput,
    finalize_workflow,
)

_TABLE_COLUMNS = ["beams_per_step", "loss_db", "within_1db", "loss_p99_db", "full_sweeps"]


class TrackingArguments(ClosedLoopArguments):
    family: str = "geometric"
    inputs: tuple[Sensor, ...] = ("gps",)


@tool(name="track_beams", changes_state=True)
def track_beams(arguments: TrackingArguments) -> WorkflowOutput:
    """Train or reuse a model, and track held-out flights, probing few beams a step.

    Without top_k, the target is the share of steps within 1 dB of the best beam.
    """
    recording = arguments.load_recording()
    model = arguments.get_or_train_model(recording).get_part(BeamModel)
    warnings: list[str] = []
    settings = ReplaySettings()
    comparison, link = settings.build_comparison(model, recording, warnings)
    (run,) = comparison.run_tracker([arguments.budget])
    scores, rows = run.compute_scores(link), np.arange(len(comparison.recording))
    split = describe_split(comparison.recording, rows, comparison.fold, len(model.card.split.folds))
    verdict: TargetVerdict | None = None
    if (target := arguments.accuracy) and arguments.top_k:
        evaluation = model.validation_result or model.run_evaluation(recording)
        verdict = TopKVerdict.from_evaluation(
            evaluation, target, arguments.top_k, model.count_compared_families(evaluation)
        )
    elif target:
        name, interval = "the share of steps within 1 dB", scores.intervals.get("within_1db")
        verdict = TargetVerdict.from_score(target, name, scores.within_1db, interval, split)
    headline = (
        f"The tracker probed {scores.beams_per_step:.1f} beams a step and lost "
        f"{scores.loss_db:.2f} dB against the best beam, on {split}. Its reports had "
        f"{settings.error_db:g} dB of simulated error and took effect one step later."
    )
    replays = comparison.run_baselines(arguments.budget, settings.sweep_period_steps)
    runs = {name: replay.compute_scores(link) for name, replay in replays.items()}
    rows_by_name = {name: dict(item) for name, item in {"tracker": scores, **runs}.items()}
    table = pd.DataFrame.from_dict(rows_by_name, "index")[_TABLE_COLUMNS]
    lines = [table.round(3).to_string(), *warnings]
    summary = BaselineComparison(
        measure="Steps within 1 dB of the best beam",
        share=scores.within_1db,
        baselines={name: runs[name].within_1db for name in runs},
    )
    costs = {name: f"{runs[name].beams_per_step:.1f} probes a step" for name in runs}
    advice = describe_better_baselines(summary.share, summary.baselines, costs)
    steps = _tabulate_all_rows(comparison, run, recording, arguments.budget)
    result = finalize_workflow(
        TargetVerdict(score=scores.within_1db, headline=headline, advice=advice).prepend_verdict(
            verdict
        ),
        model.card,
        recording,
        write_table(create_run_directory() / "predictions.csv", steps),
        details="\n".join([*lines, "The data is simulated."] if recording.simulated else lines),
        comparison=summary,
        figures=[
            KeyFigure(name="Beams probed", value=f"{scores.beams_per_step:.1f}", note="a step"),
            KeyFigure(name="Power lost", value=f"{scores.loss_db:.2f} dB", note="against the best"),
        ],
    )
    return WorkflowOutput(model=result.model, trained=not arguments.model, result=result)


def _tabulate_all_rows(
    comparison: TrackerComparison, run: ReplayResult, recording: Recording, budget: float
) -> pd.DataFrame:
    """Return the steps of `run`, and those of the flights in `recording` that it did not score."""
    tables, model = [_tabulate_steps(run, comparison.fold)], comparison.model
    is_scored = np.isin(recording.flight, comparison.recording.flight)
    if is_scored.all():
        return tables[0]
    unscored = model.validate_recording(recording, uses_gps=True)[0].select(~is_scored)
    fold = model.training_rows.get_row_folds(unscored)
    (unscored_run,) = replace(comparison, recording=unscored, fold=fold).run_tracker([budget])
    steps = pd.concat([*tables, _tabulate_steps(unscored_run, fold)])
    return steps.iloc[np.argsort(np.argsort(~is_scored, kind="stable"))]


def _tabulate_steps(run: ReplayResult, fold: IntArray) -> pd.DataFrame:
    recording = run.recording
    assert recording.codebook is not None
    return pd.DataFrame(
        {
            "index": recording.index,
            "flight": recording.flight,
            "beam": run.served + recording.codebook.first_beam,
            "probes": run.probe_counts,
            "loss_db": run.loss_db.round(3),
            "split": get_split_labels(fold),
        }
    )
