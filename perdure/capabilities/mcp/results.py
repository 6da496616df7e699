"""A call's result as a value, without secrets, and with nothing lost or said twice."""

import base64
import json
from collections.abc import Iterator, Sequence
from typing import Any

from perdure.agents.json_schema import children
from perdure.capabilities.mcp import meta
from perdure.capabilities.mcp.failures import reported_failure
from perdure.capabilities.mcp.server import Server
from perdure.capabilities.remotes import attachment
from perdure.kernel.core.content import File, Image, Text
from perdure.kernel.core.errors import OutcomeUnknown
from perdure.kernel.tools.pending import RemoteTaskFailed

_UNMISTAKABLE = 32
"""Base64 of this length does not occur in other text by chance."""


def value_of(server: Server, result: Any) -> Any:
    """`result` is the SDK's `CallToolResult`. Raises the error that it reports, if any."""
    marks = result.meta or {}
    if meta.UNFINISHED in marks:  # as from behind a proxy that has no tasks
        raise OutcomeUnknown(reason_in(server, result))
    if meta.FAILED in marks:  # other arguments would not undo what the run has done
        raise RemoteTaskFailed(reason_in(server, result))
    if result.is_error:
        raise reported_failure(reason_in(server, result))
    attached = [encoded for block in result.content if (encoded := _encoded(block))]
    parts = [_part(server, block, attached) for block in result.content]
    return _value(parts, _cleaned(server, result.structured_content, attached))


def reason_in(server: Server, result: Any) -> str:
    """The words of a result that is no value."""
    parts = [_part(server, block) for block in result.content]
    words = "\n".join(part.text for part in parts if isinstance(part, Text))
    return server.masked(words, every=True) or "The server gave no reason."


def _cleaned(server: Server, data: Any, attached: Sequence[str]) -> Any:
    """The data without secrets, and without a second copy, in base64, of what is `attached`."""
    if isinstance(data, dict):
        return {server.masked(key): _cleaned(server, value, attached) for key, value in data.items()}
    if isinstance(data, list):
        return [_cleaned(server, each, attached) for each in data]
    if not isinstance(data, str):
        return data
    for encoded in attached:
        if data == encoded or len(encoded) >= _UNMISTAKABLE:
            data = data.replace(encoded, "(attached)")
    return server.masked(data)


def _part(server: Server, block: Any, attached: Sequence[str] = ()) -> Text | Image | File:
    item = getattr(block, "resource", block)
    if hasattr(item, "text"):
        return Text(_cleaned(server, item.text, attached))
    if block.type == "resource_link":
        return Text(server.masked(f"Resource {block.name}: {block.uri}"))
    try:
        return attachment(base64.b64decode(_encoded(block)), item.mime_type)
    except ValueError:
        return Text(f"(The server sent {item.mime_type or 'a file'} that is not valid base64.)")


def _encoded(block: Any) -> str:
    """The base64 of an image, a sound or a file. Other blocks have none."""
    item = getattr(block, "resource", block)
    return str(getattr(item, "blob", None) or getattr(item, "data", ""))


def _value(parts: list[Text | Image | File], data: Any) -> Any:
    """A result's blocks and structured data as one value, in which nothing is lost or said twice."""
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) < len(parts):
        if data is None or any(_parsed(each) == data for each in texts):
            return parts
        return [*parts, Text(json.dumps(data, ensure_ascii=False))]
    text = "\n".join(texts)
    if data is None or (isinstance(data, dict) and list(data.values()) == [text]):
        return text
    held = set(map(_canonical, _values_in(data))) if texts else set()
    new = [each for each in texts if each.strip() and held.isdisjoint(map(_canonical, (each, _parsed(each))))]
    if new:
        # One more key leaves the data where a workflow or a script looks for it.
        fields = data if isinstance(data, dict) and "_text" not in data else {"result": data}
        return {"_text": "\n".join(new), **fields}
    # The official SDK wraps whatever is not an object like this.
    return data["result"] if isinstance(data, dict) and list(data) == ["result"] else data


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _values_in(data: Any) -> Iterator[Any]:
    yield data
    for child in children(data):
        yield from _values_in(child)
