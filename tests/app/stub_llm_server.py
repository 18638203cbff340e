"""A mock LLM server that gives scripted or default replies, and can block on demand."""

import json
import re
import threading
from contextlib import contextmanager

from tests.agents.scripted_manager import build_reply as build_instance
from tests.llm.chat_server import ChatHandler, build_reply, run_chat_server

THOUGHT = "A scripted thought."
_QUOTATIONS = {"drones": r"\d+ drones", "accuracy": r"\d+%"}
_REPLIES = {
    "GPS": {"inputs": ["GPS"]},
    "Where does it fail": {"tool": "breakdown", "by": "flight"},
    "Plot": {"tool": "plot", "kind": "accuracy_by_flight"},
    "Delete": {"tool": "delete"},
}


class StubLlmHandler(ChatHandler):
    """Returns the queued replies if there are any, or else one for the last message's keywords."""

    def do_POST(self):  # noqa: N802
        if self.server.script:
            return super().do_POST()
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        schema = request["response_format"]["json_schema"]["schema"]
        for name in schema["properties"].keys() & self.server.held.keys():
            self.server.held[name].wait()
        message = request["messages"][-1]["content"].rpartition("Message: ")[2]
        preferred = {"thought": THOUGHT, "data": select_path, "text": "Here it is."}
        for key, pattern in _QUOTATIONS.items():
            preferred[key] = next(iter(re.findall(pattern, message)), None)
        for words, values in _REPLIES.items():
            preferred |= values if words in message else {}
        return self.send_body(*build_reply(json.dumps(build_instance(schema, preferred))))


def select_path(options):
    return next((option for option in options if "/" in str(option)), None if options else [])


@contextmanager
def start_mock_llm():
    """Yield the server. Within `server.block_field(field)`, requests with that field block."""

    @contextmanager
    def block_field(field):
        server.held[field] = threading.Event()
        try:
            yield
        finally:
            server.held[field].set()

    with run_chat_server() as server:
        server.RequestHandlerClass = StubLlmHandler
        server.held = {}
        server.block_field = block_field
        server.handle_error = lambda *_: None  # a cancelled client has disconnected
        yield server
