"""Whether this process's code can continue the runs that are stored. Nothing is performed or written."""

from collections import Counter
from dataclasses import dataclass, field

from perdure.fabric.engine.driver import Driver
from perdure.fabric.engine.replay import Diverged
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.writer import RunLog, read_journal
from perdure.fabric.services import Services
from perdure.fabric.states import UNFINISHED
from perdure.fabric.views.all_runs import runs_with
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.records import RunRecord


@dataclass(frozen=True)
class Divergence:
    """A run that this code would block."""

    tenant: str
    run_id: str
    agent: str
    reason: str


@dataclass
class ReplayReport:
    checked: int = 0
    diverged: list[Divergence] = field(default_factory=list)
    unchecked: Counter[str] = field(default_factory=Counter)
    """The number of unfinished runs of each agent that this code lacks. They may be another program's."""


async def check_unfinished(services: Services, tenant: str | None) -> ReplayReport:
    """Replay the unfinished runs of one tenant or, with None, of all."""
    if not services.agents:
        raise ConfigError("There is no code to check the runs against. Give the agents to check_replay.")
    report = ReplayReport()
    async for run in runs_with(services.store, UNFINISHED, tenant):
        if run.agent not in services.agents:
            report.unchecked[run.agent] += 1
            continue
        report.checked += 1
        if found := await divergence(services, run):
            report.diverged.append(found)
    return report


async def divergence(services: Services, run: RunRecord) -> Divergence | None:
    """Replay one run, whose agent `services` must have."""
    store = services.store
    journal = await read_journal(store, run)
    log = RunLog(store, run, journal, Mailbox(store, run))
    driver = Driver(RunScope(services, log, None, lease_unbroken_since=lambda since: False))
    try:
        await driver.catch_up(journal.events)
    except Diverged as error:
        return Divergence(run.tenant, run.id, run.agent, str(error))
    finally:
        driver.drop()
    return None
