"""`perdure signal` and `perdure answer`."""

import re
from typing import Annotated

import typer

from perdure.fabric.dispatch.requests import Request
from perdure.fabric.run import MAX_LISTED
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.runtime.records import RequestKind, Status
from perdure.serving.cli import answers, options
from perdure.serving.cli.commands.settle import confirm
from perdure.serving.cli.database import DEFAULT_TENANT, Database
from perdure.serving.cli.options import By, Json, RequestId, RunId, Tenant, Url
from perdure.serving.cli.terminal import out


async def signal(
    run_id: RunId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name given to ctx.receive.")],
    value: Annotated[
        str | None, typer.Argument(metavar="[VALUE]", help="JSON if it parses, or else text.")
    ] = None,
    signal_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="A second signal with this id is dropped.")
    ] = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Send a signal to a run. It is kept until the run asks for it."""
    async with Database(url, tenant).client() as rt:
        run = await rt.get(run_id)
        # Read first: the signal wakes the run, which then has no reason until it waits again.
        before = await run.state()
        await run.signal(name, None if value is None else options.value(value), id=signal_id)
    if as_json:
        out.json({"run_id": run_id, "signal": name})
    else:
        out.say(f"Run {run_id} has been sent the signal {name}.")
        awaited = re.match(rf"the signal {re.escape(name)}($|, until | \(and |; )", before.reason)
        if before.status is Status.WAITING and not awaited:
            out.say(f"It was waiting for {before.reason}")


async def answer(
    request_id: RequestId,
    value: Annotated[
        str, typer.Argument(metavar="VALUE", help="As typed if text is expected. Otherwise JSON, or text.")
    ],
    by: By = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Answer a workflow's question."""
    caller = options.caller(by)
    async with Database(url, tenant).client() as rt:
        question = await _open_question(rt, request_id)
        try:
            await rt.answer(request_id, answers.read(value, question.schema if question else None), by=caller)
        except InvalidInput:
            if question:
                raise
            # A settled question's type is not listed, and the same answer again must stay harmless.
            await rt.answer(request_id, value, by=caller)
    confirm([request_id], "answered", as_json)


async def _open_question(rt: Runtime, id: str) -> Request | None:
    after = None
    while page := await rt.requests(kind=RequestKind.QUESTION, limit=MAX_LISTED, after=after):
        if found := next((each for each in page if each.id == id), None):
            return found
        after = page[-1].id
    return None
