"""A run's page."""

import asyncio

from playwright.async_api import expect

from perdure import Agent, Caller, Context, ToolContext, tool, workflow
from perdure.testing import Recording, ScriptedModel, call
from tests.console.harness import (
    IN_BROWSER,
    PAGES,
    axe,
    button,
    console,
    outage,
    payer,
    refund,
    screenshot,
    support,
    visit,
)

pytestmark = IN_BROWSER


async def open_run(page, id, title):
    await page.evaluate("(id) => { location.hash = `#/run?${new URLSearchParams({id})}`; }", id)
    await expect(page.locator(".heading .mono")).to_have_text(id)
    await expect(page.get_by_role("heading", level=1)).to_have_text(title)


def step(page, title):
    return page.locator(f".step:has(b:text-is('{title}'))")


async def test_the_timeline_follows_a_child_and_says_who_decided_what(page):
    @workflow
    async def desk(ctx: Context) -> str:
        colour = await ctx.ask("Which colour?", str)
        return await ctx.call(support, f"Refund the {colour} one")

    async with console(page, desk, support) as rt:
        run = await rt.start(desk, id="a/b?c #1", metadata={"claim": "C-1"})
        await rt.answer((await run.wait()).requests[0].id, "teal", by=Caller("bob", "owner"))
        await visit(page, "Runs")
        await page.get_by_role("link", name="a/b?c #1").click()
        before = ["Run started", "Question", "support", "Run started", "scripted", "Approval"]
        await expect(page.locator(".step b")).to_have_text(before)
        await expect(step(page, "Question")).to_contain_text("Answered by bob: teal")
        await expect(page.get_by_role("link", name="Open the thread")).to_have_count(0)

        await step(page, "Approval").locator("summary").click()
        await rt.approve((await rt.requests())[0].id, arguments={"cents": 500}, by=Caller("ann", "owner"))
        after = ["refund", "scripted", "Run completed", "Run completed"]
        await expect(page.locator(".step b")).to_have_text([*before, *after])
        await expect(page.get_by_role("heading", level=1)).to_have_text("desk completed")
        details = page.locator(".step[open] .detail")
        await expect(details).to_contain_text("Approved by ann, who changed cents from 1999 to 500")
        await screenshot(page, "run")
        await axe(page)

        await step(page, "scripted").last.locator("summary").click()
        await button(page, "Show the prompt").click()
        sent = ["Refund the teal one", "Calls refund", "refunded 500", "Refund an order."]
        await expect(page.get_by_role("dialog").locator("pre")).to_contain_text(sent)
        await screenshot(page, "prompt")
        await axe(page)
        await page.keyboard.press("Escape")
        await expect(button(page, "Show the prompt")).to_be_focused()


async def test_unknown_denied_stopped_and_failed_are_told_apart(page):
    @tool(effect="read")
    def look() -> str:
        raise ValueError("No such order.")

    replies = [call("look"), call("refund", cents=1), call("refund", cents=2)]
    clerk = Agent("clerk", model=ScriptedModel(replies), tools=[look, refund])
    async with console(page, clerk, payer) as rt:
        run = await rt.start(clerk, "Go", id="clerk")
        await rt.deny((await run.wait()).requests[0].id, "Too little")
        await open_run(page, "clerk", "clerk waiting")
        await expect(step(page, "Approval")).to_have_count(2)
        await run.cancel()
        calls = page.locator(".step:has(b:text-matches('look|refund')) summary .badge")
        await expect(calls).to_have_text(["failed", "denied", "stopped"])
        await expect(step(page, "Approval").first).to_contain_text("Denied by owner: Too little")

        [doubt] = (await (await rt.start(payer, "Pay", id="pay")).wait()).requests
        await open_run(page, "pay", "payer blocked")
        await expect(button(page, "Resume")).to_have_count(0)
        await button(page, "Cancel").click()
        await button(page.get_by_role("dialog"), "Cancel the run").click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("payer cancelled")
        await expect(step(page, "wire").locator(".badge")).to_have_text("outcome unknown")
        await expect(button(page, "It happened")).to_be_visible()
        await expect(button(page, "Run it again")).to_have_count(0)
        await screenshot(page, "run-in-doubt")
        await axe(page)
        await rt.resolve(doubt.id, "done")
        await expect(step(page, "wire").locator(".badge")).to_have_text("happened")
        await expect(step(page, "Doubt")).to_contain_text("owner said that it happened")

        run = await rt.start(payer, "Pay", id="unpaid")
        [doubt] = (await run.wait()).requests
        await run.cancel(force=True)
        await rt.resolve(doubt.id, "retry")
        await open_run(page, "unpaid", "payer cancelled")
        await expect(step(page, "wire").locator(".badge")).to_have_text("did not happen")


