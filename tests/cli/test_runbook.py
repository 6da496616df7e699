"""The night of docs/how-to/runbook.md, with that page's own commands and real worker processes."""

import asyncio
import base64
import shlex

import pytest

import perdure
from tests.docs.manual import ROOT, blocks
from tests.support.model_server import Status, model_server
from tests.support.services import new_database
from tests.support.waiting import eventually, reaches

GOOD, BAD = "Pay the claim, and report its receipt.", "Pay the claim, and report it in verse."
APP = '''
import json

from pydantic import BaseModel

import perdure
from perdure.kernel import LLMResponse
from perdure.testing import call


class Settled(BaseModel):
    receipt: str


@perdure.tool
def pay(claim: str) -> str:
    """Pay a claim."""
    with open("effects", "a") as ledger:
        print(claim, file=ledger)
    return f"receipt for {claim}"


class Obedient:
    async def generate(self, request, on_text):
        results = [each.text for each in request.messages if each.role == "tool"]
        if not results:
            return LLMResponse((call("pay", claim=request.messages[0].text),))
        answer = "Roses are red" if "verse" in request.system else json.dumps({"receipt": results[0]})
        return LLMResponse((perdure.Text(answer),))


clerk = perdure.Agent("clerk", model=Obedient(), tools=[pay], output=Settled, instructions=INSTRUCTIONS)
app = perdure.App(agents=[clerk])
'''


@pytest.mark.slow
async def test_a_bad_deploy_is_mended_and_each_claim_is_paid_once(shell, postgres_url):
    page = [
        line for block in blocks(ROOT / "docs/how-to/runbook.md", "sh") for line in block.text.splitlines()
    ]

    async def do(command, code=0, last=True):
        """Type the page's next command. Unless this is the `last` time, it stays the next."""
        assert page[0].startswith(f"perdure {command}")
        return (await shell(*shlex.split(page.pop(0) if last else page[0])[1:], code=code)).out

    def write(instructions):
        (shell.folder / "app.py").write_text(f"INSTRUCTIONS = {instructions!r}\n{APP}")

    def kill(worker):
        worker.popen.kill()
        return worker.done()

    def failures_posted():
        return {each.body["data"]["id"] for each in pager.requests if each.body["type"] == "run.failed"}

    async def claim(number):
        return await rt.start("clerk", f"C-{number}", id=f"claim-{number}", metadata={"claim": f"C-{number}"})

    with model_server() as pager:
        pager.judge = lambda body: Status(200)
        async with new_database(postgres_url) as url, perdure.connect(url, worker=False) as rt:
            shell.env |= {
                "PERDURE_URL": url,
                "PERDURE_WEBHOOK__URL": pager.url,
                "PERDURE_WEBHOOK__SECRET": "whsec_" + base64.b64encode(b"s" * 32).decode(),
                "COLUMNS": "200",
            }
            write(GOOD)
            worker = shell.start("worker", "app.py")
            await (await claim(0)).result()
            await kill(worker)

            write(BAD)
            worker = shell.start("worker", "app.py")
            runs = [await claim(number) for number in (1, 2, 3)]
            await eventually(lambda: failures_posted() == {"claim-1", "claim-2", "claim-3"})
            assert "invalid_output" in await do("stats")

            await do("pause")
            late = await claim(4)
            await reaches(late, "queued", "paused")

            found = await do("runs --metadata")
            assert "claim-1" in found and "claim-2" not in found
            found = await do("runs --code")
            assert all(run.id in found for run in runs) and "claim-0" not in found
            assert "pay" in await do("show")
            assert BAD in await do("show claim-1 --prompt")

            await do("record")
            assert "FAIL" in await do("eval", code=1, last=False)
            write(GOOD)
            await do("eval")
            assert sorted(shell.effects) == ["C-0", "C-1", "C-2", "C-3"]

            await kill(worker)
            shell.start("worker", "app.py")
            await do("unpause")
            await do("rewind", last=False)
            await do("rewind")
            assert "claim-2" in await do("resume --all")
            assert (await runs[1].state()).status == "failed"
            await do("resume --all", last=False)
            await do("resume --all")

            mended = [await rt.get("claim-1-again"), *runs[1:], late]
            answers = await asyncio.gather(*(run.result() for run in mended))
            assert answers == [{"receipt": f"receipt for C-{number}"} for number in (1, 2, 3, 4)]
            assert BAD in (await runs[0].prompt(1)).system
            await do("doctor")
    assert sorted(shell.effects) == [f"C-{number}" for number in range(5)]
    assert page == []
