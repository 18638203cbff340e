"""Dispatch of external tool calls by name, identical for every interface."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from boresight.errors import BoresightError, find_closest
from boresight.tools.base import to_json_dict, validate_arguments
from boresight.tools.data import DataArguments
from boresight.tools.endpoint import JobOptions, MainFields, ToolEndpoint
from boresight.tools.jobs.queue import JobQueue
from boresight.tools.jobs.records import Job, Json, make_internal_error
from boresight.tools.streaming.control import LiveControl
from boresight.tools.streaming.tracking import (
    create_fleet_tools,
    create_forecast_tools,
    create_tracker_tools,
)

_MAX_CONCURRENT_READS = 4  # each table is held in the server's memory
_log = logging.getLogger(__name__)


class ToolResponse(NamedTuple):
    body: Json
    error: BoresightError | None = None
    job: Job | None = None

    @classmethod
    def from_error(cls, error: BoresightError, job: Job | None = None) -> Self:
        job_ids = {"job": job.id, "thread": job.thread} if job else {}
        return cls({"error": error.to_dict(), **job_ids}, error, job)

    @classmethod
    def from_job(cls, job: Job) -> Self:
        if job.error:
            return cls.from_error(BoresightError(**dict(job.error)), job)
        if job.state == "cancelled":
            message, fix = f"Job {job.id} was cancelled.", "Call again, with a new key if any."
            return cls.from_error(BoresightError("cancelled", message, fix), job)
        body = to_json_dict(job) if job.result is None else job.result
        return cls(body | {"job": job.id}, job=job)

    @property
    def is_pending(self) -> bool:
        return self.job is not None and not self.job.finished


class Service:
    """The tool dispatcher. As a context manager it runs jobs, and closes control loops on exit."""

    def __init__(
        self,
        endpoints: Iterable[ToolEndpoint],
        default_tools: Mapping[str, MainFields] | None = None,
        profiles: Mapping[str, str] | None = None,
    ) -> None:
        """default_tools: the default listing; None lists all. profiles: space-separated names."""
        self.jobs = JobQueue(self.get_endpoint)
        self._control = LiveControl()
        live_tools = [
            *create_forecast_tools(),
            *create_tracker_tools(),
            *create_fleet_tools(),
            *self._control.create_tools(),
        ]
        builtins = map(ToolEndpoint, [*live_tools, *self.jobs.create_tools()])
        self.endpoints = {e.tool.name: e for e in (*endpoints, *builtins)}
        all_endpoints = list(self.endpoints.values())
        default_endpoints = [
            replace(self.endpoints[name], main_fields=fields)
            for name, fields in (default_tools or {}).items()
        ]
        self.profiles = {
            "default": default_endpoints or all_endpoints,
            **{
                profile: [self.endpoints[name] for name in names.split()]
                for profile, names in (profiles or {}).items()
            },
            "all": all_endpoints,
        }
        self.live_tools = frozenset(tool.name for tool in live_tools)
        self._read_semaphore = threading.Semaphore(_MAX_CONCURRENT_READS)

    def __enter__(self) -> Self:
        self.jobs.runner.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.jobs.runner.stop()
        self._control.loops.end_all_sessions()

    def get_endpoint(self, name: str) -> ToolEndpoint:
        if name not in self.endpoints:
            suggestion = find_closest(name, self.endpoints)
            fix = (
                f'Did you mean "{suggestion}"?'
                if suggestion
                else "List the tools with the profile all."
            )
            raise BoresightError("unknown_tool", f"There is no tool {name[:60]!r}.", fix, "name")
        return self.endpoints[name]

    def select_endpoints(self, names: str = "") -> list[ToolEndpoint]:
        """Return the tools and profiles in the comma-separated `names`, by default "default".

        The job tools are added if needed. A tool that is selected twice gets its complete schema.
        """
        selected: dict[str, ToolEndpoint] = {}
        for name in names.replace(",", " ").split() or ["default"]:
            if name not in self.profiles and name not in self.endpoints:
                closest = find_closest(name, [*self.profiles, *self.endpoints])
                fix = f'Did you mean "{closest}"? ' * bool(closest)
                fix += f"The profiles are {', '.join(self.profiles)}."
                message = f"There is no tool or profile {name[:60]!r}."
                raise BoresightError("unknown_tool", message, fix, "tools")
            for endpoint in self.profiles.get(name) or [self.endpoints[name]]:
                if endpoint.tool.name not in selected or not endpoint.main_fields:
                    selected[endpoint.tool.name] = endpoint
        if any(endpoint.queue_name for endpoint in selected.values()):
            for name in ("job_status", "job_cancel"):
                selected.setdefault(name, self.endpoints[name])
        return list(selected.values())

    def call(self, name: str, arguments: Mapping[str, Any]) -> Json:
        """Return the tool's result. Waits without timeout unless `arguments` has `wait_s`."""
        response = self.handle_call(name, arguments, float("inf"))
        if response.error:
            raise response.error
        return response.body

    def handle_call(
        self, name: str, arguments: Mapping[str, Any], default_wait_s: float
    ) -> ToolResponse:
        """Return the result, the unfinished job, or the error. Never raises."""
        start_s = time.perf_counter()
        try:
            response = self._execute_call(self.get_endpoint(name), arguments, default_wait_s)
        except BoresightError as error:
            response = ToolResponse.from_error(error)
        except Exception:  # noqa: BLE001 - the caller gets a code, and the log the cause
            _log.exception("tool_crashed", extra={"tool": name})
            response = ToolResponse.from_error(make_internal_error())
        outcome = {
            "job": response.job and response.job.id,
            "error": response.error and response.error.code,
        }
        elapsed_ms = round(1000 * (time.perf_counter() - start_s), 1)
        level = logging.DEBUG if name in self.live_tools and not response.error else logging.INFO
        _log.log(level, "tool", extra={"tool": name[:60], "ms": elapsed_ms, **outcome})
        return response

    def _execute_call(
        self, endpoint: ToolEndpoint, arguments: Mapping[str, Any], default_wait_s: float
    ) -> ToolResponse:
        if endpoint.queue_name is None:
            if not isinstance(endpoint.parse_arguments(arguments), DataArguments):
                return ToolResponse(to_json_dict(endpoint.tool(**arguments)))
            with self._read_semaphore:
                return ToolResponse(to_json_dict(endpoint.tool(**arguments)))
        options = validate_arguments(JobOptions, arguments)
        values = {
            key: value for key, value in arguments.items() if key not in JobOptions.model_fields
        }
        job = self.jobs.submit(endpoint.tool.name, values, options.idempotency_key)
        wait_s = default_wait_s if options.wait_s is None else options.wait_s
        return ToolResponse.from_job(self.jobs.wait(job.id, wait_s))
