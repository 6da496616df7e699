"""What a model proposes, and the bytes that it comes to.

Each change names the version of its file. So one set of arguments gives one diff and one result, or is
refused, whenever and on whichever worker it is worked out.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from perdure.capabilities.files import text
from perdure.capabilities.files.tree import MAX_FILE, Stored, Tree, version_of
from perdure.kernel.core.errors import InvalidInput
from perdure.text import storable, with_line_feeds

MAX_CHANGES = 200
"""Files in one plan. A person must be able to review it, and other workers wait while it is applied."""
MAX_EDITS = 200
"""Edits of one file. Each searches the whole text."""
MAX_DIFF = 1_000_000
"""In characters. The diff is stored in the request for approval, and shown whole."""


class Edit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    old: str = Field(min_length=1, description="Text that is in the file exactly once.")
    new: str


class Change(BaseModel):
    """A change to one file. Give one of edits, content and delete."""

    model_config = ConfigDict(extra="forbid")

    path: str
    version: str | None = Field(default=None, description="From read_file. Leave it out for a new file.")
    edits: list[Edit] = Field(default=[], max_length=MAX_EDITS, description="Replacements, made in order.")
    content: str | None = Field(default=None, description="The whole text of the file.")
    delete: bool = False


class Step(NamedTuple):
    """The change to one file. None in `before` or `after` stands for no file."""

    path: str
    before: Stored | None
    after: bytes | None
    diff: str


def planned(tree: Tree, changes: Sequence[Change]) -> list[Step]:
    """Check the changes against the files as they are, and work out each one's bytes and diff."""
    if not 1 <= len(changes) <= MAX_CHANGES:
        raise InvalidInput(f"A plan changes 1 to {MAX_CHANGES} files, and this has {len(changes):,}.")
    steps: list[Step] = []
    for change in changes:
        step = _step(tree, change)
        for other in steps:
            one = PurePosixPath(step.path)
            two = PurePosixPath(other.path)
            if one.is_relative_to(two) or two.is_relative_to(one):
                raise InvalidInput(
                    f"{one} clashes with {two}. Give each file one change, with all its edits."
                )
        steps.append(step)
        if sum(len(each.diff) for each in steps) > MAX_DIFF:
            raise InvalidInput(f"The diff is over {MAX_DIFF:,} characters. Split the plan.")
    return steps


def _step(tree: Tree, change: Change) -> Step:
    path = tree.locate(change.path, follow=False)
    if bool(change.edits) + (change.content is not None) + change.delete != 1:
        raise InvalidInput(f"The change to {path} must have exactly one of edits, content and delete.")
    if any(each != storable(each) for each in [change.content or "", *(edit.new for edit in change.edits)]):
        raise InvalidInput(f"The new text of {path} has a NUL or a lone surrogate. Remove it.")
    before = tree.read(path)
    if change.version and change.version != (before and version_of(before.data)):
        raise InvalidInput(f"{path} has changed since version {change.version}. Read it, and propose again.")
    if before and not change.version:
        raise InvalidInput(f"{path} exists. Read it, and give its version with the change.")
    if before is None:
        if change.content is None:
            raise InvalidInput(f"There is no file {path}. To create it, give its content.")
        old = None
        new = change.content
        after = change.content.encode()
    else:
        old = text.readable(path, before.data).text
        if change.delete:
            tree.check_may_write(path, "")
            return Step(path, before, None, text.unified(path, old, None))
        new = _edited(path, old, change)
        after = text.rewritten(path, before.data, new)
    tree.check_may_write(path, new)
    if len(after) > MAX_FILE:
        raise InvalidInput(f"{path} would be too large: the limit is {MAX_FILE:,} bytes.")
    return Step(path, before, after, text.unified(path, old, new))


def _edited(path: str, original: str, change: Change) -> str:
    result = original if change.content is None else with_line_feeds(change.content)
    for number, edit in enumerate(change.edits, 1):
        old = with_line_feeds(edit.old)
        if old not in result:
            raise InvalidInput(f"The old text of edit {number} is not in {path}. Copy it exactly.")
        if result.find(old) != result.rfind(old):
            raise InvalidInput(f"The old text of edit {number} is in {path} more than once. Give more of it.")
        result = result.replace(old, with_line_feeds(edit.new))
    if result == original:
        raise InvalidInput(f"The change leaves {path} as it is. Leave it out.")
    return result
