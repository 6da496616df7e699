"""New code under runs that wait."""

import asyncio
from dataclasses import dataclass

import pytest

from perdure import Agent, Context, tool, workflow
from perdure.testing import ScriptedModel, call, check_replay, settle
from tests.support.waiting import kinds, reaches


class Shop:
    def __init__(self, connect):
        self.connect, self.done = connect, []

    async def charge(self, cents: int) -> int:
        self.done.append(cents)
        return cents

    def version(self, before):
        """The workflow does `before`, waits, and charges 1."""

        @workflow(name="order")
        async def order(ctx: Context) -> int:
            await before(ctx)
            await ctx.receive("go")
            return await ctx.call(self.charge, 1)

        return order

    async def leave_waiting(self, before, id="old"):
        async with self.connect(self.version(before)) as rt:
            await reaches(await rt.start("order", id=id), "waiting", "go")

    async def finish(self, before, *ids):
        async with self.connect(self.version(before)) as rt:
            assert await check_replay(rt) == len(ids)
            for id in ids:
                run = await rt.get(id)
                await run.signal("go")
                assert await run.result() == 1


@pytest.fixture
def shop(connect):
    return Shop(connect)


async def test_a_new_parameter_or_field_with_a_default_continues(shop):
    @dataclass
    class Old:
        cents: int

    @dataclass
    class New:
        cents: int
        currency: str = "EUR"

    @tool(name="bill")
    async def old(item: Old, note: str) -> None:
        shop.done.append("old")

    @tool(name="bill")
    async def new(item: New, note: str, urgent: bool = False) -> None:
        shop.done.append("new")

    await shop.leave_waiting(lambda ctx: ctx.call(old, Old(5), "hi"))
    await shop.finish(lambda ctx: ctx.call(new, note="hi", urgent=False, item=New(5)), "old")
    assert shop.done == ["old", 1]


async def test_a_new_prompt_continues_in_a_waiting_child(connect):
    prompts = []

    class Model(ScriptedModel):
        async def generate(self, request, on_text):
            prompts.append("Be kind" in repr(request))
            return await super().generate(request, on_text)

    @tool(approval=True)
    async def pay() -> str:
        return "paid"

    @workflow
    async def order(ctx: Context) -> str:
        return await ctx.call("clerk", "pay")

    def clerk(instructions):
        return Agent("clerk", model=Model([call("pay"), "done"]), tools=[pay], instructions=instructions)

    async with connect(order, clerk("Be brief")) as rt:
        [request] = (await (await rt.start(order, id="old")).wait()).requests
    async with connect(order, clerk("Be kind")) as rt:
        assert await check_replay(rt) == 2
        await rt.approve(request.id)
        assert await (await rt.get("old")).result() == "done"
    assert prompts == [False, True]


async def raises(ctx, charge):
    raise KeyError("oops")


async def spins(ctx, charge):
    while True:
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("changed", "instead"),
    [
        (lambda ctx, charge: ctx.call(charge, 6), "asks for charge(cents=6) instead"),
        (lambda ctx, charge: asyncio.sleep(0), "does not ask for it"),
        (raises, "raises KeyError"),
        (spins, "spins"),
    ],
)
async def test_changed_code_blocks_before_any_effect_and_a_rollback_continues(
    shop, monkeypatch, changed, instead
):
    monkeypatch.setattr("perdure.fabric.engine.body_loop.MAX_CALLBACKS", 1000)
    await shop.leave_waiting(lambda ctx: ctx.call(shop.charge, 5))
    async with shop.connect(shop.version(lambda ctx: changed(ctx, shop.charge))) as rt:
        run = await rt.get("old")
        with pytest.raises(AssertionError, match="would be blocked") as foreseen:
            await check_replay(rt)
        before = await kinds(run)
        await run.signal("go")
        reason = (await reaches(run, "blocked")).reason
        for text in (reason, str(foreseen.value)):
            assert "the log has charge(cents=5)" in text and instead in text
        await run.resume()
        await settle(rt)
        assert set((await kinds(run))[len(before) :]) == {"run.blocked", "run.resumed"}
        assert shop.done == [5]
    async with shop.connect(shop.version(lambda ctx: ctx.call(shop.charge, 5))) as rt:
        assert await (await rt.get("old")).result() == 1
    assert shop.done == [5, 1]


async def test_patched_lets_old_and_new_runs_finish_and_can_be_removed(shop):
    def patched(ctx):
        return ctx.call(shop.charge, 6 if ctx.patched("dearer") else 5)

    await shop.leave_waiting(lambda ctx: ctx.call(shop.charge, 5))
    await shop.leave_waiting(patched, "new")
    await shop.finish(patched, "old", "new")
    await shop.leave_waiting(patched, "last")
    await shop.finish(lambda ctx: ctx.call(shop.charge, 6), "last")
    assert shop.done == [5, 6, 1, 1, 6, 1]


async def test_a_step_key_lets_the_arguments_change(shop):
    await shop.leave_waiting(lambda ctx: ctx.step("charge").call(shop.charge, 5))
    await shop.finish(lambda ctx: ctx.step("charge").call(shop.charge, 6), "old")
    assert shop.done == [5, 1]


async def test_unequal_calls_may_change_places_in_a_gather(shop):
    await shop.leave_waiting(lambda ctx: asyncio.gather(ctx.call(shop.charge, 5), ctx.call(shop.charge, 6)))
    await shop.finish(lambda ctx: asyncio.gather(ctx.call(shop.charge, 6), ctx.call(shop.charge, 5)), "old")
    assert sorted(shop.done) == [1, 5, 6]
