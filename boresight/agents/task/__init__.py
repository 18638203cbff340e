"""The task analysis agent: from a manager's words to a typed task."""

from boresight.agents.task.analysis import MAX_REQUEST_CHARS, analyse
from boresight.agents.task.schema import Task

__all__ = ["MAX_REQUEST_CHARS", "Task", "analyse"]
