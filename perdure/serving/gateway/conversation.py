"""The methods from which a chat is drawn: what has been said in a thread, and what is under way in it.

A chat asks for both again and again. So they only describe attachments, whose data has a method of its own.
"""

from dataclasses import replace

from perdure.fabric.internals import HistoryItem, conversation, history_items
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.content import ContentBlock, File, Image, Text, ToolResult
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.serving.gateway import params, views
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.errors import NotFound
from perdure.serving.gateway.threads import stored_message_id
from perdure.serving.gateway.tokens import digest
from perdure.serving.gateway.views import Json

MAX_QUEUED = 100
"""The most queued messages that are listed. The rest are counted."""


def _address(scope: CallerScope, asked: params.OfThread) -> AgentId:
    return AgentId(scope.tenant, asked.agent, scope.thread(asked.thread))


async def threads_get(scope: CallerScope, asked: params.OfThread) -> Json:
    thread = _address(scope, asked)
    store = scope.internals.store
    unfinished = await conversation.unfinished(store, thread)
    holder = next((run for run in unfinished if run.admitted), None)
    queued = [run for run in unfinished if not run.admitted]
    ended = await conversation.last_ended(store, thread)
    marks = [(run.id, run.seq, run.status) for run in (*unfinished, *ended)]
    current = holder and views.run(scope, await scope.internals.state(holder))
    requests = [each for run in reversed(ended) for each in await conversation.requests_of(store, run)]
    return {
        "current": current,
        "queued": [_message(scope, await conversation.input_of(store, run)) for run in queued[:MAX_QUEUED]],
        "more_queued": len(queued[MAX_QUEUED:]),
        "doubts": [views.request(scope, each) for each in requests],
        "version": digest(repr([marks, await conversation.end_of(store, thread)]))[:16],
    }


async def threads_transcript(scope: CallerScope, asked: params.History) -> Json:
    before = asked.before and await stored_message_id(scope, asked.before)
    said = await history_items(scope.internals.store, _address(scope, asked), asked.limit + 1, before)
    found = views.page([_message(scope, each) for each in reversed(said)], asked.limit)
    found["items"].reverse()
    ids = dict.fromkeys(_run_id(each) for each in said[-asked.limit :])
    runs = [await scope.internals.run(id) for id in ids]
    return found | {"runs": [_ending(scope, run) for run in runs if run]}


async def threads_attachment(scope: CallerScope, asked: params.Attachment) -> Json:
    id = await stored_message_id(scope, asked.message)
    run = await scope.internals.run(id.rpartition("/")[0])
    item = run and await conversation.message_of(scope.internals.store, _address(scope, asked), run, id)
    attached = _attachments(item) if item else []
    if asked.index >= len(attached):
        raise NotFound("The thread has no such attachment. Take the message and index from its transcript.")
    block = attached[asked.index]
    return _described(block) | {"data": plain(block)["data"]}


def _run_id(item: HistoryItem) -> str:
    return item.message.id.rpartition("/")[0]


def _attachments(item: HistoryItem) -> list[File | Image]:
    return [block for block in item.message.blocks if isinstance(block, File | Image)]


def _described(block: File | Image) -> Json:
    return {"name": block.name, "media_type": block.media_type, "size": len(block.data)}


def _message(scope: CallerScope, item: HistoryItem) -> Json:
    said, kind, data = item
    blocks = [_light(block) for block in said.blocks if not isinstance(block, File | Image)]
    caller = data.get("caller") if kind in (Kind.RUN_STARTED, Kind.RUN_STEERED) else None
    has_failed = kind in (Kind.TOOL_FAILED, Kind.CHILD_FAILED)
    return views.message(scope, replace(said, blocks=tuple(blocks))) | {
        "run_id": scope.shown(_run_id(item)),
        "step": data.get("step") if kind == Kind.MODEL_COMPLETED else None,
        "writer": caller and {"id": caller["id"], "trust": str(caller["trust"])},
        "attachments": [_described(block) for block in _attachments(item)],
        "failure": views.failure(scope, data) if has_failed else None,
    }


def _light(block: ContentBlock) -> ContentBlock:
    """A tool's result with a note in place of each image or file."""
    if not isinstance(block, ToolResult):
        return block
    parts = [part if isinstance(part, Text) else Text(f"[{part.media_type}]") for part in block.content]
    return replace(block, content=tuple(parts))


def _ending(scope: CallerScope, run: RunRecord) -> Json:
    """How a run stands, from its row alone. The real reason can quote arguments, so it is for owners."""
    stand_in = views.FAILED if run.status is Status.FAILED else ""
    return {
        "id": scope.shown(run.id),
        "status": run.status.value,
        "reason": run.reason if scope.is_owner else stand_in,
        "usage": plain(run.spend.usage),
    }
