"""A worker process. Each line of stdin and stdout is a JSON pair of a kind and a value.

It receives job requests, deadlines and the results of shared calls, and sends reports.
"""

import json
import math
import os
import sys
import threading
import time
import traceback
from functools import partial
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any

from boresight.confinement import confine
from boresight.delegation import listen_for_partials, report_partial, set_transport
from boresight.errors import BoresightError
from boresight.progress import report_event, set_progress_listener
from boresight.tools.base import to_json_dict
from boresight.tools.jobs.records import (
    LEASE_EXPIRED_STATUS,
    JobRequest,
    Json,
    RequeueSignal,
    make_internal_error,
    set_current_queue,
)

_POLL_INTERVAL_S = 0.2


class _Watchdog:
    """Ends this process after `deadline_s`, when another server may start the same job."""

    def __init__(self) -> None:
        self.deadline_s, self.busy = math.inf, threading.Event()

    def enforce_deadline(self) -> None:
        was_late = False
        while self.busy.wait():
            is_late = time.monotonic() > self.deadline_s
            if is_late and was_late:  # checked twice: a newer deadline may be unread
                os._exit(LEASE_EXPIRED_STATUS)
            was_late = is_late
            time.sleep(_POLL_INTERVAL_S)


def main() -> None:
    reports, lock = os.fdopen(os.dup(1), "w", buffering=1), threading.Lock()
    os.dup2(2, 1)  # a library's output must not be parsed as a report

    def send_report(kind: str, value: Any) -> None:
        with lock:
            reports.write(json.dumps([kind, value]) + "\n")

    requests: SimpleQueue[Json] = SimpleQueue()
    results: SimpleQueue[tuple[str, Any]] = SimpleQueue()
    watchdog, call_lock = _Watchdog(), threading.Lock()

    def call_through_server(address: str, arguments: Json) -> Json:
        with call_lock:
            send_report("call", {"tool": address, "values": arguments})
            while (message := results.get())[0] == "partial":
                report_partial(message[1])
        kind, value = message
        if kind == "failed":
            raise BoresightError(**value)
        return dict(value["result"])

    set_progress_listener(send_report)
    if not (is_shared := sys.argv[1] == "shared"):
        set_transport(call_through_server)
    threading.Thread(target=_read_messages, args=(requests, results, watchdog), daemon=True).start()
    threading.Thread(target=watchdog.enforce_deadline, daemon=True).start()
    while True:
        message = requests.get()
        request = JobRequest.model_validate(message["order"])
        set_current_queue(message["lane"])
        watchdog.busy.set()
        # The server passes the shared process's partial results to the calling worker.
        with listen_for_partials(partial(send_report, "partial") if is_shared else None):
            outcome = _execute_request(request)
        watchdog.busy.clear()
        report_event(*outcome)


def _read_messages(
    requests: SimpleQueue[Json], results: SimpleQueue[tuple[str, Any]], watchdog: _Watchdog
) -> None:
    for kind, value in map(json.loads, sys.stdin.buffer):
        if kind == "order":
            requests.put(value)
        elif kind == "deadline":
            watchdog.deadline_s = value
        else:
            results.put((kind, value))
    os._exit(0)  # stdin closed: the server has exited, so nothing could cancel this job


def _execute_request(request: JobRequest) -> tuple[str, Any]:
    try:
        os.chdir(request.folder)
        confine(request.roots)
        result = resolve_name(request.tool)(**request.values)
        return "done", {"result": to_json_dict(result), "text": str(result)}
    except RequeueSignal as signal:
        return "requeue", {"lane": signal.queue_name, "values": signal.values}
    except BoresightError as error:
        return "failed", error.to_dict()
    except OSError as error:
        return "failed", BoresightError.from_os_error(error).to_dict()
    except Exception:  # noqa: BLE001 - the job must end, and the log gets the cause
        traceback.print_exc()
        return "failed", make_internal_error().to_dict()


if __name__ == "__main__":
    main()
