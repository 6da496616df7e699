"""A client that ends a run by force takes its own message back out of the inbox."""

import asyncio
from contextvars import ContextVar

import pytest

import perdure
from perdure import Context, tool, workflow
from perdure.infrastructure.serving_factory import open_backend
from tests.support.waiting import eventually


@pytest.mark.parametrize("effect", ["once", "idempotent"])
async def test_no_tool_starts_if_the_run_is_ended_while_its_worker_fetches_the_cancel(monkeypatch, effect):
    ran, cancels = [], []
    told, intent_stored, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()
    is_client = ContextVar("is_client", default=False)

    @tool(effect=effect)
    async def pay() -> None:
        ran.append("paid")

    @workflow
    async def order(ctx: Context, _: str) -> None:
        await ctx.call(pay)

    async with open_backend("memory://") as backend, perdure.connect(backend, worker=False) as client:
        commit, unread = backend.commit, backend.inbox.unread
        monkeypatch.setattr(backend.notifier, "send", lambda *_: None)  # the worker gets no hint

        async def cancel():
            is_client.set(True)
            await (await client.get("r")).cancel(force=True)
            ended.set()

        async def in_order(commits):
            """The client's message, then the worker's intent, and then the client takes the run."""
            if any(event.kind == "tool.started" for each in commits for event in each.events):
                cancels.append(asyncio.create_task(cancel()))
                await told.wait()
                verdicts = await commit(commits)
                intent_stored.set()
                return verdicts
            if any(each.next and each.next.status == "waiting" for each in commits):
                told.set()
                await intent_stored.wait()
            return await commit(commits)

        async def slow_for_the_worker(*args):
            if not is_client.get():
                await ended.wait()
            return await unread(*args)

        monkeypatch.setattr(backend, "commit", in_order)
        monkeypatch.setattr(backend.inbox, "unread", slow_for_the_worker)
        async with perdure.connect(backend, agents=[order]) as rt:
            run = await rt.start(order, "", id="r")
            await ended.wait()
            await eventually(lambda: not rt._services.store.hints.executing)
            assert (await run.state()).status == "cancelled"
    assert ran == []
