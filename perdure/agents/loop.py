"""The model loop. It is replayed like any body, so it does everything through its context."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol

from perdure.agents.delegation import AgentTool, Handoff
from perdure.kernel.core.content import ChatMessage, File, Image, ToolUse
from perdure.kernel.core.errors import InvalidInput, Stopped, ToolFailed
from perdure.kernel.llm.client import StopReason
from perdure.kernel.tools.native import HostedTool
from perdure.kernel.tools.tool import Tool

if TYPE_CHECKING:
    from perdure.agents.agent import Agent

REPAIRS = 2
"""How many times in a row a model is asked to mend a cut-off, empty or invalid reply."""

Callee = Tool | AgentTool | HostedTool

_CUT_OFF = "The reply was cut off by the limit on output tokens."


@dataclass(slots=True)
class Reply:
    agent: "Agent[Any]"
    """The one that spoke, which is another after a handoff."""
    heard: Sequence[ChatMessage]
    """What the model was told just before: steering, or that its budget is nearly spent."""
    message: ChatMessage
    stop: StopReason


class TurnContext(Protocol):
    """The loop's own effects. They are keyed by position, so a changed agent cannot disturb a run."""

    def opening(self) -> ChatMessage:
        """The run's input."""

    def infer(self, step: int, messages: Sequence[ChatMessage]) -> Awaitable[Reply]:
        """Model call number `step`, on the thread's earlier messages and then these."""

    def act(
        self, step: int, index: int, agent: "Agent[Any]", call: ToolUse, tool: Tool | AgentTool | ToolFailed
    ) -> Awaitable[ChatMessage]:
        """The result of one call. A failure in place of the tool is recorded, and nothing runs."""

    def tool(self, agent: "Agent[Any]", name: str) -> Tool | AgentTool | ToolFailed:
        """The tool of that name, if the model may know of it."""

    def reject(self, step: int, why: str) -> Awaitable[ChatMessage]:
        """Tell the model that its answer will not do."""

    def rejected(self, step: int) -> bool:
        """Whether the log says that this answer did not do, whatever today's code would say."""

    def steered(self, step: int) -> bool:
        """Whether the log has more input after this answer."""

    def forgiven(self, step: int) -> bool:
        """Whether the run was resumed after this step."""


async def converse(ctx: TurnContext) -> Any:
    messages = [ctx.opening()]
    strikes = 0
    for step in count(1):
        reply = await ctx.infer(step, messages)
        messages += [*reply.heard, reply.message]

        agent, calls = reply.agent, reply.message.calls
        results = [ctx.act(step, i, agent, call, _tool_for(call, reply, ctx)) for i, call in enumerate(calls)]
        for result in results:
            messages.append(await result)

        fault = _fault(reply)
        is_last = not calls and not fault and reply.stop is StopReason.END
        # Validators may depend on the time, so an answer that the log has judged is not judged again.
        if is_last and ctx.rejected(step):
            fault = Stopped("The answer was rejected.", "invalid_output")
        elif is_last and not ctx.steered(step):
            if _is_empty(reply.message):
                fault = Stopped("The model's reply held no answer and no tool call.", "empty_reply")
            else:
                try:
                    return agent.format.parse(reply.message)
                except InvalidInput as error:
                    fault = Stopped(str(error), "invalid_output")

        strikes = strikes + 1 if fault and not ctx.forgiven(step) else 0
        if fault and strikes > (0 if reply.stop is StopReason.REFUSAL else REPAIRS):
            raise fault
        if not calls and (fault or ctx.rejected(step)):
            messages.append(await ctx.reject(step, f"{fault} Answer again."))
    raise AssertionError("unreachable")


def _is_empty(message: ChatMessage) -> bool:
    """True if the message has nothing for its reader. Reasoning does not count."""
    return not message.text.strip() and not any(isinstance(block, Image | File) for block in message.blocks)


def _fault(reply: Reply) -> Stopped | None:
    if reply.stop is StopReason.LENGTH:
        return Stopped(f"{_CUT_OFF} A shorter one, or a higher max_tokens, is needed.", "output_truncated")
    if reply.stop is StopReason.REFUSAL:
        return Stopped(f"The model refused to answer. {reply.message.text}".strip(), "refused")
    return None


def _tool_for(call: ToolUse, reply: Reply, ctx: TurnContext) -> Tool | AgentTool | ToolFailed:
    agent = reply.agent
    if reply.stop is StopReason.LENGTH:
        return ToolFailed(call.name, "CutOff", f"{_CUT_OFF} This call was not run. Send a shorter one.")
    if reply.stop is not StopReason.END:
        return ToolFailed(call.name, "CutOff", "The reply was not finished, so this call was not run.")
    tool = ctx.tool(agent, call.name)
    if isinstance(tool, ToolFailed):
        return tool
    if call.arguments is None:
        problem = f"The arguments were not a JSON object, so the call was not run: {call.raw[:200]}"
        return ToolFailed(call.name, "InvalidArguments", problem)
    if isinstance(tool, Handoff):
        first = next(each for each in reply.message.calls if isinstance(agent.tools.get(each.name), Handoff))
        if first is not call:
            return ToolFailed(call.name, "SecondHandoff", "Only the first handoff of a reply counts.")
    return tool
