"""An agent's answer, as the type that it promised."""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from perdure.agents.annotations import check_storable, for_pydantic, type_name
from perdure.agents.arriving import read_json
from perdure.agents.values import check_booleans, explain
from perdure.kernel.core.content import ChatMessage, Text
from perdure.kernel.core.decimals import unrounded
from perdure.kernel.core.errors import ConfigError, InvalidInput

_FENCED = re.compile(r"```(?:json)?[ \t]*\n(.*)\n[ \t]*```", re.DOTALL)


class OutputFormat:
    """Asks a model for an answer of one type, and parses it.

    Providers want an object, so any other type is asked for as `{"value": ...}`.
    """

    def __init__(self, kind: Any, what: str) -> None:
        self.schema: dict[str, Any] | None = None
        self.instructions = ""
        self.wrapped = False
        self._kind = kind
        if kind is str:
            return
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(for_pydantic(kind))
            schema = self._adapter.json_schema()
        except PydanticUserError:
            raise ConfigError(
                f"{what} has output={type_name(kind)}, which a model cannot write as JSON. "
                "Use JSON types, dataclasses or pydantic models."
            ) from None
        check_storable(kind, f"{what}'s output")
        self.wrapped = schema.get("type") != "object"
        if self.wrapped:
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {"type": "object", "properties": {"value": schema}, "required": ["value"], **shared}
        self.schema = schema
        self.instructions = f"Give your final answer as JSON alone, in this schema: {json.dumps(schema)}"

    def parse(self, answer: ChatMessage) -> Any:
        """The answer as the output type. Raises `InvalidInput`, with a message for the model."""
        if self.schema is None:
            return answer.text
        texts = [block.text for block in answer.blocks if isinstance(block, Text)]
        if len(texts) > 1:  # some models put a remark in a block before the answer
            with suppress(InvalidInput):
                return self._validate(texts[-1])
        return self._validate(answer.text)

    def _validate(self, text: str) -> Any:
        if fenced := _FENCED.search(text) if not text.lstrip().startswith(("{", "[", '"')) else None:
            text = fenced[1]
        try:
            data = self._read(text)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"The answer is not JSON: {error}.") from None
        check_booleans(data, self._kind, "The answer")
        try:
            return self._adapter.validate_json(json.dumps(data))
        except ValidationError as error:
            raise InvalidInput(f"The answer does not fit the schema: {explain(error)}") from None

    def _read(self, text: str) -> Any:
        """The answer's data, without its wrapper, and with its long numbers safe from rounding."""
        data = read_json(text)
        if self.wrapped and not (isinstance(data, dict) and list(data) == ["value"]):
            data = {"value": data}
        exact = unrounded(data, self.schema or {})
        return exact["value"] if self.wrapped else exact
