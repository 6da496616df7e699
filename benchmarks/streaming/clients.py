"""One agent in each framework: 20 tools, 5 KB of instructions, 2 KB results, and a reader of all its text.

Only Perdure stores anything. `bare` is the floor: it reads the stream with aiohttp and parses each event.
"""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

OnText = Callable[[str], None]
Converse = Callable[[OnText], Awaitable[None]]
"""Runs the agent once."""

INSTRUCTIONS = "Be helpful. " * 400
CLAUDE = "claude-sonnet-5-5"
GPT = "gpt-5.5"
KEY = "unused"


def _tool(number: int) -> Any:
    async def look_up(a: int, b: str, c: list[str] | None = None) -> str:
        """Look something up in the back office, and give the record."""
        return "r" * 2000

    look_up.__name__ = look_up.__qualname__ = f"t{number}"
    return look_up


TOOLS = [_tool(number) for number in range(20)]


@dataclass(frozen=True)
class Setup:
    provider: str
    database: str
    wire: str
    calls: int
    milliseconds: int
    at_once: int

    @property
    def url(self) -> str:
        return f"{self.provider}/{self.wire}/{self.calls}/{self.milliseconds}"


@asynccontextmanager
async def perdure(setup: Setup) -> AsyncIterator[Converse]:
    import perdure
    from perdure.infrastructure.providers.anthropic import AnthropicModel
    from perdure.infrastructure.providers.openai import OpenAIModel
    from perdure.infrastructure.providers.openai_compatible import OpenAICompatibleModel

    kind = {"messages": AnthropicModel, "responses": OpenAIModel, "chat": OpenAICompatibleModel}[setup.wire]
    # The window is that large so that a long thread is sent whole, and not summarized.
    model = kind(
        CLAUDE if kind is AnthropicModel else GPT, base_url=setup.url, api_key=KEY, context_window=1_000_000
    )
    budget = perdure.Budget(steps=setup.calls)
    agent = perdure.Agent("clerk", model=model, instructions=INSTRUCTIONS, tools=TOOLS, budget=budget)
    settings = {"concurrency": max(100, setup.at_once)}
    async with perdure.connect(setup.database, agents=[agent], settings=settings) as rt:

        async def converse(on_text: OnText) -> None:
            async for event in (await rt.start(agent, "go")).stream():
                if event.kind == "text.delta":
                    on_text(event.data["text"])

        yield converse


@asynccontextmanager
async def pydantic_ai(setup: Setup) -> AsyncIterator[Converse]:
    from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if setup.wire == "messages":
        model = AnthropicModel(CLAUDE, provider=AnthropicProvider(base_url=setup.url, api_key=KEY))
    else:
        kind = OpenAIChatModel if setup.wire == "chat" else OpenAIResponsesModel
        model = kind(GPT, provider=OpenAIProvider(base_url=setup.url, api_key=KEY))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=TOOLS)

    async def converse(on_text: OnText) -> None:
        async def read(ctx: Any, events: Any) -> None:
            async for event in events:
                if isinstance(event, PartStartEvent):
                    on_text(getattr(event.part, "content", ""))
                elif isinstance(event, PartDeltaEvent):
                    on_text(getattr(event.delta, "content_delta", ""))

        await agent.run("go", event_stream_handler=read)

    yield converse


@asynccontextmanager
async def langchain(setup: Setup) -> AsyncIterator[Converse]:
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    if setup.wire == "messages":
        model = ChatAnthropic(model=CLAUDE, base_url=setup.url, api_key=KEY)
    else:
        model = ChatOpenAI(model=GPT, base_url=setup.url, api_key=KEY, use_responses_api=setup.wire != "chat")
    agent = create_agent(model, TOOLS, system_prompt=INSTRUCTIONS)

    async def converse(on_text: OnText) -> None:
        async for message, _ in agent.astream({"messages": [("user", "go")]}, stream_mode="messages"):
            if message.type != "tool":
                on_text(message.text)

    yield converse


@asynccontextmanager
async def bare(setup: Setup) -> AsyncIterator[Converse]:
    import aiohttp

    from benchmarks.streaming.wires import WIRES

    def text_of(event: Any) -> str:
        if setup.wire == "messages":
            return event.get("delta", {}).get("text", "")
        if setup.wire == "responses":
            return event["delta"] if event["type"] == "response.output_text.delta" else ""
        return "".join(choice["delta"].get("content", "") for choice in event["choices"])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def converse(on_text: OnText) -> None:
            for results in range(setup.calls):
                body = b"r" * 20_000 + WIRES[setup.wire].result_marker * results
                async with session.post(setup.url, data=body) as reply:
                    async for line in reply.content:
                        if line.startswith(b"data: {"):
                            on_text(text_of(json.loads(line[5:])))

        yield converse
