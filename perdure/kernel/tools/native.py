"""Tools that a provider defines. `definition` is the tool's entry in that provider's requests."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from perdure.kernel.core.content import Origin
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import choice
from perdure.kernel.tools.tool import Approval, Tool, ToolContext, ToolRules, ToolSpec


@dataclass(frozen=True, slots=True)
class HostedTool:
    """The provider also runs it, inside a model call. So the gate decides whether it is offered at all."""

    provider: str
    definition: Mapping[str, Any]
    trust: Trust | str = Trust.USER

    def __post_init__(self) -> None:
        if not isinstance(self.definition, Mapping) or not isinstance(self.definition.get("type"), str):
            raise ConfigError('A provider\'s tool needs its definition, such as {"type": "web_search"}.')
        choice(Trust, self.trust, "A hosted tool's trust", ConfigError)

    @property
    def spec(self) -> ToolSpec:
        name = self.definition.get("name") or self.definition["type"]
        return ToolSpec(name, "", {}, Origin(self.provider, self.definition), hosted=True)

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
        HostedTool(self.provider, self.definition)
        if not hasattr(self.tool, "invoke"):
            raise ConfigError(f"{self.tool!r} is no tool. Put @tool on the function.")

    @property
    def spec(self) -> ToolSpec:
        native = HostedTool(self.provider, self.definition).spec
        return replace(self.tool.spec, name=native.name, native=native.native)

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
