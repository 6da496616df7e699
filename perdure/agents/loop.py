"""The model loop: ask the model, run the calls in its reply, and repeat until it answers.

The loop is a run's body, so after a crash or a wait it is replayed from the top, perhaps by newer code. Two
rules keep a replay on the recorded path:

- The loop does nothing itself. Each model call and tool call goes through its `TurnContext`, keyed by step
  and position, and gives the recorded result if there is one.
- Where the log shows what was decided about an answer, the log wins over what today's code would decide.

A tool call runs only if its reply is whole, since arguments that were cut off can still look valid.
"""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, Protocol

from typing_extensions import TypeVar

from perdure.agents.delegation import AgentTool, Handoff
from perdure.agents.output import OutputFormat
from perdure.kernel.core.content import ChatMessage, File, Image, ToolUse
from perdure.kernel.core.errors import InvalidInput, Stopped, ToolFailed
from perdure.kernel.llm.client import StopReason
from perdure.kernel.tools.native import HostedTool
from perdure.kernel.tools.tool import Tool

REPAIRS = 2
"""How many times in a row a model is asked to mend a cut-off, empty or invalid reply.

A model that has failed three times rarely does better, and each try is paid for.
"""

Callee = Tool | AgentTool | HostedTool

_CUT_OFF = "The reply was cut off by the limit on output tokens."


class LoopAgent(Protocol):
    """What the loop needs of an `Agent`."""

    @property
    def format(self) -> OutputFormat: ...

    @property
    def tools(self) -> Mapping[str, Callee]: ...


AgentT = TypeVar("AgentT", bound=LoopAgent, default=Any)


@dataclass(slots=True)
class Reply(Generic[AgentT]):
    agent: AgentT
    """The agent that replied, which after a handoff is not the one that began the run."""
    injected_messages: Sequence[ChatMessage]
    """What the model was told just before: steering, or that its budget is nearly spent."""
    message: ChatMessage
    stop: StopReason


class TurnContext(Protocol[AgentT]):
    """The loop's own effects. They are keyed by position, so a changed agent cannot disturb a run."""

    def opening(self) -> ChatMessage:
        """The run's input."""

    def infer(self, step: int, messages: Sequence[ChatMessage]) -> Awaitable[Reply[AgentT]]:
        """Model call number `step`, on the thread's earlier messages and then these."""

    def act(
        self, step: int, index: int, agent: AgentT, call: ToolUse, tool: Tool | AgentTool | ToolFailed
    ) -> Awaitable[ChatMessage]:
        """The result of one call. A failure in place of the tool is recorded, and nothing runs."""

    def tool(self, agent: AgentT, name: str) -> Tool | AgentTool | ToolFailed:
        """The tool of that name, if the model may know of it."""

    def reject(self, step: int, why: str) -> Awaitable[ChatMessage]:
        """Tell the model that its answer will not do."""

    def rejected(self, step: int) -> bool:
        """Whether the log says that this answer did not do, whatever today's code would say."""

    def steered(self, step: int) -> bool:
        """Whether the log has more input after this answer."""

    def resumed_after(self, step: int) -> bool:
        """Whether the run was resumed after this step."""


async def converse(ctx: TurnContext[AgentT]) -> Any:
    """Run the loop, and return the agent's answer as its output type."""
    messages = [ctx.opening()]
    faults_in_a_row = 0
    for step in count(1):
        reply = await ctx.infer(step, messages)
        messages += [*reply.injected_messages, reply.message]

        agent = reply.agent
        calls = reply.message.calls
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

        faults_in_a_row = faults_in_a_row + 1 if fault and not ctx.resumed_after(step) else 0
        repairs = 0 if reply.stop is StopReason.REFUSAL else REPAIRS
        if fault and faults_in_a_row > repairs:
            raise fault
        if not calls and (fault or ctx.rejected(step)):
            messages.append(await ctx.reject(step, f"{fault} Answer again."))
    raise AssertionError("unreachable")


def _is_empty(message: ChatMessage) -> bool:
    """True if the message has nothing for its reader. Reasoning does not count."""
    return not message.text.strip() and not any(isinstance(block, Image | File) for block in message.blocks)


def _fault(reply: Reply[AgentT]) -> Stopped | None:
    if reply.stop is StopReason.LENGTH:
        return Stopped(f"{_CUT_OFF} A shorter one, or a higher max_tokens, is needed.", "output_truncated")
    if reply.stop is StopReason.REFUSAL:
        return Stopped(f"The model refused to answer. {reply.message.text}".strip(), "refused")
    return None


def _tool_for(call: ToolUse, reply: Reply[AgentT], ctx: TurnContext[AgentT]) -> Tool | AgentTool | ToolFailed:
    """The tool that is to run a call, or the failure that the model gets instead."""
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
