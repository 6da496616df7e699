"""Amounts keep their digits on the way in, and are compared by their value.

JSON is read into floats, which hold about 15 digits. A longer number would reach a `Decimal` rounded. So JSON
that may hold an amount is read with `read_float`, which keeps such a number as it was written. What takes it
then decides what it is: an annotation does in `agents.arriving`, and a JSON Schema in `unrounded`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

from perdure.kernel.core.schemas import Schema, alternatives, keyword, of_field, of_item

_MAX_ZEROS = 100
"""This keeps 1e999999999 from being written out."""

PATTERN = r"^[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?$"
"""That of a `Decimal`'s text. Only a pattern tells its schema from that of `float | str`."""
_PYDANTICS_PATTERN = r"^(?!^[-+.]*$)"
"""How the pattern begins in those versions of pydantic that give one."""


# Reading.


@dataclass(frozen=True, eq=False, repr=False)
class Rounded(float):
    """A float that is not the number that was written."""

    written: str


def read_float(text: str) -> float:
    """The `parse_float` of `json.loads`."""
    number = float(text)
    with suppress(ArithmeticError):  # an exponent that not even a `Decimal` holds
        if repr(number) != text and Decimal(repr(number)) != Decimal(text):
            return Rounded(text)
    return number


def has_rounded(data: Any) -> bool:
    unseen = [data]
    while unseen:
        value = unseen.pop()
        if isinstance(value, Rounded):
            return True
        if isinstance(value, dict | list):
            unseen += value.values() if isinstance(value, dict) else value
    return False


def replaced(data: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of JSON data, with each value of this kind changed."""
    if isinstance(data, dict):
        return {name: replaced(item, kind, change) for name, item in data.items()}
    if isinstance(data, list):
        return [replaced(item, kind, change) for item in data]
    return change(data) if isinstance(data, kind) else data


def as_floats(data: Any) -> Any:
    """The data for a place that has no `Decimal`."""
    return replaced(data, Rounded, float) if has_rounded(data) else data


def unrounded(data: Any, schema: Schema) -> Any:
    """The data, with each rounded number as text where the schema takes that too, as a `Decimal`'s does."""

    def kept(value: Any, options: list[Schema]) -> Any:
        if isinstance(value, Rounded):
            return value.written if _takes_number_or_text(options) else float(value)
        return value

    return _changed(data, [schema], schema, kept) if has_rounded(data) else data


def _takes_number_or_text(options: list[Schema]) -> bool:
    kinds = [each.get("type") for each in options if not each.keys() & {"enum", "const", "format"}]
    return "number" in kinds and "string" in kinds


# Comparing.


def by_value(number: Decimal) -> Decimal:
    """One spelling for all equal numbers, such as 100.1 and 100.10."""
    if not number.is_finite():
        return number
    if not number:
        return Decimal(0)
    exact = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
    shortest = number.normalize(exact)
    has_zeros = 0 < int(shortest.as_tuple().exponent) <= _MAX_ZEROS
    return shortest.quantize(Decimal(1), context=exact) if has_zeros else shortest


def amounts_by_schema(data: Any, schema: Schema) -> Any:
    """JSON data for comparing, in which 100.1 and "100.10" are the same where the schema has a `Decimal`."""

    def amount(value: Any, options: list[Schema]) -> Any:
        if type(value) in (int, float, str) and _is_decimal(options):
            with suppress(ArithmeticError):  # validation will refuse it
                return by_value(Decimal(str(value)))
        return value

    return _changed(data, [schema], schema, amount)


def _is_decimal(options: list[Schema]) -> bool:
    """Whether any text in this place becomes a `Decimal`. Elsewhere "1.10" may be a version or a code."""
    patterns = [keyword(each, "pattern", str) for each in options if each.get("type", "string") == "string"]
    return bool(patterns) and all(each == PATTERN or each.startswith(_PYDANTICS_PATTERN) for each in patterns)


def amounts_by_validation(data: Any, schema: Schema, validate: Callable[[], Any]) -> Any:
    """As `amounts_by_schema`, for another framework's tool. Only its validation shows what is a `Decimal`."""
    places: list[bool] = []
    _changed(data, [schema], schema, lambda _, options: places.append(_takes_number_or_text(options)))
    if any(places):
        with suppress(Exception):  # the call will fail for that
            return _amounts_like(data, validate())
    return data


def _amounts_like(data: Any, valid: Any) -> Any:
    if isinstance(valid, Decimal):
        return by_value(valid)
    if isinstance(data, list) and isinstance(valid, list | tuple) and len(data) == len(valid):
        return list(map(_amounts_like, data, valid))
    if not isinstance(data, dict):
        return data
    if not isinstance(valid, Mapping):
        return {name: _amounts_like(item, getattr(valid, name, None)) for name, item in data.items()}
    if len(valid) == 1 and not data.keys() & valid.keys():  # the arguments are the fields of one parameter
        return _amounts_like(data, *valid.values())
    return {name: _amounts_like(item, valid.get(name)) for name, item in data.items()}


def _changed(
    data: Any, schemas: Sequence[Any], root: Schema, change: Callable[[Any, list[Schema]], Any]
) -> Any:
    """A copy of the data. `change` gets each scalar, and all that the schema allows in its place."""
    options = alternatives(schemas, root)
    if isinstance(data, dict):
        return {
            name: _changed(item, [of_field(each, name) for each in options], root, change)
            for name, item in data.items()
        }
    if isinstance(data, list):
        return [
            _changed(item, [of_item(each, index) for each in options], root, change)
            for index, item in enumerate(data)
        ]
    return change(data, options)
