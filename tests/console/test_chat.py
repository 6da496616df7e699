"""Chat: its threads, its queue, and what it keeps in view."""

from playwright.async_api import expect

from perdure import Agent, Caller, Context, workflow
from perdure.testing import FunctionModel, call
from tests.console.harness import (
    IN_BROWSER,
    axe,
    button,
    console,
    outage,
    refund,
    say,
    screenshot,
    visit,
    wire,
)
from tests.providers.pictures import picture

pytestmark = IN_BROWSER


def reply(messages):
    last = messages[-1]
    if last.role == "tool":
        return f"Result: {last.blocks[0].text}"
    if last.text == "Break":
        raise ValueError("The ledger is closed.")
    calls = {"Refund me": call("refund", cents=1999), "Pay": call("wire", cents=500)}
    return calls.get(last.text, "Noted.")


desk = Agent("desk", model=FunctionModel(reply), tools=[refund, wire])


async def open_thread(page, thread, agent="desk"):
    await page.evaluate(
        "(place) => (location.hash = `#/chat?${new URLSearchParams(place)}`)",
        {"agent": agent, "thread": thread},
    )


def open_cards(page):
    return page.locator(".request:not(.settled)")


async def test_a_busy_thread_shows_its_queue_and_keeps_its_card_in_view(page):
    async with console(page, desk) as rt:
        await open_thread(page, "t")
        box = page.get_by_label("Message")
        await expect(box).to_be_focused()
        await say(page, "Refund me")
        await expect(open_cards(page)).to_contain_text("1999")
        await say(page, "Hurry up")
        queue = page.locator(".queue li")
        await expect(queue).to_contain_text(["Hurry up"])
        others = [await rt.start(desk, f"Note {number}", thread="t") for number in range(21)]
        await page.reload()
        await expect(queue).to_have_count(22)
        await expect(button(page, "Approve")).to_be_in_viewport()
        await axe(page)
        await screenshot(page, "chat-queue")

        await button(queue.first, "Withdraw").dblclick()
        await expect(queue.first).to_contain_text("Note 0")
        assert len(await rt.runs(status="cancelled")) == 1
        for run in others[1:]:
            await run.cancel()
        await button(page, "Approve").press("Enter")
        await expect(page.locator(".markdown")).to_have_text(["Result: refunded 1999", "Noted."])
        await expect(page.locator(".said")).to_have_text(["Refund me", "Note 0"])
        await expect(page.locator(".queue")).to_be_hidden()
        await expect(box).to_be_focused()


async def test_denials_stops_failures_and_doubts_stay_in_view_and_are_told_apart(page):
    async with console(page, desk) as rt:
        await open_thread(page, "t")
        calls = page.locator(".used .badge")
        await say(page, "Refund me")
        await expect(open_cards(page)).to_be_visible()
        await rt.deny((await rt.requests())[0].id)
        await expect(calls).to_have_text(["denied"])
        await say(page, "Refund me")
        await expect(open_cards(page)).to_be_visible()
        await button(page, "Stop").press("Enter")
        await expect(calls).to_have_text(["denied", "stopped"])
        await expect(page.get_by_label("Message")).to_be_focused()
        await say(page, "Break")
        failure = page.locator(".run-line", has_text="The ledger is closed.")
        await expect(failure.locator(".badge")).to_have_text("failed")
        await say(page, "Pay")
        await expect(button(page, "It happened")).to_be_visible()
        await button(page, "Stop").press("Enter")
        await expect(calls).to_have_text(["denied", "stopped", "outcome unknown"])
        await say(page, "Hello")
        await expect(page.locator(".markdown").last).to_have_text("Noted.")
        await expect(open_cards(page)).to_contain_text("wire")
        await axe(page)
        await screenshot(page, "chat-doubt")

        await rt.resolve((await rt.requests())[0].id, "done")
        await expect(calls).to_have_text(["denied", "stopped", "happened"])
        await expect(open_cards(page)).to_have_count(0)
        await failure.get_by_role("link", name="Timeline").click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("desk failed")


async def test_a_user_sees_who_else_wrote_and_waits_for_an_owners_approval(page):
    async with console(page, desk, caller="user-1") as rt:
        await expect(page.locator("nav a")).to_have_text(["Runs", "Inbox", "Chat", "Agents"])
        await rt.run(desk, "Dana here", thread="@user-1~t", caller=Caller("dana", "owner"))
        await open_thread(page, "t")
        await say(page, "Refund me")
        await expect(page.locator(".written b")).to_have_text(["dana (owner)", "You"])
        await expect(open_cards(page)).to_contain_text("waits for an owner")
        await expect(button(page, "Approve")).to_have_count(0)
        await rt.approve((await rt.requests())[0].id)
        await expect(page.get_by_role("log")).to_contain_text("Result: refunded 1999")
        # The link under the log is that of a run under way, and goes as the run ends.
        await page.get_by_role("log").get_by_role("link", name="Timeline").nth(1).click()
        await expect(page.get_by_role("heading", level=1)).to_have_text("desk completed")


