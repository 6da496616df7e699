"""`crash_test`: a worker dies at each point of a run in turn, and the user's check judges the outcome."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, Unpack, overload

from perdure.agents.values import resolved
from perdure.fabric.commands.settle import Request
from perdure.kernel.agent.protocol import AgentProtocol, TypedAgent
from perdure.kernel.agent.starting import StartOptions
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.options import choice
from perdure.kernel.runtime.records import Status
from perdure.testing.crashes.calling import Points, run_blocking
from perdure.testing.crashes.crash_points import RAISES, CrashPoints
from perdure.testing.crashes.person import SimulatedPerson
from perdure.testing.crashes.trial import Case, Failure, Trial

__tracebackhide__ = True

In = TypeVar("In")

MAX_POINTS = 2000
"""The most points of a run. Each costs a whole run, so the time grows with the square of their number."""
TRIES = 3
"""The trials that a point gets to be reached, since real time can vary a run's path."""

_AFTER_AN_ERROR = (
    " A call that raises may have taken effect, so do not do its work another way. Call it again with equal "
    "arguments, which settles it first, or let the run fail. If this outcome is right, have check allow for "
    "`outcome.raised`."
)


@dataclass(frozen=True, slots=True)
class TrialOutcome:
    """What `check` is given. `deps` is what `setup` made for this trial.

    `raised` says that a `once` tool was made to raise after its effect, so the run may have gone another way.
    """

    output: Any
    deps: Any
    raised: bool = False


class _Options(StartOptions, total=False):
    setup: Callable[[], Any] | None
    agents: Iterable[AgentProtocol[Any]]
    approve: bool | Callable[[Request], Any] | None
    answer: Any
    resolve: str | tuple[str, Any] | Callable[[Request], Any] | None
    signals: Mapping[str, Any] | None
    status: Status | str


