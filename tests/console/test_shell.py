"""Signing in, the frame around every page, and outages."""

from playwright.async_api import expect

import perdure
from tests.console.harness import (
    IN_BROWSER,
    PAGES,
    axe,
    button,
    console,
    outage,
    payer,
    screenshot,
    sign_in,
    support,
    visit,
)
from tests.serving.served import served

pytestmark = IN_BROWSER


async def test_every_page_fits_a_phone_and_passes_axe(page):
    await page.set_viewport_size({"width": 360, "height": 740})
    async with console(page, support, payer) as rt:
        run = await rt.start(support, "x" * 300, thread="t" * 300)
        await run.wait()
        await (await rt.start(payer, "Pay")).wait()
        await rt.schedule("nightly", support, "Go", cron="0 3 * * *")
        await expect(page.locator(".account b")).to_be_visible()

        async def check(name, shown):
            await expect(
                page.get_by_role("main").get_by_text(shown).locator("visible=true").first
            ).to_be_visible()
            await expect(page.get_by_role("alert")).to_have_count(0)
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, name
            await axe(page)

        shown = {
            "Runs": "payer",
            "Overview": "Cost per run",
            "Inbox": "1999",
            "Chat": "Send",
            "Agents": "Refund an order.",
            "Schedules": "nightly",
            "Workers": "support",
        }
        assert sorted(shown) == sorted(PAGES)
        for title, words in shown.items():
            await visit(page, title)
            await check(title, words)
        await page.evaluate("(id) => { location.hash = `#/run?id=${id}` }", run.id)
        await check("Run", "Run started")


async def test_the_token_leaves_the_address_and_a_wrong_one_is_refused(page):
    async with console(page, support):
        assert "token" not in page.url
        await button(page, "Sign out").click()
        await expect(page.get_by_label("Token")).to_be_focused()
        await page.keyboard.type("wrong\n")
        await expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
        await expect(page.get_by_label("Token")).to_be_focused()
        await screenshot(page, "sign-in")
        await axe(page)


async def test_the_operator_chooses_a_tenant_and_nobody_else_can(page):
    async with perdure.connect("memory://", agents=[support]) as rt, served(rt) as site:
        run = await rt.tenant("café").start(support, "Refund me")
        await sign_in(page, site, all_tenants=True)
        await visit(page, "Inbox")
        await expect(page.get_by_text("Nothing needs you")).to_be_visible()
        await page.get_by_label("Tenant").select_option("café")
        await expect(page.get_by_role("article")).to_be_visible()
        await screenshot(page, "tenant")
        await button(page, "Approve").click()
        assert await run.result() == "Result: refunded 1999"

        await sign_in(page, site)
        await expect(page.locator(".account")).to_contain_text("default")
        await expect(page.get_by_label("Tenant")).to_have_count(0)
        await page.close()


async def test_pages_that_were_opened_in_an_outage_recover_without_a_reload(page):
    async with console(page, support) as rt:
        await rt.start(support, "Refund me")
        main = page.get_by_role("main")
        links = page.get_by_role("navigation", name="Pages")
        for title, shown in {"Runs": main.locator("tbody tr"), "Chat": button(main, "Send")}.items():
            async with outage(page):
                await links.get_by_role("link", name=title).click()
                await expect(page.get_by_role("alert")).to_contain_text("The gateway cannot be reached.")
                await screenshot(page, "outage")
            await expect(shown).to_be_visible()
            await expect(page.get_by_role("alert")).to_have_count(0)

        async with outage(page):
            await page.reload()
            await expect(page.get_by_role("alert")).to_contain_text("The gateway cannot be reached.")
        await expect(button(main, "Send")).to_be_visible()
