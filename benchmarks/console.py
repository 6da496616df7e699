"""How soon the console shows its pages among many runs. Run `python -m benchmarks.console`."""

import argparse
import asyncio
import shutil
import statistics
import time

from playwright.async_api import Page, async_playwright

import perdure
from benchmarks.databases import fresh
from benchmarks.parked import FIRST, copy_first_run
from perdure.serving import Gateway, Identity, create_app
from perdure.serving.http.server import bound, listening

SAMPLES = 3
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

_OLDEST = "tbody a:text-is('oldest')"
_FULL_PAGE = "tbody tr:nth-child(50)"
CASES = {
    "The list of runs": ("runs", _FULL_PAGE),
    "The failed runs, of which the oldest is the only one": ("runs?status=failed", _OLDEST),
    "The oldest run by its id": ("runs?q=oldest", _OLDEST),
    "By its thread": ("runs?q=desk-7", _OLDEST),
    "By its caller": ("runs?q=alice", _OLDEST),
    "By its metadata": ("runs?q=claim%3DC-1", _OLDEST),
    "A search that finds nothing": ("runs?q=nowhere", ".empty"),
    "The run with many children": ("run?id=wide", ".timeline .gap"),
    "The overview: blocked runs, requests and the queue": ("overview", ".alarm:has-text('Blocked')"),
    "The overview: failures by cause": ("overview", ".alarm:has-text('Failed') .causes"),
    "The overview: outcomes and charts": ("overview", ".outcomes"),
}
"""Each with its address, and what is on the page once it has loaded."""


@perdure.workflow
async def greet(ctx: perdure.Context, name: str) -> str:
    if not name:
        raise ValueError("There is nobody to greet.")
    return f"Hello {name}"


@perdure.workflow
async def fan_out(ctx: perdure.Context, children: int) -> int:
    return len(await asyncio.gather(*(ctx.call(greet, f"child {each}") for each in range(children))))


async def seed(rt: perdure.Runtime, database: str, runs: int, children: int) -> None:
    alice = perdure.Caller("alice")
    oldest = await rt.start(greet, "", id="oldest", thread="desk-7", caller=alice, metadata={"claim": "C-1"})
    await oldest.wait()
    await rt.run(greet, "world", id=FIRST, thread=f"thread-{FIRST}")
    await copy_first_run(database, runs)
    await rt.run(fan_out, children, id="wide")


async def seconds_to_show(page: Page, address: str, selector: str) -> float:
    await page.evaluate("location.hash = '#/workers'")
    await page.wait_for_selector(".workers")
    began = time.perf_counter()
    await page.evaluate("(address) => { location.hash = `#/${address}`; }", address)
    await page.wait_for_selector(selector, timeout=300_000)
    return time.perf_counter() - began


async def measure(database: str, runs: int, children: int) -> None:
    async with perdure.connect(database, agents=[greet, fan_out]) as rt:
        await seed(rt, database, runs, children)
        gateway = Gateway(rt)
        token, _ = await gateway.tokens.issue(Identity("default", perdure.Caller("owner", "owner")))
        async with listening(create_app(gateway), bound("127.0.0.1", 0)) as url, async_playwright() as driver:
            browser = await driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
            page = await browser.new_page()
            await page.goto(f"{url}/#token={token}")
            await page.wait_for_selector(".outcomes", timeout=300_000)
            for name, (address, selector) in CASES.items():
                samples = []
                for _ in range(SAMPLES):
                    samples.append(await seconds_to_show(page, address, selector))
                    if address == "overview":  # or its figures would still be read during the next sample
                        await page.wait_for_selector(".outcomes", timeout=300_000)
                print(f"| {name} | {statistics.median(samples):.2f} |", flush=True)
            await browser.close()
            gateway.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", required=True, help="the URL of a role that may create databases")
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--children", type=int, default=2000)
    options = parser.parse_args()
    with fresh("postgres", options.postgres) as database:
        asyncio.run(measure(database, options.runs, options.children))


if __name__ == "__main__":
    main()
