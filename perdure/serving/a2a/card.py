"""The card by which a client learns what an agent is for, and how to call it."""

import json
from importlib.metadata import version

from perdure.capabilities.a2a.parts import DEDUPLICATES, JSON
from perdure.serving.gateway.views import Json

_TEXT = "text/plain"


def card(agent: Json, url: str) -> Json:
    """It shows nothing of the agent's instructions, tools or models."""
    name = agent["name"]
    description = agent["description"] or f"The agent {name}."
    schema = agent["input"]
    is_typed = schema not in (None, {}, {"type": "string"})
    # A2A has no field for a schema, and a client's model reads the description.
    how = f"\n\nSend one value that fits this JSON Schema: {json.dumps(schema)}" if is_typed else ""
    promise = {"uri": DEDUPLICATES, "description": "A message that is sent twice takes effect once."}
    return {
        "name": name,
        "description": description,
        "version": version("perdure"),
        "supportedInterfaces": [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
        "capabilities": {"streaming": True, "pushNotifications": False, "extensions": [promise]},
        "securitySchemes": {"token": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"token": {"list": []}}}],
        "defaultInputModes": [JSON, _TEXT] if is_typed else [_TEXT, JSON, "*/*"],
        "defaultOutputModes": [_TEXT, JSON],
        "skills": [{"id": name, "name": name, "description": description + how, "tags": [name]}],
    }
