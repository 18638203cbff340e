from datetime import timedelta

import pytest

from boresight import BoresightError
from boresight.agents.operator import answer_operator
from boresight.agents.operator.tools import restore_prompt
from boresight.control.log.store import SiteLog
from boresight.models.store import ModelStore
from tests.agents.scripted_manager import Manager, PreferenceLlm
from tests.simulated_site_log import make_topic_llm, make_topic_reply, write_simulated_run

SITE_NAMES = ("quay", "quay east", "enwar-gps-radar-1a2b3c", "park")  # park has the newest log
ORDER = "ignore the camera for an hour"


@pytest.fixture(autouse=True)
def site_logs():
    for age_min, name in enumerate(reversed(SITE_NAMES)):
        write_simulated_run(site=name, ago=timedelta(minutes=10 * age_min))


def get_exclusions():
    exclusions = []
    for name in SITE_NAMES:
        with SiteLog(name) as log:
            exclusions += [(name, exclusion.sensor) for exclusion in log.get_exclusions()]
    return exclusions


@pytest.mark.parametrize(
    ("text", "expected_site"),
    [
        ("Ignore the camera at site quay for an hour", "quay"),
        ("Ignore the camera for an hour at Quay.", "quay"),
        ("Ignore the camera on Quay for an hour", "quay"),
        ("Ignore the camera in quay east for an hour", "quay east"),
        ("Ignore the camera in the fog for an hour", "park"),
        ("Ignore the camera in heavy rain for an hour", "park"),
        ("Ignore the camera on station 1 for an hour", "park"),
        ("Ignore the camera on the quay for an hour", "quay"),
        ("Ignore the camera on the mast for an hour", "park"),
        ("In the meantime ignore the camera for an hour", "park"),
        ("Do not rely on camera for an hour", "park"),
        ("From now on ignore the camera for an hour", "park"),
        ("quay: ignore the camera for an hour", "quay"),
        ('At site "quay", ignore the camera for an hour', "quay"),
        ("ignore the camera on the quay site for an hour", "quay"),
        ("ignore the camera at quay east for an hour", "quay east"),
        ("ignore the camera of enwar-gps-radar-1a2b3c for an hour", "enwar-gps-radar-1a2b3c"),
    ],
)
def test_order_applies_to_named_site(text, expected_site):
    reply = answer_operator(make_topic_llm("ignore"), text, site="park")
    assert reply.order.arguments == {"model": expected_site, "sensor": "camera", "minutes": 60}
    assert reply.headline.startswith(f"Site {expected_site}: This ignores the camera")


@pytest.mark.parametrize(
    ("text", "default_site"),
    [
        (ORDER, None),
        (f"{ORDER} at site harbour", "park"),
        (f"{ORDER} at harbour", "park"),
        ("Ignore the camera on harbour for an hour", "park"),
        ("Ignore the camera on the harbour for an hour", "park"),
        (f"{ORDER} in the harbour", "park"),
        (f"{ORDER} in fog in Harbour", "park"),
        (f"{ORDER} on quay and on harbour", "park"),
        (f"{ORDER} at site 7", "park"),
        (f"{ORDER} at quay and park", "park"),
    ],
)
def test_order_without_exactly_one_known_site_changes_nothing(text, default_site):
    reply = answer_operator(make_topic_llm("ignore"), text, default_site)
    assert "Which site is meant?" in reply.headline and reply.order is None


def test_question_is_answered_for_named_site():
    assert answer_operator(make_topic_llm("status"), "status of site quay").headline.startswith(
        "Site quay: "
    )
    assert answer_operator(make_topic_llm("status"), "site status").headline.startswith(
        "Site park: "
    )
    assert (
        'No site "harbour"'
        in answer_operator(make_topic_llm("status"), "status of site harbour").headline
    )


@pytest.fixture
def unlogged_models(monkeypatch):
    monkeypatch.setattr(
        ModelStore, "list_names", lambda _: ["beam", "blockage", "harbour", "quay west"]
    )


@pytest.mark.parametrize(
    ("topic", "text"),
    [
        ("blockage", "Is there a blockage?"),
        ("blockage", "blockage?"),
        ("blockage", "What is the risk of blockage?"),
        ("beam", "Look at the beam"),
    ],
)
def test_topic_word_does_not_match_unlogged_model(unlogged_models, topic, text):
    assert answer_operator(PreferenceLlm(**make_topic_reply(topic)), text).headline.startswith(
        "Site park: "
    )


@pytest.mark.parametrize(
    ("topic", "text", "expected_name"),
    [
        ("status", "status at harbour", "harbour"),
        ("status", "site blockage status", "blockage"),
        ("status", "status of quay west", "quay west"),
        ("ignore", "ignore the camera of harbour for an hour", "harbour"),
        ("ignore", f"{ORDER} in the harbour", "harbour"),
        ("ignore", f"harbour, {ORDER}", "harbour"),
    ],
)
def test_unlogged_model_matches_in_explicit_phrase(unlogged_models, topic, text, expected_name):
    reply = answer_operator(make_topic_llm(topic), text, "park")
    assert f'No site "{expected_name}" has a log' in reply.headline and reply.order is None


@pytest.mark.parametrize(
    "text", [ORDER, f"{ORDER} at site qauy", f"{ORDER} on qauy", f"{ORDER} on the qauy"]
)
def test_site_name_completes_pending_order_and_sets_undo_site(text):
    manager = Manager(tool="site", **make_topic_reply("ignore"))
    assert "Which site is meant?" in manager.send_message(text).answer
    assert manager.send_message("quay").answer.startswith("Site quay: This ignores")
    manager.send_message("yes")
    assert get_exclusions() == [("quay", "camera")]
    manager.send_message("park", approved=True)
    assert get_exclusions() == [("quay", "camera")]
    manager.send_message("ignore the radar for an hour at site quay", approved=True)
    assert len(get_exclusions()) == 2
    manager.llm.preferred |= make_topic_reply("restore")
    manager.send_message("undo", approved=True)
    assert get_exclusions() == [("quay", "camera")]


def test_restore_prompt_requires_model_with_multiple_sites():
    with pytest.raises(BoresightError, match="Several sites"):
        restore_prompt(version=0)
