"""The node that passes a message about a running site to the operator's orchestrator."""

from boresight.agents.nodes.chat import propose_command
from boresight.agents.nodes.dialogue import finish_turn
from boresight.agents.operator import answer_operator, list_sites
from boresight.agents.operator.selection import find_site_mentions
from boresight.agents.planning.plan import Command
from boresight.agents.state import ConversationState, Turn

_NOT_UNDERSTOOD = (
    "I could not match that to the site's log. Ask about its status, beam, blockage, handovers, "
    "sensors or history."
)


def ask_operator(state: ConversationState, turn: Turn) -> str:
    text, site_names = state.english_message or state.message, list_sites()
    if state.is_site_awaited:
        assert state.pending_site_message
        if not (mentions := find_site_mentions(text, site_names)).is_only_name:
            state.pending_site_message = None
            return "choose_action"
        text, state.site = state.pending_site_message[0], mentions.names[0]
    reply = answer_operator(turn.llms.task, text, state.site if state.site in site_names else None)
    if reply is None:
        state.answer = _NOT_UNDERSTOOD
        return finish_turn(state)
    state.site = reply.named_site or state.site
    if reply.pending_message:
        state.pending_site_message = reply.pending_message, len(state.messages)
    for step in reply.steps:
        state.record_step(turn, step)
    state.tool_calls += [Command(**dict(request)) for request in reply.requests]
    next_node = reply.order and propose_command(state, turn, Command(**dict(reply.order)))
    state.answer = f"{reply}\nNothing has changed yet: {state.command}" if next_node else str(reply)
    state.observations.append(str(reply))
    return next_node or finish_turn(state)
