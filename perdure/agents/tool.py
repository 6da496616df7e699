"""`@tool`: a function that a model or a workflow can call."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeGuard, TypeVar, Unpack, overload
from weakref import WeakValueDictionary

from perdure.agents.annotations import check_storable
from perdure.agents.evaluating import EVALUATING
from perdure.agents.foreign import foreign_tool
from perdure.agents.foreign.base import ForeignTool
from perdure.agents.schema_signature import SchemaSignature
from perdure.agents.signature import Signature, checked_identifier, portable, unbound
from perdure.agents.threads import run_in_thread
from perdure.agents.values import resolved
from perdure.kernel.agent.extensions import Augment
from perdure.kernel.core.errors import ConfigError, NotAllowed, OutcomeUnknown
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import Duration, choice, seconds, whole
from perdure.kernel.storage.codec import ObjectCodec
from perdure.kernel.tools.tool import QUIET, Approval, Effect, Tool, ToolContext, ToolRules, ToolSpec

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")

ApprovalRule = bool | Approval | Sequence[Approval] | Callable[..., Any]
APPROVAL_RULES = "Give a bool, an Approval, a list of them or a function."


class FunctionTool(Generic[P, R]):
    """What `@tool` makes. Calling it calls the plain function."""

    def __init__(
        self,
        fn: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        schema: Mapping[str, Any] | None = None,
        effect: Effect | str = Effect.ONCE,
        approval: ApprovalRule = False,
        trust: Trust | str = Trust.USER,
        timeout: Duration | None = None,
        retries: int = 0,
        reconcile: Callable[..., Any] | None = None,
        quiet: Duration = QUIET,
    ) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise ConfigError(f"{fn!r} is no tool. Give a function; @tool takes its options by keyword.")
        name = checked_identifier(name or _name_of(fn), "A tool")
        what = f"Tool {name}"
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise ConfigError(f"{what} is a generator. Return a list instead.")
        if not is_approval_rule(approval):
            raise ConfigError(f"{what} has approval={approval!r}. {APPROVAL_RULES}")
        if not isinstance(description, str | None):
            raise ConfigError(f"{what} has description={description!r}. Give a string.")
        functools.update_wrapper(self, fn, updated=())
        self.fn: Callable[..., Any] = fn
        self.needs_instance = _is_method(fn)
        """True for a method that has not been taken from an object yet."""
        self._bound: WeakValueDictionary[int, FunctionTool[..., Any]] = WeakValueDictionary()
        self.signature = _signature(MethodType(fn, object()) if self.needs_instance else fn, schema, what)
        check_storable(self.signature.returns, f"The result of tool {name}")
        description = self.signature.description if description is None else description
        self.spec = ToolSpec(name, description, self.signature.schema)
        self.rules = ToolRules(
            effect=choice(Effect, effect, f"{what}'s effect", ConfigError),
            trust=choice(Trust, trust, f"{what}'s trust", ConfigError),
            timeout=None if timeout is None else seconds(timeout, f"{what}'s timeout", ConfigError),
            retries=whole(retries, f"{what}'s retries", 0, 10**6, ConfigError),
            blocking=fn.blocking if isinstance(fn, ForeignTool) else not is_async(fn),
            quiet=seconds(quiet, f"{what}'s quiet", ConfigError),
        )
        if self.rules.effect is Effect.TRANSACTION and (
            self.rules.blocking or not self.signature.takes_context or isinstance(fn, ForeignTool)
        ):
            raise ConfigError(
                f'{what} has effect="transaction". Make it async, with a first parameter `ctx: ToolContext`, '
                "and write through ctx.connection."
            )
        self._approval = approval
        self._reconcile = reconcile
        if schema is not None:
            context = [None] if self.signature.takes_context else []
            self._check_call(fn, "function", "fn(**arguments)", *context)
        if callable(approval):
            self._check_call(approval, "approval=", "approval(**arguments)")
        if reconcile is not None:
            self._check_call(reconcile, "reconcile=", "reconcile(ctx, **arguments)", None)

    def _check_call(self, fn: Callable[..., Any], option: str, shape: str, *first: Any) -> None:
        """Find a mismatch now, and not in the middle of a recovery."""
        if self.needs_instance and _is_method(fn):
            first = (None, *first)
        try:
            inspect.signature(fn).bind(*first, **dict.fromkeys(self.signature.names))
        except TypeError as error:
            raise ConfigError(
                f"Tool {self.name}'s {option} cannot be called as {shape}: {error}. "
                "Give it the tool's parameters."
            ) from None

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        """A method's tool for one object. An `approval` or `reconcile` that is a method gets it too."""
        if instance is None or not self.needs_instance:
            return self
        if (bound := self._bound.get(id(instance))) is None:
            bound = copy(self)
            self._bound[id(instance)] = bound
            bound.needs_instance = False
            bound.fn = MethodType(self.fn, instance)
            vars(bound)["__wrapped__"] = bound.fn
            for option in ("_approval", "_reconcile"):
                if _is_method(method := getattr(self, option)):
                    setattr(bound, option, MethodType(method, instance))
        return bound

    @property
    def name(self) -> str:
        return self.spec.name

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # Only the event loop of a run's body has this method.
        if check := getattr(asyncio._get_running_loop(), "check_direct_call", None):
            check(self.name, self.rules.effect)
        if EVALUATING.get():
            raise NotAllowed(f"{self.name} was called directly, and an evaluation runs no real tool.")
        result: R = self.fn(*args, **kwargs)
        return result

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.signature.validate(arguments)

    def with_amounts(self, arguments: Mapping[str, Any]) -> Any:
        return self.signature.with_amounts(arguments)

    def decoded(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.signature.decoded(arguments)

    def fix(self, arguments: Mapping[str, Any], codec: ObjectCodec) -> Mapping[str, Any]:
        return self.signature.fix(arguments, codec)

    def fix_edit(
        self, fixed: Mapping[str, Any], edited: Mapping[str, Any], codec: ObjectCodec
    ) -> Mapping[str, Any]:
        return self.signature.fix_edit(fixed, edited, codec)

    def restore(self, fixed: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.signature.restore(fixed)

    @property
    def asks_for_approval(self) -> str:
        """Either "always" or "never", or "sometimes" if a function of the arguments decides."""
        if callable(self._approval):
            return "sometimes"
        return "always" if self._approval else "never"

    def typed(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments for a rule. Another framework's tool is given data, and converts that itself."""
        return self.signature.typed(arguments) if isinstance(self.signature, SchemaSignature) else arguments

    async def approval(self, arguments: Mapping[str, Any]) -> Sequence[Approval]:
        ours = await approval_by(self._approval, self.typed(arguments))
        if not ours and isinstance(self.fn, ForeignTool) and await self.fn.needs_approval(arguments):
            return [Approval()]  # rules only add up
        return ours

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        first = (ctx,) if self.signature.takes_context else ()
        # Another framework's tool starts its own thread, after its checks.
        in_thread = self.rules.blocking and not isinstance(self.fn, ForeignTool)
        return await call_function(self.fn, in_thread, first, arguments)

    async def reconcile(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        if self._reconcile is None:
            raise OutcomeUnknown
        return await call_function(
            self._reconcile, not is_async(self._reconcile), (ctx,), self.typed(arguments)
        )


def is_approval_rule(rule: object) -> bool:
    return isinstance(rule, bool | Approval) or callable(rule) or _is_approvals(rule)


def _is_approvals(value: object) -> TypeGuard[Sequence[Approval]]:
    """An empty list is not, as it would look like a guard and let every call through."""
    return (
        isinstance(value, list | tuple) and bool(value) and all(isinstance(each, Approval) for each in value)
    )


async def approval_by(rule: ApprovalRule, arguments: Mapping[str, Any]) -> Sequence[Approval]:
    """The approvals that a tool's `approval=` asks for these arguments."""
    verdict = await resolved(rule(**arguments)) if callable(rule) else rule
    if isinstance(verdict, Approval):
        return [verdict]
    if _is_approvals(verdict):
        return verdict
    if not isinstance(verdict, bool):
        raise TypeError(
            f"approval= returned a {type(verdict).__name__}, "
            "and must return a bool or an Approval, or a list of one or more Approvals"
        )
    return [Approval()] if verdict else []


def _signature(
    fn: Callable[..., Any], schema: Mapping[str, Any] | None, what: str
) -> Signature | SchemaSignature:
    if isinstance(fn, ForeignTool):
        if schema is not None:
            raise ConfigError(f"{what} has a schema of its own framework's, so it takes no schema=.")
        return fn.signature
    return Signature(fn, what) if schema is None else SchemaSignature(fn, schema, what)


def _name_of(fn: Callable[..., Any]) -> str:
    inner = unbound(fn)
    return str(getattr(fn, "__name__", None) or getattr(inner, "__name__", type(inner).__name__))


def _is_method(fn: Any) -> bool:
    """Whether this is a function in a class's body that takes its object first."""
    if not inspect.isfunction(fn):
        return False
    home = fn.__qualname__.rpartition(".")[0]
    first = next(iter(inspect.signature(fn).parameters), None)
    return bool(home) and not home.endswith("<locals>") and first in ("self", "cls")


def _make_tool(fn: Any, **options: Any) -> FunctionTool[..., Any]:
    """Make a tool. One made from another, as by `partial`, keeps that one's rules, such as its approval."""
    if foreign := foreign_tool(fn):
        own: dict[str, Any] = {
            "name": portable(foreign.name),
            "description": foreign.description,
            "timeout": foreign.timeout,
        }
        return FunctionTool(foreign, **{**own, **options})
    base = unbound(fn)
    if not isinstance(base, FunctionTool):
        return FunctionTool(fn, **options)
    has_schema = isinstance(base.signature, SchemaSignature)
    if has_schema and fn is not base:
        raise ConfigError(f"Tool {base.name} has a fixed schema, so a partial cannot bind its arguments.")
    bound: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        bound = {**inspect.signature(fn.func).bind_partial(*fn.args, **fn.keywords).arguments, **bound}
        fn = fn.func

    def binding(each: Any) -> Any:
        return functools.partial(each, **bound) if bound and callable(each) else each

    inherited = {
        name: getattr(base.rules, name) for name in ("effect", "trust", "timeout", "retries", "quiet")
    }
    inherited |= {
        "name": base.name,
        "description": None if base.spec.description == base.signature.description else base.spec.description,
        "schema": base.spec.schema if has_schema and not isinstance(base.fn, ForeignTool) else None,
        "approval": binding(base._approval),
        "reconcile": binding(base._reconcile),
    }
    return FunctionTool(binding(as_tool(base).fn), **{**inherited, **options})  # type: ignore[attr-defined]


def is_async(fn: Callable[..., Any]) -> bool:
    fn = unbound(fn)
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


async def call_function(
    fn: Callable[..., Any], blocking: bool, first: tuple[Any, ...], arguments: Mapping[str, Any]
) -> Any:
    if not blocking:
        return await fn(*first, **arguments)
    return await resolved(await run_in_thread(functools.partial(fn, *first, **arguments)))


def as_tool(candidate: Any) -> Tool:
    """A tool as it is, or a plain function with `@tool`'s defaults."""
    if isinstance(candidate, FunctionTool) and candidate.needs_instance:
        raise ConfigError(
            f"Tool {candidate.name} is a method. Take it from an object, and not from the class."
        )
    if hasattr(candidate, "spec") and hasattr(candidate, "invoke"):
        found: Tool = candidate
        return found
    if Augment in (kind := candidate if isinstance(candidate, type) else type(candidate)).__mro__:
        raise ConfigError(f"{kind.__name__} is an augment, not a tool. Give it in augments=[...].")
    return _make_tool(candidate)


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, T], /) -> FunctionTool[P, T]: ...
    @overload
    def __call__(self, fn: "_Foreign", /) -> FunctionTool[..., Any]: ...


class _Foreign(Protocol):
    """A tool of LangChain, OpenAI Agents or Pydantic AI."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str | None: ...


class _Options(TypedDict, total=False):
    name: str | None
    description: str | None
    schema: Mapping[str, Any] | None
    effect: Effect | str
    approval: ApprovalRule
    trust: Trust | str
    timeout: Duration | None
    retries: int
    reconcile: Callable[..., Any] | None
    quiet: Duration


@overload
def tool(fn: Callable[P, T], /, **options: Unpack[_Options]) -> FunctionTool[P, T]: ...
@overload
def tool(fn: _Foreign, /, **options: Unpack[_Options]) -> FunctionTool[..., Any]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    schema: Mapping[str, Any] | None = None,
    effect: Effect | str = "once",
    approval: ApprovalRule = False,
    trust: Trust | str = "user",
    timeout: Duration | None = None,
    retries: int = 0,
    reconcile: Callable[..., Any] | None = None,
    quiet: Duration = QUIET,
) -> _Decorator: ...
def tool(fn: Any = None, /, **options: Any) -> Any:
    """Make a function a tool. Its signature is the schema, and its docstring the description.

    It also takes a tool of LangChain, OpenAI Agents or Pydantic AI, to give that the options below.

    Args:
        name: What a model calls it. By default, the function's name.
        description: What a model is told of it, in place of the docstring.
        schema: A JSON Schema for the arguments, in place of the signature. The function then gets them
            as JSON data, by keyword.
        effect: What a second execution would do: "read", "idempotent" or "once". On PostgreSQL, a
            "transaction" tool writes through `ctx.connection`, exactly once.
        approval: A bool, an `Approval`, a list of them, or a function of the arguments that returns any.
        trust: The least trust that may call it.
        timeout: The longest that one attempt may take.
        retries: Further attempts after a failure. A "once" tool gets them only for `NotExecuted`.
        reconcile: Called as `reconcile(ctx, **arguments)` when an attempt is in doubt. It returns the
            result, or raises `NotExecuted` or `OutcomeUnknown`.
        quiet: How long after an attempt `reconcile` must still say `NotExecuted` to be believed, as a
            request may be on its way. 0 suits a system that enforces the idempotency key.
    """
    return functools.partial(_make_tool, **options) if fn is None else _make_tool(fn, **options)
