"""Options that several commands share, and how their values are read."""

import os
from typing import Annotated, Any

import typer

from perdure.agents.arriving import from_keyboard
from perdure.infrastructure.serving_factory import PROFILE
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import ROLE, Caller
from perdure.kernel.core.options import typed_seconds
from perdure.kernel.storage.codec import Form, StoredObject, visible
from perdure.serving.cli.importing import FORMS

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The database. By default PERDURE_URL, then perdure.toml, then the project's SQLite file.",
    ),
]


def _choose_profile(name: str | None) -> None:
    # As a variable it reaches every place that loads settings, the user's own code too.
    if name is not None:
        os.environ[PROFILE] = name


Profile = Annotated[
    str | None,
    typer.Option(
        "--profile",
        metavar="NAME",
        callback=_choose_profile,
        help=f"A profile of perdure.toml. By default {PROFILE}.",
    ),
]
Tenant = Annotated[str, typer.Option("--tenant", metavar="NAME", help="Whose runs and requests.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
By = Annotated[
    str | None,
    typer.Option(
        "--by",
        metavar="NAME",
        help="Who decides: checked against the addressee, and recorded. By default the owner.",
    ),
]
Roles = Annotated[
    list[str] | None,
    typer.Option("--role", metavar="NAME", help="With --by: a role that they have. May be repeated."),
]
AsOwner = Annotated[bool, typer.Option("--owner", help="With --by: decide as an owner, under that name.")]
Limit = Annotated[int, typer.Option("--limit", metavar="N", help="The most to list.")]
After = Annotated[str | None, typer.Option("--after", metavar="ID", help="The last id of the page before.")]
OfRun = Annotated[str | None, typer.Option("--run", metavar="RUN", help="Only those of this run.")]
Concurrency = Annotated[
    int | None, typer.Option("--concurrency", metavar="N", help="The runs to execute at once.")
]
AgentNames = Annotated[
    list[str] | None, typer.Argument(metavar="AGENT", help=f"{FORMS}. By default all that are declared.")
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="An id from `perdure runs`.")]
RequestId = Annotated[str, typer.Argument(metavar="REQUEST", help="An id from `perdure requests`.")]


def age(typed: str, option: str) -> float:
    """The seconds of a duration such as 30d. A bare number is refused, as its unit would be a guess."""
    if (seconds := typed_seconds(typed)) is None:
        raise InvalidInput(f"{option} is {typed!r}. Give a number and one of s, m, h, d or w, such as 30d.")
    return seconds


def caller(by: By = None, roles: Roles = None, owner: AsOwner = False) -> Caller | None:
    """The `Caller` that `--by`, `--owner` and `--role` describe. None stands for the owner."""
    if by is None:
        if roles:
            raise InvalidInput("--role needs --by NAME, the person who has that role.")
        return None
    if by.startswith(ROLE):
        raise InvalidInput("--by takes a person, and no role. Give both: --by bob --role manager.")
    return Caller(by, "owner" if owner else "user", [each.removeprefix(ROLE) for each in roles or ()])


def edits(typed: str) -> dict[str, Any]:
    """The arguments to change in an approved call, from a typed JSON object."""
    given = from_keyboard(typed)
    if not isinstance(visible(given), dict):
        raise InvalidInput(
            'The arguments are not a JSON object. Give those that are to change, such as {"cents": 500}.'
        )
    return {name: StoredObject(Form.JSON, given.state[name], shown) for name, shown in given.view.items()}
