"""The `ctx` of a guest. Its effects are keyed by position, as a framework's messages hold times and ids.

A reply's event opens an effect for each of its calls. Our loop asks for them all at once. A framework asks
for them when it likes, and answers some itself, so a replay lets it leave out those that have not begun.
One that has begun must be asked for again, or the run has diverged: the framework would otherwise tell its
model that a call which took effect was never made.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from perdure.agents.delegation import AgentTool
from perdure.agents.guest import NO_DEFAULT, CallResult, Guest, RunDeps, Screen
from perdure.agents.guest_tools import Arguments, GuestTool, RunTool
from perdure.agents.recorded_work import recorded_work
from perdure.fabric.engine.effects.call import Call
from perdure.fabric.engine.effects.guest_calls import (
    BY_THE_FRAMEWORK,
    CHANGED_DEPS,
    AnsweredCall,
    GuestChildCall,
    GuestDuplicateCall,
    GuestToolCall,
)
from perdure.fabric.engine.effects.guest_model import GuestModelCall, their_id
from perdure.fabric.engine.effects.metering import MeteredCalls
from perdure.fabric.engine.effects.simple import Computation
from perdure.fabric.engine.guest_deps import GuestDeps
from perdure.fabric.engine.replay import Replay
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log import history
from perdure.fabric.log.events import call_key, is_call_key
from perdure.fabric.storage.store import Data
from perdure.frameworks.inner_agents import watch_inner_agents
from perdure.kernel.core.content import ChatMessage, ContentBlock, ToolResult, ToolUse
from perdure.kernel.core.errors import ToolFailed
from perdure.kernel.llm.client import LLMClient, LLMRequest, LLMResponse, StopReason
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.tools.tool import Effect, ToolSpec

_CALLBACK = "callback:"


@dataclass(slots=True)
class _ModelsCall:
    """One call of a reply. `once_calls` are those of that reply which have been asked for."""

    key: str
    use: ToolUse
    is_whole: bool
    once_calls: list[Call[Any]]
    is_taken: bool = False


class RunGuestContext:
    """The `GuestContext`, which documents each member."""

    def __init__(
        self, scope: RunScope, replay: Replay, earlier: Sequence[ChatMessage], deps: RunDeps
    ) -> None:
        self.meta = scope.meta
        self.history = _with_their_ids(earlier)
        self._scope = scope
        self._guest = cast("Guest[Any]", scope.agent)
        self.deps = deps.value
        self._deps = GuestDeps(scope.log, deps.value if self._guest.strict else None, deps.is_shared)
        self._ask = replay.ask
        self._progress = scope.log.progress
        self._values = scope.log.values
        self._counts: Counter[str] = Counter()
        self._step = 0
        self._calls: dict[str, list[_ModelsCall]] = {}
        """By the framework's id, those of the last reply that used that id."""
        self._offered: dict[str, ToolSpec] = {}
        self._recorded = {each.data.get("key"): each.data.get("by") for each in self._progress.stored_results}
        """The effects whose results were in the log, each with whoever gave it."""
        replay.is_optional = self._is_optional
        if self._guest.strict:
            replay.check_state = self._deps.check_replay

    def _is_optional(self, key: str) -> bool:
        if key.startswith(_CALLBACK):  # a deploy has removed it
            return True
        if is_call_key(key):
            return not self._has_begun(key)
        return key.startswith("model:") and key not in self._recorded

    def _has_begun(self, key: str) -> bool:
        if key in self._recorded:
            return self._recorded[key] != BY_THE_FRAMEWORK
        call = self._progress.effects.get(key)
        return bool(call and (call.attempt or call.requests or call.child or call.resuming))

    def _counted(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}:{self._counts[stem]}"

    def opening(self) -> ChatMessage:
        return history.message(self.meta.run_id, Kind.RUN_STARTED, self._progress.start, self._values.codec)

    # Model calls.

    async def infer(
        self,
        model: LLMClient,
        request: LLMRequest,
        *,
        own: Iterable[str] = (),
        patient: bool = True,
        screen: Screen | None = None,
    ) -> LLMResponse:
        await self.answered(request.messages)
        self._note_tools(request.tools)
        self._step += 1
        step = self._step
        screen = screen and partial(self._screened, screen)
        reply: LLMResponse = await self._ask(
            GuestModelCall(self._scope, step, model, request, frozenset(own), patient, screen)
        )
        calls: dict[str, list[_ModelsCall]] = {}
        once_calls: list[Call[Any]] = []
        for index, use in enumerate(each for each in reply.blocks if isinstance(each, ToolUse)):
            call = _ModelsCall(call_key(step, index), use, reply.stop is StopReason.END, once_calls)
            calls.setdefault(their_id(use), []).append(call)
        self._calls.update(calls)
        return replace(reply, blocks=tuple(map(_with_its_id, reply.blocks))) if calls else reply

    async def _screened(self, screen: Screen, reply: LLMResponse) -> LLMResponse:
        with self._as_one_piece("An output guardrail"):
            return await screen(reply)

    def _note_tools(self, tools: Sequence[ToolSpec]) -> None:
        new = [each for each in tools if each.name not in self._offered]
        self._offered.update({each.name: each for each in tools})
        if new and self._guest.adapter.has_more_tools:
            rules = self._guest.tool_rules
            rules.check_names({*self._offered, *self._guest.tools}, complete=False)
            for spec in new:
                if spec.name not in self._guest.tools:  # `durable` has checked the others
                    rules.check_functions(spec)

    async def answered(self, messages: Sequence[ChatMessage]) -> None:
        results: list[ToolResult] = []
        for message in reversed(messages):
            if message.role == "assistant":
                break
            results[:0] = [each for each in message.blocks if isinstance(each, ToolResult)]
        for result in results:
            call = next((each for each in self._calls.get(result.call_id, ()) if not each.is_taken), None)
            if call and not self._has_begun(call.key):
                call.is_taken = True
                await self._ask(AnsweredCall(self._scope, call.key, call.use.id, call.use.name, result))

    # Calls.

    async def call(
        self,
        name: str,
        arguments: Arguments,
        run: RunTool,
        *,
        call_id: str = "",
        validate: Callable[[Arguments], Arguments] | None = None,
        typed: Callable[[Arguments], Arguments] = dict,
        needs_approval: bool = False,
    ) -> CallResult:
        async def watched(arguments: Arguments, extra: dict[str, Any]) -> Any:
            with self._as_one_piece(name) as changed_fields:
                result = await run(arguments, extra)
            if changed_fields:
                extra[CHANGED_DEPS] = True
            return result

        tool = self._guest.tool_rules.tool(self._offered.get(name) or ToolSpec(name, "", {}))
        tool.run = watched
        tool.validator = validate
        tool.typed = typed
        tool.needs_approval = needs_approval
        return await self._call(tool, dict(arguments), call_id)

    async def delegate(self, name: str, input: Any, *, call_id: str = "") -> CallResult:
        return await self._call(self._guest.subagents[name], {"input": input}, call_id)

    async def _call(self, tool: GuestTool | AgentTool, arguments: Data, call_id: str) -> CallResult:
        name = tool.spec.name
        fixed = self._values.stored(arguments, f"An argument of {name}")
        of_that_id = self._calls.get(call_id, ())
        named = [each for each in of_that_id if each.use.name == name]
        callee: GuestTool | AgentTool | ToolFailed = tool
        if of_that_id and not of_that_id[0].is_whole:  # arguments that were cut off can still look valid
            callee = ToolFailed(name, "CutOff", "The reply was not finished, so this call was not run.")
        call = next((each for each in named if not each.is_taken), None)
        if call is None:
            # The framework makes one of the model's calls again, or a call of its own.
            key = self._counted(f"tool:{name}")
            return await self._made(
                self._effect(key, callee, fixed, fixed, named[-1].use.id if named else "")
            )
        call.is_taken = True
        effect = self._effect(call.key, callee, call.use.arguments or {}, fixed, call.use.id)
        if callee is tool and tool.rules.effect is Effect.ONCE and (first := _equal(effect, call.once_calls)):
            return await self._made(GuestDuplicateCall(self._scope, call.key, call.use.id, first))
        return await self._made(effect)

    def _made(self, effect: Call[Any] | GuestDuplicateCall) -> Awaitable[CallResult]:
        return self._ask(effect)

    def _effect(
        self, key: str, tool: GuestTool | AgentTool | ToolFailed, asked: Data, fixed: Data, call_id: str
    ) -> Call[Any]:
        # A deploy may have turned a tool into an agent, or the reverse. What has begun is seen through.
        progress = self._progress.effects.get(key)
        if progress and progress.child and not isinstance(tool, AgentTool):
            tool = AgentTool(progress.tool, None)
        elif progress and progress.attempt and not progress.child and isinstance(tool, AgentTool):
            tool = ToolFailed(progress.tool, "UnknownTool", "This tool was replaced during the call.")
        if isinstance(tool, AgentTool):
            return GuestChildCall(self._scope, key, tool, fixed, call_id)
        return GuestToolCall(self._scope, key, tool, asked, fixed, call_id)

    # Callbacks.

    async def compute(
        self, name: str, work: Callable[[], Awaitable[Any]], returns: Any = Any, *, default: Any = NO_DEFAULT
    ) -> Any:
        key = self._counted(_CALLBACK + name)
        if default is not NO_DEFAULT and self._is_added(key):
            return default

        async def fixed() -> Any:
            with self._as_one_piece(name):
                result = await work()
            return self._values.fix_result(result, returns, f"The result of {name}", is_valid=True)

        return self._values.restore_result(await self._ask(Computation(self._scope, key, fixed)), returns)

    def _is_added(self, key: str) -> bool:
        """Whether the run has gone past this callback without it. Other callbacks do not show that."""
        ahead = (each.data.get("key", "") for each in self._progress.stored_results)
        is_past = any(not each.startswith(_CALLBACK) for each in ahead)
        return is_past and key not in self._recorded

    @contextmanager
    def _as_one_piece(self, name: str) -> Iterator[list[str]]:
        """Around the user's code in an effect. The list gets the fields of the deps that it has changed."""
        with recorded_work(name, self._guest.strict, MeteredCalls(self._scope).charge):
            watch_inner_agents()
            with self._deps.watched(name) as changed_fields:
                yield changed_fields


def _equal(effect: Call[Any], earlier: list[Call[Any]]) -> Call[Any] | None:
    """The first of a reply's `once` calls that is equal to this one. If there is none, this one is added."""
    for each in earlier:
        if each.name == effect.name and each.digest_as_asked() == effect.digest_as_asked():
            return each
    earlier.append(effect)
    return None


def _with_its_id(block: ContentBlock) -> ContentBlock:
    return replace(block, id=their_id(block)) if isinstance(block, ToolUse) else block


def _with_their_ids(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    ids = {call.id: their_id(call) for message in messages for call in message.calls}

    def changed(block: ContentBlock) -> ContentBlock:
        if isinstance(block, ToolResult):
            return replace(block, call_id=ids.get(block.call_id, block.call_id))
        return _with_its_id(block)

    return [replace(each, blocks=tuple(map(changed, each.blocks))) for each in messages]
