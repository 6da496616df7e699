"""A run never goes on without what its tools have left in the deps. Each wait here replays the run."""

import asyncio
import logging
import queue
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

import agents
import pytest
from langchain.tools import ToolRuntime
from pydantic import BaseModel
from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import Hooks
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from perdure import RunFailed, durable
from perdure.fabric.engine.deps_digests import MAX_VALUES, field_digests
from tests.frameworks.chat_server import call, script
from tests.frameworks.test_openai_agents_and_langchain import both, of_langchain, of_openai, server  # noqa: F401
from tests.frameworks.test_pydantic_ai import Script, connect, request_of, use  # noqa: F401
from tests.support.waiting import eventually, logged, reaches


class Client:
    def __init__(self):
        self.calls = 0
        self._token = None

    def get(self):
        self.calls += 1
        self._token = object()


class AsyncClient:
    def __init__(self):
        self.sent = []

    async def send(self):
        self.sent.append("request")


@dataclass
class Shop:
    cart: list = field(default_factory=list)
    client: Client = field(default_factory=Client)
    mailer: AsyncClient = field(default_factory=AsyncClient)
    pool: queue.Queue = field(default_factory=queue.Queue)
    logger: logging.Logger = field(default_factory=lambda: logging.getLogger("shop"))
    _cache: dict = field(default_factory=dict)

    @cached_property
    def prices(self):
        return {"tea": 3}


def add(ctx: RunContext[Shop]) -> None:
    ctx.deps.cart.append("secret tea")


def clerk(change=add, fields=None, **options):
    def pay(ctx: RunContext[Shop]) -> int:
        return len(ctx.deps.cart)

    model = Script(use(change.__name__), use("pay"), "Done.")
    agent = Agent(model, name="clerk", tools=[change, pay], **(fields or {}))
    return durable(agent, approval=["pay"], **options), model


async def approved(rt, guest, meanwhile=lambda: None):
    run = await rt.start(guest, "Buy.", id="run")
    request = await request_of(run)
    meanwhile()
    await rt.approve(request.id)
    return run


async def blocked(run):
    await reaches(run, "blocked")
    return (await run.state()).reason


async def test_a_run_that_has_lost_a_change_is_blocked_until_its_deps_have_it(connect, caplog):  # noqa: F811
    guest, model = clerk()
    async with connect(guest, deps=lambda meta: Shop()) as rt:
        run = await approved(rt, guest)
        reason = await blocked(run)
        assert "add changed the field cart of the deps" in reason
        assert "connect(deps=)" in reason
        assert "secret tea" not in str(await logged(run, "value.recorded"))
    assert "clerk changed during add" in caplog.text
    async with connect(guest, deps=lambda meta: Shop(["secret tea"])) as rt:
        await reaches(await rt.get("run"), "completed")
    assert model.told == [None, 1]


async def test_shared_deps_keep_their_changes_until_a_restart(connect):  # noqa: F811
    shop = Shop()
    guest, model = clerk()
    async with connect(guest, deps=shop) as rt:
        await (await approved(rt, guest, meanwhile=lambda: shop.cart.append("another's"))).result()
    assert model.told == [None, 2]

    async with connect(clerk(deps=Shop())[0]) as rt:
        request = await request_of(await rt.start("clerk", "Buy.", id="second"))
    async with connect(clerk(deps=Shop())[0]) as rt:
        await rt.approve(request.id)
        assert "cart" in await blocked(await rt.get("second"))
    async with connect(clerk(deps=Shop(), strict=False)[0]) as rt:
        await reaches(await rt.get("second"), "completed")


async def test_a_replayed_hook_cannot_undo_a_change_unnoticed(connect):  # noqa: F811
    hooks = Hooks(before_run=lambda ctx: ctx.deps.cart.clear())
    guest, _ = clerk(fields={"capabilities": [hooks]})
    async with connect(guest, deps=Shop()) as rt:
        assert "cart" in await blocked(await approved(rt, guest))


async def test_a_callbacks_change_counts_too(connect):  # noqa: F811
    def greet(ctx: RunContext[Shop]) -> str:
        ctx.deps.cart[:] = ["gift"]
        return "Sell."

    def look() -> None: ...

    guest, _ = clerk(look, {"instructions": greet})
    async with connect(guest, deps=lambda meta: Shop()) as rt:
        assert "greet changed the field cart" in await blocked(await approved(rt, guest))


