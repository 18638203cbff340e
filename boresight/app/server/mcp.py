"""The tools over the Model Context Protocol, on its official SDK."""

import json
import time
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from boresight.app.server.responses import dispatch_tool, wait_for_job
from boresight.errors import BoresightError
from boresight.tools.endpoint import ToolEndpoint
from boresight.tools.service import Service, ToolResponse

DEFAULT_WAIT_S = 45.0  # many clients time out after a minute
_PROGRESS_INTERVAL_S = 2.0
_INSTRUCTIONS = (
    "Millimetre-wave beam prediction. Find data with datasets, look at it with inspect, then train "
    "and predict; or give the whole request to ask. Paths are on the server."
)


def create_mcp_server(service: Service, tools: str = "") -> Server[Any]:
    """Return the SDK's low-level server, as the registry already has schemas and validation.

    It lists the tools and profiles named in the URL's query or in `tools`, or the default ones.
    """

    async def list_tools(context: ServerRequestContext[Any], params: Any) -> types.ListToolsResult:
        names = context.request.query_params.get("tools", tools) if context.request else tools
        try:
            return types.ListToolsResult(
                tools=[_to_mcp_tool(entry) for entry in service.select_endpoints(names)]
            )
        except BoresightError as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from error

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        arguments = params.arguments or {}
        response = await dispatch_tool(service, params.name, arguments, 0)
        if arguments.get("wait_s") is None:
            response = await _wait_with_progress(service, response, context)
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=json.dumps(response.body))],
            structured_content=response.body,
            is_error=response.error is not None,
        )

    def get_schema(name: str) -> dict[str, Any] | None:
        return service.endpoints[name].parameters if name in service.endpoints else None

    server: Server[Any] = Server(
        "boresight",
        version=version("boresight"),
        instructions=_INSTRUCTIONS,
        get_tool_input_schema=get_schema,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    server.middleware.clear()  # it contains only OpenTelemetry's
    return server


async def serve_stdio(service: Service, tools: str) -> None:
    service.select_endpoints(tools)  # reject unknown tool names before a client connects
    server = create_mcp_server(service, tools)
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


async def _wait_with_progress(
    service: Service, response: ToolResponse, context: ServerRequestContext[Any]
) -> ToolResponse:
    started_s = time.monotonic()
    while (
        response.job
        and response.is_pending
        and (elapsed_s := time.monotonic() - started_s) < DEFAULT_WAIT_S
    ):
        job = response.job
        # MCP requires monotonic progress, but each stage of a job restarts from 0.
        await context.session.report_progress(elapsed_s, None, str(job.progress or job.state))
        response = ToolResponse.from_job(await wait_for_job(service, job.id, _PROGRESS_INTERVAL_S))
        if service.jobs.runner.stopped.is_set():
            break
    return response


def _to_mcp_tool(endpoint: ToolEndpoint) -> types.Tool:
    return types.Tool(
        name=endpoint.tool.name,
        description=endpoint.description,
        input_schema=endpoint.parameters,
        output_schema=endpoint.output_schema,
        annotations=types.ToolAnnotations(
            read_only_hint=not endpoint.tool.changes_state,
            open_world_hint=endpoint.tool.name == "web_search",
        ),
    )
