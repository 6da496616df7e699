"""A worker that is killed just after its Nth rename of a file: python -m ... URL ROOT N"""

import asyncio
import itertools
import os
import signal
import sys

import perdure
from perdure.capabilities import Files
from perdure.testing import FunctionModel, call


def editor(root, changes=(), name="editor", **options):
    def reply(messages):
        return messages[-1].text if messages[-1].role == "tool" else call("propose_changes", changes=changes)

    return perdure.Agent(name, model=FunctionModel(reply), augments=[Files(root, **options)])


async def main(url, root, fatal):
    replace, count = os.replace, itertools.count(1)

    def replace_and_die(*args, **kwargs):
        if int(fatal):
            replace(*args, **kwargs)
        if next(count) >= int(fatal):
            os.kill(os.getpid(), signal.SIGKILL)

    async with perdure.connect(url, agents=[editor(root)], lease=1, settings={"poll": 0.05}) as rt:
        os.replace = replace_and_die
        await (await rt.get("plan")).result()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
