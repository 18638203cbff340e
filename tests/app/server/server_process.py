"""A real `boresight serve` process on loopback."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil

BORESIGHT = str(Path(sys.executable).with_name("boresight"))
TOKEN = "a-token-for-tests"
AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
TIMEOUT_S = 600


@dataclass
class RunningServer:
    url: str
    root: Path
    home: Path
    log: Path
    process: psutil.Process
    http: httpx2.Client

    def post(self, tool, /, **arguments):
        return self.http.post(f"/v1/tools/{tool}", json=arguments)

    def call(self, tool, /, **arguments):
        reply = self.post(tool, **arguments)
        assert reply.is_success, reply.text
        return reply.json()

    def wait_for_progress(self, job):
        while not (status := self.call("job_status", job=job, wait_s=0.1))["progress"]:
            assert status["state"] in ("queued", "running"), status
        return status


def build_environment(home, **settings):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("BORESIGHT_")
    }
    overrides = {f"BORESIGHT_{name.upper()}": str(value) for name, value in settings.items()}
    return inherited | overrides | {"BORESIGHT_HOME": str(home)}


@contextmanager
def start_server(root, home, program=BORESIGHT, is_root_shared=True, **settings):
    """Start a server in `root`, which is its data root if `is_root_shared`."""
    command, log = [program, "serve", "--port", "0", "--json"], root.parent / "server.log"
    command += ["--data-root", "."] * is_root_shared
    with (
        log.open("a") as stderr,
        subprocess.Popen(
            command,
            cwd=root,
            env=build_environment(home, **settings),
            stdout=subprocess.PIPE,
            stderr=stderr,
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line, log.read_text()
            url = json.loads(line)["url"]
            with httpx2.Client(base_url=url, headers=AUTH_HEADERS, timeout=TIMEOUT_S) as http:
                yield RunningServer(url, root, home, log, psutil.Process(process.pid), http)
        finally:
            process.terminate()
