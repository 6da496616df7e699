"""What the application gave to `perdure.connect`, as runs use it."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast
from weakref import WeakValueDictionary

from perdure.agents.extensions import augments_of
from perdure.agents.redaction import Redactor
from perdure.agents.slots import SlotPool
from perdure.agents.threads import OnceThreads
from perdure.agents.values import resolved
from perdure.fabric.limits.quotas import Quotas
from perdure.fabric.log.precedents import SharedPrecedents
from perdure.fabric.policy_record.policy_check import PolicyCheck
from perdure.fabric.recordings.answers import RecordedAnswers
from perdure.fabric.storage.artifacts import Artifacts
from perdure.fabric.storage.pauses import PauseWatch
from perdure.fabric.storage.shared_prefixes import SharedPrefixes
from perdure.fabric.storage.store import Store
from perdure.kernel.agent.extensions import Augment, Extensions
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.host import Host
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.llm.client import ForeignModel, LLMClient
from perdure.kernel.runtime.backend import Presence
from perdure.kernel.tools.tool import Tool

MAX_ERROR = 8000
"""The characters of an error's text that are kept. One may quote a whole response, and models read it."""


class ToolWrapper:
    """Middleware of the runtime that also stands in for tools. `crash_test` makes them fail through this."""

    def wrap(self, tool: Tool) -> Tool:
        raise NotImplementedError


@dataclass(kw_only=True, frozen=True)
class Services:
    """The store, the agents and the settings that all of a process's runs and commands share."""

    store: Store
    quotas: Quotas
    agents: Mapping[str, AgentProtocol[Any]]
    named_agents: Collection[str]
    """Those that were given to `connect`, without the ones that they call."""
    resolve_model: Callable[[str | ForeignModel], LLMClient]
    host: Host
    max_depth: int
    extensions: Extensions
    """Those that apply to every agent."""
    tool_threads: SlotPool
    tool_connections: SlotPool
    """Those of `transaction` tools."""
    artifacts: Artifacts | None = None
    """Set if tools' blobs are kept outside the database."""
    database: object = None
    """Equal for the runtimes of one database."""
    deps: Any = None
    on_request: Callable[[Any], Any] | None = None
    recorded: RecordedAnswers | None = None
    """Set in an evaluation, where it stands for the outside. No tool, hook or augment's look-up then runs."""
    redactor: Redactor = field(default_factory=Redactor)
    once_threads: OnceThreads = field(default_factory=OnceThreads)
    _precedents: WeakValueDictionary[tuple[str, ...], SharedPrecedents] = field(
        default_factory=WeakValueDictionary
    )
    _background: set[asyncio.Task[None]] = field(default_factory=set)

    @cached_property
    def policy_check(self) -> PolicyCheck:
        return PolicyCheck(self.store, self.agents, self.extensions.policies)

    @cached_property
    def pauses(self) -> PauseWatch:
        return PauseWatch(self.store)

    @cached_property
    def prefixes(self) -> SharedPrefixes:
        return SharedPrefixes(self.store, self.redactor.redact)

    @cached_property
    def _tool_wrappers(self) -> list[ToolWrapper]:
        return [each for each in self.extensions.middleware if isinstance(each, ToolWrapper)]

    def precedents(self, tenant: str, rewinds: Sequence[str]) -> SharedPrecedents:
        """They are kept only for as long as some run here holds them."""
        shared = SharedPrecedents(self.store.forever, tenant, rewinds)
        return self._precedents.setdefault((tenant, *rewinds), shared)

    def instrumented(self, tool: Tool) -> Tool:
        """What is invoked in the tool's place."""
        for wrapper in self._tool_wrappers:
            tool = wrapper.wrap(tool)
        return tool

    @property
    def augments(self) -> list[Augment]:
        return augments_of(self.extensions, self.agents.values())

    async def deps_for(self, meta: RunMeta) -> Any:
        """A run's `deps`. If the application gave a function, that makes them for each run."""
        if callable(self.deps) and (inspect.isroutine(self.deps) or isinstance(self.deps, partial)):
            return await resolved(self.deps(meta))
        return self.deps

    @property
    def shows_presence(self) -> bool:
        """Whether other workers can see that this one's process is alive."""
        return bool(getattr(self.store.backend.scheduler, "shows_presence", False))

    async def is_present(self, worker: str) -> bool:
        """Whether that worker, or a tool's thread that has outlived it, may still be running."""
        presence = cast(Presence, self.store.backend.scheduler)
        return await self.store.forever.retrying(partial(presence.is_present, worker))

    def error_text(self, error: BaseException | str) -> str:
        """The error without secrets and cut short, as it may be stored, logged or shown to a model."""
        text = self.redactor.redact(error)
        return text if len(text) <= MAX_ERROR else text[:MAX_ERROR] + "... (cut)"

    def adopt(self, task: asyncio.Task[None]) -> None:
        """Keep a task that may outlive its run, but not the runtime."""
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def close(self, grace: float) -> None:
        """Give the adopted tasks `grace` seconds, and then cancel them."""
        if self._background and grace > 0:
            await asyncio.wait(self._background, timeout=grace)
        if cancelled := [task for task in self._background if task.cancel()]:
            await asyncio.wait(cancelled, timeout=1)  # a task that ignores its cancel must not hang the exit
