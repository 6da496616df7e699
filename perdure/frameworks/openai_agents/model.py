"""The model of an agent's copy: each response is a recorded call of the user's own model."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from agents import FunctionTool, Model, ModelProvider, ModelResponse, ModelSettings, ModelTracing
from agents import Usage as TheirUsage
from agents.models import get_default_model
from openai.types.responses import Response

from perdure.agents import hosted
from perdure.agents.guest import GuestContext
from perdure.frameworks.models import GuestModel, OnText, is_rewritten
from perdure.frameworks.openai_agents.answers import AnswerCheck
from perdure.frameworks.openai_agents.cut_off import StopWatcher
from perdure.frameworks.openai_agents.items import reply_items, to_block, to_items, to_messages
from perdure.frameworks.sdk_errors import model_error
from perdure.infrastructure.providers.pricing import Price
from perdure.infrastructure.providers.reply import ENDED_EARLY
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMRequest, LLMResponse
from perdure.kernel.tools.tool import ToolSpec


class RecordedModel(Model):
    """A `model` that is only a name is looked up at the call, so a replay needs no key."""

    def __init__(
        self,
        ctx: GuestContext,
        model: Model | str | None,
        provider: ModelProvider,
        price: Price | None,
        timeout: float | None,
        check: AnswerCheck,
    ) -> None:
        self._ctx = ctx
        self._model = model
        self._provider = provider
        self._price = price
        self._timeout = timeout
        self._check = check
        name = getattr(model, "model", type(model).__name__) if isinstance(model, Model) else model
        # A name such as "litellm/anthropic/claude" ends with its seller and its model.
        *sellers, self._name = str(name or get_default_model()).split("/")
        self._seller = sellers[-1] if sellers else "openai"

    async def get_response(
        self,
        system_instructions: str | None,
        input: Any,
        model_settings: ModelSettings,
        tools: list[Any],
        output_schema: Any,
        handoffs: list[Any],
        tracing: ModelTracing,
        **more: Any,
    ) -> ModelResponse:
        transfers = [
            ToolSpec(each.tool_name, each.tool_description, each.input_json_schema) for each in handoffs
        ]
        is_typed = output_schema is not None and not output_schema.is_plain_text()
        asked = LLMRequest(
            system_instructions or "",
            to_messages(input),
            [*map(spec_of, tools), *transfers],
            output_schema.json_schema() if is_typed else None,
        )
        if model_settings.include_usage is None:  # or only OpenAI's own server would be asked for it
            model_settings = replace(model_settings, include_usage=True)

        async def send(request: LLMRequest, on_text: OnText) -> LLMResponse:
            offered = {spec.name for spec in request.tools}
            is_changed = is_rewritten(asked, request)
            arguments = {
                "system_instructions": request.system if is_changed else system_instructions,
                "input": to_items(request.messages) if is_changed else input,
                "model_settings": model_settings,
                "tools": [each for each in tools if each.name in offered],
                "output_schema": output_schema,
                "handoffs": [each for each in handoffs if each.tool_name in offered],
                "tracing": ModelTracing.DISABLED,
                **more,
            }
            try:
                async with asyncio.timeout(self._timeout):
                    return await self._respond(arguments, on_text)
            except Exception as error:
                raise model_error(error, self._name) from error

        arguments = model_settings.extra_args or {}
        bodies = [model_settings.extra_body, arguments, arguments.get("extra_body")]
        model = GuestModel(self._seller, self._name, send, self._price, extra_bodies=bodies)
        check = self._check
        screen = partial(check.screen, output_schema if is_typed else None) if check.guardrails else None
        reply = await self._ctx.infer(model, asked, own=[spec.name for spec in transfers], screen=screen)
        check.read(reply)
        usage = TheirUsage(
            requests=1,
            input_tokens=reply.usage.input_tokens,
            output_tokens=reply.usage.output_tokens,
            total_tokens=reply.usage.tokens,
        )
        # This builds each item as the client does for a server's reply, whatever fields it has.
        output: Any = reply_items(reply.blocks)
        return ModelResponse(Response.construct(output=output).output, usage, response_id=None)

    async def _respond(self, arguments: Mapping[str, Any], on_text: OnText) -> LLMResponse:
        model = self._model if isinstance(self._model, Model) else self._provider.get_model(self._model)
        watcher = StopWatcher(model)
        response: Any = None
        try:
            async for event in watcher.model.stream_response(**arguments):
                if event.type == "response.output_text.delta":
                    on_text(event.delta)
                elif event.type == "response.completed":
                    response = event.response
        except NotImplementedError:
            response = await watcher.model.get_response(**arguments)
        if response is None:
            raise ConnectionError(f"It {ENDED_EARLY}")
        items = [each.model_dump(mode="json", exclude_unset=True, by_alias=True) for each in response.output]
        return LLMResponse(tuple(map(to_block, items)), watcher.stop, usage_of(response.usage))

    def stream_response(self, *arguments: Any, **more: Any) -> NoReturn:
        raise AssertionError("The adapter calls Runner.run, which does not stream.")


def spec_of(tool: Any) -> ToolSpec:
    if isinstance(tool, FunctionTool):
        return ToolSpec(tool.name, tool.description, tool.params_json_schema)
    definition = getattr(tool, "tool_config", None) or {}
    is_harmless = hosted.is_harmless({**definition, "type": tool.name})
    return ToolSpec(tool.name, "", {}, hosted=True, repeatable=is_harmless)


def usage_of(usage: Any) -> Usage:
    if usage is None:
        return Usage(cost=None)
    details = usage.input_tokens_details
    return Usage(
        usage.input_tokens,
        usage.output_tokens,
        getattr(details, "cached_tokens", 0) or 0,
        getattr(details, "cache_write_tokens", 0) or 0,
        cost=None,
    )
