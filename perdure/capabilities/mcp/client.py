"""All that one event loop has open to one server: the shared connection, and those of people who sign in."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from perdure.capabilities.callers import credentials_prefix
from perdure.capabilities.mcp.connection import Connection
from perdure.capabilities.mcp.oauth import OAuth
from perdure.capabilities.mcp.open_call import QUESTION_TIMEOUT, OpenCall
from perdure.capabilities.mcp.server import Server
from perdure.capabilities.mcp.token_store import TokenStore
from perdure.kernel.core.errors import NotExecuted
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.runtime.register import Register

MAX_IDLE = 100
"""Of callers' connections. Beyond this, the one that was used longest ago is closed."""


class ServerClient:
    def __init__(self, server: Server, label: str, oauth: OAuth | None, questions: bool) -> None:
        self.server = server
        self.label = label
        self.oauth = oauth
        self.changed = asyncio.Event()
        """Set when the server's tools may have changed."""
        self.open_calls: dict[str, OpenCall] = {}
        """By id, the calls that have asked a question, for their next round."""
        self._listener: asyncio.Task[None] | None = None
        """Waits for the redirect of the operator's last sign-in."""
        self._questions = questions
        self._by_caller: OrderedDict[tuple[Register, str, str], Connection] = OrderedDict()
        auth = oauth.auth(server.url) if oauth else None  # this also checks the options
        self.shared = self._new_connection(None if self.signs_in else auth)
        """Where people sign in, it has no token, and serves only to list the tools."""

    @property
    def signs_in(self) -> bool:
        return self.oauth is not None and self.oauth.signs_in

    def _new_connection(self, auth: Any) -> Connection:
        return Connection(replace(self.server, auth=auth), self.label, self._questions, self.changed.set)

    @asynccontextmanager
    async def connection_for(self, meta: RunMeta) -> AsyncIterator[Connection]:
        """Callers never share a connection that has a token, as a server may keep a session for it."""
        if not (self.oauth and self.signs_in):
            yield self.shared
            return
        if meta.in_group and not self.oauth.in_groups:  # others would read what the person's account gives
            try:
                yield self.shared
            except NotExecuted as error:
                raise NotExecuted(f"{error} Sign-ins are not used in a group, so try in private.") from None
            return
        register = await meta.host.store(Register)
        key = register, meta.tenant, credentials_prefix(meta.caller)
        if key not in self._by_caller:
            store = TokenStore(register, meta.tenant, meta.caller)
            self._by_caller[key] = self._new_connection(self.oauth.auth(self.server.url, store))
        self._by_caller.move_to_end(key)
        connection = self._by_caller[key]
        connection.users += 1
        try:
            idle = [each for each, other in self._by_caller.items() if other.is_idle]
            if len(idle) > MAX_IDLE:
                await self._by_caller.pop(idle[0]).close()
            yield connection
        finally:
            connection.users -= 1

    def keep(self, call: OpenCall) -> None:
        """Keep a call for its next round. That may never come, as when its run is ended by force."""

        def forget_later(_: object) -> None:
            asyncio.get_running_loop().call_later(QUESTION_TIMEOUT, self.open_calls.pop, call_id, None)

        call_id = call.id
        if call_id not in self.open_calls:
            self.open_calls[call_id] = call
            call.task.add_done_callback(forget_later)

    def start_listener(self, listening: Coroutine[Any, Any, None]) -> None:
        self.stop_listener()
        self._listener = asyncio.create_task(listening)

    def stop_listener(self) -> None:
        if self._listener:
            self._listener.cancel()

    async def close(self) -> None:
        self.stop_listener()
        for call in self.open_calls.values():
            call.drop()
        await asyncio.gather(*(each.close() for each in (self.shared, *self._by_caller.values())))
