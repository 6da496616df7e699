"""The overview, the list of runs, agents and schedules."""

import re
from typing import Literal

from playwright.async_api import expect
from pydantic import BaseModel

from perdure import Caller, Context, workflow
from perdure.testing import ManualClock
from tests.console.harness import IN_BROWSER, axe, button, console, payer, screenshot, support, visit

pytestmark = IN_BROWSER


class Order(BaseModel):
    number: int
    speed: Literal["slow", "fast"] = "slow"


@workflow
async def ship(ctx: Context, order: Order) -> str:
    """Send an order on its way."""
    if order.number < 0:
        raise ValueError("There is no such order.")
    return f"{order.number} {order.speed}"


async def test_the_overview_leads_to_runs_which_are_found_resumed_and_cancelled(page):
    mended = False

    @workflow
    async def sync(ctx: Context, shop: str) -> str:
        if not mended:
            raise ValueError("The shop is closed.")
        return await ctx.call(ship, Order(number=1))

    async with console(page, sync, ship, support, payer) as rt:
        rows = page.locator("tbody tr")
        dialog = page.get_by_role("dialog")
        failed = [await rt.start(sync, f"Shop {each}", id=f"sync-{each}") for each in range(3)]
        waiting = [
            await rt.start(
                support, "Refund me", id=name, caller=Caller(name), metadata={"claim": f"C-{name}"}
            )
            for name in ("ann", "bob")
        ]
        for run in [*failed, *waiting, await rt.start(payer, "Pay the rent")]:
            await run.wait()
        await page.reload()
        await expect(page.get_by_role("link", name="Outcome unknown 1")).to_be_visible()
        await expect(page.locator(".outcomes a", has_text="waiting")).to_contain_text("2")
        await screenshot(page, "overview")
        await axe(page)

        await page.locator(".alarm", has_text="Failed").locator(".causes a").click()
        await expect(rows).to_contain_text(["Shop 2", "Shop 1", "Shop 0"])
        await expect(rows.first).to_contain_text("The shop is closed.")
        await button(page, "Resume all that match").click()
        await expect(dialog.get_by_role("listitem")).to_have_count(3)
        await (await rt.start(sync, "Shop 3", id="too-late")).wait()
        mended = True
        await button(dialog, "Resume them").click()
        await expect(dialog).to_have_count(0)
        assert [await run.result() for run in failed] == ["1 slow"] * 3
        await expect(rows).to_contain_text(["too-late"])
        await expect(rows).to_have_count(1)

        await visit(page, "Runs")
        await expect(rows).to_have_count(7)
        await page.get_by_label("Include children").check()
        await expect(rows.locator(".tag")).to_have_text(["child"] * 3)
        await page.get_by_label("Select ann").check()
        await screenshot(page, "runs")
        await axe(page)

        # No row moves while one is ticked.
        await rt.run(ship, Order(number=2))
        await expect(button(page, "Update the list")).to_be_visible()
        await expect(rows).to_have_count(10)
        await page.get_by_label("Select sync-0").check()
        await button(page, "Cancel").click()
        await expect(dialog).to_contain_text("1 run cannot be cancelled")
        await dialog.get_by_label("Reason").fill("A test order")
        await screenshot(page, "runs-cancel")
        await button(dialog, "Cancel the run").click()
        await expect(rows).to_have_count(11)
        await expect(rows.filter(has_text="by ann")).to_contain_text("A test order")
        assert [(await run.state()).status for run in waiting] == ["cancelled", "waiting"]

        search = page.get_by_role("searchbox")
        for words, id in [("claim=C-bob", "bob"), ("SYNC-1", "sync-1")]:
            await search.fill(words)
            await page.keyboard.press("Enter")
            await expect(rows.get_by_role("link")).to_have_text([id])
            await expect(search).to_be_focused()


async def test_an_agent_is_paused_started_from_a_form_and_scheduled(page):
    clock = ManualClock()
    async with console(page, support, ship, clock=clock) as rt:
        dialog = page.get_by_role("dialog")
        card = page.get_by_role("article", name="ship")
        await visit(page, "Agents")
        await expect(page.locator(".tools li")).to_have_text(re.compile("refund.*needs approval.*an order"))
        await button(card, "Pause").click()
        await button(dialog, "Pause").click()
        await expect(card.locator(".badge")).to_have_text("paused")
        assert [each.agent for each in await rt.pauses()] == ["ship"]
        await screenshot(page, "agents")
        await axe(page)
        await button(card, "Unpause").click()
        await expect(card.locator(".badge")).to_have_text("healthy")

        await button(card, "Start").click()
        await dialog.get_by_label("Number").fill("seven")
        await page.keyboard.press("Enter")
        await expect(dialog).to_contain_text("Enter a whole number.")
        await dialog.get_by_label("Number").fill("7")
        await dialog.get_by_label("Speed").select_option("fast")
        await button(dialog, "Start").click()
        await expect(page.locator(".run-facts")).to_contain_text("7 fast")

        await visit(page, "Schedules")
        await button(page, "Add a schedule").click()
        await dialog.get_by_label("Name").fill("nightly")
        await dialog.get_by_label("Agent").select_option("ship")
        await dialog.get_by_label("Number").fill("-1")
        await dialog.get_by_label("When").fill("at night")
        await button(dialog, "Add").click()
        await expect(dialog.get_by_role("alert")).to_contain_text("at night")
        await screenshot(page, "schedule-add")
        await axe(page)
        await dialog.get_by_label("When").fill("0 3 * * *")
        await button(dialog, "Add").click()
        row = page.locator("tbody tr")
        await expect(row).to_contain_text("Every day at 03:00")
        await clock.advance(86_400)
        await expect(row).to_have_text(re.compile("number: -1.*failed"))
        await screenshot(page, "schedules")
        await axe(page)

        await button(row, "Edit").click()
        await dialog.get_by_label("Number").fill("8")
        await dialog.get_by_label("When").fill("30 9 * * 1")
        await button(dialog, "Save").click()
        await expect(row).to_have_text(re.compile("number: 8.*Every Monday at 09:30"))
        await expect(button(row, "Edit")).to_be_focused()
        await visit(page, "Workers")
        await expect(row).to_contain_text("support")
        await screenshot(page, "workers")
