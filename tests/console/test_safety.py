"""Text from users, models and tools stays text."""

import pytest
from playwright.async_api import expect

import perdure
from perdure import Agent, tool
from perdure.testing import ScriptedModel, call
from tests.console.harness import IN_BROWSER, button, console, say, visit

pytestmark = IN_BROWSER

HOSTILE = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>'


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
        await inert(".said", ".request .prompt", ".request dd")
        await button(page, "Approve").click()
        await inert(".markdown p", ".markdown li strong", ".used pre")
        await page.get_by_role("log").get_by_role("link", name="Timeline").click()
        await page.locator(".step:has(b:text-is('fetch')) summary").click()
        await inert(".step .name", ".step[open] .detail")
        await visit(page, "Agents")
        await inert(".tools")
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>parsed</b>'")
