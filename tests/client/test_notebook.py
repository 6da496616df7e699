"""Cells in one real Jupyter kernel. Each test has a database of its own."""

import pytest

from tests.docs.manual import ROOT, blocks
from tests.support.notebook import CellFailed, notebook

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("notebook")]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with notebook(tmp_path_factory.mktemp("notebook")) as kernel:
        yield kernel


@pytest.fixture
def cell(kernel, tmp_path):
    kernel.cell(f"""
        import asyncio, os, time
        from dataclasses import dataclass
        import perdure
        from perdure import Agent, Context, tool, workflow
        os.environ.update(PERDURE_URL="sqlite:///{tmp_path}/runs.db", PERDURE_POLL="0.01")
    """)
    yield kernel.cell
    kernel.cell("if 'rt' in globals(): await rt.aclose()")


def test_the_manuals_page(cell):
    printed = [cell(block.text) for block in blocks(ROOT / "docs/how-to/notebooks.md", "python")]
    assert printed[1] == "Hello, Ada.\n"
    assert printed[-1].endswith("Sent: Hello, Grace.\n")


PRICE = """
    @tool
    def price(cents: int) -> int:
        print("pricing")
        return cents * {}
"""
ORDER = """
    @dataclass
    class Order:
        cents: int
"""
QUOTE = """
    @workflow
    async def quote(ctx: Context, order: Order) -> Order:
        return Order(await ctx.call(price, order.cents) + {})
"""
CONNECT = "rt = await perdure.connect(agents=[quote])"
RUN = "print(await rt.run(quote, Order(1)))"


def define(cell):
    for source in (PRICE.format(10), ORDER, QUOTE.format(0), CONNECT):
        assert cell(source) == ""


def test_a_redefined_tool_or_class_is_used_at_once_and_prints_in_the_current_cell(cell):
    define(cell)
    assert cell(RUN) == "pricing\nOrder(cents=10)\n"
    cell(PRICE.format(20))
    cell(ORDER)
    assert cell(RUN) == "pricing\nOrder(cents=20)\n"


def test_connecting_again_leaves_no_worker_with_the_old_workflow(cell):
    define(cell)
    cell("old = rt; earlier = await rt.start(quote, Order(1)); await earlier.result()")
    cell(QUOTE.format(5))
    with pytest.raises(CellFailed, match="connect again"):
        cell(RUN)
    cell(CONNECT)
    assert cell(RUN) == "pricing\nOrder(cents=15)\n"
    for stale in ("await old.runs()", "await earlier.result()"):
        with pytest.raises(CellFailed, match=r"runtime is closed.*rt\.get"):
            cell(stale)
    assert cell("print(await (await rt.get(earlier.id)).result())") == "Order(cents=10)\n"


def test_a_runtime_with_another_database_or_other_agents_stays_open(cell):
    define(cell)
    cell("""
        async with perdure.connect("memory://", agents=[quote]), perdure.connect():
            pass
    """)
    assert cell(RUN) == "pricing\nOrder(cents=10)\n"


def test_the_blocking_calls_work_beside_an_open_runtime_until_that_is_out_of_date(cell):
    define(cell)
    assert cell("print(perdure.run(quote, Order(2), id='two'))") == "pricing\nOrder(cents=20)\n"
    assert cell("with perdure.Client() as client: print(client.get('two').result())") == "{'cents': 20}\n"
    assert cell(RUN) == "pricing\nOrder(cents=10)\n"
    cell(QUOTE.format(5))
    printed = cell("await asyncio.sleep(0); print(perdure.run(quote, Order(2))); await asyncio.sleep(0)")
    assert "older quote has been closed" in printed
    assert "Order(cents=25)" in printed
    cell("while not rt._services.store.committer.is_closed: await asyncio.sleep(0.01)")


def test_a_waiting_run_goes_on_under_the_redefined_workflow(cell):
    flow = """
        @workflow
        async def wait(ctx: Context) -> str:
            return "{} " + await ctx.ask("Who?")
        rt = await perdure.connect(agents=[wait])
    """
    cell(flow.format("Hello"))
    cell("[request] = (await (await rt.start(wait, id='w')).wait()).requests")
    cell(flow.format("Goodbye"))
    assert (
        cell("await rt.answer(request.id, 'Ada'); print(await (await rt.get('w')).result())")
        == "Goodbye Ada\n"
    )


def test_a_cell_that_reads_the_time_is_refused_until_it_is_mended(cell):
    cell("""
        %env UNUSED=a magic is no Python
        def stamp(): return time.time()

        @workflow
        async def stamped(ctx: Context) -> float:
            return stamp()
        rt = await perdure.connect(agents=[stamped])
    """)
    with pytest.raises(CellFailed, match=r"ctx\.now"):
        cell("await rt.run(stamped)")
    cell("def stamp(): return 1.0")
    assert cell("print(await rt.run(stamped))") == "1.0\n"


NAP = """
    @tool
    def announce() -> None:
        print("napping", flush=True)

    @workflow
    async def nap(ctx: Context) -> None:
        await ctx.call(announce)
        await ctx.sleep(3600)
"""


@pytest.mark.parametrize("before", ["", "await asyncio.sleep(0); "], ids=["plain cell", "async cell"])
def test_an_interrupt_cancels_the_run_of_the_blocking_call(cell, before):
    cell(NAP)
    with pytest.raises(CellFailed, match="KeyboardInterrupt"):
        cell(f"{before}perdure.run(nap, id='nap')", interrupt_at="napping")
    cell("rt = await perdure.connect(worker=False)")
    assert cell("print((await (await rt.get('nap')).state()).status)") == "cancelled\n"


def test_an_interrupt_of_an_await_leaves_the_run_and_the_runtime_going(cell):
    cell(NAP)
    cell("rt = await perdure.connect(agents=[nap])")
    with pytest.raises(CellFailed, match="CancelledError"):
        cell("await rt.run(nap, id='nap')", interrupt_at="napping")
    cell("run = await rt.get('nap'); assert not (await run.state()).status.ended")
    assert cell("await run.cancel(); print((await run.wait()).status)") == "cancelled\n"
