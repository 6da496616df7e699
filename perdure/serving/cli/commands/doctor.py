"""`perdure doctor`, which changes nothing."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.kernel.core.options import checked_name
from perdure.serving.cli.doctor_checks import examine
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.importing import FORMS
from perdure.serving.cli.options import Json, Url
from perdure.serving.cli.terminal import out, styled

_STYLES = {"ok": "green", "note": "dim", "problem": "bold red"}


def doctor(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[AGENT]...",
            help=f"Check these agents, in place of the declared ones: {FORMS}.",
        ),
    ] = None,
    url: Url = None,
    tenant: Annotated[
        str, typer.Option(metavar="NAME", help="Whose dead letters to count.")
    ] = DEFAULT_TENANT,
    as_json: Json = False,
) -> Exit:
    """Check settings, connections, schema, extras, keys and sandbox, and name blocked and stranded runs."""
    checked_name(tenant, "The tenant")
    with redirect_stdout(sys.stderr):
        findings = examine(url, tenant, names or [])
    if as_json:
        out.json(findings)
    else:
        out.columns([(styled(each.level, _STYLES[each.level]), each.check, each.detail) for each in findings])
    return Exit.FAILED if any(each.level == "problem" for each in findings) else Exit.OK
