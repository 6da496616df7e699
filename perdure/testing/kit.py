"""Helpers for tests of agents and workflows."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.registry import registered
from perdure.agents.router import Model, names_in
from perdure.agents.tool import FunctionTool, is_async
from perdure.agents.workflow import Workflow
from perdure.fabric.dispatch.control import UNFINISHED
from perdure.fabric.dispatch.services import Services
from perdure.fabric.engine.execution import Execution
from perdure.fabric.engine.replay import Diverged
from perdure.fabric.log.patience import PATIENCE
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.run import Run
from perdure.fabric.runtime import Runtime
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.records import RunRecord


async def settle(rt: Runtime, *, timeout: float = 60) -> None:
    """Wait until every run has ended, or waits for a time, a message or a person."""
    worker = rt._worker
    if worker is None:
        raise ConfigError("settle() needs a worker, and this runtime has none. Connect without worker=False.")
    try:
        async with asyncio.timeout(timeout):
            # Twice, because another worker may wake a run between our claim and our look at its leases.
            while not (await worker.is_idle() and await worker.is_idle()):
                await asyncio.sleep(0.002)
    except TimeoutError:
        raise TimeoutError(
            f"Runs are still executing after {timeout:g} s. Is a tool or model waiting for the test?"
        ) from None


@contextmanager
def override(
    target: Any, *, model: Model | None = None, fn: Callable[..., Any] | None = None
) -> Iterator[None]:
    """Inside the block, give an agent another `model`, or a tool or workflow another `fn`.

    Enter it before `connect`, and an agent needs no key for its real model. A tool keeps its rules.
    """
    changes: dict[str, Any]
    if isinstance(target, Agent) and model is not None and fn is None:
        changes = {
            "model": model,
            "profile": replace(target.profile, models=names_in(model)),
        }
    elif isinstance(target, FunctionTool) and fn is not None and model is None:
        changes = {"fn": fn, "rules": replace(target.rules, blocking=not is_async(fn))}
    elif isinstance(target, Workflow) and fn is not None and model is None:
        changes = {"fn": fn}
    else:
        raise ConfigError(
            f"{target!r} cannot be overridden so. Give an agent model=, or a @tool or @workflow fn=."
        )
    before = {name: getattr(target, name) for name in changes}
    vars(target).update(changes)
    try:
        yield
    finally:
        vars(target).update(before)


async def check_replay(source: Run[Any] | Runtime, *agents: AgentProtocol[Any]) -> int:
    """Replay a run, or a tenant's unfinished runs, against today's code, and give their number.

    `agents` take the place of the runtime's own. Nothing is performed or written, so this can look at a
    production database before a deploy. Raises `AssertionError`, naming each run that would be blocked.
    """
    known = {**source._services.agents, **registered(agents, complete=False)}
    services, problems, checked = replace(source._services, agents=known), [], 0
    async for run in _runs(source):
        if run.agent in known:
            checked += 1
            if problem := await _divergence(services, run):
                problems.append(f"Run {run.id} of {run.agent} would be blocked: {problem}.")
        elif isinstance(source, Run):
            raise ConfigError(f"Run {run.id} is of the agent {run.agent}. Give that agent to check_replay.")
    if problems:
        raise AssertionError("\n".join(problems))
    return checked


async def _runs(source: Run[Any] | Runtime) -> AsyncIterator[RunRecord]:
    store, tenant, after = source._store, source._tenant, None
    if isinstance(source, Run):
        yield await store.run(tenant, source.id)
        return
    find = store.backend.runs.find
    while page := await store.ask(lambda: find(tenant, statuses=UNFINISHED, after=after, limit=500)):  # noqa: B023
        for run in page:
            yield run
        after = page[-1].id


async def _divergence(services: Services, run: RunRecord) -> str | None:
    log = RunLog(services.store, run, PATIENCE)
    await log.load()
    execution = Execution(services, log)
    try:
        await execution.catch_up()
    except Diverged as error:
        return str(error)
    finally:
        execution.drop()
    return None
