"""DBOS: an async workflow, called directly with no queue, whose steps are the model and the tool.

The variant `wal` first switches the SQLite file to WAL, which DBOS does not do by itself.
"""

import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

from dbos import DBOS, SetWorkflowID

from benchmarks import workload


@asynccontextmanager
async def launch(sample: workload.Sample) -> AsyncIterator[workload.Run]:
    model, add = DBOS.step()(workload.model), DBOS.step()(workload.adder(sample.case.payload))

    @DBOS.workflow()
    async def tool_loop(prompt: str) -> str:
        return await workload.tool_loop(prompt, model, add)

    async def run(run_id: str, prompt: str) -> str:
        with SetWorkflowID(run_id):
            return await tool_loop(prompt)

    with launched(sample):
        yield run


@contextmanager
def launched(sample: workload.Sample) -> Iterator[None]:
    if sample.variant == "wal":
        with closing(sqlite3.connect(sample.database)) as db:
            db.execute("PRAGMA journal_mode = WAL")
    DBOS(
        config={
            "name": "tool-loop",
            "system_database_url": sample.url,
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()
