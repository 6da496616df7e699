"""The application's tools. They act on an outside ledger, and fail in the ways that real ones do."""

import asyncio
import sys

from perdure import Approval, NotExecuted, ToolContext, tool
from tests.simulation.loop import PROCESS

QUIET = 0.6
"""A request that is held up lands within this many seconds of being sent."""


class Unheard(Exception):
    """A class that the engine cannot know."""


class BadGateway(Exception):
    status_code = 502


async def _raises(error):
    raise error


async def _wraps(cause):
    raise ValueError("The order went wrong.") from cause


async def _misreads():
    int("a reply")  # a ValueError, but no correction


async def _exits():
    sys.exit(1)


ERRORS = {
    "unknown error": [
        lambda: _raises(Unheard("Something went wrong.")),
        lambda: _raises(KeyError("receipt")),
        lambda: _wraps(Unheard()),
        lambda: _wraps(NotExecuted("It is about another request.")),
        lambda: asyncio.create_task(_exits()),
        _misreads,
    ],
    "lost tool reply": [
        lambda: _raises(ConnectionResetError("The tool's reply was lost.")),
        lambda: _raises(BadGateway()),
        lambda: _wraps(TimeoutError()),
    ],
}
"""What a tool may raise whether or not it has taken effect."""

RAISED = {
    "BadGateway",
    "ConnectionResetError",
    "KeyError",
    "NotExecuted",
    "ToolExited",
    "Unheard",
    "ValueError",
}


async def _fail(world):
    world.fault(kind := world.rng.choice(["unknown error", "unknown error", "lost tool reply"]))
    await world.rng.choice(ERRORS[kind])()


async def _once(ctx: ToolContext, label: str) -> str:
    process = PROCESS.get()
    world = process.world
    attempt = world.checks.tool_begins(ctx, label, once=True)
    await process.passing(2)
    await process.may_stall()
    if attempt in world.voided:
        raise NotExecuted("That attempt was called off.")
    if world.strikes("tool", 0.2):
        world.fault("refusal")
        raise world.rng.choice([NotExecuted, ValueError])("Not like that.")
    if world.strikes("tool", 0.3):
        await _fail(world)
    if world.strikes("tool", 0.8):
        world.fault("late request")
        world.take_effect_later(attempt, label)
        await process.passing(2)
        await _fail(world)
    world.checks.takes_effect(attempt, label)
    await process.passing(2)
    if world.strikes("tool", 1):
        await _fail(world)
    return label


async def _look_up(ctx, label):
    """It calls nothing off, and cannot see a request that is still on its way."""
    process = PROCESS.get()
    await process.passing()
    found = label in process.world.checks.effects.values()
    process.world.note("look-up", label, found)
    await process.passing()
    if not found:
        raise NotExecuted
    return label


pay = tool(name="pay", reconcile=_look_up, quiet=QUIET)(_once)
send = tool(name="send")(_once)
guarded = tool(name="guarded", approval=Approval(timeout=1.5))(_once)


@tool(effect="idempotent")
async def put(ctx: ToolContext, label: str) -> str:
    process = PROCESS.get()
    process.world.checks.tool_begins(ctx, label, once=False)
    await process.passing(2)
    process.world.checks.stores(label)
    await process.passing()
    return label


@tool(effect="read")
async def look(label: str) -> float:
    await PROCESS.get().passing(2)
    return PROCESS.get().world.rng.random()


@tool(effect="read")
async def flaky(ctx: ToolContext) -> None:
    if ctx.attempt == 1:
        raise ValueError("not yet")


ONCE = {"pay": pay, "send": send, "guarded": guarded}
BY_NAME = {**ONCE, "put": put, "look": look}


def deed(label):
    """The part of a label that names its place in the plan. A deed must take effect only once."""
    return label.partition("/")[0]
