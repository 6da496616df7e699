"""Records an agent's instructions, system prompts and output validators, which often read a database.

Pydantic AI has no hook around them, so a copy of the agent gets wrapped ones. Should a release keep them
elsewhere, they run in the body, where I/O is refused.
"""

import functools
import inspect
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

from pydantic_ai import Agent, ModelRetry
from pydantic_ai.messages import InstructionPart

from perdure.agents.tool import call_function, is_async
from perdure.agents.values import resolved
from perdure.frameworks.pydantic_ai.current import CURRENT


def with_recorded_callbacks(agent: Agent[Any, Any], output: Any) -> Agent[Any, Any]:
    hosted = copy(agent)
    own = vars(hosted)
    own["_instructions"] = [
        replace(each, instruction=_prompt(each.instruction)) if _is_function(each.instruction) else each
        for each in own.get("_instructions", ())
    ]
    own["_system_prompt_functions"] = [
        replace(each, function=_prompt(each.function)) for each in own.get("_system_prompt_functions", ())
    ]
    own["_system_prompt_dynamic_functions"] = {
        name: replace(each, function=_prompt(each.function))
        for name, each in own.get("_system_prompt_dynamic_functions", {}).items()
    }
    own["_output_validators"] = [
        replace(each, function=_validator(each.function, output))
        for each in own.get("_output_validators", ())
    ]
    return hosted


def recorded_callbacks(agent: Agent[Any, Any]) -> list[Callable[..., Any]]:
    """The functions that `with_recorded_callbacks` wraps."""
    own = vars(agent)
    instructions = [each.instruction for each in own.get("_instructions", ())]
    runners = [*own.get("_system_prompt_functions", ()), *own.get("_output_validators", ())]
    return [*filter(_is_function, instructions), *(each.function for each in runners)]


def _is_function(instruction: Any) -> bool:
    return inspect.isroutine(instruction) or isinstance(instruction, functools.partial)


def _name(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


async def _call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return await resolved(await call_function(function, not is_async(function), arguments, {}))


def _prompt(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)  # so that Pydantic AI sees whether it takes a context
    async def recorded(*arguments: Any) -> Any:
        work = functools.partial(_call, function, arguments)
        if (run := CURRENT.get()) is None:  # a tool runs the agent again, as `ctx.agent`
            return await work()
        return await run.ctx.compute(_name(function), work, str | InstructionPart | None, default=None)

    return recorded


def _validator(function: Callable[..., Any], output: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    async def recorded(*arguments: Any) -> Any:
        async def verdict() -> tuple[str | None, Any]:
            try:
                return None, await _call(function, arguments)
            except ModelRetry as retry:
                return retry.message, None

        if (run := CURRENT.get()) is None:
            return await _call(function, arguments)
        # It has no default, since an answer must not pass a new validator unchecked.
        objection, valid = await run.ctx.compute(_name(function), verdict, tuple[str | None, output | None])
        if objection is not None:
            raise ModelRetry(objection)
        return valid

    return recorded
