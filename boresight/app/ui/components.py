"""Gradio components that the tabs share: HTML panels, URL state, the data picker and job panel."""

import html
import json
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr
from gradio.blocks import Block

from boresight.app.registry import Registry
from boresight.app.ui.rendering import (
    READ_OPTIONS_LABEL,
    render_html,
    rewrite_cli_options,
    shorten_path,
)
from boresight.data.readers.options import ReadOptions
from boresight.errors import BoresightError
from boresight.settings import Settings
from boresight.tools.base import validate_arguments
from boresight.tools.jobs.records import Job, Json

ASSET_DIRECTORY = Path(__file__).with_name("assets")
# Saves the query before Gradio starts and rewrites the URL. A clicked tab takes precedence.
HEAD_HTML = """<script>
window.opening = new URLSearchParams(location.search);
addEventListener("click", ({ target }) => target.closest(".tab-wrapper") && opening.delete("tab"));
</script>"""


class TabContext(NamedTuple):
    """The page and the tab state that each tab's builder receives."""

    page: gr.Blocks
    active_tab: gr.Textbox  # the key of the selected tab
    opened: gr.Textbox  # changes whenever this tab is opened


def create_panel(value: str = "", name: str | None = None, script: str = "panel.js") -> gr.HTML:
    """Create a panel for a rendered template. Elements with `data-action` fire its click event."""
    code = (ASSET_DIRECTORY / script).read_text(encoding="utf-8")
    return gr.HTML(
        value, js_on_load=code, apply_default_css=False, elem_id=name, elem_classes="panel"
    )


def create_state(name: str | None = None) -> gr.Textbox:
    """Create client-side state, so that an open page survives a restart of the server."""
    return gr.Textbox("", label=name, visible=False)


def persist_in_url(state: gr.Textbox, name: str) -> None:
    """Store `state` in the URL's query parameter `name`, so that it survives a reload."""
    code = f"""(value) => {{
        const address = new URL(location);
        value ? address.searchParams.set("{name}", value) : address.searchParams.delete("{name}");
        history.replaceState(null, "", address);
    }}"""
    state.change(None, state, js=code)


def build_restore_js(name: str) -> str:
    """Return JavaScript that reads the initial value of what `persist_in_url` stored as `name`."""
    return f"() => window.opening.get('{name}') ?? ''"


def bind_event(
    triggers: Any,
    handler: Callable[..., Any],
    inputs: Sequence[Block],
    outputs: Sequence[Block],
    **options: Any,
) -> None:
    """Bind `handler` with no concurrency limit, and show its BoresightError to the user."""

    @wraps(handler)
    def call_handler(*values: Any) -> Any:
        try:
            return handler(*values)
        except BoresightError as error:
            # Gradio shows a notice as HTML.
            message = html.escape(f"{error.message} {rewrite_cli_options(error.fix)}")
            raise gr.Error(message, title="That did not work", print_exception=False) from error

    defaults = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}
    gr.on(triggers, call_handler, inputs, outputs, **defaults | options)


def bind_redraw(
    triggers: Any, handler: Callable[..., Any], inputs: Sequence[Block], outputs: Sequence[Block]
) -> None:
    """Bind `handler` to run serially and never drop the last trigger, to avoid a stale view."""
    bind_event(triggers, handler, inputs, outputs, trigger_mode="always_last")


def show_toast(message: str) -> None:
    gr.Info(html.escape(message), duration=6)


def require_selection(value: Any, description: str) -> Any:
    if not value:
        raise BoresightError("bad_argument", f"No {description} is chosen.", "Choose one first.")
    return value


CODEBOOK_OPTIONS = ("beams", "first_beam")


class DataPicker(NamedTuple):
    data: gr.Dropdown
    options: gr.Textbox  # hidden; the read options as JSON


def list_dataset_choices(service: Registry) -> list[tuple[str, str]]:
    return [(entry["name"], entry["path"]) for entry in service.call("datasets", {})["datasets"]]


def select_dataset(service: Registry, data: str) -> gr.Dropdown:
    """Return the picker's refreshed dropdown, with the path `data` listed and selected."""
    names = {data: shorten_path(data)} | {
        path: name for name, path in list_dataset_choices(service)
    }
    return gr.Dropdown(choices=[(name, path) for path, name in names.items()], value=data)


