"""What a strict workflow's body may not do, and what it may."""

import asyncio
import csv
import dataclasses
import datetime as dt
import functools
import gc
import io
import logging
import os
import random
import secrets
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from time import time as wall_clock
from types import SimpleNamespace

import numpy as np
import psycopg
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from pydantic import BaseModel, Field

import perdure
from perdure import Context, RunFailed, tool, workflow
from perdure.testing import settle


async def output(flow, *input):
    async with perdure.connect("memory://", agents=[flow], settings={"keep_parked": 0}) as rt:
        return await rt.run(flow, *input)


async def failure(flow, *input):
    with pytest.raises(RunFailed) as caught:
        await output(flow, *input)
    return caught.value


@pytest.fixture
def world(tmp_path):
    """Things that were opened before the run, and a check that nothing has touched them."""
    kept = tmp_path / "kept"
    kept.write_text("as it was")
    near, far = socket.socketpair()
    with (
        near,
        far,
        socket.create_server(("127.0.0.1", 0)) as server,
        closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as database,
        kept.open("a", buffering=1) as file,
        ThreadPoolExecutor(1) as pool,
    ):
        database.execute("CREATE TABLE sales (cents)")
        pool.submit(int).result()
        yield SimpleNamespace(**locals(), new=tmp_path / "new")
        assert database.execute("SELECT * FROM sales").fetchall() == []
        for each, take in ((far, lambda: far.recv(1)), (server, server.accept)):
            each.setblocking(False)
            with pytest.raises(BlockingIOError):
                take()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["kept", "shop.db"]
    assert kept.read_text() == "as it was"


@tool(effect="read")
def look(path: str) -> None:
    Path(path).touch()


FORBIDDEN = [
    lambda w: socket.create_connection(w.server.getsockname()),
    lambda w: w.near.sendall(b"pay"),
    lambda w: w.database.execute("INSERT INTO sales VALUES (5)"),
    lambda w: w.database.cursor().executemany("INSERT INTO sales VALUES (?)", [(5,)]),
    lambda w: sqlite3.connect(w.new),
    lambda w: subprocess.run(["touch", w.new]),
    lambda w: os.system(f"touch {w.new}"),
    lambda w: threading.Thread(target=w.new.touch).start(),
    lambda w: w.pool.submit(w.new.touch),
    lambda w: asyncio.get_running_loop().run_in_executor(None, w.new.touch),
    lambda w: w.new.write_text("x"),
    lambda w: w.file.write("more\n"),
    lambda w: csv.writer(w.file).writerow([5]),
    lambda w: w.kept.unlink(),
    lambda w: w.kept.rename(w.new),
    lambda w: w.new.mkdir(),
    lambda w: look(str(w.new)),
]


@pytest.mark.parametrize("act", FORBIDDEN)
async def test_an_outside_effect_fails_the_run_before_it_happens_however_often_it_is_caught(act, world):
    @workflow
    async def stubborn(ctx: Context) -> None:
        for _ in range(3):
            with suppress(BaseException):
                act(world)
        await ctx.call(look, str(world.new))

    error = await failure(stubborn)
    assert error.code == "real_io"
    assert f"test_strict.py:{act.__code__.co_firstlineno}," in error.message
    assert "ctx.call" in error.message
    assert sys.getprofile() is None


