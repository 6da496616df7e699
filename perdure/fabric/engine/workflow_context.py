"""The `ctx` of a workflow. Its methods run in the body, and only ask for effects.

Each effect gets a key, by which a replay finds its result. The key is made of what is asked for, and a
count of equal requests, so code may be reordered under a run in flight. A mistake in a call is raised here,
where the body can see the line, and nothing is recorded of it.
"""

import asyncio
import random
import uuid
from collections.abc import Callable, Coroutine, Sequence
from copy import copy
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any, NoReturn

from perdure.agents.annotations import is_type
from perdure.agents.delegation import AgentTool
from perdure.agents.registry import check_is_registered
from perdure.agents.tool import FunctionTool, as_tool
from perdure.agents.workflow import Workflow
from perdure.fabric.commands.starting import AgentRef, agent_name, check_steerable
from perdure.fabric.engine.body_loop import Call, Restart, numbered
from perdure.fabric.engine.effects import inheritance
from perdure.fabric.engine.effects.child import ChildCall
from perdure.fabric.engine.effects.child_handle import ChildMessage, ChildResult
from perdure.fabric.engine.effects.publish import Publish
from perdure.fabric.engine.effects.timer import Timer
from perdure.fabric.engine.effects.tool import ToolCall
from perdure.fabric.engine.effects.waits import Question, Receive
from perdure.fabric.engine.replay import Replay
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.strict.guard import unprofiled
from perdure.fabric.log.events import LeftBehind
from perdure.fabric.storage.store import Data, rebuilt
from perdure.fabric.storage.subjects import CANCEL, SIGNAL
from perdure.kernel.agent.bounds import Retry
from perdure.kernel.core.errors import ConfigError, InvalidInput, RunCancelled
from perdure.kernel.core.identity import checked_addressee
from perdure.kernel.core.options import Duration, checked_name, seconds
from perdure.kernel.core.usage import Usage

PATCH = "patch:"
"""How the name begins of the value that `ctx.patched` records."""

_PAUSES = Retry()
_plain_tool = lru_cache(maxsize=1024)(as_tool)
"""Reading a signature is slow. The cache is bounded, as a body may make a new function for each call."""


