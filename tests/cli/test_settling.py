"""`perdure approve`, `deny`, `resolve`, `resume`, `cancel` and `worker`."""

import signal
from decimal import Decimal

from perdure import Context, tool, workflow
from tests.cli import shop
from tests.support.waiting import eventually, logged, reaches


async def paused(rt, agent, status="waiting"):
    run = await rt.start(agent, "hi")
    return run, [request.id for request in (await reaches(run, status)).requests]


async def test_approve_edits_the_call_and_only_the_addressee_may(shell, rt):
    run, [request] = await paused(rt, "treasury")
    await shell.refused(6, {f"approve {request} --by bob": "Only alice or an owner"})
    edit = ["--arguments", '{"cents": 3}', "--reason", "Agreed by phone."]
    done = await shell("approve", request, "--by", "alice", *edit, "--json")
    assert done.json == {"settled": [request], "outcome": "approved"}
    assert await run.result() == "Result: wired 3"
    [closed] = await logged(run, "request.closed")
    assert (closed.data["by"], closed.data["comment"]) == ("alice", "Agreed by phone.")


async def test_deny_tells_the_model_why_and_that_decision_stands(shell, rt):
    run, [request] = await paused(rt, "support")
    await shell("deny", request, "--reason", "Too much.")
    assert "Too much." in await run.result()
    await shell.refused(6, {f"approve {request}": "already settled: denied"})
    assert shell.effects == []


async def test_resolve_done_gives_the_model_the_result_and_runs_nothing(shell, rt):
    run, [doubt] = await paused(rt, "mailer", "blocked")
    await shell.refused(2, {f"approve {doubt}": f"perdure resolve {doubt}"})
    await shell("resolve", doubt, "done", "--result", '{"id": 7}', "--reason", "It is in the outbox.")
    assert "outbox" not in await run.result()
    assert (await logged(run, "request.closed"))[0].data["comment"] == "It is in the outbox."
    assert (await logged(run, "tool.completed"))[0].data["result"] == {"id": 7}
    assert shell.effects == ["send a"]


async def test_typed_values_are_read_as_their_annotations_ask(shell):
    got = []

    @tool(approval=True)
    async def pay(price: Decimal, rates: list[Decimal], scan: bytes, note: dict) -> str:
        got.extend([str(price), str(rates[0]), scan, note["n"]])
        raise TimeoutError

    @workflow
    async def buy(ctx: Context, _: str) -> list[str]:
        return [await ctx.call(pay, Decimal(1), [], b"", {}), str(await ctx.receive("tip", Decimal))]

    long = "0.12345678901234567890123"
    async with shell.connect(buy) as rt:
        run, [request] = await paused(rt, "buy")
        edit = f'{{"price": 19.90, "rates": [{long}], "scan": "/wA=", "note": {{"n": 0.10}}}}'
        await shell("approve", request, "--arguments", edit)
        [doubt] = (await reaches(run, "blocked")).requests
        await shell("resolve", doubt.id, "done", "--result", "12345")
        await shell("signal", run.id, "tip", "2.50")
        assert await run.result() == ["12345", "2.50"]
    assert got == ["19.90", long, b"\xff\0", 0.1]


async def test_doubts_are_settled_in_bulk_and_one_bad_id_stops_no_other(shell, rt):
    run, _ = await paused(rt, "bulk", "blocked")
    sends = [each.id for each in await rt.requests() if each.tool == "send"]
    done = await shell("resolve", "req_typo", sends[0], "failed", "--result", "bounced", code=5)
    assert sends[0] in done.out and "req_typo" in done.err

    shell.go()
    retried = await shell("resolve", "--all", "--tool", "send", "retry", "--json")
    assert retried.json["settled"] == sends[1:]
    await shell("resolve", "--all", "--run", run.id, "done")
    answer = await run.result()
    assert (answer.count("bounced"), answer.count("sent to"), len(shell.effects)) == (1, 2, 5)
    assert "The call took effect" in answer and "null" not in answer


async def test_resume_continues_a_failed_run_but_not_a_completed_one(shell, rt):
    run, _ = await paused(rt, "fragile", "failed")
    shell.go()
    assert "resumed" in (await shell("resume", run.id)).out
    assert await run.result() == "Mended."
    await shell.refused(6, {f"resume {run.id}": "is completed", f"cancel {run.id}": "already completed"})


async def test_cancel_says_when_it_needs_a_worker_and_force_needs_none(shell):
    async with shell.connect(shop.support) as rt:
        run, _ = await paused(rt, "support")
    assert f"perdure cancel {run.id} --force" in (await shell("cancel", run.id)).out
    assert (await shell("cancel", run.id, "--force", "--json")).json["status"] == "cancelled"


async def test_a_worker_serves_its_agents_for_every_tenant_and_logs_requests(shell):
    worker = shell.start("worker", "shop.py:pair", "shop.py:judge", "shop:echo")
    await worker.says("echo, support, judge")
    async with shell.connect() as rt:
        assert await rt.tenant("acme").run("echo", "hi") == "You said: hi"
        _, [request] = await paused(rt, "support")
    await worker.says(f"perdure approve {request}")
    worker.popen.send_signal(signal.SIGINT)
    assert (await worker.done()).code == 0


async def test_a_stopping_worker_lets_a_tool_finish(shell):
    worker = shell.start("worker", "shop.py")
    await worker.says(".db. Ctrl-C stops.")
    async with shell.connect() as rt:
        run = await rt.start("cashier", "hi")
        await eventually(lambda: shell.effects)
        worker.popen.terminate()
        shell.go()
        assert (await worker.done()).code == 0
        assert len(await logged(run, "tool.completed")) == 1


async def test_a_worker_that_is_told_again_and_again_does_not_wait_for_a_stuck_tool(shell):
    shell.env["PERDURE_DRAIN"] = "600"
    worker = shell.start("worker", "shop.py:cashier")
    await worker.says("Working")
    async with shell.connect() as rt:
        await rt.start("cashier", "hi")
    await eventually(lambda: shell.effects)
    # Signals that arrive together count as one.
    await eventually(lambda: worker.popen.terminate() or worker.popen.poll() is not None)
    assert "work in flight" in (await worker.done()).err
