"""Runs the agents' question sets on one or more LLMs, and writes their tables and plots."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Literal, get_args

import pandas as pd
from pydantic import BaseModel, Field

from boresight.agents.batch import BatchRequest, read_requests
from boresight.agents.structured_output import ask_llm, to_literal
from boresight.data.simulation.ray_tracing import load_sionna
from boresight.errors import BoresightError
from boresight.eval.agents.baselines import FirstOptionLlm
from boresight.eval.agents.cases import (
    SETS_DIRECTORY,
    TRACED_SITES,
    AssessCase,
    EvaluationFixture,
    PlanCase,
    TaskCase,
)
from boresight.eval.agents.conversation.cases import read_conversations
from boresight.eval.agents.conversation.runner import (
    AgentName,
    run_conversation_set,
    summarize_categories,
    summarize_records,
)
from boresight.eval.agents.trials import AgentTrial
from boresight.eval.experiment import Experiment, ResumableDirectory, Row, Rows, Tables
from boresight.llm import Llm, connect
from boresight.progress import track_progress
from boresight.settings import Settings
from boresight.tools.base import Arguments, tool
from boresight.tools.outputs import create_run_directory

_SUMMED_METRICS = (
    *("right", "fields", "fields_right", "absent", "invented", "faulty_passed", "returned"),
    *("seconds", "prompt_tokens", "cached_prompt_tokens", "completion_tokens"),
    *("similarity_2", "similarity_3", "similarity_stop", "rounds_to_stop"),
)
_PLOTS = {
    "task": ("Task analysis", "Accuracy", ("format_accuracy", "parameter_accuracy")),
    "rounds": ("Planning", "Similarity", ("similarity_2", "similarity_3", "similarity_stop")),
    "assess": ("Assessment", "Accuracy", ("format_accuracy", "parameter_accuracy")),
}


def summarise_metrics(metrics: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return one table per part. A failed answer counts as wrong, with its time and tokens."""
    counts = metrics.reindex(columns=["valid", *_SUMMED_METRICS]).astype(float).fillna(0)
    groups = counts.assign(cases=1).groupby([metrics["part"], metrics["llm"]], sort=False)
    totals, max_seconds = groups.sum(), groups["seconds"].max()
    tables = {}
    for part in metrics["part"].unique():
        total = pd.DataFrame(totals.loc[part])
        tokens = total["prompt_tokens"] + total["completion_tokens"]
        table = pd.DataFrame(
            {"cases": total["cases"], "format_accuracy": total["valid"] / total["cases"]}
        )
        if part == "task":
            table["parameter_accuracy"] = total["fields_right"] / total["fields"]
            table["invented_share"] = total["invented"] / total["absent"]
            table[["fields", "absent", "right"]] = total[["fields", "absent", "right"]].astype(int)
        elif part == "rounds":
            means = [name for name in _SUMMED_METRICS if name.startswith(("similarity", "rounds"))]
            table[means] = total[means].div(total["cases"], axis=0)
        elif part == "assess":
            table["parameter_accuracy"] = total["right"] / total["cases"]
            table[["right", "faulty_passed"]] = total[["right", "faulty_passed"]].astype(int)
        else:
            table[["right", "returned"]] = total[["right", "returned"]].astype(int)
            successes = total["right"].where(total["right"] > 0)
            table["seconds_per_success"] = total["seconds"] / successes
            table["tokens_per_success"] = tokens / successes
            uncached_tokens = tokens - total["cached_prompt_tokens"]
            table["uncached_tokens_per_success"] = uncached_tokens / successes
        table["mean_seconds"] = total["seconds"] / total["cases"]
        table["most_seconds"] = max_seconds.loc[part]
        table["mean_tokens"] = tokens / total["cases"]
        tables[part] = table.reset_index()
    return tables


Part = Literal["task", "plan", "rounds", "assess", "stock", "conversation"]
PARTS: tuple[Part, ...] = get_args(Part)
CaseSets = dict[Part, Sequence[BatchRequest]]


class AgentsArguments(Arguments):
    out: ResumableDirectory = None
    models: tuple[str, ...] = Field((), description="LLMs to compare; default: the configured one.")
    parts: tuple[Part, ...] = PARTS
    task_set: Path = SETS_DIRECTORY / "task.jsonl"
    plan_set: Path = SETS_DIRECTORY / "plan.jsonl"
    assess_set: Path = SETS_DIRECTORY / "assess.jsonl"
    conversation_set: str = Field(
        "final", description="development, final, or your own conversations as JSON lines."
    )
    agents: tuple[AgentName, ...] = Field(
        ("boresight", "stock"), description="Who holds the conversations."
    )
    limit: int | None = Field(
        None, ge=1, description="At most so many messages of the conversation set."
    )
    concurrency: int = Field(8, ge=1, le=64, description="Questions at once, on a server.")


