"""A function's signature and docstring as a JSON Schema, and as a check on arguments."""

import hashlib
import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from perdure.agents.values import explain
from perdure.kernel.agent.protocol import Context
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.tools.tool import LEAF, ToolContext

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def checked_identifier(name: str, what: str) -> str:
    """A name that every provider accepts for a tool."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(f"{what} is named {name!r}. Give it a name= of 1 to 64 letters, digits, _ or -.")
    return name


def portable(name: str) -> str:
    """A name that every provider accepts. A changed one gets a digest, so that two never become one."""
    if _NAME.fullmatch(name):
        return name
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return f"{plain[:57]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def annotations(fn: Callable[..., Any], what: str) -> dict[str, Any]:
    while isinstance(fn, partial):
        fn = fn.func
    target = fn if inspect.isroutine(fn) else type(fn).__call__
    try:
        return typing.get_type_hints(target, include_extras=True)
    except (NameError, TypeError) as error:
        raise ConfigError(
            f"{what} has an annotation that cannot be read ({error}). "
            "Define or import the type at the top of the module, before the function."
        ) from None


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    def __init__(self, fn: Callable[..., Any], what: str) -> None:
        self._what = what
        hints = annotations(fn, what)
        parameters = list(inspect.signature(fn).parameters.values())
        self.takes_context = bool(parameters) and _is_context(hints.get(parameters[0].name))
        if parameters and parameters[0].name == "ctx" and "ctx" not in hints:
            raise ConfigError(f"{what} would ask the model for `ctx`. Annotate it: `ctx: ToolContext`.")
        if parameters and hints.get(parameters[0].name) is Context:
            raise ConfigError(f"{what} takes a workflow's Context. {LEAF}")
        self.returns: Any = hints.get("return", Any)
        self.parameters = parameters[self.takes_context :]
        self.description, notes = _read_docstring(inspect.getdoc(getattr(fn, "func", fn)) or "")
        # Fields get neutral names, so that a parameter may be called `schema`, `json` or `_id`.
        fields: dict[str, Any] = {
            f"p{index}": self._field(parameter, hints.get(parameter.name, Any), notes.get(parameter.name))
            for index, parameter in enumerate(self.parameters)
        }
        try:
            self._model = self._build(fields)
            self.schema = self._model.model_json_schema(schema_generator=_Untitled)
        except PydanticUserError:
            raise self._no_schema(fields) from None
        del self.schema["title"]
        self._names = dict(zip(fields, (each.name for each in self.parameters), strict=True))

    @staticmethod
    def _build(fields: dict[str, Any]) -> type[BaseModel]:
        return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)

    def _field(self, parameter: inspect.Parameter, kind: Any, note: str | None) -> Any:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(
                f"{self._what} cannot be given a schema: {str(parameter).partition(':')[0]} cannot be "
                "passed by name. Name each parameter, or take a list or a dict."
            )
        if _is_context(kind):
            raise ConfigError(f"{self._what} takes a ToolContext as {parameter.name}. Make it the first.")
        named = Field(alias=parameter.name, description=note) if note else Field(alias=parameter.name)
        return Annotated[kind, named], ... if parameter.default is parameter.empty else parameter.default

    def _no_schema(self, fields: dict[str, Any]) -> ConfigError:
        culprit = "one of its parameters"
        for parameter, (name, field) in zip(self.parameters, fields.items(), strict=True):
            try:
                self._build({name: field}).model_json_schema()
            except PydanticUserError:
                culprit = f"its parameter {parameter.name}"
                break
        return ConfigError(
            f"{self._what} cannot be given a schema: {culprit} has a type that a model cannot write as JSON. "
            "Use JSON types, dataclasses or pydantic models, and pass services through ToolContext.deps."
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a plain call, by name, without those that are at their default."""
        try:
            bound = inspect.Signature(self.parameters).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidInput(f"{self._what} was called wrongly: {error}.") from None
        defaults = {each.name: each.default for each in self.parameters}
        return {name: value for name, value in bound.items() if not _same(value, defaults[name])}

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        for name in arguments:
            if name not in self.schema["properties"]:
                problem = f"it has no parameter {str(name)[:100]!r}"
                raise InvalidInput(f"{self._what} got wrong arguments: {problem}.")
        try:
            checked = self._model.__pydantic_validator__.validate_python(
                arguments, strict=False, by_alias=True, by_name=True
            )
        except ValidationError as error:
            raise InvalidInput(f"{self._what} got wrong arguments: {explain(error)}") from None
        return {self._names[field]: value for field, value in vars(checked).items()}


def _same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and (value == default) is True


def _is_context(kind: Any) -> bool:
    return (typing.get_origin(kind) or kind) is ToolContext


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and what is said of each parameter."""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {each.arg_name: each.description for each in parsed.params if each.description}
    if not notes:
        return text, {}
    returns = (
        f"Returns: {parsed.returns.description}" if parsed.returns and parsed.returns.description else ""
    )
    return "\n\n".join(filter(None, [(parsed.description or "").strip(), returns])), notes
