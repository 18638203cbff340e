"""The rendered HTML of results, tested without a browser."""

from bs4 import BeautifulSoup

from boresight.app.ui.chat import ChatExchange
from boresight.app.ui.rendering import render_html
from boresight.tools.base import to_json_dict
from boresight.tools.jobs.records import Job
from boresight.tools.workflows.tracking import track_beams


def render_to_soup(template, **values):
    return BeautifulSoup(render_html(template, **values), "html.parser")


def test_experiment_shows_filtered_rows_and_matching_charts(tmp_path):
    for name in ("methods_top1.png", "history_top1.png"):
        (tmp_path / name).touch()
    row = {"variant": "nf-track", "top1": 0.567, "top5": None, "position_error_m": 1.307}
    tables = {"methods": [row | {"sight": "blocked", "top1": 0.0}, row | {"sight": "all"}]}
    job = Job(id="a", tool="eval_near_field", arguments={})
    result = {"folder": str(tmp_path), "simulated": True, "tables": tables}
    job.apply_report("done", {"result": result, "text": None})
    (topic,) = render_to_soup("jobs.html", jobs=[job]).select(".topic")
    cells = [cell.text for cell in topic.select("td")]
    assert cells == ["nf-track", "56.7%", "\N{EN DASH}", "1.31 m"]
    assert [image["alt"] for image in topic.select("img")] == ["The chart methods_top1.png"]


def test_failed_comparison_shows_model_name():
    job = Job(id="a", tool="evaluate", arguments={"data": "/srv/may/log.csv", "model": "north"})
    message = "/srv/may/log.csv has 32 beams."
    job.apply_report(
        "failed", {"code": "other", "field": None, "message": message, "fix": "Retrain."}
    )
    problem = render_to_soup("jobs.html", jobs=[job]).select_one(".bad").text
    assert problem == "Model north: may/log.csv has 32 beams. Retrain."


def test_tracking_verdict_shows_baselines_and_target(stored, simulated):
    result = to_json_dict(
        track_beams(data=str(simulated(seed=1)), model=stored, accuracy=0.5).result
    )
    reply = {"result": result, "task": {"goal": "track"}, "reasons": [], "own_answer": None}
    reply |= {"answer": None, "plan": None, "status": "done"}
    job = Job(id="a", tool="ask", arguments={}, state="done")
    page = render_to_soup(
        "conversation.html", exchanges=[ChatExchange(job, "", reply, [])], simulated=bool
    )
    (bars,) = page.select(".bars")
    assert f"This model {result['score']:.1%} Sweeping now and then" in " ".join(bars.text.split())
    assert bars.select_one("u")["style"] == "left: 50.0%"
    assert "Beams probed" in page.select_one(".figures").text
