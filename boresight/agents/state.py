"""A conversation's stored state, the inputs of one turn, and each agent's LLM."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel

from boresight.agents.planning.plan import Attempt, Command, Plan, PlanningContext, PlanViolation
from boresight.agents.structured_output import AgentStep
from boresight.agents.task import Task
from boresight.llm import Llm, connect
from boresight.settings import Settings

if TYPE_CHECKING:
    from boresight.agents.planning.observations import Observations


@dataclass(frozen=True)
class AgentModels:
    task: Llm
    planning: Llm
    assessment: Llm

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        """Connect each agent's LLM. Agents with the same model share one connection."""
        overrides = (
            settings.llm_model_task,
            settings.llm_model_planning,
            settings.llm_model_assessment,
        )
        models = [model or settings.llm_model for model in overrides]
        llms = {
            name: connect(settings.model_copy(update={"llm_model": name})) for name in set(models)
        }
        return cls(*(llms[name] for name in models))

    @property
    def names(self) -> dict[str, str]:
        return {agent: llm.name for agent, llm in vars(self).items()}


FORMAT_VERSION = 1
MAX_ROUNDS = 3
Status = Literal["needs_input", "understood", "planned", "unresolved", "done"]
StopStage = Literal["task", "plan"]


class Exchange(BaseModel):
    """A message and its outcome, which the next message may refer to."""

    message: str
    tool_calls: list[Command]
    last_action: str | None
    answer: str


class TurnOutput(BaseModel):
    """The part of the state that each turn starts afresh."""

    answer: str | None = None  # None if the turn's outcome is the task, the plan or its result
    tool_calls: list[Command] = []
    artifacts: list[Path] = []
    actions: list[dict[str, Any]] = []  # the conversation agent's replies, one for each observation
    observations: list[str] = []
    sources: list[str] = []
    english_message: str = ""
    failure_count: int = 0
    is_correction: bool = False  # the message changes the pending command
    last_action: str | None = None  # the last tool or subgraph that the conversation agent chose
    tool_seconds: float = 0.0


class ConversationState(TurnOutput):
    """Checkpointed as plain JSON values, so that loading never instantiates a class by name."""

    format_version: int = FORMAT_VERSION
    message: str = ""  # the manager's latest message
    language: str = "English"
    previous: Exchange | None = None
    focus: dict[str, str] = {}  # the `model` and `data` that were used last
    messages: list[str] = []
    words: str = ""  # the concatenated messages about the current task
    status: Status = "needs_input"
    task: Task = Task()
    inferred: list[str] = []  # the fields of `task` that came from the data, not the manager
    data: str | list[str] | None = (
        None  # absolute, so that the conversation resumes from any directory
    )
    columns: dict[str, str] = {}
    codebook: dict[str, int | float] = {}  # the numeric read options
    question: str | None = None
    missing_argument: str | None = None  # set if `question` is about a tool, not the task
    options: dict[str, list[str]] = {}
    must_confirm: bool = False  # approval given in advance does not cover this plan
    rounds: int = 0
    faults: list[PlanViolation] = []
    attempts: list[Attempt] = []
    plan: Plan | None = None
    command: Command | None = None  # of `plan`; without a plan, a single tool's
    corrected_command: Command | None = None  # the one that was pending when the task changed
    reasons: list[str] = []
    warnings: list[str] = []
    result: dict[str, Any] | None = None
    last_result: dict[str, Any] | None = None  # kept across task changes, for follow-ups
    site: str | None = None  # the model whose control loop this conversation last ran or named
    # The operator's message that awaits the name of its site, and len(messages) when it was asked.
    pending_site_message: tuple[str, int] | None = None
    steps: list[AgentStep] = []

    @property
    def is_job_open(self) -> bool:
        """Whether modelling work awaits an answer, a correction or approval."""
        if self.status == "needs_input":
            return bool(self.question) and not self.missing_argument
        return self.status == "understood" or (self.status == "planned" and self.plan is not None)

    @property
    def is_site_awaited(self) -> bool:
        """Whether the previous turn asked which site its message was for."""
        pending = self.pending_site_message
        return pending is not None and pending[1] == len(self.messages) - 1

    @property
    def planning_context(self) -> PlanningContext:
        assert self.data is not None
        return PlanningContext(
            task=self.task,
            data=self.data,
            columns=self.columns,
            codebook=self.codebook,
            words=self.words,
            attempts=self.attempts,
            faults=self.faults,
        )

    def remember_exchange(self) -> None:
        """Keep the finished turn as `previous`. Call it before `message` is replaced."""
        if self.message:
            answer = self.answer or self.task.summary or ""
            self.previous = Exchange(
                message=self.english_message or self.message,
                tool_calls=self.tool_calls,
                last_action=self.last_action,
                answer=answer,
            )

    def start_turn(self) -> None:
        for name, value in TurnOutput():
            setattr(self, name, value)
        if self.missing_argument and self.message:
            self.status, self.question, self.missing_argument = "done", None, None

    def update_focus(self, arguments: Mapping[str, Any]) -> None:
        names = {key: arguments.get(key) for key in ("model", "data")}
        if isinstance(names["data"], list):  # a reference to one file would be to part of the data
            self.focus.pop("data", None)
        self.focus |= {key: name for key, name in names.items() if name and isinstance(name, str)}

    def record_step(self, turn: Turn, step: AgentStep) -> None:
        self.steps.append(step)
        turn.on_step(step)

    def reset_plan(self) -> None:
        """Discard the plan and its history, after the task was changed or cancelled."""
        self.rounds, self.faults, self.attempts, self.reasons, self.warnings = 0, [], [], [], []
        self.plan = self.command = self.corrected_command = self.result = self.question = None
        self.options, self.must_confirm = {}, False


@dataclass
class Turn:
    thread: str
    llms: AgentModels
    approved: bool = False
    until: StopStage | None = None
    on_step: Callable[[AgentStep], None] = lambda step: None
    on_draft: Callable[[str], None] | None = None  # gets the answer so far, as it is generated
    on_run: Callable[[ConversationState], None] = lambda state: None
    columns: dict[str, str] = field(default_factory=dict)  # role to header; stored in the state
    codebook: dict[str, int | float] = field(default_factory=dict)  # also stored
    may_resume: bool = True  # a turn without text continues an interrupted, approved run
    is_answer: bool = False  # the turn answers a question that the manager has seen
    observations: Observations | None = field(default=None, repr=False)  # cached per turn
