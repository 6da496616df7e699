"""How a search of memories or knowledge went, on its way from the augment to the run's log."""

from contextvars import ContextVar
from typing import Literal, TypedDict

Source = Literal["memory", "knowledge"]

MAX_NOTED = 100
"""The searches of one call that are recorded, which keeps its event small."""


class Search(TypedDict):
    source: Source
    found: int
    best: dict[str, float]
    """The best `similarity` and `keyword_score` among what it found, for each way of matching that did."""


SEARCHES: ContextVar[list[Search] | None] = ContextVar("perdure_searches", default=None)
"""The engine sets this in the task of a call, and while augments give their context."""


def note(search: Search) -> None:
    searches = SEARCHES.get()
    if searches is not None and len(searches) < MAX_NOTED:
        searches.append(search)
