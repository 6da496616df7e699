"""Amounts keep their digits on the way in, and are compared by their value.

JSON is read into floats, which hold about 15 digits. A longer number would reach a `Decimal` rounded. So it
is passed on as text wherever the schema takes text too, as that of a `Decimal` does.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

from perdure.kernel.core.schemas import Schema, alternatives, of_field, of_item

_MAX_ZEROS = 100
"""This keeps 1e999999999 from being written out."""

_AMOUNT = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
"""`float | str` has the same schema as `Decimal`. There, text such as "007" or "1e5" is a code."""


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


@dataclass(frozen=True, eq=False, repr=False)
class _Rounded(float):
    """A float that is not the number that was written."""

    written: str


def read_float(text: str) -> float:
    """The `parse_float` of `json.loads`, for data that goes through `unrounded` next."""
    number = float(text)
    with suppress(ArithmeticError):  # an exponent that not even a `Decimal` holds
        if Decimal(repr(number)) != Decimal(text):
            return _Rounded(text)
    return number


def unrounded(data: Any, schema: Schema) -> Any:
    """The data, with each rounded number as it was written if the schema has a `Decimal` in its place."""

    def kept(value: Any, is_decimal: bool) -> Any:
        if isinstance(value, _Rounded):
            return value.written if is_decimal else float(value)
        return value

    return _changed(data, [schema], schema, kept) if _has_rounded(data) else data


def amounts_by_value(data: Any, schema: Schema) -> Any:
    """JSON data for comparing, in which 100.1 and "100.10" are the same where the schema has a `Decimal`."""

    def amount(value: Any, is_decimal: bool) -> Any:
        is_amount = type(value) in (int, float) or (isinstance(value, str) and _AMOUNT.fullmatch(value))
        return by_value(Decimal(str(value))) if is_decimal and is_amount else value

    return _changed(data, [schema], schema, amount)


def _has_rounded(data: Any) -> bool:
    unseen = [data]
    while unseen:
        value = unseen.pop()
        if isinstance(value, _Rounded):
            return True
        if isinstance(value, dict | list):
            unseen += value.values() if isinstance(value, dict) else value
    return False


def _changed(data: Any, schemas: Sequence[Any], root: Schema, change: Callable[[Any, bool], Any]) -> Any:
    """A copy of the data. `change` gets each scalar, and whether its place takes both numbers and text."""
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
    kinds = [each.get("type") for each in options if not each.keys() & {"enum", "const", "format"}]
    return change(data, "number" in kinds and "string" in kinds)