async def test_a_postgres_connection_that_was_opened_earlier_is_refused(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("CREATE TEMPORARY TABLE sales (cents int)")

        @workflow
        async def sell(ctx: Context) -> None:
            connection.execute("INSERT INTO sales VALUES (5)")

        assert (await failure(sell)).code == "real_io"
        assert connection.execute("SELECT * FROM sales").fetchall() == []


async def test_dropping_a_parked_body_runs_no_clean_up_and_reaching_it_fails_the_run(world):
    async def lines():
        try:
            yield 1
        finally:
            world.new.touch()

    @workflow
    async def hold(ctx: Context) -> None:
        try:
            async for _ in lines():
                await ctx.receive("go")
        finally:
            world.near.send(b"released")

    async with perdure.connect("memory://", agents=[hold], settings={"keep_parked": 0}) as rt:
        run = await rt.start(hold)
        await settle(rt)
        await run.signal("go")
        with pytest.raises(RunFailed, match="real_io"):
            await run.result()


async def test_a_dropped_body_whose_clean_up_yields_leaves_nothing_to_the_garbage_collector(world):
    @workflow
    async def hold(ctx: Context) -> None:
        try:
            await ctx.receive("go")
        except BaseException:
            try:
                await asyncio.sleep(0)  # as anyio's streams do, inside Pydantic AI
            finally:
                world.new.touch()

    async with perdure.connect("memory://", agents=[hold]) as rt:
        await rt.start(hold)
        await settle(rt)
    del rt
    gc.collect()
    assert not world.new.exists()


async def test_imports_reads_logs_and_the_engines_own_work_are_let_through(tmp_path, monkeypatch, capsys):
    (tmp_path / "busy_module.py").write_text(
        "import time\nopen(__file__ + '.seen', 'w').close()\ntime.time()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    log = logging.Logger("shop")
    log.addHandler(handler := logging.FileHandler(tmp_path / "log", delay=True))

    class Order(BaseModel):
        id: uuid.UUID = Field(default_factory=lambda: uuid.uuid4())

    @dataclasses.dataclass
    class Note:
        at: float = dataclasses.field(default_factory=time.time)

    def stamp(order: Order) -> float:
        return time.time()

    @workflow
    async def polite(ctx: Context, order: Order) -> int:
        import busy_module  # noqa: F401

        async def roll() -> float:
            return random.random()

        started = time.perf_counter()
        Note()
        for each, arguments in ((stamp, [{}]), (roll, [])):
            await ctx.call(each, *arguments)
        random.Random(ctx.random()).shuffle([ctx.now(), ctx.uuid()])
        np.random.default_rng(7).random()
        time.strftime("%Y", time.gmtime(0))
        csv.writer(io.StringIO()).writerow("x")
        io.StringIO().write("x")
        with closing(sqlite3.connect(":memory:")) as scratch:
            scratch.cursor().execute("SELECT 1")
        log.warning("took %s", time.perf_counter() - started)
        print("printed")
        sys.stdout.write("written")
        return len((tmp_path / "busy_module.py").read_text().splitlines())

    with closing(handler):
        assert await output(polite, {}) == 3
    assert "took" in (tmp_path / "log").read_text()
    assert capsys.readouterr().out == "printed\nwritten"


class Calendar:
    def today(self):
        return self._read()

    def _read(self):
        return dt.date.today()


@functools.cache
def decorated():
    return secrets.token_hex()


def imports_late():
    from datetime import datetime as moment

    read = moment.now
    return read()


def nested():
    def inner(again):
        return inner(False) if again else uuid.uuid1()

    return inner(True)


def apply(function):
    return function()


def year(today=None):
    return (today or dt.date.today()).year


def month(*, today=None):
    if today is None:
        today = dt.date.today()
    return today.month


def label(today=None):
    return year(today), month(today=today)


def seeded(seed):
    generator = np.random.RandomState(seed)
    return generator.rand(), np.random.Generator(np.random.PCG64(seed)).random()


class Invoice(BaseModel):
    cents: int = 5
    lines: list[str] = Field(default_factory=list)
    number: str = Field(default_factory=lambda: uuid.uuid4().hex)


@dataclasses.dataclass
class Visit:
    at: float = dataclasses.field(default_factory=time.time)


def renumbered():
    invoice = Invoice()
    invoice.number = "7"
    return invoice.number


SHARED = random.Random(1)
UTC_NOW = functools.partial(dt.datetime.now, dt.UTC)
UNREPEATABLE = [
    lambda: wall_clock(),
    lambda: time.strftime("%Y"),
    lambda: dt.datetime.utcnow(),
    lambda: UTC_NOW(),
    lambda: Calendar().today(),
    lambda: random.choice("ab"),
    lambda: random.Random().random(),
    lambda: SHARED.random(),
    lambda: os.urandom(4),
    lambda: np.random.rand(),
    lambda: np.random.default_rng(),
    lambda: apply(uuid.uuid4),
    lambda: sorted("ab", key=lambda _: random.random()),
    lambda: year(None),
    lambda: month(),
    lambda: label(),
    lambda: np.random.RandomState(),
    lambda: Invoice(cents=7).number,
    lambda: Visit().at,
    decorated,
    imports_late,
    nested,
]


@pytest.mark.parametrize("read", UNREPEATABLE)
async def test_a_body_that_reads_the_time_or_a_random_source_fails_before_any_effect(read):
    paid = []

    @workflow
    async def late(ctx: Context) -> None:
        await ctx.call(pay)
        read()

    async def pay() -> None:
        paid.append(1)

    error = await failure(late)
    assert (error.code, paid) == ("nondeterministic", [])
    assert "test_strict.py:" in error.message


REPEATABLE = [
    lambda now: year(now),
    lambda now: month(today=now),
    lambda now: label(now),
    lambda now: seeded(3),
    lambda now: (Invoice().cents, Invoice().lines, Invoice(number="7").number, renumbered()),
    lambda now: Visit(now.timestamp()).at,
]


@pytest.mark.parametrize("compute", REPEATABLE)
async def test_a_clock_or_seed_that_is_only_a_fallback_is_no_fault_when_the_value_is_given(compute):
    @workflow
    async def careful(ctx: Context) -> bool:
        now = ctx.now()
        return compute(now) == compute(now)

    assert await output(careful)


async def test_an_object_with_a_generated_default_may_go_to_one_call_and_not_to_two():
    numbers = []

    async def book(invoice: Invoice) -> None:
        numbers.append(invoice.number)

    @workflow
    async def once(ctx: Context) -> None:
        invoice = Invoice()
        await ctx.call(book, invoice)

    @workflow
    async def twice(ctx: Context) -> None:
        invoice = Invoice()
        await ctx.call(book, invoice)
        await ctx.call(book, invoice=invoice)

    assert "Invoice.number" in (await failure(twice)).message
    assert numbers == []
    await output(once)
    assert len(numbers) == 1


async def test_a_span_lets_its_export_through_and_not_the_code_that_it_wraps(world, tmp_path_factory):
    spans = tmp_path_factory.mktemp("spans") / "spans"
    provider = TracerProvider(shutdown_on_exit=False)
    tracer = provider.get_tracer("shop")

    @workflow
    async def traced(ctx: Context) -> None:
        tracer.start_span("cart").end()
        await ctx.sleep(0)
        tracer.start_as_current_span("pay")(world.new.touch)()

    with spans.open("w") as file:
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=file)))
        assert "changes a file" in (await failure(traced)).message
    assert "cart" in spans.read_text()


async def test_a_read_that_the_source_does_not_show_fails_when_it_is_made():
    readers = {"id": uuid.uuid4}

    @workflow
    async def hidden(ctx: Context) -> str:
        return str(readers["id"]())

    assert (await failure(hidden)).code == "nondeterministic"


async def test_strict_false_opts_out(tmp_path):
    @workflow(strict=False)
    async def loose(ctx: Context) -> int:
        return (tmp_path / "note").write_text(uuid.uuid4().hex)

    assert await output(loose) == 32
