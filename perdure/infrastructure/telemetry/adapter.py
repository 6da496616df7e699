"""The kernel's `Telemetry`, on OpenTelemetry's global providers."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from perdure.infrastructure.telemetry import export
from perdure.kernel.runtime.telemetry import Measure, Span

logger = logging.getLogger("perdure")

_W3C = TraceContextTextMapPropagator()
_seed: ContextVar[str] = ContextVar("seed", default="")


def _derived(seed: str, size: int) -> int:
    """An id of `size` bytes that every worker computes alike, so a run's spans join up after a crash.

    Never 0.
    """
    digest = hashlib.sha256(f"{size}\0{seed}".encode("utf-8", "surrogatepass")).digest()
    return int.from_bytes(digest[:size]) or 1


class _SeededIds:
    """The id generator of Perdure's own tracer. The application's tracers keep theirs."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def generate_span_id(self) -> int:
        return _derived(seed, 8) if (seed := _seed.get()) else int(self._usual.generate_span_id())

    def generate_trace_id(self) -> int:
        return _derived(seed, 16) if (seed := _seed.get()) else int(self._usual.generate_trace_id())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)


class OpenTelemetry:
    def __init__(self, content: bool) -> None:
        self.content = content
        self._tracer: Any = trace.get_tracer("perdure")
        self._meter = metrics.get_meter("perdure")
        self._histograms: dict[str, metrics.Histogram] = {}
        self._counters: dict[str, metrics.Counter] = {}
        self._gauges: dict[str, Any] = {}
        self.metering = export.metering()
        ids = getattr(self._tracer, "id_generator", None)
        self._seeded = ids is not None
        if self._seeded and not isinstance(ids, _SeededIds):
            cast(Any, self._tracer).id_generator = _SeededIds(ids)
        elif not self._seeded and export.tracing() and not isinstance(self._tracer, trace.NoOpTracer):
            logger.warning(
                "The tracer provider is not the OpenTelemetry SDK's, so steps appear beside their run's span."
            )

    @staticmethod
    def current() -> str:
        return _traceparent(None)

    def locate(self, span: Span) -> str:
        if not self._seeded:
            return span.parent
        parent = _context(span.parent)
        trace_id = trace.get_current_span(parent).get_span_context().trace_id or _derived(span.seed, 16)
        sampled = self._tracer.sampler.should_sample(parent, trace_id, span.name).decision.is_sampled()
        flags = trace.TraceFlags(trace.TraceFlags.SAMPLED if sampled else trace.TraceFlags.DEFAULT)
        place = trace.NonRecordingSpan(trace.SpanContext(trace_id, _derived(span.seed, 8), True, flags))
        return _traceparent(trace.set_span_in_context(place, Context()))

    @contextmanager
    def during(self, span: Span) -> Iterator[None]:
        live: trace.Span = trace.INVALID_SPAN
        with _contained():
            live = self._start(span, None)
        try:
            # Left to itself, it would record an exception's text unredacted.
            with trace.use_span(live, record_exception=False, set_status_on_exception=False):
                yield
        finally:
            with _contained():
                _end(live, span, None)

    def report(self, span: Span, start: float, end: float) -> None:
        _end(self._start(span, int(start * 1e9)), span, int(max(start, end) * 1e9))

    def sample(self, measure: Measure, value: float, attributes: Mapping[str, str]) -> None:
        if measure.name not in self._histograms:
            self._histograms[measure.name] = self._meter.create_histogram(
                f"perdure.{measure.name}",
                measure.unit,
                measure.meaning,
                explicit_bucket_boundaries_advisory=measure.bounds,
            )
        self._histograms[measure.name].record(value, attributes)

    def count(self, measure: Measure, attributes: Mapping[str, str]) -> None:
        if measure.name not in self._counters:
            name = f"perdure.{measure.name}"
            self._counters[measure.name] = self._meter.create_counter(name, measure.unit, measure.meaning)
        self._counters[measure.name].add(1, attributes)

    def gauge(self, measure: Measure, value: float, attributes: Mapping[str, str]) -> None:
        if measure.name not in self._gauges:
            name = f"perdure.{measure.name}"
            self._gauges[measure.name] = self._meter.create_gauge(name, measure.unit, measure.meaning)
        self._gauges[measure.name].set(value, attributes)

    def _start(self, span: Span, at: int | None) -> trace.Span:
        kind = trace.SpanKind.CLIENT if span.remote else trace.SpanKind.INTERNAL
        token = _seed.set(span.seed)
        try:
            live: trace.Span = self._tracer.start_span(
                _sanitized(span.name), _context(span.parent), kind, _attributes(span), start_time=at
            )
        finally:
            _seed.reset(token)
        return live


@contextmanager
def _contained() -> Iterator[None]:
    """Log and swallow errors, so that an application's span processor cannot cost a call its outcome."""
    try:
        yield
    except Exception as error:
        logger.error("A span processor raised %s.", type(error).__name__)


def _end(live: trace.Span, span: Span, at: int | None) -> None:
    if live.is_recording():
        live.update_name(_sanitized(span.name))
        live.set_attributes(_attributes(span))
        if span.error:
            live.set_attribute("error.type", _sanitized(span.error[0]))
            live.set_status(trace.StatusCode.ERROR, _sanitized(span.error[1]))
    live.end(at)


def _context(traceparent: str) -> Context:
    return _W3C.extract({"traceparent": traceparent}, Context())


def _traceparent(context: Context | None) -> str:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, context)
    return carrier.get("traceparent", "")


def _attributes(span: Span) -> dict[str, Any]:
    return {
        name: _sanitized(value) if isinstance(value, str) else value
        for name, value in span.attributes.items()
        if value is not None and value != ""
    }


def _sanitized(text: str) -> str:
    """Escape lone surrogates, one of which would make the exporter drop its whole batch."""
    return text.encode("utf-8", "backslashreplace").decode()
