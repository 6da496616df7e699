"""The MCP server. Tokens are stored for its address, so that must stay the same, though its port cannot."""

from contextlib import asynccontextmanager
from unittest.mock import patch

import anyio

from tests.release.format_2.app import SHOP


@asynccontextmanager
async def serving():
    """Meanwhile every HTTP connection of this process goes to the server."""
    from tests.capabilities.mcp.shop import Shop  # the SDK is slow to import

    shop = Shop()
    shop.origin = SHOP
    shop.url = f"{SHOP}/mcp"
    shop.guards = ["tools/call"]
    connect = anyio.connect_tcp

    def redirected(remote_host, remote_port, **options):
        return connect(*shop.socket.getsockname(), **options)

    with patch.object(anyio, "connect_tcp", redirected):
        async with shop.serving():
            yield shop
