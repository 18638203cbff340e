"""The registry's tools as LangChain tools."""

import json
from typing import Any

from langchain_core.tools import StructuredTool, ToolException

from boresight.tools.endpoint import MAX_WAIT_S, ToolEndpoint
from boresight.tools.service import Service


def langchain_tools(service: Service, tools: str = "") -> list[StructuredTool]:
    """Return tools that give results as JSON text, and errors as messages for the LLM.

    tools: comma-separated names of tools and profiles; by default, the profile "default".
    """

    def wrap_endpoint(endpoint: ToolEndpoint) -> StructuredTool:
        def call_tool(**arguments: Any) -> str:
            response = service.handle_call(endpoint.tool.name, arguments, MAX_WAIT_S)
            if response.error:
                raise ToolException(json.dumps(response.body))
            return json.dumps(response.body)

        return StructuredTool(
            name=endpoint.tool.name,
            description=endpoint.description,
            args_schema=endpoint.parameters,
            metadata={"output_schema": endpoint.output_schema},
            func=call_tool,
            handle_tool_error=True,
        )

    return [wrap_endpoint(endpoint) for endpoint in service.select_endpoints(tools)]
