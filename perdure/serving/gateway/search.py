"""One search for a run, by its id, thread, caller or metadata.

Whole names are looked up in the indexes, so they are found among any number of runs. No index knows a part
of a name, so that is looked for only among the newest.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from perdure.fabric.internals import RunFilters
from perdure.kernel.core.content import File, Image, Text
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.storage.codec import visible
from perdure.serving.gateway import params, views
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.finding import filters_of
from perdure.serving.gateway.views import Json

NEWEST = 2000
"""The runs among which a part of a name is looked for. Only their rows are read."""
SAMPLED = 20
"""The newest runs whose metadata shows which keys are in use, for a value that is given without its key."""
MAX_KEYS = 10
"""The most keys that are tried with such a value. Each costs a query."""
PREVIEW = 200
"""The characters of an input that a row has."""


async def runs_search(scope: CallerScope, asked: params.SearchRuns) -> Json:
    filters = filters_of(scope, asked)
    after = await scope.run(asked.after) if asked.after else None
    limit = asked.limit + 1
    if asked.q:
        runs = await _matches(scope, asked.q, filters, after, limit)
    else:
        runs = list(await _find(scope, filters, after, limit))
    return views.page([await _row(scope, run) for run in runs], asked.limit)


async def _find(
    scope: CallerScope, filters: RunFilters, after: RunRecord | None, limit: int
) -> Sequence[RunRecord]:
    prefix = None if scope.is_owner else scope.prefix
    return await scope.internals.find(filters, prefix, after.id if after else None, limit)


async def _matches(
    scope: CallerScope, words: str, filters: RunFilters, after: RunRecord | None, limit: int
) -> list[RunRecord]:
    newest = await _find(scope, filters, None, NEWEST)
    found = [run for run in newest if _has_part(scope, run, words)]
    for narrower in await _readings(scope, words, filters, newest[:SAMPLED]):
        found += await _find(scope, filters | narrower, after, limit)
    # Whoever pastes an id wants that run, even if it is a child or the filters leave it out.
    if run := await scope.find(words):
        found.append(run)
    by_id = {run.id: run for run in found if after is None or _place(run) < _place(after)}
    return sorted(by_id.values(), key=_place, reverse=True)[:limit]


def _place(run: RunRecord) -> tuple[float, str]:
    return run.created_at, run.id


def _has_part(scope: CallerScope, run: RunRecord, words: str) -> bool:
    names = [scope.shown(run.id), scope.shown(run.thread), run.caller or ""]
    return any(words.casefold() in name.casefold() for name in names)


async def _readings(
    scope: CallerScope, words: str, filters: RunFilters, sample: Sequence[RunRecord]
) -> list[RunFilters]:
    """Each thing that the words may be, as a filter. None may replace a filter that was given."""
    readings: list[RunFilters] = []
    if not filters.get("thread"):
        readings.append({"thread": scope.prefix + words})
    if not scope.is_owner:  # or a user could guess at what they are not shown
        return readings
    if not filters.get("caller"):
        readings.append({"caller": words})
    given = filters.get("metadata") or {}
    for key, value in await _entries(scope, words, sample):
        if key not in given:
            readings.append({"metadata": {**given, key: value}})
    return readings


async def _entries(scope: CallerScope, words: str, sample: Sequence[RunRecord]) -> list[tuple[str, str]]:
    """The entries of metadata that the words may stand for: `claim=C-1`, or `C-1` under any key in use."""
    key, equals, value = words.partition("=")
    if equals:
        return [(key.strip(), value.strip())]
    keys = dict.fromkeys([key for run in sample for key in (await scope.internals.labels(run)).metadata])
    return [(key, words) for key in list(keys)[:MAX_KEYS]]


async def _row(scope: CallerScope, run: RunRecord) -> Json:
    shown = views.run(scope, await scope.internals.state(run))
    input = (await scope.internals.labels(run)).input if scope.can_read(run) else None
    return shown | {"preview": " ".join(_in_words(visible(input))[:PREVIEW].split())}


def _in_words(value: Any) -> str:
    match value:
        case None:
            return ""
        case Text():
            return value.text
        case Image() | File():
            return f"({value.media_type})"
        case bytes():
            return "(bytes)"
        case Mapping():
            return ", ".join(f"{name}: {_in_words(each)}" for name, each in value.items())
        case list() | tuple():
            return ", ".join(map(_in_words, value[:PREVIEW]))
    return str(value)
