"""The `summary` tool: one page about a model, for a reader who has not seen the project."""

from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field

from boresight.data.formatting import join_names
from boresight.models.evaluation.calibration import COVERAGE
from boresight.tools.analysis.breakdown import ModelBreakdown
from boresight.tools.analysis.coverage import BeamsNeeded
from boresight.tools.analysis.improvements import ImprovementList
from boresight.tools.analysis.readiness import Readiness, ReadinessArguments
from boresight.tools.analysis.scoring import ScoredModel, require_output
from boresight.tools.analysis.wording import describe_scores, format_source
from boresight.tools.base import tool
from boresight.tools.outputs import create_run_directory, write_result_text


class SummaryArguments(ReadinessArguments):
    out: Path | None = Field(None, description="The HTML to write; default: in the workspace.")


class ModelSummary(BaseModel):
    model: str
    headline: str
    text: str = Field(description="The whole page as plain text.")
    readiness: Readiness
    artifacts: list[Path]

    def __str__(self) -> str:
        return f"Wrote a one-page summary. {self.headline}"

    def format_details(self) -> str:
        return self.text


@tool(name="summary", changes_state=True)
def write_summary(arguments: SummaryArguments) -> ModelSummary:
    """Write a one-page report about a model, to hand on to others."""
    from boresight.tools.analysis import charts  # lazy: imports matplotlib
    from boresight.tools.report.page import TEMPLATES, to_data_url

    require_output(arguments.out, ".html", arguments)
    scored = ScoredModel.from_arguments(arguments, arguments.model)
    card, evaluation = scored.card, scored.evaluation
    readiness = Readiness.from_scored(scored, arguments.accuracy, arguments.top_k)
    breakdown = ModelBreakdown.from_scored(scored, "flight", readiness.top_k)
    drawings = [charts.draw_group_scores(breakdown)]
    sections = {"Results": [f"{card.name} {describe_scores(evaluation)}"]}
    if scored.outcomes.has_beams:
        needed = BeamsNeeded.from_evaluation(card.name, evaluation, scored.outcomes, COVERAGE)
        sections["Results"].append(needed.headline)
        drawings.append(charts.draw_top_k(scored, readiness.top_k))
    sections["Readiness"] = [check.text for check in readiness.checks if check.status != "passed"]
    if readiness.checks[0].status == "passed":
        sections["Readiness"].insert(0, readiness.checks[0].text)
    sections["Weakest point"] = [str(breakdown)]
    sections["Next steps"] = [str(ImprovementList.from_scored(scored, readiness.top_k))]
    sections["Model and data"] = [
        f"{card.name}, version {card.version}: {card.spec.family} on "
        f"{join_names(card.spec.inputs)}, trained on {format_source(card.source)} on "
        f"{card.created:%Y-%m-%d}. Scored on {format_source(scored.recording.source)}.",
        evaluation.conditions,
    ]
    page = TEMPLATES.get_template("model_summary.html").render(
        readiness=readiness,
        sections=sections,
        charts={figure.axes[0].get_title(): to_data_url(figure) for figure, _ in drawings},
        written=datetime.now(UTC),
    )
    paragraphs = [f"{title}: {' '.join(lines)}" for title, lines in sections.items()]
    path = arguments.out or create_run_directory() / "summary.html"
    return ModelSummary(
        model=card.name,
        headline=f"{readiness.headline} {readiness.checks[0].text}",
        text="\n\n".join([readiness.headline, *paragraphs]),
        readiness=readiness,
        artifacts=[write_result_text(path, page)],
    )
