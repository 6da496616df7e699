"""The policies and middleware that apply in one run."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from perdure.agents import gate
from perdure.agents.extensions import having
from perdure.agents.gate import Ruling
from perdure.agents.policies import CapCalls
from perdure.agents.values import resolved
from perdure.fabric.engine import call_caps
from perdure.fabric.log.events import RUN_OPENED, DecodedEvent, Inherited
from perdure.fabric.log.writer import RunLog
from perdure.fabric.services import Services
from perdure.fabric.storage.store import Data, logger
from perdure.kernel.agent.extensions import Middleware
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import NotAllowed
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.storage.codec import visible
from perdure.kernel.tools.policy import Action, Deny, Policy
from perdure.kernel.tools.tool import Gated

HOOK_TIMEOUT = 60
"""The seconds that `on_start` or `on_end` gets. The run holds its slot on the worker meanwhile."""

RUNTIME = ""
"""Stands in place of an agent's name for the policies that were given to `connect`."""


class RunPolicies:
    """Judges a run's calls, and finds its middleware.

    The policies are those of the runtime, of the thread's agent and of the `agent` that is acting, which a
    handoff changes. Those of the run's ancestors apply too, so nothing that is denied can be had by
    delegating it.
    """

    def __init__(self, services: Services, log: RunLog, meta: RunMeta) -> None:
        self._services = services
        self._log = log
        self._meta = meta
        self._own = services.agents[log.run.agent]
        self._policies: dict[str, list[Policy]] = {}
        self._layers: dict[tuple[str, str], list[Middleware]] = {}
        self._lock: asyncio.Lock | None = None
        self._ended = False
        self._has_counted_kept = False

    def governors(self, agent: AgentProtocol[Any]) -> list[str]:
        """The agents whose policies apply. A child is given their names."""
        here = [each.name for each in (self._own, agent) if each.profile.extensions.policies]
        return list(dict.fromkeys([*self._log.progress.start.get("governors", ()), *here]))

    def of(self, agent: AgentProtocol[Any]) -> Sequence[Policy]:
        """The policies that apply while this agent acts."""
        if agent.name not in self._policies:
            policies = list(self._services.extensions.policies)
            self._policies[agent.name] = policies
            for name in self.governors(agent):
                known = self._services.agents.get(name)
                policies += known.profile.extensions.policies if known else [partial(_unknown, name)]
        return self._policies[agent.name]

    def _scopes(self, agent: AgentProtocol[Any]) -> dict[str, str]:
        """For the runtime and each governor, the topmost run under its policies."""
        inherited = self._log.progress.start.get("scopes", {})
        return {
            name: inherited.get(name) or self._log.derive_id("scope_", name)
            for name in (RUNTIME, *self.governors(agent))
        }

    def for_child(self, agent: AgentProtocol[Any]) -> Inherited:
        """What a child's first event must hold, for this run's rules to apply in the child too."""
        inherited: Inherited = {"scopes": self._scopes(agent)}
        if governors := self.governors(agent):
            inherited["governors"] = governors
        # A child may be given another caller, and the run is still this caller's own.
        inherited["requesters"] = sorted({*self._log.progress.requesters, self._meta.caller.id})
        return inherited

    def _caps(self, agent: AgentProtocol[Any]) -> Iterator[tuple[str, CapCalls]]:
        if not any(isinstance(each, CapCalls) for each in self.of(agent)):
            return
        for name, scope in self._scopes(agent).items():
            if name != RUNTIME and name not in self._services.agents:
                continue  # `_unknown` denies every call
            extensions = self._services.agents[name].profile.extensions if name else self._services.extensions
            yield from ((scope, each) for each in extensions.policies if isinstance(each, CapCalls))

    def layers(self, agent: AgentProtocol[Any], member: str) -> Sequence[Middleware]:
        """The middleware that has the hook `member`, outermost first."""
        # In a script's run, tools pass the middleware of the thread that it serves.
        own = self._services.agents[self._meta.agent] if member == "tool" else self._own
        given = (self._services.extensions, own.profile.extensions, agent.profile.extensions)
        if not (given[0].middleware or given[1].middleware or given[2].middleware):
            return ()
        if self._services.recorded and member != "model":
            return ()  # hooks may act on the outside, and a recorded result has been through `tool` already
        if (agent.name, member) not in self._layers:
            distinct = {id(each): each for extensions in given for each in extensions.middleware}
            self._layers[agent.name, member] = having(member, Middleware, distinct.values())
        return self._layers[agent.name, member]

    async def judge(self, agent: AgentProtocol[Any], tool: Gated, arguments: Data, key: str | None) -> Ruling:
        """Ask the policies about a call, and count it under its `key` if it passes. Raises `NotAllowed`."""
        name = tool.spec.name
        policies = self.of(agent)
        counts = self._log.progress.call_counts
        if not policies:
            return await gate.judge(tool, Action(name, arguments, self._meta), ())
        self._lock = self._lock or asyncio.Lock()
        async with self._lock:  # or parallel calls would all see the same count, and pass a cap together
            action = Action(name, arguments, self._meta, *counts.before(name, key), agent.name)
            ruling = await gate.judge(tool, action, policies)
            if key:
                await call_caps.count_call(self._log, key, name, self._caps(agent))
                counts.add(name, key)
            else:
                await call_caps.check_room(self._log, name, self._caps(agent))
            return ruling

    async def why_not_offered(self, agent: AgentProtocol[Any], tool: Gated, is_hosted: bool) -> str | None:
        """Why the model is not to be shown this tool. A hosted one can be judged only before the request."""
        why = gate.why_hidden(tool, self._meta, self.of(agent))
        if why or not is_hosted:
            return why
        try:
            if (await self.judge(agent, tool, {}, None)).approvals:
                return f"{tool.spec.name} needs approval, and its provider would not wait for that."
        except NotAllowed as error:
            return self._services.error_text(error)
        return None

    async def count_hosted(self, agent: AgentProtocol[Any], key: str, names: Sequence[str]) -> None:
        """Count the calls that the provider has made during the model call with this `key`."""
        for index, name in enumerate(names):
            await call_caps.count_call(self._log, f"{key}.{index}", name, self._caps(agent), made=True)

    async def count_kept(self, agent: AgentProtocol[Any], names: Sequence[str]) -> None:
        """Count the calls that a rewind has kept, before it makes any of its own."""
        if not self._has_counted_kept:
            await self.count_hosted(agent, "kept", names)
            self._has_counted_kept = True

    async def on_start(self) -> None:
        """Call the start hooks, unless the log shows that the run has begun."""
        if not self._log.progress.begun and (hooks := self.layers(self._own, "on_start")):
            for each in hooks:
                async with asyncio.timeout(HOOK_TIMEOUT):
                    await resolved(each.on_start(self._meta, visible(self._log.progress.start["input"])))
            self._log.record(RUN_OPENED({}))
            await self._log.commit()

    @property
    def has_end_hooks(self) -> bool:
        return bool(self.layers(self._own, "on_end"))

    async def on_end(self, last: DecodedEvent) -> None:
        """Call the end hooks, once, also if the ending has to be committed again."""
        if self._ended:
            return
        self._ended = True
        for each in reversed(self.layers(self._own, "on_end")):
            try:
                async with asyncio.timeout(HOOK_TIMEOUT):
                    status = last.kind.removeprefix("run.")
                    await resolved(each.on_end(self._meta, status, visible(last.data.get("output"))))
            except Exception as error:
                logger.error("%s.on_end failed: %s", type(each).__name__, self._services.error_text(error))


def _unknown(agent: str, action: Action) -> Deny:
    """The policy that stands in for those of an agent that this worker lacks."""
    return Deny(
        f"The policies of {agent} apply here, and this worker lacks it. Add it to connect(agents=...)."
    )
