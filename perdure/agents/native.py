"""Which of a provider's own tools an agent may have, and in which form."""

import re
from collections.abc import Mapping

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.tools.tool import ToolSpec

# A list of what is allowed: a provider that ran a ProviderDefinedTool itself would go round the gate.
RUN_HERE = {
    "anthropic": re.compile(r"(bash|text_editor|memory|computer)_\d{8}"),
    "openai": re.compile(r"shell|apply_patch|custom"),
}
UNANSWERED = {
    "anthropic": re.compile(r"custom|(browser_toolset|computer_toolset|wait)_\d{8}"),
    "openai": re.compile(r"function|namespace|local_shell|computer(_use_preview)?"),
}


def check(spec: ToolSpec) -> None:
    """Refuses a tool whose calls would go unanswered, or round the gate."""
    if spec.native is None:
        return
    provider = spec.native.provider
    definition = spec.native.data
    kind = definition["type"]
    hosted = spec.hosted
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
