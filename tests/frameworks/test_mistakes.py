"""Habits from the other frameworks get advice."""

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from pydantic import BaseModel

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


@pytest.mark.parametrize("framework", THEIRS)
def test_a_function_that_cannot_take_the_tools_arguments_is_refused_at_once(framework):
    def pay(cents: int, to: str = "ann") -> str:
        """Pay."""

    def wrap(**rules):
        if framework == "LangChain":
            model = GenericFakeChatModel(messages=iter([]))
            return durable(create_agent, name="a", model=model, tools=[pay], **rules)
        if framework == "OpenAI Agents":
            return durable(agents.Agent(name="a", tools=[agents.function_tool(pay)]), **rules)
        return durable(pydantic_ai.Agent("test", name="a", tools=[pay]), **rules)

    for wrong in (lambda amount, to: True, lambda cents: True, lambda cents, to, more: True):
        with pytest.raises(ConfigError, match=r"approval= that cannot be called for pay.*\(cents, to\)"):
            wrap(approval={"pay": wrong})
    with pytest.raises(ConfigError, match=r"reconcile=.*\(ctx, cents, to\)"):
        wrap(reconcile={"pay": lambda cents, to: "paid"})
    wrap(approval={"pay": lambda cents, **rest: True}, reconcile={"pay": lambda ctx, cents, to: "paid"})


async def test_a_rule_of_pydantic_ai_has_the_parameters_of_the_function_and_not_of_the_schema():
    class Order(BaseModel):
        cents: int

    def pay(order: Order) -> str:
        return "paid"

    agent = pydantic_ai.Agent("test", name="a", tools=[pay])
    with pytest.raises(ConfigError, match=r"parameters \(order\)"):
        durable(agent, approval={"pay": lambda cents: True})
    guest = durable(agent, approval={"pay": lambda order: order.cents > 100})
    async with perdure.connect("memory://", agents=[guest]) as rt:
        assert "paid" in await rt.run(guest, "Pay.")


async def test_the_rule_of_a_tool_that_is_listed_at_run_time_is_checked_then():
    def pay(cents: int) -> str:
        raise AssertionError

    agent = pydantic_ai.Agent("test", name="a", toolsets=[lambda ctx: pydantic_ai.FunctionToolset([pay])])
    guest = durable(agent, approval={"pay": lambda amount: True})
    async with perdure.connect("memory://", agents=[guest]) as rt:
        with pytest.raises(perdure.RunFailed, match="cannot be called for pay"):
            await rt.run(guest, "Pay.")


async def test_an_agent_that_lacks_its_deps_is_told_where_they_go(caplog):
    agent = pydantic_ai.Agent("test", name="guest", deps_type=dict)

    @agent.instructions
    def greet(ctx: pydantic_ai.RunContext[dict]) -> str:
        return ctx.deps["name"]

    guest = durable(agent)
    async with perdure.connect("memory://", agents=[guest]) as rt:
        with pytest.raises(perdure.RunFailed, match="NoneType"):
            await rt.run(guest, "Hello")
    assert "perdure.durable(agent, deps=...)" in caplog.text
