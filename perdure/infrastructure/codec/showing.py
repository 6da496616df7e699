"""Values as strict JSON data, for people and models to read."""

import base64
import dataclasses
import math
from collections import deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from perdure.infrastructure.codec import objects
from perdure.infrastructure.codec.packing import LONGEST_INT, canonical
from perdure.infrastructure.codec.unpacking import BLOCKS
from perdure.kernel.storage.codec import StoredObject


def plain(value: Any) -> Any:
    match value:
        case Enum():
            return plain(value.value)
        case None | bool() | str():
            return value
        case int():
            return value if abs(value) < LONGEST_INT else hex(value)
        case float():
            return value if math.isfinite(value) else repr(value)
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case Mapping():
            return {str(plain(key)): plain(item) for key, item in value.items()}
        case list() | tuple() | deque():
            return [plain(item) for item in value]
        case set() | frozenset():
            return sorted(map(plain, value), key=canonical)
        case BaseModel():
            return plain(objects.view(value))
        case StoredObject():
            return plain(value.view)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = plain(objects.view(value))
        return {"type": BLOCKS[type(value)], **fields} if type(value) in BLOCKS else fields
    if (native := objects.native(value)) is not value:
        return plain(native)
    return to_jsonable_python(value, fallback=str)
