"""An agent whose script pays in a loop. As a program it is a worker, which is killed in the fourth round."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import perdure
from perdure.capabilities import Chains
from perdure.testing import FunctionModel, call

SCRIPT = """
import random
paid = []
for n in range(6):
    await look(n=n)
    paid.append(await pay(what=f"{n}:{random.random()}"))
paid
"""


def payer(book, dies):
    @perdure.tool(effect="idempotent")
    async def look(n: int) -> None:
        if dies and n == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    async def pay(what: str) -> str:
        with book.open("a") as file:
            print(what, file=file)
        return what

    model = FunctionModel(lambda said: said[-1].text if said[1:] else call("run_script", code=SCRIPT))
    return perdure.Agent("payer", model=model, tools=[look, pay], augments=[Chains()])


async def main(url, book):
    async with perdure.connect(url, agents=[payer(Path(book), True)], lease=2) as rt:
        await (await rt.start("payer", "go", id="payroll")).result()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
