"""A run to be written by the application, in a transaction of its own."""

from collections.abc import Sequence
from typing import Any, Unpack, cast

from perdure.fabric.commands.starting import AgentRef, agent_name, checked_start, salted
from perdure.fabric.log.events import RunStarted
from perdure.fabric.storage.hash_chain import HashChain, blob_reference
from perdure.fabric.storage.store import INLINE_BYTES, new_id
from perdure.kernel.agent.starting import Busy, StartOptions
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.options import checked_name
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import Commit
from perdure.kernel.storage.codec import ObjectCodec


class Enqueued:
    """The commit, and perhaps the blob, that start a run.

    The run is a delayed one that is already due. It joins its thread only when a worker sees it, so the
    application's transaction holds no lock that workers need, however long it lasts.
    """

    def __init__(
        self,
        codec: ObjectCodec,
        chain: HashChain,
        now: float,
        tenant: str,
        agent: AgentRef,
        input: Any,
        traceparent: str,
        /,
        **options: Unpack[StartOptions],
    ) -> None:
        if options.get("busy", Busy.QUEUE) != Busy.QUEUE:
            raise InvalidInput(
                "enqueue always queues, as it cannot hold a thread while you commit. Leave busy= out."
            )
        options["delay"] = options.get("delay") or 0
        asked = checked_start(agent_name(agent), input, now, **options)
        asked = asked.admitted(None if isinstance(agent, str) else agent, codec)
        self._asked = asked.beneath(traceparent)
        self._codec = codec
        encoded = codec.encode(salted(self._asked.data), "The input")
        self.blob = (new_id(), encoded) if len(encoded) > INLINE_BYTES else None
        inline = codec.encode(blob_reference(*self.blob)) if self.blob else encoded
        tenant = checked_name(tenant, "The tenant")
        first = chain.hasher(tenant, self._asked.id).entry_after(b"", 1, Kind.RUN_STARTED, now, inline, True)
        self.commit = Commit(
            id=new_id(),
            tenant=tenant,
            run_id=self._asked.id,
            at=now,
            start=(self._asked.new_run(first, self._codec),),
        )

    def run_id(self, existing: Sequence[Any] | None) -> str:
        """The run's id. Raises `Conflict` if the id is in use for other work.

        `existing` is the agent, thread, first event and blob of a run that already has the id.
        """
        if existing:
            agent, thread, event, blob = existing
            first = cast(RunStarted, self._codec.decode(bytes(blob or event))) if event else None
            self._asked.check_repeats(self._codec, agent, thread, first)
        return self._asked.id
