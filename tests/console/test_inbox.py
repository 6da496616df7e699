"""Deciding: what is on the screen is what is decided, and nothing moves under the pointer."""

import asyncio
from typing import Literal

from playwright.async_api import expect
from pydantic import BaseModel, Field

import perdure
from perdure import Agent, Approval, Context, tool, workflow
from perdure.capabilities import Files
from perdure.testing import ManualClock, ScriptedModel, call
from tests.console.harness import (
    IN_BROWSER,
    SCREENS,
    axe,
    button,
    console,
    payer,
    refund,
    say,
    screenshot,
    sign_in,
    support,
    using,
    visit,
)
from tests.serving.served import served
from tests.support.waiting import eventually, logged

pytestmark = IN_BROWSER


def open_cards(page):
    return page.locator(".request:not(.settled)")


async def waiting(rt, agent, count):
    """Runs that wait for a person, in the order of their cards."""
    runs = []
    for number in range(count):
        runs.append(await rt.start(agent, f"Order {number} came broken"))
        await runs[-1].wait()
    return runs


async def look_again(page):
    """As on coming back to the tab, which saves waiting for the next refresh."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def aim_at(page, target):
    await target.scroll_into_view_if_needed()
    box = await target.bounding_box()
    await page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return box


async def click_there(page, count=1):
    await page.mouse.down(click_count=count)
    await page.mouse.up(click_count=count)


async def test_a_double_click_or_a_colleague_never_settles_another_card(page):
    async with console(page, support, payer) as rt:
        runs = await waiting(rt, support, 4)
        await waiting(rt, payer, 2)
        requests = await rt.requests()
        await visit(page, "Inbox")
        cards = page.get_by_role("article")

        # The second click comes after the list has been read again.
        for index, label in [(4, "Run it again"), (0, "Approve")]:
            await aim_at(page, button(cards.nth(index), label))
            async with page.expect_response("**/v1/requests?limit=200"):
                await click_there(page)
            await expect(cards.nth(index).locator(".stamp")).to_be_focused()
            await click_there(page, count=2)
        assert {each.id for each in await rt.requests()} >= {requests[index].id for index in (1, 2, 3, 5)}

        before = await aim_at(page, button(cards.nth(2), "Approve"))
        await rt.deny(requests[1].id)
        await look_again(page)
        await expect(cards.nth(1)).to_contain_text("Settled elsewhere")
        assert await button(cards.nth(2), "Approve").bounding_box() == before
        await screenshot(page, "inbox-settled")
        await click_there(page)
        assert await runs[2].result() == "Result: refunded 1999"
        assert requests[3] in await rt.requests()

        await button(page, "Clear settled").click()
        await expect(page.locator(".settled")).to_have_count(0)


async def test_a_double_click_in_a_chat_settles_one_call(page):
    @workflow
    async def late(ctx: Context) -> str:
        """Refund later."""
        await ctx.receive("go")
        return await ctx.call(refund, 400)

    calls = [*(call("refund", cents=cents) for cents in (100, 200, 300)), call("late")]
    eager = Agent("eager", model=ScriptedModel([calls, "Done."]), tools=[refund, late])
    async with console(page, eager) as rt:
        await visit(page, "Chat")
        await say(page, "Refund me")
        await expect(open_cards(page)).to_have_count(3)
        await aim_at(page, button(open_cards(page).first, "Approve"))
        await click_there(page)
        await expect(open_cards(page)).to_have_count(2)
        await click_there(page, count=2)
        await screenshot(page, "chat-cards")
        await button(open_cards(page).last, "Deny").click()
        await expect(page.locator(".settled .stamp")).to_have_text(["Approved", "Denied"])
        assert len(await rt.requests()) == 1

        before = await aim_at(page, button(open_cards(page), "Deny"))
        [child] = await eventually(lambda: rt.runs(agent="late"))
        await (await rt.get(child.id)).signal("go")
        await expect(open_cards(page)).to_have_count(2)
        assert await button(open_cards(page).first, "Deny").bounding_box() == before
        await click_there(page)
        await expect(open_cards(page)).to_have_count(1)
        await button(open_cards(page), "Deny").click()
        await expect(page.get_by_role("textbox", name="Message")).to_be_focused()


async def test_a_card_that_takes_anothers_place_does_not_take_its_click(page):
    @workflow
    async def desk(ctx: Context) -> None:
        await ctx.call(refund, 100)
        await ctx.receive("more")
        await ctx.call(refund, 999)

    async with console(page, desk) as rt:
        run = await rt.start(desk)
        await visit(page, "Inbox")
        await aim_at(page, button(page, "Approve"))
        await rt.approve((await rt.requests())[0].id)
        await look_again(page)
        await expect(page.get_by_text("Nothing needs you")).to_be_visible()
        await run.signal("more")
        await eventually(rt.requests)
        await look_again(page)
        await expect(open_cards(page)).to_contain_text("999")
        await click_there(page)
        await expect(page.get_by_text("The page moved, so nothing was done.")).to_be_visible()
        assert len(await rt.requests()) == 1
        await click_there(page)
        await run.result()


async def test_a_tap_counts_only_on_a_button_that_has_stood_still(browser):
    @workflow
    async def desk(ctx: Context) -> None:
        await ctx.call(refund, 100)
        await ctx.call(refund, 999)

    async with await browser.new_context(has_touch=True, viewport=SCREENS["phone"]) as phone:
        page = await phone.new_page()
        # The page's time stands still until the test moves it.
        await page.add_init_script("window.time = 0; performance.now = () => time")

        async def tap_too_soon():
            await page.locator("#toasts").evaluate("(toasts) => toasts.replaceChildren()")
            await button(open_cards(page), "Approve").tap()
            await expect(page.get_by_text("The page moved, so nothing was done.")).to_be_visible()
            assert len(await rt.requests()) == 1
            await page.evaluate("time += 1000")

        async with console(page, desk) as rt:
            run = await rt.start(desk)
            await page.evaluate("(id) => { location.hash = `#/run?id=${id}` }", run.id)
            await expect(open_cards(page)).to_contain_text("100")
            await page.evaluate("time += 1000")
            await rt.approve((await rt.requests())[0].id)
            await expect(open_cards(page)).to_contain_text("999")
            await expect(page.locator("h1 .badge")).to_have_text("waiting")
            await tap_too_soon()
            await page.get_by_role("main").evaluate("(main) => main.prepend('A line above the card')")
            await tap_too_soon()
            # Another button, or this would be the second half of a double tap.
            await button(open_cards(page), "Deny").tap()
            await expect(page.get_by_text("Denied: refund")).to_be_visible()
            assert await rt.requests() == []


async def test_edits_and_reasons_are_shown_and_sent_singly_and_in_bulk(page):
    async with console(page, support) as rt:
        runs = await waiting(rt, support, 5)
        await visit(page, "Inbox")
        cards = page.get_by_role("article")
        dialog = page.get_by_role("dialog")
        bulk = page.get_by_role("region", name="Selected")
        await expect(cards.first).to_contain_text("Asked by support for owner, just now")

        await button(cards.first, "Edit").click()
        for wrong in ["", "true", "null", "{}", "1.5"]:
            await dialog.get_by_label("Cents").fill(wrong)
            await page.keyboard.press("Enter")
            await expect(dialog.get_by_role("alert")).to_have_text("Enter a whole number.")
        await screenshot(page, "edit")
        await axe(page)
        await dialog.get_by_label("Cents").fill("99999")
        await page.keyboard.press("Escape")
        await expect(button(cards.first, "Edit")).to_be_focused()
        await expect(cards.first.locator("dd")).to_have_text("1999")
        await page.keyboard.press("Enter")
        await dialog.get_by_label("Cents").fill("500")
        await page.keyboard.press("Enter")
        await expect(cards.first.locator("dd span")).to_have_text(["500", "edited, was 1999"])

        await cards.nth(0).get_by_label("Reason").fill("Half")
        await cards.nth(0).get_by_role("checkbox").check()
        await cards.nth(1).get_by_role("checkbox").check()
        await screenshot(page, "inbox-ticked")
        await button(bulk, "Approve").click()
        await expect(dialog.locator("li b")).to_have_text(["refund", "refund"])
        await expect(dialog.locator("dd .mono")).to_have_text(["500", "1999"])
        await screenshot(page, "bulk")
        held = asyncio.Queue()
        await page.route("**/approve", held.put, times=1)
        await button(dialog, "Approve").click()
        route = await held.get()
        assert route.request.post_data_json == {
            "seen": {"cents": 1999},
            "arguments": {"cents": 500},
            "reason": "Half",
        }
        await expect(dialog.get_by_role("button", disabled=True)).to_have_count(2)
        await route.continue_()
        assert [await run.result() for run in runs[:2]] == ["Result: refunded 500", "Result: refunded 1999"]

        await expect(dialog).to_have_count(0)
        await cards.nth(2).get_by_label("Reason").fill("Too late")
        await page.get_by_label("Select all").check()
        await cards.nth(4).get_by_role("checkbox").uncheck()
        await button(bulk, "Deny").click()
        await dialog.get_by_label("Reason").fill("No receipt")
        await button(dialog, "Deny").click()
        assert "Too late" in await runs[2].result()
        assert "No receipt" in await runs[3].result()
        assert [each.run_id for each in await rt.requests()] == [runs[4].id]


async def test_an_argument_cannot_look_like_another(page):
    @tool(approval=True)
    def pay(account: str) -> None: ...

    agent = using("clerk", pay, account="DE\u202e0001")
    async with console(page, agent) as rt:
        await waiting(rt, agent, 1)
        await visit(page, "Inbox")
        await expect(open_cards(page).locator("dd")).to_have_text(r"DE\u202e0001")


class Address(BaseModel):
    street: str
    floor: int | None = None


class Delivery(BaseModel):
    parcels: int = Field(ge=1, description="How many boxes there are.")
    speed: Literal["slow", "fast"]
    insured: bool = False
    address: Address
    tags: list[str] = []


async def test_questions_doubts_and_a_change_plan(page, tmp_path):
    @workflow
    async def asker(ctx: Context) -> list:
        return await asyncio.gather(
            ctx.ask("Which colour?", str),
            ctx.ask("How many?", int),
            ctx.ask("Which size?", Literal["small", "large"]),
            ctx.ask("Where to?", Delivery),
        )

    plan = call("propose_changes", changes=[{"path": "notes.txt", "content": "Hello\n"}])
    writer = Agent("writer", model=ScriptedModel([plan, "Done."]), augments=[Files(tmp_path)])
    async with console(page, payer, asker, writer) as rt:
        happened, failed, cancelled = await waiting(rt, payer, 3)
        asking = await rt.start(asker)
        writing = await rt.start(writer, "Write")
        await visit(page, "Inbox")
        cards = page.get_by_role("article")
        await expect(button(page, "Run it again")).to_have_count(3)
        await cancelled.cancel()
        await eventually(lambda: logged(cancelled, "run.cancelled"))
        await look_again(page)
        await expect(button(cards.nth(2), "It did not happen")).to_be_visible()
        await expect(button(page, "Run it again")).to_have_count(2)

        await cards.filter(has_text="How many?").get_by_label("Your answer").fill("true")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_have_text("Enter a whole number.")
        await page.keyboard.press("Control+A")
        await page.keyboard.type("3\n")
        delivery = cards.filter(has_text="Where to?")
        await delivery.get_by_label("Parcels").fill("0")
        await button(delivery, "Answer").click()
        mistakes = ["Enter 1 or more.", "Choose one.", "Fill this in."]
        await expect(delivery.get_by_role("alert")).to_have_text(mistakes)
        await expect(delivery.get_by_label("Parcels")).to_be_focused()
        await screenshot(page, "inbox-kinds")
        await axe(page)
        await delivery.get_by_label("Parcels").fill("2")
        await delivery.get_by_label("Speed").select_option("fast")
        await delivery.get_by_label("Street").fill("Mill Lane")
        await page.keyboard.press("Enter")
        await cards.filter(has_text="Which colour?").get_by_label("Your answer").fill("7")
        await page.keyboard.press("Enter")
        await button(page, "large").click()
        expected = Delivery(parcels=2, speed="fast", address=Address(street="Mill Lane"))
        *answers, chosen = await asking.result()
        assert (answers, Delivery.model_validate(chosen)) == (["7", 3, "large"], expected)

        await cards.nth(0).get_by_label("Its result").fill("receipt 7")
        await button(cards.nth(0), "It happened").click()
        await cards.nth(1).get_by_label("your reason").fill("The account is closed")
        await button(cards.nth(1), "It failed").click()
        await button(page, "It did not happen").click()
        await expect(page.locator(".diff .good")).to_have_text("+Hello")
        await button(page, "Approve").click()
        await expect(page.get_by_text("Nothing needs you")).to_be_visible()
        await expect(page.get_by_role("main")).to_be_focused()
        assert await happened.result() == "Result: receipt 7"
        assert "The account is closed" in await failed.result()
        assert await writing.result() == "Done."
        assert (tmp_path / "notes.txt").read_text() == "Hello\n"


async def test_an_addressee_reads_the_briefing_and_sees_an_approval_expire(page):
    def book(seat: str) -> str:
        """Book a seat."""
        return "booked"

    hasty = using("hasty", tool(book, approval=Approval(to="alice", timeout=3600)), seat="12A")
    patient = using("patient", tool(book, approval=Approval(to="alice")), seat="14C")
    clock = ManualClock()
    async with perdure.connect("memory://", agents=[hasty, patient], clock=clock) as rt, served(rt) as site:
        [run] = await waiting(rt, hasty, 1)
        await waiting(rt, patient, 1)
        expires_at = next(each.expires_at for each in await rt.requests() if each.expires_at)
        await page.clock.set_fixed_time(expires_at.timestamp() - 3600)
        await sign_in(page, site, "alice")
        await visit(page, "Inbox")
        card = page.get_by_role("article").filter(has_text="12A")
        await expect(card).to_contain_text("expires in 1h")
        await expect(page.get_by_role("link", name="View run")).to_have_count(0)
        await card.get_by_text("What led to this").click()
        await expect(card).to_contain_text("Order 0 came broken")
        await screenshot(page, "briefing")

        await page.clock.set_fixed_time(expires_at.timestamp() + 1)
        await clock.advance(3601)
        assert "booked" not in await run.result()
        await look_again(page)
        await expect(card.locator(".stamp")).to_have_text("Expired or settled elsewhere")
        await expect(button(card, "Approve")).to_have_count(0)
        await page.close()
