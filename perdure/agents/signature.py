"""A function's signature and docstring as a JSON Schema, and as a check on arguments."""

import hashlib
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, Json, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from perdure.agents import values
from perdure.agents.annotations import bare, for_pydantic, has_fields, members
from perdure.agents.arriving import OWN_DECODERS, prepared, read_json
from perdure.agents.editing import Editing
from perdure.agents.values import SCALARS, explain
from perdure.kernel.agent.protocol import Context
from perdure.kernel.core.decimals import amounts_by_schema, unrounded
from perdure.kernel.core.errors import ConfigError, InvalidInput, Unstorable
from perdure.kernel.storage.codec import ObjectCodec, holds_objects, visible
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
    # With the underscore and six digits, that makes the 64 characters that providers allow.
    return f"{plain[:57]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def unbound(fn: Callable[..., Any]) -> Callable[..., Any]:
    """What a `partial` calls in the end."""
    while isinstance(fn, partial):
        fn = fn.func
    return fn


def _open_parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """Python lets a caller replace the keywords that a `partial` binds. A model must not."""
    parameters = dict(inspect.signature(fn).parameters)
    fn = inspect.unwrap(fn, stop=lambda each: isinstance(each, partial))
    while isinstance(fn, partial):
        for name in fn.keywords:
            parameters.pop(name, None)
        fn = fn.func
    return list(parameters.values())


def docstring(fn: Callable[..., Any]) -> str:
    own = vars(fn).get("__doc__") if isinstance(fn, partial) else None
    fn = unbound(fn)
    of_call = None if inspect.isroutine(fn) else type(fn).__call__.__doc__
    return inspect.cleandoc(own or of_call or inspect.getdoc(fn) or "")


def annotations(fn: Callable[..., Any], what: str) -> dict[str, Any]:
    fn = unbound(inspect.unwrap(unbound(fn)))
    target = fn if inspect.isroutine(fn) else type(fn).__call__
    try:
        return typing.get_type_hints(target, include_extras=True)
    except (NameError, TypeError) as error:
        raise ConfigError(
            f"{what} has an annotation that cannot be read ({error}). "
            "Define or import the type at the top of the module, before the function."
        ) from None


def takes_context(parameters: Sequence[inspect.Parameter], hints: Mapping[str, Any], what: str) -> bool:
    """Whether the first parameter is a `ToolContext`."""
    if not parameters:
        return False
    first = parameters[0].name
    if first == "ctx" and first not in hints:
        raise ConfigError(f"{what} would ask the model for `ctx`. Annotate it: `ctx: ToolContext`.")
    if hints.get(first) is Context:
        raise ConfigError(f"{what} takes a workflow's Context. {LEAF}")
    return _is_context(hints.get(first))


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _UntitledForm(_Untitled, values.FormSchema):
    pass


