"""The registry's tools as the conversation agent sees them: a few arguments each, constrained to
what the workspace holds. prompts/conversation/agent.txt describes them to the LLM.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, get_origin

from pydantic import Field

from boresight.agents.chat.inventory import Inventory, find_similar_names
from boresight.agents.planning.plan import Command
from boresight.agents.structured_output import to_list_type, to_literal
from boresight.agents.text import to_absolute
from boresight.errors import BoresightError
from boresight.models.store import ModelStore
from boresight.settings import Settings
from boresight.tools.base import Tool

Arguments = dict[str, Any]
# "advance": approval may be given with the request. "shown": only after the command was shown.
Approval = Literal["none", "advance", "shown"]
MISSING_ARGUMENT = "missing_argument"
_MAX_LIST_LENGTH = 4


@dataclass(frozen=True)
class ChatTool:
    address: str  # MODULE:NAME under boresight.tools
    fields: tuple[str, ...] = ()  # the arguments that the LLM chooses
    approval: Approval = "none"
    get_default_arguments: Callable[[Arguments], Arguments] = lambda arguments: {}

    @cached_property
    def tool(self) -> Tool[Any, Any]:
        return resolve_name(f"boresight.tools.{self.address}")  # type: ignore[no-any-return]

    def is_available(self, inventory: Inventory) -> bool:
        """Return whether the workspace holds what the required arguments name."""
        counts = {"model": len(inventory.models), "models": len(inventory.models) - 1}
        return all(counts.get(name, 1) > 0 for name in self.fields if self._is_required(name))

    def build_field_types(self, inventory: Inventory, focus: Mapping[str, str]) -> dict[str, Any]:
        """Return each argument's type in the LLM's reply. Null means that the user gave none.

        A name must be in the message or in `focus`: a small LLM would otherwise add any.
        """
        models = [*inventory.mentioned_models, *filter(None, [focus.get("model")])]
        # Any word may be a model's name: otherwise an unknown name would become a known one.
        words = [] if inventory.mentioned_models else inventory.words
        files = [*inventory.mentioned_files]
        # Beside an existing file or a remembered one, a new path is where to write.
        outputs = inventory.new_files if "out" in self.fields else []
        if len(outputs) < len(files) or "data" in focus:
            files = [name for name in files if name not in outputs]
        if "data" in focus and not files:
            files.append(inventory.get_file_name(focus["data"]))
        types: dict[str, Any] = {
            "model": to_literal(dict.fromkeys([None, *models, *words])),
            "models": to_list_type(
                to_literal(dict.fromkeys(models or inventory.models or [""])), _MAX_LIST_LENGTH
            ),
            "data": to_list_type(to_literal(files), _MAX_LIST_LENGTH) if files else type(None),
            "out": to_literal([name for name in outputs if name not in files] or [None]),
            "folder": to_literal(dict.fromkeys([None, *inventory.new_files, *inventory.words])),
            "group": to_literal([None, *inventory.words]),
            "source": to_literal([None, *files]),
            "query": Annotated[str, Field(min_length=1, max_length=100)],
        }
        for name in self.fields:
            if name not in types:
                info = self.tool.arguments.model_fields[name]
                annotation = info.rebuild_annotation()
                types[name] = annotation if get_origin(annotation) is Literal else annotation | None
        return {name: types[name] for name in self.fields}

    def build_command(
        self, chosen: Arguments, inventory: Inventory, focus: Mapping[str, str]
    ) -> Command:
        """Return the validated command for the LLM's `chosen` arguments, or raise.

        A required name that is absent is the only possible one, or the one in `focus`.
        """
        arguments = {name: value for name, value in chosen.items() if value not in (None, [])}
        named = {
            "model": inventory.mentioned_models,
            "data": [f for f in inventory.typed_files if f != chosen.get("out")],
        }
        for name in (named.keys() & self.fields) - arguments.keys():  # the LLM overlooked it
            if len(named[name]) == 1:
                arguments[name] = named[name] if name == "data" else named[name][0]
        if (word := arguments.get("model")) and word not in inventory.models:
            similar = find_similar_names(word, inventory.models)
            arguments["model"] = similar[0] if len(similar) == 1 and word.isalpha() else word
        for name in arguments.keys() & {"source", "out", "folder"}:
            arguments[name] = inventory.files.get(arguments[name]) or to_absolute(arguments[name])
        if paths := [inventory.files[name] for name in dict.fromkeys(arguments.get("data", ()))]:
            arguments["data"] = paths if paths[1:] else paths[0]
        needs_subject = "model" in self.fields and not arguments.keys() & {"model", "data"}
        for name in self.fields:
            is_needed = (self._is_required(name) and name != "folder") or (
                name == "model" and needs_subject
            )
            if is_needed and (name not in arguments or name == "models"):
                arguments[name] = self._infer_argument(name, arguments, inventory, focus)
        for name in [*arguments.get("models", ()), *filter(None, [arguments.get("model")])]:
            ModelStore().get_current_version(name)  # raises for an unknown model
        arguments = self.get_default_arguments(arguments) | arguments
        self.tool.parse_arguments(arguments)
        return Command(tool=self.tool.name, arguments=arguments)

    def _is_required(self, name: str) -> bool:
        return bool(self.tool.arguments.model_fields[name].is_required())

    def _infer_argument(
        self, name: str, arguments: Arguments, inventory: Inventory, focus: Mapping[str, str]
    ) -> Any:
        if name == "models":
            named = list(dict.fromkeys(arguments.get(name, ())))
            with_focus = list(dict.fromkeys([*named, *filter(None, [focus.get("model")])]))
            return next(names for names in (named, with_focus, inventory.models) if names[1:])
        options = inventory.models if name == "model" else list(inventory.files.values())
        if self.tool.name == "rollback" and name not in focus:
            options = [n for n in options if len(ModelStore().list_versions(n)) > 1] or options
        if focus.get(name) in options:
            return focus[name]
        if len(options) == 1 and name != "source":
            return options[0]
        names = inventory.models if name == "model" else list(inventory.files)
        question = f"Which {'model' if name == 'model' else 'file'} do you mean?"
        fix = f"I know of {', '.join(names[:8])}." if names else "Give its path."
        raise BoresightError(MISSING_ARGUMENT, question, fix, name)


def _get_simulation_directory(arguments: Arguments) -> Arguments:
    base = Settings().home / "data" / f"simulated-{arguments['world']}"
    paths = chain([base], (base.with_name(f"{base.name}-{number}") for number in count(2)))
    return {"folder": str(next(path for path in paths if not path.exists()))}


def _get_current_version(arguments: Arguments) -> Arguments:
    """Pin the version, so that an approval does not cover a model that has changed since."""
    return {"from_version": ModelStore().get_current_version(arguments["model"])}


_SUBJECT = ("model", "data")
CHAT_TOOLS: Mapping[str, ChatTool] = {
    "stored_models": ChatTool("models:list_stored_models"),
    "datasets": ChatTool("uploads:list_datasets"),
    "hardware": ChatTool("hardware:get_hardware"),
    "inspect": ChatTool("data:inspect_data", ("data",)),
    "evaluate": ChatTool("models:evaluate_model", _SUBJECT),
    "breakdown": ChatTool("analysis.breakdown:build_breakdown", ("by", *_SUBJECT, "group")),
    "beams_needed": ChatTool(
        "analysis.coverage:count_beams_needed", ("coverage", "top_k", *_SUBJECT)
    ),
    "compare": ChatTool("analysis.comparison:compare_models", ("models", "data")),
    "readiness": ChatTool("analysis.readiness:check_readiness", (*_SUBJECT, "accuracy", "top_k")),
    "improvements": ChatTool("analysis.improvements:list_improvements", ("model",)),
    "summary": ChatTool("analysis.summary:write_summary", (*_SUBJECT, "out")),
    "plot": ChatTool("analysis.plots:write_plot", ("kind", *_SUBJECT)),
    "predict": ChatTool("models:write_predictions", (*_SUBJECT, "out")),
    "track": ChatTool("tracking:replay_tracking", (*_SUBJECT, "budget")),
    "search_documents": ChatTool(
        "retrieval.tools:search_documents", ("query",), "none", lambda arguments: {"top_k": 2}
    ),
    "docs_add": ChatTool("retrieval.tools:docs_add", ("source",), "advance"),
    "retrain": ChatTool("analysis.retraining:retrain_model", _SUBJECT, "advance"),
    "adapt": ChatTool("models:adapt_stored_model", _SUBJECT, "advance"),
    "rollback": ChatTool("models:rollback_model", ("model",), "advance", _get_current_version),
    "delete": ChatTool("models:delete_model", ("model",), "shown"),
    "simulate": ChatTool(
        "simulation:simulate_data",
        ("world", "steps", "folder"),
        "advance",
        _get_simulation_directory,
    ),
    # The orchestrator proposes these two.
    "ignore_sensor": ChatTool("site.log:ignore_sensor", approval="advance"),
    "restore_sensor": ChatTool("site.log:restore_sensor", approval="advance"),
}
