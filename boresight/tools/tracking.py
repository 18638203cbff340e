"""The tool that replays a recording through the closed-loop beam tracker."""

from pathlib import Path

import numpy as np
from pydantic import Field

from boresight.control.tracking.replay import TrackerComparison
from boresight.control.tracking.scores import find_drift_intervals
from boresight.control.tracking.settings import MAX_DELAY_STEPS, TrackerSettings
from boresight.data.recording import Recording
from boresight.models.beam_model import BeamModel
from boresight.models.model import describe_split
from boresight.models.registry import find_family
from boresight.radio.link import LinkBudget
from boresight.radio.reports import ReportConditions
from boresight.tools.base import Arguments, tool
from boresight.tools.models import ModelArguments
from boresight.tools.outputs import (
    create_run_directory,
    require_writable,
    write_result,
    write_result_text,
)
from boresight.tools.report.tracking import (
    CURRENT_SCHEME,
    Assumptions,
    CurvePoint,
    TrackResult,
    compare_runs,
    find_worst_flights,
    select_budget,
)

_CURVE_BUDGETS = (1.6, 3.2, 6.4)
_DEFAULT_STEP_S = 0.1


class ReplaySettings(TrackerSettings, Arguments):
    """The tracker's settings, the simulated reports and the link. The defaults are a handset's."""

    delay_steps: int = Field(
        1, ge=0, le=MAX_DELAY_STEPS, description="The chosen beam is served so many steps later."
    )
    error_db: float = Field(
        2.0, ge=0, le=20, description="Each probe's error, then rounded to 1 dB; 0 is exact."
    )
    offset_share: float = Field(
        0.0, ge=0, le=1, description="Of the error's variance, that is fixed for each beam."
    )
    report_beams: int | None = Field(
        None, ge=1, description="A report holds only so many of the strongest probes."
    )
    seed: int = Field(0, ge=0, description="Of the simulated error.")
    sweep_period_steps: int = Field(
        10, ge=1, le=10**6, description="The current scheme sweeps all beams every so many steps."
    )
    bandwidth_mhz: float = Field(400.0, gt=0, le=1e5, description="For the throughput estimate.")
    snr_db: float = Field(
        15.0, ge=-30, le=100, description="The best beam's median signal-to-noise ratio."
    )
    outage_snr_db: float = Field(
        5.0, ge=-30, le=100, description="The link is down under this signal-to-noise ratio."
    )
    probe_us: float = Field(36.0, ge=0, le=1e6, description="One probe's air time in microseconds.")

    def build_comparison(
        self, model: BeamModel, recording: Recording, warnings: list[str]
    ) -> tuple[TrackerComparison, LinkBudget]:
        conditions = ReportConditions(**self.model_dump(include=set(ReportConditions._fields)))
        settings = TrackerSettings(**self.model_dump(include=set(TrackerSettings.model_fields)))
        comparison = TrackerComparison.from_recording(
            model, recording, warnings, conditions, settings
        )
        probe_share = 1e-6 * self.probe_us / (recording.step_s or _DEFAULT_STEP_S)
        return comparison, comparison.build_link_budget(
            self.snr_db, 1e6 * self.bandwidth_mhz, self.outage_snr_db, probe_share
        )


class TrackArguments(ReplaySettings, ModelArguments):
    budget: float = Field(3.2, ge=1, allow_inf_nan=False, description="Mean beams probed a step.")
    report: Path | None = Field(None, description="The HTML to write; default: in the workspace.")
    plot: Path | None = Field(None, description="The PNG to write; default: in the workspace.")


@tool(name="track", changes_state=True)
def replay_tracking(arguments: TrackArguments) -> TrackResult:
    """Replay flights through the beam tracker on realistic reports, and say if it is worth using.

    Gives the signal lost, measurements, outage and throughput against today's periodic sweep.
    """
    from boresight.tools.report import tracking_page  # matplotlib is slow to import

    for field, path in (("plot", arguments.plot), ("report", arguments.report)):
        if path:
            require_writable(path, arguments.data, field)
    warnings: list[str] = []
    comparison, link = arguments.build_comparison(*arguments.load_model_and_data(), warnings)
    recording, card = comparison.recording, comparison.model.card
    limit = min(arguments.max_probes or card.spec.beams, card.spec.beams)
    budgets = sorted({arguments.budget, *(b for b in _CURVE_BUDGETS if b <= limit)})
    runs = dict(zip(budgets, comparison.run_tracker(budgets), strict=True))
    scores = {budget: run.compute_scores(link) for budget, run in runs.items()}
    curve = [CurvePoint(budget=budget, **dict(item)) for budget, item in scores.items()]
    run = runs[arguments.budget]
    baselines = comparison.run_baselines(arguments.budget, arguments.sweep_period_steps)
    directory = Path() if arguments.plot and arguments.report else create_run_directory()
    plot = arguments.plot or directory / "loss_against_budget.png"
    report = arguments.report or directory / "tracking.html"
    assert run.error_db is not None
    result = TrackResult(
        **dict(scores[arguments.budget]),
        **compare_runs(run, baselines[CURRENT_SCHEME], link),
        model=card.name,
        budget=arguments.budget,
        recommended_budget=select_budget(curve),
        assumptions=Assumptions(
            **arguments.model_dump(),
            step_s=recording.step_s or _DEFAULT_STEP_S,
            is_step_assumed=recording.step_s is None,
            beam_count=card.spec.beams,
        ),
        learned_error_db=round(float(np.median(run.error_db)), 2),
        steps=len(recording),
        split=describe_split(
            recording, np.arange(len(recording)), comparison.fold, len(card.split.folds)
        ),
        simulated=recording.simulated,
        baselines={name: item.compute_scores(link) for name, item in baselines.items()},
        curve=curve,
        worst_flights=find_worst_flights(run, baselines[CURRENT_SCHEME], link),
        plot=plot,
        report=report,
        artifacts=[report, plot],
        drift=find_drift_intervals(run),
        can_adapt=find_family(card.spec.family).members > 1,
        warnings=warnings,
    )
    figure = tracking_page.plot_loss_by_budget(result)
    with write_result(plot, "plot") as temp_path:
        figure.savefig(temp_path, format="png")
    write_result_text(report, tracking_page.render_tracking_report(result, figure), "report")
    return result
