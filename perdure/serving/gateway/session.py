"""`Session`, which is all that one caller can do."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from perdure.fabric.internals import objection
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import NotAllowed, PerdureError
from perdure.kernel.messaging.events import StreamEvent
from perdure.kernel.runtime.records import RequestKind
from perdure.serving.gateway import params, views
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.errors import NotFound
from perdure.serving.gateway.handlers import HANDLERS
from perdure.serving.gateway.streams import Streams
from perdure.serving.gateway.table import METHODS, checked
from perdure.serving.gateway.tokens import Identity
from perdure.serving.gateway.views import Json


class Session:
    """One caller on one transport, from `Gateway.session`.

    The methods take and give JSON data, and raise `PerdureError`s.
    """

    def __init__(self, scope: CallerScope, streams: Streams) -> None:
        self._scope = scope
        self._streams = streams

    @property
    def identity(self) -> Identity:
        """The tenant and caller for whom this session acts."""
        return self._scope.identity

    async def call(self, method: str, given: Mapping[str, Any] | None = None, /, **more: Any) -> Json:
        """Call a method of the table, as in `call("runs.get", id="run_1")`."""
        if not (known := METHODS.get(method)):
            raise NotFound(f"There is no method {method[:80]}. The methods are: {', '.join(METHODS)}.")
        trust = self.identity.caller.trust
        if not trust.reaches(known.trust):
            raise NotAllowed(f"{method} needs {known.trust} trust, and you have {trust}.")
        asked = checked(known.params, {**(given or {}), **more})
        with _without_prefix(self._scope):
            return await HANDLERS[method](self._scope, asked)

    async def stream(self, id: str, after: str | None = None) -> AsyncGenerator[Json, None]:
        """The run's tree with live text, until it ends: `cursor`, `run_id`, `agent`, `kind` and `data`.

        `after` is the `cursor` of the last event that the reader has.
        """
        async with aclosing(await subscribe(self, {"id": id, "after": after})) as events:
            async for event in events:
                yield event


def offered_agents(session: Session) -> dict[str, AgentProtocol[Any] | None]:
    """The agents on offer to the caller, by name. One that only a worker has is None."""
    scope = session._scope
    return {name: scope.internals.agents.get(name) for name in scope.offered()}


async def is_asked(session: Session, request: Json) -> bool:
    """Whether a request is addressed to the caller, and theirs to grant.

    That is narrower than `can_settle`: an owner may also settle what is for others, and the holder of a role
    may deny, but not approve, a call of their own run.
    """
    scope = session._scope
    if not (request["to"] in scope.caller.addresses if request["to"] else scope.is_owner):
        return False
    if request["kind"] != RequestKind.APPROVAL:
        return True
    record = await scope.internals.request(request["id"])
    return bool(
        record and not objection(scope.internals.codec.decode(record.data), scope.caller, False, None)
    )


async def subscribe(session: Session, given: Mapping[str, Any]) -> AsyncGenerator[Json, None]:
    """As `Session.stream`, but a wrong request raises here, while an HTTP status can still be sent."""
    asked = checked(params.Subscribe, given)
    scope = session._scope
    streams = session._streams
    run = await scope.run_to_read(asked.id)
    streams.check_room(scope.identity)
    with _without_prefix(scope):
        events = (await scope.rt.get(run.id)).stream(asked.after)
    return streams.watched(scope.identity, _shown(scope, events, run.id if scope.can_read(run) else None))


async def _shown(
    scope: CallerScope, events: AsyncIterator[StreamEvent], root: str | None
) -> AsyncIterator[Json]:
    with _without_prefix(scope):
        async for event in events:
            readable = scope.is_owner or event.run_id == root
            if readable or event.kind not in views.LIVE_TEXT:
                yield views.event(scope, event, readable)


@contextmanager
def _without_prefix(scope: CallerScope) -> Iterator[None]:
    """Remove the caller's prefix from the message of an error, as from everything else that they see."""
    try:
        yield
    except PerdureError as error:
        if scope.prefix and len(error.args) == 1:
            error.args = (str(error).replace(scope.prefix, ""),)
        raise
