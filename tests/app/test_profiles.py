"""The tool listings: their size, names and output schemas."""

import json
from itertools import permutations

import anyio
import jsonschema
import pytest
from mcp import Client

from boresight import BoresightError
from boresight.app.registry import Registry
from boresight.app.server.mcp import create_mcp_server
from boresight.tools.base import to_json_dict
from boresight.tools.jobs.records import Job
from boresight.tools.service import ToolResponse

MAX_DEFAULT_BYTES = 15_000


@pytest.fixture
def service():
    return Registry()


def list_names(service, selection):
    return [endpoint.tool.name for endpoint in service.select_endpoints(selection)]


def test_default_listing_fits_its_budget_with_output_schemas(service):
    async def list_tools():
        async with Client(create_mcp_server(service)) as client:
            return (await client.list_tools()).tools

    tools = anyio.run(list_tools)
    listed = [tool.model_dump(mode="json", by_alias=True, exclude_none=True) for tool in tools]
    assert len(listed) == 15 and len(json.dumps(listed)) <= MAX_DEFAULT_BYTES
    for tool in listed:
        assert tool["outputSchema"]["properties"]
        assert set(tool["inputSchema"].get("required", ())) <= {*tool["inputSchema"]["properties"]}


def test_default_schemas_accept_unlisted_arguments(service):
    (train,) = (item for item in service.select_endpoints() if item.tool.name == "train")
    assert "seed" not in train.parameters["properties"]
    jsonschema.validate({"data": "a", "name": "a", "seed": 1, "wait_s": 0}, train.parameters)
    for selection in ("default,train", "train,default"):
        (train,) = (item for item in service.select_endpoints(selection) if not item.main_fields)
        assert "seed" in train.parameters["properties"]


def test_profiles_cover_every_tool_without_confusable_names(service):
    profiles = service.profiles.keys() - {"all"}
    assert not profiles & service.endpoints.keys()
    assert {name for p in profiles for name in list_names(service, p)} == service.endpoints.keys()
    for profile in profiles:
        words = [{w.rstrip("s") for w in name.split("_")} for name in list_names(service, profile)]
        assert [pair for pair in permutations(words, 2) if pair[0] <= pair[1]] == []


def test_unknown_profile_lists_the_profiles(service):
    with pytest.raises(BoresightError, match=r'"analysis"\? The profiles are default, data'):
        service.select_endpoints("analyse")


def test_output_schemas_accept_a_pending_job(service):
    pending = ToolResponse.from_job(Job(id="1", tool="train", arguments={})).body
    for endpoint in (*service.select_endpoints(), *service.select_endpoints("all")):
        jsonschema.Draft202012Validator.check_schema(endpoint.output_schema)
        if endpoint.queue_name:
            jsonschema.validate(pending, endpoint.output_schema)


def test_output_schemas_describe_the_results(service, stored, simulated):
    calls = {name: {"model": stored} for name in ("evaluate", "breakdown", "readiness")}
    for name, arguments in (calls | {"inspect": {"data": str(simulated())}}).items():
        endpoint = service.get_endpoint(name)
        result = to_json_dict(endpoint.tool(**arguments))
        jsonschema.validate(result, endpoint.output_schema | {"additionalProperties": False})
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(dict.fromkeys(result, "text"), endpoint.output_schema)
