"""The tools that the UI, REST, MCP and LangChain expose, and the job queue of each."""

from collections.abc import Iterator
from typing import Any

from boresight.agents.diagnostics import run_diagnostics
from boresight.agents.memory.tool import search_memory
from boresight.agents.operator.tools import build_site_report, prime_site, restore_prompt
from boresight.agents.tool import ask_agents
from boresight.app.profiles import DEFAULT_TOOLS, PROFILES
from boresight.eval.agents.tool import eval_agents
from boresight.eval.enwar.reasoning.tool import eval_reasoning
from boresight.eval.enwar.tool import eval_enwar
from boresight.eval.hybrid.tool import eval_hybrid
from boresight.eval.near_field.tool import eval_near_field
from boresight.tools.analysis.breakdown import build_breakdown
from boresight.tools.analysis.comparison import compare_models
from boresight.tools.analysis.coverage import count_beams_needed
from boresight.tools.analysis.improvements import list_improvements
from boresight.tools.analysis.plots import write_plot
from boresight.tools.analysis.readiness import check_readiness
from boresight.tools.analysis.retraining import retrain_model
from boresight.tools.analysis.summary import write_summary
from boresight.tools.base import Tool
from boresight.tools.cluster.tools import (
    control_sites,
    detect_site_drift,
    evaluate_sites,
    train_sites,
)
from boresight.tools.control import replay_control
from boresight.tools.data import describe_columns, inspect_data, list_columns, measure_image_blur
from boresight.tools.endpoint import ToolEndpoint
from boresight.tools.hardware import estimate_cost, get_hardware
from boresight.tools.jobs.records import QueueName
from boresight.tools.models import (
    adapt_stored_model,
    delete_model,
    evaluate_model,
    list_stored_models,
    rollback_model,
    train_model,
    write_predictions,
)
from boresight.tools.retrieval.tools import (
    docs_add,
    docs_list,
    docs_remove,
    search_documents,
    web_search,
)
from boresight.tools.service import Service
from boresight.tools.simulation import simulate_data
from boresight.tools.site.agents import (
    run_beam_agent,
    run_blockage_agent,
    run_handover_agent,
    run_health_agent,
)
from boresight.tools.site.log import explain_step, get_site_status, ignore_sensor, restore_sensor
from boresight.tools.site.overview import get_site_view, list_site_runs, summarize_shift
from boresight.tools.site.perception import run_perception_agent
from boresight.tools.tracking import replay_tracking
from boresight.tools.uploads import list_datasets
from boresight.tools.workflows import WORKFLOWS, load_workflow
from boresight.tools.workflows.base import list_compatible_models

# The other arguments are not exposed: they name LLMs to load, or directories that hold a workspace.
_EXPERIMENT_ARGUMENTS = (
    *("data", "label", "columns", "beams", "first_beam", "clock_offset_s", "faults", "model"),
    *("parts", "steps", "horizon", "epochs", "seed", "limit"),
)


def _list_endpoints() -> Iterator[ToolEndpoint]:
    yield from _create_endpoints("agents", ask_agents, build_site_report, run_diagnostics)
    yield from _create_endpoints(
        None,
        list_datasets,
        inspect_data,
        describe_columns,
        list_columns,
        measure_image_blur,
        get_hardware,
    )
    yield from _create_endpoints(
        "training",
        train_model,
        adapt_stored_model,
        retrain_model,
        simulate_data,
        replay_control,
        prime_site,
        *map(load_workflow, WORKFLOWS),
    )
    yield from _create_endpoints(
        "scoring", write_predictions, evaluate_model, replay_tracking, estimate_cost
    )
    yield from _create_endpoints(
        "scoring", build_breakdown, count_beams_needed, compare_models, write_plot
    )
    yield from _create_endpoints("scoring", check_readiness, list_improvements, write_summary)
    yield from _create_endpoints(
        None, list_stored_models, list_compatible_models, rollback_model, delete_model
    )
    yield from _create_endpoints(
        None, list_site_runs, get_site_view, get_site_status, explain_step, summarize_shift
    )
    yield from _create_endpoints(None, ignore_sensor, restore_sensor, restore_prompt)
    yield from _create_endpoints(
        None, run_beam_agent, run_blockage_agent, run_handover_agent, run_health_agent
    )
    yield from _create_endpoints(
        "scoring", run_perception_agent, search_memory, search_documents, docs_add
    )
    yield from _create_endpoints(None, docs_list, docs_remove, web_search)
    experiments = _create_endpoints(
        "training", eval_agents, eval_hybrid, eval_near_field, eval_enwar, eval_reasoning
    )
    yield from (
        ToolEndpoint(entry.tool, entry.queue_name, _EXPERIMENT_ARGUMENTS) for entry in experiments
    )
    for entry in (train_sites, evaluate_sites, detect_site_drift, control_sites):
        yield ToolEndpoint(entry, "training", entry.arguments.model_fields.keys() - {"address"})


def _create_endpoints(
    queue_name: QueueName | None, *tools: Tool[Any, Any]
) -> Iterator[ToolEndpoint]:
    """Assign `tools` to a job queue. With `queue_name` None, they run within the request."""
    return (ToolEndpoint(tool, queue_name) for tool in tools)


class Registry(Service):
    """The service with all registered tools, plus its built-in job and streaming tools."""

    def __init__(self) -> None:
        super().__init__(_list_endpoints(), DEFAULT_TOOLS, PROFILES)
