"""Sends a request to a model, and charges for it whatever becomes of the reply."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.router import Router, members
from perdure.fabric.engine import budget
from perdure.fabric.engine.effects.throttle import Throttle
from perdure.fabric.engine.estimates import OpenCall
from perdure.fabric.engine.request_recorder import Handed
from perdure.fabric.engine.risk import is_lost_reply
from perdure.fabric.engine.scope import RunScope
from perdure.kernel.core.errors import ModelError, Stopped
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMClient, LLMRequest, LLMResponse
from perdure.kernel.runtime.records import Spend


class MeteredCalls:
    """The requests of one model call. Middleware may make several, also at once."""

    def __init__(self, scope: RunScope) -> None:
        self._scope = scope
        self.tenant = scope.services.quotas.spending(scope.log.run.tenant)
        self._needs_price = scope.budget.priced or self.tenant.priced
        self._uncharged: list[OpenCall] = []
        self.throttle: Throttle | None = None
        """That of the present try, if workers share anything about its model."""

    async def generate(
        self,
        agent: Agent[Any],
        model: LLMClient,
        on_text: Callable[[str], None],
        withheld: bool,
        request: LLMRequest,
    ) -> LLMResponse:
        """`withheld` says that middleware has yet to see the reply, and nobody else may."""
        if answers := self._scope.services.recorded:  # here, as middleware may have added some
            request = answers.without_hosted_tools(request)
        agent.check_hosted(request.tools, request.options.extra)  # every request passes here
        if self._needs_price:
            for each in members(model):
                if not getattr(each, "priced", True):
                    raise self._unpriced(getattr(each, "name", ""))
        handed = Handed(request, list(request.messages), tuple(request.tools), isinstance(model, Router))
        if (tries := self._scope.prompt.recorder.handed) is not None:
            tries.append(handed)
        call = OpenCall(model, request, on_text)
        self._uncharged.append(call)
        try:
            response = await self._send(model, request, call, withheld)
        except BaseException as error:
            was_refused = isinstance(error, ModelError) and not call.text
            if self._settle(call) and not was_refused:
                self.charge(call.estimate(self._needs_price))
            raise
        handed.reply = response.blocks
        self._settle(call)
        usage = as_numbers(response.usage)
        if not usage.tokens and (self.tenant.caps or self._scope.budget.counts):
            usage = replace(call.estimate(needs_price=False), cost=usage.cost)  # some servers report none
        if charging := self.charge(usage):
            await asyncio.shield(charging)  # a cancel must not make the call free
        if usage.cost is None and self._needs_price:
            raise self._unpriced(response.model)
        return response if usage is response.usage else replace(response, usage=usage)

    def charge_unfinished(self) -> None:
        """Charge now, and not when the task unwinds, as the run's last commit may leave before that."""
        while self._uncharged:
            self.charge(self._uncharged.pop().estimate(self._needs_price))

    def _settle(self, call: OpenCall) -> bool:
        """Gives whether the call was yet to be charged."""
        if call not in self._uncharged:
            return False
        self._uncharged.remove(call)
        return True

    async def _send(
        self, model: LLMClient, request: LLMRequest, call: OpenCall, withheld: bool
    ) -> LLMResponse:
        tracer = self._scope.tracer
        try:
            reply = (self.throttle.around(model) if self.throttle else model).generate(request, call.on_text)
            if tracer:
                return await tracer.chat(reply, model, request, self._scope.services.error_text, withheld)
            return await reply
        except ModelError:
            raise
        except Exception as error:
            outage = is_lost_reply(error)
            code = "model_unavailable" if outage else "model_error"
            raise ModelError(
                f"The model raised {type(error).__name__}: {error}", code, retryable=outage
            ) from error

    def charge(self, usage: Usage) -> asyncio.Task[None] | None:
        """Add to the run's spend. Gives the task that adds to the tenant's, if that has caps."""
        unpriced = usage.cost is None and self._scope.budget.priced
        # An unknown cost would stay unknown, and the run could not be resumed once it has a price.
        self._scope.log.charge(Spend(replace(usage, cost=0) if unpriced else usage))
        if not self.tenant.caps:
            return None
        charging = asyncio.create_task(self.tenant.charge(usage))
        self._scope.services.adopt(charging)
        return charging

    def _unpriced(self, name: str) -> Stopped:
        model = f"The model {name}".strip()
        return self.tenant.unpriced(model) if self.tenant.priced else budget.unpriced(model)


def as_numbers(usage: Usage) -> Usage:
    """A custom model may report a `Decimal` or a None, which no backend can add up."""
    whole = type(usage.input_tokens) is type(usage.output_tokens) is int
    whole = whole and type(usage.cache_read_tokens) is type(usage.cache_write_tokens) is int
    if whole and type(usage.cost) is float and math.isfinite(usage.cost):
        return usage
    return Usage(
        int(usage.input_tokens or 0),
        int(usage.output_tokens or 0),
        int(usage.cache_read_tokens or 0),
        int(usage.cache_write_tokens or 0),
        float(usage.cost) if usage.cost is not None and math.isfinite(usage.cost) else None,
    )
