"""Each framework's example, with a real model, a real worker and a real SIGKILL.

An example has the agent `support`, whose tool `refund(order)` needs approval, adds a line to refunds.txt and
then takes BANK_SECONDS. Its model is MODEL, at OPENAI_BASE_URL.
"""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from perdure.testing import ScriptedModel, call, override
from tests.support.local_model import NAME, local_model
from tests.support.waiting import eventually, logged, reaches

EXAMPLES = Path(__file__).parents[2] / "examples"
PERDURE = Path(sys.executable).with_name("perdure")

FRAMEWORKS = [
    ("pydantic_ai_refunds", f"openai-chat:{NAME}"),
    ("openai_agents_refunds", NAME),
    ("langchain_refunds", f"openai:{NAME}"),
]
"""An example, and what its framework calls the local model."""

SHOWN = ("17", "23")
"""A model this small calls a tool only after it has seen that done."""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MODEL", raising=False)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture(scope="module")
def llama():
    with local_model() as server:
        yield server


def paid():
    return Path("refunds.txt").read_text().split()


@pytest.mark.parametrize("example", [name for name, _ in FRAMEWORKS])
def test_an_example_runs_by_itself(example, capsys):
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("Order 42 is refunded.\n")
    assert paid() == ["42"]


@pytest.mark.skipif(os.environ.get("PERDURE_TEST_ALL") != "1", reason="needs PERDURE_TEST_ALL=1")
@pytest.mark.xdist_group("local_model")
@pytest.mark.timeout(900)  # the first use installs the server and downloads the model
@pytest.mark.parametrize(("example", "model"), FRAMEWORKS)
async def test_an_example_waits_across_a_restart_is_killed_inside_the_payment_and_pays_once(
    example, model, llama, monkeypatch, tmp_path
):
    monkeypatch.setenv("MODEL", model)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{llama.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    file = str(EXAMPLES / f"{example}.py")
    url = f"sqlite:///{tmp_path}/agents.db"
    support = runpy.run_path(file)["support"]

    script = [
        each for order in SHOWN for each in (call("refund", order=order), f"Order {order} is refunded.")
    ]
    with override(support, model=ScriptedModel(script)):
        async with perdure.connect(url, agents=[support]) as rt:
            for order in SHOWN:
                run = await rt.start(support, f"Refund order {order}.", thread="ann")
                await rt.approve((await run.wait()).requests[0].id)
                await run.result()

    async with perdure.connect(url, agents=[support]) as rt:
        run = await rt.start(support, "Refund order 42.", thread="ann")
        (approval,) = (await run.wait()).requests
    assert (approval.kind, approval.arguments) == ("approval", {"order": "42"})
    assert paid() == [*SHOWN]

    slow_bank = os.environ | {"BANK_SECONDS": "600", "PERDURE_URL": url}
    with subprocess.Popen([PERDURE, "worker", file], env=slow_bank) as worker:
        try:
            async with perdure.connect(url, worker=False) as client:
                await client.approve(approval.id)
            await eventually(lambda: "42" in paid() or worker.poll() is not None)
        finally:
            worker.kill()
    assert worker.returncode == -signal.SIGKILL

    async with perdure.connect(url, agents=[support]) as rt:
        run = await rt.get(run.id)
        (doubt,) = (await reaches(run, "blocked")).requests
        assert (doubt.kind, doubt.tool) == ("doubt", "refund")
        await rt.resolve(doubt.id, "done", result="Order 42 is refunded.")
        assert "42" in await run.result()
        usage = (await run.state()).usage
        assert len(await logged(run, "model.completed")) == 2
    assert paid() == [*SHOWN, "42"]
    assert usage.input_tokens > usage.output_tokens > 0
