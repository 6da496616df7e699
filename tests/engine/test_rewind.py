"""`run.rewind` of workflows: what is kept, and what is never done twice without a person's word."""

import asyncio
from contextlib import suppress
from uuid import uuid4

import pytest
from pydantic import BaseModel, Field

from perdure import (
    Agent,
    Approval,
    Budget,
    Caller,
    Conflict,
    Context,
    InvalidInput,
    NotAllowed,
    NotExecuted,
    OutcomeUnknown,
    RunCancelled,
    RunFailed,
    ThreadBusy,
    ToolContext,
    ToolFailed,
    block_tools,
    cap_calls,
    tool,
    workflow,
)
from perdure.fabric.engine.effects.child import ChildCall
from perdure.fabric.engine.effects.child_handle import ChildMessage
from perdure.testing import ScriptedModel, check_replay
from tests.support.waiting import eventually, logged, reaches

ledger = []
code = {}
"""What today's workflows do, by name. Changing it is a deploy."""
errors = []
"""What the next calls of `pay` raise, after their effect."""


@pytest.fixture(autouse=True)
def fresh():
    for each in (ledger, code, errors):
        each.clear()


@tool
async def pay(what: str) -> str:
    ledger.append(what)
    if errors:
        raise errors.pop()
    return f"receipt {len(ledger)}"


@tool(effect="read")
async def look() -> int:
    ledger.append("look")
    return len(ledger)


@workflow
async def top(ctx: Context):
    return await code["top"](ctx)


@workflow
async def part(ctx: Context, name: str):
    return await code[name](ctx)


def paying(*whats, then=None):
    async def body(ctx):
        receipts = [await ctx.call(pay, what) for what in whats]
        if then:
            raise then
        return receipts

    return body


@pytest.fixture
async def rt(connect):
    async with connect(top, part) as rt:
        yield rt


async def ended(rt, body, **options):
    code["top"] = body
    run = await rt.start(top, **options)
    with suppress(RunFailed):
        await run.result()
    return run


async def rewound(run, body, to=1):
    code["top"] = body
    return await run.rewind(to=to)


async def asked(run, kind="approval"):
    [request] = (await run.wait()).requests
    assert request.kind == kind
    return request


async def seq_of(run, kind, number=0):
    return (await logged(run, kind))[number].seq


async def test_earlier_effects_are_kept_and_later_calls_get_their_recorded_results(rt):
    async def body(ctx):
        return [await ctx.call(look), await ctx.call(look), await ctx.call(pay, "rent")]

    run = await ended(rt, body, metadata={"claim": 7})
    before = await logged(run)
    again = await run.rewind(to=await seq_of(run, "tool.started", 1))
    assert await again.result() == [1, 4, "receipt 3"]
    assert ledger == ["look", "look", "rent", "look"]

    old, new = await run.state(), await again.state()
    assert (old.rewinds, new.rewound_from, new.thread) == ((again.id,), run.id, old.thread)
    assert {each.id for each in await rt.runs(metadata={"claim": 7})} == {run.id, again.id}
    assert (await logged(run), await run.unread()) == (before, [])
    assert (await rt.verify()).ok
    await check_replay(again)
    assert await rt.delete(top, old.thread) == 2


async def test_another_call_of_the_tool_needs_an_owner_who_is_shown_the_earlier_one(rt):
    run = await ended(rt, paying("rent"))
    denied = await rewound(run, paying("the rent"))
    request = await asked(denied)
    assert request.arguments == {"what": "the rent"}
    assert f"pay(what='rent') took effect in run {run.id}" in request.prompt
    with pytest.raises(NotAllowed):
        await rt.approve(request.id, by=Caller("ann"))
    await rt.deny(request.id)
    with pytest.raises(RunFailed, match="denied"):
        await denied.result()

    approved = await run.rewind(to=1)
    await rt.approve((await asked(approved)).id)
    assert await approved.result() == ["receipt 2"]
    # Each of the family is bound by all the others.
    for member in (run, denied, approved):
        assert await (await rewound(member, paying("the rent", "rent"))).result() == [
            "receipt 2",
            "receipt 1",
        ]
    assert ledger == ["rent", "the rent"]


@pytest.mark.parametrize("kept", [0, 1])
async def test_each_of_two_equal_calls_answers_one_and_a_third_is_asked_about(rt, kept):
    run = await ended(rt, paying("fee", "fee", then=KeyError()))
    again = await rewound(run, paying("fee", "fee", "fee"), await seq_of(run, "tool.started", kept))
    request = await asked(again)
    assert ledger == ["fee", "fee"]
    await rt.approve(request.id)
    assert await again.result() == ["receipt 1", "receipt 2", "receipt 3"]
    last = await again.rewind(to=await seq_of(again, "request.opened"))
    assert await last.result() == ["receipt 1", "receipt 2", "receipt 3"]


