"""Signing in, and the frame around every page."""

from playwright.async_api import expect

from tests.console.harness import IN_BROWSER, PAGES, button, console, support, visit

pytestmark = IN_BROWSER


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


async def test_the_token_leaves_the_address_and_a_wrong_one_is_refused(page):
    async with console(page, support):
        assert "token" not in page.url
        await button(page, "Sign out").click()
        await page.get_by_label("Token").fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("That token is wrong")).to_be_visible()
