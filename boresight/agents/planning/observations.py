"""The results of the planner's tools, and the method and sensors that they imply for a task."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from boresight.agents.planning.plan import Attempt, Method, PlanningContext
from boresight.agents.task.schema import Goal, get_data_format, sort_sensors
from boresight.data.formatting import join_names
from boresight.data.recording import SENSORS, Sensor
from boresight.data.summary import Summary
from boresight.errors import BoresightError
from boresight.models.config import Mode
from boresight.models.registry import find_candidate_families, find_family, list_families
from boresight.tools.data import BlurReport, inspect_data, measure_image_blur
from boresight.tools.hardware import get_hardware
from boresight.tools.retrieval.documents import Passage
from boresight.tools.workflows.base import CompatibleModel, list_compatible_models

# The tracker needs only a model's beam patterns, so it trains the quickest family.
METHOD_FAMILY: Mapping[Method, str] = {
    "hybrid": "hybrid",
    "nf-track": "nf-track",
    "enwar": "enwar",
    "tracker": "geometric",
}
_GOAL_METHOD: Mapping[Goal, Method] = {
    "blockage": "enwar",
    "control": "enwar",
    "trajectory": "nf-track",
    "track": "tracker",
}


def get_method(family: str) -> Method:
    if family in list_families("blockage"):
        return "enwar"
    return "nf-track" if "trajectory" in find_family(family).heads else "hybrid"


@dataclass(frozen=True)
class MethodSelector:
    context: PlanningContext
    summary: Summary

    def has_sensors(self, sensors: Iterable[Sensor]) -> bool:
        """Return whether each of `sensors` is present in at least half the rows."""
        rows = self.summary.rows
        return all(self.summary.missing.get(sensor, rows) <= rows / 2 for sensor in sensors)

    @property
    def requested(self) -> tuple[Sensor, ...]:
        """The sensors that were named; otherwise all that the data has and the task allows."""
        task = self.context.task
        if task.sensors:
            return sort_sensors(task.sensors)
        if self.context.requested_mode != "multi":
            return self.context.get_inputs(self.context.requested_mode)
        excluded = {"sweeps", *(task.avoided or ())}  # sweeps cost air time, so they are opt-in
        available = tuple(s for s in SENSORS if s not in excluded and self.has_sensors([s]))
        # A log of powers alone can still warn of blockages.
        return ("sweeps",) if not available and task.goal == "blockage" else available

    def list_methods(self) -> list[Method]:
        """Return the methods that can serve the goal on this data, the usual one first."""
        if self.context.goal in _GOAL_METHOD:
            return [_GOAL_METHOD[self.context.goal]]
        if self.summary.near_field:
            return ["nf-track"]
        usual: Method = "enwar" if {"lidar", "radar"} & set(self.requested) else "hybrid"
        others: tuple[Method, ...] = ("nf-track", "enwar")
        return list(dict.fromkeys([usual, *filter(self._can_use_method, others)]))

    def select_inputs(self, method: Method) -> tuple[Sensor, ...]:
        """Return the sensors for `method`. Not for the hybrid, whose mode the planner chooses."""
        if method == "tracker":
            return ("gps",)
        chosen = set(self.requested)
        if not self.context.task.sensors:
            chosen &= find_family(METHOD_FAMILY[method]).accepts
        return sort_sensors(chosen | {"gps"} if method == "nf-track" else chosen)

    def validate_method(self, method: Method) -> None:
        """Raise, before any approval, if no plan with `method` can run on this data."""
        task, summary, inputs = self.context.task, self.summary, self.select_inputs(method)
        if summary.near_field and method != "nf-track":
            message = f"{task.data_path} is near-field data, which the goal {task.goal} cannot use."
            raise BoresightError(
                "unsupported_input", message, "Ask for beams or the trajectory.", "goal"
            )
        if method == "tracker" and not summary.has_powers:
            message = f"{task.data_path} has no powers for every beam, so no probe can be played."
            raise BoresightError("no_powers", message, "Use flights with full sweeps.", "data")
        if task.goal == "blockage" and summary.blocked_share is None and not summary.has_powers:
            message = (
                f"{task.data_path} has neither blockage labels nor powers to derive them from."
            )
            raise BoresightError("no_label", message, 'Say "the label is COLUMN".', "label")
        if "gps" in inputs and "gps" in (task.avoided or ()):
            message = f"GPS was ruled out, and {method} cannot work without it."
            raise BoresightError("unsupported_input", message, 'Say "use GPS".', "sensors")
        if not inputs:
            message = f"{task.data_path} has no GPS, camera, LiDAR or radar that the task allows."
            fix = 'Use other data, or say "use sweeps" to go by the measured powers.'
            raise BoresightError("missing_sensor", message, fix, "sensors")
        if not self.has_sensors(inputs):
            raise self.make_sensor_error(
                [sensor for sensor in inputs if not self.has_sensors([sensor])]
            )
        if unsupported := set(inputs) - find_family(METHOD_FAMILY[method]).accepts:
            message = f"{method} cannot use {' or '.join(sorted(unsupported))}."
            raise BoresightError("unsupported_input", message, "Name other sensors.", "sensors")

    def make_sensor_error(self, sensors: Iterable[Sensor]) -> BoresightError:
        summary = self.summary
        return BoresightError(
            "missing_sensor",
            f"The request is for {' and '.join(sensors)}, which most rows of "
            f"{self.context.task.data_path} lack. {' '.join(summary.problems[:2])}".strip(),
            f"Restore the readings, or ask for: {', '.join(summary.sensors) or 'other data'}.",
            "data_format",
        )

    def _can_use_method(self, method: Method) -> bool:
        inputs = self.select_inputs(method)
        return (
            self.has_sensors(inputs) and set(inputs) <= find_family(METHOD_FAMILY[method]).accepts
        )


class InputSelection(NamedTuple):
    mode: Mode
    inputs: tuple[Sensor, ...]
    reason: str | None = None  # set if the sensors differ from those requested


@dataclass
class Observations:
    context: PlanningContext
    summary: Summary
    blur: BlurReport | None = None
    models: list[CompatibleModel] = field(default_factory=list)
    findings: dict[str, str] = field(default_factory=dict)  # in words, by tool
    passages: list[Passage] = field(default_factory=list)
    searches: list[tuple[str, str]] = field(default_factory=list)  # the LLM's call, and its result

    @classmethod
    def collect(cls, context: PlanningContext) -> Self:
        """Run the tools that every plan needs. Raise if no plan can serve the task."""
        observed = cls(context, _inspect_data(context))
        summary, method = observed.summary, observed.selector.list_methods()[0]
        usable = [mode for mode in ("numeric", "image") if observed.has_mode(mode)]
        if method != "hybrid":
            observed.selector.validate_method(method)
        elif not usable or context.requested_mode not in ("multi", *usable):
            raise observed.selector.make_sensor_error(context.get_inputs(context.requested_mode))
        sensors = join_names(s for s in summary.sensors if observed.selector.has_sensors([s]))
        observed.findings["inspect"] = f"Data: {summary.rows} rows, with {sensors}."
        # The other methods handle a degraded camera themselves.
        if method == "hybrid" and context.requested_mode != "numeric" and "image" in usable:
            observed.blur = measure_image_blur(**context.read_options)
            observed.findings["image_blur"] = f"Camera: {observed.blur}"
        machine = get_hardware()
        observed.findings["hardware"] = (
            f"Machine: {machine.cores} cores, {machine.gpu or 'no GPU'}."
        )
        observed.models = list_compatible_models(**context.read_options).models
        return observed

    @property
    def selector(self) -> MethodSelector:
        return MethodSelector(self.context, self.summary)

    @property
    def data_attempts(self) -> list[Attempt]:
        """The attempts whose model was trained on this task's data."""
        other_data = {model.name for model in self.models if not model.same_data}
        return [attempt for attempt in self.context.attempts if attempt.model not in other_data]

    def has_mode(self, mode: Mode) -> bool:
        return self.selector.has_sensors(self.context.get_inputs(mode))

    def list_families(self, method: Method, inputs: tuple[Sensor, ...]) -> list[str]:
        """Return the families of `method` that accept `inputs`, the usual one first."""
        names = [METHOD_FAMILY[method]]
        if self.context.goal == "blockage":
            names += list_families("blockage")
        elif method == "hybrid":
            names += find_candidate_families("auto", "beam", near_field=False)
        return [name for name in dict.fromkeys(names) if set(inputs) <= find_family(name).accepts]

    def get_selection(self, method: Method) -> InputSelection:
        """Return the mode and the sensors that the task and the data imply for `method`."""
        if method == "hybrid":
            mode, reason = self._hybrid_mode
            return InputSelection(mode, self.context.get_inputs(mode), reason)
        inputs, task = self.selector.select_inputs(method), self.context.task
        reason = None
        if method == "tracker" and task.sensors and task.sensors != ["gps"]:
            reason = "The tracker goes by GPS and its own probes alone."
        elif method == "nf-track" and "gps" not in self.selector.requested:
            reason = "GPS is added: NF-TrackLLM starts from its fixes."
        elif inputs == ("sweeps",) and not task.sensors:
            reason = "Past sweeps are used, for want of a sensor; they cost air time."
        return InputSelection(get_data_format(inputs), inputs, reason)

    @property
    def _hybrid_mode(self) -> tuple[Mode, str | None]:
        """The mode that the task and the data imply, and the reason if it is not as requested."""
        requested = self.context.requested_mode
        if requested != "multi":
            return requested, None
        if not self.has_mode("image"):
            return "numeric", "The camera is left out: most of its frames are missing."
        if not self.has_mode("numeric"):
            return "image", "Only the camera is used: most other readings are missing."
        if self.blur and (self.blur.blurred or not self.blur.frames):
            return "numeric", f"The camera is left out: {self.blur}"
        return requested, None

    def list_reusable(
        self, method: Method, inputs: tuple[Sensor, ...]
    ) -> list[tuple[CompatibleModel, float]]:
        """Return the compatible, untried stored models with validation scores, best first."""
        context = self.context
        tried = {attempt.model for attempt in context.attempts}
        scored = [
            (model, score)
            for model in self.models
            if model.name not in tried
            and method in ("tracker", get_method(model.family))
            and (score := model.get_score(context.goal, inputs, context.top_k)) is not None
        ]
        # A validation score does not predict closed-loop performance, so no minimum applies.
        min_score = (
            0 if context.goal in ("track", "control") and not context.top_k else context.target
        )
        useful = [pair for pair in scored if pair[0].same_data or pair[1] >= min_score]
        return sorted(useful, key=lambda pair: -pair[1])


def _inspect_data(context: PlanningContext) -> Summary:
    try:
        summary = inspect_data(**context.read_options)
    except BoresightError as error:
        # In a conversation the label is named in words, not by an option.
        error.fix = re.sub(r"Pass --label (.+?)(\.$| with)", r'Say "the label is \1"\2', error.fix)
        raise
    if context.top_k and summary.beams and context.top_k > summary.beams:
        message = f"Top-{context.top_k} means nothing with {summary.beams} beams."
        raise BoresightError("bad_value", message, "Ask for a smaller k.", "top_k")
    return summary