@overload
def crash_test(
    agent: TypedAgent[Any, In],
    input: In,
    *,
    check: Callable[[TrialOutcome], Any],
    **options: Unpack[_Options],
) -> Points: ...
@overload
def crash_test(
    agent: TypedAgent[Any, None],
    input: None = None,
    *,
    check: Callable[[TrialOutcome], Any],
    setup: Callable[[], Any] | None = None,
    agents: Iterable[AgentProtocol[Any]] = (),
    approve: bool | Callable[[Request], Any] | None = True,
    answer: Any = None,
    resolve: str | tuple[str, Any] | Callable[[Request], Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    status: Status | str = "completed",
    **options: Unpack[StartOptions],
) -> Points: ...
def crash_test(
    agent: AgentProtocol[Any],
    input: Any = None,
    *,
    check: Callable[[TrialOutcome], Any],
    setup: Callable[[], Any] | None = None,
    agents: Iterable[AgentProtocol[Any]] = (),
    approve: bool | Callable[[Request], Any] | None = True,
    answer: Any = None,
    resolve: str | tuple[str, Any] | Callable[[Request], Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    status: Status | str = "completed",
    **options: Unpack[StartOptions],
) -> Points:
    """Kill the worker before and after each commit, model call and tool call, one trial for each.

    Further trials make each call of a `once` tool raise after its effect, and resume the run if it fails.

    Gives the points that were tried, or raises an `AssertionError` that names the first to fail.
    In async code the trials have a thread and a loop of their own, and `await` is optional.

    Args:
        check: Judges each trial's `TrialOutcome`, by raising or by returning something false other than None.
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
    _check_options(options)
    if not (ending := choice(Status, status, "status", ConfigError)).ended:
        endings = ", ".join(repr(each.value) for each in Status if each.ended)
        raise ConfigError(f"status is {ending.value!r}, and each trial must end. Use one of {endings}.")
    case = Case(
        agent=agent,
        input=input,
        agents=list(agents),
        signals=signals or {},
        person=SimulatedPerson(approve, answer, resolve),
        options=options,
    )
    series = _Series(case, check, setup, ending)
    try:
        points = run_blocking(series.run())
    except (AssertionError, ConfigError) as error:
        # The frames so far are asyncio's and ours. The user's are in the cause.
        raise error.with_traceback(None) from error.__cause__
    for caveat in dict.fromkeys(series.caveats):
        warnings.warn(caveat, stacklevel=2)
    return Points(points)


def _check_options(options: Mapping[str, Any]) -> None:
    own = inspect.signature(crash_test).parameters.values()
    known = [*(each.name for each in own if each.kind is each.KEYWORD_ONLY), *StartOptions.__annotations__]
    for name in options:
        if name == "deps":
            raise ConfigError("crash_test has no option deps. Give setup=, a function that makes them.")
        if name not in known:
            raise ConfigError(f"crash_test has no option {name}. The options are: {', '.join(known)}.")


@dataclass(frozen=True)
class _Series:
    """All the trials of one `crash_test`: two with no crash, which find the points, and then one for each."""

    case: Case
    check: Callable[[TrialOutcome], Any]
    setup: Callable[[], Any] | None
    status: Status
    caveats: list[str] = field(default_factory=list)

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
        return [point for point in points if await self._kill(point)]

    async def _kill(self, point: str) -> bool:
        """Run the trial for one point. Gives False if the point is a commit that no trial reached."""
        headline = (
            f"It fails with {point}."
            if point.startswith(RAISES)
            else f"It fails when the worker is killed {point}."
        )
        for _ in range(TRIES):
            if point in await self._trial(point, headline):
                return True
        never = (
            f"There was never {point}" if point.startswith(RAISES) else f"The worker was never killed {point}"
        )
        missed = f"{never}: {TRIES} trials did not reach that point."
        # Real time decides whether a run parks, and so whether some commits happen at all.
        if not point.startswith(("before committing ", "after committing ")):
            raise AssertionError(f"{missed} Make each trial take the same path, and reset state in setup=.")
        self.caveats.append(missed)
        return False

    async def _trial(self, point: str | None, headline: str) -> list[str]:
        """Run and judge one trial, and give the points that it passed.

        `headline` begins a failure's report.
        """
        crash_points = CrashPoints(point)
        async with AsyncExitStack() as stack:
            deps = await self._set_up(stack)
            trial = Trial(self.case, crash_points, deps)
            try:
                await self._judge(*await trial.play(), deps, crash_points.raised)
            except ConfigError:
                raise
            except Exception as error:
                advice = _advice(crash_points) if point else ""
                cause = None if isinstance(error, Failure) else error
                what = f"{type(error).__name__}: {error}" if cause else str(error)
                report = [headline + advice, *trial.guesses, what, *trial.failures]
                raise AssertionError("\n".join(report)) from cause
            except BaseException as error:  # as from pytest.fail
                error.add_note("\n".join([headline, *trial.guesses, *trial.failures]))
                raise
        if not point:
            self.caveats.extend(f"With no crash at all: {failure}" for failure in trial.errors)
        return crash_points.passed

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

    async def _judge(self, status: str, reason: str, output: Any, deps: Any, raised: bool) -> None:
        if raised and status == Status.FAILED and status != self.status:
            return  # it has given up, as a saga does, and `check` knows nothing of that ending
        if status != self.status:
            raise Failure(f"The run's status is {status}, not {self.status}. {reason}".strip())
        outcome = TrialOutcome(output, deps, raised)
        verdict = await resolved(self.check(outcome))
        if verdict is not None and not verdict:
            raise Failure(f"check returned {verdict!r} for {repr(outcome)[:2000]}")
        if isinstance(verdict, Iterable):
            raise ConfigError(
                f"check returned {repr(verdict)[:200]}, which is true whatever it holds. "
                "Return a bool, or use assert."
            )


def _advice(crash_points: CrashPoints) -> str:
    if crash_points.raised:
        return _AFTER_AN_ERROR
    if not (repeated := crash_points.repeated()):
        return ""
    return (
        f" A call of {' and of '.join(repeated)} ran again. If that does harm, declare the tool "
        'effect="once", or have it use ctx.idempotency_key; if it is "once", check what settled its doubt.'
    )
