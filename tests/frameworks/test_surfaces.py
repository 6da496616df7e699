"""A guest on the command line, in traces, behind the gateway, and on providers' real SDKs."""

import subprocess
import sys

import pytest

import perdure
from tests.frameworks.test_examples import EXAMPLES
from tests.frameworks.test_pydantic_ai import Bank, Script, use
from tests.governance.test_telemetry import receiver  # noqa: F401
from tests.serving.served import served


@pytest.mark.slow
async def test_the_command_line_runs_it_with_a_trace_and_a_timeline(receiver, tmp_path):  # noqa: F811
    def command(*words):
        done = subprocess.run(
            [sys.executable, "-m", "perdure", *words],
            cwd=tmp_path,
            env=receiver.env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    example = (EXAMPLES / "pydantic_ai_refunds.py").read_text()
    (tmp_path / "app.py").write_text(example.replace(', approval=["refund"]', ""))
    assert "Order 42 is refunded." in command("run", "app.py", "Refund order 42.", "--id", "first")
    assert receiver.edges() == {
        (None, "invoke_agent support"): 1,
        ("invoke_agent support", "chat function:scripted:"): 2,
        ("invoke_agent support", "execute_tool refund"): 1,
    }
    timeline = command("show", "first")
    assert 'refund(order="42")' in timeline and "Order 42 is refunded." in timeline


async def test_the_gateway_serves_it():
    bank = Bank()
    teller = perdure.durable(bank.agent(Script(use("pay", cents=1), "Done.")), approval=["pay"])
    async with perdure.connect("memory://", agents=[teller]) as rt, served(rt) as site:
        owner = await site.client()
        (listed,) = (await owner.call("agents.list"))["items"]
        assert (listed["kind"], listed["tools"][0]["effect"]) == ("agent", "once")
        run = await owner.call("runs.start", agent="teller", input="Pay.")
        opened = await owner.until(run["id"], "request.opened")
        await owner.call("requests.approve", id=opened["data"]["id"])
        assert (await owner.until(run["id"], "run.completed"))["data"]["output"] == "Done."
    assert bank.paid == [1]
