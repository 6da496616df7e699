"""More agents for the chat's tests. Each test gets a copy beside shop.py."""

from shop import NASTY, Halting, Stumbling, cashier, echo, fragile, gate, mailer, support
from watched import watched

from perdure import Agent, Context, Text, workflow
from perdure.capabilities import Files
from perdure.kernel.llm.client import LLMResponse
from perdure.testing import FunctionModel, ScriptedModel, call

ESSAY = ["# Plan\n\nA **bold** List<String>.\n\n", *(f"- step {n}.\n" for n in range(60)), "\nThe end."]
CONTENT = "".join(f"line {n}\n" for n in range(20)) + "++ b/other\n\x1b[2J\n"


class Essayist:
    async def generate(self, request, on_text):
        for piece in ESSAY[:-1]:
            on_text(piece)
        await gate()
        on_text(ESSAY[-1])
        return LLMResponse((Text("".join(ESSAY)),))


@workflow
async def curious(ctx: Context, things: str) -> str:
    return f"{2 * await ctx.ask('How many?', int)} {things}"


plan = call("propose_changes", changes=[{"path": "notes.txt", "content": CONTENT}])
writer = Agent("writer", model=ScriptedModel([plan, "Written."]), augments=[Files(".")])
essayist = watched("essayist", Essayist())
halting = watched("halting", Halting())
stumbling = watched("stumbling", Stumbling())
rude = Agent("rude", model=FunctionModel(lambda _: f"{NASTY} &#x202e; ![a](http://b.invalid) Over."))
everyone = [cashier, curious, echo, essayist, fragile, halting, mailer, rude, stumbling, support, writer]
