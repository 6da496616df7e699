"""The one check that every tool call passes. It denies by default."""

from collections.abc import Mapping
from typing import Any

from perdure.kernel.core.errors import NotAllowed
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.tools.tool import Approval, Gated


def visible(tool: Gated, meta: RunMeta) -> bool:
    return meta.caller.trust.reaches(tool.rules.trust)


async def judge(tool: Gated, arguments: Mapping[str, Any], meta: RunMeta) -> Approval | None:
    """The approval that this call needs, if any. Raises `NotAllowed`."""
    if not visible(tool, meta):
        raise NotAllowed(
            f"{tool.spec.name} needs {tool.rules.trust} trust, and the caller has {meta.caller.trust}."
        )
    try:
        return await tool.approval(arguments)
    except Exception as error:
        raise NotAllowed(f"The approval rule of {tool.spec.name} raised {error!r}, which denies.") from error
