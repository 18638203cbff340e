"""Jinja rendering, which escapes all user-supplied text, and its filters.

They give display names, experiment sections, and error hints without CLI options.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from itertools import combinations
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from boresight.app.ui.charts import list_charts
from boresight.data.formatting import format_count, join_names
from boresight.models.blockage.card import BlockageEvaluation
from boresight.models.config import format_sensor_set
from boresight.models.evaluation.scores import Evaluation
from boresight.tools.site.findings import format_age

READ_OPTIONS_LABEL = "How to read it"
_PASS_VERB = r"(?:\b(?P<verb>[Pp])ass |(?<!\S))"
_COMMAND = r"\bboresight [a-z][^`.]*"  # a shell command, which is left unchanged
_READ_OPTION = re.compile(
    rf"{_COMMAND}|{_PASS_VERB}--(?:column (?=\w+=)|"
    r"(?P<name>label|beams|first-beam|clock-offset-s)\b"
    r"(?P<value> (?!(?:and|if|in|overrides|says|with)\b))?)"
)
_CHAT_OPTION = re.compile(
    rf"{_COMMAND}|{_PASS_VERB}(?P<shorter>a shorter "
    r")?--(?P<name>inputs|family|target|history|horizon)"
)
_REPLACE_OPTION = re.compile(r", or pass --replace[^.]*")  # the page has no such control


def rewrite_cli_options(text: str) -> str:
    text = _REPLACE_OPTION.sub("", text)
    rewritten = _READ_OPTION.sub(_rewrite_read_option, text)
    return _CHAT_OPTION.sub(_rewrite_chat_option, rewritten) + f' Use "{READ_OPTIONS_LABEL}".' * (
        rewritten != text
    )


def _rewrite_read_option(option: re.Match[str]) -> str:
    if option[0].startswith("boresight"):
        return option[0]
    verb = {"P": "Set ", "p": "set ", None: ""}[option["verb"]]
    if not option["name"]:
        return verb
    return f"{verb}{option['name'].replace('-', '_')}={'' if option['value'] else '…'}"


def _rewrite_chat_option(option: re.Match[str]) -> str:
    if not option["name"]:
        return option[0]
    verb = {"P": "Ask for ", "p": "ask for ", None: ""}[option["verb"]]
    return f"{verb}{option['shorter'] or ''}{option['name']}"


_SENSOR_LABELS = {"gps": "GPS", "lidar": "LiDAR", "sweeps": "past sweeps"}
_FAMILY_LABELS = {
    "hybrid": "a sequence network (hybrid)",
    "geometric": "a small, quick network (geometric)",
    "nearest": "a look-up of similar positions (nearest)",
    "auto": "the best of several models",
    "nf-track": "a near-field network (NF-TrackLLM)",
    "enwar": "a set of networks for streets (Enwar)",
}
_GOAL_LABELS = {
    "blockage": "Blockages",
    "trajectory": "Paths",
    "track": "Tracking",
    "control": "Control",
}
_BASELINE_LABELS = {
    "boosted_trees": "Boosted trees on past powers",
    "same_as_now": "Taking the link to stay as it is",
    "periodic_sweep": "Sweeping now and then",
    "neighbours_3": "Probing 3 beams around the last",
    "neighbours_5": "Probing 5 beams around the last",
    "full_sweep": "Sweeping at every step",
    "filtered_neighbours": "Averaging probes around the last beam",
    "fixed_subset": "Probing a fixed set of beams",
    "predictor": "Predicting without probes",
    "kalman": "Extrapolating the path",
    "nearest": "Looking up nearby positions",
    "last_sweep": "Keeping the last full sweep",
    "most_frequent": "Always the commonest beams",
}
_VERDICT_TITLES = {
    None: "Result",
    "met": "Target met",
    "not_met": "Target not met",
    "inconclusive": "Inconclusive",
}
_ABSOLUTE_PATH = re.compile(
    r'(?<=")(/|[A-Za-z]:\\)[^"\n]+(?=")'  # quoted, so it may contain spaces
    r"|(?<![^\s(])(/[^\s/]+/|[A-Za-z]:\\)\S*[^\s.,;:)]"
)


def format_sensor(name: str, capitalize: bool = True) -> str:
    label = _SENSOR_LABELS.get(name, name)
    return label[:1].upper() + label[1:] if capitalize else label


def list_sensor_choices(names: list[str]) -> list[tuple[str, str]]:
    """Return (value, label) choices for each sensor alone and for all together."""
    subsets = dict.fromkeys([*combinations(names, 1), tuple(names)])
    return [
        (",".join(subset), format_sensor(join_names(format_sensor(name, False) for name in subset)))
        for subset in subsets
    ]


def format_family(name: str) -> str:
    return _FAMILY_LABELS.get(name, f"a model of the family {name}")


def format_goal(name: str | None) -> str:
    return _GOAL_LABELS.get(name or "", "Beams")


def format_baseline(name: str) -> str:
    return _BASELINE_LABELS.get(name, name.replace("_", " ").capitalize())


def format_title(name: str) -> str:
    """Return the title of an experiment's table or chart, without its number in the paper."""
    return re.sub(r"^table_\d+_", "", name).replace("_", " ")


