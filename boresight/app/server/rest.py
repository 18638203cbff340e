"""The REST API: tools, jobs, uploads, downloads, and the lazily built OpenAPI document."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
from fastapi import APIRouter, FastAPI, Request
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, Field, TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from pydantic_core import from_json
from starlette.responses import FileResponse, JSONResponse, Response

from boresight.app.server.middleware import UPLOADS_PATH
from boresight.app.server.responses import dispatch_tool, to_http_response
from boresight.confinement import resolve_readable
from boresight.errors import BoresightError
from boresight.tools.endpoint import ToolEndpoint
from boresight.tools.jobs.queue import JobList
from boresight.tools.jobs.records import Job, Problem
from boresight.tools.outputs import is_result
from boresight.tools.service import Service
from boresight.tools.uploads import (
    Upload,
    get_upload_directory,
    require_uploadable,
    sanitize_filename,
    store_upload,
)

DEFAULT_WAIT_S = 600.0


def create_rest_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health", tags=["server"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/v1/tools", tags=["server"])
    async def list_tools(tools: str = "") -> Response:
        """The default tools as OpenAI function schemas, or the tools and profiles in `tools`."""
        return JSONResponse(
            [endpoint.openai_schema for endpoint in service.select_endpoints(tools)]
        )

    @router.get("/v1/profiles", tags=["server"])
    async def list_profiles() -> dict[str, list[str]]:
        """The names of each profile's tools."""
        return {
            profile: [endpoint.tool.name for endpoint in endpoints]
            for profile, endpoints in service.profiles.items()
        }

    @router.post("/v1/tools/{name}", include_in_schema=False)  # build_openapi lists each tool
    async def call_tool(name: str, request: Request) -> Response:
        endpoint, arguments = service.get_endpoint(name), _parse_arguments(await request.body())
        if endpoint.queue_name and (key := request.headers.get("idempotency-key")):
            arguments.setdefault("idempotency_key", key)
        is_async = "respond-async" in request.headers.get("prefer", "")
        return to_http_response(
            await dispatch_tool(service, name, arguments, 0 if is_async else DEFAULT_WAIT_S)
        )

    @router.get("/v1/jobs", tags=["jobs"], response_model=JobList)
    async def list_jobs(
        limit: int = 20, tool: str | None = None, thread: str | None = None
    ) -> Response:
        arguments = {"limit": limit, "tool": tool, "thread": thread}
        return to_http_response(await dispatch_tool(service, "job_list", arguments, 0))

    @router.get("/v1/jobs/{job}", tags=["jobs"], response_model=Job)
    async def follow_job(job: str, wait_s: float = 0) -> Response:
        return to_http_response(
            await dispatch_tool(service, "job_status", {"job": job, "wait_s": wait_s}, 0)
        )

    @router.delete("/v1/jobs/{job}", tags=["jobs"], response_model=Job)
    async def cancel_job(job: str) -> Response:
        return to_http_response(await dispatch_tool(service, "job_cancel", {"job": job}, 0))

    return router


def _parse_arguments(body: bytes) -> dict[str, Any]:
    """Parse JSON of any Content-Type, as `curl -d` sends a form's. The Origin check stops CSRF."""
    fix = 'Send the arguments as a JSON object, such as {"data": "flights.csv"}.'
    try:
        arguments = from_json(body.strip() or b"{}", allow_inf_nan=False)
    except ValueError as error:
        raise BoresightError("bad_json", f"The body is not JSON: {error}.", fix) from error
    if not isinstance(arguments, dict):
        raise BoresightError("bad_json", "The body is not an object.", fix)
    return arguments


_BINARY_CONTENT = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
# A report contains user-supplied text, so it may run no script and load no resource.
_SANDBOX_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_UPLOAD_LIMITER = anyio.CapacityLimiter(4)
router = APIRouter(tags=["files"])


