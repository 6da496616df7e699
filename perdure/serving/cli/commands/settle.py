"""`perdure approve`, `deny`, `resolve` and `answer`."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Literal

import typer

from perdure.agents.arriving import from_keyboard
from perdure.fabric.internals import Request
from perdure.fabric.run import MAX_LISTED
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import DEFAULT_TENANT, Caller
from perdure.kernel.runtime.records import RequestKind
from perdure.serving.cli import answers, exits, options
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.option_groups import option_group
from perdure.serving.cli.options import AsOwner, By, Json, OfRun, RequestId, Tenant, Url
from perdure.serving.cli.terminal import err, out

Outcome = Literal["done", "retry", "failed"]
_OUTCOMES: dict[str, Outcome] = {"done": "done", "retry": "retry", "failed": "failed"}
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Recorded for people. The model is not told it.")]


@option_group("decider", options.caller)
async def approve(
    request_id: RequestId,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="""Arguments to change, such as '{"cents": 500}'.""")
    ] = None,
    reason: Reason = "",
    decider: Caller | None = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Let a call run."""
    edits = None if arguments is None else options.edits(arguments)
    async with Database(url, tenant).client() as rt:
        await rt.approve(request_id, arguments=edits, reason=reason, by=decider)
    _confirm([request_id], "approved", as_json)
    if edits and not as_json:
        err.say("The worker checks the edit. If it does not fit the tool, a new request says why.")


@option_group("decider", options.caller)
async def deny(
    request_id: RequestId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="What the model is told.")] = "",
    decider: Caller | None = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Refuse a call."""
    async with Database(url, tenant).client() as rt:
        await rt.deny(request_id, reason, by=decider)
    _confirm([request_id], "denied", as_json)


async def resolve(
    words: Annotated[
        list[str],
        typer.Argument(metavar="REQUEST... OUTCOME", help="The doubts, then done, retry or failed."),
    ],
    result: Annotated[
        str | None,
        typer.Option(metavar="VALUE", help="With done, the call's result as JSON or text. With failed, why."),
    ] = None,
    reason: Reason = "",
    every: Annotated[bool, typer.Option("--all", help="Every open doubt, in place of ids.")] = False,
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this tool.")] = None,
    run: OfRun = None,
    by: By = None,
    owner: AsOwner = False,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> Exit:
    """Say what came of calls that are in doubt.

    done: it happened. retry: it did not and no longer can, so run it again. failed: tell the model so.
    """
    *ids, last = words
    if (outcome := _OUTCOMES.get(last)) is None:
        raise InvalidInput(f"The last word is {last!r}. End with the outcome: done, retry or failed.")
    if every == bool(ids):
        listing = Database(url, tenant).command("requests")
        raise InvalidInput(f"Give either the ids of doubts or --all. `{listing}` lists them.")
    if ids and (tool is not None or run is not None):
        raise InvalidInput("--tool and --run narrow --all, and cannot be given with ids.")
    if outcome == "retry" and result is not None:
        raise InvalidInput("A call that is to run again has no result yet. Leave --result out.")
    value = from_keyboard(result) if result is not None and outcome == "done" else result
    decider = options.caller(by, owner=owner)
    async with Database(url, tenant).client() as rt:
        if every:
            ids = [each.id for each in await _open(rt, RequestKind.DOUBT, run) if tool in (None, each.tool)]
        ids = list(dict.fromkeys(ids))
        settling = [rt.resolve(id, outcome, result=value, reason=reason, by=decider) for id in ids]
        errors = await asyncio.gather(*settling, return_exceptions=True)
    if not ids:
        err.say("No open doubts.")
    _confirm([id for id, error in zip(ids, errors, strict=True) if not error], outcome, as_json)
    if outcome == "done" and result is not None and not as_json and not all(errors):
        err.say("If a workflow made the call and this result has the wrong type, you will be asked again.")
    codes = [exits.report(error) for error in errors if error]
    return codes[0] if codes else Exit.OK


@option_group("decider", options.caller)
async def answer(
    request_id: RequestId,
    value: Annotated[
        str, typer.Argument(metavar="VALUE", help="As typed if text is expected. Otherwise JSON, or text.")
    ],
    decider: Caller | None = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Answer a workflow's question."""
    async with Database(url, tenant).client() as rt:
        question = next(
            (each for each in await _open(rt, RequestKind.QUESTION) if each.id == request_id), None
        )
        try:
            await rt.answer(
                request_id, answers.read(value, question.schema if question else None), by=decider
            )
        except InvalidInput:
            if question:
                raise
            # A settled question's type is not listed, and the same answer again must stay harmless.
            await rt.answer(request_id, value, by=decider)
    _confirm([request_id], "answered", as_json)


async def _open(rt: Runtime, kind: RequestKind, run: str | None = None) -> list[Request]:
    found: list[Request] = []
    after = None
    while page := await rt.requests(kind=kind, run_id=run, limit=MAX_LISTED, after=after):
        found += page
        after = page[-1].id
    return found


def _confirm(ids: Sequence[str], outcome: str, as_json: bool) -> None:
    if as_json:
        out.json({"settled": ids, "outcome": outcome})
    else:
        for id in ids:
            out.say(f"Request {id} is settled: {outcome}.")
        if ids:
            err.say("A worker takes it from here. If none is running, start one: perdure worker AGENT")
