"""Which of a server's tools an agent has, and what their schemas let through."""

import perdure
from perdure.capabilities import MCP
from tests.capabilities.mcp.shop import clerk, next_request, working
from tests.support.waiting import eventually

PLAIN = {"type": "object"}


async def test_a_changed_list_is_taken_under_the_same_rules_and_displaces_no_tool(shop):
    def lookup() -> str:
        return "the agent's own"

    agent = clerk(MCP(url=shop.url, approval=True, exclude=["hidden"]), tools=[lookup])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await shop.change_tools(fresh=PLAIN, hidden=PLAIN, lookup=PLAIN)
        await eventually(lambda: list(agent.tools) == ["lookup", "fresh"], 30)
        assert await (await rt.start(agent, "lookup")).result() == "the agent's own"
        assert (await next_request(await rt.start(agent, "fresh"))).kind == "approval"


async def test_a_tool_that_a_call_brings_is_there_for_the_next_step(shop):
    shop.is_old = True
    async with working("memory://", MCP(url=shop.url)) as rt:
        assert await (await rt.start("clerk", "unlock extra")).result() == "did extra"


async def test_patterns_are_read_as_ecmascript(shop):
    patterns = {"word": r"^\p{L}+$", "year": r"^(?<y>\d{4})$", "code": r"^(?!0)[\w-]+$"}
    fields = {name: {"type": "string", "pattern": pattern} for name, pattern in patterns.items()}
    shop.tools = {"note": {"type": "object", "properties": fields}}
    async with working("memory://", MCP(url=shop.url)) as rt:

        async def takes(name, value):
            return await (await rt.start("clerk", f'note:{{"{name}":"{value}"}}')).result() == "did note"

        assert await takes("word", "Größe") and not await takes("word", "a1")
        assert await takes("year", "2026") and not await takes("year", "٢٠٢٦")
        assert await takes("code", "a-1") and not await takes("code", "0-1")
