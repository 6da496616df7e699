"""Open streams on one gateway: its memory, and the delay of text. Run `python -m benchmarks.streams`."""

import argparse
import asyncio
import json
import os
import re
import secrets
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import perdure
from benchmarks.databases import fresh
from perdure.kernel.llm.client import LLMRequest, LLMResponse
from perdure.serving.http.server import allow_many_files

PIECES = 10


class Ticking:
    """Once a second it says what time it is. Its input says when to begin."""

    async def generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        begin, said = float(request.messages[-1].text), []
        for number in range(PIECES):
            await asyncio.sleep(begin + number - time.time())
            said.append(f"{time.time()} ")
            on_text(said[-1])
        return LLMResponse((perdure.Text("".join(said)),))


ticker = perdure.Agent("ticker", model=Ticking())


def resident(pid: int) -> float:
    """In MiB."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


class Client:
    """It speaks HTTP/1.0 by hand, to leave the processor to the gateway."""

    def __init__(self, port: int, token: str) -> None:
        self._port, self._token = port, token

    async def send(
        self, verb: str, path: str, body: str = ""
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        head = f"{verb} {path} HTTP/1.0\r\nAuthorization: Bearer {self._token}\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        if b" 200 " not in (status := await reader.readline()):
            raise SystemExit(f"{path}: {status.decode()}")
        return reader, writer


async def delays(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> list[float]:
    found: list[float] = []
    async for line in reader:
        if line.startswith(b"data: ") and (event := json.loads(line[6:]))["kind"] == "text.delta":
            found += [time.time() - float(each) for each in event["data"]["text"].split()]
    writer.close()
    return found


async def measure(client: Client, pid: int, streams: int, warm_up: float) -> None:
    idle, begin = resident(pid), time.time() + warm_up
    for number in range(streams):
        start = {"agent": "ticker", "id": str(number), "input": str(begin + number / streams)}
        (await client.send("POST", "/v1/runs", json.dumps(start)))[1].close()
    started = resident(pid)
    opened = [await client.send("GET", f"/v1/runs/{number}/stream") for number in range(streams)]
    if time.time() > begin:
        raise SystemExit("The text began before all streams were open. Raise --warm-up.")
    reading = asyncio.gather(*(delays(*each) for each in opened))
    await asyncio.sleep(begin + PIECES / 2 - time.time())
    streaming, found = resident(pid), await reading
    if any(len(each) != PIECES for each in found):
        raise SystemExit("A stream lost or repeated text.")
    cuts = statistics.quantiles([1000 * delay for each in found for delay in each], n=100)
    print(
        f"Memory: {idle:.0f} MiB idle, {started:.0f} with the runs, {streaming:.0f} with {streams:,} streams"
    )
    print(f"Delay: {cuts[49]:.1f} ms median, {cuts[94]:.1f} at 95%, {cuts[98]:.1f} at 99%")


async def main(streams: int, warm_up: float, path: str) -> None:
    token = secrets.token_hex()
    limits = '{"network": {"caller_per_minute": 1e6, "transport_per_minute": 1e6, "tenant_per_minute": 1e6}}'
    gateway = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "perdure", "serve", "benchmarks.streams:ticker", "--port", "0"),
        *("--url", f"sqlite:///{path}", "--concurrency", str(streams)),
        env={**os.environ, "PERDURE_TOKEN": token, "PERDURE_LIMITS": limits},
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        assert gateway.stderr
        if not (port := re.search(r":(\d+)\. ", line := (await gateway.stderr.readline()).decode())):
            raise SystemExit(line)
        await measure(Client(int(port[1]), token), gateway.pid, streams, warm_up)
    finally:
        gateway.kill()
        await gateway.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--warm-up", type=float, default=45, help="the seconds in which to open them")
    options = parser.parse_args()
    allow_many_files()
    with fresh("sqlite", "") as database:
        asyncio.run(main(options.streams, options.warm_up, database))
