"""Deciding."""

from playwright.async_api import expect

from perdure import Agent, Context, workflow
from perdure.capabilities import Files
from perdure.testing import ScriptedModel, call
from tests.console.harness import IN_BROWSER, button, console, payer, support, visit

pytestmark = IN_BROWSER


async def test_the_inbox_settles_a_doubt_a_question_and_a_change_plan(page, tmp_path):
    @workflow
    async def asker(ctx: Context) -> str:
        return await ctx.ask("Which colour?", str)

    plan = call("propose_changes", changes=[{"path": "notes.txt", "content": "Hello\n"}])
    writer = Agent("writer", model=ScriptedModel([plan, "Done."]), augments=[Files(tmp_path)])
    async with console(page, payer, asker, writer) as rt:
        runs = [await rt.start(payer, "Pay"), await rt.start(asker), await rt.start(writer, "Write")]
        await visit(page, "Inbox")
        await page.get_by_label("Its result").fill("receipt 7")
        await button(page, "It happened").click()
        await page.get_by_label("Your answer").fill("teal")
        await page.keyboard.press("Enter")
        await expect(page.locator(".diff .good")).to_have_text("+Hello")
        await button(page, "Approve").click()
        await expect(page.get_by_text("Nothing needs you")).to_be_visible()
        assert [await run.result() for run in runs] == ["Result: receipt 7", "teal", "Done."]
        assert (tmp_path / "notes.txt").read_text() == "Hello\n"


async def test_a_bulk_decision_settles_only_what_is_ticked(page):
    async with console(page, support) as rt:
        for _ in range(3):
            await (await rt.start(support, "Refund me")).wait()
        last = (await rt.requests())[-1]
        await visit(page, "Inbox")
        await page.get_by_label("Select all").check()
        await page.get_by_label("Select refund").last.uncheck()
        await button(page.locator(".bulk"), "Approve").click()
        await button(page.get_by_role("dialog", name="Settle 2 approvals?"), "Approve").click()
        await expect(page.get_by_role("article")).to_have_count(1)
        assert await rt.requests() == [last]
