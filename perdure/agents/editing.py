"""An approver's edit of an object among a call's arguments.

The approver sees the object after validation, and sends it back whole. Its validators must not change a
second time the fields that were left alone, and the fields that the approver never saw must not be reset.
"""

from dataclasses import replace
from typing import Any

from perdure.kernel.storage.codec import Codec, Form, StoredObject, holds_objects, visible


class Editing:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def is_unchanged(self, before: Any, edit: Any) -> bool:
        """Whether the edit is what the approver was shown, in Python or as JSON."""
        edit = _data(edit)
        if holds_objects(edit):
            return bool(edit == before)
        return bool(edit == visible(before) or edit == self._codec.plain(before))

    def merged(self, before: Any, edit: Any, after: Any) -> Any:
        """`after`, which is `edit` validated, with whatever the edit did not change taken from `before`."""
        if self.is_unchanged(before, edit):
            return before
        match before, _data(edit), after:
            case StoredObject(Form.FIELDS), dict(given), StoredObject() if before.classes == after.classes:
                return replace(after, state=self._fields(before, given, after), private=before.private)
            case dict(), dict(given), dict():
                shared = before.keys() & given.keys() & after.keys()
                return after | {key: self.merged(before[key], given[key], after[key]) for key in shared}
            case list(), list(given), list() if len(given) == len(after):
                return self._items(before, given, after)
        return after

    def _fields(self, before: StoredObject, edit: dict[str, Any], after: StoredObject) -> dict[str, Any]:
        shown = before.view if isinstance(before.view, dict) else {}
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

    def _items(self, before: list[Any], edit: list[Any], after: list[Any]) -> list[Any]:
        """A moved item is found again. The others are paired by place, unless the length has changed."""
        unclaimed = dict(enumerate(before))
        changed = []
        items = list(after)
        for index, given in enumerate(edit):
            source = next((each for each, item in unclaimed.items() if self.is_unchanged(item, given)), None)
            if source is None:
                changed.append(index)
            else:
                items[index] = unclaimed.pop(source)
        for index in changed:
            if len(before) == len(edit) and index in unclaimed:
                items[index] = self.merged(before[index], edit[index], after[index])
        return items


def _data(edit: Any) -> Any:
    return edit.state if isinstance(edit, StoredObject) and edit.form is Form.JSON else edit
