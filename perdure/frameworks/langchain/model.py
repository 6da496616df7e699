"""Stands in for the user's model during one call, so that the reply is recorded before LangChain reads it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_function
from pydantic import SkipValidation

from perdure.agents import hosted
from perdure.agents.guest import GuestContext
from perdure.frameworks.langchain.messages import to_blocks, to_ours, to_reply, to_theirs
from perdure.frameworks.models import GuestModel, OnText, is_rewritten
from perdure.frameworks.sdk_errors import model_error
from perdure.infrastructure.providers.pricing import Price
from perdure.kernel.core.content import ProviderPart
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMRequest, LLMResponse, StopReason
from perdure.kernel.tools.tool import ToolSpec

_CUT_OFF = ("length", "max_tokens", "incomplete", "model_context_window_exceeded")
_SELLERS = {"azure": "azure", "amazon_bedrock": "aws", "google_genai": "google", "google_vertexai": "google"}
"""The price list's names for LangChain's providers, where they differ."""


class ModelCall:
    """`specs` are those of the tools that are known already, by `id`. `more` is recorded with the reply."""

    def __init__(
        self,
        ctx: GuestContext,
        request: Any,
        specs: Mapping[int, ToolSpec],
        price: Price | None,
        patient: bool,
        more: Sequence[ProviderPart],
    ) -> None:
        self._ctx = ctx
        self._model = request.model
        self._own_tools = request.tools
        self._specs = specs
        self._price = price
        self._patient = patient
        self._more = more
        self._name = model_name(self._model)

    def stand_in(self) -> BaseChatModel:
        """LangChain chooses how to ask for typed output by the name and the profile."""
        return _StandIn(call=self, model_name=self._name, profile=getattr(self._model, "profile", None))

    async def reply(self, messages: list[Any], tools: Sequence[Any], settings: dict[str, Any]) -> AIMessage:
        has_system = bool(messages) and isinstance(messages[0], SystemMessage)
        specs = [self._specs.get(id(each)) or spec_of(each) for each in tools]
        asked = LLMRequest(
            messages[0].text if has_system else "",
            [to_ours(each) for each in messages[has_system:]],
            specs,
            settings.get("response_format", {}).get("json_schema", {}).get("schema"),
        )

        async def send(request: LLMRequest, on_text: OnText) -> LLMResponse:
            offered = {spec.name for spec in request.tools}
            visible = [tool for tool, spec in zip(tools, specs, strict=True) if spec.name in offered]
            given = messages
            if is_rewritten(asked, request):
                system = [SystemMessage(request.system)] if request.system else []
                given = [*system, *map(to_theirs, request.messages)]
            try:
                reply = await _streamed(self._bound(visible, settings), given, on_text)
            except Exception as error:
                raise model_error(error, self._name) from error
            return replace(reply, blocks=(*reply.blocks, *self._more))

        # The others are those that LangChain adds for typed output.
        users = {id(each) for each in self._own_tools}
        own = [spec.name for tool, spec in zip(tools, specs, strict=True) if id(tool) not in users]
        bodies = _extra_bodies(self._model, settings)
        model = GuestModel(seller(self._model), self._name, send, self._price, extra_bodies=bodies)
        return to_reply((await self._ctx.infer(model, asked, own=own, patient=self._patient)).blocks)

    def _bound(self, tools: Collection[Any], settings: dict[str, Any]) -> Any:
        model = self._model
        if getattr(model, "stream_usage", False) is None:  # or only OpenAI's own server would be asked for it
            model = model.model_copy(update={"stream_usage": True})
        if tools or "response_format" in settings:
            return model.bind_tools(tools, **settings)
        return model.bind(**{name: each for name, each in settings.items() if name != "tool_choice"})


class _StandIn(BaseChatModel):
    call: SkipValidation[ModelCall]
    model_name: str

    @property
    def _llm_type(self) -> str:
        return "perdure"

    def bind_tools(self, tools: Any, **settings: Any) -> Any:
        return self.bind(offered=tools, **settings)

    async def ainvoke(self, input: Any, config: Any = None, **settings: Any) -> AIMessage:
        return await self.call.reply(input, settings.pop("offered", ()), settings)

    def _generate(self, *arguments: Any, **settings: Any) -> NoReturn:
        raise AssertionError("The adapter calls the graph's ainvoke.")


async def _streamed(model: Any, messages: list[Any], on_text: OnText) -> LLMResponse:
    chunks = []
    async for chunk in model.astream(messages):
        chunks.append(chunk)
        if text := str(chunk.text):
            on_text(text)
    message = chunks[0] + chunks[1:] if len(chunks) > 1 else chunks[0]
    facts = message.response_metadata
    ending = [
        str(facts.get(key)).lower()
        for key in ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
    ]
    stop = StopReason.LENGTH if any(each in _CUT_OFF for each in ending) else StopReason.END
    return LLMResponse(tuple(to_blocks(message)), stop, usage_of(message.usage_metadata or {}))


def usage_of(counts: Mapping[str, Any]) -> Usage:
    details = counts.get("input_token_details", {})
    return Usage(
        counts.get("input_tokens", 0),
        counts.get("output_tokens", 0),
        details.get("cache_read") or 0,
        details.get("cache_creation") or 0,
        cost=None,
    )


def model_name(model: Any) -> str:
    names = (getattr(model, field, None) for field in ("model_name", "model", "model_id"))
    return next((each for each in names if isinstance(each, str)), type(model).__name__)


def seller(model: Any) -> str:
    provider = model._get_ls_params().get("ls_provider", "") if isinstance(model, BaseChatModel) else ""
    return _SELLERS.get(provider, provider or "langchain")


def spec_of(tool: Any) -> ToolSpec:
    if isinstance(tool, BaseTool):
        return ToolSpec(tool.name, tool.description, convert_to_openai_function(tool)["parameters"])
    return ToolSpec(hosted.label(tool), "", {}, hosted=True, repeatable=hosted.is_harmless(tool))


def _extra_bodies(model: Any, settings: Mapping[str, Any]) -> list[Any]:
    """The places where LangChain's models take fields for the request's body."""
    keywords = [settings, *(getattr(model, name, None) or {} for name in ("kwargs", "model_kwargs"))]
    fields = {name: getattr(model, name, None) for name in ("mcp_servers", "plugins", "extra_body")}
    return [body for each in (*keywords, fields) for body in (each, each.get("extra_body"))]
