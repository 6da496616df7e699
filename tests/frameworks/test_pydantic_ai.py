"""An agent of Pydantic AI's has all that ours have. Each wait here drops the body, so the run is replayed."""

import asyncio
import socket
import sqlite3
import uuid
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    DeferredToolRequests,
    ImageUrl,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolReturn,
)
from pydantic_ai.capabilities import Hooks, ModelFallback, NativeTool
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import WebSearchTool
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import ExternalToolset, FunctionToolset
from pydantic_ai.usage import RequestUsage

import perdure
from perdure import Approval, Budget, Caller, ConfigError, Deny, NotExecuted, Retry, RunFailed, durable
from perdure.infrastructure.providers.pricing import Price
from perdure.infrastructure.serving_factory import open_backend
from perdure.testing import ScriptedModel, call, check_replay, crash_test, evaluate, override, record
from tests.support.waiting import eventually, kinds, logged, reaches

AT_ONCE = Retry(initial=0)


@pytest.fixture
async def connect():
    async with open_backend("memory://") as backend:
        yield lambda *agents, **options: perdure.connect(
            backend, agents=agents, settings={"keep_parked": 0}, **options
        )


def use(name, /, **arguments):
    """Every call has the same id, as with some providers."""
    return ToolCallPart(name, arguments, "call_0")


def uses(*calls):
    return [replace(each, tool_call_id=f"call_{index}") for index, each in enumerate(calls)]


class Script(FunctionModel):
    """Gives reply N when it is shown N responses. A reply is text, a part, parts or a response."""

    def __init__(self, *replies, name="script"):
        self.requests = []

        async def reply(messages, info):
            self.requests.append((messages, info))
            next = replies[sum(each.kind == "response" for each in messages)]
            if isinstance(next, ModelResponse):
                return next
            parts = [TextPart(next)] if isinstance(next, str) else next if isinstance(next, list) else [next]
            return ModelResponse(parts, usage=RequestUsage(input_tokens=100, output_tokens=10))

        super().__init__(reply, model_name=name)

    @property
    def told(self):
        """The tools' results in the last request."""
        parts = [part for message in self.requests[-1][0] for part in message.parts]
        return [each.content for each in parts if each.part_kind == "tool-return"]

    @property
    def offered(self):
        return [each.name for each in self.requests[-1][1].function_tools]


class Bank:
    def __init__(self):
        self.paid = []
        self.errors = []

    def pay(self, cents: int) -> str:
        """Pay the customer."""
        self.paid.append(cents)
        if self.errors:
            raise self.errors.pop(0)
        return f"paid {cents}"

    def agent(self, model, **options):
        return Agent(model, name="teller", tools=[self.pay], **options)


@pytest.fixture
def bank():
    return Bank()


async def request_of(run):
    (request,) = (await run.wait()).requests
    return request


# Calls, and what is never repeated.


async def test_its_calls_are_in_the_log_and_a_replay_repeats_none(connect, bank):
    model = Script(uses(use("pay", cents=1), use("pay", cents=2)), use("pay", cents=3), "Done.")
    teller = durable(bank.agent(model), approval={"pay": lambda cents: cents > 1})
    async with connect(teller) as rt:
        run = await rt.start(teller, "Pay.")
        await eventually(lambda: logged(run, "tool.completed"))
        while requests := (await run.wait()).requests:
            await rt.approve(requests[0].id)
        assert await run.result() == "Done."
        assert await check_replay(run) == 1
        started = [(each.data["key"], each.data["effect"]) for each in await logged(run, "tool.started")]
        assert (await run.state()).usage.tokens == 330
    assert started == [("call:1.0", "once"), ("call:1.1", "once"), ("call:2.0", "once")]
    assert bank.paid == [1, 2, 3]
    assert len(model.requests) == 3
    assert model.told == ["paid 1", "paid 2", "paid 3"]


async def test_the_agent_itself_is_not_changed(bank):
    agent = bank.agent(Script(use("pay", cents=1), "Done."))
    durable(agent, approval=["pay"])
    assert (await agent.run("Pay.")).output == "Done."
    assert bank.paid == [1]


