"""Who a token stands for. Only its hash is stored."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from perdure.fabric.internals import TOKEN_SHELF, Data, Origin, RuntimeInternals, is_live, schedules
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import DEFAULT_TENANT, OWNER, Caller, Trust, stored_caller
from perdure.kernel.core.options import Duration, checked_name, seconds
from perdure.serving.gateway.errors import Unauthenticated

_FORM = re.compile(r"perdure_([0-9a-f]{16})_[0-9a-f]{64}")


@dataclass(frozen=True, slots=True)
class Identity:
    """A caller in a tenant. `token_id` names the stored token that proved it, which can be revoked.

    With `all_tenants`, an owner of the default tenant may also act as the owner of any other, by naming it
    in the header `Perdure-Tenant`.
    """

    tenant: str
    caller: Caller
    token_id: str | None = field(default=None, kw_only=True, compare=False)
    all_tenants: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        checked_name(self.tenant, "The tenant")
        if not isinstance(self.caller, Caller):
            raise InvalidInput(f"The caller is a {type(self.caller).__name__}. Give a Caller.")
        if self.all_tenants and not (self.tenant == DEFAULT_TENANT and self.caller.trust is Trust.OWNER):
            raise InvalidInput(
                "Only an owner of the default tenant can be given all tenants. "
                "Give owner trust, and name no other tenant."
            )


class Visitor(Identity):
    """The default tenant's owner, acting as the owner of another. That tenant cannot lift their pauses."""


@dataclass(frozen=True, slots=True)
class Token:
    id: str
    tenant: str
    caller: str
    trust: Trust
    roles: tuple[str, ...]
    created_at: datetime
    expires_at: datetime | None
    all_tenants: bool = False


def digest(token: str) -> str:
    """A token's hash. An issued token has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).hexdigest()


class Tokens:
    """Issues, lists and revokes the tokens of every tenant."""

    def __init__(self, rt: Runtime) -> None:
        self._internals = RuntimeInternals(rt)
        self._records = self._internals.common_records(TOKEN_SHELF)
        self._codec = self._internals.codec

    async def issue(self, identity: Identity, *, expires: Duration | None = None) -> tuple[str, Token]:
        """Make a token. Gives the secret, which cannot be had again, and its record."""
        id = secrets.token_hex(8)
        now = self._internals.now()
        secret = f"perdure_{id}_{secrets.token_hex(32)}"
        data = {
            "hash": digest(secret),
            "tenant": identity.tenant,
            "caller": identity.caller.id,
            "trust": identity.caller.trust.value,
            "roles": list(identity.caller.roles),
            "all_tenants": identity.all_tenants,
            "created_at": now,
            "expires_at": None if expires is None else now + seconds(expires, "The token's lifetime"),
        }
        await self._records.put(id, data, None)
        return secret, _token(id, data)

    async def list(self) -> Sequence[Token]:
        found = [_token(slip.key, self._codec.decode(slip.data)) async for slip in self._records.all()]
        return sorted(found, key=lambda token: token.created_at)

    async def revoke(self, id: str) -> bool:
        """End a token, given its id or the token itself. Gives whether there was one."""
        whole = _FORM.fullmatch(id)
        id = whole[1] if whole else id
        if not (re.fullmatch("[0-9a-f]{16}", id) and (slip := await self._records.get(id))):
            return False
        token = _token(id, self._codec.decode(slip.data))

        def origin(caller: Caller, thread: str) -> Origin | None:
            """The application's own schedules run as an owner, and do not depend on anybody's token."""
            return Origin(token=id) if caller.id == token.caller and caller.trust is not Trust.OWNER else None

        await schedules.make_revocable(self._internals.store, token.tenant, origin)
        return await self._records.remove(id)


class Verifier:
    """Finds whose a token is. The methods raise `Unauthenticated`."""

    def __init__(self, rt: Runtime, owner_token: str | None, owner_all_tenants: bool) -> None:
        self._internals = RuntimeInternals(rt)
        self._records = self._internals.common_records(TOKEN_SHELF)
        self._codec = self._internals.codec
        self._owner = digest(owner_token) if owner_token else ""
        self._owner_all_tenants = owner_all_tenants

    async def identify(self, secret: str | None) -> Identity:
        if not secret:
            raise Unauthenticated("This needs a token. Send it as `Authorization: Bearer TOKEN`.")
        if hmac.compare_digest(digest(secret), self._owner):
            return Identity(DEFAULT_TENANT, OWNER, all_tenants=self._owner_all_tenants)
        form = _FORM.fullmatch(secret)
        if form and (data := await self._live(form[1])) and hmac.compare_digest(data["hash"], digest(secret)):
            caller = stored_caller({**data, "id": data["caller"]})
            all_tenants = data.get("all_tenants", False)
            return Identity(data["tenant"], caller, token_id=form[1], all_tenants=all_tenants)
        raise Unauthenticated("The token is wrong, expired or revoked. `perdure token issue` gives one.")

    async def confirm(self, identity: Identity) -> None:
        """Check that the token of a long-lived connection has not expired or been revoked since."""
        if identity.token_id and not await self._live(identity.token_id):
            raise Unauthenticated("The token has expired or been revoked.")

    async def _live(self, id: str) -> Data | None:
        if not (slip := await self._records.get(id)):
            return None
        data: Data = self._codec.decode(slip.data)
        return data if is_live(data, self._internals.now()) else None


def _token(id: str, data: Data) -> Token:
    created = datetime.fromtimestamp(data["created_at"], UTC)
    expires = data["expires_at"]
    expires = expires and datetime.fromtimestamp(expires, UTC)
    return Token(
        id,
        data["tenant"],
        data["caller"],
        Trust(data["trust"]),
        tuple(data["roles"]),
        created,
        expires,
        data.get("all_tenants", False),
    )
