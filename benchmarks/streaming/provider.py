"""A provider on loopback, in a process of its own. It prints its port, and ends with its standard input.

A path begins `/WIRE/CALLS/MILLISECONDS/`. Each reply streams its deltas so many milliseconds apart, and asks
for a tool until the thread has had that many calls. Each delta is the time at which it was sent.
"""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import PIPE, Popen

from benchmarks.streaming.wires import CHAT, DELTAS, WIRES, encoded

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def _chunk(body: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(body), body)


async def _reply(path: str, body: bytes, writer: asyncio.StreamWriter) -> None:
    name, calls, milliseconds = path.split("/")[1:4]
    wire = WIRES[name]
    before, after = encoded(wire.delta("@")).split(b"@")
    writer.write(HEAD + _chunk(encoded(*wire.opening)))
    said = []
    began = time.monotonic()
    for number in range(1, DELTAS + 1):
        said.append(f"{time.time() % 1000:07.3f} ")
        writer.write(_chunk(before + said[-1].encode() + after))
        if int(milliseconds):
            await asyncio.sleep(began + number * int(milliseconds) / 1000 - time.monotonic())
    results = body.count(wire.result_marker)
    closing = encoded(*wire.closing("".join(said), f"call_{results}" if results + 1 < int(calls) else None))
    writer.write(_chunk(closing + b"data: [DONE]\n\n" * (wire is CHAT)) + _chunk(b""))


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            length = int(head.partition("content-length:")[2].split()[0])
            await _reply(head.split()[1], await reader.readexactly(length), writer)
    writer.close()


async def _main() -> None:
    server = await asyncio.start_server(_serve, "127.0.0.1", 0, backlog=2000)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextmanager
def provider() -> Iterator[str]:
    """Gives its URL."""
    with Popen([sys.executable, "-m", __name__], stdin=PIPE, stdout=PIPE) as process:
        assert process.stdout
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


if __name__ == "__main__":
    asyncio.run(_main())
