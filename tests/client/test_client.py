"""The blocking client. Each test's body runs in a thread, beside a worker on the test's own loop."""

import asyncio
import gc
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psycopg
import pytest

import perdure
from perdure import Agent, Caller, Client, ClientRun, Context, tool, workflow
from perdure.testing import FunctionModel
from tests.support.services import new_database


@dataclass
class Order:
    cents: int


@tool(approval=True)
def pay(cents: int) -> int:
    return cents


@workflow
async def double(ctx: Context, order: Order) -> Order:
    return Order(2 * order.cents)


@workflow
async def checkout(ctx: Context, order: Order) -> int:
    return await ctx.call(pay, order.cents) + await ctx.receive("tip", int)


parrot = Agent("parrot", model=FunctionModel(lambda messages: messages[-1].text))


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"


@pytest.fixture
def blocking(url):
    with Client(url, poll=0.01) as client:
        yield client


@pytest.fixture
def with_worker(url):
    async def beside(body):
        async with perdure.connect(url, agents=[double, checkout, parrot], settings={"poll": 0.01}):
            await asyncio.to_thread(body)

    return lambda body: asyncio.run(beside(body))


def threads():
    return [each for each in threading.enumerate() if each.name == "perdure-client"]


def parameters(function):
    """Each one's name with its default. Keywords that are gathered count one by one."""
    found = {}
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD:
            found |= dict.fromkeys(each.annotation.__args__[0].__annotations__, "an option")
        else:
            found[each.name] = each.default
    return found


@pytest.mark.parametrize(("original", "twin"), [(perdure.Runtime, Client), (perdure.Run, ClientRun)])
def test_it_has_every_method_with_every_parameter(original, twin):
    for name in [name for name in dir(original) if not name.startswith("_")]:
        method = getattr(twin, "close" if name == "aclose" else name, None)
        assert method, f"{twin.__name__} lacks {name}"
        assert method.__doc__
        assert not inspect.iscoroutinefunction(method)
        ours = parameters(method)
        for parameter, default in parameters(getattr(original, name)).items():
            assert ours.get(parameter, "missing") in (default, "an option"), (name, parameter)


def test_a_run_is_started_approved_signalled_and_read(blocking, with_worker):
    def body():
        run = blocking.start(checkout, Order(5), id="one")
        [request] = run.wait().requests
        assert blocking.requests() == [request]
        blocking.approve(request.id)
        run.signal("tip", 2)
        assert [event.kind for event in run.events()][-1] == "run.completed"
        assert run.result() == 7
        assert isinstance(again := run.rewind(2), ClientRun)
        assert again.state().rewound_from == "one"

        assert blocking.run(double, Order(2), id="two") == Order(4)
        assert blocking.get("two").result() == {"cents": 4}
        assert blocking.get("two", output=Order).result() == Order(4)
        stream = blocking.start(parrot, "Hello", thread="t").stream()
        assert "".join(each.data["text"] for each in stream if each.kind == "text.delta") == "Hello"
        assert [each.text for each in blocking.history(parrot, "t")] == ["Hello", "Hello"]

    with_worker(body)


def test_it_executes_nothing_and_a_wait_can_time_out(url):
    with Client(url, agents=[double]) as client:
        with pytest.raises(TimeoutError, match="Gave up on run slow"):
            client.run(double, Order(1), id="slow", timeout=0.05)
        with pytest.raises(TimeoutError):
            client.get("slow").wait(timeout=0.01)
        assert client.get("slow").state().status == "queued"
        with pytest.raises(perdure.InvalidInput, match="timeout"):
            client.run(double, Order(1), timeout=0)
        with pytest.raises(perdure.InvalidInput, match="not a valid Order"):
            client.start("double", "two")
        with pytest.raises(perdure.ConfigError, match="perdure worker"):
            client.serve()
        assert [each.id for each in client.runs()] == ["slow"]


def test_tenants_and_callers_are_kept_apart(blocking):
    acme = blocking.tenant("acme")
    run = acme.via("http", caller=Caller("ann")).start(double, Order(1))
    assert (run.state().tenant, run.state().caller) == ("acme", "ann")
    for stranger in (blocking, acme.via("http", caller=Caller("bob"))):
        with pytest.raises(perdure.RunNotFound):
            stranger.get(run.id)
    with pytest.raises(perdure.NotAllowed, match="Only an owner"):
        acme.via("http", caller=Caller("ann")).get(run.id).prompt()
    assert blocking.tenants() == ["acme"]