def format_percent(value: float | None, digits: int = 1) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.{digits}%}"


def get_verdict(result: dict[str, Any]) -> str | None:
    """Return the result's verdict. Results that release 0.1.0 stored have none, so derive it."""
    if result.get("verdict") or result["met"] is None:
        return result.get("verdict")
    return "inconclusive" if result["too_close"] else "met" if result["met"] else "not_met"


def format_verdict(result: dict[str, Any]) -> str:
    return _VERDICT_TITLES[get_verdict(result)]


def shorten_path(path: str | None) -> str:
    """Return a directory's name, or a file's name with that of its parent."""
    pure_path = PurePath(path or "")
    return "/".join(pure_path.parts[-2:] if pure_path.suffix else pure_path.parts[-1:]).lstrip("/")


def shorten_paths(text: str, known_path: str | None = None) -> str:
    text = text.replace(known_path, shorten_path(known_path)) if known_path else text
    return _ABSOLUTE_PATH.sub(lambda path: shorten_path(path[0]), text)


class ResultColumn(NamedTuple):
    heading: str
    format_string: str = "{:.1%}"


class ResultSectionSpec(NamedTuple):
    title: str
    description: str
    columns: str = ""  # space-separated; empty to show only the charts
    chart_prefix: str = ""  # of the chart files' names; default: the table's name
    row_filter: tuple[str, str] | None = None  # (column, value) of the rows to show


class ResultSection(NamedTuple):
    title: str
    description: str
    headings: list[str]
    cells: list[list[str]]
    charts: list[Path]


