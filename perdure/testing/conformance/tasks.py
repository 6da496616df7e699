"""`TaskStore`."""

import asyncio
from dataclasses import replace

from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.storage.tasks import Task, TaskStatus, TaskStore
from perdure.testing.conformance.driver import ALL, END, Driver
from perdure.testing.conformance.names import NAMES
from perdure.testing.conformance.stocked import stocked

BOARD = AgentId("tenant", "agent", "thread")


class TaskStoreChecks:
    async def test_tasks_are_numbered_in_order_and_added_once_for_a_key(self, backend: Backend) -> None:
        tasks = await stocked(backend, TaskStore)
        for _ in range(2):
            for id, name in enumerate(NAMES, 1):
                assert await tasks.add(BOARD, "run", name, name, len(NAMES)) == id
        assert list(await tasks.board(BOARD)) == [Task(*each) for each in enumerate(NAMES, 1)]

    async def test_racing_tasks_keep_to_the_limit_which_counts_open_ones(self, backend: Backend) -> None:
        tasks = await stocked(backend, TaskStore)
        ids = await asyncio.gather(*(tasks.add(BOARD, "run", str(n), "title", 8) for n in range(12)))
        assert sorted(filter(None, ids)) == list(range(1, 9))
        for status, id in [(TaskStatus.DOING, None), (TaskStatus.DONE, 9)]:
            assert await tasks.update(BOARD, 1, status)
            assert await tasks.add(BOARD, "run", "late", "title", 8) == id

    async def test_a_board_belongs_to_one_thread(self, backend: Backend) -> None:
        tasks = await stocked(backend, TaskStore)
        await tasks.add(BOARD, "run", "key", "title", 1)
        for other in [replace(BOARD, tenant="x"), replace(BOARD, name="x"), replace(BOARD, key="x")]:
            assert not await tasks.board(other)
            assert not await tasks.update(other, 1, TaskStatus.DONE)
        assert list(await tasks.board(BOARD)) == [Task(1, "title")]

    async def test_a_task_is_erased_with_the_run_that_added_it(self, backend: Backend) -> None:
        tasks = await stocked(backend, TaskStore)
        db = Driver(backend)
        stranger = replace(BOARD, tenant="x")
        await db.start("run", thread="thread")
        await db.write("run", next=END)
        for board in (BOARD, stranger):
            await tasks.add(board, "run", "key", "title", 1)
        assert await backend.erase(BOARD, None, ALL) == ["run"]
        assert [len(await tasks.board(board)) for board in (BOARD, stranger)] == [0, 1]
