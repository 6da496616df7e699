"""What the addressee of a request may see of a run that is not theirs.

That is what the root's own caller sees of that one run: its input and the words of its conversation. The
arguments and results of other calls, the children's conversations and the thread's other runs stay closed.
"""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from perdure.fabric.commands import settle
from perdure.fabric.commands.settle import Request
from perdure.fabric.log import history
from perdure.fabric.log.first_event import start_of
from perdure.fabric.storage.store import Store
from perdure.kernel.core.content import ChatMessage, ContentBlock, File, Image, Text
from perdure.kernel.core.errors import AlreadySettled
from perdure.kernel.core.identity import Caller
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.storage.codec import visible

MAX_MESSAGES = 50

_NOTES_TO_THE_MODEL = (Kind.OUTPUT_REJECTED, Kind.BUDGET_WARNED)
"""They have the user's role, but no user said them, and a validator's may quote anything."""


@dataclass(frozen=True, slots=True)
class Briefing:
    """An open request, with the agent, the input and the last messages of its root."""

    request: Request
    agent: str
    input: Any
    messages: tuple[ChatMessage, ...]


async def read(store: Store, tenant: str, request_id: str, by: Caller) -> Briefing:
    record = await settle.fetch(store, tenant, request_id, None)
    settle.check_entitled(record, by)
    if record.outcome is not None:  # the run has gone on, and what it does now is no part of the decision
        raise AlreadySettled(f"Request {request_id} is already settled. Only an open one has a briefing.")
    [request] = await settle.requests_from(store, tenant, [record])
    root = await store.run(tenant, request.root)
    start = await start_of(store, root)
    return Briefing(request, root.agent, visible(start["input"]), await _conversation(store, root))


async def _conversation(store: Store, run: RunRecord) -> tuple[ChatMessage, ...]:
    said: list[ChatMessage] = []
    async with aclosing(history.backwards(store, run.address, run.turn + 1)) as items:
        async for message, kind, _ in items:
            if len(said) == MAX_MESSAGES or message.id.rpartition("/")[0] != run.id:
                break
            if kind not in _NOTES_TO_THE_MODEL and (words := _words(message.blocks)):
                said.append(replace(message, blocks=words))
    return tuple(reversed(said))


def _words(blocks: Sequence[ContentBlock]) -> tuple[ContentBlock, ...]:
    kept = (block for block in blocks if isinstance(block, Text | Image | File))
    return tuple(Text(block.text) if isinstance(block, Text) else block for block in kept)
