"""Settling a request: the one commit in which people, expiry and late results compete."""

from collections.abc import Callable
from functools import partial

from perdure.fabric.storage.store import Data, Store
from perdure.kernel.core.commands import command
from perdure.kernel.runtime.commit import Settlement
from perdure.kernel.runtime.records import RequestKind

EXPIRED: Data = {"outcome": "expired"}
WITHDRAWN: Data = {"outcome": "withdrawn"}

_COMMANDS = {
    RequestKind.APPROVAL: [("approve", ""), ("deny", "")],
    RequestKind.QUESTION: [("answer", "VALUE")],
    RequestKind.DOUBT: [("resolve", "done|retry|failed [--result VALUE]")],
}


async def decide(
    store: Store, tenant: str, lineage: tuple[str, ...], request_id: str, decision: Data, *, required: bool
) -> bool:
    """Close the request and tell its run. If it is `required` to be open and is not, nothing happens."""
    message = store.message(lineage[-1], request_id, decision, what="The decision")
    close = Settlement(request_id, message.data, required)
    return (await store.send(tenant, lineage[-1], lineage[0], close=(close,), deliver=(message,))).ok


def settling_command(kind: str, request_id: str, tenant: str) -> str:
    return ", or ".join(settling_commands(kind, request_id, partial(command, tenant=tenant)))


def settling_commands(kind: str, request_id: str, build: Callable[..., str]) -> list[str]:
    """`build` is `command`, with the options that lead to the request."""
    return [build(name, request_id, to_fill=to_fill) for name, to_fill in _COMMANDS[RequestKind(kind)]]
