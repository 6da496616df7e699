"""`crash_test`: a worker dies at each point of a run in turn, and the user's check judges the outcome."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, Unpack

from perdure.agents.values import resolved
from perdure.fabric.requests import Request
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.agent.starting import StartOptions
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.options import choice
from perdure.kernel.runtime.records import Status
from perdure.testing.crashes.fuse import Fuse
from perdure.testing.crashes.person import Person
from perdure.testing.crashes.trial import Case, Trial

MAX_POINTS = 2000
"""Each point costs a whole run, so the time grows with the square of their number."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What `check` is given. `deps` is what `setup` made for this trial."""

    output: Any
    deps: Any


def crash_test(
    agent: AgentProtocol[Any],
    input: Any = None,
    *,
    check: Callable[[Outcome], Any],
    setup: Callable[[], Any] | None = None,
    agents: Iterable[AgentProtocol[Any]] = (),
    approve: bool | Callable[[Request], Any] | None = True,
    answer: Any = None,
    resolve: str | tuple[str, Any] | Callable[[Request], Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    status: Status | str = "completed",
    **options: Unpack[StartOptions],
) -> Any:
    """Kill the worker before and after each commit, model call and tool call, one trial for each.

    Gives the points at which it was killed, or raises an `AssertionError` that names the first to fail.
    In async code, await it.

    Args:
        check: Judges each trial's `Outcome`, by raising or by returning something false other than None.
        setup: Makes or resets the outside state before each trial. Tools get its value as `ctx.deps`.
            It may yield that value, and clean up afterwards.
        agents: Those that a workflow calls.
        approve: The decision on each approval, or a function of the request. None lets it expire.
        answer: Likewise for questions.
        resolve: Likewise for doubts: "retry", "failed" or ("done", result). By default, the truth.
        signals: Values by name, which are sent to the run as it starts.
        status: How the run must end.
    """
    if not callable(check) or not (setup is None or callable(setup)):
        raise ConfigError("check= and setup= are called for each trial. Give functions, not their results.")
    case = Case(
        agent=agent,
        input=input,
        agents=list(agents),
        signals=signals or {},
        person=Person(approve, answer, resolve),
        options=options,
    )
    series = _Series(case, check, setup, choice(Status, status, "status", ConfigError))
    return series.run() if asyncio._get_running_loop() else asyncio.run(series.run())


@dataclass(frozen=True)
class _Series:
    case: Case
    check: Callable[[Outcome], Any]
    setup: Callable[[], Any] | None
    status: Status

    async def run(self) -> list[str]:
        points = await self._trial(None, "It fails with no crash at all.")
        if len(points) > MAX_POINTS:
            raise ConfigError(
                f"The run has {len(points):,} points, and the most is {MAX_POINTS:,}. Give a smaller input."
            )
        # Or state that is left over would be blamed on the first crash.
        points += await self._trial(
            None,
            "It passes once, and fails the second time with no crash. Reset the outside state in setup=.",
        )
        # A fault that shows at many points is easiest to understand at its tool's.
        points = sorted(dict.fromkeys(points), key=lambda point: not point.startswith("after tool "))
        return [
            point
            for point in points
            if point in await self._trial(point, f"It fails when the worker is killed {point}.")
        ]

    async def _trial(self, point: str | None, headline: str) -> list[str]:
        fuse = Fuse(point)
        async with AsyncExitStack() as stack:
            deps = await self._set_up(stack)
            try:
                await self._judge(*await Trial(self.case, fuse, deps).play(), deps)
            except ConfigError:
                raise
            except Exception as error:
                advice = _advice(fuse.repeated()) if point else ""
                raise AssertionError(f"{headline}{advice}\n{type(error).__name__}: {error}") from error
            except BaseException as error:  # as from pytest.fail
                error.add_note(headline)
                raise
        return fuse.passed

    async def _set_up(self, stack: AsyncExitStack) -> Any:
        # Clean-up gets no exception thrown in, so that it runs after a failure too, as a fixture's does.
        if inspect.isasyncgenfunction(self.setup):
            later = asynccontextmanager(self.setup)()
            deps = await later.__aenter__()
            stack.push_async_callback(later.__aexit__, None, None, None)
        elif inspect.isgeneratorfunction(self.setup):
            manager = contextmanager(self.setup)()
            deps = manager.__enter__()
            stack.callback(manager.__exit__, None, None, None)
        else:
            deps = await resolved(self.setup()) if self.setup else None
        return deps

    async def _judge(self, status: str, reason: str, output: Any, deps: Any) -> None:
        if status != self.status:
            raise AssertionError(f"The run's status is {status}, not {self.status}. {reason}".strip())
        outcome = Outcome(output, deps)
        verdict = await resolved(self.check(outcome))
        if verdict is not None and not verdict:
            raise AssertionError(f"check returned {verdict!r} for {repr(outcome)[:2000]}")


def _advice(repeated: list[str]) -> str:
    if not repeated:
        return ""
    return (
        f" A call of {' and of '.join(repeated)} ran again. If that does harm, declare the tool "
        'effect="once", or have it use ctx.idempotency_key; if it is "once", check what settled its doubt.'
    )
