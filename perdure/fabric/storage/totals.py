"""Counts that all processes add up in the database, so that any of them can answer a scrape.

Adding in each commit would have every run wait for the same row. So a process counts in memory, and writes
now and then. One that is killed loses what it had not written.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from perdure.kernel.core.errors import Unavailable
from perdure.kernel.runtime.census import Census, Total
from perdure.kernel.runtime.telemetry import Measure, Monitoring

WRITE_EVERY = 2
"""In seconds, while there is anything to write. A process that is closing waits as long for its last."""

MAX_LABELS = 100
"""The values of one label that a process tells apart, as an application can fail runs with any code."""


class Counted(NamedTuple):
    """A counter, and the name of the label that it has beside the agent."""

    measure: Measure
    label: str


class Totals:
    def __init__(self, census: Census | None, telemetry: Monitoring | None) -> None:
        self._census = census
        self._telemetry = telemetry
        self._unwritten: dict[tuple[str, str, str], float] = defaultdict(float)
        self._labels: dict[str, set[str]] = {}
        self._closing = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None

    def count(self, counted: Counted, tenant: str, agent: str, label: str) -> None:
        """Add 1, here and to OpenTelemetry's counter."""
        known = self._labels.setdefault(counted.measure.name, set())
        if len(known) < MAX_LABELS:
            known.add(label)
        label = label if label in known else "other"
        self.add(counted, agent, label, 1)
        if self._telemetry:
            attributes = {"gen_ai.agent.name": agent, "perdure.tenant": tenant, counted.label: label}
            self._telemetry.count(counted.measure, attributes)

    def add(self, counted: Counted, agent: str, label: str, value: float) -> None:
        if self._census and not self._closing.is_set():
            self._unwritten[counted.measure.name, agent, label] += value
            self._writer = self._writer or asyncio.create_task(self._keep_writing())

    async def write(self) -> None:
        """Write what has been counted. If that fails, it is kept for the next time."""
        counts, self._unwritten = self._unwritten, defaultdict(float)
        try:
            if self._census and counts:
                await self._census.add([Total(*key, value) for key, value in counts.items()])
        except Exception as error:
            for key, value in counts.items():
                self._unwritten[key] += value
            if not isinstance(error, Unavailable):
                logging.getLogger("perdure").error("The counts for /metrics cannot be written: %s", error)

    async def _keep_writing(self) -> None:
        while self._unwritten:
            with suppress(TimeoutError):
                async with asyncio.timeout(WRITE_EVERY):
                    await self._closing.wait()
            is_last = self._closing.is_set()
            await self.write()
            if is_last:
                break
        self._writer = None

    async def close(self) -> None:
        self._closing.set()
        if self._writer:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._writer, WRITE_EVERY)