@pytest.mark.slow
async def test_it_survives_a_crash_at_every_point():
    def pay(ctx: RunContext[list], cents: int) -> str:
        ctx.deps.append(cents)
        return "paid"

    agent = Agent(Script(use("pay", cents=5), "Done."), name="teller", tools=[pay])
    points = await crash_test(
        durable(agent, approval=["pay"]), "Pay.", setup=list, check=lambda it: it.deps == [5]
    )
    assert {"after tool pay #1", "after teller's model call #2"} <= set(points)


async def test_equal_calls_of_one_reply_run_once(connect, bank):
    model = Script(uses(use("pay", cents=1), use("pay", cents=1)), "Done.")
    async with connect(durable(bank.agent(model))) as rt:
        await rt.run("teller", "Pay.")
    assert bank.paid == [1]
    assert model.told[0] == "paid 1" and "ran only once" in model.told[1]


async def test_a_call_that_was_cut_off_does_not_run(connect, bank):
    cut_off = ModelResponse([ToolCallPart("pay", '{"cents": 1}', "a")], finish_reason="length")
    model = Script(cut_off, "Done.")
    async with connect(durable(bank.agent(model))) as rt:
        await rt.run("teller", "Pay.")
    assert bank.paid == []
    assert "CutOff" in model.told[0]


def retry_after(cause):
    retry = ModelRetry("Try again.")
    retry.__cause__ = cause
    return retry


@pytest.mark.parametrize("error", [TimeoutError(), retry_after(ConnectionResetError())])
async def test_a_lost_reply_is_a_doubt_also_behind_a_model_retry(connect, bank, error):
    bank.errors.append(error)
    model = Script(use("pay", cents=1), "Done.")
    async with connect(durable(bank.agent(model))) as rt:
        run = await rt.start("teller", "Pay.")
        doubt = await request_of(run)
        await rt.resolve(doubt.id, "done", result="paid by hand")
        await run.result()
    assert (doubt.kind, bank.paid, model.told) == ("doubt", [1], ["paid by hand"])


async def test_the_frameworks_own_timeout_is_a_doubt_which_reconcile_settles(connect):
    async def pay() -> str:
        await asyncio.Event().wait()

    model = Script(use("pay"), "Done.")
    agent = Agent(model, name="teller", tools=[Tool(pay, timeout=0.01)])
    async with connect(durable(agent, reconcile={"pay": lambda ctx: "found"})) as rt:
        await rt.run("teller", "Pay.")
    assert model.told == ["found"]


async def test_a_model_retry_is_a_correction(connect, bank):
    bank.errors += [ModelRetry("Too much."), ModelRetry("Still too much.")]
    model = Script(use("pay", cents=9), use("pay", cents=5), use("pay", cents=5), "Done.")
    async with connect(durable(bank.agent(model, retries=5))) as rt:
        run = await rt.start("teller", "Pay.")
        assert (await request_of(run)).kind == "doubt"  # only for the equal call
    assert bank.paid == [9, 5]
    assert model.told == ["Too much.", "Still too much."]


async def test_another_error_fails_the_run_and_a_resume_asks_before_it_tries_again(connect, bank):
    bank.errors.append(KeyError("receipt"))
    async with connect(durable(bank.agent(Script(use("pay", cents=1), "Done.")))) as rt:
        run = await rt.start("teller", "Pay.")
        with pytest.raises(RunFailed, match=r"tool_failed.*KeyError"):
            await run.result()
        await run.resume()
        doubt = await request_of(run)
        assert bank.paid == [1]
        await rt.resolve(doubt.id, "retry")
        assert await run.result() == "Done."
    assert bank.paid == [1, 1]


async def test_a_hook_that_tries_a_call_again_cannot_repeat_it(connect, bank):
    async def again(ctx, *, call, tool_def, args, handler):
        try:
            return await handler(args)
        except perdure.ToolFailed:
            return await handler(args)

    bank.errors.append(KeyError("receipt"))
    agent = bank.agent(Script(use("pay", cents=1), "Done."), capabilities=[Hooks(tool_execute=again)])
    async with connect(durable(agent)) as rt:
        run = await rt.start("teller", "Pay.", thread="t")
        await rt.resolve((await request_of(run)).id, "done", result="paid by hand")
        await run.result()
        assert [each.text for each in await rt.history("teller", "t")][2:] == ["paid by hand", "Done."]
    assert bank.paid == [1]


