"""The official conformance suite, against workflows that have the names of the tools that it calls."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, WithJsonSchema

import perdure
from perdure import Caller, File, Image
from perdure.serving import Identity
from tests.serving.served import served
from tests.support.mcp_conformance import check_server

NOT_OFFERED = (
    "resources-",
    "prompts-",
    "completion-",
    "logging-",
    "tools-call-with-logging",
    "tools-call-sampling",
    "server-sse-polling",  # resuming a broken stream by its last event's id
)
"""How the scenarios begin that need what the server does not offer."""

PICTURE = Image(b"\x89PNG", "image/png")
WORKFLOWS = []


def tool(name):
    def add(body):
        WORKFLOWS.append(perdure.workflow(name=name)(body))

    return add


def giving(name, output):
    @tool(name)
    async def give(ctx):
        return output


def asking(name, kind):
    @tool(name)
    async def ask(ctx):
        return await ctx.ask("Tell us more.", kind, to=ctx.caller.id)


giving("test_simple_text", "Hello.")
giving("test_image_content", PICTURE)
giving("test_audio_content", File(b"RIFF", "audio/wav"))
giving("test_embedded_resource", File(b"Some notes.", "text/plain", "notes.txt"))
giving("test_multiple_content_types", ["Both:", PICTURE, File(b"{}", "application/json", "data.json")])


@tool("test_error_handling")
async def fail(ctx):
    raise ValueError("It always fails.")


@perdure.tool(effect="read")
def work(ctx: perdure.ToolContext) -> str:
    """Work."""
    ctx.progress("Nearly there", 0.9)
    return "done"


@tool("test_tool_with_progress")
async def report(ctx):
    return await ctx.call(work)


@dataclass
class Greeting:
    message: str


@dataclass
class Account:
    username: str
    email: str


@tool("test_elicitation")
async def sign_up(ctx, greeting: Greeting):
    return await ctx.ask(greeting.message, Account, to=ctx.caller.id)


class Defaults(BaseModel):
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


Option = Literal["option1", "option2", "option3"]
TITLED = [{"const": f"value{number}", "title": f"Value {number}"} for number in (1, 2)]


class Choices(BaseModel):
    untitledSingle: Option
    titledSingle: Annotated[str, WithJsonSchema({"type": "string", "oneOf": TITLED})]
    legacyEnum: Annotated[str, WithJsonSchema({"type": "string", "enum": ["opt1"], "enumNames": ["One"]})]
    untitledMulti: list[Option]
    titledMulti: list[Annotated[str, WithJsonSchema({"anyOf": TITLED})]]


asking("test_elicitation_sep1034_defaults", Defaults)
asking("test_elicitation_sep1330_enums", Choices)


class address(BaseModel):  # the suite looks for this name in $defs
    street: str
    city: str


class Customer(BaseModel):
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"$schema": "https://json-schema.org/draft/2020-12/schema"}
    )
    name: str
    address: address


@tool("json_schema_2020_12_tool")
async def register(ctx, customer: Customer):
    return customer.name


@pytest.mark.slow
async def test_the_server_passes_every_scenario_for_what_it_offers():
    # The suite sends no token.
    alice = Identity("default", Caller("alice"))
    async with (
        perdure.connect("memory://", agents=WORKFLOWS) as rt,
        served(rt, authenticate=lambda _: alice) as site,
    ):
        report = await asyncio.to_thread(check_server, f"{site.url}/mcp?trust_forms=true", "--suite", "all")
        statuses = {each.agent: each.status for each in await rt.runs()}
    applicable = {name for name in report.checks if not name.startswith(NOT_OFFERED)}
    assert {name: report.problems[name] for name in applicable - report.passed} == {}
    assert len(applicable) == 16
    # The scenarios look at the forms, and not at what came of the replies.
    assert [name for name, status in statuses.items() if status != "completed"] == ["test_error_handling"]
