"""The tools that a request has its provider run, and the request without some of them."""

import re
from collections.abc import Collection
from dataclasses import replace

from perdure.kernel.llm.client import LLMRequest

_FIELDS = ("tools", "mcp_servers", "web_search_options", "plugins", "container")
"""The fields by which `GenerationOptions.extra` can have a provider run tools."""

# A list of what is known to be harmless, so that a tool that we have never heard of counts as one that acts.
_ONLY_READS = re.compile(
    r"(web_search|web_fetch|file_search|tool_search|google_search|url_context|image_generation)(_\w+)?"
)


def _types(request: LLMRequest) -> dict[str, str]:
    """By name. A guest's tool and a field have no definition, so their name stands for their type."""
    tools = {
        spec.name: spec.native.data["type"] if spec.native else spec.name
        for spec in request.tools
        if spec.hosted
    }
    return tools | {name: name for name in _FIELDS if name in request.options.extra}


def names(request: LLMRequest) -> list[str]:
    return list(_types(request))


def acting(request: LLMRequest) -> list[str]:
    """The names of those that may change something."""
    return [name for name, type in _types(request).items() if not _ONLY_READS.fullmatch(type)]


def without(request: LLMRequest, withheld: Collection[str]) -> LLMRequest:
    if not withheld:
        return request
    extra = request.options.extra
    kept = {name: each for name, each in extra.items() if not (name in _FIELDS and name in withheld)}
    return replace(
        request,
        tools=[spec for spec in request.tools if not (spec.hosted and spec.name in withheld)],
        options=replace(request.options, extra=kept),
    )
