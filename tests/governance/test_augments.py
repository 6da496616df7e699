"""What augments add, and their lives."""

import pytest

import perdure
from perdure import Agent, Augment, ConfigError, Health, Middleware, block_tools
from perdure.testing import ScriptedModel, call


class Service(Augment):
    def __init__(self, name, notes, broken=""):
        self._name, self.notes, self.broken = name, notes, broken

    @property
    def name(self):
        return self._name

    def note(self, what):
        self.notes.append(f"{what} {self.name}")
        if what == self.broken:
            raise OSError("No disk.")

    async def start(self):
        self.note("start")

    async def stop(self):
        self.note("stop")

    async def health(self):
        self.note("health")
        return Health(detail="fine")


def bot(*augments, name="bot", replies=("Done",), **options):
    return Agent(name, model=ScriptedModel(replies), augments=augments, **options)


async def test_augments_start_once_in_order_and_stop_in_reverse_even_past_a_failure(caplog):
    notes = []
    a, b, c = Service("a", notes), Service("b", notes, "stop"), Service("c", notes)
    async with perdure.connect("memory://", agents=[bot(b, c), bot(c, name="other")], augments=[a]):
        assert notes == ["start a", "start b", "start c"]
    assert notes[3:] == ["stop c", "stop b", "stop a"] and "b failed to stop" in caplog.text


async def test_a_failed_start_names_the_augment_and_stops_those_before_it():
    notes = []
    agent = bot(Service("a", notes), Service("b", notes, "start"), Service("c", notes))
    with pytest.raises(ConfigError, match=r"augment b failed to start.*No disk"):
        async with perdure.connect("memory://", agents=[agent]):
            pass
    assert notes == ["start a", "start b", "stop a"]


async def test_health_has_each_augment_and_a_check_that_raises_is_unhealthy():
    async with perdure.connect("memory://", agents=[bot(Service("a", []), Service("b", [], "health"))]) as rt:
        assert await rt.health() == {"a": Health(True, "fine"), "b": Health(False, "OSError: No disk.")}


async def test_a_runtime_without_a_worker_starts_no_augment():
    async with perdure.connect("memory://", agents=[bot(Service("a", notes := []))], worker=False):
        assert notes == []


async def test_an_augment_brings_policies_middleware_and_the_tools_that_it_finds_at_its_start():
    def look() -> str:
        return "seen"

    def wipe() -> str:
        return "wiped"

    class Loud(Middleware):
        async def tool(self, ctx, name, arguments, call):
            return (await call(arguments)).upper()

    class Kit(Augment):
        policies, middleware = (block_tools("wipe"),), (Loud(),)

        async def start(self):
            self.tools = [look, wipe]

    agent = bot(Kit(), replies=[[call("look"), call("wipe")], "Done"])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "Go", thread="t")
        seen, wiped = (each.text for each in (await rt.history(agent, "t"))[2:4])
    assert seen == "SEEN" and "no tool 'wipe'" in wiped


def test_a_class_in_place_of_an_augment_is_refused():
    with pytest.raises(ConfigError, match="instance of a subclass"):
        bot(Service)
