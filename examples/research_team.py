"""A research team: a planner, three researchers at a time, a writer and a critic, under one cost cap.

    python examples/research_team.py

The models are scripted, unless MODEL names a real one, such as anthropic:claude-sonnet-5-5.
In the script, one researcher's provider fails and another overspends. The report is written without them.
"""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass

import perdure
from perdure import Agent, Budget, ChatMessage, Context, ModelError, RunFailed, Usage, tool, workflow
from perdure.testing import FunctionModel, ScriptedModel, call

MODEL = os.environ.get("MODEL")
PRICE = Usage(1000, 100, cost=0.04)
LIBRARY = {
    "cost": "They cost more to fit and less to run.",
    "cold": "They lose efficiency in hard frost.",
    "noise": "The outdoor unit hums.",
}


@dataclass
class Plan:
    topics: list[str]


@dataclass
class Verdict:
    approved: bool
    advice: str


@dataclass
class Report:
    text: str
    approved: bool
    missing: dict[str, str]
    """The topics that were left out, each with its failure code."""


@tool(effect="read")
async def search(topic: str) -> str:
    """Look one word up in the library."""
    print(f"search: {topic}")
    return LIBRARY.get(topic, f"Nothing found. The library covers: {', '.join(LIBRARY)}.")


@tool
async def publish(text: str) -> None:
    print(f"publish: {text}")


def scripted_researcher(messages: Sequence[ChatMessage]) -> str | perdure.ToolUse:
    topic, last = messages[0].text, messages[-1]
    if topic == "grants":
        raise ModelError("The provider rejected the request.")
    return last.text if last.role == "tool" and topic in LIBRARY else call("search", topic=topic)


def scripted_writer(messages: Sequence[ChatMessage]) -> str:
    notes = messages[0].text.partition("Notes: ")[2]
    return notes if len(messages) == 1 else f"Heat pumps suit most homes. {notes}"


planner = Agent(
    "planner",
    model=MODEL or ScriptedModel([{"topics": ["cost", "grants", "cold", "rumours", "noise"]}], usage=PRICE),
    instructions="Split the question into at most five topics of one word each.",
    output=Plan,
)
researcher = Agent(
    "researcher",
    model=MODEL or FunctionModel(scripted_researcher, usage=PRICE),
    instructions="Search for the topic, and sum up what you find in one sentence.",
    tools=[search],
    budget=Budget(cost=0.10),
)
writer = Agent(
    "writer",
    model=MODEL or FunctionModel(scripted_writer, usage=PRICE),
    instructions="Write a short report from the notes. When you get advice, write it again.",
)
critic = Agent(
    "critic",
    model=MODEL
    or ScriptedModel(
        [{"approved": False, "advice": "Lead with the answer."}, {"approved": True, "advice": ""}],
        usage=PRICE,
    ),
    instructions="Approve the report if it is clear. Otherwise say how to improve it.",
    output=Verdict,
)


@workflow(budget=Budget(cost=1.00))
async def research(ctx: Context, question: str) -> Report:
    plan = await ctx.call(planner, question)
    slots, missing = asyncio.Semaphore(3), {}

    async def look_into(topic: str) -> str:
        async with slots:
            try:
                return await ctx.call(researcher, topic)
            except RunFailed as failure:
                missing[topic] = failure.code
                return ""

    notes = await asyncio.gather(*map(look_into, plan.topics))

    brief = f"{question} Notes: {' '.join(filter(None, notes))}"
    for _ in range(3):
        # On a named thread, each of them remembers the earlier rounds.
        draft = await ctx.call(writer, brief, thread="drafts")
        verdict = await ctx.call(critic, draft, thread="verdicts")
        if verdict.approved:
            await ctx.call(publish, draft)
            break
        brief = verdict.advice
    return Report(draft, verdict.approved, dict(sorted(missing.items())))


AGENTS = (research, planner, researcher, writer, critic)


async def main() -> None:
    async with perdure.connect("memory://", agents=AGENTS) as rt:
        run = await rt.start(research, "Are heat pumps worth it?")
        print(await run.result())
        print(f"Spent ${(await run.state()).usage.cost:.2f}")


if __name__ == "__main__":
    asyncio.run(main())
