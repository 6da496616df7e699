"""Runs an agent's output guardrails on a reply before it is recorded.

The SDK runs them afterwards. By then the answer would be in the thread, and on every reader's screen.
"""

from dataclasses import replace
from typing import Any

from agents import (
    Agent,
    GuardrailFunctionOutput,
    ModelBehaviorError,
    OutputGuardrail,
    OutputGuardrailResult,
    OutputGuardrailTripwireTriggered,
    RunContextWrapper,
)

from perdure.frameworks.openai_agents.items import ORIGIN
from perdure.kernel.core.content import Origin, ProviderPart, Text, ToolUse
from perdure.kernel.llm.client import LLMResponse


class AnswerCheck:
    """`passed` is the run's list of the names of the guardrails that its last reply has passed."""

    def __init__(
        self,
        agent: Agent[Any],
        guardrails: list[OutputGuardrail[Any]],
        context: RunContextWrapper[Any],
        passed: list[str],
    ) -> None:
        self.guardrails = guardrails
        self._agent = agent
        self._context = context
        self._passed = passed

    async def screen(self, output_schema: Any, reply: LLMResponse) -> LLMResponse:
        """The reply with the verdict as one more block. If a guardrail trips, that is its only block."""
        texts = [each.text for each in reply.blocks if isinstance(each, Text)]
        if not texts or any(isinstance(each, ToolUse) for each in reply.blocks):
            return reply  # it is no answer
        try:
            answer = output_schema.validate_json(texts[-1]) if output_schema else texts[-1]
        except ModelBehaviorError:
            return reply  # the SDK will say what is wrong with it
        for guardrail in self.guardrails:
            result = await guardrail.run(self._context, self._agent, answer)
            if result.output.tripwire_triggered:  # its `output_info` is left out, as it may quote the answer
                return replace(reply, blocks=(_verdict(tripped=guardrail.get_name()),))
        names = [each.get_name() for each in self.guardrails]
        return replace(reply, blocks=(*reply.blocks, _verdict(passed=names)))

    def read(self, reply: LLMResponse) -> None:
        """In the body: note a recorded reply's verdict, and raise the SDK's error if a guardrail tripped."""
        last = reply.blocks[-1] if reply.blocks else None
        verdict = last.origin.data if isinstance(last, ProviderPart) else {}
        self._passed[:] = verdict.get("passed", ())
        if name := verdict.get("tripped"):
            output = GuardrailFunctionOutput(None, tripwire_triggered=True)
            guardrail: OutputGuardrail[Any] = OutputGuardrail(lambda *_: output, name)
            raise OutputGuardrailTripwireTriggered(
                OutputGuardrailResult(guardrail, None, self._agent, output)
            )


def _verdict(**data: Any) -> ProviderPart:
    return ProviderPart(Origin(ORIGIN, data))