_TEXT, _COUNT = "{}", "{:,.0f}"
_COLUMNS: Mapping[str, ResultColumn] = {
    "all_right": ResultColumn("Wholly right"),
    "beam_sensors": ResultColumn("Beams from", _TEXT),
    "best_choice": ResultColumn("Best choice"),
    "cases": ResultColumn("Questions", _COUNT),
    "correctness": ResultColumn("Choices right"),
    "degraded_used": ResultColumn("Used a faulty sensor"),
    "f1": ResultColumn("F1"),
    "faulty_passed": ResultColumn("Faulty plans passed", _COUNT),
    "gain_db": ResultColumn("Gain", "{:+.2f} dB"),
    "handovers": ResultColumn("Handovers", _COUNT),
    "heads": ResultColumn("Heads", _COUNT),
    "history": ResultColumn("Steps seen", _COUNT),
    "invented_share": ResultColumn("Invented"),
    "latency_ms": ResultColumn("One step", "{:.3g} ms"),
    "layers": ResultColumn("Layers", _COUNT),
    "llm": ResultColumn("Answered by", _TEXT),
    "loss_db": ResultColumn("Power lost", "{:.2f} dB"),
    "mean_seconds": ResultColumn("Time for one", "{:.1f} s"),
    "mode": ResultColumn("Mode", _TEXT),
    "outage": ResultColumn("Outage"),
    "parameter_accuracy": ResultColumn("Values right"),
    "policy": ResultColumn("Policy", _TEXT),
    "position_error_m": ResultColumn("Position error", "{:.2f} m"),
    "premature": ResultColumn("Soon undone"),
    "returned": ResultColumn("Sent back", _COUNT),
    "right": ResultColumn("Wholly right", _COUNT),
    "rounds_to_stop": ResultColumn("Look-ups", "{:.1f}"),
    "rule": ResultColumn("Rule", _TEXT),
    "scenario": ResultColumn("Fault", _TEXT),
    "sensors": ResultColumn("Sensors", _TEXT),
    "similarity_stop": ResultColumn("Likeness at the end"),
    "top1": ResultColumn("First choice"),
    "top3": ResultColumn("Top 3"),
    "top5": ResultColumn("Top 5"),
    "training_share": ResultColumn("Flights used", "{:.0%}"),
    "variant": ResultColumn("Model", _TEXT),
}
_NEAR_FIELD_COLUMNS, _ALL_SIGHT_FILTER = "variant top1 top5 position_error_m", ("sight", "all")
_SECTION_SPECS: Mapping[str, Mapping[str, ResultSectionSpec]] = {
    "eval_agents": {
        "task": ResultSectionSpec(
            "Does it understand a request?",
            "A value is invented if the request did not state it.",
            "llm cases right parameter_accuracy invented_share mean_seconds",
        ),
        "plan": ResultSectionSpec(
            "Does it make the right plan?",
            "A plan is right if it is the expected one, and really runs.",
            "llm cases right returned mean_seconds",
        ),
        "rounds": ResultSectionSpec(
            "Do more look-ups improve a plan?",
            "Likeness to a reference plan after 2 and 3 look-ups, and when the planner stops.",
            "llm cases rounds_to_stop similarity_stop",
        ),
        "assess": ResultSectionSpec(
            "Does it catch a faulty plan?",
            "It judges good plans, and plans that are subtly wrong.",
            "llm cases right faulty_passed mean_seconds",
        ),
    },
    "eval_reasoning": {
        "models": ResultSectionSpec(
            "Does it reason rightly about a site?",
            "It chooses whom to ask, which sensors to leave out, and whether to hand over. "
            "The nearest example copies a worked answer, with no language model.",
            "llm cases correctness all_right",
            chart_prefix="reasoning_models",
        ),
    },
    "eval_hybrid": {
        "table": ResultSectionSpec(
            "Does a larger network help?",
            "The numeric mode reads GPS, the image mode the camera, and multi both.",
            "mode layers heads top1 top3 latency_ms",
        ),
        "shares": ResultSectionSpec(
            "How many flights does it need?",
            "It learns from a part of them, and is tested on the same others each time.",
            "mode training_share top1 top3",
        ),
        "history": ResultSectionSpec(
            "How much of the past does it need?",
            "In the charts, right choices lie on the diagonal.",
            "mode history top1 top3 loss_db",
            chart_prefix="confusion",
        ),
    },
    "eval_near_field": {
        "methods": ResultSectionSpec(
            "Which model follows a drone best?",
            "NF-TrackLLM beside other networks, and a Kalman filter on GPS alone.",
            _NEAR_FIELD_COLUMNS,
            row_filter=_ALL_SIGHT_FILTER,
        ),
        "modalities": ResultSectionSpec(
            "Which sensors help?",
            "NF-TrackLLM on each set of them.",
            _NEAR_FIELD_COLUMNS,
            row_filter=_ALL_SIGHT_FILTER,
        ),
        "published": ResultSectionSpec(
            "How does the paper's own design do?",
            "The networks without Boresight's smoother and codebook look-up.",
            _NEAR_FIELD_COLUMNS,
            row_filter=_ALL_SIGHT_FILTER,
        ),
        "history": ResultSectionSpec(
            "How much of the past does it need?", "Each predicts 5 steps."
        ),
    },
    "eval_enwar": {
        "table_3_agents": ResultSectionSpec(
            "Which sensors help?",
            "One step ahead: the top 3 is of beams, and F1 of blockage warnings.",
            "sensors top1 top3 f1",
        ),
        "table_5_handover": ResultSectionSpec(
            "Does handing over pay?",
            'The gain is over staying on the first station. Boresight uses the rule "ahead" only '
            "where validation showed a gain, and otherwise none. An oracle knows the future.",
            "rule gain_db handovers premature outage",
            row_filter=("passes", "all"),
        ),
        "table_6_sensors": ResultSectionSpec(
            "What if sensors fail?",
            "The loop goes on with the others.",
            "scenario beam_sensors top3 f1",
        ),
        "table_4_routing": ResultSectionSpec(
            "Does it choose the best sensors that are left?",
            'Boresight uses the policy "ppo".',
            "policy best_choice degraded_used",
        ),
        "health": ResultSectionSpec(
            "Does it notice a failing sensor?", "F1, from mild faults to severe ones."
        ),
        "threshold": ResultSectionSpec(
            "When should a sensor be dropped?", "The reward weighs accuracy against delay."
        ),
    },
}


