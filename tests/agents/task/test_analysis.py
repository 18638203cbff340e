"""Validation and merging of the LLM's choices in task analysis."""

import json

import pytest
from pydantic import ValidationError

from boresight.agents.structured_output import load_examples
from boresight.agents.task import MAX_REQUEST_CHARS, Task, analyse
from boresight.errors import BoresightError
from tests.scripted_llm import ScriptedLlm

KNOWN_TASK = Task(
    uav_count=1,
    data_path="../site_a",
    sensors=["gps"],
    data_format="numeric",
    label="beam_id",
    accuracy=0.7,
    top_k=3,
)


def dump_fields(task):
    return task.model_dump(exclude={"summary", "missing"})


def make_llm(*values, **quotations):
    """Return an LLM that gives `quotations`, and then converts them to `values` in order."""
    keys = ("job", "drones", "output", "data", "label", "accuracy", "top_k", "latency", "probes")
    first = dict.fromkeys(keys) | {"inputs": [], "excluded": []} | quotations
    return ScriptedLlm(first, *({"value": value} for value in values))


def test_analyse_extracts_all_fields_of_complete_request():
    llm = make_llm(
        1,
        "to be used",
        drones="One drone",
        data="../site_a",
        label="beam_id",
        inputs=["GPS"],
        accuracy="70%",
        top_k="top-3",
    )
    task, (step,) = analyse(llm, "One drone in ../site_a, GPS only, label beam_id, 70% top-3")

    assert dump_fields(task) == dump_fields(KNOWN_TASK)
    assert task.summary == (
        "Beam prediction for 1 drone, data in ../site_a, using gps, label beam_id, "
        "target 70% top-3 accuracy."
    )
    assert step.agent == "task analysis"
    assert json.loads(step.thought)["label"] == "beam_id"
    assert "Missing: nothing" in step.observation


@pytest.mark.parametrize(
    ("text", "key", "quotation", "value", "expected"),
    [
        ("3 Mavics", "drones", "3 Mavics", 3, {"uav_count": 3}),
        ("5 droens", "drones", "5 drones, ", 5, {"uav_count": 5}),
        ("nine Mavics", "drones", "9 Mavics", 9, {"uav_count": 9}),
        ("2 scouts and 3 relays", "drones", "2 scouts and 3 relays", 5, {"uav_count": 5}),
        ("drei Viertel reichen", "accuracy", "drei Viertel", 75, {"accuracy": 0.75}),
        ("at most 8% wrong", "accuracy", "8% wrong", 92, {"accuracy": 0.92}),
        ("19 times in 20", "accuracy", "19 times in 20", 95, {"accuracy": 0.95}),
        ("within half a second", "latency", "half a second", 500, {"latency_ms": 500}),
        ("within 0,2 s", "latency", "0,2 s", 200, {"latency_ms": 200}),
        ("as good as possible", "accuracy", "as good as possible", None, {}),
        ("3 Mavics", "drones", "3 Mavics", 4, {}),
        ("at least 70 percent", "accuracy", "at least 70 percent", 90, {}),
    ],
)
def test_quotation_is_converted_only_to_value_that_its_digits_support(
    text, key, quotation, value, expected
):
    task, _ = analyse(make_llm(value, **{key: quotation}), text)
    assert dump_fields(task) == dump_fields(Task(**expected))


@pytest.mark.parametrize(
    "quotations",
    [{"accuracy": "90%"}, {"accuracy": "0%"}, {"inputs": ["camera"]}],
)
def test_quotation_absent_from_message_is_dropped(quotations):
    assert dump_fields(analyse(make_llm(**quotations), "I need 70%")[0]) == dump_fields(Task())


@pytest.mark.parametrize("key", ["data", "label"])
def test_reply_schema_rejects_name_absent_from_message(key):
    with pytest.raises(ValidationError):
        analyse(make_llm(**{key: "other_name"}), "Use a/b and c_d")


def test_invalid_value_is_rejected_and_previous_value_kept():
    task, (step,) = analyse(make_llm(accuracy="120%"), "make it 120%", KNOWN_TASK)
    assert task.accuracy == 0.7
    assert "Refused accuracy=1.2" in step.observation


