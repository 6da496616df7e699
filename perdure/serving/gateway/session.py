"""`Session`, which is all that one caller can do."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from perdure.kernel.core.errors import NotAllowed, PerdureError
from perdure.kernel.messaging.events import StreamEvent
from perdure.serving.gateway import params, requests, runs, service, threads, views
from perdure.serving.gateway.errors import NotFound
from perdure.serving.gateway.space import Space
from perdure.serving.gateway.streams import Streams
from perdure.serving.gateway.table import METHODS, checked
from perdure.serving.gateway.tokens import Identity
from perdure.serving.gateway.views import Json

HANDLERS: dict[str, Callable[[Space, Any], Awaitable[Json]]] = {
    name.replace("_", "."): handler
    for module in (runs, threads, requests, service)
    for name, handler in vars(module).items()
    if name.replace("_", ".") in METHODS
}


class Session:
    """One caller on one transport, from `Gateway.session`.

    It takes and gives JSON data, and raises `PerdureError`s.
    """

    def __init__(self, space: Space, streams: Streams) -> None:
        self._space, self._streams = space, streams

    @property
    def identity(self) -> Identity:
        return self._space.identity

    async def call(self, method: str, given: Mapping[str, Any] | None = None, /, **more: Any) -> Json:
        """Call a method of the table, as in `call("runs.get", id="run_1")`."""
        if not (known := METHODS.get(method)):
            raise NotFound(f"There is no method {method[:80]}. The methods are: {', '.join(METHODS)}.")
        trust = self.identity.caller.trust
        if not trust.reaches(known.trust):
            raise NotAllowed(f"{method} needs {known.trust} trust, and you have {trust}.")
        asked = checked(known.params, {**(given or {}), **more})
        with _without_prefix(self._space):
            return await HANDLERS[method](self._space, asked)

    async def stream(self, id: str, after: str | None = None) -> AsyncGenerator[Json, None]:
        """The run's tree with live text, until it ends: `cursor`, `run_id`, `kind` and `data`.

        `after` is the `cursor` of the last event that the reader has.
        """
        async with aclosing(await subscribe(self, {"id": id, "after": after})) as events:
            async for event in events:
                yield event


async def subscribe(session: Session, given: Mapping[str, Any]) -> AsyncGenerator[Json, None]:
    """As `Session.stream`, but what is wrong with the request is raised here, before the first event."""
    asked, space, streams = checked(params.Subscribe, given), session._space, session._streams
    run = await space.run_to_read(asked.id)
    streams.check_room(space.identity)
    with _without_prefix(space):
        events = (await space.rt.get(run.id)).stream(asked.after)
    return streams.watched(space.identity, _shown(space, events, run.id if space.reads(run) else None))


async def _shown(space: Space, events: AsyncIterator[StreamEvent], root: str | None) -> AsyncIterator[Json]:
    with _without_prefix(space):
        async for event in events:
            readable = space.is_owner or event.run_id == root
            if readable or event.kind not in views.LIVE_TEXT:
                yield views.event(space, event, readable)


@contextmanager
def _without_prefix(space: Space) -> Iterator[None]:
    try:
        yield
    except PerdureError as error:
        if space.prefix and len(error.args) == 1:
            error.args = (str(error).replace(space.prefix, ""),)
        raise
