"""Waiting until nothing is runnable."""

import asyncio

from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.options import Duration, seconds


async def settle(rt: Runtime, /, *, timeout: Duration = 60) -> None:
    """Wait until every run has ended, or waits for a time, a message or a person."""
    worker = rt._worker
    timeout = seconds(timeout, "settle's timeout")
    if worker is None:
        raise ConfigError("settle() needs a worker, and this runtime has none. Connect without worker=False.")
    try:
        async with asyncio.timeout(timeout):
            # Twice, because another worker may wake a run between our claim and our look at its leases.
            while not (await worker.is_idle() and await worker.is_idle()):
                await asyncio.sleep(0.002)  # short, as `crash_test` settles thousands of times
    except TimeoutError:
        raise TimeoutError(
            f"Runs are still executing after {timeout:g} s. Is a tool or model waiting for the test?"
        ) from None