class Signature:
    """A tool's parameters. Gives their schema, and validates, records and restores their values."""

    def __init__(self, fn: Callable[..., Any], what: str) -> None:
        self._what = what
        hints = annotations(fn, what)
        parameters = _open_parameters(fn)
        self.takes_context = takes_context(parameters, hints, what)
        self.returns: Any = hints.get("return", Any)
        self.parameters = parameters[self.takes_context :]
        self.names = [each.name for each in self.parameters]
        self.description, notes = _read_docstring(docstring(fn))
        self._types = {each.name: hints.get(each.name, Any) for each in self.parameters}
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
        self._fields = fields
        self._names = dict(zip(fields, self._types, strict=True))
        self._info = {name: self._model.__pydantic_fields__[field] for field, name in self._names.items()}
        self._generated = [
            name for name, info in self._info.items() if info.default_factory or info.validate_default
        ]
        self._scalars = {
            name: bare(kind)
            for name, kind in self._types.items()
            if type(bare(kind)) is type and bare(kind) in SCALARS
        }
        """The commonest parameters, whose values are stored as they are."""
        self._structured = {name for name, info in self._info.items() if _is_structured(info)}

    @cached_property
    def form_schema(self) -> dict[str, Any]:
        """`schema`, in which a `Decimal` can be told from `float | str`, as a form must."""
        schema = self._model.model_json_schema(schema_generator=_UntitledForm)
        del schema["title"]
        return schema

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
        note = note or _annotated_note(kind)
        kind = for_pydantic(kind)
        named = Field(alias=parameter.name, description=note) if note else Field(alias=parameter.name)
        return Annotated[kind, named], ... if parameter.default is parameter.empty else parameter.default

    def _no_schema(self, fields: dict[str, Any]) -> ConfigError:
        culprit = "one of its parameters"
        for parameter, (name, field) in zip(self.parameters, fields.items(), strict=True):
            try:
                self._build({name: field}).model_json_schema()
            except PydanticUserError as error:
                culprit = f"its parameter {parameter.name}"
                if error.code == "typed-dict-version":
                    return ConfigError(
                        f"{self._what} cannot be given a schema: {culprit} has a typing.TypedDict inside a "
                        "class. Before Python 3.12, import TypedDict from typing_extensions."
                    )
                if standard := _standard_type(self._types[parameter.name]):
                    return ConfigError(
                        f"{self._what} cannot be given a schema: {culprit} has a type that a model cannot "
                        f"write as JSON. Annotate it with {standard.__name__}, and convert it inside."
                    )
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

    def decoded(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments that are JSON, with bytes in place of base64."""
        try:
            return {
                name: prepared(value, self._types.get(name, Any), is_json=True)
                for name, value in arguments.items()
            }
        except InvalidInput as error:
            raise self._wrong(str(error)) from None

    def with_amounts(self, arguments: Mapping[str, Any]) -> Any:
        """Arguments that are not validated yet, with each that is for a `Decimal` as its value."""
        return amounts_by_schema(arguments, self.form_schema)

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Validate new arguments, and give the value of every parameter."""
        self._check_names(arguments)
        model = self._model
        if self._structured or not SCALARS.issuperset(map(type, arguments.values())):
            arguments = {name: self._prepared(name, value) for name, value in arguments.items()}
            if values.holds_instances(arguments):
                model = self._model_for_instances
        try:
            checked = model.__pydantic_validator__.validate_python(
                arguments, strict=False, by_alias=True, by_name=True
            )
        except ValidationError as error:
            raise self._wrong(explain(error)) from None
        return {self._names[field]: value for field, value in vars(checked).items()}

    def fix(self, arguments: Mapping[str, Any], codec: ObjectCodec) -> dict[str, Any]:
        """Validate the arguments, and give what is to be recorded: they and the generated defaults."""
        for name, given in arguments.items():
            if type(given) is not self._scalars.get(name):
                kind = self._types.get(name, Any)
                values.check_booleans(self._parsed(name, given), kind, f"The argument {name}")
        valid = self.validate(arguments)
        fixed = {name: self._fixed(name, given, valid[name], codec) for name, given in arguments.items()}
        for name in self._generated:
            if name not in fixed:
                with suppress(Unstorable):  # such as a client, which is made anew each time
                    fixed[name] = self._fixed(name, valid[name], valid[name], codec)
        return fixed

    def _fixed(self, name: str, given: Any, valid: Any, codec: ObjectCodec) -> Any:
        if type(valid) is self._scalars.get(name):
            return valid
        return values.fixed(given, valid, self._types[name], codec, f"The argument {name}")

    def fix_edit(
        self, fixed: Mapping[str, Any], edited: Mapping[str, Any], codec: ObjectCodec
    ) -> dict[str, Any]:
        """Like `fix`, for a person's edit of `fixed`. What they left as it was is not validated again."""
        self._check_names(edited)
        editing = Editing(codec)
        result = dict(fixed)
        for name, edit in edited.items():
            if name in fixed and editing.is_unchanged(fixed[name], edit):
                continue
            after = self._fixed(name, edit, self._validate_one(name, edit), codec)
            merged = editing.merged(fixed[name], edit, after) if name in fixed else after
            # Storing it again renews its view, and the computed fields in that.
            result[name] = self._fixed(name, edit, self._restored(name, merged), codec)
        return result

    def _validate_one(self, name: str, value: Any) -> Any:
        [field] = [field for field, each in self._names.items() if each == name]
        kind, default = self._fields[field]
        model = self._build({field: (values.accepting_instances(kind), default)})
        try:
            checked = model.model_validate({name: self._prepared(name, value)}, strict=False, by_name=True)
        except ValidationError as error:
            raise self._wrong(explain(error)) from None
        return getattr(checked, field)

    def restore(self, fixed: Mapping[str, Any]) -> dict[str, Any]:
        """Every parameter's value, for arguments that `fix` gave. Each caller gets objects of its own."""
        self._check_names(fixed)
        restored = {}
        for name, info in self._info.items():
            if name in fixed:
                restored[name] = self._restored(name, fixed[name])
            elif info.is_required():
                raise self._wrong(f"{name}: Field required.")
            else:
                restored[name] = info.get_default(call_default_factory=True, validated_data=restored)
        return restored

    def _restored(self, name: str, value: Any) -> Any:
        if type(value) is self._scalars.get(name):
            return value
        return values.restore(value, self._info[name].rebuild_annotation(), f"The argument {name}")

    def _check_names(self, arguments: Mapping[str, Any]) -> None:
        for name in arguments:
            if name not in self._types:
                raise self._wrong(f"it has no parameter {str(name)[:100]!r}.")

    def _prepared(self, name: str, value: Any) -> Any:
        if holds_objects(value):
            try:
                return prepared(value, self._types[name])
            except InvalidInput as error:
                raise self._wrong(f"{name}: {error}") from None
        return visible(self._parsed(name, value))  # a copy, as validators may change what they are given

    def _parsed(self, name: str, value: Any) -> Any:
        """Models often send a list or an object as a string of JSON."""
        if name in self._structured and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                return unrounded({name: read_json(value)}, self.schema)[name]
        return value

    @cached_property
    def _model_for_instances(self) -> type[BaseModel]:
        fields = {
            name: (values.accepting_instances(kind), default)
            for name, (kind, default) in self._fields.items()
        }
        return self._build(fields)

    def _wrong(self, problem: str) -> InvalidInput:
        return InvalidInput(f"{self._what} got wrong arguments: {problem}")


def _standard_type(kind: Any) -> type | None:
    """The type of the standard library to use in place of a subclass, such as pandas' `Timestamp`."""
    for member in members(kind):
        if isinstance(member, type) and member.__module__ != "datetime":
            for standard in (datetime, timedelta):
                if issubclass(member, standard):
                    return standard
        if inner := next(filter(None, map(_standard_type, typing.get_args(member))), None):
            return inner
    return None


def _annotated_note(kind: Any) -> str | None:
    """The text in `Annotated[str, "The city"]`, or in a `Doc` there."""
    metadata = kind.__metadata__ if typing.get_origin(kind) is Annotated else ()
    for each in metadata:
        if isinstance(note := getattr(each, "documentation", each), str):
            return note
    notes = map(_annotated_note, typing.get_args(kind)) if len(members(kind)) > 1 else ()
    return next(filter(None, notes), None)


def _is_structured(info: FieldInfo) -> bool:
    """Whether a parameter takes a list or an object, and would make nothing of a string."""
    if any(isinstance(each, (*OWN_DECODERS, Json)) for each in info.metadata):  # type: ignore[misc]
        return False
    classes = [typing.get_origin(each) or each for each in members(info.annotation)]
    if not all(
        isinstance(cls, type) and cls is not Any and not issubclass(cls, str | bytes) for cls in classes
    ):
        return False
    return any(has_fields(cls) or issubclass(cls, Iterable) for cls in classes)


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