@router.post(
    UPLOADS_PATH, openapi_extra={"requestBody": {"required": True, "content": _BINARY_CONTENT}}
)
async def upload(name: str, request: Request, dataset: str | None = None) -> Upload:
    """Store a table, a document or a zip. The body is the file itself.

    Files that are sent with the same `dataset` name form one recording.
    """
    sanitize_filename(name)
    require_uploadable(int(request.headers.get("content-length", 0)))
    if request.headers.get("content-type", "").startswith("multipart/"):
        fix = "Send the file as the body: curl --data-binary @FILE."
        raise BoresightError("bad_upload", "The body is a form.", fix, "file")
    async with _UPLOAD_LIMITER:
        with TemporaryDirectory(prefix=".", dir=get_upload_directory()) as temp_directory:
            path, size_bytes = Path(temp_directory) / "body", 0
            async with await anyio.open_file(path, "wb") as file:
                async for chunk in request.stream():
                    previous_bytes, size_bytes = size_bytes, size_bytes + len(chunk)
                    if size_bytes >> 20 != previous_bytes >> 20:  # chunked bodies have no length
                        require_uploadable(size_bytes)
                    await file.write(chunk)
            return await anyio.to_thread.run_sync(store_upload, path, name, dataset)


@router.get("/v1/files", response_class=FileResponse)
def download(path: str) -> FileResponse:
    """A file that a tool wrote, by the path in its result."""
    resolved = resolve_readable(path, "path")
    if not (is_result(resolved) and resolved.is_file()):
        message, fix = f"{path[:200]!r} is not a result.", "Give a path that a tool returned."
        raise BoresightError("unknown_file", message, fix, "path")
    return FileResponse(
        resolved,
        headers={"Content-Security-Policy": _SANDBOX_POLICY, "Cache-Control": "no-cache"},
        filename=resolved.name,
        content_disposition_type="inline" if resolved.suffix in (".html", ".png") else "attachment",
    )


_SCHEMA_MODE: JsonSchemaMode = "serialization"
_SCHEMA_PREFIX = "tools."  # avoids collisions with FastAPI's schema names


class Failure(BaseModel):
    error: Problem
    job: str | None = Field(None, description="The job that failed, if there was one.")
    thread: str | None = None


def build_openapi(app: FastAPI, service: Service) -> dict[str, Any]:
    spec = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    types = {name: endpoint.result_type for name, endpoint in service.endpoints.items()}
    types |= {"Job": Job, "Failure": Failure}
    by_key, definitions = TypeAdapter.json_schemas(
        [(name, _SCHEMA_MODE, TypeAdapter(value)) for name, value in types.items()],
        ref_template=f"#/components/schemas/{_SCHEMA_PREFIX}{{model}}",
    )
    schemas = {name: schema for (name, _), schema in by_key.items()}
    failure = _build_json_body("A stable code, the field at fault and the fix.", schemas["Failure"])
    for name, endpoint in service.endpoints.items():
        spec["paths"][f"/v1/tools/{name}"] = {"post": _build_operation(endpoint, schemas)}
    for operations in spec["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's error format is never sent
            operation["responses"]["default"] = failure
    components = spec["components"]
    components["schemas"] |= {
        _SCHEMA_PREFIX + name: value for name, value in definitions["$defs"].items()
    }
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return spec | {"security": [{}, {"token": []}]}


def _build_operation(endpoint: ToolEndpoint, schemas: dict[str, Any]) -> dict[str, Any]:
    responses = {"200": _build_json_body("The result.", schemas[endpoint.tool.name])}
    if endpoint.queue_name:
        responses["202"] = _build_json_body("The job, which is still under way.", schemas["Job"])
    return {
        "operationId": endpoint.tool.name,
        "tags": ["tools"],
        "summary": endpoint.description.partition(". ")[0],
        "description": endpoint.description,
        "requestBody": _build_json_body("The arguments.", endpoint.parameters),
        "responses": responses,
    }


def _build_json_body(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
