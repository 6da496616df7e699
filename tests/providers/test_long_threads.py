"""A run's later requests reuse the encoding of its earlier ones, and are the same bytes as without that."""

import random
from dataclasses import replace

import pytest

import perdure
from perdure import Agent, Budget, tool
from perdure.infrastructure.providers import sanitize
from perdure.kernel.core.content import ChatMessage, Text
from tests.providers.wires import Call, ask, recorded, user


@pytest.mark.parametrize("seed", range(2))
async def test_a_request_is_the_same_with_and_without_what_was_kept(wire, server, model, seed):
    rng = random.Random(seed)
    memo, messages, system = {}, [user("Hi")], "Be brief."
    for step in range(14):
        calls = [Call(id=f"id_{step}_{n}") for n in range(rng.choice([0, 1, 1, 12]))]
        reply = wire.reply("Well.", *calls, signature=rng.choice(["", f"signed {step}"]))
        server.answer(reply, reply)
        response = await ask(model, *messages, system=system, memo=memo)
        assert response == await ask(model, *messages, system=system)
        assert server.requests[-2].raw == server.requests[-1].raw
        wire.check(server.last)

        messages += recorded(response, f"t{step}")
        if not calls:
            messages.append(user("Go on."))
        match rng.choice(["", "", "", "", "steered", "interrupted", "edited", "instructed"]):
            case "steered":
                messages.append(user("And this."))
            case "interrupted":
                messages.append(replace(ChatMessage("assistant", (Text("I was"),)), interrupted=True))
                server.answer(reply)
                await ask(model, *messages, system=system, memo=memo)
                messages.append(user("Sorry."))
            case "edited":
                messages[0] = user(f"Hi, for the {step}th time")
            case "instructed":
                system += " Really."


async def test_each_message_of_a_run_is_cleaned_once(wire, server, model, monkeypatch):
    cleaned = []
    content = sanitize.content
    monkeypatch.setattr(sanitize, "content", lambda *given: cleaned.append(given) or content(*given))

    @tool(effect="read")
    async def get_weather(city: str) -> str:
        return "Sunny"

    server.answer(*(wire.reply("", Call(id=f"id_{n}")) for n in range(20)), wire.reply("Done."))
    agent = Agent("a", model=model, tools=[get_weather], budget=Budget(steps=21))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert await rt.run(agent, "Go.") == "Done."
    assert len(wire.check(server.last)) == 20
    assert len(cleaned) == 21