def test_path_components_are_not_parsed_as_sensors_or_counts():
    llm = make_llm(data="camera/3/drones", inputs=["camera"], drones="3")
    task, _ = analyse(llm, "see camera/3/drones")
    assert dump_fields(task) == dump_fields(Task(data_path="camera/3/drones"))


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ('see "old runs/a".', "old runs/a"),
        ("path=~/a7.csv, gps", "~/a7.csv"),
        (r"in C:\Flight Logs\may, please", r"C:\Flight Logs\may"),
        ("it is in ../a.", "../a"),
    ],
)
def test_path_is_kept_as_typed(text, path):
    assert analyse(make_llm(data=path), text)[0].data_path == path


def test_several_paths_form_one_recording_until_path_changes():
    llm = make_llm(data="gnb.csv", more_data=["gnb.csv", "lat/lon", "uav.gpx"])
    task, _ = analyse(llm, "Reports in gnb.csv, lat/lon in uav.gpx")
    assert task.data_paths == ["gnb.csv", "uav.gpx"]
    assert analyse(make_llm(data="a.csv"), "no, a.csv", task)[0].data_paths == ["a.csv"]


def test_only_path_is_data_unless_its_context_confirms_output():
    assert analyse(make_llm("read", output="a/in"), "Recording: a/in")[0].data_path == "a/in"


def test_output_path_and_ordinary_word_are_not_names():
    llm = make_llm("written", None, output="a/out", data="a/out", label="beam")
    task, _ = analyse(llm, "Predict the best beam and write it to a/out")
    assert (task.data_path, task.label) == (None, None)


def test_short_answer_is_prefixed_with_question_and_merged():
    llm = make_llm(drones="2")
    task, _ = analyse(llm, "2", KNOWN_TASK.model_copy(update={"uav_count": None}), ["uav_count"])
    assert dump_fields(task) == dump_fields(KNOWN_TASK) | {"uav_count": 2}
    assert llm.calls[-1][0][-1].content == "How many drones?\n2"


def test_offered_column_is_selectable_without_its_name():
    task, _ = analyse(make_llm(label="b_idx"), "the second", KNOWN_TASK, ["label"], ["a", "b_idx"])
    assert dump_fields(task) == dump_fields(KNOWN_TASK) | {"label": "b_idx"}


@pytest.mark.parametrize(
    ("text", "llm", "sensors", "data_format"),
    [
        (
            "camera too",
            make_llm("to be used", "add", inputs=["camera"]),
            ["gps", "camera"],
            "multi",
        ),
        ("camera only", make_llm("to be used", "replace", inputs=["camera"]), ["camera"], "image"),
        (
            "point clouds",
            make_llm("lidar", "replace", inputs=["point clouds"]),
            ["lidar"],
            "numeric",
        ),
        ("no camera", make_llm(excluded=["camera"]), ["gps"], "numeric"),
        ("do not use GPS", make_llm("ruled out", inputs=["GPS"]), None, "image"),
        ("nice camera", make_llm("only mentioned", inputs=["camera"]), ["gps"], "numeric"),
        ("no GPS", make_llm(excluded=["GPS"]), None, "image"),
        ("use the logs", make_llm("to be used", None, inputs=["logs"]), ["gps"], "numeric"),
    ],
)
def test_analyse_adds_replaces_and_excludes_sensors(text, llm, sensors, data_format):
    task, _ = analyse(llm, text, KNOWN_TASK)
    changes = {"sensors": sensors, "data_format": data_format}
    assert dump_fields(task) == dump_fields(KNOWN_TASK) | changes | {
        "avoided": None if sensors else ["gps"]
    }


@pytest.mark.parametrize("goal", ["blockage", "trajectory", "track", "control"])
def test_non_beam_goals_require_only_data_path(goal):
    assert Task(goal=goal).missing == ["data_path"]
    assert Task(goal=goal, data_path="street").missing == []


def test_radar_task_does_not_require_uav_count():
    task = Task(data_path="street", sensors=["camera", "radar"], data_format="multi")
    assert task.missing == ["label", "accuracy"]


def test_handover_request_is_complete_without_count_label_or_accuracy():
    llm = make_llm(
        "to be used", "to be used", job="hand over", data="street_dir", inputs=["LiDAR", "radar"]
    )
    task, _ = analyse(llm, "Watch for blockages in street_dir from LiDAR and radar, and hand over")
    assert (task.goal, task.sensors, task.missing) == ("control", ["lidar", "radar"], [])


