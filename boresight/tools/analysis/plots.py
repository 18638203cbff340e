"""The `plot` tool: one chart of a model's results or of data, as a PNG."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from pydantic import BaseModel, Field

from boresight.errors import BoresightError
from boresight.models.store import ModelStore
from boresight.tools.analysis.breakdown import ModelBreakdown
from boresight.tools.analysis.features import (
    Grouping,
)
from boresight.tools.analysis.scoring import (
    DEFAULT_TOP_K,
    ScoredModel,
    TopK,
    load_training_outcomes,
    make_missing_input_error,
    require_output,
)
from boresight.tools.analysis.wording import format_source
from boresight.tools.base import tool
from boresight.tools.models import OptionalDataArguments
from boresight.tools.outputs import create_run_directory, write_result

if TYPE_CHECKING:
    from boresight.tools.analysis.charts import Drawing

PlotKind = Literal[
    "accuracy_by_flight",
    "accuracy_by_day",
    "accuracy_by_height",
    "accuracy_by_beam",
    "accuracy_by_step",
    "top_k",
    "confusion",
    "map",
    "beam_usage",
    "heights",
]


class PlotArguments(OptionalDataArguments):
    kind: PlotKind = Field(description="map, beam_usage and heights need no model.")
    model: str | None = None
    top_k: TopK = DEFAULT_TOP_K
    out: Path | None = Field(None, description="The PNG to write; default: in the workspace.")


class PlotResult(BaseModel):
    kind: PlotKind
    title: str
    finding: str
    artifacts: list[Path]

    def __str__(self) -> str:
        return f"Plotted {self.title}. {self.finding}"


def _draw_chart(arguments: PlotArguments) -> Drawing:
    from boresight.tools.analysis import charts  # lazy: imports matplotlib

    kind, top_k = arguments.kind, arguments.top_k
    card = ModelStore().read_card(arguments.model) if arguments.model else None
    if card and kind in charts.BEAM_CHARTS and (kind != "map" or card.spec.target == "beam"):
        card.require_beams()
        return charts.BEAM_CHARTS[kind](ScoredModel.from_arguments(arguments, card.name), top_k)
    if kind in charts.DATA_CHARTS:
        if arguments.data:
            recording = arguments.load_for_card(card) if card else arguments.load_recording()
        elif card:
            recording = load_training_outcomes(card).recording
        else:
            raise make_missing_input_error("plot")
        return charts.DATA_CHARTS[kind](recording, format_source(recording.source))
    if card is None:
        fix = f"Pass --model NAME, or plot one of {', '.join(charts.DATA_CHARTS)}."
        raise BoresightError("bad_argument", f"A plot of {kind} needs a model.", fix, "model")
    scored = ScoredModel.from_arguments(arguments, card.name)
    if kind == "accuracy_by_step":
        return charts.draw_steps(scored, top_k)
    by = cast(Grouping, kind.removeprefix("accuracy_by_"))
    return charts.draw_group_scores(ModelBreakdown.from_scored(scored, by, top_k))


@tool(name="plot", changes_state=True)
def write_plot(arguments: PlotArguments) -> PlotResult:
    """Draw a chart or map of a model's accuracy, or of data."""
    require_output(arguments.out, ".png", arguments)
    figure, finding = _draw_chart(arguments)
    path = arguments.out or create_run_directory() / f"{arguments.kind}.png"
    with write_result(path) as temp_path:
        figure.savefig(temp_path, format="png", metadata={"Software": None})
    title = figure.axes[0].get_title()
    return PlotResult(kind=arguments.kind, title=title, finding=finding, artifacts=[path.resolve()])
