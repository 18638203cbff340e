"""Conversations between processes, on both databases."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from boresight import BoresightError
from boresight.agents.nodes import dialogue
from tests.agents.scripted_manager import Manager


def catch_error(call, *arguments, **keywords):
    with pytest.raises(BoresightError) as caught:
        call(*arguments, **keywords)
    return caught.value


def hook_next_turn(callback):
    """Run `callback` during the next turn, between its first and second checkpoints."""
    original_node = dialogue.read_message

    def run_hooked_node(state, turn):
        dialogue.read_message = original_node
        callback()
        return original_node(state, turn)

    dialogue.read_message = run_hooked_node


@pytest.fixture
def manager():
    return Manager()


def test_turn_locks_thread_and_resumes_after_kill(database, manager):
    manager.send_message({"uav_count": 2}, until="task")
    script = (
        "from tests.agents.test_checkpoints import *; manager = Manager();"
        f"manager.thread, manager.is_new = {manager.thread!r}, False;"
        "hook_next_turn(lambda: (print(flush=True), sys.stdin.read()));"
        "manager.send_message({'top_k': 3}, until='task')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline()
        assert catch_error(manager.send_message, {"top_k": 5}, until="task").code == "busy"
        assert Manager().send_message({"uav_count": 7}, until="task").task.uav_count == 7
        process.kill()
    task = manager.send_message(until="task").task
    assert (task.uav_count, task.top_k) == (2, 3)


def test_turn_survives_database_restart(shared_database, postgres, manager):
    def restart_database():
        with postgres.simulate_outage():
            pass

    hook_next_turn(restart_database)
    manager.send_message({"uav_count": 2}, until="task")
    assert manager.send_message({"top_k": 3}, until="task").task.uav_count == 2


def test_turn_with_lost_lock_does_not_overwrite_later_turn(shared_database, postgres, manager):
    manager.send_message({"uav_count": 2}, until="task")

    def run_competing_turn():
        postgres.drop_connections()
        with ThreadPoolExecutor(1) as pool:  # outside this graph's context
            pool.submit(manager.send_message, {"top_k": 5}, until="task").result()

    hook_next_turn(run_competing_turn)
    assert catch_error(manager.send_message, {"top_k": 3}, until="task").code == "busy"
    assert manager.send_message({"accuracy": 0.5}, until="task").task.top_k == 5


def test_corrupt_checkpoint_fails_only_its_conversation(manager, home):
    manager.send_message({"uav_count": 2}, until="task")
    with closing(sqlite3.connect(home / "conversations.sqlite")) as database, database:
        database.execute("UPDATE checkpoints SET checkpoint = substr(checkpoint, 1, 99)")
    assert "damaged" in catch_error(manager.send_message, {"top_k": 3}, until="task").message
    assert Manager().send_message({"uav_count": 1}, until="task").task.uav_count == 1