class WorkflowContext:
    """The kernel's `Context`, which documents each member."""

    def __init__(self, scope: RunScope, replay: Replay) -> None:
        self.meta = scope.meta
        self.run_id = scope.meta.run_id
        self.tenant = scope.meta.tenant
        self.thread = scope.meta.thread
        self.caller = scope.meta.caller
        self.metadata = scope.meta.metadata
        self._scope = scope
        self._replay = replay
        self._ask = replay.ask
        self._progress = scope.log.progress
        self._codec = scope.log.store.codec
        self._values = scope.log.values
        rewind = self._progress.start.get("rewind")
        self._digest = self._codec.flat_digest if rewind and rewind.get("flat_keys") else self._values.digest
        self._counts: dict[str, int] = {}
        self._patches: dict[str, bool] = {}
        self._step: str | None = None

    def step(self, key: str) -> "WorkflowContext":
        keyed = copy(self)
        keyed._step = checked_name(key, "A step's key")
        return keyed

    def _key(self, kind: str, name: str, arguments: Any = None) -> str:
        """The key of a new effect. Only equal calls are counted, so unequal ones may be reordered."""
        self._replay.check_inside()
        if self._step is not None:
            name = f"step:{self._step}"
        elif arguments is not None:
            name = f"{name}:{self._digest(arguments)[:32]}"
        return self._counted(f"{kind}:{name}")

    def _counted(self, stem: str) -> str:
        self._counts[stem] = self._counts.get(stem, 0) + 1
        return f"{stem}:{self._counts[stem]}"

    def _stored(self, value: Any, what: str) -> Any:
        """A copy of the value as it is now, and as a replay would see it."""
        return self._values.stored(value, what)

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Call[Any]:
        if isinstance(target, str) or hasattr(target, "profile"):
            return self._call_agent(target, *args, **kwargs)
        return self._call_tool(target, args, kwargs)

    @numbered
    async def _call_tool(self, target: Any, args: Sequence[Any], kwargs: Data) -> Any:
        return await self._ask_tool(target, args, kwargs)

    @unprofiled
    def _ask_tool(self, target: Any, args: Sequence[Any], kwargs: Data) -> asyncio.Future[Any]:
        tool = _plain_tool(target) if callable(target) and target.__hash__ else as_tool(target)
        if isinstance(tool, FunctionTool):
            kwargs = tool.signature.bind(args, kwargs)
        elif args:
            raise InvalidInput(f"Tool {tool.spec.name} takes its arguments by name.")
        arguments = self._stored(kwargs, f"An argument of {tool.spec.name}")
        key = self._key("tool", tool.spec.name, kwargs)
        return self._ask(ToolCall(self._scope, key, tool, arguments, _PAUSES))

    @numbered
    async def _call_agent(self, agent: AgentRef, input: Any = None, *more: Any, **options: Any) -> Any:
        return await self._child(self._callee(agent, input, more, options), input, options)

    @numbered
    async def start(
        self, agent: AgentRef, input: Any = None, *more: Any, detach: bool = False, **options: Any
    ) -> "Handle":
        tool = self._callee(agent, input, more, options, detach)
        return await self._start(tool, input, options, detach)

    async def _start(
        self, tool: AgentTool, input: Any, options: Data, detach: bool, key: str | None = None
    ) -> "Handle":
        child = await self._child(tool, input, options, handle=True, detach=detach, key=key)
        if left := self._progress.children.left_behind.get(child):
            again = partial(self._start, tool, input, options, False, f"start:after:{child}")
            return StandIn(self, child, tool, left, again)
        handle = Handle(self, child, tool, detach)
        if child in self._progress.children.stopped_by_ending:
            handle._outcome()  # which continues the child now, though the body may not ask for a while
        return handle

    @unprofiled
    def _callee(
        self, agent: AgentRef, input: Any, more: Sequence[Any], options: Data, detach: bool = False
    ) -> AgentTool:
        """Check a call of another agent, and return that agent as a tool."""
        name = agent_name(agent)
        known = self._scope.services.agents.get(name)
        if known is None and not isinstance(agent, str):
            raise ConfigError(
                f"This runtime has no agent {name}. Add it to connect(agents=...), "
                f"or give its name, {name!r}, to leave it to another worker."
            )
        if more:
            raise InvalidInput(
                f"{name} takes one input, and was given {1 + len(more)}. Put them in one value, "
                "and give options such as thread= by name."
            )
        inheritance.check_options(self.caller, name, options, detach)
        check_is_registered(agent, known)
        if known and not self._values.fixes:  # otherwise the call validates it once, and no replay does
            known.admit(input)
        return AgentTool(name, known)

    @unprofiled
    def _child(
        self,
        tool: AgentTool,
        input: Any,
        options: Data,
        handle: bool = False,
        detach: bool = False,
        key: str | None = None,
    ) -> asyncio.Future[Any]:
        name = tool.spec.name
        check_steerable(tool.agent, options.get("busy"))
        arguments = self._stored({"input": input}, f"The input of {name}")
        where = {option: options[option] for option in ("id", "thread") if options.get(option)}
        if detach:
            kind = "detach"
        elif handle:
            kind = "start"
        else:
            kind = "child"
        key = key or self._key(kind, name, [input, where])
        return self._ask(
            ChildCall(self._scope, key, tool, arguments, options=options, handle=handle, detach=detach)
        )

    @numbered
    async def sleep(self, duration: Duration | datetime) -> None:
        key = self._replay.timer_key() if self._step is None else self._key("timer", "")
        if not isinstance(duration, datetime):
            await self._ask(Timer(self._scope, key, _seconds(duration, "The sleep")))
        elif duration.utcoffset() is None:
            raise InvalidInput(
                f"{duration} has no time zone, and workers may differ in theirs. Give it tzinfo=."
            )
        else:
            await self._ask(Timer(self._scope, key, until=duration.timestamp()))

    @numbered
    async def receive(self, name: str, type: Any = Any, *, timeout: Duration | None = None) -> Any:
        _check_type(type, "ctx.receive")
        limit = None if timeout is None else _seconds(timeout, "timeout")
        key = self._key("signal", checked_name(name, "A signal's name"))
        return await self._ask(Receive(self._scope, key, name, type, limit))

    @numbered
    async def ask(
        self, question: str, type: Any = str, *, to: str | None = None, timeout: Duration | None = None
    ) -> Any:
        if not isinstance(question, str):
            raise InvalidInput(f"The question is {question!r}. Give a string.")
        _check_type(type, "ctx.ask")
        limit = None if timeout is None else _seconds(timeout, "timeout")
        to = None if to is None else checked_addressee(to, "to=")
        key = self._key("question", "ask", question)
        return await self._ask(Question(self._scope, key, question, type, to, limit))

    @numbered
    async def publish(self, topic: str, payload: Any) -> int:
        stored = self._stored(payload, "The payload")
        key = self._key("publish", checked_name(topic, "The topic"), [payload])
        return int(await self._ask(Publish(self._scope, key, topic, stored)))

    def _value(self, name: str, make: Callable[[], Any]) -> Any:
        if answers := self._scope.services.recorded:
            make = partial(answers.drawn, self._scope.log, name, make)
        return self._replay.recorded_value(self._key("value", name), make)

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._value("now", self._scope.log.store.clock.now), UTC)

    def random(self) -> float:
        return float(self._value("random", random.SystemRandom().random))

    def uuid(self) -> uuid.UUID:
        return uuid.UUID(self._value("uuid", lambda: str(uuid.uuid4())))

    def usage(self) -> Usage:
        return rebuilt(Usage, self._value("usage", self._progress.usage))

    def patched(self, name: str) -> bool:
        mark = PATCH + checked_name(name, "A patch")
        if mark not in self._patches:
            applies = mark in self._progress.recorded_values or not self._replay.is_replaying
            self._patches[mark] = applies and self._replay.recorded_value(mark, lambda: True)
        return self._patches[mark]

    def restart(self, input: Any = None) -> NoReturn:
        self._replay.check_inside()
        agent = self._scope.agent
        stored = self._stored(input, "The input")
        if isinstance(agent, Workflow) and self._values.fixes:
            fixed = agent.fix(stored, self._codec)
            raise Restart({"input": fixed, "input_digest": self._codec.digest(stored)})
        agent.admit(input)
        raise Restart({"input": stored})