async def test_old_threads_and_messages_are_found_and_a_draft_is_kept(page):
    @workflow
    async def nightly(ctx: Context, note: str) -> str:
        return await ctx.ask("Which colour?", str)

    async with console(page, desk, nightly) as rt:
        for number in range(27):
            await rt.run(desk, f"Where is kettle {number}?", thread="long")
        for number in range(31):
            await rt.run(desk, f"Order {number} has not come")
        await visit(page, "Chat")
        box = page.get_by_label("Message")
        threads = page.get_by_role("navigation", name="Threads").get_by_role("link")
        await expect(threads).to_have_count(30)
        await box.fill("Half a thought")
        await button(page, "Older threads").click()
        await expect(threads).to_have_count(32)
        await screenshot(page, "chat-new")
        await page.get_by_label("Search threads").fill("KETTLE")
        await expect(threads).to_have_count(1)
        await threads.get_by_text("Where is kettle 0?").click()

        said = page.locator(".said")
        await expect(said).to_have_count(25)
        await expect(box).to_be_focused()
        await expect(box).to_have_value("")
        await expect(said.last).to_be_in_viewport()
        await button(page, "Show earlier messages").click()
        await expect(said).to_have_count(27)
        await expect(said.nth(2)).to_be_in_viewport()
        await say(page, "Found it")
        await expect(said).to_have_count(28)
        await expect(button(page, "Show earlier messages")).to_be_hidden()

        await page.get_by_role("link", name="New thread").click()
        await expect(box).to_have_value("Half a thought")
        await visit(page, "Agents")
        await page.reload()
        await visit(page, "Chat")
        await expect(box).to_have_value("Half a thought")

        await (await rt.start(nightly, "Go", thread="w")).wait()
        await open_thread(page, "w", "nightly")
        await expect(page.get_by_text("nightly is a workflow")).to_be_visible()
        await expect(box).to_have_count(0)
        await button(page, "Sign out").click()
        await expect(page.get_by_label("Token")).to_be_visible()
        assert "thought" not in await page.evaluate("JSON.stringify(sessionStorage)")


async def test_attachments_are_sent_once_through_an_outage_and_a_phone_has_room(page):
    files = [
        {"name": "dent.png", "mimeType": "image/png", "buffer": picture((60, 40))},
        {"name": "sums.csv", "mimeType": "text/csv", "buffer": b"a,b\n1,2\n"},
    ]
    async with console(page, desk) as rt:
        async with outage(page):
            await open_thread(page, "t")
            await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        await page.locator("[type=file]").set_input_files(files)

        async def lose_the_reply(route):
            await route.fetch()
            await route.abort()

        await page.route("**/v1/runs", lose_the_reply, times=1)
        await say(page, "See these")
        await expect(page.get_by_role("alert")).to_contain_text("Send it again")
        await expect(page.get_by_label("Remove sums.csv")).to_be_visible()
        await page.keyboard.press("Enter")
        await expect(page.get_by_label("Message")).to_have_value("")
        await expect(page.locator(".markdown")).to_have_text(["Noted."])
        [asked, _] = await rt.history(desk, "t")
        assert [block.data for block in asked.blocks[1:]] == [each["buffer"] for each in files]
        await expect(page.get_by_role("img", name="An attached image")).to_have_attribute("width", "480")
        for file in files:
            async with page.expect_download() as saving:
                await page.get_by_role("button", name=file["name"]).click()
            saved = await saving.value
            assert saved.suggested_filename == file["name"]
            assert (await saved.path()).read_bytes() == file["buffer"]
        await screenshot(page, "chat-attachments")

        for width, height in [(844, 390), (667, 375), (390, 844)]:
            await page.set_viewport_size({"width": width, "height": height})
            room = await page.get_by_role("region", name="Conversation").bounding_box()
            assert room["height"] > height / 2
            await expect(button(page, "Send")).to_be_in_viewport(ratio=1)
            await expect(page.get_by_text("Noted.")).to_be_in_viewport()
            assert await page.evaluate("document.documentElement.scrollWidth") == width
        await button(page, "Threads").click()
        await axe(page)
        await page.get_by_role("link", name="See these").click()
        await expect(page.locator(".said")).to_be_visible()