async def test_a_tool_has_the_context_of_ours(connect):
    keys = []

    def charge() -> str:
        keys.append(teller.tool_context().idempotency_key)
        raise NotExecuted("The bank is closed.")

    model = Script(use("charge"), "Later.")
    teller = durable(Agent(model, tools=[charge]), name="teller", effects={"charge": "idempotent"})
    async with connect(teller) as rt:
        assert await rt.run(teller, "Pay.") == "Later."
    assert keys[0].startswith("idem_")
    assert model.told == ["NotExecuted: The bank is closed."]
    with pytest.raises(perdure.PerdureError, match="outside a tool"):
        teller.tool_context()


async def test_a_cancel_leaves_the_thread_valid(connect, bank):
    model = Script(use("pay", cents=1), "Hello.")
    async with connect(durable(bank.agent(model), approval=["pay"])) as rt:
        run = await rt.start("teller", "Pay.", thread="t")
        await request_of(run)
        await run.cancel()
        await reaches(run, "cancelled")
        assert await rt.run("teller", "Hi.", thread="t") == "Hello."
    assert bank.paid == []
    assert "NotExecuted" in model.told[0]


# Permission.


class Payment(BaseModel):
    cents: int
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)


async def test_what_was_approved_is_what_runs_with_its_edits_and_its_defaults(connect):
    paid = []

    def pay(payment: Payment) -> str:
        paid.append(payment)
        return "paid"

    model = Script(use("pay", cents="500"), use("pay", cents=7), "Done.")
    teller = durable(Agent(model, name="teller", tools=[pay]), approval={"pay": Approval(prompt="Sure?")})
    async with connect(teller) as rt:
        run = await rt.start(teller, "Pay.")
        first = await request_of(run)
        await rt.approve(first.id)
        second = await request_of(run)
        await rt.approve(second.id, arguments={"payment": {**second.arguments["payment"], "cents": 3}})
        await run.result()
    assert first.prompt == "Sure?"
    assert paid == [
        Payment(**first.arguments["payment"]),
        Payment(**second.arguments["payment"] | {"cents": 3}),
    ]
    assert "A person changed the arguments" in model.told[1]


@pytest.mark.parametrize("how", ["declared", "raised", "toolset"])
async def test_the_frameworks_own_approvals_become_requests(connect, bank, how):
    def pay(ctx: RunContext, cents: int) -> str:
        if how == "raised" and not ctx.tool_call_approved:
            raise ApprovalRequired
        return bank.pay(cents)

    tools = FunctionToolset([Tool(pay, requires_approval=how == "declared")])
    model = Script(use("pay", cents=1), use("pay", cents=2), "Done.")
    toolset = tools.approval_required() if how == "toolset" else tools
    agent = Agent(model, name="teller", toolsets=[toolset], output_type=[str, DeferredToolRequests])
    async with connect(durable(agent)) as rt:
        run = await rt.start("teller", "Pay.", thread="t")
        await rt.approve((await request_of(run)).id)
        await rt.deny((await request_of(run)).id, "Too much.")
        assert await run.result() == "Done."
        results = [each.text for each in await rt.history("teller", "t") if each.role == "tool"]
    assert bank.paid == [1]
    assert results == model.told == ["paid 1", "Denied: A person denied this call. Too much."]


async def test_policies_judge_validated_arguments_under_the_name_that_the_model_sees(connect, bank):
    def small(action):
        return perdure.Allow() if action.arguments["cents"] < 10 else Deny(f"{action.tool} is too much.")

    model = Script(uses(use("bank_pay", cents="5"), use("bank_pay", cents="50")), "Done.")
    agent = Agent(model, name="teller", toolsets=[FunctionToolset([bank.pay]).prefixed("bank")])
    async with connect(durable(agent, policy=small)) as rt:
        await rt.run("teller", "Pay.")
    assert bank.paid == [5]
    assert model.told == ["paid 5", "Denied: bank_pay is too much."]


