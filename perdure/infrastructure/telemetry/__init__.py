"""OpenTelemetry, which is not even imported unless the application or the environment asks for it."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from perdure.kernel.runtime.telemetry import Monitoring


@asynccontextmanager
async def opened(content: bool) -> AsyncIterator[Monitoring | None]:
    """The runtime's `Telemetry`, or None if nothing would receive it. Flushes on the way out."""
    wanted = [signal for signal in ("TRACES", "METRICS") if _has_endpoint(signal)]
    if not (wanted or sys.modules.keys() & {"opentelemetry.trace", "opentelemetry.metrics"}):
        yield None
        return
    from perdure.infrastructure.telemetry import adapter, export

    export.install(wanted)
    try:
        yield adapter.OpenTelemetry(content) if export.tracing() or export.metering() else None
    finally:
        await export.flush()


def current() -> str:
    """The traceparent of the calling code's span, or an empty string."""
    if "opentelemetry.trace" not in sys.modules:
        return ""
    from perdure.infrastructure.telemetry.adapter import OpenTelemetry

    return OpenTelemetry.current()


def _has_endpoint(signal: str) -> bool:
    def given(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    if given("SDK_DISABLED") == "true" or "otlp" not in (given(f"{signal}_EXPORTER") or "otlp"):
        return False
    return bool(given("EXPORTER_OTLP_ENDPOINT") or given(f"EXPORTER_OTLP_{signal}_ENDPOINT"))
