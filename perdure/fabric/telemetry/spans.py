"""One run's spans and metrics.

No process lasts as long as a run may, so a run's span is never held open. Its ids follow from the run's own,
steps name it as their parent from any worker, and whoever commits the run's end reports it.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

from perdure.fabric.log.effect_progress import EffectProgress
from perdure.fabric.log.events import RUN_FAILED, TOOL_STARTED, DecodedEvent, RunStarted, ToolStarted
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.outcomes import Done, Outcome, Unknown
from perdure.fabric.log.writer import Journal, RunLog
from perdure.fabric.storage.store import Store, logger
from perdure.fabric.telemetry import span_content
from perdure.fabric.telemetry.measures import ENDINGS, Tally
from perdure.kernel.core.commands import in_tenant
from perdure.kernel.llm.client import LLMClient, LLMRequest, LLMResponse
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.runtime.telemetry import Telemetry
from perdure.kernel.storage.codec import Codec
from perdure.kernel.tools.pending import Pending


@dataclass(slots=True)
class Span:
    """The kernel's `Span`."""

    name: str
    parent: str
    attributes: dict[str, Any]
    seed: str = ""
    remote: bool = False
    error: tuple[str, str] | None = None


class RunTracer:
    """Makes the spans of a run's calls, and reports samples and its own span as events are committed."""

    def __init__(
        self, telemetry: Telemetry, codec: Codec, run: RunRecord, stored: Sequence[DecodedEvent]
    ) -> None:
        """`stored` is the log so far, which has been reported by whoever committed it."""
        self._telemetry = telemetry
        self._codec = codec
        self._run = run
        self._labels = {"gen_ai.agent.name": run.agent, "perdure.tenant": run.tenant}
        self._tally = Tally(stored[0].at)
        self._running: dict[str, tuple[float, ToolStarted]] = {}
        """The time and the intent of each tool call that has no outcome yet, by its key."""
        self._began = stored[0].at
        resumes = 0
        for before, event in pairwise(stored):
            self._tally.add(event)
            self._follow(event)
            if before.kind == Kind.RUN_FAILED:
                self._began = event.at
                resumes += 1
        self._seed = f"{run.tenant}\0{run.id}\0{run.created_at:.3f}"
        start = cast(RunStarted, stored[0].data)
        self._span = self._own_span(start.get("trace", ""), run.base, resumes)
        self.traceparent = telemetry.locate(self._span)

    def _own_span(self, caller: str, base: int, resumes: int) -> Span:
        """The run's span. A run that goes on after a failure or a restart has ended one, so it gets
        another.
        """
        span = self._new("invoke_agent", self._run.agent, caller)
        span.seed = self._seed
        if base > 1 or resumes:
            span.parent = caller or self._telemetry.locate(span)
            span.seed = f"{span.seed}\0{base}\0{resumes}"
        return span

    def _new(self, operation: str, subject: str, parent: str) -> Span:
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": self._run.thread,
            "perdure.run.id": self._run.id,
            **self._labels,
        }
        return Span(f"{operation} {subject}".strip(), parent, attributes)

    def committed(self, events: Iterable[DecodedEvent]) -> None:
        try:
            for event in events:
                for measure, value in self._tally.add(event):
                    self._telemetry.sample(measure, float(value), self._labels)
                if event.kind == Kind.RUN_RECOVERED:
                    self._report_lost(event.at)
                elif event.kind in ENDINGS:
                    self._report_run(event)
                self._follow(event)
        except Exception as error:  # an application's span processor must not block the run
            logger.error(
                "Telemetry for run %s failed with %s.",
                in_tenant(self._run.id, self._run.tenant),
                type(error).__name__,
            )

    def _follow(self, event: DecodedEvent) -> None:
        if started := TOOL_STARTED.of(event):
            self._running[started["key"]] = (event.at, started)
        elif event.kind == Kind.RUN_RECOVERED:
            self._running.clear()
        else:
            self._running.pop(event.data.get("key", ""), None)

    def _report_lost(self, now: float) -> None:
        """Report the calls of a dead worker. Spans that its tools made may have been exported, and need
        parents.
        """
        for at, started in self._running.values():
            span = self._tool_span(started["tool"], started["key"], started["attempt"], started["epoch"])
            span.error = ("worker_lost", "The worker died or lost its lease during the call.")
            self._telemetry.report(span, at, now)

    def _report_run(self, last: DecodedEvent) -> None:
        span = self._span
        span.attributes["gen_ai.agent.id"] = self._run.agent
        span.attributes["perdure.run.outcome"] = last.kind.removeprefix("run.")
        if failed := RUN_FAILED.of(last):
            span.error = (failed["code"], failed["message"])
        self._telemetry.report(span, self._began, last.at)

    def _tool_span(self, tool: str, key: str, attempt: int, epoch: int) -> Span:
        span = self._new("execute_tool", tool, self.traceparent)
        span.seed = f"{self._span.seed}\0{key}\0{attempt}\0{epoch}"
        span.attributes |= {"gen_ai.tool.name": tool, "gen_ai.tool.type": "function"}
        span.attributes["perdure.tool.attempt"] = attempt
        return span

    async def tool(self, call: Awaitable[Outcome | Unknown], progress: EffectProgress) -> Outcome | Unknown:
        """Await one attempt of a tool inside its span."""
        span = self._tool_span(progress.tool, progress.key, progress.attempt, progress.epoch)
        content = self._telemetry.content
        span.attributes["gen_ai.tool.call.id"] = progress.call_id or progress.key
        if content:
            span.attributes["gen_ai.tool.call.arguments"] = span_content.value(
                self._codec, progress.arguments
            )
        with self._telemetry.during(span):
            span.error = ("interrupted", "The call was stopped before it finished.")
            try:
                outcome = await call
            except Pending:
                span.error = None
                raise
            if isinstance(outcome, Unknown):
                span.error = ("OutcomeUnknown", "The call may or may not have happened.")
            elif not isinstance(outcome, Done):
                span.error = (outcome.error["type"], outcome.error["message"])
            else:
                span.error = None
                if content:
                    span.attributes["gen_ai.tool.call.result"] = span_content.value(
                        self._codec, outcome.result
                    )
            return outcome

    async def chat(
        self,
        call: Awaitable[LLMResponse],
        model: LLMClient,
        request: LLMRequest,
        error_text: Callable[[BaseException], str],
        withheld: bool,
    ) -> LLMResponse:
        """Await a model call inside its span.

        `withheld` says that middleware has yet to see the reply, and nobody else may.
        """
        name = str(getattr(model, "name", ""))
        span = self._new("chat", name, self.traceparent)
        span.remote = True
        span.attributes |= {
            "gen_ai.provider.name": str(getattr(model, "provider", "custom")),
            "gen_ai.request.model": name,
            "gen_ai.request.max_tokens": request.options.max_tokens,
            "gen_ai.request.temperature": request.options.temperature,
        }
        with self._telemetry.during(span):
            try:
                response = await call
            except BaseException as error:
                span.error = (str(getattr(error, "code", None) or type(error).__name__), error_text(error))
                raise
            span.name = f"chat {name or response.model}".strip()
            span.attributes |= _reply(response)
            if self._telemetry.content and not withheld:
                span.attributes |= span_content.exchange(self._codec, request, response)
            return response


def traced_log(
    store: Store, run: RunRecord, journal: Journal, mailbox: Mailbox
) -> tuple[RunLog, RunTracer | None]:
    """A log to be written, and the tracer that reports what it commits, if telemetry is on."""
    tracer = RunTracer(store.telemetry, store.codec, run, journal.events) if store.telemetry else None
    return RunLog(store, run, journal, mailbox, tracer.committed if tracer else None), tracer


def _reply(response: LLMResponse) -> dict[str, Any]:
    usage = response.usage
    return {
        "gen_ai.response.model": response.model,
        "gen_ai.response.finish_reasons": [span_content.finish_reason(response)],
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "perdure.cost": None if usage.cost is None else float(usage.cost),
    }
