"""A personal assistant: it remembers, reads your notes, follows a skill, keeps a board and reminds you.

    python examples/personal_assistant.py

The model is scripted, unless MODEL names a real one, such as anthropic:claude-sonnet-5-5.
"""

import asyncio
import json
import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import perdure
from perdure import Agent, ChatMessage, ToolUse
from perdure.capabilities import Cron, Knowledge, Memories, Skills, Tasks
from perdure.testing import FunctionModel, ManualClock, call, settle

MODEL = os.environ.get("MODEL")

HOME = {
    "notes/restaurants.md": "# Steak house\nGrilled beef.\n\n# Green Table\nVegetarian, by the river.\n",
    "skills/dinner/SKILL.md": (
        "---\nname: dinner\ndescription: Plan a dinner out.\n---\n"
        "Recall the person's diet, and search their notes for a place that suits it.\n"
        "Put the booking on the board, and schedule one reminder of it for an hour from now.\n"
    ),
}


def scripted(messages: Sequence[ChatMessage]) -> str | ToolUse | list[ToolUse]:
    last = messages[-1]
    if last.role != "tool":
        if "is due" in last.text:
            return f"Reminder: {last.text.splitlines()[-1]}"
        if "dinner" in last.text:
            return call("load_skill", name="dinner")
        return call("memory_store", text="Their diet is vegetarian.")
    match next(each for each in reversed(messages) if each.calls).calls[0].name:
        case "load_skill":
            return call("memory_recall", query="diet")
        case "memory_recall":
            return call("search_knowledge", query=last.text.partition(": ")[2])
        case "search_knowledge":
            [place, *_] = json.loads(last.text)
            task = f"Book {place['heading']} ({place['file']}, {place['place']})"
            return [
                call("tasks_add", title=task),
                call("schedule_add", name="booking", prompt=task, in_seconds=3600),
            ]
        case "tasks_add":
            return "It is on the board, and I will remind you in an hour."
    return "I will remember that."


def assistant(home: Path) -> Agent[str]:
    for name, text in HOME.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    return Agent(
        "assistant",
        model=MODEL or FunctionModel(scripted),
        instructions="You are a personal assistant. Be brief.",
        augments=[Memories(), Knowledge(home / "notes"), Skills(home / "skills"), Tasks(), Cron()],
    )


async def two_conversations(rt: perdure.Runtime, clock: ManualClock) -> None:
    print(await rt.run("assistant", "Remember that I am vegetarian.", thread="monday"))
    print(await rt.run("assistant", "Plan a dinner for Friday.", thread="tuesday"))
    for task in await rt.tasks("assistant", "tuesday"):
        print(f"[{task.status}] {task.title}")
    await clock.advance(timedelta(hours=1, minutes=1))
    await settle(rt)
    print((await rt.history("assistant", "tuesday"))[-1].text)


async def main() -> None:
    clock = ManualClock()  # so that the hour passes at once
    with TemporaryDirectory() as home:
        async with perdure.connect("memory://", agents=[assistant(Path(home))], clock=clock) as rt:
            await two_conversations(rt, clock)


if __name__ == "__main__":
    asyncio.run(main())
