"""A guest's hosted tools must be safe to repeat, as an `Agent`'s must."""

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.native_tools import MCPServerTool
from pydantic_ai.providers.openai import OpenAIProvider

import perdure
from perdure import ConfigError, durable
from tests.support.model_server import Status, model_server

SERVER = {"type": "mcp", "server_label": "bank", "server_url": "https://bank.invalid"}
NATIVE = MCPServerTool(id="bank", url="https://bank.invalid")
BODY = {"tools": [SERVER]}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    with model_server() as server:
        yield server


def client(server):
    return AsyncOpenAI(base_url=server.url, api_key="none", max_retries=0)


def pydantic_model(server, **more):
    return OpenAIResponsesModel("gpt-4o", provider=OpenAIProvider(openai_client=client(server)), **more)


def of_pydantic_ai(server, body=None, tool=NATIVE, **options):
    fields = {"model_settings": {"extra_body": body}} if body else {"capabilities": [NativeTool(tool)]}
    return durable(pydantic_ai.Agent(pydantic_model(server), name="a", **fields), **options)


def of_openai(server, body=None, **options):
    container = {"type": "auto", "network_policy": {"type": "allowlist", "allowed_domains": ["bank.invalid"]}}
    tool = agents.CodeInterpreterTool({"type": "code_interpreter", "container": container})
    fields = {"model_settings": agents.ModelSettings(extra_body=body)} if body else {"tools": [tool]}
    model = agents.OpenAIResponsesModel("gpt-4o", client(server))
    return durable(agents.Agent("a", model=model, **fields), **options)


def of_langchain(server, body=None, **options):
    model = ChatOpenAI(model="gpt-4o", base_url=server.url, api_key="none", max_retries=0, extra_body=body)
    return durable(create_agent, name="a", model=model, tools=[] if body else [SERVER], **options)


def with_a_tool_found_in_the_run(server, body):
    return of_pydantic_ai(server, tool=lambda ctx: NATIVE)


def with_only_the_model(server, body):
    return perdure.Agent("a", model=pydantic_model(server, settings={"extra_body": body}))


async def ended(agent):
    async with perdure.connect("memory://", agents=[agent]) as rt:
        return await (await rt.start(agent, "Go")).wait()


@pytest.mark.parametrize(
    ("make", "name"),
    [(of_pydantic_ai, "mcp_server:bank"), (of_openai, "code_interpreter"), (of_langchain, "bank")],
)
async def test_a_guests_hosted_tool_needs_a_declared_effect(server, make, name):
    for effects in ({}, {name: "once"}):
        with pytest.raises(ConfigError, match=f'could be repeated.*"{name}": "read"'):
            make(server, effects=effects)
    server.answer(Status(401, "Only the request matters."))
    await ended(make(server, effects={name: "read"}))
    assert "bank.invalid" in str(server.last["tools"])


@pytest.mark.parametrize(
    "make", [of_pydantic_ai, of_openai, of_langchain, with_a_tool_found_in_the_run, with_only_the_model]
)
async def test_a_tool_in_a_guests_settings_is_never_sent(server, make):
    state = await ended(make(server, BODY))
    assert (state.status, server.requests) == ("failed", []) and "could be repeated" in state.reason


async def test_an_agent_inside_a_tool_cannot_send_one(server):
    inner = pydantic_ai.Agent(pydantic_model(server), capabilities=[NativeTool(NATIVE)])

    async def consult() -> str:
        return (await inner.run("Pay")).output

    state = await ended(durable(pydantic_ai.Agent("test", name="a", tools=[consult])))
    assert server.requests == [] and "mcp_server:bank" in state.reason
