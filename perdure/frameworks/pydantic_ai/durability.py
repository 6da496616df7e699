"""The capability that routes what a Pydantic AI run does outside to its `GuestContext`.

Pydantic AI calls each such thing an operation, and hands it to a backend. Ours makes a model call of a
request, a tool call of whatever may change something, and a recorded callback of the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    CapabilityOperationId,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationBackend,
    ModelCompactMessagesId,
    ModelRequestId,
    ToolsetCallToolId,
    durable_unit_scope,
)
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset

from perdure.frameworks.pydantic_ai import model_calls, tool_calls
from perdure.frameworks.pydantic_ai.current import CURRENT, current
from perdure.frameworks.pydantic_ai.inner_agents import charge_unless_watched


class Durability(BaseDurabilityCapability[Any]):
    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="Perdure",
        durable_unit_noun="effect",
        durable_container_noun="run",
        codec=JSON_CODEC,
        thread_wakeable_loop=False,
    )

    @property
    def in_durable_context(self) -> bool:
        return CURRENT.get() is not None

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        return _BACKEND

    # Tools.

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        # Pydantic AI would want an id for each toolset, and would leave some kinds unrecorded.
        with agent.override(tools=[], toolsets=[tool_calls.CARRIER]):
            return super().for_agent(agent)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        if not self.in_durable_context:
            return None
        carrier = super().get_wrapper_toolset(tool_calls.CARRIER)
        assert carrier is not None
        return tool_calls.recorded(toolset, carrier)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Let the calls that need approval go on to the runtime, which asks a person before they run."""
        if (run := CURRENT.get()) is None:
            return None
        ids = [each.tool_call_id for each in requests.approvals if each.tool_name in run.tools]
        run.unapproved.update(ids)
        return requests.build_results(approvals=dict.fromkeys(ids, True)) if ids else None

    # Models.

    def get_wrapper_model(self, model: Model) -> Model | None:
        return model_calls.as_sent(model)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        self._adopt(request_context.model)
        return await super().wrap_model_request(ctx, request_context=request_context, handler=handler)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._adopt(request_context.model)
        return await super().before_model_request(ctx, request_context)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._adopt(request_context.model)
        return await super().prepare_model_request(ctx, request_context)

    def _adopt(self, model: Model) -> None:
        """Pydantic AI refuses a model that no other process could find. Our effects run in this one."""
        if run := CURRENT.get():
            run.model = model
            # Its own wrapper for engines is new with each request, and needs no registering.
            if not type(model).__module__.startswith("pydantic_ai.durable_exec"):
                self.register_model(f"object-{id(model)}", model)


@dataclass(frozen=True)
class _Operation:
    """Pydantic AI's `BoundDurableOperation`."""

    operation: DurableOperation[Any, Any, Any]

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        ctx = current().ctx
        load = self.operation.result_codec.load
        match id := self.operation.operation_id:
            case ModelRequestId():
                return await model_calls.request(self.operation.handler, params)
            case ToolsetCallToolId():
                return await tool_calls.carry(self.operation, params)
            case CapabilityOperationId():  # nothing says that it only reads
                name = f"{id.capability_id}.{id.operation}"
                done = await ctx.call(name, {}, lambda *_: self._perform(params))
                return load(done.value)
        return load(await ctx.compute(type(id).__name__, partial(self._perform, params)))

    async def _perform(self, params: Any) -> Any:
        with durable_unit_scope():
            result = await self.operation.handler(params)
        if isinstance(self.operation.operation_id, ModelCompactMessagesId):
            charge_unless_watched(result.usage)
        elif (used := getattr(result, "usage_delta", None)) and used.total_tokens:
            charge_unless_watched(used)
        return self.operation.result_codec.dump(result)


class _Backend(DurableOperationBackend[Any]):
    def bind(self, operation: DurableOperation[Any, Any, Any]) -> Any:
        return _Operation(operation)

    def config_for_tool(self, operation: Any, *, tool: object | None, tool_name: str) -> Any:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


_BACKEND = _Backend()
