"""The conversation agent's guarantees, with a scripted LLM. The tools are real."""

import copy
import shutil

import jsonschema
import pytest
from pydantic import ValidationError

from boresight.agents.chat.catalog import CHAT_TOOLS
from boresight.agents.chat.grounding import find_unsupported_numbers
from boresight.agents.chat.shortlist import load_example_bank
from boresight.agents.structured_output import load_examples
from boresight.app.registry import Registry
from boresight.delegation import report_partial
from boresight.models.store import ModelStore
from tests.agents.scripted_manager import Manager, PreferenceLlm
from tests.scripted_llm import ScriptedLlm


def make_call(tool, **arguments):
    return {"call": {"tool": tool, **arguments}}


def make_llm(*replies):
    return ScriptedLlm({"language": "English"}, *replies)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, simulated, stored, gps_model):
    """Model park in version 2, model roof, and tuesday.csv in the working directory."""
    for name in ("park", "roof"):
        ModelStore().save(copy.deepcopy(gps_model), name)
    (directory := tmp_path / "work").mkdir()
    shutil.copy(simulated(600, seed=1), directory / "tuesday.csv")
    monkeypatch.chdir(directory)


def test_agent_answers_from_result_and_remembers_model_and_file():
    manager = Manager()

    def quote_result(messages, schema):
        return make_call("answer", language="English", text=messages[-1].content[:150])

    llm = make_llm(make_call("evaluate", model="park", data=["tuesday.csv"]), quote_result)
    reply = manager.send_message("Run park against tuesday.csv and tell me the score", llm)
    assert (reply.status, reply.exit_status) == ("done", 0)
    assert reply.answer.startswith("Result: ") and "%" in reply.answer
    assert [call.tool for call in reply.tool_calls] == ["evaluate"]

    manager.llm = PreferenceLlm(tool="plot", kind="accuracy_by_flight")
    reply = manager.send_message("Plot that")
    assert "Last used: park, tuesday.csv" in manager.llm.calls[1][0][-1].content
    assert reply.tool_calls[0].arguments["model"] == "park"
    assert reply.artifacts[0].read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["It scores 123.4%.", "There are seventy-seven models."])
def test_answer_with_invented_number_is_replaced_by_result(text):
    reply = Manager(tool="stored_models", text=text).send_message("Which models do we have?")
    assert reply.answer == reply.observations[0]


@pytest.mark.parametrize(
    ("answer", "language", "unsupported"),
    [
        ("89% top-3 on 11,387 rows", "English", []),
        ("89,3 % bei 11.387 Zeilen, drei Strahlen, ein Modell", "German", []),
        ("the second flight", "English", []),
        ("90% top-3", "English", ["90"]),
        ("89.4%", "English", ["89.4"]),
        ("cuatro haces", "Spanish", ["4"]),
    ],
)
def test_find_unsupported_numbers_allows_only_rounding(answer, language, unsupported):
    results = ["Top-3 is 89.3% on 11,387 rows."]
    assert find_unsupported_numbers(answer, results, language) == unsupported


def test_draft_stops_before_invented_number():
    def stream_answer(messages, schema):
        for text in ("You have park an", "You have park and 777 oth"):
            report_partial(f'{{"call": {{"tool": "answer", "text": "{text}')
        return make_call("answer", language="English", text="You have park and roof.")

    drafts, llm = [], make_llm(make_call("stored_models"), stream_answer)
    Manager().send_message("List my models", llm, on_draft=drafts.append)
    assert drafts == ["You have park"]


@pytest.mark.parametrize(
    "call",
    [
        make_call("answer", language="English", text="Paris."),
        make_call("inspect", data=["/etc/passwd"]),
    ],
)
def test_schema_rejects_answer_without_result_and_unmentioned_path(call):
    with pytest.raises(ValidationError):
        Manager().send_message("What is in the file?", make_llm(call))


def test_misspelled_model_and_output_path_are_resolved(gps_model, tmp_path):
    ModelStore().save(copy.deepcopy(gps_model), "harbour")
    manager = Manager(tool="predict")
    reply = manager.send_message("Write the predictions of harbor for tuesday.csv to beams.csv")
    assert reply.tool_calls[0].arguments["model"] == "harbour"
    assert reply.artifacts == [tmp_path / "work" / "beams.csv"] and reply.artifacts[0].is_file()


