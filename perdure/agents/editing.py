"""An approver's edit of an object among a call's arguments.

The approver sees the object after validation, and sends it back whole. Its validators must not change a
second time the fields that were left alone, and the fields that the approver never saw must not be reset.
So each part of the edit is traced to the part that it was. Where that takes a guess, the edit is refused.

Throughout, `before` is what was fixed, `edit` is what the approver sent, and `after` is `edit` validated.
"""

from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any

from pydantic import BaseModel

from perdure.agents.annotations import subclasses
from perdure.agents.arriving import spellings
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.storage.codec import Codec, Form, StoredObject, class_name, holds_objects, visible

Traits = frozenset[Hashable]
"""What an item shows: each of its fields with its value. An edited item keeps some of them."""

_ADVICE = (
    "Either change items and leave each in its place, or only add, remove and move items. "
    "To do both, deny the call and say what is wanted."
)


class Editing:
    """Merges an approver's edit into the arguments that were recorded."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def is_unchanged(self, before: Any, edit: Any) -> bool:
        """Whether the edit is what the approver was shown, in Python or as JSON."""
        edit = _data(edit)
        if holds_objects(edit):
            return bool(edit == before)
        return self._reads_as(visible(before), edit)

    def _reads_as(self, shown: Any, edit: Any) -> bool:
        match shown, edit:
            case dict(), dict():
                shown = self._by_text(shown)
                edit = self._by_text(edit)
                return shown.keys() == edit.keys() and all(self._reads_as(shown[k], edit[k]) for k in shown)
            case list() | tuple(), list() | tuple():
                return len(shown) == len(edit) and all(map(self._reads_as, shown, edit))
            case (bool(), _) | (_, bool()):  # Python has True equal to 1
                return shown is edit
            case float() | Decimal(), float() | Decimal():
                return str(shown) == str(edit) or Decimal(str(shown)) == Decimal(str(edit))
        return bool(edit == shown or edit == self._codec.plain(shown))

    def _by_text(self, items: dict[Any, Any]) -> dict[str, Any]:
        """The items with their keys as text, which is all that JSON has for keys."""
        return {self._text(key): item for key, item in items.items()}

    def _text(self, key: Any) -> str:
        return str(self._codec.plain(key))

    def merged(self, before: Any, edit: Any, after: Any) -> Any:
        """`after`, with whatever the edit did not change taken from `before`. Raises `InvalidInput`."""
        if self.is_unchanged(before, edit):
            return before
        match before, _data(edit), after:
            case _, StoredObject(), _:  # a whole object, which is valid already
                return after
            case StoredObject(Form.FIELDS), dict(given), StoredObject() if before.classes == after.classes:
                return replace(after, state=self._fields(before, given, after), private=before.private)
            case StoredObject(Form.VALUE), given, StoredObject() if before.classes == after.classes:
                if isinstance(given, dict | list | tuple):
                    state = self.merged(before.state, given, after.state)
                    return replace(after, state=state, private=before.private)
            case dict(), dict(given), dict():
                return self._values(before, given, after)
            case tuple(), list() | tuple() as given, tuple() if _is_record(before, given, after):
                return tuple(map(self.merged, before, given, after))
            case list() | tuple(), list() | tuple() as given, list() | tuple():
                return type(after)(self._items(list(before), list(given), list(after)))
            case set() | frozenset(), list() | set() | frozenset() as given, set() | frozenset():
                self._check_kept(list(before), list(given), list(after))
        return after

    def _fields(self, before: StoredObject, edit: dict[str, Any], after: StoredObject) -> dict[str, Any]:
        shown = _by_name(before.view, after) if isinstance(before.view, dict) else {}
        edit = _by_name(edit, after)
        filled_by_default = (*after.unset, *after.defaulted, *after.generated)
        state = dict(after.state)
        for name in state.keys() & before.state.keys():
            if name not in edit:
                if name in filled_by_default and (name not in shown or name in before.generated):
                    state[name] = before.state[name]
            elif name in shown and self.is_unchanged(shown[name], edit[name]):
                state[name] = before.state[name]
            else:
                state[name] = self.merged(before.state[name], edit[name], state[name])
        return state

    def _values(self, before: dict[Any, Any], edit: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
        before = self._by_text(before)
        edit = self._by_text(edit)
        keys = {text: key for key in after if (text := self._text(key)) in edit}
        values = {
            key: self.merged(before[text], edit[text], after[key])
            for text, key in keys.items()
            if text in before
        }
        # What is under a new key may be what was under a key that is gone.
        gone = [item for text, item in before.items() if text not in edit]
        if gone and (new := [text for text in keys if text not in before]):
            items = self._items(gone, [edit[text] for text in new], [after[keys[text]] for text in new])
            values |= {keys[text]: item for text, item in zip(new, items, strict=True)}
        return after | values

    def _items(self, before: list[Any], edit: list[Any], after: list[Any]) -> list[Any]:
        old = list(map(self._traits, before))
        new = list(map(self._traits, edit))
        sources = self._unchanged_items(before, edit)
        changed = [index for index in range(len(edit)) if index not in sources]
        if _is_rearranged(changed, new, list(map(self._traits, after))):
            self._check_kept(before, edit, after)
            return after
        items = [before[sources[index]] if index in sources else each for index, each in enumerate(after)]
        in_place = len(before) == len(edit) and all(index == source for index, source in sources.items())
        free = set(range(len(before))) - set(sources.values())
        untraced = [index for index in changed if _has_parts(edit[index])]
        # The closest likeness comes first, so that a new item does not take the place of an edited one.
        likeness = {
            index: max((len(new[index] & old[each]) for each in free), default=0) for index in untraced
        }
        traced: dict[int, int] = {}
        for index in untraced:
            shared = [new[index] & traits for traits in old]
            source = _by_place(index, shared, free) if in_place else _by_likeness(shared, free)
            rivals = (each for each in untraced if each != index and likeness[each] >= likeness[index])
            if source is not None and (
                in_place or not any(len(new[each] & old[source]) >= likeness[index] for each in rivals)
            ):
                traced[index] = source
        for index in untraced:
            if index in traced:
                items[index] = self.merged(before[traced[index]], edit[index], after[index])
                continue
            # It is new, or any of those that are gone. That matters only if the outcomes differ.
            for source in free - set(traced.values()):
                if self.merged(before[source], edit[index], after[index]) != after[index]:
                    raise InvalidInput(
                        f"It cannot be told which item the edit's item {index + 1} was. {_ADVICE}"
                    )
        return items

    def _unchanged_items(self, before: list[Any], edit: list[Any]) -> dict[int, int]:
        """For each item of the edit that is as it was shown, its index in `before`."""
        sources = {
            index: index
            for index in range(len(edit) if len(before) == len(edit) else 0)
            if self.is_unchanged(before[index], edit[index])
        }
        alike = defaultdict(list)
        for index, item in enumerate(before):
            alike[self._traits(item)].append(index)
        taken = set(sources)
        for index, given in enumerate(edit):
            if index not in sources:
                equal = [
                    each for each in alike[self._traits(given)] if self.is_unchanged(before[each], given)
                ]
                # A second copy of an item shows validated values too.
                found = [each for each in equal if each not in taken]
                if not found and _has_parts(given):
                    found = equal
                if found:
                    sources[index] = found[0]
                    taken.add(found[0])
        if len(before) == len(edit):
            return sources
        for index, source in sources.items():
            for other in alike[self._traits(before[source])]:
                if other not in taken and before[other] != before[source]:
                    raise InvalidInput(
                        f"It cannot be told which item the edit's item {index + 1} was, as several differ "
                        "only in fields that are not shown. Deny the call and say what is wanted."
                    )
        return sources

    def _check_kept(self, before: list[Any], edit: list[Any], after: list[Any]) -> None:
        """Refuse an edit whose validation reorders the items and may have changed the unedited ones."""
        sources = self._unchanged_items(before, edit)
        is_kept = all(before[source] in after for source in sources.values())
        may_be_edited = [each for index, each in enumerate(edit) if index not in sources and _has_parts(each)]
        if not is_kept or (may_be_edited and len(set(sources.values())) < len(before)):
            raise InvalidInput(
                "Validating the edit would reorder its items, and could change those that were left alone. "
                "Deny the call and say what is wanted."
            )

    def _traits(self, item: Any) -> Traits:
        data = self._codec.plain(_data(item))
        parts = (
            data.items() if isinstance(data, dict) else enumerate(data if isinstance(data, list) else [data])
        )
        return frozenset((name, _hashable(part)) for name, part in parts)


def _by_place(index: int, shared: list[Traits], free: set[int]) -> int | None:
    """An item is the one that was in its place, unless it is as much like another that is gone."""
    own = shared[index]
    return index if all(shared[each] <= own or len(shared[each]) < len(own) for each in free) else None


def _by_likeness(shared: list[Traits], free: set[int]) -> int | None:
    """The index of the removed item that an edited one clearly resembles most, or None."""
    best = max(free, key=lambda each: len(shared[each]), default=None)
    if best is None or not shared[best]:
        return None
    is_closest = all(shared[each] < shared[best] for each in free - {best})
    is_distinct = not any(shared[best] <= traits for each, traits in enumerate(shared) if each != best)
    return best if is_closest and is_distinct else None


def _is_rearranged(changed: list[int], edit: list[Traits], after: list[Traits]) -> bool:
    """Whether a validator has sorted the items, or dropped some."""
    return len(edit) != len(after) or any(
        len(edit[index] & each) > len(edit[index] & after[index]) for index in changed for each in after
    )


def _is_record(before: tuple[Any, ...], edit: Any, after: tuple[Any, ...]) -> bool:
    """Whether each place of a tuple may have a meaning of its own, as in `tuple[Cents, int]`."""
    return len(before) == len(edit) == len(after) and not all(map(_has_parts, edit))


def _has_parts(edit: Any) -> bool:
    return isinstance(edit, dict | list | tuple)


def _hashable(data: Any) -> Hashable:
    """A number is the same whether it is written as one or as text, which is how a `Decimal` is shown."""
    if isinstance(data, dict):
        return frozenset((key, _hashable(item)) for key, item in data.items())
    if isinstance(data, list):
        return tuple(map(_hashable, data))
    with suppress(InvalidOperation):
        if (number := Decimal(str(data))).is_finite():
            return number
    return str(data)


def _by_name(data: dict[str, Any], model: StoredObject) -> dict[str, Any]:
    """The data with each field's name in place of its alias."""
    if data.keys() <= model.state.keys():
        return data
    cls = next((each for each in subclasses(BaseModel) if class_name(each) == model.classes[0]), None)
    names = {
        alias: name
        for name, field in getattr(cls, "__pydantic_fields__", {}).items()
        for alias in (*spellings(cls, name), field.serialization_alias)
        if isinstance(alias, str)
    }
    return {names.get(key, key): item for key, item in data.items()}


def _data(edit: Any) -> Any:
    return edit.state if isinstance(edit, StoredObject) and edit.form is Form.JSON else edit
