"""Each mistake gets an error that says what to do, before anything is stored."""

import asyncio
import socket
import sys
from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import Field

import perdure
from perdure import (
    Agent,
    Budget,
    ConfigError,
    InvalidInput,
    PerdureError,
    Retry,
    RunPaused,
    ToolContext,
    tool,
)
from perdure.testing import ScriptedModel
from tests.engine.test_approvals import refunder
from tests.engine.test_loop import Spy, add
from tests.engine.test_threads import parrot

MODEL = ScriptedModel(["ok"])


async def test_the_signature_and_docstring_are_the_schema():
    @tool
    def find(ctx: ToolContext[None], schema: str, limit: Annotated[int, Field(gt=0)] = 5):
        """Find orders.

        Args:
            schema: Where to look.
        """
        return schema * limit

    model = Spy(["ok"])
    async with perdure.connect("memory://", agents=[Agent("a", model=model, tools=[find])]) as rt:
        await rt.run("a", "go")
    (spec,) = model.requests[0].tools
    assert (spec.name, spec.description) == ("find", "Find orders.")
    assert spec.schema == {
        "type": "object",
        "additionalProperties": False,
        "required": ["schema"],
        "properties": {
            "schema": {"type": "string", "description": "Where to look."},
            "limit": {"type": "integer", "default": 5, "exclusiveMinimum": 0},
        },
    }
    assert find(None, "x", 2) == "xx"


def takes_socket(connection: socket.socket): ...
def takes_anything(*things): ...
def context_last(n: int, ctx: ToolContext): ...
def unknown_type(n: "Missing"): ...  # noqa: F821
def plain(n: int): ...


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: tool(takes_socket), "takes_socket cannot be given a schema: its parameter connection"),
        (lambda: tool(takes_anything), r"\*things cannot be passed by name"),
        (lambda: tool(context_last), "Make it the first"),
        (lambda: tool(unknown_type), "Missing"),
        (lambda: tool(lambda: 1), "Give it a name="),
        (lambda: tool("read"), "takes its options by keyword"),
        (lambda: tool(effect="twice")(plain), "'read', 'idempotent', 'once'"),
        (lambda: tool(timeout=-1)(plain), "between zero and"),
        (lambda: tool(reconcile=lambda n: 1)(plain), r"reconcile\(ctx, \*\*arguments\)"),
        (lambda: tool(approval="yes")(plain), "Give a bool"),
        (lambda: Agent("a", model=MODEL, tools=[add, tool(name="add")(plain)]), "two tools named add"),
        (lambda: Agent("my agent", model=MODEL), "letters, digits"),
        (lambda: Agent("a", model=None), "provider:name"),
        (lambda: Agent("a", model=MODEL, output=socket.socket), "cannot write as JSON"),
        (lambda: Agent("a", model=MODEL, retries=3), r"Give a Retry\("),
        (lambda: Budget(steps=0), "from 1 to"),
        (lambda: Retry(factor=0), "at least 1"),
    ],
)
def test_a_wrong_definition_is_refused_when_it_is_made(define, message):
    with pytest.raises(ConfigError, match=message):
        define()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "mysql://user:hunter2@host/db"}, "'mysql' is not known. Use memory://"),
        ({"url": "agents.db"}, "no scheme"),
        ({"url": "sqlite://agents.db"}, "three slashes"),
        ({"url": "sqlite:///:memory:"}, "memory://"),
        ({"agents": [parrot, Agent("parrot", model=MODEL)]}, "Two agents are named parrot"),
        ({"agents": [add]}, "no agent"),
        ({"agents": [Agent("a", model="acme:large")]}, "anthropic"),
        ({"agents": [Agent("a", model="anthropic:claude-haiku-4-5")]}, "ANTHROPIC_API_KEY"),
        ({"concurrency": 0}, "concurrency is wrong"),
        ({"settings": {"leese": 1}}, "Did you mean lease"),
    ],
)
async def test_a_wrong_connection_is_refused(options, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match=message) as error:
        async with perdure.connect(**options):
            pass
    assert "hunter2" not in str(error.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": "nobody"}, "has no agent nobody, only: parrot"),
        ({"input": 42}, "got a int as input"),
        ({"input": "x" * 70_000}, "raise the setting max_value_bytes"),
        ({"metadata": {"file": sys.stdin}}, r"\['metadata'\]\['file'\]"),
        ({"id": ""}, "not empty"),
        ({"thread": "a\0b"}, "control character"),
        ({"thread": "x" * 500}, "Shorten or hash"),
        ({"busy": "sometimes"}, "'queue', 'reject'"),
        ({"caller": "alice"}, "Give a Caller"),
        ({"delay": timedelta(days=-1)}, "between zero and"),
        ({"priority": 1.5}, "whole number"),
    ],
)
async def test_a_wrong_start_stores_nothing(options, message):
    async with perdure.connect("memory://", agents=[parrot], settings={"max_value_bytes": 2**16}) as rt:
        with pytest.raises((InvalidInput, ConfigError), match=message):
            await rt.start(**{"agent": parrot, "input": "hi", **options})
        assert await rt.runs() == []
    with pytest.raises(PerdureError, match="is closed"):
        await rt.runs()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_url_comes_from_the_argument_the_environment_the_file_or_the_default(
    tmp_path, monkeypatch, encoding
):
    monkeypatch.chdir(tmp_path)
    perdure.run(parrot, "hi")
    (tmp_path / "perdure.toml").write_bytes('url = "sqlite:///file.db"\r\n'.encode(encoding))
    perdure.run(parrot, "hi")
    monkeypatch.setenv("PERDURE_URL", "sqlite:///environment.db")
    perdure.run(parrot, "hi")
    assert perdure.run(parrot, "hi", "sqlite:///argument.db") == "hi"
    assert {path.name for path in tmp_path.rglob("*.db")} == {
        "perdure.db",
        "file.db",
        "environment.db",
        "argument.db",
    }


def test_a_wrong_setting_is_traced_to_its_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERDURE_LEASE", "soon")
    with pytest.raises(ConfigError, match="lease from PERDURE_LEASE is wrong"):
        perdure.run(parrot, "hi")
    (tmp_path / "perdure.toml").write_text("url = ")
    with pytest.raises(ConfigError, match=r"perdure\.toml cannot be read"):
        perdure.run(parrot, "hi")


def test_the_blocking_call_says_when_a_person_is_needed_and_can_be_picked_up(database):
    agent, refunds = refunder()
    url = database["url"]
    with pytest.raises(RunPaused, match="perdure approve") as first:
        perdure.run(agent, "go", url, thread="t", id="one")
    with pytest.raises(RunPaused, match="Run two is queued behind run one") as second:
        perdure.run(agent, "go", url, thread="t", id="two")
    assert first.value.requests == second.value.requests

    async def approve():
        with pytest.raises(PerdureError, match="async code"):
            perdure.run(agent, "go", url)
        async with perdure.connect(url, worker=False) as rt:
            await rt.approve(first.value.requests[0].id)

    asyncio.run(approve())
    assert (perdure.run(agent, "go", url, id="one"), len(refunds)) == ("refunded 42", 1)