def test_llm_can_reject_shortlist():
    llm = make_llm(
        make_call("other"),
        make_call("hardware"),
        make_call("answer", language="English", text="Here."),
    )
    assert Manager().send_message("list my models", llm).tool_calls[0].tool == "hardware"
    assert "hardware" not in str(llm.calls[1][1].model_json_schema())


def test_general_answer_cites_source():
    manager = Manager(tool="search_documents", query="sweep set", text="A set of beams to probe.")
    answer = manager.send_message("What is a sweep set?").answer
    assert answer.startswith("A set of beams to probe.\nSources: knowledge/")


def test_unsupported_request_is_declined_in_message_language():
    assert "I can't do that" in Manager(tool="unsupported").send_message("Order pizza").answer
    llm = ScriptedLlm(
        {"language": "German"},
        {"text": "Order pizza"},
        make_call("unsupported"),
        {"text": "Das kann ich nicht."},
    )
    assert Manager().send_message("Bestell Pizza", llm).answer == "Das kann ich nicht."
    assert "izza" not in llm.calls[3][0][-1].content


def test_failed_call_is_repaired_once():
    calls = [make_call("inspect", data=[name]) for name in ("a.csv", "b.csv")]
    llm = make_llm(*calls, make_call("answer", language="English", text="Neither exists."))
    reply = Manager().send_message("Check a.csv or b.csv for problems", llm)
    assert reply.answer.startswith("Neither exists.") and "b.csv" in reply.answer
    assert "inspect" not in str(llm.calls[3][1].model_json_schema())


def test_unknown_model_is_reported_and_not_replaced():
    reply = Manager(tool="delete", model="lake").send_message("Delete lake", approved=True)
    assert 'no model "lake"' in reply.answer and reply.command is None


def test_ambiguous_model_is_asked_for_and_only_candidate_is_not():
    manager = Manager(tool="evaluate")
    reply = manager.send_message("How accurate is the model?")
    assert (reply.status, reply.exit_status) == ("needs_input", 3)
    assert "park, roof" in reply.question
    manager.llm.preferred["model"] = "roof"
    assert manager.send_message("roof").status == "done"
    rollback = Manager(tool="rollback").send_message("Put the old model back")
    assert rollback.command.arguments == {"model": "park", "from_version": 2}


def test_change_runs_only_after_approval():
    manager = Manager(tool="rollback", model="park")
    reply = manager.send_message("Put the old park back")
    assert (reply.status, reply.exit_status, reply.tool_calls) == ("planned", 3, [])
    assert str(reply.command) in reply.answer
    jsonschema.validate(reply.command.arguments, Registry().get_endpoint("rollback").parameters)
    approving_llm = PreferenceLlm(kind="approve", tool="stored_models")
    for text in ("which models do we have?", "list my 7 models", "list my models, see a/b.csv"):
        assert manager.send_message(text, approving_llm).command == reply.command
    assert ModelStore().get_current_version("park") == 2
    done = manager.send_message("looks good, go ahead", approving_llm)
    assert (done.status, done.tool_calls) == ("done", [reply.command])
    assert ModelStore().get_current_version("park") == 1
    assert manager.send_message("yes", approved=True).tool_calls == []


def test_correction_replaces_command_or_says_that_it_did_not():
    manager = Manager(tool="delete", model="park", kind="detail")
    assert manager.send_message("Delete park", approved=True).status == "planned"
    assert "did not change" in manager.send_message("and be quick").answer
    manager.llm.preferred["model"] = "roof"
    assert manager.send_message("no, roof", approved=True).command.arguments == {"model": "roof"}
    assert ModelStore().list_names() == ["park", "roof"]
    manager.send_message(approved=True)
    assert ModelStore().list_names() == ["park"]


def test_advance_approval_does_not_cover_change_that_follows_result():
    search = make_call("search_documents", query="rollback")
    calls = make_call("other"), search, make_call("rollback", model="park")
    reply = Manager().send_message(
        "What does a rollback of park mean? Explain it", make_llm(*calls), approved=True
    )
    assert reply.status == "planned" and ModelStore().get_current_version("park") == 2


def test_catalog_prompt_and_examples_name_registry_tools():
    offered = {example.tool for example in load_example_bank()} - {"repeat"}
    assert CHAT_TOOLS.keys() - offered == {"ignore_sensor", "restore_sensor"}
    assert all(name in load_examples("conversation/agent")[0].content for name in offered)
    registry = Registry()
    assert all(registry.get_endpoint(name).tool is entry.tool for name, entry in CHAT_TOOLS.items())
