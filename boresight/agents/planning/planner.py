"""The planning agent: a ReAct loop that searches the documents, reads them and submits a plan.

The LLM chooses among the feasible models; code estimates the plan's costs on this machine.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import dropwhile
from operator import or_
from typing import Annotated, Any, get_args

from pydantic import Field, create_model

from boresight.agents.chat.grounding import find_unsupported_numbers
from boresight.agents.chat.translation import ENGLISH
from boresight.agents.planning.observations import InputSelection, Observations
from boresight.agents.planning.plan import Method, Plan
from boresight.agents.structured_output import (
    AgentStep,
    Thought,
    load_examples,
    quote_text,
    to_literal,
)
from boresight.agents.text import contains_phrase
from boresight.errors import BoresightError
from boresight.llm import Llm, Message
from boresight.models.config import MAX_LAYERS, HeadCount, Mode, TrainingConfig
from boresight.models.registry import find_family, has_size_options
from boresight.models.training.splits import TEST_SHARE
from boresight.tools.hardware import estimate_cost
from boresight.tools.retrieval.documents import Passage, truncate_text
from boresight.tools.retrieval.tools import is_web_search_enabled, search_documents, web_search

MAX_SEARCHES = 3
_STOP, _REUSE = "stop", "reuse "
_MAX_PASSAGE_CHARS = 360
_MAX_REQUEST_CHARS = 600
_MAX_TOKENS = 256
_DEFAULT_SIZE = {name: Plan.model_fields[name].default for name in ("layers", "heads")}
_Query = Annotated[str, Field(min_length=1, max_length=80)]


class Planner:
    def __init__(self, llm: Llm, observed: Observations) -> None:
        self.llm, self.observed, self.context = llm, observed, observed.context
        self.plan: Plan | None = None  # None after the loop if the LLM chose to stop
        self._candidates = self._list_candidates()

    def run_loop(self, search_count: int | None = None) -> Iterator[AgentStep]:
        """Yield each step, and set `plan` at the last. The first plan needs at least one search.

        search_count: forces this total number of searches.
        """
        while True:
            done_count = len(self.observed.searches)
            may_search = done_count < (MAX_SEARCHES if search_count is None else search_count)
            may_submit = done_count >= (1 if search_count is None else search_count)
            call = self._generate_call(may_search, may_submit)
            if call["tool"] == "submit":
                yield self._submit_plan(call)
                return
            yield self._run_search(call["tool"], call["query"])

    def _list_candidates(self) -> dict[str, Method]:
        """Return the method of each model that the LLM may name, the usual choice first."""
        observed = self.observed
        stored: dict[str, Method] = {}
        families: dict[str, Method] = {}
        usual, *others = observed.selector.list_methods()
        # Measured on data that the usual method serves, these are slower or less accurate.
        is_named = partial(contains_phrase, self.context.words.replace("LLM", ""))
        for method in (usual, *filter(is_named, others)):
            inputs = observed.get_selection(method).inputs
            for model, _ in observed.list_reusable(method, inputs)[:2]:
                stored[_REUSE + model.name] = method
            if method == "hybrid" or not observed.data_attempts:  # others have one design
                families |= dict.fromkeys(observed.list_families(method, inputs), method)
        return stored | {n: m for n, m in families.items() if n != "nearest" or is_named(n)}

    def _generate_call(self, may_search: bool, may_submit: bool) -> dict[str, Any]:
        calls = []
        if may_submit:
            options = {name: to_literal(values) for name, values in self._list_options().items()}
            calls.append(
                create_model("submit", tool=to_literal(["submit"]), thought=Thought, **options)
            )
        if may_search:
            tools = ["search_documents", *["web_search"] * is_web_search_enabled()]
            calls.append(create_model("search", tool=to_literal(tools), query=_Query))
        schema = create_model("planning", call=reduce(or_, calls))
        reply = self.llm.generate(self._build_chat(), schema, _MAX_TOKENS)
        return dict(reply.model_dump()["call"])

    def _list_options(self) -> dict[str, Sequence[str | int]]:
        """Return the values of each choice, without those that earlier violations rule out."""
        requested = self.context.requested_mode
        options: dict[str, Sequence[str | int]] = {
            "model": [*self._candidates, *[_STOP] * bool(self.context.attempts)],
            "mode": list(
                dict.fromkeys([requested, *get_args(Mode)] if requested == "multi" else [requested])
            ),
            "layers": list(dict.fromkeys([_DEFAULT_SIZE["layers"], *range(1, MAX_LAYERS + 1)])),
            "heads": list(dict.fromkeys([_DEFAULT_SIZE["heads"], *get_args(HeadCount)])),
        }
        for violation in self.context.faults:
            for name in violation.allowed.keys() & options.keys():
                remaining = [value for value in options[name] if value in violation.allowed[name]]
                options[name] = remaining or options[name]
        return options

    def _build_chat(self) -> list[Message]:
        chat = [*load_examples("planning/planner")]
        chat.append(Message("user", self._describe_situation(), is_transient=True))
        for call, result in self.observed.searches:
            chat += [Message("assistant", call), Message("user", result)]
        last = chat.pop()
        # A small LLM follows what it read last, so the options come after the passages.
        options = f"\n{self._describe_options()}" * bool(self.observed.searches)
        return [*chat, Message(last.role, last.content + options, last.is_transient)]

    def _describe_situation(self) -> str:
        return "\n".join([self._describe_request(), *self.observed.findings.values()])

    def _describe_request(self) -> str:
        request = self.context.words[-_MAX_REQUEST_CHARS:] or self.context.summary
        return f"Request: {quote_text(request)}"

    def _describe_options(self) -> str:
        context, observed = self.context, self.observed
        target = f"{context.target:.0%}" if context.target else "none"
        limit = f" Limit: {limit_ms:g} ms." if (limit_ms := context.task.latency_ms) else ""
        scores = {
            _REUSE + model.name: f" ({model.family}, {score:.0%})"
            for method in set(self._candidates.values())
            for model, score in observed.list_reusable(
                method, observed.get_selection(method).inputs
            )
        }
        lines = [
            f"Goal: {context.goal}. Target: {target}.{limit}",
            *(f"Tried: {a.plan.size}: {a.validation_score:.0%}." for a in context.attempts),
            f"Models: {', '.join(name + scores.get(name, '') for name in self._candidates)}.",
            self._describe_request(),
            *(f"Returned: {fault.reason}" for fault in context.faults),
        ]
        return "\n".join(lines)

    def _run_search(self, tool: str, query: str) -> AgentStep:
        try:
            passages = _search_web(query) if tool == "web_search" else _search_documents(query)
            new = [passage for passage in passages if passage not in self.observed.passages]
            self.observed.passages += new
            texts = [quote_text(truncate_text(p.text, _MAX_PASSAGE_CHARS)) for p in new]
            kinds = ["Site document" if p.kind == "document" else "Passage" for p in new]
            result = "\n".join(map("{}: {}".format, kinds, texts, strict=True)) or "Nothing new."
        except BoresightError as error:
            if tool != "web_search":  # which is optional
                raise
            result = error.message
        call = f'{{"call": {{"tool": "{tool}", "query": {quote_text(query)}}}}}'
        self.observed.searches.append((call, result))
        return AgentStep(
            agent="planning", thought="", action=f"{tool}({query!r})", observation=result
        )

    def _submit_plan(self, call: dict[str, Any]) -> AgentStep:
        name, observed = call["model"], self.observed
        read = [m.content for m in dropwhile(lambda m: not m.is_transient, self._build_chat())]
        if find_unsupported_numbers(
            call["thought"], [*read, f"{call['layers']} {call['heads']}"], ENGLISH
        ):
            call["thought"] = ""
        if name != _STOP:
            method = self._candidates[name]
            selection = observed.get_selection(method)
            if method == "hybrid" and not name.startswith(_REUSE):
                selection = InputSelection(call["mode"], self.context.get_inputs(call["mode"]))
            self.plan = Plan(
                **self.context.read_options,
                **self.context.objectives,
                **self._get_design(name, call),
                method=method,
                mode=selection.mode,
                inputs=selection.inputs,
                why=call["thought"],
                citations=list(dict.fromkeys(passage.source for passage in observed.passages)),
            )
        observation = f"Plan: {self.plan}." if self.plan else "No further attempt."
        return AgentStep(
            agent="planning",
            thought=call["thought"],
            action=f"submit({name})",
            observation=observation,
        )

    def _get_design(self, name: str, call: dict[str, Any]) -> dict[str, Any]:
        if not name.startswith(_REUSE):
            size = {key: call[key] for key in _DEFAULT_SIZE if has_size_options(name)}
            return {"family": name, **size}
        model = next(m for m in self.observed.models if _REUSE + m.name == name)
        costs = {"latency_ms": model.latency.p50_ms, "training_s": model.final_training_s}
        return model.model_dump(include={"family", *_DEFAULT_SIZE}) | costs | {"reuse": model.name}


def _search_documents(query: str) -> list[Passage]:
    """Search the site's documents separately, so that general advice cannot outrank them."""
    return [
        passage
        for kind in ("knowledge", "document")
        for passage in search_documents(query=query, top_k=1, kinds=[kind]).passages
    ]


