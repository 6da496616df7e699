"""An outage a little shorter than the lease ends some workers' leases, and not yet those of others."""

import time
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest

from perdure import Unavailable
from perdure.agents.threads import OnceThreads
from perdure.fabric.workers.heartbeat import BEATS_PER_LEASE, Heartbeat
from perdure.kernel.runtime.records import WorkerRecord
from tests.support.waiting import eventually

LEASE = 4


class DownAfterOneBeat:
    def __init__(self):
        self.beats = []

    @asynccontextmanager
    async def heartbeat(self, worker):
        async def beat():
            self.beats.append(time.monotonic())
            if len(self.beats) > 1:
                raise Unavailable("Gone.")

        yield beat


@pytest.fixture
async def outage():
    scheduler = DownAfterOneBeat()
    heartbeat = Heartbeat(scheduler, WorkerRecord("w", (), LEASE), stuck_after=60, once_threads=OnceThreads())
    await heartbeat.start()
    yield heartbeat, scheduler.beats
    await heartbeat.stop()


async def test_a_worker_that_has_missed_a_beat_takes_no_leases_though_its_own_still_holds(outage):
    heartbeat, beats = outage
    await eventually(lambda: len(beats) >= 3)
    assert not heartbeat.steady


async def test_a_beat_that_failed_is_tried_again_before_the_next_is_due(outage):
    _, beats = outage
    await eventually(lambda: len(beats) >= 5)
    assert min(later - earlier for earlier, later in pairwise(beats[1:])) < LEASE / BEATS_PER_LEASE * 0.9
