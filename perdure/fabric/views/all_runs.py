"""Goes through the runs of every tenant, for the checks of a whole deployment."""

from collections.abc import AsyncIterator, Set

from perdure.fabric.commands.finding import every_run
from perdure.fabric.storage.store import Store
from perdure.kernel.runtime.records import RunRecord, Status

PAGE = 500
"""The runs that are listed at a time, which bounds the memory of a check."""


async def runs_with(store: Store, statuses: Set[Status], only: str | None = None) -> AsyncIterator[RunRecord]:
    """The runs that have one of these statuses, of the tenant `only` or else of all."""
    for tenant in [only] if only else [each async for each in store.tenants()]:
        async for run in every_run(store, tenant, PAGE, statuses=statuses):
            yield run
