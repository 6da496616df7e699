"""One Chromium for each pytest worker, and a fresh tab for each test."""

import shutil

import pytest_asyncio
from playwright.async_api import async_playwright

from tests.support.missing import missing

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    chromium = shutil.which("chromium") or missing("The console's tests need chromium on the PATH.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    """A tab that fails the test on an uncaught error, or on a breach of the Content-Security-Policy."""
    context = await browser.new_context(reduced_motion="reduce")
    page = await context.new_page()
    errors = []
    page.on("pageerror", errors.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    yield page
    await context.close()
    assert not errors
