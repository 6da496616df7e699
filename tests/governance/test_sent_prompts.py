"""`run.prompt`, held against what a model really received."""

import asyncio
import random
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import pytest
from pydantic import BaseModel, SecretStr

import perdure
from perdure import (
    Agent,
    Augment,
    Budget,
    Caller,
    ChatMessage,
    Conflict,
    ContextBlock,
    ContextLimits,
    GenerationOptions,
    HostedTool,
    Image,
    InvalidInput,
    LLMResponse,
    Middleware,
    ModelError,
    NotAllowed,
    Retry,
    Router,
    Text,
    ToolResult,
    tool,
)
from perdure.fabric.log import deltas
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.testing import FunctionModel, call
from tests.promises.test_storage import tables_holding
from tests.support.waiting import eventually, logged

RULES = "\n".join(f"Rule {number}: weigh each claim against clause {number}." for number in range(400))


class Witness(FunctionModel):
    """Keeps a copy of each request. It calls `tools` in turn until the run has had `steps` of them."""

    def __init__(self, steps=3, tools=("look",), answer="Done.", **options):
        super().__init__(self._reply, **options)
        self.steps, self.tools, self.answer = steps, tools, answer
        self.requests = []

    def _reply(self, messages):
        made = len(self.requests) % (self.steps + 1)
        if made == self.steps:
            return self.answer
        return [call(self.tools[made % len(self.tools)], n=made + extra) for extra in range(1 + made % 2)]

    async def generate(self, request, on_text):
        received = deepcopy(replace(request, memo={}))
        response = await super().generate(request, on_text)
        if not request.summarizing:
            self.requests.append(received)
        return response


@tool(effect="read")
async def look(n: int) -> str:
    """Look something up."""
    return f"Record {n} of alice@example.com\n" + f"line {n} of a record that goes on for a while\n" * 22


@tool(effect="read")
async def scan(n: int) -> list:
    """Scan a page."""
    return ["A page.", Image(b"\x89PNG" * n, "image/png")]


@tool(effect="read", trust="owner")
async def broken(n: int) -> str:
    """Fail."""
    raise ValueError("It is broken.")


@tool(effect="read", approval=True)
async def guarded(n: int) -> dict:
    """Ask first."""
    return {"n": n}


class Rewrite(Middleware):
    def __init__(self, change):
        self.change = change

    async def model(self, meta, request, call):
        return await call(self.change(request) or request)


def masked(message):
    def mask(block):
        if isinstance(block, ToolResult):
            return replace(block, content=tuple(map(mask, block.content)))
        return replace(block, text=block.text.replace("alice@", "***@")) if isinstance(block, Text) else block

    return replace(message, blocks=tuple(map(mask, message.blocks)))


def in_place(request):
    request.messages.insert(0, ChatMessage("user", (Text("First of all."),)))
    request.options.extra["length"] = len(request.messages)


def elided(request):
    def short(message):
        return replace(message, blocks=(replace(message.blocks[0], content=(Text("(gone)"),)),))

    old = [short(each) if each.role == "tool" else each for each in request.messages[:-3]]
    return replace(request, messages=[*old, *request.messages[-3:]])


REMINDER = ChatMessage("user", (Text("Remember the rules. " * 50),))
CHANGES = {
    "masks": lambda r: replace(r, messages=[*map(masked, r.messages)]),
    "reminds": lambda r: replace(r, messages=[*r.messages, REMINDER]),
    "slides": lambda r: replace(r, messages=r.messages[-5:]),
    "elides": elided,
    "drops ids": lambda r: replace(r, messages=[replace(each, id="") for each in r.messages]),
    "reverses": lambda r: replace(r, messages=r.messages[::-1]),
    "counts": lambda r: replace(r, system=f"{r.system} There are {len(r.messages)} messages."),
    "rewords": lambda r: replace(r, tools=[replace(each, description="New.") for each in r.tools[:2]]),
    "heats": lambda r: replace(r, options=replace(r.options, temperature=len(r.messages) % 3 / 2)),
    "untypes": lambda r: replace(r, output_schema=None),
    "in place": in_place,
}


class Notes(Augment):
    def guidance(self, meta):
        return f"The caller is {meta.caller.id}."

    async def context(self, meta, input):
        return [ContextBlock("notes", f"Notes on {input.text}")]


