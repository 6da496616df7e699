"""`perdure show`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import typer

from perdure.fabric.run import RunState
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.kernel.messaging.events import Event
from perdure.kernel.runtime.records import Status
from perdure.serving.cli import prompt_view, timeline, tree, views, wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.options import Json, RunId, Tenant, Url
from perdure.serving.cli.terminal import Part, joined, out, styled


async def show(
    run_id: RunId,
    step: Annotated[
        int | None, typer.Argument(metavar="[STEP]", help="With --prompt: from 1. By default the last.")
    ] = None,
    prompt: Annotated[bool, typer.Option("--prompt", help="Print what the model was sent instead.")] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Every event and child, with nothing shortened.")
    ] = False,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Print a run's tree of runs and its timeline, with durations, tokens and cost."""
    database = Database(url, tenant)
    if prompt:
        await _show_prompt(database, run_id, step, as_json)
        return
    if step is not None:
        raise InvalidInput(
            f"A step needs --prompt: {database.command('show', run_id, str(step), prompt=True)}"
        )
    async with database.client() as rt:
        run = await rt.get(run_id)
        state = await run.state()
        events = [event async for event in run.events(follow=False)]
        unread = await run.unread()
        root = await tree.read(rt, state, events)
        if as_json:
            evidence = await run.evidence()
            out.json({**root.document(), "events": events, "unread": unread, "evidence": evidence})
            return
    out.columns([(styled(name, "dim"), value) for name, value in _summary(state, events).items()])
    out.say()
    if root.children or root.restarts:
        out.columns(list(tree.rows(root, full=full)), tree.HEADER)
        out.say()
    out.columns(timeline.rows(events, full=full))
    if unread:
        out.say("\n", styled("Messages that the run has not used, such as late results", "bold"))
        out.columns(timeline.unread_rows(unread, full=full))
    if state.requests:
        out.say()
        views.list_requests(out, state.requests, database)


async def _show_prompt(database: Database, run_id: str, step: int | None, as_json: bool) -> None:
    async with database.client() as rt:
        request = await (await rt.get(run_id)).prompt(step)
    if as_json:
        from perdure.serving.gateway import views as gateway  # which most commands need not load

        out.json(gateway.prompt(request))
    else:
        prompt_view.print_request(request)


def _summary(state: RunState, events: Sequence[Event]) -> dict[str, Part]:
    until = events[-1].at if state.status.ended else datetime.now(UTC)
    took = wording.duration((until - state.created_at).total_seconds())
    lead = "waiting for " if state.status in (Status.QUEUED, Status.RUNNING) else ""
    return {
        "run": styled(state.id, "bold"),
        "agent": f"{state.agent}, on thread {state.thread}",
        "status": joined(views.status(state), f": {lead}{state.reason}" if state.reason else ""),
        "started": f"{wording.moment(state.created_at)}, "
        + (f"took {took}" if state.status.ended else f"{took} ago"),
        "usage": wording.usage(state.usage),
        **({"code": state.code} if state.code else {}),
        **({"root": state.root} if state.parent else {}),
        **({"metadata": wording.pairs(state.metadata)} if state.metadata else {}),
        **({"rewound from": state.rewound_from} if state.rewound_from else {}),
        **({"rewinds": ", ".join(state.rewinds)} if state.rewinds else {}),
    }
