"""The sweep of `test_sweep.py`, for calls that go on in another system, as those of MCP and A2A do."""

import asyncio
from contextlib import AsyncExitStack, suppress
from copy import copy
from itertools import count

import pytest

import perdure
from perdure import Context, OutcomeUnknown, Status, workflow
from perdure.infrastructure.serving_factory import open_backend
from perdure.kernel import Commit, Transition, Wakeup
from perdure.kernel.tools.pending import Ask, Pending
from perdure.kernel.tools.tool import ToolRules, ToolSpec
from tests.engine.test_sweep import QUICK, Interposer, Silent, with_and_without_hints
from tests.support.waiting import eventually


class Task:
    """Its first round begins a task, which asks a question and then ends. `sent` is what the task heard."""

    spec = ToolSpec("remote", "Call another system.", {"type": "object"})
    rules = ToolRules()

    def __init__(self):
        self.sent = []
        self.cancels = 0

    def validate(self, arguments):
        return arguments

    async def approval(self, arguments):
        return None

    async def reconcile(self, ctx, arguments):
        raise OutcomeUnknown

    async def cancel(self, ctx):
        self.cancels += 1

    async def invoke(self, ctx, arguments):
        resumed = ctx.resumed
        if not (resumed and resumed.state):
            self.send("call", resumed)
            raise Pending("the task", {"step": "working"}, under_way=True, pause=0)
        if resumed.answered:
            self.send("answer", resumed)
            return "done"
        raise Pending("an answer", {"step": "asking"}, under_way=True, ask=Ask("Go on?", {"type": "string"}))

    def send(self, what, resumed):
        """A round that is told that it was interrupted looks first. Any other sends blindly."""
        if not (resumed and resumed.interrupted and what in self.sent):
            self.sent.append(what)


class TraceableTask(Task):
    """As A2A's tool, it can find out what an interrupted first round did."""

    def first_state(self, idempotency_key, is_retry):
        return {}


class QuestionFirst(Task):
    """As an MCP server that wants a sign-in or a form, before it takes the call."""

    async def invoke(self, ctx, arguments):
        if not ctx.resumed:
            raise Pending("an answer", {}, under_way=False, ask=Ask("Go on?", {"type": "string"}))
        self.sent += ["call", "answer"]
        return "done"


each_kind = pytest.mark.parametrize("kind", [Task, TraceableTask, QuestionFirst])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("perdure.fabric.engine.effects.rounds.SHORTEST_PAUSE", 0.001)


async def trial(kind, target, hints, act):
    """Gives the tool, the run's state and the doubts left, or None if there were fewer calls."""
    remote = kind()

    @workflow
    async def job(ctx: Context) -> str:
        return await ctx.call(remote)

    async with AsyncExitStack() as stack:
        backend = await stack.enter_async_context(open_backend("memory://"))
        elsewhere = copy(backend)
        if not hints:
            vars(elsewhere)["notifier"] = Silent()
        client = await stack.enter_async_context(perdure.connect(elsewhere, worker=False, settings=QUICK))
        run = await client.start("job", id="r")
        interposer = Interposer(backend, target, lambda: act(remote, backend, run))

        async def has_ended():
            state = await run.state()
            for request in () if state.status.ended else state.requests:
                with suppress(perdure.AlreadySettled):
                    if request.kind == "question":
                        await client.answer(request.id, "yes")
                    elif remote.sent:
                        await client.resolve(request.id, "done", result="by hand")
                    else:
                        await client.resolve(request.id, "retry")
            return state.status.ended

        async with perdure.connect(interposer.view, agents=[job], settings=QUICK):
            await eventually(has_ended, seconds=20)
        return (remote, await run.state(), await client.requests()) if interposer.struck else None


@with_and_without_hints
@each_kind
async def test_nothing_is_sent_once_a_cancel_has_returned_and_the_task_is_told_to_stop(kind, hints):
    sent_before = []

    async def cancel(remote, backend, run):
        await run.cancel()
        sent_before[:] = remote.sent
        await asyncio.sleep(0)  # a hint from another process takes a turn of the loop

    reached = set()
    for target in count(1):
        if not (found := await trial(kind, target, hints, cancel)):
            break
        remote, state, left = found
        where = f"before call {target}"
        assert remote.sent == sent_before, where
        assert state.status == "cancelled" or remote.sent == ["call", "answer"], where
        is_left_running = remote.sent == ["call"]
        assert remote.cancels == is_left_running, where
        assert [each.kind for each in left] == ["doubt"] * is_left_running, where
        reached.add(len(remote.sent))
    assert len(reached) > 1


@with_and_without_hints
@each_kind
async def test_nothing_is_sent_twice_when_the_lease_is_lost(kind, hints):
    async def take_over(remote, backend, run):
        if await backend.runs.find("default", statuses={Status.RUNNING}, limit=1):
            due = Transition(Status.WAITING, "another worker", Wakeup(at=0))
            await backend.commit([Commit(id="take", tenant="default", run_id=run.id, at=0, next=due)])

    for target in count(1):
        if not (found := await trial(kind, target, hints, take_over)):
            break
        remote, state, left = found
        where = f"before call {target}"
        assert (state.status, list(left), remote.cancels) == ("completed", [], 0), where
        # Only a task whose id was lost with the lease is left to a person.
        assert remote.sent == ["call", "answer"] or (kind is Task and remote.sent == ["call"]), where
    assert target > 1
