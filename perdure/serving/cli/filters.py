"""The options by which commands choose runs."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer

from perdure.fabric.internals import RunFilters
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.options import typed_seconds
from perdure.kernel.runtime.records import Status

OfStatus = Annotated[Status | None, typer.Option("--status", help="Only those with this status.")]
OfAgent = Annotated[str | None, typer.Option("--agent", metavar="NAME", help="Only those of this agent.")]
OfThread = Annotated[str | None, typer.Option("--thread", metavar="NAME", help="Only those on this thread.")]
WithMetadata = Annotated[
    list[str] | None,
    typer.Option("--metadata", metavar="KEY=VALUE", help="Only those with this metadata. May be repeated."),
]
OfCaller = Annotated[str | None, typer.Option("--caller", metavar="ID", help="Only those of this caller.")]
WithCode = Annotated[
    str | None, typer.Option("--code", metavar="CODE", help="Only those failed or blocked with this code.")
]
Since = Annotated[
    str | None,
    typer.Option(
        "--since",
        metavar="WHEN",
        help="Started then or later: an age such as 2h, or a time. In a search for failed or blocked "
        "runs, it is when that happened.",
    ),
]
Until = Annotated[str | None, typer.Option("--until", metavar="WHEN", help="Like --since, but before then.")]
OfParent = Annotated[str | None, typer.Option("--parent", metavar="RUN", help="Only this run's children.")]
Roots = Annotated[bool, typer.Option("--roots", help="Leave children out.")]


def typed_filters(
    status: OfStatus = None,
    agent: OfAgent = None,
    thread: OfThread = None,
    metadata: WithMetadata = None,
    caller: OfCaller = None,
    code: WithCode = None,
    since: Since = None,
    until: Until = None,
    parent: OfParent = None,
    roots: Roots = False,
) -> RunFilters:
    return RunFilters(
        status=status,
        agent=agent,
        thread=thread,
        metadata=_entries(metadata) if metadata else None,
        caller=caller,
        code=code,
        since=_when(since, "--since"),
        until=_when(until, "--until"),
        parent=parent,
        roots=roots,
    )


def _entries(typed: list[str]) -> dict[str, str]:
    entries: dict[str, str] = {}
    for pair in typed:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise InvalidInput(f"--metadata is {pair!r}. Give KEY=VALUE, such as claim=C-1042.")
        if entries.setdefault(key, value) != value:
            raise InvalidInput(f"--metadata gives {key} two values, and a run must match all. Give one.")
    return entries


def _when(typed: str | None, option: str) -> datetime | float | None:
    if typed is None:
        return None
    if (age := typed_seconds(typed)) is not None:
        return age
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(typed).astimezone()  # without a zone, this machine's
    raise InvalidInput(f"{option} is {typed!r}. Give an age such as 2h, or a time such as 2030-01-31T09:00.")