class Verdict(BaseModel):
    fine: bool


def whole(request):
    return replace(request, messages=list(request.messages), tools=list(request.tools))


async def prompts(*runs):
    steps = [(run, event.data["step"]) for run in runs for event in await logged(run, "model.completed")]
    return [await run.prompt(step) for run, step in steps]


async def finished(rt, run):
    while not (state := await run.wait()).status.ended:
        for request in state.requests:
            await rt.approve(request.id)
    assert state.status == "completed", state.reason
    return run


def varied_agent(rng, model):
    typed = rng.random() < 0.3
    model.answer = '{"fine": true}' if typed else "Done."
    ticks = iter(range(1000))
    return Agent(
        "clerk",
        model=rng.choice([model, model, Router([model], fallbacks=[model])]),
        instructions=rng.choice(
            ["", RULES[:900], lambda meta: f"{RULES[:300]}\nIt is {next(ticks)} o'clock."]
        ),
        memory=rng.choice(["", lambda meta: f"{meta.caller.id} likes tea."]),
        tools=[look, scan, broken, guarded],
        output=Verdict if typed else str,
        options=GenerationOptions(max_tokens=rng.choice([None, 100]), extra={}),
        context=ContextLimits(result=rng.choice([150, 30_000]), window=rng.choice([None, 3500])),
        augments=[Notes()][: rng.randint(0, 1)],
        middleware=[Rewrite(CHANGES[name]) for name in rng.sample(sorted(CHANGES), rng.randint(0, 2))],
    )


async def check_a_varied_thread(connect, seed, **settings):
    """Each turn is after a deploy of another agent, and the reader has none."""
    rng = random.Random(seed)
    received, ids = [], []
    for _ in range(3):
        model = Witness(rng.randint(1, 5), rng.choices(["look", "look", "scan", "broken", "guarded"], k=5))
        agent = varied_agent(rng, model)
        async with connect(agent, settings={"keep_parked": 0, **settings}) as rt:
            caller = Caller("alice", rng.choice(["user", "owner"]))
            run = await rt.start(agent, "I am alice@example.com.", thread=f"t{seed}", caller=caller)
            ids.append((await finished(rt, run)).id)
        received += model.requests
    async with connect(worker=False, settings=settings) as rt:
        runs = [await rt.get(id) for id in ids]
        assert await prompts(*runs) == [*map(whole, received)], seed
        events = [event for run in runs for event in await logged(run)]
    assert not any("sent" in event.data for event in events)
    cuts = ["cut" for event in events if "cut" in event.data.get("context", ())]
    return {*cuts, *(event.kind for event in events)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["memory"], indirect=True)
async def test_every_prompt_is_what_the_model_received_over_varied_threads(connect):
    met = set()
    for seed in range(25):
        met |= await check_a_varied_thread(connect, seed)
    assert met >= {"cut", "context.summarized", "context.injected", "request.closed", "tool.failed"}


@pytest.mark.parametrize(
    "settings", [{}, {"encryption_key": "0123456789abcdef" * 4}], ids=["plain", "sealed"]
)
async def test_prompts_are_read_back_on_every_backend(connect, settings):
    await check_a_varied_thread(connect, 3, **settings)


async def test_steering_a_handoff_a_warning_and_a_rejection_are_all_there(connect):
    @tool(effect="read")
    async def pause_here(n: int) -> str:
        await rt.start(front, "And hurry.", thread="t", busy="steer")
        return "Heard."

    model = Witness()
    replies = iter([call("pause_here", n=1), call("transfer_to_expert"), "No JSON.", *['{"fine": true}'] * 3])
    model._fn = lambda messages: next(replies)
    expert = Agent("expert", model=model, instructions="Be exact.", output=Verdict)
    front = Agent("front", model=model, instructions="Be kind.", tools=[pause_here], handoffs=[expert])
    async with connect(front) as rt:
        first = await finished(rt, await rt.start(front, "Help.", thread="t", budget=Budget(tokens=16)))
        second = await finished(rt, await rt.start(front, "More.", thread="t"))
        await rt.fork(front, "t", at=f"{first.id}/model:1", to="copy")
        third = await finished(rt, await rt.start(front, "Again.", thread="copy"))
        assert await prompts(first, second, third) == [*map(whole, model.requests)]
        assert {event.kind for event in await logged(first)} >= {
            "run.steered",
            "output.rejected",
            "budget.warned",
        }
        assert "Be kind." in (await first.prompt(2)).system
        assert "Be exact." in (await first.prompt()).system