class Handle:
    """The kernel's `Child`."""

    def __init__(self, ctx: WorkflowContext, id: str, tool: AgentTool, detached: bool) -> None:
        self.id = id
        self._ctx = ctx
        self._tool = tool
        self._detached = detached
        self._result: asyncio.Future[Any] | None = None

    @numbered
    async def result(self) -> Any:
        if self._detached:
            raise InvalidInput(
                f"Run {self.id} is detached, so it cannot be awaited. Start it without detach=True."
            )
        return await asyncio.shield(self._outcome())

    def _outcome(self) -> asyncio.Future[Any]:
        if self._result is None:
            self._result = _optional(self._ctx._ask(ChildResult(self._ctx._scope, self.id, self._tool)))
        return self._result

    @numbered
    async def signal(self, name: str, value: Any = None) -> None:
        subject = SIGNAL + checked_name(name, "A signal's name")
        await self._send(subject, self._ctx._stored({"value": value}, "The signal"))

    @numbered
    async def cancel(self, reason: str = "") -> None:
        await self._send(CANCEL, {"reason": str(reason)})

    async def _send(self, subject: str, data: Data) -> None:
        key = self._ctx._counted(f"message:{self.id}:{subject}")
        await self._ctx._ask(ChildMessage(self._ctx._scope, key, self.id, subject, data, self._detached))


class StandIn(Handle):
    """In a rewind: the handle of a child of the original's, which had no outcome yet.

    The body keeps the old id, which kept calls may have used. A new child takes the old one's place, and is
    sent the same signals. One that the body had cancelled is not started again.
    """

    def __init__(
        self,
        ctx: WorkflowContext,
        id: str,
        tool: AgentTool,
        left: LeftBehind,
        start_again: Callable[[], Coroutine[Any, Any, Handle]],
    ) -> None:
        super().__init__(ctx, id, tool, detached=False)
        self._kept_messages = left["messages"]
        self._successor = None if left["cancelled"] else _optional(asyncio.create_task(start_again()))
        """It gives the new child's handle, once that child has had all the messages so far."""

    def _outcome(self) -> asyncio.Future[Any]:
        if self._result is None:
            self._result = _optional(asyncio.create_task(self._successors_result(self._successor)))
        return self._result

    async def _successors_result(self, successor: asyncio.Future[Handle] | None) -> Any:
        if successor is None:
            raise RunCancelled(self.id, "It had been cancelled when its parent was rewound.")
        return await (await successor).result()

    async def _send(self, subject: str, data: Data) -> None:
        if self._successor:
            self._successor = _optional(asyncio.create_task(self._pass_on(self._successor, subject, data)))
        if self._kept_messages:
            self._kept_messages -= 1
            await super()._send(subject, data)  # the log has its result, so nothing is sent
        elif self._successor:
            await asyncio.shield(self._successor)

    async def _pass_on(self, before: asyncio.Future[Handle], subject: str, data: Data) -> Handle:
        successor = await before
        await successor._send(subject, data)
        return successor


def _optional(future: asyncio.Future[Any]) -> asyncio.Future[Any]:
    """The body may never look at it, and a failure is then no cause for a warning."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


def _check_type(kind: Any, method: str) -> None:
    if not is_type(kind):
        raise InvalidInput(
            f"The second argument of {method} is the type to expect, and it got a value of type "
            f'{type(kind).__name__}. For choices, give Literal["a", "b"]. For a time limit, give timeout=.'
        )


def _seconds(duration: Duration, what: str) -> float:
    """A wait in seconds. A negative one counts as 0, as it may be what is left until a deadline."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    return 0 if isinstance(value, int | float) and value < 0 else seconds(duration, what)
