"""Command handlers: the default one, and those that add an option, an exit status or a loop."""

import os
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option, prompt

from boresight.app.cli.output import EXIT_BAD_INPUT, Json, print_text, show_result
from boresight.errors import BoresightError
from boresight.tools.base import Tool

if TYPE_CHECKING:
    from boresight.agents.operator import OperatorReply
    from boresight.agents.operator.priming import OperatorReview

type AnyTool = Tool[Any, Any]
type Values = dict[str, Any]
_EXIT_NOT_MET = 4
_POLL_INTERVAL_S = 0.5


def run_tool(tool: AnyTool, values: Values, as_json: Json = False) -> None:
    show_result(tool(**values), as_json)


def run_simulation(
    tool: AnyTool,
    values: Values,
    blur: Annotated[bool, Option("--blur", help="Blur every frame.")] = False,
    as_json: Json = False,
) -> None:
    from boresight.tools.simulation import MAX_STEPS

    if blur:
        values["faults"] = [*values.get("faults", ()), f"camera:blur:0:{MAX_STEPS}"]
    run_tool(tool, values, as_json)


def run_bench(
    tool: AnyTool,
    values: Values,
    interfaces: Annotated[
        bool, Option("--interfaces", help="Time the commands, tool calls and pages instead.")
    ] = False,
    as_json: Json = False,
) -> None:
    from boresight.eval.benchmarks.tool import benchmark_interfaces

    run_tool(benchmark_interfaces if interfaces else tool, values, as_json)


def rank_sites(tool: AnyTool, values: Values, as_json: Json = False) -> None:
    show_result(ranking := tool(**values), as_json)
    if ranking.under_target or ranking.inconclusive or ranking.drifted or ranking.failed:
        raise Exit(_EXIT_NOT_MET)


def run_readiness(tool: AnyTool, values: Values, as_json: Json = False) -> None:
    show_result(readiness := tool(**values), as_json)
    if not readiness.ready:
        raise Exit(_EXIT_NOT_MET)


def run_doctor(tool: AnyTool, values: Values, as_json: Json = False) -> None:
    print_text("Trying the agents' LLM.", err=True, dim=True)
    show_result(diagnosis := tool(**values), as_json)
    if not diagnosis.sound:
        raise Exit(EXIT_BAD_INPUT)


def import_database(as_json: Json = False) -> None:
    from boresight.agents.database_import import import_workspace

    show_result(import_workspace(), as_json)


def optimize_prompt(
    tool: AnyTool,
    values: Values,
    review: Annotated[bool, Option("--review", help="Score each report yourself.")] = False,
    restore: Annotated[int | None, Option(help="Only go back to this version.")] = None,
    as_json: Json = False,
) -> None:
    from boresight.agents.operator.tools import restore_prompt

    if restore is not None:
        return show_result(restore_prompt(model=values.get("model"), version=restore), as_json)
    if review and (as_json or not sys.stdin.isatty()):
        message, fix = "--review needs a terminal.", "Leave it out, and the rubric alone scores."
        raise BoresightError("bad_argument", message, fix, "review")
    return show_result(tool(_request_review if review else None, **values), as_json)


def _request_review(reply: OperatorReply, rubric_score: float) -> OperatorReview:
    from boresight.agents.operator.priming import OperatorReview

    print_text(f"\n{reply}\n")
    score = -1.0
    while not 0 <= score <= 10:
        score = prompt("Score from 0 to 10", round(rubric_score, 1), type=float)
    return OperatorReview(score, prompt("Feedback", "", show_default=False))


def watch_site(
    model: Annotated[str | None, Option(help="The site's model; default: the last to run.")] = None,
    llm: Annotated[bool, Option(help="Add the LLM's reasons.")] = True,
    look: Annotated[bool, Option(help="Run the object detector and the scene describer.")] = True,
    once: Annotated[bool, Option("--once", help="Tell what is new, and stop.")] = False,
    as_json: Json = False,
) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # leave the other cores to the control loop
    from boresight.agents.operator.watcher import Watcher
    from boresight.llm import connect
    from boresight.settings import Settings
    from boresight.tools.site.step_context import open_log

    with open_log(model) as log, suppress(KeyboardInterrupt):
        print_text(f'Watching "{log.name}".', err=True, dim=True)
        llm_client = connect(Settings()) if llm else None
        watcher = Watcher(
            log, llm_client, lambda event: show_result(event, as_json), look, not once
        )
        watcher.poll()
        while not once:
            time.sleep(_POLL_INTERVAL_S)
            watcher.poll()
        watcher.wait_for_reports()
