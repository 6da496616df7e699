"""The commands of compose.yaml, as plain processes on real databases."""

import re
import sys
from pathlib import Path

import httpx2
import pytest
import yaml

from tests.providers.wires import CHAT
from tests.support.waiting import eventually

SERVICES = yaml.safe_load((Path(__file__).parents[2] / "compose.yaml").read_text())["services"]


@pytest.mark.parametrize("name", ["gateway", "worker"])
def test_a_container_has_time_to_drain(name):
    service = SERVICES[name]
    assert int(service["stop_grace_period"].removesuffix("s")) > int(service["environment"]["PERDURE_DRAIN"])


@pytest.mark.parametrize("durable_kind", ["redis"], indirect=True)
@pytest.mark.slow
async def test_the_services_serve_the_starter_pass_their_checks_and_stop(shell, server, database):
    await shell("init", "--model", "openai-compatible:tiny")
    (shell.folder / ".env").write_text("PERDURE_TOKEN=0123456789abcdef")
    shell.env |= SERVICES["worker"]["environment"]
    shell.env |= {f"PERDURE_{name.upper()}": value for name, value in database.items()}
    local = {"0.0.0.0": "127.0.0.1", "8000": "0"}
    gateway = shell.start(*(local.get(word, word) for word in SERVICES["gateway"]["command"]))
    workers = [shell.start(*SERVICES["worker"]["command"]) for _ in range(2)]
    for each in (gateway, *workers):
        await each.says("Ctrl-C stops")
    address = re.search(r"127\.0\.0\.1:\d+", gateway.read()[1])[0]

    _, _, *check = SERVICES["gateway"]["healthcheck"]["test"]
    await shell(*(word.replace("127.0.0.1:8000", address) for word in check), command=[sys.executable])
    await shell(*SERVICES["worker"]["healthcheck"]["test"][2:])

    server.answer(CHAT.reply("Here."))
    headers = {"Authorization": "Bearer 0123456789abcdef"}
    with httpx2.Client(base_url=f"http://{address}/v1", headers=headers, trust_env=False) as client:
        client.post("runs", json={"agent": "assistant", "input": "Hello", "id": "first"}).raise_for_status()
        await eventually(lambda: client.get("runs/first").json().get("output") == "Here.")
    for each in (gateway, *workers):
        each.popen.terminate()
        assert (await each.done()).code == 0
