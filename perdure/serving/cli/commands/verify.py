"""`perdure verify`."""

from typing import Annotated

import typer

from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.serving.cli import wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.options import Json, Tenant, Url
from perdure.serving.cli.terminal import err, out, styled


async def verify(
    run_id: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="It and its children. By default, every run.")
    ] = None,
    allow_unkeyed: Annotated[
        bool, typer.Option("--allow-unkeyed", help="Accept events that were written without an audit key.")
    ] = False,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> Exit:
    """Check that no event was edited, removed or reordered."""
    async with Database(url, tenant).client() as rt:
        report = await rt.verify(run_id, allow_unkeyed=allow_unkeyed)
    if as_json:
        out.json({"ok": report.ok, **plain(report)})
    else:
        if report.findings:
            out.columns(
                [[each.run_id, styled(each.problem, "red"), each.message] for each in report.findings],
                ["RUN", "PROBLEM", "DETAIL"],
            )
        checked = f"{wording.count(report.events, 'event')} of {wording.count(report.runs, 'run')}"
        out.say(f"Checked {checked}: {wording.count(len(report.findings), 'finding')}.")
        if not report.runs:
            err.say(wording.none_in(tenant, "runs"))
    return Exit.OK if report.ok else Exit.FAILED
