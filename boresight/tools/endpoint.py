"""`ToolEndpoint`: a tool as exposed to external callers, with its permitted arguments.

Its JSON schema suits any LLM client: it has no references and describes every argument.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, get_type_hints

from pydantic import BaseModel, Field, TypeAdapter

from boresight.errors import BoresightError, find_closest
from boresight.tools.base import DEFAULT_DESCRIPTIONS, Tool
from boresight.tools.jobs.records import Job, Json, QueueName

_MIN_HIDDEN_LIMIT = 500


def build_flat_schema(arguments: type[BaseModel]) -> dict[str, Any]:
    schema = arguments.model_json_schema()
    flat: dict[str, Any] = _inline_references(schema, schema.get("$defs", {}))
    flat.pop("description", None)  # a class's docstring is for programmers
    for name, field in flat["properties"].items():
        if name in DEFAULT_DESCRIPTIONS:
            field.setdefault("description", DEFAULT_DESCRIPTIONS[name])
    return flat


def build_result_properties(result_type: Any) -> Json:
    """Return the JSON type and description of each top-level field of a model or union of models.

    A number may be null, as JSON has no NaN. OpenAPI has the nested fields.
    """
    schema = TypeAdapter(result_type).json_schema(mode="serialization")
    definitions = schema.get("$defs", {})

    def list_variants(node: Json) -> list[Json]:
        if "$ref" in node:
            return list_variants(definitions[node["$ref"].rpartition("/")[2]])
        if alternatives := node.get("anyOf", node.get("oneOf")):
            return [variant for item in alternatives for variant in list_variants(item)]
        return [node]

    fields: dict[str, list[Json]] = {}
    for variant in list_variants(schema):
        for name, field in variant.get("properties", {}).items():
            fields.setdefault(name, []).append(field)
    properties: Json = {}
    for name, variants in fields.items():
        types = {item.get("type") for field in variants for item in list_variants(field)}
        types |= {"null"} if "number" in types else set()
        properties[name] = {}
        if None not in types:
            names = sorted(types, key=lambda kind: (kind == "null", kind))
            properties[name]["type"] = names if names[1:] else names[0]
        if description := variants[0].get("description"):
            properties[name]["description"] = description
    return properties


def _inline_references(node: Any, definitions: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_inline_references(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]] | node
    flat = {}
    for key, value in node.items():
        if key == "properties":
            flat[key] = {
                name: _inline_references(field, definitions) for name, field in value.items()
            }
        elif key == "prefixItems":  # OpenAI refuses an array without "items"
            flat["items"] = _inline_references({"anyOf": value}, definitions)
        elif key not in ("$ref", "$defs", "title") and (key, value) != ("format", "path"):
            flat[key] = _inline_references(value, definitions)
    return _compact_schema(flat)


def _compact_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a shorter, equivalent `schema`, since a calling LLM reads it on every turn."""
    variants = schema.get("anyOf", [])
    if variants and all(variant.keys() == {"type"} for variant in variants):
        names = list(dict.fromkeys(variant["type"] for variant in schema.pop("anyOf")))
        schema["type"] = names if names[1:] else names[0]
    match schema.get("anyOf"):
        case [{"type": str(kind)} as typed, {"type": "null"}] if not {"enum", "const"} & {*typed}:
            schema = typed | schema | {"type": [kind, "null"]}
            del schema["anyOf"]
    return {key: value for key, value in schema.items() if _is_informative(key, value)}


def _is_informative(key: str, value: Any) -> bool:
    """Return False for empty defaults and size limits, which the tool still enforces."""
    if key in ("maximum", "exclusiveMaximum", "maxItems"):
        return bool(value < _MIN_HIDDEN_LIMIT)
    if key == "default":
        return value is not False and value not in (None, "", [], {})
    return key not in ("minLength", "maxLength", "maxProperties", "pattern")


MAX_WAIT_S = 3600
_CONVENTIONS = "Beams are numbered as in the data; shares are 0-1; names end in units."
_JOB_HINT = "If queued or running, call job_status."
# Shorter than the schema of JobOptions, since half the tools repeat it.
_JOB_OPTIONS = {
    "wait_s": {"type": "number", "description": "Longest wait."},
    "idempotency_key": {"type": "string", "description": "Same key, same job."},
}
_JOB_RESULTS = {
    "job": {"type": "string", "description": "The job's id."},
    "state": {"description": "queued or running, if the result is not ready yet."},
}


class JobOptions(BaseModel):
    wait_s: float | None = Field(None, ge=0, le=MAX_WAIT_S)
    idempotency_key: str | None = Field(None, min_length=1, max_length=200)


class MainFields(NamedTuple):
    """The space-separated fields that a short listing shows. The others remain valid."""

    arguments: str
    results: str


@dataclass(frozen=True)
class ToolEndpoint:
    tool: Tool[Any, Any]
    queue_name: QueueName | None = None  # None: it runs in the caller's thread
    allowed_arguments: Collection[str] | None = None  # None: callers may pass any argument
    main_fields: MainFields | None = None  # None: its schemas list every field

    @property
    def description(self) -> str:
        effect = "It changes state." if self.tool.changes_state else "It changes no state."
        parts = [self.tool.description, effect, _JOB_HINT if self.queue_name else "", _CONVENTIONS]
        return " ".join(" ".join(parts).split())

    @property
    def result_type(self) -> Any:
        return get_type_hints(self.tool.run)["return"]

    @cached_property
    def parameters(self) -> Json:
        schema = build_flat_schema(self.tool.arguments)
        allowed = {
            name: field for name, field in schema["properties"].items() if self._is_allowed(name)
        }
        properties = allowed | (_JOB_OPTIONS if self.queue_name else {})
        if self.main_fields:
            names = [*self.main_fields.arguments.split(), *["wait_s"] * bool(self.queue_name)]
            properties = {name: properties[name] for name in names}
            schema.pop("additionalProperties", None)
        return schema | {"properties": properties}

    @cached_property
    def output_schema(self) -> Json:
        """The schema of a response: the result or, with `state`, the job that is still pending."""
        result_type = self.result_type | Job if self.queue_name else self.result_type
        properties = build_result_properties(result_type)
        if self.queue_name:
            names = list(build_result_properties(self.result_type))
            properties = {name: properties[name] for name in names} | _JOB_RESULTS
        if self.main_fields:
            names = [*self.main_fields.results.split(), *["job"] * bool(self.queue_name)]
            properties = {
                name: {key: value for key, value in properties[name].items() if key == "type"}
                for name in names
            }
        return {"type": "object", "properties": properties}

    @property
    def openai_schema(self) -> Json:
        function = {"name": self.tool.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}

    def parse_arguments(self, values: Mapping[str, Any]) -> BaseModel:
        allowed = [name for name in self.tool.arguments.model_fields if self._is_allowed(name)]
        for name in values.keys() - allowed:
            match = find_closest(name, allowed)
            fix = (
                f'Did you mean "{match}"?'
                if match
                else f"It takes: {', '.join(allowed) or 'none'}."
            )
            message = f"{self.tool.name} takes no argument {name[:60]!r} from a caller."
            raise BoresightError("bad_argument", message, fix, name[:60])
        arguments: BaseModel = self.tool.parse_arguments(values)
        return arguments

    def _is_allowed(self, name: str) -> bool:
        return self.allowed_arguments is None or name in self.allowed_arguments
