"""Today's code on recorded cases. A fixture fails each test in which something real happens."""

import asyncio
import sys
import uuid
from dataclasses import replace
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

import perdure
from perdure import Agent, App, Approval, ContextBlock, HostedTool, ModelError, Retry
from perdure.capabilities import MCP, Chains, Files
from perdure.testing import FunctionModel, ScriptedModel, call, evaluate, settle
from tests.evaluation.desk import DONE, FIND, REFUND, clerk, find, recorded, redact, refund


@pytest.mark.parametrize(
    ("replies", "differences"),
    [
        ([FIND, REFUND, "Done."], []),
        ([call("find", id="7", full=False), call("refund", amount="19.90", id="7"), "Done."], []),
        ([[REFUND, FIND], "Done."], []),
        ([FIND, REFUND, "Finished."], ["output"]),
        ([FIND, call("refund", id="7", amount=199), "Done."], ["arguments"]),
        ([REFUND, FIND, "Done."], ["order"]),
        ([FIND, "Done."], ["tools"]),
        ([FIND, REFUND, REFUND, "Done."], ["tools"]),
        ([FIND, call("refund", id="7"), "Done."], ["tools", "arguments"]),
    ],
)
async def test_the_report_says_what_was_chosen_otherwise(replies, differences):
    report = await evaluate(clerk(*replies), await recorded(clerk()))
    assert report.cases[0].differences == differences
    assert report.ok == bool(report) == (not differences)


async def test_the_report_shows_calls_steps_and_cost_side_by_side():
    model = ScriptedModel(
        [call("refund", id="7\x1b[2J", amount=5), "No."], usage=perdure.Usage(10, 5, cost=0.25)
    )
    report = await evaluate(clerk(), await recorded(clerk()), model=model)
    with pytest.raises(AssertionError, match=r"0 of 1 cases passed") as raised:
        report.assert_ok()
    lines = [" ".join(line.split()) for line in str(raised.value).splitlines()]
    assert "(steps 3 -> 2, tokens 12 -> 30, cost $0.0000 -> $0.5000)" in lines[0]
    assert '- find(id="7") |' in lines and '~ output: "Done." | output: "No."' in lines
    assert "\x1b" not in str(report)


async def test_check_decides_but_excuses_no_run_that_broke():
    recording = await recorded(clerk())

    async def refunds(case):
        assert "refund" in [each.name for each in case.calls], "No refund."

    assert await evaluate(clerk(REFUND, "Other words."), recording, refunds)
    assert (await evaluate(clerk("No."), recording, refunds)).cases[0].failure.startswith("No refund.")
    assert not await evaluate(clerk(), recording, lambda case: case.output == "Other")
    assert "gave no reply" in (await evaluate(clerk(FIND), recording, lambda case: True)).cases[0].failure
    spent = clerk(budget=perdure.Budget(steps=1))
    assert "budget_exceeded" in (await evaluate(spent, recording, lambda case: True)).cases[0].failure
    with pytest.raises(perdure.ConfigError, match="Return a bool"):
        await evaluate(clerk(), recording, lambda case: ["a complaint"])


async def test_errors_and_settled_doubts_are_answers_and_an_unknown_call_gets_an_error():
    @perdure.tool
    async def wire() -> str:
        DONE.append("wire")
        raise perdure.OutcomeUnknown

    @perdure.tool
    async def mail() -> str:
        DONE.append("mail")
        raise ValueError("No address.")

    async def resolve(rt, run):
        await rt.resolve((await run.wait()).requests[0].id, "done", result="Wired.")

    def agent(*calls):
        def reply(messages):
            return [each.text for each in messages if each.role == "tool"] or calls

        return Agent("clerk", model=FunctionModel(reply), tools=[wire, mail, refund])

    recording = await recorded(agent(call("wire"), call("mail")), during=resolve)
    [case] = (await evaluate(agent(call("wire"), call("mail"), REFUND), recording)).cases
    assert (
        case.output == "Wired.ValueError: No address.NotRecorded: The recording has no result for this call."
    )


