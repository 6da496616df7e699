"""The agents that the tests run. Each test gets a copy, in the folder that the tools write to."""

import asyncio
import os
import signal
import time
from pathlib import Path

from pydantic import BaseModel

from perdure import Agent, Approval, ModelError, OutcomeUnknown, Retry, Text, Usage, tool
from perdure.kernel.llm.client import LLMResponse
from perdure.testing import FunctionModel, ScriptedModel, call

NASTY = "[bold red]x[/] [/oops] :smile: \x1b[2J\x1b]0;title\x07 \x9b1m \r \u202e \ud800 é"


def note(line):
    with open("effects", "a") as effects:
        print(line, file=effects)


async def gate():
    while not Path("go").exists():
        await asyncio.sleep(0.01)


@tool(approval=True)
def refund(cents: int) -> str:
    note(f"refund {cents}")
    return f"refunded {cents}"


@tool(approval=Approval(to="alice", prompt="Over the limit."))
def wire(cents: int) -> str:
    return f"wired {cents}"


@tool
def send(to: str) -> str:
    note(f"send {to}")
    if not Path("go").exists():
        raise OutcomeUnknown("the line went dead")
    return f"sent to {to}"


@tool
def charge() -> str:
    note("charge")
    while not Path("go").exists():
        time.sleep(0.01)
    return "charged"


@tool
def page() -> str:
    raise OutcomeUnknown


@tool
def crash() -> str:
    note("crash")
    os.kill(os.getpid(), signal.SIGKILL)


@tool(approval=True)
def quote(text: object) -> object:
    return text


@tool(effect="read")
def chatter() -> str:
    print("debugging")
    return "quiet"


def calling(name, tools, *calls):
    """An agent that makes these calls, and then says what came of them."""

    def reply(messages):
        if messages[-1].role == "user":
            return list(calls)
        return "Result: " + "; ".join(message.text for message in messages[-len(calls) :])

    return Agent(name, model=FunctionModel(reply, usage=Usage(1200, 34, 200, cost=0.0125)), tools=tools)


def said(messages):
    return "You said: " + " | ".join(message.text for message in messages if message.role == "user")


def broken_until_mended(messages):
    if not Path("go").exists():
        raise ModelError("The key is wrong.", "model_auth")
    return "Mended."


class Halting:
    async def generate(self, request, on_text):
        on_text("First half, ")
        await gate()
        on_text("second half.")
        return LLMResponse((Text("First half, second half."),))


class Stumbling:
    tried = False

    async def generate(self, request, on_text):
        if not self.tried:
            self.tried = True
            on_text("Wrong start")
            await gate()
            raise ModelError("The line broke.", "model_unavailable", retryable=True)
        return LLMResponse((Text("Right answer."),))


class Verdict(BaseModel):
    fair: bool


echo = Agent("echo", model=FunctionModel(said))
fragile = Agent("fragile", model=FunctionModel(broken_until_mended))
halting = Agent("halting", model=Halting())
stumbling = Agent("stumbling", model=Stumbling(), retries=Retry(initial=0.01))
judge = Agent("judge", model=ScriptedModel(['{"fair": true}']), output=Verdict)
support = calling("support", [refund], call("refund", cents=900))
double = calling("double", [refund], call("refund", cents=1), call("refund", cents=2))
treasury = calling("treasury", [wire], call("wire", cents=5))
mailer = calling("mailer", [send], call("send", to="a"))
bulk = calling("bulk", [send, page], *(call("send", to=to) for to in "abc"), call("page"))
cashier = calling("cashier", [charge], call("charge"))
crasher = calling("crasher", [crash], call("crash"))
nasty = calling("nasty", [quote], call("quote", text=NASTY))
chatty = calling("chatty", [chatter], call("chatter"))
pair = [echo, support]
