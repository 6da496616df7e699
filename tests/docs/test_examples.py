"""Every Python block of the manual is executed, and so are the tests that it defines.

A page that needs more has a scene: a function, named after it, that supplies what the blocks assume and uses
what they define.
"""

import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import psycopg
import pytest
import uvicorn
from fastapi.testclient import TestClient
from pydantic_ai.models.test import TestModel

import perdure
import perdure.serving
from perdure.infrastructure.providers.resolve import PROVIDERS
from perdure.kernel import BlobStore
from perdure.testing import ScriptedModel, call, crash_test, override
from tests.docs import web_servers
from tests.docs.manual import MANUAL, PAGES, blocks
from tests.docs.reader import Reader
from tests.support.bot_api import TOKEN, BotAPI
from tests.support.model_server import Stream, model_server
from tests.support.services import new_database
from tests.support.waiting import eventually

PRINTS = {
    "a2a": ["A2A shipper asks: To which city?", "It is on its way."],
    "admission": ["Hello.\n", "caller_per_minute"],
    "agents": ["It is 5.\nBilling here.\n"],
    "audit": ["True"],
    "backends": ["Hello. "],
    "chains": ["We are out of screws."],
    "context": ["large"],
    "files": ["+Hello", "Done."],
    "frameworks": ["Refunding\n", '"refund":"refunded"'],
    "governance": ["Please ask billing.", "The code is ****.", "is on the gold plan."],
    "knowledge": ["We refund within 30 days."],
    "rewind": ["receipt 1 [500]"],
    "langgraph": ["Published: On tea. On rain."],
    "manual_agents": [
        "It has shipped.\n",
        "4 messages\n",
        "Triage(team='billing', urgent=True)",
        "You get it in five days.",
    ],
    "manual_effects": ["Charged once: [1999]", "{'order_id': '42', 'cents': 9000}\nRefunded."],
    "manual_production": ["queued\n"],
    "manual_workflows": ["Notes on tea. Notes on rain.\n", "shipped\n", "Released the stock\ncancelled\n"],
    "memory": ["Noted.", "Is allergic to peanuts"],
    "messages": ["shipped"],
    "planning": ["Renew the certificate", "0 9 * * MON"],
    "secrets": ["Card (card) was refused by https://bank.example.com/pay?***"],
    "workflows": ["Ode to rain\nOde to tea\n2\n"],
}
SCENES = {}
IN_A_KERNEL = {"notebooks"}
"""tests/client/test_notebook.py runs these."""


class StandIn(ScriptedModel):
    """For every "provider:name", so that no example reaches a hosted model."""

    def __init__(self, name):
        super().__init__([f"I stand in for {name}."])

    async def aclose(self):
        """A runtime closes the clients that it makes."""


def name_of(page):
    """The short manual's pages have namesakes in the other folders."""
    return f"manual_{page.stem}" if page in MANUAL else page.stem.lower()


def scene(function):
    SCENES[function.__name__] = function
    return function


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.stem not in IN_A_KERNEL],
    ids=name_of,
)
@pytest.mark.slow
def test_examples(page, request, monkeypatch, capsys, cached_bytecode):
    for provider in PROVIDERS:
        monkeypatch.setitem(PROVIDERS, provider, StandIn)
    with closing(Reader(page, request)) as reader:
        SCENES.get(name_of(page), Reader.read)(reader)
    assert reader.unread == []
    for text in PRINTS.get(name_of(page), []):
        assert text in reader.printed


def test_each_scene_and_output_has_its_page():
    assert {*SCENES, *PRINTS} <= {name_of(page) for page in PAGES if blocks(page, "python")}


async def results(rt, agent):
    """What the tools of one run gave, with every approval granted."""
    run = await rt.start(agent, "Go.")
    while requests := (await run.wait()).requests:
        await rt.approve(requests[0].id)
    await run.result()
    return [event.data["result"] async for event in run.events() if event.kind == "tool.completed"]


def caller_of(tool, **arguments):
    return perdure.Agent(
        "caller", model=ScriptedModel([call(tool.spec.name, **arguments), "Done."]), tools=[tool]
    )


@scene
def readme(page):
    page.read(1)
    replies = [call("find_order", order_id="42"), call("refund", order_id="42", cents=1999), "Done."]
    page.enter(override(page.support, model=ScriptedModel(replies)))
    rt = page.enter(perdure.connect(agents=[page.support]))
    order, refund = page.wait(results(rt, page.support))
    assert order == {"id": "42", "cents": 1999}
    assert refund.startswith("Refunded 1999 cents under key ")

    page.patch.setenv("ANTHROPIC_API_KEY", "unused")
    page.read()
    page.enter(override(page.support, model=TestModel()))
    rt = page.enter(perdure.connect("memory://", agents=[page.support]))
    assert page.wait(results(rt, page.support)) == ["refunded"]


@scene
def manual_tutorial(page):
    page.read()
    page.type_commands()
    assert sorted(Path("ledger.txt").read_text().splitlines()) == ["42 1999", "7 500", "8 500"]


@scene
def fastapi(page):
    page.read()
    serve_two_tenants(page)
    page.patch.setenv("PERDURE_URL", page.enter(new_database(page.fixture("postgres_url"))))
    serve_two_tenants(page)


