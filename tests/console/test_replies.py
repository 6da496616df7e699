"""A model's reply in chat: its Markdown, and how it is shown while it is written."""

import asyncio
import threading

from playwright.async_api import expect

from perdure import Agent
from perdure.infrastructure.providers.pricing import Price
from tests.console.harness import IN_BROWSER, axe, button, console, say, screenshot, visit
from tests.providers.wires import CHAT, model_for
from tests.support.model_server import Stream, model_server

pytestmark = IN_BROWSER

TITLE = "# Your report"

BEGINNING = """

Run rm *.py and *.js, then \\*rest\\*: ***both*** and `` a`b ``.

1. Install it:
   ```sh
   pip install perdure

   perdure demo
   ```

2"""

REST = """\
. Read [the [short] guide](https://example.com/a_(b) "Guide"), <https://example.com/b> or https://example.com/c.

| Region | January | February | March | April | Note |
|---|--:|--:|--:|--:|---|
| North | 1,234,567.89 | 2,234,567.89 | 3,234,567.89 | 4,234,567.89 | a \\| b |

مرحبا بالعالم!

- שלום עולם
"""


async def check_markdown(reply):
    await expect(reply.locator("p").first).to_have_text("Run rm *.py and *.js, then *rest*: both and a`b.")
    await expect(reply.locator("em > strong")).to_have_text("both")
    await expect(reply.locator("ul")).to_have_text("שלום עולם")
    await expect(reply.locator("ol")).to_have_count(1)
    await expect(reply.locator("ol > li")).to_have_count(2)
    assert await reply.locator("li > pre").text_content() == "pip install perdure\n\nperdure demo"
    addresses = await reply.get_by_role("link").evaluate_all("(links) => links.map((link) => link.href)")
    assert addresses == [f"https://example.com/{path}" for path in ("a_(b)", "b", "c")]
    await expect(reply.locator("td").last).to_have_text("a | b")
    await expect(reply.locator("p").last).to_have_css("direction", "rtl")
    await expect(reply.locator("ul")).to_have_css("direction", "rtl")
    await expect(reply.locator("ol")).to_have_css("direction", "ltr")


async def test_a_slow_reply_grows_in_place_and_ends_with_its_cost(page):
    joined, go_on, finish = threading.Event(), threading.Event(), threading.Event()

    def events():
        yield CHAT.stream([{"content": TITLE}], None).events[0]
        # A reader that joins late gets the earlier text only along with new text.
        for _ in range(600):
            if joined.wait(0.1):
                break
            yield CHAT.stream([{"content": " "}], None).events[0]
        for text, gate in [(BEGINNING, go_on), (REST, finish)]:
            pieces = [{"content": text[at : at + 7]} for at in range(0, len(text), 7)]
            yield from CHAT.stream(pieces, None).events[: len(pieces)]
            gate.wait(60)
        yield from CHAT.stream([], "stop", {"prompt_tokens": 1000, "completion_tokens": 200}).events

    with model_server() as server:
        server.answer(Stream(events()))
        async with console(page, Agent("writer", model=model_for(CHAT, server, price=Price(3, 15)))):
            await visit(page, "Chat")
            await say(page, "Write the report")
            live = page.locator(".live .markdown")
            await expect(live.get_by_role("heading")).to_have_text("Your report")
            joined.set()
            await expect(live.locator("p").last).to_have_text("2")
            title = await live.get_by_role("heading").element_handle()
            go_on.set()
            await check_markdown(live)
            assert await title.evaluate("(node) => node.isConnected"), "A finished block was drawn again."

            # From here on, there must be exactly one copy of the reply after every change of the page.
            await page.evaluate("""() => {
                window.copies = new Set();
                const count = () => copies.add(document.querySelectorAll(".markdown").length);
                new MutationObserver(count).observe(document.body, { childList: true, subtree: true });
            }""")
            finish.set()
            log = page.get_by_role("log")
            await expect(log.locator(".run-line")).to_contain_text("1.2K tokens · $0.0060")
            assert await page.evaluate("[...copies]") == [1]
            await check_markdown(log.locator(".markdown"))
            await screenshot(page, "chat-markdown")

            await page.set_viewport_size({"width": 390, "height": 844})
            lines = """(cell) => {
                const range = new Range();
                range.selectNodeContents(cell);
                return range.getClientRects().length;
            }"""
            assert await log.locator("td").nth(1).evaluate(lines) == 1
            assert await page.evaluate("document.documentElement.scrollWidth") == 390
            await axe(page)


async def test_a_reply_is_found_again_after_a_reload_and_can_be_stopped(page):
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
        await page.reload()
        await expect(page.locator(".markdown strong")).to_have_text("far")
        await button(page, "Stop").click()
        await expect(page.get_by_text("Stopped part-way.")).to_be_visible()
        await expect(page.locator(".markdown")).to_have_text(["So far so good"])
        await expect(page.locator(".run-line .badge:visible")).to_have_text(["cancelled"])
        assert [run.status for run in await rt.runs()] == ["cancelled"]