class AgentsResults(BaseModel):
    folder: Path
    llms: list[str] = Field(description="Those that were really run.")
    tables: Tables
    files: list[Path]
    notes: list[str]

    def __str__(self) -> str:
        lines = []
        for part, rows in self.tables.items():
            table = pd.DataFrame(rows).set_index("llm").round(3).astype(object).T.to_string()
            lines += [part, table, ""]
        return "\n".join([*lines, *self.notes, f"Tables, plots and every answer: {self.folder}"])


@tool(name="eval_agents", changes_state=True)
def eval_agents(arguments: AgentsArguments) -> AgentsResults:
    """Score conversations and the three planning agents, beside a fixed rule and a stock agent."""
    sets: CaseSets = dict.fromkeys(PARTS, read_requests(arguments.plan_set, PlanCase, "plan_set"))
    sets["task"] = read_requests(arguments.task_set, TaskCase, "task_set")
    sets["assess"] = read_requests(arguments.assess_set, AssessCase, "assess_set")
    read_conversations(arguments.conversation_set)  # fails before an LLM is loaded
    parts: list[Part] = [part for part in arguments.parts if part != "conversation"]
    sets, notes = _filter_runnable({part: sets[part] for part in parts})
    directory, settings = (arguments.out or create_run_directory()).resolve(), Settings()
    experiment, fixture = Experiment(directory, "answers"), EvaluationFixture(directory / "stage")
    concurrency = arguments.concurrency if settings.llm_url else 1

    metrics, names = [], []
    conversations: Rows = []
    for model in arguments.models or [settings.llm_model]:
        llm_factory = _create_llm_factory(settings.model_copy(update={"llm_model": model}))
        names.append(llm_factory().name)
        for part in parts:
            metrics += _run_cases(experiment, fixture, part, sets[part], llm_factory, concurrency)
        if "conversation" in arguments.parts:
            conversations += _run_conversations(experiment, directory, arguments, llm_factory())
    for part in parts:
        if part != "stock":
            metrics += _run_cases(experiment, fixture, part, sets[part], FirstOptionLlm, 1)

    for name, table in summarise_metrics(pd.DataFrame(metrics)).items() if metrics else ():
        experiment.add_table(name, table)
    if conversations:
        experiment.add_table("conversation", conversations)
    for name, (title, y_label, columns) in _PLOTS.items():
        if name in experiment.tables:
            experiment.add_score_plot(name, "llm", columns, y_label, title)
    return AgentsResults(
        folder=directory, llms=names, tables=experiment.tables, files=experiment.files, notes=notes
    )


def _filter_runnable(sets: CaseSets) -> tuple[CaseSets, list[str]]:
    """Skip the cases on ray-traced sites if the ray tracer is missing, instead of failing them."""
    runnable: CaseSets = {
        part: [case for case in cases if getattr(case, "site", None) not in TRACED_SITES]
        for part, cases in sets.items()
    }
    try:
        if runnable != sets:
            load_sionna()
    except BoresightError as error:
        if not all(runnable.values()):
            raise
        return runnable, [f"The street and near-field cases were left out. {error}"]
    return sets, []


def _create_llm_factory(settings: Settings) -> Callable[[], Llm]:
    """Return a factory of LLMs. With a server, each case gets a client to count its tokens."""
    shared = connect(settings)
    # An untimed warm-up.
    ask_llm(shared, "conversation/reply", "Ready?", kind=to_literal(["approve", "other"]))
    return (lambda: connect(settings)) if settings.llm_url else (lambda: shared)


def _run_conversations(
    experiment: Experiment, directory: Path, arguments: AgentsArguments, llm: Llm
) -> Rows:
    """Return one row for each agent, and add its log of messages to the experiment's files."""
    rows = []
    for agent in arguments.agents:
        log_path, records = run_conversation_set(
            llm, directory / "conversation", arguments.conversation_set, agent, arguments.limit
        )
        experiment.files.append(log_path)
        labels = {"llm": llm.name, "agent": agent, "set": Path(arguments.conversation_set).stem}
        rows.append(labels | summarize_records(records) | summarize_categories(records))
    return rows


def _run_cases(
    experiment: Experiment,
    fixture: EvaluationFixture,
    part: Part,
    cases: Sequence[BatchRequest],
    llm_factory: Callable[[], Llm],
    concurrency: int,
) -> Rows:
    name = llm_factory().name

    def run_case(case: BatchRequest) -> Row:
        key = f"{version('boresight')} {name} {case.model_dump_json()}"
        entry = f"{part}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        return experiment.get_or_compute(
            entry, Row, lambda: AgentTrial(llm_factory(), fixture).score_case(part, case)
        )

    pool = ThreadPoolExecutor(concurrency)
    try:
        return list(track_progress(pool.map(run_case, cases), f"{part}, {name}", len(cases)))
    finally:
        pool.shutdown(cancel_futures=True)
