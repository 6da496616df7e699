"""`perdure copy`."""

from typing import Annotated

import typer

from perdure.infrastructure.serving_factory import copy_database, load
from perdure.serving.cli.options import Json, Url
from perdure.serving.cli.terminal import err, out


async def copy(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE_URL", help="The SQLite file, such as sqlite:///.perdure/perdure.db."),
    ],
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Copy a SQLite database into an empty PostgreSQL one, and retire the file."""
    counts = await copy_database(source, load(url=url))
    if as_json:
        return out.json({"rows": counts})
    out.columns([[table, f"{count:,}"] for table, count in counts.items()], ["TABLE", "ROWS"])
    return err.say("Copied. Start your workers with the PostgreSQL URL: Perdure now refuses the SQLite file.")
