"""Every command, in the order of `boresight --help`. Options come from the tools' schemas."""

from collections.abc import Collection
from typing import Any

from boresight.app.cli.builder import CommandSpec, GroupSpec, OptionSpec

_CODEBOOK = ("beams", "first_beam")
_NETWORK = ("layers", "heads", "width", "trained_layers", "preset")
_SOURCE = {"source": OptionSpec("A PDF, Markdown or text file, a folder, or a URL.")}
_TARGET = {"accuracy": OptionSpec("The target, 0 to 1; default: 0.9.")}
_FAULTS = OptionSpec(
    "From step FROM up to TO. Drone: camera:blur, camera:erased, camera:missing, gps:offset, "
    "gps:frozen, gps:missing, array:turned. The other worlds: SENSOR:frozen and SENSOR:missing; "
    "and, with a severity from 0.01 to 1, camera:fog, camera:glare, camera:night, camera:blur, "
    "lidar:sparse, radar:noise, gps:jamming.",
    metavar="SENSOR:KIND:FROM:TO[:SEVERITY]",
)


def _declare_sites_command(help: str, tool_name: str, omitted: Collection[str] = ()) -> CommandSpec:
    tool = f"tools.cluster.tools:{tool_name}"
    return CommandSpec(help, tool, omitted, handler="handlers:rank_sites")


def _declare_analysis(help: str, tool: str, **options: Any) -> CommandSpec:
    return CommandSpec(help, f"tools.analysis.{tool}", _CODEBOOK, **options)


_SITE_COMMANDS = {
    "status": CommandSpec(
        "The latest step, ignored sensors, incidents and handovers.",
        "tools.site.log:get_site_status",
    ),
    "explain": CommandSpec(
        "Explain the last logged step that matches.", "tools.site.log:explain_step"
    ),
    "ignore": CommandSpec(
        "Keep running and future loops off a sensor for a while.", "tools.site.log:ignore_sensor"
    ),
    "restore": CommandSpec("Undo `site ignore`.", "tools.site.log:restore_sensor"),
    "report": CommandSpec(
        "The eight-section report on a step, by default the latest.",
        "agents.operator.tools:build_site_report",
    ),
    "summary": CommandSpec(
        "Handovers, blockages and incidents of a period, by default the last 8 hours.",
        "tools.site.overview:summarize_shift",
    ),
    "look": CommandSpec(
        "What the sensors showed at a step. The radar's spans are kept for the site.",
        "tools.site.perception:run_perception_agent",
        omitted=["run", "step", "look"],
        specs={
            "radar_range_m": OptionSpec("What its range bins span."),
            "radar_speed_m_per_s": OptionSpec("Its greatest speed, in m/s.", ("--radar-speed",)),
        },
    ),
    "recall": CommandSpec(
        "Search the site's memory by meaning and time.",
        "agents.memory.tool:search_memory",
        omitted=["at", "run", "step"],
    ),
    "prime": CommandSpec(
        "Improve the orchestrator's prompt on the site's own steps.",
        "agents.operator.tools:prime_site",
        specs={"threshold": OptionSpec("The reward, of 10, that a report must pass.")},
        handler="handlers:optimize_prompt",
    ),
}

_SITES_COMMANDS = {
    "train": _declare_sites_command(
        "Train a model for each site, stored under its name, and rank those under target.",
        "train_sites",
        (*_NETWORK, "validation_share"),
    ),
    "evaluate": _declare_sites_command(
        "Score each site's model on its data, and rank the sites under target.",
        "evaluate_sites",
        _CODEBOOK,
    ),
    "drift": _declare_sites_command(
        "Find the sites whose new sweeps no longer fit their model.", "detect_site_drift"
    ),
    "control": _declare_sites_command(
        "Run one control loop for each site, and rank those that miss deadlines.",
        "control_sites",
        (*_CODEBOOK, "probing", "rule", "flagged_limit", "neighbours", "carrier_ghz", "resume"),
    ),
}

_EVAL_COMMANDS = {
    "hybrid": CommandSpec(
        "Layers, heads and modes; accuracy by training share; confusion by history.",
        "eval.hybrid.tool:eval_hybrid",
        omitted=_CODEBOOK,
    ),
    "agents": CommandSpec(
        "Score each agent, beside a fixed rule and a stock ReAct agent.",
        "eval.agents.tool:eval_agents",
        specs={
            "task_set": OptionSpec("Your own requests, as JSON lines."),
            "plan_set": OptionSpec("Your own planning cases."),
            "assess_set": OptionSpec("Your own plans to assess."),
        },
    ),
    "nf-track": CommandSpec(
        "Backbones, sensors and history lengths: position error, and top-1 and top-5 by axis.",
        "eval.near_field.tool:eval_near_field",
        omitted=_CODEBOOK,
    ),
    "enwar": CommandSpec(
        "Both agents by sensors, routing, handover, sensor health, and the LLM's reasoning.",
        "eval.enwar.tool:eval_enwar",
        omitted=_CODEBOOK,
    ),
}

_DOCS_COMMANDS = {
    "add": CommandSpec(
        "Add a document, or replace it if it is there.",
        "tools.retrieval.tools:docs_add",
        specs=_SOURCE,
    ),
    "list": CommandSpec("List the added documents.", "tools.retrieval.tools:docs_list"),
    "remove": CommandSpec(
        "Remove a document from the index. Its file stays.",
        "tools.retrieval.tools:docs_remove",
        specs=_SOURCE,
    ),
    "search": CommandSpec(
        "Search the knowledge base, model cards, past runs and added documents.",
        "tools.retrieval.tools:search_documents",
        omitted=["kinds"],
    ),
}

