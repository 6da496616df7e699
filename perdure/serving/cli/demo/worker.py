"""What runs in each of the demo's worker processes.

The process reads its configuration as a line of JSON, and answers with a line: `READY`, or why it cannot
work. It stops when its stdin closes, so it cannot outlive the demo, however that ends.
"""

import asyncio
import json
import logging
import sys
from typing import TypedDict

from perdure.infrastructure.serving_factory import connect
from perdure.kernel.core.errors import PerdureError
from perdure.serving.cli.demo.ledger import Ledger
from perdure.serving.cli.demo.support import Shop, support_agent

READY = "ready"

SETTINGS = {"lease": 3, "poll": 0.02, "drain": 1}
"""Shorter than the defaults, because somebody is watching."""


class WorkerConfig(TypedDict):
    url: str
    agent: str
    model: str | None
    ledger: str
    delay: float


async def work(config: WorkerConfig) -> None:
    agent = support_agent(config["agent"], config["model"])
    shop = Shop(Ledger(config["ledger"]), config["delay"])
    async with connect(config["url"], agents=[agent], deps=shop, settings=SETTINGS):
        print(json.dumps(READY), flush=True)
        await asyncio.to_thread(sys.stdin.read)


def main() -> None:
    logging.getLogger("perdure").setLevel(logging.ERROR)  # the demo tells of the approval itself
    if line := sys.stdin.readline():
        try:
            asyncio.run(work(json.loads(line)))
        except PerdureError as error:
            print(json.dumps(str(error)), flush=True)
