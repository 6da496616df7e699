"""The console behind a load balancer, with two gateways on PostgreSQL."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from playwright.async_api import expect

import perdure
from perdure.serving import Gateway
from tests.conftest import fresh_database, start_servers
from tests.console.harness import IN_BROWSER, button
from tests.serving import bank
from tests.serving.served import served
from tests.serving.test_serve import gateway
from tests.support.waiting import logged

pytestmark = IN_BROWSER

TOKEN = "the-owners-token"


@asynccontextmanager
async def balancer(*urls):
    """Gives a URL whose connections go to the first of these servers that takes them."""
    writers = []

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def accept(reader, writer):
        for url in urls:
            with suppress(OSError):
                replies, server = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
                writers.extend([writer, server])
                await asyncio.gather(copy(reader, server), copy(replies, writer))
                return
        writer.close()

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            for writer in writers:
                writer.close()


async def test_a_runs_page_goes_on_at_the_other_gateway_when_its_own_is_killed(page, request, tmp_path):
    async with (
        fresh_database(start_servers(request, "postgres"), tmp_path) as database,
        perdure.connect(**database, agents=bank.AGENTS, settings={"poll": 0.05}) as rt,
        served(Gateway(rt, owner_token=TOKEN)) as second,
        gateway({**database, "token": TOKEN}, "--no-worker") as (process, first),
        balancer(first.url, second.url) as url,
    ):
        run = await rt.start(bank.payer, "Pay", id="r")
        await page.goto(f"{url}/#token={TOKEN}")
        await expect(page.get_by_role("heading", level=1)).to_be_visible()
        await page.goto(f"{url}/#/run?id=r")
        await expect(page.locator(".step").filter(has_text="Approval")).to_be_visible()
        await button(page, "Edit").click()
        await page.get_by_label("Account").fill("savings")
        await button(page, "Save").click()

        process.kill()
        await process.wait()
        await button(page, "Approve").click()
        await expect(page.locator(".step").filter(has_text="Run completed")).to_be_visible()
        await expect(page.locator(".step").filter(has_text="Run started")).to_have_count(1)
        await expect(page.get_by_role("heading", level=1)).to_contain_text("completed")
        assert [event.data["result"] for event in await logged(run, "tool.completed")] == ["savings"]
        await page.close()
