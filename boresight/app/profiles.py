"""Which tools a listing shows. Every tool is callable, whether it is listed or not.

No profile holds two tools with confusable names, such as `track` and `track_beams`.
"""

from collections.abc import Mapping

from boresight.tools.endpoint import MainFields

# The default listing, which fits a small LLM's context: each tool's main arguments and results.
DEFAULT_TOOLS: Mapping[str, MainFields] = {
    "ask": MainFields(
        "text thread approve", "thread status answer question command result tool_calls artifacts"
    ),
    "datasets": MainFields("", "datasets"),
    "inspect": MainFields("data label columns", "rows sequences beams sensors problems"),
    "stored_models": MainFields("", "models"),
    "train": MainFields(
        "data name target family inputs horizon label columns", "model version family validation"
    ),
    "retrain": MainFields("model data", "version better replaced reason comparison"),
    "rollback": MainFields("model", "name version"),
    "predict": MainFields("model data out", "predictions rows warnings"),
    "evaluate": MainFields("model data", "scores baselines split warnings"),
    "track": MainFields(
        "model data budget error_db delay_steps sweep_period_steps",
        "recommendation beams_per_step loss_db within_1db outage throughput_mbps report",
    ),
    "breakdown": MainFields("by model data", "worst best causes total groups"),
    "compare": MainFields("models data", "verdict winner models baselines"),
    "readiness": MainFields("model data accuracy top_k", "ready verdict score checks"),
    "job_status": MainFields("job wait_s", "state progress result text error"),
    "job_cancel": MainFields("job", "state"),
}

PROFILES: Mapping[str, str] = {
    "data": "datasets inspect describe_columns list_columns image_blur breakdown plot simulate",
    "models": "stored_models train retrain adapt rollback delete predict evaluate track control "
    "estimate hardware",
    "analysis": "stored_models evaluate breakdown beams_needed compare plot readiness improvements "
    "summary",
    "workflows": "fitting_models predict_beams predict_trajectory predict_blockages track_beams "
    "control_link",
    "live": "forecast_step forecast_end track_propose track_observe track_end fleet_propose "
    "fleet_observe fleet_end control_step control_observe control_end",
    "site": "site_runs site_status site_view site_report explain_step shift_summary ignore_sensor "
    "restore_sensor prime_site restore_prompt",
    "operator": "beam_agent blockage_agent handover_agent health_agent perception_agent "
    "memory_agent",
    "documents": "search_documents docs_add docs_list docs_remove web_search",
    "cluster": "sites_train sites_evaluate sites_drift sites_control",
    "experiments": "eval_agents eval_hybrid eval_near_field eval_enwar eval_reasoning",
    "admin": "doctor hardware job_list job_status job_cancel",
}
