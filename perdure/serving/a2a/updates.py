"""Following a task: its run's events as A2A's updates.

A status is always read from the run as it is now. Events only say when to look, so a stream that begins at
the start of the log never shows a question that has been answered since.
"""

from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import aclosing

from perdure.capabilities.a2a.parts import text_part
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.serving.a2a import tasks
from perdure.serving.gateway import Session
from perdure.serving.gateway.views import Json

_CHANGES = (Kind.REQUEST_OPENED, Kind.REQUEST_CLOSED, Kind.RUN_BLOCKED, Kind.RUN_RESUMED)


class Updates:
    """Follows a task until it ends, or has one of the states in `until`.

    `answered` is the id of the question that the client has just answered. It has the text from before that.
    """

    def __init__(self, session: Session, run: Json, until: Collection[str], answered: str = "") -> None:
        self.run = run
        """The run as it was last read."""
        self._session = session
        self._status = tasks.status(run, session.identity.caller)
        self._last_states = {*until, *tasks.ENDED.values()}
        self._skip_until = answered
        self._step = 0
        """The model call whose text the client holds as the artifact."""
        self._shown: list[str] = []

    async def wait(self) -> None:
        async with aclosing(self.events()) as events:
            async for _ in events:
                pass

    async def events(self) -> AsyncGenerator[Json, None]:
        """Each is a `StreamResponse`."""
        while not self._is_over:  # a failed run may have been resumed since its stream ended
            async with aclosing(self._session.stream(self.run["id"])) as stream:
                async for event in stream:
                    if event["kind"] in _CHANGES or self._status["state"] == tasks.SUBMITTED:
                        for update in await self._look():
                            yield update
                    if self._is_over:
                        return
                    for update in self._live(event):
                        yield update
            for update in await self._look():
                yield update

    @property
    def _is_over(self) -> bool:
        return self._status["state"] in self._last_states

    async def _look(self) -> list[Json]:
        """Read the run, and give the updates for what has changed."""
        self.run = await self._session.call("runs.get", id=self.run["id"])
        before = self._status
        self._status = tasks.status(self.run, self._session.identity.caller)
        if all(before.get(name) == self._status.get(name) for name in ("state", "message")):
            return []
        return [*self._output(), self._update("statusUpdate", status=self._status)]

    def _live(self, event: Json) -> Iterator[Json]:
        """Text is a draft of the output. Each model call's replaces the last one's."""
        kind = event["kind"]
        data = event["data"]
        if kind == Kind.REQUEST_OPENED and data["id"] == self._skip_until:
            self._skip_until = ""
        if self._skip_until or event["run_id"] != self.run["id"]:
            return
        if kind == Kind.TEXT_DELTA:
            if data["step"] != self._step:
                self._step = data["step"]
                self._shown = []
            yield self._chunk([text_part(data["text"])], append=bool(self._shown))
            self._shown.append(data["text"])
        elif kind == Kind.TEXT_RESET:
            self._shown = []
            yield self._chunk([text_part("")], append=False)
        elif kind == Kind.TOOL_PROGRESS and self._status["state"] == tasks.WORKING:
            words = data.get("text") or f"Calling {data['tool']}"
            yield self._update("statusUpdate", status=tasks.saying(self.run, tasks.WORKING, words))

    def _output(self) -> Iterator[Json]:
        """Once the run has ended, the chunk that makes the client's artifact its output."""
        if self.run["status"] not in tasks.ENDED:
            return
        if self._shown and self.run.get("output") == "".join(self._shown):
            yield self._chunk([text_part("")], append=True, last=True)
        elif (parts := tasks.output_parts(self.run)) or self._shown:
            yield self._chunk(parts or [text_part("")], append=False, last=True)

    def _chunk(self, parts: list[Json], *, append: bool, last: bool = False) -> Json:
        return self._update("artifactUpdate", artifact=tasks.artifact(parts), append=append, lastChunk=last)

    def _update(self, kind: str, **fields: object) -> Json:
        return {kind: {"taskId": self.run["id"], "contextId": self.run["thread"], **fields}}
