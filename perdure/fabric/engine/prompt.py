"""Builds a model's request from the log and the agent.

Providers cache a request's beginning, and a replay must not look anything up again. So the request is a pure
function of the log and the agent: whatever is recalled or summarized is recorded first, and then read from
there. Only new messages are measured at each step.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import aclosing
from functools import cached_property
from typing import Any

from perdure.agents import allocator, prompt, summary
from perdure.agents.agent import Agent
from perdure.agents.allocator import READ_ON, History
from perdure.agents.gate import why_hidden
from perdure.agents.prompt import Part
from perdure.agents.searches import SEARCHES, Search
from perdure.agents.tool import FunctionTool
from perdure.agents.values import resolved
from perdure.fabric.engine import prompt_prefix
from perdure.fabric.engine.policies import RunPolicies
from perdure.fabric.engine.prompt_prefix import PromptPrefix
from perdure.fabric.engine.request_recorder import RequestRecorder
from perdure.fabric.log import events, history
from perdure.fabric.log.writer import RunLog
from perdure.fabric.services import Services
from perdure.fabric.storage.store import Data, logger
from perdure.fabric.telemetry.counting import count_searches
from perdure.kernel.agent.extensions import ContextBlock
from perdure.kernel.core.commands import in_tenant
from perdure.kernel.core.content import ChatMessage, ToolResult
from perdure.kernel.core.errors import InvalidInput, ModelError, Stopped
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.llm.client import LeftOut, LLMClient, LLMRequest, LLMResponse, StopReason
from perdure.kernel.messaging.events import EventKind as Kind

CONTEXT_TIMEOUT = 30
"""The seconds that an augment gets to give context. The run then goes on without it."""

MAX_REFUSALS = 12
"""How often in a row a provider may say "too long". Each time takes a third off the room."""


CONTEXT_PARTS = 6
"""Injected context gets at most one part in this many of the window, to leave room for the thread."""


class PromptBuilder:
    """Builds the requests of one run, and keeps what it has measured from one step to the next."""

    def __init__(self, services: Services, log: RunLog, meta: RunMeta, policies: RunPolicies) -> None:
        self._services = services
        self._log = log
        self._meta = meta
        self._policies = policies
        self._progress = log.progress
        self._earlier: history.Earlier | None = None
        self._history: History | None = None
        self._history_basis: object = None
        """What `_history` was built from. It is built anew when that changes."""
        self._prefix_basis: object = None
        """The same for `_prefix`."""
        self._measured = 0
        """How many of the thread's messages `_history` has, or has a summary of."""
        self._limit = math.inf
        """A guess at the room for messages, from the provider's refusals."""
        self._refusals: list[tuple[int, ModelError]] = []
        """Those since the last reply, each with the tokens that the messages took."""
        self._last_context: Data | None = None
        """The `context` of this run's last reply: the size and make-up of its request."""
        self._handoff_memory: dict[str, str] = {}
        """The start-up memory of agents to which this run was handed."""
        self._unrecorded = False
        """Whether some of that memory is in no event yet."""
        self._reported: PromptPrefix | None = None
        """The prefix that `evidence` last described."""
        self._cuts_reported = 0
        self._summarizing: tuple[Sequence[ChatMessage], float] = ((), 0)
        """The messages that the last request for a summary covers, and the room that there was."""
        self._memo: dict[Any, Any] = {}
        self._left_out: tuple[LeftOut, ...] = ()
        """What the replies of this run and of earlier ones have left out."""
        self.last_reply = 0
        """How many events this worker had recorded with the model's last reply."""

    @cached_property
    def recorder(self) -> RequestRecorder:
        return RequestRecorder(self._log, self._services.prefixes)

    def begin_try(self, step: int) -> None:
        """The last request, which is not for a summary, is about to be passed to middleware or the model."""
        assert self._history is not None
        assert self._earlier is not None
        self.recorder.begin(step, self._history.whole, self._earlier)

    async def earlier(self) -> history.Earlier:
        """The thread before this run, which is read once."""
        if self._earlier is None:
            run = self._log.run
            replaces = self._progress.start.get("replaces")
            self._earlier = await history.earlier(self._log.store, run.address, run.turn, replaces=replaces)
            if answers := self._services.recorded:
                answers.add_earlier(self._log, self._earlier)
            self._progress.unconfirmed.inherit(self._earlier.unconfirmed)
            self._left_out += tuple(self._earlier.left_out)
        return self._earlier

    def speaker(self) -> str | None:
        """The agent to which the conversation has been handed, as far as the thread has been read."""
        return self._progress.speaker or (self._earlier.speaker if self._earlier else None)

    async def request(
        self,
        agent: Agent[Any],
        model: LLMClient,
        messages: Sequence[ChatMessage],
    ) -> LLMRequest:
        """The next request, given this run's `messages`. If the thread is too long, it is for a summary."""
        window = agent.limits.window or getattr(model, "context_window", None)
        earlier = self._earlier or await self.earlier()
        if not (self._progress.steps or self._progress.context or self._progress.summary):
            await self._inject(agent, messages[0], window)
        thread = [
            *earlier.messages,
            *self._message_of(Kind.CONTEXT_INJECTED, self._progress.context),
            *messages,
        ]
        if agent.prompt.remembers and agent.name not in self._memory():
            self._handoff_memory[agent.name] = await self._read_memory(agent)
            self._unrecorded = True
        basis = agent, window, self._progress.summary, agent.tools and agent.tools_version
        if basis != self._prefix_basis:
            await self._build_prefix(agent, window)
            if self.recorder.needs_prefix(agent):
                await self.recorder.store_prefix(agent)
            self._prefix_basis = basis if agent.is_constant else None
        shown = self._shown(thread, min(self._prefix.room, self._limit), agent.limits.result)
        if shown.tokens > shown.room and (covered := self._to_summarize(shown)):
            self._summarizing = (covered, shown.room)
            return summary.request(covered, shown.room, agent.options)
        reads_on = (
            shown.cut
            and READ_ON not in agent.tools
            and not why_hidden(self.reader, self._meta, self._policies.of(agent))
        )
        tools = [*self._prefix.tools, self.reader.spec] if reads_on else self._prefix.tools
        return LLMRequest(
            self._prefix.system,
            shown.messages.copy(),
            tools,
            agent.format.schema,
            agent.options,
            route=self._progress.route,
            memo=self._memo,
            left_out=self._left_out,
        )

    async def _build_prefix(self, agent: Agent[Any], window: int | None) -> None:
        parts = await agent.prompt.parts(self._meta, self._memory().get(agent.name, ""))
        hidden = await prompt_prefix.hidden_tools(agent, self._policies)
        self._prefix = prompt_prefix.build(
            agent, (*parts.items(),), (*hidden.items(),), window, agent.tools_version
        )

    def refused(self, error: ModelError) -> None:
        """Make the next request shorter, as the provider found the last too long."""
        assert self._history is not None
        self._limit = min(self._history.tokens, self._history.room) * 2 // 3
        self._refusals.append((self._history.tokens, error))
        if len(self._refusals) >= MAX_REFUSALS:
            raise _overflow(str(error))

    def replied(self, data: Data) -> None:
        """Take in a reply's event, live or on replay."""
        self._last_context = data.get("context", {})
        self._refusals = []
        self._unrecorded = False
        self.last_reply = self._log.recorded
        self._handoff_memory.update(data.get("memory", {}))
        if "left_out" in data:
            self._left_out += tuple(data["left_out"])

    def unrecorded_memory(self) -> Data | None:
        """What the reply's event must keep, for later requests to begin as this one did."""
        return self._memory() if self._unrecorded else None

    def evidence(self) -> Data:
        """The last request's size, and what has changed in its make-up."""
        shown = self._history
        assert shown is not None
        evidence: dict[str, Any] = {"tokens": self._prefix.tokens + shown.tokens}
        if self._reported is not self._prefix:
            self._reported = self._prefix
            evidence.update(self._prefix.evidence)
        if shown.cut_for < self._prefix.room:
            evidence["cut_for"] = shown.cut_for
        if len(shown.cut) > self._cuts_reported:
            evidence["cut"] = shown.cut[self._cuts_reported :]
            self._cuts_reported = len(shown.cut)
        return evidence

    def _message_of(self, kind: Kind, data: Data | None) -> list[ChatMessage]:
        """The message of a summary or of injected context, in a list that is empty if there is none."""
        if data and data["message"]:
            return [history.message(self._log.run.id, kind, data, self._log.store.codec)]
        return []

    def _memory(self) -> Data:
        """Each agent's start-up memory, as it was last recorded."""
        assert self._earlier is not None
        own: Data = self._progress.summary or self._progress.context or {}
        return {**self._handoff_memory, **(own.get("memory") or self._earlier.memory)}

    async def _read_memory(self, agent: Agent[Any]) -> str:
        if (answers := self._services.recorded) and agent.prompt.looks_memory_up:
            return answers.memory(self._log, agent.name)
        return await agent.prompt.text(Part.MEMORY, self._meta)

    def _cut_for(self, room: float) -> float:
        """The room that results are cut to fit.

        Those that were cut after a refusal stay so in later turns, or the request's beginning would change
        back.
        """
        assert self._earlier is not None
        last = self._earlier.context if self._last_context is None else self._last_context
        return min(room, (last or {}).get("cut_for", room)) if self._limit == math.inf else room

    def _shown(self, thread: list[ChatMessage], room: float, result_limit: int) -> History:
        """The thread as the model is shown it. While the basis stays, only new messages are measured."""
        assert self._earlier is not None
        own = self._progress.summary
        cut_for = self._cut_for(room)
        if self._history is None or self._history_basis != (room, result_limit, own, cut_for):
            last = self._message_of(Kind.CONTEXT_SUMMARIZED, own or self._earlier.summary)
            self._history = History(room, result_limit, next(iter(last), None), cut_for)
            self._history_basis = room, result_limit, own, cut_for
            self._measured = [each.id for each in thread].index(own["through"]) + 1 if own else 0
            self._cuts_reported = 0
        for message in thread[self._measured :]:
            self._history.add(message)
        self._measured = len(thread)
        return self._history

    async def _inject(self, agent: Agent[Any], input: ChatMessage, window: int | None) -> None:
        """Before the first step, record the agent's memory and the context that its augments give."""
        memory = None
        if agent.prompt.remembers and agent.name not in self._memory():
            memory = {**self._memory(), agent.name: await self._read_memory(agent)}
        if not (memory or agent.prompt.injectors):
            return
        blocks: list[ContextBlock] = []
        failed: dict[str, str] = {}
        searches: list[Search] = []
        SEARCHES.set(searches)
        answers = self._services.recorded
        for augment in () if answers else agent.prompt.injectors:
            try:
                async with asyncio.timeout(CONTEXT_TIMEOUT):
                    found = await resolved(augment.context(self._meta, input)) or ()
                if isinstance(found, str) or not all(isinstance(each, ContextBlock) for each in found):
                    raise TypeError("context() must return a list of ContextBlock(name, text).")
                blocks += [each for each in found if each.text]
            except Exception as error:
                failed[augment.name] = f"{type(error).__name__}: {self._services.error_text(error)}"
                logger.warning(
                    "The augment %s gave run %s no context: %s",
                    augment.name,
                    in_tenant(self._meta.run_id, self._meta.tenant),
                    failed[augment.name],
                )
        kept, dropped = allocator.fit_blocks(
            blocks, min(agent.limits.blocks, (window or math.inf) / CONTEXT_PARTS)
        )
        injected: events.ContextInjected = {
            "label": "context",
            "message": answers.context(self._log)
            if answers and agent.prompt.injectors
            else prompt.injected(kept),
            "kept": [each.name for each in kept],
            "dropped": [each.name for each in dropped],
            "failed": failed,
        }
        if memory:
            injected["memory"] = memory
        if searches:
            injected["searches"] = searches
            count_searches(self._log.store, self._log.run, searches)
        self._log.record(events.CONTEXT_INJECTED(injected))

    def _to_summarize(self, shown: History) -> list[ChatMessage]:
        """The messages that a summary is to replace. Raises `Stopped` if no summary can help.

        The list is empty if the request is as short as it can be, and only a guess says that it is too
        long.
        """
        free = self._prefix.room
        if shown.least <= free and (covered := shown.to_summarize(summary.readable(shown.room))):
            return covered
        if shown.tokens > free:
            needed = shown.least if shown.least > free else shown.tokens
            raise _overflow(f"The input takes about {needed:,} tokens, and {free:,.0f} are free.")
        if self._refusals and shown.tokens >= self._refusals[-1][0]:
            raise _overflow(str(self._refusals[-1][1]))
        return []

    async def record_summary(self, agent: Agent[Any], response: LLMResponse) -> None:
        """Take in the reply to the last request, which was for a summary."""
        covered, room = self._summarizing
        text = ChatMessage("assistant", response.blocks).text.strip()
        if not text or response.stop is StopReason.REFUSAL:
            raise ModelError(
                "The model gave no summary of a thread that has outgrown its window.", retryable=True
            )
        memory = dict(self._memory())
        if agent.prompt.remembers:
            memory[agent.name] = await self._read_memory(agent)
        summarized: events.ContextSummarized = {
            "through": covered[-1].id,
            "message": summary.shown(allocator.head(text, summary.length(covered, room))),
            "messages": len(covered),
            "tokens": sum(map(allocator.message_tokens, covered)),
            "model": response.model,
            "usage": response.usage,
            "memory": memory,
            "speaker": agent.name,
            "unconfirmed": self._progress.unconfirmed.carried(),
        }
        self._log.record(events.CONTEXT_SUMMARIZED(summarized))
        # The prefix has changed, so an old refusal need not shorten results any longer.
        self._last_context = {}

    @cached_property
    def reader(self) -> FunctionTool[..., Any]:
        """The tool that goes on where a result was cut."""
        return FunctionTool(self._read_result, name=READ_ON, effect="read", trust="public")

    async def _read_result(self, id: str, offset: int = 0) -> str:
        """Read on in a tool result that was cut."""
        log = self._log
        share = self._history.share(1) if self._history else allocator.SHORTEST_CUT * 10
        await log.commit()
        async with aclosing(history.backwards(log.store, log.run.address, log.run.turn + 1)) as thread:
            async for message, _, _ in thread:
                result = next(iter(message.blocks), None)
                if isinstance(result, ToolResult) and result.call_id == id:
                    return allocator.excerpt(result, max(0, offset), share)
        raise InvalidInput(f"This thread has no result with the id {id[:100]!r}.")


def _overflow(problem: str) -> Stopped:
    return Stopped(
        f"{problem} No summary can help. Send less at once, or use a model with a larger window.",
        "context_overflow",
    )
