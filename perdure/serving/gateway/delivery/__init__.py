"""Serving channels: one replica at a time takes their messages in and sends the answers out."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial

from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.runtime import Runtime
from perdure.fabric.storage.store import logger
from perdure.kernel.core.errors import ConfigError, PerdureError
from perdure.serving.channels.protocol import Channel
from perdure.serving.gateway.delivery.conversations import Conversations
from perdure.serving.gateway.delivery.lease import Lease
from perdure.serving.gateway.delivery.members import announce, keep_announcing, label_of
from perdure.serving.gateway.delivery.post import MAX_PAUSE, pause_after
from perdure.serving.gateway.delivery.reception import Reception
from perdure.serving.gateway.gateway import Gateway


def check_channels(rt: Runtime, channels: Sequence[Channel]) -> None:
    agents, accounts = RuntimeInternals(rt).agents, [label_of(each) for each in channels]
    for channel in channels:
        if agents and channel.agent not in agents:
            raise ConfigError(
                f"Channel {label_of(channel)} is for the agent {channel.agent}, and this runtime has only: "
                f"{', '.join(agents)}. Add it to connect(agents=...)."
            )
        if accounts.count(label_of(channel)) > 1:
            raise ConfigError(
                f"Channel {label_of(channel)} is given twice. Give each agent a bot of its own."
            )


@asynccontextmanager
async def delivering(rt: Runtime, gateway: Gateway, channels: Sequence[Channel]) -> AsyncIterator[None]:
    store, tasks = RuntimeInternals(rt).store, []
    for channel in channels:  # now, as the lease or the platform may be long in coming
        await announce(store, channel)
    for channel in channels:
        lease = Lease(store, channel.tenant, label_of(channel))
        tasks.append(
            asyncio.create_task(_persist(channel, partial(lease.hold, partial(_serve, rt, gateway, channel))))
        )
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _serve(rt: Runtime, gateway: Gateway, channel: Channel) -> None:
    async with channel.connect(), asyncio.TaskGroup() as tasks:
        tasks.create_task(keep_announcing(RuntimeInternals(rt).store, channel))
        conversations = Conversations(rt, gateway, channel, tasks)
        await conversations.resume()
        await _persist(channel, partial(_listen, channel, Reception(conversations)))


async def _listen(channel: Channel, reception: Reception) -> None:
    async with aclosing(channel.receive()) as events:
        async for event in events:
            await reception.take(event)
    raise PerdureError("Its events have ended.")


async def _apart(work: Callable[[], Awaitable[None]]) -> None:
    """A task group lets an error take the place of a cancel. Here a cancel always comes out."""
    task = asyncio.ensure_future(work())
    try:
        await asyncio.wait([task])
    finally:
        while not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=2)
        if not task.cancelled():
            task.exception()
    task.result()


async def _persist(channel: Channel, work: Callable[[], Awaitable[None]]) -> None:
    pause = 0.0
    while True:
        began = time.monotonic()
        try:
            await _apart(work)
        except Exception as caught:
            error: BaseException = caught
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            pause = pause_after(error, pause if time.monotonic() - began < MAX_PAUSE else 0)
            trace = None if isinstance(error, PerdureError) else error
            logger.warning("Channel %s pauses for %g s. %s", label_of(channel), pause, error, exc_info=trace)
            await asyncio.sleep(pause)
