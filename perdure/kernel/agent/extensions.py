"""Ways to add to an agent. Subclass one, and write only the members that you need."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from perdure.kernel.core.content import ChatMessage
from perdure.kernel.core.host import Host
from perdure.kernel.core.identity import Caller, RunMeta
from perdure.kernel.llm.client import LLMRequest, LLMResponse
from perdure.kernel.tools.policy import Policy
from perdure.kernel.tools.tool import ToolContext


class Middleware(Protocol):
    """Wraps live calls, never replayed ones. `Stopped` from `model` or `on_start` fails the run."""

    live_text: bool = False
    """Nobody sees the model's text until `model` has returned it. Set True if `model` only watches."""
    live_progress: bool = False
    """Nobody sees a tool's progress, as `tool` may hide what the tool says. Set True if it only watches."""

    async def model(
        self, meta: RunMeta, request: LLMRequest, call: Callable[[LLMRequest], Awaitable[LLMResponse]]
    ) -> LLMResponse:
        """Wrap a model call. Await `call` with the request or a changed one, and return the response."""
        return await call(request)

    async def tool(
        self,
        ctx: ToolContext[Any],
        name: str,
        arguments: Mapping[str, Any],
        call: Callable[[Mapping[str, Any]], Awaitable[Any]],
    ) -> Any:
        """Wrap a call that policies have allowed. If a person approved it, its arguments cannot change."""
        return await call(arguments)

    async def on_start(self, meta: RunMeta, input: Any) -> None:
        """Called before a run's first effect."""
        return

    async def on_end(self, meta: RunMeta, status: str, output: Any) -> None:
        """Just before a run's end is committed. What it raises is logged, and changes nothing."""
        return


@dataclass(frozen=True, slots=True)
class ContextBlock:
    """Data that a model is shown before a run's input. If not all fit, the lowest `priority` goes first."""

    name: str
    text: str
    priority: int = 0


@dataclass(frozen=True, slots=True)
class Health:
    """An augment's report on itself: whether it works, and a `detail` for people to read."""

    ok: bool = True
    detail: str = ""


class Augment(Protocol):
    """A bundle of tools, context, policies and middleware. `start` may replace `tools`."""

    tools: Sequence[Any] = ()
    policies: Sequence[Policy] = ()
    middleware: Sequence[Middleware] = ()

    @property
    def name(self) -> str:
        """What errors and `rt.health()` call it. By default, the name of its class."""
        return type(self).__name__

    async def guidance(self, meta: RunMeta) -> str:
        """How to use its tools, for the system prompt. Any change to it empties the provider's cache."""
        return ""

    async def memory(self, meta: RunMeta) -> str:
        """Text for the system prompt, read when a thread begins and again at each summary."""
        return ""

    async def context(self, meta: RunMeta, input: ChatMessage) -> Sequence[ContextBlock]:
        """Data to show the model with this run's input. Read once, and recorded."""
        return ()

    async def start(self) -> None:
        """Called by each runtime that has a worker, before it claims a run."""
        return

    async def prepare(self, host: Host) -> None:
        """Called after `start`, for work that needs the runtime's stores. Others may share this augment."""
        return

    async def stop(self) -> None:
        """Called when a runtime that started this augment closes. Release what `start` acquired."""
        return

    async def erase_caller(self, host: Host, tenant: str, caller: Caller) -> None:
        """Called by `forget`, perhaps again and without `start`, to erase what this keeps of that person."""
        return

    async def health(self) -> Health:
        """Whether it can do its work now, for `rt.health()`."""
        return Health()


@dataclass(frozen=True, slots=True)
class Extensions:
    """What was added to an agent. `policies` and `middleware` include those of the `augments`."""

    policies: Sequence[Policy] = ()
    middleware: Sequence[Middleware] = ()
    augments: Sequence[Augment] = ()
