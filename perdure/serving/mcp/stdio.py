"""MCP on the process's standard input and output."""

import asyncio
import os
import sys
import threading
from concurrent.futures import Future
from typing import NamedTuple, TextIO

import anyio
from mcp.server.stdio import stdio_server

from perdure.serving.gateway import Session
from perdure.serving.http.wire import MAX_BODY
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
        return await asyncio.wrap_future(line)


async def serve(session: Session, pipes: Pipes) -> None:
    """Serve until the client closes its end."""
    server = server_for(session)
    async with stdio_server(_Lines(pipes.from_client), anyio.wrap_file(pipes.to_client)) as (read, write):
        await server.run(read, write, server.create_initialization_options())
