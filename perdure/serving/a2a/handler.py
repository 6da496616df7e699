"""A2A's methods, as calls of a caller's session.

The SDK's own handler keeps tasks in its process. This one keeps nothing: a task is a run, and a context is a
thread, so any replica serves any task.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.utils import errors
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.task import (
    ListTasksCursor,
    decode_list_tasks_cursor,
    encode_list_tasks_cursor,
    validate_page_size,
)
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.exceptions import HTTPException

from perdure.kernel.core.errors import Refused, RunNotFound, Unavailable
from perdure.kernel.runtime.records import Status
from perdure.serving.a2a import messages, tasks
from perdure.serving.a2a.updates import Updates
from perdure.serving.gateway import Session
from perdure.serving.gateway.errors import described
from perdure.serving.gateway.params import MAX_PAGE
from perdure.serving.gateway.views import Json

CANCEL_WITHIN = 5
"""The seconds that `CancelTask` waits for the run to stop. A tool in flight or a clean-up may take longer."""

_A2A_ERRORS = {404: errors.TaskNotFoundError, 409: errors.InvalidParamsError, 422: errors.InvalidParamsError}


class HTTPFailure(HTTPException):
    """Carries an error that A2A has no code for past the SDK, so that it gets the gateway's own status."""

    def __init__(self, status: int, problem: Json) -> None:
        super().__init__(status, problem["message"])
        self.problem = problem


@contextmanager
def _translated() -> Iterator[None]:
    """No error reaches the SDK as it is, since the SDK would show its text to the client."""
    try:
        yield
    except errors.A2AError:
        raise
    except Exception as error:
        status, problem = described(error)
        if status in _A2A_ERRORS:
            raise _A2A_ERRORS[status](problem["message"]) from None
        raise HTTPFailure(status, problem) from None


class Handler(RequestHandler):
    """Serves one request of one caller to one agent."""

    def __init__(self, session: Session, agent: Json) -> None:
        self._session = session
        self._agent = agent

    @validate_request_params
    async def on_message_send(self, params: types.SendMessageRequest, context: ServerCallContext) -> Any:
        with _translated():
            run, _ = await self._deliver(params)
            if not params.configuration.return_immediately:
                run = await self._wait(run, until=(tasks.INPUT_REQUIRED, tasks.AUTH_REQUIRED))
            return self._task(run)

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any]:
        with _translated():
            run, answered = await self._deliver(params)
        async with aclosing(self._stream(run, answered)) as stream:
            async for event in stream:
                yield event

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any]:
        with _translated():
            run = await self._run(params.id)
        if run["status"] in tasks.ENDED:
            raise errors.UnsupportedOperationError(f"Task {run['id']} has ended. Read it with GetTask.")
        async with aclosing(self._stream(run)) as stream:
            async for event in stream:
                yield event

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> Any:
        with _translated():
            return self._task(await self._run(params.id))

    @validate_request_params
    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> Any:
        with _translated():
            await self._run(params.id)
            run = await self._session.call("runs.cancel", id=params.id, reason="Its A2A client cancelled it.")
            with suppress(TimeoutError):
                async with asyncio.timeout(CANCEL_WITHIN):
                    run = await self._wait(run, until=())
            if run["status"] in (Status.COMPLETED, Status.FAILED):
                raise errors.TaskNotCancelableError(f"Task {run['id']} has {run['status']} already.")
            return self._task(run)

    async def on_list_tasks(self, params: types.ListTasksRequest, context: ServerCallContext) -> Any:
        size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
        validate_page_size(size)
        after = decode_list_tasks_cursor(params.page_token)
        if params.page_token and not after:
            raise errors.InvalidParamsError("That is no pageToken. Give the nextPageToken of a page.")
        with _translated():
            found = await self._matching(params)
            rest = [each for each in found if not after or _place(each).sort_key() < after.sort_key()]
            page = rest[:size]
            token = encode_list_tasks_cursor(_place(page[-1])) if rest[size:] else ""
            if params.include_artifacts:
                page = [self._task(await self._run(each.id)) for each in page]
        return types.ListTasksResponse(
            tasks=page, next_page_token=token, page_size=size, total_size=len(found)
        )

    async def _matching(self, params: types.ListTasksRequest) -> list[Any]:
        """Those of the newest tasks that pass the filters, with the last to have changed first."""
        state = types.TaskState.Name(params.status) if params.status in types.TaskState.values() else ""
        listed = await self._session.call(
            "runs.list",
            agent=self._agent["name"],
            thread=params.context_id or None,
            status=next((status for status, ended in tasks.ENDED.items() if ended == state), None),
            roots=True,
            limit=MAX_PAGE,
        )
        since = params.status_timestamp_after.ToNanoseconds()
        found = [
            each
            for each in map(self._task, listed["items"])
            if params.status in (0, each.status.state) and each.status.timestamp.ToNanoseconds() >= since
        ]
        return sorted(found, key=lambda each: _place(each).sort_key(), reverse=True)

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("There is no extended card. The card has everything.")

    async def _push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise _no_push()

    on_create_task_push_notification_config = _push
    on_get_task_push_notification_config = _push
    on_list_task_push_notification_configs = _push
    on_delete_task_push_notification_config = _push

    async def _run(self, id: str) -> Json:
        run = await self._session.call("runs.get", id=id)
        if run["agent"] != self._agent["name"] or run["parent"]:
            raise RunNotFound(f"{self._agent['name']} has no task {id}. Check the id, and the agent's URL.")
        return run

    def _task(self, run: Json) -> Any:
        return ParseDict(tasks.task(run, self._session.identity.caller), types.Task())

    async def _deliver(self, params: types.SendMessageRequest) -> tuple[Json, str]:
        """The run that has the message, and the id of the question that it answers, if any."""
        if params.configuration.HasField("task_push_notification_config"):
            raise _no_push()
        message = MessageToDict(params.message)
        if "taskId" not in message:
            return await messages.start(self._session, self._agent, message), ""
        answered = await messages.answer(self._session, await self._run(message["taskId"]), message)
        return await self._run(message["taskId"]), answered

    async def _wait(self, run: Json, until: tuple[str, ...]) -> Json:
        updates = Updates(self._session, run, until)
        # The work has been taken on, so the client needs the task's id more than an error.
        with suppress(Refused, Unavailable):
            await updates.wait()
        return updates.run

    async def _stream(self, run: Json, answered: str = "") -> AsyncGenerator[Any]:
        updates = Updates(self._session, run, [tasks.INPUT_REQUIRED], answered)
        try:
            with _translated():
                yield self._task(run)
                async with aclosing(updates.events()) as events:
                    async for event in events:
                        response = ParseDict(event, types.StreamResponse())
                        yield getattr(response, response.WhichOneof("payload"))
        except HTTPFailure as failure:  # the status has been sent
            raise errors.InternalError(failure.detail) from None


def _place(task: types.Task) -> ListTasksCursor:
    return ListTasksCursor(task.status.timestamp.ToNanoseconds(), task.id)


def _no_push() -> errors.A2AError:
    return errors.PushNotificationNotSupportedError("The gateway sends no pushes. Use SubscribeToTask.")
