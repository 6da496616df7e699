"""Waiting on conditions."""

import asyncio
import inspect


async def eventually(condition, seconds=60):
    """The first true value of a function, sync or async."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


async def reaches(run, status, reason=""):
    async def there():
        state = await run.state()
        assert state.status == status or not state.status.ended, state
        return state if state.status == status and reason in state.reason else None

    return await eventually(there)


async def logged(run, kind=None):
    return [event async for event in run.events(follow=False) if kind in (None, event.kind)]


async def kinds(run):
    return [event.kind for event in await logged(run)]
