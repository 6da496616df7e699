"""Whether today's code can continue the runs that are stored."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from perdure.agents.registry import registered
from perdure.fabric.engine.driver import Driver
from perdure.fabric.engine.replay import Diverged
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.writer import RunLog, read_journal
from perdure.fabric.run import Run
from perdure.fabric.runtime import Runtime
from perdure.fabric.services import Services
from perdure.fabric.states import UNFINISHED
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.records import RunRecord


async def check_replay(source: Run[Any] | Runtime, /, *agents: AgentProtocol[Any]) -> int:
    """Replay a run, or a tenant's unfinished runs, against today's code, and give their number.

    `agents` take the place of the runtime's own. Nothing is performed or written, so this can look at a
    production database before a deploy. Raises `AssertionError`, naming each run that would be blocked.
    """
    known = {**source._services.agents, **registered(agents, complete=False)}
    services = replace(source._services, agents=known)
    problems = []
    checked = 0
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
    store = source._store
    tenant = source._tenant
    after = None
    if isinstance(source, Run):
        yield await store.run(tenant, source.id)
        return
    while page := await store.runs.find(tenant, statuses=UNFINISHED, after=after, limit=500):
        for run in page:
            yield run
        after = page[-1].id


async def _divergence(services: Services, run: RunRecord) -> str | None:
    store = services.store
    journal = await read_journal(store, run)
    log = RunLog(store, run, journal, Mailbox(store, run))
    driver = Driver(RunScope(services, log, None, lease_unbroken_since=lambda since: False))
    try:
        await driver.catch_up(journal.events)
    except Diverged as error:
        return str(error)
    finally:
        driver.drop()
    return None
