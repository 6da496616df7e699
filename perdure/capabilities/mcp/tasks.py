"""The protocol's extension for tasks, by which a server answers a call with a handle. The SDK lacks it.

This module needs the SDK, so import it where it is used.
"""

from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from mcp import Method, types
from mcp.client.extension import ClientExtension, ResultClaim

from perdure.capabilities.mcp import meta


class Task(types.Result):
    task_id: str
    status: str
    status_message: str | None = None
    poll_interval_ms: float | None = None


class NewTask(Task):
    result_type: Literal["task"] = "task"


class TaskDetails(Task):
    input_requests: types.InputRequests | None = None
    result: types.CallToolResult | None = None
    error: types.ErrorData | None = None


class TaskId(types.RequestParams):
    task_id: str


class Responses(TaskId):
    input_responses: dict[str, Any]


GET = Method("tasks/get", TaskId, TaskDetails, name_param="taskId")
UPDATE = Method("tasks/update", Responses, types.Result, name_param="taskId")
CANCEL = Method("tasks/cancel", TaskId, types.Result, name_param="taskId")


class Tasks(ClientExtension):
    """Tells servers that this client takes tasks, and has the SDK give a `NewTask` as a call's result."""

    identifier = meta.TASKS

    def claims(self) -> Sequence[ResultClaim[Any]]:
        return [ResultClaim(result_type="task", model=NewTask, resolve=_never)]


async def _never(*_: Any) -> NoReturn:
    raise AssertionError("Only `Client.call_tool` waits for a task, and calls go through the session.")
