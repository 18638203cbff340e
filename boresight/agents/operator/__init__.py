"""Enwar's orchestrator: it answers a site's operator from the control loop's log."""

from boresight.agents.operator.graph import answer_operator, report_step
from boresight.agents.operator.reply import OperatorReply
from boresight.tools.site.step_context import list_sites

__all__ = [
    "OperatorReply",
    "answer_operator",
    "list_sites",
    "report_step",
]
