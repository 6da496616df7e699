"""`perdure rewind`."""

import re

import pytest

from perdure import Context, tool, workflow

paid = []


@tool
async def pay() -> int:
    paid.append(1)
    return len(paid)


@workflow
async def payment(ctx: Context) -> int:
    return await ctx.call(pay)


@pytest.mark.slow
async def test_a_run_is_rewound_to_a_number_that_show_prints(shell):
    async with shell.connect(payment) as rt:
        await (await rt.start(payment, id="first")).result()
        to = re.search(r"#(\d+) \S+ +tool\.started", (await shell("show", "first")).out)[1]
        assert "Run second goes on" in (await shell("rewind", "first", "--to", to, "--id", "second")).out
        assert await (await rt.get("second")).result() == 1
        same = await shell("rewind", "first", "--to", to, "--id", "second", "--json")
        assert (same.json["id"], same.json["rewound_from"]) == ("second", "first")
        assert re.search(r"rewinds +second", (await shell("show", "first")).out)
        assert "not repeated" in (await shell("show", "second")).out