class Order(BaseModel):
    item: str
    number: str = Field(default_factory=lambda: uuid4().hex)


async def test_generated_values_and_defaults_are_not_compared(rt):
    @tool
    async def order(
        order: Order, note: str, token: str = Field(default_factory=lambda: uuid4().hex)
    ) -> Order:
        ledger.append(token)
        return order

    @tool
    async def send(token: str = Field(default_factory=lambda: uuid4().hex), copies: int = 1) -> None:
        ledger.append(token)

    async def body(ctx):
        await ctx.call(send, copies=1)
        return (await ctx.call(order, {"item": "tea"}, f"{ctx.uuid()} at {ctx.now().isoformat()}")).number

    run = await ended(rt, body)
    assert await (await run.rewind(to=1)).result() == await run.result()
    assert len(ledger) == 2


async def test_calls_are_compared_at_any_depth_wherever_they_have_moved(rt):
    code["leaf"] = paying("deep")
    code["middle"] = lambda ctx: ctx.call(part, "leaf", id="chosen")

    async def moved(ctx):
        code["leaf"] = paying("shallow")
        return [await ctx.call(pay, "deep"), await ctx.call(part, "middle")]

    async def body(ctx):
        await ctx.call(part, "middle")
        await ctx.call(pay, "shallow")

    run = await ended(rt, body)
    assert await (await rewound(run, moved)).result() == ["receipt 1", ["receipt 2"]]

    code["leaf"] = paying("other")
    again = await rewound(run, body)
    assert (await asked(again)).run_id != again.id
    assert ledger == ["deep", "shallow"]


async def test_parallel_children_share_the_recorded_calls_out(rt):
    code["leaf"] = paying("fee")

    def children(count):
        return lambda ctx: asyncio.gather(*(ctx.call(part, "leaf") for _ in range(count)))

    again = await rewound(await ended(rt, children(2)), children(3))
    await rt.approve((await eventually(rt.requests))[0].id)
    assert sorted(await again.result()) == [["receipt 1"], ["receipt 2"], ["receipt 3"]]


async def test_an_equal_call_for_another_caller_is_another_call(rt):
    code["leaf"] = paying("fee")
    run = await ended(rt, lambda ctx: ctx.call(part, "leaf", caller=Caller("ann")))
    await asked(await rewound(run, lambda ctx: ctx.call(part, "leaf", caller=Caller("bob"))))


@pytest.mark.parametrize(("word", "payments"), [("done", 1), ("retry", 2)])
async def test_a_call_that_failed_is_in_doubt_when_it_is_asked_for_again(rt, word, payments):
    errors.append(KeyError("receipt"))
    run = await ended(rt, paying("rent"))
    again = await run.rewind(to=1)
    await rt.resolve((await asked(again, "doubt")).id, word, result="receipt 1")
    assert await again.result() == [f"receipt {payments}"]
    assert await (await run.rewind(to=1)).result() == [f"receipt {payments}"]
    assert len(ledger) == payments


async def test_a_kept_failure_stays_one_and_still_guards_its_call(rt):
    async def insisting(ctx):
        with suppress(ToolFailed):
            await ctx.call(pay, "rent")
        await ctx.call(pay, "rent")

    errors.append(KeyError("receipt"))
    run = await ended(rt, paying("rent"))
    end = await seq_of(run, "run.failed")
    again = await run.rewind(to=end)
    await reaches(again, "failed")
    await again.resume()
    await reaches(again, "failed")
    await asked(await rewound(run, insisting, end), "doubt")
    assert ledger == ["rent"]


async def test_a_call_that_was_not_executed_is_simply_made(rt):
    errors.append(NotExecuted())
    run = await ended(rt, paying("rent"))
    assert await (await rewound(run, paying("the rent"))).result() == ["receipt 2"]


async def test_an_unfinished_idempotent_call_goes_on_under_its_key(rt):
    @tool(effect="idempotent")
    async def put(ctx: ToolContext, id: str) -> None:
        ledger.append((ctx.idempotency_key, id))
        if len(ledger) == 1:
            raise KeyError

    run = await ended(rt, lambda ctx: ctx.call(put, str(ctx.uuid())))
    for _ in range(2):
        await (await run.rewind(to=1)).result()
    assert ledger == [ledger[0]] * 2


@pytest.mark.parametrize(("then", "now"), [("read", "once"), ("once", "read"), ("idempotent", "idempotent")])
async def test_only_a_tool_that_was_and_is_read_runs_again(rt, then, now):
    def calling(effect):
        declared = tool(effect=effect)(pay.fn)
        return lambda ctx: ctx.call(declared, "rent")

    assert await (await rewound(await ended(rt, calling(then)), calling(now))).result() == "receipt 1"


