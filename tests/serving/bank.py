"""Agents for the gateway's tests. Whatever holds SECRET is for owners and addressees alone."""

import asyncio
import os

import perdure
from perdure import Agent, Approval, Text
from perdure.kernel.llm.client import LLMResponse
from perdure.testing import ScriptedModel, call

SECRET = "s3cr3t"
WORDS = [f"word{number} " for number in range(40)]


@perdure.tool(effect="read")
def look(key: str) -> str:
    """Look."""
    if key.endswith("!"):
        raise ValueError(f"No {key}")
    return f"found {key}"


@perdure.tool(approval=Approval(prompt=f"Pay {SECRET}?"))
def pay(account: str) -> str:
    """Pay."""
    return account


@perdure.tool(approval=Approval(to="alice"))
def book(seat: str) -> str:
    """Book."""
    return "booked"


@perdure.tool
def wire(account: str) -> str:
    """Wire."""
    raise perdure.OutcomeUnknown(f"The line to {account} dropped.")


@perdure.workflow
async def asker(ctx, _: str) -> str:
    return await ctx.ask("Which?", to="alice") + await ctx.receive("more", str)


@perdure.workflow
async def failing(ctx, _: str) -> str:
    return await ctx.call(look, f"{SECRET}!")


class Halting:
    """It says half of its words, and the rest once the file that its input names is there."""

    async def generate(self, request, on_text):
        for word in WORDS[:20]:
            on_text(word)
        blanks = ""
        while not os.path.exists(request.messages[-1].text):
            await asyncio.sleep(0.1)
            blanks += " "
            on_text(" ")
        for word in WORDS[20:]:
            on_text(word)
        return LLMResponse((Text("".join([*WORDS[:20], blanks, *WORDS[20:]])),))


chat = Agent("chat", model=ScriptedModel(["One.", "Two.", "Three."]))
clerk = Agent("clerk", model=ScriptedModel([f"The {SECRET} file."]))
_CALLS = [call("look", key=SECRET), call("look", key=f"{SECRET}!"), call("clerk", input=SECRET)]
looker = Agent("looker", model=ScriptedModel([_CALLS, "Done."]), tools=[look, clerk])
payer = Agent("payer", model=ScriptedModel([call("pay", account=SECRET), "Paid."]), tools=[pay])
booker = Agent("booker", model=ScriptedModel([call("book", seat="12A"), "Booked."]), tools=[book])
wirer = Agent("wirer", model=ScriptedModel([call("wire", account=SECRET), "Wired."]), tools=[wire])
talker = Agent("talker", model=Halting())
AGENTS = [chat, looker, payer, booker, wirer, asker, failing, talker]
