"""Providers are global, so whatever sets them runs in a process of its own."""

import os
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent, indent

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import perdure
from perdure.fabric.telemetry.measures import MEASURES
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
AGENTS = Path(__file__).with_name("observed.py")


class Receiver(ThreadingHTTPServer):
    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), Handler)
        self.spans, self.points, self.url = [], {}, url
        self.numbers = {}
        """The last value of each counter and gauge, by its name and the values of its attributes."""
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        self.env |= {"PERDURE_URL": url, "PYTHONPATH": str(ROOT)}
        self.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{self.server_port}"

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def edges(self):
        """Each span's name with its parent's. Fails on an orphan, a repeated id or a second trace."""
        names = {span.span_id: span.name for span in self.spans}
        assert len(names) == len(self.spans)
        assert len({span.trace_id for span in self.spans}) == 1
        return Counter(
            (names[each.parent_span_id] if each.parent_span_id else None, each.name) for each in self.spans
        )

    def script(self, body, before="", options="", **env):
        code = (
            f"import asyncio, sys, perdure\n{dedent(before)}\nasync def main():\n"
            f"  async with perdure.connect({options}) as rt:\n"
            f"{indent(dedent(body), '    ')}\nasyncio.run(main())"
        )
        done = subprocess.run(
            [sys.executable, "-c", code], env=self.env | env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    async def agrees_with_stats(self):
        async with perdure.connect(self.url, worker=False) as rt:
            stats = await rt.stats()
        for measure in MEASURES:
            points = [point for (name, *_), point in self.points.items() if name == f"perdure.{measure.name}"]
            figure = getattr(stats, measure.name)
            assert sum(each.count for each in points) == figure.count, measure.name
            assert sum(each.sum for each in points) == pytest.approx(figure.total, abs=1e-4), measure.name
        return stats


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        else:
            for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                for metric in (metric for scope in resource.scope_metrics for metric in scope.metrics):
                    for point in (*metric.sum.data_points, *metric.gauge.data_points):
                        labels = sorted(each.value.string_value for each in point.attributes)
                        self.server.numbers[metric.name, *labels] = point.as_int or point.as_double
                    for point in metric.histogram.data_points:
                        self.server.points[metric.name, str(point.attributes), point.start_time_unix_nano] = (
                            point
                        )
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def receiver(tmp_path):
    with Receiver(f"sqlite:///{tmp_path}/runs.db") as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.02]).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture
def worker(receiver):
    started = []

    def start():
        env = receiver.env | {"PERDURE_KEEP_PARKED": "0", "OTEL_METRIC_EXPORT_INTERVAL": "100"}
        command = [sys.executable, "-m", "perdure", "worker", str(AGENTS), "--lease", "2"]
        started.append(subprocess.Popen(command, env=env))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


OBSERVED = "from tests.governance.observed import *\n"


@pytest.mark.slow
async def test_a_run_whose_worker_is_killed_has_one_connected_trace(receiver, worker):
    start = """
        with trace.get_tracer("app").start_as_current_span("request"):
            await rt.start(job, "x", id="job")
    """
    receiver.script(start, OBSERVED, "worker=False")
    first = worker()
    await eventually(lambda: receiver.named("inside 1"))
    await eventually(lambda: any(key[0] == "perdure.context_size" for key in list(receiver.points)))
    first.kill()
    second = worker()
    async with perdure.connect(receiver.url, worker=False) as rt:
        await rt.answer((await eventually(rt.requests))[0].id, "yes")
        assert await (await rt.get("job")).result() == "yes"
    second.terminate()
    assert second.wait() == 0

    assert receiver.edges() == {
        (None, "request"): 1,
        ("request", "invoke_agent job"): 1,
        ("invoke_agent job", "execute_tool look"): 1,
        ("execute_tool look", "select"): 1,
        ("invoke_agent job", "invoke_agent helper"): 1,
        ("invoke_agent helper", "chat scripted"): 2,
        ("invoke_agent helper", "execute_tool slow"): 2,
        ("execute_tool slow", "inside 1"): 1,
        ("execute_tool slow", "inside 2"): 1,
    }
    errors = [attributes(span).get("error.type") for span in receiver.named("execute_tool slow")]
    assert errors == ["worker_lost", None]
    stats = await receiver.agrees_with_stats()
    assert (stats.recovery_rate.value, stats.time_to_recovery.count, stats.intervention_rate.value) == (
        1,
        1,
        0.5,
    )


@pytest.mark.parametrize("content", [False, True])
@pytest.mark.slow
async def test_spans_have_content_only_on_request_and_errors_redacted(receiver, content):
    options = "agents=[clerk], redact=lambda text: text.replace('hunter2', '***')"
    receiver.script(
        "await rt.run(clerk, 'private ask')", OBSERVED, options, PERDURE_TRACE_CONTENT=str(content)
    )
    sent = str(receiver.spans)
    assert [f"private {each}" in sent for each in ("ask", "query", "result", "reply")] == [content] * 4
    assert "hunter2" not in sent
    [broken] = receiver.named("execute_tool broken")
    assert (attributes(broken)["error.type"], broken.status.message[:11]) == ("ValueError", "the key ***")
    chat = attributes(receiver.named("chat scripted")[0])
    assert (chat["gen_ai.operation.name"], chat["gen_ai.usage.input_tokens"]) == ("chat", 10)
    reasons = [
        str(attributes(each)["gen_ai.response.finish_reasons"]) for each in receiver.named("chat scripted")
    ]
    assert '"tool_call"' in reasons[0] and '"stop"' in reasons[-1]
    assert receiver.edges()[None, "invoke_agent clerk"] == 1
    assert (await receiver.agrees_with_stats()).policy_deny_rate.total == 1


