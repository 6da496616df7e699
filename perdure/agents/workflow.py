"""`@workflow`: an async function that is as durable as an agent."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, Protocol, overload

from typing_extensions import TypeVar

from perdure.agents import values
from perdure.agents.annotations import check_storable, type_name
from perdure.agents.extensions import collect
from perdure.agents.signature import annotations, checked_identifier
from perdure.kernel.agent.bounds import Budget
from perdure.kernel.agent.extensions import Augment, Middleware
from perdure.kernel.agent.protocol import Context, Profile
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import choice
from perdure.kernel.storage.codec import ObjectCodec
from perdure.kernel.tools.policy import Policy

Output = TypeVar("Output", covariant=True)
Input = TypeVar("Input", contravariant=True, default=Any)
In = TypeVar("In")
T = TypeVar("T")

Body = Callable[[Context], Awaitable[T]] | Callable[[Context, Any], Awaitable[T]]


class Workflow(Generic[Output, Input]):
    """What `@workflow` makes. `Workflow[int, Order]` gives an int, and takes an `Order`."""

    def __init__(
        self,
        fn: Body[Output],
        *,
        name: str | None = None,
        description: str | None = None,
        budget: Budget | None = None,
        trust: Trust | str = Trust.USER,
        policy: Policy | Iterable[Policy] = (),
        middleware: Iterable[Middleware] = (),
        augments: Iterable[Augment] = (),
        concurrency: int | None = None,
        strict: bool = True,
    ) -> None:
        if not inspect.iscoroutinefunction(fn):
            raise ConfigError(
                f"{fn!r} is no workflow. Give an `async def`; @workflow takes its options by keyword."
            )
        self.name = checked_identifier(name or getattr(fn, "__name__", repr(fn)), "A workflow")
        what = f"Workflow {self.name}"
        parameters = list(inspect.signature(fn).parameters.values())
        if not 1 <= len(parameters) <= 2 or any(
            each.kind > each.POSITIONAL_OR_KEYWORD for each in parameters
        ):
            raise ConfigError(
                f"{what} must take (ctx) or (ctx, input). Put several inputs in one dataclass or model."
            )
        if budget is not None and not isinstance(budget, Budget):
            raise ConfigError(f"{what} has budget={budget!r}. Give a Budget(...).")
        hints = annotations(fn, what)
        if (first := hints.get(parameters[0].name, Context)) is not Context:
            raise ConfigError(
                f"{what} would get its context as `{parameters[0].name}: {type_name(first)}`. "
                "Make `ctx: Context` its first parameter, and the input its second."
            )
        self.fn: Callable[..., Awaitable[Output]] = fn
        self.strict = strict
        self.parameter = parameters[1] if parameters[1:] else None
        self.profile = Profile(
            input=hints.get(self.parameter.name, Any) if self.parameter else None,
            output=hints.get("return", Any),
            description=inspect.getdoc(fn) or "" if description is None else description,
            trust=choice(Trust, trust, f"{what}'s trust", ConfigError),
            budget=budget or Budget(),
            extensions=collect(what, policy, middleware, augments),
            concurrency=concurrency,
        )
        check_storable(self.profile.output, f"The output of workflow {self.name}")
        self._what = f"The input of workflow {self.name}"

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    def admit(self, input: Any) -> Any:
        """The input as the function takes it, or its default for None. Raises `InvalidInput`."""
        if self.parameter is None:
            if input is not None:
                raise InvalidInput(f"Workflow {self.name} takes no input. Leave it out, or add a parameter.")
            return None
        if input is None and self.parameter.default is not self.parameter.empty:
            return self.parameter.default
        return values.validate(input, self.profile.input, self._what)

    def fix(self, input: Any, codec: ObjectCodec) -> Any:
        """Validate the input, and give what is to be recorded."""
        values.check_booleans(input, self.profile.input, self._what)
        valid = self.admit(input)
        if self._takes_default(input):
            return None
        return values.fixed(input, valid, self.profile.input, codec, self._what)

    def restore(self, fixed: Any) -> Any:
        """The input as `run` takes it, from what `fix` gave."""
        if self._takes_default(fixed):
            return self.admit(fixed)
        return values.restore(fixed, self.profile.input, self._what)

    def _takes_default(self, input: Any) -> bool:
        return self.parameter is None or (
            input is None and self.parameter.default is not self.parameter.empty
        )

    async def run(self, ctx: Context, input: Input) -> Output:
        """The body that a worker executes. To run a workflow, use `perdure.run`, `rt.run` or `ctx.call`."""
        # Only the event loop of a run's body has this method.
        if check := getattr(asyncio.get_running_loop(), "check_body", None):
            check(self.fn)
        output = await (self.fn(ctx, input) if self.parameter else self.fn(ctx))
        if isinstance(output, Coroutine):
            output.close()
            raise InvalidInput(
                f"Workflow {self.name} returned a call that it did not await. Write `return await ...`."
            )
        return output


class _BodyWithDefault(Protocol[Output, Input]):
    def __call__(self, ctx: Context, input: Input = ..., /) -> Awaitable[Output]: ...


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: _BodyWithDefault[T, In], /) -> Workflow[T, In | None]: ...
    @overload
    def __call__(self, fn: Callable[[Context, In], Awaitable[T]], /) -> Workflow[T, In]: ...
    @overload
    def __call__(self, fn: Callable[[Context], Awaitable[T]], /) -> Workflow[T, None]: ...


@overload
def workflow(fn: _BodyWithDefault[T, In], /) -> Workflow[T, In | None]: ...
@overload
def workflow(fn: Callable[[Context, In], Awaitable[T]], /) -> Workflow[T, In]: ...
@overload
def workflow(fn: Callable[[Context], Awaitable[T]], /) -> Workflow[T, None]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    description: str | None = None,
    budget: Budget | None = None,
    trust: Trust | str = "user",
    policy: Policy | Iterable[Policy] = (),
    middleware: Iterable[Middleware] = (),
    augments: Iterable[Augment] = (),
    concurrency: int | None = None,
    strict: bool = True,
) -> _Decorator: ...
def workflow(fn: Any = None, /, **options: Any) -> Any:
    """Make `async def name(ctx, input)` a workflow. It is replayed, so it does everything through `ctx`.

    Args:
        name: Stored with each run, so keep it across deploys. By default, the function's name.
        description: What a model is told of it as a tool. By default, the docstring.
        budget: For each of its runs, with their children.
        trust: The least trust that may start it.
        policy: Functions of an `Action`. They judge its calls, and those of its children.
        augments: They are started for it, and their policies and middleware apply.
        concurrency: The most of its runs that execute at once, over all workers.
        strict: Fail a run whose body does blocking I/O, or reads the time or a random source.
    """
    return functools.partial(Workflow, **options) if fn is None else Workflow(fn, **options)
