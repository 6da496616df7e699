"""Sync tools share a bounded pool of threads."""

import asyncio
import threading

import perdure
from perdure import Context, ToolFailed, cap_calls, tool, workflow
from tests.support.waiting import eventually, kinds, reaches


class Work:
    """A sync tool whose calls each end when the test lets one, and a workflow that fans out over it."""

    def __init__(self, **options):
        self.began = []
        self.may_end = threading.Semaphore(0)

        @tool(**options)
        def work(name: str) -> str:
            self.began.append(name)
            assert self.may_end.acquire(timeout=30)
            return name

        @workflow
        async def fan(ctx: Context, names: list[str]) -> list[str]:
            done = await asyncio.gather(*(ctx.call(work, name) for name in names), return_exceptions=True)
            return [each.type if isinstance(each, ToolFailed) else each for each in done]

        self.fan = fan

    def connect(self, threads, **options):
        return perdure.connect("memory://", agents=[self.fan], settings={"tool_threads": threads}, **options)

    async def has_begun(self, calls):
        await eventually(lambda: len(self.began) >= calls)
        assert len(self.began) == calls


async def test_by_default_200_run_at_once_and_the_rest_have_no_intent_yet():
    work = Work()
    names = [str(n) for n in range(260)]
    async with work.connect(None, concurrency=5) as rt:
        run = await rt.start(work.fan, names)
        await work.has_begun(200)
        assert (await kinds(run)).count("tool.started") == 200
        work.may_end.release(260)
        assert await run.result() == names
    assert sorted(work.began) == sorted(names)


async def test_tenants_and_their_runs_take_turns():
    work = Work()
    async with work.connect(2) as rt:
        runs = [await rt.start(work.fan, ["big"] * 10)]
        await work.has_begun(2)
        for tenant, name in [(rt, "small"), (rt.tenant("other"), "other")]:
            runs.append(await tenant.start(work.fan, [name]))
            await reaches(runs[-1], "running")
        for calls in (3, 4, 5):
            work.may_end.release()
            await work.has_begun(calls)
        assert work.began[2] == "other"
        assert "small" in work.began
        work.may_end.release(12)
        await asyncio.gather(*(run.result() for run in runs))


async def test_a_cancel_ends_the_wait_for_a_thread():
    work = Work()
    async with work.connect(1) as rt:
        first = await rt.start(work.fan, ["first"])
        await work.has_begun(1)
        second = await rt.start(work.fan, ["second"])
        await reaches(second, "running")
        await second.cancel()
        await reaches(second, "cancelled")
        work.may_end.release(2)
        assert (await first.result(), await rt.run(work.fan, ["third"])) == (["first"], ["third"])
    assert work.began == ["first", "third"]


async def test_a_thread_past_its_timeout_keeps_its_place_and_waiting_spends_no_timeout():
    work = Work(effect="read", timeout=0.5)
    async with work.connect(1) as rt:
        run = await rt.start(work.fan, ["slow", "next"])

        async def has_timed_out():
            return "tool.failed" in await kinds(run)

        await eventually(has_timed_out)
        assert work.began == ["slow"]
        work.may_end.release(2)
        assert await run.result() == ["TimeoutError", "next"]


async def test_a_cap_counts_the_calls_that_wait_for_a_thread():
    work = Work()
    work.may_end.release(10)
    async with work.connect(1, policy=cap_calls(3)) as rt:
        assert await rt.run(work.fan, list("abcde")) == ["a", "b", "c", "Denied", "Denied"]
