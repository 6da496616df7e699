"""Processes that are killed around a write: python -m tests.promises.dying tools|fork URL [before|after]"""

import asyncio
import os
import signal
import sys

import perdure
from perdure.capabilities import Cron, Graph, Memories, Tasks
from perdure.infrastructure.serving_factory import open_backend
from tests.capabilities.obedient import obedient


def keeper(*middleware):
    return obedient(Memories(), Tasks(), Graph(), Cron(), middleware=middleware)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Fatal(perdure.Middleware):
    """Kills the worker once four calls have written, and before any of their results is recorded."""

    def __init__(self):
        self.written = asyncio.Barrier(4)

    async def tool(self, ctx, name, arguments, call):
        await call(arguments)
        await self.written.wait()
        die()


async def tools(url):
    async with perdure.connect(url, agents=[keeper(Fatal())], lease=1):
        await asyncio.sleep(30)


async def fork(url, when):
    async with open_backend(url) as backend, perdure.connect(backend, worker=False) as rt:
        commit = backend.commit

        async def fatal(commits):
            if when == "after":
                await commit(commits)
            die()

        backend.commit = fatal
        await rt.fork("parrot", "a", at=(await rt.history("parrot", "a"))[-1].id, to="b")


if __name__ == "__main__":
    asyncio.run({"tools": tools, "fork": fork}[sys.argv[1]](*sys.argv[2:]))
