"""An LLM that replies from a script, for tests of what code does with replies."""

from boresight.llm import Usage


class ScriptedLlm:
    """Gives the replies in order, each checked against the schema as a real one would be.

    A reply is a dict or a model, an exception to raise, or a function of (messages, schema)
    that returns a dict or a model. `calls` holds the (messages, schema) of every call.
    """

    name = "scripted"
    usage = Usage()

    def __init__(self, *replies):
        self.replies = list(replies)
        self.calls = []

    def generate(self, messages, schema, max_tokens=256):
        self.calls.append((list(messages), schema))
        assert self.replies, f"The script has no reply left for {schema.__name__}."
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        if callable(reply):
            reply = reply(messages, schema)
        return schema.model_validate(reply if isinstance(reply, dict) else reply.model_dump())
