"""One call of a remote agent, round by round (see `kernel/tools/pending.py`).

A2A lets a server act on every copy of a message. So a message whose reply was lost is sent again only to an
agent whose card promises to de-duplicate. Any other is searched for the message, and if that is not found,
the call is in doubt. A message's id is in the log before it is sent, so this also holds after a crash.

A retry of the call has the same first message. So it finds the earlier task, and learns if that has failed.
"""

import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from perdure.capabilities.a2a import results
from perdure.capabilities.a2a.parts import FOR_OWNERS, IN_REPLY_TO, Json, part_for
from perdure.capabilities.a2a.remote import Connection, Refusal, Remote, TooLarge
from perdure.kernel.core.errors import InvalidInput, NotExecuted, OutcomeUnknown, PerdureError
from perdure.kernel.tools.pending import Ask, Pending, RemoteTaskFailed, Resumed

FIRST_PAUSE = 0.25
"""The seconds before a task is first asked for. The pauses then grow, up to a minute."""

_UNFINISHED = {
    "TASK_STATE_FAILED": "failed",
    "TASK_STATE_CANCELED": "was cancelled",
    "TASK_STATE_REJECTED": "was rejected",
}


@dataclass
class State:
    """What the log keeps between two rounds."""

    message_id: str
    """That of the message to be sent, or else of the last."""
    task_id: str = ""
    context_id: str = ""
    question: Json | None = None
    """The `id` and `timestamp` of the status that last asked for input."""
    answer: list[Any] | None = None
    """Holds the answer to that question, until the agent has it."""
    is_answered: bool = False
    """The agent has that answer, though its task may show the question for a while yet."""
    may_have_arrived: bool = False
    """The message has been sent, and no reply has come."""
    is_retry: bool = False
    """An earlier attempt may have sent the first message, and a person has said to try again."""

    @property
    def has_message(self) -> bool:
        return not self.task_id or self.answer is not None


def first_state(idempotency_key: str, is_retry: bool) -> Json:
    message_id = uuid.uuid5(uuid.NAMESPACE_OID, idempotency_key)  # some agents take only a UUID
    return asdict(State(str(message_id), is_retry=is_retry))


