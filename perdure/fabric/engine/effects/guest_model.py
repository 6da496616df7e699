"""A guest's model call. Its framework brings the model and the request, and the rest is as for our loop.

A call that is given up is handed to the body, since the framework may turn to another model.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from perdure.agents.guest import Guest, ModelFailed, Screen
from perdure.agents.router import Model
from perdure.fabric.engine.effects.live_text import LiveText
from perdure.fabric.engine.effects.metering import MeteredCalls
from perdure.fabric.engine.effects.model import ModelCall
from perdure.fabric.engine.effects.throttle import HeldBack
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log import events
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.log.live import Answer
from perdure.fabric.storage.store import Data, rebuilt
from perdure.kernel.core.content import ContentBlock, Origin, ToolUse
from perdure.kernel.core.errors import ModelError
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMClient, LLMRequest, LLMResponse, StopReason
from perdure.kernel.tools.tool import ToolSpec

_NOT_KEPT: events.Sent = {"missing": "The framework of a durable() agent builds its requests."}


class GuestModelCall(ModelCall):
    """`own` are the names of the framework's own tools, which are never hidden."""

    def __init__(
        self,
        scope: RunScope,
        step: int,
        model: LLMClient,
        request: LLMRequest,
        own: Collection[str],
        patient: bool,
        screen: Screen | None,
    ) -> None:
        super().__init__(scope, step, ())
        self._guest = cast("Guest[Any]", scope.agent)
        self._given_model = model
        self._given_request = request
        self._own = own
        self._patient = patient
        self._screen = screen
        self._hidden: dict[str, str] = {}

    async def _take_notes(self, nearly_spent: str | None) -> None:
        """Its framework keeps the conversation, so nothing can be added to that."""

    async def _chosen_model(self) -> Model:
        return self._given_model if self._guest.has_its_own_model else await super()._chosen_model()

    async def _request(self, model: LLMClient) -> LLMRequest:
        request = self._given_request
        self._hidden = {
            spec.name: why
            for spec in request.tools
            if spec.name not in self._own and (why := await self._why_hidden(spec))
        }
        # With lists of its own, so that the adapter can tell what middleware has changed in place.
        tools = [spec for spec in request.tools if spec.name not in self._hidden]
        return replace(request, messages=list(request.messages), tools=tools)

    async def _why_hidden(self, spec: ToolSpec) -> str | None:
        tool = self._guest.tool_rules.tool(spec)
        return await self.scope.policies.why_not_offered(self._guest, tool, bool(spec.hosted))

    async def _generate(self, metered: MeteredCalls, model: LLMClient, request: LLMRequest) -> LLMResponse:
        response = await super()._generate(metered, model, request)
        return await self._screen(response) if self._screen else response

    def _on_text(self, text: str) -> None:
        if self._screen is None:
            super()._on_text(text)

    def _begin_try(self) -> None:
        """The request is not kept, so there is nothing to note."""

    def _answer_form(self) -> Answer:
        return Answer.OBJECT if self._given_request.output_schema else Answer.TEXT

    def _evidence(self, response: LLMResponse) -> Data:
        evidence: dict[str, Any] = {"tokens": response.usage.input_tokens}
        if self._hidden:
            evidence["hidden"] = self._hidden
        return evidence

    def _sent(self, response: LLMResponse) -> events.Sent:
        return _NOT_KEPT

    def _completed(self, response: LLMResponse, live: LiveText, seconds: float) -> PendingEvent:
        return super()._completed(replace(response, blocks=_keeping_ids(response.blocks)), live, seconds)

    def on_error(self, error: ModelError) -> PendingEvent | None:
        self._live = None
        if isinstance(error, HeldBack):
            self._hold_back(error)
            return None
        if self._patient:
            with suppress(ModelError):  # which says that it is given up
                self._retry(error)
                return None
        failure = {
            "code": error.code,
            "message": self.scope.services.error_text(error),
            "status": error.status if isinstance(error, ModelFailed) else None,
        }
        return self.log.encode(events.VALUE_COMPUTED({"key": self.key, "value": failure}))

    def value(self, event: DecodedEvent) -> Any:
        if given_up := events.VALUE_COMPUTED.of(event):
            error = ModelFailed(given_up["value"]["message"], given_up["value"]["code"])
            error.status = given_up["value"]["status"]
            raise error
        data = event.data
        self.scope.prompt.replied(data)
        usage = rebuilt(Usage, data["usage"])
        return LLMResponse(tuple(data["blocks"]), StopReason(data["stop"]), usage, data["model"])


def _keeping_ids(blocks: Sequence[ContentBlock]) -> tuple[ContentBlock, ...]:
    """The runtime gives each call an id of its own, so the framework's goes where a provider's does."""
    kept = list(blocks)
    for position, block in enumerate(blocks):
        if isinstance(block, ToolUse) and block.id:
            origin = block.origin or Origin("guest")
            kept[position] = replace(block, origin=Origin(origin.provider, {**origin.data, "id": block.id}))
    return tuple(kept)


def their_id(call: ToolUse) -> str:
    """The id by which the framework knows a recorded call."""
    return str((call.origin and call.origin.data.get("id")) or call.id)