def create_data_picker(service: Registry, opened: gr.Textbox, label: str) -> DataPicker:
    """Create a dropdown, a column mapping and an upload button. The tools validate typed paths."""
    data = gr.Dropdown([], value=None, label=label, allow_custom_value=True, scale=3)
    options = create_state()
    with gr.Column(scale=0, min_width=185):
        mapping = create_panel(_render_mapping(""))
    with gr.Column(scale=0, min_width=205):
        upload = create_panel(
            render_html("upload.html", limit_mb=Settings().max_upload_mb), script="upload.js"
        )

    def handle_upload(event: gr.EventData) -> tuple[gr.Dropdown, str]:
        if error := getattr(event, "error", None):
            raise BoresightError("bad_upload", error["message"], error["fix"])
        show_toast("Uploaded, and chosen.")
        return select_dataset(service, event.data), ""

    def handle_mapping(path: str | None, state: str, event: gr.EventData) -> tuple[str, str]:
        if event.action == "open":
            listing = service.call("list_columns", {"data": require_selection(path, "data")})
            return _render_mapping(state, listing["columns"]), state
        if event.action == "apply":
            state = _serialize_mapping(event.fields)
        return _render_mapping(state), state

    bind_event(mapping.click, handle_mapping, [data, options], [mapping, options])
    bind_event(options.change, _render_mapping, [options], [mapping])
    bind_event(data.input, lambda: (_render_mapping(""), ""), [], [mapping, options])
    bind_event(upload.click, handle_upload, [], [data, options])
    bind_event(
        opened.change, lambda: gr.Dropdown(choices=list_dataset_choices(service)), [], [data]
    )
    return DataPicker(data, options)


def to_data_arguments(data: str | None, options: str, description: str = "data") -> dict[str, Any]:
    """Return the tool arguments for a data picker's values."""
    return {"data": require_selection(data, description), **parse_read_options(options)}


def parse_read_options(state: str) -> dict[str, Any]:
    return dict(json.loads(state or "{}"))


def _render_mapping(state: str, columns: Sequence[Json] = ()) -> str:
    options = parse_read_options(state)
    return render_html(
        "column_mapping.html",
        label=READ_OPTIONS_LABEL,
        options=options,
        option_count=len(options.get("columns", {})) + len(options.keys() - {"columns"}),
        columns=columns,
    )


def _serialize_mapping(fields: dict[str, str]) -> str:
    """Return the mapping form's `fields` as JSON read options; "" if none is set."""
    values: dict[str, Any] = {"columns": {}}
    for name, value in fields.items():
        if value and (header := name.removeprefix("column:")) != name:
            if (other := values["columns"].setdefault(value, header)) != header:
                message = f'Both "{other}" and "{header}" have the role {value}.'
                raise BoresightError("bad_argument", message, "Give it to only one of them.")
        elif value:
            values[name] = value
    options = validate_arguments(ReadOptions, values).model_dump(exclude_defaults=True)
    return json.dumps(options) if options else ""


_POLL_INTERVAL_S = 1.0
_NO_JOBS = " "  # the empty string means that jobs have not been queried yet
_BATCH_INTERVAL = timedelta(seconds=2)  # jobs within it belong to one submission
_DOUBLE_CLICK_S = 1.0
_MAX_SEARCHED_JOBS = 50  # per tool, newest first
ToolCall = tuple[str, dict[str, Any]]
ToolCalls = Sequence[ToolCall]


@dataclass
class _Submission:
    """The jobs and inline results of one click."""

    jobs: list[Job]
    inline_results: list[Job]  # of tools without a queue, displayed as finished jobs
    submitted_at_s: float


