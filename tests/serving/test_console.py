"""The console, in Chromium, against a gateway on a loopback port."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

import perdure
from perdure import Agent, Context, OutcomeUnknown, tool, workflow
from perdure.capabilities import Files
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.serving.served import served
from tests.support.missing import missing

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HOSTILE = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>'
PAGES = ["Overview", "Runs", "Inbox", "Chat", "Agents", "Schedules", "Workers"]

expect.set_options(timeout=30_000)


@tool(approval=True)
def refund(cents: int) -> str:
    """Refund an order."""
    return f"refunded {cents}"


@tool
def wire(cents: int) -> str:
    raise OutcomeUnknown("The bank did not answer.")


def using(name, used, **arguments):
    """An agent that calls one tool, and answers with its result."""

    def reply(messages):
        last = messages[-1]
        return f"Result: {last.blocks[0].text}" if last.role == "tool" else call(used.name, **arguments)

    return Agent(name, model=FunctionModel(reply), tools=[used])


support = using("support", refund, cents=1999)
payer = using("payer", wire, cents=500)


@pytest.fixture
async def page():
    """A tab that fails the test on an uncaught error, or on a breach of the Content-Security-Policy."""
    chromium = shutil.which("chromium") or missing("The console's tests need chromium on the PATH.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = await browser.new_page()
        errors = []
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
        await browser.close()
    assert not errors


@asynccontextmanager
async def console(page, *agents, caller="owner", tenant="default"):
    """Signs the tab in, and gives the runtime."""
    async with perdure.connect("memory://", agents=agents) as rt, served(rt) as site:
        await page.goto(f"{site.url}/#token={(await site.client(caller, tenant=tenant)).token}")
        await expect(page.get_by_role("heading", level=1)).to_be_visible()
        yield rt.tenant(tenant)
        await page.close()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def visit(page, title):
    await page.get_by_role("navigation", name="Pages").get_by_role("link", name=title).click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(title)


async def say(page, words):
    await page.get_by_label("Message").fill(words)
    await page.keyboard.press("Enter")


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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
async def test_the_timeline_follows_a_run_and_its_child(page):
    @workflow
    async def desk(ctx: Context) -> str:
        return await ctx.call(support, "Refund me")

    async with console(page, desk, support) as rt:
        await (await rt.start(desk, id="a/b?c #1")).wait()
        await visit(page, "Runs")
        await page.get_by_label("Agent").select_option("desk")
        await expect(page.locator("tbody tr")).to_have_count(1)
        await page.get_by_role("link", name="a/b?c #1").click()
        steps = page.locator(".step b")
        before = ["Run started", "support", "Run started", "scripted", "Approval"]
        await expect(steps).to_have_text(before)
        await button(page, "Approve").click()
        await expect(steps).to_have_text([*before, "refund", "scripted", "Run completed", "Run completed"])
        await expect(page.locator(".step").nth(5)).to_contain_text("approved")
        await expect(page.get_by_role("heading", level=1)).to_have_text("desk completed")


@pytest.mark.slow
async def test_another_tenants_owner_resumes_and_cancels_a_run_and_has_no_page_of_workers(page):
    mended = False

    @workflow
    async def desk(ctx: Context) -> str:
        if not mended:
            raise ValueError("Not yet.")
        return await ctx.ask("Which colour?", str)

    async with console(page, desk, tenant="shop") as rt:
        await expect(page.locator("nav a")).to_have_text(PAGES[:-1])
        run = await rt.start(desk, id="r")
        await run.wait()
        await visit(page, "Runs")
        await page.get_by_role("link", name="r", exact=True).click()
        mended = True
        await button(page, "Resume").click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("desk waiting")
        await button(page, "Cancel").click()
        await button(page.get_by_role("dialog"), "Cancel the run").click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("desk cancelled")
        assert (await run.state()).status == "cancelled"


@pytest.mark.slow
async def test_hostile_html_from_a_user_a_model_or_a_tool_is_text(page):
    @tool(approval=perdure.Approval(prompt=HOSTILE))
    def fetch(address: str) -> str:
        """<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>"""
        return HOSTILE

    answer = f"{HOSTILE}\n\n- **{HOSTILE}**\n\n[run](javascript:window.hacked=1) ![x](mailto:x.png)"
    agent = Agent("reader", model=ScriptedModel([call("fetch", address=HOSTILE), answer]), tools=[fetch])

    async def inert(*selectors):
        for selector in selectors:
            await expect(page.locator(selector).first).to_contain_text(HOSTILE)
        await expect(page.locator("main :is(img, script, [href^=javascript])")).to_have_count(0)
        assert await page.evaluate("window.hacked") is None

    async with console(page, agent):
        await visit(page, "Chat")
        await say(page, HOSTILE)
        await inert(".said", ".request p", ".request dd")
        await button(page, "Approve").click()
        await inert(".markdown p", ".markdown li strong", ".used:has-text('Result of') pre")
        await page.get_by_role("link", name="Timeline").click()
        await page.locator(".step:has(b:text-is('fetch')) summary").click()
        await inert(".step .name", ".step[open] .detail")
        await visit(page, "Agents")
        await inert(".tools")
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>parsed</b>'")


@pytest.mark.slow
async def test_every_page_loads_and_fits_a_phone(page):
    await page.set_viewport_size({"width": 360, "height": 740})
    async with console(page, support) as rt:
        await (await rt.start(support, "x" * 300, thread="t" * 300)).wait()
        await rt.schedule("nightly", support, "Go", cron="0 3 * * *")
        shown = [".chart", "tbody tr", ".request", ".empty", ".tools li", "tbody tr", "tbody tr"]
        for title, selector in zip(PAGES, shown, strict=True):
            await visit(page, title)
            await expect(page.locator(selector).first).to_be_visible()
            await expect(page.get_by_role("alert")).to_have_count(0)
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, title


@pytest.mark.slow
async def test_the_token_leaves_the_address_and_a_wrong_one_is_refused(page):
    async with console(page, support):
        assert "token" not in page.url
        await button(page, "Sign out").click()
        await page.get_by_label("Token").fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("That token is wrong")).to_be_visible()


@pytest.mark.slow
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
