"""Chat."""

import asyncio

from playwright.async_api import expect

from perdure import Agent
from tests.console.harness import IN_BROWSER, button, console, say, support, visit

pytestmark = IN_BROWSER


async def test_a_chat_asks_for_approval_and_survives_a_reload(page):
    async with console(page, support):
        await visit(page, "Chat")
        await say(page, "Refund me")
        await expect(page.get_by_role("article")).to_contain_text("1999")
        await page.reload()
        await page.get_by_text("Edit the arguments").click()
        await page.get_by_label("Arguments").fill("{cents")
        await button(page, "Approve").click()
        await expect(page.get_by_role("status")).to_contain_text("must be JSON")
        await page.get_by_label("Arguments").fill('{"cents": 100}')
        await button(page, "Approve").click()
        await expect(page.get_by_role("log").locator(".markdown")).to_contain_text("refunded 100")
        await expect(page.locator(".said")).to_have_text(["Refund me"])
        await expect(page.get_by_role("article")).to_have_count(0)


async def test_an_answer_is_shown_while_it_is_written_and_can_be_stopped(page):
    class Endless:
        async def generate(self, request, on_text):
            on_text("So **far** so good")
            while True:
                await asyncio.sleep(0.1)
                on_text(" ")

    async with console(page, Agent("talker", model=Endless())) as rt:
        await visit(page, "Chat")
        await say(page, "Go on")
        await expect(page.locator(".markdown strong")).to_have_text("far")
        await button(page, "Stop").click()
        await expect(page.get_by_text("Stopped part-way.")).to_be_visible()
        await expect(page.locator(".markdown")).to_have_text(["So far so good"])
        assert [run.status for run in await rt.runs()] == ["cancelled"]


async def test_a_user_gets_no_owners_pages_and_waits_for_an_owners_approval(page):
    async with console(page, support, caller="user-1") as rt:
        await expect(page.locator("nav a")).to_have_text(["Runs", "Inbox", "Chat", "Agents"])
        await visit(page, "Chat")
        await say(page, "Refund me")
        await expect(page.get_by_role("article")).to_contain_text("This waits for an owner.")
        await expect(button(page, "Approve")).to_have_count(0)
        await rt.approve((await rt.requests())[0].id)
        await expect(page.get_by_role("log")).to_contain_text("Result: refunded 1999")
        await page.get_by_role("link", name="Timeline").click()
        steps = ["Run started", "Model", "Approval", "refund", "Model", "Run completed"]
        await expect(page.locator(".step b")).to_have_text(steps)
