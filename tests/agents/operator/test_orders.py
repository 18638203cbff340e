from datetime import timedelta

import pytest

from boresight.agents.chat.catalog import CHAT_TOOLS
from boresight.agents.operator import answer_operator, orders
from boresight.control.log.store import SiteLog
from boresight.errors import BoresightError
from boresight.tools.site.step_context import StepContext
from tests.simulated_site_log import make_topic_llm, write_simulated_run


@pytest.fixture(autouse=True)
def site():
    write_simulated_run()


def apply_order(order, text):
    """Call the handler `order` as if the LLM had classified `text` as that order."""
    with SiteLog("street") as log:
        return order(StepContext.from_log(log), text)


def get_exclusion_minutes():
    with SiteLog("street") as log:
        return {
            o.sensor: round((o.until - o.since) / timedelta(minutes=1))
            for o in log.get_exclusions()
        }


def send_order(topic, text):
    """Return the reply to `text`, after running its order as an approval would."""
    reply = answer_operator(make_topic_llm(topic), text)
    if reply.order:
        CHAT_TOOLS[reply.order.tool].tool(**reply.order.arguments)
    return reply


def test_exclusion_has_expiry_and_can_be_undone():
    assert answer_operator(make_topic_llm("ignore"), "ignore the camera for an hour").order
    assert get_exclusion_minutes() == {}
    reply = send_order("ignore", "ignore the camera for an hour")
    assert get_exclusion_minutes() == {"camera": 60}
    assert "60 min" in reply.headline and "use the camera again" in reply.headline
    send_order("ignore", "Don't use the LiDAR or radar for 20 min.")
    assert get_exclusion_minutes() == {"camera": 60, "lidar": 20, "radar": 20}
    assert "No sensor is left" in send_order("ignore", "drop gps for 2 hours").headline
    send_order("restore", "undo")
    send_order("restore", "stop ignoring the radar")
    assert get_exclusion_minutes() == {"camera": 60, "lidar": 20}
    assert "No such order" in send_order("restore", "use the radar again").headline


@pytest.mark.parametrize(
    "text",
    [
        "ignore the camera",
        "ignore it for an hour",
        "ignore sweeps for an hour",
        "don't ignore the camera for an hour",
        "stop ignoring the camera for an hour",
        "why did you ignore the camera for an hour?",
        "ignore the camera for an hour and use the radar",
        "ignore everything but the radar for an hour",
        "ignore the camera for an hour if it rains",
        "ignore the camera for an hour from 18:00",
        "the camera was foggy for an hour",
        "the camera dropped out for an hour",
    ],
)
def test_exclude_sensors_rejects_ambiguous_text(text):
    reply = apply_order(orders.exclude_sensors, text)
    assert reply.unclear and reply.order is None


@pytest.mark.parametrize(
    "text", ["do not use the camera again", "ignore the camera again", "is the camera back?"]
)
def test_restore_sensors_rejects_ambiguous_text(text):
    send_order("ignore", "ignore the camera for an hour")
    reply = apply_order(orders.restore_sensors, text)
    assert reply.unclear and reply.order is None


def test_exclusion_rejects_duration_over_30_days():
    with pytest.raises(BoresightError, match="30 days"):
        send_order("ignore", "ignore the camera for 5 weeks")
