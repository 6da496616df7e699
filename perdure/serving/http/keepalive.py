"""What long-lived connections have in common: event streams and WebSockets."""

import asyncio
from collections.abc import Coroutine
from typing import Any

HEARTBEAT = 15
"""The seconds between heartbeats. Proxies commonly drop a connection after 30 to 60 s of silence."""
SEND_WITHIN = 60
"""A reader that takes nothing for a minute is dropped. It loses nothing, as it can return with its cursor."""


async def first_of(*work: Coroutine[Any, Any, None]) -> None:
    """End as the first of these does, and stop the others."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
