"""`Tasks`: a to-do board for each thread."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field

from perdure.agents.tool import tool
from perdure.kernel.agent.extensions import Augment, ContextBlock
from perdure.kernel.core.content import ChatMessage
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.core.options import checked_name
from perdure.kernel.storage.tasks import Task, TaskStatus, TaskStore
from perdure.kernel.tools.tool import ToolContext

MAX_OPEN = 200
"""Open tasks are shown to the model with every input, so their number is bounded."""
CLOSED_SHOWN = 50
"""The latest closed tasks that are listed: enough to show what has just been done."""


def _lines(tasks: Iterable[Task]) -> str:
    return "\n".join(f"{task.id}. [{task.status}] {task.title}" for task in tasks)


async def _board(meta: RunMeta) -> Sequence[Task]:
    return await (await meta.host.store(TaskStore)).board(meta.address)


@tool(effect="read", trust="public")
async def tasks_list(ctx: ToolContext[Any]) -> str:
    """Show your to-do board: every open task, and the latest closed ones."""
    board = await _board(ctx)
    hidden = set([task.id for task in board if not task.status.open][:-CLOSED_SHOWN])
    return _lines(task for task in board if task.id not in hidden) or "The board is empty."


@tool(effect="idempotent", trust="public")
async def tasks_add(ctx: ToolContext[Any], title: str) -> str:
    """Add a task to your to-do board. The title is one short line."""
    title = checked_name(" ".join(title.split()), "The title")
    store = await ctx.host.store(TaskStore)
    id = await store.add(ctx.address, ctx.run_id, ctx.idempotency_key, title, MAX_OPEN)
    if id is None:
        raise InvalidInput(f"The board has {MAX_OPEN} open tasks. Finish or cancel one first.")
    return f"Added task {id}."


@tool(effect="idempotent", trust="public")
async def tasks_update(
    ctx: ToolContext[Any], id: Annotated[int, Field(ge=1, lt=2**31)], status: TaskStatus
) -> str:
    """Set the status of a task on your to-do board."""
    if not await (await ctx.host.store(TaskStore)).update(ctx.address, id, status):
        raise InvalidInput(f"There is no task {id}. tasks_list shows the board.")
    return f"Task {id} is {status}."


class Tasks(Augment):
    """A to-do board for each thread. The application reads it with `rt.tasks(agent, thread)`."""

    tools = (tasks_list, tasks_add, tasks_update)

    async def guidance(self, meta: RunMeta) -> str:
        """Tells the model to keep its board up to date."""
        return "For work of several steps, put the steps on your to-do board, and keep their statuses true."

    async def context(self, meta: RunMeta, input: ChatMessage) -> Sequence[ContextBlock]:
        """The thread's open tasks, if it has any."""
        text = _lines(task for task in await _board(meta) if task.status.open)
        return [ContextBlock("open tasks", text)] if text else []
