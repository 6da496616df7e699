"""The tool loop.

The prompt is a number N. A scripted model asks for `add(total, i)` for i in 1..N, one call a turn,
and then answers with the total. A step is one model call plus one tool call.
"""

import asyncio
import base64
import hashlib
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

Message = dict[str, Any]
Run = Callable[[str, str], Awaitable[str]]
"""From a run's id and its prompt to the final answer."""
Add = Callable[[int, int], Awaitable[str]]


@dataclass(frozen=True)
class Case:
    """`payload` is the bytes of padding in each tool result."""

    runs: int
    steps: int
    concurrency: int = 1
    payload: int = 0


CASES = {
    "single": Case(runs=3, steps=20),
    "throughput": Case(runs=200, steps=5, concurrency=50),
    # Long enough for the 10 ms ticks in which Linux counts CPU time.
    "cost": Case(runs=1000, steps=5, concurrency=50),
    # Equally many steps, so that the two differ only in the length of a run.
    "growth50": Case(runs=10, steps=50, payload=1024),
    "growth500": Case(runs=1, steps=500, payload=1024),
}
WARM_UP_STEPS = 5
JOURNAL = os.environ.get("BENCHMARK_JOURNAL")
"""In a trial of `kill -9`, the file to which the tool's side effect goes."""


def note(event: str) -> None:
    assert JOURNAL
    with open(JOURNAL, "a") as journal:
        journal.write(f"{event} {os.getpid()} {time.time()}\n")


@dataclass(frozen=True)
class Sample:
    """`database` is a PostgreSQL URL or the path of a SQLite file."""

    case: Case
    backend: str
    variant: str
    database: str

    @property
    def url(self) -> str:
        return {"memory": "memory://", "sqlite": f"sqlite:///{self.database}"}.get(
            self.backend, self.database
        )


@dataclass(frozen=True)
class Move:
    """The final answer if there is one, or else a call of `add`."""

    answer: str | None
    arguments: dict[str, int]

    @property
    def call_id(self) -> str:
        return f"call_{self.arguments['b']}"


def decide(prompt: str, messages: int, last: str) -> Move:
    """The scripted model. It needs only the first message, the last and their number."""
    done = messages // 2
    total = int(last.partition("|")[0]) if done else 0
    return Move(str(total) if done >= int(prompt) else None, {"a": total, "b": done + 1})


def adder(payload: int) -> Add:
    async def add(a: int, b: int) -> str:
        """Add two integers."""
        # Distinct, random-looking padding, so that compression cannot hide growth.
        noise = hashlib.shake_128(str(b).encode()).digest(payload * 3 // 4)
        return f"{a + b}|{base64.b64encode(noise).decode()}"

    async def add_and_hang(a: int, b: int) -> str:
        note("effect")
        await asyncio.Event().wait()
        return await add(a, b)

    return wraps(add)(add_and_hang) if JOURNAL else add


async def model(messages: list[Message]) -> Message:
    """The scripted model over plain dicts."""
    move = decide(messages[0]["content"], len(messages), messages[-1]["content"])
    if move.answer is not None:
        return {"role": "assistant", "content": move.answer}
    return {"role": "assistant", "id": move.call_id, "tool": "add", "arguments": move.arguments}


async def tool_loop(prompt: str, call_model: Callable[[list[Message]], Awaitable[Message]], add: Add) -> str:
    """The agent loop, for engines that have no agent layer."""
    messages: list[Message] = [{"role": "user", "content": prompt}]
    while "tool" in (reply := await call_model(messages)):
        result = await add(reply["arguments"]["a"], reply["arguments"]["b"])
        messages += [reply, {"role": "tool", "id": reply["id"], "content": result}]
    return str(reply["content"])
