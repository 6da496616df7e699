"""What an agent takes as its input. A model is shown text and blocks as they are, and the rest as JSON."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter

from perdure.agents import values
from perdure.agents.annotations import check_storable, for_pydantic, type_name
from perdure.agents.content import is_content
from perdure.kernel.core.content import ChatMessage
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.storage.codec import visible


class InputFormat:
    """Checks an agent's input. With `kind` left as `str`, it may be any text, blocks or record."""

    def __init__(self, kind: Any, agent: str) -> None:
        self._kind = kind
        self._agent = agent
        self.is_typed = kind is not str
        if self.is_typed:
            _check_type(kind, f"Agent {agent}")

    def admit(self, input: Any) -> Any:
        if self.is_typed:
            what = f"The input of agent {self._agent}"
            values.check_booleans(input, self._kind, what)
            return values.validate(input, self._kind, what)
        input = visible(input)
        shown = input.root if isinstance(input, RootModel) else input
        if not (shown is None or is_content(shown) or _is_record(shown)):
            if isinstance(shown, list):
                raise InvalidInput(
                    f"Agent {self._agent} got a list as input, which may hold only strings and blocks "
                    "such as Image(...). Put other values in a dict, or give the agent a type as input=."
                )
            raise InvalidInput(
                f"Agent {self._agent} got a {type(shown).__name__} as input. Give a string, a dict, "
                "a dataclass, a pydantic model, or a list of strings and blocks such as Image(...)."
            )
        return input


def _is_record(value: Any) -> bool:
    if dataclasses.is_dataclass(type(value)):
        return not isinstance(value, ChatMessage)  # whoever gives one does not mean it as JSON
    return isinstance(value, Mapping | BaseModel)


def _check_type(kind: Any, what: str) -> None:
    """The model is shown the input as it was given, and plain JSON does not say what in it is secret."""
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(for_pydantic(kind))
        taken = dict(_fields(adapter.json_schema(by_alias=False)))
        shown = dict(_fields(adapter.json_schema(by_alias=False, mode="serialization")))
    except PydanticUserError:
        raise ConfigError(
            f"{what} has input={type_name(kind)}, which cannot be given as JSON. "
            "Use JSON types, dataclasses or pydantic models."
        ) from None
    check_storable(kind, f"{what}'s input")
    for name, schema in taken.items():
        if name not in shown or any(each.get("writeOnly") is True for each in _objects(schema)):
            raise ConfigError(
                f"{what} has input={type_name(kind)}, whose field {name} is secret or excluded. "
                "Given as JSON, it would be shown to the model. "
                "Take the field out, or leave input= out and pass an instance."
            )


def _fields(schema: Any) -> Iterator[tuple[str, Any]]:
    """Each field of a JSON Schema at any depth, as `Class.name` and its own schema."""
    for each in _objects(schema):
        if each.get("type") == "object":
            for name, field in each.get("properties", {}).items():
                yield f"{each.get('title')}.{name}", field


def _objects(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict):
        yield data
        data = list(data.values())
    if isinstance(data, list):
        for each in data:
            yield from _objects(each)
