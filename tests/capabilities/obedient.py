"""An agent that makes the calls that its input names, and answers with their results."""

import json

from perdure import Agent, Middleware
from perdure.testing import FunctionModel, call


def _reply(messages):
    if messages[-1].role == "tool":
        asked = max(n for n, message in enumerate(messages) if message.role == "assistant")
        return "\n".join(message.text for message in messages[asked + 1 :])
    text = messages[-1].text
    return [call(name, **given) for name, given in json.loads(text)] if text.startswith("[") else "Noted."


def obedient(*augments, name="assistant", **options):
    return Agent(name, model=FunctionModel(_reply), augments=augments, **options)


def order(tool, /, **arguments):
    return json.dumps([(tool, arguments)])


class Twice(Middleware):
    """Repeats each call with its key, as a worker does that died before it recorded the result."""

    def __init__(self, between=None):
        self.between = between

    async def tool(self, ctx, name, arguments, call):
        await call(arguments)
        if self.between:
            await self.between()
        return await call(arguments)
