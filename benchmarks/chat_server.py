"""As much of HTTP and Chat Completions as a loopback provider needs, to be called through the real SDK."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any


def response(status: str, header: str, body: str) -> bytes:
    return f"HTTP/1.1 {status}\r\n{header}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def reply(**delta: Any) -> bytes:
    chunks = [
        {"choices": [{"delta": delta, "finish_reason": "stop"}]},
        {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 2}},
    ]
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    return response("200 OK", "Content-Type: text/event-stream", events)


@asynccontextmanager
async def serving(answer: Callable[[bytes], Awaitable[bytes | None]]) -> AsyncIterator[str]:
    """Gives the base URL. `answer` gets a request's body, and gives a response, or None to hang up."""

    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs an error for each of these tasks that ends as cancelled.
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while answered := await answer(await _body(reader)):
                writer.write(answered)
        writer.close()

    server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=4096)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    finally:
        server.close()


async def _body(reader: asyncio.StreamReader) -> bytes:
    length = re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))
    return await reader.readexactly(int(length[1]) if length else 0)
