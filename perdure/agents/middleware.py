"""Passes model calls and tool calls through middleware, the first of which is outermost.

Middleware is the user's code, and can raise, retry or answer in a tool's place. None of that may repeat a
`once` tool, change approved arguments, or hide whether the tool took effect. So `through_tool` watches what
the tool itself did, and tells the engine with one of the errors defined here.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from perdure.agents.values import resolved
from perdure.kernel.agent.extensions import Middleware
from perdure.kernel.core.errors import ConfigError, NotAllowed, NotExecuted, PerdureError, Stopped
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.llm.client import LLMRequest, LLMResponse
from perdure.kernel.tools.tool import Effect, Tool, ToolContext


async def through_model(
    layers: Sequence[Middleware],
    meta: RunMeta,
    request: LLMRequest,
    call: Callable[[LLMRequest], Awaitable[LLMResponse]],
) -> LLMResponse:
    for layer in reversed(layers):
        call = partial(_model_layer, layer, meta, call)
    return await call(request)


async def _model_layer(layer: Middleware, meta: RunMeta, inner: Any, request: LLMRequest) -> LLMResponse:
    response = await layer.model(meta, request, inner)
    if not isinstance(response, LLMResponse):
        raise Stopped(
            f"{type(layer).__name__}.model must return an LLMResponse, such as `await call(request)`.",
            "error",
        )
    return response


class Withheld(PerdureError):
    """Middleware raised after the tool had taken effect."""


class Prevented(PerdureError):
    """Middleware refused the call before the tool began. Its refusal is the cause."""


class Replaced(PerdureError):
    """Middleware raised `error` in place of a `once` tool's own, which is the cause."""

    def __init__(self, error: Exception) -> None:
        super().__init__("Middleware raised another error than the tool's.")
        self.error = error


class Masked(PerdureError):
    """Middleware gave a result in place of a `once` tool's error, which is the cause."""

    def __init__(self, result: Any) -> None:
        super().__init__("Middleware gave a result in place of the tool's error.")
        self.result = result


async def through_tool(
    layers: Sequence[Middleware],
    tool: Tool,
    approved: bool,
    ctx: ToolContext[Any],
    arguments: Mapping[str, Any],
) -> Any:
    """Call a tool through the middleware. `approved` says that a person has agreed to these arguments."""
    name = tool.spec.name
    once = tool.rules.effect is Effect.ONCE
    agreed = deepcopy(arguments)
    began = False
    done = False
    failure: BaseException | None = None

    async def innermost(given: Mapping[str, Any]) -> Any:
        nonlocal began, done, failure
        if approved and given != agreed:
            raise NotAllowed(f"Middleware changed the arguments of {name} after they were approved.")
        if began and (once or tool.rules.effect is Effect.TRANSACTION):
            raise NotAllowed(f"Middleware tried to run {name} a second time.")
        began = True
        try:
            result = await tool.invoke(ctx, given)
        except NotExecuted:
            began = False
            raise
        except BaseException as error:
            failure = error
            raise
        done = True
        return result

    call: Any = innermost
    for layer in reversed(layers):
        call = partial(_tool_layer, layer, ctx, name, call)
    try:
        result = await call(arguments)
    except Exception as error:
        if once and done:
            raise Withheld(
                f"The call ran and took effect, so do not repeat it. {type(error).__name__}: {error}"
            ) from error
        if once and not began and isinstance(error, NotAllowed):
            raise Prevented from error
        if once and not began and not isinstance(error, NotExecuted):
            # Its own broken connection, say, leaves nothing in doubt.
            raise NotExecuted(f"{type(error).__name__}: {error}") from error
        if once and began and error is not failure:
            # What middleware raises cannot vouch for the tool, so the tool's own error is judged too.
            raise Replaced(error) from failure
        raise
    if once and began and not done:
        raise Masked(result) from failure
    return result


async def _tool_layer(
    layer: Middleware, ctx: ToolContext[Any], name: str, inner: Any, arguments: Mapping[str, Any]
) -> Any:
    def call(*given: Any) -> Any:
        if len(given) != 1 or not isinstance(given[0], Mapping):
            raise ConfigError(
                f"{type(layer).__name__}.tool must pass the arguments on: `await call(arguments)`."
            )
        return inner(*given)

    result = await layer.tool(ctx, name, arguments, call)
    return await resolved(result)  # it may have returned `call(arguments)` without awaiting that
