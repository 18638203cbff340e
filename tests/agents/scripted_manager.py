"""A conversation client with a stub LLM. The tools and the checkpoints are real."""

import json

from boresight.agents.conversation import create_thread_id, run_turn
from boresight.agents.state import AgentModels, Turn
from boresight.eval.agents.baselines import FirstOptionLlm, build_first_instance
from boresight.llm.base import build_strict_schema


def select_default_model(options):
    """Return a stored model if the planner may reuse one, else the quickest family."""
    return next((name for name in options if str(name).startswith("reuse ")), "geometric")


def build_reply(schema, preferred, definitions=None):
    """Return an instance of the JSON `schema` with the `preferred` values that it allows.

    A preferred value may be a function of the options. Of several tools, the preferred one is
    called unless an answer is possible. Any other field gets its first option.
    """
    definitions = definitions or schema.get("$defs", {})
    defaults = {"model": select_default_model, "language": "English", "tool": "new_job"}
    preferred = defaults | preferred

    def list_variants(node):
        nodes = node.get("anyOf", [node])
        return [definitions[n["$ref"].split("/")[-1]] if "$ref" in n else n for n in nodes]

    def list_options(node):
        return [
            option
            for variant in list_variants(node)
            for option in variant.get("enum", [variant["const"]] if "const" in variant else [])
        ]

    reply = {}
    for name, field in schema["properties"].items():
        variants, options = list_variants(field), list_options(field)
        value = preferred.get(name, ...)
        value = value(options) if callable(value) else value
        if "properties" in variants[0]:
            by_tool = {list_options(v["properties"]["tool"])[0]: v for v in variants}
            chosen = (
                by_tool.get("answer")
                or by_tool.get(preferred["tool"])
                or by_tool.get("other", variants[0])
            )
            reply[name] = build_reply(chosen, preferred, definitions)
        elif value is not ... and (value in options or not options):
            reply[name] = value if variants[0].get("type") != "null" else None
        elif any(variant.get("type") == "null" for variant in variants):
            reply[name] = None
        else:
            reply[name] = build_first_instance(variants[0])
    return reply


class PreferenceLlm(FirstOptionLlm):
    """Returns the `preferred` value wherever the schema allows it. `calls` holds each prompt."""

    def __init__(self, **preferred):
        self.preferred, self.calls = preferred, []

    def generate(self, messages, schema, max_tokens=0):
        self.calls.append((list(messages), schema))
        return schema.model_validate(build_reply(build_strict_schema(schema), self.preferred))


class Manager:
    def __init__(self, **preferred):
        self.thread, self.is_new = create_thread_id(), True
        self.llm = PreferenceLlm(**preferred)

    def send_message(self, message="", llm=None, **turn):
        text = json.dumps(message) if isinstance(message, dict) else message
        is_new, self.is_new = self.is_new, False
        llms = AgentModels(*[llm or self.llm] * 3)
        return run_turn(text, Turn(self.thread, llms, **turn), is_new)
