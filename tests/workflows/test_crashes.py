"""A tree of runs outlives real worker processes."""

import pytest

from tests.conftest import start_servers


@pytest.fixture(params=["sqlite", "postgres"])
def durable_kind(request):
    return start_servers(request, request.param)


async def test_a_killed_workflow_starts_no_child_twice_and_pays_nobody_twice(fleet, client):
    names = list("abcdef")
    fleet.trap("paid", "e")
    await fleet.add(lease=2)
    run = await client.start("payroll", names)
    await fleet.kill(await fleet.sprung("e"))
    await fleet.add(lease=2)
    assert await run.result() == ["Result: paid"] * 6
    assert [len(fleet.passed("paid", name)) for name in names] == [1] * 6
    assert [each.status for each in await client.runs()] == ["completed"] * 7
