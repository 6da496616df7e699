"""A guest's calls. They follow the rules of our loop's, and give values where that one gets messages."""

from typing import Any, cast

from perdure.agents.booleans import check_numbers
from perdure.agents.guest import CallFailed, CallResult, Guest
from perdure.agents.guest_tools import GuestTool
from perdure.agents.slots import Slot
from perdure.agents.threads import THREAD_SLOT
from perdure.fabric.engine.effects import rewound
from perdure.fabric.engine.effects.attempt import Attempt
from perdure.fabric.engine.effects.base import BaseEffect, Next
from perdure.fabric.engine.effects.child import ChildCall
from perdure.fabric.engine.effects.simple import DuplicateCall
from perdure.fabric.engine.effects.tool import ToolCall
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log import events, results
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.log.outcomes import Done, Failed
from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.store import Data
from perdure.kernel.core.content import ToolResult
from perdure.kernel.core.decimals import amounts_by_validation
from perdure.kernel.core.errors import InvalidInput, Stopped, ToolFailed, Unstorable
from perdure.kernel.storage.codec import visible
from perdure.kernel.tools.tool import Tool

BY_THE_FRAMEWORK = "framework"
"""In the field `by`: the call was not made, and the framework gave the model its result."""

CHANGED_DEPS = "changed_deps"
"""In a call's `extra`: its result is not all that it has left for later steps."""


class GuestToolCall(ToolCall):
    """`asked` are the arguments as the model gave them, and `fixed` as the framework has validated them."""

    def __init__(
        self, scope: RunScope, key: str, tool: GuestTool | ToolFailed, asked: Data, fixed: Data, call_id: str
    ) -> None:
        super().__init__(scope, key, tool, asked, scope.agent_named(None).retries, call_id)
        self._fixed = fixed
        self._extra: Data = {}
        self._is_strict = cast("Guest[Any]", scope.agent).strict

    def _valid_tool(self) -> Tool:
        tool = super()._valid_tool()
        if self.progress.arguments is None:
            try:
                check_numbers(self._asked, tool.spec.schema, "The call")  # the framework reads true as 1
            except InvalidInput as error:
                raise self._invalid(error) from None
        return tool

    def _with_amounts(self) -> Any:
        tool = self.tool
        if not isinstance(tool, GuestTool):
            return self._as_asked()
        return amounts_by_validation(
            self._as_asked(), self._schema, lambda: tool.typed(tool.validate(visible(self._fixed)))
        )

    @property
    def _is_foreign(self) -> bool:
        return True

    @property
    def _goes_to_a_model(self) -> bool:
        return False  # a framework that has stopped waiting tells its model something else

    def _intent_labels(self) -> events.OfAModel:
        """A framework may make one of a model's calls again, under a key that no reply has opened."""
        return {"call_id": self._call_id} if self._call_id and not self.progress.call_id else {}

    async def _invoke(self, attempt: Attempt, tool: Tool) -> PendingEvent | None:
        # Only the framework knows whether the tool needs a thread.
        THREAD_SLOT.set(Slot(self.scope.services.tool_threads, attempt.ctx.tenant, attempt.ctx.run_id))
        return await super()._invoke(attempt, tool)

    def _last_event(self, outcome: Done | Failed) -> PendingEvent:
        is_the_attempts_own = "by" not in outcome.remarks
        if isinstance(self.tool, GuestTool) and self.tool.extra and is_the_attempts_own:
            try:
                self._extra = self.log.values.stored(self.tool.extra, f"The result of {self.name}")
            except Unstorable as problem:
                if isinstance(outcome, Done):
                    outcome = results.unstorable(problem, self.progress.running)
        return super()._last_event(outcome)

    def _recorded_result(self, found: rewound.Comparison) -> PendingEvent:
        if self._is_strict and CHANGED_DEPS in (found.outcome or {}).get("extra", {}):
            raise Stopped(
                f"{self.name} changed the deps in the original run, and a rewind does not run it again. "
                "Start a new run, or give durable() strict=False to go on without that change.",
                "error",
            )
        return super()._recorded_result(found)

    def _labels(self) -> events.Labels:
        labels = super()._labels()
        if extra := self._extra or (self._comparison.outcome or {}).get("extra"):
            labels["extra"] = extra
        return labels

    def value(self, event: DecodedEvent) -> CallResult:
        self.ending = event
        if "result" in event.data:
            self._workflow_value(event)  # which settles a call that the body gave up before a resume
        return _result(self.log, event.data)


class GuestChildCall(ChildCall):
    def value(self, event: DecodedEvent) -> CallResult:
        self.ending = event
        return _result(self.log, event.data)


class GuestDuplicateCall(DuplicateCall):
    async def prepare(self) -> Next:
        await self.wait_for(self._first.key, f"an equal call of {self._first.name}")
        if self._first.ending:
            return await super().prepare()
        # A framework may give up one of a reply's calls, and not the others.
        failed: events.ToolFailed = {
            "key": self.key,
            "tool": self._first.name,
            "call_id": self._call_id,
            "type": "NotExecuted",
            "message": "An equal call of this reply was stopped, so this one was not run.",
        }
        return self.log.encode(events.TOOL_FAILED(failed))

    def value(self, event: DecodedEvent) -> Any:
        return _result(self.log, event.data)


class AnsweredCall(BaseEffect):
    """A call that the framework has answered itself, such as an invalid one, or one that holds the output."""

    def __init__(self, scope: RunScope, key: str, call_id: str, name: str, result: ToolResult) -> None:
        super().__init__(scope, key)
        self._ended: events.ToolEnded = {
            "key": key,
            "tool": name,
            "call_id": call_id,
            "attempt": 0,
            "by": BY_THE_FRAMEWORK,
        }
        self._result = result

    async def prepare(self) -> Next:
        if not self._result.is_error:
            return self.log.encode(events.TOOL_COMPLETED({**self._ended, "result": self._result.text}))
        why = self.scope.services.error_text(self._result.text)
        return self.log.encode(events.TOOL_FAILED({**self._ended, "type": "NotRun", "message": why}))

    def value(self, event: DecodedEvent) -> None:
        return None


def _result(log: RunLog, data: Data) -> CallResult:
    extra = log.values.restore_result(data["extra"], Any) if "extra" in data else {}
    if "result" in data:
        return CallResult(log.values.restore_result(data["result"], Any), data.get("note", ""), extra)
    note = f" [{data['note']}]" if "note" in data else ""
    failure = CallFailed(data["tool"], data["type"], data["message"] + note)
    failure.raised = "at" in data and data["type"] != "NotExecuted"
    failure.extra = extra
    raise failure