async def test_a_run_is_resumed_signalled_saved_and_rewound_by_another_tenants_owner(page):
    mended = False
    finish = asyncio.Event()

    @tool(effect="read")
    async def scan(ctx: ToolContext) -> float:
        ctx.progress("page 3", 0.3)
        await finish.wait()
        return 1.0

    @workflow
    async def desk(ctx: Context) -> int:
        if not mended:
            raise ValueError("Not yet.")
        await ctx.call(scan)
        return await ctx.receive("paid", int)

    async with console(page, desk, tenant="shop") as rt:
        title = page.get_by_role("heading", level=1)
        await expect(page.locator("nav a")).to_have_text(PAGES[:-1])
        for id in ("earlier", "r"):
            run = await rt.start(desk, id=id, thread="t")
            await run.wait()
        await open_run(page, "earlier", "desk failed")
        await expect(page.locator("main .notice")).to_contain_text("Its thread has a later run.")
        await expect(button(page, "Resume")).to_have_count(0)

        await open_run(page, "r", "desk failed")
        await button(page, "Resume").click()
        await expect(step(page, "Run failed")).to_have_count(2)
        mended = True
        async with outage(page):
            await expect(page.get_by_role("alert")).to_be_visible()
            await run.resume()  # as another owner would
        await expect(step(page, "scan")).to_contain_text("30% · page 3")
        await expect(title).to_have_text("desk running")
        finish.set()

        await button(page, "Send paid").click()
        await page.get_by_label("Value").fill("42")
        await button(page.get_by_role("dialog"), "Send").click()
        await expect(title).to_have_text("desk completed")
        assert await run.result() == 42

        async with page.expect_download() as download:
            await button(page, "Save as a test case").click()
        case = Recording.load(await (await download.value).path())
        assert repr(case.calls[0].result) == "1.0"

        await step(page, "Signal paid").locator("summary").click()
        await button(page, "Rewind to here").click()
        await button(page.get_by_role("dialog"), "Rewind").click()
        await expect(title).to_have_text("desk waiting")
        await expect(page.locator(".run-facts")).to_contain_text("Rewound from")
        await expect(button(page, "Send paid")).to_be_visible()


async def test_a_run_with_many_children_reads_none_of_their_logs(page):
    @workflow
    async def part(ctx: Context, number: int) -> int:
        return 1 // (number - 120)

    @workflow
    async def wide(ctx: Context) -> None:
        await asyncio.gather(*(ctx.call(part, each) for each in range(200)), return_exceptions=True)

    async with console(page, wide, part) as rt:
        await rt.run(wide, id="wide")
        asked = []
        page.on("request", lambda request: "/v1/runs/" in request.url and asked.append(request.url))
        await open_run(page, "wide", "wide completed")
        await expect(page.locator(".step")).to_have_count(150)
        assert all("/runs/wide/" in url and "/stream" not in url for url in asked)
        await button(page, "Show more").click()
        await expect(page.locator(".step")).to_have_count(202)
        await page.get_by_label("Steps").select_option("Trouble")
        await page.locator(".step summary").click()
        await page.locator(".step .detail a").click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("part failed")


async def test_an_agents_output_is_markdown_and_a_workflows_is_plain_text(page):
    @workflow
    async def glob(ctx: Context) -> str:
        return "**/*.py**"

    writer = Agent("writer", model=ScriptedModel(["It is **paid**.\n\n- <b>one</b>\n- two"]))
    async with console(page, writer, glob) as rt:
        await rt.run(writer, "Go", id="writer")
        await rt.run(glob, id="glob")
        await open_run(page, "writer", "writer completed")
        await expect(page.locator(".run-facts strong")).to_have_text("paid")
        await expect(page.locator(".run-facts li")).to_have_text(["<b>one</b>", "two"])
        await screenshot(page, "run-output")
        await open_run(page, "glob", "glob completed")
        await expect(page.locator(".run-facts")).to_contain_text("**/*.py**")


async def test_a_call_whose_result_a_rewind_reuses_says_that_it_was_not_repeated(page):
    async with console(page, support) as rt:
        run = await rt.start(support, "Refund it")
        await rt.approve((await run.wait()).requests[0].id)
        await run.result()
        await run.rewind(to=1, id="again")
        await open_run(page, "again", "support completed")
        await expect(step(page, "refund").locator("summary")).to_contain_text("Not repeated")
