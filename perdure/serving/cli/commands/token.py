"""`perdure token`."""

from typing import Annotated

import typer

from perdure.infrastructure.serving_factory import connect, plain
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import DEFAULT_TENANT, ROLE, Caller, Trust
from perdure.serving.cli import wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.options import Json, Tenant, Url, age
from perdure.serving.cli.terminal import err, out


async def issue(
    caller: Annotated[str, typer.Argument(metavar="CALLER", help="Whom it stands for.")],
    trust: Annotated[Trust, typer.Option(help="What its holder may do.")] = Trust.USER,
    role: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Its holder settles requests to role:NAME.")
    ] = None,
    expires: Annotated[str | None, typer.Option(metavar="AGE", help="Its lifetime, such as 30d.")] = None,
    tenant: Tenant = DEFAULT_TENANT,
    all_tenants: Annotated[
        bool, typer.Option("--all-tenants", help="With --trust owner: it may act as any tenant's owner.")
    ] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    from perdure.serving.gateway.tokens import Identity, Tokens

    roles = [each.removeprefix(ROLE) for each in role or ()]
    identity = Identity(tenant, Caller(caller, trust, roles), all_tenants=all_tenants)
    lifetime = None if expires is None else age(expires, "--expires")
    Database(url).check_durable()
    async with connect(url, worker=False) as rt:
        secret, token = await Tokens(rt).issue(identity, expires=lifetime)
    if as_json:
        return out.json({**plain(token), "token": secret})
    out.say(secret)
    where = "every tenant" if all_tenants else f"tenant {tenant}"
    return err.say(f"Token {token.id} stands for {caller} ({trust}) in {where}. It is not shown again.")


async def listed(url: Url = None, as_json: Json = False) -> None:
    """List the tokens of every tenant, without their secrets."""
    from perdure.serving.gateway.tokens import Tokens

    async with Database(url).client() as rt:
        tokens = await Tokens(rt).list()
    if as_json:
        return out.json(tokens)
    if not tokens:
        return err.say("No tokens. `perdure token issue` makes one.")
    rows = [
        [
            each.id,
            "(all)" if each.all_tenants else each.tenant,
            each.trust,
            wording.moment(each.expires_at) if each.expires_at else "never",
            each.caller + (f" ({', '.join(each.roles)})" if each.roles else ""),
        ]
        for each in tokens
    ]
    return out.columns(rows, ["TOKEN", "TENANT", "TRUST", "EXPIRES", "CALLER"])


async def revoke(
    id: Annotated[
        str, typer.Argument(metavar="TOKEN", help="An id from `perdure token list`, or the token.")
    ],
    url: Url = None,
) -> None:
    """Refuse a token from now on, and end its open streams."""
    from perdure.serving.gateway.tokens import Tokens

    async with Database(url).client() as rt:
        if not await Tokens(rt).revoke(id):
            raise InvalidInput("There is no such token. `perdure token list` lists them.")
    err.say("Revoked.")