def build_sections(result: Mapping[str, Any], tool: str) -> list[ResultSection]:
    sections = []
    for name, spec in _SECTION_SPECS[tool].items():
        if rows := result["tables"].get(name):
            keys = spec.columns.split()
            selected = [
                row
                for row in rows
                if keys and (not spec.row_filter or spec.row_filter in row.items())
            ]
            headings = [_COLUMNS[key].heading for key in keys]
            cells = [[_format_cell(key, row.get(key)) for key in keys] for row in selected]
            charts = Path(result["folder"]).glob(f"{spec.chart_prefix or name}*.png")
            chart_paths = sorted(charts, key=lambda path: (len(path.stem), path))  # 3 before 10
            sections.append(
                ResultSection(spec.title, spec.description, headings, cells, chart_paths)
            )
    return sections


def _format_cell(key: str, value: object) -> str:
    if isinstance(value, str):
        value = value.replace("+", " + ").replace("_", " ")  # so that a narrow page can wrap it
    return "\N{EN DASH}" if value in (None, "") else _COLUMNS[key].format_string.format(value)


def _format_age(timestamp: datetime | str) -> str:
    return format_age(
        datetime.fromisoformat(timestamp) if isinstance(timestamp, str) else timestamp
    )[0]


def _format_conditions(evaluation: dict[str, Any]) -> str:
    schema = Evaluation if "top_k" in evaluation else BlockageEvaluation
    return schema.model_validate(evaluation).conditions


_TEMPLATES = Environment(
    loader=PackageLoader("boresight.app.ui"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=["jinja2.ext.do"],
)
_TEMPLATES.filters |= {
    "age": _format_age,
    "baseline": format_baseline,
    "charts": list_charts,
    "conditions": _format_conditions,
    "counted": format_count,
    "family": format_family,
    "files_in": lambda directory, pattern: sorted(Path(directory).glob(pattern)),
    "file_url": lambda path: f"/v1/files?{urlencode({'path': path})}",
    "goal": format_goal,
    "listed": join_names,
    "outcome": format_verdict,
    "verdict": get_verdict,
    "sections": build_sections,
    "sensor": format_sensor,
    "sensor_choices": list_sensor_choices,
    "sensor_set": format_sensor_set,
    "share": format_percent,
    "short_path": shorten_path,
    "short_paths": shorten_paths,
    "titled": format_title,
    "without_options": rewrite_cli_options,
    "zip": zip,
}


def render_html(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
