"""Hosted and provider-defined tools, and context windows, under a real runtime."""

import pytest
from anthropic.types import MessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

import perdure
from perdure import Agent, HostedTool, ProviderDefinedTool, tool
from perdure.agents.policies import cap_calls
from perdure.agents.router import Router
from perdure.infrastructure.providers.pricing import Price
from perdure.infrastructure.providers.resolve import resolve
from perdure.kernel.core.errors import ConfigError
from tests.providers.wires import CHAT, MESSAGES, RESPONSES, Call, ask, model_for
from tests.support.model_server import Status

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CODE = {"type": "code_execution_20250825", "name": "code_execution"}
BASH = {"type": "bash_20250124", "name": "bash"}
USE = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []}
LOOKING = {"type": "text", "text": "Looking"}
SHELL = {"type": "shell_call", "action": {"commands": ["ls"], "timeout_ms": None}, "status": "in_progress"}
PATCH = {
    "type": "apply_patch_call",
    "operation": {"type": "delete_file", "path": "ls"},
    "status": "completed",
}
CUSTOM = {"type": "custom_tool_call", "name": "sql", "input": "ls"}
IDS = {"id": "item_1", "call_id": "label_1"}
CLIENT_RUN = {
    "bash": (MESSAGES, BASH, MESSAGES.reply("", Call("bash", '{"command": "ls"}'))),
    "shell": (RESPONSES, {"type": "shell"}, RESPONSES.stream([SHELL | IDS])),
    "apply_patch": (RESPONSES, {"type": "apply_patch"}, RESPONSES.stream([PATCH | IDS])),
    "sql": (RESPONSES, {"type": "custom", "name": "sql"}, RESPONSES.stream([CUSTOM | IDS])),
}


def says(*blocks, stop="end_turn", **delta):
    return MESSAGES.stream([(block, []) for block in blocks], stop, **delta)


def runner(ran, *, approval=False, gives="a.txt"):
    @tool(approval=approval)
    async def run(
        command: str = "", commands: tuple[str, ...] = (), type: str = "", path: str = "", input: str = ""
    ) -> object:
        """Run it."""
        ran.append(command or path or input or commands[0])
        return gives

    return run


def fits_the_sdk(body):
    kind, entries = (
        (MessageParam, body["messages"]) if "messages" in body else (ResponseInputItemParam, body["input"])
    )
    adapter = TypeAdapter(kind)
    for entry in entries:
        # Pydantic checks an iterable only as it is read.
        for value in adapter.validate_python(entry).values():
            if hasattr(value, "__next__"):
                list(value)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/agents.db"


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("name", CLIENT_RUN)
async def test_a_client_run_call_waits_for_approval_across_a_restart(server, url, name, approved):
    (wire, entry, call), ran = CLIENT_RUN[name], []

    def agent():
        native = ProviderDefinedTool(wire.provider, entry, runner(ran, approval=True))
        return Agent("a", model=model_for(wire, server), tools=[native], instructions="Help.")

    server.answer(call, wire.reply("Done"))
    async with perdure.connect(url, agents=[agent()]) as rt:
        run = await rt.start("a", "List")
        [request] = (await run.wait()).requests
    assert ran == [] and server.last["tools"] == [entry]
    async with perdure.connect(url, agents=[agent()]) as rt:
        await (rt.approve if approved else rt.deny)(request.id)
        assert await (await rt.get(run.id)).result() == "Done"
    assert ran == ["ls"] * approved and (b"a.txt" in server.requests[-1].raw) is approved
    fits_the_sdk(server.last)
    if wire is RESPONSES:
        made, output = server.last["input"][-2:]
        assert made["id"] == "item_1" and output["type"] == f"{made['type']}_output" != "function_call_output"
        assert name != "apply_patch" or output["status"] == ("completed" if approved else "failed")
        assert name != "shell" or output["output"][0]["outcome"]["exit_code"] == (0 if approved else 1)


@pytest.mark.parametrize("name", CLIENT_RUN)
async def test_a_cap_stops_a_client_run_call(server, url, name):
    (wire, entry, call), ran = CLIENT_RUN[name], []
    native = ProviderDefinedTool(wire.provider, entry, runner(ran))
    agent = Agent("a", model=model_for(wire, server), tools=[native], policy=[cap_calls(1, name)])
    server.answer(call, call, wire.reply("Done"))
    async with perdure.connect(url, agents=[agent]) as rt:
        assert await rt.run(agent, "List") == "Done"
    assert ran == ["ls"] and b"at most 1" in server.requests[-1].raw


