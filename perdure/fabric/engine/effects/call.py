"""What calls of tools and of children share: fixed arguments, the policies' verdict, and approvals.

A call is judged again after every wait for a person, as an edit or a deploy may have changed the answer.
What was approved or begun stands, whatever arguments the code gives when the run is replayed.
"""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from perdure.agents.delegation import AgentTool
from perdure.agents.foreign.base import ForeignTool
from perdure.agents.gate import Ruling
from perdure.agents.tool import FunctionTool
from perdure.fabric.commands import entitlement
from perdure.fabric.engine import approvals
from perdure.fabric.engine.effects import rewound
from perdure.fabric.engine.effects.base import Action, BaseEffect
from perdure.fabric.engine.effects.decision import wait_for_decision
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log import history, requests
from perdure.fabric.log.effect_progress import EffectProgress
from perdure.fabric.log.events import DecodedEvent, Error, Judged, Labels
from perdure.fabric.log.fingerprints import normalized, of_step
from perdure.fabric.log.wording import describe_call
from perdure.fabric.recordings.answers import RecordedAnswers
from perdure.fabric.storage.store import Data
from perdure.kernel.core.errors import NotAllowed, ToolFailed
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import seconds
from perdure.kernel.runtime.records import RequestKind
from perdure.kernel.tools.tool import Approval, Gated

G = TypeVar("G", bound=Gated)

_IMMUTABLE = frozenset({str, int, float, bool, type(None)})

_REFUSALS = {
    "denied": "A person denied this call.",
    "expired": "Nobody approved this call in time.",
    "withdrawn": "The request to approve this call was withdrawn.",
}


