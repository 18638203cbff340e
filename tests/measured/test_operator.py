"""An operator's questions through `boresight ask`'s graph, on the configured LLM."""

from datetime import timedelta

import pytest

from boresight.agents.conversation import create_thread_id, run_turn
from boresight.agents.memory.site import SiteMemory
from boresight.agents.operator.priming import prime_prompt, select_diverse_steps
from boresight.agents.state import AgentModels, Turn
from boresight.control.log.store import SiteLog
from boresight.control.log.writer import StepRecorder
from boresight.settings import Settings
from boresight.tools.site.step_context import StepContext
from tests.simulated_site_log import write_simulated_run

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def llms():
    return AgentModels.connect(Settings())


@pytest.mark.parametrize("typed", [str.lower, str.capitalize])
def test_operator_answers_standard_questions(llms, typed):
    handover_time = write_simulated_run("long blocked", timedelta(hours=1))[-1].at.astimezone()
    write_simulated_run(camera="fog")
    expected = {
        "site status": "The data is simulated",
        f"why did you hand over at {handover_time:%H:%M}?": "Handed over from station 1 to 2",
        "why did accuracy drop?": "the camera was out",
        "ignore the camera for an hour": "This ignores the camera",
        "undo": "will be used again",
        "shift summary": "1 handover, 1 blockage and 1 incident",
    }
    for question, expected_text in expected.items():
        answer = run_turn(typed(question), Turn(create_thread_id(), llms), is_new=True).answer
        assert expected_text in "\n".join((answer or "").splitlines()[:2]), question


def test_priming_reaches_threshold_and_fault_is_stored_in_memory(llms):
    write_simulated_run("long lead", camera="fog")
    with SiteLog("street") as log:
        StepRecorder(SiteLog("street"), log.get_runs()[-1], resume=True).close()
        primed = prime_prompt(llms.task, select_diverse_steps(StepContext.from_log(log), 2))
        (memory := SiteMemory(StepContext.from_log(log))).extract_facts(llms.task)
    print(primed, memory.extracted.facts)  # noqa: T201
    assert primed.reached
    assert "fog" in memory.extracted.facts[0]