class RemoteCall:
    def __init__(self, remote: Remote, resumed: Resumed) -> None:
        self._remote = remote
        self._label = remote.label
        self._is_first_round = not resumed.under_way
        self._state = State(**resumed.state)
        self._state.may_have_arrived |= resumed.interrupted
        if resumed.answered:
            self._state.answer = [resumed.answer]
        self._problem = ""
        """Why the agent has refused the answer."""
        self.card: Json | None = None

    async def round(self, message: Any) -> Any:
        """The call's result, or else `Pending`."""
        try:
            async with self._remote.connected() as connection:
                self.card = connection.card
                reply = await self._exchange(connection, message)
        except NotExecuted as error:
            if self._is_first_round and not self._state.task_id:
                raise
            raise self._waiting_for(f"{self._label} to take requests again. {error}") from None
        except (_Untraceable, TooLarge) as error:
            raise OutcomeUnknown(str(error)) from None
        except OutcomeUnknown as error:
            raise self._waiting_for(f"{self._label} to answer. {error}") from None
        except Refusal as error:  # of the first message, which the model may correct
            refusal = InvalidInput(str(error))
        else:
            return self._conclusion(reply)
        raise refusal  # out here it has no cause, as a correction must not

    async def cancel(self) -> None:
        async with self._remote.connected() as connection:
            task_id = self._state.task_id or await self._search(connection)
            if task_id:
                with suppress(Refusal):  # it has ended
                    await connection.cancel(task_id)

    # Talking to the agent.

    async def _exchange(self, connection: Connection, message: Any) -> Json:
        """Send what there is to send. Gives the agent's `task` as it is now, or its `message`."""
        state = self._state
        if not state.task_id:
            return await self._begin(connection, message)
        task = await self._task(connection)
        if state.answer is None:
            return {"task": task}
        reply = await self._answer(connection, task, state.answer[0])
        state.answer = None
        state.may_have_arrived = False
        if "task" in reply:
            return reply
        # A bare message is the result only if the task has not moved on.
        task = await self._task(connection)
        return reply if self._shows_the_question(task) else {"task": task}

    async def _begin(self, connection: Connection, message: Any) -> Json:
        state = self._state
        was_sent = state.may_have_arrived
        if (was_sent or state.is_retry) and not connection.deduplicates:
            state.task_id = await self._search(connection)
            if state.task_id:
                state.may_have_arrived = False
                return {"task": await self._task(connection)}
            if was_sent:
                raise _Untraceable(f"{self._label} gave no reply, and lists no task with the message.")
        try:
            return await self._send(connection, message, {})
        except Refusal as error:
            if was_sent:  # this says nothing of the first copy
                raise _Untraceable(f"The first reply was lost, and now {error}") from None
            raise

    async def _answer(self, connection: Connection, task: Json, answer: Any) -> Json:
        state = self._state
        state.is_answered = self._has_message(task)
        if state.is_answered or not self._shows_the_question(task):
            return {"task": task}
        if state.may_have_arrived and not connection.deduplicates:
            raise _Untraceable(f"{self._label} gave no reply to an answer for its task {state.task_id}.")
        assert state.question is not None
        metadata = {IN_REPLY_TO: state.question["id"]}
        try:
            reply = await self._send(
                connection,
                answer,
                {"taskId": state.task_id, "contextId": state.context_id, "metadata": metadata},
            )
        except Refusal as error:
            self._problem = str(error)
            return {"task": await self._task(connection)}
        state.is_answered = True
        return reply

    async def _send(self, connection: Connection, value: Any, fields: Json) -> Json:
        state = self._state
        message = {"messageId": state.message_id, "role": "ROLE_USER", "parts": [part_for(value)], **fields}
        try:
            reply = await connection.send(message)
        except OutcomeUnknown:
            state.may_have_arrived = True
            raise
        state.may_have_arrived = False
        return reply

    async def _task(self, connection: Connection) -> Json:
        try:
            return await connection.task(self._state.task_id)
        except Refusal as error:
            raise _Untraceable(f"Its task {self._state.task_id} cannot be followed. {error}") from None

    async def _search(self, connection: Connection) -> str:
        """The id of the task that the first message has begun. Not finding one proves nothing."""
        with suppress(PerdureError):  # not every agent lists its tasks
            return next(
                (each["id"] for each in await connection.newest_tasks() if self._has_message(each)), ""
            )
        return ""

    def _has_message(self, task: Json) -> bool:
        return any(each.get("messageId") == self._state.message_id for each in task.get("history", ()))

    # Reading its reply.

    def _conclusion(self, reply: Json) -> Any:
        if "message" in reply:
            return results.of_message(reply["message"])
        state = self._state
        task = reply["task"]
        status = task.get("status", {})
        said = results.text_of(status.get("message", {}))
        if status.get("state") == "TASK_STATE_COMPLETED":
            return results.of_task(task)
        if ending := _UNFINISHED.get(status.get("state")):
            raise RemoteTaskFailed(f"The task of {self._label} {ending}. {said}".strip())
        if "id" not in task:
            raise OutcomeUnknown(f"{self._label} gave a task that has no id.")
        state.task_id = task["id"]
        state.context_id = task.get("contextId", "")
        if status.get("state") == "TASK_STATE_AUTH_REQUIRED":
            raise self._waiting_for(
                f"a permission at {self._label}, for its task {task['id']}. {said}".strip()
            )
        if _needs_input(task) and not (state.is_answered and self._shows_the_question(task)):
            raise self._asking(status, said)
        raise self._waiting_for(f"the task {state.task_id} of {self._label}")

    def _shows_the_question(self, task: Json) -> bool:
        """Whether the task asks what it last did. The SDK's server drops the message at an answer."""
        if not (self._state.question and _needs_input(task)):
            return False
        now = _question(task["status"])
        name = "id" if now["id"] else "timestamp"
        return bool(now[name] == self._state.question[name])

    def _asking(self, status: Json, said: str) -> Pending:
        state = self._state
        state.question = _question(status)
        state.message_id = str(uuid.uuid4())
        state.is_answered = False
        prompt = f"{self._problem} {self._label} asks: {said or 'What more can you tell it?'}".strip()
        message = status.get("message", {})
        for_owners = bool(message.get("metadata", {}).get(FOR_OWNERS))
        ask = Ask(prompt, results.schema_in(message), for_owners=for_owners)
        return Pending(f"an answer for {self._label}", asdict(state), under_way=True, ask=ask)

    def _waiting_for(self, reason: str) -> Pending:
        state = self._state
        return Pending(reason, asdict(state), under_way=True, pause=FIRST_PAUSE, acts=state.has_message)


class _Untraceable(Exception):
    """What has become of the call cannot be found out."""


def _needs_input(task: Json) -> bool:
    return bool(task.get("status", {}).get("state") == "TASK_STATE_INPUT_REQUIRED")


def _question(status: Json) -> Json:
    return {"id": status.get("message", {}).get("messageId", ""), "timestamp": status.get("timestamp")}
