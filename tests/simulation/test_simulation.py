"""The quick set. For more seeds, or one seed's trace: python -m tests.simulation --help."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.breakages import BREAKAGES
from tests.simulation.checks import CHECKS
from tests.simulation.process import WORKER_FAULTS
from tests.simulation.tools import ERRORS
from tests.simulation.world import simulate


def test_every_guarantee_holds_under_every_kind_of_fault():
    faults, kinds = Counter(), set()
    for seed in range(300):
        if seed >= 60 and faults["cancel taken back"]:  # the rarest, which any new scene moves to other seeds
            break
        world = simulate(seed)
        assert world.checks.violations == [], f"See: python -m tests.simulation {seed} --trace"
        faults += world.faults
        kinds |= {entry.kind for log in world.tables.logs.values() for entry in log}
    assert set(faults) >= {
        *WORKER_FAULTS,
        "failed commit",
        "late commit",
        "lost reply",
        "lost wake-up",
        "model error",
        *ERRORS,
        "refusal",
        "late request",
        "client death",
        "erasure",
        "provider outage",
        "operator's pause",
        "cancel taken back",
        "recorded result",
    }
    assert kinds >= {"run.recovered", "run.cancelling", "request.closed", "child.completed", "model.retrying"}
    assert kinds >= {"run.resumed", "run.retrying", "child.resuming", "run.steered", "topic.published"}


@pytest.mark.slow
def test_a_seed_gives_the_same_trace_twice_and_in_another_process():
    seeds = range(8)
    traces = {seed: simulate(seed).trace for seed in seeds}
    again = {seed: simulate(seed) for seed in reversed(seeds)}
    assert {seed: world.trace for seed, world in again.items()} == traces
    assert len({world.digest for world in again.values()}) == len(seeds)
    other = subprocess.run(
        [sys.executable, "-m", "tests.simulation", f"0:{len(seeds)}", "--digest"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "random"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.splitlines() == [f"{seed} {again[seed].digest}" for seed in seeds]


@pytest.mark.parametrize("name", BREAKAGES)
@pytest.mark.slow
def test_a_broken_engine_is_caught(name):
    breakage = BREAKAGES[name]
    with breakage.applied():
        for seed in range(breakage.seed, breakage.seed + 1000):
            if breakage.check in dict(simulate(seed, breakage.focus).checks.violations):
                break
        else:
            pytest.fail(f"No seed breaks {breakage.check}.")
    assert simulate(seed, breakage.focus).checks.violations == []


def test_every_check_has_a_breakage():
    assert {each.check for each in BREAKAGES.values()} == set(CHECKS)


def test_a_breakage_refuses_code_that_has_moved():
    moved = BREAKAGES["no-barrier"]._replace(old="await self._gone()")
    with pytest.raises(LookupError, match="no longer has"), moved.applied():
        pass
