"""What calls of tools and of children share: the gate, and a person's approval."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from perdure.agents.gate import Ruling
from perdure.fabric.dispatch import asking, entitlement
from perdure.fabric.engine import approvals
from perdure.fabric.engine.effects.deciding import decided
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.log import history
from perdure.fabric.log.fingerprints import normalized, of_step
from perdure.fabric.log.ledger import Fact
from perdure.fabric.log.store import Data
from perdure.fabric.log.wording import describe_call
from perdure.kernel.core.errors import NotAllowed, ToolFailed
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import seconds
from perdure.kernel.runtime.records import RequestKind
from perdure.kernel.tools.tool import Approval, Gated

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution

G = TypeVar("G", bound=Gated)

_IMMUTABLE = frozenset({str, int, float, bool, type(None)})

_REFUSALS = {
    "denied": "A person denied this call.",
    "expired": "Nobody approved this call in time.",
    "withdrawn": "The request to approve this call was withdrawn.",
}


class GatedCall(Effect, Generic[G]):
    """`tool` is a failure instead if the call must not run. The loop's calls have a `call_id`."""

    def __init__(
        self, execution: "Execution", key: str, tool: G | ToolFailed, arguments: Data, call_id: str
    ) -> None:
        super().__init__(execution, key)
        self._tool, self._asked, self._call_id = tool, arguments, call_id
        self.agent = execution.agent
        """The one that asks, which after a handoff is not the thread's own."""
        self._verdict: Data = {}
        self._fixed: Data | None = None
        """Its arguments once they have been validated, until the log has them."""
        self._checked: tuple[Data, Data] | None = None
        self.name = tool.tool if isinstance(tool, ToolFailed) else tool.spec.name
        self.ending: Fact | None = None
        """The event that ended it, once the body has been handed that."""

    def __str__(self) -> str:
        return describe_call(self.name, self._asked)

    def value(self, fact: Fact) -> Any:
        self.ending = fact
        if self._call_id:
            return history.message(self.log.run.id, fact.kind, fact.data, self.log.store.codec)
        return self._value(fact)

    @abstractmethod
    def _value(self, fact: Fact) -> Any:
        """What a workflow gets."""

    @property
    def _arguments(self) -> Data:
        """What was approved or begun stands, whatever the code asks for now."""
        if (recorded := self.trail.arguments) is not None:
            return recorded
        return self._asked if self._fixed is None else self._fixed

    def digest_as_asked(self) -> str:
        return self.log.store.codec.digest([self.name, self._normalized()])

    def fingerprints(self) -> list[str]:
        """Two calls are equal if they share one."""
        log, asked = self.log, self._normalized()
        forms = [asked] if self._arguments == asked else [asked, self._arguments]
        by_arguments = log.ledger.generated.fingerprints(log.store.codec, self.name, *forms)
        return [*by_arguments, *of_step(log.store.codec, log.run.id, self.key)]

    def _normalized(self) -> Data:
        if isinstance(self._tool, ToolFailed):
            return self._asked
        return normalized(self._asked, self._tool.spec.schema)

    def _labels(self) -> dict[str, Any]:
        """What the event that ends the call says of it."""
        labels = {"tool": self.name}
        if self._call_id:
            labels["call_id"] = self._call_id
        if self.trail.edited:
            labels["note"] = (
                f"A person changed the arguments to {self.log.store.codec.plain(self._arguments)}"
            )
        return labels

    def _refused(self, refusal: ToolFailed) -> Data:
        asking.withdraw(self.log, self.trail)
        text = self.execution.services.error_text
        failure = {"type": refusal.type, "message": text(refusal.message)}
        if refusal.type == "Denied" or isinstance(refusal.__cause__, NotAllowed):
            return {**failure, "verdict": "denied", "reason": text(refusal.__cause__ or refusal.message)}
        return failure

    @contextmanager
    def _refusing_bad_arguments(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ToolFailed(self.name, "InvalidArguments", str(error)) from None

    def _fix(self, tool: G) -> None:
        """Validate the arguments and generate their defaults, once for every approval and attempt."""
        if self._fixed is None and self.trail.arguments is None:
            with self._refusing_bad_arguments():
                self._fixed = self.log.values.fix_arguments(tool, self._asked)

    def _restored(self, tool: G, arguments: Data) -> Data:
        """Each caller gets its own, as the gate and the tool may change what they are given."""
        if self._checked and self._checked[0] is arguments:
            return dict(self._checked[1])
        with self._refusing_bad_arguments():
            checked = self.log.values.restore_arguments(tool, arguments)
        self._checked = (arguments, dict(checked)) if _is_flat(checked) else None
        return checked

    async def _authorize(self) -> G:
        """Pass the gate, again after any wait for a person. Raises `ToolFailed`."""
        tool, problem = self._tool, ""
        if isinstance(tool, ToolFailed):
            raise tool
        self._fix(tool)
        while True:
            if self.trail.request:
                problem = self._hear(tool, await decided(self))
            try:
                ruling = await self.execution.governance.judge(
                    self.agent, tool, self._restored(tool, self._arguments), self.key
                )
            except NotAllowed as error:
                raise ToolFailed(self.name, "Denied", str(error)) from None
            needed = self._still_needed(ruling.approvals)
            if not (problem or needed):
                self._verdict = {
                    "verdict": "approved" if self.trail.approvals else "allowed",
                    "reason": ruling.reason,
                }
                return tool
            await self.proceed()
            self._ask(tool, needed or Approval(), problem, ruling)

    def _still_needed(self, needed: list[Approval]) -> Approval | None:
        asked, given = self.trail.asked, self.trail.approvals
        if asked and not given and not needed:
            # A call that has asked for approval needs it, even if a deploy has dropped the rule since.
            return Approval(asked["to"], prompt=asked["prompt"], allow_self=asked.get("allow_self", False))
        return approvals.missing(needed, given)

    def _ask(self, tool: G, approval: Approval, problem: str, ruling: Ruling) -> None:
        asking.open_request(
            self.log,
            self.key,
            self.log.name("req_", self.key, self.log.seq, self.trail.requests),
            RequestKind.APPROVAL,
            prompt=f"{problem} {approval.prompt}".strip(),
            tool=self.name,
            arguments=self._arguments,
            to=approval.to,
            timeout=None if approval.timeout is None else seconds(approval.timeout, "timeout"),
            verdict="asked",
            reason=ruling.reason,
            trust=str(tool.rules.trust),
            allow_self=approval.allow_self,
            other_approvers=approvals.other_approvers(approval.to, ruling.approvals, self.trail.approvals),
            requesters=self.log.ledger.start.get("requesters", []),
        )

    def _hear(self, tool: G, decision: Data) -> str:
        """Take a decision on an approval. Gives what is wrong with it, if it must be asked for again."""
        request, problem = self.trail.request, ""
        assert request is not None
        if decision["outcome"] == "approved":
            by = entitlement.approver(decision)
            if objection := entitlement.objection(request, by, "arguments" in decision, tool.rules.trust):
                problem = f"The approval by {by.id} was not enough. {objection}"
            elif by.trust is not Trust.OWNER and entitlement.is_self_approval(request, by.id):
                decision = {**decision, "own_run": True}
            elif approvals.is_override(decision, self.trail.approvals):
                decision = {**decision, "override": True}
        if "arguments" in decision and not problem:
            try:
                with self._refusing_bad_arguments():
                    fixed = self.log.values.fix_edit(tool, self._arguments, decision["arguments"])
                decision = {**decision, "arguments": fixed}
            except ToolFailed as error:
                why = self.execution.services.error_text(error.message)
                problem = f"The edited arguments were refused. {why}"
                # The edit is left out: until it is validated, a secret in it is plain text.
                decision = {name: value for name, value in decision.items() if name != "arguments"}
        asking.close(self.log, self.trail, {**decision, "invalid": problem} if problem else decision)
        if decision["outcome"] != "approved":
            raise ToolFailed(
                self.name, "Denied", f"{_REFUSALS[decision['outcome']]} {decision.get('reason', '')}".strip()
            )
        return problem


def _is_flat(arguments: Data) -> bool:
    """Whether no value can be changed in place."""
    return _IMMUTABLE.issuperset(map(type, arguments.values()))
