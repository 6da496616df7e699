"""The methods over HTTP and JSON-RPC, and what guards them."""

import asyncio
import json
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from fastapi import FastAPI, Request
from websockets.exceptions import ConnectionClosed, InvalidStatus

import perdure
from perdure.serving import Gateway, Identity, create_app, error_response
from perdure.serving.gateway.handlers import HANDLERS
from perdure.serving.gateway.table import METHODS, STREAM
from perdure.serving.http.server import bound, listening
from perdure.testing import FunctionModel, ManualClock
from tests.serving import bank
from tests.serving.served import Client, ask, served, visiting
from tests.support.waiting import eventually

MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "serving.md"


@pytest.fixture
async def site():
    async with (
        perdure.connect("memory://", agents=bank.AGENTS) as rt,
        served(rt, origins=["https://app.example.com"]) as site,
    ):
        yield site


async def test_the_handlers_the_schema_and_the_manual_follow_the_table(site):
    assert set(HANDLERS) == set(METHODS)
    for name, handler in HANDLERS.items():
        assert list(handler.__annotations__.values())[1] is METHODS[name].params
    every = [*METHODS.values(), STREAM]
    paths = (await site.http.get("/openapi.json")).json()["paths"]
    for each in every:
        assert paths["/v1" + each.path][each.verb.lower()]["operationId"] == each.name
    rows = re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)` \| (\w+) \| (.*?) \|", MANUAL.read_text(), re.MULTILINE)
    assert [(*row[:3], re.findall(r"\w+", row[3])) for row in rows] == [
        (each.name, f"{each.verb} {each.path}", each.trust, list(each.params.model_fields)) for each in every
    ]


@asynccontextmanager
async def by_hand(client, line, rest="\r\n"):
    """A request on a bare connection, which writes and reads no more than the test does."""
    url = client.site.http.base_url
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(f"{line} HTTP/1.1\r\nhost: test\r\nauthorization: Bearer {client.token}\r\n{rest}".encode())
    try:
        async with asyncio.timeout(30):
            yield reader
    finally:
        writer.transport.abort()


async def pages(client, method, key="after", **params):
    found = [await client.call(method, **params)]
    while found[-1]["next"]:
        found.append(await client.call(method, **params, **{key: found[-1]["next"]}))
    return [each["items"] for each in found]


async def test_a_user_pages_through_runs_threads_history_and_events(connect):
    async with connect(bank.chat) as rt, served(rt) as site:
        alice, thread = await site.client("alice"), {"agent": "chat", "thread": "a/%2F é"}
        await rt.run(bank.chat, "the owner's", thread=thread["thread"])
        for id, name in [("r/1", thread["thread"]), ("r/2", "other"), ("r/3", thread["thread"])]:
            for _ in range(2):
                await alice.call("runs.start", agent="chat", input=id, id=id, thread=name)
            await alice.until(id, "run.completed")

        def only(key, found):
            return [[each[key] for each in page] for page in found]

        assert only("id", await pages(alice, "runs.list", limit=2)) == [["r/3", "r/2"], ["r/1"]]
        assert only("id", await pages(alice, "runs.list", thread="other", status="completed")) == [["r/2"]]
        assert only("run_id", await pages(alice, "threads.list", limit=1)) == [["r/3"], ["r/2"]]
        said = await pages(alice, "threads.history", "before", **thread, limit=3)
        assert only("text", said) == [["One.", "r/3", "Two."], ["r/1"]]
        assert only("seq", await pages(alice, "runs.events", id="r/1", limit=2)) == [[1, 2], [3]]
        await alice.call("threads.fork", **thread, at=said[0][0]["id"], to="copy")
        copied = await pages(alice, "threads.history", agent="chat", thread="copy")
        assert only("text", copied) == [["r/1", "One."]]
        assert (await alice.send("threads.delete", **thread)).status_code == 403
        owner, hers = await site.client(), "@alice~" + thread["thread"]
        assert await owner.call("threads.delete", agent="chat", thread=hers) == {"count": 2}
        assert await owner.call("callers.forget", id="alice") == {"count": 2}  # "other", and the fork
        assert (await alice.send("me.get")).status_code == 401
        assert len(await rt.history(bank.chat, thread["thread"])) == 2


async def test_an_owner_gets_trees_agents_schedules_workers_and_stats(site):
    owner = await site.client()
    await owner.call("runs.start", agent="looker", input="go", id="r")
    await owner.until("r", "run.completed")
    tree = (await owner.call("runs.tree", id="r"))["items"]
    assert [(each["agent"], each["depth"]) for each in tree] == [("looker", 0), ("clerk", 1)]
    assert [len((await owner.call("runs.list", roots=roots))["items"]) for roots in (False, True)] == [2, 1]
    agents = {each["name"]: each for each in (await owner.call("agents.list"))["items"]}
    assert [each["name"] for each in agents["looker"]["tools"]] == ["look", "clerk"]
    await owner.call("schedules.set", name="daily", agent="chat", cron="@daily")
    assert [each["name"] for each in (await owner.call("schedules.list"))["items"]] == ["daily"]
    assert len((await owner.call("workers.list"))["items"]) == 1
    assert sum(each["runs"] for each in (await owner.call("stats.get", since=60))["series"]) == 2


async def test_an_image_reaches_the_model():
    seer = perdure.Agent("seer", model=FunctionModel(lambda messages: messages[0].blocks[1].data.decode()))
    async with perdure.connect("memory://", agents=[seer]) as rt, served(rt) as site:
        alice, image = await site.client("alice"), {"type": "image", "media_type": "image/png"}
        run = await alice.call("runs.start", agent="seer", input=["What?", {**image, "data": "cGljdHVyZQ=="}])
        await alice.until(run["id"], "run.completed")
        assert (await alice.call("runs.get", id=run["id"]))["output"] == "picture"
        assert (
            await alice.send("runs.start", agent="seer", input=[{**image, "data": "é"}])
        ).status_code == 422


async def test_a_socket_signs_in_subscribes_and_survives_bad_messages(site):
    alice = await site.client("alice")
    async with Client(site, None).socket() as socket:
        assert (await ask(socket, "authenticate", token=alice.token))["result"]["caller"] == "alice"
        for text, code in [("{", -32700), ("[" * 5000, -32700), ("[]", -32600), ('{"method": 1}', -32600)]:
            await socket.send(text)
            assert json.loads(await socket.recv())["error"]["code"] == code
        assert (await ask(socket, "runs.explode"))["error"]["code"] == -32601
        await ask(socket, "runs.start", agent="booker", input="Hi", id="r")
        dropped = (await ask(socket, "runs.subscribe", id="r"))["result"]
        assert (await ask(socket, "runs.unsubscribe", **dropped))["result"] == {"count": 1}
        kept, kinds = (await ask(socket, "runs.subscribe", id="r"))["result"], []
        while (note := json.loads(await socket.recv()))["method"] == "runs.event":
            kinds.append((event := note["params"]["event"])["kind"])
            if event["kind"] == "request.opened":
                await alice.call("requests.approve", id=event["data"]["id"])
        assert (kinds[-1], kinds.count("run.completed")) == ("run.completed", 1)
        assert note["params"] == {**kept, "error": None}


async def test_bodies_that_are_too_large_too_deep_or_no_json_are_refused(site, monkeypatch):
    monkeypatch.setattr("perdure.serving.http.wire.MAX_BODY", 10_000)
    owner = await site.client()

    async def unannounced():
        yield b" " * 10_001

    deep = '{"agent": "failing", "input": ' + "[" * 64 + "]" * 64 + "}"
    bodies = [(b" " * 10_001, 413), (unannounced(), 413), (deep, 422), (b"\xff", 422), ("[]", 422)]
    for body, status in [*bodies, ('{"agent": "\\ud800"}', 422), ('{"agent": "chat", "delay": NaN}', 422)]:
        assert (await site.http.post("/v1/runs", content=body, headers=owner.headers)).status_code == status
    await owner.call("runs.start", agent="chat", input="Hi", id="r")
    assert (await owner.send("runs.subscribe", id="r", after="W1tb" * 2000)).status_code == 422


async def test_a_body_that_stops_half_way_is_refused(site, monkeypatch):
    monkeypatch.setattr("perdure.serving.http.guard.BODY_WITHIN", 0.05)
    async with by_hand(await site.client(), "POST /v1/runs", "content-length: 9\r\n\r\n{") as reader:
        assert b" 408 " in await reader.readline()
        await reader.readuntil(b'"code":"too_slow"')


async def test_only_its_own_and_the_allowed_origins_may_call(site):
    owner = await site.client()
    for origin, status in [
        (site.url, 200),
        ("https://app.example.com", 200),
        ("https://example.org", 403),
        ("null", 403),
    ]:
        assert (
            await site.http.get("/v1/me", headers=owner.headers | {"origin": origin})
        ).status_code == status
    with pytest.raises(InvalidStatus, match="403"):
        await owner.socket(origin="https://example.org")


async def test_streams_and_connections_are_limited_and_freed(site, monkeypatch):
    monkeypatch.setattr("perdure.serving.gateway.streams.MAX_STREAMS_PER_USER", 1)
    alice = await site.client("alice")
    await alice.call("runs.start", agent="booker", input="Hi", id="r")
    held = alice.stream("r")
    await anext(held)
    assert (await alice.send("runs.subscribe", id="r")).status_code == 429
    monkeypatch.setattr("perdure.serving.http.guard.MAX_CONNECTIONS", 1)
    assert (await alice.send("me.get")).status_code == 429
    await held.aclose()

    async def freed():
        return (await alice.send("me.get")).status_code == 200

    await eventually(freed)
    await alice.until("r", "run.started")


async def test_a_reader_that_takes_nothing_does_not_hold_up_the_run():
    text = ("x" * 10_000 + " ") * 900
    writer = perdure.Agent("writer", model=FunctionModel(lambda _: text))
    async with perdure.connect("memory://", agents=[writer]) as rt, served(rt) as site:
        owner, run = await site.client(), await rt.start(writer, "go", delay=0.3)
        async with site.http.stream("GET", f"/v1/runs/{run.id}/stream", headers=owner.headers):
            assert await run.result() == text


@pytest.mark.slow
async def test_a_reader_that_takes_nothing_is_dropped(monkeypatch):
    @perdure.workflow
    async def hoard(ctx) -> None:
        for number in range(8):  # more than the buffers of two sockets hold
            await ctx.call(bank.look, f"{number:900000}")
        await ctx.ask("Never answered?")

    async with perdure.connect("memory://", agents=[hoard]) as rt, served(rt) as site:
        owner = await site.client()
        await (await rt.start(hoard, id="r")).wait()
        monkeypatch.setattr("perdure.serving.http.keepalive.SEND_WITHIN", 0.2)
        monkeypatch.setattr("perdure.serving.gateway.streams.MAX_STREAMS", 1)

        async def freed():
            async with by_hand(owner, "GET /v1/runs/r/stream?after=wrong") as probe:
                return b" 429 " not in await probe.readline()

        async with by_hand(owner, "GET /v1/runs/r/stream") as reader:
            await reader.readuntil(b"run.started")
            await eventually(freed)
            assert b"request.opened" not in await reader.read()
        async with owner.socket(max_queue=1, max_size=None, compression=None, close_timeout=0) as socket:
            await ask(socket, "runs.subscribe", id="r")
            await socket.recv()
            await eventually(freed)


async def test_a_mounted_app_takes_the_applications_login_and_an_augments_webhook(monkeypatch):
    monkeypatch.setattr("perdure.serving.http.keepalive.HEARTBEAT", 0.05)

    class Webhook(perdure.Augment):
        def routes(self, router):
            @router.post("/more/{run}")
            async def more(run: str, request: Request):
                return await request.state.session.call("runs.signal", id=run, name="more", value="!")

    logins = {"Bearer cookie": Identity("shop", perdure.Caller("alice"))}
    async with perdure.connect("memory://", agents=[bank.asker], augments=[Webhook()]) as rt:
        app = FastAPI()
        app.mount(
            "/agents",
            create_app(
                Gateway(rt, signals=["more"]),
                authenticate=lambda asked: logins.get(asked.headers.get("authorization")),
            ),
        )
        async with listening(app, bound("127.0.0.1", 0)) as url, visiting(f"{url}/agents") as site:
            alice = Client(site, "cookie")
            for id in ("r", "a/b"):
                await alice.call("runs.start", agent="asker", input="Hi", id=id)
            question = await alice.until("r", "request.opened")
            await alice.call("requests.answer", id=question["data"]["id"], value="This")
            assert (await site.http.post("/v1/hooks/more/r")).status_code == 401
            assert (await site.http.post("/v1/hooks/more/r", headers=alice.headers)).status_code == 200
            assert await (await rt.tenant("shop").get("@alice~r")).result() == "This!"
            async for event in alice.stream("a/b"):  # noqa: B007
                logins.clear()
            assert event["error"]["code"] == "unauthenticated"


async def test_an_app_mounted_once_serves_each_runtime_in_turn_and_503_between():
    alice, rt, app = Identity("default", perdure.Caller("alice")), None, FastAPI()
    app.mount("/agents", agents := create_app(lambda: rt, authenticate=lambda _: alice))
    app.add_exception_handler(perdure.PerdureError, error_response)

    @app.get("/own")
    async def own():
        return await anext(Gateway(rt).session(alice, "http").stream(id="none", after=None))

    async with listening(app, bound("127.0.0.1", 0)) as url, visiting(f"{url}/agents") as site:
        client = Client(site, None)
        for agent in (bank.chat, bank.payer):
            assert (await client.send("me.get")).status_code == 503
            async with client.socket() as socket:
                with pytest.raises(ConnectionClosed, match="4503"):
                    await socket.recv()
            async with (
                perdure.connect("memory://", agents=[agent]) as rt,
                agents.router.lifespan_context(agents),
            ):
                async with client.socket() as socket:
                    listed = (await ask(socket, "agents.list"))["result"]["items"]
                assert [each["name"] for each in listed] == [agent.name]
                await client.call("runs.start", agent=agent.name, input="Hi", id="a/b")
                await client.until("a/b", "run.started")
                missing = await site.http.get(f"{url}/own")
                assert (missing.status_code, missing.json()["error"]["code"]) == (404, "not_found")
            rt = None
    with pytest.raises(perdure.ConfigError, match="an open runtime"):
        create_app("memory://")


@pytest.mark.slow
async def test_schemathesis_finds_no_server_error(tmp_path):
    async with perdure.connect(f"sqlite:///{tmp_path}/db", agents=[bank.chat]) as rt, served(rt) as site:
        # Known names get the requests past "not found".
        await rt.run(bank.chat, "Hi", id="r", thread="t")
        (tmp_path / "schemathesis.toml").write_text(
            '[dictionaries.agents]\nvalues = ["chat"]\n[dictionaries.runs]\nvalues = ["r"]\n[parameters]\n'
            '"path.id" = { dictionary = "runs", probability = 0.7 }\n'
            '"path.agent" = { dictionary = "agents", probability = 0.7 }\n'
            '"body.agent" = { dictionary = "agents", probability = 0.7 }\n'
        )
        process = await asyncio.create_subprocess_exec(
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{site.url}/openapi.json"),
            *(
                "--header",
                f"Authorization: Bearer {(await site.client()).token}",
                "--include-path-regex",
                "^/",
            ),
            *("--exclude-path-regex", "agui", "--phases", "fuzzing", "--max-examples", "15", "--seed", "1"),
            *("--checks", "not_a_server_error,response_schema_conformance", "--suppress-health-check", "all"),
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        finished = asyncio.create_task(process.communicate())
        while not (await asyncio.wait([finished], timeout=1))[0]:
            for run in await rt.runs(status="queued"):  # the stream of a delayed run would never end
                await (await rt.get(run.id)).cancel()
        report = finished.result()[0].decode()
        assert process.returncode == 0, report
        assert int(re.search(r"Tested: (\d+)", report)[1]) > len(METHODS), report


async def test_an_agent_needs_an_input_to_start_but_not_to_be_scheduled():
    @perdure.workflow
    async def tidy(ctx) -> None: ...

    async with perdure.connect("memory://", agents=[bank.chat, tidy]) as rt, served(rt) as site:
        owner = await site.client()
        refusal = await owner.send("runs.start", agent="chat")
        assert refusal.status_code == 422 and "chat needs a message" in refusal.text
        await owner.until((await owner.call("runs.start", agent="tidy"))["id"], "run.completed")
        await owner.call("schedules.set", name="daily", agent="chat", cron="0 9 * * *")


async def test_params_by_position_are_refused_under_the_id_of_the_request(site):
    async with (await site.client()).socket() as socket:
        await socket.send(json.dumps({"jsonrpc": "2.0", "id": 7, "method": "runs.get", "params": ["r"]}))
        reply = json.loads(await socket.recv())
    assert (reply["id"], reply["error"]["code"]) == (7, -32602)


async def test_what_is_not_found_says_where_to_look(site):
    owner, alice = await site.client(), await site.client("alice")
    assert "@CALLER~first" in (await owner.send("runs.get", id="first")).text
    assert "~" not in (await alice.send("runs.get", id="first")).text
    assert "/openapi.json" in (await site.http.get("/v1/nothing")).text


async def test_derived_ids_depend_on_a_salt_that_only_owners_see():
    clock, requests = ManualClock(), set()
    for _ in range(2):
        async with perdure.connect("memory://", agents=[bank.booker], clock=clock) as rt, served(rt) as site:
            owner, alice = await site.client(), await site.client("alice")
            for _ in range(2):
                await alice.call("runs.start", agent="booker", input="Hi", id="r")
            requests.add((await alice.until("r", "request.opened"))["data"]["id"])
            salt = (await owner.until("@alice~r", "run.started"))["data"]["salt"]
            assert salt not in json.dumps(await alice.call("runs.events", id="r"))
    assert len(requests) == 2


async def test_the_manuals_own_app_serves_its_agent(tmp_path, monkeypatch, no_ambient_settings):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], names)
    async with listening(names["app"], bound("127.0.0.1", 0)) as url, visiting(f"{url}/agents") as site:
        assert (await site.http.get("/readyz")).status_code == 200
        assert "/agents/openapi.json" in (await site.http.get("/nothing")).text
        assert (await names["on_mail"]("alice", "Hi"))[-1] == "run.completed"
