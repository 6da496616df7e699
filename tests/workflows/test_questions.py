"""Questions to a person."""

from datetime import date
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from perdure import AlreadySettled, Caller, Context, InvalidInput, NotAllowed, RunCancelled, workflow
from perdure.kernel.core.errors import RequestNotFound
from perdure.testing import settle


class Size(Enum):
    BIG = "big"


class Order(BaseModel):
    item_count: int = Field(alias="itemCount")


def asking(kind, **options):
    @workflow
    async def ask(ctx: Context) -> str:
        try:
            return repr(await ctx.ask("Well?", kind, **options))
        except TimeoutError:
            return "nobody"

    return ask


async def opened(rt):
    run = await rt.start("ask")
    return run, (await run.wait()).requests[0]


async def test_answers_arrive_with_their_types(connect):
    for kind, answer, value in [
        (bool, "no", False),
        (int | None, None, None),
        (Size, Size.BIG, Size.BIG),
        (date, "2030-01-02", date(2030, 1, 2)),
        (set[int], {1}, {1}),
        (Order, Order(itemCount=2), Order(itemCount=2)),
        (Order, {"itemCount": 2}, Order(itemCount=2)),
    ]:
        async with connect(asking(kind)) as rt:
            run, request = await opened(rt)
            await rt.answer(request.id, answer)
            assert await run.result() == repr(value)


async def test_a_plainly_wrong_answer_leaves_the_question_open(connect):
    for kind, wrong in [
        (int, "many"),
        (Literal["a", "b"], "c"),
        (Literal["a"], "c"),
        (Order, {}),
        (Order, 3),
    ]:
        async with connect(asking(kind)) as rt:
            run, request = await opened(rt)
            with pytest.raises(InvalidInput):
                await rt.answer(request.id, wrong)
            assert (await run.state()).requests == (request,)


async def test_an_answer_that_only_the_worker_can_fault_is_asked_for_again(connect):
    async with connect(asking(Order)) as rt:
        run, request = await opened(rt)
        await rt.answer(request.id, {"itemCount": "many"})
        [again] = (await run.wait()).requests
        assert again.id != request.id and "valid integer" in again.prompt
        await rt.answer(again.id, {"itemCount": 1})
        assert await run.result() == "Order(item_count=1)"


async def test_only_the_addressee_answers_and_only_once(connect):
    async with connect(asking(str, to="finance")) as rt:
        run, request = await opened(rt)
        with pytest.raises(NotAllowed):
            await rt.answer(request.id, "x", by=Caller("sales"))
        with pytest.raises(RequestNotFound):
            await rt.tenant("other").answer(request.id, "x")
        with pytest.raises(InvalidInput, match="perdure answer"):
            await rt.approve(request.id)
        await rt.answer(request.id, "yes", by=Caller("finance"))
        assert await run.result() == "'yes'"
        await rt.answer(request.id, "yes")
        with pytest.raises(AlreadySettled, match="by finance"):
            await rt.answer(request.id, "no")


@pytest.mark.parametrize("mode", [("memory", "kept"), ("sqlite", "replayed")], ids="-".join)
async def test_asking_again_does_not_put_off_the_expiry(connect, clock):
    async with connect(asking(Order, timeout=60), clock=clock) as rt:
        run, request = await opened(rt)
        await clock.advance(50)
        await rt.answer(request.id, {"itemCount": "many"})
        await settle(rt)
        [again] = await rt.requests()
        await clock.advance(10)
        assert await run.result() == "nobody"
        with pytest.raises(AlreadySettled, match="expired"):
            await rt.answer(again.id, {"itemCount": 1})


async def test_a_cancel_withdraws_the_question(connect):
    async with connect(asking(str)) as rt:
        run, request = await opened(rt)
        await run.cancel()
        with pytest.raises(AlreadySettled, match="withdrawn"):
            await rt.answer(request.id, "x")
        with pytest.raises(RunCancelled):
            await run.result()
