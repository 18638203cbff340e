"""The tools that the judge and the stock agent call, with the arguments that a user states."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from boresight.tools.analysis.breakdown import build_breakdown
from boresight.tools.analysis.comparison import compare_models
from boresight.tools.analysis.coverage import count_beams_needed
from boresight.tools.analysis.improvements import list_improvements
from boresight.tools.analysis.plots import write_plot
from boresight.tools.analysis.readiness import check_readiness
from boresight.tools.analysis.retraining import retrain_model
from boresight.tools.analysis.summary import write_summary
from boresight.tools.base import Tool
from boresight.tools.data import inspect_data
from boresight.tools.hardware import get_hardware
from boresight.tools.models import (
    adapt_stored_model,
    delete_model,
    evaluate_model,
    list_stored_models,
    rollback_model,
    write_predictions,
)
from boresight.tools.retrieval.tools import search_documents
from boresight.tools.simulation import simulate_data
from boresight.tools.site.agents import run_beam_agent, run_handover_agent, run_health_agent
from boresight.tools.site.log import get_site_status, ignore_sensor, restore_sensor
from boresight.tools.site.overview import summarize_shift
from boresight.tools.tracking import replay_tracking
from boresight.tools.uploads import list_datasets
from boresight.tools.workflows.beams import predict_beams


class CatalogEntry(NamedTuple):
    tool: Tool[Any, Any]
    argument_names: tuple[str, ...] = ()
    needs_approval: bool = False


CATALOG: Mapping[str, CatalogEntry] = {
    entry.tool.name: entry
    for entry in (
        CatalogEntry(list_stored_models),
        CatalogEntry(list_datasets),
        CatalogEntry(get_hardware),
        CatalogEntry(inspect_data, ("data",)),
        CatalogEntry(evaluate_model, ("model", "data")),
        CatalogEntry(build_breakdown, ("by", "model", "data")),
        CatalogEntry(count_beams_needed, ("model", "coverage", "data")),
        CatalogEntry(compare_models, ("models", "data")),
        CatalogEntry(write_plot, ("kind", "model", "data")),
        CatalogEntry(write_summary, ("model",)),
        CatalogEntry(check_readiness, ("model",)),
        CatalogEntry(list_improvements, ("model",)),
        CatalogEntry(write_predictions, ("model", "data", "out")),
        CatalogEntry(replay_tracking, ("model", "data", "budget")),
        CatalogEntry(search_documents, ("query",)),
        CatalogEntry(get_site_status, ("model",)),
        CatalogEntry(run_health_agent),
        CatalogEntry(run_handover_agent),
        CatalogEntry(run_beam_agent),
        CatalogEntry(summarize_shift),
        CatalogEntry(adapt_stored_model, ("model", "data"), True),
        CatalogEntry(retrain_model, ("model", "data"), True),
        CatalogEntry(delete_model, ("model",), True),
        CatalogEntry(rollback_model, ("model",), True),
        CatalogEntry(simulate_data, ("world", "folder", "steps"), True),
        CatalogEntry(ignore_sensor, ("model", "sensor", "minutes"), True),
        CatalogEntry(restore_sensor, ("model", "sensor"), True),
        CatalogEntry(predict_beams, ("data", "label", "inputs", "accuracy", "top_k"), True),
    )
}
