"""A request of Pydantic AI's as one of our model calls."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pydantic_ai import exceptions as theirs
from pydantic_ai.durable_exec import ModelRequestParams
from pydantic_ai.messages import InstructionPart, ModelMessage, ModelRequest, ModelResponse
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AbstractNativeTool

from perdure.agents import hosted
from perdure.agents.guest import ModelFailed
from perdure.frameworks.models import GuestModel, OnText, is_rewritten
from perdure.frameworks.pydantic_ai.current import current
from perdure.frameworks.pydantic_ai.messages import View, reply_of, response_from
from perdure.infrastructure.providers.endpoint import Endpoint, endpoint_of
from perdure.infrastructure.providers.model import present
from perdure.infrastructure.providers.pydantic_ai import failure_of, streamed, text_of
from perdure.kernel.llm.client import LLMRequest, LLMResponse
from perdure.kernel.tools.tool import ToolSpec

_SENDING: ContextVar[tuple[OnText | None] | None] = ContextVar("perdure_pydantic_ai_sending", default=None)
"""Set inside a model call. It holds what takes the text, unless the agent is not to stream."""

_ERRORS: dict[str, type[theirs.ModelAPIError]] = {
    "rate_limited": theirs.ModelRateLimitError,
    "quota_exhausted": theirs.ModelQuotaExceededError,
    "model_unavailable": theirs.ModelUnavailableError,
    "model_auth": theirs.ModelAuthenticationError,
    "context_overflow": theirs.ModelContextWindowExceededError,
}


async def request(
    handler: Callable[[ModelRequestParams], Awaitable[Any]], params: ModelRequestParams
) -> ModelResponse:
    """`handler` sends the request, through the agent's own wrappers and credentials."""
    run = current()
    model = run.model
    assert model is not None
    view = View(params.messages)
    parameters = params.model_request_parameters
    asked = _shown(view, parameters)
    endpoint = endpoint_of(getattr(model, "client", None), model.base_url)

    async def send(given: LLMRequest, on_text: OnText) -> LLMResponse:
        _SENDING.set((on_text if run.streams else None,))
        try:
            sent = await handler(_as_given(params, view, asked, given))
        except (theirs.AgentRunError, theirs.FallbackExceptionGroup, theirs.UserError) as error:
            raise _ours(error, model, endpoint) from None
        return reply_of(getattr(sent, "response", sent))  # that of a stream may come in a wrapper

    client = GuestModel(model.system, model.model_name, send, run.price, endpoint.url, endpoint.key_digest)
    client.extra_bodies = [(each or {}).get("extra_body") for each in (model.settings, params.model_settings)]
    own = [each.name for each in parameters.output_tools]
    try:
        return response_from(await run.ctx.infer(client, asked, own=own, patient=not run.has_fallback))
    except ModelFailed as failure:
        raise _theirs(failure, model) from failure


def _shown(view: View, parameters: ModelRequestParameters) -> LLMRequest:
    system = [each.content for each in (*view.system, *(parameters.instruction_parts or ()))]
    tools = [
        ToolSpec(each.name, each.description or "", each.parameters_json_schema)
        for each in (*parameters.function_tools, *parameters.output_tools)
    ]
    tools += map(native_spec, parameters.native_tools)
    is_json = parameters.output_object and parameters.output_mode in ("native", "prompted")
    schema = parameters.output_object.json_schema if is_json and parameters.output_object else None
    return LLMRequest("\n\n".join(system), view.messages, tools, schema)


def native_spec(tool: AbstractNativeTool) -> ToolSpec:
    # A function tool of the agent's answers the calls of the first two, so those are recorded.
    is_harmless = tool.kind in ("memory", "computer") or hosted.is_harmless({"type": tool.kind})
    return ToolSpec(tool.unique_id, "", {}, hosted=True, repeatable=is_harmless)


def _as_given(
    params: ModelRequestParams, view: View, asked: LLMRequest, given: LLMRequest
) -> ModelRequestParams:
    """The request without the tools that are hidden, and with what middleware has changed."""
    parameters = params.model_request_parameters
    messages = params.messages
    if len(given.tools) != len(asked.tools):
        offered = {each.name for each in given.tools}
        parameters = replace(
            parameters,
            function_tools=[each for each in parameters.function_tools if each.name in offered],
            native_tools=[each for each in parameters.native_tools if each.unique_id in offered],
        )
    if is_rewritten(asked, given):
        messages = view.rewritten(given.messages)
        if given.system != asked.system:
            parameters = replace(parameters, instruction_parts=[InstructionPart(given.system)])
        elif view.system:
            messages = [ModelRequest(view.system), *messages]
    options = present(max_tokens=given.options.max_tokens, temperature=given.options.temperature)
    settings = cast(Any, {**(params.model_settings or {}), **options})
    return replace(params, messages=messages, model_request_parameters=parameters, model_settings=settings)


def _ours(error: Exception, model: Model, endpoint: Endpoint) -> ModelFailed:
    found = failure_of(error)
    failure = ModelFailed(
        f"The model {model.model_name} {endpoint.hide_secrets(str(found))}",
        found.code,
        retryable=found.retryable,
        retry_after=found.retry_after,
        reached=found.reached,
    )
    failure.status = getattr(error, "status_code", None)
    return failure


def _theirs(failure: ModelFailed, model: Model) -> theirs.ModelAPIError:
    """What the agent's hooks and fallbacks see, live and on replay."""
    if failure.status and failure.code != "context_overflow":
        return theirs.ModelHTTPError(failure.status, model.model_name, str(failure))
    return _ERRORS.get(failure.code, theirs.ModelAPIError)(model.model_name, str(failure))


def as_sent(model: Model) -> Model | None:
    """Inside a model call, the model as we send to it. In the body, nothing."""
    sending = _SENDING.get()
    return _Sender(model, *sending) if sending else None


class _Sender(WrapperModel):
    """Streams where it can, for live text, and leaves retries to the runtime."""

    def __init__(self, wrapped: Model, on_text: OnText | None) -> None:
        super().__init__(wrapped)
        self._on_text = on_text

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: Any,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        model = self.wrapped
        if "max_retries" not in getattr(model, "unsupported_settings", ()):
            model_settings = {"max_retries": 0, **(model_settings or {})}
        arguments = (messages, model_settings, model_request_parameters)
        response: ModelResponse | None = None
        if on_text := self._on_text:
            open_stream = partial(model.request_stream, *arguments)
            response = await streamed(model, open_stream, lambda event: on_text(text_of(event)))
        return response or await model.request(*arguments)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: Any,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncIterator[CompletedStreamedResponse]:
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=model_request_parameters)
