"""`Gateway`, which says who a caller is, and `Session`, which is all that the caller can do."""

import asyncio
import hmac
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from perdure.fabric.backstage import Backstage
from perdure.fabric.dispatch.starting import AgentRef, agent_name
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import NotAllowed, PerdureError, Refused, Unavailable
from perdure.kernel.core.identity import OWNER, Trust
from perdure.kernel.messaging.events import StreamEvent
from perdure.serving.gateway import params, requests, runs, service, threads, views
from perdure.serving.gateway.aliases import Aliases
from perdure.serving.gateway.errors import NotFound, Unauthenticated
from perdure.serving.gateway.space import Space
from perdure.serving.gateway.table import METHODS, checked
from perdure.serving.gateway.tokens import Identity, Tokens, digest
from perdure.serving.gateway.views import Json

RECHECK = 2.0
"""The seconds between two looks at the token of an open stream."""
MAX_STREAMS = 10_000
MAX_STREAMS_PER_USER = 100
READ_AHEAD = 16
READY_WITHIN = 3

HANDLERS: dict[str, Callable[[Space, Any], Awaitable[Json]]] = {
    name.replace("_", "."): handler
    for module in (runs, threads, requests, service)
    for name, handler in vars(module).items()
    if name.replace("_", ".") in METHODS
}


class Gateway:
    """It stores nothing outside the database, so any replica serves any run.

    Args:
        owner_token: A token for the default tenant's owner, which is not stored.
        agents: Those that callers who are no owners may start. By default, all that their trust reaches.
    """

    def __init__(
        self, rt: Runtime, *, owner_token: str | None = None, agents: Iterable[AgentRef] | None = None
    ) -> None:
        self._rt, self._backstage, self.tokens = rt, Backstage(rt), Tokens(rt)
        self._owner = digest(owner_token) if owner_token else ""
        self._offered = None if agents is None else {agent_name(each) for each in agents}
        self._aliases = Aliases(rt)
        self._closing = asyncio.Event()
        self._streams: Counter[Identity] = Counter()
        self._vouched: dict[str, float] = {}

    @property
    def rt(self) -> Runtime:
        return self._rt

    @property
    def augments(self) -> Iterable[Any]:
        return self._backstage.augments

    async def authenticate(self, token: str | None) -> Identity:
        """Raises `Unauthenticated`."""
        if not token:
            raise Unauthenticated("This needs a token. Send it as `Authorization: Bearer TOKEN`.")
        if hmac.compare_digest(digest(token), self._owner):
            return Identity("default", OWNER)
        if identity := await self.tokens.identify(token):
            return identity
        raise Unauthenticated("The token is wrong, expired or revoked. `perdure token issue` gives one.")

    def session(self, identity: Identity, transport: str) -> "Session":
        """`transport`, such as "http", chooses the limits."""
        space = Space(self._rt.tenant(identity.tenant).via(transport), identity, self._offered, self._aliases)
        return Session(self, identity, space)

    async def ready(self) -> bool:
        """Whether the database answers, and the gateway is not closing."""
        try:
            await asyncio.wait_for(self._backstage.workers(), READY_WITHIN)
        except (Unavailable, TimeoutError):
            return False
        return not self._closing.is_set()

    def close(self) -> None:
        """End the open streams with `Unavailable`, so that their readers go to another replica."""
        self._closing.set()

    async def watch(self, identity: Identity) -> None:
        """Wait until the identity's token is no longer good, or the gateway closes, and then raise."""
        while not self._closing.is_set():
            try:
                async with asyncio.timeout(RECHECK):
                    await self._closing.wait()
            except TimeoutError:
                await self._recheck(identity.token_id)
        raise Unavailable("The gateway is closing.")

    async def _recheck(self, token_id: str | None) -> None:
        """The streams of one token share a look."""
        now = time.monotonic()
        while self._vouched and next(iter(self._vouched.values())) < now - RECHECK / 2:
            del self._vouched[next(iter(self._vouched))]
        if token_id and token_id not in self._vouched:
            if not await self.tokens.is_live(token_id):
                raise Unauthenticated("The token has expired or been revoked.")
            self._vouched.setdefault(token_id, now)

    def check_room(self, identity: Identity) -> None:
        """Raises `Refused` if the caller cannot have another stream."""
        most = MAX_STREAMS if identity.caller.trust is Trust.OWNER else MAX_STREAMS_PER_USER
        if self._streams[identity] >= most or self._streams.total() >= MAX_STREAMS:
            raise Refused("Too many streams are open. Close one, and try again.", "streams", 5)

    @contextmanager
    def streaming(self, identity: Identity) -> Iterator[None]:
        self.check_room(identity)
        self._streams[identity] += 1
        try:
            yield
        finally:
            self._streams[identity] -= 1
            if not self._streams[identity]:
                del self._streams[identity]