async def test_clients_pools_loggers_and_caches_may_change(connect):  # noqa: F811
    async def look(ctx: RunContext[Shop]) -> None:
        ctx.deps.client.get()
        await ctx.deps.mailer.send()
        ctx.deps.pool.put(1)
        ctx.deps.logger.getChild("new").info("Looked.")
        ctx.deps._cache["tea"] = ctx.deps.prices["tea"]
        await asyncio.sleep(0)

    guest, _ = clerk(look)
    async with connect(guest, deps=lambda meta: Shop()) as rt:
        assert await (await approved(rt, guest)).result() == "Done."


async def test_a_rewind_does_not_take_a_result_without_its_change(connect):  # noqa: F811
    guest = durable(Agent(Script(use("add"), "Done."), name="clerk", tools=[add]))
    async with connect(guest, deps=lambda meta: Shop()) as rt:
        run = await rt.start(guest, "Buy.")
        await run.result()
        with pytest.raises(RunFailed, match="add changed the deps in the original"):
            await (await run.rewind(2)).result()


@both
async def test_in_the_other_frameworks(server, connect, make):  # noqa: F811
    def add(runtime: agents.RunContextWrapper if make is of_openai else ToolRuntime[dict]) -> str:
        """Add tea."""
        runtime.context["seat"] = "12A"
        return "added"

    def pay() -> str:
        """Pay."""
        raise AssertionError

    script(server, call("add"), call("pay"))
    guest = make(server, [add, pay], approval=["pay"])
    async with connect(guest, deps=lambda meta: {"seat": None}) as rt:
        assert "add changed the field seat" in await blocked(await approved(rt, guest))


async def test_in_the_object_that_langchain_makes_of_a_dict(server, connect):  # noqa: F811
    def add(runtime: ToolRuntime[Order]) -> str:
        """Add tea."""
        runtime.context.cents = 3
        return "added"

    script(server, call("add"), call("add"))
    guest = of_langchain(server, [add], approval=["add"], context_schema=Order)
    async with connect(guest, deps={"cents": 0}) as rt:
        run = await approved(rt, guest)
        await eventually(lambda: logged(run, "tool.completed"))
        await eventually(rt.requests)
        await rt.approve((await rt.requests())[0].id)
        assert "add changed the field cents" in await blocked(run)


class Order(BaseModel):
    cents: int = 0


@dataclass(slots=True)
class Slotted:
    order: Order = field(default_factory=Order)


class Cart:
    def __init__(self):
        self.items = {"tea": 1}
        self.owner = self

    def add(self):
        self.items["tea"] += 1


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (Slotted, lambda deps: setattr(deps.order, "cents", 1)),
        (Order, lambda deps: setattr(deps, "cents", 1)),
        (Cart, Cart.add),
        (lambda: SimpleNamespace(cart=Cart()), lambda deps: deps.cart.add()),
        (lambda: SimpleNamespace(user=None), lambda deps: setattr(deps, "user", AsyncClient())),
        (lambda: {"seen": {"a", "b"}}, lambda deps: deps["seen"].add("c")),
        (lambda: {"user": "ann"}, dict.clear),
        (lambda: {"scan": bytearray(9000)}, lambda deps: deps["scan"].__setitem__(4000, 1)),
        (lambda: {"draft": "a" * 9000}, lambda deps: deps.update(draft="a" * 8999 + "\ud800")),
        (lambda: list(range(2 * MAX_VALUES)), list.pop),
    ],
)
def test_a_change_is_seen_at_any_depth(make, change):
    deps = make()
    before = field_digests(deps)
    assert before == field_digests(make())
    change(deps)
    assert field_digests(deps) != before


def test_reading_an_orms_object_is_no_change():
    class Base(DeclarativeBase):
        pass

    class Customer(Base):
        __tablename__ = "customers"
        id: Mapped[int] = mapped_column(primary_key=True)

    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        deps = {"customer": Customer(id=7), "session": session}
        session.add(deps["customer"])
        session.commit()  # which makes it load its columns anew
        before = field_digests(deps)
        assert deps["customer"].id == 7
        assert field_digests(deps) == before
    engine.dispose()


def test_a_new_client_is_not_taken_for_the_one_that_was_in_its_place():
    assert len({field_digests({"client": AsyncClient()})["client"] for _ in range(20)}) == 20
