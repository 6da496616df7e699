"""What `on_trouble` and the webhook are told of a notice. `workers/courier.py` decides when."""

import hashlib
import inspect
import json
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from perdure.agents.slots import Slot, SlotPool
from perdure.agents.threads import THREAD_SLOT, run_in_thread
from perdure.agents.values import resolved
from perdure.fabric.commands import settle
from perdure.fabric.log.notices import Audience, News
from perdure.fabric.run import RunState, state_of
from perdure.fabric.services import Services
from perdure.fabric.workers.courier import AT_ONCE, TIMEOUT, Listener
from perdure.kernel.messaging.events import EventKind
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import Status

Post = Callable[[str, bytes, float], None]
"""Posts a body under a message's id, blocking for at most about that many seconds."""

MAX_BODY = 256 * 1024
"""In bytes. A receiver that refuses a larger post would never be told at all."""
MAX_TEXT = 1000
"""The characters that are left of each text in a post that was too large."""


def listeners(
    services: Services, on_trouble: Callable[[RunState], Any] | None, post: Post | None
) -> dict[str, Listener]:
    # A thread that outlasts its attempt keeps its slot, so a listener that hangs takes only so many.
    found: dict[str, Listener] = {}
    if on_trouble is not None:
        found[Audience.ON_TROUBLE.value] = partial(_call, services, on_trouble, SlotPool(AT_ONCE))
    if post:
        found[Audience.WEBHOOK.value] = partial(_post, services, post, SlotPool(AT_ONCE))
    return found


async def _call(
    services: Services, on_trouble: Callable[[RunState], Any], threads: SlotPool, notice: Notice
) -> None:
    if state := await _trouble(services, notice):
        if inspect.iscoroutinefunction(on_trouble):
            await on_trouble(state)
        else:
            await resolved(await _in_thread(threads, notice, partial(on_trouble, state)))


async def _post(services: Services, post: Post, threads: SlotPool, notice: Notice) -> None:
    if notice.kind == News.REQUEST:
        data = await _request(services, notice)
    else:
        state = await _trouble(services, notice)
        data = services.store.codec.plain(state)
    if data:
        # The same at each attempt, by which a receiver knows a repeat.
        digest = hashlib.sha256(f"{notice.tenant}\n{notice.run_id}\n{notice.id}".encode()).hexdigest()
        await _in_thread(threads, notice, partial(post, f"msg_{digest[:32]}", _body(notice, data), TIMEOUT))


async def _in_thread(threads: SlotPool, notice: Notice, work: Callable[[], Any]) -> Any:
    THREAD_SLOT.set(Slot(threads, notice.tenant, notice.run_id))
    return await run_in_thread(work)


async def _trouble(services: Services, notice: Notice) -> RunState | None:
    """The run with the status, code and reason of its trouble, even if it has gone on. None if erased."""
    store = services.store
    run = await store.runs.get(notice.tenant, notice.run_id)
    if run is None:
        return None
    state = await state_of(services, run)
    status = Status.FAILED if notice.kind == News.FAILED else Status.BLOCKED
    if (run.status, run.seq) == (status, notice.seq):
        return state
    reason = "It has gone on since."
    for entry in await store.events.read(run.tenant, run.id, notice.seq - 1, 1):
        if entry.kind in (EventKind.RUN_FAILED, EventKind.RUN_BLOCKED):
            data = await store.data(run.tenant, run.id, entry)
            reason = data.get("message") or data.get("reason", "")
    return replace(state, status=status, code=notice.code, reason=reason)


async def _request(services: Services, notice: Notice) -> dict[str, Any] | None:
    store = services.store
    record = await store.requests.get(notice.tenant, notice.id)
    if record is None:
        return None
    [request] = await settle.requests_from(store, notice.tenant, [record])
    return {**store.codec.plain(request), "command": request.command, "settled": record.outcome is not None}


def _body(notice: Notice, data: dict[str, Any]) -> bytes:
    message = {"type": notice.kind, "timestamp": datetime.fromtimestamp(notice.at, UTC).isoformat()}
    body = json.dumps({**message, "data": data}).encode()
    if len(body) <= MAX_BODY:
        return body
    short = {
        name: value[:MAX_TEXT] if isinstance(value, str) else value
        for name, value in data.items()
        if not isinstance(value, dict | list)
    }
    return json.dumps({**message, "data": short, "truncated": True}).encode()
