"""More agents for the chat's tests. Each test gets a copy beside shop.py."""

import live
from shop import NASTY, cashier, echo, fragile, mailer, support

from perdure import Agent, Context, Text, workflow
from perdure.capabilities import Files
from perdure.kernel import LLMResponse
from perdure.testing import FunctionModel, ScriptedModel, call

ESSAY = ["# Plan\n\nA **bold** List<String>.\n\n", *(f"- step {n}.\n" for n in range(60)), "\nThe end."]
CONTENT = "".join(f"line {n}\n" for n in range(20)) + "++ b/other\n\x1b[2J\n"


@workflow
async def curious(ctx: Context, things: str) -> str:
    return f"{2 * await ctx.ask('How many?', int)} {things}"


plan = call("propose_changes", changes=[{"path": "notes.txt", "content": CONTENT}])
writer = Agent("writer", model=ScriptedModel([plan, "Written."]), augments=[Files(".")])
essayist = Agent("essayist", model=live.Lingering(ESSAY[:-1], ESSAY[-1], filler="\n"))
halting, stumbling = live.halting(), live.stumbling()
rude = Agent("rude", model=FunctionModel(lambda _: f"{NASTY} &#x202e; ![a](http://b.invalid) Over."))
unseen = {"model": "m", "message": "", "index": 0, "attachment": "a.zip", "reason": "it is empty"}
blind = Agent("blind", model=ScriptedModel([LLMResponse((Text("I see nothing."),), left_out=(unseen,))]))
everyone = [cashier, curious, echo, essayist, fragile, halting, mailer, rude, stumbling, support, writer]
