"""A guest's tools as the runtime sees them, with the rules that `durable` was given for them."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from perdure.agents.delegation import AgentTool
from perdure.agents.policies import near_miss
from perdure.agents.tool import (
    APPROVAL_RULES,
    ApprovalRule,
    approval_by,
    call_function,
    is_approval_rule,
    is_async,
)
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError, OutcomeUnknown
from perdure.kernel.core.options import choice
from perdure.kernel.tools.tool import Approval, Effect, ToolContext, ToolRules, ToolSpec

Arguments = Mapping[str, Any]

RunTool = Callable[[Arguments, dict[str, Any]], Awaitable[Any]]
"""Runs a tool's code, and gives its result or raises its own error.

What it puts in the dict is recorded beside either. That must be data, and must not repeat the result or the
error's text, which middleware may change.
"""

TOOL_CONTEXT: ContextVar[ToolContext[Any] | None] = ContextVar("perdure_tool_context", default=None)


class GuestRules:
    """The arguments `effects`, `approval` and `reconcile` of `durable`, each by the name of a tool."""

    def __init__(
        self,
        what: str,
        effects: Mapping[str, Effect | str],
        approval: Iterable[str] | Mapping[str, ApprovalRule],
        reconcile: Mapping[str, Callable[..., Any]],
    ) -> None:
        self._what = what
        if not isinstance(effects, Mapping):
            raise ConfigError(f'{what} has effects={effects!r}. Give a dict, such as {{"look_up": "read"}}.')
        if not isinstance(reconcile, Mapping) or not all(map(callable, reconcile.values())):
            raise ConfigError(f"{what} has reconcile={reconcile!r}. Give a dict of functions, by tool name.")
        if not isinstance(approval, Iterable):
            raise ConfigError(f"{what} has approval={approval!r}. Give the names of tools.")
        if not isinstance(approval, Mapping):
            names = [approval] if isinstance(approval, str) else approval
            approval = {self._checked(name): True for name in names}
        self.approval: Mapping[str, ApprovalRule] = dict(approval)
        self._reconcile = dict(reconcile)
        self._rules = {
            name: ToolRules(choice(Effect, effect, f"The effect of {name}", ConfigError))
            for name, effect in effects.items()
        }
        self._check_values()

    def _checked(self, name: object) -> str:
        if not isinstance(name, str):
            shown = getattr(name, "name", None) or getattr(name, "__name__", name)
            raise ConfigError(
                f"{self._what} has a rule for a {type(name).__name__}. "
                f"Give the tool's name as a string: {str(shown)!r}."
            )
        return name

    def _check_values(self) -> None:
        for name in self._names:
            self._checked(name)
        for name, rule in self.approval.items():
            if not is_approval_rule(rule):
                raise ConfigError(f"{self._what} has the approval {rule!r} for {name}. {APPROVAL_RULES}")
        for name, rules in self._rules.items():
            if rules.effect is Effect.TRANSACTION:
                raise ConfigError(
                    f'{self._what} has the effect "transaction" for {name}, which only a @tool can have.'
                )

    @property
    def _names(self) -> list[str]:
        return [*self._rules, *self.approval, *self._reconcile]

    def check_names(self, tools: Collection[str], *, complete: bool) -> None:
        """Refuse a rule for a tool that is not there, as a misspelt approval would guard nothing.

        If `tools` are not `complete`, only a name that looks like one of theirs is refused.
        """
        for name in self._names:
            # With a dot it names an operation of the framework's, which no list of tools has.
            if name in tools or "." in name:
                continue
            meant = near_miss(name, [each for each in tools if each not in self._names])
            if meant or complete:
                advice = f"It has: {', '.join(sorted(tools)) or 'none'}. Add tools before you call durable()."
                advice = f"Did you mean {meant}?" if meant else advice
                raise ConfigError(f"{self._what} has a rule for the tool {name}, which it lacks. {advice}")

    def check_functions(self, spec: ToolSpec, parameters: Collection[str] | None = None) -> None:
        """Refuse a function that cannot take the tool's arguments. By default, the schema names them."""
        names = list(spec.schema.get("properties", ()) if parameters is None else parameters)
        may_get_more = spec.schema.get("additionalProperties", "properties" not in spec.schema)
        for option, function, first in [
            ("approval", self.approval.get(spec.name), ()),
            ("reconcile", self._reconcile.get(spec.name), ("ctx",)),
        ]:
            if not callable(function):
                continue
            signature = inspect.signature(function)
            bind = signature.bind_partial if may_get_more else signature.bind
            try:
                bind(*first, **dict.fromkeys(names))
            except TypeError as error:
                raise ConfigError(
                    f"{self._what} has a function in {option}= that cannot be called for {spec.name}: "
                    f"{error}. Give it the parameters ({', '.join([*first, *names])})."
                ) from None

    def is_repeatable(self, name: str) -> bool:
        return self._rules.get(name, _ONCE).effect is not Effect.ONCE

    def tool(self, spec: ToolSpec) -> "GuestTool":
        name = spec.name
        rules = self._rules.get(name, _ONCE)
        return GuestTool(spec, rules, self.approval.get(name, False), self._reconcile.get(name))


_ONCE = ToolRules()


@dataclass(eq=False)
class GuestTool:
    """A tool of a guest's. It gets `run` for one call, as only the framework knows how to make that."""

    spec: ToolSpec
    rules: ToolRules
    approval_rule: ApprovalRule
    reconciler: Callable[..., Any] | None
    run: RunTool | None = None
    validator: Callable[[Arguments], Arguments] | None = None
    typed: Callable[[Arguments], Arguments] = dict
    """Gives the arguments for a rule, if `run` is given data and converts that itself."""
    needs_approval: bool = False
    extra: dict[str, Any] = field(default_factory=dict)
    """What the last attempt wants recorded beside its outcome."""

    def validate(self, arguments: Arguments) -> Arguments:
        return self.validator(arguments) if self.validator else arguments

    async def approval(self, arguments: Arguments) -> Sequence[Approval]:
        ours = await approval_by(self.approval_rule, self.typed(arguments))
        return ours or ([Approval()] if self.needs_approval else [])

    async def invoke(self, ctx: ToolContext[Any], arguments: Arguments) -> Any:
        assert self.run is not None
        TOOL_CONTEXT.set(ctx)  # each call has a task of its own
        self.extra = {}
        return await self.run(arguments, self.extra)

    async def reconcile(self, ctx: ToolContext[Any], arguments: Arguments) -> Any:
        if self.reconciler is None:
            raise OutcomeUnknown
        return await call_function(
            self.reconciler, not is_async(self.reconciler), (ctx,), self.typed(arguments)
        )


class SubAgent(AgentTool):
    """An agent that a guest has as a tool. It goes by the tool's name."""

    def __init__(self, name: str, agent: AgentProtocol[Any], rules: GuestRules) -> None:
        super().__init__(name, agent)
        self.rules = replace(self.rules, trust=_ONCE.trust)
        self._approval = rules.approval.get(name, False)

    async def approval(self, arguments: Arguments) -> Sequence[Approval]:
        return await approval_by(self._approval, arguments)