async def test_a_shell_reports_each_command(server, url):
    gives = [{"stdout": "a", "stderr": "b", "exit_code": 2}, {"stdout": "", "stderr": "", "exit_code": None}]
    shell = ProviderDefinedTool("openai", {"type": "shell"}, runner([], gives=gives))
    server.answer(CLIENT_RUN["shell"][2], RESPONSES.reply("Done"))
    async with perdure.connect(
        url, agents=[Agent("a", model=model_for(RESPONSES, server), tools=[shell])]
    ) as rt:
        await rt.run("a", "List")
    outcomes = [each["outcome"] for each in server.last["input"][-1]["output"]]
    assert outcomes == [{"type": "exit", "exit_code": 2}, {"type": "timeout"}]


async def test_a_cut_off_shell_call_never_runs(server, url):
    shell = ProviderDefinedTool("openai", {"type": "shell"}, runner(ran := []))
    server.answer(RESPONSES.stream([SHELL | IDS], "max_output_tokens"), RESPONSES.reply("Sorry"))
    async with perdure.connect(
        url, agents=[Agent("a", model=model_for(RESPONSES, server), tools=[shell])]
    ) as rt:
        assert await rt.run("a", "List") == "Sorry"
    assert ran == [] and RESPONSES.check(server.last) == ["label_1"]


async def test_a_paused_search_gets_its_result_in_a_later_reply_and_keeps_its_sandbox(server, url):
    agent = Agent("a", model=model_for(MESSAGES, server), tools=[HostedTool("anthropic", SEARCH)])
    server.answer(says(USE, stop="pause_turn", container={"id": "box"}), says(FOUND, LOOKING), says(LOOKING))
    async with perdure.connect(url, agents=[agent]) as rt:
        assert await rt.run(agent, "Find", thread="t") == "Looking"
    assert server.last["container"] == "box" and server.last["messages"][-1]["content"] == [USE]
    async with perdure.connect(url, agents=[agent]) as rt:
        await rt.run(agent, "More", thread="t")
    assert "container" not in server.last and server.last["messages"][1]["content"] == [USE, FOUND, LOOKING]
    fits_the_sdk(server.last)


async def test_a_capped_hosted_tool_is_withdrawn_and_its_pause_is_not_a_prefill(server, url):
    tools, policies = [HostedTool("anthropic", CODE)], [cap_calls(1, "code_execution")]
    agent = Agent("a", model=model_for(MESSAGES, server), tools=tools, policy=policies)
    server.answer(says(LOOKING, USE | {"name": "bash_code_execution"}, stop="pause_turn"), says(LOOKING))
    async with perdure.connect(url, agents=[agent]) as rt:
        await rt.run(agent, "Count")
    assert b"code_execution" in server.requests[0].raw and b"code_execution" not in server.requests[1].raw
    MESSAGES.check(server.last)


async def test_openai_s_hosted_calls_are_counted_recorded_and_sent_back(server, url):
    box = {"type": "container_reference", "container_id": "c"}
    entries = [
        {"type": "web_search_preview"},
        {"type": "code_interpreter", "container": {"type": "auto"}},
        {"type": "file_search", "vector_store_ids": ["v"]},
        {"type": "shell", "environment": box},
    ]
    done = {"id": "i", "status": "completed"}
    items = [
        done | {"type": "web_search_call", "action": {"type": "search", "query": "q"}},
        done | {"type": "code_interpreter_call", "code": "1", "container_id": "c", "outputs": None},
        done | {"type": "file_search_call", "queries": ["q"]},
        SHELL | IDS | {"environment": box},
        done | {"type": "shell_call_output", "call_id": "label_1", "output": []},
    ]
    text = {"type": "output_text", "text": "Found", "annotations": [{"url": "https://source.test"}]}
    message = done | {"type": "message", "role": "assistant", "content": [text]}
    server.answer(RESPONSES.stream([*items, message]), RESPONSES.reply("Bye"))
    agent = Agent(
        "a",
        model=model_for(RESPONSES, server),
        tools=[HostedTool("openai", each, effect="read") for each in entries],
    )
    async with perdure.connect(url, agents=[agent]) as rt:
        run = await rt.start(agent, "Find", thread="t")
        assert await run.result() == "Found" and (await run.state()).usage.cost > 0.01
        [reply] = [event.data async for event in run.events() if event.kind == "model.completed"]
        await rt.run(agent, "Thanks", thread="t")
    assert list(reply["hosted"]) == [each["type"] for each in entries] and "source.test" in str(reply)
    assert server.last["input"][1:6] == items and "file_search_call.results" in server.last["include"]
    fits_the_sdk(server.last)