async def test_open_doubts_are_settled_first_and_their_word_is_the_record(rt):
    errors.append(OutcomeUnknown())
    code["leaf"] = paying("rent")
    code["top"] = lambda ctx: ctx.call(part, "leaf")
    run = await rt.start(top)
    doubt = await asked(run, "doubt")
    await run.cancel(force=True)
    with pytest.raises(Conflict, match=f"perdure resolve {doubt.id}"):
        await run.rewind(to=1)
    await rt.resolve(doubt.id, "done", result="found")
    assert await (await run.rewind(to=1)).result() == ["found"]
    assert ledger == ["rent"]


async def test_of_two_operators_one_rewinds_and_nobody_resumes(rt):
    run = await ended(rt, paying("rent", then=KeyError()))
    code["top"] = lambda ctx: ctx.receive("go")
    results = await asyncio.gather(*(run.rewind(to=1) for _ in range(4)), return_exceptions=True)
    [again] = [each for each in results if not isinstance(each, Conflict)]
    await again.signal("go")
    await again.result()
    with pytest.raises(Conflict, match=f"it was rewound. Go on with {again.id}"):
        await run.resume()


async def test_the_same_id_gives_the_same_rewind_and_mistakes_are_named(rt):
    code["leaf"] = paying("rent")
    run = await ended(rt, lambda ctx: ctx.call(part, "leaf", id="child"), thread="t")
    code["top"] = lambda ctx: ctx.receive("go")
    again, same = await asyncio.gather(run.rewind(to=1, id="again"), run.rewind(to=1, id="again"))
    assert (again.id, same.id, (await run.state()).rewinds) == ("again", "again", ("again",))
    for mistake, error, words in [
        (run.rewind(to=2, id="again"), Conflict, "Use a new id"),
        (run.rewind(to=1, id="child"), Conflict, "Use a new id"),
        (run.rewind(to=0), InvalidInput, "to"),
        (run.rewind(to=99), InvalidInput, "Give one from 1 to 4"),
        (again.rewind(to=1), Conflict, "Wait for it to end"),
        ((await rt.get("child")).rewind(to=1), Conflict, f"Rewind the root, {run.id}"),
    ]:
        with pytest.raises(error, match=words):
            await mistake
    await again.cancel(force=True)
    await rt.start(top, thread="t")
    with pytest.raises(ThreadBusy):
        await run.rewind(to=1)


async def test_a_later_run_of_the_thread_may_have_done_the_work(rt):
    run = await ended(rt, paying(then=KeyError()), thread="t")
    later = await ended(rt, paying("rent"), thread="t")
    again = await rewound(run, paying("fee", "rent"))
    assert later.id in (await asked(again)).prompt
    assert ledger == ["rent", "fee"]


async def test_detached_children_their_signals_and_publications_are_not_repeated(rt):
    async def listening(ctx):
        await ctx.call(pay, await ctx.receive("go"))
        await ctx.receive("never")

    def telling(child="listening", signal="hello", news="leaf"):
        async def body(ctx):
            handle = await ctx.start(part, child, detach=True)
            await handle.signal("go", signal)
            return handle.id, await ctx.publish("news", news)

        return body

    code.update(listening=listening, leaf=paying("read"))
    await rt.follow(part, "news")
    run = await ended(rt, telling())
    await eventually(lambda: len(ledger) == 2)
    assert await (await run.rewind(to=1)).result() == await run.result()
    for body, words in [
        (telling(child="leaf"), "'listening'"),
        (telling(signal="hi"), "value='hello'"),
        (telling(news="other"), "payload='leaf'"),
        (paying("hi"), "pay(what='hello')"),
    ]:
        again = await rewound(run, body)
        request = await asked(again)
        assert words in request.prompt
        await rt.deny(request.id)
        await reaches(again, "failed")
    assert len(await rt.runs(agent="part")) == 2
    assert await (await rt.get((await run.result())[0])).unread() == []

    again = await rewound(run, telling(news="other"))
    code["other"] = paying()
    await rt.approve((await asked(again)).id)
    await again.result()
    assert len(await rt.runs(agent="part")) == 3


@pytest.mark.parametrize("how", ["signal", "steer"])
async def test_a_message_to_a_detached_run_that_a_cancel_left_without_its_event_is_not_repeated(
    connect, monkeypatch, how
):
    clerk = Agent("clerk", model=ScriptedModel(["Noted."]))
    delivered = asyncio.Event()
    owner, name = (ChildMessage, "_sent") if how == "signal" else (ChildCall, "_steer")

    async def hang(*_):
        delivered.set()
        await asyncio.Event().wait()

    async def listening(ctx):
        await ctx.receive("never")

    async def body(ctx):
        if how == "steer":
            await ctx.start(clerk, "More.", detach=True, thread="t", busy="steer")
        else:
            await (await ctx.start(part, "listening", detach=True)).signal("go", "hello")

    code.update(listening=listening, telling=body)
    async with connect(part, clerk) as rt:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, hang)
            run = await rt.start(part, "telling")
            await delivered.wait()
            await run.cancel(force=True)
            await reaches(run, "cancelled")
        assert "may have taken effect" in (await asked(await run.rewind(to=1))).prompt


