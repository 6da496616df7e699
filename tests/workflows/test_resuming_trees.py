"""One resume recovers a whole tree, and repeats nothing."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from perdure import Agent, Context, ModelError, Retry, RunFailed, Supervision, ToolFailed, tool, workflow
from perdure.testing import FunctionModel, call, check_replay
from tests.support.waiting import eventually, kinds, logged, reaches


class Office:
    """A provider that is down, and a ledger."""

    def __init__(self):
        self.down = True
        self.ledger = Counter()
        self.may_fail = asyncio.Event()
        self.may_fail.set()

        @tool
        async def pay(what: str) -> str:
            self.ledger[what] += 1
            return what

        async def reply(messages):
            if messages[-1].role == "user":
                return call("pay", what=messages[-1].text)
            if self.down:
                await self.may_fail.wait()
                raise ModelError("The provider is down.", "model_unavailable", retryable=True)
            return "paid"

        @workflow
        async def patient(ctx: Context, what: str) -> str:
            await ctx.call(pay, what)
            await ctx.receive("go")
            return await ctx.call(pay, f"{what} again")

        self.pay = pay
        self.patient = patient
        self.clerk = Agent("clerk", model=FunctionModel(reply), tools=[pay], retries=Retry(attempts=1))
        self.agents = [self.clerk, patient]


@pytest.fixture
def office():
    return Office()


@pytest.fixture
async def start(connect):
    """Gives a runtime that lasts until the test ends."""
    async with AsyncExitStack() as stack:
        yield lambda *agents, **options: stack.enter_async_context(connect(*agents, **options))


async def at_rest(rt):
    async def all_have_ended():
        return all(run.status.ended for run in await rt.runs())

    await eventually(all_have_ended)


async def gathered(calls):
    return list(await asyncio.gather(*(each() for each in calls)))


async def grouped(calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each()) for each in calls]
    return [task.result() for task in tasks]


async def collected(calls):
    results = await asyncio.gather(*(each() for each in calls), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


async def counted(calls):
    """The error that it raises names none of the failures."""
    results = await asyncio.gather(*(each() for each in calls), return_exceptions=True)
    if failed := sum(isinstance(each, BaseException) for each in results):
        raise RuntimeError(f"{failed} failed")
    return results


async def two_at_a_time(calls):
    limit = asyncio.Semaphore(2)

    async def one(each):
        async with limit:
            return await each()

    return await grouped([lambda each=each: one(each) for each in calls])


@pytest.mark.parametrize(
    "fan_out, wait_for_rest",
    [
        (gathered, True),
        (gathered, False),
        (grouped, True),
        (collected, True),
        (counted, True),
        (two_at_a_time, False),
    ],
)
async def test_one_resume_recovers_every_child_at_any_depth(start, office, fan_out, wait_for_rest):
    @workflow
    async def tree(ctx: Context, path: str) -> list:
        callee = "tree" if len(path) < 2 else office.clerk
        return await fan_out([lambda name=name: ctx.call(callee, path + name) for name in "abc"])

    rt = await start(tree, *office.agents)
    run = await rt.start(tree, "/")
    await reaches(run, "failed")
    if wait_for_rest:
        await at_rest(rt)
    office.down = False
    await run.resume()
    assert await run.result() == [["paid"] * 3] * 3
    assert office.ledger == {f"/{first}{second}": 1 for first in "abc" for second in "abc"}
    assert [each.status for each in await rt.runs()] == ["completed"] * 13
    await check_replay(run)


async def test_a_failure_is_undone_though_other_branches_went_on_after_it(start, office):
    @workflow
    async def claim(ctx: Context) -> list:
        async def slow():
            await ctx.receive("go")
            return await ctx.call(office.pay, "slow")

        return await collected([lambda: ctx.call(office.clerk, "quick"), slow])

    rt = await start(claim, *office.agents)
    run = await rt.start(claim)
    await eventually(lambda: logged(run, "child.failed"))
    await run.signal("go")
    await reaches(run, "failed")
    office.down = False
    await run.resume()
    assert await run.result() == ["paid", "slow"]
    assert office.ledger == {"quick": 1, "slow": 1}


async def test_a_failure_that_the_body_has_acted_on_stands(start, office):
    @workflow
    async def claim(ctx: Context) -> list:
        try:
            first = await ctx.call(office.clerk, "first")
        except RunFailed:
            first = await ctx.call(office.pay, "fallback")
        return [first, await ctx.call(office.clerk, "second")]

    rt = await start(claim, *office.agents)
    run = await rt.start(claim)
    await reaches(run, "failed")
    office.down = False
    await run.resume()
    assert await run.result() == ["fallback", "paid"]
    assert office.ledger == {"first": 1, "fallback": 1, "second": 1}


async def test_a_failure_stands_if_its_compensation_failed_part_way(start, office):
    tries = []

    @tool(effect="idempotent")
    async def undo() -> None:
        tries.append(office.down)
        if office.down:
            raise KeyError("down")

    @workflow
    async def claim(ctx: Context) -> str:
        try:
            return await ctx.call(office.clerk, "first")
        except RunFailed:
            await ctx.call(undo)
            return "undone"

    rt = await start(claim, *office.agents)
    run = await rt.start(claim)
    await reaches(run, "failed")
    office.down = False
    await run.resume()
    assert await run.result() == "undone"
    assert tries == [True, False]


async def fail_beside(rt, office, claim, **options):
    """Start the claim, let its clerk fail once the sibling waits, and give the claim and the sibling."""
    office.may_fail.clear()
    run = await rt.start(claim, **options)

    async def waiting():
        return [each for each in await rt.runs(status="waiting") if "signal" in each.reason]

    sibling = await rt.get((await eventually(waiting))[0].id)
    office.may_fail.set()
    await reaches(run, "failed")
    await at_rest(rt)
    office.down = False
    return run, sibling


@pytest.mark.parametrize("by_handle", [False, True])
async def test_a_sibling_that_was_only_cancelled_goes_on(start, office, by_handle):
    @workflow
    async def claim(ctx: Context) -> list:
        if not by_handle:
            return await gathered(
                [lambda: ctx.call(office.clerk, "a"), lambda: ctx.call(office.patient, "b")]
            )
        sibling = await ctx.start(office.patient, "b")
        first = await ctx.call(office.clerk, "a")
        await ctx.receive("late")  # the sibling must go on before its result is asked for
        return [first, await sibling.result()]

    rt = await start(claim, *office.agents)
    run, sibling = await fail_beside(rt, office, claim)
    assert (await sibling.state()).status == "cancelled"
    await run.resume()
    await eventually(lambda: logged(sibling, "run.resumed"))
    await sibling.signal("go")
    assert await sibling.result() == "b again"
    if by_handle:
        await run.signal("late")
    assert await run.result() == ["paid", "b again"]
    assert office.ledger == {"a": 1, "b": 1, "b again": 1}


async def test_a_continued_child_can_be_cancelled_again(start, office):
    @workflow
    async def claim(ctx: Context) -> list:
        return await gathered([lambda: ctx.call(office.clerk, "a"), lambda: ctx.call(office.patient, "b")])

    rt = await start(claim, *office.agents)
    run, sibling = await fail_beside(rt, office, claim)
    office.down = True
    await run.resume()
    await reaches(run, "failed")
    await at_rest(rt)
    office.down = False
    await run.resume()
    await reaches(run, "waiting")

    async def goes_on():
        return (await sibling.state()).status == "waiting"

    await eventually(goes_on)
    await run.cancel("No longer wanted.")
    assert (await reaches(sibling, "cancelled")).reason == "No longer wanted."
    assert office.ledger == {"a": 1, "b": 1}


async def test_a_sibling_that_has_compensated_stays_cancelled_and_says_why(start, office):
    @workflow
    async def saga(ctx: Context) -> None:
        await ctx.call(office.pay, "book")
        try:
            await ctx.receive("go")
        except asyncio.CancelledError:
            await ctx.call(office.pay, "refund")
            raise

    @workflow
    async def claim(ctx: Context) -> list:
        return await grouped([lambda: ctx.call(office.clerk, "a"), lambda: ctx.call(saga)])

    rt = await start(claim, saga, *office.agents)
    run, sibling = await fail_beside(rt, office, claim)
    await run.resume()
    with pytest.raises(RunFailed, match="has compensated") as failed:
        await run.result()
    assert failed.value.code == "child_cancelled"
    state = await sibling.state()
    assert (state.status, "has compensated" in state.reason) == ("cancelled", True)
    assert office.ledger == {"a": 1, "book": 1, "refund": 1}


async def test_a_persons_cancel_is_never_taken_back_and_disturbs_no_clean_up(start, office):
    stopping = asyncio.Event()
    may_stop = asyncio.Event()

    @tool
    async def slow() -> None:
        office.may_fail.set()
        await eventually(lambda: logged(run, "run.failed"))
        stopping.set()
        await may_stop.wait()

    @workflow
    async def sibling(ctx: Context) -> None:
        await ctx.call(slow)
        await ctx.call(office.pay, "never")

    @workflow
    async def claim(ctx: Context) -> list:
        return await gathered([lambda: ctx.call(office.clerk, "a"), lambda: ctx.call(sibling, id="sibling")])

    office.may_fail.clear()
    rt = await start(claim, sibling, *office.agents)
    run = await rt.start(claim)
    await stopping.wait()
    child = await rt.get("sibling")
    await child.cancel("A person said no.")  # after its parent's cancel, which it has yet to act on
    may_stop.set()
    await at_rest(rt)
    office.down = False
    await run.resume()
    with pytest.raises(RunFailed, match="A person said no"):
        await run.result()
    assert (await kinds(child)).count("run.cancelling") == 1
    assert office.ledger == {"a": 1}


async def test_one_supervised_restart_recovers_every_child(start, office, clock):
    @workflow
    async def claim(ctx: Context) -> list:
        return await gathered([lambda name=name: ctx.call(office.clerk, name) for name in "abc"])

    rt = await start(claim, *office.agents, clock=clock)
    run = await rt.start(claim, supervision=Supervision(restarts=1, backoff=Retry(initial=10)))

    async def all_have_failed():
        return len(await rt.runs(status="failed")) == 3

    await eventually(all_have_failed)
    await reaches(run, "waiting", "after its failure")
    office.down = False
    await clock.advance(60)
    assert await run.result() == ["paid"] * 3
    assert office.ledger == dict.fromkeys("abc", 1)


async def test_a_continued_childs_calls_are_not_taken_for_those_of_a_later_equal_call(start, office):
    @workflow
    async def claim(ctx: Context) -> None:
        await gathered([lambda: ctx.call(office.clerk, "a"), lambda: ctx.call(office.patient, "b")])
        await ctx.call(office.pay, "b")

    rt = await start(claim, *office.agents)
    run, sibling = await fail_beside(rt, office, claim)
    await run.resume()
    await eventually(lambda: logged(sibling, "run.resumed"))
    await sibling.signal("go")
    await run.result()
    assert office.ledger["b"] == 2


async def test_a_swallowed_tool_failure_is_not_tried_again(start, office):
    tries = []

    @tool
    async def notify() -> None:
        tries.append(1)
        raise KeyError("nobody")

    @workflow
    async def claim(ctx: Context) -> list:
        async def optional():
            try:
                await ctx.call(notify)
            except ToolFailed:
                return "skipped"

        return await collected([optional, lambda: ctx.call(office.clerk, "a")])

    rt = await start(claim, *office.agents)
    run = await rt.start(claim)
    await reaches(run, "failed")
    office.down = False
    await run.resume()
    assert await run.result() == ["skipped", "paid"]
    assert tries == [1]
