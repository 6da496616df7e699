"""The methods that take filters of runs."""

import json
from contextlib import suppress
from typing import Any, cast

from perdure.fabric.internals import BatchOptions, RunFilters
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.errors import InvalidInput
from perdure.serving.gateway import params, views
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.views import Json

MAX_BATCH_SECONDS = 50
"""A batch is one HTTP request, and many proxies end those after a minute."""


async def runs_list(scope: CallerScope, asked: params.FindRuns) -> Json:
    runs = await scope.internals.find(
        filters_of(scope, asked),
        prefix=None if scope.is_owner else scope.prefix,
        after=asked.after and (await scope.run(asked.after)).id,
        limit=asked.limit + 1,
    )
    return views.page([views.run(scope, await scope.internals.state(run)) for run in runs], asked.limit)


async def runs_resume_all(scope: CallerScope, asked: params.ResumeAll) -> Json:
    shown: Json = plain(await scope.rt.resume_all(**_options(scope, asked)))
    return shown


async def runs_cancel_all(scope: CallerScope, asked: params.CancelAll) -> Json:
    shown: Json = plain(await scope.rt.cancel_all(asked.reason, force=asked.force, **_options(scope, asked)))
    return shown


def filters_of(scope: CallerScope, asked: params.FindRuns) -> RunFilters:
    if asked.metadata is not None:  # or a user could guess at what they are not shown
        scope.require_owner("search by metadata")
    if asked.caller or asked.parent:
        scope.require_owner("search by caller or parent")
    return RunFilters(
        status=asked.status,
        agent=asked.agent,
        thread=asked.thread and scope.thread(asked.thread),
        metadata=_object(asked.metadata) if isinstance(asked.metadata, str) else asked.metadata,
        caller=asked.caller,
        code=asked.code,
        since=asked.since,
        until=asked.until,
        parent=asked.parent,
        roots=asked.roots,
    )


def _object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise InvalidInput('The parameter metadata is no JSON object. Give one such as {"claim": "C-1"}.')


def _options(scope: CallerScope, asked: params.ResumeAll) -> BatchOptions:
    # What does not fit the time is left to the next call, as is what does not fit `limit`.
    limit = asked.limit if asked.dry_run else min(asked.limit, int(asked.rate * MAX_BATCH_SECONDS) + 1)
    options = cast(BatchOptions, filters_of(scope, asked))
    return options | BatchOptions(dry_run=asked.dry_run, rate=asked.rate, limit=limit, after=asked.after)