async def test_a_child_without_an_outcome_starts_anew_and_gets_its_signals_again(rt):
    async def leaf(ctx):
        return [await ctx.call(pay, await ctx.receive("go")), await ctx.receive("go")]

    async def body(ctx):
        child = await ctx.start(part, "leaf")
        await child.signal("go", "rent")
        seen = await ctx.call(pay, f"for {child.id}")
        await child.signal("go", "end")
        return seen, await child.result()

    code["leaf"] = leaf
    run = await ended(rt, body)
    again = await run.rewind(to=await seq_of(run, "child.signalled", 1))
    assert await again.result() == await run.result()
    last = await again.rewind(to=await seq_of(again, "child.completed"))
    assert await last.result() == await run.result()
    assert len(ledger) == 2
    await check_replay(last)


async def test_a_rewind_goes_on_after_a_restart_and_not_from_a_clean_up(connect):
    @workflow
    async def rounds(ctx: Context, number: int):
        try:
            receipt = await ctx.call(pay, "fee")
            if number < 2:
                ctx.restart(number + 1)
            return receipt, await ctx.receive("go")
        except asyncio.CancelledError:
            await ctx.call(look)
            raise

    async with connect(rounds) as rt:
        run = await rt.start(rounds, 1)
        await reaches(run, "waiting")
        await run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()
        with pytest.raises(InvalidInput, match="and then cleaned up"):
            await run.rewind(to=await seq_of(run, "run.cancelled"))
        again = await run.rewind(to=await seq_of(run, "run.restarted") + 1)
        await again.signal("go", "on")
        assert tuple(await again.result()) == ("receipt 2", "on")
        assert ledger == ["fee", "fee", "look"]


async def test_it_runs_as_the_originals_caller_under_todays_rules(connect):
    @tool(approval=Approval(to="role:finance"))
    async def refund(ctx: ToolContext) -> str:
        return ctx.caller.id

    ann = Caller("ann")
    async with connect(top) as rt:
        code["top"] = lambda ctx: ctx.call(refund)
        run = await rt.via("web", caller=ann).start(top, budget=Budget(children=0))
        await rt.approve((await asked(run)).id)
        await run.result()
        with pytest.raises(NotAllowed, match="Only an owner"):
            await run.rewind(to=1)
        again = await (await rt.get(run.id)).rewind(to=1)
        assert (await again.result(), (await again.state()).caller) == ("ann", "ann")
        with pytest.raises(RunFailed, match="Budget"):
            await (await rewound(again, lambda ctx: ctx.call("part"))).result()
    async with connect(top, policy=[block_tools(refund)]) as rt:
        with pytest.raises(RunFailed, match="refund"):
            await (await rewound(await rt.get(run.id), lambda ctx: ctx.call(refund))).result()


async def test_kept_calls_count_against_a_cap(connect):
    async def twice(ctx):
        await ctx.call(part, "leaf")
        await ctx.call(look)

    code["leaf"] = lambda ctx: ctx.call(look)
    async with connect(top, part, policy=[cap_calls(1, look)]) as rt:
        run = await ended(rt, lambda ctx: ctx.call(part, "leaf"))
        with pytest.raises(RunFailed, match="at most 1 times"):
            await (await rewound(run, twice, await seq_of(run, "run.completed"))).result()


async def test_large_results_are_kept_and_recorded_with_encryption_on(connect):
    @tool
    async def scan(page: int) -> str:
        ledger.append(page)
        return str(page) * 100_000

    async def body(ctx):
        return [(await ctx.call(scan, page))[-1] for page in (1, 2)]

    async with connect(top, settings={"encryption_key": "k" * 32}) as rt:
        run = await ended(rt, body)
        again = await run.rewind(to=await seq_of(run, "tool.started", 1))
        assert (await again.result(), ledger) == (["1", "2"], [1, 2])
        assert (await rt.verify()).ok
        assert (await run.state()).rewinds == (again.id,)


async def test_a_detached_child_that_outlives_the_erased_original_asks_before_each_call(rt):
    async def late(ctx):
        await ctx.receive("go")
        await ctx.call(pay, "rent")

    async def body(ctx):
        return (await ctx.start(part, "late", detach=True)).id

    run = await ended(rt, paying("rent"), thread="t")
    code.update(late=late, top=body)
    child = await rt.get(await (await run.rewind(to=1)).result())
    await rt.delete(top, "t")
    await child.signal("go")
    await asked(child)
    assert ledger == ["rent"]