def test_excluded_sensors_accumulate_until_sensors_are_selected():
    task = Task(goal="blockage", data_path="street")
    for sensor in ("lidar", "gps"):
        task, _ = analyse(make_llm(excluded=[sensor]), f"no {sensor}", task)
    assert (task.avoided, task.sensors, task.data_format) == (["gps", "lidar"], None, None)
    task, _ = analyse(make_llm("all", inputs=["all sensors"]), "all sensors", task)
    assert (task.avoided, task.sensors, task.data_format) == (None, None, "multi")


def test_goal_change_to_blockage_clears_target_and_label():
    task, _ = analyse(ScriptedLlm(), '{"goal": "blockage"}', KNOWN_TASK)
    assert (task.accuracy, task.top_k, task.label) == (None, None, None)
    assert (task.data_path, task.sensors) == (KNOWN_TASK.data_path, KNOWN_TASK.sensors)
    assert analyse(ScriptedLlm(), '{"goal": "beam"}', KNOWN_TASK)[0].accuracy == KNOWN_TASK.accuracy


@pytest.mark.parametrize(("goal", "budget", "top_k"), [("track", 5, None), ("beam", None, 5)])
def test_probe_count_is_budget_in_tracking_and_otherwise_top_k(goal, budget, top_k):
    task, _ = analyse(make_llm(probes="5 beams"), "allow 5 beams", Task(goal=goal))
    assert (task.goal, task.budget, task.top_k) == (goal, budget, top_k)


def test_json_with_other_keys_is_read_by_llm():
    llm = make_llm(drones="4", data="my logs/a", accuracy="0.9")
    text = json.dumps({"fleet": {"size": 4}, "source": "my logs/a", "accuracy": 0.9})
    task, _ = analyse(llm, text)
    assert (task.uav_count, task.data_path, task.accuracy) == (4, "my logs/a", 0.9)
    assert llm.calls[0][0][-1].content == 'fleet size: 4\nsource: "my logs/a"\naccuracy: 0.9'


def test_json_request_skips_llm():
    task, steps = analyse(ScriptedLlm(), KNOWN_TASK.model_dump_json())
    assert (dump_fields(task), steps) == (dump_fields(KNOWN_TASK), [])


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({"top_k": 5, "label": None}, {"top_k": 5}),
        ({"data_format": "image"}, {"data_format": "image", "sensors": None}),
        ({"sensors": ["camera"]}, {"data_format": "image", "sensors": ["camera"]}),
    ],
)
def test_json_request_merges_into_known_task(given, changes):
    task, _ = analyse(ScriptedLlm(), json.dumps(given), KNOWN_TASK)
    assert dump_fields(task) == dump_fields(KNOWN_TASK) | changes


@pytest.mark.parametrize(
    ("text", "field", "words"),
    [
        (" \n", "request", "empty"),
        ("x" * (MAX_REQUEST_CHARS + 1), "request", str(MAX_REQUEST_CHARS)),
        ('{"accuracy": 90}', "accuracy", "such as 0.9"),
        ('{"uav_count": true}', "uav_count", "integer"),
    ],
    ids=["empty", "long", "range", "type"],
)
def test_invalid_request_error_names_cause_and_field(text, field, words):
    with pytest.raises(BoresightError, match=words) as caught:
        analyse(ScriptedLlm(), text)
    assert caught.value.field == field


@pytest.mark.parametrize("task", [Task(), KNOWN_TASK])
def test_task_serialization_round_trips(task):
    assert Task.model_validate(task.model_dump()) == task
    assert json.loads(task.model_dump_json())["missing"] == task.missing


@pytest.mark.parametrize(
    "prompt",
    [
        *("task/quotations", "task/values", "planning/planner", "assessment/review"),
        *("conversation/agent", "conversation/reply"),
    ],
)
def test_prompt_examples_match_engine_json_format(prompt):
    replies = [turn.content for turn in load_examples(prompt)[2::2]]
    assert len(replies) > 1
    assert replies == [json.dumps(json.loads(reply), ensure_ascii=False) for reply in replies]
