"""`perdure rekey`."""

from dataclasses import asdict
from typing import Annotated

import typer

from perdure.infrastructure.serving_factory import load, rekey_database
from perdure.serving.cli import wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.options import Json, Url
from perdure.serving.cli.terminal import err, out


async def rekey(
    url: Url = None,
    age: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Also seal the facts of the AGEGraphStore with this URL."),
    ] = None,
    age_graph: Annotated[str, typer.Option(metavar="NAME", help="That store's graph.")] = "perdure_graph",
    as_json: Json = False,
) -> Exit:
    """Seal all that is stored, for every tenant, with the first key of the setting encryption_key."""
    Database(url).check_exists()
    done = await rekey_database(load(url=url), (age, age_graph) if age else None)
    damaged = sum(tally.damaged for tally in done.values())
    if as_json:
        out.json({name: asdict(tally) for name, tally in done.items()})
    else:
        rows = [[name, f"{tally.sealed:,}", f"{tally.damaged:,}"] for name, tally in done.items()]
        out.columns(rows, ["STORE", "SEALED", "DAMAGED"])
        err.say("Done. Only the first key opens this database now. Older backups are as they were.")
        if not any(tally.sealed for tally in done.values()):
            err.say("Nothing needed sealing. If you meant to change keys, the new one goes first: NEW,OLD.")
    if damaged:
        err.say(
            f"Left {wording.count(damaged, 'damaged row')} unchanged. Restore from a backup what you need."
        )
    return Exit.FAILED if damaged else Exit.OK
