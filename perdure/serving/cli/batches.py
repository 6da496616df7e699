"""`resume --all` and `cancel --all`."""

from collections.abc import Awaitable, Callable
from typing import Annotated, cast

import typer

from perdure.fabric.internals import MAX_BATCH, RATE, Batch, BatchOptions, RunFilters
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.commands import option
from perdure.kernel.core.errors import InvalidInput
from perdure.serving.cli import wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.filters import typed_filters
from perdure.serving.cli.option_groups import option_group
from perdure.serving.cli.options import After
from perdure.serving.cli.terminal import err, out

OneRun = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="An id from `perdure runs`. Or give --all.")
]
Every = Annotated[bool, typer.Option("--all", help="Every run that passes the filters, in place of an id.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="With --all: list them, and change nothing.")]
Rate = Annotated[
    float | None, typer.Option("--rate", metavar="N", help=f"With --all: runs a second. By default {RATE}.")
]
Most = Annotated[int | None, typer.Option("--limit", metavar="N", help="With --all: only the newest N.")]


@option_group("filters", typed_filters)
def chosen(
    *,
    run_id: OneRun = None,
    every: Every = False,
    filters: RunFilters,
    dry_run: DryRun = False,
    rate: Rate = None,
    limit: Most = None,
    after: After = None,
) -> str | BatchOptions:
    """The one run's id, or else the options of the batch."""
    if every == (run_id is not None):
        raise InvalidInput("Give a run's id, or --all with filters such as --code and --since, but not both.")
    if run_id is None:
        rate = RATE if rate is None else rate
        limit = MAX_BATCH if limit is None else limit
        return cast(BatchOptions, filters) | BatchOptions(
            dry_run=dry_run, rate=rate, limit=limit, after=after
        )
    given = (*filters.values(), dry_run, rate, limit, after)
    if any(each is not None and each is not False for each in given):
        raise InvalidInput(
            "The filters, --dry-run, --rate, --limit and --after go with --all, not with an id."
        )
    return run_id


async def apply(
    database: Database,
    act: Callable[[Runtime, BatchOptions], Awaitable[Batch]],
    options: BatchOptions,
    wordings: tuple[str, str],
    as_json: bool,
) -> None:
    """`wordings` has the verb, and what is said of runs to which it has been done."""
    verb, past = wordings
    async with database.client(expects_runs=True) as rt:
        with err.progress_bar(verb) as advance:
            batch = await act(rt, {**options, "progress": None if options["dry_run"] else advance})
    if as_json:
        out.json(batch)
    else:
        for id in batch.done if batch.dry_run else ():
            out.say(id)
        for id, why in batch.skipped.items():
            out.say(f"{id} is skipped. {why}")
        did = f"Would {verb}" if batch.dry_run else past
        skipped = f" Skipped {len(batch.skipped):,}." if batch.skipped else ""
        out.say(f"{did} {wording.count(len(batch.done), 'run')}.{skipped}")
    if batch.next:
        err.say(f"There are more. For the next batch, add {option('after', batch.next)}")
