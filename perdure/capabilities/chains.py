"""`Chains`: the model writes one script that calls many tools."""

import asyncio
import importlib.util
from collections import Counter
from functools import partial
from typing import Any, cast

from perdure.agents.script import ScriptTools, ScriptWorkflow
from perdure.capabilities.interpreter import Answers, Interpreter, Limits, Step
from perdure.kernel.agent.extensions import Augment
from perdure.kernel.agent.protocol import Context
from perdure.kernel.core.errors import ConfigError, InvalidInput, RunCancelled, RunFailed, Stopped, ToolFailed
from perdure.kernel.core.options import Duration, whole
from perdure.kernel.core.options import seconds as checked_seconds

MAX_CODE = 100_000
"""In characters, which is more than a model writes in one reply."""
MAX_TRACEBACK = 4000
"""The characters that the model is shown from the end of an error, where its cause is."""

_DESCRIPTION = """Run a Python script that calls your other tools, to loop over them or combine their results.
Write `await tool_name(arg=value)`, with arguments by name, or `await call_tool("tool-name", arg=value)`.
After `import asyncio`, `asyncio.gather` makes calls at once.
Results are JSON data, and a failed call raises RuntimeError.
You get back only the last expression and what is printed. There are no files, network, sleep or packages,
and nothing is kept between scripts. One script may make {calls} calls and compute for {seconds:g} seconds."""


class Chains(Augment):
    """Adds `run_script`. A script is a child run, so each of its calls is gated and recorded.

    Args:
        seconds: How long one script may compute. Waiting for tools and people does not count.
        memory: The bytes that it may hold.
        calls: How many tool calls it may make.
    """

    def __init__(self, *, seconds: Duration = 10, memory: int = 64 * 2**20, calls: int = 1000) -> None:
        limits = Limits(
            checked_seconds(seconds, "Chains(seconds=)", ConfigError),
            whole(memory, "Chains(memory=)", 2**20, 2**34, ConfigError),
            whole(calls, "Chains(calls=)", 1, 10**5, ConfigError),
        )
        self._limits = limits
        if not limits.seconds:
            raise ConfigError("Chains(seconds=) is 0, so no script could run. Give more.")
        about = _DESCRIPTION.format(calls=limits.calls, seconds=limits.seconds)
        self.tools = [ScriptWorkflow(self._run, name="run_script", description=about, trust="public")]

    async def start(self) -> None:
        """Raises `ConfigError` if the `chains` extra is not installed."""
        if importlib.util.find_spec("pydantic_monty") is None:
            raise ConfigError("It needs the package pydantic-monty. Install Perdure with its [chains] extra.")

    async def _run(self, ctx: Context, code: str) -> Any:
        if len(code) > MAX_CODE:
            raise Stopped(f"A script may have {MAX_CODE:,} characters. Send a shorter one.", "script_failed")
        return await _Script(cast(ScriptTools, ctx), code, self._limits).run()


class _Script:
    """The interpreter's steps are recorded, so a replay of this body runs none of the model's code."""

    def __init__(self, ctx: ScriptTools, code: str, limits: Limits) -> None:
        self._ctx = ctx
        self._limit = limits.calls
        self._interpreter = Interpreter(code, limits, ctx.now(), ctx.random())
        self._running: dict[int, asyncio.Task[Any]] = {}
        self._begun = Counter[str]()
        self._completed = Counter[str]()
        self._failed = Counter[str]()

    async def run(self) -> Any:
        past: list[tuple[Answers, Step]] = []
        answers: Answers = {}
        while "calls" in (step := await self._ctx.compute(partial(self._interpreter.advance, past, answers))):
            past.append((answers, step))
            if self._begun.total() + len(step["calls"]) > self._limit:
                raise self._failure({"error": f"A script may make {self._limit} calls. Split the work."})
            for id, name, arguments in step["calls"]:
                self._begun[name] += 1
                self._running[id] = asyncio.create_task(self._call(name, arguments))
            if not self._running:
                raise self._failure({"error": "The script waits for something that will never come."})
            await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)
            done = [id for id, task in self._running.items() if task.done()]
            answers = {id: self._running.pop(id).result() for id in done}
        if "error" in step:
            raise self._failure(step)
        return step if step["printed"] else step["result"]

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        known = self._ctx.tool_names()
        tool = name if name in known else next((n for n in known if n.replace("-", "_") == name), name)
        try:
            result = await self._ctx.use(tool, arguments)
        except (ToolFailed, RunFailed, RunCancelled, InvalidInput) as error:
            self._failed[name] += 1
            return {"exc_type": "RuntimeError", "message": str(error)}
        self._completed[name] += 1
        return {"return_value": result}

    def _failure(self, step: Step) -> Stopped:
        """The error for a failed script. It lists the calls made, so that the next does not repeat them."""
        lines = [step["error"][-MAX_TRACEBACK:]]
        for label, calls in [
            ("These calls completed, and are not undone", self._completed),
            (
                "These calls were under way, and may have taken effect",
                self._begun - self._completed - self._failed,
            ),
        ]:
            if calls:
                lines.append(f"{label}: {', '.join(f'{name} ({n})' for name, n in calls.items())}.")
        if printed := step.get("printed"):
            lines.append(f"Printed:\n{printed[-MAX_TRACEBACK // 2 :]}")
        return Stopped("\n".join(lines), "script_failed")
