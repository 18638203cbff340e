"""LLM classification of an operator's message, and of a step's sensor and handover decisions.

A small model cannot compare numbers, so code compares each with its threshold and describes that.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from boresight.agents.memory.similarity import score_similarity
from boresight.agents.operator.orders import SENSOR_NAMES, may_be_order
from boresight.agents.operator.reasoner import FewShotExample, LlmChoice, Reasoner, ReasonerAblation
from boresight.agents.operator.reply import DISPATCH_TOPICS
from boresight.control.log.explanation import apply_handover_rule
from boresight.control.log.records import SensorStatus
from boresight.data.recording import Sensor
from boresight.data.sensors.transforms import DEGRADATIONS
from boresight.tools.site.step_context import StepContext

MAX_TOPIC_CHARS = 400  # the start of a message determines its topic
TOPICS = {
    "site status": "status",
    "full report": "report",
    "recap of shift": "summary",
    "beam direction": "beam",
    "accuracy drop": "accuracy",
    "line of sight blockage": "blockage",
    "handover between stations": "handover",
    "health of sensors": "sensors",
    "objects and user in view": "scene",
    "memories": "history",
    "ignore a sensor": "ignore",
    "undo, use again": "restore",
    "new task": "other",
    "change of task": "other",
    "training results": "other",
    "models and datasets": "other",
    "general knowledge": "other",
}
ORDER_TOPICS = ("ignore", "restore")
_HISTORY_TOPICS = ("sensors", "blockage", "handover")
_QUESTION_START = r"(?:is|are|was|were|do|does|did|should|will|can|what|which|why|how|where|when)\b"
_CONJUNCTION = r"(?:and also|and|also|plus),? "
_COMMAND = (
    r"(?:(?:tell|give|show) me|ignore|exclude"
    r"|(?:the |a )?(?:site |shift |full )?(?:status|summary|report))\b"
)
# "and how wide is it" continues the same question.
_NEXT_QUESTION = re.compile(
    rf"(?i)(?<=[?;])\s+(?:{_CONJUNCTION}|(?={_QUESTION_START}))"
    rf"|[,.]? {_CONJUNCTION}(?={_QUESTION_START} \w+ \w)(?![^?]*\bit\W*$)"
    rf"|[,.]? {_CONJUNCTION}(?:then )?(?={_COMMAND})"
)
# A small model finds history in most questions, so it is asked only where a word could mean it.
_HISTORY_CUE = re.compile(
    r"(?i)\b(before|ever|earlier|previous\w*|past|histor\w+|often|usually|times|so far|lately"
    r"|remember|recall|remind|\w*days?|weeks?|months?|when (did|was)|last(?! (hand|switch)))\b"
)
_INSTANT_CUE = re.compile(r"(?i)\bat \d|\b(why|now)\b")
_MAX_QUESTIONS = 3
_EXAMPLE_COUNT = 5
_MIN_OPTIONS = 2


def split_questions(text: str) -> list[str]:
    return _NEXT_QUESTION.split(text[:MAX_TOPIC_CHARS], _MAX_QUESTIONS - 1)


def classify_topics(reasoner: Reasoner, text: str) -> list[str]:
    """Return one topic for each question in `text`."""
    return [_classify_topic(reasoner, question) for question in split_questions(text)]


def group_sub_questions(text: str, topics: list[str]) -> list[tuple[str, list[str]]]:
    """Return (text, topics) pairs. Agent questions are merged, so that no agent is called twice."""
    if len(topics) == 1 or set(topics) <= set(DISPATCH_TOPICS):
        return [(text, topics)]
    grouped: dict[int, tuple[str, list[str]]] = {}
    agent_index = None
    for index, (words, topic) in enumerate(zip(split_questions(text), topics, strict=True)):
        if topic in DISPATCH_TOPICS and agent_index is not None:
            earlier, group = grouped[agent_index]
            grouped[agent_index] = (f"{earlier}, {words}", [*group, topic])
        else:  # a later order is skipped, since an earlier part may hold its condition
            grouped[index] = (words, ["other" if index and topic in ORDER_TOPICS else topic])
            agent_index = index if topic in DISPATCH_TOPICS else agent_index
    return list(grouped.values())


def _classify_topic(reasoner: Reasoner, question: str) -> str:
    """Return the topic of `question`. Topics are many, so only the nearest examples are shown."""
    excluded = [] if may_be_order(question) else [*ORDER_TOPICS]
    excluded += [] if reasoner.ablation.memory else ["history"]
    offered = [label for label, topic in TOPICS.items() if topic not in excluded]
    nearest = _rank_examples(question, reasoner.list_examples("topic"))
    if nearest := [item for item in nearest if item.reply["topic"] in offered]:
        labels = [item.reply["topic"] for item in nearest]
        count = max(len(set(labels[:_EXAMPLE_COUNT])), _MIN_OPTIONS)
        offered = list(dict.fromkeys(labels))[:count]
    examples = nearest[:_EXAMPLE_COUNT][::-1]
    choice = reasoner.choose_option(
        "topic", question, with_thought=False, subset=examples, topic=offered
    )
    topic = TOPICS[choice.chosen["topic"]]
    may_be_past = _HISTORY_CUE.search(question) and not _INSTANT_CUE.search(question)
    if topic in _HISTORY_TOPICS and may_be_past and reasoner.ablation.memory:
        tense = reasoner.choose_option(
            "tense", question, with_thought=False, about=["this moment", "history"]
        )
        return "history" if tense.chosen["about"] == "history" else topic
    return topic


def _rank_examples(question: str, examples: Sequence[FewShotExample]) -> list[FewShotExample]:
    """Return `examples`, most similar first. Sensor names are masked, since they would dominate."""
    texts = [question, *(example.message for example in examples)]
    query, *others = (SENSOR_NAMES.sub("sensor", text) for text in texts)
    return [examples[i] for i in (-score_similarity(query, others)).argsort(kind="stable")]


CAUSES = {
    "no better station": "No station is stronger.",
    "too early": "It is too early.",
    "hold-down": "Hold-down is on.",
    "lasting blockage": "The blockage has lasted.",
    "lasting lead": "The lead has lasted.",
    "forecast gain": "A gain is forecast.",
}
_TRIGGER_CAUSES = {
    "blockage": "lasting blockage",
    "power": "lasting lead",
    "ahead": "forecast gain",
}
_FRAME_TEXTS = {
    "missing": "No frames arrive.",
    "stale": "Its frames are stale.",
    "frozen": "Its frames are frozen.",
    "failing": "Its frames cannot be encoded.",
}
_HISTORY_TEXTS = {
    "persistent": "It keeps failing lately.",
    "excluded": "The operator ordered it off.",
}


def classify_sensor(reasoner: Reasoner, context: StepContext, sensor: Sensor) -> LlmChoice:
    step, status = context.step, context.step.sensors[sensor]
    frames = _describe_frames(sensor, status, context.run.flagged_limit)
    history = _HISTORY_TEXTS.get(status.state)
    lines = [f"{sensor}: {frames}", history if reasoner.ablation.memory else None]
    if reasoner.ablation.routing:
        is_picked = sensor in step.beam_sensors + step.blockage_sensors
        lines.append("The router picked it." if is_picked else "The router picked others.")
    choice = reasoner.choose_option(
        "sensor", " ".join(filter(None, lines)), verdict=["keep", "exclude"]
    )
    choice.subject = sensor
    choice.logged = {
        "thought": history or frames,
        "verdict": "keep" if status.usable else "exclude",
    }
    return choice


def _describe_frames(sensor: Sensor, status: SensorStatus, limit: float) -> str:
    if status.state in _FRAME_TEXTS:
        return _FRAME_TEXTS[status.state]
    if status.state == "degraded" or status.flagged_share > limit:
        kind = re.search("|".join(DEGRADATIONS.get(sensor, ["fault"])), status.reason)
        return f"Too many frames are flagged{f' for {kind[0]}' if kind else ''}."
    return "A few frames are flagged, within the limit." if status.flagged_share else "It is clean."


def classify_handover(reasoner: Reasoner, context: StepContext) -> LlmChoice:
    step, decision = context.step, context.step.decision
    cause = "no better station"
    if decision and decision.trigger and decision.hand_over:
        cause = _TRIGGER_CAUSES[decision.trigger]
    elif decision and (decision.trigger or decision.lead_db > 0):
        cause = "hold-down" if step.rule_state.held_steps else "too early"
    message = _describe_links(context, reasoner.ablation)
    choice = reasoner.choose_option("handover", message, cause=CAUSES, action=["stay", "hand over"])
    action = "hand over" if step.handover else "stay"
    choice.logged = {"thought": CAUSES[cause], "cause": cause, "action": action}
    return choice


def _describe_links(context: StepContext, ablation: ReasonerAblation) -> str:
    step, rule = context.step, context.run.rule
    lines = ["The link is blocked." if context.is_blockage_likely else "The link is clear."]
    if (decision := step.decision) is None:
        return f"{lines[0]} There is no other station."
    lead = "much stronger" if decision.lead_db >= rule.margin_db else "a little stronger"
    lines.append(f"The other station is {lead if decision.lead_db > 0 else 'weaker'}.")
    # Under hold-down the rule keeps its counters, which a handover would reset.
    advanced, _ = apply_handover_rule(rule, replace(step.rule_state, held_steps=1), step.links)
    counts = {"The blockage": advanced.rescue_steps, "The lead": advanced.superior_steps}
    persistent = [
        subject
        for subject, steps in counts.items()
        if steps[decision.target - 1] >= rule.persistence_steps
    ]
    if ablation.memory and persistent and decision.trigger != "ahead":
        subject = "The lead" if decision.trigger == "power" else persistent[0]
        lines.append(f"{subject} has lasted{'.' if decision.trigger else ', but no gain is near.'}")
    elif ablation.memory and decision.lead_db > 0:
        lines.append("Nothing has lasted yet.")
    if decision.trigger == "ahead":
        lines.append("A gain is forecast.")
    if (
        ablation.memory
        and step.rule_state.held_steps
        and (decision.trigger or decision.lead_db > 0)
    ):
        lines.append("Hold-down is on.")
    return " ".join(lines)
