"""A TCP proxy on loopback that fails as networks do. It has its own thread, so any client can use it.

with Proxy(url) as proxy:
    proxy.cut_after(b"COMMIT")
    ...  # use proxy.url
    assert proxy.cuts == 1
"""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from urllib.parse import urlsplit

DEFAULT_PORTS = {"postgres": 5432, "postgresql": 5432, "redis": 6379}


def rerouted(url, port):
    """The same URL, leading to this port on loopback."""
    parts = urlsplit(url)
    login, at, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{login}{at}127.0.0.1:{port}").geturl()


class Proxy:
    """`cuts` counts the connections that `cut` and `cut_after` have cut."""

    def __init__(self, url):
        parts = urlsplit(url)
        self._target_url = url
        self._target = parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme]
        self._links = set()
        self._marker, self._times, self._holds = b"", 0, False
        self._flowing, self._closing = asyncio.Event(), asyncio.Event()
        self._flowing.set()
        self.cuts = 0

    def __enter__(self):
        port = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(port)], daemon=True)
        self._thread.start()
        self.url = rerouted(self._target_url, port.result(10))
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def cut(self):
        """Close every connection, on both sides. New ones are still accepted."""

        def cut():
            self.cuts += len(self._links)
            self._drop_all()

        self._call(cut)

    def go_black(self):
        """Accept connections, but pass nothing on, not even that one side has closed."""
        self._call(self._flowing.clear)

    def come_back(self):
        """Deliver what was held back, as TCP does after a partition. To lose it instead, `cut` first."""
        self._call(self._flowing.set)

    def cut_after(self, marker, times=1):
        """Forward the next client data that holds the marker, and cut its connection in place of the reply.

        A driver that prepares statements sends their text a round trip before it runs them, and perhaps
        never again, so take the marker from a parameter. Nothing can be seen in a TLS connection.
        """

        def arm():
            self._marker, self._times, self._holds = marker, times, False

        self._call(arm)

    def hold_after(self, marker):
        """As `cut_after`, but the connection stays open, and its client waits for the reply."""

        def arm():
            self._marker, self._times, self._holds = marker, 1, True

        self._call(arm)

    def _call(self, function):
        async def call():
            function()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    async def _serve(self, port):
        self._loop = asyncio.get_running_loop()
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        port.set_result(server.sockets[0].getsockname()[1])
        await self._closing.wait()
        server.close()
        # A connection that was being accepted becomes a link only after a few more turns of the loop.
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            self._drop_all()
            await asyncio.wait(others, timeout=0.01)

    def _accept(self, reader, writer):
        link = _Link(writer)
        self._links.add(link)
        link.spawn(self._to_server(link, reader))

    def _drop(self, link):
        self._links.discard(link)
        link.close()

    def _drop_all(self):
        for link in list(self._links):
            self._drop(link)

    async def _to_server(self, link, client):
        with suppress(OSError):
            await self._flowing.wait()
            replies, server = await asyncio.open_connection(*self._target)
            link.writers.append(server)
            link.spawn(self._to_client(link, replies))
            tail = b""  # A marker may straddle two reads.
            while data := await self._read(client):
                if self._times and not link.doomed:
                    seen = tail + data
                    tail = seen[max(0, len(seen) - len(self._marker) + 1) :]
                    if self._marker in seen:
                        self._times -= 1
                        link.doomed = True
                else:
                    tail = b""
                server.write(data)
                await server.drain()
        self._drop(link)

    async def _to_client(self, link, server):
        client = link.writers[0]
        with suppress(OSError):
            while data := await self._read(server):
                if link.doomed and self._holds:
                    continue
                if link.doomed:
                    self.cuts += 1
                    break
                client.write(data)
                await client.drain()
        self._drop(link)

    async def _read(self, reader):
        try:
            data = await reader.read(65536)
        except OSError:
            data = b""
        await self._flowing.wait()
        return data


class _Link:
    """A client's connection, and ours to the server on its behalf."""

    def __init__(self, client):
        self.writers = [client]
        self.doomed = False
        self._tasks = []

    def spawn(self, work):
        self._tasks.append(asyncio.create_task(work))

    def close(self):
        for task in self._tasks:
            task.cancel()
        for writer in self.writers:
            writer.close()
