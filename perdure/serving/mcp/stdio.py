"""MCP on the process's standard input and output."""

import asyncio
import json
import os
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TextIO

import anyio
from mcp.server.stdio import stdio_server

from perdure.agents.arriving import read_json
from perdure.kernel.core.decimals import has_rounded
from perdure.serving import long_numbers
from perdure.serving.gateway import Session
from perdure.serving.http.wire import MAX_BODY
from perdure.serving.mcp.outbox import Outbox
from perdure.serving.mcp.runs import CallerRuns
from perdure.serving.mcp.server import server_for


class Pipes(NamedTuple):
    from_client: TextIO
    to_client: TextIO


def take_pipes() -> Pipes:
    """Keep standard input and output for the protocol, until the process ends.

    Whatever else is printed, by the agents' file, a tool or a program that it starts, goes to standard
    error. The SDK does the same only while it serves, and a worker runs before and after that.
    """
    pipes = Pipes(
        os.fdopen(os.dup(0), encoding="utf-8", errors="replace", closefd=False),
        os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n", closefd=False),
    )
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return pipes


class _Lines(anyio.AsyncFile[str]):
    async def readline(self) -> str:
        """Read on a daemon thread. Any other would keep the process alive after SIGTERM."""
        line: Future[str] = Future()

        def read() -> None:
            if line.set_running_or_notify_cancel():
                try:
                    line.set_result(self.wrapped.readline(MAX_BODY))
                except OSError:  # the client has gone
                    line.set_result("")

        threading.Thread(target=read, daemon=True).start()
        return _for_the_sdk(await asyncio.wrap_future(line))


def _for_the_sdk(line: str) -> str:
    with suppress(ValueError, RecursionError):  # the SDK refuses it
        if has_rounded(message := read_json(line)):
            return json.dumps(long_numbers.marked(message)) + "\n"
    return line


class _Replies(anyio.AsyncFile[str]):
    """Tells the outbox of each reply that has been written. The SDK writes one message at a time."""

    def __init__(self, file: TextIO, outbox: Outbox) -> None:
        super().__init__(file)
        self._outbox = outbox

    async def write(self, line: Any) -> int:
        written = await super().write(line)
        await self.flush()
        if self._outbox and "method" not in (message := json.loads(line)):
            # The client may leave the moment that it has the reply.
            with anyio.CancelScope(shield=True):
                await self._outbox.settle(message.get("id"), is_delivered="result" in message)
        return written


async def serve(session: Session, pipes: Pipes, trusts_forms: bool) -> None:
    """Serve until the client closes its end."""
    outbox = Outbox(session)
    server = server_for(CallerRuns(session, trusts_forms), outbox)
    async with stdio_server(_Lines(pipes.from_client), _Replies(pipes.to_client, outbox)) as (read, write):
        await server.run(read, write, server.create_initialization_options())
