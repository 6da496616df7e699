"""Runs that really happened, as test cases."""

from typing import Any

from perdure.fabric.internals import record_run
from perdure.fabric.recordings.format import Recording
from perdure.fabric.run import Run
from perdure.kernel.core.errors import InvalidInput


async def record(run: Run[Any]) -> Recording:
    """An ended run and its children as a test case, with every text passed through the runtime's `redact`."""
    if not isinstance(run, Run):
        raise InvalidInput(f"record takes a run, and got a {type(run).__name__}. Give `await rt.get(id)`.")
    return await record_run(run)
