"""What the console's tests share: agents, a signed-in tab, and ways to use and to check a page."""

import os
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import pytest
from playwright.async_api import expect

import perdure
from perdure import Agent, OutcomeUnknown, tool
from perdure.testing import FunctionModel, call
from tests.serving.served import served
from tests.support import npm

IN_BROWSER = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="session")]
"""Every module's `pytestmark`. The browser is shared, and can only be driven from its own event loop."""

PAGES = ["Overview", "Runs", "Inbox", "Chat", "Agents", "Schedules", "Workers"]
SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 390, "height": 844}}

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


async def sign_in(page, site, caller="owner", **identity):
    client = await site.client(caller, **identity)
    await page.goto("about:blank")
    await page.goto(f"{site.url}/#token={client.token}")
    await expect(page.get_by_role("heading", level=1)).to_be_visible()
    return client


@asynccontextmanager
async def console(page, *agents, caller="owner", tenant="default", roles=(), **options):
    """Signs the tab in, and gives the runtime. The options are those of `perdure.connect`."""
    async with perdure.connect("memory://", agents=agents, **options) as rt, served(rt) as site:
        await sign_in(page, site, caller, tenant=tenant, roles=roles)
        try:
            yield rt.tenant(tenant)
        finally:
            await page.close()


@asynccontextmanager
async def outage(page):
    """Meanwhile every new call of the API fails, as if the gateway were down."""
    await page.route("**/v1/**", lambda route: route.abort())
    yield
    await page.unroute("**/v1/**")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def visit(page, title):
    await page.get_by_role("navigation", name="Pages").get_by_role("link", name=title).click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(title)


async def say(page, words):
    await page.get_by_label("Message").fill(words)
    await page.keyboard.press("Enter")


@cache
def axe_source():
    return (npm.package("axe-core", "4.10.3") / "axe.min.js").read_text()


async def axe(page):
    """Fails if axe-core finds anything serious on the page as it is now, in either theme."""
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(f"() => {{ {axe_source()} }}")
    # Only the colours differ between the themes.
    for theme, rules in {"dark": {"runOnly": ["color-contrast"]}, "light": {}}.items():
        await page.emulate_media(color_scheme=theme)
        options = {"resultTypes": ["violations"], "preload": False, **rules}
        found = await page.evaluate("async (options) => (await axe.run(options)).violations", options)
        serious = [
            f"{each['id']}: {node['html'][:200]} {node['failureSummary']}"
            for each in found
            if each["impact"] in ("serious", "critical")
            for node in each["nodes"]
        ]
        assert not serious, "\n".join([f"In the {theme} theme:", *serious])


async def screenshot(page, name):
    """Saves the page at each size, for a person to look at, if PERDURE_TEST_SCREENSHOTS names a folder."""
    if not (folder := os.environ.get("PERDURE_TEST_SCREENSHOTS")):
        return
    before = page.viewport_size
    for screen, size in SCREENS.items():
        await page.set_viewport_size(size)
        await page.screenshot(path=Path(folder) / f"{name}-{screen}.png", full_page=True)
    await page.set_viewport_size(before)
