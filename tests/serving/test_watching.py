"""Progress, partial output, agents' names and records as input, over HTTP."""

import json

import perdure
from perdure import Agent, ToolContext, tool
from perdure.testing import ScriptedModel, call
from tests.engine.test_inputs import ORDER, echo, packer
from tests.engine.test_stream import Dictated
from tests.engine.test_watching import Trip
from tests.serving.served import served


@tool
async def scan(ctx: ToolContext, what: str) -> None:
    ctx.progress(f"Scanning {what}", 0.5)


async def test_only_an_owner_is_shown_the_text_of_a_tools_progress():
    helper = Agent("helper", model=ScriptedModel([call("scan", what="inner"), "Helped."]), tools=[scan])
    replies = [call("scan", what="outer"), call("helper", input="x"), "Done."]
    desk = Agent("desk", model=ScriptedModel(replies), tools=[scan, helper])
    async with perdure.connect("memory://", agents=[desk]) as rt, served(rt) as site:
        alice, owner = await site.client("alice"), await site.client()
        await alice.call("runs.start", agent="desk", input="Hi", id="r")
        for reader, id, outer, inner in [
            (alice, "r", None, None),
            (owner, "@alice~r", "Scanning outer", "Scanning inner"),
        ]:
            events = [each async for each in reader.stream(id)]
            assert [
                (each["agent"], each["data"].get("text"), each["data"]["fraction"])
                for each in events
                if each["kind"] == "tool.progress"
            ] == [("desk", outer, 0.5), ("helper", inner, 0.5)]
            assert ("Scanning" in repr(events)) == bool(inner)


async def test_a_user_who_joins_in_the_middle_of_a_reply_gets_the_output_so_far(monkeypatch):
    monkeypatch.setattr("perdure.fabric.engine.effects.live_text.RECAP_SECONDS", 0.01)
    model = Dictated()
    planner = Agent("planner", model=model, output=Trip)
    async with perdure.connect("memory://", agents=[planner]) as rt, served(rt) as site:
        alice = await site.client("alice")
        await alice.call("runs.start", agent="planner", input="Hi", id="r")
        model.words.put_nowait('{"city": ')
        async for each in alice.stream("r"):
            if each["kind"] == "run.started":
                model.words.put_nowait('"Os')
            if each["kind"] == "output.partial" and each["data"]["output"]:
                assert each["data"] == {"step": 1, "output": {"city": "Os"}}
                for word in ['lo", "days": []}', None]:
                    model.words.put_nowait(word)
                return
        raise AssertionError("No partial output came.")


async def test_an_object_is_an_agents_input():
    async with perdure.connect("memory://", agents=[echo, packer]) as rt, served(rt) as site:
        owner = await site.client()
        for agent in ("echo", "packer"):
            await owner.call("runs.start", agent=agent, input=ORDER, id=agent)
            assert json.loads(await (await rt.get(agent)).result()) == ORDER
        refused = await owner.send("runs.start", agent="packer", input={"due": "soon"})
        assert refused.is_client_error and "not a valid Order" in refused.text
