"""A run's input, from the JSON that a caller sent."""

import base64
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.arriving import from_json
from perdure.kernel.core.content import File, Image
from perdure.kernel.core.decimals import as_floats
from perdure.kernel.core.errors import InvalidInput
from perdure.serving.gateway.access import CallerScope


def input_for(scope: CallerScope, name: str, input: Any) -> Any:
    agent = scope.internals.agents.get(name)
    is_untyped = isinstance(agent, Agent) and not agent.input.is_typed
    if isinstance(input, list) and (agent is None or is_untyped):
        input = [_block(part) for part in input]
    return as_floats(input) if is_untyped else from_json(input)


def _block(part: Any) -> Any:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "file" as kind, "data": str(encoded), "media_type": str(media_type)}:
            try:
                data = base64.b64decode(encoded, validate=True)
            except ValueError:
                raise InvalidInput(f"The data of the {kind} is not base64. Encode it.") from None
            block = Image if kind == "image" else File
            return block(data, media_type, str(part.get("name", "")))
    return part
