"""A conversation's state survives an LLM server failure and a rejected message."""

import json

import pytest

from boresight import BoresightError
from boresight.agents.task import MAX_REQUEST_CHARS
from boresight.llm.client import ServerLlm
from tests.agents.scripted_manager import Manager
from tests.llm.chat_server import CUT, build_reply, run_chat_server

PARTIAL_TASK = {"uav_count": 1, "data_path": "flights", "data_format": "numeric", "label": "beam"}
QUOTATIONS = dict.fromkeys(
    ("job", "drones", "output", "data", "label", "top_k", "latency", "probes")
)
ACCURACY_REPLY = build_reply(
    json.dumps(QUOTATIONS | {"inputs": [], "excluded": [], "accuracy": "80%"})
)


def test_dropped_llm_connection_preserves_task_and_message():
    manager = Manager()
    assert manager.send_message(PARTIAL_TASK, until="task").task.missing == ["accuracy"]
    with run_chat_server() as server:
        manager.llm = ServerLlm(server.url)
        server.script = [CUT, CUT, CUT]
        with pytest.raises(BoresightError, match="dropped the connection") as raised:
            manager.send_message("80%", until="task")
        assert raised.value.code == "llm_unreachable"
        server.script = [CUT, ACCURACY_REPLY]  # a single dropped connection is retried
        task = manager.send_message(until="task").task
    assert (task.accuracy, task.label, task.missing) == (0.8, "beam", [])


def test_oversized_message_skips_llm_and_keeps_pending_question():
    manager = Manager()
    question = manager.send_message(PARTIAL_TASK, until="task").question
    manager.llm = None
    with pytest.raises(BoresightError, match="the limit is 4000"):
        manager.send_message("a" * (MAX_REQUEST_CHARS + 1), until="task")
    assert manager.send_message(until="task").question == question
