"""The tools that a provider runs, and the rule that each must be safe to repeat.

Such a tool runs inside a model call, which is made again after a crash, a lost reply, a fallback or a rewind.
So no request may have one, unless it is known to be harmless or the user has declared its effect.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.llm.client import LLMRequest
from perdure.kernel.tools.tool import ToolSpec

_LISTS = ("tools", "mcp_servers", "plugins")
"""The fields of a request's body that list tools."""
_FIELDS = (*_LISTS, "web_search_options", "container")
"""All those that have a provider run tools. The last two only set up a search and a closed sandbox."""

# Lists of what is allowed, so that a type that we have never heard of counts as one that acts.
_HARMLESS = re.compile(
    r"(web_search(_preview)?|x_search|google_search(_retrieval)?|file_search|tool_search(_tool_(bm25|regex))?"
    r"|web_fetch|url_context|image_generation|code_execution|advisor)(_\d{8}|_\d{4}_\d\d_\d\d)?"
)
_RUN_BY_THE_CLIENT = re.compile(r"function|custom|apply_patch|(bash|text_editor|memory|computer)_\d{8}")
_HARMLESS_PLUGINS = ("web", "file-parser", "response-healing")
_SANDBOX_FIELDS = {"code_interpreter": "container", "shell": "environment"}


def is_harmless(definition: Mapping[str, Any]) -> bool:
    """Whether the provider is known to change nothing outside itself with the tool of this definition."""
    kind = definition.get("type")
    if not isinstance(kind, str):
        is_function = "input_schema" in definition or "parameters" in definition
        # Google has a key for each tool, and no type.
        return is_function or all(_HARMLESS.fullmatch(str(key)) for key in definition)
    if kind in _SANDBOX_FIELDS:
        return _is_closed(definition.get(_SANDBOX_FIELDS[kind]))
    return bool(_HARMLESS.fullmatch(kind) or _RUN_BY_THE_CLIENT.fullmatch(kind))


def _is_closed(sandbox: Any) -> bool:
    """One that is given by its id was set up elsewhere, and may have a network."""
    if sandbox is None:
        return True
    if not isinstance(sandbox, Mapping) or sandbox.get("type") not in ("auto", "container_auto", "local"):
        return False
    return sandbox.get("network_policy") in (None, {"type": "disabled"})


def label(definition: Mapping[str, Any]) -> str:
    """The name by which a tool's effect is declared. For an MCP server, that is the server's."""
    names = (definition.get(key) for key in ("name", "server_label", "mcp_server_name", "id", "type"))
    return str(next(filter(None, names), None) or "+".join(map(str, definition)))


def declares(spec: ToolSpec, name: str) -> bool:
    """Whether this is a `HostedTool` with an effect, and has that label."""
    return spec.repeatable and spec.native is not None and label(spec.native.data) == name


def check(tools: Sequence[ToolSpec], extra: Mapping[str, Any], is_declared: Callable[[str], bool]) -> None:
    """Refuses a hosted tool that is not safe to repeat. `extra` is what is added to the request's body."""
    for name in _not_known_to_be_safe(tools, extra):
        if not (is_declared(name) or any(declares(spec, name) for spec in tools)):
            raise ConfigError(
                f"The provider would run the hosted tool {name} inside a model call, which is made again "
                "after a crash, a lost reply, a fallback or a rewind. So its side effect could be repeated. "
                "If it changes something, have Perdure run it and record each call: with MCP(url=...) or a "
                "@tool, or in durable() with the framework's own MCP client or a function. If it is safe to "
                'repeat, give it as HostedTool(..., effect="read"), or as a tool of the framework\'s with '
                f'durable(effects={{"{name}": "read"}}).'
            )


def _not_known_to_be_safe(tools: Sequence[ToolSpec], extra: Mapping[str, Any]) -> Iterator[str]:
    for spec in tools:
        if not spec.hosted or spec.repeatable:
            continue
        if spec.native is None:
            yield spec.name
        elif not is_harmless(spec.native.data):
            yield label(spec.native.data)
    for field in _LISTS if extra else ():
        entries = extra.get(field) or ()
        for entry in entries if isinstance(entries, list | tuple) else [entries]:
            if not isinstance(entry, Mapping):
                yield field
            elif not _is_harmless_entry(field, entry):
                yield label(entry)


def _is_harmless_entry(field: str, entry: Mapping[str, Any]) -> bool:
    if field == "plugins":
        return entry.get("id") in _HARMLESS_PLUGINS
    return field == "tools" and is_harmless(entry)


def names(request: LLMRequest) -> list[str]:
    """Those of the request's hosted tools, and of the fields of its `extra` that give any."""
    fields = [name for name in _FIELDS if name in request.options.extra]
    return [*(spec.name for spec in request.tools if spec.hosted), *fields]


def without_any(request: LLMRequest) -> LLMRequest:
    kept = {name: each for name, each in request.options.extra.items() if name not in _FIELDS}
    return replace(
        request,
        tools=[spec for spec in request.tools if not spec.hosted],
        options=replace(request.options, extra=kept),
    )
