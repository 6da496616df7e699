"""The parameters of a tool that has a JSON Schema in place of annotations. Its arguments are JSON data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from perdure.agents.booleans import check_numbers
from perdure.agents.json_schema import as_json, validated, validator
from perdure.agents.signature import annotations, docstring, takes_context
from perdure.agents.values import explain
from perdure.kernel.core.decimals import amounts_by_schema, amounts_by_validation
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.storage.codec import ObjectCodec, visible

Parse = Callable[[dict[str, Any]], Mapping[str, Any]]
"""Another framework's validation: gives the value that its function would get for each argument."""

_ADD_PROPERTIES = ("patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if")


class SchemaSignature:
    """Does for such a tool what `Signature` does for an annotated one."""

    def __init__(
        self, fn: Callable[..., Any], schema: Mapping[str, Any], what: str, parse: Parse | None = None
    ) -> None:
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise ConfigError(f'{what} needs a schema= that is a dict with "type": "object".')
        self._what = what
        self._parse = parse
        self.schema = {"type": "object", **deepcopy(dict(schema))}
        try:
            self._validator = None if parse else validator(self.schema)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"{what} has a schema that cannot be used: {reason}") from None
        hints = annotations(fn, what)
        self.takes_context = takes_context(list(inspect.signature(fn).parameters.values()), hints, what)
        self.returns: Any = hints.get("return", Any)
        self.description = str(schema.get("description") or docstring(fn))
        self.names: list[str] = list(schema.get("properties", ()))
        self._bound = _bound_keywords(fn)
        # JSON Schema lets unlisted properties through. They could reach a parameter that the schema hides.
        self._is_closed = (
            "properties" in schema
            and schema.get("additionalProperties", False) is False
            and not any(keyword in schema for keyword in _ADD_PROPERTIES)
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if args:
            raise InvalidInput(f"{self._what} takes its arguments by name.")
        return dict(kwargs)

    def decoded(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return dict(arguments)

    def with_amounts(self, arguments: Mapping[str, Any]) -> Any:
        if self._parse:
            return amounts_by_validation(arguments, self.schema, partial(self.typed, arguments))
        return amounts_by_schema(arguments, self.schema)

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        plain = self.restore(arguments)
        return {**plain, **self._checked(arguments)}

    def fix(self, arguments: Mapping[str, Any], codec: ObjectCodec) -> dict[str, Any]:
        """Validate the arguments, and give what is to be recorded. A secret among them stays one."""
        return {**arguments, **self._checked(arguments)}

    def fix_edit(
        self, fixed: Mapping[str, Any], edited: Mapping[str, Any], codec: ObjectCodec
    ) -> dict[str, Any]:
        shown = codec.plain(dict(fixed))
        changed = {name: each for name, each in edited.items() if name not in shown or shown[name] != each}
        return self.fix({**fixed, **changed}, codec)

    def restore(self, fixed: Mapping[str, Any]) -> dict[str, Any]:
        return as_json(visible(dict(fixed)))

    def typed(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Valid arguments as the function gets them, so that a rule can compare one with an enum, say."""
        if not self._parse:
            return arguments
        values = self._parse(deepcopy(self.restore(arguments)))
        return {name: values.get(name, each) for name, each in arguments.items()}

    def _checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `InvalidInput`, or gives the arguments that validation adds or changes."""
        for name in arguments:
            if name in self._bound or (self._is_closed and name not in self.names):
                raise self._wrong(f"it has no parameter {str(name)[:100]!r}.")
        try:
            if self._parse:
                return self._parsed(self._parse, self.restore(arguments))
            validated(visible(dict(arguments)), self._validator)
        except ValidationError as error:
            raise self._wrong(explain(error)) from None
        except InvalidInput as error:
            raise self._wrong(str(error)) from None
        return {}

    def _parsed(self, parse: Parse, given: dict[str, Any]) -> dict[str, Any]:
        """Defaults and conversions, so that a policy, an approver and every attempt see the same values.

        The framework validates again at the call. So a value is kept only if that would leave it as it is.
        """
        check_numbers(given, self.schema, "The call")
        values = parse(deepcopy(given))
        changes = {}
        for name in filter(values.__contains__, self.names):
            with suppress(ValueError, TypeError):
                data = to_jsonable_python(values[name])
                is_new = name not in given or data != given[name]
                if is_new and parse(deepcopy({**given, name: data}))[name] == values[name]:
                    changes[name] = data
        return changes

    def _wrong(self, problem: str) -> InvalidInput:
        return InvalidInput(f"{self._what} got wrong arguments: {problem}")


def _bound_keywords(fn: Callable[..., Any]) -> set[str]:
    """Python lets a caller replace the keywords that a `partial` binds. A model must not."""
    return {*fn.keywords, *_bound_keywords(fn.func)} if isinstance(fn, partial) else set()
