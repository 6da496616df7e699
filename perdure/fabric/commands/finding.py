"""Finds runs by several filters at once, reading about as much as the rarest of them has runs.

Each filter has an index that lists its runs newest first. Nobody knows beforehand which is the rarest, so a
page is read from each. The page that reaches furthest back holds every match down to its last run. Its runs
are checked against the other filters, and the next round begins there.
"""

import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence, Set
from functools import partial

from perdure.fabric.commands import attribution
from perdure.fabric.commands.filters import Wanted
from perdure.fabric.log.codes import code_of
from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.catalog import Catalog, Facet
from perdure.kernel.runtime.records import RunRecord, Status

SMALLEST_PAGE = 100
"""With several indexes, so that a small limit does not mean a round trip for every few runs."""
LARGEST_PAGE = 1000

Place = tuple[float, str]
Index = Callable[[Place, int], Awaitable[Sequence[RunRecord]]]


def _place(run: RunRecord) -> Place:
    return run.created_at, run.id


async def find(store: Store, tenant: str, wanted: Wanted, after: str | None, limit: int) -> list[RunRecord]:
    """Newest first, from the one that follows the run `after`."""
    without_catalog = Wanted(wanted.statuses, wanted.agent, wanted.thread, wanted.prefix, roots=wanted.roots)
    catalog = store.catalog
    if wanted == without_catalog and not (wanted.roots and catalog):
        return list(await _supervised(store, tenant, wanted, after, limit))
    if catalog is None:
        raise ConfigError(
            "These filters need a backend with the member `catalog`, and this one has none. "
            "Implement perdure.kernel.Catalog, or use a built-in backend."
        )
    if wanted.tags or wanted.caller:
        await attribution.fill_in(store, tenant, past_damage=True)
    if wanted.code:
        await _fill_in_codes(store, catalog, tenant, wanted.earliest_start)
    before = wanted.until, ""
    if after is not None:
        if (last := await store.runs.get(tenant, after)) is None:
            return []
        before = min(before, _place(last))

    indexes = _indexes(store, catalog, tenant, wanted)
    size = min(limit if len(indexes) == 1 else max(limit, SMALLEST_PAGE), LARGEST_PAGE)
    found: list[RunRecord] = []
    while len(found) < limit:
        page = await _furthest(indexes, before, size)
        found += await matching(store, tenant, wanted, page)
        if len(page) < size:
            break
        before = _place(page[-1])
    return found[:limit]


async def every_run(
    store: Store,
    tenant: str,
    page_size: int,
    *,
    statuses: Set[Status] | None = None,
    agent: str | None = None,
) -> AsyncIterator[RunRecord]:
    """The tenant's runs, newest first and each once, also if some are erased meanwhile."""
    after = None
    last: RunRecord | None = None
    passing_over = False
    while True:
        page = await store.runs.find(tenant, statuses=statuses, agent=agent, after=after, limit=page_size)
        for run in page:
            if passing_over and last and _place(run) >= _place(last):
                continue
            passing_over = False
            last = run
            yield run
        if page:
            after = page[-1].id
        elif after and not await store.runs.get(tenant, after):
            # Nothing is known to follow a run that has been erased, so begin again at the top.
            after = None
            passing_over = True
        else:
            return


async def failures(store: Store, tenant: str, agent: str | None, since: float) -> dict[str, int]:
    """By code and the commonest first, how many of the runs that started since a time are failed."""
    counts = store.need_failures()
    assert store.catalog
    await _fill_in_codes(store, store.catalog, tenant, since)
    return dict(Counter(await counts.count(tenant, agent, since)).most_common())


async def matching(store: Store, tenant: str, wanted: Wanted, runs: Sequence[RunRecord]) -> list[RunRecord]:
    """Those of the runs that pass every filter, once `find` has been called with these filters."""
    kept = [run for run in runs if wanted.fits(run)]
    for tag in wanted.tags:
        if kept:
            assert store.catalog
            ids = await store.catalog.tagged(tenant, [run.id for run in kept], {tag})
            kept = [run for run in kept if run.id in ids]
    return kept


async def _supervised(
    store: Store, tenant: str, wanted: Wanted, after: str | None, limit: int
) -> Sequence[RunRecord]:
    return await store.runs.find(
        tenant,
        statuses=wanted.statuses,
        agent=wanted.agent,
        thread=wanted.thread,
        prefix="" if wanted.roots and not store.catalog and not wanted.prefix else wanted.prefix,
        after=after,
        limit=limit,
    )


def _indexes(store: Store, catalog: Catalog, tenant: str, wanted: Wanted) -> list[Index]:
    async def listed(facet: Facet, name: str, before: Place, size: int) -> Sequence[RunRecord]:
        return await catalog.listed(tenant, facet, {name}, before, wanted.earliest_start, size)

    async def supervised(before: Place, size: int) -> Sequence[RunRecord]:
        runs = await _supervised(store, tenant, wanted, await catalog.first_from(tenant, before), size)
        return [run for run in runs if run.created_at >= wanted.earliest_start]

    names = [
        *((Facet.TAG, tag) for tag in wanted.tags),
        (Facet.CODE, wanted.code),
        (Facet.CALLER, wanted.caller),
        (Facet.PARENT, "" if wanted.roots else wanted.parent),
    ]
    indexes: list[Index] = [partial(listed, facet, name) for facet, name in names if name is not None]
    if not indexes or wanted.statuses is not None or wanted.agent or wanted.thread or wanted.prefix:
        indexes.append(supervised)
    return indexes


async def _furthest(indexes: Sequence[Index], before: Place, size: int) -> Sequence[RunRecord]:
    """The page that reaches furthest back. One that is not full reaches all the way."""
    pages = []
    for index in indexes:
        page = await index(before, size)
        if len(page) < size:
            return page
        pages.append(page)
    return min(pages, key=lambda page: _place(page[-1]))


async def _fill_in_codes(store: Store, catalog: Catalog, tenant: str, since: float) -> None:
    """Read from their logs the codes that format 1 did not put on rows. The backend keeps them."""
    before = math.inf, ""
    while runs := await catalog.listed(tenant, Facet.CODE, {""}, before, since, attribution.PAGE):
        codes = {run.id: (run.epoch, code) for run in runs if (code := await code_of(store, run))}
        await catalog.set_codes(tenant, codes)
        before = _place(runs[-1])