class JobPanel:
    """Shows a tab's jobs and results. `finished_ids` changes when one ends, for refreshes."""

    def __init__(
        self, service: Registry, opened: gr.Textbox, tools: Sequence[str], restore_last: bool = True
    ) -> None:
        self._service, self._tools, self._restore_last = service, tools, restore_last
        self._ids = create_state()
        self.finished_ids = create_state()
        timer = gr.Timer(_POLL_INTERVAL_S, active=False)
        self._inline_panel, job_panel = create_panel(), create_panel()
        bind_event(job_panel.click, self._cancel_job, [], [])
        bind_event(opened.change, self._restore_job_ids, [self._ids], [self._ids])
        bind_redraw(
            [self._ids.change, timer.tick],
            self._render_jobs,
            [self._ids],
            [job_panel, timer, self.finished_ids],
        )

    def bind_button(
        self,
        button: gr.Button,
        build_calls: Callable[..., ToolCalls],
        inputs: Sequence[Any],
        **options: Any,
    ) -> None:
        """Submit on a click the tool calls that `build_calls` returns for the inputs' values.

        A click is idempotent: with the same values, from any window, it shows the earlier click's
        jobs while they are unfinished or were submitted within `_DOUBLE_CLICK_S`.
        """
        submissions: dict[str, _Submission] = {}
        lock = threading.Lock()

        def submit_click(ids: str, *values: Any) -> Any:
            with lock:
                for key in [key for key, entry in submissions.items() if self._is_expired(entry)]:
                    del submissions[key]
                if (key := repr(values)) not in submissions:
                    if not (requested := build_calls(*values)):
                        return gr.skip()
                    submissions[key] = self._submit_calls(requested)
                submission = submissions[key]
            ids = self._merge_running_ids(submission.jobs, ids)
            return (
                ids,
                render_html("jobs.html", jobs=submission.inline_results),
                secrets.token_hex(4),
            )

        bind_event(
            button.click,
            submit_click,
            [self._ids, *inputs],
            [self._ids, self._inline_panel, self.finished_ids],
            **options,
        )

    def bind_last_result(
        self, dropdown: gr.Dropdown, build_call: Callable[[str], ToolCall]
    ) -> None:
        """On a selection, show the last result of the same call, as a rerun may take hours."""

        def find_last_job(ids: str, selection: str) -> str:
            tool, arguments = build_call(selection)
            jobs = self._service.jobs.list_recent(_MAX_SEARCHED_JOBS, tool)
            matches = [job for job in jobs if job.state == "done" and job.arguments == arguments]
            return self._merge_running_ids(matches[:1], ids)

        bind_event(dropdown.select, find_last_job, [self._ids, dropdown], [self._ids])

    def bind_completion(
        self, tool: str, handler: Callable[[Json], Any], outputs: Sequence[Block]
    ) -> None:
        """Pass the result of a job of `tool` to `handler` once the job has succeeded."""

        def handle_result(ids: str) -> Any:
            results = (job.result for job in self._get_jobs(ids) if job.tool == tool)
            return handler(result) if (result := next(results, None)) else gr.skip()

        bind_event(self.finished_ids.change, handle_result, [self._ids], outputs)

    def _submit_calls(self, calls: ToolCalls) -> _Submission:
        jobs, inline_results = [], []
        for tool, arguments in calls:
            if self._service.get_endpoint(tool).queue_name:
                jobs.append(self._service.jobs.submit(tool, arguments))
            else:
                inline_results.append(self._run_inline(tool, arguments))
        return _Submission(jobs, inline_results, time.monotonic())

    def _is_expired(self, submission: _Submission) -> bool:
        if time.monotonic() - submission.submitted_at_s < _DOUBLE_CLICK_S:
            return False
        return all(self._service.jobs.get(job.id).finished for job in submission.jobs)

    def _run_inline(self, tool: str, arguments: Json) -> Job:
        job = Job(id=tool, tool=tool, arguments=arguments)
        response = self._service.handle_call(tool, arguments, 0)
        if response.error:  # stays visible while the user applies the fix
            job.apply_report("failed", response.error.to_dict())
        else:
            job.apply_report("done", {"result": response.body, "text": None})
        return job

    def _merge_running_ids(self, jobs: Sequence[Job], ids: str) -> str:
        running = [job for job in self._get_jobs(ids) if not job.finished]
        return " ".join(dict.fromkeys(job.id for job in [*jobs, *running])) or _NO_JOBS

    def _get_jobs(self, ids: str) -> list[Job]:
        return [self._service.jobs.get(job_id) for job_id in ids.split()]

    def _cancel_job(self, event: gr.EventData) -> None:
        self._service.jobs.cancel(str(event.value))

    def _restore_job_ids(self, ids: str) -> str:
        """Return the ids of the running jobs and, after a reload, of the last submission."""
        jobs = [job for tool in self._tools for job in self._service.jobs.list_recent(10, tool)]
        jobs.sort(key=lambda job: job.created, reverse=True)
        batch = list(takewhile(lambda job: jobs[0].created - job.created < _BATCH_INTERVAL, jobs))
        listed = ids.split() if ids or not self._restore_last else [job.id for job in batch[::-1]]
        running = [job.id for job in jobs if not job.finished]
        return " ".join(dict.fromkeys([*listed, *running])) or _NO_JOBS

    def _render_jobs(self, ids: str) -> tuple[str, gr.Timer, str]:
        jobs = self._get_jobs(ids)
        finished_ids = " ".join(job.id for job in jobs if job.finished)
        is_busy = any(not job.finished for job in jobs)
        return render_html("jobs.html", jobs=jobs), gr.Timer(active=is_busy), finished_ids