async def test_a_run_that_is_resumed_and_restarts_stays_in_its_trace(receiver):
    before = """
        @perdure.tool(effect="read", retries=0)
        async def flaky(ctx: perdure.ToolContext) -> None:
            "Fail once."
            calls.append(1)
            assert len(calls) > 1
        calls = []
        @perdure.workflow
        async def again(ctx: perdure.Context, n: int) -> None:
            await ctx.call(flaky)
            if n:
                ctx.restart(0)
    """
    body = "run = await rt.start(again, 1)\nawait run.wait()\nawait run.resume()\nawait run.result()"
    receiver.script(body, before, "agents=[again]")
    run = "invoke_agent again"
    assert receiver.edges() == {(None, run): 1, (run, run): 2, (run, "execute_tool flaky"): 3}
    outcomes = [attributes(span)["perdure.run.outcome"] for span in receiver.named(run)]
    assert outcomes == ["failed", "restarted", "completed"]
    assert (await receiver.agrees_with_stats()).steps_per_run.count == 3


@pytest.mark.slow
def test_the_applications_provider_is_used_and_its_sampler_keeps_traces_whole(receiver):
    before = """
        from opentelemetry.sdk.trace import TracerProvider, export, sampling
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        provider, kept = TracerProvider(sampling.ParentBasedTraceIdRatio(0.5)), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(kept))
        trace.set_tracer_provider(provider)
    """
    body = """
        await asyncio.gather(*(rt.run(clerk, "x") for _ in range(40)))
        traces = [span.context.trace_id for span in kept.get_finished_spans()]
        assert 0 < len(set(traces)) < 40 and {traces.count(each) for each in traces} == {6}
    """
    receiver.script(body, OBSERVED + dedent(before), "'memory://', agents=[clerk]")
    assert receiver.spans == []


@pytest.mark.slow
def test_a_span_processor_that_raises_does_not_harm_the_run(receiver):
    before = """
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        class Broken(SpanProcessor):
            def on_end(self, span):
                raise RuntimeError
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(Broken())
    """
    body = "assert await rt.run(clerk, 'x') == 'private reply'"
    assert "RuntimeError" in receiver.script(body, OBSERVED + dedent(before), "agents=[clerk]").stderr


@pytest.mark.slow
def test_nothing_is_imported_unless_asked_for(receiver):
    before = "import perdure.testing\nagent = perdure.Agent('a', model=perdure.testing.ScriptedModel(['Hi']))"
    body = "await rt.run(agent, 'x')\nassert 'opentelemetry' not in sys.modules"
    receiver.script(body, before, "agents=[agent]", OTEL_EXPORTER_OTLP_ENDPOINT="")


@pytest.mark.slow
def test_an_endpoint_without_the_extra_gets_a_warning(receiver):
    assert "[otel] extra" in receiver.script("pass", "sys.modules['opentelemetry.sdk'] = None").stderr


@pytest.mark.slow
def test_a_reply_that_middleware_holds_back_stays_out_of_the_models_span(receiver):
    hold = """
class Hold(perdure.Middleware):

    async def model(self, meta, request, call):
        return await call(request)
"""
    options = "agents=[clerk], middleware=[Hold()]"
    receiver.script("await rt.run(clerk, 'private ask')", OBSERVED + hold, options, PERDURE_TRACE_CONTENT="1")
    chats = receiver.named("chat scripted")
    assert chats and "private reply" not in str(chats) and "private result" in str(receiver.spans)


@pytest.mark.slow
async def test_outcomes_and_what_waits_are_exported(receiver):
    receiver.script(
        """
        await rt.tenant("acme").start("doomed", "hi")
        await rt.start("payer", "pay")
        await settle(rt)
        async with perdure.connect(worker=False) as client:
            await client.start("absent", "hi")
        readings.clear()
        await eventually(lambda: len(readings) > 2)
        """,
        before="""
        from perdure.fabric.telemetry import levels
        from perdure.fabric.workers import gauges
        from perdure.testing import settle
        from tests.governance.troubled import AGENTS
        from tests.support.waiting import eventually

        gauges.EVERY, readings, read = 0.02, [], levels.read
        levels.read = lambda *arguments: readings.append(1) or read(*arguments)
        """,
        options="agents=AGENTS",
    )
    numbers = receiver.numbers
    assert numbers["perdure.runs_ended", "acme", "doomed", "failed"] == 1
    assert numbers["perdure.run_failures", "acme", "doomed", "model_auth"] == 1
    assert numbers["perdure.blocked_runs", "doubt", "payer"] == numbers["perdure.queue_depth", "absent"] == 1
    assert (
        numbers["perdure.oldest_open_request_age",] > numbers["perdure.oldest_queued_run_age", "absent"] > 0
    )