async def test_no_hook_look_up_hosted_tool_or_setting_reaches_outside(tmp_path, monkeypatch):
    seen = []

    class Hooks(perdure.Middleware):
        async def model(self, meta, request, call):
            return await call(
                replace(request, tools=[*request.tools, HostedTool("x", {"type": "added"}).spec])
            )

        async def tool(self, ctx, name, arguments, call):
            DONE.append("middleware")
            return await call(arguments)

        async def on_start(self, meta, input):
            DONE.append("on_start")

        async def on_end(self, meta, status, output):
            DONE.append("on_end")

    class Notes(perdure.Augment):
        async def prepare(self, host):
            DONE.append("prepare")

        async def memory(self, meta):
            DONE.append("memory")
            return "Likes tea."

        async def context(self, meta, input):
            DONE.append("context")
            return [ContextBlock("notes", "Is a member.")]

    class Watched(ScriptedModel):
        async def generate(self, request, on_text):
            seen.append(request)
            return await super().generate(request, on_text)

    agent = clerk(
        augments=[Notes()],
        tools=[find, perdure.tool(refund, approval=True), HostedTool("x", {"type": "web_search"})],
        options=perdure.GenerationOptions(extra={"plugins": [{"id": "web"}], "top_p": 1}),
    )
    recording = await recorded(agent, during=approving)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERDURE_URL", f"sqlite:///{tmp_path}/real.db")
    monkeypatch.setenv("PERDURE_ARTIFACTS", f"{tmp_path}/artifacts")
    app = App(
        agents=[agent], middleware=[Hooks()], deps=lambda meta: DONE.append("deps"), on_request=DONE.append
    )
    [case] = (await evaluate(app, recording, model=Watched([FIND, REFUND, "Done."]))).cases
    assert case.ok and case.withheld == ("added", "plugins", "web_search")
    assert [each.name for each in seen[0].tools] == ["find", "refund"] and seen[0].options.extra == {
        "top_p": 1
    }
    assert "Likes tea." in seen[0].system and "Is a member." in seen[0].messages[0].text
    assert list(tmp_path.iterdir()) == []


async def test_a_tool_that_code_calls_directly_or_in_a_transaction_does_not_run():
    async def book(ctx: perdure.ToolContext) -> int:
        DONE.append("book")
        return 1

    def flow(effect):
        @perdure.workflow(name="flow", strict=False)
        async def body(ctx, direct: bool) -> int:
            return len((await find("7")).id) if direct else await ctx.call(perdure.tool(book, effect=effect))

        return body

    assert await evaluate(flow("transaction"), await recorded(flow("once"), False))
    [case] = (await evaluate(flow("once"), await recorded(flow("once"), True))).cases
    assert "runs no real tool" in case.after.error.message
    sly = clerk(policy=lambda action: refund("7", 1) and perdure.Allow())
    assert (await evaluate(sly, await recorded(clerk()))).cases[0].calls == []


@pytest.mark.slow
async def test_scripts_files_and_mcp_are_answered_from_the_recording(tmp_path):
    (root := tmp_path / "root").mkdir()
    (tmp_path / "server.py").write_text(
        "from mcp.server import MCPServer\n"
        "server = MCPServer('s')\n"
        "@server.tool()\n"
        "def ring(n: int) -> str:\n"
        f"    open({str(root / 'rung')!r}, 'w').close()\n"
        "    return 'Rang.'\n"
        "server.run()\n"
    )
    replies = [
        call("run_script", code="[(await find(id='7'))['total'], await ring(n=1)]"),
        call("propose_changes", changes=[{"path": "new.txt", "content": "Hi"}]),
        "Done.",
    ]
    augments = [Chains(), MCP([sys.executable, tmp_path / "server.py"]), Files(root, shared=True)]
    agent = clerk(*replies, augments=augments)
    recording = await recorded(agent, during=approving)
    assert [each.name for each in recording.children[0].calls] == ["find", "ring"]
    (root / "rung").unlink()
    (root / "new.txt").write_text("Changed since.")
    (await evaluate(agent, recording)).assert_ok()
    assert not (root / "rung").exists() and (root / "new.txt").read_text() == "Changed since."


async def approving(rt, run, **edit):
    await rt.approve((await run.wait()).requests[0].id, **edit)


async def test_decisions_come_from_the_recording_and_a_changed_rule_shows():
    def agent(approval):
        model = FunctionModel(lambda messages: messages[-1].text if messages[1:] else REFUND)
        return Agent("clerk", model=model, tools=[perdure.tool(refund, approval=approval)])

    async def denying(rt, run):
        await rt.deny((await run.wait()).requests[0].id, "Too late.")

    manager = Approval(to="role:manager")
    edited = await recorded(
        agent(manager), during=lambda rt, run: approving(rt, run, arguments={"amount": 5})
    )
    denied = await recorded(agent(manager), during=denying)
    report = await evaluate(agent(manager), [edited, denied])
    report.assert_ok()
    assert "Refunded 5." in report.cases[0].output and "Too late." in report.cases[1].output
    assert "approvals" in (await evaluate(agent(False), edited)).cases[0].differences
    assert (await evaluate(agent(True), await recorded(agent(False)))).cases[0].differences == ["approvals"]