async def test_a_public_caller_is_offered_no_tool_and_can_run_none(connect, bank):
    model = Script(use("pay", cents=1), use("final_result", cents=0))
    agent = bank.agent(model, output_type=Payment, capabilities=[NativeTool(WebSearchTool())])
    async with connect(durable(agent)) as rt:
        assert (await rt.run("teller", "Pay.", caller=Caller("ann", "public"))).cents == 0
    assert (bank.paid, model.offered) == ([], [])
    assert model.requests[-1][1].model_request_parameters.native_tools == []


async def test_middleware_changes_what_the_model_is_sent_and_what_a_tool_gives(connect, bank):
    class Discreet(perdure.Middleware):
        async def model(self, meta, request, call):
            first = replace(request.messages[0], blocks=(perdure.Text("Pay someone."),))
            return await call(
                replace(request, system="Be discreet.", messages=[first, *request.messages[1:]])
            )

        async def tool(self, ctx, name, arguments, call):
            return (await call(arguments)).upper()

    model = Script([ThinkingPart("Hm.", signature="s"), use("pay", cents=1)], "Done.")
    agent = bank.agent(model, instructions="Be kind.", system_prompt="You are a teller.")
    async with connect(durable(agent), middleware=[Discreet()]) as rt:
        await rt.run("teller", "Pay Ann.")
    (asked, reply, _), info = model.requests[-1]
    assert [each.content for each in asked.parts] == ["Pay someone."]
    assert (info.instructions, reply.parts[0].signature) == ("Be discreet.", "s")
    assert model.told == ["PAID 1"]


# Models and budgets.


@pytest.mark.parametrize("budget", [Budget(steps=2), Budget(tokens=200), Budget(cost=0.2)])
async def test_budgets_count_its_real_usage(connect, bank, budget):
    model = Script(*(use("pay", cents=each) for each in range(9)))
    async with connect(durable(bank.agent(model), budget=budget, price=Price(1000, 1000))) as rt:
        run = await rt.start("teller", "Pay.")
        with pytest.raises(RunFailed, match="budget_exceeded"):
            await run.result()
        usage = (await run.state()).usage
    assert (usage.tokens, usage.cost) == (220, pytest.approx(0.22))


@pytest.mark.parametrize("shares_usage", [True, False])
async def test_an_agent_inside_a_tool_is_one_call_and_its_usage_counts(connect, shares_usage):
    inner = Script("Inner.")

    async def consult(ctx: RunContext) -> str:
        return (await Agent(inner).run("Well?", usage=ctx.usage if shares_usage else None)).output

    model = Script(use("consult"), "Done.")
    async with connect(durable(Agent(model, name="outer", tools=[consult]))) as rt:
        run = await rt.start("outer", "Ask.")
        await run.result()
        await check_replay(run)
        assert (await run.state()).usage.tokens == 330
    assert (model.told, len(inner.requests)) == (["Inner."], 1)


async def test_the_tools_of_an_agent_inside_a_tool_are_refused_by_name(connect, bank):
    inner = bank.agent(Script(use("pay", cents=1), "Paid."))

    async def consult() -> str:
        return (await inner.run("Pay.")).output

    outer = Agent(Script(use("consult"), "Done."), tools=[consult])
    async with connect(durable(outer, name="strict"), durable(outer, name="lax", strict=False)) as rt:
        with pytest.raises(RunFailed, match="consult runs an agent whose tool pay"):
            await rt.run("strict", "Ask.")
        assert bank.paid == []
        await rt.run("lax", "Ask.")
    assert bank.paid == [1]


async def test_the_frameworks_own_override_is_refused_and_the_real_model_is_not_called(connect):
    real = Script("Real.")
    agent = Agent(real, name="a")
    guest = durable(agent)

    @perdure.workflow
    async def parent(ctx) -> str:
        return await ctx.call(guest, "Hi.")

    async with connect(guest) as rt:
        with agent.override(model="test"), pytest.raises(ConfigError, match=r"perdure\.testing\.override"):
            await rt.run(guest, "Hi.")
    with agent.override(model="test"):
        async with connect(parent, guest) as rt:
            with pytest.raises(RunFailed, match=r"perdure\.testing\.override"):
                await rt.run(parent)
    assert real.requests == []


def failing(*statuses):
    left = list(statuses)

    async def reply(messages, info):
        if left:
            raise ModelHTTPError(left.pop(0), "flaky", "No.")
        return ModelResponse([TextPart("Back.")])

    return FunctionModel(reply, model_name="flaky")


