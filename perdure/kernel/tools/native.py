"""Tools that a provider defines. `definition` is the tool's entry in that provider's requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from perdure.kernel.core.content import Origin
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import choice
from perdure.kernel.tools.tool import Approval, Effect, Tool, ToolContext, ToolRules, ToolSpec


@dataclass(frozen=True, slots=True)
class _Defined:
    provider: str
    definition: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.definition, Mapping) or not isinstance(self.definition.get("type"), str):
            raise ConfigError('A provider\'s tool needs its definition, such as {"type": "web_search"}.')

    @property
    def _name(self) -> str:
        return str(self.definition.get("name") or self.definition["type"])


@dataclass(frozen=True, slots=True)
class HostedTool(_Defined):
    """A tool that the provider runs inside a model call.

    Perdure sees no single call in time to refuse it, so policies decide whether it is offered at all.

    A model call may be made again, so the tool must be safe to repeat. Searches, fetches, image generation
    and code in a sandbox with no network are known to be. Any other, such as an MCP server, is refused unless
    its `effect` is "read" or "idempotent". The provider is given no idempotency key.
    """

    trust: Trust | str = Trust.USER
    effect: Effect | str | None = None

    def __post_init__(self) -> None:
        _Defined.__post_init__(self)
        choice(Trust, self.trust, "A hosted tool's trust", ConfigError)
        if self.effect not in (None, Effect.READ, Effect.IDEMPOTENT):
            raise ConfigError(
                f'A hosted tool\'s effect is "read" or "idempotent", not {self.effect!r}, as a model call '
                "may be made again. To have each call recorded, use MCP(url=...) or a @tool."
            )

    @property
    def spec(self) -> ToolSpec:
        """What the provider is told: the definition, marked as hosted."""
        origin = Origin(self.provider, self.definition)
        return ToolSpec(self._name, "", {}, origin, hosted=True, repeatable=self.effect is not None)

    @property
    def rules(self) -> ToolRules:
        """The default rules, with this tool's `trust` and `effect`."""
        return ToolRules(Effect(self.effect or Effect.ONCE), Trust(self.trust))

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments as they are, since only the provider knows their schema."""
        return arguments

    async def approval(self, arguments: Mapping[str, Any]) -> Approval | None:
        """Always None, since the provider runs a call before anybody could be asked."""
        return None


@dataclass(frozen=True, slots=True)
class ProviderDefinedTool(_Defined):
    """A tool that the provider defines, and that `tool` runs here under its own rules.

    Any other provider is offered `tool` as an ordinary one.
    """

    tool: Tool

    def __post_init__(self) -> None:
        _Defined.__post_init__(self)
        if not hasattr(self.tool, "invoke"):
            raise ConfigError(f"{self.tool!r} is no tool. Put @tool on the function.")

    @property
    def spec(self) -> ToolSpec:
        """The spec of `tool`, with the provider's name and definition."""
        return replace(self.tool.spec, name=self._name, native=Origin(self.provider, self.definition))

    @property
    def rules(self) -> ToolRules:
        """The rules of `tool`."""
        return self.tool.rules

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments as `tool` takes them. Raises `InvalidInput`."""
        return self.tool.validate(arguments)

    async def approval(self, arguments: Mapping[str, Any]) -> Approval | Sequence[Approval] | None:
        """The approval that `tool` needs for this call, if any."""
        return await self.tool.approval(arguments)

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        """Make one attempt at the call with `tool`, and give its result."""
        return await self.tool.invoke(ctx, arguments)

    async def reconcile(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        """Ask `tool` for an interrupted call's result. Raises `NotExecuted` or `OutcomeUnknown`."""
        return await self.tool.reconcile(ctx, arguments)
