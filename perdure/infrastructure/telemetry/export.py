"""OTLP export, for a process whose application has set no providers."""

import asyncio
import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

from opentelemetry import metrics, trace

logger = logging.getLogger("perdure")

BATCH_MILLIS = 200
"""A killed process loses the spans that it still holds, so they are not held for the SDK's five seconds."""

FLUSH_SECONDS = 5
"""How long a collector that is down may delay the closing of a runtime."""

_installed: list[Any] = []
"""Providers are global and can be set only once, so they outlive the runtime that made them."""


def tracing() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def metering() -> bool:
    # The API's stand-in for a meter provider has no public name.
    return not type(metrics.get_meter_provider()).__module__.startswith("opentelemetry.metrics")


def install(signals: Sequence[str]) -> None:
    """Set up export of `TRACES` or `METRICS`, unless the application has a provider for them.

    The variables may be meant for another program, so a failure is only a warning.
    """
    for signal, taken, make in (("TRACES", tracing, _traces), ("METRICS", metering, _metrics)):
        if signal not in signals or taken():
            continue
        protocol = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or os.environ.get(
            "OTEL_EXPORTER_OTLP_PROTOCOL"
        )
        try:
            if protocol and protocol.strip() != "http/protobuf":
                raise ValueError(f"The protocol is {protocol}. Use http/protobuf, or set your own provider")
            _installed.append(make())
        except ImportError:
            logger.warning("No %s are exported. Install Perdure with its [otel] extra.", signal.lower())
        except ValueError as error:
            logger.warning("No %s are exported. Check the OTEL_ variables: %s.", signal.lower(), error)


async def flush() -> None:
    # Daemon threads, so that a collector that is down cannot keep the process from ending.
    threads = [threading.Thread(target=each.force_flush, daemon=True) for each in _installed]
    for thread in threads:
        thread.start()
    await asyncio.gather(*(asyncio.to_thread(thread.join, FLUSH_SECONDS) for thread in threads))


def _resource() -> Any:
    from opentelemetry.sdk.resources import Resource

    resource = Resource.create()
    unnamed = str(resource.attributes.get("service.name")).startswith("unknown_service")
    return resource.merge(Resource({"service.name": "perdure"})) if unnamed else resource


def _traces() -> object:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else BATCH_MILLIS
    provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=delay))
    trace.set_tracer_provider(provider)
    return provider


def _metrics() -> object:
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    reader = PeriodicExportingMetricReader(OTLPMetricExporter())
    provider = MeterProvider([reader], resource=_resource(), shutdown_on_exit=False)
    metrics.set_meter_provider(provider)
    return provider