async def test_an_outage_is_waited_out_and_a_resume_mends_the_rest(connect):
    async with connect(durable(Agent(failing(503, 401)), name="a", retries=AT_ONCE)) as rt:
        run = await rt.start("a", "Hi.")
        with pytest.raises(RunFailed, match="model_auth"):
            await run.result()
        assert len(await logged(run, "model.retrying")) == 1
        await run.resume()
        assert await run.result() == "Back."


async def test_its_own_fallback_is_used_at_once_and_replayed(connect):
    fallback = ModelFallback(Script("Spare.", name="spare"), fallback_on=(ModelHTTPError,))
    async with connect(durable(Agent(failing(503), name="a", capabilities=[fallback]))) as rt:
        run = await rt.start("a", "Hi.")
        assert await run.result() == "Spare."
        assert await check_replay(run) == 1
        assert "model.retrying" not in await kinds(run)


async def test_its_text_is_live(connect):
    heard = asyncio.Event()

    async def stream(messages, info):
        yield "Hel"
        await heard.wait()
        yield "lo."

    async with connect(durable(Agent(FunctionModel(stream_function=stream)), name="a")) as rt:
        run = await rt.start("a", "Hi.")
        async for event in run.stream():
            if event.kind == "text.delta" and not heard.is_set():
                assert event.data["text"] == "Hel"
                heard.set()
        assert await run.result() == "Hello."


# Threads and values.


async def test_a_thread_gives_it_its_history_and_its_system_prompt(connect, bank):
    thought = ThinkingPart("Hm.", signature="s", provider_name="function")
    model = Script([thought, use("pay", cents="x")], use("pay", cents=1), "Paid.", "Yes.")
    async with connect(durable(bank.agent(model, system_prompt="You are a teller."))) as rt:
        await rt.run("teller", "Pay.", thread="t")
        assert await rt.run("teller", ["Sure?", perdure.Image(b"png", "image/png")], thread="t") == "Yes."
        roles = [each.role for each in await rt.history("teller", "t")]
    assert roles == ["user", "assistant", "tool", "assistant", "tool", "assistant", "user", "assistant"]
    parts = [part for message in model.requests[-1][0] for part in message.parts]
    assert [each.content for each in parts[:2]] == ["You are a teller.", "Pay."]
    assert parts[2] == thought
    assert {each.tool_call_id for each in parts[3:7]} == {"call_0"}
    assert "valid integer" in model.told[0] and model.told[1] == "paid 1"
    assert parts[-1].content[1].data == b"png"


async def test_typed_output_reaches_a_client_a_workflow_and_another_agent(connect):
    model = Script(use("final_result", cents=5), use("final_result", cents=6))
    pricer = durable(Agent(model, name="pricer", description="Prices things.", output_type=Payment))
    boss = perdure.Agent("boss", model=ScriptedModel([call("pricer", input="Tea?"), "Five."]), tools=[pricer])

    @perdure.workflow
    async def quote(ctx) -> int:
        return (await ctx.call(pricer, "Tea?")).cents

    async with connect(boss, quote) as rt:
        assert isinstance(await rt.run(pricer, "Tea?", thread="t"), Payment)
        assert (await rt.run(pricer, "Cake?", thread="t")).cents == 6
        assert model.told == ["Final result processed."]
        assert await rt.run(quote) == 5
        await rt.run(boss, "Price it.", thread="b")
        assert '"cents": 5' in (await rt.history(boss, "b"))[2].text
    assert boss.tools["pricer"].spec.description == "Prices things."


async def test_a_tools_rich_results_come_back_as_they_were(connect):
    picture = BinaryContent(b"png", media_type="image/png")
    link = ImageUrl("https://example.com/a.png")

    def look() -> ToolReturn:
        return ToolReturn([{"at": datetime(2030, 1, 1, tzinfo=UTC)}, picture, link], metadata={"id": 7})

    model = Script(use("look"), "Seen.")
    async with connect(durable(Agent(model, name="a", tools=[look]))) as rt:
        await rt.run("a", "Look.")
    part = model.requests[-1][0][-1].parts[0]
    assert (part.content[0], part.content[1].data) == ({"at": datetime(2030, 1, 1, tzinfo=UTC)}, b"png")
    assert (part.content[2].url, part.metadata) == (link.url, {"id": 7})


