"""Habits from the other frameworks get advice."""

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel

import perdure
from perdure import ConfigError, InvalidInput, durable
from perdure.serving.cli.loading import load_agents
from perdure.testing import ScriptedModel

THEIRS = {
    "Pydantic AI": lambda: pydantic_ai.Agent("test"),
    "OpenAI Agents": lambda: agents.Agent(name="a", instructions="private"),
    "LangChain": lambda: create_agent(GenericFakeChatModel(messages=iter([]))),
}


@pytest.mark.parametrize("framework", THEIRS)
async def test_an_agent_that_is_not_durable_yet_is_told_how(framework):
    agent = THEIRS[framework]()
    advice = rf"of {framework}.*perdure\.durable\("
    for given in (agent, [agent]):
        with pytest.raises(ConfigError, match=advice) as caught:
            async with perdure.connect("memory://", agents=given):
                pass
        assert "private" not in str(caught.value)
    with pytest.raises(ConfigError, match=advice):
        perdure.Agent("boss", model=ScriptedModel([]), tools=[agent])
    async with perdure.connect("memory://") as rt:
        with pytest.raises(InvalidInput, match=advice):
            await rt.start(agent, "Hello")


def test_a_file_with_such_an_agent_is_told_how(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "not_durable.py").write_text("from pydantic_ai import Agent\nhelper = Agent('test')")
    for name in ("not_durable.py", "not_durable.py:helper"):
        with pytest.raises(ConfigError, match=r"py:helper is an agent of Pydantic AI.*perdure\.durable"):
            load_agents(name)


async def test_the_frameworks_ways_to_run_it_lead_to_ours():
    guest = durable(pydantic_ai.Agent("test"), name="guest")
    with pytest.raises(InvalidInput, match=r"rt\.run"):
        await guest.run("Hello")
    with pytest.raises(AttributeError, match=r"no invoke\(\).*perdure\.run"):
        guest.invoke("Hello")
    assert not hasattr(guest, "anything_else")


async def test_a_list_of_messages_is_not_shown_to_the_model_as_json():
    guest = durable(pydantic_ai.Agent("test"), name="guest")
    reader = durable(pydantic_ai.Agent("test"), name="reader", input=dict[str, list[dict[str, str]]])
    messages = [{"role": "user", "content": "Hello"}]
    async with perdure.connect("memory://", agents=[guest, reader]) as rt:
        for input in (messages, {"messages": messages}):
            with pytest.raises(InvalidInput, match="Give the new message's text"):
                await rt.start(guest, input)
        assert await rt.run(reader, {"messages": messages})


def test_a_mistake_in_the_one_line_is_named():
    @agents.function_tool
    def pay() -> str:
        return "paid"

    agent = agents.Agent(name="teller", tools=[pay])
    with pytest.raises(ConfigError, match="name as a string: 'pay'"):
        durable(agent, approval=[pay])
    with pytest.raises(ConfigError, match="It has: pay"):
        durable(agent, approval=["refund"])
    with pytest.raises(ConfigError, match="the class Agent"):
        durable(agents.Agent)
