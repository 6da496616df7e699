"""What an MCP server writes to its standard error, which becomes part of the worker's log."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TextIO

from perdure.agents.redaction import redacted

MAX_LINE = 2**20
"""A longer line is passed on in pieces, so that a server cannot fill the worker's memory."""

FINAL_LINES_TIMEOUT = 1
"""The seconds to wait for a server's last lines. A process that it started may keep the pipe open."""


@asynccontextmanager
async def redacted_stderr() -> AsyncIterator[TextIO]:
    """A file for a child process. Its lines go to this process's standard error, without secrets."""
    reading, writing = os.pipe()
    copier = threading.Thread(target=_copy, args=(reading,), name="perdure-mcp-stderr", daemon=True)
    copier.start()
    try:
        with open(writing, "w") as file:
            yield file
    finally:
        await asyncio.to_thread(copier.join, FINAL_LINES_TIMEOUT)


def _copy(descriptor: int) -> None:
    with open(descriptor, encoding="utf-8", errors="replace") as lines:
        while line := lines.readline(MAX_LINE):
            with suppress(OSError, ValueError):  # if nobody reads our log, the server still must not block
                print(redacted(line.removesuffix("\n")), file=sys.__stderr__, flush=True)
