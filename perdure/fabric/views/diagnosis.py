"""Why a run does not move, other than for a request: a block or outage beneath it, a pause, or no worker."""

from perdure.fabric.log.wording import MODEL_RETRY
from perdure.fabric.policy_record.missing_policies import why_unclaimed
from perdure.fabric.services import Services
from perdure.fabric.storage.pauses import Record
from perdure.kernel.runtime.records import RunRecord, Status

MAX_SEARCHED = 1000
"""The most unfinished descendants that are looked at, nearest first. Each `state()` pays for the read."""


async def find(services: Services, run: RunRecord) -> tuple[str | None, str]:
    """The id of a blocked descendant, and what to add to the run's reason."""
    store = services.store
    if run.rank is not None:
        if pause := (await Record.read(store)).covering(run.tenant, [run.agent]):
            return None, f"; and then {pause.reason}"
        return None, await why_unclaimed(store, run.agent)
    if run.status is not Status.WAITING or not run.spend.children:
        return None, ""
    below = await store.runs.beneath(run.tenant, run.lineage, MAX_SEARCHED)
    for each in below:
        if each.status is Status.BLOCKED:
            return each.id, f"; run {each.id} ({each.agent}) is blocked: {each.reason}"
    for each in below:
        if each.status is Status.QUEUED and each.reason:  # only a paused one has that
            return None, f"; run {each.id} ({each.agent}) waits for {each.reason}"
    for agent in dict.fromkeys(each.agent for each in below if each.rank is not None):
        if why := await why_unclaimed(store, agent):
            return None, why
    foreign = [each for each in below if each.status is Status.QUEUED and each.agent not in services.agents]
    if foreign:
        served = {name for worker in await store.scheduler.workers() for name in worker.agents}
        for each in foreign:
            if each.agent not in served:
                return None, f"; no worker has the agent {each.agent}"
    for each in below:
        if each.status is Status.WAITING and each.reason.startswith(MODEL_RETRY):
            return None, f"; run {each.id} ({each.agent}) waits for {each.reason}"
    return None, ""
