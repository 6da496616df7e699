"""A value of a generated type is the same wherever it arrives: live, on replay and at the client."""

import pytest

import perdure
from perdure import Context, tool, workflow
from perdure.testing import settle
from tests.values.generating import Types, exactly

SEEDS_PER_TEST = 10


@pytest.mark.parametrize("first", range(0, 60, SEEDS_PER_TEST))
@pytest.mark.slow
async def test_a_value_of_any_type_arrives_as_it_was_sent(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        await check(seed)


async def check(seed):
    kind, make = Types(seed).any(depth=1 + seed % 3)
    sent = make()
    seen = []

    def see(place, value):
        seen.append((place, value))
        return value

    @tool
    async def echo(value: kind) -> kind:
        return see("argument", value)

    @workflow
    async def child(ctx: Context, value: kind) -> kind:
        return see("child's input", value)

    @workflow
    async def parent(ctx: Context, value: kind) -> kind:
        see("input", value)
        value = see("result", await ctx.call(echo, value))
        value = see("child's output", await ctx.call(child, value))
        see("signal", await ctx.receive("go", kind))
        see("answer", await ctx.ask("Which?", kind))
        return value

    async with perdure.connect("memory://", agents=[parent, child], settings={"keep_parked": 0}) as rt:
        run = await rt.start(parent if seed % 2 else "parent", sent)
        await settle(rt)
        await run.signal("go", sent)
        state = await run.wait()
        assert state.requests, (seed, kind, state.reason)
        await rt.answer(state.requests[0].id, sent)
        see("client", await run.result())

    places = [place for place, _ in seen]
    assert places.count("result") > 1, "the body was not replayed"
    for place, value in seen:
        assert exactly(value) == exactly(sent), (seed, place, kind)
