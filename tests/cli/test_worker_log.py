"""A worker's log is read later, in another time zone, by someone who has many tenants."""

import re
from datetime import UTC, datetime

import pytest

APP = """
import perdure

@perdure.workflow
async def asking(ctx) -> str:
    return await ctx.ask("Why?")
"""


@pytest.mark.slow
async def test_a_line_has_its_time_in_utc_and_names_the_tenant(shell):
    (shell.folder / "app.py").write_text(APP)
    shell.env["TZ"] = "JST-9"
    began = datetime.now(UTC).replace(microsecond=0)
    async with shell.connect() as rt:
        await rt.tenant("acme").start("asking", id="r")
    worker = shell.start("worker", "app.py")
    await worker.says("Run r of tenant acme needs a person")
    [stamp] = re.findall(r"(\S+) WARNING Run r", "".join(worker.read()))
    assert began <= datetime.fromisoformat(stamp) <= datetime.now(UTC)