@pytest.mark.parametrize("other", [RESPONSES, CHAT], ids=lambda wire: wire.provider)
async def test_a_fallback_takes_over_a_paused_turn_and_hands_the_thread_back(server, url, other):
    tools = [HostedTool("anthropic", SEARCH), ProviderDefinedTool("anthropic", BASH, runner(ran := []))]
    agent = Agent(
        "a", model=Router(model_for(MESSAGES, server), fallbacks=[model_for(other, server)]), tools=tools
    )
    server.answer(
        says(LOOKING, USE, stop="pause_turn"),
        Status(529, "Overloaded"),
        other.reply("", Call("bash", '{"command": "ls"}')),
        other.reply("Done"),
        says(LOOKING),
    )
    async with perdure.connect(url, agents=[agent]) as rt:
        assert await rt.run(agent, "Find", thread="t") == "Done"
        assert list(other.tools(server.last)) == ["bash"] and other.check(server.last) and ran == ["ls"]
        assert b"web_search" not in server.requests[-1].raw
        await rt.run(agent, "More", thread="t")
    assert MESSAGES.check(server.last) and b"srv_1" not in server.requests[-1].raw


async def test_a_shell_call_is_an_ordinary_one_on_another_provider(server, url):
    shell = ProviderDefinedTool("openai", {"type": "shell"}, runner([]))
    router = Router(model_for(RESPONSES, server), fallbacks=[model_for(MESSAGES, server)])
    server.answer(CLIENT_RUN["shell"][2], Status(503, "Down"), MESSAGES.reply("Done"))
    async with perdure.connect(url, agents=[Agent("a", model=router, tools=[shell])]) as rt:
        assert await rt.run("a", "List") == "Done"
    assert MESSAGES.check(server.last) and "commands" in MESSAGES.tools(server.last)["shell"]["properties"]


@pytest.mark.parametrize(
    ("provider", "entry"),
    [("anthropic", SEARCH), ("openai", {"type": "shell", "environment": {"type": "container_auto"}})],
)
def test_a_tool_that_the_provider_runs_cannot_pose_as_one_that_waits_for_approval(provider, entry):
    with pytest.raises(ConfigError, match="Use HostedTool"):
        Agent("a", model="a:b", tools=[ProviderDefinedTool(provider, entry, runner([], approval=True))])


@pytest.mark.parametrize(
    ("kind", "advice"), [("shell", "ProviderDefinedTool"), ("computer", "@tool"), ("mcp", "never")]
)
def test_a_hosted_tool_whose_calls_would_go_unanswered_is_refused(kind, advice):
    with pytest.raises(ConfigError, match=advice):
        Agent("a", model="a:b", tools=[HostedTool("openai", {"type": kind})])


async def test_the_window_is_given_or_listed_or_unknown(wire, server, url):
    assert (
        model_for(wire, server).context_window == {MESSAGES: 1_000_000, RESPONSES: 400_000, CHAT: None}[wire]
    )
    assert model_for(wire, server, "unheard-of").context_window is None
    with pytest.raises(ConfigError, match="context window"):
        model_for(wire, server, context_window=0)
    agent = Agent("a", model=model_for(wire, server, context_window=100), instructions="Be brief. " * 100)
    async with perdure.connect(url, agents=[agent]) as rt:
        with pytest.raises(perdure.RunFailed, match="window of 100"):
            await rt.run(agent, "Hi")


def test_ollama_s_window_is_small_until_its_variable_says_otherwise(monkeypatch):
    assert resolve("ollama:qwen3").context_window == 4096
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "32768")
    assert resolve("ollama:qwen3").context_window == 32768
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "32k")
    with pytest.raises(ConfigError, match="OLLAMA_CONTEXT_LENGTH"):
        resolve("ollama:qwen3")


@pytest.mark.parametrize(
    "settings", [{}, {"name": "unheard-of"}, {"name": "unheard-of", "price": Price(0, 0)}]
)
async def test_a_model_knows_before_a_call_whether_it_has_a_price(wire, server, settings):
    model = model_for(wire, server, **settings)
    server.answer(wire.reply("Hi"))
    assert model.priced is ((await ask(model)).usage.cost is not None)
    await model.aclose()
