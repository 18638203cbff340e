"""The Data and models tab: inspect data, and compare, adapt or roll back models."""

from typing import Any

import gradio as gr

from boresight.app.registry import Registry
from boresight.app.ui.components import (
    JobPanel,
    TabContext,
    ToolCalls,
    bind_event,
    create_data_picker,
    create_panel,
    require_selection,
    to_data_arguments,
)
from boresight.app.ui.rendering import render_html
from boresight.errors import BoresightError

_CONFIRM_JS = """(ids, models) => [ids, models,
    models.length != 1 || confirm(`Return ${models[0]} to its earlier version?`)]"""


def build_tab(service: Registry, context: TabContext) -> None:
    with gr.Row(elem_classes="controls"):
        picker = create_data_picker(service, context.opened, "Data")
        inspect = gr.Button("Inspect", variant="primary", scale=0, min_width=110)
    with gr.Row(elem_classes="controls"):
        models = gr.Dropdown(
            [], value=[], label="Models", multiselect=True, allow_custom_value=True, scale=3
        )
        compare, adapt, rollback = (
            gr.Button(title, scale=0, min_width=width)
            for title, width in (("Compare", 110), ("Adapt to this data", 160), ("Roll back", 110))
        )
    job_panel = JobPanel(service, context.opened, ("evaluate", "compare", "adapt"))
    table = create_panel()

    def list_models() -> tuple[str, gr.Dropdown]:
        stored = service.call("stored_models", {})
        names = [model["name"] for model in stored["models"]]
        return render_html("models.html", stored=stored), gr.Dropdown(choices=names)

    job_panel.bind_button(
        inspect, lambda *values: [("inspect", to_data_arguments(*values))], picker
    )
    job_panel.bind_button(compare, _build_compare_calls, [*picker, models])
    job_panel.bind_button(adapt, _build_adapt_calls, [*picker, models])
    job_panel.bind_button(
        rollback, _build_rollback_calls, [models, gr.Checkbox(visible=False)], js=_CONFIRM_JS
    )
    bind_event(
        [context.opened.change, job_panel.finished_ids.change], list_models, [], [table, models]
    )


def _build_compare_calls(data: str | None, options: str, models: list[str]) -> ToolCalls:
    arguments = to_data_arguments(data, options)
    if len(require_selection(models, "model")) == 1:
        return [("evaluate", arguments | {"model": models[0]})]
    return [("compare", arguments | {"models": sorted(models)})]


def _build_adapt_calls(data: str | None, options: str, models: list[str]) -> ToolCalls:
    return [("adapt", to_data_arguments(data, options) | _require_one_model(models))]


def _build_rollback_calls(models: list[str], is_confirmed: bool) -> ToolCalls:
    return [("rollback", _require_one_model(models))] if is_confirmed else []


def _require_one_model(models: list[str]) -> dict[str, Any]:
    if len(require_selection(models, "model")) > 1:
        raise BoresightError("bad_argument", "This works on one model.", "Choose only one.")
    return {"model": models[0]}
