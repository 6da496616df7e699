"""A script in pydantic-monty, advanced from one wait for tools to the next."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from perdure.agents.values import resolved

MAX_PRINTED = 10_000
"""The characters that are kept from the end of a script's output, all of which the model reads."""
MAX_STEP = 4_000_000
"""The characters of JSON in a script's result, or in the arguments of the calls that it makes at once."""

Step = dict[str, Any]
"""What a script did next: `calls` to make, each as [id, name, arguments], or a `result` or an `error`."""
Answers = Mapping[int, Any]


@dataclass(frozen=True, slots=True)
class Limits:
    seconds: float
    memory: int
    calls: int


class Interpreter:
    """Runs one script. Between steps it holds only the script's state, so a waiting one has no process."""

    def __init__(self, code: str, limits: Limits, now: datetime, seed: float) -> None:
        self._code = code
        self._limits = limits
        self._policy: Any = {"datetime": now, "random_start": {"seed": seed}, "sleep": "call_host"}
        self._state: bytes | None = None
        self._unstarted: dict[int, list[Any]] = {}
        self._printed = ""

    async def advance(self, past: list[tuple[Answers, Step]], answers: Answers) -> Step:
        """The next step. If another process took the `past` ones, they are taken again first."""
        import pydantic_monty as monty

        seconds = self._limits.seconds
        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": seconds,
            "max_memory": self._limits.memory,
            # Looking up a name or the time suspends a script too, so it gets many more than its calls.
            "max_suspensions": 10 * self._limits.calls + 1000,
        }
        # Processor time, because a busy machine must not fail a script that an idle one would pass.
        clock: Any = "cpu" if sys.platform == "linux" else "wall"
        try:
            # The timeout is only for an interpreter that hangs, so it leaves room for a very busy machine.
            async with (
                monty.AsyncMonty(
                    max_processes=1, execution_clock=clock, request_timeout=10 * seconds + 60
                ) as pool,
                pool.checkout(script_name="script.py", limits=limits, os_policy=self._policy) as session,
            ):
                at: Any = None
                if self._state:
                    at = await session.load_snapshot(self._state, print_callback=self._print)
                to_repeat = [] if at else past
                for given, recorded in to_repeat:
                    at, step = await self._step(session, at, given)
                    if step != recorded:
                        return {"error": "After a restart the script took another path, so it was stopped."}
                at, step = await self._step(session, at, answers)
                if "calls" in step:
                    self._state = await resolved(at.dump())
                    return step
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            step = {"error": error.display()}
        except (monty.MontyError, _UnusableOutput) as error:
            step = {"error": str(error)}
        return {**step, "printed": self._printed}

    def _print(self, stream: str, text: str) -> None:
        self._printed = (self._printed + text)[-MAX_PRINTED:]

    async def _step(self, session: Any, at: Any, answers: Answers) -> tuple[Any, Step]:
        import pydantic_monty as monty

        at = await (at.resume(answers) if at else session.feed_start(self._code, print_callback=self._print))
        while not isinstance(at, monty.AsyncFutureSnapshot | monty.MontyComplete):
            if isinstance(at, monty.AsyncNameLookupSnapshot):
                at = await at.resume()
            elif not at.is_os_function:
                at = await at.resume(self._called(at))
            elif "sleep" in at.function_name:
                at = await at.resume({"exception": RuntimeError("A script cannot sleep.")})
            else:
                at = await at.resume_auto()
        if isinstance(at, monty.AsyncFutureSnapshot):
            due = [self._unstarted.pop(id) for id in sorted(at.pending_call_ids) if id in self._unstarted]
            return at, {"calls": _arguments(due)}
        if self._unstarted:
            name = next(iter(self._unstarted.values()))[1]
            raise _UnusableOutput(f"{name}() was not awaited, so it did not run. Write `await {name}(...)`.")
        return at, {"result": _plain(at.output, "The last expression")}

    def _called(self, at: Any) -> Any:
        name = at.function_name
        args = at.args
        if name == "call_tool" and args and isinstance(args[0], str):
            name = args[0]
            args = args[1:]
        if args:
            problem = (
                f"A tool takes its arguments by name: await {name}(arg=value). "
                f"If {name} is not one of your tools, it is not defined here."
            )
            return {"exception": TypeError(problem)}
        self._unstarted[at.call_id] = [at.call_id, name, at.kwargs]
        return {"future": ...}


class _UnusableOutput(Exception):
    """A script gave something that cannot be used. The message is for the model."""


def _arguments(calls: Any) -> Any:
    """The calls as JSON data, except that bytes stay bytes: as text they would be taken for base64."""
    return _with_bytes(calls, _plain(calls, "The arguments", "base64"))


def _with_bytes(value: Any, plain: Any) -> Any:
    if isinstance(value, dict) and len(value) == len(plain):
        return dict(zip(plain, map(_with_bytes, value.values(), plain.values()), strict=True))
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_with_bytes, value, plain))
    return value if isinstance(value, bytes) else plain


def _plain(value: Any, what: str, bytes_as: Literal["utf8", "base64"] = "utf8") -> Any:
    try:
        text = json.dumps(to_jsonable_python(value, bytes_mode=bytes_as))
    except (ValueError, TypeError, RecursionError) as error:
        raise _UnusableOutput(f"{what} must be strings, numbers, lists and dicts. {error}") from None
    if len(text) > MAX_STEP:
        raise _UnusableOutput(
            f"{what} took {len(text):,} characters, and the limit is {MAX_STEP:,}. Use less."
        )
    return json.loads(text)
