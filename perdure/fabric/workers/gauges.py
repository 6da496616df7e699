"""Gives OpenTelemetry the levels that `/metrics` shows, which no event of a run could tell it."""

import asyncio

from perdure.fabric.services import Services
from perdure.fabric.telemetry import levels
from perdure.fabric.workers.periodic import logging_errors
from perdure.kernel.runtime.telemetry import Measure

EVERY = 15
"""The seconds between a worker's readings."""


async def keep_reporting(services: Services) -> None:
    store = services.store
    telemetry = store.telemetry
    if not (telemetry and telemetry.metering and store.census):
        return
    values: dict[tuple[Measure, tuple[tuple[str, str], ...]], float] = {}
    while True:
        with logging_errors(services, "The gauges cannot be read"):
            found = await levels.read(store, services.agents)
            values = {series: 0 for series, value in values.items() if value}  # what has gone falls to 0
            for measure, readings in found.items():
                values.update(((measure, tuple(labels.items())), value) for labels, value in readings)
            for (measure, pairs), value in values.items():
                named = {"gen_ai.agent.name" if name == "agent" else name: text for name, text in pairs}
                telemetry.gauge(measure, value, named)
        await asyncio.sleep(EVERY)
