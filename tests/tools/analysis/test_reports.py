import re
from dataclasses import replace
from typing import get_args

import pytest
from typer.testing import CliRunner

import boresight
from boresight.app.cli import app
from boresight.tools.analysis.breakdown import build_breakdown
from boresight.tools.analysis.comparison import compare_models
from boresight.tools.analysis.coverage import count_beams_needed
from boresight.tools.analysis.improvements import list_improvements
from boresight.tools.analysis.plots import PlotKind, write_plot
from boresight.tools.analysis.readiness import check_readiness
from boresight.tools.analysis.summary import write_summary
from boresight.tools.models import evaluate_model, list_stored_models, write_predictions
from boresight.tools.outputs import is_result


def test_readiness_needs_the_target_and_measured_data(near, flights):
    boresight.train(replace(flights, simulated=False), "field", family="nearest")
    score = evaluate_model(model="field").scores.top3
    verdicts = [
        check_readiness(model=name, accuracy=accuracy, top_k=3).verdict
        for name, accuracy in (("field", 0.02), ("field", score), ("field", 0.99), (near, 0.02))
    ]
    assert verdicts == ["ready", "inconclusive", "not_ready", "inconclusive"]
    assert "simulated" in str(check_readiness(model=near, accuracy=0.02))
    assert "default target of 90%" in str(check_readiness(model=near))


def test_readiness_command_exits_with_4_unless_ready(near):
    result = CliRunner().invoke(app, ["readiness", "--model", near])
    assert result.exit_code == 4 and result.stdout.startswith("near is not ready")


def test_improvements_are_ranked_by_measured_gain(near, nearest_model):
    validation, items = nearest_model.card.validation, list_improvements(model=near).improvements
    gains = {item.name: item.gain for item in items if item.gain is not None}
    assert list(gains.values()) == sorted(gains.values(), reverse=True)
    assert gains["more_probes"] == pytest.approx(validation.scores.top5 - validation.scores.top3)
    last_sweep = validation.baselines["last_sweep"].top3
    assert gains["add_sweeps"] == pytest.approx(last_sweep - validation.scores.top3)
    assert "adapt" not in gains


def test_improvements_suggest_adapting_to_a_turned_array(stored, simulated):
    data = str(simulated(900, 3, ["array:turned:0:900"]))
    assert "adapt it" in str(list_improvements(model=stored, data=data))


@pytest.mark.parametrize("kind", get_args(PlotKind))
def test_plot_writes_a_servable_png(near, kind):
    (path,) = write_plot(model=near, kind=kind).artifacts
    assert path.read_bytes().startswith(b"\x89PNG") and is_result(path)


def test_plot_of_data_needs_no_model(simulated, tmp_path, get_error):
    data, out = str(simulated()), tmp_path / "plots/map.png"
    assert write_plot(data=data, kind="map", out=out).artifacts == [out]
    assert get_error(write_plot, data=data, kind="top_k").field == "model"
    assert get_error(write_plot, data=data, kind="map", out=tmp_path / "a.csv").code == "bad_output"


def test_summary_page_has_the_text_and_escapes_names(near, simulated, edited):
    def rename_flights(table):
        return table.assign(seq_index="<b>$" + table["seq_index"] + "_^$")

    data = str(edited(simulated(seed=1), rename_flights))
    summary = write_summary(model=near, data=data)
    page, top3 = summary.artifacts[0].read_text(), evaluate_model(model=near, data=data).scores.top3
    assert f"{top3:.1%}" in summary.text and f"{top3:.1%}" in page
    assert "&lt;b&gt;" in page and "<b>" not in page and page.count("<img") == 2


def test_result_texts_are_short_and_have_no_path_or_key(near, nearest_model, store_copy, simulated):
    data, other = str(simulated(seed=1)), store_copy(nearest_model, "other")
    tools = (evaluate_model, count_beams_needed, check_readiness, list_improvements)
    results = [tool(model=near, data=data) for tool in (*tools, write_predictions)]
    results += [compare_models(models=[near, other]), list_stored_models()]
    for by in ("flight", "day", "place", "height", "beam"):
        results += [build_breakdown(model=near, by=by), build_breakdown(data=data, by=by)]
    for text in map(str, results):
        assert len(text.split()) <= 75 and not re.search(r"_|(?<!m)/|None|nan", text), text
