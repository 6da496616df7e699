"""One caller's results that have not reached them yet (see `fabric/commands/undelivered.py`)."""

import json
import secrets
from typing import Any

from perdure.fabric.internals import Claim, Undelivered
from perdure.serving.gateway.session import Session

_MARK = "-"
"""Comes before the call's key, with which its run's id ends, so that the id leads to the record."""


class Handover:
    """Runs' ids are given and taken as the caller knows them."""

    def __init__(self, session: Session) -> None:
        self._scope = session._scope
        self._records = Undelivered(self._scope.internals.store, self._scope.tenant)

    async def claim(self, call: Any, id_prefix: str) -> tuple[str, Claim]:
        """The id of the run for a call, which is any JSON data, and how the call came by it."""
        key = await self._key(["call", id_prefix, call])
        new_id = _MARK.join([self._scope.prefix + id_prefix + secrets.token_hex(6), key])
        claim = await self._records.claim(key, new_id)
        return self._scope.shown(claim.run_id), claim

    async def withdraw(self, claim: Claim) -> None:
        await self._records.withdraw(claim)

    async def begin_sending(self, id: str) -> bool:
        """Call this before a run's result is sent. If it gives True, call `end_sending` afterwards."""
        _, mark, key = id.rpartition(_MARK)
        return bool(mark) and await self._records.begin_sending(key, self._scope.prefix + id)

    async def end_sending(self, id: str, *, is_delivered: bool) -> None:
        key = id.rpartition(_MARK)[2]
        await self._records.end_sending(key, self._scope.prefix + id, is_delivered=is_delivered)

    async def give_up(self, request: Any) -> None:
        """`request` is any JSON data that tells a request from the caller's others."""
        await self._records.give_up(await self._key("given up"), await self._key(request))

    async def is_given_up(self, request: Any) -> bool:
        return await self._records.is_given_up(await self._key("given up"), await self._key(request))

    async def _key(self, data: Any) -> str:
        """An alias, as a run's id outlasts its erasure, and arguments could be guessed from a digest."""
        scope = self._scope
        await scope.aliases.load()
        named = json.dumps([scope.caller.id, data], sort_keys=True)
        return scope.aliases.of(scope.tenant, scope.prefix, named)