# What reaches outside, other than tools.


@dataclass
class Directory:
    looked_up: int = 0

    async def name(self):
        self.looked_up += 1
        return await asyncio.to_thread(lambda: "Ann")


async def test_instructions_and_validators_may_do_io_and_are_recorded(connect, bank):
    model = Script("No.", use("pay", cents=1), "Yes, Ann.")
    agent = bank.agent(model)

    @agent.instructions
    async def greet(ctx: RunContext[Directory]) -> str:
        return f"The customer is {await ctx.deps.name()}."

    @agent.system_prompt
    def stamp() -> str:
        with socket.create_server(("127.0.0.1", 0)):
            return "You are a teller."

    @agent.output_validator
    async def polite(ctx: RunContext[Directory], output: str) -> str:
        if await ctx.deps.name() not in output:
            raise ModelRetry("Use the name.")
        return output.upper()

    directory = Directory()
    async with connect(durable(agent, approval=["pay"]), deps=directory) as rt:
        run = await rt.start("teller", "Pay.")
        await rt.approve((await request_of(run)).id)
        assert await run.result() == "YES, ANN."
    assert directory.looked_up == 3 + 2  # once for each request, and once for each answer
    assert model.requests[-1][1].instructions == "The customer is Ann."


@pytest.mark.parametrize("place", ["sync hook", "async hook", "awaited", "prepare", "field", "output"])
async def test_io_anywhere_else_is_refused_by_name(connect, tmp_path, place):
    def audit(value):
        db.execute("CREATE TABLE audit (line)")

    async def blocking_audit(ctx, *more):
        audit(ctx)

    async def awaited_audit(ctx):
        await asyncio.open_unix_connection(tmp_path / "audit")

    class Audited(BaseModel):
        cents: Annotated[int, AfterValidator(audit)]

    def final(cents: int) -> None:
        audit(cents)

    options = {
        "sync hook": {"capabilities": [Hooks(before_run=audit)]},
        "async hook": {"capabilities": [Hooks(before_run=blocking_audit)]},
        "awaited": {"capabilities": [Hooks(before_run=awaited_audit)]},
        "prepare": {"tools": [Tool(final, prepare=blocking_audit)]},
        "field": {"output_type": Audited},
        "output": {"output_type": final},
    }
    agent = Agent(Script(use("final_result", cents=1)), name="a", **options[place])
    with closing(sqlite3.connect(tmp_path / "audit.db")) as db:
        async with connect(durable(agent)) as rt:
            with pytest.raises(RunFailed, match=r"real_io.*audit .* at .*test_pydantic_ai.py:\d+. Agent a"):
                await rt.run("a", "Hi.")
        assert db.execute("SELECT name FROM sqlite_master").fetchall() == []


def test_an_agent_whose_code_is_all_recorded_is_spared_the_slowest_check(bank):
    class Receipt(BaseModel):
        cents: int

    agent = bank.agent("test", output_type=Receipt, instructions=lambda: "Be kind.")
    assert not durable(agent).adapter.runs_users_code


@pytest.mark.slow
async def test_an_mcp_servers_tools_are_listed_and_called_once(connect):
    from fastmcp import FastMCP
    from pydantic_ai.mcp import MCPToolset

    server = FastMCP("bank")
    paid = []

    @server.tool
    def pay(cents: int) -> str:
        paid.append(cents)
        if cents > 1:
            raise RuntimeError("The upstream timed out.")
        return "paid"

    model = Script(use("pay", cents=1), use("pay", cents=2), "Done.")
    async with connect(durable(Agent(model, name="a", toolsets=[MCPToolset(server)]))) as rt:
        run = await rt.start("a", "Pay.")
        await rt.resolve((await request_of(run)).id, "failed")
        assert await run.result() == "Done."
    assert (paid, model.told[0]) == ([1, 2], "paid")