def serve_two_tenants(page):
    def ask(tenant, user, method, path, **body):
        return web.request(method, path, headers={"X-Login": f"{tenant} {user}"}, json=body or None)

    def decide(tenant, approve):
        [request] = page.wait(eventually(lambda: ask(tenant, "boss manager", "GET", "/approvals").json()))
        assert request["arguments"] == {"order_id": "42", "cents": 9000}
        path = f"/approvals/{request['id']}"
        assert ask(tenant, "customer", "GET", "/approvals").json() == []
        assert ask(tenant, "customer", "POST", path, approve=True).status_code == 403
        assert ask("other", "boss manager", "POST", path, approve=True).status_code == 404
        assert ask(tenant, "boss manager", "POST", path, approve=approve).status_code == 204
        assert ask(tenant, "boss manager", "POST", path, approve=not approve).status_code == 409
        page.wait(eventually(lambda: ask(tenant, "customer", "GET", "/tickets/1").json()["answer"]))

    with TestClient(page.app) as web:
        for tenant in ("acme", "globex", "acme"):
            assert ask(tenant, "customer", "PUT", "/tickets/1", text="Refund order 42").status_code == 202
        assert ask("acme", "customer", "PUT", "/tickets/1", text="Something else").status_code == 409
        assert ask("acme", "neighbour", "GET", "/tickets/1").status_code == 404
        assert ask("acme", "customer", "GET", "/tickets/1").json() == {"status": "queued", "answer": None}
        command = [sys.executable, "-m", "perdure", "worker", "worker.py"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            try:
                told = sorted(worker.stdout.readline().partition(" about ")[0] for _ in range(2))
                decide("acme", True)
                decide("globex", False)
            finally:
                worker.terminate()
            assert told == ["Tell role:manager of acme", "Tell role:manager of globex"]
            assert worker.stdout.read() == "acme pays 9000 cents to customer\n"
    assert worker.returncode == 0


@scene
def django(page):
    page.save()
    web_servers.serve_flask(page)
    web_servers.serve_django(page)


@scene
def backends(page):
    page.read()
    assert page.backend.outcomes["applied"] >= 2
    # The rest of the suite checks only what the example inherits.
    command = [sys.executable, "-m", "pytest", "-p", "asyncio", "-o", "asyncio_mode=auto", "-k", "commit"]
    page.patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@scene
def effects(page):
    page.read()
    crash_test(
        caller_of(page.refund, cents=500),
        "Refund me.",
        setup=page.ledger.clear,
        resolve=lambda request: pytest.fail("reconcile left a doubt to a person"),
        check=lambda outcome: list(page.ledger.values()) == [500],
    )


@scene
def workflows(page):
    page.read()
    rt = page.enter(perdure.connect("memory://", agents=[page.onboard]))

    async def onboard():
        run = await rt.start(page.onboard, "customer")
        await run.signal("confirmed")
        await run.result()
        return [event.data["tool"] async for event in run.events() if event.kind == "tool.completed"]

    assert page.wait(onboard()) == ["screen", "email"]


@scene
def production(page):
    page.read()
    url = page.enter(new_database(page.fixture("postgres_url")))
    db = page.enter(psycopg.connect(url, autocommit=True))
    db.execute("CREATE TABLE orders (id text); CREATE TABLE accounts AS SELECT 'a' AS id, 0 AS cents")
    model = ScriptedModel([call("credit", account="a", cents=5), "Confirmed."])
    rt = page.enter(perdure.connect(url, agents=[perdure.Agent("support", model=model, tools=[page.credit])]))
    page.place_order(url, "42")
    assert page.wait(page.wait(rt.get("confirm-42")).result()) == "Confirmed."
    assert db.execute("SELECT orders.id, cents FROM orders, accounts").fetchall() == [("42", 5)]


@scene
def serving(page):
    page.read()

    async def with_a_session(scope, receive, send):
        await page.app({**scope, "session": session}, receive, send)

    session = {}
    with TestClient(with_a_session) as web:
        assert web.get("/agents/v1/me").status_code == 401
        session["user"] = "customer"
        assert web.post("/agents/v1/runs", json={"agent": "helper", "input": "Hi"}).is_success
        assert web.portal.call(page.on_mail, "sender", "Hi")[-1] == "run.completed"


@scene
def channels(page):
    api = page.enter(BotAPI())

    async def one_message(server):
        api.write(123456, "Hi")
        await api.shown(123456, "I stand in")

    page.patch.setenv("TELEGRAM_TOKEN", TOKEN)
    page.patch.setattr(perdure.serving, "Telegram", partial(perdure.serving.Telegram, base_url=api.url))
    page.patch.setattr(uvicorn, "Config", partial(uvicorn.Config, port=0, log_config=None))
    page.patch.setattr(uvicorn.Server, "main_loop", one_message)
    page.read()
    assert api.texts(123456) == ["I stand in for claude-sonnet-5-5."]


@scene
def models(page):
    server = page.enter(model_server())
    choice = {"index": 0, "delta": {"content": "Hello."}, "finish_reason": "stop"}
    server.answer(Stream([{"choices": [choice]}, "[DONE]"]))
    page.read(1, {"http://localhost:8000": server.url})
    assert perdure.run(page.agent, "Hi", "memory://") == "Hello."
    assert server.last["model"] == "qwen3"

    page.read()
    page.enter(override(page.agent, model=ScriptedModel([call("bash", command="ls"), "Done."])))
    rt = page.enter(perdure.connect("memory://", agents=[page.agent]))
    assert page.wait(results(rt, page.agent)) == ["This machine runs no commands."]


@scene
def planning(page):
    page.read()

    @perdure.tool(effect="read")
    async def read_report(ctx: perdure.ToolContext, run_id: str, key: str) -> str:
        blobs = await ctx.host.store(BlobStore)
        return (await blobs.get(ctx.tenant, run_id, key)).decode()

    @perdure.workflow
    async def save_and_read(ctx: perdure.Context, text: str) -> str:
        return await ctx.call(read_report, ctx.run_id, await ctx.call(page.save_report, text))

    assert perdure.run(save_and_read, "All is well.", "memory://") == "All is well."
