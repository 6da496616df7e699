"""Tools that a provider defines. `definition` is the tool's entry in that provider's requests."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from perdure.kernel.core.content import Origin
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import choice
from perdure.kernel.tools.tool import Approval, Tool, ToolContext, ToolRules, ToolSpec

# A list of what is allowed: a provider that ran a ProviderDefinedTool itself would go round the gate.
RUN_HERE = {
    "anthropic": re.compile(r"(bash|text_editor|memory|computer)_\d{8}"),
    "openai": re.compile(r"shell|apply_patch|custom"),
}
UNANSWERED = {
    "anthropic": re.compile(r"custom|(browser_toolset|computer_toolset|wait)_\d{8}"),
    "openai": re.compile(r"function|namespace|local_shell|computer(_use_preview)?"),
}


def _check(provider: str, definition: Mapping[str, Any], *, hosted: bool) -> None:
    if not isinstance(definition, Mapping) or not isinstance(kind := definition.get("type"), str):
        raise ConfigError('A provider\'s tool needs its definition, such as {"type": "web_search"}.')
    if provider not in RUN_HERE:
        return
    if UNANSWERED[provider].fullmatch(kind) or definition.get("execution") == "client":
        raise ConfigError(f"Perdure cannot answer the calls of {provider}'s {kind}. Use an ordinary @tool.")
    environment = definition.get("environment") or {"type": "local"}
    local = isinstance(environment, Mapping) and environment.get("type") == "local"
    run_here = local and RUN_HERE[provider].fullmatch(kind)
    if hosted and run_here:
        raise ConfigError(f"{provider} does not run {kind}. Use ProviderDefinedTool, with a tool to run it.")
    if not hosted and not run_here:
        raise ConfigError(
            f"{provider} may run this {kind} itself, with no check of each call. Use HostedTool."
        )
    if kind == "mcp" and definition.get("require_approval") != "never":
        raise ConfigError('A hosted tool cannot wait for approval. Give "require_approval": "never".')


def _name(definition: Mapping[str, Any]) -> str:
    return str(definition.get("name") or definition["type"])


@dataclass(frozen=True, slots=True)
class HostedTool:
    """The provider also runs it, inside a model call. So the gate decides whether it is offered at all."""

    provider: str
    definition: Mapping[str, Any]
    trust: Trust | str = Trust.USER

    def __post_init__(self) -> None:
        _check(self.provider, self.definition, hosted=True)
        choice(Trust, self.trust, "A hosted tool's trust", ConfigError)

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(_name(self.definition), "", {}, Origin(self.provider, self.definition), hosted=True)

    @property
    def rules(self) -> ToolRules:
        return ToolRules(trust=Trust(self.trust))

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return arguments

    async def approval(self, arguments: Mapping[str, Any]) -> Approval | None:
        return None


@dataclass(frozen=True, slots=True)
class ProviderDefinedTool:
    """`tool` runs it, under its own rules. Another provider is offered `tool` as an ordinary one."""

    provider: str
    definition: Mapping[str, Any]
    tool: Tool

    def __post_init__(self) -> None:
        _check(self.provider, self.definition, hosted=False)
        if not hasattr(self.tool, "invoke"):
            raise ConfigError(f"{self.tool!r} is no tool. Put @tool on the function.")

    @property
    def spec(self) -> ToolSpec:
        return replace(
            self.tool.spec, name=_name(self.definition), native=Origin(self.provider, self.definition)
        )

    @property
    def rules(self) -> ToolRules:
        return self.tool.rules

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.tool.validate(arguments)

    async def approval(self, arguments: Mapping[str, Any]) -> Approval | None:
        return await self.tool.approval(arguments)

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        return await self.tool.invoke(ctx, arguments)

    async def reconcile(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        return await self.tool.reconcile(ctx, arguments)
