"""The points at which a worker can die, and what it had done by then."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, cast

from perdure.fabric.services import ToolWrapper
from perdure.kernel.agent.extensions import Middleware
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.llm.client import LLMRequest, LLMResponse
from perdure.kernel.runtime.backend import Backend, Claim, Lease
from perdure.kernel.runtime.commit import Commit, Verdict
from perdure.kernel.tools.tool import Effect, Tool, ToolContext

__tracebackhide__ = True

GRACE_SECONDS = 5
"""How long calls in flight at a death get to finish, as a request on the wire would. Fakes need far less."""


RAISES = "an error from tool "
"""The prefix of the points at which no worker dies, and a `once` tool raises after its effect."""


class RaisedAfterEffect(Exception):
    """Stands for any error that the runtime has never heard of, such as a bug behind a payment."""


@dataclass
class Call:
    """One attempt of a tool, as the outside world saw it."""

    ended: bool = False
    result: Any = None
    error: Exception | None = None


class CrashPoints(Middleware, ToolWrapper):
    """Counts the points that a worker passes. From `target` on, the worker does and writes nothing more.

    A point is named for what happens there, not for its place in line, because real time decides which
    events share a commit.
    """

    live_text = True

    def __init__(self, target: str | None) -> None:
        self.target = target
        self.passed: list[str] = []
        self.calls: dict[tuple[str, int], Call] = {}
        """Each attempt of a tool, by idempotency key and attempt."""
        self.invoked: Counter[tuple[str, str]] = Counter()
        """How often each call ran, by tool and idempotency key."""
        self.dead = asyncio.Event()
        self.raised = False
        self.hidden: dict[tuple[str, int], Any] = {}
        """The result of the attempt that was made to raise."""
        self._seen: Counter[str] = Counter()
        self._in_flight: set[asyncio.Future[None]] = set()

    async def _pass(self, *places: str) -> None:
        """Record that the worker has come to these places. If it is dead by then, never return."""
        if places and not self.dead.is_set():
            points = []
            for place in places:
                self._seen[place] += 1
                points.append(f"{place} #{self._seen[place]}")
            self.passed.append(self.target if self.target in points else points[-1])
            if self.target in points:
                self.dead.set()
        if self.dead.is_set():
            await asyncio.Future()

    async def wait_for_calls(self) -> None:
        """Let the calls in flight finish, or a tool's thread could disturb a later trial."""
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=GRACE_SECONDS)

    async def model(
        self, meta: RunMeta, request: LLMRequest, call: Callable[[LLMRequest], Awaitable[LLMResponse]]
    ) -> LLMResponse:
        await self._pass(f"before {meta.agent}'s model call")
        response = await call(request)
        await self._pass(f"after {meta.agent}'s model call")
        return response

    async def tool(
        self,
        ctx: ToolContext[Any],
        name: str,
        arguments: Mapping[str, Any],
        call: Callable[[Mapping[str, Any]], Awaitable[Any]],
    ) -> Any:
        await self._pass(f"before tool {name}")
        seen = self.calls[ctx.idempotency_key, ctx.attempt] = Call()
        self.invoked[name, ctx.idempotency_key] += 1
        self._in_flight.add(finished := asyncio.get_running_loop().create_future())
        try:
            seen.result = await call(arguments)
        except Exception as error:
            seen.error = error
        finally:
            self._in_flight.discard(finished)
            finished.set_result(None)
        seen.ended = True
        await self._pass(f"after tool {name}")
        if seen.error:
            raise seen.error
        return seen.result

    def wrap(self, tool: Tool) -> Tool:
        return cast(Tool, _FailingOnce(tool, self)) if tool.rules.effect is Effect.ONCE else tool

    def took_effect(self, ctx: ToolContext[Any], name: str, result: Any) -> None:
        """A `once` tool has returned. Raises if this is the trial's point."""
        self._seen[RAISES + name] += 1
        point = f"{RAISES}{name} after its effect #{self._seen[RAISES + name]}"
        self.passed.append(point)
        if point == self.target:
            self.raised = True
            self.hidden[ctx.idempotency_key, ctx.attempt] = result
            raise RaisedAfterEffect(f"crash_test made {name} raise after its effect.")

    def view_of(self, backend: Backend) -> Backend:
        """The backend as the worker sees it: the same data, with a point before and after each commit."""

        async def commit(commits: Sequence[Commit]) -> Sequence[Verdict]:
            verdicts: list[Verdict] = []
            for each in commits:
                await self._pass(*(f"before committing {what}" for what in _contents(each)))
                verdicts += await backend.commit([each])
                await self._pass(*(f"after committing {what}" for what in _contents(each)))
            return verdicts

        async def claim(claim: Claim) -> Sequence[Lease]:
            return () if self.dead.is_set() else await backend.scheduler.claim(claim)

        view = copy(backend)
        scheduler = copy(backend.scheduler)
        vars(scheduler).update(claim=claim)
        vars(view).update(commit=commit, scheduler=scheduler)
        return view

    def repeated(self) -> list[str]:
        """The tools of which some call ran more than once."""
        return sorted({tool for (tool, _), times in self.invoked.items() if times > 1})


class _FailingOnce:
    """A `once` tool that can be made to raise. No request is ever on its way here, so it needs no `quiet`."""

    def __init__(self, tool: Tool, crash_points: CrashPoints) -> None:
        self._tool = tool
        self._crash_points = crash_points
        self.rules = replace(tool.rules, quiet=0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        result = await self._tool.invoke(ctx, arguments)
        self._crash_points.took_effect(ctx, self._tool.spec.name, result)
        return result


def _contents(commit: Commit) -> list[str]:
    return [
        *([f"the status {commit.next.status}"] if commit.next else ()),
        *("a message" for _ in commit.deliver),
        *(f"the start of {run.agent}" for run in commit.start),
        *(str(event.kind) for event in commit.events),
    ]
