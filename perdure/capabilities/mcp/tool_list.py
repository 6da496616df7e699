"""Keeps up with a server's list of tools.

The list is read again when the server says that it has changed, after a reconnection, and from time to time.

Some servers show their list only to somebody who has signed in, and a worker starts with nobody. Such a list
is read with one person's token and saved, for other workers and for the next start. Every caller's model is
then shown it, and it may say something of that person. So by default it has to be an owner.
"""

import asyncio
import hashlib
import json
import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from perdure.capabilities.callers import is_operator
from perdure.capabilities.mcp.client import ServerClient
from perdure.kernel.core.errors import NotExecuted
from perdure.kernel.core.identity import DEFAULT_TENANT, RunMeta
from perdure.kernel.runtime.register import Register, Slip

READ_EVERY = 60
"""Seconds. Many servers never say that their tools have changed."""
SHORTEST_PAUSE = 1
"""Seconds between two readings in the background, however often a server says so."""
WAIT_AFTER_CALL = 5
"""The seconds for which a call's result waits for the tools that the call has changed."""

_PLACE = DEFAULT_TENANT, "mcp tools"

logger = logging.getLogger("perdure")


class ToolList:
    def __init__(self, client: ServerClient, on_read: Callable[[Sequence[Any]], None]) -> None:
        """`on_read` is given each new list of the SDK's tools."""
        self.needs_sign_in = False
        self._client = client
        self._on_read = on_read
        self._key = hashlib.sha256(client.server.url.encode()).hexdigest()  # a URL may hold a secret
        self._register: Register | None = None
        self._reader: RunMeta | None = None
        """The last run whose caller may read a list that needs a sign-in."""
        self._lock = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None
        self._is_failing = False

    async def start(self) -> Sequence[Any] | None:
        """The first list, or None if that needs a sign-in."""
        shared = self._client.shared
        tools = None
        try:
            tools = await shared.list_tools()
        except NotExecuted:
            if not (self._client.signs_in and shared.is_unauthorized):
                raise
            self.needs_sign_in = True
            await shared.close()
        self._watcher = self._watcher or asyncio.create_task(self._watch())
        return tools

    async def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    async def _watch(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._client.changed.wait(), READ_EVERY)
            await self._read_again()
            await asyncio.sleep(SHORTEST_PAUSE)

    async def after_call(self, meta: RunMeta) -> None:
        """A call may bring new tools, which the model's next step should have. This never raises."""
        if self.needs_sign_in and self.may_read(meta):
            self._reader = meta
        if self._client.changed.is_set() or self._lock.locked():
            try:
                await asyncio.wait_for(self._read_again(), WAIT_AFTER_CALL)
            except TimeoutError:
                self._client.changed.set()

    async def _read_again(self) -> None:
        async with self._lock:
            self._client.changed.clear()
            try:
                if not self.needs_sign_in:
                    self._on_read(await self._client.shared.list_tools())
                elif reader := self._reader:
                    self._reader = None  # until their next call, so that an idle person's token is left alone
                    await self.read_as(reader)
                elif self._register:
                    await self.load(self._register)
            except Exception as error:
                if not self._is_failing:
                    why = self._client.server.explain(error)
                    logger.warning("%s keeps the tools that it had: %s", self._client.label, why)
                self._is_failing = True
                self._client.changed.clear()  # reconnecting has set it
            else:
                self._is_failing = False

    # A list that needs a sign-in.

    def may_read(self, meta: RunMeta) -> bool:
        oauth = self._client.oauth
        return is_operator(meta) or (oauth is not None and oauth.tools_from == "anyone")

    async def read_as(self, meta: RunMeta) -> None:
        """Read the list with this caller's token, and save it. Raises `SignInNeeded`."""
        async with self._client.connection_for(meta) as connection:
            tools = await connection.list_tools()
        text = json.dumps([tool.model_dump(by_alias=True, mode="json", exclude_none=True) for tool in tools])
        data = connection.server.masked(text).encode()
        register = await meta.host.store(Register)
        before = await register.get(*_PLACE, self._key)
        if not before or before.data != data:
            slip = Slip(*_PLACE, self._key, uuid.uuid4().hex, data)
            await register.put(slip, before.stamp if before else None)  # another worker's is as good
        self._on_read(_tools_in(data))

    async def load(self, register: Register) -> bool:
        """Take the list that some worker has saved. Gives whether there is one."""
        self._register = register
        if slip := await register.get(*_PLACE, self._key):
            self._on_read(_tools_in(slip.data))
        return slip is not None


def _tools_in(data: bytes) -> list[Any]:
    from mcp import types

    return [types.Tool.model_validate(each) for each in json.loads(data)]
