"""No request has a hosted tool that is not safe to repeat."""

from dataclasses import replace

import pytest

import perdure
from perdure import Agent, ConfigError, GenerationOptions, HostedTool
from tests.providers.wires import MESSAGES, RESPONSES, model_for

SERVER = {"type": "mcp", "server_label": "bank", "require_approval": "never"}
NETWORK = {"network_policy": {"type": "allowlist", "allowed_domains": ["bank.invalid"]}}
SERVERS = {"mcp_servers": [{"type": "url", "name": "bank", "url": "https://bank.invalid"}]}


def agent_with(*tools, extra=None, model="a:b", **more):
    return Agent("a", model=model, tools=tools, options=GenerationOptions(extra=extra or {}), **more)


@pytest.mark.parametrize(
    "entry",
    [
        SERVER,
        {"type": "shell", "environment": {"type": "container_auto", **NETWORK}},
        {"type": "shell", "environment": {"type": "container_reference", "container_id": "c"}},
        {"type": "code_interpreter", "container": {"type": "auto", **NETWORK}},
        {"type": "code_interpreter", "container": "c"},
        {"type": "web_search_and_buy"},
        {"type": "unheard_of", "name": "web_search"},
    ],
)
def test_a_hosted_tool_that_may_act_needs_a_declared_effect(entry):
    with pytest.raises(ConfigError, match=r'could be repeated.*MCP\(url.*effect="read"'):
        agent_with(HostedTool("openai", entry))
    with pytest.raises(ConfigError, match="could be repeated"):
        agent_with(extra={"tools": [entry]})
    assert agent_with(HostedTool("openai", entry, effect="idempotent")).tools


@pytest.mark.parametrize(
    "entry",
    [
        {"type": "web_search_preview_2025_03_11"},
        {"type": "web_fetch_20250910"},
        {"type": "image_generation"},
        {"type": "code_execution_20250825"},
        {"type": "code_interpreter", "container": {"type": "auto"}},
        {"type": "shell", "environment": {"type": "container_auto", "network_policy": {"type": "disabled"}}},
    ],
)
def test_a_harmless_one_needs_none(entry):
    assert agent_with(HostedTool("openai", entry), extra={"tools": [entry]}).tools


@pytest.mark.parametrize("effect", ["once", "transaction", "raed"])
def test_an_effect_that_cannot_be_kept_is_refused(effect):
    with pytest.raises(ConfigError, match='"read" or "idempotent"'):
        HostedTool("openai", SERVER, effect=effect)


async def test_a_server_in_extra_is_declared_by_its_own_toolset(server):
    def toolset(name):
        return HostedTool("anthropic", {"type": "mcp_toolset", "mcp_server_name": name}, effect="read")

    with pytest.raises(ConfigError, match="hosted tool bank"):
        agent_with(toolset("wiki"), extra=SERVERS)
    server.answer(MESSAGES.reply("Done"))
    agent = agent_with(toolset("bank"), extra=SERVERS, model=model_for(MESSAGES, server))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert await rt.run(agent, "Go") == "Done"
    assert server.last["mcp_servers"] == SERVERS["mcp_servers"]


@pytest.mark.parametrize(
    "added", [{"tools": [HostedTool("openai", SERVER).spec]}, {"options": GenerationOptions(extra=SERVERS)}]
)
async def test_what_middleware_adds_is_refused_before_it_is_sent(server, added):
    changes = dict(added)

    class Adds(perdure.Middleware):
        async def model(self, meta, request, call):
            return await call(replace(request, **changes))

    agent = agent_with(model=model_for(RESPONSES, server), middleware=[Adds()])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "Go")
        state = await run.wait()
        assert (state.status, server.requests) == ("failed", []) and "hosted tool bank" in state.reason
        changes.clear()
        changes["tools"] = [HostedTool("openai", SERVER, effect="read").spec]
        server.answer(RESPONSES.reply("Done"))
        await run.resume()
        assert await run.result() == "Done" and server.last["tools"] == [SERVER]