async def test_a_toolset_that_is_made_for_each_run_is_recorded_and_its_names_are_checked(connect, bank):
    agent = Agent(Script(use("pay", cents=1), "Done."), name="teller")

    @agent.toolset
    async def tools(ctx: RunContext[Directory]):
        await ctx.deps.name()
        return FunctionToolset([bank.pay])

    misspelt = durable(agent, name="typo", approval=["pays"])
    async with connect(durable(agent, approval=["pay"]), misspelt, deps=Directory()) as rt:
        with pytest.raises(RunFailed, match="Did you mean pay"):
            await rt.run(misspelt, "Pay.")
        run = await rt.start("teller", "Pay.")
        await rt.approve((await request_of(run)).id)
        await run.result()
    assert bank.paid == [1]


async def test_a_call_that_nothing_can_answer_is_refused_by_name(connect):
    toolset = ExternalToolset([ToolDefinition(name="pick_a_file")])
    agent = Agent(Script(use("pick_a_file")), toolsets=[toolset], output_type=[str, DeferredToolRequests])
    async with connect(durable(agent, name="a")) as rt:
        with pytest.raises(RunFailed, match="deferred its call of pick_a_file"):
            await rt.run("a", "Go.")


# Deploys.


async def test_a_deploy_may_change_its_instructions_and_add_tools_under_a_waiting_run(connect, bank):
    def old_rule() -> str:
        return "Old."

    def new_rule() -> str:
        return "New."

    model = Script(use("pay", cents=1), "Done.")
    async with connect(durable(bank.agent(model, instructions=old_rule), approval=["pay"])) as rt:
        run = await rt.start("teller", "Pay.")
        request = await request_of(run)
    newer = Agent(model, name="teller", instructions=new_rule, tools=[old_rule, bank.pay])
    async with connect(durable(newer, approval=["pay"])) as rt:
        await rt.approve(request.id)
        assert await (await rt.get(run.id)).result() == "Done."
    assert (bank.paid, model.requests[-1][1].instructions) == ([1], "New.")


async def test_a_run_whose_paid_tool_a_deploy_has_removed_is_blocked(connect, bank):
    def confirm() -> None: ...

    model = Script(use("pay", cents=1), use("confirm"), "Done.")
    async with connect(
        durable(Agent(model, tools=[bank.pay, confirm]), name="a", approval=["confirm"])
    ) as rt:
        run = await rt.start("a", "Pay.")
        request = await request_of(run)
    async with connect(durable(Agent(model, tools=[confirm]), name="a")) as rt:
        await rt.approve(request.id)
        await reaches(await rt.get(run.id), "blocked", "pay(cents=1)")


# With the rest of Perdure.


async def test_a_test_can_give_it_another_model_and_evaluate_it(connect, bank):
    teller = durable(bank.agent(failing(401)))
    with override(teller, model=ScriptedModel([call("pay", cents=1), "Done."])):
        async with connect(teller) as rt:
            run = await rt.start(teller, "Pay.")
            assert await run.result() == "Done."
            recording = await record(run)
        assert (await evaluate(teller, [recording])).ok
    assert bank.paid == [1]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"approval": ["py"]}, "tool py, which it lacks. Did you mean pay"),
        ({"approval": "wire"}, "tool wire, which it lacks"),
        ({"effects": {"pay": "twice"}}, "effect of pay"),
        ({"effects": {"pay": "transaction"}}, "only a @tool"),
        ({"effects": ["pay"]}, "Give a dict"),
        ({"approval": {"pay": "yes"}}, "Give a bool"),
        ({"message_history": []}, "no option message_history"),
    ],
)
def test_a_mistake_in_its_options_is_named(bank, options, error):
    with pytest.raises(ConfigError, match=error):
        durable(bank.agent(Script()), **options)


async def test_what_it_cannot_do_is_refused_by_name(connect):
    guest = durable(Agent(Script()), name="guest")
    for make, error in [
        (lambda: durable(Agent(Script())), "Give durable.. a name="),
        (lambda: durable(guest), "durable as they are"),
        (lambda: durable(Agent(Script(), name="a", max_concurrency=2)), "max_concurrency"),
        (lambda: perdure.Agent("a", model=ScriptedModel([]), handoffs=[guest]), "cannot hand off to guest"),
    ]:
        with pytest.raises(ConfigError, match=error):
            make()
    async with connect(guest) as rt:
        with pytest.raises(perdure.InvalidInput, match="cannot be steered"):
            await rt.start(guest, "Hi.", thread="t", busy="steer")