async def test_a_request_that_got_no_reply_is_there_too(connect, clock):
    received = []

    class Refusing:
        async def generate(self, request, on_text):
            received.append(whole(request))
            if (input := request.messages[-1].text) == "Stall.":
                on_text("So far")
                await asyncio.Event().wait()
            raise ModelError("No.", "model_unavailable", retryable=input == "Retry.")

    agent = Agent("clerk", model=Refusing(), instructions=lambda meta: "PRIVATE", retries=Retry(initial=60))
    async with connect(agent, clock=clock) as rt:
        failed = await rt.start(agent, "Fail.", thread="t")
        await failed.wait()
        stalled = await rt.start(agent, "Stall.", thread="t")
        await eventually(lambda: len(received) == 2)
        await stalled.cancel()
        await stalled.wait()
        retried = await rt.start(agent, "Retry.", thread="t")
        await eventually(lambda: logged(retried, "model.retrying"))
        assert [await run.prompt(1) for run in (failed, stalled, retried)] == received
        assert "PRIVATE" not in repr([await logged(run) for run in (failed, stalled, retried)])


async def test_of_middlewares_requests_the_one_whose_reply_counted_is_kept(connect):
    class Judged(Middleware):
        async def model(self, meta, request, call):
            if request.messages[-1].text == "Known.":
                return LLMResponse((Text("From the cache."),))
            response = await call(request)
            await call(replace(request, system="Judge it."))
            return replace(response, model="judged")

    model = Witness(0)
    agent = Agent("clerk", model=model, middleware=[Judged()])
    async with connect(agent) as rt:
        runs = [
            await finished(rt, await rt.start(agent, each, thread="t")) for each in ("A.", "Known.", "B.")
        ]
        assert await prompts(runs[0], runs[2]) == [*map(whole, model.requests[::2])]
        with pytest.raises(Conflict, match="no model was called"):
            await runs[1].prompt(1)
        for step, problem in [(2, "from 1 to 1"), (0, "whole number"), ("1", "whole number")]:
            with pytest.raises(InvalidInput, match=problem):
                await runs[0].prompt(step)


@pytest.mark.parametrize("part", [Text("x" * 200_000), object()], ids=["large", "odd"])
async def test_a_request_that_cannot_be_stored_does_not_fail_its_run(part):
    def once(request):
        if len(request.messages) == 1:
            request.messages.append(ChatMessage("user", (part,)))

    model = Witness(1)
    agent = Agent("clerk", model=model, tools=[look], middleware=[Rewrite(once)])
    async with perdure.connect("memory://", agents=[agent], settings={"max_value_bytes": 100_000}) as rt:
        run = await finished(rt, await rt.start(agent, "Hi."))
        with pytest.raises(Conflict, match="cannot be stored"):
            await run.prompt(1)
        assert await run.prompt(2) == whole(model.requests[1])


async def test_a_user_is_refused_even_their_own_runs_prompt(connect):
    agent = Agent("clerk", model=Witness(0))
    async with connect(agent) as rt:
        run = await finished(rt, await rt.via("http", caller=Caller("alice")).start(agent, "Hi."))
        with pytest.raises(NotAllowed):
            await run.prompt(1)
        owner = rt.via("http", caller=Caller("bob", "owner"))
        assert (await (await owner.get(run.id)).prompt(1)).messages[0].text == "Hi."