_SERVE_LLM = CommandSpec(
    "Start vLLM with the flags that the agents need, installing it first if it is missing.",
    handler="server:serve_llm",
    context_settings={"ignore_unknown_options": True},
)
_IMPORT_DATABASE = CommandSpec(
    "Copy the workspace's conversations, jobs and site logs into it.",
    handler="handlers:import_database",
)

COMMANDS: dict[str, CommandSpec | GroupSpec] = {
    "ask": CommandSpec(
        "Ask in plain words for beams, trajectories, blockages or handovers, or about a site.",
        "agents.tool:ask_agents",
        specs={
            "text": OptionSpec(is_positional=True),
            "approve": OptionSpec(flags=("--yes", "-y")),
        },
        handler="conversation:run_ask",
    ),
    "demo": CommandSpec(
        "Simulate drone flights, and show a whole conversation about them.",
        handler="conversation:run_demo",
    ),
    "inspect": CommandSpec(
        "Show what the data holds and what is wrong with it.", "tools.data:inspect_data"
    ),
    "simulate": CommandSpec(
        "Write simulated beam powers and sensor readings.",
        "tools.simulation:simulate_data",
        specs={"faults": _FAULTS},
        handler="handlers:run_simulation",
    ),
    "train": CommandSpec(
        "Train a model, validate it on held-out flights, and store it.",
        "tools.models:train_model",
        omitted=["validation_share"],
    ),
    "predict": CommandSpec(
        "Write the likeliest beams, or the chance of a blockage, for each window and step ahead.",
        "tools.models:write_predictions",
        omitted=_CODEBOOK,
    ),
    "evaluate": CommandSpec(
        "Score a model beside the baselines, on flights that it never saw.",
        "tools.models:evaluate_model",
        omitted=_CODEBOOK,
    ),
    "breakdown": _declare_analysis(
        "A model's results by flight, day, place, height or beam; or the data's statistics.",
        "breakdown:build_breakdown",
    ),
    "beams-needed": _declare_analysis(
        "How many beams to probe to find the best one in a share of the steps.",
        "coverage:count_beams_needed",
    ),
    "compare": _declare_analysis(
        "Compare models, paired on the same flights.", "comparison:compare_models"
    ),
    "plot": _declare_analysis(
        "Write a chart of a model's results, or of data.", "plots:write_plot"
    ),
    "readiness": _declare_analysis(
        "Decide whether a model is ready for service, with reasons.",
        "readiness:check_readiness",
        specs=_TARGET,
        handler="handlers:run_readiness",
    ),
    "improvements": _declare_analysis(
        "Rank what would improve a model.", "improvements:list_improvements"
    ),
    "summary": _declare_analysis(
        "Write one page about a model.", "summary:write_summary", specs=_TARGET
    ),
    "track": CommandSpec(
        "Replay flights through the closed loop, which sees only the beams that it probes.",
        "tools.tracking:replay_tracking",
        omitted=_CODEBOOK,
    ),
    "adapt": CommandSpec(
        "Adapt a model to a few new sweeps, and replace it only if that is clearly better.",
        "tools.models:adapt_stored_model",
    ),
    "retrain": _declare_analysis(
        "Train on a model's earlier flights and new ones, and replace it only if that is better.",
        "retraining:retrain_model",
    ),
    "rollback": CommandSpec(
        "Return a model to the version that training or adapting replaced.",
        "tools.models:rollback_model",
        omitted=["from_version"],
    ),
    "delete": CommandSpec("Delete a model with all its versions.", "tools.models:delete_model"),
    "models": CommandSpec("List the stored models.", "tools.models:list_stored_models"),
    "control": CommandSpec(
        "Run sensor health, routing, beams, blockage and handover over a recording.",
        "tools.control:replay_control",
        omitted=_CODEBOOK,
    ),
    "site": GroupSpec("Read a control loop's log, or take a sensor out of use.", _SITE_COMMANDS),
    "watch": CommandSpec(
        "Follow a control loop from another process: one alarm an incident, and its report.",
        handler="handlers:watch_site",
    ),
    "sites": GroupSpec("Train, score, check or control many sites, on Ray.", _SITES_COMMANDS),
    "bench": CommandSpec(
        "Time each path beside its baseline, with the outputs checked equal.",
        "eval.benchmarks.tool:run_benchmarks",
        handler="handlers:run_bench",
    ),
    "eval": GroupSpec("Repeat a paper's experiments.", _EVAL_COMMANDS),
    "docs": GroupSpec("The documents that the planner reads and cites.", _DOCS_COMMANDS),
    "serve": CommandSpec("Serve the web page, the REST API and MCP.", handler="server:serve_http"),
    "mcp": CommandSpec(
        "Serve the tools to an MCP client over stdin and stdout.", handler="server:serve_mcp"
    ),
    "doctor": CommandSpec(
        "Try each agent's LLM and the workspace, and say what is wrong and how to fix it.",
        "agents.diagnostics:run_diagnostics",
        specs={"timeout_s": OptionSpec("Seconds to wait for a server's reply.", ("--timeout",))},
        handler="handlers:run_doctor",
    ),
    "llm": GroupSpec("The language model's server.", {"serve": _SERVE_LLM}),
    "database": GroupSpec(
        "The PostgreSQL database in BORESIGHT_DATABASE_URL.", {"import": _IMPORT_DATABASE}
    ),
}