class Call(BaseEffect, Generic[G]):
    """`tool` is a failure instead if the call must not run. A model's calls have a `call_id`."""

    _comparison = rewound.Comparison()
    """In a rewind: what its precedents say of the call, as of the last `_authorize`."""

    def __init__(
        self, scope: RunScope, key: str, tool: G | ToolFailed, arguments: Data, call_id: str
    ) -> None:
        super().__init__(scope, key)
        self.name = tool.tool if isinstance(tool, ToolFailed) else tool.spec.name
        self.agent = scope.agent
        """The one that asks, which after a handoff is not the thread's own."""
        self.ending: DecodedEvent | None = None
        """The event that ended the call, once the body has been handed that."""
        self.tool = tool
        self._call_id = call_id
        self._asked = arguments
        self._normalized: Data | None = None
        self._fixed: Data | None = None
        """The arguments once they have been validated, until the log has them."""
        self._restored: tuple[Data, Data] | None = None
        """The arguments as they are stored, and as the tool takes them."""
        self._verdict: Judged = {}
        self._problem = ""
        """Why the last approval does not count."""

    def __str__(self) -> str:
        return describe_call(self.name, self._asked)

    def value(self, event: DecodedEvent) -> Any:
        self.ending = event
        if self._call_id:
            return history.message(self.log.run.id, event.kind, event.data, self.log.store.codec)
        return self._workflow_value(event)

    @abstractmethod
    def _workflow_value(self, event: DecodedEvent) -> Any:
        """What a workflow gets. A model gets a message instead."""

    # Arguments.

    @property
    def _arguments(self) -> Data:
        if (recorded := self.progress.arguments) is not None:
            return recorded
        return self._asked if self._fixed is None else self._fixed

    @property
    def _schema(self) -> Mapping[str, Any]:
        return {} if isinstance(self.tool, ToolFailed) else self.tool.spec.schema

    def _as_asked(self) -> Data:
        """The arguments before validation, without what a model varies from one try to the next."""
        if self._normalized is None:
            self._normalized = normalized(self._asked, self._schema)
        return self._normalized

    def _with_amounts(self) -> Any:
        """As asked, and with what is for a `Decimal` as its value."""
        asked = self._as_asked()
        return asked if isinstance(self.tool, ToolFailed) else self.log.values.with_amounts(self.tool, asked)

    @property
    def _is_foreign(self) -> bool:
        """Whether the tool is another framework's, whose amounts are recorded as text."""
        return isinstance(self.tool, FunctionTool) and isinstance(self.tool.fn, ForeignTool)

    def digest_as_asked(self) -> str:
        return self.log.store.codec.digest([self.name, self._with_amounts()])

    def fingerprints(self) -> list[str]:
        """Two calls are equal if they share one."""
        log = self.log
        asked = self._as_asked()
        forms = [asked] if self._arguments == asked else [asked, self._arguments]
        if self._is_foreign:
            forms.append(self._with_amounts())
        by_arguments = log.progress.generated.fingerprints(log.store.codec, self.name, *forms)
        return [*by_arguments, *of_step(log.store.codec, log.run.id, self.key)]

    def _valid_tool(self) -> G:
        """The tool, once its arguments are validated and have their defaults. Raises `ToolFailed`."""
        tool = self.tool
        if isinstance(tool, ToolFailed):
            raise tool
        if self._fixed is None and self.progress.arguments is None:
            try:
                self._fixed = self.log.values.fix_arguments(tool, self._asked)
            except Exception as error:
                raise self._invalid(error) from None
        return tool

    def _restore(self, tool: G, arguments: Data) -> Data:
        """Each caller gets objects of its own, as a policy and the tool may change what they are given."""
        if self._restored and self._restored[0] is arguments:
            return dict(self._restored[1])
        try:
            restored = self.log.values.restore_arguments(tool, arguments)
        except Exception as error:
            raise self._invalid(error) from None
        is_immutable = _IMMUTABLE.issuperset(map(type, restored.values()))
        self._restored = (arguments, dict(restored)) if is_immutable else None
        return restored

    def _invalid(self, error: Exception) -> ToolFailed:
        return ToolFailed(self.name, "InvalidArguments", str(error))

    # Permission.

    async def _authorize(self, tool: G) -> Action | None:
        """The action that asks for the next approval, or None if the call may run. Raises `ToolFailed`."""
        if answers := self.scope.services.recorded:
            self._choose_recorded(tool, answers)
        if self.progress.request:
            self._apply_decision(tool, await wait_for_decision(self))
        arguments = self._restore(tool, self._arguments)
        if self.log.progress.has_copies:
            await self.scope.policies.count_kept(self.agent, (await rewound.precedents_of(self)).kept_calls)
        try:
            ruling = await self.scope.policies.judge(self.agent, tool, arguments, self.key)
        except NotAllowed as error:
            raise ToolFailed(self.name, "Denied", str(error)) from None
        required = ruling.approvals
        if self.scope.precedents:
            self._comparison = await self._compare(tool)
            required = self._comparison.with_approval(required)
        progress = self.progress
        # A call that only gets a recorded result does nothing that a person could prevent.
        needed = None if self._comparison.done else _still_needed(progress, required)
        if needed or self._problem:
            return Action(partial(self._ask, tool, needed or Approval(), ruling))
        self._verdict = {
            "verdict": "approved" if progress.approvals else "allowed",
            "reason": ruling.reason,
        }
        return None

    def _choose_recorded(self, tool: G, answers: RecordedAnswers) -> None:
        arguments = self._arguments
        if isinstance(tool, AgentTool):
            answers.choose(self.log, self.key, "child", self.name, {"input": arguments.get(tool.argument)})
        else:
            generated = arguments.keys() - self._asked.keys()
            answers.choose(self.log, self.key, "tool", self.name, arguments, generated, tool.spec.schema)

    @abstractmethod
    async def _compare(self, tool: G) -> rewound.Comparison:
        """Look for the call among a rewind's precedents."""

    async def _ask(self, tool: G, approval: Approval, ruling: Ruling) -> None:
        given = self.progress.approvals
        requests.open_request(
            self.log,
            self.key,
            requests.next_id(self.log, self.progress),
            RequestKind.APPROVAL,
            prompt=f"{self._problem or approvals.edit_note(given)} {approval.prompt}".strip(),
            tool=self.name,
            arguments=self._arguments,
            to=approval.to,
            timeout=None if approval.timeout is None else seconds(approval.timeout, "timeout"),
            verdict="asked",
            reason=ruling.reason,
            trust=str(tool.rules.trust),
            allow_self=approval.allow_self,
            other_approvers=approvals.other_approvers(approval, ruling.approvals, given),
            approved_by=[each["by"] for each in given],
            requesters=sorted(self.log.progress.requesters),
        )
        self._problem = ""

    def _apply_decision(self, tool: G, decision: Data) -> None:
        """Close the open approval. Raises `ToolFailed` unless it was given."""
        if decision["outcome"] == "approved":
            requests.close(self.log, self.progress, self._checked_approval(tool, decision))
            return
        requests.close(self.log, self.progress, decision)
        why = f"{_REFUSALS[decision['outcome']]} {decision.get('reason', '')}"
        raise ToolFailed(self.name, "Denied", why.strip())

    def _checked_approval(self, tool: G, decision: Data) -> Data:
        """The approval as it is recorded. Its client may have lacked today's code, so it is checked again."""
        request = self.progress.request
        assert request is not None
        checked = dict(decision)
        # Until an edit is validated, a secret in it is plain text.
        edit = checked.pop("arguments", None)
        by = entitlement.approver(decision)
        if objection := entitlement.objection(request, by, edit is not None, tool.rules.trust):
            self._problem = f"The approval by {by.id} was not enough. {objection}"
        elif edit is not None:
            try:
                checked["arguments"] = self.log.values.fix_edit(tool, self._arguments, edit)
            except Exception as error:
                self._problem = f"The edited arguments were refused. {self.scope.services.error_text(error)}"
        if self._problem:
            checked["invalid"] = self._problem
        elif by.trust is not Trust.OWNER and entitlement.is_self_approval(request, by.id):
            checked["own_run"] = True
        elif approvals.is_override(decision, self.progress.approvals):
            checked["override"] = True
        return checked

    # The event that ends the call.

    def _labels(self) -> Labels:
        labels: Labels = {"call_id": self._call_id} if self._call_id else {}
        if self.progress.edited:
            labels["note"] = (
                f"A person changed the arguments to {self.log.store.codec.plain(self._arguments)}"
            )
        return labels

    def _refused(self, refusal: ToolFailed) -> Error:
        requests.withdraw(self.log, self.progress)
        text = self.scope.services.error_text
        error: Error = {"type": refusal.type, "message": text(refusal.message)}
        if refusal.type == "Denied" or isinstance(refusal.__cause__, NotAllowed):
            error["verdict"] = "denied"
            error["reason"] = text(refusal.__cause__ or refusal.message)
        return error


def _still_needed(call: EffectProgress, needed: list[Approval]) -> Approval | None:
    if needed:
        return approvals.missing(needed, call.approvals)
    if (asked := call.asked) and not call.approvals:
        # A call that has asked for approval needs it, even if a deploy has dropped the rule since.
        return Approval(asked["to"], prompt=asked["prompt"], allow_self=asked.get("allow_self", False))
    return None