async def test_secrets_are_never_stored_and_a_forgotten_persons_prompt_goes(database, monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", "SECRET-from-the-environment")
    extra = {
        "api_key": "SECRET-1",
        "extra_headers": {"X-Vendor": "SECRET-2"},
        "note": "use SECRET-from-the-environment",
        "vault": SecretStr("SECRET-3"),
        "thinking": {"budget_tokens": 2000},
    }
    remote = HostedTool(
        "openai",
        {
            "type": "mcp",
            "require_approval": "never",
            "authorization": "SECRET-4",
            "url": "https://a.invalid?k=SECRET",
        },
        effect="read",
    )
    signed = Rewrite(lambda r: replace(r, system=r.system + " PERSONAL", messages=[*r.messages, REMINDER]))
    agent = Agent(
        "clerk",
        model=Witness(0),
        persona=lambda meta: f"You serve PERSONAL {meta.caller.id}.",
        instructions="FIXED " + RULES,
        tools=[remote],
        options=GenerationOptions(extra=extra),
        middleware=[signed],
    )
    url = database["url"]
    async with perdure.connect(**database, agents=[agent]) as rt:
        run = await finished(rt, await rt.start(agent, "Hi.", caller=Caller("alice")))
        sent = await run.prompt(1)
        assert (sent.options.extra["api_key"], sent.options.extra["thinking"]) == (
            "***",
            {"budget_tokens": 2000},
        )
        assert sent.tools[0].native.data["authorization"] == "***"
        assert await tables_holding(url, "SECRET") == set()
        assert (await tables_holding(url, "PERSONAL"), await tables_holding(url, "FIXED")) == (
            {"events"},
            {"slips"},
        )
        other = await finished(rt, await rt.start(agent, "Hi.", thread="bob's", caller=Caller("bob")))
        await rt.forget("alice")
        assert "FIXED" in (await other.prompt()).system
        await rt.delete(agent, "bob's")
        assert await tables_holding(url, "PERSONAL") == await tables_holding(url, "FIXED") == set()
        again = await finished(rt, await rt.start(agent, "Hi."))  # by a worker that remembers the prefix
        assert "FIXED" in (await again.prompt()).system


async def test_forget_erases_an_agent_that_was_made_for_the_person():
    backend = InMemoryBackend()
    for name in ("alice", "bob"):
        agent = Agent("clerk", model=Witness(0), instructions=f"You serve {name}.")
        async with perdure.connect(backend, agents=[agent]) as rt:
            await rt.run(agent, "Hi.", caller=Caller(name))
    async with perdure.connect(backend, worker=False) as rt:
        await rt.forget("alice")
    kept = repr(await backend.register.find("default", "prefix", "", 10))
    assert "bob" in kept
    assert "alice" not in kept


def stored_bytes(rt):
    backend = rt._store.backend
    slips = [slip for shelf in backend.register._shelves.values() for slip in shelf.values()]
    return sum(len(each.data) for log in [*backend._tables.logs.values(), slips] for each in log)


@pytest.mark.parametrize("change", [None, "masks", "reminds", "slides", "elides", "counts"])
async def test_what_is_stored_grows_with_the_steps_and_not_with_the_thread_or_the_instructions(change):
    middleware = [Rewrite(CHANGES[change])] if change else []
    model = FunctionModel(lambda messages: "Done." if next(replies) % 5 == 4 else call("look", n=1))
    replies = iter(range(1000))
    agent = Agent("clerk", model=model, instructions=RULES, tools=[look], middleware=middleware)
    async with perdure.connect("memory://", agents=[agent]) as rt:
        sizes = [0]
        for thread in ["a", "b", *["b"] * 8]:
            await rt.run(agent, "Go.", thread=thread)
            sizes.append(stored_bytes(rt))
    first, fresh, *_, last = (after - before for before, after in pairwise(sizes))
    assert fresh < first - len(RULES)
    assert last < fresh * 1.2


def test_a_delta_gives_back_any_value():
    rng = random.Random(0)

    def value(depth):
        lines = ["", "short", *(f"{number} " * 30 for number in range(3)), "é\ud800" * 20]
        return rng.choice(
            [
                lambda: rng.choice(["\n", ""]).join(rng.choices(lines, k=rng.randint(0, 6))),
                lambda: rng.choice([None, 7, (1,)]),
                lambda: [value(depth - 1) for _ in range(rng.randint(0, 3))],
                lambda: {name: value(depth - 1) for name in rng.choice(["ab", "ab", "ba", "c"])},
            ][: 4 if depth else 2]
        )()

    for _ in range(2000):
        new, old = value(2), value(2)
        assert deltas.applied(deltas.delta(new, old), old) == new