class Session:
    """One caller on one transport. It takes and gives JSON data, and raises `PerdureError`s."""

    def __init__(self, gateway: Gateway, identity: Identity, space: Space) -> None:
        self._gateway, self.identity, self._space = gateway, identity, space

    async def call(self, method: str, given: Mapping[str, Any] | None = None, /, **more: Any) -> Json:
        """Call a method of the table, as in `call("runs.get", id="run_1")`."""
        if not (known := METHODS.get(method)):
            raise NotFound(f"There is no method {method[:80]}. The methods are: {', '.join(METHODS)}.")
        trust = self.identity.caller.trust
        if not trust.reaches(known.trust):
            raise NotAllowed(f"{method} needs {known.trust} trust, and you have {trust}.")
        asked = checked(known.params, {**(given or {}), **more})
        with self._without_prefix():
            return await HANDLERS[method](self._space, asked)

    async def stream(self, run_id: str, cursor: str | None = None) -> AsyncGenerator[Json, None]:
        """The run's tree with live text, until it ends: `cursor`, `run_id`, `kind` and `data`."""
        async with aclosing(await self.open_stream(run_id, cursor)) as events:
            async for event in events:
                yield event

    async def open_stream(self, run_id: str, cursor: str | None = None) -> AsyncGenerator[Json, None]:
        """As `stream`, but what is wrong with the request is raised here, before the first event."""
        asked, space = checked(params.Follow, {"id": run_id, "after": cursor}), self._space
        run = await space.run_to_read(asked.id)
        self._gateway.check_room(self.identity)
        with self._without_prefix():
            events = (await space.rt.get(run.id)).stream(asked.after)
        return self._watched(events, run.id if space.reads(run) else None)

    async def _watched(
        self, events: AsyncIterator[StreamEvent], root: str | None
    ) -> AsyncGenerator[Json, None]:
        """The reading is a task of its own, so that a revocation ends even a stream that is silent."""
        queue: asyncio.Queue[Json | None] = asyncio.Queue(READ_AHEAD)

        async def read() -> None:
            async for event in events:
                readable = self._space.is_owner or event.run_id == root
                if readable or event.kind not in views.LIVE_TEXT:
                    await queue.put(views.event(self._space, event, readable))

        with self._gateway.streaming(self.identity), self._without_prefix():
            reading = asyncio.create_task(read())
            watching = asyncio.create_task(self._gateway.watch(self.identity))
            for task in (reading, watching):
                task.add_done_callback(lambda _: None if queue.full() else queue.put_nowait(None))
            try:
                while not (watching.done() or (reading.done() and queue.empty())):
                    if event := await queue.get():
                        yield event
                (watching if watching.done() else reading).result()
            finally:
                for task in (reading, watching):
                    if not task.cancel() and not task.cancelled():
                        task.exception()

    @contextmanager
    def _without_prefix(self) -> Iterator[None]:
        try:
            yield
        except PerdureError as error:
            if self._space.prefix and len(error.args) == 1:
                error.args = (str(error).replace(self._space.prefix, ""),)
            raise
