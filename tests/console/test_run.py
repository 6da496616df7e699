"""A run's page."""

from playwright.async_api import expect

from perdure import Context, workflow
from tests.console.harness import IN_BROWSER, PAGES, button, console, support, visit

pytestmark = IN_BROWSER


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
