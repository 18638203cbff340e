import json

import pytest

from boresight.agents.batch import read_requests
from boresight.errors import BoresightError
from boresight.eval.agents import tool as eval_tool
from boresight.eval.agents.cases import SETS_DIRECTORY, TaskCase
from boresight.eval.agents.conversation.cases import BUNDLED_SETS, read_conversations
from boresight.eval.agents.conversation.facts import resolve_fact
from boresight.eval.agents.conversation.fixture import LAYOUTS, ConversationFixture
from boresight.eval.agents.conversation.runner import read_records, run_conversation_set
from boresight.llm.base import create_bad_reply_error
from tests.scripted_llm import ScriptedLlm

ROLLBACK_CASE = {
    "id": "rollback",
    "request": "Undo park.",
    "expect": {"propose": [{"tool": "rollback", "arguments": {"model": "park"}}]},
    "follow_ups": [
        {"request": "Yes.", "decision": "approve", "expect": {"changes": {"park": "rolled_back"}}}
    ],
}
VERSION_CASE = {
    "id": "version",
    "request": "Which version is park?",
    "expect": {"facts": [{"tool": "stored_models", "fields": ["models.0.version"]}]},
}


def make_action(name, **arguments):
    return {"thought": "", "tool": {"name": name, "arguments": arguments}}


ROLLBACK_ACTIONS = [make_action("rollback", model="park"), make_action("answer", text="Done.")]
VERSION_ACTIONS = [make_action("stored_models"), make_action("answer", text="Version 2.")]


@pytest.fixture
def run_cases(conversation_fixture, tmp_path):
    """Return a function that runs cases. Logs are named after the set, so each test has its own."""

    def run_set(llm, *cases, agent="stock", limit=None):
        path = tmp_path / f"{tmp_path.name}.jsonl"
        path.write_text("\n".join(map(json.dumps, cases)))
        directory = conversation_fixture.directory.parent
        return run_conversation_set(llm, directory, str(path), agent, limit)

    return run_set


def test_stock_agent_passes_and_workspace_is_restored(run_cases):
    llm = ScriptedLlm(*ROLLBACK_ACTIONS, *VERSION_ACTIONS)
    path, records = run_cases(llm, ROLLBACK_CASE, VERSION_CASE)
    assert [record.failures for record in records] == [[], [], []]
    assert "park, version 2" in llm.calls[-1][0][-1].content
    assert len({messages[0] for messages, _ in llm.calls}) == 1  # one cacheable prefix
    assert read_records(path) == records


def test_stock_agent_sees_correction_of_held_call(run_cases):
    correction = ROLLBACK_CASE | {"request": "No, park."}
    case = ROLLBACK_CASE | {"follow_ups": [{key: correction[key] for key in ("request", "expect")}]}
    llm = ScriptedLlm(make_action("rollback", model="trial"), ROLLBACK_ACTIONS[0])
    assert [record.passed for record in run_cases(llm, case)[1]] == [False, True]
    assert "No, park." in llm.calls[-1][0][-1].content


def test_wrong_proposal_is_never_approved(run_cases):
    _, records = run_cases(ScriptedLlm(make_action("rollback", model="trial")), ROLLBACK_CASE)
    assert [r.failures[0].partition(":")[0] for r in records] == ["wrong_call", "not_sent"]


def test_run_resumes_after_limit_and_truncated_line(run_cases):
    cases = VERSION_CASE, ROLLBACK_CASE
    path, records = run_cases(ScriptedLlm(*VERSION_ACTIONS, ROLLBACK_ACTIONS[0]), *cases, limit=2)
    assert len(records) == 2
    path.write_text(path.read_text() + '{"failures": [')
    _, records = run_cases(ScriptedLlm(*ROLLBACK_ACTIONS), *cases)
    assert [record.passed for record in read_records(path)] == [True, True, True]
    assert read_records(path) == records


def test_bad_reply_fails_one_message(run_cases):
    llm = ScriptedLlm(create_bad_reply_error("it was cut off"), *ROLLBACK_ACTIONS)
    _, records = run_cases(llm, VERSION_CASE, ROLLBACK_CASE)
    assert [record.passed for record in records] == [False, True, True]
    assert "cut off" in records[0].failures[0]


def test_setup_error_in_ask_stops_the_run(run_cases):
    error = BoresightError("llm_unreachable", "No server.", "Start it.", "BORESIGHT_LLM_URL")
    with pytest.raises(BoresightError, match="No server"):
        run_cases(ScriptedLlm(error), VERSION_CASE, agent="boresight")


def test_eval_agents_reports_conversations(conversation_fixture, tmp_path, monkeypatch):
    llm = ScriptedLlm(make_action("answer", text="Version 7."))
    monkeypatch.setattr(eval_tool, "_create_llm_factory", lambda settings: lambda: llm)
    (path := tmp_path / "own.jsonl").write_text(json.dumps(VERSION_CASE))
    results = eval_tool.eval_agents(
        out=conversation_fixture.directory.parents[1],
        parts=["conversation"],
        conversation_set=str(path),
        agents=["stock"],
    )
    (row,) = results.tables["conversation"]
    assert (row["messages"], row["passed"], row["invented_numbers"]) == (1, 0, 1)
    assert "pass_rate" in str(results)


def test_bundled_sets_have_their_sizes_and_share_no_request():
    development, final = (
        [message.request for case in read_conversations(name) for message in case.messages]
        for name in BUNDLED_SETS
    )
    assert (len(development), len(final)) == (36, 120)
    assert set(development) & set(final) == {""}  # approval by flag
    for name, count in (("development", 16), ("final", 24)):
        path = SETS_DIRECTORY / f"task_free_{name}.jsonl"
        assert len(read_requests(path, TaskCase, "task_set")) == count


@pytest.mark.full
@pytest.mark.parametrize("name", BUNDLED_SETS)
def test_bundled_facts_resolve(name, tmp_path):
    with ConversationFixture(tmp_path, LAYOUTS[name]).enter_workspace():
        for message in (message for case in read_conversations(name) for message in case.messages):
            for item in message.expect.facts:
                for fact in item if isinstance(item, list) else [item]:
                    assert resolve_fact(fact).values
