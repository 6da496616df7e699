"""Which question a client's message answers, where the protocol names only the run.

A client that gets no reply sends its message again, and by then the run may be asking something else. So a
message is tied to one question before it answers that, and every later copy finds the same question.
"""

from perdure.fabric.storage.register import RecordSet
from perdure.fabric.storage.store import Store

SHELF = "reply"
KEPT_FOR = 30 * 86_400
"""The seconds until a worker removes a tie, which holds only a digest and a request's id."""


async def question_of(store: Store, tenant: str, run_id: str, message_id: str) -> str | None:
    """The id of the question that this message is tied to, if it has come before."""
    slip = await RecordSet(store, tenant, SHELF).get(store.codec.digest([run_id, message_id]))
    return str(store.codec.decode(slip.data)["request"]) if slip else None


async def tie(store: Store, tenant: str, run_id: str, message_id: str, request_id: str) -> str:
    """Tie the message to this question, unless a copy of it came first. Gives the question that it has."""
    key = store.codec.digest([run_id, message_id])
    due = await store.database_time() + KEPT_FOR
    while not await RecordSet(store, tenant, SHELF).put(key, {"request": request_id}, None, due):
        if first := await question_of(store, tenant, run_id, message_id):
            return first
    return request_id
