"""Two real servers on one PostgreSQL, each with a workspace of its own, as on two hosts."""

import shutil
from datetime import timedelta

import pytest

from boresight.control.log.store import SiteLog
from tests.app.server.server_process import TIMEOUT_S, start_server
from tests.app.stub_llm_server import start_mock_llm
from tests.control.log_records import create_recorder, write_steps
from tests.postgres import PASSWORD, wait_until

pytestmark = pytest.mark.full
LONG_JOB_ARGUMENTS = {
    "data": "flights.csv",
    "name": "endless",
    "family": "geometric",
    "epochs": 1000,
}


def test_two_servers_share_state_and_fail_over_jobs(shared_database, postgres, simulated, tmp_path):
    (root := tmp_path / "root").mkdir()
    shutil.copy(simulated(600), root / "flights.csv")
    with start_mock_llm() as llm:
        settings = {"database_url": shared_database, "llm_url": llm.url, "job_lease_s": 20}
        with (
            start_server(root, tmp_path / "a", **settings) as a,
            start_server(root, tmp_path / "b", **settings) as b,
        ):
            request = {"text": '{"uav_count": 2}', "until": "task", "idempotency_key": "once"}
            first = a.call("ask", **request)
            assert b.call("ask", **request) == first
            task = b.call("ask", text='{"top_k": 3}', until="task", thread=first["thread"])["task"]
            assert (task["uav_count"], task["top_k"]) == (2, 3)

            write_steps(loop := create_recorder(), [{}] * 3)
            assert a.call("site_status", model="site")["latest"]["number"] == 3
            b.call("ignore_sensor", model="site", sensor="camera")
            (exclusion,) = wait_until(loop.get_exclusions)
            assert exclusion.sensor == "camera" and exclusion.until - exclusion.since > timedelta(
                minutes=59
            )
            loop.close()

            with postgres.simulate_outage():
                response = b.post("job_list")
                assert response.status_code == 503 and PASSWORD not in response.text
            job = a.call("train", **LONG_JOB_ARGUMENTS, wait_s=0)["job"]
            assert b.wait_for_progress(job)["attempts"] == 1
            a.process.kill()
            wait_until(lambda: b.call("job_status", job=job, wait_s=1)["attempts"] == 2)
            b.call("job_cancel", job=job)
            assert b.call("job_status", job=job, wait_s=TIMEOUT_S)["state"] == "cancelled"

    assert SiteLog.list_sites() == ["site"] and not list(tmp_path.rglob("*.sqlite"))
    assert PASSWORD not in a.log.read_text() + str(postgres.execute("TABLE boresight.jobs"))
    assert "Traceback" not in a.log.read_text()
