"""Serving chat channels: taking their messages in, and sending the answers out.

- One replica at a time serves a channel, the one that holds its lease (`lease.py`).
- A message starts at most one run, because the run's id is made from the message's (`inbound.py`).
- An answer is sent at least once and in order. What was sent is stored afterwards (`cursor.py`), so a crash
  in between repeats a message, and never loses one.
- No error ends the serving of a channel. Each is logged, and the work begins again after a pause.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial

from perdure.fabric.internals import RuntimeInternals, logger
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import ConfigError, PerdureError
from perdure.serving.channels.protocol import Channel
from perdure.serving.gateway.delivery.conversations import Conversations
from perdure.serving.gateway.delivery.inbound import InboundHandler
from perdure.serving.gateway.delivery.lease import Lease
from perdure.serving.gateway.delivery.members import announce, keep_announcing, label_of
from perdure.serving.gateway.delivery.sender import MAX_PAUSE, pause_after
from perdure.serving.gateway.gateway import Gateway


def check_channels(rt: Runtime, channels: Sequence[Channel]) -> None:
    agents = RuntimeInternals(rt).agents
    accounts = [label_of(each) for each in channels]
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
    """Serve the channels in the background until the block is left."""
    store = RuntimeInternals(rt).store
    tasks = []
    for channel in channels:  # now, as the lease or the platform may be long in coming
        await announce(store, channel)
    for channel in channels:
        lease = Lease(store, channel.tenant, label_of(channel))
        tasks.append(
            asyncio.create_task(
                _retry_forever(channel, partial(lease.hold, partial(_serve, rt, gateway, channel)))
            )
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
        await _retry_forever(channel, partial(_listen, channel, InboundHandler(conversations)))


async def _listen(channel: Channel, handler: InboundHandler) -> None:
    async with aclosing(channel.receive()) as events:
        async for event in events:
            await handler.handle(event)
    raise PerdureError("Its events have ended.")


async def _in_own_task(work: Callable[[], Awaitable[None]]) -> None:
    """Do the work in a task of its own, so that cancelling the caller always raises `CancelledError`.

    A task group that is cancelled raises a child's error instead, if there is one, and `_retry_forever` would
    then carry on. The cancel is repeated every 2 s, in case the work swallows it.
    """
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


async def _retry_forever(channel: Channel, work: Callable[[], Awaitable[None]]) -> None:
    """Repeat the work after each error. The pause grows, unless the work had lasted `MAX_PAUSE`."""
    pause = 0.0
    while True:
        began = time.monotonic()
        try:
            await _in_own_task(work)
        except Exception as caught:
            error: BaseException = caught
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            pause = pause_after(error, pause if time.monotonic() - began < MAX_PAUSE else 0)
            trace = None if isinstance(error, PerdureError) else error
            logger.warning("Channel %s pauses for %g s. %s", label_of(channel), pause, error, exc_info=trace)
            await asyncio.sleep(pause)
