"""Answering a run's question with a message, which takes effect once however often it is sent."""

from perdure.fabric.internals import replies
from perdure.serving.gateway.session import Session


async def earlier_question(session: Session, run_id: str, message_id: str) -> str | None:
    """The id of the question that this message was for when it first came, if it has come before."""
    scope = session._scope
    run = await scope.run(run_id)
    return await replies.question_of(scope.internals.store, scope.tenant, run.id, message_id)


async def first_question(session: Session, run_id: str, message_id: str, request_id: str) -> str:
    """Note that a new message is for this question. If a copy has got there first, give that one's."""
    scope = session._scope
    run = await scope.run(run_id)
    await scope.internals.count(scope.caller)  # as it stores something even for an answer that is wrong
    return await replies.tie(scope.internals.store, scope.tenant, run.id, message_id, request_id)
