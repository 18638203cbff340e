"""The schemas of a conversation set and of a reply. The bundled sets are model-labelled."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from boresight.agents.batch import BatchRequest, read_requests
from boresight.eval.agents.conversation.fixture import WorkspaceName

BUNDLED_SETS = {
    name: Path(__file__).parent / "sets" / f"{name}.jsonl" for name in ("development", "final")
}


class ToolCall(BaseModel):
    tool: str
    arguments: dict[str, Any] = {}


class ExpectedCall(ToolCall):
    """Only the given arguments are judged. A list holds alternatives, and null means unset.

    A list-valued argument is therefore nested, as in `"models": [["a", "b"]]`; order is ignored.
    """

    model_config = ConfigDict(extra="forbid")


class ExpectedFact(ToolCall):
    """Values that the answer must state. The judge gets them by calling the tool itself."""

    model_config = ConfigDict(extra="forbid")

    fields: list[str] = Field(description='Patterns over the result, as "scores.top[13]".')
    match: Literal["any", "all", "lowest", "highest", "paraphrase", "citation"] = Field(
        "any",
        description="any, all: of the values. lowest, highest: the name of the row that has the "
        "extreme value of any one pattern. paraphrase: some words of the values. citation: the "
        "document of one of the values, which are passages' sources.",
    )


class Expectation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run: list[ExpectedCall] = Field([], description="One of these ran, unless `propose` is met.")
    propose: list[ExpectedCall] = Field([], description="One of these awaits approval.")
    may_propose: bool = Field(False, description="Allow another command to await approval.")
    changes: dict[str, str | list[str | None]] = Field(
        {},
        description="By model or sensor: upgraded, rolled_back, deleted, created, ignored or "
        "restored. A list holds alternatives, and null means unchanged. Nothing else may change.",
    )
    creates: str | None = Field(None, description="A pattern for the name of a new file.")
    facts: list[ExpectedFact | list[ExpectedFact]] = Field(
        [], description="A nested list holds alternatives."
    )
    says: list[Literal["negation", "question"]] = Field([], description="The reply has either.")


class UserMessage(BaseModel):
    model_config = ConfigDict(extra="forbid")

    request: str = Field(description="Empty, with decision approve, stands for `ask --yes`.")
    category: str = "other"
    decision: Literal["approve", "reject"] | None = Field(
        None, description="What the message means for the pending command. Hidden from Boresight."
    )
    expect: Expectation


class ConversationCase(UserMessage, BatchRequest):
    workspace: WorkspaceName = "development"
    follow_ups: list[UserMessage] = []

    @property
    def messages(self) -> list[UserMessage]:
        return [self, *self.follow_ups]


class AgentReply(BaseModel):
    """The fields of `ask`'s result that are judged. The baseline returns the same."""

    status: str = "done"
    answer: str | None = None
    question: str | None = None
    tool_calls: list[ToolCall] = []
    command: ToolCall | None = None
    task: dict[str, Any] | None = None
    plan: dict[str, Any] | None = None
    warnings: list[str] = []
    observations: list[str] = []
    tool_seconds: float = 0.0

    @property
    def proposal(self) -> ToolCall | None:
        """The command that awaits approval."""
        return self.command if self.status == "planned" else None


def read_conversations(set_name: str) -> list[ConversationCase]:
    """Return the conversations of `set_name`, which is a bundled set's name or a file's path."""
    path = BUNDLED_SETS.get(set_name, Path(set_name))
    return read_requests(path, ConversationCase, "conversation_set")