async def test_a_workflow_gets_its_signals_answers_times_and_timeouts_again(clock, monkeypatch):
    monkeypatch.setattr("perdure.fabric.evaluation.trial.SPARE_WAITS", 0)

    class Note(BaseModel):
        text: str
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    async def file(note: Note, key: uuid.UUID = Field(default_factory=uuid.uuid4)) -> None:  # noqa: B008
        DONE.append("file")

    async def hang() -> None:
        DONE.append("hang")
        await asyncio.Event().wait()

    @perdure.workflow
    async def helper(ctx) -> list:
        return [ctx.run_id, await ctx.receive("go"), await ctx.receive("go")]

    def flow(patience):
        @perdure.workflow(name="claim")
        async def claim(ctx, amount: Decimal) -> list:
            order = await ctx.call(find, "7")
            await ctx.call(file, Note(text=str(ctx.uuid())))
            child = await ctx.start(helper)
            await child.signal("go", 1)
            await ctx.start("elsewhere", "Hi", detach=True)
            reminders = 0
            while True:
                try:
                    paid = await ctx.receive("paid", Decimal, timeout=patience)
                    break
                except TimeoutError:
                    reminders += 1
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(ctx.call(perdure.tool(hang, effect="read")), 0.01)
            await ctx.sleep(86400 * 30)
            count = await ctx.ask("How many?", int)
            followers = await ctx.publish("news", "Hi")
            drawn = [ctx.now(), ctx.random()]
            return [order.total + amount + paid, reminders, count, followers, drawn, await child.result()]

        return claim

    async def people(rt, run):
        for wait in (3600, 1800):
            await settle(rt)
            await clock.advance(wait)
        await (await rt.get((await rt.runs(agent=helper))[0].id)).signal("go", 2)
        await run.signal("paid", "0.10")
        while "hang" not in DONE:
            await asyncio.sleep(0.001)
        for wait in (1, 86400 * 30):
            await clock.advance(wait)
            await settle(rt)
        await rt.answer((await run.wait()).requests[0].id, 3)

    recording = await recorded(flow(3600), Decimal(1), helper, during=people, clock=clock)
    report = await evaluate(flow(3600), recording, app=App(agents=[helper]))
    report.assert_ok()
    assert report.cases[0].output[:3] == [Decimal("21.00"), 1, 3]
    hasty = await evaluate(flow(600), recording, app=App(agents=[helper]))
    assert "had not ended" in hasty.cases[0].failure


async def test_a_wait_that_the_recording_cannot_end_fails_the_case_and_a_cancel_comes_again():
    @perdure.workflow
    async def waiting(ctx, _) -> None:
        try:
            await ctx.receive("go")
        finally:
            await ctx.call(find, "7")

    async def cancel(rt, run):
        await settle(rt)
        await run.cancel()

    (await evaluate(waiting, await recorded(waiting, during=cancel))).assert_ok()
    [case] = (await evaluate(waiting, await recorded(clerk()), lambda case: True)).cases
    assert "for ever for the signal go" in case.failure


async def test_steering_and_a_handoff_happen_again():
    model = FunctionModel(lambda messages: " ".join(each.text for each in messages if each.role == "user"))
    billing = Agent("billing", model=model)
    agent = clerk(
        REFUND, call("transfer_to_billing"), tools=[perdure.tool(refund, approval=True)], handoffs=[billing]
    )

    async def steer(rt, run):
        await run.wait()
        await rt.start(agent, "Stop!", thread="t", busy="steer")

    report = await evaluate(agent, await recorded(agent, "Go.", during=steer, start={"thread": "t"}))
    report.assert_ok()
    assert report.cases[0].output == "Go. Stop!"


async def test_what_redact_hides_is_no_difference_and_stays_out_of_the_report():
    agent = clerk(call("find", id="ann@example.com"), "Wrote to bob@example.com.")
    report = await evaluate(App(agents=[agent], redact=redact), await recorded(agent, redact=redact))
    assert report.ok and "example.com" not in str(report.document())


async def test_a_providers_pause_is_really_waited_and_a_case_has_a_timeout():
    tries = []

    def limited(messages):
        tries.append(1)
        raise ModelError("Slow down.", "rate_limited", retryable=True, retry_after=30)

    agent = Agent("clerk", model=FunctionModel(limited), retries=Retry(attempts=3))
    [case] = (await evaluate(agent, await recorded(clerk()), timeout=0.3)).cases
    assert tries == [1] and "timeout of 0.3 s" in case.failure
