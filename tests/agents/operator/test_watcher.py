import json
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import boresight
from boresight.agents.operator import answer_operator
from boresight.agents.operator.watcher import Watcher
from boresight.control.controller import Controller
from boresight.control.log.store import SiteLog
from boresight.errors import BoresightError
from boresight.tools.site.findings import WITHHELD
from boresight.tools.site.log import ignore_sensor, restore_sensor
from tests.scripted_llm import ScriptedLlm
from tests.simulated_site_log import make_topic_llm, write_simulated_run


def make_watcher(llm=None):
    events = []
    return Watcher(SiteLog("street"), llm, events.append, run_perception=False), events


def get_event_texts(events, kind):
    return [event.text for event in events if event.kind == kind]


def test_watcher_emits_one_alarm_per_incident_across_restart():
    write_simulated_run(camera="fog")
    first, events = make_watcher()
    first.poll()
    first.poll()
    first.wait_for_reports()
    assert get_event_texts(events, "alarm") == ["The camera is degraded: fog."]
    assert "Sensor selection: Left out: camera" in get_event_texts(events, "report")[0]

    write_simulated_run(**dict.fromkeys(("gps", "camera", "lidar", "radar"), "missing"))
    second, events = make_watcher()
    second.poll()
    second.wait_for_reports()
    (alarm,) = get_event_texts(events, "alarm")
    assert alarm.startswith("No usable sensor")


def test_watcher_reports_new_handover_once_when_llm_is_unreachable():
    write_simulated_run("long lead", timedelta(hours=1))
    error = BoresightError("llm_unreachable", "No connection.", "Start it.")
    watcher, events = make_watcher(ScriptedLlm(error))
    write_simulated_run("long blocked")
    watcher.poll()
    watcher.poll()
    watcher.wait_for_reports()
    assert get_event_texts(events, "handover") == ["From station 1 to 2."]
    (report,) = get_event_texts(events, "report")
    assert "forecast blocked" in report and "llm_unreachable" in report


def test_watch_command_writes_one_json_line_per_event():
    write_simulated_run(radar="noise")
    command = [Path(sys.executable).with_name("boresight"), "watch", "--once", "--json"]
    process = subprocess.run([*command, "--no-llm", "--no-look"], capture_output=True, check=True)
    assert [json.loads(line)["kind"] for line in process.stdout.splitlines()] == ["alarm", "report"]


@pytest.fixture
def drive(street, street_bundle):
    """Return a function that steps the real loop over `rows`, omitting the given sensors."""
    passes = boresight.load(street).select(np.arange(24))
    with SiteLog("street") as log, Controller(street_bundle, log=log.path) as controller:

        def run_step(row, omitted):
            lat, lon = passes.origin.to_geodetic(passes.position_m[row, :2])
            sensors = passes.files.keys() - omitted
            frame = {passes.columns[s]: str(passes.files[s].paths[row]) for s in sensors}
            return controller.step(
                {"lat": float(lat), "lon": float(lon), **frame},
                lambda station, beams: {b: passes.power[row, station - 1, b - 1] for b in beams},
                time_s=0.3 * row,
            )

        yield lambda rows, *omitted: [run_step(row, set(omitted)) for row in rows]


def test_hung_llm_blocks_neither_loop_nor_alarms(drive):
    called, released = threading.Event(), threading.Event()

    def block_until_released(messages, schema):
        called.set()
        released.wait()
        raise BoresightError("llm_timeout", "No answer.", "Wait.")

    watcher, events = make_watcher(ScriptedLlm(*[block_until_released] * 9))
    drive(range(6), "camera")
    watcher.poll()
    assert called.wait(120)
    steps = drive(range(6, 24), "camera", "radar")
    watcher.poll()
    # The loop waits 50 ms for a locked log, and would record a deferred write in `fallbacks`.
    assert not any(step.fallbacks for step in steps)
    with SiteLog("street") as log:
        assert len(log.get_steps()) == 24
    assert any("radar is missing" in alarm for alarm in get_event_texts(events, "alarm"))
    assert not get_event_texts(events, "report")

    released.set()
    watcher.wait_for_reports()
    assert get_event_texts(events, "report") and not get_event_texts(events, "trouble")
    assert WITHHELD not in "".join(get_event_texts(events, "report"))


def test_exclusion_and_undo_apply_to_running_loop(drive):
    drive(range(2))
    order = answer_operator(make_topic_llm("ignore"), "ignore the camera for an hour").order
    ignore_sensor(**order.arguments)
    assert drive([2])[0].sensors["camera"].state == "excluded"
    restore_sensor(**answer_operator(make_topic_llm("restore"), "undo").order.arguments)
    assert drive([3])[0].sensors["camera"].state != "excluded"
