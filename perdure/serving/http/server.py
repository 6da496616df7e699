"""The app on a port."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from perdure.agents.redaction import redact_library_logs
from perdure.kernel.core.errors import ConfigError
from perdure.serving.http import keepalive
from perdure.serving.http.guard import MAX_CONNECTIONS
from perdure.serving.http.wire import MAX_BODY

FINISH_WITHIN = 5
"""The seconds that requests in flight get when the server stops. Ordinary calls need far less."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command's own receiver, which has a worker to drain too."""
        yield


def bound(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)  # the default of uvicorn
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
    # asyncio sets this only on sockets that it has made. Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Closing a socket waits for its unsent bytes, so without this a stalled reader keeps it for ever.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        with suppress(OSError):  # in milliseconds, and twice our own limit, so that ours comes first
            listener.setsockopt(socket.IPPROTO_TCP, option, int(2000 * keepalive.SEND_WITHIN))
    return listener


def allow_many_files() -> None:
    """Raise the limit on open files. A usual soft limit is 1,024, and each stream takes one."""
    if sys.platform == "win32":
        return
    import resource

    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(2 * MAX_CONNECTIONS, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@asynccontextmanager
async def listening(app: ASGIApp, listener: socket.socket) -> AsyncIterator[str]:
    """Serve until the block is left. Gives the URL."""
    redact_library_logs("uvicorn.error")  # it logs the traceback of whatever a route lets through
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # a client may put a token in a URL
        log_level="warning",
        server_header=False,
        ws="websockets-sansio",
        ws_max_size=MAX_BODY,
        limit_concurrency=MAX_CONNECTIONS + 1000,  # above the guard's, which refuses with a clear error
        timeout_graceful_shutdown=FINISH_WITHIN,
    )
    server = _Server(config)
    (host, port, *_) = listener.getsockname()
    serving = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started:
            if (await asyncio.wait([serving], timeout=0.01))[0]:
                raise ConfigError("The server did not start. The log above says why.")
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        await serving
