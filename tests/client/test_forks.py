import subprocess
import sys

import pytest

import perdure


@pytest.mark.slow
@pytest.mark.parametrize("durable_kind", ["sqlite", "postgres"], indirect=True)
async def test_forked_processes_lose_nothing_and_leave_their_parents_connections_alone(
    database, cached_bytecode
):
    command = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        "-m",
        "tests.client.forker",
        database["url"],
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=80)
    assert (done.returncode, done.stderr) == (0, "")
    async with perdure.connect(**database, worker=False) as rt:
        stored = {each.id for each in await rt.runs()}
    assert ("without hooks" in stored) == database["url"].startswith("postgres")
    assert stored - {"without hooks"} == {
        "first",
        "parent",
        "child 1",
        "child 2",
        "before the close",
        "after the close",
    }