def _search_web(query: str) -> list[Passage]:
    return web_search(query=query, top_k=1).passages


def add_costs(plan: Plan, observed: Observations) -> Plan:
    """Return `plan` with estimated costs. An untrainable plan is left for the assessor."""
    can_train = (
        plan.inputs == observed.get_selection(plan.method).inputs
        and set(plan.inputs) <= find_family(plan.family).accepts
    )
    costs = {}
    # Only beam networks have a cost estimate; a blockage model's latency is checked after its run.
    if can_train and not plan.reuse and plan.goal != "blockage":
        has_limit = bool(observed.context.task.latency_ms)
        costs = dict(
            estimate_cost(**observed.context.read_options, **plan.design, latency=has_limit)
        )
        costs["training_s"] = round(costs["training_s"] * _get_training_factor(plan))
    if plan.method == "tracker":
        costs["latency_ms"] = None  # the loop never runs the model's network
    return plan.model_copy(update=costs)


def _get_training_factor(plan: Plan) -> float:
    """Return the job's training time as a multiple of `train`'s: 2 with a provisional model."""
    if plan.goal == "control":  # the provisional model omits the test passes
        return 2 - TEST_SHARE
    member_count = find_family(plan.family).count_members(TrainingConfig(**plan.design))
    return 2 if member_count == 1 else 1