def test_threads_share_one_client_from_its_first_call(blocking, with_worker):
    def body():
        with ThreadPoolExecutor(16) as pool:
            results = list(pool.map(lambda cents: blocking.run(double, Order(cents)), range(48)))
        assert results == [Order(2 * cents) for cents in range(48)]
        assert len(threads()) == 1

    with_worker(body)


def test_progress_is_reported_on_the_callers_thread(blocking):
    seen = []
    for cents in range(2):
        blocking.start(double, Order(cents))

    def progress(done, total):
        seen.append((done, total, threading.get_ident(), len(blocking.runs())))

    assert len(blocking.cancel_all(rate=1000, progress=progress).done) == 2
    assert seen == [(done, 2, threading.get_ident(), 2) for done in (1, 2)]
    assert blocking.resume_all(dry_run=True).done == ()


def test_a_schedule_takes_its_options(blocking):
    blocking.schedule("daily", double, Order(1), cron="0 9 * * *", tz="Asia/Tokyo")
    assert [(each.name, each.tz) for each in blocking.schedules()] == [("daily", "Asia/Tokyo")]


def test_closing_ends_the_calls_in_flight_and_the_thread(blocking):
    run = blocking.start(double, Order(1))
    events = run.events()
    assert next(events).kind == "run.started"
    waiting = blocking._connection.submit(lambda rt: run._on(rt).result())
    blocking.close()
    with pytest.raises(perdure.Unavailable, match="closed during this call"):
        waiting.result()
    for call in (run.state, blocking.tenant("acme").runs, lambda: next(events)):
        with pytest.raises(perdure.PerdureError, match="client is closed"):
            call()
    assert threads() == []


def test_a_client_that_is_dropped_closes_once_its_runs_are(url):
    run = Client(url).start(double, Order(1))
    gc.collect()
    assert run.state().status == "queued"
    [thread] = threads()
    del run
    gc.collect()
    thread.join()


def test_it_connects_at_the_first_call_and_tries_again_after_a_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").write_text("A file is in the folder's way.")
    with Client("sqlite:///data/runs.db") as client:
        assert threads() == []
        with pytest.raises(perdure.ConfigError, match="cannot be opened"):
            client.runs()
        (tmp_path / "data").unlink()
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        assert client.runs() == []
    assert (tmp_path / "data/runs.db").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"url": "mysql://x"}, "scheme"), ({"pool_sise": 3}, "pool_size"), ({"agents": [pay]}, "no agent")],
)
def test_a_mistake_is_raised_where_the_client_is_made(arguments, message):
    with pytest.raises(perdure.ConfigError, match=message):
        Client(**arguments)


async def test_async_code_and_a_workflows_body_are_refused(blocking):
    @workflow(strict=False)
    async def sneaky(ctx: Context) -> None:
        blocking.start(double, Order(1))

    with pytest.raises(perdure.PerdureError, match="async code"):
        blocking.runs()
    async with perdure.connect("memory://", agents=[sneaky]) as rt:
        with pytest.raises(perdure.RunFailed, match="workflow's body"):
            await rt.run(sneaky)
    assert await asyncio.to_thread(blocking.runs) == []


@pytest.mark.slow
async def test_enqueue_has_the_clients_tenant_and_keys(postgres_url):
    keys = {"audit_key": "a" * 32, "encryption_key": "e" * 32}

    def enqueue():
        with Client(url, agents=[double], **keys) as client, psycopg.connect(url) as db:
            with pytest.raises(perdure.NotAllowed, match="via"):
                client.via("http", caller=Caller("ann")).enqueue(db, double, Order(1))
            with pytest.raises(perdure.InvalidInput, match="not a valid Order"):
                client.enqueue(db, "double", "two")
            return client.tenant("acme").enqueue(db, double, Order(1))

    async with new_database(postgres_url) as url, perdure.connect(url, agents=[double], settings=keys) as rt:
        run = await rt.tenant("acme").get(await asyncio.to_thread(enqueue))
        assert await run.result() == Order(2)
        assert (await rt.tenant("acme").verify()).ok
