"""Carries numbers that a float would round through libraries that have only floats, as marked text.

The SDKs of MCP and A2A read a request for themselves, and `json.dumps` cannot write a `Decimal`.
"""

import json
import re
import secrets
from decimal import Decimal
from typing import Any

from perdure.kernel.core.decimals import Rounded, read_float, replaced
from perdure.kernel.storage.codec import Form, StoredObject, visible

_MARK = f"number-{secrets.token_hex(8)}:"
"""It never leaves the process, so nobody's text is taken for a number."""

_USERS_DATA = ("arguments", "content", "data")
"""The keys under which MCP has a call's arguments and a form's fields, and A2A a data part."""


def marked(message: Any) -> Any:
    """A message for an SDK. The protocol's own numbers stay numbers."""
    if isinstance(message, list):
        return list(map(marked, message))
    if not isinstance(message, dict):
        return message
    return {
        key: replaced(item, Rounded, _as_text) if key in _USERS_DATA else marked(item)
        for key, item in message.items()
    }


def _as_text(number: Rounded) -> str:
    return _MARK + number.written


def unmarked(data: Any) -> Any:
    """Data from an SDK, as `read_json` would have given it."""
    return replaced(data, str, _as_number)


def _as_number(text: str) -> str | float:
    return read_float(text.removeprefix(_MARK)) if text.startswith(_MARK) else text


def written(data: Any) -> str:
    """JSON in which what a person has typed has all of its digits."""

    def exact(value: Any) -> Any:
        if isinstance(value, Decimal):
            return f"{_MARK}{value}"
        if isinstance(value, StoredObject):
            return value.state if value.form is Form.JSON else visible(value)
        raise TypeError(f"A {type(value).__name__} cannot be sent as JSON.")

    return re.sub(f'"{_MARK}([^"]+)"', r"\1", json.dumps(data, default=exact))
