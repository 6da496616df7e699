"""One AG-UI run: the part of a Perdure run from its start or an interrupt to its end or the next one."""

import asyncio
import hashlib
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ag_ui import core as ag
from pydantic import ValidationError

from perdure.kernel.core.errors import InvalidInput, ThreadBusy
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import Status
from perdure.serving.agui import interrupts
from perdure.serving.agui.transcript import Transcript
from perdure.serving.gateway import Session
from perdure.serving.gateway.views import Json, is_blocked

QUIET_SECONDS = 0.1
"""The silence before an interrupt is sent, so that the requests of parallel calls go in one batch."""


class Exchange:
    """Answers one `RunAgentInput`: starts or resumes the run, and gives its events as AG-UI's."""

    def __init__(self, session: Session, agent: str, body: Any) -> None:
        self._session = session
        self._agent = agent
        try:
            self._asked = ag.RunAgentInput.model_validate(body)
        except ValidationError as error:
            problem = error.errors(include_input=False, include_context=False)[0]
            place = ".".join(map(str, problem["loc"]))[:80] or "The body"
            raise InvalidInput(f"That is no RunAgentInput. {place}: {problem['msg'][:200]}.") from None
        self._ids: Json = {"thread_id": self._asked.thread_id, "run_id": self._asked.run_id}

    async def events(self) -> AsyncGenerator[Json, None]:
        yield _json(ag.RunStartedEvent(**self._ids, protocol_version=ag.PROTOCOL_VERSION))
        interrupt_ids = interrupts.interrupt_ids(self._asked.resume or ())
        run_id = await (self._resume(interrupt_ids[0].run_id) if interrupt_ids else self._start())
        transcript = Transcript(run_id, self._asked.messages, [each.request_id for each in interrupt_ids])
        async with aclosing(self._follow(run_id, transcript)) as events:
            async for event in events:
                yield _json(event)

    async def _resume(self, run_id: str) -> str:
        run = await self._session.call("runs.get", id=run_id)
        if (run["agent"], run["thread"]) != (self._agent, self._asked.thread_id):
            raise InvalidInput("Those interrupts are of another thread. Resume them with its threadId.")
        await interrupts.settle(self._session, run, self._asked.resume or ())
        return run_id

    async def _start(self) -> str:
        """Start the run for the last user message, and give its id.

        The id is made from the message's, so the same message again joins the run that it started.
        """
        where = {"agent": self._agent, "thread": self._asked.thread_id}
        runs = (await self._session.call("runs.list", where))["items"]
        held = next((each["id"] for each in runs if _settleable(each)), None)
        message = next((each for each in reversed(self._asked.messages) if each.role == "user"), None)
        if not isinstance(message, ag.UserMessage):
            if not runs:
                raise InvalidInput("There is no user message, and the thread has no run. Send a message.")
            return str(held or runs[0]["id"])
        id = "agui-" + hashlib.sha256(json.dumps([*where.values(), message.id]).encode()).hexdigest()[:24]
        if held not in (None, id):
            raise ThreadBusy(
                "This thread has open interrupts. Send `resume` for them first. "
                "A request with no messages gives them again."
            )
        await self._session.call("runs.start", where, id=id, input=_input(message))
        return id

    async def _follow(self, run_id: str, transcript: Transcript) -> AsyncGenerator[ag.BaseEvent, None]:
        may_pause = False
        last = None
        async with aclosing(self._session.stream(run_id)) as stream:
            coming = asyncio.ensure_future(anext(stream, None))
            try:
                while not last:
                    if not (await asyncio.wait([coming], timeout=QUIET_SECONDS if may_pause else None))[0]:
                        may_pause = False
                        last = await self._pause(run_id, transcript)
                    elif event := coming.result():
                        may_pause |= event["kind"] in (Kind.REQUEST_OPENED, Kind.RUN_BLOCKED)
                        for each in transcript.on_event(event["run_id"], event["kind"], event["data"]):
                            yield each
                        coming = asyncio.ensure_future(anext(stream, None))
                    else:
                        last = await self._ending(run_id)
            finally:
                coming.cancel()
                await asyncio.gather(coming, return_exceptions=True)
        for each in (*transcript.close(), last):
            yield each

    async def _pause(self, run_id: str, transcript: Transcript) -> ag.BaseEvent | None:
        """The event that ends this exchange, if the run is paused for this caller or is blocked.

        None keeps the stream open, as while the only requests are for other people.
        """
        run = await self._session.call("runs.get", id=run_id)
        if transcript.awaited or any(each["id"] not in transcript.opened for each in run["requests"]):
            return None
        if mine := _settleable(run):
            raised = interrupts.raised(run_id, mine, transcript.call_of)
            return ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedInterruptOutcome(interrupts=raised))
        if not run["requests"] and is_blocked(run):
            return ag.RunErrorEvent(message=f"Run {run_id} is blocked. {run['reason']}", code="blocked")
        return None

    async def _ending(self, run_id: str) -> ag.BaseEvent:
        run = await self._session.call("runs.get", id=run_id)
        if run["status"] == Status.COMPLETED:
            return ag.RunFinishedEvent(
                **self._ids, outcome=ag.RunFinishedSuccessOutcome(), result=run["output"]
            )
        if run["status"] == Status.CANCELLED:
            return ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedCancelledOutcome())
        # A failed run may have been resumed since its stream ended.
        error = run.get("error") or {"code": "error", "message": "The run failed. Send the message again."}
        return ag.RunErrorEvent(message=error["message"], code=error["code"])


def _settleable(run: Json) -> list[Json]:
    return [each for each in run["requests"] if each["can_settle"]]


def _input(message: ag.UserMessage) -> Any:
    if isinstance(message.content, str):
        return message.content
    parts: list[Any] = []
    for part in message.content:
        if isinstance(part, ag.TextPart):
            parts.append(part.text)
        elif isinstance(part.source, ag.DataSource):
            kind = "image" if part.type == "image" else "file"
            parts.append({"type": kind, "data": part.source.value, "media_type": part.source.mime_type})
        else:
            raise InvalidInput("The gateway fetches no attachment. Send it as a `data` source, in base64.")
    return parts


def _json(event: ag.BaseEvent) -> Json:
    # AG-UI's own encoder fails on a lone surrogate, which a model can produce.
    return event.model_dump(by_alias=True)
