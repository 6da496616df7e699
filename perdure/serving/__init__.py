"""The ways in: the command line, the gateway with its protocols, chat channels and the console."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perdure.kernel.core.errors import ConfigError

if TYPE_CHECKING:
    from perdure.serving.app import create_app, error_response
    from perdure.serving.channels.protocol import Channel, ChannelError, Inbound, Outbound, Press
    from perdure.serving.channels.telegram import Telegram
    from perdure.serving.gateway import Gateway, Identity, Session, Unauthenticated

__all__ = ["Gateway", "Identity", "Session", "Unauthenticated", "create_app", "error_response"]
__all__ += ["Channel", "ChannelError", "Inbound", "Outbound", "Press", "Telegram"]

_HOMES = {
    **dict.fromkeys(["Channel", "ChannelError", "Inbound", "Outbound", "Press"], "channels.protocol"),
    "Telegram": "channels.telegram",
    **dict.fromkeys(["Gateway", "Identity", "Session", "Unauthenticated"], "gateway"),
    **dict.fromkeys(["create_app", "error_response"], "app"),
}


def _load(module: str) -> Any:
    """Import a module of this package. If the web framework is missing, the error names the extra."""
    try:
        return import_module(f"{__name__}.{module}")
    except ModuleNotFoundError as error:
        if error.name not in ("fastapi", "starlette", "uvicorn", "websockets"):
            raise
        raise ConfigError(f"Serving needs {error.name}. Install Perdure with its [server] extra.") from None


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used.

    Every command imports this package, and most need no web framework.
    """
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_load(_HOMES[name]), name)
