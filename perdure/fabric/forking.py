"""A new thread that begins with a copy of another's messages."""

from perdure.fabric import ending, history
from perdure.fabric.history import Said
from perdure.fabric.store import Data, Store
from perdure.kernel.core.errors import Conflict, InvalidInput
from perdure.kernel.core.identity import OWNER, AgentId
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import NewRun, Outcome
from perdure.kernel.runtime.records import Status
from perdure.kernel.storage.history import Entry

_SPOKEN = (
    *("input", "blocks", "text", "message", "speaker"),
    *("call_id", "tool", "result", "type", "note"),
)
"""The fields of which messages are made. Usage and keys stay behind, as the copy has no effects."""


async def fork(store: Store, source: AgentId, at: str, to: str) -> None:
    """The copies are the log of one completed run, which is written whole or not at all."""
    said = _up_to(at, [each async for each in history.backwards(store, source, None)][::-1], source)
    origin = {"thread": source.key, "at": at}
    run_id = f"fork_{store.codec.digest([source.name, origin, to])[:20]}"
    runs = await store.ask(
        lambda: store.backend.runs.find(source.tenant, agent=source.name, thread=to, limit=1)
    )
    if not runs:
        events: list[tuple[Kind, Data]] = [
            (
                Kind.RUN_STARTED,
                {"input": None, "caller": OWNER, "metadata": {}, "budget": {}, "fork": origin},
            ),
            *((Kind.MESSAGE_COPIED, _copy(number, each)) for number, each in enumerate(said, 1)),
            (Kind.RUN_COMPLETED, {"output": None}),
        ]
        now = store.clock.now()
        first, *rest = [
            Entry(
                seq,
                kind,
                now,
                await store.stow(source.tenant, run_id, store.codec.encode(data)),
                kind is Kind.MESSAGE_COPIED,
            )
            for seq, (kind, data) in enumerate(events, 1)
        ]
        new = NewRun((run_id,), source.name, to, first, alone=True)
        done = ending.transition(Status.COMPLETED, "")
        if (
            await store.send(source.tenant, run_id, start=(new,), events=tuple(rest), next=done)
        ).outcome is Outcome.APPLIED:
            return
    if not await store.ask(lambda: store.backend.runs.get(source.tenant, run_id)):
        raise Conflict(f"Thread {to} of {source.name} has been used. Fork to a new one.")


def _up_to(at: str, said: list[Said], source: AgentId) -> list[Said]:
    """A call is never parted from its results."""
    ids = [each.message.id for each in said]
    if at not in ids:
        raise InvalidInput(f"Thread {source.key} has no message {at}. Give the id of one from history().")
    end = ids.index(at) + 1
    while end < len(said) and said[end].message.role == "tool":
        end += 1
    if sum(len(each.message.calls) - (each.message.role == "tool") for each in said[:end]):
        raise InvalidInput(f"Message {at} has calls without results yet. Wait for them, or fork earlier.")
    return said[:end]


def _copy(number: int, said: Said) -> Data:
    return {
        "copy_of": said.kind,
        "label": f"copy:{number}",
        **{name: said.data[name] for name in _SPOKEN if name in said.data},
    }
