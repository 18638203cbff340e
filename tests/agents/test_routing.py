"""Message routing: the options that code offers the LLM, and the handling of its choices."""

from boresight.agents.operator import answer_operator
from boresight.agents.operator.classification import classify_topics
from boresight.agents.operator.reasoner import Reasoner, expand_acronyms
from tests.agents.scripted_manager import Manager, PreferenceLlm
from tests.simulated_site_log import (
    NO_NEXT_STEP,
    make_topic_llm,
    make_topic_reply,
    write_simulated_run,
)


def test_message_without_sensor_is_not_order():
    write_simulated_run()
    for text in ("Use 4 layers instead", "Try again with 4 layers"):
        assert answer_operator(PreferenceLlm(topic="undo, use again"), text) is None


def test_open_job_receives_details_and_agent_receives_other_messages():
    write_simulated_run()
    manager = Manager(topic="beam direction", tool="site", kind="detail")
    manager.send_message({"uav_count": 1, "data_path": "logs/a"})
    assert manager.send_message("beam").steps[-1].agent == "task analysis"
    manager.llm.preferred["kind"] = "other"
    reply = manager.send_message("Do you recommend another beam?")
    assert (reply.steps[-1].agent, reply.status) == ("orchestrator", "needs_input")


def test_inferred_fields_are_reported_instead_of_requested(simulated, edited):
    manager, table = Manager(), simulated(600)
    reply = manager.send_message({"data_path": str(table)})
    assert (reply.task.uav_count, reply.task.data_format, reply.task.label) == (
        1,
        "numeric",
        "beam",
    )
    assert reply.task.missing == ["accuracy"]
    planned = manager.send_message({"accuracy": 0.5}, until="plan")
    note = (
        'Taken from the data: drone count 1, numeric data, label "beam". Say so if that is wrong.'
    )
    assert note in reply.warnings and note in planned.warnings

    two_labels = edited(table, lambda rows: rows.assign(old_beam=rows["beam"].iloc[::-1].values))
    reply = manager.send_message({"data_path": str(two_labels)})
    assert (reply.task.missing, reply.options) == (["label"], {"label": ["beam", "old_beam"]})
    assert manager.send_message({"data_path": str(table)}, until="plan").task.label == "beam"
    assert (
        manager.send_message({"data_path": str(two_labels), "label": "beam"}).task.label == "beam"
    )
    manager = Manager()
    unnamed = edited(table, lambda rows: rows.rename(columns={"beam": "level"}), "unnamed.csv")
    doubtful = manager.send_message({"data_path": str(unnamed), "accuracy": 0.5}, approved=True)
    assert (doubtful.task.label, doubtful.status) == ("level", "planned")
    assert 'only if "level" holds the best beam' in doubtful.question
    assert Manager().send_message({"data_path": str(table)}, until="task").task.label is None


def test_expand_acronyms_keeps_other_words():
    assert expand_acronyms("HOs w/ LOS  loss, how?") == "handovers with line of sight loss, how?"


def test_classify_topics_splits_only_independent_questions():
    def count_questions(text):
        return len(classify_topics(Reasoner(PreferenceLlm()), text))

    assert count_questions("is it blocked, also which beam is best") == 2
    assert count_questions("Which beam is in use, and how wide is it?") == 1


def test_order_and_question_in_one_message_are_both_handled():
    write_simulated_run()
    llm = make_topic_llm("ignore", make_topic_reply("status"), make_topic_reply("other"))
    reply = answer_operator(
        llm, "Ignore the radar for an hour and give me the status, and what is path loss?"
    )
    assert reply.headline.startswith("This ignores the radar")
    assert reply.order.arguments["sensor"] == "radar" and len(reply.findings) == 1
    assert '"what is path loss?" was passed over' in str(reply)


def test_order_after_condition_is_skipped():
    write_simulated_run()
    llm = make_topic_llm("blockage", make_topic_reply("ignore"), NO_NEXT_STEP)
    reply = answer_operator(llm, "If the link is blocked, say so and ignore the radar for an hour")
    assert '"ignore the radar for an hour" was passed over' in str(reply)
    assert reply.order is None


def test_pending_plan_is_kept_explained_and_cancelled(simulated):
    manager = Manager(kind="detail")
    plan = manager.send_message({"goal": "track", "data_path": str(simulated(600))}).plan
    unchanged = manager.send_message("The second", approved=True)
    assert "did not change the plan" in unchanged.answer and unchanged.status == "planned"
    explained = manager.send_message("Why that method?", PreferenceLlm(tool="job_details"))
    assert plan.why in explained.observations[0] and explained.command == unchanged.command
    assert manager.send_message("Never mind", PreferenceLlm(kind="refuse")).status == "unresolved"


def test_correction_changes_pending_command(simulated):
    manager = Manager(kind="detail", probes="2 beams")
    manager.send_message({"goal": "track", "data_path": str(simulated(600)), "budget": 4})
    reply = manager.send_message("no wait, make it 2 beams")
    assert (reply.command.arguments["budget"], reply.exit_status) == (2, 3)
    assert "did not change" not in reply.answer
